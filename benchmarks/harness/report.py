"""Figures and verdicts. `results` holds, by contender, the figures of each round."""

from statistics import median
from typing import NamedTuple

from rich import box
from rich.table import Table


class Target(NamedTuple):
    """A bound on our figure divided by a peer's. With no bound the ratio is only shown."""

    metric: str
    peer: str
    at_least: float | None = None
    at_most: float | None = None
    ours: str = "gangline"

    def is_measured(self, results):
        runs = [results.get(name) for name in (self.ours, self.peer)]
        return all(each and all(self.metric in run for run in each) for each in runs)

    def ratio(self, results):
        """The median over rounds, since runs of one round meet the most similar machine."""
        rounds = zip(results[self.ours], results[self.peer], strict=False)
        return median(ours[self.metric] / peer[self.metric] for ours, peer in rounds)

    def verdict(self, results):
        ratio = self.ratio(results)
        line = f"{self.metric}: {self.ours} / {self.peer} = {ratio:.{2 if ratio > 0.1 else 3}f}"
        if self.at_least is not None:
            return f"{line} (target at least {self.at_least:g}: {_word(ratio >= self.at_least)})"
        if self.at_most is not None:
            return f"{line} (target at most {self.at_most:g}: {_word(ratio <= self.at_most)})"
        return line


def table(results):
    """Each figure's median and range."""
    table = Table("", *results, box=box.SIMPLE_HEAD)
    for metric in dict.fromkeys(m for runs in results.values() for run in runs for m in run):
        cells = ([run[metric] for run in runs if metric in run] for runs in results.values())
        table.add_row(metric, *map(_spread, cells))
    return table


def number(value):
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.1f}"


def _spread(values):
    if not values:
        return "-"
    if min(values) == max(values):
        return number(values[0])
    return f"{number(median(values))} ({number(min(values))}-{number(max(values))})"


def _word(met):
    return "met" if met else "MISSED"
