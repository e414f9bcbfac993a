"""Jobs' lives and GPU-hours as tables, JSON and CSV."""

import csv
import math
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gangline.cli.common import print_json
from gangline.formats import wire
from gangline.history.lives import Life, Step
from gangline.history.usage import Usage
from gangline.model.api import Json
from gangline.model.wording import count

_NAMED = 6
_STALE_SECONDS = 60.0
_TIMES = ("at", "submitted", "started", "ended")
_NUMBERS = ("GPUs", "GPU-hours", "Lost", "Share", "Evictions")


def show_usage(usage: Usage, by: Sequence[str], since: float, until: float, output: str) -> None:
    used = sum(row.gpu_hours for row in usage.rows)
    lost = sum(row.lost_gpu_hours for row in usage.rows)

    def figures(hours: float, wasted: float) -> Json:
        share = hours / used if used else 0.0
        return {"gpuHours": _round(hours), "lostGpuHours": _round(wasted), "share": _round(share)}

    rows: list[Json] = [
        row.labels | figures(row.gpu_hours, row.lost_gpu_hours) for row in usage.rows
    ]
    if output == "json":
        gaps = [
            {"since": _time(g.since), "until": _time(g.until), "droppedRecords": g.dropped}
            for g in usage.gaps
        ]
        span = {
            "since": _time(since),
            "until": _time(until),
            "recordedUntil": _time(usage.recorded_until),
        }
        total: Json = {"gpuHours": _round(used), "lostGpuHours": _round(lost)}
        print_json(span | total | {"usage": rows, "gaps": gaps})
    elif output == "csv":
        _csv([*by, *figures(0, 0)], rows)
    else:
        total = dict.fromkeys(by, "") | {by[0]: "Total"} | figures(used, lost)
        cells = (
            [
                *(row[name] for name in by),
                _hours(row["gpuHours"]),
                _hours(row["lostGpuHours"]),
                f"{row['share']:.1%}",
            ]
            for row in (*rows, total)
        )
        _table([*map(str.capitalize, by), "GPU-hours", "Lost", "Share"], cells)
    for note in _notes(usage, until):
        typer.echo(f"warning: {note}", err=True)


def _notes(usage: Usage, until: float) -> Iterable[str]:
    for gap in usage.gaps[-_NAMED:]:
        what = (
            f"{count(gap.dropped, 'record')} were dropped"
            if gap.dropped
            else "nothing was recorded"
        )
        yield (
            f"{what} from {_time(gap.since)} to {_time(gap.until)}; "
            "pods that were deleted then count only until its start"
        )
    if len(usage.gaps) > _NAMED:
        yield f"there are {len(usage.gaps)} such gaps; -o json lists them all"
    if 0 < usage.recorded_until < min(until, time.time()) - _STALE_SECONDS:
        yield f"nothing has been recorded since {_time(usage.recorded_until)}"


def show_lives(lives: list[Life], output: str, in_full: bool) -> None:
    if output == "json":
        print_json({"jobs": [_plain(msgspec.to_builtins(life)) for life in lives]})
    elif output == "csv" and in_full:
        rows = (
            {"namespace": life.namespace, "name": life.name}
            | _plain(msgspec.to_builtins(step))
            | {"pods": _pods(step, None)}
            for life in lives
            for step in life.events
        )
        _csv(["namespace", "name", *Step.__struct_encode_fields__], rows)
    elif output == "csv":
        columns = [name for name in Life.__struct_encode_fields__ if name != "events"]
        _csv(columns, (_plain(msgspec.to_builtins(life)) for life in lives))
    elif in_full:
        for life in lives:
            used, lost = _hours(life.gpu_hours), _hours(life.lost_gpu_hours)
            typer.echo(
                f"{life.kind} {life.namespace}/{life.name}: {life.state}; "
                f"priority {life.priority}; {used} GPU-hours, of which {lost} lost"
            )
            _table(
                ["Time", "Event", "Detail"],
                ([_time(s.at), s.event, _detail(s)] for s in life.events),
            )
    else:
        headings = ["Job", "Queue", "State", "Submitted", "GPUs", "GPU-hours", "Lost", "Evictions"]
        _table(headings, map(_summary, lives))


def _summary(life: Life) -> list[Any]:
    named = f"{life.namespace}/{life.name}", life.queue, life.state, _time(life.submitted)
    hours = _hours(life.gpu_hours), _hours(life.lost_gpu_hours)
    return [*named, f"{life.gpus:g}", *hours, life.evictions]


def _detail(step: Step) -> str:
    cause = step.reason + (f" for {step.beneficiary}" if step.beneficiary else "")
    why = ": ".join(filter(None, (cause, step.message)))
    return "; ".join(filter(None, (why, _pods(step, _NAMED))))


def _pods(step: Step, most: int | None) -> str:
    def some(names: Iterable[str]) -> str:
        unique = list(dict.fromkeys(names))
        more = len(unique) - len(unique[:most])
        return ", ".join(unique[:most]) + f" and {more} more" * bool(more)

    if step.event != "Started":
        return some(each.pod for each in step.pods)
    text = f"{count(len(step.pods), 'pod')} on {some(each.node for each in step.pods)}"
    if gpus := sum(each.gpus for each in step.pods):
        text += f" with {gpus:g} x {some(each.model for each in step.pods if each.gpus)}"
    devices = some(device for each in step.pods for device in each.devices)
    return f"{text} ({devices})" if devices else text


def _plain(fields: Json) -> Json:
    """This spells times as Kubernetes does, and rounds the other figures."""
    for name, value in fields.items():
        if name in _TIMES:
            fields[name] = _time(value)
        elif isinstance(value, float):
            fields[name] = _round(value)
        elif name in ("events", "pods"):
            fields[name] = [_plain(each) for each in value]
    return fields


def _time(seconds: float | None) -> str | None:
    return wire.timestamp(seconds) if seconds and seconds < math.inf else None


def _round(value: float) -> float:
    return round(value, 8) + 0.0  # never -0.0


def _hours(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 or value < 0.00005 else f"{value:.4f}"


def _csv(columns: Sequence[str], rows: Iterable[Json]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, float):
            return f"{value:.8f}".rstrip("0").rstrip(".")
        # A spreadsheet would run text that starts like a formula.
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([cell(row[name]) for name in columns] for row in rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        table.add_column(
            heading, overflow="fold", justify="right" if heading in _NUMBERS else "left"
        )
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table)
