"""Counts a job's pods against its minimums: in all, by task and by subgroup."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from gangline.engine.ledger.records import Job, Need, PodInfo
from gangline.model.selectors import matches

SubgroupKey = tuple[int, tuple[str, ...]]  # the policy's index, and the values of its keys


class Lack(Struct, frozen=True, gc=False):
    """A gang has too few pods: in all, of one task, or in whole subgroups."""

    wanted: int
    has: int
    of: str = "pods"

    def __str__(self) -> str:
        return f"{self.wanted} {self.of} and has {self.has}"


def subgroup_of(info: PodInfo) -> SubgroupKey | None:
    group, labels = info.job.group, info.pod.labels
    if group:
        for index, policy in enumerate(group.subgroups):
            values = tuple([labels[key] for key in policy.keys if key in labels])
            if len(values) == len(policy.keys) and (
                not policy.selector or matches(policy.selector, labels)
            ):
                return index, values
    return None


def need_of(job: Job, members: Iterable[PodInfo]) -> Need:
    """What the job would still lack if it had these members."""
    wanted = job.group.task_minimums if job.group else {}
    if not wanted:
        return Need(max(job.minimum - sum(1 for _ in members), 0))
    have = Counter(info.pod.task for info in members)
    tasks = {task: n - have[task] for task, n in wanted.items() if n > have[task]}
    return Need(max(job.minimum - have.total(), sum(tasks.values())), tasks)


def lack(job: Job, members: list[PodInfo]) -> Lack | None:
    """This returns what these members lack to be a whole gang, or None."""
    if len(members) < job.minimum:
        return Lack(job.minimum, len(members))
    if job.group is None:
        return None
    for task, missing in need_of(job, members).tasks.items():
        wanted = job.group.task_minimums[task]
        return Lack(wanted, wanted - missing, f"pods of task {task}")
    if any(policy.minimum for policy in job.group.subgroups):
        sizes = Counter(filter(None, map(subgroup_of, members)))
        for index, policy in enumerate(job.group.subgroups):
            whole = sum(i == index and n >= policy.size for (i, _), n in sizes.items())
            if whole < policy.minimum:
                return Lack(policy.minimum, whole, f"whole subgroups of {policy.name}")
    return None


def counted(job: Job) -> list[PodInfo]:
    return [info for info in job.pods.values() if info.counts]


def is_partial(job: Job) -> bool:
    """Whether some of its pods hold room although too few do for the gang to work."""
    return job.placed > 0 and job.grouped and bool(lack(job, counted(job)))
