"""One HTTP/1.1 connection, around llhttp's parser.

A general client spends far more CPU on each request, and a burst is tens of thousands.
"""

import asyncio
import base64
from collections.abc import AsyncIterator
from time import monotonic
from typing import cast
from urllib.parse import SplitResult, unquote, urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from gangline.kube.credentials import Credentials


class NoAnswerError(TimeoutError):
    """A request was sent, and its whole response did not come in time."""


class Connection(asyncio.Protocol):
    """Carries one request at a time. Whatever goes wrong is raised as an OSError."""

    def __init__(self) -> None:
        self.status = 0
        self.retry_after = 0.0
        self.heard_at = monotonic()  # when the other end last gave a sign of life
        self._loop = asyncio.get_running_loop()
        self._parser = HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._complete = False
        self._keep_alive = False
        self._error: OSError | None = None
        self._progress: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def reusable(self) -> bool:
        return self._complete and self._keep_alive and not self._chunks and not self._error

    def start(self, request: bytes, seconds: float) -> None:
        """Send a request, whose whole response must come within this time."""
        self.status, self.retry_after, self._complete = 0, 0.0, False
        self._timer = self._loop.call_later(seconds, self._time_out)
        self._transport.write(request)

    async def headers(self) -> None:
        while not self.status:
            await self._wait()

    async def body(self) -> bytes:
        while not self._complete:
            await self._wait()
        return self._take()

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body as it arrives. Nothing holds the server back, so a reader must not await."""
        while self._chunks or not self._complete:
            if self._chunks:
                yield self._take()
            else:
                await self._wait()

    def close(self, error: OSError | None = None) -> None:
        self._error = self._error or error or ConnectionError("the connection was closed")
        self._transport.abort()
        self._stop_timer()
        self._wake()

    async def _tunnel(self, proxy: SplitResult, address: str) -> None:
        head = f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n"
        if proxy.username:
            secret = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            head += f"Proxy-Authorization: Basic {base64.b64encode(secret).decode()}\r\n"
        self._transport.write(f"{head}\r\n".encode())
        await self.headers()
        if self.status != 200:
            raise ConnectionError(f"the proxy answered {self.status}")
        self._parser = HttpResponseParser(self)

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._progress = self._loop.create_future()
        return self._progress

    def _wake(self) -> None:
        if self._progress and not self._progress.done():
            self._progress.set_result(None)

    def _time_out(self) -> None:
        self.close(NoAnswerError("no answer in time"))

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._complete:
            # Such as a load balancer's 408, which must not pass for the next request's answer.
            self.close()
            return
        self.heard_at = monotonic()
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.close(ConnectionError(f"the answer is not HTTP: {error}"))
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(ConnectionError(str(exc)) if exc else None)

    # Called by the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        if value.isdigit() and name.lower() == b"retry-after":
            self.retry_after = float(value)

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        if self.status:
            self._complete = True
            self._keep_alive = self._parser.should_keep_alive()
            self._stop_timer()


async def connect(credentials: Credentials) -> Connection:
    loop = asyncio.get_running_loop()
    server = urlsplit(credentials.server)
    host, port = _address(server)
    tls = credentials.tls if server.scheme == "https" else None
    name = (credentials.tls_server_name or host) if tls else None
    if not credentials.proxy:
        opened = await loop.create_connection(Connection, host, port, ssl=tls, server_hostname=name)
        return opened[1]
    proxy = urlsplit(credentials.proxy)
    transport, connection = await loop.create_connection(
        Connection, *_address(proxy), ssl=proxy.scheme == "https" or None
    )
    try:
        await connection._tunnel(proxy, f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        if tls:
            secured = await loop.start_tls(transport, connection, tls, server_hostname=name)
            connection.connection_made(cast(asyncio.Transport, secured))
    except BaseException:
        connection.close()
        raise
    return connection


def _address(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
