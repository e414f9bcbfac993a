"""Keeps a sink up to date with one kind: list, then watch, through any failure."""

import asyncio
import random
import time
from collections.abc import Awaitable
from contextlib import suppress
from urllib.parse import urlencode

import msgspec
import structlog
from msgspec import Raw, Struct

from gangline.kube.client import Client, ReplyError
from gangline.kube.discovery import newest_served
from gangline.model.api import Change, Kind, Listing, Reply, Sink, get

log = structlog.get_logger()

# For each page etcd counts all the keys still to come, so a long list is quicker in few pages.
# The first is small, and shows how many objects make a page of the size that we want.
FIRST_PAGE, LARGEST_PAGE, _PAGE_BYTES = 1000, 10_000, 16 * 2**20
# A list with more objects than this is read from the server's cache, at half the server's cost.
LONG_LIST = 15_000
_FROM_CACHE = {"resourceVersion": 1, "resourceVersionMatch": "NotOlderThan"}
_SLICE = 100  # objects given to the sink, before the next page and other work get a turn
# A dead connection looks just like a quiet kind, except that its watch does not end on time.
WATCH_SECONDS = (30, 45)
WATCH_GRACE = 10.0
ABSENT_POLL = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_LOG_EVERY = 60.0

_CHANGES = {"ADDED": Change.PUT, "MODIFIED": Change.PUT, "DELETED": Change.DELETED}
_NOTHING = Raw()


class _Position(Struct, gc=False):
    version: str = msgspec.field(name="resourceVersion")
    next_page: str = msgspec.field(name="continue", default="")
    remaining: int = msgspec.field(name="remainingItemCount", default=0)


class _Page(Struct, gc=False):
    metadata: _Position
    items: list[Raw] | None = None


class _Versioned(Struct, gc=False):
    metadata: _Position


class _Status(Struct, gc=False):
    code: int = 500


class _Event(Struct, gc=False):
    type: str
    object: Raw


_decode_page = msgspec.json.Decoder(_Page).decode
_decode_events = msgspec.json.Decoder(_Event).decode_lines
_decode_versioned = msgspec.json.Decoder(_Versioned).decode


def _next_size(page: _Page) -> int:
    if not page.items:
        return FIRST_PAGE
    fitting = _PAGE_BYTES * len(page.items) // sum(map(len, page.items))
    return min(max(fitting, 1), LARGEST_PAGE)


class _SinkError(Exception):
    """Keeps a sink's own OSError from passing for network trouble."""


