"""Which workload a job of the engine belongs to, and how many GPUs its pods count for."""

import re
from functools import lru_cache

from gangline.engine import Job, PodInfo
from gangline.formats import kinds
from gangline.model.overview import VOLCANO_JOB, JobName
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.quantity import Resources

_VOLCANO = kinds.VOLCANO_JOB.group
_OTHER_DEVICES = re.compile(r"deviceclass/.*(compute-domain|imex|rdma|sriov|net\b|\bnic\b|\bcpu)")


def name_of(job: Job) -> JobName:
    """A group goes by the workload that it was made for, if there is just one."""
    namespace, name = job.key.split("/", 2)[:2]
    group = job.group
    if group and group.subject:
        subject = group.subject
        return JobName(namespace, subject.kind.name, subject.key.partition("/")[2])
    owners = {_owner(info.pod) for info in job.pods.values() if not info.pod.placeholder}
    owner = owners.pop() if len(owners) == 1 else ""
    if owner := owner or (group.controller if group else ""):
        name, _, kind = owner.rpartition("/")
        return JobName(namespace, kind_named(kind), name)
    alone = not job.grouped or job.key.split("/")[2:3] == ["Pod."]
    return JobName(namespace, "Pod" if alone else "PodGroup", name)


def _owner(pod: Pod) -> str:
    """A known kind of workload may be further up than the controller, as a Deployment is."""
    known = pod.maker.partition("/")[2]
    return known if "/" in known else pod.controller


@lru_cache(maxsize=256)
def kind_named(with_group: str) -> str:
    return VOLCANO_JOB if with_group == f"Job.{_VOLCANO}" else with_group.partition(".")[0]


def is_gpu(policy: Policy, resource: str) -> bool:
    """The engine packs every class of DRA devices, but a network card is no GPU."""
    return policy.is_accelerator(resource) and _may_be_gpu(resource)


@lru_cache(maxsize=1024)
def _may_be_gpu(resource: str) -> bool:
    return not _OTHER_DEVICES.match(resource)


def gpus_in(policy: Policy, charge: Resources) -> float:
    return sum([n for name, n in charge.items() if "/" in name and is_gpu(policy, name)]) / 1000


def charge_of(info: PodInfo) -> Resources:
    return info.booking.charge if info.booking else info.charge
