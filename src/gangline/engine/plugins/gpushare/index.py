"""The state that the GPU sharing plugin's checks read."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gangline.engine.ledger.index import Capacity, Index, Pricing
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Thousandths, Vector
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.plugins.gpushare.fill import Fill, fill_cards
from gangline.engine.plugins.gpushare.occupancy import Occupancy
from gangline.engine.plugins.gpushare.scores import Scores
from gangline.engine.plugins.interface import Plugin
from gangline.model.cards import NO_CARDS, NO_LOAD, WHOLE, Card, CardAsk, Load, NodeCards
from gangline.model.containers import Cache, tally
from gangline.model.groups import Queue, ResourceQuota
from gangline.model.nodes import Node
from gangline.model.pods import Grant, held_in
from gangline.model.quantity import Resources, add
from gangline.model.reasons import ClusterEvent, Topic

_CACHED_ESTIMATES = 4096


class CardIndex(Plugin, Index, Pricing, Capacity):
    """This index knows who holds what on each shared card, and what queues and namespaces pay."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.occupancy = Occupancy(ledger.nodes, ledger.meter)
        self.scores = Scores(ledger, self.occupancy)
        # By namespace: its quotas by key, and what its shares are charged.
        self.quotas: dict[str, dict[str, ResourceQuota]] = {}
        self.used: dict[str, dict[str, int]] = {}
        # By memory or core resource: whether each node advertises it, and how much is left.
        self.advertised = ledger.nodes.columns()
        self.spare = ledger.nodes.columns()
        self.sharers: Counter[str] = Counter()
        self._models: dict[Card, int] = {}
        self._estimates = Cache(_CACHED_ESTIMATES)

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        shape, row = info.pod.shape, booking.row
        self.scores.stale.add(row)
        tally(self.scores.arrivals, shape, sign)
        ask, node = shape.cards, self.occupancy.at.get(row)
        if node and (ask or booking.grants):
            held = node.holding(ask, booking.grants) if sign > 0 else None
            self.occupancy.put(row, info.pod.uid, held)
            self.ledger.meter.add(10 + 10 * len(ask.requests if ask else ()))
        elif not (ask and ask.totals):
            return
        if ask:
            for resource, total in ask.totals:
                self.spare.open(resource)[row] -= sign * total
        used = self.used.setdefault(shape.namespace, {})
        add(used, booking.charge, sign)
        if not used:
            del self.used[shape.namespace]

    def lost_card(self, info: PodInfo) -> str:
        """A card that a booked pod can no longer have: it has failed, or another pod has it."""
        assert info.booking
        held = held_in(info.booking.grants)
        own = self._fills(info.booking.row, lambda other: other is info)
        rest = self._fills(info.booking.row, lambda other: other is not info and other.pod.node)
        cards = [share.card for share in held.shares] if held else []
        return next(
            (card for card in cards if not (card in own and rest[card].takes(own[card]))), ""
        )

    def loads(self) -> Iterator[tuple[str, Card, Load]]:
        """This yields every card with its node and its load, leaving out nominated pods."""
        names = self.ledger.nodes.names
        # The ledger may change while the caller pauses, and a row may then be another node's.
        for name in sorted(names[row] for row in self.occupancy.at):
            row = self.ledger.nodes.rows.get(name, -1)
            for fill in self._fills(row, lambda info: not info.nominated).values():
                yield name, fill.card, fill.load

    def _fills(self, row: int, counts: Callable[[PodInfo], object]) -> dict[str, Fill]:
        if not (node := self.occupancy.at.get(row)):
            return {}
        infos = self.ledger.pods_on_node.get(row, ())
        uids = (info.pod.uid for info in infos if counts(info) and not info.pod.placeholder)
        holdings = {uid: node.holdings[uid] for uid in uids if uid in node.holdings}
        return fill_cards(node.registered.cards, holdings, {})[0]

    # What queues pay

    def charge(
        self, info: PodInfo, row: int | None, grants: tuple[Grant, ...], charge: Resources
    ) -> Resources:
        ask = info.pod.shape.cards
        node = None if row is None else self.occupancy.at.get(row)
        if node and (ask.units.count in node.registered.shared if ask else grants):
            paid: Resources = node.charge(ask, grants)
        elif ask and not ask.plain:
            paid = self._estimates.fetch(ask, lambda: self._estimate(ask))
        else:
            return charge
        replaced = (ask.units.count, ask.units.memory, ask.units.cores) if ask else ()
        return {name: units for name, units in charge.items() if name not in replaced} | dict(paid)

    def _estimate(self, ask: CardAsk) -> Resources:
        """The least that a share costs on any card that the cluster has."""
        cards = [c for c in self._models if c.units == ask.units and ask.filter.admits_type(c)]
        charges = [ask.least_charge(card) for card in cards] or [ask.least_charge(None)]
        return {name: min(charge.get(name, 0) for charge in charges) for name in charges[0]}

    def capacity(self, total: dict[str, int]) -> None:
        """A sharing node's allocatable counts slots, where queues count cards."""
        if not self.occupancy.at:
            return
        ledger = self.ledger
        for resource in +self.sharers:
            sharing = self.sharing(resource)
            unoffered = np.maximum(ledger.free[resource][sharing & ~ledger.nodes.usable], 0)
            slots = int(ledger.allocatable[resource][sharing].sum() - unoffered.sum())
            add(total, {resource: -slots * WHOLE})
        offered, withheld = ledger.nodes.cached("offered cards", self._offered)
        # Fairness goes by cards. Memory and cores are divided only if a queue lays claim to some.
        queues = ledger.all(Queue).values()
        named = {*self.sharers, *(name for q in queues for name in (*q.guarantee, *q.deserved))}
        add(total, {name: units for name, units in offered.items() if name in named})
        for row, card in withheld:
            if (load := self.occupancy.at[row].fills[card.id].load) != NO_LOAD:
                add(total, {card.units.count: min(card.part(load), WHOLE)})

    def by_node(self, resource: str, amounts: Thousandths) -> None:
        def on_cards() -> tuple[list[int], list[int]]:
            found: Counter[int] = Counter()
            for row, node in self.occupancy.at.items():
                for card in node.registered.cards:
                    whole = card.units.charge(WHOLE, Load(1, card.memory_mib, card.cores))
                    if resource in whole:
                        found[row] += whole[resource] * (card.healthy and not card.cordoned)
            return list(found), list(found.values())

        if self.occupancy.at:
            rows, units = self.ledger.nodes.cached(("cards by node", resource), on_cards)
            amounts[rows] = units

    def _offered(self) -> tuple[Resources, list[tuple[int, Card]]]:
        """The cards that take pods, in all, and each that does not but may still hold some."""
        offered: Counter[str] = Counter()
        withheld = []
        usable = self.ledger.nodes.usable
        for row, node in self.occupancy.at.items():
            for card in node.registered.cards:
                if usable[row] and card.healthy and not card.cordoned:
                    whole = card.units.charge(WHOLE, Load(1, card.memory_mib, card.cores))
                    # What the node advertises is in its allocatable already.
                    offered.update(
                        {k: n for k, n in whole.items() if k not in node.registered.limits}
                    )
                else:
                    withheld.append((row, card))
        return offered, withheld

    # Nodes and quotas

    def sharing(self, resource: str) -> Mask:
        return self.ledger.nodes.where(
            ("sharing", resource), lambda node: resource in node.cards.shared
        )

    def sizes(self, resource: str) -> tuple[list[Card | None], Vector]:
        """The distinct smallest cards of nodes, and each row's place in that list."""

        def number() -> tuple[list[Card | None], Vector]:
            cards: dict[Card | None, int] = {None: 0}
            places = np.zeros(self.ledger.nodes.size, np.int64)
            for row, node in self.occupancy.at.items():
                places[row] = cards.setdefault(node.models.get(resource), len(cards))
            return list(cards), places

        return self.ledger.nodes.cached(("card sizes", resource), number)

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        either = new or old
        if isinstance(either, Node):
            row = self.ledger.nodes.rows[either.key]
            self.scores.node_changed(row, new if isinstance(new, Node) else None)
            before, after = (n.cards if isinstance(n, Node) else NO_CARDS for n in (old, new))
            if before != after:
                self._register(row, before, after)
                return (ClusterEvent.QUOTA,)
        elif isinstance(either, ResourceQuota):
            namespace = either.key.partition("/")[0]
            quotas = self.quotas.setdefault(namespace, {})
            quotas[either.key] = either
            if new is None:
                del quotas[either.key]
            if not quotas:
                del self.quotas[namespace]
        return ()

    def _register(self, row: int, before: NodeCards, after: NodeCards) -> None:
        ledger, models = self.ledger, set(self._models)
        # What a pod holds and pays depends on the cards, so it is counted out under the old ones.
        with ledger.recounting(ledger.pods_on_node.get(row, ())):
            self._tally(row, before, -1)
            self.occupancy.register(row, after)
            self._tally(row, after, 1)
        if models != set(self._models):
            infos = ledger.pods.values()
            with ledger.recounting(p for p in infos if (a := p.pod.shape.cards) and not a.plain):
                self._estimates.clear()

    def _tally(self, row: int, cards: NodeCards, sign: int) -> None:
        for resource in cards.shared:
            self.sharers[resource] += sign
        for card in cards.cards:
            model = card.anonymous()
            tally(self._models, model, sign)
            self.scores.supply(model, sign)
        for resource, amount in cards.limits.items():
            self.advertised.open(resource)[row] += sign
            self.spare.open(resource)[row] += sign * amount
