"""Records held room as RoomHolds, so that it outlasts a failover and `explain` can see it."""

from gangline.engine import HeldRoom
from gangline.formats import holds, kinds
from gangline.model.api import Lane
from gangline.scheduler.context import Context
from gangline.scheduler.records import Records
from gangline.scheduler.tasks import Task

_GAP_SECONDS = 0.25  # a large gang's pods go one at a time, and each changes its hold


class HoldRecords:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tasks, self._room = context.tasks, context.engine.upkeep(HeldRoom)
        self._records = Records(context, kinds.ROOM_HOLD, "held room does not outlast a failover")
        self._busy = self._following = False

    def kick(self) -> None:
        if not (self._following or self._room.changed):  # what was adopted has been put by now
            self._following = True
            self._context.watchers.append(self._records.follow)
        if self._room.changed and not self._busy:
            self._busy = True
            self._tasks.start(self._write(), Lane.OBJECT)

    def _write(self) -> Task[None]:
        try:
            while changed := self._room.changed:
                while changed:
                    record = self._room.record(key := changed.popitem()[0])
                    self._records.put(
                        holds.name_for(key), holds.spec_of(record) if record else None
                    )
                yield self._tasks.sleep(_GAP_SECONDS)
        finally:
            self._busy = False
