"""Timed jobs from a table."""

import re
from collections.abc import Iterable
from datetime import datetime
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from gangline.formats import wire
from gangline.formats.documents import printable
from gangline.formats.runs import MOST_SPARE_NODES
from gangline.model import quantity
from gangline.model.errors import InvalidError
from gangline.model.nodes import Topology
from gangline.model.policy import DEFAULT_QUEUE, ROOT
from gangline.model.quantity import CPU, MEMORY
from gangline.model.runs import NO_OPTIONS, RunOptions
from gangline.offline.simulation import tables
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.tables import Row
from gangline.offline.simulation.workload import (
    MOST_JOBS,
    SOFT,
    Restart,
    TimedJob,
    fewest_pods,
    pod_asking,
)

REQUIRED = ("submit", "run_time", "gpus")
_METADATA = ("labels", "annotations")
_OPTIONAL = (
    *("name", "pods", "stated_time", "queue", "namespace", "priority", "topology", "model"),
    *(CPU, MEMORY, "checkpoint", "restart", "spare_nodes", "movable", "opportunistic"),
    *_METADATA,
)
# Microsoft's ITP traces have their own titles for our columns.
_ITP = {"submit": "submission_time", "run_time": "duration", "gpus": "num_gpu", "name": "job_id"}
_FLAGS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_T = TypeVar("_T")
_MOST_PODS = 10_000
_MOST_GPUS = 100_000
_MOST_SECONDS = 10**10  # room for a Unix time

_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d{1,9})?)", re.ASCII)
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|(\d\d?)([./])(\d\d?)\3\d{4})(.*)", re.ASCII)
_HOUR = re.compile(r",? +(\d\d?)(:\S+?) ?([AP]M)?", re.ASCII | re.IGNORECASE)
_SERIAL_DATE = re.compile(r"[45]\d{4}([.,]\d+)?", re.ASCII)  # days since 1900, in our decades


def read(data: bytes, source: str, site: Site) -> tuple[list[TimedJob], list[str]]:
    """The jobs, from time 0 in order of submission, and notes. Raises InvalidError."""
    titles, header = {}, tables.columns(data, source, REQUIRED)
    if not header:
        titles, header = _ITP, tables.columns(data, source, [_ITP[name] for name in REQUIRED])
    if not header:
        raise InvalidError(printable(source), _lacking(data, source))
    rows = tables.rows(data, source, [titles.get(name, name) for name in REQUIRED])
    jobs = jobs_of((row.renamed(titles) if titles else row for row in rows), source, site)
    known = {*REQUIRED, *_OPTIONAL, *titles.values()} - (set() if site.pools else {"model"})
    unknown = [name for name in header if name and name not in known]
    return jobs, [f"{source}: ignored the columns {', '.join(unknown)}"] if unknown else []


def _lacking(data: bytes, source: str) -> str:
    problem = f"has no header row with the columns {', '.join(REQUIRED)}"
    for names in (REQUIRED, [_ITP[name] for name in REQUIRED]):
        headers = (tables.columns(data, source, (name,)) for name in names)
        if header := next(filter(None, headers), None):
            lacks = ", ".join(name for name in names if name not in header)
            return f"{problem}: {'it' if names is REQUIRED else 'as an ITP trace it'} lacks {lacks}"
    return f"{problem}, and is no output of sacct -P and no ITP or Alibaba trace"


