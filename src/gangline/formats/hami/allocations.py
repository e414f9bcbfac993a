"""The pod annotations that tell a device plugin which cards to give, and that record it."""

import re
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gangline.formats.hami.nodes import Placement
from gangline.formats.hami.requests import Stated
from gangline.formats.hami.vendors import LARGEST, Vendor, Vendors
from gangline.formats.wire import Wire, decode
from gangline.model.cards import Card, Container, Share, Stage
from gangline.model.errors import InvalidError

MIG_ALLOCATIONS = "hami.io/vgpu-mig-allocations"
NODE_LABEL = "hami.io/vgpu-node"

_DEVICE = re.compile(r"([^,]+),[^,]*,(\d{1,10}),(\d{1,10})(?:,.*)?", re.ASCII)


class _Instance(Wire, omit_defaults=False):
    container_index: int = 0
    device_index: int = 0
    card: str = msgspec.field(name="gpuUUID", default="")
    profile: str = ""
    placement: Placement = Placement()


class _MadeInstance(_Instance):
    """With what the device plugin adds."""

    uuid: str = msgspec.field(name="migUUID", default="")
    gpu_instance: int = msgspec.field(name="gpuInstanceID", default=0)
    compute_instance: int = msgspec.field(name="computeInstanceID", default=0)

    def describe(self, share: Share) -> Share:
        span = self.placement.start, self.placement.size
        made = (self.uuid, self.gpu_instance, self.compute_instance) if self.uuid else None
        return replace(share, profile=self.profile, span=span, instance=made)


def phase_key(vendor: Vendor) -> str:
    return f"{vendor.domain}/bind-phase"


def has_failed(annotations: Mapping[str, str]) -> bool:
    return "failed" in map(annotations.get, ("hami.io/bind-phase", "volcano.sh/bind-phase"))


def allocation(
    vendor: Vendor,
    node: str,
    cards: Mapping[str, Card],
    shares: Sequence[Share],
    containers: int,
    now: float,
) -> dict[str, str]:
    """The annotations to bind a pod with. `containers` counts all of them, init ones too."""
    segments: list[list[Share]] = [[] for _ in range(containers)]
    for share in shares:
        segments[share.container.index].append(share)
    spelled = [
        "".join(_device(vendor, cards[share.card], share) for share in segment)
        for segment in segments
    ]
    # HAMi's plugin matches segments to containers by position, so empty ones must stay.
    devices = ";".join(filter(None, spelled)) if vendor.volcano else ";".join(spelled) + ";"
    annotations = {
        f"{vendor.domain}/vgpu-node": node,
        f"{vendor.domain}/vgpu-time": str(int(now)),
        f"{vendor.domain}/bind-time": str(int(now)),
        phase_key(vendor): "allocating",
        vendor.to_allocate_key: devices,
        vendor.allocated_key: devices,
    }
    instances = [
        _Instance(index, i, share.card, share.profile, Placement(*share.span))
        for index, segment in enumerate(segments)
        for i, share in enumerate(segment)
        if share.span
    ]
    if instances:
        annotations[MIG_ALLOCATIONS] = msgspec.json.encode(instances).decode()
    if vendor.writes_profile:
        first = shares[0]
        units = first.memory_mib // 256
        annotations["CAMBRICON_DSMLU_ASSIGNED"] = "false"
        annotations["CAMBRICON_DSMLU_PROFILE"] = f"{cards[first.card].index}_{first.cores}_{units}"
    if vendor.templates:
        names = {template.memory: template.name for template in vendor.templates}
        parts = [
            {"UUID": share.card, "temp": names[share.memory_mib], "memory": share.memory_mib}
            for share in shares
        ]
        parts = [{key: value for key, value in part.items() if value} for part in parts]
        annotations["predicate-time"] = str(int(now))
        annotations[f"huawei.com/{vendor.word}"] = msgspec.json.encode(parts).decode()
    return annotations


def _device(vendor: Vendor, card: Card, share: Share) -> str:
    word = card.model if vendor.writes_model else vendor.word
    return f"{card.id},{word},{share.memory_mib},{share.cores}:"


def read_shares(
    vendors: Vendors, containers: Sequence[Stated], annotations: Mapping[str, str]
) -> tuple[Share, ...]:
    """What a bound pod says it holds. Never raises: its spec is charged for what is unreadable."""
    shares = []
    for vendor in vendors.supported:
        if text := annotations.get(vendor.allocated_key):
            shares += _shares(vendor, containers, text, annotations)
    return tuple(shares)


def _shares(
    vendor: Vendor, containers: Sequence[Stated], text: str, annotations: Mapping[str, str]
) -> list[Share]:
    # Instances are listed in the order of the devices, and their own indexes may be misaligned.
    instances = _instances(annotations)
    shares = []
    for container, segment in _segments(vendor, containers, text):
        for device in filter(None, map(_DEVICE.fullmatch, segment.split(":"))):
            card = device[1]
            memory_mib, cores = min(int(device[2]), LARGEST), min(int(device[3]), LARGEST)
            share = Share(container, card, memory_mib, cores)
            shares.append(instances[card].pop(0).describe(share) if instances.get(card) else share)
    return shares


def _segments(
    vendor: Vendor, containers: Sequence[Stated], text: str
) -> list[tuple[Container, str]]:
    """HAMi drops the empty segments on some nodes, so go by the containers that ask."""
    filled = [(i, segment) for i, segment in enumerate(text.split(";")) if segment]
    asking = [
        stated.container
        for stated in containers
        if str(stated.amounts.get(vendor.count, 0)) != "0"
        or (vendor.volcano and vendor.memory in stated.amounts)
    ]
    if len(asking) == len(filled):
        return [
            (container, segment) for container, (_, segment) in zip(asking, filled, strict=True)
        ]
    return [
        (containers[i].container if i < len(containers) else Container(i, "", Stage.APP), segment)
        for i, segment in filled
    ]


def _instances(annotations: Mapping[str, str]) -> dict[str, list[_MadeInstance]]:
    by_card: dict[str, list[_MadeInstance]] = {}
    if text := annotations.get(MIG_ALLOCATIONS):
        try:
            for instance in decode(text.encode(errors="replace"), list[_MadeInstance]):
                by_card.setdefault(instance.card, []).append(instance)
        except InvalidError:
            return {}
    return by_card
