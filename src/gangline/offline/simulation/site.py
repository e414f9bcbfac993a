"""The cluster that jobs are replayed on."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from gangline.engine import Engine
from gangline.formats import kinds, wire
from gangline.formats.documents import Document
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.groups import Group
from gangline.model.holds import RoomHold
from gangline.model.maintenance import NodeExclusion, NodeWindow
from gangline.model.nodes import Node
from gangline.model.past_use import UsageRecord
from gangline.model.policy import Policy
from gangline.model.wording import count
from gangline.offline.loading.load import load
from gangline.offline.plan import take_away

GPU = "nvidia.com/gpu"
NODE_GPUS = 8
_SYNTHETIC = "the synthetic cluster"
_RACK_NODES = 8
_SPINE_RACKS = 4


class Site(Struct, frozen=True):
    documents: list[Document]
    labels: tuple[str, ...]  # the tiers of the built-in policies
    resource: str  # the accelerator that it has most of
    gpus: float
    nodes: int
    node_gpus: int  # on its largest node
    racks: dict[str, str]  # by node; a rack is a domain of the lowest tier
    rack_tier: int
    rack_gpus: int  # in its largest rack
    pools: dict[str, str]  # the label that names each
    notes: list[str]
    gpus_by_node: dict[str, int]  # of the usable nodes that have any
    windows: list[NodeWindow]  # on the replay's clock

    @property
    def synthetic(self) -> bool:
        return self.documents[0].source == _SYNTHETIC

    def engine(self, policy: Policy) -> Engine:
        engine = _emptied(self.documents, policy)[0]
        for key in list(engine.ledger.all(NodeWindow)):
            engine.remove(NodeWindow, key)
        for window in self.windows:
            engine.put(window, window.key)
        return engine


def survey(
    documents: list[Document],
    labels: tuple[str, ...] = (),
    configured: Policy | None = None,
    start: float = 0.0,
) -> Site:
    """The configured policy names the pools and the accelerators. Raises InvalidError.

    `start` is the Unix time at which a replay begins, for the documents' NodeWindows.
    """
    policy = replace(configured or Policy(), topology_labels=labels)
    engine, notes = _emptied(documents, policy)
    ledger, capacity = engine.ledger, engine.queues.capacity
    offered = [
        name
        for name in capacity
        if engine.ledger.policy.is_accelerator(name) and name in ledger.allocatable
    ]
    if not offered:
        raise InvalidError("--filename", "no usable node offers a GPU or another accelerator")
    resource = max(sorted(offered), key=capacity.__getitem__)
    per_node = ledger.allocatable[resource] * ledger.nodes.usable
    # A node that shares its cards advertises slots, several to a card.
    per_node = (per_node * (capacity[resource] / 1000 / per_node.sum())).round().astype(int)
    tier, level = engine.tree.root.levels[0]
    domains = level.domains if tier < engine.tree.root.tier else ()
    if labels and not domains:
        notes.append(f"no node has the label {labels[0]}, so there are no racks")
    windows = [
        replace(window, start=window.start - start, end=window.end - start)
        for window in ledger.all(NodeWindow).values()
        if window.end > start
    ]
    if stated := len(ledger.all(NodeWindow)):
        notes.append(
            f"the input has {count(stated, 'NodeWindow')}, of which {len(windows)} had not ended "
            f"when the first job came, at {wire.timestamp(start)}; --start sets that time"
        )
    return Site(
        documents,
        labels,
        resource,
        capacity[resource] / 1000,
        int(ledger.nodes.usable.sum()),
        max(int(per_node.max()), 1),
        {ledger.nodes.names[row]: f"{i}" for i, rack in enumerate(domains) for row in rack.rows},
        tier,
        int(level.sums(per_node).max()) if domains else 0,
        {pool: key for key in policy.pool_labels[::-1] for pool in _values(engine, key)},
        notes,
        {ledger.nodes.names[row]: int(gpus) for row, gpus in enumerate(per_node) if gpus},
        windows,
    )


def _values(engine: Engine, label: str) -> set[str]:
    return {node.labels[label] for node in engine.ledger.all(Node).values() if label in node.labels}


def _emptied(documents: list[Document], policy: Policy) -> tuple[Engine, list[str]]:
    """Nothing says when a dump's jobs end, so only what takes no accelerator stays."""
    engine, notes, *_ = load(documents, policy, 0.0)
    pods: Counter[bool] = Counter()
    for info in list(engine.ledger.pods.values()):
        booking = info.booking
        stays = bool(
            booking
            and not info.pod.ours
            and not any(map(engine.ledger.policy.is_accelerator, booking.charge))
        )
        pods[stays] += 1
        if not stays:
            take_away(engine, info)
    for kind in (Group, RoomHold, NodeExclusion, UsageRecord):  # all are about the jobs of then
        for key in list(engine.ledger.all(kind)):
            engine.remove(kind, key)
    if pods:
        notes.append(
            f"the input has {count(pods.total(), 'pod')}: {pods[False]} left out, and "
            f"{pods[True]} of other schedulers, without GPUs, kept throughout"
        )
    return engine, notes


def synthetic(nodes: int) -> list[Document]:
    """Nodes of 8 GPUs, 8 to a rack, with 4 racks under each spine."""
    room = {GPU: str(NODE_GPUS), "cpu": "128", "memory": "1Ti"}
    names = [f"node-{i:05}" for i in range(nodes)]
    bodies = [kinds.NODE.typed(metadata={"name": n}, status={"allocatable": room}) for n in names]
    for tier, (tier_name, size) in enumerate((("rack", _RACK_NODES), ("spine", _SPINE_RACKS)), 1):
        domains = list(_domains(names, tier, tier_name, size))
        names = [domain["metadata"]["name"] for domain in domains]
        bodies += domains
    return [Document(_SYNTHETIC, "", body) for body in bodies]


def _domains(names: list[str], tier: int, tier_name: str, size: int) -> Iterator[Json]:
    kind = kinds.NODE if tier == 1 else kinds.HYPERNODE
    for start in range(0, len(names), size):
        members = [
            {"type": kind.name, "selector": {"exactMatch": {"name": name}}}
            for name in names[start : start + size]
        ]
        spec = {"tier": tier, "tierName": tier_name, "members": members}
        yield kinds.HYPERNODE.typed(metadata={"name": f"{tier_name}-{start // size:04}"}, spec=spec)
