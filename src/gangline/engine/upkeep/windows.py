"""Says whom a window would hit, and evicts them at its start if it asks for that."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gangline.engine.actions.attempt import Decision
from gangline.engine.actions.bundles import lost_with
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


class Windows(Upkeep):
    """It keeps nothing that a new leader could not see from the windows and the pods."""

    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._look_at = math.inf
        self._now = 0.0
        self._todo: list[tuple[NodeWindow, list[str]]] = []  # the UIDs of one job's pods

    def object_changed(self, kind: type, key: str) -> None:
        if kind is NodeWindow or kind is Queue or kind is Policy:
            self.forget()

    def forget(self) -> None:
        self._look_at, self._todo = self._now if self.ledger.all(NodeWindow) else math.inf, []

    def next_alarm(self) -> float:
        return self._now if self._todo else self._look_at

    def review(self, now: float) -> Decision | None:
        self._now = now
        if now >= self._look_at and not self._todo:
            self._look(now)
        while self._todo:
            window, uids = self._todo.pop()
            infos = [self.ledger.pods[uid] for uid in uids if uid in self.ledger.pods]
            if not infos or now >= window.end:
                continue
            decision = Decision(infos[0].job, purpose=Purpose.WINDOW)
            why = f"its job is on nodes that are booked by {window}"
            if now < window.start:
                decision.notices = {e: (at, why) for e, at in self._notices(window, infos, now)}
            else:
                decision.victims = dict.fromkeys(self._evict(window, infos, now), why)
            if decision.notices or decision.victims:
                return decision
        return None

    def _look(self, now: float) -> None:
        self._look_at, rules = math.inf, self.ledger.rules
        for _, window in sorted(self.ledger.all(NodeWindow).items(), reverse=True):
            if now >= window.end or not self.evicts(window):
                continue
            notice = max(rules(name).notice_seconds for name in self.state.queues.paths)
            if now < (first := window.start - (notice and notice + _LOOK_SECONDS)):
                self._look_at = min(self._look_at, first)
                continue
            started = now >= window.start
            self._look_at = min(
                self._look_at, now + _LOOK_SECONDS, window.end if started else window.start
            )
            jobs = self._barred(window) if started else self.hits(window, now)
            for job in sorted(jobs, key=lambda job: job.key, reverse=True):
                self._todo.append((window, [info.pod.uid for info in jobs[job]]))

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

    def nodes(self, window: NodeWindow) -> list[str]:
        nodes = self.ledger.nodes
        return sorted(nodes.names[row] for row in np.flatnonzero(covered(nodes, (window,))))

    def hits(self, window: NodeWindow, now: float) -> dict[Job, list[PodInfo]]:
        """These pods may still run on the window's nodes when it starts, or run there now."""

        def lasts(info: PodInfo) -> bool:
            end = self.ledger.rules.end(info)
            return info.placed and not now < end <= window.start  # a late pod may run for any time

        jobs = self._barred(window) if now < window.end else {}
        return {job: pods for job, infos in jobs.items() if (pods := list(filter(lasts, infos)))}

    def losses(self, window: NodeWindow, infos: list[PodInfo]) -> list[PodInfo]:
        """The window would evict these for some pods of one job, if their budgets allowed it."""
        if not self.evicts(window):
            return []
        with self.ledger.trial():
            return self._take(infos, lambda bundle: not any(map(_is_protected, bundle)))

    def _barred(self, window: NodeWindow) -> dict[Job, list[PodInfo]]:
        ledger, jobs = self.ledger, dict[Job, list[PodInfo]]()
        bars = ledger.plugin(WindowsPlugin).bars
        for row in np.flatnonzero(covered(ledger.nodes, (window,))).tolist():
            for info in ledger.pods_on_node.get(row, ()):
                if not (info.pod.placeholder or info.nominated) and bars(window, info):
                    jobs.setdefault(info.job, []).append(info)
        return {job: sorted(infos, key=lambda e: e.pod.name) for job, infos in jobs.items()}

    def _evict(self, window: NodeWindow, infos: list[PodInfo], now: float) -> list[PodInfo]:
        spent = Counter({key: len(pods) for key, pods in self.state.disrupted.items()})

        def allowed(bundle: Sequence[PodInfo]) -> bool:
            if any(safe_until(member) > now for member in bundle):
                return False
            budgets = [self.state.running.budgets.of(member.pod) for member in bundle]
            wanted = Counter(budget.key for each in budgets for budget in each)
            # The Eviction API refuses a pod that has two budgets.
            if any(len(each) > 1 for each in budgets) or any(
                b.allowed < spent[b.key] + wanted[b.key] for each in budgets for b in each
            ):
                return False
            spent.update(wanted)
            return True

        if any(info.pod.terminating for info in infos) and is_partial(infos[0].job):
            # An earlier leader may have evicted only a part of the gang.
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
