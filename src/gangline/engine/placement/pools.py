"""Chooses the pools that each kind of a gang's pods may use.

A queue's quota may differ by pool, and alike pods of a gang should have one GPU model. So the gang
is confined to one choice after another, and each is an ordinary placement.
"""

from collections.abc import Iterator
from itertools import islice, product

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gangline.engine.ledger.nodes import ALL, Vector
from gangline.engine.ledger.pools import PoolClass, pool_classes
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.placement.placer import Placer
from gangline.engine.plugins.interface import UNLIMITED, FixedFilter, Obstacle
from gangline.engine.quota.queues import Limit, Queues
from gangline.model.quantity import Resources, base_of, pool_of, pooled
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_MIXTURES = 8  # choices in which the kinds of pod differ in their pools


class InPools(FixedFilter):
    """Keeps alike pods to some classes of node. `ceiling` is `room` with no quota in use."""

    def __init__(
        self, classes: list[PoolClass], room: Vector, together: bool, ceiling: Vector | None = None
    ) -> None:
        self.classes, self._room, self.together = classes, room, together
        self._ceiling = room if ceiling is None else ceiling
        self.over_quota: Refusal | None = None  # if what is left in all its pools is too little
        # The pods are certain to be charged in these pools.
        self.pools = tuple(p for p in classes[0].pools if all(p in c.pools for c in classes))
        self.name = " or ".join(dict.fromkeys(c.model or "unlabelled nodes" for c in classes))

    def ceiling(self) -> Vector:
        return self._ceiling

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        cause = "its pods stay on one GPU model" if self.together else "its queue has quota there"
        outside = ~np.any([each.nodes for each in self.classes], axis=0)
        yield Obstacle(outside, Reason.NO_MATCHING_NODE, f"outside {self.name} ({cause})")
        if (spent := (self._room == 0) & ~outside).any():
            yield Obstacle(spent, Reason.QUEUE_QUOTA, "beyond the quota that is left in their pool")


class Choice(Struct, eq=False):
    """A filter for each kind of pod that needs one, by the first pod of that kind."""

    filters: dict[PodInfo, InPools]

    @property
    def spans_pools(self) -> bool:
        return any(len(each.classes) > 1 for each in self.filters.values())


def merged(some: list[Choice]) -> Choice:
    """This is the choice to explain a refusal by: all of these, unless pods must stay together."""
    filters = {}
    for sample, first in some[0].filters.items():
        each = [first] if first.together else [choice.filters[sample] for choice in some]
        classes = list(dict.fromkeys(c for one in each for c in one.classes))
        room, ceiling = np.max([(one.room(ALL), one.ceiling()) for one in each], axis=0)
        filters[sample] = InPools(classes, room, first.together, ceiling)
    return Choice(filters)


def choices(job: Job, pods: dict[Placer, int], queues: Queues, settled: bool) -> list[Choice]:
    """The best comes first. There are none if the pods may go anywhere at one price."""
    ledger = next(iter(pods)).ledger
    policy, gang = ledger.policy, ledger.policy.one_gpu_model and job.minimum > 1
    if not (policy.pool_labels and (queues.pooled or gang)):
        return []
    named = _named_pools(queues)
    classes = pool_classes(ledger.nodes, policy, named)
    if len(classes) < 2 and not named:
        return []
    limits = _pool_limits(job, queues, settled)
    options: dict[PodInfo, list[InPools]] = {}
    for placer, count in pods.items():
        charge = placer.sample.charge
        together = gang and any(map(policy.is_accelerator, charge))
        if together or any(base_of(name) in charge for name in queues.pooled):
            fewest = min(count, job.minimum - job.placed - (sum(pods.values()) - count))
            found = _Options(job, placer, count, queues, limits).of(classes, together, fewest)
            options |= {placer.sample: found} if found else {}
    if not options:
        return []
    # First all kinds try the same pools, as far as they may use them.
    main = next(iter(options.values()))
    alike = [
        [next((o for o in own if o.classes == option.classes), own[0]) for own in options.values()]
        for option in main
    ]
    mixed = [list(each) for each in islice(product(*options.values()), _MIXTURES)]
    ways = alike + [each for each in mixed if each not in alike]
    return [Choice(dict(zip(options, way, strict=True))) for way in ways]


