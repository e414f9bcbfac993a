"""The configuration's `defragmentation` section."""

from typing import Annotated

from msgspec import Meta

from gangline.formats import wire
from gangline.formats.wire import Wire
from gangline.model.errors import InvalidError
from gangline.model.runs import Defragmentation

_DEFAULT = Defragmentation()


class Section(Wire, forbid_unknown_fields=True):
    pods_per_hour: Annotated[int, Meta(ge=1, le=100_000)] = _DEFAULT.pods_per_hour
    cooldown: str | int = f"{_DEFAULT.cooldown_seconds:g}s"
    max_lost_work: str | int = 0
    hold_time: str | int = f"{_DEFAULT.hold_seconds:g}s"

    def read(self) -> Defragmentation:
        """Raises InvalidError."""
        return Defragmentation(
            pods_per_hour=self.pods_per_hour,
            cooldown_seconds=_positive(self.cooldown, "defragmentation.cooldown"),
            max_lost_seconds=wire.run_time(str(self.max_lost_work), "defragmentation.maxLostWork"),
            hold_seconds=_positive(self.hold_time, "defragmentation.holdTime"),
        )


def _positive(text: str | int, field: str) -> float:
    if not (seconds := wire.run_time(str(text), field)):
        raise InvalidError(field, "must be more than 0")
    return seconds
