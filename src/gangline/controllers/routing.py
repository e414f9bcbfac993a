"""The webhook's part in sharing cards: it takes over, edits and refuses pods as HAMi's does."""

from collections.abc import Sequence

from gangline.formats import limits
from gangline.formats.hami import edits
from gangline.formats.hami.edits import Edited
from gangline.formats.hami.vendors import Vendors
from gangline.formats.pod_wire import PodObject
from gangline.formats.templates import convert, require
from gangline.model.api import Json
from gangline.model.cards import CardAsk
from gangline.model.quantity import say

_DEFAULT_SCHEDULER = "default-scheduler"


class Routing:
    def __init__(self, scheduler_names: Sequence[str], vendors: Vendors) -> None:
        self._names, self._vendors = scheduler_names, vendors

    def route(self, pod: Json) -> Edited:
        """Raises InvalidError."""
        spec = pod["spec"]
        scheduler = spec.get("schedulerName") or _DEFAULT_SCHEDULER
        if scheduler not in (*self._names, _DEFAULT_SCHEDULER):
            return Edited()
        edited = edits.edit(self._vendors, pod, convert(pod, PodObject, ""))
        taken_over = edited.asks and scheduler not in self._names
        # Training jobs name their scheduler, take whole cards, and are often privileged for RDMA.
        if taken_over or edited.shares:
            _check(spec)
        if taken_over:
            edited.patch.append(edits.setting("/spec/schedulerName", self._names[0]))
        return edited


def _check(spec: Json) -> None:
    problem = "skips the scheduler, which must choose its cards (pod has node assigned)"
    require(not spec.get("nodeName"), "spec.nodeName", problem)
    for group in ("initContainers", "containers"):
        for i, container in enumerate(spec.get(group) or ()):
            require(
                not (container.get("securityContext") or {}).get("privileged"),
                f"spec.{group}[{i}].securityContext",
                f"container {container['name']} is privileged, so it would see every card",
            )


def check_quotas(edited: Edited, quotas: Sequence[Json]) -> None:
    """This refuses a pod that is over a limit by itself. One that fits once others end can wait."""
    for manifest in quotas:
        quota = limits.read_quota(convert(manifest, limits.QuotaObject, ""))
        for vendor, requests in edited.requests.items():
            charge = CardAsk(vendor.units, tuple(requests)).least_charge(None)
            for resource in filter(charge.__contains__, (vendor.memory, vendor.cores)):
                needed = charge[resource]
                require(
                    needed <= quota.hard.get(f"limits.{resource}", needed),
                    "spec.containers",
                    f"exceeding resource quota: {quota.key} is below {say(resource, needed)}",
                )
