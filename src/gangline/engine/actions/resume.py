"""Starts a moved pod's successor in the room that is held for it, or lets it wait for that room.

It may come while the old pod still terminates, and still takes quota or a part of that room. It
must not then evict others, nor take the room that the move has cleared.
"""

from collections.abc import Iterable

from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.records import Booking, PodInfo, State
from gangline.model.holds import HoldReason
from gangline.model.reasons import ClusterEvent


def run(attempt: Attempt) -> Decision | None:
    hold, gang = attempt.job.hold, attempt.gang
    if not (hold and hold.reason is HoldReason.MOVE and attempt.own_room):
        return None
    places = attempt.ledger.held[hold.key]
    attempt.want(min(len(places), len(gang.pods)))
    rows = attempt.own_room
    reserved = [
        info
        for holder in attempt.holders
        for info in attempt.ledger.nominations[holder]
        if info.booking and info.booking.reserved and info.booking.row in rows
    ]
    # A reservation there waits for the successor to end, as it would have for the old pod.
    with attempt.lifted(reserved):
        planned = _as_planned(attempt, places)
        placed = bool(planned) and attempt.place_as(planned)
        clears = not placed and attempt.clearing(planned) is not None
        if not (placed or clears):
            placed = attempt.place_in_own_room()
            clears = not placed and attempt.own_room_clears()
    if placed:
        return attempt.decision
    if clears:
        refusal = attempt.refusal.awaiting(ClusterEvent.ROOM, ClusterEvent.QUOTA)
        return attempt.refuse(refusal.noting("room is held for it until the moved pods have gone"))
    attempt.want(0)
    return None


def _as_planned(attempt: Attempt, places: Iterable[PodInfo]) -> dict[PodInfo, Booking]:
    """A pod that took the place of one of another kind might leave that one with none."""
    free: dict[frozenset[tuple[str, int]], list[Booking]] = {}
    for pod in (place.pod for place in places):
        booking = Booking(attempt.ledger.nodes.rows[pod.node], State.ASSUMED, {}, pod.grants)
        free.setdefault(frozenset(pod.shape.requests.items()), []).append(booking)
    if len(free) < 2:
        return {}
    return {
        info: left.pop()
        for info in attempt.gang.pods
        if (left := free.get(frozenset(info.pod.shape.requests.items())))
    }
