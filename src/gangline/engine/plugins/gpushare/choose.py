"""Which cards of one node a pod gets."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import combinations, groupby, islice, takewhile

from msgspec.structs import replace

from gangline.engine.plugins.gpushare import fit, wiring
from gangline.engine.plugins.gpushare.fill import Fill, Holding, add
from gangline.engine.plugins.gpushare.fit import CardTypes, Misfit
from gangline.engine.work import Budget
from gangline.model.cards import (
    CardAsk,
    CardPolicy,
    CardRequest,
    Load,
    Prefer,
    Share,
    Stage,
    peak_loads,
)

Links = Mapping[tuple[str, str], int]
Rank = Fraction | int  # lower is better
Wished = Mapping[int, list[Rank]]

# Above this many sets of cards (16 choose 8), the best linked set is built greedily.
_MOST_SETS = 12_870
# Sets of cards that are tried for one pod on one node.
_STEPS = 128


class Choice:
    """This class lists the ways to give one pod its cards on one node.

    Without a policy, cards with `aim` thousandths free go first. Of cards that are alike only one
    is tried, unless their ids are among the `named`. The `failing` cards go last.

    The kubelet passes an init container's devices on to the containers after it, and a device
    plugin may follow the kubelet. So the ways in which that changes nothing come first.
    """

    def __init__(
        self,
        types: CardTypes,
        fills: Mapping[str, Fill],
        links: Links,
        ask: CardAsk,
        budget: Budget,
        aim: int = 0,
        named: Container[str] = (),
        failing: Container[str] = (),
    ) -> None:
        # Why the first way that failed did so.
        self.misfit: Misfit | None = None
        self._types, self._fills, self._links = types, fills, links
        self._ask, self._aim, self._named = ask, aim, named
        self._failing = failing
        self._spend = budget.spend
        self._shares: list[Share] = []
        self._steps = 0

    def ways(self) -> Iterator[tuple[Share, ...]]:
        """Best first. Shares are in container order."""
        # A small container can spoil the only card that a larger one fits on. Init containers go
        # last, and from the back, so that each can borrow the cards of those that follow it.
        inits = [one for one in self._ask.requests if one.container.stage is Stage.INIT]
        requests = sorted(
            (one for one in self._ask.requests if one.container.stage is not Stage.INIT),
            key=lambda one: (-one.memory_percent, -one.memory_mib, -one.cores),
        )
        requests += reversed(inits)
        seen = set()
        for inheriting in (True, False) if inits and len(requests) > 1 else (False,):
            self._steps = _STEPS + len(requests)
            for way in self._extend(requests, inheriting):
                if way not in seen:
                    seen.add(way)
                    yield way

    def _extend(self, requests: list[CardRequest], inheriting: bool) -> Iterator[tuple[Share, ...]]:
        if not requests:
            yield tuple(sorted(self._shares, key=lambda share: share.container.index))
            return
        heirs = self._heirs(requests[0])
        for picked in self._picks(requests[0]):
            self._steps -= 1
            self._spend(20 + len(requests) // 8)
            if inheriting and heirs and not _is_inherited(picked, heirs):
                return  # the cards of heirs come first, so no later pick is better
            self._shares += picked
            yield from self._extend(requests[1:], inheriting)
            del self._shares[-len(picked) :]
            if self._steps <= 0:
                return

    def _heirs(self, request: CardRequest) -> dict[str, int]:
        """For an init container: by card, the first container after it that has the card."""
        heirs: dict[str, int] = {}
        if request.container.stage is Stage.INIT:
            for share in self._shares:
                if (index := share.container.index) > request.container.index:
                    heirs[share.card] = min(heirs.get(share.card, index), index)
        return heirs

    def _reusable(self, fill: Fill, request: CardRequest) -> list[Share]:
        """The pod's partitions of this card that are large enough, and idle while this runs."""
        if fill.card.profiles is None or request.container.stage is not Stage.INIT:
            return []
        own = [share for share in self._shares if share.card == fill.card.id]
        busy = {share.span for share in own if share.container.runs_with(request.container)}
        idle = {
            share.span: replace(share, container=request.container)
            for share in sorted(own, key=lambda share: share.container.index)
            if share.span not in busy
            and (share.memory_mib or share.cores) >= request.partition_on(fill.card)
        }
        return list(idle.values())

    def _beside(self, request: CardRequest) -> list[Fill]:
        """The cards as they are while this container runs."""
        shares = [
            share
            for share in self._shares
            if share.span or share.container.runs_with(request.container)
        ]
        fills = dict(self._fills)
        # A pod's own containers shun each other's marks, but do not keep apart.
        ask = replace(self._ask, policy=CardPolicy()) if request.shuns else None
        add(fills, Holding(tuple(shares), peak_loads(shares), (), ask))
        return list(fills.values())

    def _fitting(self, fills: list[Fill], request: CardRequest) -> list[Fill]:
        self._spend(70 + 8 * len(fills) + 4 * len(self._shares))
        most = fit.capacity(self._types, self._types.encode(fills), self._ask, request)
        return [fill for fill, fits in zip(fills, most.tolist(), strict=True) if fits]

    def _picks(self, request: CardRequest) -> Iterator[list[Share]]:
        policy = self._ask.policy
        fills = self._beside(request)
        fitting = self._fitting(fills, request)
        fitting += [f for f in fills if self._reusable(f, request) and f not in fitting]
        allowed = self._allowed(fills, fitting)
        allowed.sort(key=self._order(request, allowed))
        if request.count > 1 and allowed and (wired := allowed[0].card.wiring):
            yield from self._wired(wiring.SETS[wired], request, fills, allowed)
            return
        options = [
            (shares, group)
            for group in (_by_numa(allowed) if policy.same_numa else [allowed])
            if len(shares := self._take(group, request)) == request.count
        ]
        if not options:
            self.misfit = self.misfit or self._why(request, fills, len(fitting), len(allowed))
        if policy.best_linked:
            options.sort(key=lambda option: -self._linkage(option[0]))
        options.sort(key=lambda option: any(share.card in self._failing for share in option[0]))
        for best, group in options:
            yield best
            for some in self._sets(group, min(request.count, len(group))):
                shares = self._take(some, request)
                if len(shares) == request.count and shares != best:
                    yield shares
                else:
                    self._steps -= 1
                if self._steps <= 0:
                    return

    def _allowed(self, fills: list[Fill], fitting: list[Fill]) -> list[Fill]:
        policy = self._ask.policy
        allowed = [fill for fill in fitting if policy.apart not in fill.groups]
        if policy.same_cards and self._shares:
            own = {share.card for share in self._shares}
            allowed = [fill for fill in allowed if fill.card.id in own]
        if policy.idle_group:
            busy = {f.card.group for f in fills if f.load.slots and f.card.units == self._ask.units}
            allowed = [fill for fill in allowed if fill.card.group not in busy - {0}]
        return allowed

    def _wired(
        self, sets: wiring.Sets, request: CardRequest, fills: list[Fill], allowed: list[Fill]
    ) -> Iterator[list[Share]]:
        by_index, first = {fill.card.index: fill for fill in allowed}, self._first(request)
        indexes = islice(sets(list(by_index), request.count), _STEPS)
        found = [[by_index[index] for index in sorted(some)] for some in indexes]
        self._spend(len(allowed) ** 2 // 4 + request.count * len(found))
        if not found:
            self.misfit = self.misfit or self._short(request, fills) or Misfit.CardTopologyNotFit
        found.sort(key=lambda some: sorted(map(first, some)))
        return (self._fill(some, request) for some in found)

    def _why(self, request: CardRequest, fills: list[Fill], fitting: int, allowed: int) -> Misfit:
        if self._ask.policy.same_numa and allowed >= request.count:
            return Misfit.NumaNotFit
        if allowed < fitting and self._ask.policy.same_cards:
            return Misfit.CardNotFoundCustomFilterRule
        if allowed < fitting:
            return Misfit.ExclusiveDeviceAllocateConflict
        return self._short(request, fills) or Misfit.CardMigTopologyInfeasible

    def _short(self, request: CardRequest, fills: list[Fill]) -> Misfit | None:
        tests = fit.misfits(self._types, self._types.encode(fills), self._ask, request)
        return next((misfit for misfit, short in tests if short), None)

    def _sets(self, fills: list[Fill], count: int) -> Iterator[list[Fill]]:
        if not count:
            yield []
            return
        own, tried = {share.card for share in self._shares}, set()
        for i, fill in enumerate(fills[: len(fills) - count + 1]):
            card = fill.card
            self._spend(5)
            unique = card.id in own or card.id in self._named or card.id in self._failing
            like = (
                card.id if unique else (replace(fill, card=card.anonymous()), card.numa, card.group)
            )
            if like not in tried:
                tried.add(like)
                yield from ([fill, *rest] for rest in self._sets(fills[i + 1 :], count - 1))

    def _first(self, request: CardRequest) -> Callable[[Fill], tuple[float, bool]]:
        """This order comes before any wish: an heir's cards, then those that are not failing."""
        heirs = self._heirs(request)
        return lambda fill: (heirs.get(fill.card.id, math.inf), fill.card.id in self._failing)

    def _order(
        self, request: CardRequest, fills: list[Fill]
    ) -> Callable[[Fill], tuple[object, ...]]:
        policy, first_of = self._ask.policy, self._first(request)
        sizes = Counter(fill.card.group for fill in fills if fill.card.id not in self._failing)

        wished = self._wished_groups(request, fills)

        def key(fill: Fill) -> tuple[object, ...]:
            group = _group_rank(fill.card.group, sizes, request.count, wished)
            first = first_of(fill), group if request.count > 1 else ()
            if request.urgent:
                # It suspends the others on its card, unless a pod like it has done so already.
                suspends = fill.load.slots > 0 and not fill.marks & request.mark
                return first, suspends, fill.load.slots, -fill.free, fill.card.index
            if policy.cards:
                wishes = [_rank(wish, fill, policy) for wish in policy.cards]
                return first, *wishes, group, -fill.card.numa, -fill.card.index
            # The score sees only a card's scarcer resource. A request that fits though it seems too
            # large wants the other one, which would else go to waste, so that card comes first.
            passed_over = fill.card.part(Load(1, *request.on(fill.card))) <= fill.free < self._aim
            return first, passed_over, fill.free, group, fill.card.index

        return key

    def _wished_groups(self, request: CardRequest, fills: list[Fill]) -> Wished:
        """By board or network, how well its best cards would suit the pod's policy."""
        policy, ranks = self._ask.policy, defaultdict[int, list[list[Rank]]](list)
        for fill in fills if policy.cards and request.count > 1 else ():
            if fill.card.group:
                ranks[fill.card.group].append([_rank(wish, fill, policy) for wish in policy.cards])
        return {
            group: list(map(sum, zip(*sorted(each)[: request.count], strict=True)))
            for group, each in ranks.items()
        }

    def _take(self, fills: list[Fill], request: CardRequest) -> list[Share]:
        """Up to the count, from cards that all fit and are in order of preference."""
        if (
            self._ask.policy.best_linked
            and len(fills := self._foremost(fills, request)) > request.count
        ):
            sets = min(math.comb(len(fills), request.count), _MOST_SETS)
            self._spend(sets * (2 + request.count**2 // 16) + len(fills) ** 2)
            fills = _best_linked(fills, request.count, self._links)
        return self._fill(fills, request)

    def _fill(self, fills: list[Fill], request: CardRequest) -> list[Share]:
        shares: list[Share] = []
        for fill in fills:
            if (card := fill.card).profiles is None:
                name = size.name if request.rounded and (size := request.size_on(card)) else ""
                shares.append(Share(request.container, card.id, *request.on(card), name))
            else:
                shares += self._partitions(fill, request, request.count - len(shares))
            if len(shares) == request.count:
                break
        return shares

    def _foremost(self, fills: list[Fill], request: CardRequest) -> list[Fill]:
        """Links count for less than an heir's cards, and than keeping off those that fail."""
        heirs = self._heirs(request)
        if heirs:
            first = min(heirs.values())
            own = [fill for fill in fills if heirs.get(fill.card.id) == first]
            return own if len(own) >= request.count else fills[: request.count]
        sound = [fill for fill in fills if fill.card.id not in self._failing]
        return sound if len(sound) >= request.count else fills

    def _partitions(self, fill: Fill, request: CardRequest, most: int) -> list[Share]:
        card = fill.card
        shares = self._reusable(fill, request)[:most]
        fills = {card.id: fill}
        while len(shares) < most and self._fitting([fills[card.id]], request):
            # A partition lasts as long as its pod. One that an init container can use too is
            # cheaper than two.
            needs = [
                one.partition_on(card) for one in self._before(request) if one.count > len(shares)
            ]
            own = request.partition_on(card)
            profile, span = next(
                place
                for size in (max([own, *needs]), own)
                for place in fills[card.id].open_partitions()
                if place[0].size >= size
            )
            share = Share(
                request.container, card.id, profile.memory_mib, profile.cores, profile.name, span
            )
            add(fills, Holding((share,), peak_loads([share]), (), None))
            shares.append(share)
        return shares

    def _before(self, request: CardRequest) -> Iterator[CardRequest]:
        """The init containers that run just before this container."""
        earlier = self._ask.requests[: self._ask.requests.index(request)]
        return takewhile(lambda one: one.container.stage is Stage.INIT, reversed(earlier))

    def _linkage(self, shares: Sequence[Share]) -> int:
        return _linkage([share.card for share in shares], self._links)


def _group_rank(
    group: int, sizes: Mapping[int, int], count: int, wished: Wished
) -> tuple[object, ...]:
    """Of the groups with enough cards, the policy picks one, or else the smallest goes first.

    If none has enough, the largest goes first.
    """
    size = sizes.get(group, 0)
    if not group or size < count:
        return 2, -size * bool(group), group
    # A lone card should not break up a pair.
    return count == 1 and size % 2 == 0, wished.get(group, []), size, group


def _is_inherited(picked: list[Share], heirs: Mapping[str, int]) -> bool:
    """Whether an init container's cards are the very ones that the next containers have."""
    cards = {share.card for share in picked}
    last = max(heirs.get(card, math.inf) for card in cards)
    return all(index >= last for card, index in heirs.items() if card not in cards)


def _rank(wish: Prefer, fill: Fill, policy: CardPolicy) -> Rank:
    if wish is Prefer.HIGHEST_NUMA:
        return -fill.card.numa
    card, load = fill.card, fill.load
    parts = (load.slots, card.slots), (load.cores, card.cores), (load.memory_mib, card.memory_mib)
    fullness = sum(
        Fraction(weight * used, total)
        for weight, (used, total) in zip(policy.weights, parts, strict=True)
        if total
    )
    return -fullness if wish is Prefer.FULLEST else fullness


def _by_numa(fills: list[Fill]) -> list[list[Fill]]:
    """Groups in the order of their best cards."""
    order = list(dict.fromkeys(fill.card.numa for fill in fills))
    together = sorted(fills, key=lambda fill: order.index(fill.card.numa))
    return [list(group) for _, group in groupby(together, lambda fill: fill.card.numa)]


def _linkage(ids: Sequence[str], links: Links) -> int:
    return sum(links.get(pair, 0) for pair in combinations(sorted(ids), 2))


def _best_linked(fills: list[Fill], count: int, links: Links) -> list[Fill]:
    def ties(fill: Fill, others: Sequence[Fill]) -> int:
        return sum(_linkage([fill.card.id, other.card.id], links) for other in others)

    if count == 1:
        # A lone card leaves the well linked ones to those who need several.
        return [min(fills, key=lambda fill: ties(fill, fills))]
    fills = list(fills)
    while math.comb(len(fills), count) > _MOST_SETS:
        fills.remove(min(reversed(fills), key=lambda fill: ties(fill, fills)))
    sets = combinations(fills, count)
    return list(max(sets, key=lambda some: _linkage([fill.card.id for fill in some], links)))
