"""The watched objects as reconcilers see them.

A reconciler reads through a View, which remembers each look-up as a topic. A change touches a few
topics, and whoever read one of those runs again. So no reconciler lists what should wake it, and
one that looked for a missing priority class is woken when the class appears.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from msgspec import Raw, Struct

from gangline.formats import controlled, keys, kinds, wire
from gangline.formats.jobflow import BY_TEMPLATE, FlowObject
from gangline.formats.mpijob import MPIJob
from gangline.formats.volcano_cron_job import CronJobObject
from gangline.formats.volcano_job import VolcanoJob
from gangline.formats.wire import Meta
from gangline.model.api import Kind
from gangline.model.policy import WorkloadKinds

T = TypeVar("T")

Index = Literal["key", "owner", "queue", "parent", "target", "template"]
Topic = tuple[Kind, Index, str]

_JOBS = {(kind.api_version, kind.name) for kind in (kinds.MPI_JOB, kinds.VOLCANO_JOB)}
_CHILDREN = (kinds.SERVICE, kinds.CONFIG_MAP, kinds.NETWORK_POLICY)
_FORMATS: dict[Kind, type] = {
    kinds.MPI_JOB: MPIJob,
    kinds.VOLCANO_JOB: VolcanoJob,
    kinds.VOLCANO_CRON_JOB: CronJobObject,
    kinds.JOB_FLOW: FlowObject,
    kinds.JOB_TEMPLATE: FlowObject,
    kinds.COMMAND: controlled.Command,
    kinds.QUEUE: controlled.Queue,
    kinds.PRIORITY_CLASS: controlled.PriorityClass,
    kinds.VOLUME_CLAIM: wire.Object,
    kinds.NAMESPACE: wire.Object,
    kinds.VOLCANO_GROUP: controlled.Group,
    kinds.COSCHEDULING_GROUP: controlled.Group,
    kinds.BATCH_JOB: controlled.BatchJob,
    kinds.REPLICA_SET: controlled.Workload,
    kinds.STATEFUL_SET: controlled.Workload,
    kinds.DAEMON_SET: controlled.Workload,
}


class KeyPair(Struct, frozen=True):
    private: str
    public: str

    def __repr__(self) -> str:
        return "KeyPair(...)"


class Settings(Struct, frozen=True):
    make_keys: Callable[[Literal["ecdsa", "rsa"]], KeyPair]
    scheduler_names: tuple[str, ...] = ("gangline",)
    gang_scheduling: str = ""
    queue_command_namespaces: tuple[str, ...] = ("default",)  # vcctl uses this one
    workloads: WorkloadKinds = WorkloadKinds()
    mpi_namespace: str = ""  # the only one whose MPIJobs are ours
    cluster_domain: str = ""

    def manages(self, job: MPIJob) -> bool:
        return not job.managed_elsewhere and self.mpi_namespace in ("", job.metadata.namespace)


def decode(kind: Kind, body: Raw | bytes, settings: Settings) -> tuple[Meta, Any]:
    """An object's metadata, and the object unless no controller can have a use for it.

    Raises InvalidError.
    """
    if kind == kinds.POD:
        pod = wire.decode(body, controlled.Pod)
        # Until it is bound, a pod that we gave a group may need that group made again.
        linked = pod.metadata.annotations.get(keys.GROUP_NAME) == pod.own_group
        lone = not pod.grouped or (linked and not pod.spec.node_name)
        if lone and pod.spec.scheduler_name in settings.scheduler_names:
            return pod.metadata, wire.decode(body, controlled.LonePod)
        launcher = pod.metadata.labels.get("training.kubeflow.org/job-role") == "launcher"
        return pod.metadata, pod if launcher or _of_a_job(pod.metadata) else None
    if kind in _CHILDREN:
        meta = wire.decode(body, wire.Object).metadata
        return meta, wire.decode(body, controlled.Child) if _of_a_job(meta) else None
    decoded: Any = wire.decode(body, _FORMATS[kind])
    return decoded.metadata, decoded


def _of_a_job(meta: Meta) -> bool:
    owner = meta.controller
    return owner is not None and (owner.api_version, owner.kind) in _JOBS


def _topics(kind: Kind, item: Any) -> Iterator[Topic]:
    yield kind, "key", item.metadata.key
    if owner := item.metadata.controller:
        yield kind, "owner", owner.uid
    if kind == kinds.VOLCANO_GROUP:
        yield kind, "queue", item.queue
    elif kind == kinds.QUEUE:
        yield kind, "parent", item.spec.parent
    elif kind == kinds.NAMESPACE:
        yield kind, "queue", item.metadata.annotations.get(keys.QUEUE_NAME, "")
    elif kind == kinds.COMMAND:
        yield kind, "target", item.target_key
    elif kind == kinds.VOLCANO_JOB and (template := item.metadata.annotations.get(BY_TEMPLATE)):
        yield kind, "template", template


class ControllerCache:
    def __init__(self) -> None:
        self._objects: dict[Kind, dict[str, Any]] = {}
        self._topics: dict[Topic, dict[str, Any]] = {}

    def all(self, kind: Kind) -> dict[str, Any]:
        return self._objects.setdefault(kind, {})

    def under(self, topic: Topic) -> dict[str, Any]:
        return self._topics.get(topic, {})

    def set(self, kind: Kind, key: str, item: Any) -> list[Topic]:
        """Store an object, or with None forget it. Returns the topics that this touches.

        Their order is fixed, as it becomes the order of passes, and so of writes.
        """
        touched: dict[Topic, None] = {}
        if (old := self.all(kind).pop(key, None)) is not None:
            for topic in _topics(kind, old):
                touched[topic] = None
                del self._topics[topic][key]
                if not self._topics[topic]:
                    del self._topics[topic]
        if item is not None:
            self.all(kind)[key] = item
            for topic in _topics(kind, item):
                touched[topic] = None
                self._topics.setdefault(topic, {})[key] = item
        if kind is kinds.POD and old and item and old.progress == item.progress:
            touched.clear()
        return list(touched)


class View:
    """What one pass of one reconciler may read."""

    def __init__(self, cache: ControllerCache, settings: Settings) -> None:
        self._cache = cache
        self.settings = settings
        self.topics: set[Topic] = set()
        self.read = 0  # how many objects

    def find(self, kind: Kind, index: Index, value: str, _: type[T]) -> list[T]:
        """The objects under a topic, in order of key."""
        self.topics.add((kind, index, value))
        found = self._cache.under((kind, index, value))
        self.read += len(found)
        return [found[key] for key in sorted(found)]

    def get(self, kind: Kind, key: str, as_type: type[T]) -> T | None:
        return next(iter(self.find(kind, "key", key, as_type)), None)

    def owned(self, kind: Kind, owner: Meta, as_type: type[T]) -> dict[str, T]:
        """By name, the objects that `owner` controls."""
        found: list[Any] = self.find(kind, "owner", owner.uid, as_type)
        # A reference across namespaces is void, and anyone who can create a pod can write one.
        return {i.metadata.name: i for i in found if i.metadata.namespace == owner.namespace}
