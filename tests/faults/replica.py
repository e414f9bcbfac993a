"""One scheduler process: a real Core, driven as the asyncio shell drives it."""

import math
from collections import deque

import msgspec

from gangline.control.core import Core
from gangline.formats.sources import sources
from gangline.model.api import Change
from tests.faults.objects import key_of, uid_of, version_of

_MOST_STEPS = 20_000


class Log:
    """An error in the product's log fails the run."""

    def __init__(self):
        self.lines = []

    def info(self, event, **fields):
        self.lines.append((event, fields))

    warning = info

    def error(self, event, exc_info=None, **fields):
        raise AssertionError(f"the scheduler logged an error: {event} {fields}") from exc_info


class Watch:
    """A list and then a watch of one kind. Its changes come in order, but may come late."""

    def __init__(self, replica, kind):
        self._replica, self._world, self._kind = replica, replica.world, kind
        self.seen = {}
        self.loaded = False
        self.version = math.inf  # all up to this has been delivered; a first list has it all
        self.stalled_until = 0.0
        self._pending = deque()  # each change's time, type, object and version
        self._unlisted = {}
        self._ringing = False

    @property
    def idle(self):
        return self.loaded and not self._pending

    def relist(self):
        """Drop the changes that are on their way, and list afresh."""
        server = self._world.server
        self.version = min(self.version, 0 if self.loaded or self._pending else server.version)
        self._pending.clear()
        self._queue(Change.LIST_STARTED)
        for _, item in sorted(server.objects[self._kind].items()):
            self._queue(Change.PUT, item)
        self._queue(Change.LIST_FINISHED, version=server.version)

    def changed(self, old, new):
        if self.version < math.inf:
            item = new or old
            self._queue(Change.PUT if new else Change.DELETED, item, version_of(item))

    def answered(self, item):
        """A reply may show an object before its watch does."""
        known = self.seen.get(key_of(item))
        if known and version_of(item) > version_of(known):
            self.seen[key_of(item)] = item

    def _queue(self, change, item=None, version=0):
        due = self._world.now + self._world.network.lag(self._kind)
        self._pending.append((due, change, item, version))
        if not self._ringing:
            self._ringing = True
            self._world.at(due, self._deliver)

    def _deliver(self):
        pending, now = self._pending, self._world.now
        if not self._replica.alive:
            return
        while pending and max(pending[0][0], self.stalled_until, self._replica.paused_until) <= now:
            _, change, item, version = pending.popleft()
            self._note(change, item)
            self.version = max(self.version, version)
            self._replica.receive(self._kind, change, msgspec.json.encode(item) if item else b"")
        self._ringing = bool(pending)
        if pending:
            due = max(pending[0][0], self.stalled_until, self._replica.paused_until)
            self._world.at(due, self._deliver)

    def _note(self, change, item):
        if change is Change.LIST_STARTED:
            self._unlisted = dict(self.seen)
        elif change is Change.LIST_FINISHED:
            self.loaded = True
            for key, old in self._unlisted.items():
                if self.seen.get(key) is old:
                    del self.seen[key]
        else:
            key = key_of(item)
            known = self.seen.get(key)
            self._unlisted.pop(key, None)
            if change is Change.DELETED:
                if known and uid_of(known) == uid_of(item):
                    del self.seen[key]
            elif known is None or version_of(item) >= version_of(known):
                self.seen[key] = item


class Replica:
    def __init__(self, world):
        self.world, self.log = world, Log()
        self.core = Core(sources({"gangline"}), world.policy, self.log)
        self.watches = {kind: Watch(self, kind) for kind in self.core.kinds}
        self.alive = True
        self.paused_until = 0.0
        self.lease_until = math.inf
        self.leading = False
        self.in_flight = 0
        self._catch_up_to = math.inf
        self._soon = False
        self._alarm = math.inf
        self._decide, self.core.engine.decide = self.core.engine.decide, self._reported_decision
        for kind, watch in self.watches.items():
            world.after(world.network.lag(kind), watch.relist)

    def view(self):
        """Every object as this process has been shown it."""
        return {kind: dict(watch.seen) for kind, watch in self.watches.items()}

    def lead(self):
        """Begin once every change made so far has been seen."""
        self._catch_up_to = self.world.server.version
        self.kick()

    def receive(self, kind, change, body):
        self.core.receive(kind, change, body)
        self.kick()

    def kick(self):
        if not self._soon and self._catch_up_to < math.inf:
            self._soon = True
            self.world.at(self.paused_until, self._pump)

    def _reported_decision(self, now):
        outcome = self._decide(now)
        if outcome and (outcome.placed or outcome.victims):
            for observe in self.world.on_decision:
                observe(self, outcome)
        return outcome

    def _pump(self):
        self._soon = False
        core, world = self.core, self.world
        if world.now < self.paused_until:
            return self.kick()
        # The shell also waits for the first lists. Here the core's own barrier has to hold.
        self.leading = self.leading or all(
            watch.idle or watch.version >= self._catch_up_to for watch in self.watches.values()
        )
        if not (self.alive and self.leading):
            return None
        core.tasks.advance(world.now)
        steps = world.network.slice() or _MOST_STEPS
        if all(core.step(world.now) for _ in range(steps)):
            assert steps < _MOST_STEPS, "the scheduler decides without end"
            self.kick()
        while world.now < self.lease_until and (call := core.tasks.take()):
            self.in_flight += 1
            world.network.send(self, call.request, lambda r, call=call: self._answer(call, r))
        core.binder.waits.clear()
        if core.engine.changed and not core.missing():
            self.kick()
        if (alarm := core.next_alarm()) < self._alarm:
            self._alarm = alarm
            world.at(max(alarm, world.now + 0.001), lambda: self._ring(alarm))
        return None

    def _ring(self, alarm):
        if alarm == self._alarm:
            self._alarm = math.inf
            self.kick()

    def _answer(self, call, reply):
        if self.world.now < self.paused_until:
            self.world.at(self.paused_until, lambda: self._answer(call, reply))
        elif self.alive:
            self.in_flight -= 1
            self.world.network.show(self, call.request, reply)
            self.core.tasks.now = self.world.now
            self.core.tasks.answer(call, reply)
            self.kick()
