"""What a pod asks of cards. A request is valid or it is refused: it never counts as absent."""

import re
from collections.abc import Mapping, Sequence

from gangline.formats.hami.hooks.table import hook_for
from gangline.formats.hami.protocol import Vendor
from gangline.formats.hami.stated import FALSE, TRUE, Stated, chosen, field, words
from gangline.formats.hami.vendors import Vendors
from gangline.model import quantity
from gangline.model.cards import (
    CardAsk,
    CardFilter,
    CardPolicy,
    CardRequest,
    NameFilter,
    Prefer,
    Stage,
)
from gangline.model.errors import InvalidError, UnsupportedError

NODE_POLICY = "hami.io/node-scheduler-policy"
CARD_POLICY = "hami.io/gpu-scheduler-policy"
WEIGHTS = "hami.io/device-scoring-weights"
GROUP_POLICY = "volcano.sh/vgpu-podgroup-policy"
POLICY_KEYS = (NODE_POLICY, CARD_POLICY, WEIGHTS, GROUP_POLICY)

_NODE_ORDERS = {"binpack": Prefer.FULLEST, "spread": Prefer.EMPTIEST}
_CARD_ORDERS = _NODE_ORDERS | {"numa": Prefer.HIGHEST_NUMA}
POLICY_WORDS = {
    NODE_POLICY: tuple(_NODE_ORDERS),
    CARD_POLICY: (*_CARD_ORDERS, "mutex", "topology-aware"),
}
_WEIGHT = re.compile(r"(slot|core|memory)\s*=\s*(\d{1,6})", re.ASCII)


def read_ask(
    vendors: Vendors, containers: Sequence[Stated], annotations: Mapping[str, str], group: str = ""
) -> CardAsk | None:
    """None for a pod that asks for no card. Raises InvalidError."""
    named = {
        vendor.count: vendor
        for stated in containers
        for resource in stated.amounts
        if (vendor := vendors.by_resource.get(resource))
    }
    asking = [
        (vendor, requests)
        for _, vendor in sorted(named.items())
        if (
            requests := tuple(
                filter(None, (read_request(vendor, one, annotations) for one in containers))
            )
        )
    ]
    if not asking:
        return None
    if len(asking) > 1:
        both = " and ".join(vendor.count for vendor, _ in asking)
        raise UnsupportedError("spec.containers", f"one pod cannot ask for both {both}")
    vendor, requests = asking[0]
    totals = _totals(vendor, containers)
    wanted = _filter(vendor, annotations)
    policy = _policy(vendor, {**vendors.policies, **annotations}, group)
    plain = not (
        any(resource != vendor.priority for resource, _ in totals)
        or wanted != CardFilter()
        or policy.same_numa
        or not vendor.counts_whole
    )
    return CardAsk(vendor.units, requests, wanted, policy, totals, plain, len(containers), vendor)


def read_request(
    vendor: Vendor, stated: Stated, annotations: Mapping[str, str]
) -> CardRequest | None:
    """Raises InvalidError."""
    if not any(resource in stated.amounts for resource in (vendor.count, *vendor.details)):
        return None
    if not vendor.unsupported:
        return hook_for(vendor).request(stated, annotations)
    for resource in (vendor.count, *vendor.details):
        if stated.number(resource, quantity.LARGEST):
            problem = f"{vendor.word} is not supported: it needs {vendor.unsupported}"
            raise UnsupportedError(f"{stated.field}[{resource}]", problem)
    return None


def _totals(vendor: Vendor, containers: Sequence[Stated]) -> tuple[tuple[str, int], ...]:
    """Adds up containers as the kubelet does."""
    totals = []
    for resource in vendor.details:
        lasting = peak = 0
        for stated in containers:
            amount = lasting + (stated.number(resource, quantity.LARGEST) or 0)
            peak = max(peak, amount)
            if stated.container.stage is not Stage.INIT:
                lasting = amount
        if peak:
            totals.append((resource, peak))
    return tuple(totals)


def _filter(vendor: Vendor, annotations: Mapping[str, str]) -> CardFilter:
    allow, deny = (tuple(map(str.upper, words(annotations, key))) for key in vendor.model_keys)
    models = NameFilter(allow, () if allow and vendor.volcano else deny)
    (allow, deny), (also_allow, also_deny) = (
        [words(annotations, key) for key in keys] for keys in (vendor.id_keys, vendor.more_id_keys)
    )
    if allow and also_allow:  # a card must be on both lists
        deny += tuple(name for name in allow if name not in also_allow)
    ids = NameFilter(allow or also_allow, deny + also_deny)
    return CardFilter(models, ids, hook_for(vendor).modes(annotations.get(vendor.mode_key, "")))


def _policy(vendor: Vendor, annotations: Mapping[str, str], group: str) -> CardPolicy:
    node = chosen(annotations, NODE_POLICY, POLICY_WORDS[NODE_POLICY])
    cards = chosen(annotations, CARD_POLICY, POLICY_WORDS[CARD_POLICY])
    numa = chosen(annotations, vendor.numa_key, TRUE + FALSE)
    apart = vendor.volcano and "spread" in chosen(annotations, GROUP_POLICY, tuple(_NODE_ORDERS))
    policy = CardPolicy(
        node=_NODE_ORDERS[node[0]] if node else None,
        cards=tuple(_CARD_ORDERS[word] for word in cards if word in _CARD_ORDERS),
        weights=_weights(annotations),
        best_linked="topology-aware" in cards,
        idle_only="mutex" in cards,
        same_numa=any(word in TRUE for word in numa),
        apart=group if apart else "",
        wired=vendor.wiring is not None,
        idle_group="mutex" in cards and vendor.groups_are_boards,
        one_group=vendor.prefers_one_group,
        rated=any(vendor.ratings),
    )
    return hook_for(vendor).policy(policy, annotations)


def _weights(annotations: Mapping[str, str]) -> tuple[int, int, int]:
    parts = words(annotations, WEIGHTS)
    if not parts:
        return 1, 1, 1
    weights = {match[1]: int(match[2]) for part in parts if (match := _WEIGHT.fullmatch(part))}
    if len(parts) != 3 or len(weights) != 3 or not any(weights.values()):
        problem = "is not like slot=1,core=1,memory=3: three whole numbers, not all 0"
        raise InvalidError(field(WEIGHTS), f"{annotations[WEIGHTS][:80]!r} {problem}")
    return weights["slot"], weights["core"], weights["memory"]
