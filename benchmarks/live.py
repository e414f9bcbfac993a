"""Gangline against its peers, each on the same backlog and a real API server. Needs Linux."""

import argparse
import os
import sys
from collections import Counter
from contextlib import ExitStack
from functools import cache

from rich.console import Console

from benchmarks.harness import report
from benchmarks.harness.stage import BadRunError, staged
from benchmarks.scenarios import SCENARIOS
from gangline.sandbox.binaries import VERSION
from gangline.sandbox.errors import SandboxError

console = Console(markup=False, highlight=False, soft_wrap=True)


def run(scenario, scale, runs):
    results = {contender.name: [] for contender in scenario.contenders}
    with ExitStack() as stack:

        @cache
        def loaded(make):
            manifests = make(scale)
            kinds = Counter(manifest["kind"] for manifest in manifests)
            console.print("Loading", ", ".join(f"{n:,} x {kind}" for kind, n in kinds.items()))
            return stack.enter_context(staged(manifests, scenario.gates))

        stages = {
            each: loaded(each.manifests or scenario.manifests) for each in scenario.contenders
        }
        for round_ in range(1, runs + 1):
            for contender, stage in stages.items():
                stage.reset()
                figures = scenario.measure(stage, contender)
                stage.stop()
                results[contender.name].append(figures)
                shown = (f"{metric} {report.number(value)}" for metric, value in figures.items())
                console.print(f"  {round_}/{runs} {contender.name}:", ", ".join(shown))
    return results


def show(scenario, results):
    console.print(report.table(results))
    for contender in scenario.contenders:
        if seconds := contender.stop_after_seconds:
            console.print(
                f"{contender.name} is stopped {seconds:g} s after it is ready: "
                "its figures cover only the pods that it bound by then."
            )
    for target in scenario.targets:
        console.print(target.verdict(results))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.live", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies nodes and backlog")
    parser.add_argument("--runs", type=int, default=3, help="for each contender, alternating")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario {', '.join(sorted(unknown))}; there are {', '.join(SCENARIOS)}")
    if not (0 < options.scale <= 100 and options.runs > 0):
        parser.error("--scale must be above 0 and at most 100, and --runs at least 1")
    console.print(f"Kubernetes {VERSION}, with everything on {os.cpu_count()} cores.")
    if options.scale != 1:
        console.print(f"This is scale {options.scale:g}; the targets are meant for scale 1.")
    for name in options.scenarios or SCENARIOS:
        scenario = SCENARIOS[name]
        console.print(f"\n{name}: {scenario.about}", style="bold")
        try:
            show(scenario, run(scenario, options.scale, options.runs))
        except (BadRunError, SandboxError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
