"""Runs the controllers: one pass at a time for each object, with a retry of its own.

After a pass, its object is not looked at again until the watches have shown what it wrote. So a
reconciler never takes its own write for a missing one, and the cache holds only what was watched.
"""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field

import structlog
from msgspec import Raw

from gangline.control import job_writes
from gangline.control.job_writes import Act
from gangline.controllers import world
from gangline.controllers.catalog import Controller
from gangline.controllers.world import Settings, Topic, View, World
from gangline.controllers.writes import Create, Delete, Note, Outcome, Write
from gangline.formats.wire import Meta
from gangline.model.api import Change, Kind, Lane, Reply, Request
from gangline.model.errors import InvalidError

log = structlog.get_logger()

Task = Generator[Request, Reply, None]
# The controller's name, and the object's kind and key.
_Id = tuple[str, Kind, str]

_FIRST_RETRY, _LAST_RETRY = 0.25, 30.0
# A write is never shown if a relist skips over its whole life.
_ECHO_PATIENCE = 10.0
_PASSES_PER_TURN = 16
_IN_FLIGHT_PER_OBJECT = 16


@dataclass(slots=True)
class _Item:
    topics: set[Topic] = field(default_factory=set)
    busy: bool = False
    stale: bool = False
    unseen: dict[Kind, int] = field(default_factory=dict)
    unseen_until: float = 0.0
    alarm: float | None = None
    pause: float = 0.0
    complaint: Note | None = None


@dataclass(slots=True)
class _Pass:
    id: _Id
    item: _Item
    meta: Meta
    writes: deque[Write]
    senders: int = 0
    last: tuple[type, Kind] | None = None
    failed: bool = False


