"""The placed pods as columns, so that a search for room can weigh all of them at once.

It is built on first use and brought up to date on later ones, and so costs placing nothing. Only
where that would stall the scheduler is it read ahead, a little at a time.
"""

import math
import zlib
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gangline.engine.ledger.by_node import ByNode
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Amounts
from gangline.engine.ledger.pdb import DisruptionBudgets
from gangline.engine.ledger.records import Booking, Job, PodInfo, State
from gangline.engine.work import Budget
from gangline.model.containers import Cache, Slots, enlist
from gangline.model.groups import DisruptionBudget
from gangline.model.policy import Policy
from gangline.model.quantity import CPU, MEMORY, PODS, Resources

# What it costs to lose a thousandth of each: a GPU is worth 32 CPUs or 256 GiB, a pod one CPU.
_WORTH = {CPU: 32.0, PODS: 32.0, MEMORY: 4 / 2**30}
_ACCELERATOR_WORTH = 1024.0
_MOST_WORTH = 2**40  # a million GPUs, so that sums fit the columns whatever a pod claims

_HELD_DISCOUNT = 16  # taking held room loses no work

_BACKLOG, _BATCH = 4000, 200  # pods
_POD_WORK = 8
_KEPT_SUMS = 16

_FIELDS = {
    "row": np.int64,
    "account": np.int64,  # an index into `accounts`, or 0 for an empty slot
    "namespace": np.int64,  # as `namespace_id` gives it
    "job": np.int64,  # the slot of one of its job's pods, the same for them all
    "size": np.int64,
    "loss": np.int64,  # its size, or its whole gang's if that cannot spare it
    "spare": np.bool_,  # its job goes on without it
    "leads": np.bool_,  # other pods of its job go if it does
    "releasing": np.bool_,
    "held": np.bool_,  # it is a hold's placeholder
    "movable": np.bool_,  # it is marked so, and a controller would make it again
    "moved": np.bool_,  # it succeeds a pod that was moved
    "started": np.float64,
    "checkpoints": np.float64,  # their interval, or 0
    "checkpointed": np.float64,  # when its job last said that it had saved its work, or 0
    "ends_at": np.float64,  # it has had notice for then, or 0
    "ends": np.float64,  # infinite when unknown
    "endless": np.bool_,
    "safe_until": np.float64,  # infinite for a pod that is never evicted
    "backfilled_until": np.float64,
    "borrowed": np.bool_,
}

Table = dict[str, NDArray[Any]]  # a column for each field, by slot


@lru_cache(maxsize=1024)
def namespace_id(name: str) -> int:
    """Two names hardly ever share one, and no eviction depends on it."""
    return zlib.crc32(name.encode())


def worth(policy: Policy, charge: Resources) -> int:
    total = sum(
        units * (_WORTH.get(name) or _ACCELERATOR_WORTH * policy.is_accelerator(name))
        for name, units in charge.items()
    )
    return int(min(total, _MOST_WORTH))


def safe_until(info: PodInfo) -> float:
    """A bound pod may give up a protection that it was bound with, but it gains none."""
    pod, job, terms = info.pod, info.job, info.pod.terms
    if job.group:
        willing = pod.evictable and job.group.evictable
    else:  # the protection may have been that of a group that is gone
        willing = pod.evictable and not (job.grouped and terms)
    placed = pod.ours and (pod.node or pod.placeholder)
    if not (placed and (willing or (terms and terms.evictable))):
        return math.inf
    cooldown = min(pod.cooldown_seconds, terms.cooldown_seconds if terms else math.inf)
    # Room that a pod was only lent, or lent for a time, is not protected beyond that.
    lent_until = (
        (0 if terms.borrowed else terms.backfilled_until or math.inf) if terms else math.inf
    )
    protected = min(job.protected_until, lent_until)
    return max(info.started + cooldown if cooldown else 0.0, protected, info.retry_at)


