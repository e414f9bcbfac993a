"""A report's figures in words, for the table and the page alike."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gangline.model.wording import count
from gangline.offline.simulation.report import PoolUse, Report, Result, Size

_NAMED = 3


class Figure(NamedTuple):
    title: str
    values: list[float | None]  # by policy
    say: Callable[[float], str]

    @property
    def texts(self) -> list[str]:
        return ["-" if value is None else self.say(value) for value in self.values]


def percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def span(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def whole(number: float) -> str:
    return f"{number:,.0f}"


def headline(report: Report) -> str:
    racks = f" in {count(report.racks, 'rack')}" if report.racks else ""
    return (
        f"{count(report.jobs, 'job')}, {whole(report.gpu_hours)} GPU-hours, on "
        f"{whole(report.gpus)} GPUs ({count(report.nodes, 'node')}{racks})"
    )


def overall(report: Report) -> list[Figure]:
    results = report.results
    return [
        Figure("Utilisation", [r.utilisation for r in results], percent),
        Figure("Fairness", [r.fairness for r in results], percent),
        Figure("Mean delay", [r.mean_delay_seconds for r in results], span),
        Figure("GPU-hours lost", [r.lost_gpu_hours for r in results], whole),
        Figure("Evictions", [r.evictions for r in results], whole),
    ]


def waits(report: Report) -> list[Figure]:
    return _by_size(report, "p95 wait", lambda size: size.p95_wait_seconds, span)


def median_waits(report: Report) -> list[Figure]:
    return _by_size(report, "Median wait", lambda size: size.median_wait_seconds, span)


def racks(report: Report) -> list[Figure]:
    """Only for the sizes that ever span more than one."""
    figures = _by_size(report, "Racks", lambda size: size.racks_spanned, "{:.2f}".format)
    return [figure for figure in figures if any((value or 0) > 1 for value in figure.values)]


def shares(report: Report) -> list[Figure]:
    had = [{q.name: q.fair_share_received for q in result.queues} for result in report.results]
    names = sorted({name for queues in had for name in queues})
    return [Figure(name, [queues.get(name) for queues in had], percent) for name in names]


def pools(report: Report) -> list[Figure]:
    peaks = [{_title(use): use.peak_gpus for use in result.pools} for result in report.results]
    titles = sorted({title for each in peaks for title in each})
    return [Figure(title, [each.get(title) for each in peaks], "{:g}".format) for title in titles]


def _title(use: PoolUse) -> str:
    quota = {"deserved": use.deserved, "cap": use.capability}
    stated = ", ".join(f"{name} {gpus:g}" for name, gpus in quota.items() if gpus is not None)
    return f"Most GPUs, {use.queue} in {use.pool}" + f" ({stated})" * bool(stated)


def _by_size(
    report: Report, title: str, value: Callable[[Size], float | None], say: Callable[[float], str]
) -> list[Figure]:
    values = [{size.gpus: value(size) for size in result.sizes} for result in report.results]
    names = {name for sizes in values for name in sizes}
    return [
        Figure(f"{title}, {name} GPUs", [sizes.get(name) for sizes in values], say)
        for name in sorted(names, key=lambda name: int(name.rstrip("+").partition("-")[0]))
    ]


def notes(report: Report) -> Iterator[str]:
    yield from report.notes
    yield from dict.fromkeys(_unfinished(r) for r in report.results if r.unfinished)


def _unfinished(result: Result) -> str:
    named = "; ".join(f"{job.name} ({job.why})" for job in result.unfinished[:_NAMED])
    more = "; ..." if len(result.unfinished) > _NAMED else ""
    return f"under {result.policy}, {count(len(result.unfinished), 'job')} never ran: {named}{more}"
