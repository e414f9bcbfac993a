"""Nodes that are closed to work for a while. docs/nodes.md explains each value."""

import math
from datetime import UTC, datetime

from msgspec import Struct

from gangline.model.selectors import Selector, Toleration

CORDON = "node.kubernetes.io/unschedulable"
WARN_SECONDS = 3600.0


class NodeWindow(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    """An admin has booked some nodes from `start` until `end`."""

    key: str
    start: float
    end: float
    names: frozenset[str] = frozenset()
    selector: Selector | None = None  # it adds nodes to those named; the empty one adds them all
    queue: str = ""  # this queue and those below it may use the nodes; for maintenance, none may
    reason: str = ""
    evict: bool = False
    lead_seconds: float | None = None  # it keeps no pod away earlier than this before its start
    warn_seconds: float = WARN_SECONDS
    problem: str = ""

    @property
    def use(self) -> str:
        return f"queue {self.queue}" if self.queue else "maintenance"

    def __str__(self) -> str:
        until = _time(self.end) if self.end < math.inf else "it is mended"
        if self.problem:
            return f"window {self.key}, which is malformed ({self.problem}), until {until}"
        reason = f": {self.reason}" if self.reason else ""
        return f"window {self.key} ({self.use}{reason}) from {_time(self.start)} until {until}"


class FailureRule(Struct, frozen=True, kw_only=True, gc=False):
    """A node is bad once this many jobs, from this many namespaces, have just failed on it."""

    jobs: int = 3
    namespaces: int = 2
    within_seconds: float = 1800.0


class BadNodes(Struct, frozen=True, kw_only=True, gc=False):
    """The admin's settings."""

    conditions: tuple[str, ...] = ()  # each as Type=Status
    failures: FailureRule | None = None
    exclude_seconds: float = 3600.0
    max_percent: int = 10

    def cap(self, nodes: int) -> int:
        """At most this many of so many nodes are excluded. That may be one, but never the last."""
        return max(min(max(nodes * self.max_percent // 100, 1), nodes - 1), 0)


class NodeExclusion(Struct, frozen=True, kw_only=True, gc=False):
    """New work keeps off the node that `key` names."""

    key: str
    since: float
    until: float
    condition: str = ""  # it ends early once the node no longer has this
    message: str = ""


class Exclusions(Struct, frozen=True, eq=False, gc=False):
    """These are the bad nodes as the leader sees them now. Its NodeExclusion objects follow."""

    closed: dict[str, NodeExclusion] = {}
    over_cap: dict[str, NodeExclusion] = {}  # these are used only when no other node has room


def passes_cordons(tolerations: tuple[Toleration, ...]) -> bool:
    """A DaemonSet's pods name this taint. A blanket toleration, which many jobs have, does not."""
    return any(toleration.key == CORDON for toleration in tolerations)


def _time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"
