"""Turns the flags of `gangline window create` into a spec. Each function raises InvalidError."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

from gangline.formats import wire
from gangline.model.api import Json
from gangline.model.errors import InvalidError

_WEEK = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CLOCK = re.compile(r"(?:([a-z]{3,9}) +)?([01]?\d|2[0-3]):([0-5]\d)", re.ASCII)
_LATER = re.compile(r"(?:\+|in +)(.+)")
_KEY, _VALUE = r"[\w./-]+", r"[\w.-]*"
_EQUALITY = re.compile(rf"({_KEY}) *(==?|!=) *({_VALUE})", re.ASCII)
_SET = re.compile(rf"({_KEY}) +(in|notin) *\(([\w., -]+)\)", re.ASCII)
_EXISTENCE = re.compile(rf"(!?) *({_KEY})", re.ASCII)
_COMMA = re.compile(r",(?![^(]*\))")  # outside brackets
_FARTHEST_SECONDS = 100 * 365 * 86400


def times(start: str, end: str, length: str, now: float) -> Json:
    if bool(end) == bool(length):
        raise InvalidError("--end", "give either --end or --for")
    begins = moment(start, "--start", now)
    ends = moment(end, "--end", begins) if end else begins + wire.run_time(length, "--for")
    field = "--end" if end else "--for"
    if ends < max(begins, now) + 1:
        raise InvalidError(field, "the window must end after its start, and in the future")
    if not 0 <= begins < ends < now + _FARTHEST_SECONDS:
        raise InvalidError(field, "the window must lie between 1970 and a century from now")
    return {"start": wire.timestamp(begins), "end": wire.timestamp(ends)}


def moment(text: str, field: str, after: float) -> float:
    """A time with no date is the next such one, and a time with no zone is the user's."""
    words = text.strip().lower()
    if words == "now":
        return after
    if later := _LATER.fullmatch(words):
        return after + wire.run_time(later[1], field)
    with suppress(ValueError, OverflowError):
        if clock := _CLOCK.fullmatch(words):
            return _next(clock[1] or "", time(int(clock[2]), int(clock[3])), after)
        return datetime.fromisoformat(text.strip()).timestamp()
    forms = "now, +2h, 22:00, 'sat 08:00' or '2026-01-05 10:00'"
    raise InvalidError(field, f"{text[:80]!r} is not a time such as {forms}")


def _next(day: str, clock: time, after: float) -> float:
    """Days are added on the calendar, since a day on which the clocks change is not 24 hours."""
    today = datetime.fromtimestamp(after).date()
    moments = [datetime.combine(today + timedelta(days), clock) for days in range(8)]
    if day in ("today", "tomorrow"):
        return moments[day == "tomorrow"].timestamp()
    for each in moments:
        if _WEEK[each.weekday()].startswith(day) and each.timestamp() > after:
            return each.timestamp()
    raise ValueError(day)


def durations(**given: str) -> Json:
    for name, text in given.items():
        if text:
            wire.run_time(text, "--" + re.sub("(?=[A-Z])", "-", name).lower())
    return dict(given)


def nodes(names: list[str], selector: str, every: bool) -> Json:
    listed = [name for each in names for name in map(str.strip, each.split(",")) if name]
    if bool(listed or selector) == every:
        raise InvalidError("--nodes", "give --nodes, --selector or both, or else --all-nodes")
    terms = [_requirement(each.strip()) for each in _COMMA.split(selector)] if selector else []
    return {
        "nodeNames": list(dict.fromkeys(listed)),
        "nodeSelector": terms and {"matchExpressions": terms},
        "allNodes": every,
    }


def _requirement(text: str) -> Json:
    if found := _EQUALITY.fullmatch(text):
        operator = "NotIn" if found[2] == "!=" else "In"
        return {"key": found[1], "operator": operator, "values": [found[3]]}
    if found := _SET.fullmatch(text):
        operator, values = "In" if found[2] == "in" else "NotIn", found[3].split(",")
        return {"key": found[1], "operator": operator, "values": [each.strip() for each in values]}
    if found := _EXISTENCE.fullmatch(text):
        return {"key": found[2], "operator": "DoesNotExist" if found[1] else "Exists"}
    raise InvalidError("--selector", f"{text[:80]!r} is not like a=b, a!=b, a in (b,c), a or !a")
