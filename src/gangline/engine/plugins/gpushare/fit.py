"""Whether a request fits a card. The one test serves a whole cluster's cards or a single node's."""

from collections.abc import Hashable, Iterator, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from gangline.engine.plugins.gpushare.fill import Fill
from gangline.model.cards import Card, CardAsk, CardFilter, CardRequest, Units

# The first axis is the fields below, the second a node's cards, and any third the nodes.
Cards = NDArray[np.int64]
FIELDS = 15
(
    _TYPE,
    _ID,
    _USABLE,
    _CORDONED,
    _SLOTS,
    _SLOTS_USED,
    _MEMORY,
    _MEMORY_FREE,
    _CORES,
    _CORES_FREE,
    _PARTITIONED,
    _LARGEST_PARTITION,
    _NUMA,
    _GROUP,
    _MARKS,
) = range(FIELDS)


class Misfit(Enum):
    """Why a card was passed over, under the names that HAMi's users know."""

    NodeInsufficientDevice = "too few cards"
    CardNotHealth = "unhealthy cards"
    CardCordoned = "cordoned cards"
    CardTypeMismatch = "cards of another model or mode"
    CardUuidMismatch = "cards with other ids"
    CardTimeSlicingExhausted = "no free slot on a card"
    ExclusiveDeviceAllocateConflict = "no card free to be used alone"
    CardInsufficientMemory = "too little free memory on a card"
    CardInsufficientCore = "too few free cores on a card"
    CardComputeUnitsExhausted = "all cores of a card taken"
    CardMigTopologyInfeasible = "no free MIG profile that large"
    ModeNotFit = "no profile of that size"
    CardNotFoundCustomFilterRule = "no card that the vendor's rules let it share"
    CardTopologyNotFit = "no free set of so many cards that are wired together"
    NumaNotFit = "too few free cards on one NUMA node"


