"""Ascend NPUs are cut by templates, or else in software where the pod and the node both say so."""

from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Edit, Given, Hook, as_json, without_zeros
from gangline.formats.hami.registers import Host
from gangline.formats.hami.stated import Stated, count_of, memory_of
from gangline.model.cards import Card, CardRequest, Wiring

_SOFT = "hami-core"


class Ascend(Hook):
    def cards(self, host: Host) -> list[Card]:
        said = host.annotations.get(self.vendor.node_keys[0])
        soft = self.vendor.soft if said is None else said == "true"
        # A template takes none of a card's cores, and a soft share takes a percentage.
        return [
            replace(card, mode=_SOFT, cores=100) if soft else replace(card, mode="template")
            for card in super().cards(host)
        ]

    def modes(self, wanted: str) -> tuple[str, ...]:
        return (_SOFT,) if wanted == _SOFT else ()

    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        vendor, whole = self.vendor, self.vendor.templates[-1]
        memory_mib, _ = memory_of(vendor, stated)
        cores = stated.number(vendor.cores, 100, " (percent)") or 0
        if not (count := count_of(vendor, stated)):
            return None
        if vendor.wiring is Wiring.PAIRS and count > 1 and count % 2:
            raise stated.invalid(vendor.count, "is odd, but these cards come in pairs")
        if annotations.get(vendor.mode_key) == _SOFT:
            return CardRequest(stated.container, count, memory_mib or whole.memory, cores=cores)
        if cores:
            raise stated.invalid(vendor.cores, f"needs the annotation {vendor.mode_key}: {_SOFT}")
        template = next((one for one in vendor.templates if 0 < memory_mib <= one.memory), whole)
        # The webhook makes a module of one card, and leaves its template.
        if count > (2 if vendor.modules else 1) and template is not whole:
            problem = "is part of a card, but several cards must be whole"
            raise stated.invalid(vendor.memory, problem)
        return CardRequest(stated.container, count, template.memory)

    def edit(self, stated: Stated, request: CardRequest) -> Edit:
        vendor, edit = self.vendor, Edit()
        if vendor.modules and request.count == 1:
            edit.limits[vendor.count] = 2
        if vendor.memory in stated.amounts and vendor.memory_unit_mib == 1:
            edit.limits[vendor.memory] = request.memory_mib
        return edit

    def annotations(self, given: Given) -> dict[str, str]:
        templates = () if given.ask.filter.modes else self.vendor.templates
        names = {template.memory: template.name for template in templates}
        parts = [
            without_zeros(
                UUID=s.card, temp=names.get(s.memory_mib), memory=s.memory_mib, core=s.cores
            )
            for s in given.shares
        ]
        return {"predicate-time": given.seconds, f"huawei.com/{self.vendor.word}": as_json(parts)}
