"""`gangline simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gangline.cli.common import Format, Output, print_json, refusing_bad_input
from gangline.model.errors import InvalidError

if TYPE_CHECKING:
    from gangline.offline.simulation.report import Variant
    from gangline.offline.simulation.site import Site
    from gangline.offline.simulation.workload import TimedJob

_USUAL = ("default", "no-reservations", "no-preemption", "no-topology")
_NODES, _JOBS, _LOAD, _SEED = 64, 400, 0.9, 1
_MOST_BYTES = 256 * 2**20


def simulate(
    table: Annotated[
        Path | None,
        typer.Argument(metavar="[JOBS.csv]", help="Timed jobs. By default, a synthetic workload."),
    ] = None,
    filename: Annotated[
        list[str] | None,
        typer.Option("--filename", "-f", metavar="PATH", help="The cluster: manifests or a dump."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"One of {', '.join(_USUAL)}, one-rack. Repeatable."),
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
        int | None, typer.Option(help="Picks the synthetic jobs.", show_default=str(_SEED))
    ] = None,
    state_times: Annotated[
        bool,
        typer.Option(
            "--state-times", help="Jobs with no stated time state 1 to 3 times the truth."
        ),
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page of charts.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Compare policies by replaying timed jobs through the real engine. Needs no cluster."""

    from gangline.cli import simulate_view
    from gangline.offline.simulation import page, site, trace, workload

    with refusing_bad_input():
        _exclude(table, "a table of jobs", jobs=jobs, load=load)
        _exclude(table and not state_times, "a table of jobs", seed=seed)
        _exclude(filename, "--filename", nodes=nodes)
        _exclude(not filename, "a synthetic cluster", rack_label=rack_label)
        if load is not None and not 0.01 <= load <= 100:
            raise InvalidError("--load", "must be from 0.01 to 100; 0.9 is 90%")
        if html and not html.parent.is_dir():
            raise InvalidError("--html", f"there is no folder {str(html.parent)!r}")
        labels, variants, notes = _variants(policy, scheduler_conf or [], rack_label)
        cluster = trace.read_cluster(filename) if filename else site.synthetic(nodes or _NODES)
        where = site.survey(cluster, labels, next(iter(variants.values())).policy)
        seed = _SEED if seed is None else seed
        if table:
            timed = _read_jobs(table, where, notes)
        else:
            timed = workload.synthetic(where, jobs or _JOBS, load or _LOAD, seed)
        if state_times:
            timed = workload.with_stated_times(timed, seed)
        report = simulate_view.compare_with_progress(where, timed, variants)
        report.notes += notes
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


def _variants(
    names: list[str] | None, paths: list[Path], rack_label: str | None
) -> "tuple[tuple[str, ...], dict[str, Variant], list[str]]":
    """The label tiers that say what a rack is, the policies by name, and the files' warnings."""
    from gangline.formats.documents import printable
    from gangline.offline.simulation.report import Variant, built_in
    from gangline.server import config

    loaded = {printable(str(path)): config.load(path) for path in paths}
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


def _read_jobs(path: Path, site: "Site", notes: list[str]) -> "list[TimedJob]":
    from gangline.formats.documents import printable
    from gangline.offline.simulation import job_table, trace

    source = printable(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InvalidError(source, f"cannot be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise InvalidError(source, f"is larger than the limit of {_MOST_BYTES >> 20} MiB")
    if trace.lists_pods(data, source):
        jobs, more = trace.read_jobs(data, source)
    else:
        jobs, more = job_table.read(data, source, site)
    notes += more
    return jobs
