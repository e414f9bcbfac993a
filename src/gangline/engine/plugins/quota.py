"""Itemises what a queue pays: by the pools of a pod's node, and for work that cannot be evicted."""

from collections.abc import Hashable, Iterable
from functools import lru_cache

from gangline.engine.ledger.index import Index, Pricing
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.pools import pools_of
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import PreFilter
from gangline.model.accelerators import is_accelerator
from gangline.model.groups import Group, Queue
from gangline.model.nodes import Node
from gangline.model.pods import Grant
from gangline.model.policy import Policy
from gangline.model.quantity import Resources, base_of, pool_of, pooled, unevictable
from gangline.model.reasons import ClusterEvent, Topic


class QuotaPlugin(PreFilter, Index, Pricing):
    """8 `nvidia.com/gpu` on an H100 node are also 8 `nvidia.com/gpu@H100`, and so on.

    Limits and shares then treat a pool's GPUs like any other resource.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        # Accelerators are always charged by pool. Other resources are once a queue names them.
        self._others = frozenset[str]()

    def prefilter(self, info: PodInfo) -> Hashable:
        return info.evictable

    def charge(
        self, info: PodInfo, row: int | None, grants: tuple[Grant, ...], charge: Resources
    ) -> Resources:
        if row is None:
            return charge
        node = self.ledger.nodes.at[row]
        if info.pod.terminating and not _is_ready(node):
            return {}  # no kubelet will confirm its end, and its successor needs the quota
        return self.itemised(info, pools_of(node, self.ledger.policy), charge)

    def itemised(self, info: PodInfo, pools: tuple[str, ...], charge: Resources) -> Resources:
        protected = info.pod.ours and not info.evictable
        if not (pools or protected):
            return charge
        accelerators = self.ledger.policy.accelerators
        return _itemised(accelerators, self._others, pools, protected, *charge.items())

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        ledger, infos = self.ledger, list[PodInfo]()
        if isinstance(old, Node | None) and isinstance(new, Node | None):
            before, after = ((pools_of(n, ledger.policy), _is_ready(n)) for n in (old, new))
            if (node := new or old) and before != after:
                infos += ledger.pods_on_node.get(ledger.nodes.rows[node.key], ())
        elif isinstance(old, Group | None) and isinstance(new, Group | None):
            job = ledger.jobs.get(new.key if new else old.key if old else "")
            if job and (not old or old.evictable) != (not new or new.evictable):
                infos += job.pods.values()
        elif isinstance(new, Queue):
            named = (*new.capability, *new.deserved, *new.guarantee)
            more = {base_of(r) for r in named if pool_of(r) and not is_accelerator(base_of(r))}
            if not more <= self._others:
                self._others |= more
                infos += ledger.pods.values()
        elif isinstance(old, Policy) and isinstance(new, Policy):
            same = (old.pool_labels, old.accelerators) == (new.pool_labels, new.accelerators)
            infos += () if same else ledger.pods.values()
        with ledger.recounting(info for info in infos if info.booking):
            return (ClusterEvent.QUOTA,) if infos else ()


@lru_cache(maxsize=4096)
def _itemised(
    accelerators: frozenset[str],
    others: frozenset[str],
    pools: tuple[str, ...],
    protected: bool,
    *amounts: tuple[str, int],
) -> Resources:
    """Alike pods on alike nodes share one result, which saves memory too."""
    wanted = [(r, n) for r, n in amounts if is_accelerator(r, accelerators) or r in others]
    charge = dict(amounts) | {pooled(r, pool): n for pool in pools for r, n in wanted}
    return charge | {unevictable(r): n for r, n in charge.items() if protected}


def _is_ready(node: Node | None) -> bool:
    return node is not None and node.ready
