"""Whose room a gang may count on: pods that it may evict, or pods that it may wait for."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum, auto
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from gangline.engine.actions.bundles import is_torn, lost_with
from gangline.engine.actions.lost_work import weighed, weights
from gangline.engine.actions.overruns import time_is_up
from gangline.engine.actions.overshoot import overshoots
from gangline.engine.actions.precedence import Tier, has_known_priority
from gangline.engine.ledger.nodes import Mask, Vector
from gangline.engine.ledger.records import Job, PodInfo, State
from gangline.engine.ledger.running import safe_until
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.entitlement import Entitlement
from gangline.engine.state import ClusterState
from gangline.model.groups import DisruptionBudget
from gangline.model.quantity import add, unevictable

UNKNOWN_END = 1e18
_RELEASING, OVERRUN, _FIRST_TIER = 0, 1, 2
_WHOLE = 0.5  # added to a rank where a job would end, so that spare pods of that rank go first
_UNKNOWN_LOSS = 2**30
_LATE_SECONDS = 300.0  # past its stated end by this much, a pod may run for any time


Excess = dict[str, dict[str, bool]]  # by queue and resource: whether it is over its stated quota


class Late(Enum):
    """These are the pods that a gang may evict for having run past their time."""

    NONE = auto()
    IN_ITS_ROOM = auto()
    FOR_QUOTA = auto()  # they passed it while it waited for quota


class Candidates:
    """Ranks the slots of the running pods: lower gives way first, and infinity never does."""

    rank: NDArray[np.float64]
    size: NDArray[np.int64]  # what taking the pod alone costs
    loss: NDArray[np.int64]  # the same with all that must go with it

    def levels(self) -> list[float]:
        """These are the ranks that there are, lowest first."""
        levels: list[float] = np.unique(self.rank[self.rank < np.inf]).tolist()
        return levels

    def rank_of(self, info: PodInfo, slot: int) -> float:
        """This is the rank of a pod that has been removed, given the others that have."""
        return self.rank.item(slot)

    def bundle(self, info: PodInfo, level: float) -> Sequence[PodInfo]:
        """These pods go if this one does, given those already removed. None go for a veto."""
        return (info,)

    def count(self, infos: Sequence[PodInfo], sign: int) -> None:
        """These pods were removed (1) or put back (-1)."""

    def tears(self, returned: Sequence[PodInfo]) -> bool:
        """This says whether putting these back has left a gang or a subgroup in pieces."""
        return False


class EndingPods(Candidates):
    """Pods that will end by themselves, soonest first."""

    def __init__(self, gang: Gang, now: float) -> None:
        running = gang.state.running
        table = running.table
        ends = np.clip(table["ends"], now, UNKNOWN_END)
        ends[table["ends"] + _LATE_SECONDS <= now] = UNKNOWN_END
        ends[table["releasing"]] = now
        ends[(time_is_up(gang) < now) & (table["safe_until"] <= now)] = now
        stays = (table["account"] == 0) | (table["endless"] & (ends == UNKNOWN_END))
        stays[[running.slots[e] for e in gang.job.pods.values() if e.placed]] = True
        self.rank = np.where(stays, math.inf, ends)
        # The more pods of unknown length a node has, the later the last of them ends.
        self.size = self.loss = np.where(ends == UNKNOWN_END, _UNKNOWN_LOSS, table["size"])


def budgets_of(state: ClusterState, info: PodInfo) -> list[DisruptionBudget]:
    """These budgets covered the pod at the last search for victims."""
    return state.running.budgets.of(info.pod)


class Victims(Candidates):
    """Pods that are leaving anyway, then those that overran a backfill, then the outranked."""

    def __init__(
        self, gang: Gang, entitlement: Entitlement | None, tiers: list[Tier], late: Late = Late.NONE
    ) -> None:
        self._state, self._job, self._now = gang.state, gang.job, (now := gang.cycle.now)
        self._gang, self._entitlement = gang, entitlement
        running = gang.state.running
        table = running.table
        ranks = np.full(len(running.accounts) + 1, math.inf)
        for rank, tier in enumerate(tiers, _FIRST_TIER):
            ranks[[running.accounts[a] for a in tier if a in running.accounts]] = rank
        self.rank = ranks[table["account"]] + _WHOLE * ~table["spare"]
        self._grounds = tiers, (excess := self._excess(entitlement, tiers)), late
        if not all(over for each in excess.values() for over in each.values()):
            self.rank[self._within_stated_quota(excess, tiers)] = math.inf
        live = table["account"] > 0
        next_overrun = math.inf
        if late is not Late.NONE:
            until = time_is_up(gang, for_quota=late is Late.FOR_QUOTA)
            next_overrun = until[until >= now].min(initial=math.inf) + 1
            self.rank[until < now] = OVERRUN
            self.rank[[running.slots[e] for e in gang.job.pods.values() if e.placed]] = math.inf
        safe = table["safe_until"]
        self.next_chance = float(
            safe[(safe > now) & (self.rank < math.inf)].min(initial=next_overrun)
        )
        self.rank[safe > now] = math.inf
        self.rank[live & table["releasing"]] = _RELEASING
        self.size, self.loss = table["size"], table["loss"]
        if (factors := weights(table, self.rank < math.inf, now)) is not None:
            self.size, self.loss = weighed(table, factors)
        self._spent: Counter[str] = Counter()
        self._budgets: dict[PodInfo, list[DisruptionBudget]] = {}

    @staticmethod
    def may_exist_without_tiers(state: ClusterState) -> bool:
        """Only leaving and backfilled pods are ranked then, and mostly there are none."""
        table = state.running.table
        marked = table["releasing"] | (table["backfilled_until"] < math.inf)
        return bool(np.count_nonzero(table["account"][marked]))

    def serves_again(
        self, gang: Gang, entitlement: Entitlement | None, tiers: list[Tier], late: Late
    ) -> bool:
        """For an equivalent job's gang on the same grounds, the ranks are the same."""
        self._gang, self._job, self._now = gang, gang.job, gang.cycle.now
        self._entitlement, self._budgets = entitlement, {}
        self.__dict__.pop("_protected_jobs", None)
        return (
            late is Late.NONE
            and self._now < self.next_chance
            and self.size is self._state.running.table["size"]  # weights change with the time
            and self._grounds == (tiers, self._excess(entitlement, tiers), late)
        )

    def note_leaving(self, infos: Collection[PodInfo]) -> None:
        self.rank[[self._state.running.slots[info] for info in infos]] = _RELEASING

    def _excess(self, entitlement: Entitlement | None, tiers: list[Tier]) -> Excess:
        names = {name: None for tier in tiers for name, _ in tier if name != self._job.queue}
        return {name: entitlement.stated_excess(name) for name in names} if entitlement else {}

    def _within_stated_quota(self, excess: Excess, tiers: list[Tier]) -> Mask:
        """Each of these pods would get a veto. Knowing it now keeps the estimates tight."""
        running = self._state.running
        measured: dict[str, Vector] = {}  # by resource, then by account: 1 if within, 2 if over
        for account in (each for tier in tiers for each in tier if each[0] in excess):
            for resource, over in excess[account[0]].items():
                if account in running.accounts and resource in running.charges:
                    marks = measured.setdefault(
                        resource, np.zeros(len(running.accounts) + 1, np.int64)
                    )
                    marks[running.accounts[account]] = 1 + over
        worst = np.zeros(running.size, np.int64)
        for resource, marks in measured.items():
            np.maximum(
                worst, marks[running.table["account"]] * (running.charges[resource] > 0), out=worst
            )
        within: Mask = worst == 1
        return within

    def levels(self) -> list[float]:
        """A job of spare pods alone still ends with its last ones."""
        levels = super().levels()
        return sorted({*levels, *(int(at) + _WHOLE for at in levels if at >= _FIRST_TIER)})

    def rank_of(self, info: PodInfo, slot: int) -> float:
        rank: float = self.rank.item(slot)
        if rank == math.inf:  # it is no candidate itself, and went with its gang
            return 0.0
        return rank if rank < _FIRST_TIER or info.job.placed else int(rank) + _WHOLE

    def preempts(self, info: PodInfo) -> bool:
        return info.placed and info.job.queue == self._job.queue

    def reclaims(self, info: PodInfo) -> bool:
        rank = self.rank.item(self._state.running.slots[info])
        return rank >= _FIRST_TIER and info.job.queue != self._job.queue

    def reclaims_by_weight(self, info: PodInfo) -> bool:
        entitlement, reclaimed = self._entitlement, info.placed and self.reclaims(info)
        return bool(reclaimed and entitlement and not entitlement.is_stated(info.job.queue))

    def why(self, info: PodInfo) -> str:
        if self.rank[self._state.running.slots[info]] == OVERRUN:
            if info.pod.terms and info.pod.terms.borrowed:
                return "it ran opportunistically in reserved room, whose holder can start now"
            return "it ran past the time that it was backfilled for"
        if info.job.queue == self._job.queue:
            return f"its priority {info.job.priority} is below {self._job.priority}"
        return f"queue {self._job.queue} reclaims its share from queue {info.job.queue}"

    def bundle(self, info: PodInfo, level: float) -> Sequence[PodInfo]:
        assert info.booking
        if info.booking.state is State.RELEASING:
            return (info,)
        job, running = info.job, self._state.running
        bundle, rank = lost_with(running, info), self.rank.item(running.slots[info])
        counted_all = len(bundle) > 1 or (job.group and job.group.subgroups)
        self._state.ledger.meter.add(8 + (2 * len(job.pods) if counted_all else 0))
        others = [other for other in bundle if other.job is not job]
        whole = len(bundle) - len(others) == job.placed
        if protectors := {member for member in bundle if self._protects(member, job)}:
            bundle = [member for member in bundle if member not in protectors]
            others = [other for other in others if other not in protectors]
            outweighed = self._size(protectors) < self._size(bundle)
            if info in protectors or not (outweighed and self._beyond_quota(info, bundle)):
                return ()
        allowed = (
            (not whole or self._state.ledger.policy.evict_whole_gangs)
            and (not whole or rank < _FIRST_TIER or level >= int(rank) + _WHOLE)
            and all(safe_until(member) <= self._now for member in bundle)
            and all(self.rank.item(running.slots[other]) <= level for other in others)
            and self._ranks_below(info)
            and self._within_budgets(bundle)
            and self._queue_can_give(info, bundle)
        )
        return bundle if allowed else ()

    def count(self, infos: Sequence[PodInfo], sign: int) -> None:
        if self._budgets:
            for budget in (each for info in infos for each in self._budgets.get(info, ())):
                self._spent[budget.key] += sign

    def tears(self, returned: Sequence[PodInfo]) -> bool:
        jobs = {e.job for e in returned if e.placed and (e.job.grouped or e.pod.owner)}
        self._state.ledger.meter.add(sum(len(job.pods) for job in jobs))
        return any(is_torn(self._state.running, job) for job in jobs)

    def _protects(self, member: PodInfo, job: Job) -> bool:
        """This says whether a pod that would go with one of the job's is out of reach for good."""
        until = safe_until(member)
        if until == math.inf and not member.pod.node:  # it is out of reach until its Binding lands
            return not member.evictable
        if member.job is not job and until <= self._now:
            return bool(self.rank[self._state.running.slots[member]] == math.inf)
        return until == math.inf or (until > self._now and not member.evictable)

    def _size(self, infos: Collection[PodInfo]) -> int:
        running = self._state.running
        return int(running.table["size"][[running.slots[info] for info in infos]].sum())

    def _beyond_quota(self, info: PodInfo, bundle: Sequence[PodInfo]) -> bool:
        """A small pod's veto covers the pods that it needs only within their queue's stated quota.

        Otherwise one small pod would keep any amount of borrowed room. Pods with no record of
        their terms may have been bound before this rule, and stay covered.
        """
        name, terms = info.job.queue, (member.pod.terms for member in bundle)
        if name == self._job.queue or not (self._entitlement and self._entitlement.is_stated(name)):
            return False
        if not all(each and each.evictable and not each.assumed for each in terms):
            return False
        assert info.booking
        queues = self._state.queues
        self._state.ledger.meter.add(len(self._protected_jobs))
        for limit in queues.unevictable_limits(name):
            if resource := next(
                (r for r in info.booking.charge if unevictable(r) == limit.resource), ""
            ):
                jobs = (j for j in self._protected_jobs if limit.queue in queues.ancestry(j.queue))
                if sum(job.members.used.get(resource, 0) for job in jobs) > (limit.total or 0):
                    return True
        return False

    @cached_property
    def _protected_jobs(self) -> set[Job]:
        """These jobs have a pod with a veto, or one that owns pods of another job."""
        running, pods = self._state.running, self._state.ledger.pods
        vetoed = (running.table["safe_until"] > self._now) & (running.table["account"] > 0)
        infos = [running.pods[slot] for slot in np.flatnonzero(vetoed).tolist()]
        self._state.ledger.meter.add(len(infos) + sum(map(len, running.owned.values())))
        jobs = {info.job for info in infos if info and self._protects(info, info.job)}
        for uid, owned in running.owned.items():
            if uid in pods and any(other.job is not pods[uid].job for other in owned):
                jobs.add(pods[uid].job)
        return {job for job in jobs if job.queue}

    def _ranks_below(self, info: PodInfo) -> bool:
        """A missing class protects the pods that were bound under it, and no others."""
        job, terms = info.job, info.pod.terms
        if job.queue != self._job.queue or has_known_priority(job, self._state.ledger):
            return True
        assert job.group
        if terms is None or terms.priority_class == job.group.priority_class:
            return False
        return terms.priority < self._job.priority

    def _within_budgets(self, bundle: Sequence[PodInfo]) -> bool:
        if not self._state.ledger.all(DisruptionBudget):
            return True
        wanted: Counter[str] = Counter()
        for info in bundle:
            if info not in self._budgets:
                self._budgets[info] = budgets_of(self._state, info)
            if len(self._budgets[info]) > 1:  # the Eviction API refuses such a pod
                return False
            for budget in self._budgets[info]:
                wanted[budget.key] += 1
                unseen = len(self._state.disrupted.get(budget.key, ()))
                if wanted[budget.key] + self._spent[budget.key] + unseen > budget.allowed:
                    return False
        return True

    def _queue_can_give(self, info: PodInfo, bundle: Sequence[PodInfo]) -> bool:
        queues, name, own = self._state.queues, info.job.queue, self._job.queue
        if name == own:
            return True
        charge: dict[str, int] = {}
        for member in bundle:
            assert member.booking
            add(charge, member.booking.charge)
        for plugin in self._state.ledger.pricing:
            add(charge, plugin.shared_charge(bundle))
        overran = self.rank[self._state.running.slots[info]] == OVERRUN
        assert info.booking
        lacking = partial(self._lacking, info.booking.row)
        borrowed = overran or (
            self._entitlement
            and self._entitlement.borrowed(name, charge, lacking)
            and not any(self._entitlement.keeps_turn(member) for member in bundle)
            and not overshoots(self._gang, self._entitlement, info, bundle)
        )
        return bool(borrowed) and all(
            queues.placed(queue.key, resource) - charge[resource] >= guarantee
            for queue in queues.apart(name, own)
            for resource, guarantee in queue.guarantee.items()
            if resource in charge
        )

    def _lacking(self, row: int) -> Collection[str]:
        """These resources keep the gang's next pod off a node."""
        gang, free = self._gang, self._state.ledger.free
        lacking = gang.short_of_quota()
        for placer in gang.placers:
            room, charge = placer.slots(row), placer.sample.charge
            requests = placer.sample.pod.shape.requests.items()
            short = [r for r, n in requests if r in free and free[r].item(row) // n <= room]
            # Else it lacks cards or devices, or it is kept off by the pods themselves.
            lacking.update(
                short
                or [r for r in charge if self._state.ledger.policy.is_accelerator(r)]
                or charge
            )
        return lacking
