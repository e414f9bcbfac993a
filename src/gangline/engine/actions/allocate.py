"""Places a gang in room that is free, or that is only held for jobs that it outranks."""

from gangline.engine.actions.attempt import Attempt, Decision


def run(attempt: Attempt) -> Decision | None:
    if attempt.gang.satisfied:
        # Pods beyond the minimum never evict, and nothing is held for them.
        return attempt.decision if attempt.grow() else attempt.refuse(attempt.refusal)
    if attempt.place() or (attempt.displace() and attempt.place()):
        return attempt.decision
    return None
