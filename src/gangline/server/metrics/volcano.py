"""The common metrics of Volcano's scheduler, under its names, labels and units."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from prometheus_client import Histogram
from prometheus_client.core import (
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector

from gangline.engine import Job
from gangline.model.quantity import CPU, MEMORY, PODS, Resources, add
from gangline.scheduler.core import Core

_ACTIONS = ("enqueue", "allocate", "backfill", "preempt", "reserve")
_MILLISECONDS = (0.2, 1, 5, 25, 100, 250, 1000, 5000)
_WAITING_JOBS = 1000  # have a series each, and so do the jobs that were placed last


class PluginLatency(Collector):
    """Only a site's own code is timed: its policies in Python, and its extender."""

    def __init__(self) -> None:
        self._histogram = Histogram(
            "volcano_plugin_scheduling_latency_milliseconds",
            "Time spent on one round of calls to a policy, or on one call to the extender.",
            ["plugin", "OnSession"],
            buckets=_MILLISECONDS,
            registry=None,
        )

    def observe(self, plugin: str, hook: str, seconds: float) -> None:
        self._histogram.labels(plugin, hook).observe(1000 * seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._histogram.collect()


class VolcanoMetrics(Collector):
    """This collector derives Volcano's metrics when scraped, so they cost scheduling nothing."""

    def __init__(
        self, core: Core, leading: Callable[[], bool], decisions: Histogram, waits: Histogram
    ) -> None:
        self._core, self._leading = core, leading
        self._histograms = {
            "e2e_scheduling": (decisions, "Time spent on one try at a job."),
            "e2e_job_scheduling": (waits, "Time from a pod's creation to its bind."),
        }
        self._actions = Histogram(
            "volcano_action_scheduling_latency_milliseconds",
            "Time spent on one try at a job, by the action that settled it.",
            ["action"],
            buckets=_MILLISECONDS,
            registry=None,
        )
        self._observers = {name: self._actions.labels(name).observe for name in _ACTIONS}

    def decided(self, seconds: float) -> None:
        if action := self._core.last_action:
            self._observers[action](1000 * seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._actions.collect()
        for name, (histogram, about) in self._histograms.items():
            yield _in_milliseconds(f"volcano_{name}_latency_milliseconds", about, histogram)
        # As a counter, the client library would add _total to its name.
        attempts = self._core.counts["preemptions"]
        yield UnknownMetricFamily("volcano_total_preemption_attempts", "Sets of victims.", attempts)
        # Volcano's standbys export none of these, so dashboards add up the replicas.
        if self._leading():
            yield from [*self._waiting(), *self._queues()]  # all read at one moment
            about = "Pods in the last set of victims."
            yield GaugeMetricFamily(
                "volcano_pod_preemption_victims", about, self._core.last_victims
            )
            yield self._durations(time.time())

    def _durations(self, now: float) -> Metric:
        """The dashboards look for an increase, so a gang's series rises while it waits."""
        jobs = self._core.ledger.jobs
        waiting = (job for job in self._core.engine.parked if job.placed < job.minimum)
        ends: dict[Job, float] = {jobs[key]: at for key, at in self._core.placed_at if key in jobs}
        ends |= dict.fromkeys(islice(waiting, _WAITING_JOBS), now)
        family = GaugeMetricFamily(
            "volcano_e2e_job_scheduling_duration",
            "Milliseconds from a job's creation until it was last placed, or until now.",
            labels=["job_namespace", "job_name", "queue"],
        )
        # A pod and the groups of several APIs may share a name.
        series = {(*job.name.split("/"), job.queue): at - job.created for job, at in ends.items()}
        for labels, seconds in series.items():
            family.add_metric(labels, 1000 * max(seconds, 0))
        return family

    def _waiting(self) -> Iterator[Metric]:
        jobs = [job for job in self._core.engine.parked if job.placed < job.minimum]
        yield GaugeMetricFamily("volcano_unschedule_job_count", "Gangs that wait.", len(jobs))
        missing: Counter[str] = Counter()
        for job in jobs:
            if job.grouped:
                missing[job.name.partition("/")[2]] += job.minimum - job.placed
        about = "Pods that a waiting group lacks of its minimum."
        tasks = GaugeMetricFamily("volcano_unschedule_task_count", about, labels=["job_id"])
        for name, pods in missing.items():
            tasks.add_metric([name], pods)
        yield tasks

    def _queues(self) -> Iterator[Metric]:
        queues = self._core.engine.queues

        def requested(name: str) -> Resources:
            total: dict[str, int] = {}
            for account in queues.accounts(name):
                add(total, account.demand)
            return total

        for measure, amounts in (
            ("allocated", queues.allocated),
            ("request", requested),
            ("deserved", queues.deserved.__getitem__),
            ("capacity", lambda name: queues.paths[name][0].capability),
            ("real_capacity", queues.ceilings().__getitem__),
        ):
            yield from _resources(measure, {name: amounts(name) for name in queues.paths})
        shares = {name: queues.share(name) for name in queues.paths}
        weights = {name: path[0].weight for name, path in queues.paths.items()}
        yield _by_queue("share", "Usage over deserved.", shares)
        yield _by_queue("overused", "1 above its share.", {q: s > 1 for q, s in shares.items()})
        yield _by_queue("weight", "A queue's weight.", {**weights})


def _by_queue(name: str, about: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"volcano_queue_{name}", about, labels=["queue_name"])
    for queue, value in values.items():
        family.add_metric([queue], value)
    return family


def _resources(measure: str, by_queue: dict[str, Resources]) -> Iterator[Metric]:
    """Queues count in thousandths, and so does Volcano for all but memory and pods."""
    for unit, resource, scale in (("milli_cpu", CPU, 1), ("memory_bytes", MEMORY, 1000)):
        values = {queue: amounts.get(resource, 0) / scale for queue, amounts in by_queue.items()}
        yield _by_queue(f"{measure}_{unit}", f"A queue's {measure} {resource}.", values)
    name, about = f"volcano_queue_{measure}_scalar_resources", "Other resources, in thousandths."
    scalars = GaugeMetricFamily(name, about, labels=["queue_name", "resource"])
    for queue, amounts in by_queue.items():
        for resource in sorted(amounts.keys() - {CPU, MEMORY}):
            scalars.add_metric(
                [queue, resource], amounts[resource] / (1000 if resource == PODS else 1)
            )
    yield scalars


def _in_milliseconds(name: str, about: str, seconds: Histogram) -> Metric:
    samples = [sample for family in seconds.collect() for sample in family.samples]
    buckets = [
        (bound if bound == "+Inf" else f"{float(bound) * 1000:g}", sample.value)
        for sample in samples
        if (bound := sample.labels.get("le"))
    ]
    total = next(sample.value for sample in samples if sample.name.endswith("_sum"))
    return HistogramMetricFamily(name, about, buckets, total * 1000)
