"""Which running pods must go together, so that no job is left in pieces."""

from collections import Counter
from collections.abc import Sequence

from gangline.engine.ledger.members import counted, lack, subgroup_of
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.ledger.running import RunningPods


def lost_with(running: RunningPods, info: PodInfo) -> Sequence[PodInfo]:
    """This returns the pod, and every placed pod that would be useless or deleted without it."""
    if not (running.owned or running.leads(info)):
        return _keeping_the_gang_whole([info])
    going = {info: None}
    todo = [info]
    for each in todo:
        lost = [*_keeping_the_gang_whole(_followers(running, each, going))]
        # A reference across namespaces is void, and anyone who can create a pod can write one.
        owned = running.owned.get(each.pod.uid, ())
        lost += [e for e in owned if e.placed and e.pod.namespace == each.pod.namespace]
        # Members of its own job are all accounted for, unless they own pods elsewhere.
        news = [other for other in lost if other not in going]
        going.update(dict.fromkeys(news))
        todo += [o for o in news if o.job is not each.job or o.pod.uid in running.owned]
    return list(going)


def _followers(running: RunningPods, info: PodInfo, going: dict[PodInfo, None]) -> list[PodInfo]:
    """A driver takes its whole job along, and a pod of higher priority those below it."""
    pod, members = info.pod, [other for other in info.job.pods.values() if other.placed]
    if pod.leads:
        return members
    lower = running.leads(info)
    return [
        other
        for other in members
        if other in going
        or other.pod.owner == pod.uid
        or (lower and other.pod.task_priority < pod.task_priority)
    ]


def _keeping_the_gang_whole(going: list[PodInfo]) -> Sequence[PodInfo]:
    """This adds their subgroups, or their whole gang, if those could not do without them."""
    job, group = going[0].job, going[0].job.group
    if job.placed == len(going):
        return going
    if group is None or job.indivisible:
        return [member for member in job.pods.values() if member.placed]
    if job.placed - len(going) >= job.minimum and not (group.task_minimums or group.subgroups):
        return going
    members, gone = counted(job), dict.fromkeys(going)
    if hit := set(filter(None, map(subgroup_of, going))):
        sizes = Counter(subgroup_of(member) for member in members if member not in gone)
        broken = {key for key in hit if sizes[key] < group.subgroups[key[0]].size}
        gone |= {
            member: None for member in members if member.placed and subgroup_of(member) in broken
        }
    if lack(job, [member for member in members if member not in gone]):
        return [member for member in members if member.placed]
    return list(gone)


def is_torn(running: RunningPods, job: Job) -> bool:
    """This says whether a job that has placed pods lacks some that it cannot do without."""
    slots, releasing = running.slots, running.table["releasing"]
    members = [info for info in job.pods.values() if info.placed]
    owners = (running.owner_of(info) for info in members if info.pod.owner)
    if any(owner and owner.booking is None and not releasing[slots[owner]] for owner in owners):
        return True
    removed = (info for info in job.pods.values() if info.booking is None and info in slots)
    gone = [info for info in removed if not releasing[slots[info]]]
    if not (gone and job.group):
        return bool(gone)
    if job.indivisible:
        return True
    lowest = min(info.pod.task_priority for info in members)
    if any(info.pod.leads or info.pod.task_priority > lowest for info in gone):
        return True
    members = counted(job)
    sizes = Counter(map(subgroup_of, members))
    return bool(lack(job, members)) or any(
        0 < sizes[subgroup] < job.group.subgroups[subgroup[0]].size
        for subgroup in filter(None, map(subgroup_of, gone))
    )
