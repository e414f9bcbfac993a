"""Keeps a small job from ending a large, more urgent gang when only the weights speak for it."""

from collections.abc import Sequence

from gangline.engine.ledger.records import PodInfo
from gangline.engine.ledger.running import worth
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.entitlement import Entitlement

_TIMES_LARGER = 4


def overshoots(
    gang: Gang, entitlement: Entitlement, info: PodInfo, going: Sequence[PodInfo]
) -> bool:
    """Ending such a gang would leave its queue far below its share, to mend a small lack.

    The room that is held for a gang counts as part of it.
    """
    ledger, job, key = gang.ledger, info.job, info.pod.held_for or info.job.identity
    if job.priority <= gang.job.priority or info.pod.spare or entitlement.is_stated(job.queue):
        return False
    if info.pod.held_for:
        going = (
            [e for e in ledger.jobs[key].pods.values() if e.placed] if key in ledger.jobs else []
        )
    elif not job.grouped or len(going) < job.placed:
        return False
    members = [*going, *ledger.held.get(key, ())]
    ledger.meter.add(2 * len(members))
    lost = sum(worth(ledger.policy, each.booking.charge) for each in members if each.booking)
    used = {name: gang.state.queues.placed(job.queue, name) for name in info.charge}
    larger = lost > _TIMES_LARGER * worth(ledger.policy, gang.least_charge)
    return len(members) > 1 and larger and 2 * lost > worth(ledger.policy, used)
