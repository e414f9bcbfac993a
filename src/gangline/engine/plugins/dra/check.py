"""Where the claims of some alike pods can be met, with which devices, and why not elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.dra import node_costs
from gangline.engine.plugins.dra.claims import Record
from gangline.engine.plugins.dra.demand import Demand, DeviceFilter
from gangline.engine.plugins.dra.index import FLAWS, DeviceIndex, offers
from gangline.engine.plugins.dra.pools import Pool, Pools
from gangline.engine.plugins.dra.search import STEPS, Search, SelectorError
from gangline.engine.plugins.dra.supply import (
    DEVICES,
    FAILING,
    FLAWED,
    FREE,
    ODD,
    TAINTED,
    TOTAL,
    UNSUPPORTED,
    DeviceSupply,
)
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Allocator,
    Filter,
    Obstacle,
    Score,
)
from gangline.engine.work import Cycle
from gangline.model.devices import (
    MOST_CONSUMERS,
    MOST_DEVICES,
    OPTIONAL_NODE_OPERATIONS,
    Allocation,
    Ask,
    Device,
    extended_claim,
)
from gangline.model.numa import Zones
from gangline.model.pods import ClaimGrant, Grant
from gangline.model.reasons import ClusterEvent, Reason
from gangline.model.wording import count

_PREFERENCE_WEIGHT = 4  # for each step down a list of alternatives
_FAILING_WEIGHT = 1000
# A claim that is hard on one node is hard on all, so long searches share a budget.
_ALL_STEPS = 4 * STEPS
_FEW_STEPS = 300
_COUNTED_PODS = 8


class DeviceNeed(NamedTuple):
    """A request, or several that want the same devices. `spared` nodes meet it otherwise."""

    ask: Ask
    supply: DeviceSupply
    devices: int
    spared: Mask | None = None

    def fit(self, kind: int, rows: Rows, matched: bool = True) -> Vector:
        """At most how many times it can be met on each node, from FREE or from TOTAL."""
        counts = self.supply.counts
        devices = counts[TOTAL if self.ask.admin else kind][rows]
        # Odd devices of two reaches may match each other.
        if matched and kind == FREE and not (self.ask.admin or self.supply.spans):
            devices = devices - counts[ODD][rows]
        fit: Vector = devices // self.devices
        if self.ask.admin:
            fit = np.minimum(fit, 1) * UNLIMITED
        if self.ask.count is None:
            fit = fit * (counts[FLAWED][rows] == 0)
        return fit if self.spared is None else np.where(self.spared[rows], UNLIMITED, fit)

    def __str__(self) -> str:
        ask = self.ask
        noun = "matching device" if ask.selectors or ask.capacity else "device"
        return f"{count(self.devices, noun)} of class {ask.device_class}"


Requests = list[list[DeviceNeed]]  # each is its alternatives


class DeviceCheck(Filter, Score, Allocator):
    """This check finds the nodes that can meet a pod's ResourceClaims, and picks the devices."""

    stepwise = precise = True

    def __init__(self, index: DeviceIndex, cycle: Cycle, sample: PodInfo) -> None:
        self._index, self._nodes, self._sample = index, index.ledger.nodes, sample
        self._cycle = cycle
        self._supplies: dict[DeviceFilter, DeviceSupply] = {}
        self._settle()
        records = index.records(sample)
        self._common = {r: self._requests([index.demand(r)]) for r in records if index.is_common(r)}
        self._own = self._requests([index.demand(r) for r in records if r not in self._common])
        self._demands = [d for r in records if r not in self._common and (d := index.demand(r))]
        specs = [demand.spec for demand in self._demands]
        admin = any(ask.admin for spec in specs for ask in spec.asks)
        self._constrained = any(spec.constraints for spec in specs) and not admin
        self._extended = index.extended.asks(sample.pod)
        for resource, ask in self._extended.items():
            supply = self._supply(index.extended.demand((ask,)).filters[ask])
            self._own.append(
                [DeviceNeed(ask, supply, ask.count or 1, index.extended.plugged(resource))]
            )
        self._needs = [n for each in (self._own, *self._common.values()) for r in each for n in r]
        self.passes = 1 + 2 * len(self._needs)
        self._failing: Mask = np.zeros(self._nodes.size, bool)
        for need in self._needs:
            self._failing |= need.supply.counts[FAILING] > 0
        self._may_fail = bool(self._failing.any())
        self.coupled = bool(self._common) or any(need.supply.spans for need in self._needs)
        wake = [offers(need.ask.device_class) for need in self._needs]
        wake += [FLAWS for need in self._needs if need.ask.count is None]
        self.wake = tuple(wake)
        classes = (index.extended.classes[resource] for resource in self._extended)
        self._error = next((each.problem for each in classes if each.problem), "")
        self._steps = _ALL_STEPS
        self._too_dear: dict[int, node_costs.Veto] = {}  # by row: devices that it cannot pay for
        # By row: what found no devices there, and whether the search gave up.
        self._vetoes: dict[int, tuple[list[Demand], bool]] = {}

    def _settle(self) -> Pools:
        return self._index.claims.settle(self._cycle.lookahead)

    def _supply(self, wanted: DeviceFilter) -> DeviceSupply:
        if (supply := self._supplies.get(wanted)) is None:
            supply = self._supplies[wanted] = self._index.supply(wanted)
            self._cycle.budget.spend(20)
            supply.prepare(self._cycle.budget)
        return supply

    def _judge(self, wanted: DeviceFilter, pool: Pool, device: Device) -> bool | str:
        return self._supply(wanted).selects(pool, device)

    def _requests(self, demands: Sequence[Demand | None]) -> Requests:
        requests: Requests = []
        alike: dict[DeviceSupply, list[DeviceNeed]] = {}
        for demand in filter(None, demands):
            for asks in demand.spec.requests:
                needs = [DeviceNeed(a, self._supply(demand.filters[a]), a.count or 1) for a in asks]
                first = needs[0]
                if len(asks) > 1 or first.ask.admin:
                    requests.append(needs)
                elif known := alike.get(first.supply):
                    known[0] = known[0]._replace(devices=known[0].devices + first.devices)
                else:
                    requests.append(alike.setdefault(first.supply, needs))
        return requests

    # Counting

    def room(self, rows: Rows) -> Vector:
        room = self._most(FREE, rows)
        # Counts cannot see every constraint, and victims are chosen by the room that they make.
        ledger = self._index.ledger
        if self._cycle.lookahead and self._constrained and not self.coupled:
            hosts = self._nodes.present[rows] & (room > 0)
            for name, units in self._sample.pod.shape.requests.items():
                hosts &= name in ledger.free and ledger.free[name][rows] >= units
            numbers = np.arange(self._nodes.size)[rows]
            for i in np.flatnonzero(hosts).tolist():
                tries = range(min(room.item(i), _COUNTED_PODS))
                short = (n for n in tries if self._fails(numbers.item(i), self._demands * (n + 1)))
                room[i] = next(short, room[i])
        return room

    def room_at(self, row: int) -> int:
        self._cycle.budget.spend(10 * self.passes)
        return super().room_at(row)

    def has_room(self, row: int) -> bool:
        self._cycle.budget.spend(8 * self.passes)
        return bool(self._most(FREE, slice(row, row + 1)).item())

    def ceiling(self) -> Vector:
        return self._most(TOTAL, ALL)

    def limit(self) -> int:
        return min(
            (MOST_CONSUMERS - len(record.holders) for record in self._common), default=UNLIMITED
        )

    def _most(self, kind: int, rows: Rows) -> Vector:
        self._settle()
        most = self._fit(self._own, kind, rows)
        for record, requests in self._common.items():
            if record.grant and not record.nominated:
                most = most * self._reaching(record.grant.allocation)[rows]
            elif record.grant and kind == FREE:
                most = most * 0
            else:
                most = most * (self._fit(requests, kind, rows) > 0)
        # A selector's error must come to light, so a node where one may lurk stays open.
        return np.maximum(most, self._failing[rows]) if self._may_fail else most

    def _fit(self, requests: Requests, kind: int, rows: Rows, matched: bool = True) -> Vector:
        most: Vector | None = None
        for first, *others in requests:
            fit = first.fit(kind, rows, matched)
            for need in others:
                fit = np.minimum(fit + need.fit(kind, rows, matched), UNLIMITED)
            most = fit if most is None else np.minimum(most, fit)
        return np.full(self._nodes.size, UNLIMITED)[rows] if most is None else most

    def _reaching(self, allocation: Allocation) -> Mask:
        nodes = self._nodes
        mask = nodes.present if allocation.nodes is None else nodes.matching_any(allocation.nodes)
        if any(result.skipped_operations for result in allocation.results):
            return mask & nodes.declaring(OPTIONAL_NODE_OPERATIONS)
        return mask

    def score(self, rows: Rows) -> Vector:
        """Better alternatives first, and then fuller nodes, so that whole ones stay whole."""
        return self._rated(rows, SCORE)

    def preference(self, rows: Rows) -> Vector:
        return self._rated(rows, 0)

    def _rated(self, rows: Rows, packing: int) -> Vector:
        self._settle()
        score = self._failing[rows] * (_FAILING_WEIGHT * SCORE)
        unmet = [each for record, each in self._common.items() if record.grant is None]
        for needs in (needs for requests in (self._own, *unmet) for needs in requests):
            worth: Vector | int = 0
            for rank, need in reversed(list(enumerate(needs))):
                counts = need.supply.counts
                idle = counts[FREE][rows] * packing // np.maximum(counts[TOTAL][rows], 1)
                own = -idle - rank * _PREFERENCE_WEIGHT * SCORE
                worth = own if need is needs[-1] else np.where(need.fit(FREE, rows), own, worth)
            score = score + worth
        return score

    # Choosing

    def choose(self, info: PodInfo, row: int) -> tuple[Grant, ...] | None:
        return next(self._choices(info, row, lambda: ()), None)

    def choices(self, info: PodInfo, row: int) -> Iterator[tuple[Grant, ...]]:
        cycle = self._cycle
        wanted = partial(self._index.wanted_by, info.job, cycle.budget)
        return self._choices(info, row, lambda: cycle.shared.fetch((Demand, info.job), wanted))

    def choose_in(self, info: PodInfo, row: int, zones: Zones) -> tuple[Grant, ...] | None:
        return next(self._choices(info, row, lambda: (), zones), None)

    def _choices(
        self, info: PodInfo, row: int, later: Callable[[], Sequence[Demand]], zones: Zones = ()
    ) -> Iterator[tuple[Grant, ...]]:
        index, node = self._index, self._nodes.at[row]
        self._settle()
        held: list[ClaimGrant] = []
        wanted: list[tuple[str, str, Demand]] = []
        if self._error or node is None:
            return
        for record in index.records(info):
            assert record.claim
            if record.grant and self._can_join(record, record.grant, row):
                held.append(record.grant)
            elif not record.grant and (demand := index.demand(record)):
                wanted.append((record.key, record.claim.uid, demand))
            else:
                return
        if asks := [ask for name, ask in self._extended.items() if not node.allocatable.get(name)]:
            key = extended_claim(info.pod.key, info.pod.uid)
            wanted.append((key, "", index.extended.demand(tuple(asks))))
        demands = [demand for _, _, demand in wanted]
        search = self._search(row, demands, later())
        if zones:
            search.keep_to(zones)
        self._too_dear.pop(row, None)
        try:
            for solution in search.solutions():
                fresh = (
                    ClaimGrant(key, uid, demand.spec, allocation)
                    for (key, uid, demand), allocation in zip(wanted, solution, strict=True)
                )
                grants = (*held, *fresh)
                if (cost := node_costs.node_cost(index.claims, info, grants)) is None:
                    yield grants
                elif veto := node_costs.veto(index.ledger, index.claims, info, row, cost):
                    # Other devices that cost less may yet fit when there is room.
                    if row not in self._too_dear or veto[0] is Reason.NO_ROOM:
                        self._too_dear[row] = veto
                else:
                    yield (*grants, cost)
        except SelectorError as error:
            self._error = str(error)
        self._spend(search)
        if not zones:
            self._vetoes[row] = demands, search.gave_up

    def _search(
        self, row: int, demands: list[Demand], later: Sequence[Demand] = (), empty: bool = False
    ) -> Search:
        node = self._nodes.at[row]
        assert node
        steps = min(max(self._steps, _FEW_STEPS), STEPS)
        pools, budget = self._settle(), self._cycle.budget
        return Search(
            pools,
            node.key,
            node.labels,
            demands,
            later,
            steps,
            empty,
            budget=budget,
            judge=self._judge,
            may_skip=OPTIONAL_NODE_OPERATIONS in node.features,
        )

    def _spend(self, search: Search) -> None:
        self._steps -= max(search.spent - _FEW_STEPS, 0)

    def _can_join(self, record: Record, grant: ClaimGrant, row: int) -> bool:
        full = len(record.holders) >= MOST_CONSUMERS
        return not (record.nominated or full) and bool(self._reaching(grant.allocation)[row])

    # Explaining

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        nodes = self._nodes
        self._settle()
        if self._error:
            yield Obstacle(nodes.present, Reason.INVALID, f"not tried, as {self._error}")
            return
        requests, demands = list(self._own), list(self._demands)
        for record, unmet in self._common.items():
            if record.grant is None:
                requests += unmet
                demands += filter(None, [self._index.demand(record)])
            elif record.nominated or len(record.holders) >= MOST_CONSUMERS:
                state = "is promised to another job" if record.nominated else "has its most users"
                text = f"of no use while claim {record.key} {state}"
                yield Obstacle(nodes.present, Reason.CLAIM_NOT_READY, text)
            else:
                text = f"out of reach of the devices in claim {record.key}"
                yield Obstacle(
                    ~self._reaching(record.grant.allocation), Reason.NO_MATCHING_NODE, text
                )
        for needs in requests:
            yield from self._short_of(needs)
        vetoes = dict.fromkeys(self._unmatched(requests), (demands, False))
        vetoed: dict[tuple[Reason, str], Mask] = defaultdict(lambda: np.zeros(nodes.size, bool))
        for row, (tried, gave_up) in (vetoes | self._vetoes).items():
            veto = self._too_dear.get(row) or (_GAVE_UP if gave_up else self._veto(row, tried))
            vetoed[veto][row] = True
        for veto, rows in vetoed.items():
            yield Obstacle(rows, *veto, (ClusterEvent.ROOM,) * (veto in self._too_dear.values()))

    def _veto(self, row: int, demands: list[Demand]) -> tuple[Reason, str]:
        node, never = self._nodes.at[row], self._fails(row, demands, True)
        if never and node and OPTIONAL_NODE_OPERATIONS not in node.features:
            reached = self._settle().reached(node.key, node.labels)
            if any(each.skipped_operations for _, devices in reached for each in devices):
                text = f"not declaring {OPTIONAL_NODE_OPERATIONS}, which skipNodeOperations needs"
                return Reason.NO_MATCHING_NODE, text
        return _veto(demands, never)

    def _unmatched(self, requests: Requests) -> list[int]:
        """The rows that have enough devices free, but too few that match each other."""
        enough, matching = (self._fit(requests, FREE, ALL, each) > 0 for each in (False, True))
        rows: list[int] = np.flatnonzero(enough & ~matching & self._nodes.present).tolist()
        return rows

    def _fails(self, row: int, demands: list[Demand], empty: bool = False) -> bool:
        search = self._search(row, demands, empty=empty)
        try:
            return next(search.solutions(), None) is None and not search.gave_up
        except SelectorError:
            return False
        finally:
            self._spend(search)

    def _short_of(self, needs: list[DeviceNeed]) -> Iterator[Obstacle]:
        what = " or ".join(dict.fromkeys(map(str, needs)))
        never = self._fit([needs], TOTAL, ALL) == 0
        counts = needs[-1].supply.counts
        if (flawed := never & (counts[FLAWED] > 0) & self._nodes.present).any():
            node = self._nodes.at[min(np.flatnonzero(flawed), key=self._nodes.name_rank.item)]
            assert node
            pools = self._settle().reached(node.key, node.labels)
            flaw = next(pool.flaw for pool, _ in pools if pool.flaw)
            yield Obstacle(flawed, Reason.NEVER_FITS, f"without {what} ({flaw})")
        tainted = (counts[DEVICES] + counts[TAINTED] >= needs[-1].devices) & (counts[TAINTED] > 0)
        yield Obstacle(never & tainted, Reason.NEVER_FITS, f"without {what} untainted")
        unsupported = never & (counts[UNSUPPORTED] > 0)
        text = f"without {what} (some need {needs[-1].supply.unsupported}, which is not supported)"
        yield Obstacle(unsupported, Reason.NEVER_FITS, text)
        yield Obstacle(never, Reason.NEVER_FITS, f"without {what}")
        yield Obstacle(
            self._fit([needs], FREE, ALL, False) == 0, Reason.NO_ROOM, f"without {what} free"
        )


_GAVE_UP = Reason.NOT_FOUND, "where the search for devices ran out of steps"


def _veto(demands: list[Demand], never: bool) -> tuple[Reason, str]:
    reason, devices = (Reason.NEVER_FITS, "devices") if never else (Reason.NO_ROOM, "free devices")
    rules = [
        f"{'distinct' if each.distinct else 'matching'} {each.attribute}"
        for demand in demands
        for each in demand.spec.constraints
    ]
    if any(demand.spec.least > MOST_DEVICES for demand in demands):
        return reason, f"whose devices come by a claim, which holds at most {MOST_DEVICES}"
    if rules:
        return reason, f"without {devices} of {' and '.join(dict.fromkeys(rules))}"
    if any(ask.count is None for demand in demands for ask in demand.spec.asks):
        return reason, "where not all matching devices can be had"
    return reason, f"whose {devices} do not meet all the requests together"
