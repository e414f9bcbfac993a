"""Applies past use to the waiting jobs: the order of queues, and of namespaces in a queue."""

import math
from weakref import WeakValueDictionary

from gangline.engine.actions import fair_order
from gangline.engine.actions.fair_order import Rank
from gangline.engine.ledger.records import Job
from gangline.engine.pending.queue import URGENT, PendingQueue
from gangline.engine.pending.requeue import Requeuer
from gangline.engine.quota.past_use import HOUR
from gangline.engine.state import ClusterState
from gangline.model.policy import Order
from gangline.model.reasons import ClusterEvent, Reason

_LEAST_PAUSE_SECONDS = 30.0
_WORK_BETWEEN_SORTS = 10  # times what the last one took


class Position(list[int]):
    """This is a namespace's place in one queue, as a list of one number.

    All its jobs' orders share it. So when it changes, one sort moves thousands of jobs.
    """

    __slots__ = ("__weakref__",)


_FIRST = Position([0])


class Fairness:
    def __init__(self, state: ClusterState, pending: PendingQueue, requeuer: Requeuer) -> None:
        self._state, self._past = state, state.past
        self._pending, self._requeuer = pending, requeuer
        self._ranks: dict[str, tuple[str, int, list[Rank]]] = {}  # of the first job of each line
        self._positions: dict[str, WeakValueDictionary[str, Position]] = {}
        self._unsorted: dict[str, None] = {}
        self._sort_at = 0  # in the ledger's work
        self._tick: object = None
        self._retried_at = -math.inf
        self._was_shared = False  # since then; forgetting a queue's past changes verdicts too

    def next_alarm(self) -> float:
        """Averages drift with time, so refused jobs get another try if nothing else happens."""
        if not ((self._past.is_shared or self._was_shared) and self._pending.parked):
            return math.inf
        return self._retried_at + max(HOUR * self._past.half_life, _LEAST_PAUSE_SECONDS)

    def review(self, now: float) -> None:
        past = self._past
        self._was_shared = bool(self._pending.parked) and (self._was_shared or past.is_shared)
        changed = past.review(self._state.queues, now)
        if changed or not self._pending.parked:
            self._retried_at = now
        if self._tick != (tick := (past.now, self._state.queues)):
            self._tick, self._sort_at = tick, 0
            self._ranks.clear()
            self._positions = {name: each for name, each in self._positions.items() if each}
            changed = list(self._positions)
        for name in changed:
            self._forget(name)
            if len(self._positions.get(name, ())) > 1:
                self._unsorted[name] = None
        if now >= self.next_alarm():
            self._retried_at, self._was_shared = now, False
            # No order helps a job that no node could take, and its tries hold up a FIFO queue.
            hopeless = Reason.NO_MATCHING_NODE, Reason.NEVER_FITS
            self._pending.wake(
                ClusterEvent.ALL, lambda c: not (c.unresolvable and c.refusal.reason in hopeless)
            )

    def _forget(self, name: str) -> None:
        self._ranks.pop(name, None)
        if self._ranks and self._state.queues.children.get(name):
            for child in self._state.queues.busy_children(name):
                self._forget(child)

    # Queues

    def next_line(self) -> str:
        lines, queues = self._pending.lines, self._state.queues
        if URGENT in lines or len(lines) == 1:
            return URGENT if URGENT in lines else next(iter(lines))
        if not self._past.in_force:
            return queues.first(lines)
        top, rivals = -math.inf, list[list[Rank]]()
        for name, line in lines.items():
            job, known, path = line[0][1], self._ranks.get(name), queues.paths.get(name, ())
            if len(path) < 2 or job.queue != name:  # it is refused or moved at once
                return name
            if path[0].priority > top:
                top, rivals = path[0].priority, []
            if path[0].priority == top:
                if known is None or known[0] != job.key or known[1] != len(job.pods):
                    ranks = fair_order.ranks(self._state, job)
                    known = self._ranks[name] = job.key, len(job.pods), ranks
                rivals.append(known[2])
        return fair_order.first(rivals)[-1].queue

    # Namespaces

    def with_position(self, job: Job, line: str, order: Order) -> Order:
        """An order starts with priority and policies' ranks. The namespace's position is next."""
        position = _FIRST
        if line != URGENT:
            if (positions := self._positions.get(line)) is None:
                positions = self._positions[line] = WeakValueDictionary()
            if (position := positions.get(job.namespace, _FIRST)) is _FIRST:
                position = positions[job.namespace] = Position([0])
                if len(positions) > 1:
                    self._unsorted[line] = None
        return *order[:2], position, *order[2:]

    def sort_namespaces(self) -> None:
        """Under a long backlog this waits for some turns, so that it takes a tenth of the work."""
        meter = self._state.ledger.meter
        if not self._unsorted or meter.work < self._sort_at:
            return
        names, self._unsorted, work = self._unsorted, {}, 0
        moved = {name for name in names if self._place_namespaces(name)}
        if moved:
            work = self._pending.sort(moved) // 5
            self._requeuer.add(*[("head", name) for name in sorted(moved)])
        work += 3 * sum(len(self._positions.get(name, ())) for name in names)
        self._sort_at = meter.work + _WORK_BETWEEN_SORTS * work

    def _place_namespaces(self, queue: str) -> bool:
        """Those that have used least go first. This returns whether any has moved."""
        positions, moved = dict(self._positions.get(queue, {})), False
        counts = fair_order.orders_namespaces(self._state, queue)
        used = {n: self._past.expected(queue, n) if counts else 0 for n in positions}
        places = {use: place for place, use in enumerate(sorted(set(used.values())))}
        for name, position in positions.items():
            moved |= position[0] != places[used[name]]
            position[0] = places[used[name]]
        return moved