def jobs_of(found: Iterable[Row], source: str, site: Site, what: str = "jobs") -> list[TimedJob]:
    """This reads rows that have the job table's columns. Raises InvalidError."""
    rows = list(islice(found, MOST_JOBS + 1))
    if not 0 < len(rows) <= MOST_JOBS:
        raise InvalidError(printable(source), f"must list from 1 to {MOST_JOBS:,} {what}")
    if len(rows) > 1 and rows[-1].text("name").lower() in ("total", "totals", "grand total"):
        raise rows[-1].error(
            "name", "looks like a spreadsheet's row of totals: delete or rename it"
        )
    for row in rows:
        if _dated(row) != _dated(rows[0]):
            first, this = (each.text("submit")[:40] for each in (rows[0], row))
            problem = f"mixes dates with times that count from the start: {first!r} and {this!r}"
            raise row.error("submit", problem)
    serials = [_SERIAL_DATE.fullmatch(row.text("submit")) for row in rows]
    if all(serials) and any(serial and serial[1] for serial in serials):
        problem = "looks like a spreadsheet's day number: format it as a date, or add s for seconds"
        raise rows[0].error("submit", problem)
    month_first = _is_month_first(rows)
    jobs = [_job(row, i, site, month_first) for i, row in enumerate(rows, 1)]
    jobs.sort(key=lambda job: job.submit)
    return [replace(job, submit=job.submit - jobs[0].submit) for job in jobs]


