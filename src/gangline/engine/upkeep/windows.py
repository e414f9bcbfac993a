"""Says whom a window would hit, and evicts them at its start if it asks for that."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from gangline.engine.actions.bundles import lost_with
from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.members import is_partial
from gangline.engine.ledger.records import Job, PodInfo, State
from gangline.engine.ledger.running import safe_until
from gangline.engine.plugins.windows import WindowsPlugin, covered
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.engine.work import Budget
from gangline.model.groups import Queue
from gangline.model.maintenance import NodeWindow
from gangline.model.policy import Policy
from gangline.model.runs import Purpose

_LOOK_SECONDS = 30.0  # a pod that could not be evicted is looked at this often
_SLICE_PODS = 200  # between two turns, as a window may cover every pod


class Windows(Upkeep):
    """It keeps nothing that a new leader could not see from the windows and the pods."""

    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._look_at = math.inf
        self._now, self._leading_since = 0.0, math.inf
        self._todo: Iterator[tuple[NodeWindow, Job]] = iter(())
        self._told: dict[str, tuple[NodeWindow, list[PodInfo]]] = {}  # ahead of its start, by job
        self._doubted: list[str] = []  # their windows may have changed since

    def object_changed(self, kind: type, key: str) -> None:
        if kind is NodeWindow or kind is Queue or kind is Policy:
            self.forget()
        if kind is NodeWindow:
            self._doubted = list(self._told)

    def forget(self) -> None:
        self._look_at = self._now if self.ledger.all(NodeWindow) else math.inf
        self._todo, self.unfinished = iter(()), None

    def next_alarm(self) -> float:
        return self._now if self.unfinished or self._doubted else self._look_at

    def review(self, now: float) -> Decision | None:
        self._now, self._leading_since = now, min(self._leading_since, now)
        if self._doubted:
            return self._withdraw(now)
        if not self.unfinished:
            if now < self._look_at:
                return None
            self._todo = ((window, job) for window in self._look(now) for job in self.jobs(window))
        left = _SLICE_PODS
        for window, job in self._todo:
            self.unfinished = job
            if decision := self._decide(window, job, now):
                return decision
            if (left := left - len(job.pods) - 1) <= 0:
                return None
        self.unfinished = None
        return None

    def _look(self, now: float) -> list[NodeWindow]:
        """This returns the windows that evict now, or are about to."""
        self._look_at, rules, due = math.inf, self.ledger.rules, []
        self._told = {key: told for key, told in self._told.items() if now < told[0].start}
        for _, window in sorted(self.ledger.all(NodeWindow).items()):
            if now >= window.end or not self.evicts(window):
                continue
            notice = max(rules(name).notice_seconds for name in self.state.queues.paths)
            if now < (first := window.start - (notice and notice + _LOOK_SECONDS)):
                self._look_at = min(self._look_at, first)
                continue
            edge = window.end if now >= window.start else window.start
            self._look_at = min(self._look_at, now + _LOOK_SECONDS, edge)
            due.append(window)
        return due

    def _decide(self, window: NodeWindow, job: Job, now: float) -> Decision | None:
        started = window.start <= now < window.end
        if not (infos := self._barred(window, job) if started else self.hits(window, job, now)):
            return None
        decision = Decision(job, purpose=Purpose.WINDOW, window=window)
        why = f"its job is on nodes that are booked by {window}"
        if started:
            decision.victims = dict.fromkeys(self._evict(window, infos, now), why)
        elif notices := self._notices(window, infos, now):
            decision.notices = {info: (at, why) for info, at in notices}
            told = self._told[job.key][1] if job.key in self._told else []
            self._told[job.key] = window, list(dict.fromkeys((*told, *decision.notices)))
        return decision if decision.notices or decision.victims else None

    def _withdraw(self, now: float) -> Decision | None:
        """A notice must not outlive its cause, as when the window is deleted or put off."""
        for _ in range(min(len(self._doubted), _SLICE_PODS)):
            old, infos = self._told[key := self._doubted.pop()]
            new, job = self.ledger.all(NodeWindow).get(old.key), infos[0].job
            if new and new.start <= old.start and self.evicts(new) and self.hits(new, job, now):
                continue
            del self._told[key]
            return Decision(job, waits=True, withdrawn=infos)
        return None

    def _notices(
        self, window: NodeWindow, infos: list[PodInfo], now: float
    ) -> list[tuple[PodInfo, float]]:
        """A queue's notice is given ahead, so that it does not delay the window."""
        seconds = self.ledger.rules(infos[0].job.queue).notice_seconds
        if not seconds or now < window.start - seconds - _LOOK_SECONDS:
            return []
        fresh = (e for e in self.losses(window, infos) if e.pod.node and not e.pod.ends_at)
        return [(e, max(window.start, now + seconds)) for e in fresh if not e.pod.placeholder]

    def evicts(self, window: NodeWindow) -> bool:
        """A misspelt queue must not cost the intended one its jobs."""
        return window.evict and (not window.queue or window.queue in self.state.queues.paths)

    def stands(self, old: NodeWindow, now: float) -> bool:
        """This says whether a window still evicts the pods that it did when it was like this."""
        new = self.ledger.all(NodeWindow).get(old.key)
        if not (new and new.start <= now < new.end and self.evicts(new)):
            return False
        return (new.names, new.selector, new.queue) == (old.names, old.selector, old.queue)

    def nodes(self, window: NodeWindow) -> list[str]:
        nodes = self.ledger.nodes
        return sorted(nodes.names[row] for row in np.flatnonzero(covered(nodes, (window,))))

    def jobs(self, window: NodeWindow) -> Iterator[Job]:
        """These have pods on the window's nodes. The ledger may change between two of them."""
        ledger, seen = self.ledger, set[Job]()
        for name in self.nodes(window):
            infos = ledger.pods_on_node.get(ledger.nodes.rows.get(name, -1), ())
            fresh = {info.job for info in infos} - seen
            seen |= fresh
            yield from sorted(fresh, key=lambda job: job.key)

    def hits(self, window: NodeWindow, job: Job, now: float) -> list[PodInfo]:
        """These pods may still run on the window's nodes when it starts, or run there now."""
        infos, end = self._barred(window, job) if now < window.end else [], self.ledger.rules.end
        # A pod that is late may run for any time.
        return [info for info in infos if info.placed and not now < end(info) <= window.start]

    def losses(self, window: NodeWindow, infos: list[PodInfo]) -> list[PodInfo]:
        """The window would evict these for some pods of one job, if their budgets allowed it."""
        if not self.evicts(window):
            return []
        with self.ledger.trial():
            return self._take(infos, lambda bundle: not any(map(_is_protected, bundle)))

    def _barred(self, window: NodeWindow, job: Job) -> list[PodInfo]:
        booked, bars = covered(self.ledger.nodes, (window,)), self.ledger.plugin(WindowsPlugin).bars
        there = (e for e in job.pods.values() if e.booking and booked[e.booking.row])
        infos = (e for e in there if not (e.pod.placeholder or e.nominated) and bars(window, e))
        return sorted(infos, key=lambda info: info.pod.name)

    def _evict(self, window: NodeWindow, infos: list[PodInfo], now: float) -> list[PodInfo]:
        spent, unseen = Counter[str](), self.state.disrupted

        def allowed(bundle: Sequence[PodInfo]) -> bool:
            if any(safe_until(member) > now for member in bundle):
                return False
            budgets = [self.state.running.budgets.of(member.pod) for member in bundle]
            wanted = Counter(budget.key for each in budgets for budget in each)
            # The Eviction API refuses a pod that has two budgets.
            if any(len(each) > 1 for each in budgets) or any(
                b.allowed < len(unseen.get(b.key, ())) + spent[b.key] + wanted[b.key]
                for each in budgets
                for b in each
            ):
                return False
            spent.update(wanted)
            return True

        # We, or an earlier leader, may have evicted only a part of the gang. One that has lost its
        # pod in another way, as on a dead node that is now booked for repair, is left to heal.
        inherited = window.start <= self._leading_since
        torn = any(info.pod.terminating and (info.evicted or inherited) for info in infos)
        if torn and is_partial(infos[0].job):
            peers = (e for e in infos[0].job.pods.values() if e.pod.node and e.placed)
            infos = [*infos, *(e for e in peers if e.started < window.start)]
        with self.ledger.trial() as trial:
            victims = self._take(infos, allowed)
            trial.keep()
        return victims

    def _take(
        self, infos: Iterable[PodInfo], allowed: Callable[[Sequence[PodInfo]], bool]
    ) -> list[PodInfo]:
        """This marks pods as releasing, each with those that its job would lose with it."""
        running, taken, tried = self.state.running, list[PodInfo](), set[PodInfo]()
        running.refresh(Budget(self.ledger.meter))
        for info in infos:
            if info.placed and info not in tried:
                bundle = lost_with(running, info)
                tried.update(bundle)
                if allowed(bundle):
                    for member in bundle:
                        self.ledger.restate(member, State.RELEASING)
                    taken += bundle
        return taken


def _is_protected(info: PodInfo) -> bool:
    return safe_until(info) == math.inf if info.pod.node else not info.evictable