def mixes_models(job: Job, placer: Placer, rows: list[int], queues: Queues, settled: bool) -> bool:
    """This says whether alike pods on these nodes would put a gang on a model that it may not use.

    Nodes that were chosen while no one model could hold the gang may be wrong by now.
    """
    ledger, policy = placer.ledger, placer.ledger.policy
    gang = policy.pool_labels and policy.one_gpu_model and job.minimum > 1
    if not (gang and any(map(policy.is_accelerator, placer.sample.charge))):
        return False
    classes = pool_classes(ledger.nodes, policy, _named_pools(queues))
    models = _models_on(classes, rows)
    if len(classes) < 2 or (len(models) < 2 and not job.placed):
        return False
    options = _Options(job, placer, len(rows), queues, _pool_limits(job, queues, settled))
    mixes, begun = options.models(classes, options.usable(classes))
    return not mixes and (not models <= begun if begun else len(models) > 1)


def _named_pools(queues: Queues) -> tuple[str, ...]:
    return tuple(sorted({pool_of(name) for name in queues.pooled}))


def _pool_limits(job: Job, queues: Queues, settled: bool) -> list[Limit]:
    return [limit for limit in queues.limits(job.queue, settled) if pool_of(limit.resource)]


def _models_on(classes: list[PoolClass], rows: list[int]) -> set[str]:
    return {each.model for each in classes if each.nodes[rows].any()}


def quota_left(queues: Queues, name: str, charge: Resources, nodes: PoolClass) -> dict[str, int]:
    """This is what is left in these pools, at the lowest level that states quota for them."""
    names = [pooled(r, pool) for r, units in charge.items() if units for pool in nodes.pools]
    for queue in queues.paths[name]:
        if stated := [r for r in names if r in queue.stated]:
            return {r: queue.stated[r] - queues.claimed(queue.key, r) for r in stated}
    return {}


def _by_model(classes: list[PoolClass]) -> list[list[PoolClass]]:
    by_model: dict[str, list[PoolClass]] = {}
    for each in classes:
        by_model.setdefault(each.model, []).append(each)
    return list(by_model.values())


