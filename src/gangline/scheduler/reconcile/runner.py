"""Runs the controllers: one pass at a time for each object, with a retry of its own.

After a pass, its object is not looked at again until the watches have seen what it wrote. So a
reconciler never takes its own write for a missing one, and the cache holds only what was watched.
"""

import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Raw

from gangline.controllers import cache
from gangline.controllers.cache import ControllerCache, Settings, Topic, View
from gangline.controllers.catalog import Controller
from gangline.controllers.writes import (
    Confirm,
    Create,
    Delete,
    Ensure,
    Note,
    Optional,
    Outcome,
    Single,
    Write,
    singly,
)
from gangline.engine import PodInfo
from gangline.formats import kinds
from gangline.formats.wire import Meta
from gangline.model.api import Change, Kind, Lane
from gangline.model.containers import Timers, enlist
from gangline.model.errors import InvalidError
from gangline.scheduler.context import Context
from gangline.scheduler.reconcile import precautions, requests
from gangline.scheduler.reconcile.requests import Result
from gangline.scheduler.tasks import Task, Together

# The controller's name, and the object's kind and key.
_Id = tuple[str, Kind, str]

_FIRST_RETRY, _LAST_RETRY = 0.25, 30.0
# A write is never observed if a relist skips over its whole life.
_ECHO_PATIENCE = 10.0
_FORBIDDEN_SECONDS = 60.0  # an optional write is not tried again for this long
_PASSES_PER_STEP = 16
_BATCH = 32
# A pass reads all of a job's pods, and each of them asks for a pass whenever it changes. So the
# passes over a large job are spaced by its size.
_FEW_OBJECTS, _SECONDS_PER_OBJECT = 200, 0.001


@dataclass(slots=True)
class _Item:
    topics: set[Topic] = field(default_factory=set)
    busy: bool = False
    stale: bool = False
    lost_dependent: bool = False  # since a live read last found the object
    unseen: dict[Kind, int] = field(default_factory=dict)
    unseen_until: float = 0.0
    alarm: float | None = None
    rests_until: float = 0.0
    pause: float = 0.0
    complaint: Note | None = None


