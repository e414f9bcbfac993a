"""Counts a job's pods against its minimums: in all, by task and by subgroup."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from gangline.engine.ledger.headcount import Headcount, SubgroupKey
from gangline.engine.ledger.records import Job, Need, PodInfo


class Lack(Struct, frozen=True, gc=False):
    """A gang has too few pods: in all, of one task, or in whole subgroups."""

    wanted: int
    has: int
    of: str = "pods"

    def __str__(self) -> str:
        return f"{self.wanted} {self.of} and has {self.has}"


def subgroup_of(info: PodInfo) -> SubgroupKey | None:
    return info.subgroup


def need_of(job: Job, members: Iterable[PodInfo]) -> Need:
    """What the job would still lack if it had these members."""
    wanted = job.group.task_minimums if job.group else {}
    if not wanted:
        return Need(max(job.minimum - sum(1 for _ in members), 0))
    have = Counter(info.pod.task for info in members)
    return _need(job, have.total(), have)


def still_needed(job: Job) -> Need:
    """This is what the job lacks with the pods that count now."""
    if not job.grouped:
        return need_of(job, counted(job))
    have = job.members.counted
    return _need(job, have.total, have.tasks)


def _need(job: Job, total: int, have: Mapping[str, int]) -> Need:
    wanted = job.group.task_minimums if job.group else {}
    tasks = {task: n - has for task, n in wanted.items() if n > (has := have.get(task, 0))}
    return Need(max(job.minimum - total, sum(tasks.values())), tasks)


def lack(job: Job, members: list[PodInfo]) -> Lack | None:
    """This returns what these members lack to be a whole gang, or None."""
    return _lack_with(job, Headcount(job.group.subgroups if job.group else ()), members)


def lack_now(job: Job, more: Collection[PodInfo] = ()) -> Lack | None:
    """This returns what the job lacks with the pods that count now, and these others."""
    if not job.grouped:
        return None if more or counted(job) else Lack(1, 0)
    return _lack_with(job, job.members.counted, more)


def _lack_with(job: Job, have: Headcount, more: Collection[PodInfo]) -> Lack | None:
    group, total = job.group, have.total + len(more)
    if total < job.minimum:
        return Lack(job.minimum, total)
    if not (group and (group.task_minimums or any(each.minimum for each in group.subgroups))):
        return None
    places = [(info.pod.task, info.subgroup) for info in more]
    for task, subgroup in places:
        have.add(task, subgroup, 1)
    lacking = lack_in(job, have)
    for task, subgroup in places:
        have.add(task, subgroup, -1)
    return lacking


def lack_in(job: Job, have: Headcount) -> Lack | None:
    """This returns what the pods of one of the job's counts lack to be a whole gang."""
    if have.total < job.minimum:
        return Lack(job.minimum, have.total)
    if job.group is None:
        return None
    for task, wanted in job.group.task_minimums.items():
        if (has := have.tasks.get(task, 0)) < wanted:
            return Lack(wanted, has, f"pods of task {task}")
    for index, policy in enumerate(job.group.subgroups):
        if (whole := have.whole.get(index, 0)) < policy.minimum:
            return Lack(policy.minimum, whole, f"whole subgroups of {policy.name}")
    return None


def counted(job: Job) -> list[PodInfo]:
    return [info for info in job.pods.values() if info.counts]


def has_begun(job: Job) -> bool:
    """This says whether a job has placed pods that it did not just pin to nodes itself."""
    return job.placed > 0 and bool(job.scheduled or job.started)


def is_partial(job: Job) -> bool:
    """Whether some of its pods hold room although too few do for the gang to work."""
    return job.placed > 0 and job.grouped and bool(lack_now(job))
