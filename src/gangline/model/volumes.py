"""Persistent storage: what pods mount, claims, volumes, and what provisions and attaches them."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gangline.model.selectors import Labels, NodeSelector, Selector, matches

# The nodes from which some storage can be used. None stands for all of them.
Reach = NodeSelector | None

# The labels that locate a volume, each with the node label that counts where a node lacks it.
ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology", "failure-domain.beta")
    for level in ("zone", "region")
}


class Attachment(NamedTuple):
    """What takes one of a driver's slots on a node, however many pods there use it."""

    driver: str
    handle: str


class Mount(Struct, frozen=True, gc=False):
    """A claim that a pod uses, or a disk written into its spec."""

    key: str  # a claim's namespace/name, or words that identify a disk
    inline: bool = False
    ephemeral: bool = False  # the claim must have been made for this pod
    exclusive: bool = False  # no other pod on the node may use the disk
    attachment: Attachment | None = None


class VolumePhase(StrEnum):
    """Of a claim or a volume. Only a file can hold one with no phase."""

    NONE = ""
    PENDING = "Pending"
    AVAILABLE = "Available"
    BOUND = "Bound"
    LOST = "Lost"
    RELEASED = "Released"
    FAILED = "Failed"


class Traits(Struct, frozen=True, gc=False):
    """What a claim asks for and a volume offers, apart from size."""

    storage_class: str
    modes: frozenset[str]
    block: bool = False
    attributes: str = ""
    selector: Selector = ()  # a claim's, over the labels of volumes

    @property
    def single_pod(self) -> bool:
        return "ReadWriteOncePod" in self.modes

    @property
    def many_nodes(self) -> bool:
        return "ReadWriteMany" in self.modes or "ReadOnlyMany" in self.modes

    def met_by(self, volume: "Volume") -> bool:
        offered = volume.traits
        return (
            self.storage_class == offered.storage_class
            and self.block == offered.block
            and self.attributes == offered.attributes
            and self.modes <= offered.modes
            and matches(self.selector, volume.labels)
        )


class VolumeClaim(Struct, frozen=True, gc=False):
    key: str
    uid: str
    traits: Traits
    size: int
    phase: VolumePhase
    volume: str = ""
    bound: bool = False  # naming a volume is not enough: the volume controller must have agreed
    selected_node: str = ""  # where its volume is being provisioned
    owner: str = ""  # the UID of its controller
    terminating: bool = False


class Volume(Struct, frozen=True, gc=False):
    key: str
    traits: Traits
    size: int
    phase: VolumePhase
    reach: Reach = None
    zones: Selector = ()  # from its zone and region labels
    labels: Labels = {}
    claim: str = ""  # the UID of the claim that it is kept for, or else that claim's key
    attachment: Attachment | None = None
    terminating: bool = False

    @property
    def free(self) -> bool:
        return self.phase is VolumePhase.AVAILABLE and not (self.claim or self.terminating)

    def kept_for(self, claim: VolumeClaim) -> bool:
        return self.claim in (claim.uid, claim.key)


class StorageClass(Struct, frozen=True, gc=False):
    key: str
    driver: str  # empty if it provisions nothing
    waits: bool  # its claims are bound only once a pod has a node
    reach: Reach = None


class CSIDriver(Struct, frozen=True, gc=False):
    key: str
    reports_capacity: bool
    required: bool = False  # its volumes fit only nodes whose CSINode lists it


class CSIStorageCapacity(Struct, frozen=True, gc=False):
    """What a driver says that it can still provision for some nodes."""

    key: str
    storage_class: str
    reach: Reach
    largest: int  # volume
    total: int


class CSINode(Struct, frozen=True, gc=False):
    key: str
    limits: Mapping[str, int]  # attachments, by driver
    topology: Mapping[str, tuple[str, ...]]  # the labels that locate the node, by driver
    drivers: tuple[str, ...] = ()


class VolumeAttachment(Struct, frozen=True, gc=False):
    """A volume that is attached to a node, which it may still be after its pods have gone."""

    key: str
    node: str
    driver: str
    volume: str
