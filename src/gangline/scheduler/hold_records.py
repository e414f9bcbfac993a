"""Records held room as RoomHolds, so that it outlasts a failover and `explain` can see it."""

from collections.abc import Iterable

from gangline.engine import HeldRoom, PodInfo
from gangline.formats import holds, kinds
from gangline.model.api import Lane
from gangline.model.holds import HoldReason
from gangline.scheduler.context import Context
from gangline.scheduler.records import Records
from gangline.scheduler.tasks import Task

_GAP_SECONDS = 0.25  # a large gang's pods go one at a time, and each changes its hold
_PATIENCE_SECONDS, _LOOK_SECONDS = 5.0, 0.05


class HoldRecords:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tasks, self._room = context.tasks, context.engine.upkeep(HeldRoom)
        self._records = Records(context, kinds.ROOM_HOLD, "held room does not outlast a failover")
        self._busy = self._following = False
        context.before_eviction.append(self._before_eviction)

    def _before_eviction(self, victims: Iterable[PodInfo]) -> list[Task[None]]:
        """A leader that died just after the eviction would leave a moved pod without its room."""
        held = self._room.holds
        keys = dict.fromkeys(info.job.identity for info in victims) if held else {}
        moving = (key for key in keys if key in held and held[key].reason is HoldReason.MOVE)
        return [self._until_recorded(key) for key in moving]

    def _until_recorded(self, key: str) -> Task[None]:
        """It gives up in the end, as the job that waits needs no record."""
        until = self._tasks.now + _PATIENCE_SECONDS
        while self._tasks.now < until and (
            key in self._room.changed or self._records.is_writing(holds.name_for(key))
        ):
            yield self._tasks.sleep(_LOOK_SECONDS)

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
