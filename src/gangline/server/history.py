"""Passes the recorder's records to the writer, and serves the metrics of both."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gangline.scheduler.core import Core
from gangline.scheduler.history.recorder import Recorder

if TYPE_CHECKING:
    from gangline.history.writer import Writer

_PERIOD_SECONDS = 1.0
_BURST_PERIODS = 20  # the longest that records wait for a burst of binds to end
_CHECK_SECONDS = 600.0
_CLOSE_SECONDS = 5.0
_LABELS = ["queue", "namespace", "model"]


class History(Collector):
    """It runs on the scheduling loop, and never waits for the database."""

    def __init__(
        self, core: Core, make_writer: Callable[[], "Writer"], leading: Callable[[], bool]
    ) -> None:
        """`make_writer` loads SQLAlchemy, which is slow, so the first binds do not wait for it."""
        self._core, self._make_writer, self._leading = core, make_writer, leading
        self._writer: Writer | None = None
        self._recorder = Recorder(core, time.time)
        self._begun = False

    @asynccontextmanager
    async def recording(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._record())
        try:
            yield
        finally:
            task.cancel()
            if self._begun:
                self._pass_on(writer := await self._started_writer())
                await asyncio.to_thread(writer.close, _CLOSE_SECONDS)

    async def _started_writer(self) -> "Writer":
        if self._writer is None:
            self._writer = await asyncio.to_thread(self._make_writer)
            self._writer.start()
        return self._writer

    async def _rest(self) -> None:
        for _ in range(_BURST_PERIODS):
            await asyncio.sleep(_PERIOD_SECONDS)
            if not self._core.tasks.in_burst:
                return

    async def _record(self) -> None:
        recorder, check_at = self._recorder, time.monotonic() + _CHECK_SECONDS
        while self._core.missing():
            await asyncio.sleep(0.02)
        recorder.begin()
        self._begun = True
        await self._rest()
        writer = await self._started_writer()
        while True:
            if (dropped := writer.needs_repeat()) is not None:
                recorder.repeat(dropped)
            if time.monotonic() >= check_at:
                check_at = time.monotonic() + _CHECK_SECONDS
                recorder.totals.forget_idle(time.time())
                if self._leading():
                    recorder.check()
            self._pass_on(writer)
            await (asyncio.sleep(0.01) if recorder.behind and writer.has_room else self._rest())

    def _pass_on(self, writer: "Writer") -> None:
        try:
            writer.put(self._recorder.take(writer.has_room))
        except Exception as error:
            self._core.failed(error)

    def collect(self) -> Iterator[Metric]:
        writer, now = self._writer, time.time()
        up = not (writer and writer.problem)
        queued, written, dropped, errors = (
            (writer.queued, writer.written, writer.dropped, writer.errors) if writer else [0] * 4
        )
        yield GaugeMetricFamily("gangline_history_up", "1 unless the last write failed.", up)
        yield GaugeMetricFamily("gangline_history_queued_records", "Not yet written.", queued)
        for name, about, value in (
            ("written_records", "Records that the database has taken.", written),
            ("dropped_records", "Records that found the queue full.", dropped),
            ("errors", "Writes that failed, and will be tried again.", errors),
        ):
            yield CounterMetricFamily(f"gangline_history_{name}", about, value)
        used = CounterMetricFamily("gangline_gpu_seconds", "GPU time held.", labels=_LABELS)
        about = "The part of it that evictions threw away."
        lost = CounterMetricFamily("gangline_lost_gpu_seconds", about, labels=_LABELS)
        # A standby counts too, but a sum over the replicas must not count twice.
        for labels, total in self._recorder.totals.by_labels.items() if self._leading() else ():
            used.add_metric(labels, total.used(now))
            lost.add_metric(labels, total.lost_seconds)
        yield from (used, lost)
