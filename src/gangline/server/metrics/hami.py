"""The gauges of HAMi's scheduler, under its names and labels, so that dashboards keep working."""

from collections.abc import Iterable, Iterator
from itertools import islice

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gangline.engine import LedgerView
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.model.cards import Card, Load, Share

_MIB = 2**20
_ZONE = "vGPU"  # HAMi puts it on every series, and its dashboards select by it
_CARDS_AT_ONCE = 100
_CARD = "node device_uuid device_index device_type"
_SHARE = "namespace node pod container_index device_uuid"
_INSTANCE = (
    "node device_uuid device_index mig_uuid profile gpu_instance_id compute_instance_id "
    "placement_start placement_size"
)
_GAUGES = {
    "gpu_memory_limit_bytes": ("A card's memory.", _CARD),
    "gpu_memory_allocated_bytes": ("A card's memory in shares.", f"{_CARD} device_cores"),
    "gpu_core_limit_ratio": ("A card's cores, in percent.", _CARD),
    "gpu_core_allocated_ratio": ("A card's cores in shares, in percent.", _CARD),
    "gpu_shared_count": ("Shares on a card.", _CARD),
    "node_gpu_memory_allocated_ratio": ("The fraction of a card's memory in shares.", _CARD),
    "node_gpu_overview": (
        "A card's memory in shares, in bytes.",
        f"{_CARD} device_cores device_memory_limit",
    ),
    "node_gpu_mig_instance_info": ("A MIG instance that has been made.", _INSTANCE),
    "vgpu_memory_allocated_bytes": ("A container's memory on a card.", _SHARE),
    "vgpu_core_allocated_ratio": ("A container's cores on a card, in percent.", _SHARE),
    "resource_quota_used": ("What counts against a ResourceQuota.", "namespace quota_name limit"),
    "resource_quota_limit": ("A ResourceQuota's limit.", "namespace quota_name"),
}

# A gauge's name, the values of its labels, and an amount to add.
Sample = tuple[str, tuple[object, ...], float]


class CardMetrics(Collector):
    def __init__(self, ledger: LedgerView) -> None:
        self._ledger, self._rule = ledger, ledger.plugin(GpuSharePlugin)

    def collect(self) -> Iterator[Metric]:
        """In parts, between which the ledger may change: see `Metrics.scrape`."""
        loads = self._rule.loads()
        while some := list(islice(loads, _CARDS_AT_ONCE)):
            yield from _families(sample for each in some for sample in _card(*each))
        uids = iter([uid for node in self._rule.occupancy.at.values() for uid in node.holdings])
        while batch := list(islice(uids, _CARDS_AT_ONCE)):
            yield from _families(sample for uid in batch for sample in self._shares(uid))
        yield from _families(self._quotas())

    def _shares(self, uid: str) -> Iterator[Sample]:
        info = self._ledger.pods.get(uid)
        if not (info and info.booking and (pod := info.pod).node) or pod.placeholder:
            return
        node = self._rule.occupancy.at.get(info.booking.row)
        if node and uid in node.holdings:
            for share in node.holdings[uid].shares:
                yield from _share(pod.namespace, pod.name, pod.node, node.cards[share.card], share)

    def _quotas(self) -> Iterator[Sample]:
        units = {
            card.units for node in self._rule.occupancy.at.values() for card in node.models.values()
        }
        scales = {one.memory: one.memory_unit_mib for one in units} | {
            one.cores: 1 for one in units
        }
        for namespace, quotas in self._rule.quotas.items():
            for resource, scale in sorted(scales.items()):
                key = f"limits.{resource}"
                if limits := [quota.hard[key] for quota in quotas.values() if key in quota.hard]:
                    limit = min(limits) * scale // 1000
                    used = self._rule.used.get(namespace, {}).get(resource, 0) * scale / 1000
                    yield "resource_quota_limit", (namespace, resource), limit
                    yield "resource_quota_used", (namespace, resource, limit), used


def _families(samples: Iterable[Sample]) -> Iterator[Metric]:
    totals: dict[str, dict[tuple[object, ...], float]] = {}
    for name, values, amount in samples:
        series = totals.setdefault(name, {})
        series[values] = series.get(values, 0) + amount
    for name, series in totals.items():
        about, labels = _GAUGES[name]
        family = GaugeMetricFamily(f"hami_{name}", about, labels=[*labels.split(), "zone"])
        for values, amount in series.items():
            family.add_metric([*map(str, values), _ZONE], amount)
        yield family


def _card(node: str, card: Card, load: Load) -> Iterator[Sample]:
    labels, used = (node, card.id, card.index, card.model), load.memory_mib * _MIB
    yield "gpu_memory_limit_bytes", labels, card.memory_mib * _MIB
    yield "gpu_memory_allocated_bytes", (*labels, card.cores), used
    yield "gpu_core_limit_ratio", labels, card.cores
    yield "gpu_core_allocated_ratio", labels, load.cores
    yield "gpu_shared_count", labels, load.slots
    yield "node_gpu_memory_allocated_ratio", labels, load.memory_mib / max(card.memory_mib, 1)
    yield "node_gpu_overview", (*labels, card.cores, card.memory_mib), used


def _share(namespace: str, pod: str, node: str, card: Card, share: Share) -> Iterator[Sample]:
    labels = namespace, node, pod, share.container.index, card.id
    yield "vgpu_memory_allocated_bytes", labels, share.memory_mib * _MIB
    yield "vgpu_core_allocated_ratio", labels, share.cores
    if share.instance and share.span:
        uuid, *ids = share.instance
        place = node, card.id, card.index, uuid, share.profile, *ids, *share.span
        yield "node_gpu_mig_instance_info", place, 1
