"""Calls to web services other than the API server, which the configuration names."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec
import structlog

from gangline.server.threads import LoopThread, run_on

log = structlog.get_logger()

T = TypeVar("T")

_POLL_SECONDS = 1.0


class CallError(ValueError):
    """Its text names no address, as tenants may read it."""


class UnreachableError(CallError):
    """The service is down or too slow, so further calls are likely to fail too."""


class Service:
    """Calls run on a thread of their own, so that a long decision does not time them out."""

    def __init__(self, thread: LoopThread, session: aiohttp.ClientSession, most_bytes: int) -> None:
        self._thread, self._session, self._most_bytes = thread, session, most_bytes

    async def call(self, url: str, body: object = None) -> bytes:
        """This POSTs the body as JSON, or GETs if there is none. Raises CallError."""
        data = None if body is None else msgspec.json.encode(body)
        return await run_on(self._thread.loop, self._call(url, data))

    async def _call(self, url: str, data: bytes | None) -> bytes:
        method, reply = "GET" if data is None else "POST", bytearray()
        try:
            async with self._session.request(method, url, data=data, allow_redirects=False) as got:
                if got.status != 200:
                    raise CallError(f"it answered with status {got.status}")
                async for chunk in got.content.iter_any():
                    reply += chunk
                    if len(reply) > self._most_bytes:
                        raise CallError(f"its answer is over {self._most_bytes >> 20} MiB")
        except TimeoutError:
            raise UnreachableError(f"no answer in {self._session.timeout.total:g}s") from None
        except aiohttp.ClientError as error:
            raise UnreachableError(f"it cannot be reached: {type(error).__name__}") from None
        return bytes(reply)


@asynccontextmanager
async def service(
    name: str, seconds: float, most_bytes: int, verify_tls: bool = True, authorization: str = ""
) -> AsyncIterator[Service]:
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": authorization} if authorization else {}

    @asynccontextmanager
    async def connect() -> AsyncIterator[aiohttp.ClientSession]:
        connector = aiohttp.TCPConnector(ssl=verify_tls, limit=0)
        timeout = aiohttp.ClientTimeout(total=seconds)
        async with aiohttp.ClientSession(
            connector=connector, timeout=timeout, headers=headers
        ) as s:
            yield s

    async with LoopThread(name) as thread, thread.inside(connect()) as session:
        yield Service(thread, session, most_bytes)


async def while_configured(
    settings: Callable[[], T | None], work: Callable[[T], Awaitable[Any]]
) -> None:
    """This keeps `work` running with the present settings, if there are any."""
    while True:
        current = settings()
        task = None if current is None else asyncio.ensure_future(work(current))
        try:
            while settings() == current and not (task and task.done()):
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            if task:
                task.cancel()
                (result,) = await asyncio.gather(task, return_exceptions=True)
                if isinstance(result, Exception):
                    log.error("internal error", exc_info=result)
