"""Passes the recorder's records to the writer, and serves the metrics of both."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gangline.history.writer import Writer
from gangline.scheduler.core import Core
from gangline.scheduler.history.recorder import Recorder

_PERIOD_SECONDS = 1.0
_CHECK_SECONDS = 600.0
_CLOSE_SECONDS = 5.0
_LABELS = ["queue", "namespace", "model"]


class History(Collector):
    """It runs on the scheduling loop, and never waits for the database."""

    def __init__(self, core: Core, writer: Writer, leading: Callable[[], bool]) -> None:
        self._core, self._writer, self._leading = core, writer, leading
        self._recorder = Recorder(core, time.time)
        self._begun = False

    @asynccontextmanager
    async def recording(self) -> AsyncIterator[None]:
        self._writer.start()
        task = asyncio.create_task(self._record())
        try:
            yield
        finally:
            task.cancel()
            if self._begun:
                self._pass_on()
            await asyncio.to_thread(self._writer.close, _CLOSE_SECONDS)

    async def _record(self) -> None:
        recorder, check_at = self._recorder, time.monotonic() + _CHECK_SECONDS
        while self._core.missing():
            await asyncio.sleep(0.02)
        recorder.begin()
        self._begun = True
        while True:
            if (dropped := self._writer.needs_repeat()) is not None:
                recorder.repeat(dropped)
            if time.monotonic() >= check_at:
                check_at = time.monotonic() + _CHECK_SECONDS
                recorder.totals.forget_idle(time.time())
                if self._leading():
                    recorder.check()
            self._pass_on()
            hurry = recorder.behind and self._writer.has_room
            await asyncio.sleep(0.01 if hurry else _PERIOD_SECONDS)

    def _pass_on(self) -> None:
        try:
            self._writer.put(self._recorder.take(self._writer.has_room))
        except Exception as error:
            self._core.failed(error)

    def collect(self) -> Iterator[Metric]:
        writer, now = self._writer, time.time()
        up = not writer.problem
        yield GaugeMetricFamily("gangline_history_up", "1 unless the last write failed.", up)
        yield GaugeMetricFamily(
            "gangline_history_queued_records", "Not yet written.", writer.queued
        )
        for name, about, value in (
            ("written_records", "Records that the database has taken.", writer.written),
            ("dropped_records", "Records that found the queue full.", writer.dropped),
            ("errors", "Writes that failed, and will be tried again.", writer.errors),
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