class RunningPods:
    """This table has a row for each pod that occupies a node, with what evicting it would cost."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.budgets, self.budgets_changed = DisruptionBudgets({}), True
        self._reset()

    def _reset(self) -> None:
        self.table: Table = {name: np.zeros(0, kind) for name, kind in _FIELDS.items()}
        self.size = 0
        self.writes, self.written = 0, np.zeros(0, np.int64)  # and, by slot, its last write
        self._by_node = Cache(_KEPT_SUMS)
        self.requests = Amounts()
        self.charges = Amounts()  # what its queue pays, unless it is leaving
        self.owned: dict[str, dict[PodInfo, None]] = {}  # by the UID of the pod that owns them
        self._owners: dict[PodInfo, str] = {}
        self._slots = Slots[PodInfo | None](None, 1 / 4, self._resize)
        self.slots, self.pods = self._slots.of, self._slots.keys
        self.accounts: dict[tuple[str, int], int] = {}  # (queue, priority) to index, from 1
        self._stale: dict[PodInfo, None] | None = None  # None when all must be read
        self._shrunk: dict[Job, None] = {}  # they lost pods, so the losses of the rest are stale

    def note(self, infos: Iterable[PodInfo]) -> None:
        """This marks pods to be read again, because they or their jobs have changed."""
        if self._stale is not None:
            self._stale.update(dict.fromkeys(infos))
            if len(self._stale) > len(self._ledger.pods):
                self._reset()

    def current_budgets(self) -> DisruptionBudgets:
        if self.budgets_changed:
            self.budgets = DisruptionBudgets(self._ledger.all(DisruptionBudget))
            self.budgets_changed = False
        return self.budgets

    def refresh(self, budget: Budget) -> None:
        self.current_budgets()
        while stale := self._unread():
            budget.invest(_POD_WORK * self._read_some(stale))
        while self._shrunk:
            self._write(job := self._shrunk.popitem()[0])
            budget.invest(_POD_WORK * len(job.pods))

    def read_ahead(self) -> bool:
        """Do a little of the next `refresh`, if that has much to do. Returns whether it had."""
        if len(self._ledger.pods) <= _BACKLOG or len(stale := self._unread()) <= _BACKLOG:
            return False
        self._read_some(stale)
        return True

    def by_node(self, key: Hashable) -> ByNode:
        """Searches that use one key should choose nearly the same pods, or nothing is saved."""
        return self._by_node.fetch(key, lambda: ByNode(self, self._ledger))

    def leads(self, info: PodInfo) -> bool:
        return bool(self.table["leads"][self.slots[info]])

    def owner_of(self, info: PodInfo) -> PodInfo | None:
        owner = self._ledger.pods.get(info.pod.owner)
        return owner if owner in self.slots else None

    def _unread(self) -> dict[PodInfo, None]:
        if self._stale is None:
            self._stale = dict.fromkeys(self._ledger.pods.values())
        return self._stale

    def _read_some(self, stale: dict[PodInfo, None]) -> int:
        """This reads whole jobs, because a pod's loss depends on its gang. It counts their pods."""
        read = 0
        while stale and read < _BATCH:
            self._forget(first := stale.popitem()[0])
            self._shrunk.pop(first.job, None)
            if first.job.pods and first.job.pods.get(first.pod.uid) is not first:
                self._shrunk[first.job] = None  # it is read once, however many of its pods go
                read += 1
                continue
            for info in first.job.pods.values():
                if stale.pop(info, False) is None:
                    self._forget(info)
            self._write(first.job)
            read += 1 + len(first.job.pods)
        return read

    def _forget(self, info: PodInfo) -> None:
        """A pod that is only leaving now keeps its slot, and what it requests."""
        booking, slot = info.booking, self.slots.get(info)
        if slot is not None and booking and booking.state is State.RELEASING:
            same = self.requests.at(slot) is info.pod.shape.requests
            if same and self._owners.get(info, "") == info.pod.owner:
                self.charges.vacate(slot)
                self.charges.fill(slot, {})
                return
        self._vacate(info)

    def _vacate(self, info: PodInfo) -> None:
        if info in self.slots:
            slot = self._slots.release(info)
            self.table["account"][slot] = 0
            self.written[slot] = self.writes = self.writes + 1
            self.requests.vacate(slot)
            self.charges.vacate(slot)
            if owner := self._owners.pop(info, ""):
                enlist(self.owned, owner, info, -1)

    def _write(self, job: Job) -> None:
        booked = [(p, p.booking) for p in job.pods.values() if p.booking and not p.nominated]
        if not booked:
            return
        ledger, held = self._ledger, booked[0][0].pod.held_for
        sizes = [worth(ledger.policy, booking.charge) for _, booking in booked]
        sizes = [size // _HELD_DISCOUNT + 1 for size in sizes] if held else sizes
        terms = booked[0][0].pod.terms
        in_a_run = not held or bool(terms and terms.began)  # which a restart does not end
        least = in_a_run * ledger.rules(job.queue).min_run_seconds
        job.protected_until = least and min(info.began for info, _ in booked) + least
        checkpointed = max(info.pod.checkpointed for info, _ in booked)
        whole = sum(size for size, (info, _) in zip(sizes, booked, strict=True) if info.placed)
        can_spare = bool(job.group) and sum(e.counts for e in job.pods.values()) > job.minimum
        can_spare &= not job.indivisible
        lowest = min(info.pod.task_priority for info, _ in booked)
        owners = {info.pod.owner for info, _ in booked}
        account = self.accounts.setdefault((job.queue, job.priority), len(self.accounts) + 1)
        for size, (info, booking) in zip(sizes, booked, strict=True):
            pod, releasing = info.pod, booking.state is State.RELEASING
            slot = self.slots[info] if info in self.slots else self._take(info, booking)
            leads = pod.leads or pod.task_priority > lowest or pod.uid in owners
            self.written[slot] = self.writes = self.writes + 1
            values = (
                booking.row,
                account,
                namespace_id(pod.namespace),
                self.slots[booked[0][0]],
                0 if releasing else size,
                0 if releasing else size if can_spare and not leads else whole,
                can_spare and not leads,
                leads,
                releasing,
                bool(held),
                bool(pod.replaceable and info.options.movable),
                bool(pod.terms and pod.terms.moved),
                info.started,
                info.options.checkpoint_seconds or 0.0,
                checkpointed,
                pod.ends_at,
                ledger.rules.end(info),
                pod.endless,
                safe_until(info),
                (pod.terms and pod.terms.backfilled_until) or pod.backfilled_until or math.inf,
                bool(pod.terms and pod.terms.borrowed),
            )
            for column, value in zip(self.table.values(), values, strict=True):
                column[slot] = value

    def _take(self, info: PodInfo, booking: Booking) -> int:
        slot = self._slots.take(info)
        self.requests.fill(slot, info.pod.shape.requests)
        self.charges.fill(slot, {} if booking.state is State.RELEASING else booking.charge)
        if info.pod.owner:
            self._owners[info] = info.pod.owner
            enlist(self.owned, info.pod.owner, info, 1)
        return slot

    def _resize(self, size: int) -> None:
        def grown(column: NDArray[Any]) -> NDArray[Any]:
            return np.concatenate([column, np.zeros(size - len(column), column.dtype)])

        self.table = {name: grown(column) for name, column in self.table.items()}
        self.size, self.written = size, grown(self.written)
        self.requests.grow(size)
        self.charges.grow(size)
