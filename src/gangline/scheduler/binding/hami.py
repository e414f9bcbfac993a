"""The bind step of a pod with shares: it takes the node's lock and tells the plugin its cards."""

from gangline.engine.ledger.records import Entry
from gangline.engine.plugins.gpushare.plugin import CardRule
from gangline.formats import kinds
from gangline.formats.hami import allocations
from gangline.formats.hami.vendors import Vendor
from gangline.model import api
from gangline.model.api import Kind, Lane, Reply
from gangline.model.nodes import Node
from gangline.model.pods import held_in
from gangline.model.reasons import Reason, Refusal
from gangline.scheduler.binding.node_lock import NodeLocks
from gangline.scheduler.binding.steps import Start, Step
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task

_LONGEST_LABEL = 63


class ShareStep(Step):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._rule = context.ledger.rule(CardRule)
        self._locks = NodeLocks(context)
        self._warned: dict[str, set[str]] = {}  # by node
        self._leading_since = float("inf")
        context.watchers.append(self._changed)
        context.tasks.start(self._note_the_time(), Lane.OBJECT)

    def applies(self, entry: Entry) -> bool:
        return bool(entry.booking and entry.booking.grants and held_in(entry.booking.grants))

    def enter(
        self, entry: Entry, start: Start, annotations: dict[str, str]
    ) -> Task[Refusal | None]:
        context, vendor, booking = self.context, _vendor(entry), start.bookings[entry]
        node = context.ledger.node_of(entry)
        if not vendor.volcano and len(node) <= _LONGEST_LABEL:
            yield from self._label(entry, node)
        if vendor.lock and (refusal := (yield from self._locks.take(vendor.lock, node, entry))):
            return refusal
        ask, held = entry.pod.shape.cards, held_in(booking.grants)
        if entry.booking is not booking or not (ask and held):
            return None
        # The wait for the lock can be long.
        if lost := self._rule.lost_card(entry):
            return Refusal(Reason.BIND_FAILED, f"card {lost} on {node} is no longer available")
        cards = self._rule.occupancy.at[booking.row].cards
        annotations |= allocations.allocation(
            vendor, node, cards, held.shares, ask.containers, context.tasks.now
        )
        return None

    def leave(self, entry: Entry, start: Start, bound: bool) -> Task[None]:
        """A bound pod keeps the lock, which the device plugin releases."""
        yield from self._locks.finish(entry, release=not bound)

    def _label(self, entry: Entry, node: str) -> Task[None]:
        """HAMi's monitor finds a node's pods by a label, and a Binding cannot carry one."""
        pod = entry.pod
        body = {"metadata": {"uid": pod.uid, "labels": {allocations.NODE_LABEL: node}}}
        reply: Reply = yield api.patch(kinds.POD.path(pod.namespace, pod.name), body)
        if reply.ok:
            self.context.store.observe(kinds.POD, reply.body)

    # Warnings about nodes

    def _note_the_time(self) -> Task[None]:
        """Tasks run only in the leader."""
        yield from ()
        self._leading_since = self.context.tasks.now

    def _changed(self, kind: Kind, key: str) -> None:
        if not (self._rule.occupancy.at or self._warned):
            return
        ledger = self.context.ledger
        if kind is kinds.NODE:
            node = ledger.all(Node).get(key)
            if not (node and node.cards.shared):
                self._warned.pop(key, None)
            for problem in node.cards.problems if node else ():
                self._warn(key, "BadDeviceAnnotation", problem)
        elif kind is kinds.POD and (entry := self.context.pod(key)):
            pod = entry.pod
            if pod.created > self._leading_since and not entry.since and held_in(pod.grants):
                text = "another scheduler is giving out this node's cards, which can overbook them"
                self._warn(pod.node, "SecondAllocator", text)

    def _warn(self, node: str, reason: str, text: str) -> None:
        known = self.context.store.known(kinds.NODE, node)
        if known and text not in (warned := self._warned.setdefault(node, set())):
            warned.add(text)
            self.context.log.warning(text, node=node)
            self.context.event(kinds.NODE, node, known.uid, reason, text, warning=True)


def _vendor(entry: Entry) -> Vendor:
    ask = entry.pod.shape.cards
    assert ask
    assert isinstance(ask.protocol, Vendor)
    return ask.protocol
