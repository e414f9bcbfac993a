"""Kunlun XPUs. A shared card is cut into equal slices, whose size its first pod sets."""

from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Edit, Given, Hook
from gangline.formats.hami.registers import Host
from gangline.formats.hami.stated import Stated, count_of, memory_of
from gangline.model.cards import Card, CardRequest

_SLICES_MIB = (24576, 49152, 98304)
_EVERY_SIZE = 0b111


class Whole(Hook):
    def annotations(self, given: Given) -> dict[str, str]:
        return {"BAIDU_COM_DEVICE_IDX": given.last_indexes()}


class Shared(Hook):
    def cards(self, host: Host) -> list[Card]:
        """Only memory limits a card, whatever slots and cores it registers."""
        return [
            replace(card, cores=100, slots=max(card.slots, card.memory_mib // _SLICES_MIB[0]))
            for card in super().cards(host)
        ]

    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        asked_mib = memory_of(self.vendor, stated)[0] or _SLICES_MIB[-1]
        if not (count := count_of(self.vendor, stated)):
            return None
        memory_mib = next(size for size in _SLICES_MIB if asked_mib <= size)
        mark, cores = 1 << _SLICES_MIB.index(memory_mib), 100 * memory_mib // _SLICES_MIB[-1]
        return CardRequest(
            stated.container, count, memory_mib, cores=cores, mark=mark, shuns=_EVERY_SIZE ^ mark
        )

    def edit(self, stated: Stated, request: CardRequest) -> Edit:
        memory = self.vendor.memory
        return Edit({memory: request.memory_mib} if memory in stated.amounts else {})