class _Options:
    """The ways to confine one kind of pod."""

    def __init__(
        self, job: Job, placer: Placer, pods: int, queues: Queues, limits: list[Limit]
    ) -> None:
        self._job, self._placer, self._queues, self._limits = job, placer, queues, limits
        self._pods = min(pods, max(job.minimum - job.placed, 1))
        # A gang waits for the end of a window, rather than mix GPU models for its whole run.
        self._ceiling, self._charge = placer.ceiling_in_the_end(), placer.sample.charge

    def of(self, classes: list[PoolClass], together: bool, fewest: int) -> list[InPools]:
        """The gang needs the `fewest` of these pods if all its others fit."""
        self._placer.cycle.budget.spend(6 * self._placer.pass_work * len(classes))
        usable = self.usable(classes)
        mixes, models = self.models(classes, usable) if together else (True, set[str]())
        if begun := [each for each in classes if each.model in models]:
            usable = [each for each in usable if each in begun] or begun
        elif len(usable) < 2 and not any(each.pools for each in usable):
            return []
        usable.sort(key=self._preference)
        sets, by_model = [[each] for each in usable], _by_model(usable)
        if self._pods > 1:
            sets += [same for same in by_model if len(same) > 1]
            if len(by_model) > 1 and (mixes or begun):
                sets.append(usable)
        return [self._filter(each, together, fewest) for each in sets]

    def usable(self, classes: list[PoolClass]) -> list[PoolClass]:
        return [each for each in classes if self._ceiling[each.nodes].any()]

    def models(self, classes: list[PoolClass], usable: list[PoolClass]) -> tuple[bool, set[str]]:
        """This says whether the pods may mix models, and if not, which ones they have begun on."""
        rows = self._rows_in_use()
        # A gang that is too large for any one model mixes them, rather than never start.
        alike = min(len(rows) + self._pods, self._job.minimum)
        held = any(self._could_hold(same, alike) for same in _by_model(usable))
        mixes = not (held or (rows and len(rows) >= self._job.minimum))
        return mixes, set() if mixes else _models_on(classes, rows)

    def _rows_in_use(self) -> list[int]:
        """Each of the job's placed pods of this kind gives its node, if that still exists."""
        if not self._job.placed:
            return []
        shape, pods = self._placer.sample.pod.shape, self._job.pods.values()
        self._placer.cycle.budget.spend(len(pods) // 4)
        rows = [e.booking.row for e in pods if e.pod.shape is shape and e.booking and e.placed]
        return [row for row in rows if self._placer.ledger.nodes.at[row]]

    def _preference(self, each: PoolClass) -> tuple[bool, int]:
        """Pools where its queue has quota to spare come first, and then that of the best node."""
        left = quota_left(self._queues, self._job.queue, self._charge, each)
        fits = bool(left) and all(
            n >= self._charge[base_of(name)] * self._pods for name, n in left.items()
        )
        return not fits, -self._placer.best_merit(
            np.flatnonzero(each.nodes & (self._placer.room() > 0))
        )

    def _most_under(self, limit: Limit, amount: int) -> int:
        each = self._charge.get(base_of(limit.resource), 0)
        return max(amount, 0) // each if each else UNLIMITED

    def _could_hold(self, classes: list[PoolClass], pods: int) -> bool:
        def most(each: PoolClass) -> int:
            own = (limit for limit in self._limits if pool_of(limit.resource) in each.pools)
            caps = (
                self._most_under(limit, limit.total) for limit in own if limit.total is not None
            )
            return min([int(self._ceiling[each.nodes].sum()), *caps])

        return sum(map(most, classes)) >= pods

    def _filter(self, classes: list[PoolClass], together: bool, fewest: int) -> InPools:
        if len(classes) == 1:
            return InPools(classes, classes[0].nodes * UNLIMITED, together)
        room = self._room_in(classes, self._placer.room(), self._limits)
        unused = [replace(e, left=e.total) for e in self._limits if e.total is not None]
        ceiling = self._room_in(classes, self._ceiling, unused)
        # The two may pick different nodes, and together must not make a hopeless gang look fit.
        if np.minimum(ceiling, self._ceiling).sum() >= fewest:
            ceiling = np.maximum(ceiling, room)
        inside = InPools(classes, room, together, ceiling)
        allowed = self._room_in(classes, self._ceiling, self._limits)
        if (pods := int(np.minimum(allowed, self._ceiling).sum())) < fewest:
            text = f"queue {self._job.queue} has quota left in {inside.name} for {pods} of the "
            text += f"{fewest} alike pods that this gang needs"
            inside.over_quota = Refusal(Reason.QUEUE_QUOTA, text, (ClusterEvent.QUOTA,))
        return inside

    def _room_in(self, classes: list[PoolClass], now: Vector, limits: list[Limit]) -> Vector:
        """Across several classes, each pool offers only as many of its nodes as quota allows."""
        room: Vector = np.any([each.nodes for each in classes], axis=0) * UNLIMITED
        holds = np.where(now > 0, now, self._ceiling)
        for limit in limits:
            inside = [each.nodes for each in classes if pool_of(limit.resource) in each.pools]
            if inside and (left := self._most_under(limit, limit.left)) < UNLIMITED:
                rows = np.flatnonzero(np.any(inside, axis=0))
                rows = rows[np.lexsort((self._placer.ledger.nodes.name_rank[rows], -now[rows]))]
                before = np.cumsum(holds[rows]) - holds[rows]
                room[rows] = np.minimum(room[rows], np.clip(left - before, 0, holds[rows]))
        return room
