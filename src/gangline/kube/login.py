"""Keeps credentials fresh, for clients that may be on several threads."""

import asyncio
import time
from contextlib import suppress

import structlog

from gangline.kube.credentials import Credentials
from gangline.model.errors import InvalidError

log = structlog.get_logger()

_REREAD_FILES_EVERY = 60.0
_MIN_RELOAD_GAP = 1.0


class Login:
    """Holds the latest credentials. Clients share one, so that an exec plugin runs only once."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.rejected = asyncio.Event()  # belongs to the loop that runs `keep_fresh`

    async def keep_fresh(self) -> None:
        """Requests never wait for this: a slow plugin would hold a write past its Lease."""
        gap = _MIN_RELOAD_GAP
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.rejected.wait(), _good_for(self.credentials))
            try:
                credentials = await asyncio.to_thread(self.credentials.reload)
                # Someone has switched context. That cluster's secrets are not for this one.
                if credentials.server != self.credentials.server:
                    raise InvalidError("current-context", f"now points at {credentials.server}")
                self.credentials = credentials
                gap = _MIN_RELOAD_GAP
            except InvalidError as error:
                log.warning("cannot refresh credentials", error=str(error))
                gap = min(2 * gap, _REREAD_FILES_EVERY)
            await asyncio.sleep(gap)
            self.rejected.clear()


def _good_for(credentials: Credentials) -> float | None:
    if credentials.expires is not None:
        return 0.8 * (credentials.expires - time.time())
    return None if credentials.from_plugin else _REREAD_FILES_EVERY
