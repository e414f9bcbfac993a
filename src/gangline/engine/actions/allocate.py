"""Places a gang in room that is free, or that is only held for jobs that it outranks."""

from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.idle import entitlement_of


def run(attempt: Attempt) -> Decision | None:
    if not attempt.gang.satisfied:
        return _place(attempt)
    if attempt.held and not attempt.reservation:  # the spare pods that it evicted for go together
        attempt.want(min(len(attempt.held), len(attempt.gang.pods)))
        if (decision := _place(attempt)) or attempt.still_clearing():
            return decision
        attempt.want(0)
    return attempt.decision if attempt.grow() else _grow_within_quota(attempt)


def _grow_within_quota(attempt: Attempt) -> Decision | None:
    """Spare pods take held room only within their queue's stated quota, as they could evict."""
    if not (attempt.ledger.policy.elastic_pods_evict and attempt.holders):
        return None
    for pods in attempt.batch_sizes()[-1:]:
        attempt.want(pods)
        stated = [entitlement_of(attempt.gang).stated for _ in attempt.pool_choices()]
        if attempt.displace() and any(stated) and attempt.place():
            return attempt.decision
    attempt.want(0)
    return None


def _place(attempt: Attempt) -> Decision | None:
    placed = attempt.place() or (attempt.displace() and attempt.place())
    return attempt.decision if placed else None
