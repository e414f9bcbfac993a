"""Requests to the API server. Nothing is retried here: callers know what is safe to repeat."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Self
from urllib.parse import quote, urlsplit

from gangline.kube.connection import Connection, NoAnswerError, connect
from gangline.kube.credentials import Credentials
from gangline.kube.login import Login
from gangline.model.api import JSON, WRITE_TIMEOUT, Reply, Request, get

_CONNECT_TIMEOUT = 3
# Longer than the 10 s that a dead admission webhook takes to be ignored.
_SERVER_TIMEOUT = int(WRITE_TIMEOUT) - _CONNECT_TIMEOUT
# The server ends any read but a watch after a minute.
_READ_TIMEOUT = 65.0
# Fifty kinds are listed at once. If all their handshakes began together, a busy server might finish
# none in time, again and again.
_READERS_CONNECTING = 4

# A middlebox may forget an idle connection without telling either end.
_MAX_IDLE = 30.0
_URL_PUNCTUATION = "/?&=%+:,"


class ReplyError(Exception):
    """A reply that ends what the caller was doing."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(f"{reply.status or 'no answer'}: {reply.message}")
        self.reply = reply


class Client:
    """A pool of connections on one event loop, whose credentials are kept fresh.

    Callers bound what is in flight. A queue here could hold a write until the Lease had gone.
    """

    def __init__(self, credentials: Credentials, read_only: bool = False) -> None:
        self._login = Login(credentials)
        self._read_only = read_only
        server = urlsplit(credentials.server)
        self._prefix = server.path
        self._headers = f"Host: {server.netloc.rpartition('@')[2]}\r\nUser-Agent: gangline\r\n"
        self._headers += f"Accept: {JSON}\r\n"
        self._idle: list[Connection] = []  # the latest used is last
        self._streams: set[Connection] = set()
        self._connecting = asyncio.Semaphore(_READERS_CONNECTING)
        # The client that refreshes the credentials, and all open ones that share them.
        self._parent: Client = self
        self._family: list[Client] = []

    def fork(self) -> "Client":
        """Returns a client for another event loop, to be used while this one is open.

        It has its own connections. It shares our credentials, and the news of a timeout.
        """
        child = Client(self._login.credentials, self._read_only)
        child._login, child._parent, child._family = self._login, self._parent, self._family
        return child

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._family.append(self)
        if self._parent is self:
            self._refresher = asyncio.create_task(self._login.keep_fresh())
        return self

    async def __aexit__(self, *exc: object) -> None:
        self._family.remove(self)
        if self._parent is self:
            self._refresher.cancel()
        self._close_idle()

    async def send(
        self,
        request: Request,
        *,
        seconds: float | None = None,
        allowed: Callable[[], bool] | None = None,
    ) -> Reply:
        """Network trouble and timeouts give status 0, with the cause as the message.

        `seconds` replaces the usual timeout. `allowed` is asked once there is a connection,
        since the right to write may have ended while one was being opened.
        """
        if seconds is None:
            seconds = _READ_TIMEOUT if request.method == "GET" else WRITE_TIMEOUT
        data, began = self._encode(request), monotonic()
        try:
            opening = self._connect_in_turn if request.method == "GET" else self._connect
            connection = self._reuse() or await opening(seconds)
            try:
                if allowed and not allowed():
                    return Reply(0, b"not sent: it is no longer allowed")
                connection.start(data, began + seconds - monotonic())
                return self._reply(connection, await connection.body())
            finally:
                self._give_back(connection)
        except OSError as error:
            return self._unanswered(error, began)

    @asynccontextmanager
    async def stream(self, path: str, seconds: float) -> AsyncIterator[AsyncIterator[bytes]]:
        """A GET's body as it arrives. Raises ReplyError if refused, cut or not over in time."""
        began = monotonic()
        try:
            connection = self._reuse() or await self._connect_in_turn(seconds)
            self._streams.add(connection)
            try:
                connection.start(self._encode(get(path)), seconds)
                await connection.headers()
                if connection.status != 200:
                    raise ReplyError(self._reply(connection, await connection.body()))
                yield connection.chunks()
            finally:
                self._streams.remove(connection)
                self._give_back(connection)
        except OSError as error:
            raise ReplyError(self._unanswered(error, began)) from None

    def _encode(self, request: Request) -> bytes:
        path = quote(self._prefix + request.path, _URL_PUNCTUATION)
        headers = self._headers
        if authorization := self._login.credentials.authorization:
            headers += f"Authorization: {authorization}\r\n"
        if request.method != "GET":
            if self._read_only:
                raise PermissionError(f"this client only reads: {request.method} {path}")
            path += f"{'&' if '?' in path else '?'}timeout={_SERVER_TIMEOUT}s"
            headers += f"Content-Type: {request.content_type}\r\n"
            headers += f"Content-Length: {len(request.body)}\r\n"
        return f"{request.method} {path} HTTP/1.1\r\n{headers}\r\n".encode() + request.body

    def _reply(self, connection: Connection, body: bytes) -> Reply:
        if connection.status == 401:
            self._parent._call_soon(self._login.rejected.set)
        return Reply(connection.status, body, connection.retry_after)

    def _unanswered(self, error: OSError, began: float) -> Reply:
        # Whatever broke this connection has probably broken the others.
        self._close_idle()
        if isinstance(error, NoAnswerError):
            for client in self._family.copy():
                client._call_soon(client._close_silent, began)
        return Reply(0, (str(error) or "cannot connect in time").encode(errors="replace"))

    def _close_silent(self, since: float) -> None:
        """Closes the idle connections and watches that have been silent since a request was lost.

        A load balancer that loses its table drops them all without a word. A watch would
        otherwise take up to a minute to notice, and it resumes where it was at little cost.
        """
        for connection in (*self._idle, *self._streams):
            if connection.heard_at < since:
                connection.close(ConnectionError("silent since another request timed out"))

    def _call_soon(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # its loop has closed, as the process is ending
            self._loop.call_soon_threadsafe(callback, *arguments)

    async def _connect(self, seconds: float) -> Connection:
        async with asyncio.timeout(min(seconds, _CONNECT_TIMEOUT)):
            return await connect(self._login.credentials)

    async def _connect_in_turn(self, seconds: float) -> Connection:
        async with asyncio.timeout(seconds), self._connecting:
            return self._reuse() or await self._connect(seconds)

    def _reuse(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable and monotonic() - connection.heard_at < _MAX_IDLE:
                return connection
            connection.close()
        return None

    def _give_back(self, connection: Connection) -> None:
        if connection.reusable and connection.status != 401:
            self._idle.append(connection)
        else:
            # After a 401 too: a client certificate is presented once for a connection's life.
            connection.close()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()
