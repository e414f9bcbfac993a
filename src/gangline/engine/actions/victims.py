"""Whose room a gang may count on: pods that it may evict, or pods that it may wait for."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gangline.engine.actions.precedence import Tier, has_known_priority
from gangline.engine.ledger.members import counted, lack, subgroup_of
from gangline.engine.ledger.records import PodInfo, State
from gangline.engine.ledger.running import safe_until
from gangline.engine.placement.gang import Gang
from gangline.engine.state import ClusterState
from gangline.model.groups import DisruptionBudget
from gangline.model.quantity import add

UNKNOWN_END = 1e18
_RELEASING, _OVERRUN, _FIRST_TIER = 0, 1, 2
_LATE_SECONDS = 300.0  # past its stated end by this much, a pod may run for any time


class Candidates:
    """Ranks the slots of the tenant table: lower gives way first, and infinity never does."""

    rank: NDArray[np.float64]
    loss: NDArray[np.int64]

    def bundle(self, info: PodInfo) -> Sequence[PodInfo]:
        """The pods that go if this one does, given those already lifted. Empty for a veto."""
        return (info,)

    def count(self, infos: Sequence[PodInfo], sign: int) -> None:
        """These were lifted (1) or put back (-1)."""

    def tears(self, returned: Sequence[PodInfo]) -> bool:
        """Whether putting these back has left a gang or a subgroup in pieces."""
        return False


class EndingPods(Candidates):
    """Pods that will end by themselves, soonest first."""

    def __init__(self, gang: Gang, now: float) -> None:
        running = gang.state.running
        table = running.table
        ends = np.clip(table["ends"], now, UNKNOWN_END)
        ends[table["ends"] + _LATE_SECONDS <= now] = UNKNOWN_END
        ends[table["releasing"]] = now
        stays = (table["account"] == 0) | (table["endless"] & (ends == UNKNOWN_END))
        stays[[running.slots[e] for e in gang.job.pods.values() if e.placed]] = True
        self.rank = np.where(stays, math.inf, ends)
        self.loss = table["size"]


def budgets_of(state: ClusterState, info: PodInfo) -> list[DisruptionBudget]:
    """As of the last search for victims."""
    return state.running.budgets.of(info.pod)


class Victims(Candidates):
    """Pods that are leaving anyway, then those that overran a backfill, then the outranked."""

    def __init__(self, gang: Gang, now: float, tiers: list[Tier], overruns: bool) -> None:
        self._state, self._job, self._now = gang.state, gang.job, now
        self._needed = gang.least_charge
        running = gang.state.running
        table = running.table
        ranks = np.full(len(running.accounts) + 1, math.inf)
        for rank, tier in enumerate(tiers, _FIRST_TIER):
            ranks[[running.accounts[a] for a in tier if a in running.accounts]] = rank
        self.rank = ranks[table["account"]]
        live = table["account"] > 0
        if overruns:
            exposed = [
                index
                for (queue, priority), index in running.accounts.items()
                if priority <= gang.job.priority and gang.state.queues.yields(queue, gang.job.queue)
            ]
            late = table["backfilled_until"] < now
            self.rank[late & np.isin(table["account"], exposed)] = _OVERRUN
            self.rank[[running.slots[e] for e in gang.job.pods.values() if e.placed]] = math.inf
        safe = table["safe_until"]
        self.next_chance = float(safe[(safe > now) & (self.rank < math.inf)].min(initial=math.inf))
        self.rank[safe > now] = math.inf
        self.rank[live & table["releasing"]] = _RELEASING
        self.loss = table["loss"]
        self._spent: Counter[str] = Counter()
        self._budgets: dict[PodInfo, list[DisruptionBudget]] = {}

    def reclaims(self, info: PodInfo) -> bool:
        rank = self.rank.item(self._state.running.slots[info])
        return rank >= _FIRST_TIER and info.job.queue != self._job.queue

    def why(self, info: PodInfo) -> str:
        if self.rank[self._state.running.slots[info]] == _OVERRUN:
            return "it ran past the time that it was backfilled for"
        if info.job.queue == self._job.queue:
            return f"its priority {info.job.priority} is below {self._job.priority}"
        return f"queue {self._job.queue} reclaims its share from queue {info.job.queue}"

    def bundle(self, info: PodInfo) -> Sequence[PodInfo]:
        assert info.booking
        if info.booking.state is State.RELEASING:
            return (info,)
        bundle = _lost_with(info)
        counted_all = len(bundle) > 1 or (info.job.group and info.job.group.subgroups)
        self._state.ledger.meter.add(8 + (2 * len(info.job.pods) if counted_all else 0))
        allowed = (
            (self._state.ledger.policy.evict_whole_gangs or len(bundle) < info.job.placed)
            and all(safe_until(member) <= self._now for member in bundle)
            and self._ranks_below(info, bundle)
            and self._within_budgets(bundle)
            and self._queue_can_give(info, bundle)
        )
        return bundle if allowed else ()

    def count(self, infos: Sequence[PodInfo], sign: int) -> None:
        for info in infos if self._budgets else ():
            for budget in self._budgets.get(info, ()):
                self._spent[budget.key] += sign

    def tears(self, returned: Sequence[PodInfo]) -> bool:
        slots, releasing = self._state.running.slots, self._state.running.table["releasing"]
        for job in {info.job for info in returned if info.placed and info.job.group}:
            assert job.group
            self._state.ledger.meter.add(len(job.pods))
            removed = (e for e in job.pods.values() if e.booking is None and e in slots)
            if gone := [info for info in removed if not releasing[slots[info]]]:
                members = counted(job)
                sizes = Counter(map(subgroup_of, members))
                if lack(job, members) or any(
                    0 < sizes[subgroup] < job.group.subgroups[subgroup[0]].size
                    for subgroup in filter(None, map(subgroup_of, gone))
                ):
                    return True
        return False

    def _ranks_below(self, info: PodInfo, bundle: Sequence[PodInfo]) -> bool:
        """A group with no class has the default priority, which its pods' own may contradict."""
        job = info.job
        if job.group is None or job.queue != self._job.queue:
            return True
        if job.group.priority_class:
            return has_known_priority(job, self._state.ledger)
        return all(
            member.pod.priority <= job.priority or member.pod.priority < self._job.priority
            for member in bundle
        )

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
        overran = self.rank[self._state.running.slots[info]] == _OVERRUN
        contested = {resource: n for resource, n in charge.items() if resource in self._needed}
        return (overran or queues.borrows(name, own, contested)) and all(
            queues.placed(queue.key, resource) - charge[resource] >= guarantee
            for queue in queues.apart(name, own)
            for resource, guarantee in queue.guarantee.items()
            if resource in charge
        )


def _lost_with(info: PodInfo) -> Sequence[PodInfo]:
    """The pod alone, its subgroup, or its whole gang: the least that leaves none in pieces."""
    job, group = info.job, info.job.group
    if group is None or job.placed == 1:
        return (info,)
    if job.placed > job.minimum and not (group.task_minimums or group.subgroups):
        return (info,)
    members = counted(job)
    going = [info]
    if subgroup := subgroup_of(info):
        peers = [member for member in members if subgroup_of(member) == subgroup]
        if len(peers) <= group.subgroups[subgroup[0]].size:
            going = [peer for peer in peers if peer.placed]
    if lack(job, [member for member in members if member not in going]):
        return [member for member in members if member.placed]
    return going