class CardTypes:
    """This numbers each distinct model and mode, so that a filter is judged once for each."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # Number 0 pads the nodes that have fewer cards than others.
        self._examples = [Card("", Units(""), 0, "", 0, 0, 0)]

    def encode(self, fills: Sequence[Fill]) -> Cards:
        return np.array([self._fields(fill) for fill in fills], np.int64).reshape(-1, FIELDS).T

    def _fields(self, fill: Fill) -> tuple[int, ...]:
        card, load = fill.card, fill.load
        number = self._numbers.setdefault(
            (card.units.count, card.model, card.mode, card.sizes), len(self._examples)
        )
        if number == len(self._examples):
            self._examples.append(card)
        partitions = fill.open_partitions() if card.profiles else ()
        return (
            number,
            hash(card.id),
            fill.usable,
            card.cordoned,
            card.slots,
            load.slots,
            card.memory_mib,
            max(card.memory_mib - load.memory_mib, 0),
            card.cores,
            max(card.cores - load.cores, 0),
            card.profiles is not None,
            max(profile.size for profile, _ in partitions) if partitions else -1,
            card.numa,
            card.group,
            fill.marks,
        )

    def counted_by(self, resource: str, cards: Cards) -> NDArray[np.bool_]:
        return _by_type([card.units.count == resource for card in self._examples], cards)

    def admitted(self, wanted: CardFilter, cards: Cards) -> NDArray[np.bool_]:
        return _by_type([wanted.admits_type(card) for card in self._examples], cards)

    def rounded(self, request: CardRequest, cards: Cards) -> tuple[Cards, Cards]:
        """The memory and cores of the size that each card would give. Both are 0 without one."""
        sizes = (request.size_on(card) for card in self._examples)
        amounts = np.array([(s.memory_mib, s.cores) if s else (0, 0) for s in sizes], np.int64)
        return amounts[cards[_TYPE], 0], amounts[cards[_TYPE], 1]


def _by_type(answers: list[bool], cards: Cards) -> NDArray[np.bool_]:
    by_card: NDArray[np.bool_] = np.take(answers, cards[_TYPE])
    return by_card


def _tests(
    types: CardTypes, cards: Cards, ask: CardAsk, request: CardRequest
) -> Iterator[tuple[Misfit, NDArray[np.bool_] | Cards]]:
    """Each test in turn: whether a card passes it, or else for how many such requests."""
    yield Misfit.NodeInsufficientDevice, types.counted_by(ask.units.count, cards)
    yield Misfit.CardNotHealth, cards[_USABLE] > 0
    yield Misfit.CardCordoned, cards[_CORDONED] == 0
    if ask.filter.models or ask.filter.modes:
        yield Misfit.CardTypeMismatch, types.admitted(ask.filter, cards)
    for ids, deny in ((ask.filter.ids.allow, False), (ask.filter.ids.deny, True)):
        if ids:
            yield Misfit.CardUuidMismatch, np.isin(cards[_ID], list(map(hash, ids)), invert=deny)
    yield Misfit.CardTimeSlicingExhausted, np.maximum(cards[_SLOTS] - cards[_SLOTS_USED], 0)
    if ask.policy.idle_only:
        yield Misfit.ExclusiveDeviceAllocateConflict, (cards[_SLOTS_USED] == 0).astype(np.int64)
    if request.shuns:
        yield Misfit.CardNotFoundCustomFilterRule, cards[_MARKS] & request.shuns == 0
    if request.rounded:
        size_memory, size_cores = types.rounded(request, cards)
        yield Misfit.ModeNotFit, size_memory > 0
        yield Misfit.CardInsufficientMemory, _times(cards[_MEMORY_FREE], size_memory)
        yield Misfit.CardInsufficientCore, _times(cards[_CORES_FREE], size_cores)
        return
    cores: Cards | int = request.cores
    memory = request.memory_mib or cards[_MEMORY] * request.memory_percent // 100
    if request.memory_mib or request.memory_percent:
        yield Misfit.CardInsufficientMemory, _times(cards[_MEMORY_FREE], memory)
    if request.cores_relative:
        cores = np.maximum(cards[_CORES] * request.cores // 100, 1)
        yield Misfit.CardInsufficientCore, _times(cards[_CORES_FREE], cores)
    elif request.cores:
        # A partition takes its profile's cores, which may be fewer than were asked for.
        times = cards[_CORES_FREE] // request.cores
        yield Misfit.CardInsufficientCore, times * np.where(cards[_PARTITIONED], cards[_SLOTS], 1)
    elif not request.urgent:
        yield Misfit.CardComputeUnitsExhausted, (cards[_CORES_FREE] > 0) | (cards[_CORES] == 0)
    if request.cores == 100:
        alone = (cards[_SLOTS_USED] == 0) | (cards[_CORES] != 100)
        yield Misfit.ExclusiveDeviceAllocateConflict, alone
    if any_partitioned(cards):
        large_enough = cards[_LARGEST_PARTITION] >= np.where(cards[_MEMORY], memory, cores)
        yield Misfit.CardMigTopologyInfeasible, large_enough | (cards[_PARTITIONED] == 0)


def _times(free: Cards, each: Cards | int) -> Cards:
    # Exact for 32-bit amounts, and several times faster than dividing integers.
    return (free / np.maximum(each, 1)).astype(np.int64)


def capacity(types: CardTypes, cards: Cards, ask: CardAsk, request: CardRequest) -> Cards:
    """How many such requests each card could take."""
    passes = np.ones(cards.shape[1:], np.bool_)
    most: Cards = cards[_SLOTS]
    for _, result in _tests(types, cards, ask, request):
        if result.dtype == np.bool_:
            np.logical_and(passes, result, out=passes)
        else:
            most = np.minimum(most, result)
    return most * passes


def room(types: CardTypes, cards: Cards, ask: CardAsk, request: CardRequest) -> Cards:
    """At most how many pods with this request each node could take."""
    each = capacity(types, cards, ask, request)
    beside = sum(other.count for other in ask.requests if other.crowds(request))
    groups = [each]
    if ask.policy.same_numa and request.count > 1:
        groups = [each * (cards[_NUMA] == numa) for numa in np.unique(cards[_NUMA])] or groups
    most: Cards = np.add.reduce([_sets(cards, group, request.count) for group in groups])
    return most if beside == request.count else np.minimum(most, each.sum(axis=0) // beside)


def _sets(cards: Cards, each: Cards, count: int) -> Cards:
    """A request's cards are distinct, except that one card may give it several partitions."""
    most: Cards = each.sum(axis=0) // count
    while count > 1:
        distinct = np.where(cards[_PARTITIONED], each, np.minimum(each, most)).sum(axis=0)
        if (distinct >= most * count).all():
            break
        most = np.minimum(most, distinct // count)
    return most


def in_one_group(types: CardTypes, cards: Cards, ask: CardAsk, request: CardRequest) -> Cards:
    """For each node, the most of the request's cards that one board or network could give."""
    fitting = capacity(types, cards, ask, request) > 0
    most = np.zeros(cards.shape[2:], np.int64)
    for group in range(1, int(cards[_GROUP].max(initial=0)) + 1):
        most = np.maximum(most, (fitting & (cards[_GROUP] == group)).sum(axis=0))
    return np.minimum(most, request.count)


def misfits(
    types: CardTypes, cards: Cards, ask: CardAsk, request: CardRequest
) -> Iterator[tuple[Misfit, NDArray[np.bool_]]]:
    """Each test, with the nodes that it is the first to leave with too few cards."""
    passing = np.ones(cards.shape[1:], np.bool_)
    uses = np.where(cards[_PARTITIONED], cards[_SLOTS], 1)
    enough = np.ones(cards.shape[2:], np.bool_)
    for misfit, result in _tests(types, cards, ask, request):
        passing &= result > 0
        before, enough = enough, (uses * passing).sum(axis=0) >= request.count
        yield misfit, before & ~enough


def fullness(cards: Cards) -> NDArray[np.float64]:
    """For each node, the mean of the fractions of its slots, cores and memory in use."""
    totals = cards[[_SLOTS, _CORES, _MEMORY]].sum(axis=1)
    free = cards[[_SLOTS_USED, _CORES_FREE, _MEMORY_FREE]].sum(axis=1)
    used = np.stack([free[0], *(totals - free)[1:]])
    mean: NDArray[np.float64] = (used / np.maximum(totals, 1)).mean(axis=0)
    return mean


def any_partitioned(cards: Cards) -> bool:
    return bool(cards[_PARTITIONED].any())
