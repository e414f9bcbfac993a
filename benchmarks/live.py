"""Gangline against its peers, each on the same backlog and a real API server. Needs Linux."""

import argparse
import json
import os
import sys
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path

from rich.console import Console

from benchmarks.harness import report
from benchmarks.harness.contenders import PATHS, compile_checkouts
from benchmarks.harness.stage import BadRunError, Stage, control_plane
from benchmarks.scenarios import SCENARIOS
from gangline.sandbox.binaries import VERSION
from gangline.sandbox.errors import SandboxError

console = Console(markup=False, highlight=False, soft_wrap=True, width=140)

_GIVEN = {
    "volcano": "Volcano's scheduler binary",
    "hami": "HAMi's scheduler binary",
    "released": "a checkout of an earlier Gangline",
}


def stages_of(scenario, plane, options):
    @cache
    def loaded(make):
        manifests = make(options.scale)
        kinds = Counter(manifest["kind"] for manifest in manifests)
        console.print("Loading", ", ".join(f"{n:,} x {kind}" for kind, n in kinds.items()))
        return Stage(plane, manifests, options.keep).load()

    stages = {}
    for each in scenario.contenders:
        if each.needs in PATHS and each.name in (options.only or [each.name]):
            stage = loaded(each.manifests or scenario.manifests)
            if scenario.warm_up:
                stage = stage.after(each.name, partial(scenario.warm_up, contender=each))
            stages[each] = stage
    return stages


def run(name, plane, options):
    scenario, results = SCENARIOS[name], {}
    stages = stages_of(scenario, plane, options)
    for round_ in range(1, options.runs + 1):
        for contender, stage in stages.items():
            began = time.monotonic()
            if scenario.resets or not results:
                stage.reset()
            figures = scenario.measure(stage, contender, options.cap)
            results.setdefault(contender.name, []).append(figures)
            shown = ", ".join(f"{metric} {report.number(n)}" for metric, n in figures.items())
            took = time.monotonic() - began
            console.print(f"  {round_}/{options.runs} {contender.name}: {shown} ({took:.0f} s)")
            if options.save:
                about = {"scenario": name, "contender": contender.name, "scale": options.scale}
                with options.save.open("a") as file:
                    print(json.dumps(about | {"cap": options.cap} | figures), file=file)
    if results:
        console.print(report.table(results))
    for contender in stages:
        if results and options.cap and contender.even:
            console.print(
                f"{contender.name} is stopped {options.cap:g} s after it is ready: "
                "its figures cover only the pods that it bound by then."
            )
    for target in scenario.targets:
        if target.is_measured(results):
            console.print(target.verdict(results))


def _options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.live", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    add("--scale", type=float, default=1, help="multiplies nodes and backlog")
    add("--runs", type=int, default=3, help="for each contender, alternating; 0 only fills --keep")
    for name, about in _GIVEN.items():
        add(f"--{name}", type=Path, metavar="PATH", help=f"{about}, as a further contender")
    add("--only", type=lambda text: text.split(","), metavar="NAME,...", help="these contenders")
    add("--cap", type=float, metavar="SECONDS", help="stop kube-scheduler and HAMi after this long")
    add("--keep", type=Path, metavar="FOLDER", help="keep etcd's filled data here, and reuse it")
    add("--save", type=Path, metavar="FILE", help="append each run's figures as a line of JSON")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario {', '.join(sorted(unknown))}; there are {', '.join(SCENARIOS)}")
    if not (0 < options.scale <= 100 and options.runs >= 0):
        parser.error("--scale must be above 0 and at most 100, and --runs at least 0")
    for name in _GIVEN:
        if path := getattr(options, name):
            if not (path / "src/gangline" if name == "released" else path).exists():
                parser.error(f"--{name}: {path} is not {_GIVEN[name]}")
            PATHS[name] = path.resolve()
    known = {c.name for each in SCENARIOS.values() for c in each.contenders if c.needs in PATHS}
    if unknown := set(options.only or ()) - known:
        parser.error(f"no contender {', '.join(unknown)}; there are {', '.join(sorted(known))}")
    return options


def main():
    options = _options()
    console.print(f"Kubernetes {VERSION}, with everything on {os.cpu_count()} cores.")
    if options.scale != 1:
        console.print(f"This is scale {options.scale:g}; the targets are meant for scale 1.")
    compile_checkouts()
    try:
        with control_plane() as plane:
            for name in options.scenarios or SCENARIOS:
                console.print(f"\n{name}: {SCENARIOS[name].about}", style="bold")
                run(name, plane, options)
    except (BadRunError, SandboxError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
