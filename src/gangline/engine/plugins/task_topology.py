"""Draws a job's tasks to the same nodes, or keeps them apart, as far as there is room."""

from collections.abc import Hashable

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Rows, Vector
from gangline.engine.ledger.records import PodInfo, State
from gangline.engine.plugins.interface import SCORE, Check, Checker, PreFilter, Score
from gangline.engine.work import Cycle
from gangline.model.groups import TaskTopology
from gangline.model.quantity import add

_WEIGHT = 5 * SCORE  # more than packing, which keeps a pod without GPUs off their nodes


class TaskTopologyPlugin(PreFilter, Checker):
    def prefilter(self, info: PodInfo) -> Hashable:
        group = info.job.group
        return info.pod.task if group and group.task_topology else None

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        group, weight = info.job.group, self.ledger.policy.task_topology_weight
        wishes = group.task_topology if group and weight else None
        if wishes and any(wishes.partners(info.pod.task)):
            return Company(self.ledger, cycle, info, wishes, weight * _WEIGHT)
        return None


class Company(Score):
    """A node gains by having any pod that this one wants, and loses by each that it avoids."""

    coupled = precise = plain = True

    def __init__(
        self, ledger: Ledger, cycle: Cycle, info: PodInfo, wishes: TaskTopology, weight: int
    ) -> None:
        self._ledger, self._job, self._weight = ledger, info.job, weight
        self._spend = cycle.budget.spend
        self._near, self._apart = wishes.partners(info.pod.task)
        self._friends, self._rivals = np.zeros((2, ledger.nodes.size), np.int64)
        pods = info.job.pods.values()
        self._spend(2 * len(pods))
        self._stale = {each.booking.row for each in pods if each.booking}
        self._seen = ledger.touched.mark
        self._together = dict(info.pod.shape.requests)
        for each in pods:
            if each is not info and each.waiting and each.pod.task in self._near:
                add(self._together, each.pod.shape.requests)

    def score(self, rows: Rows) -> Vector:
        self._catch_up()
        score = self._weight * ((self._friends[rows] > 0) - 2 * self._rivals[rows])
        if self._near and not self._friends.any():
            # The first pod picks the node for the rest, so it looks for room for them too.
            free = self._ledger.free
            parts = [free[name][rows] / units for name, units in self._together.items()]
            score += (self._weight * np.clip(np.min(parts, axis=0), 0, 1)).astype(np.int64)
        return score

    def _catch_up(self) -> None:
        ledger = self._ledger
        self._stale.update(ledger.touched.since(self._seen))
        self._seen = ledger.touched.mark
        while self._stale:
            residents = ledger.pods_on_node.get(row := self._stale.pop(), ())
            tasks = [
                info.pod.task
                for info in residents
                if info.job is self._job
                if info.booking and info.booking.state is not State.RELEASING
            ]
            self._friends[row] = sum(task in self._near for task in tasks)
            self._rivals[row] = sum(task in self._apart for task in tasks)
            self._spend(3 + len(residents) // 4)
