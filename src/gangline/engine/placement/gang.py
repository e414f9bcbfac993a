"""One job's waiting pods, and how to book them whole: in their domains, within their quota."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial, reduce

import numpy as np

from gangline.engine.ledger.domains import Domain
from gangline.engine.ledger.members import counted, lack, lack_now, need_of, still_needed
from gangline.engine.ledger.network import NetworkTree
from gangline.engine.ledger.nodes import ALL, Rows, Vector
from gangline.engine.ledger.records import Booking, Cap, Job, Least, Need, PodInfo
from gangline.engine.placement import closeness, pools, search, topology
from gangline.engine.placement.charges import least_of, passed
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.search import Effort, PodSet
from gangline.engine.placement.subgroups import Subgroup, split
from gangline.engine.plugins.quota import QuotaPlugin
from gangline.engine.quota.queues import Limit
from gangline.engine.state import ClusterState
from gangline.engine.work import Cycle
from gangline.model.quantity import Resources, base_of, in_thousandths, say
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_STEPS, _STEPS_OF_A_PROOF = 3000, 64  # of backtracking
_CHEAPER_SETS = 3  # tried, each without the dearest pods of the last
_FEW_PODS = 32  # up to here, every way to give subgroups their domains is worth trying

Placers = dict[Hashable, Placer]  # by kind of pod


class Gang:
    """Books a job's waiting pods whole, or not at all. It lasts for one decision."""

    def __init__(
        self,
        state: ClusterState,
        cycle: Cycle,
        job: Job,
        kinds: Mapping[PodInfo, Hashable],
        placers: Placers | None = None,
    ) -> None:
        """`kinds` holds the pods that may be placed, in order. Alike pods have equal values."""
        self.state, self.ledger, self.job = state, state.ledger, job
        self.cycle, self.pods = cycle, list(kinds)
        self.topology = (job.group.topology if job.group else None) or self.pods[0].pod.topology
        self.need = still_needed(job)
        self.satisfied = not lack_now(job)
        self.anchors = set(job.members.rows) if job.placed else set[int]()
        self.effort = Effort(_STEPS)
        self._ways = Effort(_STEPS)  # apart, so that one hard domain does not cost the others
        self.over_quota: Refusal | None = None  # set when only quota undid the last placement
        self._passed: Limit | None = None  # the limit that did
        self.quota_failures: dict[pools.Choice, Refusal | None] = {}  # the same, for each choice
        self.extra_limits: list[Limit] = []
        self.choice: pools.Choice | None = None  # the pools that it is confined to
        self._kinds = kinds
        self._placers = placers or {}
        self.pod_sets = self._sort(self.pods)
        self.subgroups, self.loose = list[Subgroup](), self.pod_sets  # loose pods are in none
        if job.group and job.group.subgroups:
            members = counted(job)
            self.subgroups, self.loose = split(job.group.subgroups, members, self.pods, self._sort)
        # Counting what fits on each node places such a gang, so a placement costs little.
        self.simple = not self.subgroups and all(placer.exact for placer in self.placers)

    def again(self, cycle: Cycle, job: Job, kinds: Mapping[PodInfo, Hashable]) -> "Gang":
        """A gang of one pod with a lasting placer becomes that of an equivalent job."""
        self.cycle, self.job, self._kinds, self.pods = cycle, job, kinds, list(kinds)
        (pod_set,) = self.pod_sets
        pod_set.pods = self.pods
        pod_set.placer.again(cycle, self.pods[0])
        return self

    @property
    def placers(self) -> Collection[Placer]:
        return self._placers.values()

    @cached_property
    def tree(self) -> NetworkTree:
        policies = self.job.group.subgroups if self.job.group else ()
        return self.state.tree.for_job(self.topology, (policy.topology for policy in policies))

    def places(self, info: PodInfo) -> bool:
        return info in self._kinds

    def placer_of(self, info: PodInfo) -> Placer:
        return self._placers[self._kinds[info]]

    def _sort(self, infos: list[PodInfo]) -> list[PodSet]:
        pod_sets: dict[Hashable, PodSet] = {}
        self.cycle.budget.spend(2 * len(infos))
        for info in infos:
            kind = self._kinds[info]
            key = kind, info.pod.task, info.pod.task_priority
            if key not in pod_sets:
                if kind not in self._placers:
                    self._placers[kind] = Placer(self.ledger, self.cycle, info)
                pod_sets[key] = PodSet(self._placers[kind], info.pod.task, [])
            pod_sets[key].pods.append(info)
        return list(pod_sets.values())

    def want(self, pods: int) -> None:
        """A gang that has its minimum is to place this many more pods together."""
        self.need = Need(pods)
        self.__dict__.pop("least_charge", None)

    # Quota

    @cached_property
    def choices(self) -> list[pools.Choice]:
        counts = topology.pods_by_placer(self.pod_sets)
        return pools.choices(self.job, counts, self.state.queues, self.cycle.lookahead)

    @contextmanager
    def confined(self, choice: pools.Choice | None) -> Iterator[None]:
        before = self.choice
        self._confine(choice)
        try:
            yield
        finally:
            self._confine(before)

    def _confine(self, choice: pools.Choice | None) -> None:
        if choice is not self.choice:
            self.choice = choice
            self.__dict__.pop("least_charge", None)
            for placer in self.placers:
                placer.confine(choice.filters.get(placer.sample) if choice else None)

    def _in_some_pools(self, book: Callable[[], bool]) -> bool:
        if self.choice or not self.choices:
            return book()
        for choice in self.choices:
            with self.confined(choice):
                if book():
                    return True
                self.quota_failures[choice] = self.over_quota
        return False

    @cached_property
    def least_charge(self) -> dict[str, int]:
        """The queue pays at least this for the pods that the gang needs."""
        charges = [(self._charge_of(each), len(each.pods)) for each in self.pod_sets]
        self.ledger.meter.add(4 * len(charges))
        return least_of(charges, self.need.pods)

    def _charge_of(self, pod_set: PodSet) -> Resources:
        info = pod_set.pods[0]
        inside = self.choice and self.choice.filters.get(pod_set.placer.sample)
        if inside or not info.evictable:
            names = inside.pools if inside else ()
            return self.ledger.plugin(QuotaPlugin).itemised(info, names, info.charge)
        return info.charge

    def least(self) -> Least:
        requests = [(each.pods[0].pod.shape.requests, len(each.pods)) for each in self.pod_sets]
        return Least(least_of(requests, 1), least_of(requests, self.need.pods), self.least_charge)

    def usable(self) -> bytes:
        """By row, this says whether some pod could ever go there. Most gangs share one answer."""
        usable = reduce(np.maximum, [placer.ceiling() for placer in self.placers]) > 0
        return self.ledger.nodes.cached(mask := usable.tobytes(), lambda: mask)

    def caps(self) -> tuple[Cap, ...]:
        """Unless this is empty, a capability is in the way, whichever pools the gang takes."""
        if (cap := self._cap()) or len(self.pods) > 1:
            return (cap,) if cap else ()
        caps = []
        for choice in self.choices:
            with self.confined(choice):
                caps.append(self._cap())
        return tuple(filter(None, caps)) if all(caps) else ()

    def _cap(self) -> Cap | None:
        charge = self.least_charge
        limit = passed([each for each in self.limits() if each.total is not None], charge)
        if limit is None or limit.total is None:
            return None
        return Cap(limit.queue, limit.resource, limit.total - charge[limit.resource])

    def limits(self) -> list[Limit]:
        queues, name, settled = self.state.queues, self.job.queue, self.cycle.lookahead
        evictable = all(placer.sample.evictable for placer in self.placers)
        return queues.limits_for(name, evictable, settled) + self.extra_limits

    def beyond(self, limits: list[Limit]) -> Refusal | None:
        """This gives the refusal for the first limit that even the least charge would pass."""
        limit = passed(limits, self.least_charge) if limits else None
        return limit.refusal(self.least_charge[limit.resource]) if limit else None

    def beyond_capability(self) -> Refusal | None:
        return self.beyond([limit for limit in self.limits() if limit.total is not None])

    def short_of_quota(self) -> set[str]:
        return {
            base_of(each.resource) for each in self.limits() if passed([each], self.least_charge)
        }

    # Reaching the minimum

    def could_fit(self, within: Domain | None) -> bool:
        """This is a quick bound: False is certain, and True is not."""
        return search.could_fit(self.pod_sets, self.need, within.rows if within else ALL)

    def prove(self, within: Domain | None) -> dict[PodInfo, Booking] | None:
        """This returns what `place` would book, and books nothing."""
        # However many proofs have failed, this one may still try a few orders.
        self.effort.steps = max(self.effort.steps, _STEPS_OF_A_PROOF)
        with self.ledger.trial() as trial:
            return trial.booked() if self.place(within) else None

    def place(self, within: Domain | None = None) -> bool:
        """Book what the gang needs to start, or nothing."""
        return self._in_some_pools(lambda: self._place(within) or self._place_cheaper(within))

    def _place_cheaper(self, within: Domain | None) -> bool:
        """Where the gang may start in part, its cheaper members may fit the quota."""
        limit, refusal, every = self._passed, self.over_quota, self.pod_sets
        if not (refusal and limit and len(self.pods) > self.need.pods and not self.subgroups):
            return False
        costs = {each: self._charge_of(each).get(limit.resource, 0) for each in every}
        try:
            for most in sorted(set(costs.values()), reverse=True)[1 : 1 + _CHEAPER_SETS]:
                self.pod_sets = [each for each in every if costs[each] <= most]
                if self._place(within):
                    return True
            self.pod_sets = _cheapest(sorted(every, key=costs.__getitem__), self.need.pods)
            if self._place(within):
                return True
        finally:
            self.pod_sets = every
        self.over_quota = refusal
        return False

    def _place(self, within: Domain | None) -> bool:
        self.over_quota = None
        if self.satisfied and self.subgroups:
            return self._grow(self.need.pods)
        if self.topology is None and not self.subgroups:
            rows = ALL if within is None else within.rows
            if within is None:
                self._prefer_closeness(len(self.pods))
            return self.within_quota(
                lambda: search.place(self.ledger, self.pod_sets, self.need, rows, self.effort)
            )
        # A domain that fits only the minimum would strand the other pods, so try them all first.
        within = within or self.tree.root
        elastic = len(self.pods) > self.need.pods and not (self.cycle.lookahead or self.satisfied)
        return any(
            self.within_quota(partial(self._place_in_tree, within, whole))
            for whole in ((True, False) if elastic else (False,))
        )

    def _prefer_closeness(self, pods: int) -> None:
        """A gang that states no topology still leans to the tightest domain that has room."""
        wanted = self.ledger.policy.topology_by_default and not self.cycle.lookahead
        job = self.job
        # A PodGroup of one may hold a Deployment's replicas, which are better off apart.
        together = job.minimum > 1 or (job.group and job.group.derived and len(job.pods) > 1)
        if wanted and together and self.tree.root.children:
            closeness.prefer(self.pod_sets, pods, self.tree.root, self.anchors)

    def within_quota(self, book: Callable[[], object]) -> bool:
        """This keeps what `book` books, if it succeeds and the queue can pay for it."""
        self.over_quota = None
        self.cycle.budget.spend(15)
        limits = self.limits()
        if self._within(limits, book):
            return True
        placers = [placer for placer in self.placers if not placer.exact]
        if not (self.over_quota and placers) or self.beyond(limits):
            return False
        # A share costs less on a larger card, and a claim with a smaller alternative.
        slack, pods = {}, max(self.need.pods, 1)
        for limit in sorted(limits, key=lambda limit: -limit.left):
            left = max(limit.left, 0) - self.least_charge.get(limit.resource, 0)
            slack[limit.resource] = left // pods
        try:
            for placer in placers:
                placer.slack = slack
            return self._within(limits, book)
        finally:
            for placer in placers:
                placer.slack = {}

    def _within(self, limits: list[Limit], book: Callable[[], object]) -> bool:
        used = self.job.account.used
        before = {limit.resource: used.get(limit.resource, 0) for limit in limits}
        with self.ledger.trial() as trial:
            if not book():
                return False
            paid = {name: used.get(name, 0) - units for name, units in before.items()}
            limit = self._passed = passed(limits, paid)
            self.over_quota = (
                limit.refusal(paid[limit.resource]) if limit else self._too_little_free()
            )
            if self.over_quota:
                return False
            trial.keep()
        return True

    def _too_little_free(self) -> Refusal | None:
        group, ledger = self.job.group, self.ledger
        for name, wanted in group.min_free.items() if group and not self.satisfied else ():
            own = (e for e in self.job.pods.values() if e.booking)
            free = sum(info.pod.shape.requests.get(name, 0) for info in own)
            if name in ledger.free:
                free += int(np.maximum(ledger.free[name][ledger.nodes.usable], 0).sum(dtype=float))
            if free < wanted:
                asked, has = (say(name, in_thousandths({name: n})[name]) for n in (wanted, free))
                text = f"the group's minResources asks for {asked}; the cluster has {has} free"
                return Refusal(Reason.NO_ROOM, text, (ClusterEvent.QUOTA,))
        return None

    def _place_in_tree(self, within: Domain, whole: bool) -> bool:
        self.cycle.budget.spend(len(self.pods))
        need = Need(len(self.pods)) if whole else self.need
        limit = self.tree.limit(self.topology)
        for domain in topology.candidates(self.pod_sets, need.pods, within, limit, self.anchors):
            order = topology.arrange(self.pod_sets, need.pods, domain, self.anchors)
            if not self.subgroups:
                if search.place(self.ledger, self.pod_sets, need, domain.rows, self.effort, order):
                    return True
                continue
            # Following the order keeps subgroups close together; best fit packs them better.
            for preference in (None,) if order is None else (order, None):
                with self.ledger.trial() as trial:
                    if self._place_subgroups(domain, preference, whole):
                        trial.keep()
                        return True
            if need.pods == len(self.pods) <= _FEW_PODS and self._share_out(domain):
                return True
            if not self.effort.spend(len(self.subgroups)):
                break
        return False

    def _share_out(self, within: Domain) -> bool:
        """One by one is enough for alike subgroups. Unlike ones can get in each other's way."""
        if (
            len(self._placers) == 1
            and len({len(subgroup.members) for subgroup in self.subgroups}) == 1
        ):
            return False
        wishes = []
        for subgroup in self.subgroups:
            if pods := sum(len(pod_set.pods) for pod_set in subgroup.pod_sets):
                limit, anchors = (
                    self.tree.limit(subgroup.policy.topology),
                    _rows(subgroup.members),
                )
                domains = topology.candidates(subgroup.pod_sets, pods, within, limit, anchors)
                wishes.append((subgroup.pod_sets, list(domains)))
        wishes += [(self.loose, [within])] if self.loose else []
        return all(domains for _, domains in wishes) and topology.share_out(wishes, self._ways)

    def _place_subgroups(self, domain: Domain, order: Vector | None, whole: bool) -> bool:
        job = self.job
        assert job.group
        if whole or len(self.pods) <= self.need.pods:
            loose = Need(sum(len(pod_set.pods) for pod_set in self.loose))
            return all(
                self._place_subgroup(subgroup, domain, order, len(subgroup.members))
                for subgroup in self.subgroups
            ) and search.place(self.ledger, self.loose, loose, domain.rows, self.effort, order)
        for policy in job.group.subgroups:
            subgroups = [subgroup for subgroup in self.subgroups if subgroup.policy is policy]
            missing = policy.minimum - sum(subgroup.missing <= 0 for subgroup in subgroups)
            for subgroup in subgroups:
                if missing > 0 and subgroup.missing > 0:
                    missing -= self._place_subgroup(subgroup, domain, order, 0) > 0
            if missing > 0:
                return False
        search.fill(self.loose, Need(0, need_of(job, counted(job)).tasks), domain.rows, order)
        need = need_of(job, counted(job))
        for step in self._steps(domain.rows, domain, order):
            if need.pods > 0 and step(need.pods):
                self.cycle.budget.spend(len(job.pods))
                need = need_of(job, counted(job))
        return not lack(job, counted(job))

    def _place_subgroup(
        self, subgroup: Subgroup, within: Domain, order: Vector | None, pods: int
    ) -> bool:
        """Book up to `pods` of a subgroup, but at least what it lacks, in one domain."""
        pod_sets = [
            PodSet(pod_set.placer, pod_set.task, left)
            for pod_set in subgroup.pod_sets
            if (left := pod_set.unplaced())
        ]
        waiting = sum([len(pod_set.pods) for pod_set in pod_sets])
        self.cycle.budget.spend(20 + len(subgroup.members))
        begun = waiting < len(subgroup.members)
        missing = subgroup.missing if begun else subgroup.policy.size
        need = Need(max(min(pods, waiting), missing))
        if need.pods <= 0 or need.pods > waiting:
            return need.pods <= 0
        limit = self.tree.limit(subgroup.policy.topology)
        anchors = _rows(subgroup.members) if begun else set()
        return any(
            search.place(self.ledger, pod_sets, need, domain.rows, self.effort, order)
            for domain in topology.candidates(pod_sets, need.pods, within, limit, anchors, order)
        )

    # Beyond the minimum

    def grow(self, pods: int) -> bool:
        """Book up to so many more pods, or one more subgroup. Returns whether it booked any."""
        return self._in_some_pools(partial(self._grow, pods))

    def _grow(self, pods: int) -> bool:
        self.over_quota = None
        if self.topology is None and not self.subgroups:
            self._prefer_closeness(pods)
            return self._grow_in(None, pods)
        root, limit = self.tree.root, self.tree.limit(self.topology)
        allowed = root.around(self.anchors, limit)[-1:]
        if not (self.anchors or root in allowed):  # all its members have finished, so any will do
            allowed = [*topology.candidates(self.pod_sets, 1, root, limit, set())][::-1]
        return any(self._grow_in(domain, pods) for domain in allowed)

    def _grow_in(self, domain: Domain | None, pods: int) -> bool:
        rows: Rows = ALL
        order = None
        if domain is not None:
            rows, order = domain.rows, topology.arrange(self.pod_sets, pods, domain, self.anchors)
        for step in self._steps(rows, domain, order):
            tried = pods
            while tried and not self.within_quota(partial(step, tried)):
                tried = tried // 2 if self.over_quota else 0
            if tried:
                return True
        return False

    def _steps(
        self, rows: Rows, domain: Domain | None, order: Vector | None
    ) -> Iterator[Callable[[int], object]]:
        """Ways to book more pods. Each takes how many it may, and says whether it booked any."""

        def some(pod_set: PodSet, pods: int) -> int:
            return pod_set.placer.place(pod_set.unplaced(), pods, rows, order)

        def one_subgroup(subgroup: Subgroup, pods: int) -> bool:
            assert domain
            self.cycle.budget.spend(3 + len(subgroup.members) // 8)
            waiting = sum(len(pod_set.unplaced()) for pod_set in subgroup.pod_sets)
            tries = range(min(pods, waiting), 0, -1)
            return any(self._place_subgroup(subgroup, domain, order, tried) for tried in tries)

        yield from (partial(some, pod_set) for pod_set in self.loose)
        yield from (partial(one_subgroup, subgroup) for subgroup in self.subgroups)


def _cheapest(pod_sets: list[PodSet], pods: int) -> list[PodSet]:
    """This returns the first so many pods."""
    kept = []
    for each in pod_sets:
        if some := each.pods[: max(pods, 0)]:
            kept.append(PodSet(each.placer, each.task, some))
        pods -= len(some)
    return kept


def _rows(infos: list[PodInfo]) -> set[int]:
    return {info.booking.row for info in infos if info.booking}
