"""Enflame's DRS. A container gets one of the profiles that its node lists, such as 3g.20gb."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Given, Hook, as_json
from gangline.formats.hami.protocol import LARGEST
from gangline.formats.hami.registers import Amount, Host, Listed, to_cards
from gangline.formats.hami.stated import Stated, memory_of
from gangline.formats.wire import Wire
from gangline.model.cards import Card, CardPolicy, CardRequest, Profile
from gangline.model.errors import InvalidError

_PROFILE = re.compile(r"([1-9]\d{0,2})g?\.([1-9]\d{0,3})(gb)?", re.ASCII | re.IGNORECASE)
# Users write memory in GiB or in MiB, and only its size tells which.
_MOST_GIB = 256


class _Device(Wire):
    capacity: Annotated[int, Meta(gt=0, le=LARGEST)]
    index: Amount | None = None
    minor: str = ""


class _Capacity(Wire):
    devices: tuple[_Device, ...] = ()
    profiles: dict[str, str] = {}


class Enflame(Hook):
    def cards(self, host: Host) -> list[Card]:
        text = host.annotations[self.vendor.register].encode(errors="replace")
        try:  # its numbers may be in quotes
            capacity = msgspec.json.decode(text, type=_Capacity, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidError("", str(error).replace("`", "").replace("$.", "")) from None
        sizes = _sizes(capacity.profiles)
        memory_mib = max(size.memory_mib for size in sizes)
        cards = []
        for place, device in enumerate(capacity.devices):
            i = place if device.index is None else device.index
            name = f"{host.name}-enflame-drs-{i}"
            listed = Listed(
                name, self.vendor.word, i, device.capacity, memory_mib, 100, health=True
            )
            (card,) = to_cards(self.vendor, [listed])
            cards.append(replace(card, sizes=sizes, minor=device.minor.strip() or str(i)))
        return cards

    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        vendor = self.vendor
        slices = stated.number(vendor.count, LARGEST)
        memory_mib, _ = memory_of(vendor, stated)
        cores = stated.number(vendor.cores, 100, " (percent)") or 0
        if slices:
            return CardRequest(stated.container, 1, rounded=True, slices=slices)
        if slices == 0 or not (memory_mib or cores):
            return None
        memory_mib *= 1024 if memory_mib <= _MOST_GIB else 1
        return CardRequest(stated.container, 1, memory_mib, cores=cores, rounded=True)

    def policy(self, policy: CardPolicy, annotations: Annotations) -> CardPolicy:
        return replace(policy, same_cards=True)  # the plugin is told of one card for a pod

    def annotations(self, given: Given) -> dict[str, str]:
        card = given.cards[given.shares[0].card]
        by_name = {size.name: size for size in card.sizes}
        sizes = {share.container.name: by_name[share.profile] for share in given.shares}
        containers = {
            name: {
                "allocated": False,
                "request": size.slices,
                "profileID": size.id,
                "profileName": size.name,
            }
            for name, size in sizes.items()
        }
        return {
            "enflame.com/gcu-assigned": "false",
            "enflame.com/gcu-assigned-id": str(card.index),
            "enflame.com/gcu-assigned-index": str(card.index),
            "enflame.com/gcu-assigned-minor": card.minor,
            "enflame.com/gcu-assigned-time": given.nanoseconds,
            "enflame.com/gcu-request-size": str(by_name[given.shares[0].profile].slices),
            "assigned-containers": as_json(containers),
        }


def _sizes(profiles: dict[str, str]) -> tuple[Profile, ...]:
    matches = ((_PROFILE.fullmatch(name.strip()), name) for name in profiles)
    found = sorted((int(match[1]), int(match[2]), name) for match, name in matches if match)
    if not found:
        raise InvalidError("profiles", "none is like 3g.20gb")
    most = found[-1][0]
    return tuple(
        Profile(name, gib * 1024, -(-100 * slices // most), slices=slices, id=profiles[name])
        for slices, gib, name in found
    )
