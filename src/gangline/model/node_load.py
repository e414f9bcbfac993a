"""The measured load of nodes, and how it counts."""

from collections.abc import Mapping

from msgspec import Struct, field

from gangline.model.quantity import CPU, MEMORY, Resources


class MetricsSource(Struct, frozen=True, kw_only=True):
    type: str  # prometheus, prometheus_adaptor or elasticsearch
    address: str = ""
    interval_seconds: float = 30.0
    verify_tls: bool = True
    # For Elasticsearch.
    index: str = "metricbeat-*"
    hostname_field: str = "host.hostname"
    username: str = ""
    password: str = ""


class LoadRules(Struct, frozen=True, kw_only=True):
    """Loads are parts of a node's CPU or memory, from 0 to 1."""

    weight: int = 5
    weights: Mapping[str, int] = field(default_factory=lambda: {CPU: 1, MEMORY: 1})
    thresholds: Mapping[str, float] = field(default_factory=lambda: {CPU: 0.8, MEMORY: 0.8})
    # A pod that is too new to be measured is taken to use this part of its requests, or `least`.
    request_ratio: float = 0.7
    least: Resources = field(default_factory=lambda: {CPU: 250, MEMORY: 200 * 2**20})
    # On a node with this load, that estimate is multiplied by the factor.
    risk_threshold: float = 0.6
    risk_factor: float = 1.2

    def overloaded(self, loads: "NodeLoads") -> "Overloaded":
        def above(resource: str, most: float) -> frozenset[str]:
            return frozenset(n for n, load in loads.measured[resource].items() if load > most)

        return Overloaded({name: above(name, most) for name, most in self.thresholds.items()})


class NodeLoads(Struct, frozen=True, eq=False):
    """Both are by resource and node. The ledger has at most one, under the key ""."""

    measured: Mapping[str, Mapping[str, float]]
    booked: Mapping[str, Mapping[str, int]]  # for the pods that are old enough to be measured


class Overloaded(Struct, frozen=True):
    """These nodes are above a threshold. That changes far less often than their loads do."""

    by_resource: Mapping[str, frozenset[str]]
