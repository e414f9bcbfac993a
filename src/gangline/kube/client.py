"""Requests to the API server. Nothing is retried here: callers know what is safe to repeat."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import aiohttp
import structlog
from multidict import CIMultiDict
from yarl import URL

from gangline.kube.credentials import Credentials
from gangline.model.api import JSON, Reply, Request
from gangline.model.errors import InvalidError

log = structlog.get_logger()

_CONNECT_TIMEOUT = 3
# Longer than the 10 s that a dead admission webhook takes to be ignored.
_SERVER_TIMEOUT = 12
# Seconds after `send` is called during which a write may still land.
WRITE_TIMEOUT = float(_CONNECT_TIMEOUT + _SERVER_TIMEOUT)
# The server ends any read but a watch after a minute.
_READ_TIMEOUT = 65.0

_REREAD_FILES_EVERY = 60.0
_MIN_RELOAD_GAP = 1.0

_NETWORK_ERRORS = (aiohttp.ClientError, OSError)


def _timeout(total: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=total, connect=_CONNECT_TIMEOUT)


_WRITE, _READ = _timeout(WRITE_TIMEOUT), _timeout(_READ_TIMEOUT)


class ReplyError(Exception):
    """A reply that ends what the caller was doing."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(f"{reply.status or 'no answer'}: {reply.message}")
        self.reply = reply


class Client:
    """A pool of connections, whose credentials are kept fresh. Paths must be URL-encoded."""

    def __init__(self, credentials: Credentials, read_only: bool = False) -> None:
        self._server = credentials.server
        self._read_only = read_only
        self._rejected = asyncio.Event()
        self._use(credentials)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Callers bound what is in flight. A queue here would hold a write past its Lease.
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        self._refresher = asyncio.create_task(self._keep_credentials_fresh())
        return self

    async def __aexit__(self, *exc: object) -> None:
        self._refresher.cancel()
        await self._session.close()

    async def send(self, request: Request, accept: str = JSON) -> Reply:
        """Network trouble and timeouts give status 0, with the cause as the message."""
        path, timeout = request.path, _READ
        if request.method != "GET":
            if self._read_only:
                raise PermissionError(f"this client only reads: {request.method} {path}")
            path += f"{'&' if '?' in path else '?'}timeout={_SERVER_TIMEOUT}s"
            timeout = _WRITE
        try:
            async with self._session.request(
                request.method,
                URL(self._server + path, encoded=True),
                data=request.body or None,
                headers=self._headers(request.content_type, accept),
                timeout=timeout,
                **self._options,
            ) as response:
                return self._reply(response, await response.read())
        except _NETWORK_ERRORS as error:
            return _unanswered(error)

    @asynccontextmanager
    async def stream(
        self, path: str, seconds: float, accept: str = JSON
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """A GET's body as it arrives. Raises ReplyError if refused, cut or not over in time."""
        try:
            async with self._session.get(
                URL(self._server + path, encoded=True),
                headers=self._headers(JSON, accept),
                timeout=_timeout(seconds),
                **self._options,
            ) as response:
                if response.status != 200:
                    raise ReplyError(self._reply(response, await response.read()))
                yield response.content.iter_any()
        except _NETWORK_ERRORS as error:
            raise ReplyError(_unanswered(error)) from None

    def _reply(self, response: aiohttp.ClientResponse, body: bytes) -> Reply:
        if response.status < 400:
            return Reply(response.status, body)
        if response.status == 401:
            self._rejected.set()
        pause = response.headers.get("Retry-After", "")
        return Reply(response.status, body, float(pause) if pause.isdecimal() else 0.0)

    def _headers(self, content_type: str, accept: str) -> CIMultiDict[str]:
        headers = self._identity.copy()
        headers["Content-Type"] = content_type
        headers["Accept"] = accept
        return headers

    def _use(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._identity = CIMultiDict({"User-Agent": "gangline", "Accept-Encoding": "identity"})
        if credentials.authorization:
            self._identity["Authorization"] = credentials.authorization
        self._options: dict[str, Any] = {
            "allow_redirects": False,
            "ssl": credentials.tls,
            "server_hostname": credentials.tls_server_name,
            "proxy": credentials.proxy,
        }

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


def _unanswered(error: Exception) -> Reply:
    return Reply(0, (str(error) or type(error).__name__).encode(errors="replace"))
