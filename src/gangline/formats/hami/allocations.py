"""The pod annotations that tell a device plugin which cards to give, and that record it."""

import re
from collections.abc import Mapping, Sequence

from gangline.formats.hami.hooks.base import Given
from gangline.formats.hami.hooks.table import hook_for
from gangline.formats.hami.protocol import LARGEST, Vendor
from gangline.formats.hami.stated import Stated
from gangline.formats.hami.vendors import Vendors
from gangline.model.cards import Card, Container, Share, Stage

NODE_LABEL = "hami.io/vgpu-node"

_DEVICE = re.compile(r"([^,]+),[^,]*,(\d{1,10}),(\d{1,10})(?:,.*)?", re.ASCII)


def phase_key(vendor: Vendor) -> str:
    return f"{vendor.domain}/bind-phase"


def has_failed(annotations: Mapping[str, str]) -> bool:
    return "failed" in map(annotations.get, ("hami.io/bind-phase", "volcano.sh/bind-phase"))


def allocation(vendor: Vendor, given: Given) -> dict[str, str]:
    """The annotations to bind a pod with."""
    hook, segments = hook_for(vendor), given.by_container()
    spelled = [
        "".join(
            _device(vendor, given.cards[share.card], hook.written(given, share)) for share in own
        )
        for own in segments
    ]
    # HAMi's plugin matches segments to containers by position, so empty ones must stay.
    devices = ";".join(filter(None, spelled)) if vendor.volcano else ";".join(spelled) + ";"
    annotations = {
        f"{vendor.domain}/vgpu-node": given.node,
        f"{vendor.domain}/vgpu-time": given.seconds,
        f"{vendor.domain}/bind-time": given.seconds,
        phase_key(vendor): "allocating",
        vendor.allocated_key: devices,
    }
    if vendor.writes_to_allocate:
        annotations[vendor.to_allocate_key] = devices
    return annotations | hook.annotations(given)


def _device(vendor: Vendor, card: Card, share: Share) -> str:
    word = card.model if vendor.writes_model else vendor.word
    return f"{share.card},{word},{share.memory_mib},{share.cores}:"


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
    shares = [
        Share(container, device[1], min(int(device[2]), LARGEST), min(int(device[3]), LARGEST))
        for container, segment in _segments(vendor, containers, text)
        for device in filter(None, map(_DEVICE.fullmatch, segment.split(":")))
    ]
    return hook_for(vendor).read(shares, annotations)


def _segments(
    vendor: Vendor, containers: Sequence[Stated], text: str
) -> list[tuple[Container, str]]:
    """HAMi drops the empty segments on some nodes, so go by the containers that ask."""
    filled = [(i, segment) for i, segment in enumerate(text.split(";")) if segment]
    asking = [
        stated.container
        for stated in containers
        if str(stated.amounts.get(vendor.count, 0)) != "0"
        or (vendor.implies_count and not stated.amounts.keys().isdisjoint(vendor.details))
    ]
    if len(asking) == len(filled):
        return [
            (container, segment) for container, (_, segment) in zip(asking, filled, strict=True)
        ]
    return [
        (containers[i].container if i < len(containers) else Container(i, "", Stage.APP), segment)
        for i, segment in filled
    ]
