"""How many devices of one kind each node could give, kept up to date as pools change."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np

from gangline.engine.ledger.nodes import Nodes
from gangline.engine.plugins.dra.cel import TOO_COSTLY, selector
from gangline.engine.plugins.dra.demand import DeviceFilter
from gangline.engine.plugins.dra.pools import Pool, Pools
from gangline.engine.work import Budget, Meter
from gangline.model.devices import NANO, Attribute, Device, DeviceId, PoolId, Reach, class_resource
from gangline.model.quantity import Resources, add

# The rows of `Supply.counts`. A shared device counts once for each share that it could give.
# ODD counts the free devices that have too few others with which they must match.
FREE, TOTAL, DEVICES, TAINTED, UNSUPPORTED, FAILING, FLAWED, ODD = _ROWS = range(8)

_MOST_SHARES = 2**16
_Counts = tuple[int, ...]
_Verdict = bool | str
_Charge = Callable[[int], None]  # it is told of work that has been done, and may raise


class _Stock:
    """The devices of one pool and reach that a filter selects."""

    def __init__(
        self, wanted: DeviceFilter, offered: list[Device], verdicts: list[_Verdict]
    ) -> None:
        pairs = list(zip(offered, verdicts, strict=True))
        selected = [device for device, verdict in pairs if verdict is True]
        self.others = {device.id: verdict for device, verdict in pairs if verdict is not True}
        self.offered = offered
        self.devices = [(each, wanted.share(each)) for each in selected if wanted.tolerates(each)]
        self.tainted = len(selected) - len(self.devices)
        self.unsupported = [device.unsupported for device in offered if device.unsupported]
        self.failing = sum(isinstance(verdict, str) for verdict in verdicts)

    @cached_property
    def sizes(self) -> Resources:
        """In thousandths: the number of devices, under no name, and their capacities."""
        sizes = {"": 1000 * len(self.devices)}
        for device, _ in self.devices:
            add(sizes, {name: c.value * 1000 // NANO for name, c in device.capacity.items()})
        return sizes

    def count(self, pool: Pool) -> tuple[_Counts, dict[DeviceId, int]]:
        """Also how often each device is free."""
        usage, free, total = pool.usage, {}, 0
        for device, share in self.devices:
            usable = not usage.busy(device) and (not device.counters or pool.affords(usage, device))
            if share is None:
                free[device.id], total = int(usable), total + 1
                continue
            portions = [(name, amount) for name, amount in share if amount]
            total += min([_MOST_SHARES, *(device.capacity[c].value // n for c, n in portions)])
            if usable:
                left = (max(usage.left(device, c), 0) // n for c, n in portions)
                free[device.id] = min([_MOST_SHARES, *left])
        unusable = self.tainted, len(self.unsupported), self.failing, bool(pool.flaw)
        return (sum(free.values()), total, len(self.devices), *unusable, 0), free


class DeviceSupply:
    """This counts, for each node, the devices that suit one request.

    It is an upper bound: devices that share counters, or that several nodes reach, all count.
    """

    def __init__(self, wanted: DeviceFilter, pools: Pools, nodes: Nodes, meter: Meter) -> None:
        # A supply that the index has dropped before may be dropped again before it is complete.
        self.lasting = True
        self._meter = meter
        # Whether taking a device for one node can leave less for another.
        self.spans = False
        self._wanted, self._pools, self._nodes = wanted, pools, nodes
        self._stocks: dict[Reach, dict[PoolId, _Stock]] = {}
        self._by_reach: dict[Reach, _Counts] = {}
        self._counts = np.zeros((len(_ROWS), 0), np.int64)
        self._capacity: dict[str, int] | None = None
        self._version = self._nodes_version = -1
        # Where a count that was cut short goes on: the reaches left, and the pool that was begun.
        self._stale: dict[Reach, None] = {}
        self._begun: tuple[list[Device], list[_Verdict]] = [], []
        self._paid: set[Hashable] = set()
        self._too_costly = ""  # one device that shows this spares the others their evaluation

    @property
    def counts(self) -> np.ndarray:
        """By row of the node table. Do not modify or keep it."""
        self._catch_up(self._meter.add)
        return self._counts

    def prepare(self, budget: Budget) -> None:
        """This does the work that `counts` would. If the budget ends, the next call goes on."""
        charge = budget.invest if self.lasting else budget.spend
        if self._version < 0:
            self._version = self._pools.version
            self._stale = dict.fromkeys(self._pools.by_reach)
            charge(sum(selector(text).work_to_compile for text in self._wanted.selectors))
        self._catch_up(charge)

    def selects(self, pool: Pool, device: Device) -> _Verdict:
        """The supply must be up to date with the pool's slices."""
        return self._stocks[device.reach][pool.id].others.get(device.id, True)

    def _catch_up(self, charge: _Charge) -> None:
        pools = self._pools
        if self._nodes_version != self._nodes.version:
            self._meter.add(3 * len(self._by_reach))
            self._nodes_version, self._capacity = self._nodes.version, None
            self._counts = np.zeros((len(_ROWS), self._nodes.size), np.int64)
            for reach, counts in self._by_reach.items():
                self._spread(reach, counts, (0,) * len(_ROWS))
        if self._version != pools.version:
            changed = pools.changed_since(self._version)
            every = (*pools.by_reach, *self._by_reach) if changed is None else changed
            self._stale.update(dict.fromkeys(every))
            self._version = pools.version
        while self._stale:
            reach = next(reversed(self._stale))
            self._take_stock(reach, charge)
            work = self._recount(reach)
            self._stale.popitem()
            if not self._stale:
                self._paid.clear()
                self._too_costly = ""
            charge(work)

    def _take_stock(self, reach: Reach, charge: _Charge) -> None:
        for pool in self._pools.by_reach.get(reach, {}).values():
            offered, stock = pool.offered[reach], self._stocks.get(reach, {}).get(pool.id)
            if stock and stock.offered is offered:
                continue
            if self._begun[0] is not offered:
                self._begun = offered, []
            verdicts = self._begun[1]
            for device in offered[len(verdicts) :]:
                spared = self._too_costly
                verdict, work = (spared, 1) if spared else self._wanted.judge(device, self._paid)
                if isinstance(verdict, str) and verdict.endswith(TOO_COSTLY):
                    self._too_costly = verdict
                verdicts.append(verdict)
                charge(work)
            self._stocks.setdefault(reach, {})[pool.id] = _Stock(self._wanted, offered, verdicts)
            self._capacity = None

    @property
    def unsupported(self) -> str:
        """One of the features that keep devices from being offered."""
        stocks = (stock for each in self._stocks.values() for stock in each.values())
        return min((feature for stock in stocks for feature in stock.unsupported), default="")

    def capacity(self, device_class: str) -> Resources:
        """What queues have to share of the devices that a usable node reaches, in thousandths."""
        reached = self._nodes.usable & (self.counts[DEVICES] > 0)
        if self._capacity is None:
            self._capacity = {}
            for reach, stocks in self._stocks.items():
                if reached[self._where(reach)].any():
                    for stock in stocks.values():
                        add(self._capacity, stock.sizes)
        return {class_resource(device_class, name): n for name, n in self._capacity.items()}

    def _recount(self, reach: Reach) -> int:
        """This returns its work."""
        known, stocks, rows = self._stocks.pop(reach, {}), {}, [(0,) * len(_ROWS)]
        together, alike = self._wanted.together, Counter[Attribute | None]()
        for pool in self._pools.by_reach.get(reach, {}).values():
            stock = known[pool.id]
            if stock.devices and (len(pool.offered) > 1 or not isinstance(reach, str)):
                self.spans = True
            stocks[pool.id] = stock
            counts, free = stock.count(pool)
            rows.append(counts)
            if together:
                for device, times in free.items():
                    alike[pool.devices[device].attributes.get(together[0])] += times
        counts = rows[1] if len(rows) == 2 else tuple(map(sum, zip(*rows, strict=True)))
        # Lists can match without being equal, so counting equal values says nothing of them.
        if together and not any(value and isinstance(value[1], tuple) for value in alike):
            counts = (
                *counts[:ODD],
                sum(n % together[1] if value else n for value, n in alike.items()),
            )
        self._spread(reach, counts, self._by_reach.pop(reach, rows[0]))
        if stocks != known:
            self._capacity = None
        if stocks:
            self._stocks[reach], self._by_reach[reach] = stocks, counts
        return 10 + sum([2 + len(stock.devices) for stock in stocks.values()])

    def _spread(self, reach: Reach, new: _Counts, old: _Counts) -> None:
        where = self._where(reach)
        for row in _ROWS:
            if new[row] != old[row]:
                self._counts[row, where] += new[row] - old[row]

    def _where(self, reach: Reach) -> np.ndarray | slice:
        nodes = self._nodes
        if isinstance(reach, str):
            row = nodes.rows.get(reach)
            return slice(0) if row is None else slice(row, row + 1)
        return nodes.present if reach is None else nodes.matching_term(reach)
