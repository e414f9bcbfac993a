"""How many GPUs one bound pod holds, in cards, however they are advertised."""

import re
from collections.abc import Iterator

from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo, State
from gangline.engine.plugins.dra.plugin import DraPlugin
from gangline.engine.plugins.dra.pools import Pool
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.model.cards import WHOLE, thousandths
from gangline.model.devices import Claim, Device, Result
from gangline.model.nodes import Node
from gangline.model.pods import ClaimGrant, held_in

_MIG_SLICES = re.compile(r"nvidia\.com/mig-([1-7])g\b")
_REPLICAS = "nvidia.com/gpu.replicas"  # time-slicing advertises each card so many times


class Holding(Struct, gc=False):
    gpus: float = 0.0
    model: str = ""
    devices: tuple[str, ...] = ()  # empty where the kubelet picks the cards
    claims: tuple[str, ...] = ()  # the UIDs of its claims that other pods may name too
    claimed_gpus: float = 0.0  # the part of `gpus` that is theirs


def holding_of(ledger: Ledger, info: PodInfo) -> Holding:
    """For a finished pod this is what it held, but for the devices of its claims."""
    pod, policy, held = info.pod, ledger.policy, Holding()
    row = ledger.nodes.rows.get(pod.node)
    node = None if row is None else ledger.nodes.at[row]
    booking = info.booking
    if booking is None and row is not None:
        booking = ledger.booking(info, row, State.BOUND, pod.grants)
    if pod.claims and info.booking:
        _add_claims(held, ledger, info, node)
    by_claim = bool(held.gpus)
    if pod.grants and (shares := held_in(pod.grants)):
        cards = None if row is None else ledger.plugin(GpuSharePlugin).occupancy.at.get(row)
        ids = tuple(dict.fromkeys(share.card for share in shares.shares))
        known = (cards.cards[card].model for card in ids if cards and card in cards.cards)
        held.devices, held.model = held.devices + ids, next(known, held.model)
    for resource, units in (booking.charge if booking else info.charge).items():
        if not policy.is_accelerator(resource) or resource.startswith("deviceclass/"):
            continue
        # A claim may stand in for an extended resource that the node does not advertise.
        if not by_claim or (node and node.allocatable.get(resource)):
            held.gpus += units / WHOLE * (_size(resource, node) if node else 1)
            held.model = held.model or resource
    if held.gpus and node and policy.pool_labels:
        held.model = node.labels.get(policy.pool_labels[0]) or held.model
    return held


def allocated(ledger: Ledger, info: PodInfo) -> Iterator[ClaimGrant]:
    """A bound pod's devices are on its claims, rather than in its booking."""
    assert info.booking
    granted = {grant.key for grant in info.booking.grants if isinstance(grant, ClaimGrant)}
    for ref in info.pod.claims:
        claim = ledger.all(Claim).get(ref.key)
        if claim and claim.allocation and claim.key not in granted:
            yield ClaimGrant(claim.key, claim.uid, claim.spec, claim.allocation)


def part_of(pool: Pool, device: Device, result: Result) -> int:
    if result.consumed is None:
        parts = [thousandths(n, pool.budgets.get(counter, 0)) for counter, n in device.counters]
    else:
        sizes = device.capacity
        parts = [thousandths(n, sizes[name].value) for name, n in result.consumed if name in sizes]
    return max(parts, default=WHOLE)


def _size(resource: str, node: Node) -> float:
    """This is how much of a card one unit of a device plugin's resource is."""
    if resource in node.cards.shared or not resource.startswith("nvidia.com/"):
        return 1
    product = node.labels.get("nvidia.com/gpu.product", "")
    if found := _MIG_SLICES.match(resource) or re.search(r"-MIG-([1-7])g\b", product):
        return int(found[1]) / (4 if "A30" in product else 7)
    replicas = node.labels.get(_REPLICAS, "")
    return 1 / max(int(replicas), 1) if replicas.isdecimal() else 1


def _add_claims(held: Holding, ledger: Ledger, info: PodInfo, node: Node | None) -> None:
    """Only the devices of a GPU's driver count, and not network cards or IMEX channels."""
    pools = ledger.plugin(DraPlugin).claims.settle().by_reach.get(node.key if node else "", {})
    named = {ref.key for ref in info.pod.claims if not ref.template}
    for grant in allocated(ledger, info):
        parts = 0
        for result in grant.allocation.results:
            driver, pool = result.device[0], pools.get(result.device[:2])
            if result.admin or not ledger.policy.is_accelerator(f"/{driver.partition('.')[0]}"):
                continue
            device = pool.devices.get(result.device) if pool else None
            parts += part_of(pool, device, result) if pool and device else WHOLE
            product = device.attributes.get(f"{driver}/productName") if device else None
            held.model = held.model or (str(product[1]) if product else driver)
            held.devices += ("/".join(result.device),)
        held.gpus += parts / WHOLE
        if parts and grant.key in named:
            held.claims += (grant.uid,)
            held.claimed_gpus += parts / WHOLE
