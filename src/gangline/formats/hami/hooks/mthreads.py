"""Moore Threads GPUs. Memory and cores are totals, and several cards are always whole."""

from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Edit, Given, Hook
from gangline.formats.hami.stated import Stated, count_of, memory_of
from gangline.model.cards import CardPolicy, CardRequest

_CORES = 16
_MEMORY_SIZES = (2, 4, 8, 16, 32, 64, 96)


class Mthreads(Hook):
    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        vendor = self.vendor
        memory_mib, _ = memory_of(vendor, stated)
        count = count_of(vendor, stated)
        cores = stated.number(vendor.cores, _CORES * max(count, 1)) or 0
        if not count:
            return None
        if count > 1 or not memory_mib:
            return CardRequest(stated.container, count, memory_percent=100, cores=_CORES)
        if memory_mib // vendor.memory_unit_mib not in _MEMORY_SIZES:
            sizes = ", ".join(map(str, _MEMORY_SIZES))
            raise stated.invalid(vendor.memory, f"is not one of {sizes} (units of 512 MiB)")
        return CardRequest(stated.container, 1, memory_mib, cores=cores)

    def policy(self, policy: CardPolicy, annotations: Annotations) -> CardPolicy:
        return replace(policy, same_cards=True)  # the plugin reads one list of cards for a pod

    def edit(self, stated: Stated, request: CardRequest) -> Edit:
        vendor, count, edit = self.vendor, request.count, Edit()
        if request.memory_percent:
            edit.limits = {vendor.cores: _CORES * count, vendor.memory: _MEMORY_SIZES[-1] * count}
        if count > 1:
            edit.annotations["mthreads.com/request-gpu-num"] = str(count)
        return edit

    def annotations(self, given: Given) -> dict[str, str]:
        return {
            "mthreads.com/gpu-index": given.last_indexes(),
            "mthreads.com/predicate-node": given.node,
            "mthreads.com/predicate-time": given.nanoseconds,
        }