class Runner:
    def __init__(self, controllers: Mapping[str, Controller], settings: Settings) -> None:
        self.controllers = controllers
        self.kinds = tuple(dict.fromkeys(k for each in controllers.values() for k in each.watches))
        self.world = World()
        self.counts: Counter[str] = Counter()
        self._settings = settings
        self._now = 0.0
        self._items: dict[_Id, _Item] = {}
        self._readers: dict[Topic, dict[_Id, None]] = {}
        self._due: dict[_Id, None] = {}
        self._tasks: list[tuple[Lane, Task]] = []
        # For each kind that is being listed, the keys that the list has yet to confirm.
        self._unlisted: dict[Kind, set[str]] = {kind: set() for kind in self.kinds}
        self._seen: dict[Kind, int] = dict.fromkeys(self.kinds, 0)
        self._order = itertools.count()
        self._awaited: defaultdict[Kind, list[tuple[int, int, _Id]]] = defaultdict(list)
        self._alarms: list[tuple[float, int, _Id]] = []

    def observe(self, kind: Kind, change: Change, body: Raw) -> None:
        if kind not in self._seen:
            return
        if change is Change.LIST_STARTED:
            self._unlisted[kind], self._seen[kind] = set(self.world.all(kind)), 0
        elif change is Change.LIST_FINISHED:
            for key in sorted(self._unlisted.pop(kind, ())):
                self._store(kind, key, None)
        else:
            self._apply(kind, change, body)

    def advance(self, now: float) -> list[tuple[Lane, Task]]:
        """Reconcile some of what is due. Returns the tasks that the caller must now run."""
        self._now = now
        if not self._unlisted:
            while self._alarms and self._alarms[0][0] <= now:
                at, _, id_ = heapq.heappop(self._alarms)
                if (item := self._items.get(id_)) and item.alarm == at:
                    item.alarm, self._due[id_] = None, None
            for id_ in list(itertools.islice(self._due, _PASSES_PER_TURN)):
                del self._due[id_]
                self._look_at(id_)
        tasks, self._tasks = self._tasks, []
        return tasks

    @property
    def next_at(self) -> float | None:
        """When `advance` is needed, if no change or reply comes first."""
        if self._tasks or (self._due and not self._unlisted):
            return self._now
        return self._alarms[0][0] if self._alarms and not self._unlisted else None

    def _apply(self, kind: Kind, change: Change, body: Raw) -> None:
        try:
            meta, kept = world.decode(kind, body, self._settings)
        except InvalidError as error:
            log.warning("controllers cannot read an object", kind=str(kind), error=str(error))
            return
        if kind in self._unlisted:
            self._unlisted[kind].discard(meta.key)
        self._store(kind, meta.key, kept if change is Change.PUT else None)
        seen = self._seen[kind] = max(self._seen[kind], job_writes.version_of(meta))
        awaited = self._awaited[kind]
        while awaited and awaited[0][0] <= seen:
            self._due[heapq.heappop(awaited)[2]] = None

    def _store(self, kind: Kind, key: str, kept: object) -> None:
        touched = self.world.set(kind, key, kept)
        for topic in touched:
            self._due |= self._readers.get(topic, {})
        if touched:
            for name, controller in self.controllers.items():
                if kept is None and (name, kind, key) not in self._items:
                    # A standby never looks, and must not collect every key that there ever was.
                    self._due.pop((name, kind, key), None)
                elif kind in controller.reconcilers:
                    self._due[name, kind, key] = None

    def _look_at(self, id_: _Id) -> None:
        name, kind, key = id_
        item = self._items.setdefault(id_, _Item())
        if item.busy:
            item.stale = True
            return
        if self._awaits_echo(id_, item):
            return
        view, stored = View(self.world, self._settings), self.world.all(kind).get(key)
        alarm, item.alarm = item.alarm, None
        if stored is not None:
            try:
                outcome = self.controllers[name].reconcilers[kind](stored, view, self._now)
            except Exception:
                log.exception("a controller failed on one object", controller=name, object=key)
                outcome = Outcome(again_at=self._now + _LAST_RETRY)
            if outcome.again_at == alarm:
                item.alarm = alarm
            self._set_alarm(id_, item, outcome.again_at)
            if outcome.writes:
                item.busy = True
                self._proceed(_Pass(id_, item, stored.metadata, deque(outcome.writes)))
        self._subscribe(id_, item, view.topics)
        if not (item.busy or item.topics or item.alarm):
            del self._items[id_]

    def _awaits_echo(self, id_: _Id, item: _Item) -> bool:
        for kind, version in item.unseen.items():
            if version > self._seen[kind] and self._now < item.unseen_until:
                heapq.heappush(self._awaited[kind], (version, next(self._order), id_))
                self._set_alarm(id_, item, item.unseen_until)
                return True
        item.unseen.clear()
        return False

    def _subscribe(self, id_: _Id, item: _Item, topics: set[Topic]) -> None:
        for topic in item.topics - topics:
            del self._readers[topic][id_]
            if not self._readers[topic]:
                del self._readers[topic]
        for topic in topics - item.topics:
            self._readers.setdefault(topic, {})[id_] = None
        item.topics = topics

    def _set_alarm(self, id_: _Id, item: _Item, at: float | None) -> None:
        if at is not None and (item.alarm is None or at < item.alarm):
            item.alarm = at
            heapq.heappush(self._alarms, (at, next(self._order), id_))

    def _retry(self, id_: _Id, item: _Item) -> None:
        item.pause = min(max(2 * item.pause, _FIRST_RETRY), _LAST_RETRY)
        self._set_alarm(id_, item, self._now + item.pause)

    def _proceed(self, run: _Pass) -> None:
        """Start the next writes of a pass, or end it."""
        writes, item = run.writes, run.item
        while writes and not run.failed and isinstance(writes[0], Note):
            self._tell(run, writes[0])
            writes.popleft()
        if writes and not run.failed:
            batch = _next_batch(run)
            run.senders = min(len(batch), _IN_FLIGHT_PER_OBJECT)
            self._tasks += [(Lane.OBJECT, self._send(run, batch)) for _ in range(run.senders)]
            return
        if run.failed:
            self._retry(run.id, item)
        else:
            item.pause, item.complaint = 0.0, None
        if item.stale:
            self._due[run.id] = None
        item.busy = item.stale = False
        item.unseen_until = self._now + _ECHO_PATIENCE

    def _send(self, run: _Pass, batch: deque[Act]) -> Task:
        item = run.item
        while batch and not run.failed:
            act = batch.popleft()
            result = yield from job_writes.carry_out(act)
            if result.version:
                item.unseen[act.kind] = max(item.unseen.get(act.kind, 0), result.version)
            if result.note and result.note != item.complaint and not run.failed:
                item.complaint = result.note
                log.warning(result.note.message, controller=run.id[0], object=run.meta.key)
                self._tell(run, result.note)
            run.failed |= not result.ok
        run.senders -= 1
        if not run.senders:
            self._proceed(run)

    def _tell(self, run: _Pass, note: Note) -> None:
        def send(request: Request) -> Task:
            yield request

        name, kind, _ = run.id
        if note.counter:
            self.counts[note.counter] += 1
        event = job_writes.announce(note, kind, run.meta, self.controllers[name].source, self._now)
        self._tasks.append((Lane.EVENT, send(event)))


def _next_batch(run: _Pass) -> deque[Act]:
    """Like writes go together, but only once one has passed: a quota would refuse them all."""
    batch: deque[Act] = deque()
    while run.writes and not isinstance(act := run.writes[0], Note):
        proven = isinstance(act, Create | Delete) and run.last == (type(act), act.kind)
        if batch and not proven:
            break
        batch.append(act)
        run.writes.popleft()
        run.last = (type(act), act.kind)
        if not proven:
            break
    return batch
