"""What an operator may tune. The defaults apply when there is no configuration file."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any

from msgspec import Struct

from gangline.model.accelerators import is_accelerator
from gangline.model.custom import CustomPolicy, Keys
from gangline.model.extender import Extender
from gangline.model.maintenance import BadNodes
from gangline.model.node_load import LoadRules, MetricsSource
from gangline.model.provisioning import Provisioning
from gangline.model.quantity import Resources
from gangline.model.runs import Defragmentation, RunRules
from gangline.model.selectors import Selector

ROOT = "root"
DEFAULT_QUEUE = "default"

Order = tuple[Any, ...]  # lower goes first; it ends with a name, so that no two are equal


def queue_for(named: str, of_namespace: str) -> str:
    """Volcano's CRDs write `default` where no queue is named, so that name counts as none."""
    return (of_namespace or DEFAULT_QUEUE) if named in ("", DEFAULT_QUEUE) else named


class ResourceScore(Struct, frozen=True):
    """Scores a node by the weighted mean of how full, or how empty, its resources would be."""

    weight: int
    packed: Mapping[str, int] = {}
    spread: Mapping[str, int] = {}


class CustomRole(Struct, frozen=True):
    name: str
    template: str
    replicas: str = ""


class CustomKind(Struct, frozen=True, kw_only=True):
    """An admin has described this kind of workload. Its fields are named by dotted paths."""

    api_version: str
    kind: str
    plural: str
    replica_specs: str = ""  # a map from role to `replicas` and `template`, as in Kubeflow
    roles: tuple[CustomRole, ...] = ()
    minimum: str = ""
    queue: str = ""
    priority_class: str = ""
    suspend: str = ""
    # The labels on its pods.
    name_label: str = ""
    role_label: str = ""
    rank_label: str = ""


class WorkloadKinds(Struct, frozen=True):
    """These are the changes to the table of workload kinds. They are read only at start-up."""

    disabled: tuple[str, ...] = ()
    kinds: tuple[CustomKind, ...] = ()


class Policy(Struct, frozen=True, kw_only=True):
    preempt: bool = True
    reclaim: bool = True
    evict_whole_gangs: bool = True  # else only pods beyond a gang's minimum
    elastic_pods_evict: bool = True  # pods beyond a gang's minimum, within their queue's share
    domains_tried: int = 8  # cleared in earnest for one gang, of those that look cheapest
    reservations: int = 1  # how many gangs of about one size may hold room on the same nodes
    reserve_after_seconds: float = 300.0
    reclaim_within_seconds: float = 12 * 3600.0  # the most that a gang waits rather than reclaim
    hold_seconds: float = 300.0  # room is kept this long for pods that a group has yet to create
    restart_hold_seconds: float = 120.0  # and this long for the successors of lost pods
    rules: RunRules = RunRules()  # for a queue that states and inherits none
    defragmentation: Defragmentation = Defragmentation()
    hard_shares: bool = False  # a queue may not borrow what other queues want
    overcommit: float | None = None  # admit groups up to this multiple of the cluster
    bad_nodes: BadNodes | None = None
    provisioning: Provisioning | None = None  # when set, gangs ask an autoscaler for nodes

    order_by_priority: bool = True
    order_by_share: bool = True
    half_life_seconds: float = 7 * 86400.0  # of past use; with 0 it does not count
    order_by_size: bool = True  # for a while, small and short jobs pass older ones

    # None packs accelerators, and keeps other pods off their nodes.
    resource_scores: tuple[ResourceScore, ...] | None = None
    spread_shares: bool = False  # shares of cards go to the emptiest node, unless the pod says
    node_affinity_weight: int = 3
    taint_weight: int = 4
    pod_affinity_weight: int = 3
    spread_weight: int = 3
    task_topology_weight: int = 1
    numa_weight: int | None = None  # with None, NUMA is left to the kubelet

    default_nodes: Selector = ()  # for a queue that names none
    # The values of these node labels name pools. The first label names the GPU model.
    pool_labels: tuple[str, ...] = ("nvidia.com/gpu.product", "volcano.sh/nodegroup-name")
    one_gpu_model: bool = True  # for the alike pods of a gang
    accelerators: frozenset[str] = frozenset()  # resources that count cards, beside the known ones
    topology_labels: tuple[str, ...] = ()  # node label keys, tightest tier first
    topology_by_default: bool = True  # a gang that states no topology prefers a tight domain
    workloads: WorkloadKinds = WorkloadKinds()
    custom: tuple[CustomPolicy, ...] = ()
    extender: Extender | None = None
    node_load: LoadRules | None = None
    metrics: MetricsSource | None = None  # of the nodes' loads

    @property
    def keys_read(self) -> Keys:
        """The policies in Python read these labels and annotations."""
        return reduce(or_, (each.code.keys for each in self.custom if each.code), Keys())

    def problems(self) -> list[str]:
        """This says how the policies in Python have failed so far."""
        return [text for each in self.custom if each.code for text in each.code.problems()]

    def is_accelerator(self, resource: str) -> bool:
        return is_accelerator(resource, self.accelerators)

    def job_order(
        self, priority: int, ranks: Order, share: float | None, seniority: Order, key: str
    ) -> Order:
        """This is a job's place in its queue. `share` is None until some of its pods are placed."""
        dominant = share if share and self.order_by_share else 0.0
        first = -priority if self.order_by_priority else 0
        return first, ranks, share is not None, dominant, seniority, key

    def queue_order(self, priority: int, branches: list[tuple[float, str]]) -> Order:
        """Queues go by priority, then by the shares of the branches where two of them part."""
        return -priority, branches

    def scores_for(self, requests: Resources) -> tuple[ResourceScore, ...] | None:
        """None also for a pod whose accelerators no score names: they are packed as ever."""
        scores = self.resource_scores
        wanted = [name for name in requests if self.is_accelerator(name)] if scores else ()
        if scores and wanted:
            named = any(name in s.packed or name in s.spread for s in scores for name in wanted)
            return scores if named else None
        return scores
