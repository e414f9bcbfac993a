"""Pods, and the shapes that they share."""

from enum import StrEnum

from msgspec import Struct

from gangline.model.affinity import InterPodTerms
from gangline.model.api import Json
from gangline.model.cards import CardAsk, Share
from gangline.model.custom import Marks
from gangline.model.devices import Allocation, ClaimCost, ClaimRef, ClaimSpec
from gangline.model.membership import Membership
from gangline.model.nodes import Topology
from gangline.model.numa import NumaAsk
from gangline.model.quantity import Resources
from gangline.model.reasons import Refusal
from gangline.model.runs import NO_OPTIONS, RunOptions
from gangline.model.selectors import Labels, NodeSelector, NodeTerm, Selector, Toleration
from gangline.model.volumes import Mount

QUEUE_GATE = "scheduling.volcano.sh/queue-allocation-gate"


class Port(Struct, frozen=True, gc=False):
    number: int
    protocol: str = "TCP"
    address: str = ""  # empty for every address


class Shape(Struct, frozen=True, eq=False, weakref=True):
    """What a pod asks of a node. Equal shapes are one object, so identity is equality."""

    namespace: str
    requests: Resources  # taken from the node's allocatable
    charge: Resources  # taken from the queue, in thousandths
    pod_level_spare: Resources = {}  # what its pod-level requests leave beyond its containers'
    node_selector: Selector = ()
    node_affinity: NodeSelector | None = None
    node_preferences: tuple[tuple[int, NodeTerm], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    features: tuple[str, ...] = ()  # that its node must declare
    ports: tuple[Port, ...] = ()
    inter_pod: InterPodTerms | None = None
    cards: CardAsk | None = None
    numa: NumaAsk | None = None
    refusal: Refusal | None = None  # copied to each pod


class Grant(Struct, frozen=True, gc=False):
    """Something that a pod is given with its node: a share of a card, a device, a volume."""

    def devices(self) -> list[Json]:
        """Its entries in the `devices` of a plan."""
        return []


class ClaimGrant(Grant, frozen=True, gc=False):
    """A claim's devices. The claim for extended resources is yet to be made, so has no UID."""

    key: str
    uid: str
    spec: ClaimSpec
    allocation: Allocation
    fresh: bool = True  # false if the claim had them already

    def devices(self) -> list[Json]:
        return [
            {"claim": self.key, "request": result.request, "id": "/".join(result.device)}
            for result in self.allocation.results
        ]


class NodeCostGrant(Grant, frozen=True, gc=False):
    """A pod's devices cost its node this. Once it is bound, its status and its shape have it."""

    claims: tuple[ClaimCost, ...]
    extra: Resources  # beyond the pod's requests


class Held(Grant, frozen=True):
    """The shares of cards that a pod was given, or that a bound pod says it has."""

    shares: tuple[Share, ...] = ()
    initialized: bool = False  # once true, init containers hold nothing but their partitions
    failed: bool = False  # the device plugin could not give them

    def devices(self) -> list[Json]:
        return [
            {
                "container": s.container.name,
                "id": s.card,
                "memoryMiB": s.memory_mib,
                "cores": s.cores,
            }
            | ({"profile": s.profile} if s.profile else {})
            for s in self.shares
        ]


def held_in(grants: tuple[Grant, ...]) -> Held | None:
    return next((grant for grant in grants if isinstance(grant, Held)), None)


class VolumeGrant(Grant, frozen=True, gc=False):
    """What a waiting volume claim gets: a free volume, or a new one provisioned for a node."""

    claim: str
    uid: str
    storage_class: str
    volume: str = ""
    node: str = ""
    pool: str = ""  # the reported capacity that the new volume's size counts against
    size: int = 0


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    UNKNOWN = "Unknown"


LARGEST_TERM = 2**53


class Terms(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True, rename="camel"):
    """A pod keeps the terms that it was bound on until it ends, whatever is edited meanwhile."""

    queue: str
    group: str = ""
    priority: int = 0  # of its job
    priority_class: str = ""  # of its group
    evictable: bool = True
    cooldown_seconds: int = 0
    backfilled_until: int = 0
    run_seconds: int = 0  # as it stated
    limit_seconds: int = 0  # its queue's time limit for it
    began: int = 0  # it carries on a run that started then, in room that was held for it
    borrowed: bool = False  # it runs in room that is held for another job, which may take it back
    turn_until: int = 0  # past use let it start above its queue's share, which it may keep so long
    moved: bool = False  # it succeeds a pod that was moved for another job
    assumed: bool = False  # it came with no record, so these are what it had when we first saw it


class Pod(Struct, frozen=True, kw_only=True, gc=False):
    """The scheduler keeps this much of a pod. What alike pods have in common is in `shape`."""

    uid: str
    namespace: str
    name: str
    shape: Shape
    labels: Labels = {}
    marks: Marks | None = None  # for policies in Python
    created: float = 0.0
    ours: bool = True
    incumbent: bool = False  # another batch scheduler answers for it, and for its group's queue
    placeholder: bool = False  # no real pod: it keeps room, in its queue's name, for one to come
    held_for: str = ""  # for a placeholder outside any gang, the key of its hold
    spare: bool = False  # such a placeholder keeps its whole node, as a spare

    group: str = ""  # its Group's key; without one it is a gang of one
    membership: Membership | None = None  # from which its workload's group is derived
    task: str = ""
    rank: int = 0
    priority: int = 0
    task_priority: int = 0  # orders it inside its job
    queue: str = ""  # for a pod with no group
    topology: Topology | None = None
    mounts: tuple[Mount, ...] = ()
    gates: tuple[str, ...] = ()
    uses_queue_gate: bool = False  # it has the queue allocation gate, or has passed it
    claims: tuple[ClaimRef, ...] = ()
    consumes: str = ""  # the ProvisioningRequest that it waits for
    refusal: Refusal | None = None  # set when it is invalid or unsupported

    terms: Terms | None = None  # from the decision to bind it
    node: str = ""
    nominated: str = ""
    grants: tuple[Grant, ...] = ()  # what it holds, once bound
    phase: Phase = Phase.PENDING
    terminating: bool = False
    started: float = 0.0
    ended: float = 0.0  # once it has finished, if its containers say when
    disrupted: str = ""  # the reason of its DisruptionTarget condition, while that holds

    may_evict: bool = True
    evictable: bool = True
    cooldown_seconds: float = 0.0
    options: RunOptions = NO_OPTIONS
    checkpointed: float = 0.0  # when it last saved its work, if it says
    ends_at: float = 0.0  # we have given it notice for this time
    run_seconds: float = 0.0  # 0 when unknown
    deadline_seconds: float = 0.0  # the run time that its kubelet enforces, or 0
    backfilled_until: float = 0.0
    grace_seconds: float = 30.0  # it may take this long to stop
    failed_for: str = ""  # its owner's UID, or its own, if it failed and its node may be to blame
    endless: bool = False  # a service, which nobody should wait for
    leads: bool = False  # a driver, master or launcher, without which its job ends
    owner: str = ""  # the UID of the pod that owns it, and takes it along when it goes
    replaceable: bool = False  # a controller recreates it
    maker: str = ""  # the key of that Workload, or else the controller's namespace and UID
    controller: str = ""  # as name/Kind.group, for people to know it by

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase is Phase.SUCCEEDED or self.phase is Phase.FAILED
