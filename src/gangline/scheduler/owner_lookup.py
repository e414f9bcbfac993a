"""Asks the API server for an owner that its watch has not shown, so that orphans need not wait."""

from gangline.model.api import Lane
from gangline.model.workloads import Workload
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task

_WATCH_SECONDS = 1.0  # nearly every owner arrives within this time of its pods


class OwnerLookup:
    def __init__(self, context: Context) -> None:
        self._context, self._resolver = context, context.store.resolver
        sources = (cache.source for cache in context.store.caches.values())
        self._kinds = {each.suffix: each.kind for each in sources if each.model is Workload}

    def begin(self) -> None:
        """Only the leader asks, also for the owners that it missed while it stood by."""
        self._resolver.on_unseen = self._start
        for key in self._resolver.unseen():
            self._start(key)

    def _start(self, key: str) -> None:
        self._context.tasks.start(self._look_up(key), Lane.OBJECT)

    def _look_up(self, key: str) -> Task[None]:
        yield self._context.tasks.sleep(_WATCH_SECONDS)
        if self._resolver.awaited(key):
            name, slash, kind = key.rpartition("/")
            reply = yield from self._context.store.reread(self._kinds[slash + kind], name)
            if reply.ok or reply.status == 404:  # after a 403 the watch may still show it
                self._resolver.give_up(key)
