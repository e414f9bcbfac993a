"""Places a gang in room that is free, or that is only held for jobs that it outranks."""

from gangline.engine.actions.attempt import Attempt, Decision


def run(attempt: Attempt) -> Decision | None:
    if not attempt.gang.satisfied:
        return _place(attempt)
    if attempt.held and not attempt.reservation:  # the spare pods that it evicted for go together
        attempt.want(min(len(attempt.held), len(attempt.gang.pods)))
        if (decision := _place(attempt)) or attempt.still_clearing():
            return decision
        attempt.want(0)
    return attempt.decision if attempt.grow() else None


def _place(attempt: Attempt) -> Decision | None:
    placed = attempt.place() or (attempt.displace() and attempt.place())
    return attempt.decision if placed else None
