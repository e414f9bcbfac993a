"""Places a gang in room that is free, or that is only held for jobs that it outranks."""

from gangline.engine.actions.attempt import Attempt, Decision


def run(attempt: Attempt) -> Decision | None:
    if attempt.gang.satisfied:
        return _grow(attempt)
    if attempt.place() or (attempt.displace() and attempt.place()):
        return attempt.decision
    return None


def _grow(attempt: Attempt) -> Decision:
    """Pods beyond the minimum never evict, and nothing is held for them."""
    gang = attempt.gang
    with attempt.ledger.trial() as trial:
        if gang.grow(attempt.stride):
            trial.keep()
            attempt.decision.placed = [info for info in gang.pods if info.booking]
            return attempt.decision
    return attempt.refuse(attempt.refusal)
