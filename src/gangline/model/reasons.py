"""Why a pod waits, and what could change that. docs/waiting.md explains each reason."""

from collections.abc import Hashable
from enum import Enum, StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from gangline.model.wording import Cause, sentence


class Reason(StrEnum):
    # The pod or its group.
    INVALID = "Invalid"
    UNSUPPORTED = "Unsupported"
    GATED = "SchedulingGated"
    GROUP_MISSING = "GroupMissing"
    GANG_INCOMPLETE = "GangIncomplete"
    CLAIM_NOT_READY = "ResourceClaimNotReady"
    CLASS_MISSING = "DeviceClassMissing"
    BIND_FAILED = "BindFailed"
    EXTENDER = "WaitingForExtender"
    INTERNAL_ERROR = "InternalError"

    # Its queue.
    QUEUE_MISSING = "QueueMissing"
    QUEUE_BROKEN = "QueueBroken"
    QUEUE_CLOSED = "QueueClosed"
    QUEUE_FORBIDDEN = "QueueForbidden"
    QUEUE_QUOTA = "QueueQuota"
    QUEUE_ORDER = "QueueOrder"
    RUN_TIME = "RunTimeTooLong"
    NAMESPACE_QUOTA = "NamespaceQuota"

    # The nodes.
    NO_MATCHING_NODE = "NoMatchingNode"
    NODES_DRAINING = "NodesDraining"
    NODES_BOOKED = "NodesBooked"
    NODES_EXCLUDED = "NodesExcluded"
    NODES_OVERLOADED = "NodesOverloaded"
    POLICY = "RefusedByPolicy"
    NEVER_FITS = "NeverFits"
    NO_ROOM = "InsufficientResources"
    HOST_PORT = "HostPortInUse"
    POD_AFFINITY = "PodAffinity"
    POD_ANTI_AFFINITY = "PodAntiAffinity"
    TOPOLOGY_SPREAD = "TopologySpread"
    TOPOLOGY = "NetworkTopology"
    NOT_FOUND = "PlacementNotFound"

    # Its volumes.
    VOLUME_CLAIM = "VolumeClaimNotReady"
    VOLUME_ELSEWHERE = "VolumeOutOfReach"
    NO_VOLUME = "NoVolumeAvailable"
    VOLUME_IN_USE = "VolumeInUse"
    ATTACH_LIMIT = "VolumeAttachLimit"

    # Room is on its way.
    PREEMPTING = "WaitingForVictims"


class ClusterEvent(Enum):
    """Broad changes. Any other hashable, such as (Queue, name), is a topic too."""

    ALL = auto()  # a node or a queue changed; every parked job listens for this
    ROOM = auto()  # a booking left a node
    PODS = auto()  # a booking came or went, or its pod's labels changed
    QUOTA = auto()  # a queue's usage fell, or its limits changed
    SHARES = auto()  # demand has changed, and with it the queues' fair shares
    VICTIMS = auto()  # what may be evicted has changed
    RESERVATION = auto()  # a reservation ended
    ALL_TRIED = auto()  # a new leader has learnt all that it can about the jobs that it inherited

    __hash__ = object.__hash__  # Enum's own is written in Python, and topics are looked up often


Topic = Hashable


class Sample(Struct, frozen=True, gc=False):
    """The pod that a message takes as its example."""

    job: str
    name: str
    shape: object


class Refusal(Struct, frozen=True, gc=False):
    """Why a pod or a job waits, and which changes are worth another try."""

    reason: Reason
    cause: Cause
    wake: tuple[Topic, ...] = ()
    sample: Sample | None = None
    notes: tuple[str, ...] = ()
    new_nodes_help: bool = True  # false if what has closed its nodes would close new ones too

    @property
    def message(self) -> str:
        return sentence(self.cause, self.sample.name if self.sample else "", self.notes)

    def awaiting(self, *topics: Topic) -> "Refusal":
        return replace(self, wake=tuple(dict.fromkeys((*self.wake, *topics))))

    def noting(self, *notes: str) -> "Refusal":
        return replace(self, notes=(*self.notes, *notes))
