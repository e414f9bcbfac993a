"""The table of kinds that own pods: how a pod finds its owner, and how the owner is read."""

from collections.abc import Callable
from functools import cache, partial
from sys import intern
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gangline.formats import keys, kinds
from gangline.formats.templates import whole_number
from gangline.formats.wire import Meta, Object, Owner, is_true
from gangline.formats.workloads import (
    argo,
    builtin,
    controlled,
    custom,
    jobset,
    kai,
    kubeflow,
    lws,
    ray,
    spark,
    wishes,
)
from gangline.formats.workloads.reading import Reading, key_suffix
from gangline.model.api import Kind
from gangline.model.errors import InvalidError
from gangline.model.groups import Subject
from gangline.model.membership import NO_WISHES, Membership, Wishes
from gangline.model.policy import CustomKind, WorkloadKinds
from gangline.model.runs import NO_OPTIONS
from gangline.model.workloads import Fragility, Workload


class Row(Struct, frozen=True):
    """A pod belongs to its controller, or to the object that its `name_label` names."""

    kind: Kind
    wire: type = Object
    read: Callable[[Any, Reading], Workload] = builtin.read_metadata
    gangs: bool = False  # its objects are gangs without being annotated as such
    selector: str = ""  # a label selector for the objects that are worth watching
    # What to change in an object that an eviction would fail, or else nothing.
    eviction_remedy: Callable[[Any], str] = lambda _: ""
    # The labels on its pods.
    name_label: str = ""
    uid_label: str = ""
    role_label: str = ""
    replica_label: str = ""
    index_label: str = ""
    attempt_label: str = ""
    refine: Callable[[Membership, Meta], Membership] | None = None

    @property
    def suffix(self) -> str:
        return key_suffix(self.kind.api_version, self.kind.name)

    def workload(self, source: Any, reading: Reading) -> Workload:
        read, meta = self.read(source, reading), source.metadata
        if remedy := self.eviction_remedy(source):
            subject = read.subject or Subject(self.kind, meta.key, meta.uid)
            return replace(read, fragility=Fragility(subject, remedy))
        return read


def _kubeflow(kind: Kind, framework: str) -> Row:
    return Row(
        kind,
        kubeflow.JobObject,
        partial(kubeflow.read, framework),
        gangs=True,
        eviction_remedy=partial(kubeflow.eviction_remedy, framework),
        role_label="training.kubeflow.org/replica-type",
        index_label="training.kubeflow.org/replica-index",
    )


ROWS = (
    _kubeflow(kinds.PYTORCH_JOB, "pytorch"),
    _kubeflow(kinds.TF_JOB, "tf"),
    _kubeflow(kinds.XGBOOST_JOB, "xgb"),
    _kubeflow(kinds.PADDLE_JOB, "paddle"),
    _kubeflow(kinds.JAX_JOB, "jax"),
    _kubeflow(kinds.MPI_JOB_V1, "mpi"),
    Row(
        kinds.JOBSET,
        jobset.JobSetObject,
        jobset.read,
        gangs=True,
        eviction_remedy=jobset.eviction_remedy,
        name_label="jobset.sigs.k8s.io/jobset-name",
        uid_label="jobset.sigs.k8s.io/jobset-uid",
        role_label=keys.JOBSET_ROLE,
        replica_label="jobset.sigs.k8s.io/job-index",
        index_label=keys.COMPLETION_INDEX,
        attempt_label=keys.JOBSET_ATTEMPT,
    ),
    Row(kinds.TRAIN_JOB),
    Row(
        kinds.LEADER_WORKER_SET,
        lws.LeaderWorkerSetObject,
        lws.read,
        gangs=True,
        name_label="leaderworkerset.sigs.k8s.io/name",
        index_label=keys.LWS_WORKER,
        attempt_label="leaderworkerset.sigs.k8s.io/template-revision-hash",
        refine=lws.refine,
    ),
    Row(
        kinds.RAY_CLUSTER,
        ray.ClusterObject,
        ray.read,
        gangs=True,
        role_label="ray.io/group",
        replica_label="ray.io/worker-group-replica-index",
        index_label="ray.io/replica-host-index",
    ),
    Row(kinds.RAY_JOB, ray.JobObject, ray.read_job, eviction_remedy=ray.eviction_remedy),
    Row(kinds.RAY_SERVICE),
    Row(
        kinds.SPARK_APPLICATION,
        spark.ApplicationObject,
        spark.read,
        gangs=True,
        eviction_remedy=spark.eviction_remedy,
        name_label="sparkoperator.k8s.io/app-name",
        role_label="spark-role",
        attempt_label="sparkoperator.k8s.io/submission-id",
    ),
    Row(
        kinds.WORKFLOW,
        argo.WorkflowObject,
        eviction_remedy=argo.eviction_remedy,
        selector="workflows.argoproj.io/completed!=true",
    ),
    Row(kinds.KAI_GROUP, kai.GroupObject, kai.read, gangs=True),
    Row(
        kinds.BATCH_JOB,
        builtin.JobObject,
        builtin.read_job,
        eviction_remedy=builtin.eviction_remedy,
        index_label=keys.COMPLETION_INDEX,
    ),
    Row(kinds.VOLCANO_JOB, controlled.VolcanoJobObject, controlled.read_volcano_job),
    Row(kinds.MPI_JOB, controlled.MPIJobObject, controlled.read_mpi_job),
    Row(kinds.CRON_JOB),
    Row(kinds.DEPLOYMENT, builtin.ReplicasObject, builtin.read_replicas),
    # A Deployment's ReplicaSets, which are most of them, need not be read: their names tell.
    Row(
        kinds.REPLICA_SET,
        builtin.ReplicasObject,
        builtin.read_replicas,
        selector=f"!{keys.TEMPLATE_HASH}",
    ),
    Row(
        kinds.STATEFUL_SET,
        builtin.StatefulObject,
        builtin.read_stateful_set,
        index_label="apps.kubernetes.io/pod-index",
    ),
)


