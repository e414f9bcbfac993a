"""How full one node's cards are. This is derived from its pods alone, in no particular order."""

from collections.abc import Hashable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gangline.model.cards import (
    GEOMETRY,
    NO_LOAD,
    WHOLE,
    Card,
    CardAsk,
    CardRequest,
    Container,
    Load,
    Profile,
    Share,
    Span,
    Stage,
    peak_loads,
    thousandths,
)
from gangline.model.pods import Held


class Fill(Struct, frozen=True, gc=False):
    """A fill is one card with the memory, cores and partitions that pods hold on it."""

    card: Card
    load: Load = NO_LOAD
    spans: tuple[Span, ...] = ()
    # The `apart` names of its holders.
    groups: frozenset[str] = frozenset()
    # Whether a holder's partition is unknown, so that no place on the card is known to be free.
    unmapped: bool = False
    marks: int = 0  # of its holders' requests

    @property
    def usable(self) -> bool:
        return self.card.healthy and not self.unmapped

    def takes(self, more: "Fill") -> bool:
        """Whether one pod's part of the card fits beside this, which may be overbooked."""
        card, own, load = self.card, more.load, self.load + more.load
        if not self.usable or card.cordoned or load.slots > card.slots:
            return False
        if more.spans:  # a profile's sizes are rounded, so partitions are judged by their places
            return all(map(self._is_open, more.spans))
        return (not own.memory_mib or load.memory_mib <= card.memory_mib) and (
            not own.cores or load.cores <= card.cores
        )

    @property
    def free(self) -> int:
        """Thousandths that a further pod could have."""
        card, load = self.card, self.load
        if not self.usable or card.cordoned or load.slots >= card.slots:
            return 0
        if not (load.memory_mib or load.cores):
            return thousandths(card.slots - load.slots, card.slots)
        memory = (
            thousandths(card.memory_mib - load.memory_mib, card.memory_mib)
            if card.memory_mib
            else WHOLE
        )
        cores = thousandths(card.cores - load.cores, card.cores) if card.cores else WHOLE
        return max(min(memory, cores), 0)

    def open_partitions(self) -> list[tuple[Profile, Span]]:
        """Each profile that can still be made, in the card's order, with its best place."""
        places = (
            (profile, next((span for span in profile.spans if self._is_open(span)), None))
            for profile in self.card.profiles or ()
        )
        return [(profile, span) for profile, span in places if span]

    def _is_open(self, span: Span) -> bool:
        first, size = span
        return all(
            (first + size <= start or start + length <= first)
            and first // GEOMETRY == start // GEOMETRY
            for start, length in self.spans
        )


class Holding(Struct, frozen=True, gc=False):
    """What one pod is charged on one node."""

    shares: tuple[Share, ...]
    loads: Mapping[str, Load]
    # Requests for which the pod names no card of this node.
    unplaced: tuple[CardRequest, ...]
    ask: CardAsk | None


def holding(ask: CardAsk | None, held: Held, cards: Mapping[str, Card]) -> Holding:
    """Users can edit what a pod says it holds, so it is never less than its spec asks."""
    requests = {request.container.index: request for request in ask.requests} if ask else {}
    missing = {index: request.count for index, request in requests.items()}
    shares: list[Share] = []
    users: dict[Hashable, Container] = {}  # the last container with each share or partition
    for share in held.shares:
        if not (card := cards.get(share.card)):
            continue
        request = requests.get(index := share.container.index)
        if ask and request and card.units == ask.units:
            memory_mib, cores = request.on(card)
            if card.fixes_cores:
                cores = 0
            if share.span and not share.profile:  # Volcano records the request, not the instance
                sizes = (one.memory_mib for one in card.profiles or () if share.span in one.spans)
                memory_mib = max(memory_mib, next(sizes, 0))
            place = card.id, share.span or index
            missing[index] -= not (place in users and users[place].runs_with(share.container))
            users[place] = share.container
            memory_mib, cores = max(memory_mib, share.memory_mib), max(cores, share.cores)
            share = replace(share, memory_mib=memory_mib, cores=cores)
        if share.span or not (held.initialized and share.container.stage is Stage.INIT):
            shares.append(share)
    unplaced = tuple(
        replace(request, count=missing[index])
        for index, request in requests.items()
        if missing[index] > 0 and not (held.initialized and request.container.stage is Stage.INIT)
    )
    return Holding(tuple(shares), peak_loads(shares), unplaced, ask)


def fill_cards(
    cards: Iterable[Card], holdings: Mapping[str, Holding], unchanged: Mapping[str, Fill]
) -> tuple[dict[str, Fill], dict[str, Holding]]:
    """Each card's fill, and the holdings with a guess made for every unplaced request.

    The `unchanged` fills are taken as they are, unless a guess could move to or from them.
    """
    guessed = sorted([uid for uid, known in holdings.items() if known.unplaced])
    unchanged = {} if guessed else unchanged
    fills = {card.id: unchanged.get(card.id) or Fill(card) for card in cards}
    settled = dict(holdings)
    for known in holdings.values():
        if not (known.unplaced or known.loads.keys() <= unchanged.keys()):
            add(fills, known)
    fills.update(unchanged)
    for uid in guessed:
        settled[uid] = _guess(fills, holdings[uid])
        add(fills, settled[uid])
    return fills, settled


def add(fills: dict[str, Fill], held: Holding) -> None:
    apart = held.ask.policy.apart if held.ask else ""
    marked = [request for request in held.ask.requests if request.mark] if held.ask else ()
    for card, load in held.loads.items():
        fill = fills[card]
        marks = fill.marks
        for request in marked:
            if any(s.card == card and s.container == request.container for s in held.shares):
                marks |= request.mark
        spans = [share.span for share in held.shares if share.card == card]
        partitioned = fill.card.profiles is not None
        fills[card] = Fill(
            fill.card,
            fill.load + load,
            fill.spans + tuple(dict.fromkeys(filter(None, spans))),
            fill.groups | {apart} if apart else fill.groups,
            fill.unmapped or (not all(spans) if partitioned else any(spans)),
            marks,
        )


def _guess(fills: Mapping[str, Fill], held: Holding) -> Holding:
    assert held.ask
    shares = list(held.shares)
    ours = [fill for fill in fills.values() if fill.card.units == held.ask.units]
    for request in held.unplaced:
        taken = {share.card for share in shares}
        ours.sort(key=lambda fill: (fill.card.id in taken, -fill.free, fill.card.index))
        shares += [
            Share(request.container, fill.card.id, *request.on(fill.card))
            for fill in ours[: request.count]
        ]
    shares.sort(key=lambda share: share.container.index)
    return Holding(tuple(shares), peak_loads(shares), (), held.ask)
