"""Event loops beside the scheduler's, for work that must not wait for a decision."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self, TypeVar

import uvloop

_T = TypeVar("_T")

# A thread asks for the GIL only after it has waited this long without the GIL changing state.
# NumPy drops and retakes the GIL on each large array, which restarts that wait, so with Python's
# 5 ms a busy scheduler can keep other threads out for seconds. It costs nothing while none waits.
_SWITCH_SECONDS = 0.00001


def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, _T]) -> asyncio.Future[_T]:
    """Starts work on another thread's loop. Cancelling the result cancels the work."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def hide_tls_tracebacks(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop prints a traceback when a TLS peer dies mid-read. Its request reports that anyway."""
    if context["message"] != "Fatal error on SSL protocol":
        loop.default_exception_handler(context)


class LoopThread:
    """A thread that runs an event loop of its own for as long as it is entered."""

    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(hide_tls_tracebacks)
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    async def __aenter__(self) -> Self:
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._thread.start()
        return self

    async def __aexit__(self, *exc: object) -> None:
        self.loop.call_soon_threadsafe(self._closing.set)
        await asyncio.to_thread(self._thread.join)

    @asynccontextmanager
    async def inside(self, context: AbstractAsyncContextManager[_T]) -> AsyncIterator[_T]:
        """Enters and leaves a context on this thread, on behalf of a caller on another."""
        value = await run_on(self.loop, context.__aenter__())
        try:
            yield value
        finally:
            await run_on(self.loop, context.__aexit__(None, None, None))

    def _run(self) -> None:
        # On closing, the runner cancels whatever tasks are left.
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._closing.wait())
