"""The CPU and memory of its node that a pod takes through its devices."""

from collections.abc import Iterable

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.dra.claims import Claims
from gangline.model.devices import NANO, ClaimCost, Device, NodeCost, Result
from gangline.model.pods import ClaimGrant, NodeCostGrant
from gangline.model.quantity import add, amount
from gangline.model.reasons import Reason

Veto = tuple[Reason, str]


def node_cost(claims: Claims, info: PodInfo, grants: Iterable[ClaimGrant]) -> NodeCostGrant | None:
    """This returns what the devices cost the pod's node, or None if they cost nothing."""
    costs = []
    for grant in grants:
        priced = [
            (cost, _mapped(cost, device, result))
            for result in grant.allocation.results
            if (device := claims.pools.device(result.device))
            for cost in device.node_costs
        ]
        if priced:
            users = next((ref.containers for ref in info.pod.claims if ref.key == grant.key), ())
            costs.append(_claim_cost(grant.key, users, priced))
    if not costs:
        return None
    total, covered = _total(costs), info.pod.shape.pod_level_spare
    return NodeCostGrant(tuple(costs), {r: n for r, n in total.items() if r not in covered})


def _mapped(cost: NodeCost, device: Device, result: Result) -> int:
    """A device that is taken whole consumes all of its capacity."""
    if not cost.capacity_key:
        return cost.multiplier
    sizes = {name: each.value for name, each in device.capacity.items()}
    consumed = sizes if result.consumed is None else dict(result.consumed)
    return consumed.get(cost.capacity_key, 0) * cost.multiplier // NANO


def _claim_cost(key: str, users: tuple[str, ...], priced: list[tuple[NodeCost, int]]) -> ClaimCost:
    parts = dict[str, int](), dict[str, int](), dict[str, int]()
    for cost, mapped in priced:
        for part, nanos in zip(parts, (mapped, cost.per_pod, cost.per_container), strict=True):
            add(part, {cost.resource: amount(cost.resource, f"{nanos}n")})
    return ClaimCost(key, users, *parts, all(cost.as_map for cost, _ in priced))


def _total(costs: Iterable[ClaimCost]) -> dict[str, int]:
    total: dict[str, int] = {}
    for cost in costs:
        add(total, cost.mapped)
        add(total, cost.per_pod)
        add(total, cost.per_container, len(cost.containers))
    return total


def veto(
    ledger: Ledger, claims: Claims, info: PodInfo, row: int, grant: NodeCostGrant
) -> Veto | None:
    """This says why the pod cannot pay that on this node, if it cannot."""
    shape, named = info.pod.shape, {ref.key for ref in info.pod.claims}
    for cost in grant.claims:
        if cost.key not in named:
            text = "whose devices cost node resources, which only a claim can ask for"
            return Reason.UNSUPPORTED, text
        if cost.mapped and claims.records[cost.key].holders.keys() - {info}:
            text = f"of no use while claim {cost.key}, which maps node resources, has another pod"
            return Reason.NO_ROOM, text
    for name, units in _total(grant.claims).items():
        if units > shape.pod_level_spare.get(name, units):
            return Reason.NEVER_FITS, f"whose devices cost more {name} than spec.resources leaves"
    for room, reason, text in (
        (ledger.allocatable, Reason.NEVER_FITS, "too small for the {} that its devices cost"),
        (ledger.free, Reason.NO_ROOM, "without the {} free that its devices cost"),
    ):
        for name, units in grant.extra.items():
            if name not in room or room[name].item(row) < units + shape.requests.get(name, 0):
                return reason, text.format(name)
    return None
