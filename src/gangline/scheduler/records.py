"""Keeps the objects in which the scheduler records what a new leader could not work out."""

from collections.abc import Mapping

from gangline.model import api
from gangline.model.api import Json, Kind, Lane, Reply
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, backoff


class Records:
    """This makes the objects of one of our own kinds match what the caller wants.

    The kind's `Source.observed` must return an object's spec in the form that the caller gives.
    """

    def __init__(self, context: Context, kind: Kind, lost: str) -> None:
        """`lost` says what users go without if the objects cannot be written."""
        self._context, self._kind, self._lost = context, kind, lost
        self._wanted: dict[str, Json] = {}
        self._busy: set[str] = set()
        self._warned = False

    def keep(self, specs: Mapping[str, Json]) -> None:
        """These objects are to exist, by name, and no others."""
        for name in {**self._context.store.caches[self._kind].cached, **self._wanted, **specs}:
            self.put(name, specs.get(name))

    def put(self, name: str, spec: Json | None) -> None:
        """None deletes the object."""
        if spec is None:
            self._wanted.pop(name, None)
        else:
            self._wanted[name] = spec
        if name not in self._busy and not self._matches(name):
            self._busy.add(name)
            self._context.tasks.start(self._sync(name), Lane.OBJECT)

    def follow(self, kind: Kind, name: str) -> None:
        """This is a watcher. It undoes others' edits, and creations that land after their time."""
        if kind is self._kind:
            self.put(name, self._wanted.get(name))

    def is_writing(self, name: str) -> bool:
        return name in self._busy

    def _matches(self, name: str) -> bool:
        cached, spec = self._context.store.cached(self._kind, name), self._wanted.get(name)
        return cached is None if spec is None else bool(cached and cached.observed == spec)

    def _sync(self, name: str) -> Task[None]:
        store, kind, pauses = self._context.store, self._kind, backoff(0.2, 30.0)
        try:
            while not self._matches(name):
                existed, spec = store.cached(kind, name), self._wanted.get(name)
                reply = yield from self._write(name, spec)
                # After a deletion it looks again, as a late creation may have landed meanwhile.
                if reply.ok and spec is not None and self._wanted.get(name) is spec:
                    return
                if reply.status == 409 or (reply.status == 404 and existed):
                    yield from store.reread(kind, name)
                elif not (reply.ok or reply.transient):
                    self._warn(reply)
                    if not existed:  # else an outdated record would mislead the next leader
                        return
                if not reply.ok:
                    yield self._context.tasks.sleep(next(pauses))
        finally:
            self._busy.discard(name)

    def _write(self, name: str, spec: Json | None) -> Task[Reply]:
        store, kind = self._context.store, self._kind
        cached, path = store.cached(kind, name), kind.path("", name)
        if cached and spec is None:
            deleted: Reply = yield api.delete(path, cached.uid)
            if deleted.ok:
                store.forget(kind, name, cached.uid)
            return deleted
        meta = {"name": name} | ({"resourceVersion": str(cached.version)} if cached else {})
        body = kind.typed(metadata=meta, spec=spec)
        reply: Reply = yield api.put(path, body) if cached else api.post(kind.path(), body)
        if reply.ok:
            store.observe(kind, reply.body)
        return reply

    def _warn(self, reply: Reply) -> None:
        if not self._warned:
            self._warned = True
            self._context.log.warning(
                f"cannot write {self._kind}, so {self._lost}; "
                "apply the CRDs and roles that `gangline manifests` prints",
                error=reply.message,
            )
