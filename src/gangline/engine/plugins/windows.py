"""Keeps a pod off the nodes that are booked for a time at which it may still be running."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np

from gangline.engine.ledger.homes import lineage
from gangline.engine.ledger.index import Index
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Nodes, Rows, Vector
from gangline.engine.ledger.pdb import DisruptionBudgets
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Check,
    Checker,
    Filter,
    FixedFilter,
    Obstacle,
    Score,
    TimedPreFilter,
)
from gangline.engine.work import Cycle
from gangline.model.groups import DisruptionBudget, Queue
from gangline.model.maintenance import NodeWindow, passes_cordons
from gangline.model.reasons import ClusterEvent, Reason, Topic
from gangline.model.runs import least_time

_WEIGHT = 3 * SCORE  # as for a preferred node affinity, so that it outweighs packing


def covered(nodes: Nodes, windows: tuple[NodeWindow, ...]) -> Mask:
    """These nodes are in any of the windows."""

    def find() -> Mask:
        mask = np.zeros(nodes.size, bool)
        for window in windows:
            mask[[nodes.rows[name] for name in window.names if name in nodes.rows]] = True
            if window.selector is not None:
                mask |= nodes.matching(window.selector)
        return mask & nodes.present

    return nodes.cached_by_layout((covered, windows), find)


class WindowsPlugin(Checker, TimedPreFilter, Index):
    """Its answers follow from the windows and the time alone, so a copy of the ledger agrees."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.windows: list[NodeWindow] = []

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        if isinstance(new or old, NodeWindow):
            windows = self.ledger.all(NodeWindow).values()
            self.windows = sorted(windows, key=lambda window: (window.end, window.key))
            return (ClusterEvent.ALL,)
        if isinstance(new or old, DisruptionBudget):
            self.__dict__.pop("_budgets", None)
        return ()

    @cached_property
    def _budgets(self) -> DisruptionBudgets:
        return DisruptionBudgets(self.ledger.all(DisruptionBudget))

    def prefilter_at(self, now: float) -> Callable[[PodInfo], Hashable] | None:
        live = [window for window in self.windows if now < window.end]
        return partial(self._token, live, now) if live else None

    def _token(self, live: list[NodeWindow], now: float, info: PodInfo) -> Hashable:
        """Pods of any run time share a verdict while the same windows are closed to them.

        The token also holds what their run times follow from. Otherwise a change that frees one of
        them would go unseen, since only the first is tried again.
        """
        closed = tuple([w for w in live if self.bars(w, info) and self._closes(w, info) <= now])
        return closed and (closed, self.ledger.rules, *self._topics(info))

    def _topics(self, info: PodInfo) -> list[Topic]:
        budgets = self._budgets.of(info.pod) if info.stated_seconds else ()
        return [(DisruptionBudget, budget.key) for budget in budgets]

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        live = [window for window in self.windows if cycle.now < window.end]
        if not live:
            return None
        cycle.budget.spend(10 + 5 * len(live))
        closes = {w: self._closes(w, info) for w in live if self.bars(w, info)}
        ends = cycle.now + (self.ledger.run_seconds(info) or math.inf)
        own = tuple([w for w in live if w.start < ends and self._owns(w, info)])
        return Booked(self.ledger.nodes, closes, own, cycle.now, self._topics(info))

    def _owns(self, window: NodeWindow, info: PodInfo) -> bool:
        queues = self.ledger.all(Queue)
        return bool(window.queue) and window.queue in lineage(queues, info.job.queue)

    def bars(self, window: NodeWindow, info: PodInfo) -> bool:
        """This says whether the pod should be off the window's nodes while it lasts."""
        if self._owns(window, info):
            return False
        if not passes_cordons(info.pod.shape.tolerations):
            return True
        # Any tenant may add that toleration, so it wins none of another queue's cards.
        return bool(window.queue) and any(map(self.ledger.policy.is_accelerator, info.charge))

    def _closes(self, window: NodeWindow, info: PodInfo) -> float:
        """A pod that starts at this time or later may still be there when the window starts."""
        seconds = (self._trusted_seconds(window, info) or math.inf) + info.pod.grace_seconds
        lead = math.inf if window.lead_seconds is None else window.lead_seconds
        return window.start - min(seconds, lead)

    def _trusted_seconds(self, window: NodeWindow, info: PodInfo) -> float:
        """A time that nothing enforces counts only if an overrun would hurt the pod alone.

        So the pod must be one that a drain, or the window itself, can evict.
        """
        ledger, stated = self.ledger, self.ledger.run_seconds(info)
        enforced = least_time(info.pod.deadline_seconds, ledger.rules.time_limit(info))
        if stated == enforced or (window.queue and not window.evict) or not info.evictable:
            return enforced
        safe = max(info.pod.cooldown_seconds, ledger.rules(info.job.queue).min_run_seconds)
        return enforced if safe > stated or self._budgets.of(info.pod) else stated


class Booked(FixedFilter, Score):
    """This check closes a window's nodes to the pods that would not end in time.

    It draws the other pods there, which leaves the nodes that stay open to longer jobs.
    """

    def __init__(
        self,
        nodes: Nodes,
        closes: dict[NodeWindow, float],
        own: tuple[NodeWindow, ...],
        now: float,
        topics: list[Topic],
    ) -> None:
        self._nodes, self._closes, self._now = nodes, closes, now
        self._closed: tuple[NodeWindow, ...] = ()
        self.wake = tuple(topics)
        self.until = min((at if now < at else w.end for w, at in closes.items()), default=math.inf)
        self.postpone(None)
        # With a lead time, a window may be open to a pod that it will cut short.
        spare = tuple([w for w, at in closes.items() if now < at and _ends_first(w, at)])
        self._own, self._score = self._weigh(own), self._weigh(own + spare)

    def _weigh(self, windows: tuple[NodeWindow, ...]) -> Vector | None:
        nodes, key = self._nodes, (Score, windows)
        if not windows:
            return None
        return nodes.cached_by_layout(key, lambda: covered(nodes, windows) * _WEIGHT)

    def postpone(self, start: float | None) -> None:
        nodes, before = self._nodes, () if start is None else self._closed
        when = self._now if start is None else start
        closed = self._closed = tuple(
            [w for w, at in self._closes.items() if at <= when < w.end or w in before]
        )
        self._room: Vector = nodes.cached_by_layout(
            (Filter, closed), lambda: ~covered(nodes, closed) * UNLIMITED
        )

    def uncordoned(self) -> Vector:
        return np.full(self._nodes.size, UNLIMITED)

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        """A node that is in several windows is blamed on the one that ends last."""
        for window in reversed(self._closed):
            text = f"booked by {window}"
            if self._now < window.start:
                text += ", before which it may not end"
            nodes = covered(self._nodes, (window,))
            yield Obstacle(nodes, Reason.NODES_BOOKED, text, new_too=window.selector is not None)

    def score(self, rows: Rows) -> Vector | None:
        return None if self._score is None else self._score[rows]

    def preference(self, rows: Rows) -> Vector | None:
        return None if self._own is None else self._own[rows]


def _ends_first(window: NodeWindow, closes: float) -> bool:
    return window.lead_seconds is None or closes > window.start - window.lead_seconds
