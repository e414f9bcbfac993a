"""The GPU sharing plugin's checks for some alike pods."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from functools import reduce

import numpy as np

from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.gpushare import fit
from gangline.engine.plugins.gpushare.choose import Choice
from gangline.engine.plugins.gpushare.fill import Fill
from gangline.engine.plugins.gpushare.fit import Cards, Misfit
from gangline.engine.plugins.gpushare.index import CardIndex
from gangline.engine.plugins.gpushare.occupancy import SharedNode
from gangline.engine.plugins.gpushare.quota import Quota
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Allocator,
    Filter,
    Obstacle,
    Score,
    pods_by_shape,
)
from gangline.engine.plugins.node_resources import how_many
from gangline.engine.work import Cycle
from gangline.model.cards import CardAsk, CardRequest, FailingCards, Prefer
from gangline.model.numa import Zones
from gangline.model.pods import Grant, Held, Shape
from gangline.model.reasons import ClusterEvent, Reason

# What a misfit means when the cards would have it even if they were empty.
_LASTING = {
    Misfit.CardNotHealth: Reason.NO_ROOM,
    Misfit.CardCordoned: Reason.NO_ROOM,
    Misfit.CardTypeMismatch: Reason.NO_MATCHING_NODE,
    Misfit.CardUuidMismatch: Reason.NO_MATCHING_NODE,
}


class Scored(Score):
    """This check ranks the nodes for pods that share no card."""

    plain = True

    def __init__(self, index: CardIndex, shape: Shape) -> None:
        self._index, self._shape = index, shape
        self._wish = shape.cards.policy.node if shape.cards else None
        if shape.cards and not shape.cards.plain and index.ledger.policy.spread_shares:
            self._wish = self._wish or Prefer.EMPTIEST
        self.stepwise = self._wish is Prefer.EMPTIEST

    def preference(self, rows: Rows) -> Vector | None:
        return self._packing(rows) if self._wish is Prefer.EMPTIEST else None

    def score(self, rows: Rows) -> Vector | None:
        return self._packing(rows)

    def _packing(self, rows: Rows) -> Vector | None:
        ask = self._shape.cards
        if ask and self._wish:
            weight = 2 * SCORE if self._wish is Prefer.FULLEST else -2 * SCORE
            return np.asarray(weight * self._fullness(ask.units.count, rows), np.int64)
        # An operator's own scores cannot see shares, so they replace ours only for whole cards.
        configured = self._index.ledger.policy.scores_for(self._shape.requests) is not None
        if not configured or (ask and not ask.plain):
            return self._index.scores.score(self._shape, rows)
        return None

    def _fullness(self, resource: str, rows: Rows) -> np.ndarray:
        ledger = self._index.ledger
        allocatable = ledger.allocatable[resource][rows]
        whole = (allocatable - ledger.free[resource][rows]) / np.maximum(allocatable, 1)
        shared = fit.fullness(self._index.occupancy.cards()[:, :, rows])
        return np.where(self._index.sharing(resource)[rows], shared, whole)


class Shared(Scored, Filter, Allocator):
    """This check finds the nodes whose cards have room for a pod's shares, and picks the cards."""

    plain = False
    precise = True

    def __init__(self, index: CardIndex, cycle: Cycle, shape: Shape, ask: CardAsk) -> None:
        super().__init__(index, shape)
        self._cycle, self._ask = cycle, ask
        self._sharing = index.sharing(ask.units.count)
        self._quota = Quota(index, shape.namespace, ask)
        self.coupled = bool(self._quota.limits)
        self.wake = (ClusterEvent.QUOTA,) if self.coupled else ()
        # A search takes the same pods off a node and puts them back many times.
        self._rooms: dict[Hashable, int] = {}
        rows, failing = index.ledger.nodes.rows, index.ledger.all(FailingCards)
        self._failing = {rows[name]: cards.ids for name, cards in failing.items() if name in rows}
        self._largest = max(ask.requests, key=lambda request: request.count)
        self._wants_group = ask.policy.one_group and self._largest.count > 1
        self.stepwise |= bool(self._failing) or self._wants_group or ask.policy.rated

    def preference(self, rows: Rows) -> Vector | None:
        return _sum(super().preference(rows), self._off_failing_cards(rows))

    def score(self, rows: Rows) -> Vector | None:
        return _sum(super().score(rows), self._off_failing_cards(rows), self._linkage(rows))

    def _linkage(self, rows: Rows) -> Vector | None:
        """Well linked cards count for more than packing."""
        ask, occupancy = self._ask, self._index.occupancy
        if ask.policy.rated:
            key = "ratings", sum(one.count for one in ask.requests), self._wish is Prefer.EMPTIEST
            ranks: Vector = self._index.ledger.nodes.cached(key, lambda: self._ranks(*key[1:]))
            return ranks[rows]
        if not self._wants_group:
            return None
        cards, count = occupancy.cards()[:, :, rows], self._largest.count
        self._cycle.budget.spend(100 + cards[0].size // 10)
        most = fit.in_one_group(occupancy.types, cards, ask, self._largest)
        return np.asarray(2 * SCORE * (most == count) + SCORE * most // count, np.int64)

    def _ranks(self, count: int, by_gains: bool) -> Vector:
        """The device plugin's own ratings have no scale, so only their order counts."""
        rated = {}
        for row, node in self._index.occupancy.at.items():
            ratings = node.registered.gains if by_gains else node.registered.losses
            if count in ratings:
                rated[row] = ratings[count] if by_gains else -ratings[count]
        ranks = np.zeros(len(self._sharing), np.int64)
        values, places = np.unique(list(rated.values()), return_inverse=True)
        ranks[list(rated)] = (places + 1) * 3 * SCORE * min(len(values), 8) // max(len(values), 1)
        return ranks

    def _off_failing_cards(self, rows: Rows) -> Vector | None:
        """A node comes last if the pod would get a card there that keeps failing."""
        if not self._failing:
            return None
        scores = np.zeros(len(self._sharing), np.int64)
        for row in np.intersect1d(np.arange(len(scores))[rows], list(self._failing)).tolist():
            shares = next(self._choice(row).ways(), ()) if self._sharing[row] else ()
            scores[row] = -_LAST * any(share.card in self._failing[row] for share in shares)
        return scores[rows]

    def room_at(self, row: int) -> int:
        index, node = self._index, self._index.occupancy.at.get(row)
        if node is None or not self._sharing.item(row):
            room = UNLIMITED if self._ask.plain else 0
        else:
            room = self._room_on(row, node)
        for resource, total in self._ask.totals:
            if resource in index.advertised and index.advertised[resource].item(row):
                room = min(room, max(index.spare[resource].item(row), 0) // total)
        return min(room, self._quota.room().item(row)) if self.coupled and room else room

    def _room_on(self, row: int, node: SharedNode) -> int:
        self._cycle.budget.spend(15 + 2 * len(node.cards))
        key = (
            row,
            tuple([(f.load, f.spans, f.groups, f.unmapped, f.marks) for f in node.fills.values()]),
        )
        if (room := self._rooms.get(key)) is None:
            occupancy, room = self._index.occupancy, UNLIMITED
            cards = occupancy.cards()[:, :, row : row + 1]
            for request in self._each(cards):
                if not (
                    room := min(room, fit.room(occupancy.types, cards, self._ask, request).item())
                ):
                    break
            if room and self._must_choose():
                room *= self._can_choose(row)
            self._rooms[key] = room
        return room

    def _must_choose(self) -> bool:
        """Victims are chosen by the room that they make, so it must not be an illusion."""
        return self._cycle.lookahead and not (self.coupled or self._room_is_exact())

    def _can_choose(self, row: int) -> bool:
        if not self._sharing[row]:
            return True
        occupancy, budget = self._index.occupancy, self._cycle.budget
        return any(Choice(occupancy.types, occupancy.at[row].fills, {}, self._ask, budget).ways())

    def room(self, rows: Rows) -> Vector:
        room = self._room(self._index.occupancy.cards(), rows)
        for resource, total in self._ask.totals:
            if resource in self._index.advertised:
                room = np.minimum(room, self._advertised_room(resource, total)[rows])
        if self.coupled:
            return np.minimum(room, self._quota.room()[rows])
        if self._must_choose():
            numbers = np.arange(len(self._sharing))[rows]
            for i in np.flatnonzero(self._hosts(rows) & (room > 0)).tolist():
                room[i] *= self._can_choose(numbers.item(i))
        return room

    def ceiling(self) -> Vector:
        return self._when_empty()[0]

    def _when_empty(self) -> tuple[Vector, list[Obstacle]]:
        return self._index.ledger.nodes.cached(self._ask, self._try_empty_cards)

    def _try_empty_cards(self) -> tuple[Vector, list[Obstacle]]:
        ask, occupancy = self._ask, self._index.occupancy
        room = self._room(occupancy.empty_cards(), ALL)
        misfits = list(self._misfits(occupancy.empty_cards()))
        alike = defaultdict[Hashable, list[int]](list)
        if not self._room_is_exact():
            for row in self._likely(occupancy.empty_cards()):
                alike[row if ask.filter.ids else occupancy.at[row].layout].append(row)
        for rows in alike.values():
            fills = {name: Fill(card) for name, card in occupancy.at[rows[0]].cards.items()}
            choice = Choice(occupancy.types, fills, {}, ask, self._cycle.budget)
            if not any(choice.ways()) and choice.misfit:
                room[rows] = 0
                misfits.append((choice.misfit, self._only(rows)))
        return room, [
            _obstacle(m, nodes, _LASTING.get(m, Reason.NEVER_FITS)) for m, nodes in misfits
        ]

    def limit(self) -> int:
        # A whole card on a node that shares none is outside the quota.
        hosts = self._index.ledger.allocatable[self._ask.units.count] > 0
        return int(self._quota.room()[hosts if self._ask.plain else self._sharing].max(initial=0))

    def _room(self, cards: Cards, rows: Rows) -> Vector:
        ask, types, cards = self._ask, self._index.occupancy.types, cards[:, :, rows]
        room = reduce(np.minimum, (fit.room(types, cards, ask, one) for one in self._each(cards)))
        return np.where(self._sharing[rows], room, UNLIMITED if ask.plain else 0)

    def _each(self, cards: Cards) -> Iterator[CardRequest]:
        """This yields each container's request, and charges for testing it on these cards."""
        ask = self._ask
        ids = len(ask.filter.ids.allow) + len(ask.filter.ids.deny)
        for request in ask.requests:
            self._cycle.budget.spend(100 + len(ask.requests) // 2 + ids + cards[0].size // 25)
            yield request

    def _likely(self, cards: Cards, among: Mask | bool = True) -> list[int]:
        """The rows with cards for each container by itself."""
        likely = self._sharing & among
        for _, nodes in self._misfits(cards):
            likely &= ~nodes
        rows: list[int] = np.flatnonzero(likely).tolist()
        return rows

    def _advertised_room(self, resource: str, total: int) -> Vector:
        """A kubelet adds up whichever of a share's resources its node advertises."""
        spare = np.maximum(self._index.spare[resource], 0)
        return np.where(self._index.advertised[resource], spare // total, UNLIMITED)

    def choose(self, info: PodInfo, row: int) -> tuple[Grant, ...] | None:
        return next(self._grants(row), None)

    def choices(self, info: PodInfo, row: int) -> Iterator[tuple[Grant, ...]]:
        def named() -> set[str]:
            asks = filter(None, (shape.cards for shape in pods_by_shape(self._cycle, info.job)))
            return {name for ask in asks for name in (*ask.filter.ids.allow, *ask.filter.ids.deny)}

        return self._grants(row, self._cycle.shared.fetch((Shared, info.job), named))

    def choose_in(self, info: PodInfo, row: int, zones: Zones) -> tuple[Grant, ...] | None:
        return next(self._grants(row, zones=zones), None)

    def _grants(
        self, row: int, named: Container[str] = (), zones: Zones = ()
    ) -> Iterator[tuple[Grant, ...]]:
        if not self._sharing[row]:
            return iter([()])
        helds = map(Held, self._choice(row, named, zones).ways())
        return ((held,) for held in helds if not self._over_quota(row, held))

    def _choice(self, row: int, named: Container[str] = (), zones: Zones = ()) -> Choice:
        index, ask = self._index, self._ask
        node = index.occupancy.at[row]
        aim = 0 if ask.policy.cards else index.scores.aim(self._shape, ask.units.count, row)
        fills = node.fills
        if zones:  # a card that is on no NUMA node says -1
            fills = {id: fill for id, fill in fills.items() if fill.card.numa in (*zones, -1)}
        return Choice(
            index.occupancy.types,
            fills,
            node.registered.links,
            ask,
            self._cycle.budget,
            aim,
            named,
            self._failing.get(row, ()),
        )

    def _over_quota(self, row: int, held: Held) -> Obstacle | None:
        if not self.coupled:
            return None
        charge = self._index.occupancy.at[row].charge(self._ask, (held,))
        return self._quota.obstacle(charge, self._only(row))

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        index, ask = self._index, self._ask
        if not ask.plain:
            text = f"without {ask.units.count} cards registered for sharing"
            yield Obstacle(~self._sharing, Reason.NO_MATCHING_NODE, text)
        yield from self._when_empty()[1]
        yield from self._quota.obstacles()
        for misfit, nodes in self._misfits(index.occupancy.cards()):
            yield _obstacle(misfit, nodes, Reason.NO_ROOM)
        for resource, total in ask.totals:
            if resource in index.advertised:
                nodes = self._advertised_room(resource, total) == 0
                yield Obstacle(nodes, Reason.NO_ROOM, f"without {total} {resource} free", _ROOM)
        yield from self._vetoes()

    def _misfits(self, cards: Cards) -> Iterator[tuple[Misfit, Mask]]:
        for request in self._each(cards):
            for misfit, nodes in fit.misfits(
                self._index.occupancy.types, cards, self._ask, request
            ):
                if (nodes := nodes & self._sharing).any():
                    yield misfit, nodes

    def _vetoes(self) -> Iterable[Obstacle]:
        if self._room_is_exact() and not self.coupled:
            return ()
        found: dict[str, Obstacle] = {}
        hosts = self._hosts(ALL) & (self._quota.room() > 0)
        for row in self._likely(self._index.occupancy.cards(), hosts):
            if obstacle := self._veto(row):
                found.setdefault(obstacle.text, obstacle).nodes[row] = True
        return found.values()

    def _hosts(self, rows: Rows) -> Mask:
        """Choosing is slow, so it is not worth it on nodes that are short of something else."""
        ledger = self._index.ledger
        return how_many(self._shape.requests, ledger.free, ledger.nodes.size, rows) > 0

    def _room_is_exact(self) -> bool:
        (request, *more), policy = self._ask.requests, self._ask.policy
        partitions = request.count > 1 and fit.any_partitioned(self._index.occupancy.cards())
        wired = request.count > 1 and policy.wired
        return not (
            more or partitions or wired or policy.same_numa or policy.apart or policy.idle_group
        )

    def _veto(self, row: int) -> Obstacle | None:
        choice, first = self._choice(row), None
        for shares in choice.ways():
            if not (over := self._over_quota(row, Held(shares))):
                return None
            first = first or over
        assert first or choice.misfit
        return first or (
            choice.misfit and _obstacle(choice.misfit, self._only(row), Reason.NO_ROOM)
        )

    def _only(self, rows: int | list[int]) -> Mask:
        mask = np.zeros_like(self._sharing)
        mask[rows] = True
        return mask


_ROOM = (ClusterEvent.ROOM,)
_LAST = 100 * SCORE  # more than all other scores together


def _sum(*scores: Vector | None) -> Vector | None:
    given = [score for score in scores if score is not None]
    return reduce(np.add, given) if given else None


def _obstacle(misfit: Misfit, nodes: Mask, reason: Reason) -> Obstacle:
    wake = _ROOM if reason is Reason.NO_ROOM else ()
    return Obstacle(nodes, reason, f"with {misfit.value} ({misfit.name})", wake)
