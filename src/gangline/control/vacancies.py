"""Keeps a lost member's room for its gang until a controller has recreated the pod.

A gang has first call on room only for pods that exist. In a busy cluster the room would be gone a
moment before that, and the rest of the gang would stand idle.
"""

import math

from msgspec import Struct

from gangline.engine.engine import Engine
from gangline.engine.members import counted, is_partial, lack
from gangline.engine.records import Entry, Job
from gangline.model.pods import Pod

HOLD_SECONDS = 120.0


class _Hold(Struct):
    until: float
    uids: list[str] = []  # of its stand-ins


class Vacancies:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lost: dict[Job, list[Pod]] = {}
        self._holds: dict[Job, _Hold] = {}  # the first to end comes first

    def note(self, entry: Entry) -> None:
        """A pod is about to give up its room."""
        if entry.job.grouped and entry.pod.node and entry.pod.replaceable and entry.booking:
            self._lost.setdefault(entry.job, []).append(entry.pod)

    def next_alarm(self) -> float:
        return next((hold.until for hold in self._holds.values()), math.inf)

    def review(self, now: float) -> None:
        """Call this before each decision."""
        engine = self._engine
        for job, hold in list(self._holds.items()):
            unchanged = job.placed and job not in engine.changed
            if now >= hold.until or not (unchanged or _awaits_pods(job)):
                for uid in self._holds.pop(job).uids:
                    engine.remove_pod(uid)
        lost, self._lost = self._lost, {}
        for job in filter(_awaits_pods, lost):
            hold = self._holds.setdefault(job, _Hold(now + HOLD_SECONDS))
            hold.uids += [engine.put_pod(_stand_in(pod, job)).pod.uid for pod in lost[job]]


def _awaits_pods(job: Job) -> bool:
    return is_partial(job) and bool(lack(job, counted(job) + job.waiting()))


def _stand_in(pod: Pod, job: Job) -> Pod:
    """Like another scheduler's nominee, it holds room against equal and lower priority."""
    return Pod(
        uid=f"{pod.uid}-vacancy",
        namespace=pod.namespace,
        name=f"{pod.name}'s successor",
        shape=pod.shape,
        ours=False,
        priority=job.priority,
        nominated=pod.node,
    )
