"""One job's waiting pods, and how to book them whole: in their domains, within their quota."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial
from itertools import chain

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.members import Subgroup, counted, lack, need_of, subgroup_of
from gangline.engine.ledger.network import Domain
from gangline.engine.ledger.nodes import ALL, Rows, Vector
from gangline.engine.ledger.records import Entry, Job
from gangline.engine.pending.room import Least
from gangline.engine.placement import search, topology
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.search import Effort, Lot, Need
from gangline.engine.quota.queues import Limit
from gangline.engine.state import View
from gangline.model.groups import SubgroupPolicy
from gangline.model.quantity import Resources, in_thousandths, say
from gangline.model.reasons import Reason, Refusal, Wake

_STEPS = 3000
_FEW_PODS = 32  # up to here, every way to give subgroups their domains is worth trying


class Part(Struct, eq=False):
    """A subgroup."""

    name: str
    policy: SubgroupPolicy
    members: list[Entry] = []  # placed or not
    lots: list[Lot] = []

    @property
    def missing(self) -> int:
        return self.policy.size - sum([entry.counts for entry in self.members])


class Gang:
    def __init__(self, view: View, job: Job, kinds: Mapping[Entry, Hashable]) -> None:
        """`kinds` holds the pods that may be placed, in order. Alike pods have equal values."""
        self.view, self.ledger, self.job = view, view.ledger, job
        self.entries = list(kinds)
        self.topology = job.group.topology if job.group else self.entries[0].pod.topology
        members = counted(job)
        self.need = need_of(job, members)
        self.satisfied = not lack(job, members)
        self.anchors = _rows(members)
        self.effort = Effort(_STEPS)
        self._ways = Effort(_STEPS)  # apart, so that one hard domain does not cost the others
        self.over_quota: Refusal | None = None  # set when only quota undid the last placement
        self._kinds = kinds
        self._placers: dict[Hashable, Placer] = {}
        self.lots = self._sort(self.entries)
        self.parts: list[Part] = []
        self._loose = self.lots
        if job.group and job.group.subgroups:
            self._split(job.group.subgroups, members)

    def _sort(self, entries: list[Entry]) -> list[Lot]:
        lots: dict[Hashable, Lot] = {}
        for entry in entries:
            kind = self._kinds[entry]
            key = kind, entry.pod.task, entry.pod.task_priority
            if key not in lots:
                if kind not in self._placers:
                    self._placers[kind] = Placer(self.ledger, entry)
                lots[key] = Lot(self._placers[kind], entry.pod.task, [])
            lots[key].entries.append(entry)
        return list(lots.values())

    def _split(self, policies: tuple[SubgroupPolicy, ...], members: list[Entry]) -> None:
        grouped: dict[Subgroup | None, list[Entry]] = {}
        for entry in chain(members, self.entries):
            grouped.setdefault(subgroup_of(entry), []).append(entry)
        self._loose = self._sort([e for e in grouped.get(None, ()) if e in self._kinds])
        for key in sorted(filter(None, grouped), key=_natural):
            policy, entries = policies[key[0]], grouped[key]
            lots = self._sort([entry for entry in entries if entry in self._kinds])
            self.parts.append(Part("-".join((policy.name, *key[1])), policy, entries, lots))
        # A subgroup that has begun comes first, then one that is harder to fit.
        self.parts.sort(
            key=lambda part: (
                part.members[0] in self._kinds,
                -max([lot.entries[0].pod.task_priority for lot in part.lots], default=0),
                -part.policy.size,
            )
        )

    @cached_property
    def least_charge(self) -> dict[str, int]:
        """The least that the queue pays for the pods that the gang needs."""
        return self._least_of([lot.entries[0].charge for lot in self.lots], self.need.pods)

    def least(self) -> Least:
        requests = [lot.entries[0].pod.shape.requests for lot in self.lots]
        on_a_node, in_all = (self._least_of(requests, pods) for pods in (1, self.need.pods))
        return Least(on_a_node, in_all, self.least_charge)

    def _least_of(self, by_lot: list[Resources], pods: int) -> dict[str, int]:
        """Of each resource, the least that any so many of the pods add up to."""
        least, sizes = {}, [len(lot.entries) for lot in self.lots]
        for resource in dict.fromkeys(name for one in by_lot for name in one):
            left, total = max(pods, 1), 0
            amounts = (one.get(resource, 0) for one in by_lot)
            for units, size in sorted(zip(amounts, sizes, strict=True)):
                total += units * min(size, left)
                left -= min(size, left)
            if total:
                least[resource] = total
        return least

    def beyond(self, limits: list[Limit]) -> Refusal | None:
        """The first limit that even the least charge would pass."""
        return _passed(limits, self.least_charge) if limits else None

    # Reaching the minimum

    def place(self, within: Domain | None = None) -> bool:
        """Book what the gang needs to start, or nothing."""
        self.over_quota = None
        if self.topology is None and not self.parts:
            rows = ALL if within is None else within.rows
            return self._attempt(
                lambda: search.place(self.ledger, self.lots, self.need, rows, self.effort)
            )
        # A domain that fits only the minimum would strand the other pods, so try them all first.
        within = within or self.view.tree.root
        elastic = len(self.entries) > self.need.pods and not self.ledger.foreseeing
        return any(
            self._attempt(partial(self._place_in_tree, within, whole))
            for whole in ((True, False) if elastic else (False,))
        )

    def _attempt(self, book: Callable[[], object]) -> bool:
        """Keep what `book` books if it succeeds and the queue can pay for it."""
        limits = self.view.queues.limits(self.job.queue)
        if self._within(limits, book):
            return True
        placers = [placer for placer in self._placers.values() if not placer.exact]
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
        before = dict(used)
        with self.ledger.trial() as trial:
            if not book():
                return False
            paid = {name: units - before.get(name, 0) for name, units in used.items()}
            self.over_quota = _passed(limits, paid) or self._too_little_free()
            if self.over_quota:
                return False
            trial.keep()
        return True

    def _too_little_free(self) -> Refusal | None:
        group, ledger = self.job.group, self.ledger
        for name, wanted in group.min_free.items() if group and not self.satisfied else ():
            own = (e for e in self.job.entries.values() if e.booking)
            free = sum(entry.pod.shape.requests.get(name, 0) for entry in own)
            if name in ledger.free:
                free += int(np.maximum(ledger.free[name][ledger.nodes.usable], 0).sum(dtype=float))
            if free < wanted:
                asked, has = (say(name, in_thousandths({name: n})[name]) for n in (wanted, free))
                text = f"the group's minResources asks for {asked}; the cluster has {has} free"
                return Refusal(Reason.NO_ROOM, text, (Wake.QUOTA,))
        return None

    def _place_in_tree(self, within: Domain, whole: bool) -> bool:
        need = Need(len(self.entries)) if whole else self.need
        limit = self.view.tree.limit(self.topology)
        for domain in topology.candidates(self.lots, need.pods, within, limit, self.anchors):
            order = topology.arrange(self.lots, need.pods, domain, self.anchors)
            if not self.parts:
                if search.place(self.ledger, self.lots, need, domain.rows, self.effort, order):
                    return True
                continue
            # Following the order keeps subgroups close together; best fit packs them better.
            for preference in (None,) if order is None else (order, None):
                with self.ledger.trial() as trial:
                    if self._place_parts(domain, preference, whole):
                        trial.keep()
                        return True
            if need.pods == len(self.entries) <= _FEW_PODS and self._share_out(domain):
                return True
            if not self.effort.spend(len(self.parts)):
                break
        return False

    def _share_out(self, within: Domain) -> bool:
        """One by one is enough for alike subgroups. Unlike ones can get in each other's way."""
        if len(self._placers) == 1 and len({len(part.members) for part in self.parts}) == 1:
            return False
        wishes = []
        for part in self.parts:
            if pods := sum(len(lot.entries) for lot in part.lots):
                limit, anchors = self.view.tree.limit(part.policy.topology), _rows(part.members)
                domains = topology.candidates(part.lots, pods, within, limit, anchors)
                wishes.append((part.lots, list(domains)))
        wishes += [(self._loose, [within])] if self._loose else []
        return all(domains for _, domains in wishes) and topology.share_out(wishes, self._ways)

    def _place_parts(self, domain: Domain, order: Vector | None, whole: bool) -> bool:
        job = self.job
        assert job.group
        if whole or len(self.entries) <= self.need.pods:
            loose = Need(sum(len(lot.entries) for lot in self._loose))
            return all(
                self._place_part(part, domain, order, len(part.members)) for part in self.parts
            ) and search.place(self.ledger, self._loose, loose, domain.rows, self.effort, order)
        for policy in job.group.subgroups:
            parts = [part for part in self.parts if part.policy is policy]
            missing = policy.minimum - sum(part.missing <= 0 for part in parts)
            for part in parts:
                if missing > 0 and part.missing > 0:
                    missing -= self._place_part(part, domain, order, 0) > 0
            if missing > 0:
                return False
        search.fill(self._loose, Need(0, need_of(job, counted(job)).tasks), domain.rows, order)
        need = need_of(job, counted(job))
        for step in self._steps(domain.rows, domain, order):
            if need.pods > 0 and step(need.pods):
                need = need_of(job, counted(job))
        return not lack(job, counted(job))

    def _place_part(self, part: Part, within: Domain, order: Vector | None, pods: int) -> bool:
        """Book up to `pods` of a subgroup, but at least what it lacks, in one domain."""
        lots = [Lot(lot.placer, lot.task, left) for lot in part.lots if (left := lot.unplaced())]
        waiting = sum([len(lot.entries) for lot in lots])
        begun = waiting < len(part.members)
        missing = part.missing if begun else part.policy.size
        need = Need(max(min(pods, waiting), missing))
        if need.pods <= 0 or need.pods > waiting:
            return need.pods <= 0
        limit = self.view.tree.limit(part.policy.topology)
        anchors = _rows(part.members) if begun else set()
        return any(
            search.place(self.ledger, lots, need, domain.rows, self.effort, order)
            for domain in topology.candidates(lots, need.pods, within, limit, anchors, order)
        )

    # Beyond the minimum

    def grow(self, pods: int) -> bool:
        """Book up to so many more pods, or one more subgroup. Returns whether it booked any."""
        self.over_quota = None
        if self.topology is None and not self.parts:
            return self._grow_in(None, pods)
        root, limit = self.view.tree.root, self.view.tree.limit(self.topology)
        allowed = root.around(self.anchors, limit)[-1:]
        if not (self.anchors or root in allowed):  # all its members have finished, so any will do
            allowed = [*topology.candidates(self.lots, 1, root, limit, set())][::-1]
        return any(self._grow_in(domain, pods) for domain in allowed)

    def _grow_in(self, domain: Domain | None, pods: int) -> bool:
        rows: Rows = ALL
        order = None
        if domain is not None:
            rows, order = domain.rows, topology.arrange(self.lots, pods, domain, self.anchors)
        for step in self._steps(rows, domain, order):
            tried = pods
            while tried and not self._attempt(partial(step, tried)):
                tried = tried // 2 if self.over_quota else 0
            if tried:
                return True
        return False

    def _steps(
        self, rows: Rows, domain: Domain | None, order: Vector | None
    ) -> Iterator[Callable[[int], object]]:
        """Ways to book more pods. Each takes how many it may, and says whether it booked any."""

        def some(lot: Lot, pods: int) -> int:
            return lot.placer.place(lot.unplaced(), pods, rows, order)

        def subgroup(part: Part, pods: int) -> bool:
            assert domain
            waiting = sum(len(lot.unplaced()) for lot in part.lots)
            tries = range(min(pods, waiting), 0, -1)
            return any(self._place_part(part, domain, order, tried) for tried in tries)

        yield from (partial(some, lot) for lot in self._loose)
        yield from (partial(subgroup, part) for part in self.parts)


def _passed(limits: list[Limit], charge: Mapping[str, int]) -> Refusal | None:
    for limit in limits:
        if (needed := charge.get(limit.resource, 0)) > max(limit.left, 0):
            return limit.refusal(needed)
    return None


def _rows(entries: list[Entry]) -> set[int]:
    return {entry.booking.row for entry in entries if entry.booking}


def _natural(subgroup: Subgroup) -> tuple[int, list[tuple[int, str]]]:
    return subgroup[0], [(len(value), value) for value in subgroup[1]]