class Runner:
    """The runner reconciles each object that has changed, and sends the resulting writes."""

    def __init__(
        self, context: Context, controllers: Mapping[str, Controller], settings: Settings
    ) -> None:
        self.controllers = controllers
        self.kinds = tuple(dict.fromkeys(k for each in controllers.values() for k in each.watches))
        self.cache = ControllerCache()
        self.counts: Counter[str] = Counter()
        self._context, self._settings = context, settings
        self._items: dict[_Id, _Item] = {}
        self._readers: dict[Topic, dict[_Id, None]] = {}
        self._due: OrderedDict[_Id, None] = OrderedDict()
        # For each kind that is being listed, the keys that the list has yet to confirm.
        self._unlisted: dict[Kind, set[str]] = {kind: set() for kind in self.kinds}
        self._seen: dict[Kind, int] = dict.fromkeys(self.kinds, 0)
        # Each key holds its own deadline: a resourceVersion, or a time that `_Item.alarm` confirms.
        self._awaited = defaultdict[Kind, Timers[tuple[_Id, int]]](Timers)
        self._alarms = Timers[tuple[_Id, float]]()
        self._forbidden_until: dict[str, float] = {}  # by what an optional write is for
        self.unloaded = set(self.kinds)
        context.before_eviction.append(self._precautions)

    def receive(self, kind: Kind, change: Change, body: Raw | bytes) -> None:
        if kind not in self._seen:
            return
        if change is Change.LIST_STARTED:
            self._unlisted[kind], self._seen[kind] = set(self.cache.all(kind)), 0
        elif change is Change.LIST_FINISHED:
            self.unloaded.discard(kind)
            for key in sorted(self._unlisted.pop(kind, ())):
                self._store(kind, key, None)
        else:
            self._apply(kind, change, body)

    def step(self, now: float) -> None:
        """Reconcile some of what is due. Only the leader calls this."""
        if self._unlisted:
            return
        for id_, at in self._alarms.due(now):
            if (item := self._items.get(id_)) and item.alarm == at:
                item.alarm, self._due[id_] = None, None
        for _ in range(min(len(self._due), _PASSES_PER_STEP)):
            self._look_at(self._due.popitem(last=False)[0], now)

    def next_alarm(self) -> float:
        """When `step` is needed, if no change or reply comes first."""
        if self._unlisted:
            return math.inf
        return 0.0 if self._due else self._alarms.earliest()

    def _precautions(self, victims: Iterable[PodInfo]) -> list[Task[None]]:
        """There is one for each job of ours that loses pods, and none for any other."""
        view, pods = View(self.cache, self._settings), self.cache.all(kinds.POD)
        found = {
            (precaution.kind, precaution.key): precaution
            for info in victims
            if (pod := pods.get(info.pod.key))
            for controller in self.controllers.values()
            if (precaution := controller.before_eviction(pod, view))
        }
        return [precautions.take(each, self._context, self._settings) for each in found.values()]

    def _apply(self, kind: Kind, change: Change, body: Raw | bytes) -> None:
        try:
            meta, kept = cache.decode(kind, body, self._settings)
        except InvalidError as error:
            self._context.log.warning(
                "controllers cannot read an object", kind=str(kind), error=str(error)
            )
            return
        if kind in self._unlisted:
            self._unlisted[kind].discard(meta.key)
        self._store(kind, meta.key, kept if change is Change.PUT else None)
        seen = self._seen[kind] = max(self._seen[kind], requests.version_of(meta))
        for id_, _ in self._awaited[kind].due(seen):
            self._due[id_] = None

    def _store(self, kind: Kind, key: str, kept: object) -> None:
        touched = self.cache.set(kind, key, kept)
        for topic in touched:
            readers = self._readers.get(topic, {})
            self._due |= readers
            if kept is None and topic[1] == "owner":
                for id_ in readers:
                    self._items[id_].lost_dependent = True
        if touched:
            for name, controller in self.controllers.items():
                if kept is None and (name, kind, key) not in self._items:
                    # A standby never looks, and must not collect every key that there ever was.
                    self._due.pop((name, kind, key), None)
                elif kind in controller.reconcilers:
                    self._due[name, kind, key] = None

    def _look_at(self, id_: _Id, now: float) -> None:
        name, kind, key = id_
        item = self._items.setdefault(id_, _Item())
        if item.busy:
            item.stale = True
            return
        if self._awaits_echo(id_, item, now):
            return
        if now < item.rests_until:
            self._set_alarm(id_, item, item.rests_until)
            return
        view, stored = View(self.cache, self._settings), self.cache.all(kind).get(key)
        alarm, item.alarm = item.alarm, None
        if stored is not None:
            try:
                outcome = self.controllers[name].reconcilers[kind](stored, view, now)
            except Exception as error:
                error.add_note(f"while reconciling {kind.name} {key}")
                self._context.failed(error)
                outcome = Outcome(again_at=now + _LAST_RETRY)
            if view.read > _FEW_OBJECTS:
                item.rests_until = now + _SECONDS_PER_OBJECT * view.read
            if outcome.again_at == alarm:
                item.alarm = alarm
            self._set_alarm(id_, item, outcome.again_at)
            if outcome.writes:
                item.busy = True
                task = self._carry_out(id_, item, stored.metadata, outcome.writes)
                self._context.tasks.start(task, Lane.OBJECT)
        self._subscribe(id_, item, view.topics)
        if not (item.busy or item.topics or item.alarm):
            del self._items[id_]

    def _awaits_echo(self, id_: _Id, item: _Item, now: float) -> bool:
        for kind, version in item.unseen.items():
            if version > self._seen[kind] and now < item.unseen_until:
                self._awaited[kind].set((id_, version), version)
                self._set_alarm(id_, item, item.unseen_until)
                return True
        item.unseen.clear()
        return False

    def _subscribe(self, id_: _Id, item: _Item, topics: set[Topic]) -> None:
        for topic in item.topics ^ topics:
            enlist(self._readers, topic, id_, 1 if topic in topics else -1)
        item.topics = topics

    def _set_alarm(self, id_: _Id, item: _Item, at: float | None) -> None:
        if at is not None and (item.alarm is None or at < item.alarm):
            item.alarm = at
            self._alarms.set((id_, at), at)

    def _carry_out(self, id_: _Id, item: _Item, meta: Meta, writes: list[Write]) -> Task[None]:
        done = False
        try:
            for batch in _batches(writes):
                if not (yield from self._send(id_[1], item, meta, batch)):
                    return
            done = True
        finally:
            now = self._context.tasks.now
            if done:
                item.pause, item.complaint = 0.0, None
            else:
                item.pause = min(max(2 * item.pause, _FIRST_RETRY), _LAST_RETRY)
                self._set_alarm(id_, item, now + item.pause)
            if item.stale:
                self._due[id_] = None
            item.busy = item.stale = False
            item.unseen_until = now + _ECHO_PATIENCE

    def _send(self, kind: Kind, item: _Item, meta: Meta, batch: list[Single]) -> Task[bool]:
        if isinstance(batch[0], Note):
            self._tell(kind, meta, batch[0])
            return True
        if item.lost_dependent and isinstance(batch[0], Create | Ensure):
            # The garbage collector may know of the owner's deletion before our watch does. It
            # would delete each replacement too, and meanwhile those pods could evict others.
            item.lost_dependent = False
            if (yield from requests.is_gone(kind, meta)):
                item.lost_dependent = True
                return False
        if isinstance(batch[0], Optional):
            return (yield from self._try(item, batch[0]))
        acts = [act for act in batch if not isinstance(act, Note | Optional)]
        results = yield Together([requests.carry_out(act) for act in acts])
        failures = [result for result in results if isinstance(result, Exception) or not result.ok]
        written = acts[0].kind
        if version := max((r.version for r in results if isinstance(r, Result)), default=0):
            item.unseen[written] = max(item.unseen.get(written, 0), version)
        note = next((f.note for f in failures if isinstance(f, Result) and f.note), None)
        if note and note != item.complaint:
            item.complaint = note
            self._context.log.warning("write refused", object=meta.key, error=note.message)
            self._tell(kind, meta, note)
        return not failures

    def _try(self, item: _Item, optional: Optional) -> Task[bool]:
        purpose, kind = optional.otherwise, optional.write.kind
        if self._context.tasks.now < self._forbidden_until.get(purpose, 0.0):
            return True
        result = yield from requests.carry_out(optional.write)
        item.unseen[kind] = max(item.unseen.get(kind, 0), result.version)
        if result.note and purpose not in self._forbidden_until:
            self._context.log.warning(purpose, error=result.note.message)
            self._forbidden_until[purpose] = 0.0
        if result.forbidden:
            self._forbidden_until[purpose] = self._context.tasks.now + _FORBIDDEN_SECONDS
        return result.ok or result.note is not None

    def _tell(self, kind: Kind, meta: Meta, note: Note) -> None:
        if note.counter:
            self.counts[note.counter] += 1
        self._context.event(kind, meta.key, meta.uid, note.reason, note.message, note.warning)


def _batches(writes: list[Write]) -> Iterator[list[Single]]:
    """Like writes go together, but only after one has passed: a quota would refuse them all."""

    def likeness(write: Single) -> object:
        return (
            (type(write), write.kind) if isinstance(write, Create | Delete | Confirm) else object()
        )

    for _, alike in itertools.groupby(singly(writes), likeness):
        yield [next(alike)]
        while batch := list(itertools.islice(alike, _BATCH)):
            yield batch
