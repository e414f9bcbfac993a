"""The queue tree: what each queue may use, and what it deserves.

Capability and other queues' guarantees are hard limits. All else is lent to whoever can use
it: the deserved share only orders the queues and says who may reclaim from whom.
"""

from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct

from gangline.engine.ledger.index import Capacity
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Account
from gangline.engine.quota.fair_share import Entitlement, divide
from gangline.model.groups import Queue
from gangline.model.policy import DEFAULT_QUEUE, ROOT, Order
from gangline.model.quantity import PODS, Resources, add, figure, is_accelerator, say
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_IMPLICIT = {name: Queue(key=name) for name in (ROOT, DEFAULT_QUEUE)}


def lineage(ledger: Ledger, name: str) -> list[Queue]:
    """A queue and its ancestors. It ends at the root, unless the chain is broken."""
    queues, path = ledger.all(Queue), list[Queue]()
    while (queue := queues.get(name) or _IMPLICIT.get(name)) and queue not in path:
        path.append(queue)
        if name == ROOT:
            break
        name = queue.parent or ROOT
    return path


class Limit(Struct, frozen=True):
    """What is left of one resource, and whose limit that is."""

    resource: str
    left: int
    queue: str
    total: int | None  # None when it is other queues' guarantees that limit it

    def refusal(self, needed: int) -> Refusal:
        resource, left = self.resource, max(self.left, 0)
        if self.total is None:
            text = f"may use only {say(resource, left)} more, as the rest is guaranteed to others"
        elif needed > self.total:
            text = f"is capped at {say(resource, self.total)} in all"
        else:
            text = f"has {figure(resource, left)} of its {say(resource, self.total)} left"
        text = f"queue {self.queue} {text}; this gang needs {figure(resource, needed)}"
        return Refusal(Reason.QUEUE_QUOTA, text, (ClusterEvent.QUOTA,))


