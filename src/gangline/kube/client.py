"""Requests to the API server. Nothing is retried here: callers know what is safe to repeat."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self
from urllib.parse import quote, urlsplit

import structlog

from gangline.kube.connection import Connection, connect
from gangline.kube.credentials import Credentials
from gangline.model.api import JSON, WRITE_TIMEOUT, Reply, Request, get
from gangline.model.errors import InvalidError

log = structlog.get_logger()

_CONNECT_TIMEOUT = 3
# Longer than the 10 s that a dead admission webhook takes to be ignored.
_SERVER_TIMEOUT = int(WRITE_TIMEOUT) - _CONNECT_TIMEOUT
# The server ends any read but a watch after a minute.
_READ_TIMEOUT = 65.0

_REREAD_FILES_EVERY = 60.0
_MIN_RELOAD_GAP = 1.0

# A middlebox may forget an idle connection without telling either end.
_MAX_IDLE = 30.0
_URL_PUNCTUATION = "/?&=%+:,"


class ReplyError(Exception):
    """A reply that ends what the caller was doing."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(f"{reply.status or 'no answer'}: {reply.message}")
        self.reply = reply


class Client:
    """A pool of connections, whose credentials are kept fresh.

    Callers bound what is in flight. A queue here could hold a write until the Lease had gone.
    """

    def __init__(self, credentials: Credentials, read_only: bool = False) -> None:
        self._server = credentials.server
        self._read_only = read_only
        self._rejected = asyncio.Event()
        self._prefix = urlsplit(credentials.server).path
        # With the moment each was last used, the latest last.
        self._idle: list[tuple[Connection, float]] = []
        self._use(credentials)

    async def __aenter__(self) -> Self:
        self._refresher = asyncio.create_task(self._keep_credentials_fresh())
        return self

    async def __aexit__(self, *exc: object) -> None:
        self._refresher.cancel()
        self._close_idle()

    async def send(self, request: Request) -> Reply:
        """Network trouble and timeouts give status 0, with the cause as the message."""
        seconds = _READ_TIMEOUT if request.method == "GET" else WRITE_TIMEOUT
        data = self._encode(request)
        try:
            connection = self._reuse() or await self._connect()
            try:
                connection.start(data, seconds)
                return self._reply(connection, await connection.body())
            finally:
                self._give_back(connection)
        except OSError as error:
            return self._unanswered(error)

    @asynccontextmanager
    async def stream(self, path: str, seconds: float) -> AsyncIterator[AsyncIterator[bytes]]:
        """A GET's body as it arrives. Raises ReplyError if refused, cut or not over in time."""
        try:
            connection = self._reuse() or await self._connect()
            try:
                connection.start(self._encode(get(path)), seconds)
                await connection.headers()
                if connection.status != 200:
                    raise ReplyError(self._reply(connection, await connection.body()))
                yield connection.chunks()
            finally:
                self._give_back(connection)
        except OSError as error:
            raise ReplyError(self._unanswered(error)) from None

    def _encode(self, request: Request) -> bytes:
        path = quote(self._prefix + request.path, _URL_PUNCTUATION)
        headers = f"{self._headers}Accept: {JSON}\r\n"
        if request.method != "GET":
            if self._read_only:
                raise PermissionError(f"this client only reads: {request.method} {path}")
            path += f"{'&' if '?' in path else '?'}timeout={_SERVER_TIMEOUT}s"
            headers += f"Content-Type: {request.content_type}\r\n"
            headers += f"Content-Length: {len(request.body)}\r\n"
        return f"{request.method} {path} HTTP/1.1\r\n{headers}\r\n".encode() + request.body

    def _reply(self, connection: Connection, body: bytes) -> Reply:
        if connection.status == 401:
            self._rejected.set()
        return Reply(connection.status, body, connection.retry_after)

    def _unanswered(self, error: OSError) -> Reply:
        # Whatever broke this connection has probably broken the others.
        self._close_idle()
        return Reply(0, (str(error) or "cannot connect in time").encode(errors="replace"))

    async def _connect(self) -> Connection:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            return await connect(self._credentials)

    def _reuse(self) -> Connection | None:
        while self._idle:
            connection, since = self._idle.pop()
            if connection.reusable and time.monotonic() - since < _MAX_IDLE:
                return connection
            connection.close()
        return None

    def _give_back(self, connection: Connection) -> None:
        if connection.reusable and connection.status != 401:
            self._idle.append((connection, time.monotonic()))
        else:
            # After a 401 too: a client certificate is presented once for a connection's life.
            connection.close()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _use(self, credentials: Credentials) -> None:
        self._credentials = credentials
        host = urlsplit(credentials.server).netloc.rpartition("@")[2]
        self._headers = f"Host: {host}\r\nUser-Agent: gangline\r\n"
        if credentials.authorization:
            self._headers += f"Authorization: {credentials.authorization}\r\n"

    async def _keep_credentials_fresh(self) -> None:
        """Requests never wait for this: a slow plugin would hold a write past its Lease."""
        gap = _MIN_RELOAD_GAP
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._rejected.wait(), _good_for(self._credentials))
            try:
                credentials = await asyncio.to_thread(self._credentials.reload)
                # Someone has switched context. That cluster's secrets are not for this one.
                if credentials.server != self._server:
                    raise InvalidError("current-context", f"now points at {credentials.server}")
                self._use(credentials)
                gap = _MIN_RELOAD_GAP
            except InvalidError as error:
                log.warning("cannot refresh credentials", error=str(error))
                gap = min(2 * gap, _REREAD_FILES_EVERY)
            await asyncio.sleep(gap)
            self._rejected.clear()


def _good_for(credentials: Credentials) -> float | None:
    if credentials.expires is not None:
        return 0.8 * (credentials.expires - time.time())
    return None if credentials.from_plugin else _REREAD_FILES_EVERY
