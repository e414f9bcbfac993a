"""Running counts of a gang's pods, so that one pod's change costs the same in any size of gang."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import Struct

from gangline.model.containers import tally
from gangline.model.groups import SubgroupPolicy
from gangline.model.pods import Phase
from gangline.model.quantity import Resources, add

K = TypeVar("K")

SubgroupKey = tuple[int, tuple[str, ...]]  # the policy's index, and the values of its keys


class Headcount(Struct, eq=False, gc=False):
    """This counts some pods in the ways that a gang's minimums are stated."""

    _policies: Sequence[SubgroupPolicy]
    total: int = 0
    tasks: dict[str, int] = {}
    sizes: dict[SubgroupKey, int] = {}
    whole: dict[int, int] = {}  # by the policy's index: the subgroups that have their size

    def add(self, task: str, subgroup: SubgroupKey | None, sign: int) -> None:
        self.total += sign
        tally(self.tasks, task, sign)
        if subgroup:
            size, needed = tally(self.sizes, subgroup, sign), self._policies[subgroup[0]].size
            if max(size, size - sign) == max(needed, 1):
                tally(self.whole, subgroup[0], sign)


class Lowest(Struct, eq=False, gc=False):
    """This keeps the lowest of some numbers that come and go."""

    _counts: dict[float, int] = {}
    _lowest: float | None = None

    def add(self, number: float, sign: int) -> None:
        left = tally(self._counts, number, sign)
        if self._lowest is not None and number <= self._lowest:
            self._lowest = number if left else None

    def __bool__(self) -> bool:
        return bool(self._counts)

    @property
    def value(self) -> float:
        """This is 0 when there are no numbers."""
        if self._lowest is None:
            self._lowest = min(self._counts, default=None)
        return self._lowest or 0


class Member(Struct, frozen=True, gc=False):
    """This is how one pod stood when it was last counted."""

    # Its task, its subgroup, its priority, its creation, the priority that it was bound at, and
    # whether it asks for devices.
    identity: tuple[str, SubgroupKey | None, int, float, int, bool]
    counts: bool  # towards the minimum
    waiting: bool
    gated: bool
    bound: bool
    finished: bool
    leaving: bool
    phase: Phase | None  # None while it terminates
    row: int | None  # of its node, if it is placed
    charge: Resources


class Members(Generic[K]):
    """These are the counts of one job's pods. `Job.members` brings them up to date."""

    def __init__(self, policies: Sequence[SubgroupPolicy]) -> None:
        self.policies = policies
        self.counted = Headcount(policies)  # the pods that count towards the minimum
        self.started = Headcount(policies)  # those of them that are bound
        self.present = Headcount(policies)  # those that count or wait
        self.ungated = Headcount(policies)  # the same, less those that wait behind a gate
        self.bound = self.unfinished = self.leaving = 0  # `unfinished` are among the bound
        self.phases: dict[Phase | None, int] = {}
        self.rows: dict[int, int] = {}  # of the placed pods
        self.used: dict[str, int] = {}  # by the placed pods
        self.waiting: dict[K, None] = {}
        self.created, self.waiting_since, self.negated_priority = Lowest(), Lowest(), Lowest()
        self.negated_bound_priority = Lowest()
        self.priority = {False: Lowest(), True: Lowest()}  # by whether the pods ask for devices
        self._members: dict[K, Member] = {}
        self._arrival: dict[K, int] = {}
        self._arrivals = 0

    def waiting_in_order(self) -> list[K]:
        return sorted(self.waiting, key=self._arrival.__getitem__)

    def put(self, key: K, new: Member) -> None:
        old = self._members.get(key)
        if old == new:
            return
        self._members[key] = new
        if old is None:
            self._arrival[key] = self._arrivals = self._arrivals + 1
        else:
            self._count(key, old, -1)
        self._count(key, new, 1)
        if old is None or old.identity != new.identity:
            self._count_identity(new, 1)
            if old:
                self._count_identity(old, -1)

    def remove(self, key: K) -> None:
        if old := self._members.pop(key, None):
            del self._arrival[key]
            self._count(key, old, -1)
            self._count_identity(old, -1)

    def _count_identity(self, member: Member, sign: int) -> None:
        _, _, priority, created, bound_at, has_devices = member.identity
        self.priority[has_devices].add(priority, sign)
        self.negated_bound_priority.add(-bound_at, sign)
        self.negated_priority.add(-priority, sign)
        self.created.add(created, sign)

    def _count(self, key: K, member: Member, sign: int) -> None:
        task, subgroup, _, created, _, _ = member.identity
        if member.counts:
            self.counted.add(task, subgroup, sign)
            if member.bound:
                self.started.add(task, subgroup, sign)
        if member.counts or member.waiting:
            self.present.add(task, subgroup, sign)
            if member.counts or not member.gated:
                self.ungated.add(task, subgroup, sign)
        if member.waiting:
            self.waiting_since.add(created, sign)
            if sign > 0:
                self.waiting[key] = None
            else:
                del self.waiting[key]
        if member.bound:
            self.bound += sign
            self.unfinished += sign * (not member.finished)
        if member.row is not None:
            tally(self.rows, member.row, sign)
            add(self.used, member.charge, sign)
        self.leaving += sign * member.leaving
        tally(self.phases, member.phase, sign)
