"""Picks a network domain for some pods, and the order of the nodes inside it."""

from collections.abc import Iterator, Sequence, Set

import numpy as np

from gangline.engine.ledger.domains import Domain, Level
from gangline.engine.ledger.nodes import Vector
from gangline.engine.ledger.records import Need
from gangline.engine.placement import search
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.search import Effort, PodSet
from gangline.model.quantity import CPU


def pods_by_placer(pod_sets: Sequence[PodSet]) -> dict[Placer, int]:
    """The most numerous kind comes first: it decides how tight a domain is."""
    pods: dict[Placer, int] = {}
    for pod_set in pod_sets:
        pods[pod_set.placer] = pods.get(pod_set.placer, 0) + len(pod_set.pods)
    return dict(sorted(pods.items(), key=lambda item: -item[1])) if len(pods) > 1 else pods


def holding(level: Level, rooms: Sequence[tuple[Vector, int]]) -> tuple[Vector, Vector]:
    """For each domain, at most how many of the pods fit, and its room for the first kind."""
    sums = [level.sums(room) for room, _ in rooms]
    fit = np.minimum(sums[0], rooms[0][1])
    for more, (_, pods) in zip(sums[1:], rooms[1:], strict=True):
        fit += np.minimum(more, pods)
    return fit, sums[0]


def candidates(
    pod_sets: Sequence[PodSet],
    pods: int,
    within: Domain,
    limit: int,
    anchors: Set[int],
    order: Vector | None = None,
) -> Iterator[Domain]:
    """The domains that may have room and hold the anchors, lowest tier first.

    In a tier the tightest comes first, which keeps whole domains free for large jobs. Given an
    order of nodes, domains follow it instead.
    """
    counts = pods_by_placer(pod_sets)
    rooms = [(placer.room(), n) for placer, n in counts.items()]
    return tightest(next(iter(counts)), rooms, pods, within, limit, anchors, order)


def tightest(
    main: Placer,
    rooms: Sequence[tuple[Vector, int]],
    pods: int,
    within: Domain,
    limit: int,
    anchors: Set[int],
    order: Vector | None = None,
) -> Iterator[Domain]:
    """Of domains that hold as many pods of the main kind, the one with least left comes first."""
    for tier, level in within.levels:
        if tier > limit:
            return
        main.cycle.budget.spend((1 + len(rooms)) * (15 + len(within.rows) // 100))
        fit, room = holding(level, rooms)
        roomy = np.flatnonzero(fit >= pods)
        if len(roomy) > 1:
            keys = (level.sums(_unused(main)), room) if order is None else (level.minima(order),)
            roomy = roomy[np.lexsort([key[roomy] for key in keys])]
        for index in roomy.tolist():
            domain = level.domains[index]
            if domain.holds(anchors):
                yield domain


def _unused(placer: Placer) -> Vector:
    """What each node has free of the pod's accelerator, or else of CPU."""
    name = min(
        filter(placer.ledger.policy.is_accelerator, placer.sample.pod.shape.requests), default=CPU
    )
    return np.maximum(placer.ledger.free[name], 0)


def share_out(wishes: Sequence[tuple[list[PodSet], list[Domain]]], effort: Effort) -> bool:
    """Book each set of lots whole in one of its domains, by trying every way to choose them.

    Sets that share a domain are placed together, as one after the other they may not pack.
    """
    ledger = wishes[0][0][0].placer.ledger

    def book(domain: Domain, pod_sets: list[PodSet]) -> bool:
        need = Need(sum(len(pod_set.pods) for pod_set in pod_sets))
        return effort.spend(need.pods) and search.place(ledger, pod_sets, need, domain.rows, effort)

    def extend(done: int, chosen: dict[Domain, list[PodSet]]) -> bool:
        if done == len(wishes):
            with ledger.trial() as trial:
                if found := all(book(domain, pod_sets) for domain, pod_sets in chosen.items()):
                    trial.keep()
            return found
        pod_sets, domains = wishes[done]
        for domain in domains:
            pod_sets[0].placer.cycle.budget.spend(10)
            together = chosen.get(domain, []) + pod_sets
            with ledger.trial():
                fits = book(domain, together)
            if fits and extend(done + 1, chosen | {domain: together}):
                return True
        return False

    return extend(0, {})


def arrange(
    pod_sets: Sequence[PodSet], pods: int, domain: Domain, anchors: Set[int]
) -> Vector | None:
    """An order of the domain's nodes whose start spans as few child domains as possible."""
    if not domain.children:
        return None
    placer = next(iter(pods_by_placer(pod_sets)))
    return line_up(placer, placer.room(), pods, domain, anchors)


def line_up(placer: Placer, room: Vector, pods: int, domain: Domain, anchors: Set[int]) -> Vector:
    """This gives each node its place in that order. Nodes outside the domain come last."""
    placer.cycle.budget.spend(60 + len(domain.rows) // 8)
    parts: list[Vector] = []
    later: list[Vector] = []
    while domain.children:
        branches = domain.branches
        sums = branches.sums(room).tolist()
        near = [bool(anchors) and not anchors.isdisjoint(d.members) for d in branches.domains]
        left = sorted(range(len(sums)), key=lambda i: (not near[i], -sums[i]))
        # Take whole branches, roomiest first, until one could hold all the rest.
        while len(left) > 1 and sums[left[0]] < pods:
            parts.append(branches.domains[left[0]].rows)
            pods -= sums[left.pop(0)]
        fitting = [i for i in left if sums[i] >= pods] or left
        last = min(fitting, key=lambda i: (not near[i], sums[i]))
        later[:0] = [branches.domains[i].rows for i in left if i != last]
        domain = branches.domains[last]
    rows = np.concatenate([*parts, placer.best_first(domain.rows), *later])
    order = len(rows) + placer.ledger.nodes.name_rank
    order[rows[::-1]] = np.arange(len(rows))[::-1]  # a node in two domains keeps its first place
    return order
