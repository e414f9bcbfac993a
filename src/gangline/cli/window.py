"""`gangline window`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gangline.cli.common import Format, Output, SchedulerConf, print_json, refusing_bad_input
from gangline.cli.vcctl import Kubeconfig, connect, names_of
from gangline.formats import kinds
from gangline.model import api
from gangline.model.api import Json
from gangline.model.errors import InvalidError

if TYPE_CHECKING:
    from gangline.offline.windows import Window

app = typer.Typer(no_args_is_help=True, help="Book nodes for maintenance, or for one queue.")

_TIMES = "now, +2h, 22:00, 'sat 08:00', 'tomorrow 06:00' or '2026-01-05 10:00'"


@app.command()
def create(
    name: Annotated[str, typer.Argument(show_default=False)],
    start: Annotated[str, typer.Option(metavar="TIME", help=f"In your time zone: {_TIMES}.")],
    end: Annotated[str, typer.Option(metavar="TIME", help="Counted from the start.")] = "",
    length: Annotated[
        str, typer.Option("--for", metavar="DURATION", help="In place of --end: 90m, 4h, 2d.")
    ] = "",
    nodes: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Repeatable.", show_default=False)
    ] = None,
    selector: Annotated[str, typer.Option("--selector", "-l", help="As for kubectl.")] = "",
    all_nodes: Annotated[bool, typer.Option("--all-nodes", help="The whole cluster.")] = False,
    queue: Annotated[str, typer.Option(help="Only it and those below it may use them.")] = "",
    reason: Annotated[str, typer.Option(help="Shown to the jobs that wait for it.")] = "",
    evict: Annotated[bool, typer.Option("--evict", help="Evict what runs at its start.")] = False,
    lead_time: Annotated[
        str, typer.Option(metavar="DURATION", help="Keep no job away earlier than this before.")
    ] = "",
    warn_before: Annotated[
        str, typer.Option(metavar="DURATION", help="When running pods are warned; by default 1h.")
    ] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show whom it hits.")] = False,
    scheduler_conf: SchedulerConf = None,
    kubeconfig: Kubeconfig = None,
    output: Output = Format.TABLE,
) -> None:
    """Book some nodes for a span of time, and show whom that hits."""
    from gangline.cli import window_flags
    from gangline.cli.remote import path

    with refusing_bad_input():
        path(kinds.NODE_WINDOW, "", name)
        spec = window_flags.times(start, end, length, time.time())
        spec |= window_flags.nodes(nodes or [], selector, all_nodes)
        spec |= window_flags.durations(leadTime=lead_time, warnBefore=warn_before)
        spec |= {"queue": queue, "reason": reason, "evict": evict}
        manifest = {"metadata": {"name": name}, "spec": {k: v for k, v in spec.items() if v}}
        (window,) = _survey(kubeconfig, scheduler_conf, kinds.NODE_WINDOW.typed(**manifest))
        if window.problems:
            raise InvalidError(f"window {name}", "; ".join(window.problems))
    with connect(kubeconfig, "") as remote:
        remote.create(kinds.NODE_WINDOW, "", manifest, dry_run)
    if output is Format.JSON:
        print_json(window)
    else:
        _show([window])
        if window.state == "Planned" and not lead_time:
            typer.echo("It keeps jobs with no known run time away at once; see --lead-time.")
        typer.echo(f"Window {name} {'would be' if dry_run else 'is'} created.")


@app.command("list")
def list_(
    scheduler_conf: SchedulerConf = None,
    kubeconfig: Kubeconfig = None,
    output: Output = Format.TABLE,
) -> None:
    """List the windows, and the jobs that each would hit."""
    with refusing_bad_input():
        windows = _survey(kubeconfig, scheduler_conf)
    if output is Format.JSON:
        print_json(windows)
    elif windows:
        _show(windows)
    else:
        typer.echo("There are no windows.")


@app.command()
def delete(
    name: Annotated[str, typer.Argument(autocompletion=names_of(kinds.NODE_WINDOW))],
    kubeconfig: Kubeconfig = None,
) -> None:
    """Cancel a window, or end it early."""
    from gangline.cli.remote import path

    with connect(kubeconfig, "") as remote:
        remote.delete(kinds.NODE_WINDOW, remote.call(api.get(path(kinds.NODE_WINDOW, "", name))))
    typer.echo(f"Window {name} is deleted.")


def _survey(kubeconfig: Path | None, conf: Path | None, new: Json | None = None) -> "list[Window]":
    """This reports on the cluster's windows, or on a new one alone. Raises InvalidError."""
    from gangline.cli import configuration
    from gangline.formats.carried import Configuration
    from gangline.formats.documents import Document, parse
    from gangline.offline import windows
    from gangline.offline.capture import capture
    from gangline.offline.loading import files
    from gangline.offline.loading.load import load

    carried = Configuration() if conf else configuration.installed(kubeconfig)
    policy, vendors, _ = configuration.given(conf).over(carried)
    for lack in carried.lacks():
        typer.echo(f"warning: {lack}", err=True)
    now = time.time()
    documents = files.unpack(parse(capture(kubeconfig, policy.workloads), "the cluster")).documents
    if new:
        documents = [each for each in documents if each.body.get("kind") != new["kind"]]
        documents.append(Document("the new window", "", new))
    return windows.report(load(documents, policy, now, vendors).engine, now)


def _show(windows: "list[Window]") -> None:
    from gangline.cli import plan_table

    plan_table.show_windows(plan_table.terminal(), windows)
