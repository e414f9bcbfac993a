"""Prometheus metrics. Gauges are read from the ledger when they are scraped."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gangline import version
from gangline.engine import NodeHealth
from gangline.model.api import Lane
from gangline.scheduler.core import Core
from gangline.scheduler.shadow import Shadow
from gangline.server.metrics.controllers import JobMetrics
from gangline.server.metrics.hami import CardMetrics
from gangline.server.metrics.shadow import ShadowMetrics
from gangline.server.metrics.volcano import VolcanoMetrics
from gangline.server.pace import Pace

_JOB_LABELS = frozenset({"job_name", "job_id", "pod", "launcher"})
_STALL_PERIOD = 0.05
_JOBS_AT_ONCE = 500
_COUNTERS = {
    "decisions": "Tries at a job.",
    "binds": "Pods bound.",
    "bind_errors": "Bindings that were refused or got no answer.",
    "preemptions": "Sets of victims chosen.",
    "evictions": "Pods evicted.",
    "moves": "Pods evicted in order to defragment. They count as evictions too.",
    "evictions_refused": "Evictions that the API server refused.",
    "gangs_released": "Partial gangs whose pods were given back.",
    "events_dropped": "Events that were not recorded.",
    "malformed_objects": "Objects set aside as malformed.",
    "extender_failures": "Rounds of questions about a job in which the extender failed.",
    "internal_errors": "Unexpected exceptions. Each is logged, and other work goes on.",
}


class _Part(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]


class Metrics(Collector):
    """This collector serves Gangline's own metrics."""

    def __init__(self, core: Core, leading: Callable[[], bool]) -> None:
        self._core, self._leading = core, leading
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        Info("gangline_build", "The release.", registry=self.registry).info({"version": version()})
        self.registry.register(self)
        if core.runner:
            self.registry.register(JobMetrics(core.runner, leading))
        if isinstance(core, Shadow):
            self.registry.register(ShadowMetrics(core))
            self._leading = lambda: False
        self.registry.register(CardMetrics(core.ledger))
        decisions = Histogram(
            "gangline_decision_seconds",
            "Time spent on one try at a job.",
            buckets=(0.0002, 0.001, 0.005, 0.025, 0.1, 0.25, 1, 5),
            registry=self.registry,
        )
        self._decisions = decisions
        self._waits = Histogram(
            "gangline_pod_wait_seconds",
            "Time from a pod's creation to its bind.",
            buckets=(1, 2, 5, 15, 60, 300, 1800, 7200, 86400),
            registry=self.registry,
        )
        self._volcano = VolcanoMetrics(core, self._leading, decisions, self._waits)
        self.registry.register(self._volcano)

    def decided(self, seconds: float) -> None:
        self._decisions.observe(seconds)
        self._volcano.decided(seconds)

    async def scrape(self, job_names: bool = True) -> bytes:
        """The scheduler gets turns between families. So a collector yields a large one in
        parts, and must expect the ledger to change at each `yield`.
        """
        pace, texts = Pace(), dict[str, list[bytes]]()
        for family in self.registry.collect():
            if not job_names:
                family.samples = [s for s in family.samples if _JOB_LABELS.isdisjoint(s.labels)]
            text = generate_latest(_Part(family))
            parts = texts.setdefault(family.name, [])
            parts.append(text.split(b"\n", 2)[2] if parts else text)  # HELP and TYPE come once
            await pace.rest()
        return b"".join(part for parts in texts.values() for part in parts)

    async def watch_for_stalls(self) -> None:
        """A stall shows as a sleep that ends late, by up to one period less than it lasted."""
        stall = Gauge(
            "gangline_longest_stall_seconds",
            "The longest that the event loop has been held up.",
            registry=self.registry,
        )
        longest = 0.0
        while True:
            began = time.monotonic()
            await asyncio.sleep(_STALL_PERIOD)
            longest = max(longest, time.monotonic() - began - _STALL_PERIOD)
            stall.set(longest)

    def bound(self, waits: list[float]) -> None:
        while waits:
            self._waits.observe(waits.pop())

    def collect(self) -> Iterator[Metric]:
        core = self._core
        for name, about in _COUNTERS.items():
            yield CounterMetricFamily(f"gangline_{name}", about, core.counts[name])
        yield GaugeMetricFamily("gangline_ready", "1 once all is loaded.", not core.missing())
        yield GaugeMetricFamily("gangline_leading", "1 while it schedules.", self._leading())
        nodes = int(core.ledger.nodes.present.sum())
        yield GaugeMetricFamily("gangline_nodes", "Nodes in the ledger.", nodes)
        yield GaugeMetricFamily("gangline_pods", "Pods in the ledger.", core.engine.pod_count)
        queued = GaugeMetricFamily(
            "gangline_queued_writes", "Writes not yet sent.", labels=["lane"]
        )
        for lane in Lane:
            queued.add_metric([lane.name.lower()], core.tasks.queued(lane))
        yield queued
        yield self._bad_nodes()
        yield self._policy_failures()
        yield from self._waiting()
        yield from self._queues()
        yield from self._past_use()

    def _policy_failures(self) -> Metric:
        about = "Calls of a policy in Python that failed."
        family = CounterMetricFamily("gangline_policy_failures", about, labels=["policy", "hook"])
        for each in self._core.ledger.policy.custom:
            for hook, calls in each.code.failures.items() if each.code else ():
                family.add_metric([each.name, hook], calls)
        return family

    def _bad_nodes(self) -> Metric:
        exclusions = self._core.engine.upkeep(NodeHealth).exclusions
        about, labels = "1 for each node that is found bad.", ["node", "cause", "state"]
        family = GaugeMetricFamily("gangline_bad_node", about, labels=labels)
        for state, nodes in (("excluded", exclusions.closed), ("capped", exclusions.over_cap)):
            for name, each in nodes.items():
                family.add_metric([name, each.condition or "failures", state], 1)
        return family

    def _waiting(self) -> Iterator[Metric]:
        engine, pods = self._core.engine, Counter[tuple[str, str]]()
        jobs = list(engine.parked)
        family = GaugeMetricFamily(
            "gangline_waiting_pods", "By reason.", labels=["queue", "reason"]
        )
        for start in range(0, len(jobs), _JOBS_AT_ONCE):
            pods.update(
                (job.queue, refusal.reason.value)
                for job in jobs[start : start + _JOBS_AT_ONCE]
                for info in job.waiting()
                if not info.pod.placeholder
                if (refusal := engine.refusal(info))
            )
            yield family  # still empty
        for labels, count in pods.items():
            family.add_metric(labels, count)
        yield family

    def _past_use(self) -> Iterator[Metric]:
        """A standby counts nothing until it leads."""
        past = self._core.engine.past_use
        about = "GPUs held on average, with older use counting for less."
        queues = GaugeMetricFamily("gangline_queue_past_use_gpus", about, labels=["queue"])
        namespaces = GaugeMetricFamily(
            "gangline_namespace_past_use_gpus", about, labels=["queue", "namespace"]
        )
        for queue, use in past.record(time.time()).queues.items():
            queues.add_metric([queue], use.gpus)
            for namespace, gpus in use.namespaces.items():
                namespaces.add_metric([queue, namespace], gpus)
        yield from (queues, namespaces)

    def _queues(self) -> Iterator[Metric]:
        queues = self._core.engine.queues
        for name, about, by_queue in (
            (
                "allocated",
                "What a queue's placed pods hold.",
                {q: queues.allocated(q) for q in queues.paths},
            ),
            ("deserved", "A queue's fair share at present.", queues.deserved),
        ):
            family = GaugeMetricFamily(
                f"gangline_queue_{name}", about, labels=["queue", "resource"]
            )
            for queue, amounts in by_queue.items():
                for resource, thousandths in amounts.items():
                    family.add_metric([queue, resource], thousandths / 1000)
            yield family
