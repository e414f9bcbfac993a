"""Counts our evictions against disruption budgets, until their status shows them."""

from gangline.engine.actions.decision import Decision
from gangline.engine.actions.victims import budgets_of
from gangline.engine.ledger.records import PodInfo
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.model.containers import Timers
from gangline.model.groups import DisruptionBudget
from gangline.model.pods import Pod
from gangline.model.reasons import ClusterEvent

# The status may never change: a pod that was not ready costs a budget nothing, and a watch that is
# cut can miss both the eviction and the recovery. The disruption controller waits as long.
_UNSEEN_SECONDS = 120.0


class Disruptions(Upkeep):
    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._ended: set[str] = set()  # since the last review
        self._expiry = Timers[str]()  # both are by the pod's key

    def decided(self, decision: Decision, now: float) -> None:
        if decision.victims:
            self.state.running.current_budgets()
        for info in decision.victims:
            self._expiry.cancel(info.pod.key)  # that of an earlier pod of its name
            for budget in budgets_of(self.state, info):
                self.state.disrupted.setdefault(budget.key, set()).add(info.pod.key)

    def object_changed(self, kind: type, key: str) -> None:
        if kind is not DisruptionBudget:
            return
        self.door.wake(ClusterEvent.VICTIMS)
        unseen = self.state.disrupted.pop(key, None)
        if unseen and (budget := self.ledger.all(DisruptionBudget).get(key)):
            running = {e.pod.key for e in self.ledger.pods.values() if not e.pod.terminating}
            self.state.disrupted[key] = (unseen - budget.disrupted) & running

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        if info.evicted and self.state.disrupted:
            self._ended.add(last.key)

    def pod_reprieved(self, info: PodInfo) -> None:
        self._count_out(info.pod.key)

    def forget(self) -> None:
        self.state.disrupted.clear()

    def next_alarm(self) -> float:
        return self._expiry.earliest()

    def review(self, now: float) -> None:
        while self._ended:
            self._expiry.set(self._ended.pop(), now + _UNSEEN_SECONDS)
        for key in self._expiry.due(now):
            self._count_out(key)

    def _count_out(self, key: str) -> None:
        for keys in self.state.disrupted.values():
            if key in keys:
                keys.remove(key)
                self.door.wake(ClusterEvent.VICTIMS)
