"""LeaderWorkerSet. Each of its groups is a gang."""

from msgspec.structs import replace

from gangline.formats import keys
from gangline.formats.templates import whole_number
from gangline.formats.wire import Meta, Object, Wire
from gangline.formats.workloads import wishes
from gangline.formats.workloads.reading import Count, Reading, Template
from gangline.model.membership import Membership
from gangline.model.workloads import Exclusion, Workload

LEADER, WORKER = "leader", "worker"


class _Subgroups(Wire):
    sub_group_size: Count = 0
    sub_group_policy_type: str = ""


class _Group(Wire):
    size: Count = 1
    leader_template: Template | None = None
    worker_template: Template = Template()
    sub_group_policy: _Subgroups = _Subgroups()


class _Spec(Wire):
    replicas: Count = 1
    startup_policy: str = ""
    leader_worker_template: _Group = _Group()


class LeaderWorkerSetObject(Object):
    spec: _Spec = _Spec()


def read(source: LeaderWorkerSetObject, reading: Reading) -> Workload:
    meta, spec, group = source.metadata, source.spec, source.spec.leader_worker_template
    path = ("spec", "leaderWorkerTemplate", "workerTemplate")
    leader_path = (*path[:2], "leaderTemplate") if group.leader_template else path
    leader = reading.role(LEADER, 1, group.leader_template or group.worker_template, leader_path)
    workers = reading.role(WORKER, max(group.size - 1, 0), group.worker_template, path)
    exclusive = wishes.label_topology(meta.annotations.get(keys.LWS_EXCLUSIVE, ""))
    if exclusive or spec.startup_policy == "LeaderReady":
        workers = replace(workers, shape=reading.shape(meta, group.worker_template, path))
    own = wishes.read(meta)
    own = replace(
        own,
        topology=exclusive or own.topology,
        segment_size=own.segment_size or group.sub_group_policy.sub_group_size,
    )
    label = meta.annotations.get(keys.LWS_SUBGROUP_EXCLUSIVE)
    if label and (size := group.sub_group_policy.sub_group_size):
        own = replace(own, segment_size=size, segment_topology=wishes.label_topology(label))
        inside = group.sub_group_policy.sub_group_policy_type != "LeaderExcluded"
        rule = Exclusion(label, keys.LWS_SUBGROUP_KEY, with_leader=inside)
        leader = replace(leader, exclusion=rule if inside else None)
        workers = replace(workers, exclusion=rule)
    return reading.workload(meta, (leader, workers), wishes=own, parts=spec.replicas)


def refine(member: Membership, pod: Meta) -> Membership:
    """During an update the owner already has the new size, so the pod's own is trusted."""
    return replace(
        member,
        role=WORKER if member.index else LEADER,
        index=member.index - 1 if member.index else 0,
        part=pod.labels.get(keys.LWS_GROUP, "0"),
        size=whole_number(pod.annotations.get(keys.LWS_SIZE, "")) or 0,
    )
