"""The rows in which the commands and the dashboard show a cluster.

Times are Unix seconds. Amounts are in GPUs, CPUs and bytes, and may be fractions.
"""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

VOLCANO_JOB = "VolcanoJob"  # its own kind is Job, like Kubernetes'

_SHORT = {"vcjob": VOLCANO_JOB, "vj": VOLCANO_JOB, "pg": "PodGroup", "po": "Pod"}
_SHORT |= {"deploy": "Deployment", "sts": "StatefulSet", "lws": "LeaderWorkerSet"}


class Row(Struct, gc=False, kw_only=True, rename="camel"):
    """A list may have 140,000 rows, so they are hidden from the garbage collector."""


class JobName(NamedTuple):
    """A workload goes by the name and kind of the object that its user created."""

    namespace: str
    kind: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


@lru_cache(maxsize=256)
def is_kind(kind: str, typed: str) -> bool:
    """People type a kind as they would for kubectl: in any case, plural, short or with a group."""
    word, _, group = typed.lower().partition(".")
    if group == "batch.volcano.sh" and word in ("job", "jobs"):
        return kind == VOLCANO_JOB
    return word in ("", kind.lower(), f"{kind.lower()}s") or _SHORT.get(word) == kind


class JobState(StrEnum):
    WAITING = "Waiting"
    STARTING = "Starting"  # it has room, but its pods are yet to be created or bound
    RUNNING = "Running"  # some of its pods may still wait
    ENDING = "Ending"
    SUSPENDED = "Suspended"  # the scheduler knows no such job, as it has no pods
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class JobFilter(Struct, frozen=True, kw_only=True):
    """An empty field matches every job."""

    namespace: str = ""
    kind: str = ""  # in any case
    name: str = ""
    text: str = ""  # a part of its name, or of its group's or a pod's
    queue: str = ""  # or any queue below it
    node: str = ""
    reason: str = ""  # in any case
    # Waiting also matches a job that runs in part. By default, jobs that have ended are left out.
    states: frozenset[JobState] = frozenset()


class JobQuestion(JobFilter, frozen=True, kw_only=True):
    limit: int | None = None


class PodRow(Row, kw_only=True):
    name: str
    state: JobState
    node: str
    rack: str
    gpus: float
    devices: tuple[str, ...]


class JobRow(Row, kw_only=True):
    namespace: str
    kind: str
    name: str
    state: JobState
    queue: str  # empty for another scheduler's pods, which are listed if they hold GPUs
    priority: int
    created: float
    minimum: int = 1  # of pods, for the group that is next in line
    running_pods: int = 0
    waiting_pods: int = 0
    gpus: float = 0.0  # that it holds
    waiting_gpus: float = 0.0
    models: tuple[str, ...] = ()  # of those that it holds
    place: int | None = None  # in its queue's line, from 1
    reason: str = ""
    message: str = ""
    expected_start: float | None = None  # known once it has reserved its nodes
    started: float | None = None
    expected_end: float | None = None  # by its stated run time, or its queue's limit
    nodes: tuple[str, ...] = ()
    racks: tuple[str, ...] = ()
    scheduled_as: str = ""  # the namespace/name of its group or pod that is next in line
    pods: tuple[PodRow, ...] = ()  # only on request


class JobList(Row, kw_only=True):
    jobs: list[JobRow]
    total: int  # of those that match, which a limit may have cut short
    tenant: str = ""  # the only namespace that the asker may view, if so


class Amount(Row, kw_only=True):
    """This is how a queue stands for one resource, with all the queues below it."""

    resource: str
    pool: str  # a GPU model or node group; empty for the whole cluster
    used: float
    waiting: float  # in a pool, only for the pods that can go to no other model
    quota: float | None  # the larger of `deserved` and `guarantee`; for the root, the capacity
    borrowed: float | None  # the use beyond the quota
    fair_share: float | None
    guarantee: float | None
    capability: float | None


class QueueRow(Row, kw_only=True):
    name: str
    parent: str
    depth: int
    leaf: bool
    weight: int
    state: str  # Open, Closed, Broken or Missing
    problem: str
    running_jobs: int
    waiting_jobs: int
    amounts: list[Amount]
    gpu_hours: dict[str, float] = {}  # by model, in this calendar month; only from the history


class QueueList(Row, kw_only=True):
    queues: list[QueueRow]
    unrecorded: str  # why there are no GPU-hours


class Holder(Row, kw_only=True):
    pod: str
    job: JobName
    queue: str
    gpus: float  # pods that share one claim each show all of it


class CardRow(Row, kw_only=True):
    id: str  # empty where the kubelet picks the card
    model: str
    used: float  # from 0 to 1: what no further pod can have
    problem: str  # why no new pod can use it
    holders: list[Holder]
    # For a shared card: what is used of its memoryMiB, cores and slots, and what it has.
    shares: dict[str, tuple[int, int]]


class NodeState(StrEnum):
    READY = "Ready"
    NOT_READY = "NotReady"
    DELETED = "Deleted"  # pods are still bound to it
    CORDONED = "Cordoned"
    TAINTED = "Tainted"
    EXCLUDED = "Excluded"
    BOOKED = "Booked"  # by a window
    SPARE = "Spare"
    HELD = "Held"  # for the successors of lost pods
    RESERVED = "Reserved"  # for a job that waits


OPEN_STATES = (NodeState.READY, NodeState.SPARE, NodeState.HELD, NodeState.RESERVED)


class Gpus(Row, kw_only=True):
    """The parts add up to the total."""

    total: float = 0.0
    used: float = 0.0
    free: float = 0.0
    stranded: float = 0.0  # idle, but their node has too little else left for any GPU pod
    held: float = 0.0  # idle, but kept for a job or a queue
    unusable: float = 0.0  # idle, and closed to new work


class NodeRow(Row, kw_only=True):
    name: str
    pool: str  # its GPU model, or else its node group
    rack: str
    state: NodeState
    problems: tuple[str, ...]  # the causes of its state, and of its unusable cards
    taints: tuple[str, ...]
    gpus: Gpus
    free_whole: bool  # all its GPUs are free
    cpus: tuple[float, float]  # used, and allocatable
    memory: tuple[float, float]
    windows: tuple[str, ...]  # active or coming, soonest first
    cards: list[CardRow] = []  # only on request

    @property
    def is_bad(self) -> bool:
        return bool(self.gpus.unusable) or self.state not in (*OPEN_STATES, NodeState.BOOKED)


class RackRow(Row, kw_only=True):
    """These are the nodes of one pool, in one rack or (with None) in all."""

    pool: str
    rack: str | None
    nodes: int = 0
    free_nodes: int = 0
    bad_nodes: int = 0  # unusable, or with an unusable card
    gpus: Gpus
    windows: tuple[str, ...] = ()


class WindowRow(Row, kw_only=True):
    name: str
    start: float
    end: float | None
    use: str
    nodes: int


class NodeList(Row, kw_only=True):
    racks: list[RackRow]  # each pool, followed by its racks
    nodes: list[NodeRow]
    windows: list[WindowRow]
