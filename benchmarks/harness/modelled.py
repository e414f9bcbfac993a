"""Runs the core against the modelled API server, as the server's loop would, and times the core.

This also runs on the sources of older revisions, so it imports only what they have too.
"""

import gc
import math
import time
from collections import deque
from contextlib import suppress
from operator import attrgetter

import msgspec

from gangline.formats.kinds import EVENT
from gangline.formats.sources import sources
from gangline.model.api import Change
from tests.faults.api_server import ApiServer, kind_of

try:
    from gangline.scheduler.core import Core
except ModuleNotFoundError:
    from gangline.control.core import Core

# What the server calls between steps, wherever a revision keeps it.
_READ_AHEAD = ("engine.read_ahead", "engine.view.tenants.read_ahead")
# A fixed tick, and not the CPU time used, so that a run can be replayed on any machine.
_TICK_SECONDS = 0.01


class _Log:
    def info(self, event, **fields):
        pass

    def warning(self, event, **fields):
        raise AssertionError(f"{event}: {fields}")

    def error(self, event, exc_info):
        raise exc_info


class Server(ApiServer):
    def restore(self, manifest):
        """Creates an object, but with the UID and creation time that it states."""
        meta = {"uid": f"uid-{self.version + 1}", "creationTimestamp": self._stamp()}
        new = manifest | {"metadata": meta | manifest["metadata"]}
        return self._store(kind_of(manifest), None, new)


class Loop:
    """`server` holds the cluster. The core sees every change to it, its own writes included."""

    def __init__(self, manifests, policy, now):
        self.now = now
        self.server = Server(lambda: self.now)
        for manifest in manifests:
            self.server.restore(manifest)
        self.core = Core(sources({"gangline"}), policy, _Log())
        self.holds = {"step": [], "receive": [], "reply": []}  # CPU seconds of each call
        self.work = []  # what the engine counted in each step, in a revision that counts
        self._changes = deque()
        self._calls = deque()
        self._busy = True
        self._read_ahead = lambda: False
        for path in _READ_AHEAD:
            with suppress(AttributeError):
                self._read_ahead = attrgetter(path)(self.core)
                break

    def load(self):
        kinds = self.core.kinds
        for kind in kinds:
            for item in self.server.objects[kind].values():
                self.core.receive(kind, Change.PUT, msgspec.json.encode(item))
            self.core.receive(kind, Change.LIST_FINISHED, b"")
        self.server.observers.append(lambda *change: self._changes.append(change))
        self.settle(2)
        gc.collect()  # or what loading left would count against the first job
        self.take_holds()
        return self

    def take_holds(self):
        holds, self.holds = self.holds, {name: [] for name in self.holds}
        self.work = []
        return holds

    @property
    def idle(self):
        return not (self._busy or self._changes or self._calls)

    def next_alarm(self):
        return self.core.next_alarm()

    def turn(self):
        """The watches deliver, the core takes one step, and the requests in flight are answered."""
        while self._changes:
            kind, old, new = self._changes.popleft()
            change, body = Change.PUT if new else Change.DELETED, msgspec.json.encode(new or old)
            self._timed("receive", self.core.receive, kind, change, body)
        before = getattr(self.core.engine, "work", 0)
        self._timed("step", self._step)
        self.work.append(getattr(self.core.engine, "work", 0) - before)
        for _ in range(len(self._calls)):
            call = self._calls.popleft()
            self._timed("reply", self._answer, call, self.server.send(call.request))
        self.server.objects[EVENT].clear()

    def advance(self, until=math.inf):
        """Moves the clock by a tick, or when idle to the sooner of the next alarm and `until`."""
        wake = min(self.next_alarm(), until) if self.idle else 0
        self.now = max(self.now + _TICK_SECONDS, wake)

    def settle(self, seconds=0.0):
        """Runs for this long, and then until the core is idle."""
        until = self.now + seconds
        self.turn()
        while not self.idle or self.now < until:
            self.advance(until)
            self.turn()

    def _timed(self, name, work, *arguments):
        # While a CPU timer is set, Linux gives the process's time only to the nearest tick.
        began = time.thread_time()
        try:
            work(*arguments)
        finally:
            self.holds[name].append(time.thread_time() - began)

    def _step(self):
        core = self.core
        core.tasks.advance(self.now)
        stepped = core.step(self.now)
        while call := core.tasks.take():
            self._calls.append(call)
        reading = core.engine.changed or self._read_ahead()
        self._busy = bool(stepped or reading or self._calls)
        core.next_alarm()

    def _answer(self, call, reply):
        self.core.tasks.answer(call, reply)
        if call := self.core.tasks.take():
            self._calls.append(call)
