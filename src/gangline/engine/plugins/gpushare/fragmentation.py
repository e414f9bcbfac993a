"""Scores a placement by the fragmentation it adds: accelerator left free, but of no use to others.

The others are the commonest demands among the pods that hold room. For each, a node's free
capacity is judged twice: what the next such pod could not use, and what would be left over if
such pods filled the node, CPU and memory included. Nodes in equal states score equally, so
each state is judged once per demand, until the mix changes.

Sums are over whole numbers held in floats, so they are exact in any order and on any machine.
"""

import math

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from gangline.engine.ledger.nodes import Vector
from gangline.engine.plugins.gpushare.demands import CardDemand, rough
from gangline.engine.plugins.gpushare.scarcity import Scarcity
from gangline.engine.plugins.interface import SCORE
from gangline.engine.work import Meter
from gangline.model.cards import WHOLE, Card
from gangline.model.containers import Cache, tally

Floats = NDArray[np.float64]

_MIX_SIZE = 32
_CACHED_DEMANDS = 256
_UNKNOWN = -(2**31)


class NodeState(Struct, frozen=True, gc=False):
    # Stands for all the node's cards. It has no id, so that like nodes have equal states.
    card: Card | None
    cpu: int
    memory: int
    # Thousandths free on each card that has any, in ascending order.
    free: tuple[int, ...]


