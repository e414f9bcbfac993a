"""Why a pod waits, and what could change that. docs/reasons.md explains each reason."""

from collections.abc import Hashable
from enum import Enum, StrEnum, auto

from msgspec import Struct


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
    INTERNAL_ERROR = "InternalError"

    # Its queue.
    QUEUE_MISSING = "QueueMissing"
    QUEUE_BROKEN = "QueueBroken"
    QUEUE_CLOSED = "QueueClosed"
    QUEUE_QUOTA = "QueueQuota"
    QUEUE_ORDER = "QueueOrder"
    NAMESPACE_QUOTA = "NamespaceQuota"

    # The nodes.
    NO_MATCHING_NODE = "NoMatchingNode"
    NODES_DRAINING = "NodesDraining"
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
    VICTIMS = auto()  # what may be evicted has changed
    RESERVATION = auto()  # a reservation ended


Topic = Hashable


class Sample(Struct, frozen=True, gc=False):
    """The pod that a message takes as its example."""

    job: str
    name: str
    shape: object


class Refusal(Struct, frozen=True, gc=False):
    reason: Reason
    message: str
    wake: tuple[Topic, ...] = ()
    sample: Sample | None = None


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
