"""Says which of the room that a waiting gang could use is held for other jobs."""

from itertools import islice

from gangline.engine.placement.gang import Gang
from gangline.model.holds import Hold, HoldReason
from gangline.model.reasons import Refusal
from gangline.model.wording import count

_HOLDS_LOOKED_AT = 8
_WHY = {HoldReason.RESTART: "restarts", HoldReason.MOVE: "is being moved"}


def noting_held_room(gang: Gang, refusal: Refusal) -> Refusal:
    """Another namespace's job is not named, as the pod's owner reads this.

    A hold that is handed over frees no room, so the refusal listens to the hold that it tells of.
    """
    ledger = gang.ledger
    for key, infos in islice(ledger.held.items(), _HOLDS_LOOKED_AT):
        hold = ledger.all(Hold).get(key)
        if hold and hold.reason in _WHY:
            ceilings = [placer.ceiling() for placer in gang.placers]
            rows = {info.booking.row for info in infos if info.booking}
            if usable := sum(any(each[row] for each in ceilings) for row in rows):
                name = hold.job if hold.job.startswith(f"{gang.job.namespace}/") else "a job"
                note = f"room is held on {count(usable, 'node')} while {name} {_WHY[hold.reason]}"
                return refusal.noting(note).awaiting((Hold, key))
    return refusal
