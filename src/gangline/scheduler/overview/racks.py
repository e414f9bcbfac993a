"""The pool and the rack under which a node is shown."""

from gangline.engine import Engine
from gangline.model.nodes import Node
from gangline.model.policy import Policy
from gangline.scheduler.overview.slices import Sliced, batches

# For nodes that are in no HyperNode and no configured tier.
_PLACE_LABELS = (
    "topology.kubernetes.io/rack",
    "sandbox.gangline.io/rack",
    "topology.kubernetes.io/zone",
)


def pool_of(policy: Policy, node: Node | None) -> str:
    return next(filter(None, map(node.labels.get, policy.pool_labels)), "") if node else ""


def racks_of(engine: Engine) -> Sliced[dict[str, str]]:
    """This gives each node's tightest network domain, by the node's name."""
    racks, names = dict[str, str](), list(engine.ledger.nodes.names)
    # Parents come first, so the tightest wins.
    domains = [domain for domain in engine.tree.root.walk() if domain.name]
    for nodes in batches(list(engine.ledger.all(Node).values())):
        for node in nodes:
            racks[node.key] = next(filter(None, map(node.labels.get, _PLACE_LABELS)), "")
        yield
    for domain in domains:
        racks |= {names[row]: domain.name for row in domain.rows.tolist()}
        yield
    return racks