class Fragmentation:
    """This class scores nodes by the fragmentation that a pod adds, for one kind of accelerator."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.scarcity = Scarcity(meter)
        self._counts: dict[CardDemand, int] = {}
        self._mix: list[tuple[int, CardDemand]] = []
        self._mix_is_stale = False
        self._judge: _Judge | None = None
        self.forget_states(0)

    # The mix

    @property
    def in_demand(self) -> bool:
        return bool(self._counts)

    def count(self, demand: CardDemand, pods: int) -> None:
        demand = replace(demand, cpu=rough(demand.cpu), memory=rough(demand.memory))
        after = tally(self._counts, demand, pods)
        self.scarcity.count(demand, pods)
        # Only a count's order of magnitude matters, so that the mix seldom changes.
        self._mix_is_stale |= after.bit_length() != (after - pods).bit_length()

    def _learn(self) -> None:
        self._mix_is_stale = False
        self._meter.add(10 + 2 * len(self._counts))
        weighted = [(1 << pods.bit_length(), demand) for demand, pods in self._counts.items()]
        weighted.sort(key=lambda pair: (-pair[0], msgspec.json.encode(pair[1])))
        if weighted[:_MIX_SIZE] != self._mix:
            self._mix = weighted[:_MIX_SIZE]
            self._verdicts.clear()
            self._judge = None

    # States

    def forget_states(self, most: int) -> None:
        """Start again, with room for this many."""
        self._capacity = most
        self._states: dict[NodeState, int] = {}
        self._cards: dict[Card | None, int] = {}
        self._host = np.zeros((most, 2))
        self._kind = np.zeros(most, np.intp)
        self._free = np.zeros((most, 1), np.float32)
        self._verdicts = Cache(_CACHED_DEMANDS)
        self._judge = None

    @property
    def spare(self) -> int:
        """How many more states there is room for."""
        return self._capacity - len(self._states)

    def number(self, state: NodeState) -> int:
        if (number := self._states.get(state)) is not None:
            return number
        number = self._states[state] = len(self._states)
        if state.card not in self._cards:
            self._cards[state.card] = len(self._cards)
            self._judge = None
        if (more := len(state.free) - self._free.shape[1]) > 0:
            self._free = np.pad(self._free, ((0, 0), (0, more)))
        self._host[number] = state.cpu, state.memory
        self._kind[number] = self._cards[state.card]
        self._free[number, : len(state.free)] = state.free
        return number

    # Verdicts

    def scores(self, demand: CardDemand, states: Vector) -> Vector:
        """Scores lie within about SCORE of 0, higher for less fragmentation and scarcity."""
        verdicts = self._verdicts_of(demand)
        scores: Vector = verdicts[0].take(states)
        if len(scores) and scores[scores.argmin()] == _UNKNOWN:
            self._weigh(demand, np.flatnonzero(np.bincount(states[scores == _UNKNOWN])), verdicts)
            scores = verdicts[0].take(states)
        if (penalties := self.scarcity.penalties(demand, self._cards)) is not None:
            scores -= penalties.take(self._kind.take(states))
        return scores

    def aim(self, demand: CardDemand, state: int) -> int:
        """How much is free on the card that the score counts on."""
        self.scores(demand, np.array([state]))
        return int(self._verdicts[demand][1, state])

    def _verdicts_of(self, demand: CardDemand) -> Vector:
        if self._mix_is_stale:
            self._learn()
        return self._verdicts.fetch(demand, lambda: np.full((2, self._capacity), _UNKNOWN))

    def _weigh(self, demand: CardDemand, states: NDArray[np.intp], verdicts: Vector) -> None:
        if self._judge is None:
            self._meter.add(80 + 4 * len(self._mix) * len(self._cards))
        judge = self._judge = self._judge or _Judge(self._mix, list(self._cards))
        verdicts[:, states] = 0
        self._meter.add(130 + 3 * len(self._cards) + len(states) // 2)
        parts = [demand.part_of(card) if demand.suits(card) else np.inf for card in self._cards]
        part = np.array(parts, np.float32)[self._kind[states]]
        left = self._host[states] - (demand.cpu, demand.memory)
        firsts = _first_cards(self._free[states], part, demand.count)
        firsts &= (left >= 0).all(axis=1, keepdims=True)
        fits = firsts.any(axis=1)
        if not fits.any():
            return
        states, firsts, part, left = states[fits], firsts[fits], part[fits], left[fits]
        kind, free = self._kind[states], self._free[states]

        node, first = np.nonzero(firsts)
        self._meter.add(280 + (len(states) + len(node)) * free.shape[1] * len(self._mix) // 100)
        offset = np.arange(free.shape[1]) - first[:, None]
        taken = np.where((offset >= 0) & (offset < demand.count), part[node, None], np.float32(0))
        fragmented = judge.fragmented(
            np.concatenate([kind, kind[node]]),
            np.concatenate([self._host[states], left[node]]),
            np.concatenate([free, free[node] - taken]),
        )
        added = np.full(free.shape, np.inf)
        added[node, first] = fragmented[len(states) :] - fragmented[node]
        least = added.min(axis=1) / judge.total_weight[kind]
        # The second term breaks near ties towards the fuller node, which keeps others whole.
        verdicts[0, states] = np.rint(
            -SCORE * least / (abs(least) + WHOLE) - free.sum(axis=1) * 2 / WHOLE
        )
        verdicts[1, states] = free[np.arange(len(states)), added.argmin(axis=1)]


def _first_cards(
    free: NDArray[np.float32], part: NDArray[np.float32], count: int
) -> NDArray[np.bool_]:
    """The choices worth judging: runs of `count` cards in order of free room, by their first."""
    firsts = np.zeros(free.shape, np.bool_)
    width = free.shape[1]
    if count == 0:
        firsts[:, 0] = free[:, 0] > 0
    elif count <= width:
        fitting = free >= part[:, None]
        firsts[:, : width - count + 1] = fitting[:, : width - count + 1] & fitting[:, count - 1 :]
        firsts[:, 1:] &= free[:, 1:] != free[:, :-1]
    return firsts


class _Judge:
    """This holds the common demands as arrays: a row for each kind of card, a column for each."""

    def __init__(self, mix: list[tuple[int, CardDemand]], cards: list[Card | None]) -> None:
        demands = [demand for _, demand in mix]
        self._cpu = np.array([max(demand.cpu, 1) for demand in demands], float)
        self._memory = np.array([max(demand.memory, 1) for demand in demands], float)
        self._count = np.array([demand.count for demand in demands], np.float32)
        parts = np.array([[demand.part_of(card) for demand in demands] for card in cards], float)
        suits = np.array([[demand.suits(card) for demand in demands] for card in cards], bool)
        self._part = np.where(suits, parts, np.inf).astype(np.float32)
        self._size = parts * self._count
        # Small demands count for more than their number: they are what fills the last gaps.
        self._weight = np.array(
            [
                [
                    (pods << 10) // math.isqrt(int(size))
                    for (pods, _), size in zip(mix, sizes, strict=True)
                ]
                for sizes in self._size
            ],
            float,
        )
        self.total_weight = np.maximum(3 * self._weight.sum(axis=1), 1)

    def fragmented(self, kind: NDArray[np.intp], host: Floats, free: NDArray[np.float32]) -> Floats:
        """The thousandths that the mix cannot use in each state, times `total_weight`."""
        cards = np.ascontiguousarray(free.T)[:, :, None]
        pieces = np.floor(cards / self._part[kind])
        by_cards = np.floor(pieces.sum(axis=0) / self._count)
        by_host = np.minimum(host[:, :1] / self._cpu, host[:, 1:] / self._memory)
        pods = np.minimum(by_cards, by_host)
        np.minimum(pieces, 1, out=pieces)
        within_reach = np.multiply(pieces, cards, out=pieces).sum(axis=0)
        usable = (2 * within_reach + np.floor(pods * self._size[kind])) * (pods >= 1)
        unusable = 3 * free.sum(axis=1, keepdims=True) - usable
        total: Floats = (unusable * self._weight[kind]).sum(axis=1)
        return total
