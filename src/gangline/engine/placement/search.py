"""Finds nodes for enough of a gang's pods, when they come in several kinds."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Rows, Vector
from gangline.engine.ledger.records import Entry
from gangline.engine.placement.placer import Placer
from gangline.model.quantity import add

_ORDERS = 6  # orders of the kinds that are tried greedily
_BACKTRACK_PODS = 64
_BACKTRACK_NODES = 48  # for each kind of pod


class Lot(Struct, eq=False):
    """Waiting pods that are alike and of one task, in the order to place them."""

    placer: Placer
    task: str
    entries: list[Entry]

    def unplaced(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.booking is None]


class Need(Struct, frozen=True):
    """How many more pods must be placed: in all, and of each task."""

    pods: int
    tasks: Mapping[str, int] = {}


class Effort:
    """A budget of steps. Once a search has skipped anything, failing proves nothing."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.cut_short = False

    def spend(self, steps: int = 1) -> bool:
        if self.steps <= 0:
            self.cut_short = True
            return False
        self.steps -= steps
        return True


def enough(lots: Sequence[Lot], need: Need, most: Mapping[Placer, int]) -> bool:
    """Whether the need could be met if each placer had room for `most` pods."""

    def at_most(some: Iterator[Lot]) -> int:
        pods: dict[Placer, int] = {}
        for lot in some:
            pods[lot.placer] = pods.get(lot.placer, 0) + len(lot.entries)
        return sum(min(count, most[placer]) for placer, count in pods.items())

    return at_most(iter(lots)) >= need.pods and all(
        at_most(lot for lot in lots if lot.task == task) >= pods
        for task, pods in need.tasks.items()
    )


def could_fit(lots: Sequence[Lot], need: Need, rows: Rows) -> bool:
    return enough(lots, need, {lot.placer: lot.placer.most(rows) for lot in lots})


def place(
    ledger: Ledger,
    lots: Sequence[Lot],
    need: Need,
    rows: Rows,
    effort: Effort,
    order: Vector | None = None,
) -> bool:
    """Book pods to meet the need, or book nothing."""
    if need.pods <= 0 and not need.tasks:
        return True
    most = {lot.placer: lot.placer.most(rows) for lot in lots}
    if not enough(lots, need, most):
        return False
    if need.pods >= sum(len(lot.entries) for lot in lots):
        need = Need(need.pods)  # every pod is needed, whatever its task
    if len(most) == 1 and lots[0].placer.exact:
        return fill(lots, need, rows, order)
    lots = sorted(lots, key=lambda lot: _urgency(lot, most[lot.placer]))
    lots = leaders_first(ledger, lots, rows)
    for attempt, lineup in enumerate(islice(permutations(lots), _ORDERS)):
        if attempt and not effort.spend(need.pods):
            return False
        with ledger.trial() as trial:
            if fill(lineup, need, rows, order):
                trial.keep()
                return True
        if need.pods == 1 and len(need.tasks) <= 1:
            return False
    if _short_in_sum(ledger, lots, need, rows):
        return False
    return _restart(ledger, lots, need, rows, effort, order) or _backtrack(
        ledger, lots, need, rows, effort
    )


def _urgency(lot: Lot, room: int) -> tuple[int, float, int]:
    """The most constrained kind goes first, while it still has a choice."""
    pod = lot.entries[0].pod
    return -pod.task_priority, room / len(lot.entries), -sum(pod.shape.requests.values())


def leaders_first(ledger: Ledger, lots: Sequence[Lot], rows: Rows) -> list[Lot]:
    """Pods that may go nowhere yet, as workers that need their launcher, go after the others."""
    left = list(lots)
    ordered: list[Lot] = []
    with ledger.trial():
        while len(left) > 1 and any(_is_shut_out(lot, rows) for lot in left):
            leaders = [lot for lot in left if not _is_shut_out(lot, rows)]
            if not leaders:
                break
            for lot in leaders:
                lot.placer.place(lot.entries, 1, rows)
                left.remove(lot)
            ordered += leaders
    return ordered + left


def _is_shut_out(lot: Lot, rows: Rows) -> bool:
    return lot.placer.coupled and not lot.placer.open(lot.entries[0])[rows].any()


def fill(lots: Sequence[Lot], need: Need, rows: Rows, order: Vector | None = None) -> bool:
    """Book greedily, task minimums first. What it booked stays, even if that is too few."""
    missing, tasks = need.pods, dict(need.tasks)
    for lot in lots:
        if tasks.get(lot.task):
            done = lot.placer.place(lot.unplaced(), tasks[lot.task], rows, order)
            tasks[lot.task] -= done
            missing -= done
    for lot in lots:
        missing -= lot.placer.place(lot.unplaced(), missing, rows, order)
    return missing <= 0 and not any(tasks.values())


