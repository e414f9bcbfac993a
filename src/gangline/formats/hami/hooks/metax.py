"""MetaX's shared GPUs. The pods on one card must agree on their QoS policy and their class."""

from enum import IntFlag, auto

import msgspec
from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Edit, Given, Hook, as_json, without_zeros
from gangline.formats.hami.protocol import LARGEST
from gangline.formats.hami.registers import Amount, Host, Listed, Name, to_cards
from gangline.formats.hami.stated import FALSE, TRUE, Stated, chosen, field, usual_request
from gangline.formats.wire import Wire, decode
from gangline.model.cards import Card, CardPolicy, CardRequest, Prefer
from gangline.model.errors import InvalidError

_MIB = 2**20


class _Mark(IntFlag):
    UNCLASSED = auto()
    ONLINE = auto()
    OFFLINE = auto()
    BEST_EFFORT = auto()
    FIXED_SHARE = auto()
    BURST_SHARE = auto()


_QOS = {
    "best-effort": _Mark.BEST_EFFORT,
    "fixed-share": _Mark.FIXED_SHARE,
    "burst-share": _Mark.BURST_SHARE,
}
# Each class's mark, and those that it shuns. An online pod suspends the offline ones on its card.
_CLASSES = {
    "": (_Mark.UNCLASSED, _Mark.ONLINE | _Mark.OFFLINE),
    "online": (_Mark.ONLINE, _Mark.UNCLASSED),
    "offline": (_Mark.OFFLINE, _Mark.UNCLASSED | _Mark.ONLINE),
}


class _Device(Wire):
    uuid: Name
    total_dev_count: Amount = 0
    total_compute: Amount = 0
    memory: Amount = msgspec.field(name="totalVRam", default=0)
    numa: int = 0
    healthy: bool = False
    link_zone: int = 0


class Metax(Hook):
    def cards(self, host: Host) -> list[Card]:
        vendor = self.vendor
        text = host.annotations[vendor.register].encode(errors="replace")
        listed = [
            Listed(
                device.uuid,
                vendor.word,
                i,
                device.total_dev_count,
                device.memory,
                device.total_compute,
                min(max(device.numa, -1), LARGEST),
                health=device.healthy,
                custominfo={vendor.group_key: device.link_zone} if device.link_zone > 0 else None,
            )
            for i, device in enumerate(decode(text, list[_Device]))
        ]
        return to_cards(vendor, listed)

    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        qos_key, class_key, _ = self.vendor.pod_keys
        if not (request := self._sized(stated)):
            return None
        app_class = _one_of(annotations, class_key, ("online", "offline"))
        if app_class and request.count > 1:
            raise stated.invalid(
                self.vendor.count, f"is more than the one card that {class_key} allows"
            )
        mark, shuns = _CLASSES[app_class]
        if app_class == "online":
            return replace(request, cores=0, urgent=True, mark=int(mark), shuns=int(shuns))
        qos = _QOS[_one_of(annotations, qos_key, tuple(_QOS)) or "best-effort"]
        if request.cores < 100:
            mark, shuns = mark | qos, shuns | (sum(_QOS.values()) ^ qos)
        return replace(request, mark=int(mark), shuns=int(shuns))

    def _sized(self, stated: Stated) -> CardRequest | None:
        """A bare number is GiB of memory, and one with a suffix is bytes."""
        vendor = self.vendor
        if not str(stated.amounts.get(vendor.memory, ""))[-1:].isalpha():
            return usual_request(vendor, stated)
        memory_mib = (stated.number(vendor.memory, LARGEST * _MIB, " (bytes)") or 0) // _MIB
        if not memory_mib:
            raise stated.invalid(vendor.memory, "is less than 1Mi")
        in_mib = replace(stated, amounts={**stated.amounts, vendor.memory: memory_mib})
        return usual_request(replace(vendor, memory_unit_mib=1), in_mib)

    def policy(self, policy: CardPolicy, annotations: Annotations) -> CardPolicy:
        _, class_key, topology_key = self.vendor.pod_keys
        if annotations.get(class_key) == "online":  # it should suspend as few pods as it can
            return replace(policy, node=Prefer.EMPTIEST)
        said = chosen(annotations, topology_key, TRUE + FALSE)
        return replace(policy, one_group=said[0] in TRUE) if said else policy

    def edit(self, stated: Stated, request: CardRequest) -> Edit:
        return Edit(annotations={} if request.urgent else {self.vendor.pod_keys[0]: "best-effort"})

    def annotations(self, given: Given) -> dict[str, str]:
        devices = [
            [without_zeros(uuid=s.card, compute=s.cores, vRam=s.memory_mib) for s in own]
            for own in given.by_container()
        ]
        return {
            "metax-tech.com/gpu-devices-allocated": as_json(devices),
            "metax-tech.com/predicate-time": given.nanoseconds,
        }


def _one_of(annotations: Annotations, key: str, known: tuple[str, ...]) -> str:
    """The device plugin reads these too, so they must be spelled exactly."""
    if key in annotations and annotations[key] not in known:
        raise InvalidError(
            field(key), f"{annotations[key][:80]!r} is not one of {', '.join(known)}"
        )
    return annotations.get(key, "")
