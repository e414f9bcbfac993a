"""Whether a queue is owed room for a job, and whose pods it may take that room from.

There are two grounds. A job within a stated `deserved` or `guarantee` is owed its room whatever
else is idle. A job within its queue's share by weight is owed room too, but that share is of what
the contenders can really use. Either way, work that could itself reclaim is never reclaimed, so
that queues cannot take turns at evicting each other.

Past use gives no grounds. It only takes some away from a reclaim by weight.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection
from functools import cached_property

from gangline.engine.ledger.records import PodInfo
from gangline.engine.quota.queues import Limit, Queues
from gangline.model.groups import Queue
from gangline.model.policy import ROOT
from gangline.model.quantity import Resources, base_of, pool_of

_STEPS = 16  # in which idle room is added to what is divided
# A queue that has used this many times as much as another, for its weight, takes nothing from it.
_FAR_AHEAD = 2.0
# One that has used this part of it, or less, need not wait for the end of the other's turn.
_FAR_BEHIND = 0.25


class Entitlement:
    """It lasts for one decision, and must be made before that decision removes any pod."""

    def __init__(
        self,
        queues: Queues,
        name: str,
        charge: Resources,
        idle: Callable[[], Resources] | None = None,
    ) -> None:
        """`idle` gives the idle room on the nodes that the job could use.

        Without it, the answers are for whatever idle room would favour the job most.
        """
        self._queues, self.queue, self._charge, self._idle = queues, name, charge, idle
        self._path = path = queues.paths[name][:-1]
        self._claimed = {
            (queue.key, r): queues.claimed(queue.key, r) for queue in path for r in charge
        }
        self._held = {r: queues.claimed(ROOT, r) for r in charge if not pool_of(r)}
        self._totals: dict[int, dict[str, int]] = {}
        self._leads: dict[str, float | None] = {}
        self.guaranteed = False
        # The lowest queue on its path that states a quota for such a job, and whether it fits.
        self._stating, self.stated = len(path), False
        for level, queue in enumerate(path):
            self.guaranteed = self._fits(queue, queue.guarantee)
            deserved = {r: queue.stated[r] for r in queue.deserved}
            if self.guaranteed or deserved:
                self._stating, self.stated = level, self.guaranteed or self._fits(queue, deserved)
                break
        self._counted = queues.counted(name, charge)
        self._capacity = queues.capacity  # reading it also settles demand before any pod is removed

    @cached_property
    def _in_share(self) -> bool:
        return bool(self._path and self._counted) and self._fits_share(None)

    def _fits(self, queue: Queue, quota: Resources) -> bool:
        named = [r for r in self._charge if r in quota]
        return bool(named) and all(
            self._claimed[queue.key, r] + self._charge[r] <= quota[r] for r in named
        )

    def _fits_share(self, step: int | None) -> bool:
        return all(
            self._claimed[self.queue, r] + self._charge[r] <= self._share(self.queue, r, step)
            for r in self._counted
        )

    @property
    def possible(self) -> bool:
        """False is certain: the job may reclaim from nobody."""
        return self.stated or (self._in_share and self._stating > 0)

    def is_stated(self, other: str) -> bool:
        """This says whether a stated quota is the job's ground against the other queue."""
        return self.stated and self._stating < len(self._queues.apart(self.queue, other))

    def against(self, other: str) -> bool:
        if self._stating < len(self._queues.apart(self.queue, other)):
            return self.stated
        return not self.has_used_more(other) and self._step is not None

    def limits(self, others: Collection[str]) -> list[Limit]:
        """The pods that are really booked must stay within the grounds of their reclaim."""
        limits = []
        if any(map(self.is_stated, others)):
            queue = self._path[self._stating]
            named = queue.guarantee if self.guaranteed else queue.deserved
            quota = {r: queue.guarantee[r] if self.guaranteed else queue.stated[r] for r in named}
            limits += [self._limit(queue.key, r, total) for r, total in quota.items()]
        if not all(map(self.is_stated, others)):
            shares = {r: self._share(self.queue, r, _STEPS) for r in self._counted}
            limits += [self._limit(self.queue, r, total) for r, total in shares.items()]
        return limits

    def _limit(self, name: str, resource: str, total: int) -> Limit:
        return Limit(resource, total - self._queues.claimed(name, resource), name, total)

    # Past use

    def has_used_more(self, other: str) -> bool:
        return (self._lead(other) or 0.0) >= _FAR_AHEAD

    def waits_for_turns(self, other: str) -> bool:
        """This says whether what the other queue started on its turn is out of the job's reach."""
        return bool(self._queues.past.holdings.on_turn) and (self._lead(other) or 0.0) > _FAR_BEHIND

    def keeps_turn(self, info: PodInfo) -> bool:
        return self._queues.past.holdings.has_turn(info.pod.uid) and self.waits_for_turns(
            info.job.queue
        )

    def _lead(self, other: str) -> float | None:
        """This is its queue's past use over the other's, where they part, if that has a say."""
        queues, past = self._queues, self._queues.past
        if not past.in_force or other == self.queue:
            return None
        if other not in self._leads:
            self._leads[other] = None
            equals = queues.paths[other][0].priority == queues.paths[self.queue][0].priority
            own, theirs = queues.apart(self.queue, other), queues.apart(other, self.queue)
            if equals and own and theirs and not self.is_stated(other):
                # With no past, a queue's usual job is a guess, which must not count against it.
                key = own[-1].key
                mine = past.expected(key) / own[-1].weight if past.mean(key) else 0.0
                rival = past.expected(theirs[-1].key) / theirs[-1].weight
                self._leads[other] = mine / rival if rival else None
        return self._leads[other]

    # Shares by weight

    def share(self, resource: str) -> int:
        """This is the most that the queue's share could be, given the room that the job can use."""
        return self._share(self.queue, resource, None if self._path[0].deserved else _STEPS)

    def _share(self, name: str, resource: str, step: int | None) -> int:
        """The total is the cluster's, or else what all queues hold and some of the idle room."""
        if step is None or resource not in self._held:
            return self._queues.shares(resource).get(name, 0)
        if step not in self._totals:
            idle = self._usable_idle if step else {}
            self._totals[step] = {
                r: n + idle.get(r, 0) * step // _STEPS for r, n in self._held.items()
            }
        return self._queues.shares(resource, self._totals[step][resource]).get(name, 0)

    @cached_property
    def _usable_idle(self) -> Resources:
        if self._idle:
            return self._idle()
        return {r: max(self._capacity.get(r, 0) - n, 0) for r, n in self._held.items()}

    @cached_property
    def _step(self) -> int | None:
        """Idle room counts only as far as the job needs it to be within its share.

        The job does not fit as things are, so that room cannot all be of use to it.
        """
        if not self._in_share:
            return None
        if self._fits_share(0):
            return 0
        if not self._fits_share(_STEPS):
            return None
        return bisect_left(range(_STEPS), True, lo=1, key=self._fits_share) - (not self._idle)

    # Borrowers

    def excess(
        self, other: str, queue: Queue, resources: Resources, nominated: bool = False
    ) -> dict[str, bool]:
        """This says, for each resource that one level of a victim's path is measured in, whether
        that level holds more than it may keep. With `nominated`, room held for it counts too.
        """
        queues, stated = self._queues, self.is_stated(other)
        excess = {}
        turns = not nominated and self.waits_for_turns(other)
        on_turn = queues.past.branch(queue.key).on_turn if turns else {}
        for r in queues.counted(queue.key, resources):
            holds = queues.used(queue.key, r, True) if nominated else queues.placed(queue.key, r)
            holds -= on_turn.get(r, 0)
            if queue.deserved:
                # Where more is deserved than the cluster has, all are cut in proportion.
                kept = queue.stated[r]
                if stated and holds <= kept and self._in_share:
                    kept = min(kept, self._share(queue.key, r, None))
            elif stated and r in self._stated_resources:
                kept = queue.guarantee.get(r, 0)
            elif r in self._held:
                step = 0 if stated else self._step
                ahead = stated or (step is not None and self._is_ahead(other))
                kept = self._share(queue.key, r, step if ahead else None)
            else:
                continue
            excess[r] = holds > kept
        return excess

    @cached_property
    def _stated_resources(self) -> set[str]:
        return {base_of(r) for r in self._path[self._stating].stated if r in self._charge}

    def _is_ahead(self, other: str) -> bool:
        """With several resources, each of two queues can be over in a total that suits the other.

        So a smaller total is used only against a queue with the larger dominant share.
        """
        queues, capacity, counted = self._queues, self._capacity, self._counted
        own, theirs = queues.apart(self.queue, other)[-1], queues.apart(other, self.queue)[-1]
        mine = max([(self._claimed[own.key, r] + self._charge[r]) / capacity[r] for r in counted])
        rival = max([queues.placed(theirs.key, r) / capacity[r] for r in counted])
        return rival / theirs.weight > mine / own.weight

    def borrowed(
        self,
        other: str,
        charge: Resources,
        lacking: Callable[[], Collection[str]],
        nominated: bool = False,
    ) -> bool:
        """This says whether work with this charge, in the other queue, is above what it may keep.

        The excess must be in something that the job lacks, if the queue is measured in any such.
        """
        for queue in self._queues.apart(other, self.queue):
            excess = self.excess(other, queue, charge, nominated)
            if not (excess or queue.deserved):  # it holds nothing that the job asks for
                return False
            if not all(excess.values()):
                if not any(excess.values()):
                    return False
                lacks = lacking()
                relevant = [over for r, over in excess.items() if base_of(r) in lacks]
                if not any(relevant) and (relevant or not queue.deserved):
                    return False
        return True

    def may_borrow(self, other: str, scarce: Callable[[], Collection[str]]) -> bool:
        """False is certain: no pod of the other queue is above what it may keep."""
        for queue in self._queues.apart(other, self.queue):
            if not queue.deserved:
                over = [
                    r for r, is_over in self.excess(other, queue, self._charge).items() if is_over
                ]
                if not over or set(over).isdisjoint(scarce()):
                    return False
        return True

    def stated_excess(self, other: str) -> dict[str, bool]:
        """This gives `excess` for the lowest level that states its share, or else nothing."""
        stating = (queue for queue in self._queues.apart(other, self.queue) if queue.deserved)
        queue = next(stating, None)
        return self.excess(other, queue, queue.deserved) if queue else {}

    def is_plain_borrower(self, other: str) -> bool:
        """These go first: queues that are over however all of the cluster is divided."""
        queues = self._queues
        return all(
            queue.deserved
            or any(
                queues.placed(queue.key, r) > self._share(queue.key, r, None)
                for r in queues.counted(queue.key, self._charge)
            )
            for queue in queues.apart(other, self.queue)
        )
