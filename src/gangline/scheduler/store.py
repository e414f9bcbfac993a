"""Feeds the engine with watched objects, and with the replies to our own writes."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gangline.engine import Engine
from gangline.formats import wire
from gangline.formats.sources import Source
from gangline.formats.versions import upgraded_json
from gangline.model.api import Change, Kind, Listing, Reply, Request, get
from gangline.model.errors import InvalidError
from gangline.model.groups import ForbiddenGroups, Group
from gangline.model.pods import Pod
from gangline.model.workloads import Workload
from gangline.scheduler.tasks import Task
from gangline.scheduler.workloads.resolver import Resolver


class Cached(Struct, gc=False):
    uid: str
    version: int
    listing: int  # the last list that it was watched in or after
    observed: Any = None


class KindCache:
    """The store keeps one for each kind: its objects' versions, and how far its watch has got."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.served = source.kind  # in the version that the server gives
        self.forbidden = False
        self.cached: dict[str, Cached] = {}  # by namespace/name
        self.set_aside: set[str] = set()  # the keys of those that are malformed
        self.listing = 0
        self.loaded = False
        self.listed_at = 0  # the version of the last list, or 0 if it had none
        self.version = 0  # every change up to this one has been delivered
        self.watching = False


class Store:
    """The store decodes watched objects, tracks their versions and passes them to the engine."""

    def __init__(
        self,
        engine: Engine,
        sources: Iterable[Source],
        changed: Callable[[Kind, str], None],
        malformed: Callable[[Kind, wire.Meta, InvalidError], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self.caches = {source.kind: KindCache(source) for source in sources}
        self._engine, self._changed, self._malformed = engine, changed, malformed
        self._failed = failed
        self.resolver = Resolver(engine)  # every change goes through it

    def missing(self) -> list[Kind]:
        return [kind for kind, cache in self.caches.items() if not cache.loaded]

    def cached(self, kind: Kind, key: str) -> Cached | None:
        return self.caches[kind].cached.get(key)

    def served(self, kind: Kind) -> Kind:
        return self.caches[kind].served

    def routed(self, kind: Kind, request: Request) -> Request:
        """This sends a request about this kind to the version that is served."""
        served = self.served(kind)
        if served is kind:
            return request
        path = request.path.replace(f"/{kind.api_version}/", f"/{served.api_version}/", 1)
        return msgspec.structs.replace(request, path=path)

    def receive(self, kind: Kind, change: Change, body: Raw | bytes) -> bool:
        """This returns False for an object that a reply has shown already."""
        cache = self.caches[kind]
        if change is Change.PUT:
            return self._put(cache, body, watched=True)
        if change is Change.DELETED:
            meta = wire.identify(body)
            cache.version = max(cache.version, _number(meta))
            self.forget(kind, meta.key, meta.uid)
        elif change is Change.LIST_STARTED:
            listing = Listing.of(body)
            cache.served = kind.at(listing.api_version) if listing.api_version else kind
            self._note_access(cache, listing.forbidden)
            if cache.source.model is Workload:
                # A pod may be the first sign of a CRD that has just been installed.
                readable = bool(listing.metadata) or (kind.optional and not listing.forbidden)
                self.resolver.watch(cache.source.suffix, readable)
            self._start_list(cache, _number(wire.identify(body)) if listing.metadata else 0)
        else:
            self._finish_list(cache)
        return True

    def _note_access(self, cache: KindCache, forbidden: bool) -> None:
        """A pod whose group we may not read should say so, and not that it has no group."""
        source, cache.forbidden = cache.source, forbidden
        if source.model is Group and forbidden:
            self._engine.put(ForbiddenGroups(source.suffix, str(source.kind)), source.suffix)
        elif source.model is Group and source.suffix in self._engine.ledger.all(ForbiddenGroups):
            self._engine.remove(ForbiddenGroups, source.suffix)

    def _start_list(self, cache: KindCache, version: int) -> None:
        cache.listing += 1
        cache.listed_at, cache.watching = version, False
        if version < cache.version:  # restored from a backup: what we hold is no longer newer
            cache.version = 0
            for cached in cache.cached.values():
                cached.version = 0

    def _finish_list(self, cache: KindCache) -> None:
        """What the list lacks has gone, unless a reply showed it to be younger than the list."""
        for key, cached in [
            item for item in cache.cached.items() if item[1].listing < cache.listing
        ]:
            if not 0 < cache.listed_at < cached.version:
                self.forget(cache.source.kind, key, cached.uid)
        cache.version = cache.listed_at
        cache.loaded = cache.watching = True
        if not self.missing():
            self.resolver.start()

    def observe(self, kind: Kind, body: bytes) -> None:
        """Take an object from the reply to a read or a write, ahead of its echo."""
        self._put(self.caches[kind], body, watched=False)

    def reread(self, kind: Kind, key: str) -> Task[Reply]:
        """Take the API server's word ahead of the watch, also that the object is gone."""
        cached = self.cached(kind, key)  # a namesake may come while we ask
        reply: Reply = yield get(self.served(kind).path_of(key))
        if reply.ok:
            self.observe(kind, reply.body)
        elif reply.status == 404 and cached:
            self.forget(kind, key, cached.uid)
        return reply

    def forget(self, kind: Kind, key: str, uid: str) -> None:
        """The object with this UID is gone."""
        cache = self.caches[kind]
        if key in cache.cached and cache.cached[key].uid == uid:
            del cache.cached[key]
            cache.set_aside.discard(key)
            if cache.source.model is Pod:
                self._ending(uid)
                self.resolver.remove_pod(uid)
            else:
                self.resolver.remove(cache.source.model, key + cache.source.suffix)
            self._changed(kind, key)

    def _put(self, cache: KindCache, body: Raw | bytes, watched: bool) -> bool:
        source, error = cache.source, None
        if cache.served is not source.kind:
            body = upgraded_json(source.kind, cache.served.api_version, body)
        try:
            decoded: Any = wire.decode(body, source.wire)
            meta: wire.Meta = decoded.metadata
        except InvalidError as invalid:
            decoded, meta, error = None, wire.identify(body), invalid
        key, version = meta.key, _number(meta)
        cached = cache.cached.get(key)
        # A reply may be older than the list under way, so it cannot stand in for an item of it.
        listing = cache.listing if watched else cached.listing if cached else 0
        if watched and cache.watching:
            cache.version = max(cache.version, version)
        elif not (watched or cached) and version <= cache.version:
            return False  # the watch has been past this version, so the object has gone since
        if cached and version <= cached.version:
            cached.listing = listing
            return False
        if cached and cached.uid != meta.uid:
            self.forget(source.kind, key, cached.uid)
        observed = None
        try:
            observed = source.observed(decoded) if source.observed and decoded else None
            if error is None:
                self._apply(source, key, source.read(decoded))
        except InvalidError as invalid:
            error = invalid
        except Exception as bug:  # listing again would only meet the same object
            bug.add_note(f"while reading {source.kind.name} {key}")
            self._failed(bug)
            error = InvalidError("", f"reading it failed ({type(bug).__name__}); see the log")
        if error:
            self._set_aside(source, key, body, error)
            # A pod changes often, as its kubelet and we report on it.
            if source.model is not Pod or key not in cache.set_aside:
                self._malformed(source.kind, meta, error)
            cache.set_aside.add(key)
        else:
            cache.set_aside.discard(key)
        cache.cached[key] = Cached(meta.uid, version, listing, observed)
        self._changed(source.kind, key)
        return True

    def _set_aside(self, source: Source, key: str, body: Raw | bytes, error: InvalidError) -> None:
        if source.salvage is None:
            return self._apply(source, key, None)
        try:
            return self._apply(source, key, source.salvage(body, error))
        except Exception:  # anyone can write annotations, so they must not be able to stop us
            bare = msgspec.json.decode(body)
            bare["metadata"] |= {"annotations": {}, "labels": {}}
            return self._apply(source, key, source.salvage(msgspec.json.encode(bare), error))

    def _apply(self, source: Source, key: str, value: object) -> None:
        if isinstance(value, Pod):
            if value.finished:
                self._ending(value.uid, value)
            self.resolver.put_pod(value)
        elif value is None:
            self.resolver.remove(source.model, key + source.suffix)
        else:
            self.resolver.put(value, key + source.suffix)

    def _ending(self, uid: str, last: Pod | None = None) -> None:
        if info := self._engine.ledger.pods.get(uid):
            self._engine.pod_ending(info, last or info.pod)


def _number(meta: wire.Meta) -> int:
    return int(meta.resource_version) if meta.resource_version.isdecimal() else 0
