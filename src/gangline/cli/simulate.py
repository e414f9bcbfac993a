"""`gangline simulate`."""

import math
import time
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gangline.cli.common import Format, Output, print_json, refusing_bad_input
from gangline.model.errors import InvalidError

if TYPE_CHECKING:
    from gangline.formats.carried import Configuration
    from gangline.offline.simulation.machines import Failures
    from gangline.offline.simulation.report import Variant

_USUAL = ("default", "no-reservations", "no-preemption", "no-topology")
_NODES, _JOBS, _LOAD, _SEED = 64, 400, 0.9, 1
_OTHERS = ("one-rack", "opportunistic", "oldest-first", "no-restart-holds")
_FAILURES = "Failures and checkpoints"


def _span(about: str, default: str | bool = False) -> Any:
    return typer.Option(metavar="SPAN", help=about, show_default=default, rich_help_panel=_FAILURES)


class Restart(StrEnum):
    WHOLE = "whole"
    MEMBER = "member"


def simulate(
    table: Annotated[
        str | None,
        typer.Argument(
            metavar="[JOBS]",
            help="A table of jobs, the output of sacct -P, a trace, or Gangline's history as a "
            "file or a URL. By default, a synthetic workload.",
        ),
    ] = None,
    filename: Annotated[
        list[str] | None,
        typer.Option("--filename", "-f", metavar="PATH", help="The cluster: manifests or a dump."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"One of {', '.join(_USUAL + _OTHERS)}. Repeatable."),
    ] = None,
    scheduler_conf: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Compare this configuration too. Repeatable."),
    ] = None,
    rack_label: Annotated[
        str | None, typer.Option(metavar="KEY", help="The node label that names a rack, with -f.")
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(min=1, max=20_000, help="Synthetic 8-GPU nodes.", show_default=str(_NODES)),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=2, max=200_000, help="Synthetic jobs.", show_default=str(_JOBS)),
    ] = None,
    load: Annotated[
        float | None,
        typer.Option(help="The part of the GPU time that they ask for.", show_default=str(_LOAD)),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Picks whatever is drawn at random.", show_default=str(_SEED))
    ] = None,
    state_times: Annotated[
        bool,
        typer.Option(
            "--state-times", help="Jobs with no stated time state 1 to 3 times the truth."
        ),
    ] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only a history's jobs from this time.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only a history's jobs before this time.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="When the first job comes, for the NodeWindows in -f.",
            show_default="now",
        ),
    ] = None,
    node_mtbf: Annotated[str | None, _span("Nodes fail: each once in this time, as 150d.")] = None,
    repair_time: Annotated[str | None, _span("A failed node is back after this.", "4h")] = None,
    restart_time: Annotated[
        str | None, _span("An operator takes this long to make lost pods again.", "1m")
    ] = None,
    restart: Annotated[
        Restart | None,
        typer.Option(
            help="What it makes again, unless a job says.",
            show_default="whole",
            rich_help_panel=_FAILURES,
        ),
    ] = None,
    checkpoint: Annotated[
        str | None, _span("Jobs save their work this often, unless they say.", "never")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page of charts.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Compare policies by replaying timed jobs through the real engine. Needs no cluster."""

    from gangline.cli import simulate_view
    from gangline.formats import wire
    from gangline.model.runs import RunOptions
    from gangline.offline.simulation import page, readers, site, trace, workload

    with refusing_bad_input():
        _exclude(table, "a table of jobs", jobs=jobs, load=load)
        _exclude(table and not (state_times or node_mtbf), "a table of jobs", seed=seed)
        _exclude(not table, "a synthetic workload", since=since, until=until)
        _exclude(
            not node_mtbf, "no --node-mtbf", repair_time=repair_time, restart_time=restart_time
        )
        _exclude(filename, "--filename", nodes=nodes)
        _exclude(not filename, "a synthetic cluster", rack_label=rack_label, start=start)
        if load is not None and not 0.01 <= load <= 100:
            raise InvalidError("--load", "must be from 0.01 to 100; 0.9 is 90%")
        if html and not html.parent.is_dir():
            raise InvalidError("--html", f"there is no folder {str(html.parent)!r}")
        seed = _SEED if seed is None else seed
        failures = _failures(node_mtbf, repair_time, restart_time, seed) if node_mtbf else None
        saving = RunOptions(
            checkpoint_seconds=wire.run_time(checkpoint, "--checkpoint") if checkpoint else None
        )
        span = _moment(since, "--since", -math.inf), _moment(until, "--until", math.inf)
        cluster, carried = trace.read_cluster(filename or [])
        cluster = cluster if filename else site.synthetic(nodes or _NODES)
        labels, variants, notes = _variants(policy, scheduler_conf or [], rack_label, carried)
        begins = _moment(start, "--start", time.time())
        where = site.survey(cluster, labels, next(iter(variants.values())).policy, begins)
        if table:
            timed, more, about = readers.read_jobs(table, where, *span)
        else:
            timed, more = workload.synthetic(where, jobs or _JOBS, load or _LOAD, seed), []
            about = f"synthetic jobs (seed {seed}, load {load or _LOAD:g})"
        timed = workload.with_defaults(
            timed, saving, workload.Restart(restart) if restart else None
        )
        if state_times:
            timed = workload.with_stated_times(timed, seed)
        report = simulate_view.compare_with_progress(where, timed, variants, failures)
        report.notes += notes + more
        for name, variant in variants.items():
            found = variant.policy.problems() + workload.unmarked(timed, variant.policy)
            report.notes += [f"{name}: {text}" for text in found]
        report.input = f"Input: {about}, on {', '.join(filename or ['a synthetic cluster'])}."
        if output is Format.JSON:
            print_json(report)
        else:
            simulate_view.show(report)
        if html:
            try:
                html.write_text(page.render(report), encoding="utf-8")
            except OSError as error:
                raise InvalidError("--html", f"cannot be written: {error.strerror}") from None


def _exclude(given: object, what: str, **options: object) -> None:
    for name, value in options.items():
        if given and value is not None:
            raise InvalidError(f"--{name.replace('_', '-')}", f"has no effect with {what}")


def _moment(text: str | None, flag: str, default: float) -> float:
    from gangline.formats import wire

    try:
        return default if text is None else wire.seconds(datetime.fromisoformat(text))
    except (ValueError, OverflowError):
        raise InvalidError(flag, f"{text!r} is not a time like 2026-01-05T10:00:00Z") from None


def _failures(mtbf: str, repair: str | None, restart: str | None, seed: int) -> "Failures":
    from gangline.formats import wire
    from gangline.offline.simulation.machines import Failures

    if not 3600 <= (seconds := wire.run_time(mtbf, "--node-mtbf")) < math.inf:
        raise InvalidError("--node-mtbf", "must be an hour or more")
    return Failures(
        node_mtbf_seconds=seconds,
        repair_seconds=wire.run_time(repair or "4h", "--repair-time"),
        restart_seconds=wire.run_time(restart or "1m", "--restart-time"),
        seed=seed,
    )


def _variants(
    names: list[str] | None, paths: list[Path], rack_label: str | None, carried: "Configuration"
) -> "tuple[tuple[str, ...], dict[str, Variant], list[str]]":
    """The label tiers that say what a rack is, the policies by name, and the files' warnings."""
    from gangline.cli import configuration
    from gangline.formats.documents import printable
    from gangline.offline.simulation.report import Variant, built_in
    from gangline.server import config

    loaded = {printable(str(path)): config.load(path) for path in paths}
    if not paths and carried.scheduler is not None:
        installed, _, notes = configuration.given(None).over(carried)
        loaded["installed"] = installed, notes
    tiers = (policy.topology_labels for policy, _ in loaded.values())
    labels = (rack_label,) if rack_label else next(filter(None, tiers), ())
    first = next((policy for policy, _ in loaded.values()), None)
    known, variants = built_in(labels, first), {}
    for name in names or (_USUAL[:1] if paths else _USUAL):
        if name not in known:
            raise InvalidError("--policy", f"{name!r} is not one of {', '.join(known)}")
        variants[name] = known[name]
    for name, (policy, _) in loaded.items():
        variants[f"./{name}" if name in known else name] = Variant(policy)
    return labels, variants, [warning for _, some in loaded.values() for warning in some]
