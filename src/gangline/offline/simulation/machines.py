"""What happens to the nodes in a replay: failures, repairs and cordons."""

import math
from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from gangline.engine import Engine
from gangline.model.errors import InvalidError
from gangline.model.nodes import Node
from gangline.model.selectors import Taint
from gangline.offline.simulation.clock import Clock

DETECTION_SECONDS = 50.0  # until a silent node is NotReady, as by default in Kubernetes
_MOST_FAILURES = 100_000
_UNREACHABLE = tuple(
    Taint("node.kubernetes.io/unreachable", effect=effect) for effect in ("NoSchedule", "NoExecute")
)


class Failures(Struct, frozen=True, kw_only=True, rename="camel"):
    """Nodes fail at random, and independently of what runs on them."""

    node_mtbf_seconds: float  # the mean time between failures of one node
    repair_seconds: float = 4 * 3600.0
    restart_seconds: float = 60.0  # from a pod's failure until its operator makes pods again
    seed: int = 1

    def check(self, nodes: int, seconds: float) -> None:
        """Raises InvalidError if a replay of this length would have too many failures."""
        if (expected := nodes * seconds / self.node_mtbf_seconds) > _MOST_FAILURES:
            problem = f"gives {expected:,.0f} failures, past the limit of {_MOST_FAILURES:,}"
            raise InvalidError("--node-mtbf", problem)


class Span(Struct, frozen=True):
    """A node is out of use for this time."""

    node: str
    start: float
    end: float


class Residents(Protocol):
    def node_died(self, node: str) -> None: ...
    def node_found_dead(self, node: str, restart_seconds: float) -> None: ...


class Machines:
    """A seed gives the same failures under every policy."""

    def __init__(self, engine: Engine, clock: Clock, names: Iterable[str]) -> None:
        self.outages: list[Span] = []
        self.down: set[str] = set()
        self._engine, self._clock = engine, clock
        self._nodes = {name: engine.ledger.all(Node)[name] for name in sorted(names)}
        self._cordons: Counter[str] = Counter()

    def cordon(self, span: Span) -> None:
        if span.node in self._nodes and span.end > 0:
            self._clock.jobs.at(max(span.start, 0.0), self._count_cordon, span.node, 1)
            self._clock.jobs.at(span.end, self._count_cordon, span.node, -1)

    def start_failing(self, failures: Failures, residents: Residents) -> None:
        clock, rng, names = self._clock, Random(f"nodes {failures.seed}"), [*self._nodes]

        def plan_next() -> None:
            gap = rng.expovariate(len(names) / failures.node_mtbf_seconds)
            clock.nodes.at(clock.now + math.ceil(gap), fail, rng.choice(names))

        def fail(name: str) -> None:
            plan_next()
            if name not in self.down:
                until = clock.now + max(failures.repair_seconds, DETECTION_SECONDS)
                self.down.add(name)
                self.outages.append(Span(name, clock.now, until))
                residents.node_died(name)
                clock.nodes.at(clock.now + DETECTION_SECONDS, detect, name)
                clock.nodes.at(until, repair, name)

        def detect(name: str) -> None:
            self._update(name, ready=False, taints=(*self._nodes[name].taints, *_UNREACHABLE))
            residents.node_found_dead(name, failures.restart_seconds)

        def repair(name: str) -> None:
            self.down.remove(name)
            self._update(name, ready=True, taints=self._nodes[name].taints[: -len(_UNREACHABLE)])

        plan_next()

    def _count_cordon(self, name: str, change: int) -> None:
        self._cordons[name] += change
        self._update(name, cordoned=self._cordons[name] > 0)

    def _update(self, name: str, **changes: object) -> None:
        self._nodes[name] = replace(self._nodes[name], **changes)
        self._engine.put(self._nodes[name], name)
