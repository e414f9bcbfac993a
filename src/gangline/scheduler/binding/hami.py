"""The bind step of a pod with shares: it takes the node's lock and tells the plugin its cards."""

from math import inf

from gangline.engine import PodInfo
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.formats import kinds
from gangline.formats.hami import allocations
from gangline.formats.hami.hooks.base import Given
from gangline.formats.hami.protocol import Vendor
from gangline.model import api
from gangline.model.api import Kind, Lane, Reply
from gangline.model.nodes import Node
from gangline.model.pods import held_in
from gangline.model.reasons import Reason, Refusal
from gangline.scheduler.binding.card_failures import CardFailures
from gangline.scheduler.binding.node_lock import NodeLocks
from gangline.scheduler.binding.steps import BindBatch, Step
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task

_LONGEST_LABEL = 63


class ShareStep(Step):
    """This step hands a pod's shares of cards to HAMi's device plugin."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._plugin = context.ledger.plugin(GpuSharePlugin)
        self._locks = NodeLocks(context)
        self._failures = CardFailures(context)
        self._warned: dict[str, set[str]] = {}  # by node
        self._leading_since = inf
        context.watchers.append(self._changed)
        context.tasks.start(self._note_the_time(), Lane.OBJECT)

    def applies(self, info: PodInfo) -> bool:
        return bool(info.booking and info.booking.grants and held_in(info.booking.grants))

    def enter(
        self, info: PodInfo, batch: BindBatch, annotations: dict[str, str]
    ) -> Task[Refusal | None]:
        context, vendor, booking = self.context, _vendor(info), batch.bookings[info]
        node = context.ledger.node_of(info)
        if not vendor.volcano and len(node) <= _LONGEST_LABEL:
            yield from self._label(info, node)
        ask, held, attempt = info.pod.shape.cards, held_in(booking.grants), object()
        if vendor.lock and (refusal := (yield from self._locks.take(vendor.lock, node, info))):
            self._failures.note(
                node, (share.card for share in held.shares) if held else (), attempt
            )
            return refusal
        if info.booking is not booking or not (ask and held):
            return None
        # The wait for the lock can be long.
        if lost := self._plugin.lost_card(info):
            self._failures.note(node, [lost], attempt)
            return Refusal(Reason.BIND_FAILED, f"card {lost} on {node} is no longer available")
        cards = self._plugin.occupancy.at[booking.row].cards
        annotations |= allocations.allocation(
            vendor, Given(node, cards, held.shares, ask, context.tasks.now)
        )
        return None

    def leave(self, info: PodInfo, batch: BindBatch, bound: bool) -> Task[None]:
        """A bound pod keeps the lock, which the device plugin releases."""
        yield from self._locks.finish(info, release=not bound)

    def _label(self, info: PodInfo, node: str) -> Task[None]:
        """HAMi's monitor finds a node's pods by a label, and a Binding cannot carry one."""
        pod = info.pod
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
        if not (self._plugin.occupancy.at or self._warned):
            return
        ledger = self.context.ledger
        if kind is kinds.NODE:
            node = ledger.all(Node).get(key)
            if not (node and node.cards.shared):
                self._warned.pop(key, None)
            if node:
                for problem in node.cards.problems:
                    self._warn(key, "BadDeviceAnnotation", problem)
        elif kind is kinds.POD and (info := self.context.pod(key)):
            pod, held = info.pod, held_in(info.pod.grants)
            if held and held.failed and not pod.terminating and self._leading_since < inf:
                self._failures.note(pod.node, (share.card for share in held.shares), pod.uid)
            if pod.created > self._leading_since and not info.since and held:
                text = "another scheduler is giving out this node's cards, which can overbook them"
                self._warn(pod.node, "SecondAllocator", text)

    def _warn(self, node: str, reason: str, text: str) -> None:
        cached = self.context.store.cached(kinds.NODE, node)
        if cached and text not in (warned := self._warned.setdefault(node, set())):
            warned.add(text)
            self.context.log.warning(text, node=node)
            self.context.event(kinds.NODE, node, cached.uid, reason, text, warning=True)


def _vendor(info: PodInfo) -> Vendor:
    ask = info.pod.shape.cards
    assert ask
    assert isinstance(ask.protocol, Vendor)
    return ask.protocol
