"""A CronJob's schedule, as Kubernetes and Volcano write it."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from msgspec import Struct

from gangline.formats import wire
from gangline.formats.templates import require
from gangline.model.errors import InvalidError

_NAMED = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_LONGEST = 1024
_FIELD = "spec.schedule"


class Schedule(Struct, frozen=True):
    """It has an expression, or else a period that counts from the last run."""

    expression: str = ""
    zone: tzinfo = UTC
    period: int = 0

    def due(self, last: float, now: float) -> float | None:
        """This returns the latest time that is after `last` and not after `now`."""
        if self.period:
            latest = now - (now - last) % self.period
        else:
            start = datetime.fromtimestamp(int(now) + 1, self.zone)
            found = next(CronSim(self.expression, start, reverse=True), None)
            latest = found.timestamp() if found else last
        return latest if last < latest <= now else None

    def next_after(self, last: float, now: float) -> float | None:
        if self.period:
            return (self.due(last, now) or last) + self.period
        times = CronSim(self.expression, datetime.fromtimestamp(int(now), self.zone))
        # In the hour that repeats when summer time ends, the first may have passed.
        return next((at for each in times if (at := each.timestamp()) > now), None)


def read(text: str, time_zone: str | None) -> Schedule:
    """Raises InvalidError."""
    zone = UTC if time_zone is None else _zone(time_zone)
    require(len(text) <= _LONGEST, _FIELD, f"is longer than {_LONGEST} characters")
    require("TZ" not in text, _FIELD, "cannot hold a time zone; use spec.timeZone")
    if text.startswith("@every "):
        period = wire.duration(text.removeprefix("@every ").strip(), _FIELD)
        require(period >= 60, _FIELD, "cannot be more often than once a minute")
        return Schedule(zone=zone, period=int(period))
    fields = _NAMED.get(text.strip(), text).replace("?", "*").split()
    require(len(fields) == 5, _FIELD, f"{text[:80]!r} is not five fields, such as 0 3 * * *")
    # A day must match either day field unless one is a bare star. To cronsim, */2 is a star too.
    for position, whole in ((2, "1-31"), (4, "0-6")):
        if fields[position] not in ("*", "*/1"):
            fields[position] = fields[position].replace("*", whole)
    expression = " ".join(fields)
    try:
        CronSim(expression, datetime.fromtimestamp(0, UTC))
    except CronSimError as error:
        raise InvalidError(_FIELD, f"{text[:80]!r}: {str(error).lower()}") from None
    return Schedule(expression, zone)


def _zone(name: str) -> tzinfo:
    try:
        return ZoneInfo("" if name.lower() in ("local", "localtime") else name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        problem = f"{name[:80]!r} is not a time zone such as Europe/Paris"
        raise InvalidError("spec.timeZone", problem) from None
