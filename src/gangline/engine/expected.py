"""Holds room for the pods that a group has yet to create.

A placeholder pod stands for each. It is a member of its gang, so the first real pods start only if
it fits too. It is booked and never bound, and it gives its room to the real pod when that arrives.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import lack_in
from gangline.engine.ledger.records import Job, PodInfo, State
from gangline.engine.placement import pieces
from gangline.engine.upkeep.interface import Door
from gangline.model.groups import ExpectedPods, Group
from gangline.model.pods import Pod, Shape


class Hold(Struct, eq=False):
    """A group's placeholders. With none left, it records that the group needs no more."""

    group: Group
    sample: Pod  # a real pod, whose priority and vetoes the placeholders share
    arrived: dict[PodInfo, None]  # the real pods that have been counted
    # By the index of their template. The pieces of minResources are all under 0.
    placeholders: dict[int, dict[PodInfo, None]] = {}
    until: float = math.inf  # it is finite once the gang has begun
    # Until the gang is placed, it needs this many real pods together with its pieces.
    owed: int = 0

    def __iter__(self) -> Iterator[PodInfo]:
        return (info for alike in self.placeholders.values() for info in alike)


class Holds:
    """Makes, hands over and ends the placeholders of every group."""

    def __init__(self, ledger: Ledger, pods: Door, touch: Callable[[Job], None]) -> None:
        """`touch` gives a job another turn."""
        self._ledger, self._pods, self._touch = ledger, pods, touch
        self._holds: dict[Job, Hold] = {}
        self._changed: dict[Job, dict[PodInfo, None]] = {}
        self.ends: dict[Job, float] = {}  # of the holds that have room
        self._next_end = math.inf
        self._serial = count()

    def note(self, job: Job, info: PodInfo | None = None) -> None:
        """The job's group has changed, or one of its pods has."""
        group = job.group
        if job not in self._holds:
            # A standby never reviews, so it must not gather jobs and pods that have gone.
            if group and job.pods and (group.expected or group.min_resources):
                self._changed.setdefault(job, {})
            else:
                self._changed.pop(job, None)
        elif info is None:
            self._changed.setdefault(job, {})
        elif not info.pod.placeholder:
            self._changed.setdefault(job, {})[info] = None

    def next_alarm(self) -> float:
        return self._next_end

    def review(self, now: float) -> None:
        """Call this before each decision."""
        if self._next_end <= now:
            for job in [job for job, until in self.ends.items() if until <= now]:
                self._release(job)
            self._next_end = min(self.ends.values(), default=math.inf)
        while self._changed:
            job, infos = self._changed.popitem()
            hold = self._holds.get(job)
            if hold and not self._follow(job, hold, infos):
                self._release(job)
                del self._holds[job]
            if job not in self._holds:
                self._open(job, now)

    def settle(self, decision: Decision, now: float) -> None:
        """This takes the placeholders out of a decision, so that nobody binds or evicts them."""
        job = decision.job
        for info in [e for e in decision.victims if e.pod.placeholder and not e.pod.held_for]:
            del decision.victims[info]
            decision.lost_holds.add(info.job)
            self._release(info.job)
        if decision.waits or not (hold := self._holds.get(job)):
            return
        if decision.placed:
            decision.placed = [info for info in decision.placed if not info.pod.placeholder]
            hold.owed = 0
            self._begin(job, hold, min(now, hold.until - self._ledger.policy.hold_seconds))
        elif decision.refusal and hold.until < math.inf and _is_unplaced(hold):
            self._release(job)  # the room went while we were down, and real pods must not wait

    def renew(self, job: Job) -> None:
        """A victim stays after all, so it needs the room for its later pods again."""
        if (hold := self._holds.get(job)) and hold.group.expected and job not in self.ends:
            self._release(job)
            del self._holds[job]
            self.note(job)

    def forget(self) -> None:
        """Every hold is given up, and worked out again from the pods at the next review."""
        for job in list(self._holds):
            self._release(job)
            del self._holds[job]
            self.note(job)

    def _open(self, job: Job, now: float) -> None:
        group = job.group
        if not (group and job.pods and self._ledger.policy.hold_seconds):
            return
        if not (group.expected or (group.min_resources and not lack_in(job, job.members.ungated))):
            return
        if not (real := [info for info in job.pods.values() if self._has_arrived(info, job)]):
            return
        hold = self._holds[job] = Hold(group, real[0].pod, dict.fromkeys(real))
        if begun := [info.started for info in real if info.counts]:
            self._begin(job, hold, min(begun))
            if hold.until <= now or not _is_at_work(job, hold):
                return
        present = Counter(_template_of(group, info.pod) for info in real)
        for index, template in enumerate(group.expected):
            for _ in range(template.count - present[index]):
                self._add(job, hold, index, template)
        if not group.expected:
            for shape in pieces.split(self._ledger, group.min_resources, real):
                self._add(job, hold, 0, ExpectedPods(shape))
            # Pods that came while we were down have first call too, as far as minResources goes.
            owed = pieces.pods_to_cover(self._ledger, group.min_resources, real)
            hold.owed = owed if hold.placeholders or owed > len(begun) else 0
        self._recount(job, hold)

    def _begin(self, job: Job, hold: Hold, at: float) -> None:
        hold.until = at + self._ledger.policy.hold_seconds * hold.group.hold_periods
        self._recount(job, hold)

    def _follow(self, job: Job, hold: Hold, infos: dict[PodInfo, None]) -> bool:
        """This brings a hold up to date, or returns False if it must be made anew."""
        group, begun = job.group, hold.until < math.inf
        if group is None or _terms(group) != _terms(hold.group):
            return False
        for info in infos:
            if not self._has_arrived(info, job):
                was_counted = hold.arrived.pop(info, False) is None
                if was_counted and not begun:
                    spare = not job.extra and len(hold.arrived) >= job.minimum
                    if not (hold.arrived and (group.expected or spare)):
                        return False
                    if (index := _template_of(group, info.pod)) is not None:
                        self._add(job, hold, index, group.expected[index])
            elif info not in hold.arrived:
                hold.arrived[info] = None
                counting = bool(hold.owed and hold.placeholders.get(0))
                hold.owed += counting
                self._hand_over(job, hold, info)
                if counting and not hold.placeholders[0]:  # fewer of its pods may cover it
                    return False
            if info.counts and not begun:  # another leader has started the gang
                return False
        self._recount(job, hold)
        if begun and not _is_at_work(job, hold):
            self._release(job)
            return not job.waiting_count and bool(job.pods)
        return True

    def _has_arrived(self, info: PodInfo, job: Job) -> bool:
        present = job.pods.get(info.pod.uid) is info
        return present and (info.counts or (info.waiting and not info.pod.gates))

    def _hand_over(self, job: Job, hold: Hold, info: PodInfo) -> None:
        index = _template_of(hold.group, info.pod) if hold.group.expected else 0
        if index is None or not (alike := hold.placeholders.get(index)):
            return
        changes: dict[PodInfo, Shape | None] = {next(iter(alike)): None}
        if not hold.group.expected:
            changes = pieces.give_up(self._ledger, alike, info)
        ledger = self._ledger
        booking = next((old.booking for old in changes if old.placed), None)
        for old, smaller in changes.items():
            held = old.booking
            if smaller:
                new = self._add(job, hold, index, ExpectedPods(smaller))
                if held:
                    ledger.assign(new, ledger.booking(new, held.row, held.state))
            del alike[old]
            self._pods.remove_pod(old.pod.uid)
        if booking and not info.booking:
            # As a nominee it keeps the room until its turn, which checks that it fits there.
            ledger.assign(info, ledger.booking(info, booking.row, State.NOMINATED))

    def _add(self, job: Job, hold: Hold, index: int, template: ExpectedPods) -> PodInfo:
        sample, serial = hold.sample, next(self._serial)
        pod = Pod(
            uid=f"expected-{serial}",
            namespace=sample.namespace,
            name=f"{template.task or 'pod'} to come",
            shape=template.shape,
            labels={**template.labels, **template.marks},
            marks=sample.marks,
            task=template.task,
            refusal=template.shape.refusal,
            placeholder=True,
            group=job.key,
            rank=2**31 + serial,  # after the real pods
            created=sample.created,
            priority=sample.priority,
            may_evict=sample.may_evict and hold.until == math.inf,
            evictable=sample.evictable,
            options=sample.options,
            run_seconds=sample.run_seconds,
            deadline_seconds=sample.deadline_seconds,
        )
        info = self._pods.put_pod(pod)
        hold.placeholders.setdefault(index, {})[info] = None
        return info

    def _recount(self, job: Job, hold: Hold) -> None:
        """The pieces of minResources come on top of minMember, as do the pods that it counts."""
        left = sum(map(len, hold.placeholders.values()))
        extra = 0 if hold.group.expected else left + max(hold.owed - max(hold.group.minimum, 1), 0)
        if extra != job.extra:
            job.extra = extra
            if self._ledger.jobs.get(job.key) is job:
                self._touch(job)
        if left and hold.until < math.inf:
            self.ends[job], self._next_end = hold.until, min(self._next_end, hold.until)
        else:
            self.ends.pop(job, None)

    def _release(self, job: Job) -> None:
        hold = self._holds[job]
        infos, hold.placeholders, hold.owed = list(hold), {}, 0
        self._recount(job, hold)
        for info in infos:
            self._pods.remove_pod(info.pod.uid)


def _is_unplaced(hold: Hold) -> bool:
    return bool(hold.owed) or any(info.waiting for info in hold)


def _terms(group: Group) -> object:
    return replace(group, admitted=False, started=None, domain="")


def _is_at_work(job: Job, hold: Hold) -> bool:
    """A stage that has succeeded may lead to the next, but only a template says that one comes."""
    if not (hold.group.expected or hold.placeholders.get(0)):
        return job.placed > 0
    return any(info.counts if hold.group.expected else info.placed for info in hold.arrived)


def _template_of(group: Group, pod: Pod) -> int | None:
    for index, template in enumerate(group.expected):
        if template.task == pod.task and template.labels.items() <= pod.labels.items():
            return index
    return None
