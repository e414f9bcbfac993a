"""Which job is tried next, and which jobs wait for what.

A refused job is parked with the others that would get the same verdict, its cohort. A change
that could help wakes only the cohort's first job; the next is tried when that one has left.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from msgspec import Struct

from gangline.engine.ledger.records import Job
from gangline.engine.pending.room import Least, Wants
from gangline.model.reasons import Refusal, Topic, Wake

Order = tuple[Any, ...]  # ends with the job's key, so that no two are equal
Line = list[tuple[Order, Job]]  # sorted

URGENT = ""  # the line of the partly bound gangs, which go before every queue


class Cohort(Struct, eq=False):
    signature: Hashable
    refusal: Refusal
    least: Least = Least()
    hopeless: bool = False
    until: float = math.inf  # when time alone may change the verdict
    jobs: Line = []
    topics: tuple[Topic, ...] = ()  # empty while it is awake


class Agenda:
    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self.stale: dict[Job, None] = {}  # to be put in line afresh
        self.changed: dict[Job, None] = {}  # their status may be out of date
        self.places: dict[Job, tuple[str, Order]] = {}  # of every job in a line or a cohort
        self.parked: dict[Job, Cohort] = {}
        self.listeners: dict[Topic, dict[Cohort, None]] = {}
        self.wants = Wants[Cohort]()  # of those that listen for room
        self._cohorts: dict[Hashable, Cohort] = {}
        self._alarms: dict[Job, float] = {}
        self._clock: list[tuple[float, str, int, Job]] = []  # a heap, with stale items

    def enqueue(self, job: Job, line: str, order: Order) -> None:
        self.withdraw(job)
        self.places[job] = line, order
        self._line_up(job)

    def pop(self, line: str) -> Job:
        job = self.lines[line][0][1]
        place = self.places[job]
        self.withdraw(job)
        self.places[job] = place
        return job

    def withdraw(self, job: Job) -> None:
        self._alarms.pop(job, None)
        if job not in self.places:
            return
        line, order = self.places.pop(job)
        if _remove(self.lines.get(line, []), order) and not self.lines[line]:
            del self.lines[line]
        if cohort := self.parked.pop(job, None):
            _remove(cohort.jobs, order)
            if not cohort.jobs:
                self._deafen(cohort)
                del self._cohorts[cohort.signature]
            elif not cohort.topics:
                self._line_up(cohort.jobs[0][1])

    def asleep(self, signature: Hashable, now: float) -> Cohort | None:
        """The cohort whose verdict still stands for jobs of this signature."""
        cohort = self._cohorts.get(signature)
        if cohort and cohort.topics and cohort.until <= now:
            self.rouse(cohort)
        return cohort if cohort and cohort.topics else None

    def park(
        self,
        job: Job,
        signature: Hashable,
        refusal: Refusal,
        least: Least,
        hopeless: bool,
        until: float,
    ) -> None:
        """Park a job that has just been popped."""
        cohort = self._cohorts.get(signature)
        if cohort is None:
            cohort = self._cohorts[signature] = Cohort(signature, refusal)
        if cohort.refusal.reason is not refusal.reason:
            self.changed.update({other: None for _, other in cohort.jobs})
        if not cohort.topics:
            cohort.refusal, cohort.least, cohort.hopeless = refusal, least, hopeless
            cohort.until, cohort.topics = until, (Wake.ALL, *refusal.wake)
            for topic in cohort.topics:
                self.listeners.setdefault(topic, {})[cohort] = None
            if Wake.ROOM in cohort.topics:
                self.wants.add(cohort, least)
        insort(cohort.jobs, (self.places[job][1], job))
        self.parked[job] = cohort

    def wake(self, topic: Topic, helps: Callable[[Cohort], bool] | None = None) -> None:
        for cohort in list(self.listeners.get(topic, ())):
            if helps is None or helps(cohort):
                self.rouse(cohort)

    def rouse(self, cohort: Cohort) -> None:
        self._deafen(cohort)
        self._line_up(cohort.jobs[0][1])

    def set_alarm(self, job: Job, when: float) -> None:
        if when < self._alarms.get(job, float("inf")):
            self._alarms[job] = when
            heapq.heappush(self._clock, (when, job.key, id(job), job))
            if len(self._clock) > 2 * len(self._alarms) + 64:
                self._clock = sorted((at, j.key, id(j), j) for j, at in self._alarms.items())

    def next_alarm(self) -> float:
        while self._clock and self._alarms.get(self._clock[0][3]) != self._clock[0][0]:
            heapq.heappop(self._clock)
        return self._clock[0][0] if self._clock else float("inf")

    def due(self, now: float) -> Iterable[Job]:
        while self.next_alarm() <= now:
            job = heapq.heappop(self._clock)[3]
            del self._alarms[job]
            yield job

    def _line_up(self, job: Job) -> None:
        name, order = self.places[job]
        line = self.lines.setdefault(name, [])
        index = bisect_left(line, (order,))
        if index == len(line) or line[index][1] is not job:
            line.insert(index, (order, job))

    def _deafen(self, cohort: Cohort) -> None:
        if Wake.ROOM in cohort.topics:
            self.wants.remove(cohort)
        for topic in set(cohort.topics):
            del self.listeners[topic][cohort]
            if not self.listeners[topic]:
                del self.listeners[topic]
        cohort.topics = ()


def _remove(line: Line, order: Order) -> bool:
    index = bisect_left(line, (order,))
    if found := index < len(line) and line[index][0] == order:
        del line[index]
    return found
