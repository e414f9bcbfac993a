"""What an operator may tune. The defaults apply when there is no configuration file."""

from collections.abc import Mapping

from msgspec import Struct

from gangline.model.selectors import Selector

ROOT = "root"
DEFAULT_QUEUE = "default"


class ResourceScore(Struct, frozen=True):
    """Scores a node by the weighted mean of how full, or how empty, its resources would be."""

    weight: int
    packed: Mapping[str, int] = {}
    spread: Mapping[str, int] = {}


class Policy(Struct, frozen=True, kw_only=True):
    preempt: bool = True
    reclaim: bool = True
    reservations: int = 2  # how many waiting gangs may hold room at once
    reserve_after_seconds: float = 300.0
    overcommit: float | None = None  # admit groups up to this multiple of the cluster

    order_by_priority: bool = True
    order_by_share: bool = True

    # None packs accelerators, and keeps other pods off their nodes.
    resource_scores: tuple[ResourceScore, ...] | None = None
    node_affinity_weight: int = 3
    taint_weight: int = 4
    pod_affinity_weight: int = 3
    spread_weight: int = 3

    default_nodes: Selector = ()  # for a queue that names none
    topology_labels: tuple[str, ...] = ()  # node label keys, tightest tier first