def _custom(added: CustomKind) -> Row:
    return Row(
        Kind(added.kind, added.api_version, added.plural, optional=True, deniable=True),
        custom.wire_of(added),
        partial(custom.read, added),
        gangs=True,
        name_label=added.name_label,
        role_label=added.role_label,
        index_label=added.rank_label,
    )


def is_named(kind: Kind, name: str) -> bool:
    return name in (kind.name, str(kind))


class Table:
    """The rows that are in force. An added kind replaces a built-in row of the same kind."""

    def __init__(self, settings: WorkloadKinds) -> None:
        kept = (r for r in ROWS if not any(is_named(r.kind, name) for name in settings.disabled))
        rows = {row.suffix: row for row in (*kept, *map(_custom, settings.kinds))}
        self.rows = tuple(rows.values())
        self._by_type = {(row.kind.api_version, row.kind.name): row for row in self.rows}
        self._by_label = {row.name_label: row for row in self.rows if row.name_label}

    def row(self, api_version: str, kind: str) -> Row | None:
        return self._by_type.get((api_version, kind))

    def owner(self, pod: Meta) -> tuple[Row, str, str] | None:
        """This returns the row, name and UID of a pod's workload. The UID may be unknown."""
        controller = pod.controller
        if controller is None:
            return None
        for label, row in self._by_label.items():
            if name := pod.labels.get(label):
                return row, name, pod.labels.get(row.uid_label, "")
        if _is(controller, kinds.REPLICA_SET) and (hashed := pod.labels.get(keys.TEMPLATE_HASH)):
            found = self.row(kinds.DEPLOYMENT.api_version, kinds.DEPLOYMENT.name)
            return (found, controller.name.removesuffix(f"-{hashed}"), "") if found else None
        found = self.row(controller.api_version, controller.kind)
        return (found, controller.name, controller.uid) if found else None

    def membership(self, pod: Meta, ours: bool) -> Membership | None:
        """A pod that is not ours to group matters only as one that a gang must not wait for."""
        found = self.owner(pod)
        gangs = found is not None and found[0].gangs
        if not gangs and (group := self.named_group(pod)):
            return group
        if not (ours or gangs):
            return None
        if found is None:
            stated = _wishes(pod)
            return None if stated is NO_WISHES else Membership(wishes=stated)
        row, name, uid = found
        labels = pod.labels
        index = labels.get(row.index_label) or pod.annotations.get(row.index_label)
        member = Membership(
            owner=intern(f"{pod.namespace}/{name}{row.suffix}"),
            owner_uid=intern(uid),
            role=intern(labels.get(row.role_label, "").lower()),
            replica=whole_number(labels.get(row.replica_label, "")) or 0,
            index=whole_number(index) if index else None,
            attempt=intern(labels.get(row.attempt_label, "")),
            wishes=_wishes(pod),
        )
        return row.refine(member, pod) if row.refine else member

    def named_group(self, pod: Meta) -> Membership | None:
        """A pod may name a group in Kueue's way, or in KAI's."""
        labels, annotations = pod.labels, pod.annotations
        if name := labels.get(keys.KUEUE_GROUP) or annotations.get(keys.KUEUE_GROUP):
            # Kueue also marks the pods of a StatefulSet so, and those may come one at a time.
            serving = pod.controller is not None and _is(pod.controller, kinds.STATEFUL_SET)
            size = whole_number(annotations.get(keys.KUEUE_GROUP_SIZE, ""))
            if size and not (serving or is_true(annotations.get(keys.KUEUE_FAST_ADMISSION, ""))):
                return Membership(
                    owner=f"{pod.namespace}/{name}/kueue",
                    index=whole_number(labels.get(keys.KUEUE_GROUP_INDEX, "")),
                    size=size,
                    standalone=True,
                    wishes=_wishes(pod),
                )
        name = annotations.get(keys.KAI_GROUP)
        if name and (row := self.row(kinds.KAI_GROUP.api_version, kinds.KAI_GROUP.name)):
            return Membership(owner=f"{pod.namespace}/{name}{row.suffix}", wishes=_wishes(pod))
        return None


@cache
def table_for(settings: WorkloadKinds) -> Table:
    return Table(settings)


def _is(owner: Owner, kind: Kind) -> bool:
    return owner.kind == kind.name and owner.api_version == kind.api_version


def _wishes(pod: Meta) -> Wishes:
    """The pod's own reader takes Volcano's keys, and refuses the pod if one is malformed."""
    try:
        stated = wishes.read(pod)
    except InvalidError:
        return NO_WISHES
    if stated is NO_WISHES:
        return stated
    if keys.QUEUE_NAME in pod.annotations:
        stated = replace(stated, queue="")
    stated = replace(stated, topology=None, options=NO_OPTIONS)
    return NO_WISHES if stated == NO_WISHES else stated
