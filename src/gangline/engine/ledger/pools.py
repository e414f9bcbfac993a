"""Pools: the nodes that share a value of one of the policy's pool labels, such as a GPU model."""

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.nodes import Mask, Nodes
from gangline.model.nodes import Node
from gangline.model.policy import Policy


class PoolClass(Struct, frozen=True, eq=False):
    """These nodes have one GPU model, and are in the same of the pools that have quotas."""

    model: str
    pools: tuple[str, ...]
    nodes: Mask


def pools_of(node: Node | None, policy: Policy) -> tuple[str, ...]:
    values = map(node.labels.get, policy.pool_labels) if node else ()
    return tuple(dict.fromkeys(filter(None, values)))


def in_pool(nodes: Nodes, policy: Policy, pool: str) -> Mask:
    mask = np.zeros(nodes.size, bool)
    for key in policy.pool_labels:
        column, ids = nodes.label(key)
        mask |= column == ids.get(pool, -1)
    return mask


def pool_classes(nodes: Nodes, policy: Policy, named: tuple[str, ...]) -> list[PoolClass]:
    """The first pool label names the model. Without it, a node's pools with quotas stand for it."""

    def divide() -> list[PoolClass]:
        nodes.reading(*policy.pool_labels)
        rows: dict[tuple[str, tuple[str, ...]], list[int]] = {}
        for row, node in enumerate(nodes.at):
            if node:
                pools = tuple([pool for pool in pools_of(node, policy) if pool in named])
                model = node.labels.get(policy.pool_labels[0]) or ",".join(pools)
                rows.setdefault((model, pools), []).append(row)
        classes = [PoolClass(*key, np.zeros(nodes.size, bool)) for key in sorted(rows)]
        for each in classes:
            each.nodes[rows[each.model, each.pools]] = True
        return classes

    return nodes.cached_by_layout(("pool classes", policy.pool_labels, named), divide)
