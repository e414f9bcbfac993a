"""Finds pods whose going lets a gang fit, and a new place for every one of them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from msgspec import Struct

from gangline.engine.actions.in_time import free_at
from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victims import Candidates
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Booking, Job, PodInfo
from gangline.engine.ledger.running import worth
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.placement.rebook import rebook
from gangline.model.maintenance import Exclusions
from gangline.model.pods import Shape
from gangline.model.policy import ROOT

_TRIES = 8

Bookings = Mapping[PodInfo, Booking]


class Relocation(Struct):
    """A plan, and where the successors of its victims would go."""

    plan: Plan
    destinations: dict[PodInfo, Booking]
    stuck: list[PodInfo]  # these have nowhere to go, so the plan is of no use


def is_scattered(gang: Gang) -> bool:
    """This says whether the gang wants cards, and its nodes have enough of them free in all."""
    ledger, queues, requests = gang.ledger, gang.state.queues, gang.least().in_all
    cards = {r: n for r, n in gang.least_charge.items() if ledger.policy.is_accelerator(r)}
    if not cards:
        return False
    # Shares and devices are in no column, so only the whole cluster's count is at hand.
    if any(n > queues.capacity.get(r, math.inf) - queues.placed(ROOT, r) for r, n in cards.items()):
        return False
    usable = np.any([placer.ceiling() for placer in gang.placers], axis=0)
    return all(
        np.maximum(ledger.free[name][usable], 0).sum() >= requests[name]
        for name in cards.keys() & requests.keys() & ledger.allocatable.keys()
    )


def relocations(
    gang: Gang,
    candidates: Candidates,
    find: Callable[[Candidates], Plan | None],
    taken: Bookings,
    known: Bookings,
) -> Iterator[Relocation]:
    """This yields ever dearer ways, each without the pods that were stuck in the last.

    `taken` is room that the gang may take from other jobs, but the moved pods may not. `known`
    are the destinations that a search on the copy found.
    """
    running, most = gang.state.running, gang.ledger.policy.defragmentation.pods_per_hour
    failures = Counter[Shape]()
    for _ in range(_TRIES):
        if (plan := find(candidates)) is None:
            return
        going = [info for info in plan.removed if info.placed]
        found = _relocate(gang, plan, free_at(gang, candidates, plan), taken, known)
        yield found
        banned = found.stuck
        if not banned:  # the caller wants fewer pods
            banned = [info for info in going if len(info.job.pods) > most] or going
        elif not found.destinations:
            # If alike pods found no room twice though they had the first pick, nor will the others.
            failures.update({e.pod.shape for e in banned if _is_plain(e)})
            if hopeless := {shape for shape, times in failures.items() if times > 1}:
                slots = np.flatnonzero(candidates.rank < math.inf).tolist()
                gang.cycle.budget.spend(len(slots) // 4)
                infos = filter(None, map(running.pods.__getitem__, slots))
                banned = banned + [e for e in infos if e.pod.shape in hopeless and _is_plain(e)]
        candidates.rank[[running.slots[info] for info in banned if info.placed]] = math.inf


def _is_plain(info: PodInfo) -> bool:
    """Its shape says all about the room that it needs."""
    return info.job.minimum == 1 and not (info.pod.mounts or info.pod.claims)


def _relocate(gang: Gang, plan: Plan, start: float, taken: Bookings, known: Bookings) -> Relocation:
    """The running pods stand in for their successors, the largest first."""
    ledger, found = gang.ledger, Relocation(plan, {}, [])
    going: dict[Job, list[PodInfo]] = {}
    for info in sorted(plan.removed, key=lambda info: -worth(ledger.policy, info.charge)):
        if info.placed:
            going.setdefault(info.job, []).append(info)
    with ledger.trial():
        for info in plan.removed:
            ledger.assign(info, None)
        for info, booking in (*taken.items(), *plan.bookings.items()):
            ledger.assign(info, booking)
        for job, infos in going.items():
            with ledger.trial() as trial:
                if _place(gang, job, infos, start, known):
                    found.destinations |= {info: info.booking for info in infos if info.booking}
                    trial.keep()
                else:
                    found.stuck += infos
    return found


def _place(gang: Gang, job: Job, infos: list[PodInfo], start: float, known: Bookings) -> bool:
    if job.queue not in gang.state.queues.paths:
        return False
    refusals = {info: info.refusal for info in infos}
    try:
        ready = ready_pods(gang.ledger, job, infos, gang.cycle.now)
    finally:
        for info, refusal in refusals.items():
            info.refusal = refusal
    if ready.refusal or len(ready.kinds) < len(infos):
        return False
    successors = Gang(gang.state, gang.cycle, job, ready.kinds)
    successors.want(len(infos))
    for placer in successors.placers:
        placer.postpone(start)
    if all(info in known for info in infos):
        return rebook(successors, {info: at for info, at in known.items() if info in ready.kinds})
    placed = successors.place()
    return placed and all(e.booking and is_sound(gang.ledger, e.booking.row) for e in infos)


def is_sound(ledger: Ledger, row: int) -> bool:
    """A new pod may put up with a cordoned or bad node, but a running one is not sent there."""
    bad, name = ledger.all(Exclusions).get(""), ledger.nodes.names[row]
    is_bad = bad is not None and (name in bad.closed or name in bad.over_cap)
    return bool(ledger.nodes.usable[row]) and not is_bad
