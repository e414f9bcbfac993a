"""Keeps a gang that states no topology close together, without ever refusing it a node."""

import math
from collections.abc import Sequence, Set

from gangline.engine.ledger.domains import Domain
from gangline.engine.placement import topology
from gangline.engine.placement.search import PodSet


def prefer(pod_sets: Sequence[PodSet], pods: int, root: Domain, anchors: Set[int]) -> None:
    """This gives the placers an order of all nodes, which starts in the tightest domain with room.

    Nobody asked for it, so the pods' own preferences count first. Where some pods use
    accelerators, the others, such as a launcher, go where they would anyway.
    """
    counts = topology.pods_by_placer(pod_sets)
    for placer in counts:
        placer.preferred_order = None
    weights = {
        placer: sum(
            n
            for name, n in placer.sample.charge.items()
            if placer.ledger.policy.is_accelerator(name)
        )
        for placer in counts
    }
    weights = {p: n for p, n in weights.items() if n} or dict.fromkeys(counts, 1)
    main = max(weights, key=lambda placer: weights[placer] * counts[placer])
    # A master and its workers compete for the same nodes, so all count as pods of the main kind.
    pods = min(pods, math.ceil(sum(weights[p] * counts[p] for p in weights) / weights[main]))
    room = main.favoured_room(pods)
    if not (pods := min(pods, int(room.sum()))):
        return
    found = topology.tightest(main, [(room, pods)], pods, root, root.tier, anchors)
    domain = next(found, root)
    order = topology.line_up(main, room, pods, domain, anchors)
    for placer in weights:
        placer.preferred_order = order
