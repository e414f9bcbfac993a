"""A report's figures in words, for the table and the page alike."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from gangline.model.wording import count
from gangline.offline.simulation.report import PoolUse, Report, Result, Size

MOST_SHOWN = 12  # queues, or priorities
_NAMED = 3
_Key = TypeVar("_Key", str, int)


class Figure(NamedTuple):
    title: str
    values: list[float | None]  # by policy
    say: Callable[[float], str]
    higher_is_better: bool = False

    @property
    def best(self) -> list[int]:
        """These policies did best, as far as the figure is shown. There are none if all tie."""
        known = [value for value in self.values if value is not None]
        top = known and self.say(max(known) if self.higher_is_better else min(known))
        best = [i for i, text in enumerate(self.texts) if text == top]
        return best if len(best) < len(known) else []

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
    failing = [
        Figure("Goodput", [r.goodput for r in results], percent, True),
        Figure("GPU-hours stalled", [r.stalled_gpu_hours for r in results], whole),
    ]
    return [
        Figure("Utilisation", [r.utilisation for r in results], percent, True),
        Figure("Fairness", [r.fairness for r in results], percent, True),
        Figure("Jobs finished", [r.finished_jobs for r in results], whole, True),
        Figure("Last job ends after", [r.makespan_seconds for r in results], span),
        Figure("Mean delay", [r.mean_delay_seconds for r in results], span),
        Figure("Longest wait", [_longest_wait(r) for r in results], span),
        Figure("GPU-hours lost", [r.lost_gpu_hours for r in results], whole),
        Figure("Evictions", [r.evictions for r in results], whole),
        *(failing if report.failures else ()),
    ]


def _longest_wait(result: Result) -> float | None:
    return max((size.longest_wait_seconds for size in result.sizes), default=None)


def recoveries(report: Report) -> list[Figure]:
    return _by_key(
        [{each.gpus: each.p95_seconds for each in result.recoveries} for result in report.results],
        "p95 failure to running, {} GPUs",
        _least_gpus,
    )


def waits_by_priority(report: Report) -> list[Figure]:
    """There are none if all jobs have one priority."""
    means = [{w.priority: w.mean_wait_seconds for w in r.waits_by_priority} for r in report.results]
    found = _by_key(means, "Mean wait, priority {}", lambda priority: -priority)
    return found[:MOST_SHOWN] if len(found) > 1 else []


def waits_by_queue(report: Report) -> list[Figure]:
    """These are the queues that waited longest. There are none if all jobs are in one."""
    means = [{w.queue: w.mean_wait_seconds for w in r.waits_by_queue} for r in report.results]
    found = _by_key(means, "Mean wait, queue {}", lambda q: -max(m.get(q, 0) for m in means))
    return found[:MOST_SHOWN] if len(found) > 1 else []


def _by_key(
    values: list[dict[_Key, float]], title: str, order: Callable[[_Key], float]
) -> list[Figure]:
    keys = sorted({key for each in values for key in each}, key=lambda key: (order(key), key))
    return [Figure(title.format(key), [each.get(key) for each in values], span) for key in keys]


def _least_gpus(size: str) -> int:
    return int(size.rstrip("+").partition("-")[0])


def job_counts(report: Report) -> str:
    sizes = max(report.results, key=lambda result: result.finished_jobs).sizes
    return ", ".join(f"{count(size.jobs, 'job')} of {size.gpus} GPUs" for size in sizes)


def failures(report: Report) -> str:
    if not (given := report.failures):
        return ""
    days = round(given.node_mtbf_seconds / 86400)
    return (
        f"Each node fails once in {f'{days} days' if days > 9 else span(given.node_mtbf_seconds)} "
        "on average, and is "
        f"repaired in {span(given.repair_seconds)}."
    )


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
    return [Figure(name, [queues.get(name) for queues in had], percent, True) for name in names]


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
        for name in sorted(names, key=_least_gpus)
    ]


def notes(report: Report) -> Iterator[str]:
    yield from report.notes
    yield from dict.fromkeys(_unfinished(r) for r in report.results if r.unfinished)


def _unfinished(result: Result) -> str:
    named = "; ".join(f"{job.name} ({job.why})" for job in result.unfinished[:_NAMED])
    more = "; ..." if len(result.unfinished) > _NAMED else ""
    jobs = count(len(result.unfinished), "job")
    return f"under {result.policy}, {jobs} never finished: {named}{more}"
