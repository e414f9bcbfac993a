"""Counts a job's pods against its minimums: in all, by task and by subgroup."""

from collections import Counter
from collections.abc import Iterable

from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.placement.search import Need
from gangline.model.selectors import matches

SubgroupKey = tuple[int, tuple[str, ...]]  # the policy's index, and the values of its keys


def subgroup_of(info: PodInfo) -> SubgroupKey | None:
    group, labels = info.job.group, info.pod.labels
    for index, policy in enumerate(group.subgroups if group else ()):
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


def lack(job: Job, members: list[PodInfo]) -> str:
    """What these members lack to be a whole gang, in words; empty if nothing."""
    need = need_of(job, members)
    if len(members) < job.minimum:
        return f"{job.minimum} pods and has {len(members)}"
    if job.group is None:
        return ""
    for task, missing in need.tasks.items():
        wanted = job.group.task_minimums[task]
        return f"{wanted} pods of task {task} and has {wanted - missing}"
    if any(policy.minimum for policy in job.group.subgroups):
        sizes = Counter(filter(None, map(subgroup_of, members)))
        for index, policy in enumerate(job.group.subgroups):
            whole = sum(i == index and n >= policy.size for (i, _), n in sizes.items())
            if whole < policy.minimum:
                return f"{policy.minimum} whole subgroups of {policy.name} and has {whole}"
    return ""


def counted(job: Job) -> list[PodInfo]:
    return [info for info in job.pods.values() if info.counts]


def is_partial(job: Job) -> bool:
    """Whether some of its pods hold room although too few do for the gang to work."""
    return job.placed > 0 and job.grouped and bool(lack(job, counted(job)))
