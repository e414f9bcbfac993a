"""One scheduler process: a real Core, driven as the asyncio shell drives it."""

import math
from collections import deque
from typing import NamedTuple

import msgspec

from gangline.controllers import catalog
from gangline.controllers.cache import KeyPair, Settings
from gangline.engine.ledger.records import State
from gangline.formats import kinds, marks
from gangline.formats.sources import sources
from gangline.model.api import Change
from gangline.scheduler.core import Core
from gangline.scheduler.reconcile.runner import Runner
from tests.faults.gangs import SCHEDULER_NAMES
from tests.faults.objects import key_of, uid_of, version_of
from tests.faults.patches import merge
from tests.support.build import GPU

_MOST_STEPS = 5000


class Spare(NamedTuple):
    node: str
    queue: str
    gpus: int  # that the queue pays, in thousandths


class Decision(NamedTuple):
    """What a scheduler means to do about one job, as plain data. Pods are named by key."""

    replica: "Replica"
    view: dict  # by kind and key: what it had been shown, with its binds under way as done
    members: list
    placed: dict  # each pod's node
    victims: list
    leaving: list  # pods that were on their way out already
    alone: bool  # no room is held for any other job
    nominated: int  # how many of its pods room is held for
    purpose: str = "Preempted"  # why its victims go
    moves: dict | None = None  # the node where each victim's successor is to go
    spares: tuple = ()  # as they were before
    borrowed: bool = False
    paying: frozenset = frozenset()  # the queues that paid for any held room before


class Log:
    """An error in the product's log fails the run."""

    def __init__(self):
        self.lines = []

    def info(self, event, **fields):
        self.lines.append((event, fields))

    warning = info

    def error(self, event, exc_info=None, **fields):
        if isinstance(exc_info, AssertionError):  # a finding of the checker's, inside a decision
            raise exc_info
        raise AssertionError(f"the scheduler logged an error: {event} {exc_info!r}") from exc_info


class Watch:
    """A list and then a watch of one kind. Its changes come in order, but may come late."""

    def __init__(self, replica, kind):
        self._replica, self._world, self._kind = replica, replica.world, kind
        self.seen = {}
        self.loaded = False
        self.version = math.inf  # all up to this has been delivered; a first list has it all
        self.stalled_until = 0.0
        self._pending = deque()  # each change's time, type, object and version
        self._listed = set()
        self._ringing = False

    @property
    def idle(self):
        return self.loaded and not self._pending

    def relist(self):
        """Drop the changes that are on their way, and list afresh."""
        server = self._world.server
        self.version = min(self.version, 0 if self.loaded or self._pending else server.version)
        self._pending.clear()
        self._queue(Change.LIST_STARTED, {"metadata": {"resourceVersion": str(server.version)}})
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
        if version_of(item) > (version_of(known) if known else self.version):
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
            self._note(change, item, version)
            self.version = max(self.version, version)
            self._replica.receive(self._kind, change, msgspec.json.encode(item) if item else b"")
        self._ringing = bool(pending)
        if pending:
            due = max(pending[0][0], self.stalled_until, self._replica.paused_until)
            self._world.at(due, self._deliver)

    def _note(self, change, item, version):
        if change is Change.LIST_STARTED:
            self._listed = set()
        elif change is Change.LIST_FINISHED:
            self.loaded = True
            for key, old in list(self.seen.items()):
                if key not in self._listed and version_of(old) <= version:
                    del self.seen[key]
        else:
            key = key_of(item)
            known = self.seen.get(key)
            self._listed.add(key)
            if change is Change.DELETED:
                if known and uid_of(known) == uid_of(item):
                    del self.seen[key]
            elif known is None or version_of(item) >= version_of(known):
                self.seen[key] = item


class Replica:
    def __init__(self, world):
        self.world, self.log = world, Log()
        table = marks.keeping(world.policy.keys_read, sources(SCHEDULER_NAMES))
        self.core = Core(table, world.policy, self.log, world.limits)
        if world.controllers:
            settings = Settings(lambda _: KeyPair("a", "b"), SCHEDULER_NAMES, world.gang_scheduling)
            self.core.runner = Runner(self.core, catalog.named(world.controllers), settings)
        self.watches = {kind: Watch(self, kind) for kind in self.core.kinds}
        self.alive = True
        self.paused_until = 0.0
        self.lease_until = math.inf
        self.leading = False
        self._catch_up_to = math.inf
        self._soon = self._loaded = False
        self._alarm = math.inf
        self._decide, self.core.engine.decide = self.core.engine.decide, self._reported_decision
        self._step, self.core.engine._loop.step = self.core.engine._loop.step, self._turn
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

    def _turn(self, now):
        """Upkeep may have given up held room just before."""
        ledger = self.core.ledger
        self._before = {
            "spares": [Spare(e.pod.node, e.job.queue, e.charge.get(GPU, 0)) for e in ledger.spares],
            "paying": {e.job.queue for e in ledger.placeholders.values() if e.pod.held_for},
        }
        return self._step(now)

    def _reported_decision(self, now):
        self._before = {}
        outcome = self._decide(now)
        if outcome and (outcome.placed or outcome.victims):
            decision = self._describe(outcome)._replace(borrowed=outcome.borrowed, **self._before)
            for observe in self.world.on_decision:
                observe(decision)
        return outcome

    def _describe(self, outcome):
        ledger, view = self.core.ledger, self.view()
        pods, intents = view[kinds.POD], {state: {} for state in State}
        for info in ledger.pods.values():
            if info.booking:
                intents[info.booking.state][info.pod.key] = ledger.node_of(info)
        placed = {info.pod.key: ledger.node_of(info) for info in outcome.placed}
        for key, node in intents[State.ASSUMED].items():
            if key in pods and key not in placed:
                pods[key] = merge(pods[key], {"spec": {"nodeName": node}})
        members = [info.pod.key for info in outcome.job.pods.values()]
        victims = [info.pod.key for info in outcome.victims]
        leaving = [key for key in intents[State.RELEASING] if key not in victims]
        alone = intents[State.NOMINATED].keys() <= set(members)
        own = {outcome.job.identity, *(info.job.identity for info in outcome.moves)}
        alone &= all(info.pod.held_for in ("", *own) for info in ledger.placeholders.values())
        nominated = len(intents[State.NOMINATED].keys() & members)
        purpose = outcome.purpose.value
        moves = {e.pod.key: ledger.nodes.names[to.row] for e, to in outcome.moves.items()}
        return Decision(
            self, view, members, placed, victims, leaving, alone, nominated, purpose, moves
        )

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
            world.network.send(self, call.request, lambda r, call=call: self._answer(call, r))
        core.binder.waits.clear()
        self._loaded = self._loaded or not core.missing()
        if not self._loaded:
            return None
        if core.engine.changed:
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
            self.world.network.show(self, call.request, reply)
            self.core.tasks.now = self.world.now
            self.core.tasks.answer(call, reply)
            self.kick()
