"""`gangline history` and `gangline usage`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from gangline.cli.common import refusing_bad_input
from gangline.model.errors import InvalidError
from gangline.model.history import UsageWanted, Wanted

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from gangline.history.database import Database


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


Location = Annotated[
    str | None,
    typer.Option(
        "--history",
        metavar="FILE|URL|off",
        envvar="GANGLINE_HISTORY",
        help="The history: a SQLite file, or a postgresql:// URL.",
        show_default="~/.local/state/gangline/history.db",
    ),
]
Cluster = Annotated[
    Path | None,
    typer.Option(help="Ask this cluster's scheduler, as is done when there is no history here."),
]
_END_OF_TIME = 1e18  # JSON has no infinity
_TIME = "a date, a time like 2026-01-05T10:00:00Z, or an age like 7d"
Since = Annotated[str, typer.Option(metavar="TIME", help=f"From {_TIME}. UTC unless it says.")]
Until = Annotated[str, typer.Option(metavar="TIME", help="Up to, and not including, this time.")]
Namespace = Annotated[str, typer.Option("--namespace", "-n", help="Only this namespace.")]
Queue = Annotated[str, typer.Option("--queue", "-q", help="Only this queue.")]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]


def history(
    job: Annotated[
        str,
        typer.Argument(metavar="[[NAMESPACE/]NAME]", help="A job, its owner, or one of its pods."),
    ] = "",
    namespace: Namespace = "",
    queue: Queue = "",
    since: Since = "",
    until: Until = "",
    limit: Annotated[
        int, typer.Option(min=1, max=100_000, help="Show the latest so many jobs.")
    ] = 20,
    output: Output = Format.TABLE,
    dump: Annotated[
        bool, typer.Option("--dump", help="Write a copy of a SQLite history to standard output.")
    ] = False,
    location: Location = None,
    kubeconfig: Cluster = None,
) -> None:
    """Tell what happened to a job, or list the latest jobs."""
    from gangline.cli import history_text
    from gangline.history.lives import Life

    with refusing_bad_input():
        if dump:
            if job or namespace or queue or since or until or kubeconfig:
                raise InvalidError("--dump", "copies the whole history here, and takes no filter")
            with _reading(location) as (database, connection):
                return _dump(database, connection)
        start, end = _span(since, until)
        within, _, name = _text(job, "NAME").rpartition("/")
        if within and namespace and within != namespace:
            raise InvalidError("--namespace", f"{namespace!r} is not the namespace in {job!r}")
        namespace, queue = _text(within or namespace, "--namespace"), _text(queue, "--queue")
        wanted = Wanted(
            since=start, until=end, limit=limit + 1, name=name, namespace=namespace, queue=queue
        )
    source, found = _report(location, kubeconfig, wanted, list[Life])
    if job and not found:
        typer.echo(f"error: {source} has no job {job!r}", err=True)
        raise typer.Exit(1)
    history_text.show_lives(found[-limit:], output.value, in_full=bool(job))
    if len(found) > limit:
        typer.echo(f"These are the latest {limit}; --limit shows more.", err=True)
    return None


def usage(
    since: Since = "",
    until: Until = "",
    by: Annotated[
        str, typer.Option(metavar="NAME,...", help="What to group by.")
    ] = "queue,namespace,model",
    namespace: Namespace = "",
    queue: Queue = "",
    model: Annotated[str, typer.Option(help="Only this GPU model.")] = "",
    output: Output = Format.TABLE,
    location: Location = None,
    kubeconfig: Cluster = None,
) -> None:
    """Report GPU-hours by queue, namespace and GPU model."""
    from gangline.cli import history_text
    from gangline.history import usage as report

    with refusing_bad_input():
        start, end = _span(since, until)
        names = list(dict.fromkeys(name.strip() for name in by.split(",")))
        if unknown := [name for name in names if name not in report.DIMENSIONS]:
            raise InvalidError(
                "--by", f"{unknown[0]!r} is not one of {', '.join(report.DIMENSIONS)}"
            )
        given = zip(report.DIMENSIONS, (queue, namespace, model), strict=True)
        only = {name: _text(value, f"--{name}") for name, value in given if value}
        wanted = msgspec.convert({"since": start, "until": end, "by": names} | only, UsageWanted)
    _, result = _report(location, kubeconfig, wanted, report.Usage)
    history_text.show_usage(result, names, start, end, output.value)


def _report(
    location: str | None, kubeconfig: Path | None, wanted: Wanted | UsageWanted, answer: type
) -> tuple[str, Any]:
    """This returns where the history is, and what it says."""
    from gangline.history.database import Database
    from gangline.history.reader import report

    if kubeconfig or not (location or ((file := Database(None).file) and file.exists())):
        from gangline.cli.asking import NoSchedulerError, ask, failing

        about = "history" if isinstance(wanted, Wanted) else "usage"
        asked = msgspec.structs.replace(wanted, until=min(wanted.until, _END_OF_TIME))
        with refusing_bad_input(), failing():
            try:
                return "the scheduler", ask(kubeconfig, about, asked, answer, wanted.namespace)
            except (NoSchedulerError, InvalidError) as error:
                if kubeconfig:
                    raise
                typer.echo(f"warning: {error}", err=True)
    with _reading(location) as (database, connection):
        return database.name, report(connection, wanted)


@contextmanager
def _reading(location: str | None) -> Iterator[tuple["Database", "Connection"]]:
    """A database that cannot be read ends the command with one line and status 1."""
    from gangline.formats.documents import printable
    from gangline.history.database import Database, UnavailableError

    try:
        with refusing_bad_input():
            if location == "off":
                raise InvalidError("--history", "is off, so there is nothing to read")
            database = Database(location)
            with database.reading() as connection:
                yield database, connection
    except UnavailableError as error:
        typer.echo(printable(f"error: {error}"), err=True)
        raise typer.Exit(1) from None


def _dump(database: "Database", connection: "Connection") -> None:
    """A plain copy of a file that is being written would be torn, and lack its log."""
    import shutil
    import sys
    import tempfile

    if database.file is None:
        raise InvalidError("--dump", "is for SQLite; use pg_dump, or give the URL to `simulate`")
    if sys.stdout.isatty():
        raise InvalidError("--dump", "writes a database; send it to a file with > history.db")
    # In a pod, /tmp is small.
    with tempfile.NamedTemporaryFile(dir=database.file.parent, prefix="dump-") as copy:
        connection.exec_driver_sql("VACUUM INTO ?", (copy.name,))
        shutil.copyfileobj(copy, sys.stdout.buffer)


def _text(value: str, flag: str) -> str:
    if not value.isprintable():
        raise InvalidError(flag, f"{value[:80]!r} is not a name")
    return value


def _span(since: str, until: str) -> tuple[float, float]:
    now = time.time()
    start = _moment(since, "--since", now) if since else 0.0
    end = _moment(until, "--until", now) if until else math.inf
    if start >= end:
        raise InvalidError("--until", "is not after --since")
    return start, end


def _moment(text: str, flag: str, now: float) -> float:
    from gangline.formats import wire

    try:
        if ":" not in text and text[-1:] in "smhd":
            return max(now - wire.run_time(text, flag), 0.0)
        moment = wire.seconds(datetime.fromisoformat(text))
        wire.timestamp(moment)
        return max(moment, 0.0)
    except (ValueError, OverflowError):
        raise InvalidError(flag, f"{text[:80]!r} is not {_TIME}") from None
