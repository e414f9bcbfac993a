"""Shares each answer among all viewers, and limits the time that goes into making them."""

import asyncio
import gzip
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from gangline.server.pace import Pace

Maker = Callable[[Pace], Awaitable[object]]

_REST_PER_SECOND_WORKED = 20  # before one answer is made again
_PART_OF_THE_TIME, _BURST_SECONDS = 0.1, 4.0  # for all answers together
_AT_ONCE, _KEPT = 2, 64
_WORTH_PACKING = 20_000  # bytes


class Answer(NamedTuple):
    body: bytes
    packed: bytes  # with gzip; empty for a short one
    made: float
    stale_at: float


class Answers:
    """Nothing is made until somebody asks."""

    def __init__(self) -> None:
        self._kept: dict[str, Answer] = {}
        self._making: dict[str, asyncio.Task[Answer]] = {}
        self._free, self._paid_at = asyncio.Semaphore(_AT_ONCE), 0.0

    async def get(self, key: str, make: Maker, fresh_seconds: float = 1.0) -> Answer:
        if (kept := self._kept.get(key)) and time.monotonic() < kept.stale_at:
            return kept
        if key not in self._making:
            self._making[key] = asyncio.create_task(self._make(key, make, fresh_seconds))
        return await asyncio.shield(self._making[key])

    async def _make(self, key: str, make: Maker, fresh_seconds: float) -> Answer:
        try:
            async with self._free:
                credit = _BURST_SECONDS / _PART_OF_THE_TIME
                await asyncio.sleep(self._paid_at - credit - time.monotonic())
                made, pace = time.monotonic(), Pace()
                body = msgspec.json.encode(await make(pace))
                self._paid_at = max(self._paid_at, made) + pace.worked / _PART_OF_THE_TIME
            large = len(body) > _WORTH_PACKING
            packed = await asyncio.to_thread(gzip.compress, body, 3) if large else b""
        finally:
            del self._making[key]
        rest = max(fresh_seconds, _REST_PER_SECOND_WORKED * pace.worked)
        self._kept.pop(key, None)
        self._kept[key] = answer = Answer(body, packed, made, time.monotonic() + rest)
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]
        return answer
