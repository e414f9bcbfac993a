"""The controllers' metrics, under the names that dashboards for the upstream ones use."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector

from gangline.controllers import jobflow, mpi_status
from gangline.formats import keys, kinds
from gangline.model.policy import queue_for
from gangline.scheduler.reconcile.runner import Runner

_PHASES = ("Pending", "Inqueue", "Running", "Unknown", "Completed")


class JobMetrics(Collector):
    """Gauges are read from the watched objects, so those of a deleted object go with it."""

    def __init__(self, runner: Runner, leading: Callable[[], bool]) -> None:
        self._runner, self._leading = runner, leading

    def collect(self) -> Iterator[Metric]:
        if "mpijob" in self._runner.controllers:
            yield from self._mpi_jobs()
        if "queue" in self._runner.controllers:
            yield from self._queues()
        if "jobflow" in self._runner.controllers:
            yield from self._flows()

    def _flows(self) -> Iterator[Metric]:
        for phase, name in jobflow.COUNTERS.items():
            # A counter's name would get the suffix _total, which Volcano's lacks.
            about = f"JobFlows that this process has marked {phase}."
            metric = UnknownMetricFamily(name, about, labels=("jobflow_namespace",))
            for key, count in sorted(self._runner.counts.items()):
                if key.startswith(f"{name}/"):
                    metric.add_metric((key.partition("/")[2],), count)
            yield metric

    def _mpi_jobs(self) -> Iterator[Metric]:
        for condition, name in mpi_status.COUNTERS.items():
            about = f"MPIJobs that this process has marked {condition}."
            yield CounterMetricFamily(name, about, self._runner.counts[name])
        yield GaugeMetricFamily("mpi_operator_is_leader", "1 on the leader.", self._leading())
        labels = ("launcher", "namespace")
        info = GaugeMetricFamily("mpi_operator_job_info", "Each MPIJob's launcher.", labels=labels)
        for job in self._runner.cache.all(kinds.BATCH_JOB).values():
            meta = job.metadata
            if meta.controller and meta.controller.kind == kinds.MPI_JOB.name:
                info.add_metric((meta.name, meta.namespace), 1)
        yield info

    def _queues(self) -> Iterator[Metric]:
        cache = self._runner.cache
        defaults = {
            name: namespace.metadata.annotations.get(keys.QUEUE_NAME, "")
            for name, namespace in cache.all(kinds.NAMESPACE).items()
        }
        groups = Counter(
            (
                queue_for(group.queue, defaults.get(group.metadata.namespace, "")),
                group.status.phase or "Pending",
            )
            for group in cache.all(kinds.VOLCANO_GROUP).values()
        )
        for phase in _PHASES:
            name = f"volcano_queue_pod_group_{phase.lower()}_count"
            gauge = GaugeMetricFamily(name, f"Groups that are {phase}.", labels=("queue_name",))
            for queue in sorted({"default", *cache.all(kinds.QUEUE)}):
                gauge.add_metric((queue,), groups[queue, phase])
            yield gauge
