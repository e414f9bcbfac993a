"""The labels and annotations by which users of Volcano, Kueue and KAI say how to schedule."""

from gangline.formats import keys, runs, wire
from gangline.formats.templates import whole_number
from gangline.model.errors import InvalidError
from gangline.model.membership import NO_WISHES, Wishes
from gangline.model.nodes import Topology

_QUEUES = (keys.QUEUE_NAME, keys.RAY_QUEUE)
_PRIORITIES = (keys.RAY_PRIORITY, keys.KAI_PRIORITY)
_MINIMUMS = (keys.GROUP_SIZE, keys.KAI_MINIMUM)
_TIERS = (keys.TOPOLOGY_TIER, keys.RAY_TOPOLOGY_TIER)
_SEGMENT_SIZES = (keys.KUEUE_SLICE_SIZE, keys.KAI_SEGMENT_SIZE)
_READ = frozenset(
    (
        *_QUEUES,
        *_PRIORITIES,
        *_MINIMUMS,
        *_TIERS,
        *_SEGMENT_SIZES,
        *keys.QUEUE_HINTS,
        *keys.REQUIRED_TOPOLOGY,
        *keys.PREFERRED_TOPOLOGY,
        *keys.SEGMENT_REQUIRED_TOPOLOGY,
        *keys.MAX_WAIT,
        *runs.OPTION_KEYS,
        keys.KAI_SEGMENT_PREFERRED_TOPOLOGY,
        keys.KAI_PREEMPTIBILITY,
        keys.TOPOLOGY_MODE,
        keys.PREEMPTABLE,
    )
)


def read(meta: wire.Meta, at: str = "metadata") -> Wishes:
    """Each key may be a label or an annotation. Raises InvalidError."""
    if _READ.isdisjoint(meta.labels) and _READ.isdisjoint(meta.annotations):
        return NO_WISHES
    given = meta.labels | meta.annotations

    def first(names: tuple[str, ...]) -> str:
        return next((given[name] for name in names if given.get(name)), "")

    wait = next((key for key in keys.MAX_WAIT if key in given), "")
    return Wishes(
        queue=first(_QUEUES),
        queue_hints=tuple(given[key] for key in keys.QUEUE_HINTS if given.get(key)),
        priority_class=first(_PRIORITIES),
        minimum=whole_number(first(_MINIMUMS)) or 0,
        topology=tier_topology(meta, at),
        own_topology=label_topology(first(keys.REQUIRED_TOPOLOGY), first(keys.PREFERRED_TOPOLOGY)),
        shares_topology=keys.KUEUE_PODSET_GROUP in given,
        segment_size=whole_number(first(_SEGMENT_SIZES)) or 0,
        segment_topology=label_topology(
            first(keys.SEGMENT_REQUIRED_TOPOLOGY),
            given.get(keys.KAI_SEGMENT_PREFERRED_TOPOLOGY, ""),
        ),
        evictable=wire.is_true(given.get(keys.PREEMPTABLE, "true"))
        and given.get(keys.KAI_PREEMPTIBILITY) != "non-preemptible",
        max_wait_seconds=wire.duration(given.get(wait, "0"), f"{at}.annotations[{wait}]"),
        options=runs.options(meta, at),
    )


def tier_topology(meta: wire.Meta, at: str = "metadata") -> Topology | None:
    """Volcano's keys name a tier by its number or its name. Raises InvalidError."""
    given = meta.labels | meta.annotations
    tier = next((given[key] for key in _TIERS if key in given), None)
    if tier is None and keys.TOPOLOGY_MODE not in given:
        return None
    mode = given.get(keys.TOPOLOGY_MODE, "hard").lower()
    if mode not in ("hard", "soft"):
        where = "annotations" if keys.TOPOLOGY_MODE in meta.annotations else "labels"
        field = f"{at}.{where}[{keys.TOPOLOGY_MODE}]"
        raise InvalidError(field, f"{mode[:80]!r} is not hard or soft")
    number = whole_number(tier or "")
    return Topology(mode == "hard", number, (tier or "") if number is None else "")


def label_topology(required: str, preferred: str = "") -> Topology | None:
    """The pods must share a value of one node label, or else should share one of the other."""
    return Topology(bool(required), None, required or preferred) if required or preferred else None
