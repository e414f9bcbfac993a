"""Keeps a lost member's room for its gang until a controller has recreated the pod.

A gang has first call on room only for pods that exist. In a busy cluster the room would be gone a
moment before that, and the rest of the gang would stand idle.
"""

import math
from collections.abc import Container
from typing import Protocol

from gangline.engine.actions.precedence import outranks
from gangline.engine.ledger.members import is_partial, lack_in
from gangline.engine.ledger.records import Job, PodInfo, State
from gangline.engine.state import ClusterState
from gangline.model.pods import Phase, Pod

HOLD_SECONDS = 120.0


class Pods(Protocol):
    """The part of the engine through which placeholders come and go."""

    def put_pod(self, pod: Pod) -> PodInfo: ...
    def remove_pod(self, uid: str) -> None: ...


class Replacements:
    """Puts a placeholder pod on a lost member's node, and takes it away when it is not needed."""

    def __init__(self, state: ClusterState, pods: Pods, changed: Container[Job]) -> None:
        self._state, self._ledger, self._pods, self._changed = state, state.ledger, pods, changed
        self._lost: dict[Job, list[Pod]] = {}
        self._holds: dict[Job, list[str]] = {}  # the UIDs of its placeholders, ended ones included
        self._ends: dict[str, float] = {}  # by placeholder; the first to end comes first
        self._preemptors: set[Job] = set()  # those whose nominated room cost evictions

    def note(self, info: PodInfo, pod: Pod) -> None:
        """A pod is about to give up its room. `pod` is its last state."""
        done = pod.phase is Phase.SUCCEEDED and not pod.terminating
        if info.job.grouped and pod.node and pod.replaceable and info.booking and not done:
            self._lost.setdefault(info.job, []).append(info.pod)

    def evicting_for(self, job: Job) -> None:
        self._preemptors.add(job)

    def next_alarm(self) -> float:
        return next(iter(self._ends.values()), math.inf)

    def review(self, now: float) -> None:
        """Call this before each decision."""
        nominations = self._ledger.nominations
        if len(self._preemptors) > 2 * len(nominations):  # not each time: there may be thousands
            self._preemptors.intersection_update(nominations)
        while self.next_alarm() <= now:
            self._end(next(iter(self._ends)))
        for job, uids in list(self._holds.items()):
            unchanged = job.placed and job not in self._changed
            if uids[-1] not in self._ends or not (unchanged or _awaits_pods(job)):
                for uid in self._holds.pop(job):
                    self._end(uid)
        lost, self._lost = self._lost, {}
        for job in filter(_awaits_pods, lost):
            for pod in lost[job]:
                if not self._is_cleared_for_another(pod, job):
                    self._hold(pod, job, now + HOLD_SECONDS)

    def _is_cleared_for_another(self, pod: Pod, job: Job) -> bool:
        """Whether a preemptor counts on the pod's node, and its successor could not pass it."""
        ledger, state = self._ledger, self._state
        residents = ledger.pods_on_node.get(ledger.nodes.rows.get(pod.node, -1), ())
        holders = (e.job for e in residents if e.nominated and e.job in self._preemptors)
        return any(
            not (holder.reservation or outranks(state, job, holder, False, None))
            for holder in holders
            if holder is not job
        )

    def _hold(self, pod: Pod, job: Job, until: float) -> None:
        ledger, info = self._ledger, self._pods.put_pod(_placeholder(pod, job))
        self._holds.setdefault(job, []).append(info.pod.uid)
        self._ends[info.pod.uid] = until
        if pod.grants:  # a nominee's cards are guessed, and a guessed partition closes its card
            row = ledger.nodes.rows[pod.node]
            ledger.assign(info, ledger.booking(info, row, State.NOMINATED, pod.grants))

    def _end(self, uid: str) -> None:
        self._ends.pop(uid, None)
        self._pods.remove_pod(uid)


def _awaits_pods(job: Job) -> bool:
    return is_partial(job) and bool(lack_in(job, job.members.present))


def _placeholder(pod: Pod, job: Job) -> Pod:
    """It holds room as a nominee does. Its queue pays, or that could reclaim as much again."""
    return Pod(
        uid=f"{pod.uid}-vacancy",
        namespace=pod.namespace,
        name=f"{pod.name}'s successor",
        shape=pod.shape,
        ours=False,
        placeholder=True,
        queue=job.queue,
        priority=job.priority,
        nominated=pod.node,
    )