class Queues:
    """This class works out each queue's limits, usage and fair share from the ledger.

    It is made anew when a queue changes. Call `forget` when nodes or demand do.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        names = sorted({*_IMPLICIT, *ledger.all(Queue)})
        paths = {name: lineage(ledger, name) for name in names}
        self.paths = {name: path for name, path in paths.items() if path[-1].key == ROOT}
        self._broken = {name: path[-1] for name, path in paths.items() if path[-1].key != ROOT}
        self.children: dict[str, list[Queue]] = {name: [] for name in self.paths}
        self._subtree: dict[str, list[str]] = {name: [] for name in names}
        for name, path in self.paths.items():
            if name != ROOT:
                self.children[path[1].key].append(path[0])
        for name, path in paths.items():
            for queue in path:
                self._subtree[queue.key].append(name)
        self._shares: dict[str, float] = {}
        self._guaranteed = {
            name for path in self.paths.values() for name, n in path[0].guarantee.items() if n
        }

    def forget(self) -> None:
        self.__dict__.pop("capacity", None)
        self.__dict__.pop("deserved", None)
        self._shares.clear()

    def forget_usage(self, name: str) -> None:
        if self._shares:
            for queue in self.paths.get(name, ()):
                self._shares.pop(queue.key, None)

    def refusal(self, name: str) -> Refusal | None:
        """Why nothing can start in this queue."""

        def refuse(reason: Reason, text: str) -> Refusal:
            return Refusal(reason, text, (ClusterEvent.QUOTA,))

        if last := self._broken.get(name):
            fault = "is missing" if last.parent not in self._broken else "closes a loop"
            text = f"queue {name} is cut off: {last.key}'s parent {last.parent} {fault}"
            return refuse(Reason.QUEUE_BROKEN, text)
        if name not in self.paths:
            return refuse(Reason.QUEUE_MISSING, f"queue {name} does not exist")
        if self.children[name]:
            text = f"queue {name} has child queues, and only a leaf takes jobs"
            return refuse(Reason.QUEUE_BROKEN, text)
        for queue in self.paths[name]:
            if queue.problem:
                return refuse(Reason.QUEUE_BROKEN, f"queue {queue.key}: {queue.problem}")
            if not queue.open:
                return refuse(Reason.QUEUE_CLOSED, f"queue {queue.key} is closed")
        return None

    # Usage

    def accounts(self, name: str) -> Iterator[Account]:
        """This yields the accounts of a queue and of all queues below it."""
        for member in self._subtree.get(name, (name,)):
            yield from self._ledger.accounts.get(member, {}).values()

    def used(self, name: str, resource: str, settled: bool = False) -> int:
        """With `settled`, as it will be once the pods that are leaving have gone."""
        return sum(_held(account, resource, settled) for account in self.accounts(name))

    def placed(self, name: str, resource: str) -> int:
        """This returns what evictions could free, so it leaves out leaving and nominated pods."""
        return sum(
            _held(account, resource, True) - account.nominated.get(resource, 0)
            for account in self.accounts(name)
        )

    def allocated(self, name: str) -> dict[str, int]:
        """What the queue's placed pods hold."""
        total: dict[str, int] = {}
        for account in self.accounts(name):
            add(total, account.used)
            add(total, account.leaving, -1)
            add(total, account.nominated, -1)
        return total

    @cached_property
    def capacity(self) -> dict[str, int]:
        """What the usable nodes offer, less what other schedulers' pods hold."""
        total: dict[str, int] = {}
        for plugin in self._ledger.plugins:
            if isinstance(plugin, Capacity):
                plugin.capacity(total)
        for account in self.accounts(""):
            add(total, account.used, -1)
        return {name: units for name, units in total.items() if units > 0}

    # Hard limits

    def limits(self, name: str, settled: bool = False) -> list[Limit]:
        """Every limit on what the queue may book next: capabilities first, leaf upward."""
        path = self.paths[name]
        limits = [
            Limit(resource, total - self.used(queue.key, resource, settled), queue.key, total)
            for queue in path
            for resource, total in queue.capability.items()
        ]
        for resource in sorted(self._guaranteed):
            left = self.capacity.get(resource, 0)
            for queue in reversed(path):
                committed = self._committed(queue, resource, settled)
                if queue.key == ROOT:
                    left -= committed
                else:
                    left = max(left, 0) + max(queue.guarantee.get(resource, 0) - committed, 0)
                if resource in queue.capability:
                    left = min(left, queue.capability[resource] - committed)
            limits.append(Limit(resource, left, name, None))
        return limits

    def _committed(self, queue: Queue, resource: str, settled: bool) -> int:
        """What a queue uses, plus the idle guarantees below it."""
        own = self._ledger.accounts.get(queue.key, {}).values()
        return sum(_held(account, resource, settled) for account in own) + sum(
            max(self._committed(child, resource, settled), child.guarantee.get(resource, 0))
            for child in self.children[queue.key]
        )

    # Fair shares

    @cached_property
    def deserved(self) -> dict[str, dict[str, int]]:
        """Each queue's fair share of each resource, given what all of them ask for."""
        deserved: dict[str, dict[str, int]] = {name: {} for name in self.paths}
        for resource, total in self.capacity.items():
            if resource != PODS:
                wants: dict[str, int] = {}
                self._want(self.paths[ROOT][0], resource, wants)
                self._hand_down(self.paths[ROOT][0], resource, total, wants, deserved)
        return deserved

    def _want(self, queue: Queue, resource: str, wants: dict[str, int]) -> int:
        own = self._ledger.accounts.get(queue.key, {}).values()
        demand = sum(
            max(
                account.demand.get(resource, 0) if queue.open else 0, _held(account, resource, True)
            )
            for account in own
        )
        demand += sum(self._want(child, resource, wants) for child in self.children[queue.key])
        capped = min(demand, queue.capability.get(resource, demand))
        wants[queue.key] = max(capped, queue.guarantee.get(resource, 0))
        return wants[queue.key]

    def _hand_down(
        self,
        queue: Queue,
        resource: str,
        amount: int,
        wants: dict[str, int],
        deserved: dict[str, dict[str, int]],
    ) -> None:
        amount = min(amount, queue.capability.get(resource, amount))
        deserved[queue.key][resource] = amount
        children = self.children[queue.key]
        entitlements = [
            Entitlement(
                c.guarantee.get(resource, 0), c.deserved.get(resource), wants[c.key], c.weight
            )
            for c in children
        ]
        shares = divide(amount, entitlements, unit=1000 if is_accelerator(resource) else 1)
        for child, share in zip(children, shares, strict=True):
            self._hand_down(child, resource, share, wants, deserved)

    def counted(self, name: str, resources: Resources) -> list[str]:
        """Which of these resources the queue's share is measured in."""
        named = self.paths[name][0].deserved
        return [r for r in resources if (r in named if named else r in self.deserved[name])]

    def share(self, name: str) -> float:
        """Usage over deserved, in the resource where that is highest."""
        deserved = self.deserved[name]
        return max(
            (self.used(name, r, True) / max(deserved[r], 1) for r in self.counted(name, deserved)),
            default=0.0,
        )

    def order(self, name: str) -> Order:
        path = self.paths.get(name, [])
        for queue in path[:-1]:
            if queue.key not in self._shares:
                self._shares[queue.key] = self.share(queue.key)
        branches = [(self._shares[queue.key], queue.key) for queue in reversed(path[:-1])]
        priority = path[0].priority if path else 0
        return self._ledger.policy.queue_order(priority, branches or [(0.0, name)])

    def entitled(self, name: str, more: Resources) -> bool:
        """Whether the queue would still be within its share with this much more."""
        deserved, counted = self.deserved[name], self.counted(name, more)
        return bool(counted) and all(
            self.used(name, r, True) + more[r] <= deserved.get(r, 0) for r in counted
        )

    def apart(self, name: str, other: str) -> list[Queue]:
        """The queue and those of its ancestors that the other does not share."""
        shared = {queue.key for queue in self.paths[other]}
        return [queue for queue in self.paths[name] if queue.key not in shared]

    def yields(self, name: str, other: str) -> bool:
        """Whether the queue's pods may be evicted for the other's at all."""
        return name in self.paths and all(queue.reclaimable for queue in self.apart(name, other))

    def borrows(self, name: str, lender: str, charge: Resources, nominated: bool = False) -> bool:
        """Whether a pod with this charge runs on a share that `lender` could ask back.

        With `nominated`, whether it would once the queue has the room that is held for it.
        """

        def over(queue: str) -> bool:
            counted, deserved = self.counted(queue, charge), self.deserved[queue]
            return not counted or any(
                (self.used(queue, r, True) if nominated else self.placed(queue, r))
                > deserved.get(r, 0)
                for r in counted
            )

        return name in self.paths and all(over(queue.key) for queue in self.apart(name, lender))


def _held(account: Account, resource: str, settled: bool) -> int:
    used = account.used.get(resource, 0)
    return used - account.leaving.get(resource, 0) if settled else used
