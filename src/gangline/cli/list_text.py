"""The lists of jobs, queues and nodes as tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby

from gangline.cli.vcctl import table
from gangline.formats.documents import printable
from gangline.model.api import Json
from gangline.model.overview import Amount, Gpus, NodeList, NodeRow, QueueList, QueueRow
from gangline.model.quantity import figure
from gangline.model.wording import span

_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
_NODES_WIDTH = 40
_BAD_SHOWN = 20
_JOB_COLUMNS = ("name", "kind", "state", "queue", "GPUs", "pods", "time", "place", "reason")
_QUEUE_COLUMNS = ("queue", "state", "runningJobs", "waitingJobs")
_AMOUNTS = ("quota", "limit", "used", "borrowed", "waiting")
_GPUS = ("GPUs", "used", "free", "stranded", "held", "unusable")


def jobs(rows: Sequence[Json], now: float, namespaces: bool, wide: bool) -> list[str]:
    columns = ("namespace",) * namespaces + (*_JOB_COLUMNS, "start")
    columns += ("end", "priority", "models", "racks", "nodes", "message") if wide else ("nodes",)
    return table([_job(row, now, wide) for row in rows], columns)


def _job(row: Json, now: float, wide: bool) -> Json:
    since = row["started"] or (row["created"] if row["state"] == "Waiting" else None)
    return row | {
        "GPUs": _part(row["gpus"], row["waitingGpus"]),
        "pods": _part(row["runningPods"], row["waitingPods"]),
        "time": "".join(re.findall(r"\d+\D", span(max(now - since, 0)))[:2]) if since else "",
        "place": row["place"] or "",
        "start": _time(row["expectedStart"]),
        "end": _time(row["expectedEnd"]),
        "models": ",".join(row["models"]),
        "racks": ranges(row["racks"]),
        "nodes": ranges(row["nodes"], None if wide else _NODES_WIDTH),
        "message": row["reasonMessage"] or row["message"],
    }


def _part(held: float, waiting: float) -> str:
    total = _number(held + waiting)
    return f"{_number(held)}/{total}" if held and waiting else total


def ranges(names: Iterable[str], width: int | None = None) -> str:
    """This spells names as Slurm does: node-[0-3,7]. What is too wide ends with a count."""
    split = [
        (m[1], int(m[2]), m[2]) if (m := _NUMBERED.fullmatch(n)) else (n, 0, "") for n in names
    ]
    stems: dict[str, list[str]] = {}
    shown = 0
    for (stem, _), run in groupby(enumerate(sorted(split)), lambda e: (e[1][0], e[1][1] - e[0])):
        digits = [each[2] for _, each in run]
        if shown and width and len(_joined(stems)) + len(stem) * (stem not in stems) > width:
            return f"{_joined(stems)},+{len(split) - shown}"
        parts = digits if len(digits) == 1 or not digits[0] else [f"{digits[0]}-{digits[-1]}"]
        stems.setdefault(stem, []).extend(parts)
        shown += len(digits)
    return _joined(stems)


def _joined(stems: dict[str, list[str]]) -> str:
    names = []
    for stem, parts in stems.items():
        numbers = ",".join(filter(None, parts))
        names += [stem] * ("" in parts)
        names += [stem + (numbers if numbers.isdecimal() else f"[{numbers}]")] * bool(numbers)
    return ",".join(names)


def queues(listed: QueueList) -> Iterator[str]:
    gpus = {each.resource for row in listed.queues for each in row.amounts if "/" in each.resource}
    usual = gpus.pop() if len(gpus) == 1 else ""
    rows = [line for row in listed.queues for line in _queue(row, usual, not listed.unrecorded)]
    yield from table(rows, (*_QUEUE_COLUMNS, "model", *_AMOUNTS, "GPU-hours"))
    if problems := dict.fromkeys(row.problem for row in listed.queues if row.problem):
        yield from ("", *map(printable, problems))


def _queue(row: QueueRow, usual: str, recorded: bool) -> Iterator[Json]:
    """The first line has the queue's whole, and each further one a model or another resource."""
    lines = [_amount(each, usual) for each in row.amounts]
    hours = {model: f"{n:.1f}" for model, n in row.gpu_hours.items()}
    for line, each in zip(lines, row.amounts, strict=True):
        of_model = recorded and each.pool and "/" in each.resource
        line["GPU-hours"] = hours.pop(each.pool, "0.0") if of_model else ""
    lines[0]["GPU-hours"] = f"{sum(row.gpu_hours.values()):.1f}" if recorded else ""
    blank = dict.fromkeys(_AMOUNTS, "")
    lines += [blank | {"model": m, "GPU-hours": n} for m, n in hours.items() if m and "/" not in m]
    head = "  " * row.depth + row.name, row.state, row.running_jobs, row.waiting_jobs
    yield dict(zip(_QUEUE_COLUMNS, head, strict=True)) | lines[0]
    yield from (dict.fromkeys(_QUEUE_COLUMNS, " ") | line for line in lines[1:])


def _amount(each: Amount, usual: str) -> Json:
    """Where the cluster has one kind of GPU, its resource goes without saying."""
    named = f"{each.resource}@{each.pool}" if each.pool else each.resource
    amounts = each.quota, each.capability, each.used, each.borrowed, each.waiting
    cells = ("" if n is None else figure(each.resource, n * 1000) for n in amounts)
    model = (each.pool or "all") if each.resource == usual else named
    return {"model": model} | dict(zip(_AMOUNTS, cells, strict=True))


def racks(listed: NodeList) -> Iterator[str]:
    named = {each.pool for each in listed.racks if each.rack}
    rows = [
        {"pool": each.pool, "rack": "all" if each.rack is None else each.rack}
        | {"nodes": each.nodes, "freeNodes": each.free_nodes, "badNodes": each.bad_nodes}
        | _gpus(each.gpus)
        | {"windows": ",".join(each.windows)}
        for each in listed.racks
        if each.rack is None or each.pool in named
    ]
    yield from table(rows, ("pool", "rack", "nodes", "freeNodes", "badNodes", *_GPUS, "windows"))
    if bad := [node for node in listed.nodes if node.is_bad]:
        lines = [_node(each) | {"badNode": each.name} for each in bad[:_BAD_SHOWN]]
        yield from ("", *table(lines, ("badNode", "state", "unusable", "cause")))
        if len(bad) > _BAD_SHOWN:
            yield f"and {len(bad) - _BAD_SHOWN} more; --bad lists them all"
    if windows := [
        {"window": w.name, "start": _time(w.start), "end": _time(w.end), "nodes": w.nodes}
        | {"use": w.use}
        for w in listed.windows
    ]:
        yield from ("", *table(windows, list(windows[0])))


def nodes(listed: NodeList) -> list[str]:
    columns = ("name", "pool", "rack", "state", *_GPUS, "windows", "cause")
    return table(list(map(_node, listed.nodes)), columns)


def _node(node: NodeRow) -> Json:
    cells = {"name": node.name, "pool": node.pool, "rack": node.rack, "state": node.state}
    cells |= {"windows": ",".join(node.windows), "cause": "; ".join(node.problems)}
    return cells | _gpus(node.gpus)


def _gpus(gpus: Gpus) -> Json:
    return {"GPUs": _number(gpus.total)} | {p: _number(getattr(gpus, p)) for p in _GPUS[1:]}


def _number(amount: float) -> str:
    return figure("", amount * 1000)


def _time(moment: float | None) -> str:
    return "" if moment is None else f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%MZ}"
