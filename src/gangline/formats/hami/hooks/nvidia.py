"""MIG instances, which HAMi's plugin places freely and Volcano's in fixed geometries."""

import re

import msgspec
from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Given, Hook, as_json
from gangline.formats.hami.registers import Host, Placement
from gangline.formats.hami.stated import Stated
from gangline.formats.wire import Wire, decode
from gangline.model.cards import GEOMETRY, Card, CardRequest, Profile, Share, Stage
from gangline.model.errors import InvalidError, UnsupportedError

MIG_ALLOCATIONS = "hami.io/vgpu-mig-allocations"

_IN_GEOMETRY = re.compile(r"(.+)\[([^-]+)-(\d{1,2})\]", re.ASCII)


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


class Nvidia(Hook):
    def annotations(self, given: Given) -> dict[str, str]:
        instances = [
            _Instance(index, i, share.card, share.profile, Placement(*share.span))
            for index, own in enumerate(given.by_container())
            for i, share in enumerate(own)
            if share.span
        ]
        return {MIG_ALLOCATIONS: as_json(instances)} if instances else {}

    def read(self, shares: list[Share], annotations: Annotations) -> list[Share]:
        # Instances are listed in the order of the devices, and their own indexes may be misaligned.
        left = _instances(annotations)
        return [left[s.card].pop(0).describe(s) if left.get(s.card) else s for s in shares]


def _instances(annotations: Annotations) -> dict[str, list[_MadeInstance]]:
    by_card: dict[str, list[_MadeInstance]] = {}
    if text := annotations.get(MIG_ALLOCATIONS):
        try:
            for instance in decode(text.encode(errors="replace"), list[_MadeInstance]):
                by_card.setdefault(instance.card, []).append(instance)
        except InvalidError:
            return {}
    return by_card


class Volcano(Hook):
    """An instance is named `GPU-aa[group2-3]`: its card, its geometry and its place in that."""

    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        request = super().request(stated, annotations)
        if request and stated.container.stage is not Stage.APP:
            raise UnsupportedError(stated.field, f"{self.vendor.count} is for app containers only")
        return request

    def cards(self, host: Host) -> list[Card]:
        return [
            card if card.profiles is None else replace(card, profiles=self._profiles(card.model))
            for card in super().cards(host)
        ]

    def _profiles(self, model: str) -> tuple[Profile, ...]:
        """An idle card takes the first geometry with an instance that is large enough."""
        known = [g for g in self.vendor.geometries if any(name in model for name in g.models)]
        profiles = []
        for geometry in (each for each in known if each.models == known[0].models):
            first, instances = self._names().index(geometry.name) * GEOMETRY, geometry.instances
            for kind in sorted(dict.fromkeys(instances), key=lambda kind: kind.memory):
                spans = tuple((first + i, 1) for i, one in enumerate(instances) if one == kind)
                profiles.append(Profile(kind.name, kind.memory, 0, spans))
        return tuple(profiles)

    def _names(self) -> list[str]:
        return list(dict.fromkeys(geometry.name for geometry in self.vendor.geometries))

    def written(self, given: Given, share: Share) -> Share:
        if not share.span:
            return share
        geometry, place = divmod(share.span[0], GEOMETRY)
        return replace(share, card=f"{share.card}[{self._names()[geometry]}-{place}]")

    def read(self, shares: list[Share], annotations: Annotations) -> list[Share]:
        return list(map(self._in_geometry, shares))

    def _in_geometry(self, share: Share) -> Share:
        if not (match := _IN_GEOMETRY.fullmatch(share.card)):
            return share
        card, name, place = match.groups()
        names = self._names()
        span = (names.index(name) * GEOMETRY + int(place), 1) if name in names else None
        return replace(share, card=card, span=span)
