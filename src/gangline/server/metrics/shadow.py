"""Where `run --shadow` would have decided otherwise."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gangline.scheduler.shadow import Difference, Shadow


class ShadowMetrics(Collector):
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def collect(self) -> Iterator[Metric]:
        about = "that Gangline would treat otherwise than their scheduler does."
        gangs = GaugeMetricFamily("gangline_shadow_gangs", f"Gangs {about}", labels=["finding"])
        gpus = GaugeMetricFamily("gangline_shadow_gpus", f"GPUs {about}", labels=["finding"])
        for difference in Difference:
            found = [each for each in self._shadow.findings if each.difference is difference]
            gangs.add_metric([difference.value], len(found))
            gpus.add_metric([difference.value], sum(each.gpus for each in found))
        gpus.add_metric(["stranded"], self._shadow.stranded)
        yield from (gangs, gpus)