def _job(row: Row, number: int, site: Site, month_first: bool) -> TimedJob:
    gpus = row.number("gpus", _MOST_GPUS)
    pods = row.number("pods", _MOST_PODS) if row.text("pods") else fewest_pods(gpus, site)
    if not 0 < pods <= _MOST_PODS:
        raise row.error("pods", f"a job has from 1 to {_MOST_PODS:,} pods")
    if gpus % pods:
        raise row.error("gpus", f"the job's {gpus} GPUs do not divide among its {pods} pods")
    if row.text("queue").lower() == ROOT:
        raise row.error("queue", f"{ROOT} takes no jobs")
    if row.text("queue").endswith("."):
        raise row.error("queue", "a queue's name cannot end with a full stop")
    requests = {site.resource: str(gpus // pods)} if gpus else {}
    requests |= {name: _quantity(row, name) for name in (CPU, MEMORY) if row.text(name)}
    pod = pod_asking(requests, _selector(row, site))
    pod["metadata"] |= {name: _pairs(row, name) for name in _METADATA if row.text(name)}
    return TimedJob(
        name=row.text("name") or f"job-{number}",
        submit=_date(row, month_first) if _dated(row) else seconds(row, "submit"),
        run_time=seconds(row, "run_time"),
        stated_time=seconds(row, "stated_time") if row.text("stated_time") else 0.0,
        gpus=gpus,
        pods=pods,
        pod=pod,
        queue=row.text("queue").lower() or DEFAULT_QUEUE,
        namespace=_namespace(row),
        priority=_priority(row),
        topology=_topology(row.text("topology")),
        options=_options(row),
        restart=_choice(row, "restart", {each.value: each for each in Restart}),
    )


def _pairs(row: Row, column: str) -> dict[str, str]:
    pairs = [each.partition("=") for each in row.text(column).split()]
    if not all(key and sign for key, sign, _ in pairs):
        raise row.error(column, f"{row.text(column)[:40]!r} is not like key=value key=value")
    return {key: value for key, _, value in pairs}


def _options(row: Row) -> RunOptions:
    spares = row.number("spare_nodes", MOST_SPARE_NODES) if row.text("spare_nodes") else None
    options = RunOptions(
        checkpoint_seconds=seconds(row, "checkpoint") if row.text("checkpoint") else None,
        spare_nodes=spares,
        movable=_choice(row, "movable", _FLAGS),
        opportunistic=_choice(row, "opportunistic", _FLAGS),
    )
    return NO_OPTIONS if options == NO_OPTIONS else options


def _choice(row: Row, column: str, choices: dict[str, _T]) -> _T | None:
    if (text := row.text(column).lower()) and text not in choices:
        raise row.error(column, f"{text[:40]!r} is not one of {', '.join(choices)}")
    return choices.get(text)


def _namespace(row: Row) -> str:
    if "/" in (name := row.text("namespace").lower()):
        raise row.error("namespace", "a namespace's name cannot have a slash")
    return name or "default"


def _selector(row: Row, site: Site) -> dict[str, str]:
    model = row.text("model")
    if not (model and site.pools):
        return {}
    if model not in site.pools:
        known = ", ".join(sorted(site.pools)[:10])
        raise row.error("model", f"{model[:80]!r} is not one of the cluster's pools: {known}")
    return {site.pools[model]: model}


def _dated(row: Row) -> bool:
    return bool(_DATE.match(row.text("submit")))


def _is_month_first(rows: list[Row]) -> bool:
    """For dates such as 1/5/2026, which only a day past the 12th in some row can settle."""
    found = [(row, _DATE.match(row.text("submit"))) for row in rows]
    dates = [(row, int(d[2]), int(d[4])) for row, d in found if d and d[3] == "/"]
    for _, first, second in dates:
        if max(first, second) > 12:
            return second > 12
    if len({(first, second) for _, first, second in dates}) > 1:
        row = dates[0][0]
        problem = f"{row.text('submit')[:40]!r} can be read in two ways: write it as 2026-01-05"
        raise row.error("submit", problem)
    return False


def _date(row: Row, month_first: bool) -> float:
    """Strict parsers read it. A lenient one swaps day and month to make a date valid."""
    date, year_last, _, _, time = _DATE.findall(text := row.text("submit"))[0]
    order = "%Y %m %d" if not year_last else "%m %d %Y" if month_first else "%d %m %Y"
    if clock := _HOUR.fullmatch(time.replace("\u202f", " ")):
        hour = int(clock[1]) % 12 + 12 * (clock[3].upper() == "PM") if clock[3] else int(clock[1])
        time = f" {hour:02}{clock[2]}"
    try:
        day = datetime.strptime(re.sub("[-./]", " ", date), order).date()
        return wire.seconds(datetime.fromisoformat(f"{day}{time}"))
    except (ValueError, OverflowError):
        problem = f"{text[:40]!r} is not a time like 2026-01-05 10:00:00"
        raise row.error("submit", problem) from None


def _decimal(row: Row, column: str, wanted: str) -> float:
    if (value := row.decimal(column)) is None:
        raise row.error(column, f"{row.text(column)[:40]!r} is not {wanted}")
    return float(value)


def seconds(row: Row, column: str) -> float:
    text = row.text(column)
    if clock := _CLOCK.fullmatch(text):
        parts = (float(part.replace(",", ".")) for part in clock.groups("0"))
        found = sum(n * unit for n, unit in zip(parts, (86400, 3600, 60, 1), strict=True))
    elif text.lower().endswith(("d", "h", "m", "s")):
        spelled = "".join(text.lower().replace(",", ".").split())
        found = wire.run_time(spelled, row.place(column))
    else:
        dated = ", or 2026-01-05 10:00:00" if column == "submit" else ""
        found = _decimal(row, column, f"a time like 90, 1h30m or 1:30:00{dated}")
    if found > _MOST_SECONDS:
        raise row.error(column, f"is past the limit of {_MOST_SECONDS:,} seconds")
    return found


def _quantity(row: Row, column: str) -> str:
    text = row.text(column)
    text = (
        text.replace(",", ".") if text[-1].isalpha() else f"{_decimal(row, column, 'an amount'):f}"
    )
    try:
        quantity.amount(column, text)
    except ValueError as error:
        raise row.error(column, str(error)) from None
    return text


def _priority(row: Row) -> int:
    text = row.text("priority") or "0"
    size = Row(row.where, {"priority": text.lstrip("-\u2212")}).number("priority", 10**9)
    return -size if text[0] in "-\u2212" else size


def _topology(text: str) -> Topology | None:
    if text.lower() in ("", "soft", "none"):
        return None if text.lower() == "none" else SOFT
    return (
        Topology(tier=int(text)) if re.fullmatch("[0-9]{1,3}", text) else Topology(tier_name=text)
    )
