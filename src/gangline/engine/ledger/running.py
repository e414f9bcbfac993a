"""The placed pods as columns, so that a search for room can weigh all of them at once.

It is built on first use and brought up to date on later ones, and so costs placing nothing. Only
where that would stall the scheduler is it read ahead, a little at a time.
"""

import math
from collections.abc import Iterable

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Columns
from gangline.engine.ledger.pdb import Budgets
from gangline.engine.ledger.records import Entry, Job, State
from gangline.model.groups import Budget
from gangline.model.quantity import CPU, MEMORY, PODS, Resources, is_accelerator

# What it costs to lose a thousandth of each: a GPU is worth 32 CPUs or 256 GiB, a pod one CPU.
_WORTH = {CPU: 32.0, PODS: 32.0, MEMORY: 4 / 2**30}
_ACCELERATOR_WORTH = 1024.0
_MOST_WORTH = 2**40  # a million GPUs, so that sums fit the columns whatever a pod claims

_BACKLOG, _BATCH = 4000, 200  # pods, at about 20 µs each

_FIELDS = np.dtype(
    [
        ("row", np.int64),
        ("account", np.int64),  # an index into `accounts`, or 0 for an empty slot
        ("size", np.int64),
        ("loss", np.int64),  # its size, or its whole gang's if that cannot spare it
        ("releasing", np.bool_),
        ("started", np.float64),
        ("ends", np.float64),  # infinite when unknown
        ("endless", np.bool_),
        ("safe_until", np.float64),  # infinite for a pod that is never evicted
        ("backfilled_until", np.float64),
    ],
    align=True,
)


def worth(charge: Resources) -> int:
    total = sum(
        units * (_WORTH.get(name) or _ACCELERATOR_WORTH * is_accelerator(name))
        for name, units in charge.items()
    )
    return int(min(total, _MOST_WORTH))


def safe_until(entry: Entry) -> float:
    pod, job = entry.pod, entry.job
    shielded = job.grouped and not (job.group and job.group.evictable)
    if shielded or not (pod.ours and pod.evictable and pod.node):
        return math.inf
    cooled = entry.started + pod.cooldown_seconds if pod.cooldown_seconds else 0.0
    return max(cooled, entry.retry_at)


class Tenants:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.budgets = Budgets({})
        self._reset()

    def _reset(self) -> None:
        self.table = np.zeros(0, _FIELDS)
        self.requests = Columns(0)
        self.entries: list[Entry | None] = []
        self.slots: dict[Entry, int] = {}
        self.accounts: dict[tuple[str, int], int] = {}  # (queue, priority) to index, from 1
        self._spare: list[int] = []
        self._stale: dict[Entry, None] | None = None  # None when all must be read

    def note(self, entries: Iterable[Entry]) -> None:
        """These entries, or their jobs, have changed."""
        if self._stale is not None:
            self._stale.update(dict.fromkeys(entries))
            if len(self._stale) > len(self._ledger.entries):
                self._reset()

    def refresh(self) -> None:
        if self.budgets.all != self._ledger.all(Budget):
            self.budgets = Budgets(self._ledger.all(Budget))
        self._read(self._unread())
        self._stale = {}

    def read_ahead(self) -> bool:
        """Do a little of the next `refresh`, if that has much to do. Returns whether it had."""
        if len(self._ledger.entries) <= _BACKLOG or len(stale := self._unread()) <= _BACKLOG:
            return False
        self._read([stale.popitem()[0] for _ in range(_BATCH)])
        return True

    def _unread(self) -> dict[Entry, None]:
        if self._stale is None:
            self._stale = dict.fromkeys(self._ledger.entries.values())
        return self._stale

    def _read(self, entries: Iterable[Entry]) -> None:
        jobs: dict[Job, None] = {}
        for entry in entries:
            self._vacate(entry)
            jobs[entry.job] = None
        for job in jobs:
            self._write(job)

    def _vacate(self, entry: Entry) -> None:
        slot = self.slots.pop(entry, None)
        if slot is not None:
            self.table["account"][slot] = 0
            for column in self.requests.values():
                column[slot] = 0
            self.entries[slot] = None
            self._spare.append(slot)

    def _write(self, job: Job) -> None:
        booked = [(e, e.booking) for e in job.entries.values() if e.booking and not e.promised]
        if not booked:
            return
        sizes = [worth(booking.charge) for _, booking in booked]
        whole = sum(size for size, (entry, _) in zip(sizes, booked, strict=True) if entry.placed)
        can_spare = sum(entry.counts for entry in job.entries.values()) > job.minimum
        account = self.accounts.setdefault((job.queue, job.priority), len(self.accounts) + 1)
        for size, (entry, booking) in zip(sizes, booked, strict=True):
            pod, releasing = entry.pod, booking.state is State.RELEASING
            slot = self.slots[entry] if entry in self.slots else self._take(entry)
            self.table[slot] = (
                booking.row,
                account,
                0 if releasing else size,
                0 if releasing else size if can_spare else whole,
                releasing,
                entry.started,
                entry.started + pod.run_seconds if pod.run_seconds else math.inf,
                pod.endless,
                safe_until(entry),
                pod.backfilled_until or math.inf,
            )

    def _take(self, entry: Entry) -> int:
        if not self._spare:
            old = len(self.entries)
            more = 64 + old // 4
            self.table = np.concatenate([self.table, np.zeros(more, _FIELDS)])
            self.requests.grow(old + more)
            self.entries += [None] * more
            self._spare = list(reversed(range(old, old + more)))
        slot = self.slots[entry] = self._spare.pop()
        self.entries[slot] = entry
        for resource, units in entry.pod.shape.requests.items():
            self.requests[resource][slot] = units
        return slot