def _short_in_sum(ledger: Ledger, lots: Sequence[Lot], need: Need, rows: Rows) -> bool:
    """Whether the pods, all of them needed, outweigh all that is free on their nodes."""
    if need.pods < sum(len(lot.entries) for lot in lots):
        return False
    wanted: dict[str, int] = {}
    useful = np.zeros(ledger.nodes.size, bool)
    for lot in lots:
        add(wanted, lot.entries[0].pod.shape.requests, len(lot.entries))
        useful |= lot.placer.room() > 0
    return any(
        np.maximum(ledger.free[name] * useful, 0)[rows].sum(dtype=float) < units
        for name, units in wanted.items()
        if all(lot.placer.plain for lot in lots)
    )


def _restart(
    ledger: Ledger,
    lots: Sequence[Lot],
    need: Need,
    rows: Rows,
    effort: Effort,
    order: Vector | None,
) -> bool:
    """Start the gang elsewhere: with affinity, its first pod picks the zone for all."""
    first = next((lot for lot in lots if lot.placer.coupled), None)
    if first is None:
        return False
    if _is_shut_out(first, rows):
        first = lots[0]
    untried = np.zeros(ledger.nodes.size, bool)
    untried[rows] = True
    while effort.spend():
        with ledger.trial() as trial:
            if not first.placer.place(first.entries, 1, np.flatnonzero(untried), order):
                return False
            if fill(lots, _less(need, first.task), rows, order):
                trial.keep()
                return True
            used = [entry.booking.row for entry in trial.before() if entry.booking]
        untried[used] = False
        effort.spend(len(used) // 8)
    return False


def _less(need: Need, task: str) -> Need:
    tasks = {name: left for name, n in need.tasks.items() if (left := n - (name == task)) > 0}
    return Need(need.pods - 1, tasks)


def _backtrack(ledger: Ledger, lots: Sequence[Lot], need: Need, rows: Rows, effort: Effort) -> bool:
    if sum(len(lot.entries) for lot in lots) > _BACKTRACK_PODS:
        effort.cut_short = True
        return False
    placers = list(dict.fromkeys(lot.placer for lot in lots))
    numbers = np.arange(ledger.nodes.size)[rows]
    shortlist: dict[int, None] = {}
    for placer in placers:
        best = placer.best_first(numbers[placer.room()[rows] > 0])
        effort.cut_short |= len(best) > _BACKTRACK_NODES
        shortlist |= dict.fromkeys(best[:_BACKTRACK_NODES].tolist())
    nodes = np.array(list(shortlist), np.intp)
    resources = sorted({name for p in placers for name in p.sample.pod.shape.requests})
    plain = all(placer.plain for placer in placers)

    def options(lot: Lot, first: int) -> Iterator[tuple[int, int]]:
        """The open nodes from `first` on, but only one of any that are interchangeable."""
        opened = lot.placer.open(lot.entries[0])[nodes]
        states: list[object] = nodes.tolist()
        if plain:
            columns = [ledger.free[name][nodes] for name in resources if name in ledger.free]
            columns += [placer.room()[nodes] for placer in placers]
            states = list(zip(*(column.tolist() for column in columns), strict=True))
        seen = set()
        for index in np.flatnonzero(opened).tolist():
            if index >= first and states[index] not in seen:
                seen.add(states[index])
                yield index, int(nodes[index])

    def extend(lots: Sequence[Lot], need: Need, first: int) -> bool:
        if need.pods <= 0 and not need.tasks:
            return True
        if not effort.spend() or not could_fit(lots, need, nodes):
            return False
        lot, *others = lots
        entry, *rest = lot.entries
        later = [Lot(lot.placer, lot.task, rest), *others] if rest else others
        for index, row in options(lot, first):
            # Alike pods take nodes in order, since any other order gives the same result.
            floor = index if rest and not lot.placer.coupled else 0
            for booking in lot.placer.bookings(entry, row):
                with ledger.trial() as trial:
                    ledger.assign(entry, booking)
                    if extend(later, _less(need, lot.task), floor):
                        trial.keep()
                        return True
                if effort.steps <= 0:
                    effort.cut_short = True
                    return False
        return extend(later if lot.placer.personal else others, need, 0)

    return extend(lots, need, 0)
