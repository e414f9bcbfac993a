"""Takes nominations off the ledger and puts them on, in the course of one job's attempt."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from msgspec.structs import replace

from gangline.engine.ledger.records import Booking, Job, PodInfo, State
from gangline.engine.state import ClusterState
from gangline.engine.work import Cycle

WAITS_BY_CHOICE = "it could reclaim, but less work is lost if it waits for pods that end soon"


class Nominations:
    """The job's own nominations leave the ledger at once, so that it can use their room.

    An action that wants them kept must nominate again.
    """

    def __init__(self, state: ClusterState, cycle: Cycle, job: Job) -> None:
        self.state, self.ledger, self.cycle, self.job = state, state.ledger, cycle, job
        self.cleared: list[PodInfo] = []  # the pods whose room it has been nominated for
        self.reservation, job.reservation = job.reservation, None
        self.held = self._withdraw(job)

    @cached_property
    def holders(self) -> list[Job]:
        """These jobs hold room that may give way. Thousands of equal preemptors need no look."""
        priority = self.job.priority
        return [
            h
            for h in self.ledger.holders(below=priority)
            if (not h.reservation.firm if h.reservation else h.priority < priority)
        ]

    def reserved_in_its_queue(self) -> list[Job]:
        """These holders cannot reclaim themselves, so they must not keep the job from it."""
        return [
            holder
            for holder in self.holders
            if holder.reservation and holder.queue == self.job.queue
            if not (holder.refusal and WAITS_BY_CHOICE in holder.refusal.notes)
        ]

    def _rows_of(self, holder: Job) -> set[int]:
        return {e.booking.row for e in self.ledger.nominations.get(holder, ()) if e.booking}

    @contextmanager
    def without(self, holders: Iterable[Job]) -> Iterator[None]:
        """Their nominations leave the ledger for a while. They come back even if overbooked."""
        held = [self._withdraw(holder) for holder in holders]
        yield
        for bookings in held:
            for info, booking in bookings.items():
                self.ledger.assign(info, booking)

    @contextmanager
    def lifted(self, placeholders: Iterable[PodInfo]) -> Iterator[None]:
        """These leave the ledger for a while. The caller settles what becomes of them."""
        self.state.running.refresh(self.cycle.budget)  # or it would lose sight of them
        bookings = {info: info.booking for info in placeholders}
        for info in bookings:
            self.ledger.assign(info, None)
        yield
        for info, booking in bookings.items():
            self.ledger.assign(info, booking)

    def _withdraw(self, holder: Job) -> dict[PodInfo, Booking]:
        held = {e: e.booking for e in self.ledger.nominations.get(holder, ()) if e.booking}
        for info in held:
            self.ledger.assign(info, None)
        return held

    def nominate(self, bookings: Mapping[PodInfo, Booking], cleared: list[PodInfo]) -> None:
        self.cleared, reserved = cleared, self.job.reservation is not None
        for info, booking in bookings.items():
            self.ledger.assign(info, replace(booking, state=State.NOMINATED, reserved=reserved))
