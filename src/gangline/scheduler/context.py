"""What every part of the control loop works with."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from gangline.engine import Decision, Engine, PodInfo
from gangline.formats import kinds, wire
from gangline.formats.sources import Source
from gangline.model import api
from gangline.model.api import Kind, Lane
from gangline.model.errors import InvalidError
from gangline.scheduler.store import Store
from gangline.scheduler.tasks import Task, Tasks

_EVENT_BACKLOG = 50_000
_EVENT_MESSAGE = 1024


class Log(Protocol):
    def info(self, event: str, **fields: Any) -> Any: ...
    def warning(self, event: str, **fields: Any) -> Any: ...
    def error(self, event: str, **fields: Any) -> Any: ...


class Context:
    """The context holds the engine, store, tasks and log that the scheduler's parts share."""

    def __init__(self, engine: Engine, sources: Iterable[Source], log: Log) -> None:
        self.engine, self.ledger, self.log = engine, engine.ledger, log
        self.tasks = Tasks(self.failed)
        self.store = Store(engine, sources, self._changed, self._malformed, self.failed)
        self.counts: Counter[str] = Counter()
        self.watchers: list[Callable[[Kind, str], None]] = []
        # Each is called with a victim, its decision and why, once the API server has accepted that.
        self.evicted: list[Callable[[PodInfo, Decision, str], None]] = []
        # Each gives the tasks that must end before these pods are evicted.
        self.before_eviction: list[Callable[[Iterable[PodInfo]], Iterable[Task[None]]]] = []
        self.preparing: set[PodInfo] = set()  # booked, but their Bindings wait for bind steps
        self._events = 0

    def failed(self, error: Exception) -> None:
        self.counts["internal_errors"] += 1
        self.log.error("internal error", exc_info=error)

    def exists(self, info: PodInfo) -> bool:
        return self.ledger.pods.get(info.pod.uid) is info

    def pod(self, key: str) -> PodInfo | None:
        cached = self.store.cached(kinds.POD, key)
        return self.ledger.pods.get(cached.uid) if cached else None

    def pod_event(self, info: PodInfo, reason: str, message: str, warning: bool = False) -> None:
        self.event(kinds.POD, info.pod.key, info.pod.uid, reason, message, warning)

    def event(
        self, kind: Kind, key: str, uid: str, reason: str, message: str, warning: bool = False
    ) -> None:
        """Events are the only writes that may be dropped."""
        if self.tasks.queued(Lane.EVENT) >= _EVENT_BACKLOG:
            self.counts["events_dropped"] += 1
        else:
            task = self._record(kind, key, uid, reason, message, warning, self.tasks.now)
            self.tasks.start(task, Lane.EVENT)

    def _record(
        self, kind: Kind, key: str, uid: str, reason: str, message: str, warning: bool, at: float
    ) -> Task[None]:
        namespace, _, name = key.rpartition("/")
        self._events += 1
        when = wire.timestamp(at or self.tasks.now)
        body = {
            "metadata": {
                "name": f"{name[:200].rstrip('.-')}.{int(self.tasks.now * 1e6):x}{self._events:x}"
            },
            "involvedObject": kind.typed(name=name, uid=uid, namespace=namespace),
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:_EVENT_MESSAGE],
            "source": {"component": "gangline"},
            "firstTimestamp": when,
            "lastTimestamp": when,
            "count": 1,
        }
        request = api.post(kinds.EVENT.path(namespace or "default"), body)
        reply = yield request
        if reply.transient:
            yield self.tasks.sleep(5)
            reply = yield request
        if not reply.ok and reply.status != 409:
            self.counts["events_dropped"] += 1

    def _changed(self, kind: Kind, key: str) -> None:
        """A task can wait for an object to change, by the topic (kind, key)."""
        self.tasks.signal((kind, key))
        for watcher in self.watchers:
            try:
                watcher(kind, key)
            except Exception as error:
                self.failed(error)

    def _malformed(self, kind: Kind, meta: wire.Meta, error: InvalidError) -> None:
        self.counts["malformed_objects"] += 1
        self.log.warning("set aside", kind=str(kind), name=meta.key, error=str(error))
        self.event(kind, meta.key, meta.uid, "Malformed", str(error), warning=True)
