"""Pod groups, and the objects that say what a group may have."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from msgspec import Struct

from gangline.model.api import Kind
from gangline.model.custom import Marks
from gangline.model.nodes import Topology
from gangline.model.pods import Shape
from gangline.model.quantity import Resources, base_of
from gangline.model.runs import NO_OPTIONS, RunOptions
from gangline.model.selectors import Labels, NodeTerm, Selector, matches

SYSTEM_CLASSES = ("system-cluster-critical", "system-node-critical")
CLASS_SCOPE = "PriorityClass"


def admits(patterns: tuple[str, ...] | None, namespace: str) -> bool:
    """This says whether a queue's list of namespaces, if it has one, includes this one."""
    return patterns is None or any(fnmatchcase(namespace, each) for each in patterns)


class SubgroupPolicy(Struct, frozen=True, gc=False):
    """Matching pods with equal values for `keys` form a gang of their own inside the job."""

    name: str
    selector: Selector = ()
    keys: tuple[str, ...] = ()
    size: int = 1
    minimum: int = 0
    topology: Topology | None = None


class ExpectedPods(Struct, frozen=True, gc=False):
    """A group will have this many pods of one template. Those with its task and labels are them."""

    shape: Shape
    count: int = 1
    task: str = ""
    labels: Labels = {}
    has_claims: bool = False  # for devices, of which none is held
    marks: Labels = {}  # more labels for the placeholders, which a real pod need not have


class Subject(NamedTuple):
    """This is the object that Events about a job are filed under."""

    kind: Kind
    key: str
    uid: str


class TaskTopology(Struct, frozen=True, gc=False):
    """The tasks of each set want, or avoid, each other's nodes. A task alone means its own pods."""

    affinity: tuple[frozenset[str], ...] = ()
    anti_affinity: tuple[frozenset[str], ...] = ()
    order: Mapping[str, int] = {}  # below 0, and lowest first

    def partners(self, task: str) -> tuple[set[str], set[str]]:
        """This returns the tasks that one wants to be with, and those that it avoids."""
        near, apart = (
            {other for tasks in sets if task in tasks for other in tasks - {task} or tasks}
            for sets in (self.affinity, self.anti_affinity)
        )
        return near - apart, apart


class Group(Struct, frozen=True, kw_only=True, gc=False):
    """The key is namespace/name, with a third part where two APIs could share a name."""

    key: str
    uid: str = ""
    created: float = 0.0
    minimum: int = 0
    task_minimums: Mapping[str, int] = {}
    min_resources: Resources = {}  # in thousandths, admitted against the queue
    expected: tuple[ExpectedPods, ...] = ()  # `minimum` includes them
    min_limits: Resources = {}  # the same for its pods' limits, which a ResourceQuota may cap
    min_free: Resources = {}  # must be free in the cluster for the gang to start
    queue: str = ""
    pods_name_queue: bool = False  # of the queues that they name, it has the first by name
    priority_class: str = ""  # with none, it has the highest priority of its pods
    priority: int | None = None  # what admission took from the class, if it did
    may_evict: bool = True
    topology: Topology | None = None
    subgroups: tuple[SubgroupPolicy, ...] = ()
    task_topology: TaskTopology | None = None
    evictable: bool = True
    indivisible: bool = False  # preemption takes all its pods or none
    max_wait_seconds: float = 0.0
    options: RunOptions = NO_OPTIONS
    unsupported: str = ""  # the field that keeps us from scheduling it
    problem: str = ""
    derived: bool = False  # it follows from its pods' owner, and is no object on the API server
    subject: Subject | None = None  # that owner
    controller: str = ""  # of a PodGroup, as name/Kind.group
    identity: str = ""  # shared by the groups of all its attempts, if their keys differ
    hold_periods: int = 1  # room for its expected pods is held for so many times the usual
    marks: Marks | None = None  # for policies in Python

    admitted: bool = False
    started: bool | None = None  # whether it ever had its minimum; None when nobody recorded it
    domain: str = ""


class ForbiddenGroups(Struct, frozen=True, gc=False):
    """We may not read the groups of one API. The key is the third part of their keys."""

    key: str
    resource: str


class GroupCondition(NamedTuple):
    type: str
    cause: str  # what the message starts with; only a new cause is worth an Event
    message: str


class GroupStatus(NamedTuple):
    phase: str
    running: int
    succeeded: int
    failed: int
    conditions: tuple[GroupCondition, ...] = ()

    def without_conditions(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "conditions"}


class Queue(Struct, frozen=True, kw_only=True, gc=False):
    """Amounts are in thousandths. One for a pool is under the name that `pooled` gives."""

    key: str
    parent: str = ""
    weight: int = 1
    priority: int = 0
    capability: Resources = {}
    deserved: Resources = {}
    guarantee: Resources = {}
    reclaimable: bool = True
    open: bool = True
    fifo: bool = False
    namespaces: tuple[str, ...] | None = None  # patterns of those that may use it; None for all
    nodes: Selector = ()
    node_preferences: tuple[tuple[int, NodeTerm], ...] = ()
    rules: Mapping[str, Any] = {}  # the fields of RunRules that it states
    problem: str = ""

    @property
    def stated(self) -> dict[str, int]:
        """This is the quota that the queue is owed whatever the weights say."""
        stated = dict(self.deserved)
        if not self.guarantee:
            return stated
        return stated | {r: max(n, stated.get(r, 0)) for r, n in self.guarantee.items()}

    def deserves(self, resource: str) -> int | None:
        """If it names only pools of the resource, it deserves their sum. None goes by weight."""
        if not self.deserved:
            return None
        parts = [n for r, n in self.deserved.items() if base_of(r) == resource]
        return self.deserved.get(resource, sum(parts) if parts else None)


class PriorityClass(Struct, frozen=True, gc=False):
    key: str
    value: int
    default: bool = False
    may_evict: bool = True


class DisruptionBudget(Struct, frozen=True, gc=False):
    """A PodDisruptionBudget."""

    key: str
    selector: Selector | None
    allowed: int
    # The keys of pods whose eviction `allowed` already reflects.
    disrupted: frozenset[str] = frozenset()


class ResourceQuota(Struct, frozen=True, gc=False):
    """A ResourceQuota, by its own keys, in thousandths."""

    key: str
    hard: Resources
    used: Resources = {}
    scoped: bool = False
    classes: Selector | None = None  # its requirements on CLASS_SCOPE, if it has any

    def covers(self, priority_class: str) -> bool:
        return self.classes is not None and matches(self.classes, {CLASS_SCOPE: priority_class})
