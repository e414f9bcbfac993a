"""Runs sequences of writes without doing any I/O.

A task is a generator. It yields a Request and is resumed with the Reply, or yields one of the
waits below. Whoever owns the connection takes requests from here and brings the replies back,
so the same tasks run against an API server, a model of one, or a test.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from gangline.model.api import Lane, Reply, Request
from gangline.model.containers import Timers, enlist

T = TypeVar("T")
Task = Generator["Request | Wait | Together", Any, T]

_BINDS_IN_FLIGHT = 32
_OTHERS_IN_FLIGHT = 16
_EVENTS_IN_FLIGHT = 32  # when nothing else waits; etcd then stores more in each commit
_TRICKLE_SECONDS = 0.25  # a lane behind a busy one still sends this often; Events do not
_LULL_SECONDS = 0.1  # with no bind or eviction for this long, a burst is over
_FIRST_LULL_SECONDS = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_TICK_SECONDS = 0.25


class Wait(Struct, frozen=True):
    """Resumes with True when a topic is signalled, or with False at the deadline."""

    until: float = math.inf
    topics: tuple[Hashable, ...] = ()


class Together(Struct, frozen=True):
    """Runs tasks side by side, and resumes with the list of their results."""

    tasks: Sequence[Task[Any]]


class Call(Struct, eq=False):
    """A running task, and the request that it wants sent."""

    task: Task[Any]
    lane: Lane
    done: Callable[[Any], None] | None = None
    request: Request | None = None
    wait: Wait | None = None


def backoff(first: float, longest: float) -> Iterator[float]:
    while True:
        yield first
        first = min(2 * first, longest)


class Tasks:
    """This class resumes tasks, and queues their requests in lanes, with binds first."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self.now = 0.0
        self.deciding = False  # more decisions follow at once
        self._failed = failed
        self._lanes: list[deque[Call]] = [deque() for _ in Lane]
        self._in_flight = [0 for _ in Lane]
        self._last_sent = [0.0 for _ in Lane]
        self._alarms = Timers[Call]()
        self._listeners: dict[Hashable, dict[Call, None]] = {}
        self._signalled: deque[Call] = deque()
        self._pause, self._paused_until = _FIRST_PAUSE, 0.0

    @property
    def in_flight(self) -> int:
        return sum(self._in_flight)

    @property
    def in_burst(self) -> bool:
        """Binds or evictions wait to be sent, or are being decided one after another.

        A status written now would take the API server's time from them, and soon be outdated.
        """
        recent = self.now < self._last_sent[Lane.BIND] + _LULL_SECONDS
        return bool(self._lanes[Lane.BIND]) or (self.deciding and recent)

    def expect_burst(self, now: float) -> None:
        """A new leader may refuse many jobs before its first write, and start them just after."""
        self._last_sent[Lane.BIND] = now + _FIRST_LULL_SECONDS

    def queued(self, lane: Lane) -> int:
        return len(self._lanes[lane])

    def start(self, task: Task[Any], lane: Lane, delay: float = 0.0) -> None:
        """The task begins only when its lane can send, so its first request is never stale."""
        if delay:
            self._set_alarm(Call(task, lane), self.now + delay)
        else:
            self._lanes[lane].append(Call(task, lane))

    def sleep(self, seconds: float) -> Wait:
        return Wait(self.now + seconds)

    def signal(self, topic: Hashable) -> None:
        """Its listeners resume at the next `advance`, never inside the caller."""
        for call in list(self._listeners.get(topic, ())):
            self._stop_waiting(call)
            self._signalled.append(call)

    def advance(self, now: float) -> None:
        self.now = now
        while self._signalled or self._alarms.earliest() <= now:
            if self._signalled:
                self._resume(self._signalled.popleft(), True)
            elif (call := self._alarms.pop()).wait:
                self._stop_waiting(call)
                self._resume(call, False)
            else:
                self._lanes[call.lane].append(call)

    def next_alarm(self) -> float:
        if self._signalled:
            return self.now
        sends = max(self._paused_until, self.now + _TRICKLE_SECONDS / 5)
        return min(self._alarms.earliest(), sends if any(self._lanes) else math.inf)

    def take(self) -> Call | None:
        """The next request to send, if one may go now. It must be answered."""
        while self.now >= self._paused_until and (lane := self._next_lane()) is not None:
            call = self._lanes[lane].popleft()
            if call.request is None:
                self._resume(call, None)
                continue
            self._in_flight[lane] += 1
            self._last_sent[lane] = self.now
            return call
        return None

    def answer(self, call: Call, reply: Reply) -> None:
        self._in_flight[call.lane] -= 1
        call.request = None
        # Thousands of tasks must not each find out for themselves that the server is away.
        if reply.status == 0 or (reply.status == 429 and not reply.refused_by_budget):
            if self.now >= self._paused_until:
                self._paused_until = self.now + self._pause
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        else:
            self._pause = _FIRST_PAUSE
        self._resume(call, reply)

    def _next_lane(self) -> int | None:
        lanes, binds = self._lanes, self._in_flight[Lane.BIND]
        others = self.in_flight - binds
        if others < _OTHERS_IN_FLIGHT:
            for lane in (Lane.OBJECT, Lane.STATUS):
                if lanes[lane] and self.now >= self._last_sent[lane] + _TRICKLE_SECONDS:
                    return lane
            if lanes[Lane.OBJECT] and not lanes[Lane.BIND]:
                return Lane.OBJECT
            if lanes[Lane.STATUS] and not self.in_burst:
                return Lane.STATUS
        if lanes[Lane.EVENT] and others < _EVENTS_IN_FLIGHT:
            behind = binds or self.in_burst or lanes[Lane.OBJECT] or lanes[Lane.STATUS]
            if not behind:
                return Lane.EVENT
        return Lane.BIND if lanes[Lane.BIND] and binds < _BINDS_IN_FLIGHT else None

    def _resume(self, call: Call, value: object) -> None:
        try:
            step = call.task.send(value)
        except StopIteration as stop:
            return call.done(stop.value) if call.done else None
        except Exception as error:
            self._failed(error)
            return call.done(error) if call.done else None
        if isinstance(step, Request):
            call.request = step
            self._lanes[call.lane].appendleft(call)  # what has begun finishes first
        elif isinstance(step, Wait):
            call.wait = step
            for topic in step.topics:
                enlist(self._listeners, topic, call, 1)
            self._set_alarm(call, step.until)
        else:
            self._fork(call, step.tasks)
        return None

    def _fork(self, parent: Call, tasks: Sequence[Task[Any]]) -> None:
        """A task that raises gives its exception as its result."""
        results: dict[int, Any] = {}

        def collector(index: int) -> Callable[[Any], None]:
            def done(result: Any) -> None:
                results[index] = result
                if len(results) == len(tasks):
                    self._resume(parent, [results[i] for i in range(len(tasks))])

            return done

        calls = [Call(task, parent.lane, collector(i)) for i, task in enumerate(tasks)]
        self._lanes[parent.lane].extendleft(reversed(calls))
        if not tasks:
            self._resume(parent, [])

    def _set_alarm(self, call: Call, when: float) -> None:
        """Statuses wait for a common tick, as waking the loop for each costs more than its work."""
        if call.lane is Lane.STATUS and self.now + _TICK_SECONDS <= when < math.inf:
            when = math.ceil(when / _TICK_SECONDS) * _TICK_SECONDS
        self._alarms.set(call, when)

    def _stop_waiting(self, call: Call) -> None:
        assert call.wait
        for topic in set(call.wait.topics):
            enlist(self._listeners, topic, call, -1)
        self._alarms.cancel(call)
        call.wait = None
