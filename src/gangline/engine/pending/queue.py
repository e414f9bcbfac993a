"""Which job is tried next, and which jobs wait for what.

A refused job is parked with the others that would get the same verdict, its equivalence class. A
change that could help wakes only the first job of the class; the next is tried when that has left.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from itertools import chain

from msgspec import Struct

from gangline.engine.actions.precedence import Standing
from gangline.engine.ledger.records import Job, Least
from gangline.engine.pending.room import Entry, RoomIndex
from gangline.model.containers import Timers, enlist, tally
from gangline.model.policy import Order
from gangline.model.reasons import ClusterEvent, Reason, Refusal, Topic

Line = list[tuple[Order, Job]]  # sorted

URGENT = ""  # the line of the partly bound gangs, which go before every queue


class EquivalenceClass(Struct, eq=False):
    """An equivalence class holds the parked jobs that would all be refused for one reason."""

    signature: Hashable
    refusal: Refusal
    least: Least = Least()
    unresolvable: bool = False
    until: float = math.inf  # when time alone may change the verdict
    jobs: Line = []
    topics: tuple[Topic, ...] = ()  # empty while it is awake
    sleep: int = 0  # it is another number each time that the class falls asleep, and 0 while awake


class PendingQueue:
    """This class keeps the pending jobs: in line for their queue, or parked until an event.

    These match kube-scheduler's active queue and its pool of unschedulable pods.
    """

    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self.deferred: dict[str, Line] = {}  # by namespace: it has had its part of the loop for now
        self.in_line: dict[str, int] = {}  # by namespace: how many jobs are in either of those
        self.stale: dict[Job, None] = {}  # to be put in line afresh
        self.changed: dict[Job, None] = {}  # their status may be out of date
        self.places: dict[Job, tuple[str, Order]] = {}  # of every job in a line or parked
        self.parked: dict[Job, EquivalenceClass] = {}
        self.listeners: dict[Topic, dict[EquivalenceClass, None]] = {}
        self.standings: dict[Standing, dict[EquivalenceClass, None]] = {}  # some of those topics
        self.wants = RoomIndex[EquivalenceClass]()  # of those that listen for room
        # These classes still sleep, but their first jobs are in line in case an offer lasts.
        self._tentative: dict[EquivalenceClass, Job] = {}
        self.offered: Callable[[EquivalenceClass], bool] = lambda _: False
        self.sleeps = self.sorts = 0
        self._classes: dict[Hashable, EquivalenceClass] = {}
        self.classes = self._classes.values()
        self._alarms = Timers[Job]()
        self.next_alarm, self.due = self._alarms.earliest, self._alarms.due

    def enqueue(self, job: Job, line: str, order: Order) -> None:
        self.withdraw(job)
        self.places[job] = line, order
        self._line_up(job)

    def pop(self, line: str) -> Job:
        job = self.lines[line][0][1]
        if self._tentative and (eq_class := self.parked.get(job)) in self._tentative:
            self._unsubscribe(eq_class)
        place = self.places[job]
        self.withdraw(job)
        self.places[job] = place
        return job

    def line_up_tentatively(self, classes: Mapping[EquivalenceClass, None]) -> None:
        """These replace the last such classes. One wakes only if its first job's turn comes."""
        for eq_class, job in list(self._tentative.items()):
            if eq_class not in classes or eq_class.jobs[0][1] is not job:
                del self._tentative[eq_class]
                if self.parked.get(job) is eq_class:
                    name, order = self.places[job]
                    self._leave(self.lines, name, job, order)
        for eq_class in classes:
            if eq_class not in self._tentative:
                self._line_up(job := eq_class.jobs[0][1])
                self._tentative[eq_class] = job

    def defer(self, job: Job) -> None:
        """A job that has just been popped waits until its namespace may go on."""
        insort(self.deferred.setdefault(job.namespace, []), (self.places[job][1], job))
        tally(self.in_line, job.namespace, 1)

    def pop_deferred(self, namespace: str) -> Job:
        job = self.deferred[namespace].pop(0)[1]
        tally(self.in_line, namespace, -1)
        if not self.deferred[namespace]:
            del self.deferred[namespace]
        return job

    def sort(self, queues: Container[str]) -> int:
        """The orders of these queues' jobs have changed in place. This counts the jobs."""
        classes = [each for each in self.classes if self.places[each.jobs[0][1]][0] in queues]
        lines = [line for name, line in self.lines.items() if name in queues]
        lines += [*self.deferred.values(), *(each.jobs for each in classes)]
        for line in lines:
            line.sort()
        self.wants.sort({each: self.entry(each) for each in classes if each in self.wants.slots})
        self.sorts += 1
        for each in classes:
            if not each.topics:
                self._line_up(each.jobs[0][1])
        return sum(map(len, lines)) + len(self.classes) + len(self.lines)

    def withdraw(self, job: Job) -> None:
        self._alarms.cancel(job)
        if job not in self.places:
            return
        line, order = self.places.pop(job)
        self._leave(self.lines, line, job, order)
        if self.deferred:
            self._leave(self.deferred, job.namespace, job, order)
        if eq_class := self.parked.pop(job, None):
            _remove(eq_class.jobs, order)
            if not eq_class.jobs:
                self._unsubscribe(eq_class)
                del self._classes[eq_class.signature]
            elif not eq_class.topics:
                self._line_up(eq_class.jobs[0][1])
            else:  # the job that left may have been the only one with an alarm
                self.set_alarm(eq_class.jobs[0][1], eq_class.until)
                self._note_first(eq_class)

    def entry(self, eq_class: EquivalenceClass) -> Entry[EquivalenceClass]:
        """A class that sleeps has the place of its first job."""
        order, job = eq_class.jobs[0]
        return self.places[job][0], order, eq_class.sleep, eq_class

    def asleep(self, signature: Hashable, now: float) -> EquivalenceClass | None:
        """This returns the class whose refusal still stands for jobs of this signature."""
        eq_class = self._classes.get(signature)
        if eq_class and eq_class.topics and (eq_class.until <= now or self.offered(eq_class)):
            self.rouse(eq_class)
        return eq_class if eq_class and eq_class.topics else None

    def heads(self) -> Iterator[Job]:
        """This yields the first job of each line, and of each class that waiting could help."""
        yield from (line[0][1] for line in self.lines.values())
        yield from (each.jobs[0][1] for each in self.classes if not each.unresolvable)

    def next_after(self, job: Job, most: int) -> Iterator[Job]:
        """This yields the next jobs behind it in its line, and one of each class parked from it."""
        name, order = self.places[job]
        parked = (each.jobs for each in self._classes.values() if not each.unresolvable)
        for line, count in chain([(self.lines.get(name), most)], ((jobs, 1) for jobs in parked)):
            if line and self.places[line[0][1]][0] == name:
                index = bisect_left(line, (order,))
                yield from (other for _, other in line[index : index + count])

    def unresolvable_like(self, signature: Hashable) -> list[Job]:
        """These parked jobs have this signature, and were last told that no waiting would help."""
        eq_class = self._classes.get(signature)
        return [job for _, job in eq_class.jobs] if eq_class and eq_class.unresolvable else []

    def park(
        self,
        job: Job,
        signature: Hashable,
        refusal: Refusal,
        least: Least,
        unresolvable: bool,
        until: float,
    ) -> bool:
        """Park a job that has just been popped. Returns whether its class takes its verdict."""
        eq_class = self._classes.get(signature)
        if eq_class is None:
            eq_class = self._classes[signature] = EquivalenceClass(signature, refusal)
        if eq_class.refusal.reason is not refusal.reason:
            self.changed.update({other: None for _, other in eq_class.jobs})
        insort(eq_class.jobs, (self.places[job][1], job))
        self.parked[job] = eq_class
        if eq_class.topics:
            self._note_first(eq_class)
            return False
        eq_class.refusal, eq_class.least, eq_class.unresolvable = refusal, least, unresolvable
        eq_class.until, eq_class.topics = until, (ClusterEvent.ALL, *refusal.wake)
        eq_class.sleep = self.sleeps = self.sleeps + 1
        for topic in eq_class.topics:
            self._listen(topic, eq_class, 1)
        if ClusterEvent.ROOM in eq_class.topics:
            self.wants.add(self.entry(eq_class), least, refusal.reason is Reason.PREEMPTING)
        return True

    def wake(self, topic: Topic, helps: Callable[[EquivalenceClass], bool] | None = None) -> None:
        for eq_class in list(self.listeners.get(topic, ())):
            if helps is None or helps(eq_class):
                self.rouse(eq_class)

    def rouse(self, eq_class: EquivalenceClass) -> None:
        self._unsubscribe(eq_class)
        self._line_up(eq_class.jobs[0][1])

    def set_alarm(self, job: Job, when: float) -> None:
        self._alarms.set(job, when, job.key)

    def _line_up(self, job: Job) -> None:
        name, order = self.places[job]
        line = self.lines.setdefault(name, [])
        index = bisect_left(line, (order,))
        if index == len(line) or line[index][1] is not job:
            line.insert(index, (order, job))
            tally(self.in_line, job.namespace, 1)

    def _leave(self, lines: dict[str, Line], name: str, job: Job, order: Order) -> None:
        if name in lines and _remove(lines[name], order):
            tally(self.in_line, job.namespace, -1)
            if not lines[name]:
                del lines[name]

    def _note_first(self, eq_class: EquivalenceClass) -> None:
        if eq_class in self.wants.slots:
            self.wants.move(self.entry(eq_class))

    def _listen(self, topic: Topic, eq_class: EquivalenceClass, sign: int) -> None:
        enlist(self.listeners, topic, eq_class, sign)
        if type(topic) is Standing:
            enlist(self.standings, topic, eq_class, sign)

    def _unsubscribe(self, eq_class: EquivalenceClass) -> None:
        if ClusterEvent.ROOM in eq_class.topics:
            self.wants.remove(eq_class)
        for topic in set(eq_class.topics):
            self._listen(topic, eq_class, -1)
        eq_class.topics, eq_class.sleep = (), 0
        self._tentative.pop(eq_class, None)


def _remove(line: Line, order: Order) -> bool:
    if not line or order < line[0][0]:  # as for the job whose turn it is, which has left already
        return False
    index = 0 if line[0][0] is order else bisect_left(line, (order,))
    if found := index < len(line) and line[index][0] == order:
        del line[index]
    return found
