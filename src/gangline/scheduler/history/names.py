"""What a job is called in its history."""

import re
from hashlib import blake2b

from gangline.engine import Job, PodInfo
from gangline.model.history import JobRecord
from gangline.scheduler.overview.names import name_of

# Volcano names a Job's PodGroup, and the one that it makes for other pods, after the owner's UID.
_WITH_UID = re.compile(r"(.+)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def storable(text: str, most: int = 253) -> str:
    """Users can write any text in an annotation. One that a database refused would stop all."""
    return (text if text.isascii() and text.isprintable() else ascii(text)[1:-1])[:most]


def job_id(job: Job) -> int:
    """Every replica works out the same number, and all attempts of a workload share it."""
    if job.group:
        return _number(f"{job.name} {job.group.uid}")
    return groupless_id(job) if job.grouped else _number(job.key)


def groupless_id(job: Job) -> int:
    """Bound pods are filed under this until their group is seen."""
    return -_number(job.name)


def _number(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1


def describe(job: Job, info: PodInfo | None) -> JobRecord:
    """`info` is one of its pods, if it has any."""
    group, name = job.group, job.name.partition("/")[2]
    member = info.pod.membership if info else None
    alias = member.owner.split("/")[1] if member and "/" in member.owner else ""
    if group and group.subject:
        kind, alias = group.subject.kind.name, group.subject.key.partition("/")[2]
    else:
        kind = "PodGroup" if job.grouped and not (group and group.derived) else "Pod"
    if kind == "PodGroup" and (found := _WITH_UID.fullmatch(name)):
        owner = found[1] if found[1] != "podgroup" else alias or name_of(job).name
        owner = info.pod.name if info and owner == name else owner
        name, alias = owner, name
    return JobRecord(
        id=job_id(job),
        namespace=job.namespace,
        name=storable(name),
        alias=storable(alias),
        kind=kind,
        queue=storable(job.queue),
        priority=job.priority,
        submitted=group.created if group else info.pod.created if info else 0.0,
        stated_seconds=info.stated_seconds if info else 0.0,
        as_of=0.0,
    )