class Reflector:
    def __init__(
        self,
        client: Client,
        kind: Kind,
        sink: Sink,
        *,
        namespace: str = "",
        field_selector: str = "",
        label_selector: str = "",
        patience: int = 1,
    ) -> None:
        """A kind that is absent or forbidden is asked for once in `patience` polls."""
        self.kind = kind
        # Why the view is missing or stale, or empty while all is well.
        self.trouble = ""
        self.heard_at = 0.0  # by the monotonic clock, when the view was last known to be current
        self._client, self._patience = client, patience
        self._sink = sink
        self._namespace, self._path = namespace, kind.path(namespace)
        self._selector, self._labels = field_selector, label_selector
        # What the sink has seen everything up to. Empty when a list is due.
        self._version = ""
        self._served: bool | None = None
        self._forbidden = False
        self._waiters: list[asyncio.Event] = []
        self._idle: asyncio.Timeout | None = None
        self._pause = _FIRST_PAUSE
        self._logged: dict[str, float] = {}

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            try:
                await self._sync()
                while self._version and not self._waiters:
                    await self._until_asked(self._watch(random.randint(*WATCH_SECONDS)))
                    self._pause = _FIRST_PAUSE
                if not self._waiters:
                    await self._until_asked(asyncio.sleep(self._patience * ABSENT_POLL))
            except (ReplyError, _SinkError, ValueError, msgspec.DecodeError) as error:
                await self._recover(error)

    async def catch_up(self) -> None:
        """Returns once the sink has had every change made before this call. Needs `run`."""
        caught_up = asyncio.Event()
        self._waiters.append(caught_up)
        if self._idle and not self._idle.expired():
            self._idle.reschedule(0)
        await caught_up.wait()

    async def _until_asked(self, work: Awaitable[object]) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._idle:
                    await work
        finally:
            self._idle = None

    async def _sync(self) -> None:
        """Bring the sink up to now, which answers those who were waiting when this began."""
        answered = len(self._waiters)
        if self._version:
            await self._drain()
        # Only a first list may come from the cache, as an older one would take the sink back.
        may_lag = self._served is None and not self.trouble
        while not self._version and await self.list_once(may_lag):
            answered, may_lag = len(self._waiters), False
            await self._drain()
        for waiter in self._waiters[:answered]:
            waiter.set()
        del self._waiters[:answered]
        self.heard_at = time.monotonic()
        if self.trouble:
            self.trouble = ""
            self._log("watching again", "info")

    async def _drain(self) -> None:
        """Watch up to the store's present version, without the cost of a list.

        All kinds share one counter, so a quiet kind never gets there, and no bookmark says so.
        But a consistent read makes the server's cache catch up, and a new watch starts by
        replaying that cache: when such a watch falls silent, nothing is missing. (With etcd
        before 3.4.31 or 3.5.13 the read bypasses the cache, which is trusted to lag under 1 s.)
        """
        # Without the selector, or the server might scan every object to find one that matches.
        # A name is kept, since access may be granted to that name alone.
        selector = self._selector if self._selector.startswith("metadata.name=") else ""
        page = await self._page(limit=1, fieldSelector=selector, labelSelector="")
        present = int(page.metadata.version)
        if present < int(self._version):
            # The store was restored from a backup. A watch from the future would stay silent.
            self._version = ""
            return
        while int(self._version) < present:
            if await self._watch(1, until=present) >= 0.5:
                return

    async def list_once(self, may_lag: bool = False) -> bool:
        """Tell the sink of every object. Returns whether the list lags. Raises ReplyError."""
        api_version = ""
        try:
            if self.kind.versions:
                api_version = await newest_served(self._client, self.kind)
                self._path = self.kind.at(api_version).path(self._namespace)
            page = await self._page(limit=FIRST_PAGE)
        except ReplyError as error:
            if error.reply.status == 403 and self.kind.deniable and not self._served:
                self._denied(error)
            elif error.reply.status == 404 and self.kind.optional:
                self._absent(error)
            else:
                raise
            return False
        present = int(page.metadata.version)
        if may_lag and page.metadata.remaining > LONG_LIST:
            page = await self._page(limit=FIRST_PAGE, **_FROM_CACHE)
        self._served, self._forbidden = True, False
        listing = Listing({"resourceVersion": page.metadata.version}, api_version)
        self._tell(Change.LIST_STARTED, Raw(msgspec.json.encode(listing)))
        while token := page.metadata.next_page:
            # After a failure, as a page of unexpectedly large objects may be what failed.
            limit = FIRST_PAGE if self.trouble else _next_size(page)
            fetch = asyncio.create_task(self._page(limit=limit, **{"continue": token}))
            try:
                await self._put_all(page)  # while the server works on the next
                page = await fetch
            finally:
                fetch.cancel()
        await self._put_all(page)
        self._tell(Change.LIST_FINISHED)
        self._version = page.metadata.version
        return int(self._version) < present

    def _denied(self, error: ReplyError) -> None:
        if not self._forbidden:
            self._tell(Change.LIST_STARTED, Raw(msgspec.json.encode(Listing(forbidden=True))))
            self._tell(Change.LIST_FINISHED)
            self._served, self._forbidden = False, True
            event = "may not list and watch; treated as empty until the role allows it"
            self._log(event, "warning", error=str(error))

    def _absent(self, error: ReplyError) -> None:
        if self._served:
            # Ask once more before emptying the sink: a server that is starting may not know yet.
            self._served = None
            self._pause = max(self._pause, ABSENT_POLL / 2)
            raise error
        if self._served is None:
            self._tell(Change.LIST_STARTED)
            self._tell(Change.LIST_FINISHED)
            self._served = False
            self._log("not installed; treated as empty", "info")

    async def _page(self, **query: object) -> _Page:
        reply = await self._client.send(get(self._url(query)))
        if not reply.ok:
            raise ReplyError(reply)
        return _decode_page(reply.body)

    async def _put_all(self, page: _Page) -> None:
        for count, item in enumerate(page.items or (), 1):
            self._tell(Change.PUT, item)
            if count % _SLICE == 0:
                await asyncio.sleep(0)

    async def _watch(self, seconds: int, until: int = 0) -> float:
        """Follow one stream to its end or to a version. Returns how long it was silent at last."""
        query = {"watch": 1, "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        url = self._url({**query, "resourceVersion": self._version})
        before, partial = self._version, b""
        async with self._client.stream(url, seconds + WATCH_GRACE) as chunks:
            self.heard_at = time.monotonic()
            async for chunk in chunks:
                lines, _, partial = (partial + chunk).rpartition(b"\n")
                if lines:
                    self._apply(_decode_events(lines))
                if until and int(self._version) >= until:
                    return 0.0
                self.heard_at = time.monotonic()
        silence = time.monotonic() - self.heard_at
        if self._version == before and silence < 0.5:
            raise ReplyError(Reply(0, b"the watch ended at once"))
        return silence

    def _apply(self, events: list[_Event]) -> None:
        failure = events.pop().object if events[-1].type == "ERROR" else None
        for event in events:
            if change := _CHANGES.get(event.type):
                self._tell(change, event.object)
        if events:
            self._version = _decode_versioned(events[-1].object).metadata.version
        if failure is not None:
            status = msgspec.json.decode(failure, type=_Status)
            raise ReplyError(Reply(status.code, bytes(failure)))

    def _tell(self, change: Change, body: Raw = _NOTHING) -> None:
        try:
            self._sink(self.kind, change, body)
        except Exception as error:
            raise _SinkError(f"cannot apply a change: {error!r}") from error

    def _url(self, query: dict[str, object]) -> str:
        query = {"fieldSelector": self._selector, "labelSelector": self._labels} | query
        given = {key: value for key, value in query.items() if value}
        return f"{self._path}?{urlencode(given)}"

    async def _recover(self, error: Exception) -> None:
        reply = error.reply if isinstance(error, ReplyError) else None
        if reply is None or not (reply.transient or reply.status == 403):
            self._version = ""
        self.trouble = str(error)
        if reply is None:
            self._log("listing again after an error", "error", exc_info=error)
        elif reply.status == 410:
            self._log("history has expired; listing again", "info")
        else:
            self._log("cannot watch; retrying", "warning", error=self.trouble)
        pause = max(self._pause, min(reply.retry_after, _LONGEST_PAUSE) if reply else 0.0)
        # An unreachable server costs nothing to ask, and should be noticed soon after it returns.
        longest = 1.0 if reply and reply.status == 0 else _LONGEST_PAUSE
        self._pause = min(2 * self._pause, longest)
        await asyncio.sleep(pause * random.uniform(1.0, 1.25))

    def _log(self, event: str, level: str, **fields: object) -> None:
        now = time.monotonic()
        if event not in self._logged or now - self._logged[event] >= _LOG_EVERY:
            self._logged[event] = now
            getattr(log, level)(event, kind=str(self.kind), **fields)
