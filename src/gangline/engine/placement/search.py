"""Finds nodes for enough of a gang's pods, when they come in several kinds."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Rows, Vector
from gangline.engine.ledger.records import Need, PodInfo
from gangline.engine.placement.placer import Placer
from gangline.model.quantity import add

_ORDERS = 6  # orders of the kinds that are tried greedily
_BACKTRACK_PODS = 64
_BACKTRACK_NODES = 48  # for each kind of pod


class PodSet(Struct, eq=False):
    """Waiting pods that are alike and of one task, in the order to place them."""

    placer: Placer
    task: str
    pods: list[PodInfo]

    def unplaced(self) -> list[PodInfo]:
        return [info for info in self.pods if info.booking is None]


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


def enough(pod_sets: Sequence[PodSet], need: Need, most: Mapping[Placer, int]) -> bool:
    """Whether the need could be met if each placer had room for `most` pods."""
    if not (in_all := _at_most(pod_sets, most) >= need.pods) or not need.tasks:
        return in_all
    by_task: dict[str, list[PodSet]] = {task: [] for task in need.tasks}
    for pod_set in pod_sets:
        by_task.get(pod_set.task, []).append(pod_set)
    return all(_at_most(by_task[task], most) >= pods for task, pods in need.tasks.items())


def _at_most(pod_sets: Sequence[PodSet], most: Mapping[Placer, int]) -> int:
    pods: dict[Placer, int] = {}
    for each in pod_sets:
        pods[each.placer] = min(pods.get(each.placer, 0) + len(each.pods), most[each.placer])
    return sum(pods.values())


def could_fit(pod_sets: Sequence[PodSet], need: Need, rows: Rows) -> bool:
    return enough(
        pod_sets, need, {pod_set.placer: pod_set.placer.most(rows) for pod_set in pod_sets}
    )


def place(
    ledger: Ledger,
    pod_sets: Sequence[PodSet],
    need: Need,
    rows: Rows,
    effort: Effort,
    order: Vector | None = None,
) -> bool:
    """Book pods to meet the need, or book nothing."""
    if need.pods <= 0 and not need.tasks:
        return True
    most = {pod_set.placer: pod_set.placer.most(rows) for pod_set in pod_sets}
    if not enough(pod_sets, need, most):
        return False
    if need.pods >= sum(len(pod_set.pods) for pod_set in pod_sets):
        need = Need(need.pods)  # every pod is needed, whatever its task
    if len(most) == 1 and pod_sets[0].placer.exact:
        return fill(pod_sets, need, rows, order)
    pod_sets = sorted(pod_sets, key=lambda pod_set: _urgency(pod_set, most[pod_set.placer]))
    pod_sets = leaders_first(ledger, pod_sets, rows)
    for attempt, lineup in enumerate(islice(permutations(pod_sets), _ORDERS)):
        if attempt and not effort.spend(need.pods):
            return False
        with ledger.trial() as trial:
            if fill(lineup, need, rows, order):
                trial.keep()
                return True
        if need.pods == 1 and len(need.tasks) <= 1:
            return False
    if _short_in_sum(ledger, pod_sets, need, rows):
        return False
    return _restart(ledger, pod_sets, need, rows, effort, order) or _backtrack(
        ledger, pod_sets, need, rows, effort
    )


def _urgency(pod_set: PodSet, room: int) -> tuple[int, int, float, int]:
    """The most constrained kind goes first, while it still has a choice."""
    info = pod_set.pods[0]
    return *info.precedence, room / len(pod_set.pods), -sum(info.pod.shape.requests.values())


def leaders_first(ledger: Ledger, pod_sets: Sequence[PodSet], rows: Rows) -> list[PodSet]:
    """Pods that may go nowhere yet, as workers that need their launcher, go after the others."""
    left = list(pod_sets)
    ordered: list[PodSet] = []
    with ledger.trial():
        while len(left) > 1 and any(_is_shut_out(pod_set, rows) for pod_set in left):
            leaders = [pod_set for pod_set in left if not _is_shut_out(pod_set, rows)]
            if not leaders:
                break
            for pod_set in leaders:
                pod_set.placer.place(pod_set.pods, 1, rows)
            gone = set(leaders)
            left = [pod_set for pod_set in left if pod_set not in gone]
            ordered += leaders
    return ordered + left


def _is_shut_out(pod_set: PodSet, rows: Rows) -> bool:
    return pod_set.placer.coupled and not pod_set.placer.open(pod_set.pods[0])[rows].any()


def fill(pod_sets: Sequence[PodSet], need: Need, rows: Rows, order: Vector | None = None) -> bool:
    """Book greedily, task minimums first. What it booked stays, even if that is too few."""
    missing, tasks = need.pods, dict(need.tasks)
    for pod_set in pod_sets:
        if tasks.get(pod_set.task):
            done = pod_set.placer.place(pod_set.unplaced(), tasks[pod_set.task], rows, order)
            tasks[pod_set.task] -= done
            missing -= done
    for pod_set in pod_sets:
        missing -= pod_set.placer.place(pod_set.unplaced(), missing, rows, order)
    return missing <= 0 and not any(tasks.values())


def _short_in_sum(ledger: Ledger, pod_sets: Sequence[PodSet], need: Need, rows: Rows) -> bool:
    """Whether the pods, all of them needed, outweigh all that is free on their nodes."""
    if need.pods < sum(len(pod_set.pods) for pod_set in pod_sets):
        return False
    wanted: dict[str, int] = {}
    useful = np.zeros(ledger.nodes.size, bool)
    for pod_set in pod_sets:
        add(wanted, pod_set.pods[0].pod.shape.requests, len(pod_set.pods))
        useful |= pod_set.placer.room() > 0
    return all(pod_set.placer.plain for pod_set in pod_sets) and any(
        np.maximum(ledger.free[name] * useful, 0)[rows].sum(dtype=float) < units
        for name, units in wanted.items()
    )


def _restart(
    ledger: Ledger,
    pod_sets: Sequence[PodSet],
    need: Need,
    rows: Rows,
    effort: Effort,
    order: Vector | None,
) -> bool:
    """Start the gang elsewhere: with affinity, its first pod picks the zone for all."""
    first = next((pod_set for pod_set in pod_sets if pod_set.placer.coupled), None)
    if first is None:
        return False
    if _is_shut_out(first, rows):
        first = pod_sets[0]
    untried = np.zeros(ledger.nodes.size, bool)
    untried[rows] = True
    while effort.spend():
        with ledger.trial() as trial:
            if not first.placer.place(first.pods, 1, np.flatnonzero(untried), order):
                return False
            if fill(pod_sets, _less(need, first.task), rows, order):
                trial.keep()
                return True
            used = [info.booking.row for info in trial.before() if info.booking]
        untried[used] = False
        effort.spend(len(used) // 8)
    return False


def _less(need: Need, task: str) -> Need:
    tasks = {name: left for name, n in need.tasks.items() if (left := n - (name == task)) > 0}
    return Need(need.pods - 1, tasks)


def _backtrack(
    ledger: Ledger, pod_sets: Sequence[PodSet], need: Need, rows: Rows, effort: Effort
) -> bool:
    if sum(len(pod_set.pods) for pod_set in pod_sets) > _BACKTRACK_PODS:
        effort.cut_short = True
        return False
    placers = list(dict.fromkeys(pod_set.placer for pod_set in pod_sets))
    numbers = np.arange(ledger.nodes.size)[rows]
    shortlist: dict[int, None] = {}
    for placer in placers:
        best = placer.best_first(numbers[placer.room()[rows] > 0])
        effort.cut_short |= len(best) > _BACKTRACK_NODES
        shortlist |= dict.fromkeys(best[:_BACKTRACK_NODES].tolist())
    nodes = np.array(list(shortlist), np.intp)
    resources = sorted({name for p in placers for name in p.sample.pod.shape.requests})
    plain = all(placer.plain for placer in placers)

    def options(pod_set: PodSet, first: int) -> Iterator[tuple[int, int]]:
        """The open nodes from `first` on, but only one of any that are interchangeable."""
        opened = pod_set.placer.open(pod_set.pods[0])[nodes]
        pod_set.placer.cycle.budget.spend(20 + len(nodes) * (1 + plain * len(placers) // 8))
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

    def extend(pod_sets: Sequence[PodSet], need: Need, first: int) -> bool:
        if need.pods <= 0 and not need.tasks:
            return True
        if not effort.spend() or not could_fit(pod_sets, need, nodes):
            return False
        pod_set, *others = pod_sets
        info, *rest = pod_set.pods
        later = [PodSet(pod_set.placer, pod_set.task, rest), *others] if rest else others
        for index, row in options(pod_set, first):
            # Alike pods take nodes in order, since any other order gives the same result.
            floor = index if rest and not pod_set.placer.coupled else 0
            for booking in pod_set.placer.bookings(info, row):
                with ledger.trial() as trial:
                    ledger.assign(info, booking)
                    if extend(later, _less(need, pod_set.task), floor):
                        trial.keep()
                        return True
                if effort.steps <= 0:
                    effort.cut_short = True
                    return False
        return extend(later if pod_set.placer.personal else others, need, 0)

    return extend(pod_sets, need, 0)
