"""Long reads of the ledger, in slices."""

import asyncio
import time
from typing import TypeVar

from gangline.scheduler.overview.slices import Sliced

T = TypeVar("T")

_SLICE_SECONDS = 0.002


class Pace:
    """Gives the loop back to the scheduler after each short slice of work."""

    def __init__(self) -> None:
        self.worked = 0.0
        self._since = time.monotonic()

    async def rest(self) -> None:
        if (spent := time.monotonic() - self._since) >= _SLICE_SECONDS:
            self.worked += spent
            await asyncio.sleep(0)
            self._since = time.monotonic()

    async def run(self, work: Sliced[T]) -> T:
        while True:
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            await self.rest()
