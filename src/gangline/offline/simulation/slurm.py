"""The output of Slurm's `sacct -P`, as rows of the job table."""

import re
from collections import Counter
from collections.abc import Iterator

from gangline.formats.documents import printable
from gangline.model.errors import InvalidError
from gangline.model.policy import ROOT
from gangline.model.quantity import CPU, MEMORY
from gangline.model.wording import count
from gangline.offline.simulation import job_table, tables
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.tables import Row
from gangline.offline.simulation.workload import TimedJob

_COMMAND = (
    "sacct -aXP -o JobID,JobName,User,Account,Submit,Start,Elapsed,Timelimit,NNodes,AllocTRES"
)
# For each thing that we need, the fields of sacct that can give it.
_NEEDED = {
    "JobID": ("jobid", "jobidraw"),
    "Submit": ("submit",),
    "Elapsed": ("elapsed", "elapsedraw"),
    "AllocTRES": ("alloctres", "reqtres"),
}
_NO_TIME = ("", "none", "unknown", "unlimited", "partition_limit", "invalid")
_MEMORY = re.compile(r"(\d{1,15}(?:\.\d{1,6})?)([KMGTP]?)", re.ASCII)


def lists_jobs(data: bytes, source: str) -> bool:
    header = _header(data, source)
    return bool(header) and not set(job_table.REQUIRED) <= set(header)


def read(data: bytes, source: str, site: Site) -> tuple[list[TimedJob], list[str]]:
    """The jobs that ran on GPUs, and notes. Raises InvalidError."""
    header = _header(data, source)
    found = {need: next((f for f in fields if f in header), "") for need, fields in _NEEDED.items()}
    if missing := [need for need, field in found.items() if not field]:
        problem = f"is sacct's output, but lacks {', '.join(missing)}: run {_COMMAND}"
        raise InvalidError(printable(source), problem)
    odd: Counter[str] = Counter()

    def converted() -> Iterator[Row]:
        for row in tables.rows(data, source, [*found.values()], free_text="jobname"):
            step = "." in row.text(found["JobID"])  # a part of a job that has its own row
            if not step and (job := _job(row, found, site, odd)):
                yield job

    jobs = job_table.jobs_of(converted(), source, site, "jobs that ran on GPUs")
    return jobs, [f"{source}: {text.format(count(n, 'job'))}" for text, n in odd.items()]


def _header(data: bytes, source: str) -> list[str]:
    headers = (tables.columns(data, source, (field,)) for field in _NEEDED["JobID"])
    return next(filter(None, headers), [])


def _job(row: Row, found: dict[str, str], site: Site, odd: Counter[str]) -> Row | None:
    if cut := [field for field in found.values() if field not in row.cells and "tres" not in field]:
        raise row.error(cut[0], "is missing, as the line ends before it")
    elapsed = _seconds(row, found["Elapsed"])
    if not elapsed or row.cells.get("start", "any").lower() in _NO_TIME:
        odd["left out {} that never ran"] += 1
        return None
    pairs = (part.strip().partition("=") for part in row.text(found["AllocTRES"]).split(","))
    tres = {name.lower(): value for name, _, value in pairs}
    counts = Row(row.where, tres, dict.fromkeys(tres, found["AllocTRES"]))
    models = [name for name in tres if name.startswith("gres/gpu:")]
    gpus = sum(map(counts.number, ["gres/gpu"] if "gres/gpu" in tres else models))
    if not gpus:
        odd["left out {} without GPUs"] += 1
        return None
    if row.text("state").upper() == "RUNNING":
        odd["counted only the time so far of {} still running"] += 1
    # Slurm ends a job a little after its limit, which was no lie on the user's part.
    limit = _seconds(row, "timelimit") or 60 * _seconds(row, "timelimitraw")
    eligible = row.text("eligible").lower() not in _NO_TIME  # it could not have started sooner
    titles = {"submit": "eligible" if eligible else "submit", "run_time": found["Elapsed"]}
    cells = {
        "name": f"{row.text(found['JobID'])} {row.text('jobname')}".strip(),
        "submit": row.text(titles["submit"]),
        "run_time": f"{elapsed:.0f}",
        "stated_time": f"{max(limit, elapsed):.0f}" if limit else "",
        "gpus": str(gpus),
        "queue": "" if row.text("account").lower() == ROOT else row.text("account"),
        "namespace": row.text("user"),
    }
    nodes = row.number("nnodes") if row.text("nnodes") else "node" in tres and counts.number("node")
    if nodes and gpus % nodes == 0 and gpus // nodes <= site.node_gpus:
        cells["pods"] = str(nodes)
        if not site.synthetic:  # whose CPUs and memory are made up
            cells |= _cpu_and_memory(counts, nodes)
    if site.pools and len(models) == 1:
        model = models[0].removeprefix("gres/gpu:")
        word = re.compile(rf"(?<![a-z\d]){re.escape(model).replace('_', '.')}(?![a-z\d])")
        if len(pools := [pool for pool in site.pools if word.search(pool.lower())]) == 1:
            cells["model"] = pools[0]
        else:
            odd["{} whose GPU type names no single pool may use any"] += 1
    return Row(row.where, cells, titles | {"gpus": found["AllocTRES"], "queue": "account"})


def _cpu_and_memory(tres: Row, nodes: int) -> dict[str, str]:
    cells = {CPU: f"{1000 * tres.number('cpu') // nodes}m"} if tres.text("cpu") else {}
    if text := tres.text("mem"):
        if not (size := _MEMORY.fullmatch(text)):
            raise tres.error("mem", f"{text[:40]!r} is not an amount of memory such as 64G")
        kib = float(size[1]) * 1024 ** "KMGTP".index(size[2] or "M")
        cells[MEMORY] = f"{kib // nodes:.0f}Ki"
    return cells


def _seconds(row: Row, field: str) -> float:
    """Slurm leaves out the hours of some short times."""
    if (text := row.text(field)).lower() in _NO_TIME:
        return 0.0
    hours = "0:" * (text.count(":") == 1)
    return job_table.seconds(Row(row.where, {field: hours + text}), field)
