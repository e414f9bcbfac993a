"""What each queue may use, and what it deserves.

Capability and other queues' guarantees are hard limits. All else is lent to whoever can use
it: the fair share only orders the queues and says who may reclaim from whom, unless the policy
makes it a limit too.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.index import Capacity
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Thousandths
from gangline.engine.ledger.pools import in_pool, pool_classes
from gangline.engine.ledger.records import State
from gangline.engine.quota.fair_share import divide_tree
from gangline.engine.quota.past_use import PastUse
from gangline.engine.quota.usage import Usage
from gangline.model.containers import Cache
from gangline.model.groups import Queue
from gangline.model.policy import ROOT, Order
from gangline.model.quantity import (
    PODS,
    Resources,
    add,
    base_of,
    figure,
    pool_of,
    pooled,
    say,
    unevictable,
)
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_DIVISIONS, _CONTENDERS = 64, 4


class Limit(Struct, frozen=True):
    """What is left of one resource, and whose limit that is."""

    resource: str
    left: int
    queue: str
    total: int | None  # None when it is other queues' guarantees or demand that limit it
    by_share: bool = False

    def refusal(self, needed: int) -> Refusal:
        resource, left = self.resource, max(self.left, 0)
        if self.by_share:
            text = (
                f"queue {self.queue} has {say(resource, left)} left of its fair share, which is a "
                f"hard limit; this gang needs {figure(resource, needed)}"
            )
            return Refusal(Reason.QUEUE_QUOTA, text, (ClusterEvent.QUOTA, ClusterEvent.SHARES))
        if self.total is None:
            text = f"may use only {say(resource, left)} more, as the rest is guaranteed to others"
        elif needed > self.total:
            text = f"is capped at {say(resource, self.total)} in all"
        else:
            text = f"has {figure(resource, left)} of its {say(resource, self.total)} left"
        text = f"queue {self.queue} {text}; this gang needs {figure(resource, needed)}"
        return Refusal(Reason.QUEUE_QUOTA, text, (ClusterEvent.QUOTA,))


class Queues(Usage):
    """Works out each queue's limits and fair share.

    It is made anew when a queue changes. Shares are kept until capacity or demand changes. The
    ledger says whose demand has, and the caller calls `forget` when the nodes have.
    """

    def __init__(self, ledger: Ledger, past: PastUse) -> None:
        super().__init__(ledger)
        self.past, self._hard_shares = past, ledger.policy.hard_shares
        self._wants: dict[str, dict[str, int]] = {}  # of each queue's own jobs
        self._noted = ledger.changed_queues
        self._noted.update(dict.fromkeys(ledger.accounts))
        self._divisions, self._contenders = Cache(_DIVISIONS), Cache(_CONTENDERS)
        self._orders: dict[str, Order] = {}
        self._guarantors = {
            queue.key for path in self.paths.values() if path[0].guarantee for queue in path
        }

    def forget(self) -> None:
        self.__dict__.pop("_capacity", None)
        self._forget_shares()

    def _forget_shares(self) -> None:
        self._divisions.clear()
        self._orders.clear()

    def _catch_up(self) -> None:
        while self._noted:
            name = self._noted.popitem()[0]
            old, new = self._wants.pop(name, {}), self._own_wants(name)
            if new:
                self._wants[name] = new
            # Other schedulers' pods take from capacity, and devices count only once asked for.
            if old != new and not (name and new.keys() <= old.keys() | self._known):
                self.forget()
            elif old != new:
                self._forget_shares()
            elif self._orders and len(path := self.paths.get(name, [])) > 1:
                self._forget_orders(path[-2].key)

    @property
    def _known(self) -> set[str]:
        return set(self.__dict__.get("_capacity", ()))

    def _forget_orders(self, name: str) -> None:
        self._orders.pop(name, None)
        for child in self.children[name]:
            self._forget_orders(child.key)

    def _own_wants(self, name: str) -> dict[str, int]:
        """A bind changes nothing here, unless the pod costs more on its node than at the least."""
        path, wants = self.paths.get(name), dict[str, int]()
        for account in self._ledger.accounts.get(name, {}).values():
            demand = dict(account.demand) if path and path[0].open else {}
            if demand and account.unfit:  # it counts a deleted pod until its job's next turn
                add(demand, {r: min(n, demand.get(r, 0)) for r, n in account.unfit.items()}, -1)
            for resource in account.used:
                # Other schedulers' pods take from capacity until they have gone.
                held = account.claims(resource) if name else account.used[resource]
                demand[resource] = max(demand.get(resource, 0), held)
            add(wants, {r: n for r, n in demand.items() if base_of(r) == r or not name})
        return wants

    # Capacity

    @property
    def capacity(self) -> dict[str, int]:
        """The usable nodes offer this, less what other schedulers' pods hold."""
        if self._noted:
            self._catch_up()
        return self._capacity

    @cached_property
    def _capacity(self) -> dict[str, int]:
        ledger, total = self._ledger, dict[str, int]()
        for plugin in ledger.plugins_of(Capacity):
            plugin.capacity(total)
        for name in self.pooled:
            total[name] = self.in_pool(name)
        for account in self.accounts(""):
            add(total, account.used, -1)
        return {name: units for name, units in total.items() if units > 0}

    def in_pool(self, name: str) -> int:
        """The usable nodes of one pool have this much of a pooled resource."""
        nodes = self._ledger.nodes
        rows = in_pool(nodes, self._ledger.policy, pool_of(name)) & nodes.usable
        return int(self.by_node(base_of(name))[rows].sum())

    def by_node(self, resource: str) -> Thousandths:
        """This returns how much of a resource each node has for the queues, in thousandths."""
        amounts: Thousandths = np.zeros(self._ledger.nodes.size)
        for plugin in self._ledger.plugins_of(Capacity):
            plugin.by_node(resource, amounts)
        return amounts

    # Hard limits

    def limits(self, name: str, settled: bool = False) -> list[Limit]:
        """These limit what the queue may book next: capabilities first, leaf upward."""
        path = self.paths[name]
        limits = [
            Limit(resource, total - self.used(queue.key, resource, settled), queue.key, total)
            for queue in path
            for resource, total in queue.capability.items()
        ]
        for resource in self.guaranteed:
            left, withheld = self.capacity.get(resource, 0) + self._stranded(resource, settled), 0
            for queue in reversed(path):
                committed = self._committed(queue, resource, settled)
                if queue.key == ROOT:
                    left -= committed
                    withheld = committed - self.used(ROOT, resource, settled)
                else:
                    own = max(queue.guarantee.get(resource, 0) - committed, 0)
                    left, withheld = max(left, 0) + own, withheld - own
                if resource in queue.capability:
                    left = min(left, queue.capability[resource] - committed)
            # Otherwise pods on a node that has shrunk would keep it from room that is free.
            if withheld > 0:
                limits.append(Limit(resource, left, name, None))
        return limits + self._share_limits(name, settled) if self._hard_shares else limits

    def _stranded(self, resource: str, settled: bool) -> int:
        """Pods on a deleted node are charged until they are collected, but take no capacity."""
        nodes, pods = self._ledger.nodes, self._ledger.pods_on_node
        rows = nodes.cached_by_layout(
            "absent rows", lambda: [row for row in nodes.rows.values() if nodes.at[row] is None]
        )
        bookings = filter(None, (info.booking for row in rows for info in pods.get(row, ())))
        staying = (each for each in bookings if not (settled and each.state is State.RELEASING))
        return sum(each.charge.get(resource, 0) for each in staying)

    def limits_for(self, name: str, evictable: bool, settled: bool = False) -> list[Limit]:
        """These are all that apply to some pods, of which all or not all can be evicted."""
        limits = self.limits(name, settled)
        return limits if evictable else limits + self.unevictable_limits(name, settled)

    def ceilings(self) -> dict[str, dict[str, int]]:
        """Each queue could use at most this, given capabilities and the others' guarantees."""
        ceilings: dict[str, dict[str, int]] = {}
        for name, path in sorted(self.paths.items(), key=lambda item: len(item[1])):
            queue, most = path[0], self.capacity
            if len(path) > 1:
                taken = self.guaranteed_below[path[1].key]
                most = {
                    r: min(max(n - taken[r], 0) + queue.guarantee.get(r, 0), n)
                    for r, n in ceilings[path[1].key].items()
                }
            ceilings[name] = {r: min(n, queue.capability.get(r, n)) for r, n in most.items()}
        return ceilings

    def _share_limits(self, name: str, settled: bool) -> list[Limit]:
        """A share limits a queue only while it and others want more than there is.

        Otherwise it is just the queue's demand, and a pod may cost more on its node than it asks.
        """
        asked, unfit = dict[str, int](), dict[str, int]()
        for account in self.accounts(name):
            add(asked, account.demand)
            add(unfit, account.unfit)
        limits = []
        for resource in self.counted(name, asked):
            total, share = self.capacity.get(resource, 0), self.shares(resource).get(name, 0)
            if share < min(asked[resource], total):
                self._ledger.meter.add(len(self._wants) // 4)
                wanted = sum(wants.get(resource, 0) for q, wants in self._wants.items() if q)
                if wanted + unfit.get(resource, 0) > total:
                    left = share - self.used(name, resource, settled)
                    limits.append(Limit(resource, left, name, None, by_share=True))
        return limits

    def unevictable_limits(self, name: str, settled: bool = False) -> list[Limit]:
        """Work that cannot be evicted may not borrow, as the loan could never be called back."""
        limits = []
        for queue in self.paths[name][:-1]:
            stated = queue.stated
            # A queue with quota in some pools has none in the others.
            bases = {base_of(resource) for resource in stated if pool_of(resource)} - stated.keys()
            stated |= {
                r: 0
                for r in (*self.pooled, *self._by_model(bases))
                if base_of(r) in bases and r not in stated and not self._overlaps(r, stated)
            }
            stated |= {
                base: sum(n for r, n in stated.items() if base_of(r) == base) for base in bases
            }
            for resource, total in stated.items():
                used = self.used(queue.key, unevictable(resource), settled)
                limits.append(Limit(unevictable(resource), total - used, queue.key, total))
        return limits

    def _by_model(self, resources: set[str]) -> list[str]:
        """A GPU model is a pool even if no queue names it."""
        nodes, policy = self._ledger.nodes, self._ledger.policy
        classes = pool_classes(nodes, policy, ()) if resources and policy.pool_labels else []
        return [pooled(r, each.model) for r in sorted(resources) for each in classes if each.model]

    def _overlaps(self, resource: str, quota: Resources) -> bool:
        """A node may be in two pools: that of its model, and that of its node group."""
        named = tuple(sorted(set(map(pool_of, self.pooled))))
        return any(
            quota.get(pooled(base_of(resource), other))
            for each in pool_classes(self._ledger.nodes, self._ledger.policy, named)
            if pool_of(resource) in (each.model, *each.pools)
            for other in each.pools
        )

    def _committed(self, queue: Queue, resource: str, settled: bool) -> int:
        """This returns what a queue uses, plus the idle guarantees below it."""
        own = self._ledger.accounts.get(queue.key, {}).values()
        total = sum([account.holds(resource, settled) for account in own])
        if not self.children[queue.key]:
            return total
        total += self.guaranteed_below[queue.key][resource]
        children = self.busy_children(queue.key)
        # An idle parent may guarantee less than its children do.
        for child in (*children.values(), *self._idle_parents(queue.key, children)):
            committed = self._committed(child, resource, settled)
            total += max(committed - child.guarantee.get(resource, 0), 0)
        return total

    def _idle_parents(self, name: str, busy: dict[str, Queue]) -> list[Queue]:
        children = self._overpromising.get(name, {})
        return [child for key, child in children.items() if key not in busy]

    @cached_property
    def _overpromising(self) -> dict[str, dict[str, Queue]]:
        """By parent, these are the queues with more guaranteed somewhere below than to them."""
        return self.branches(
            name
            for name, path in self.paths.items()
            if any(n > path[0].guarantee.get(r, 0) for r, n in self.guaranteed_below[name].items())
        )

    # Fair shares

    def shares(self, resource: str, total: int | None = None) -> dict[str, int]:
        """This divides a total, by default the cluster's. A queue that is left out gets none."""
        capacity = self.capacity.get(resource, 0)
        amount = capacity if total is None else min(total, capacity)
        return self._divisions.fetch((resource, amount), lambda: self._divide(resource, amount))

    def _divide(self, resource: str, total: int) -> dict[str, int]:
        # A pod that names no pool may go to any, so all its queue's demand counts in each.
        base, policy = base_of(resource), self._ledger.policy
        wants = {name: each[base] for name, each in self._wants.items() if base in each}
        guaranteed = self._guarantors if resource in self.guaranteed else ()
        names = frozenset((*wants, *guaranteed))
        children = self._contenders.fetch(names, lambda: self._sorted_branches(names))
        unit = 1000 if policy.is_accelerator(base) else 1
        shares = divide_tree(self.paths[ROOT][0], children, wants, resource, total, unit)
        self._ledger.meter.add(10 + 15 * len(shares))
        return shares

    def _sorted_branches(self, names: frozenset[str]) -> dict[str, list[Queue]]:
        branches = self.branches(names).items()
        return {name: [each[key] for key in sorted(each)] for name, each in branches}

    @property
    def deserved(self) -> dict[str, dict[str, int]]:
        """This gives each queue's fair share of each resource, given what all of them ask for."""
        shares = {resource: self.shares(resource) for resource in self.capacity if resource != PODS}
        return {name: {r: each.get(name, 0) for r, each in shares.items()} for name in self.paths}

    def counted(self, name: str, resources: Resources) -> list[str]:
        """The queue's share is measured in these of the resources."""
        if named := self.paths[name][0].deserved:
            return [r for r in resources if r in named]
        capacity = self.capacity
        return [r for r in resources if r != PODS and r in capacity and not pool_of(r)]

    def share(self, name: str) -> float:
        """This is use over fair share, in the resource where that is highest."""
        return max(
            (
                used / max(self.shares(resource).get(name, 0), 1)
                for resource in self.counted(name, self.capacity)
                if (used := self.used(name, resource, True))
            ),
            default=0.0,
        )

    def first(self, names: Collection[str]) -> str:
        """This picks the queue whose turn it is, while past use has no say."""
        self._catch_up()
        orders = self._orders
        for name in [name for name in names if name not in orders]:
            path = self.paths.get(name, [])
            branches = [(self.share(queue.key), queue.key) for queue in reversed(path[:-1])]
            priority = path[0].priority if path else 0
            orders[name] = self._ledger.policy.queue_order(priority, branches or [(0.0, name)])
        return min(names, key=orders.__getitem__)
