"""Runs seeds of the fault simulation: python -m tests.faults FIRST [LAST] [--jobs N] [--trace]

A seed draws up to four nodes, a tree of queues, and jobs that mix every feature. For a simulated
minute it injects late and cut watches, refused and unanswered writes, crashes and frozen leaders,
deleted and malformed objects, shrinking nodes, a rival scheduler, and tenants' edits.

Once the cluster is at rest, the checker searches every placement and order of victims for a job
that fits but waits, and compares a fresh process with the old one. It then deletes every job, to
see what is still remembered. A fifth of the seeds each add operators' workloads, movable pods, or
the rules for long runs; `--owners`, `--moves` and `--long-runs` do so for every seed.
"""

import argparse
import gc
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import Pool

from gangline.formats import kinds
from tests.faults import objects
from tests.faults.long_runs import LongRunSimulation
from tests.faults.moves import MoveSimulation
from tests.faults.owners import OwnerSimulation
from tests.faults.simulation import SeedFailedError, Simulation


def narrate(simulation):
    world, note = simulation.world, simulation.note

    def decided(decision):
        note(f"decided: place {decision.placed}, evict {decision.victims} for {decision.members}")

    def answered(replica, request, reply):
        if "/events" not in request.path:
            note(f"{reply.status} to {request.method} {request.path} {request.body.decode()}")

    def changed(kind, old, new):
        item = new or old
        change = "created" if old is None else "changed" if new else "gone"
        text = f"v{objects.version_of(item)} {kind.name} {objects.key_of(item)} {change}"
        if old is None:
            text += f" {item['metadata']} {item.get('spec', '')}"
        elif kind is kinds.POD:
            leaving = " terminating" * objects.is_terminating(item)
            text += f": {objects.phase_of(item)} {objects.node_of(item)}{leaving}"
        note(text)

    note(str(world.policy))
    world.on_decision.insert(0, decided)
    world.on_reply.append(answered)
    world.server.observers.insert(0, changed)


def run(seed, trace, owners, moves, long_runs):
    """Every fifth seed also draws a cluster of workloads with owners, another one whose pods
    are scattered and movable, and a third one with rules for long runs.
    """
    types = [OwnerSimulation] * owners + [MoveSimulation] * moves + [LongRunSimulation] * long_runs
    more = {0: [OwnerSimulation], 1: [MoveSimulation], 2: [LongRunSimulation]}
    types = types or [Simulation, *more.get(seed % 5, ())]
    return sum((run_one(each(seed, print if trace else None), trace) for each in types), Counter())


def run_one(simulation, trace):
    if trace:
        narrate(simulation)
    try:
        return simulation.run().checker.tally | Counter(passed=1)
    except SeedFailedError as failure:
        if trace:
            raise
        print(failure, flush=True)
        return Counter(failed=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--owners", action="store_true", help="only workloads with owners")
    parser.add_argument("--moves", action="store_true", help="only scattered, movable pods")
    parser.add_argument("--long-runs", action="store_true", help="only rules for long runs")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run seeds")
    options = parser.parse_args()
    tally = Counter(failed=0)
    gc.freeze()
    seeds = range(options.first, (options.last or options.first) + 1)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        each = map
        if options.jobs > 1 and not options.trace:
            each = stack.enter_context(Pool(options.jobs)).imap_unordered
        only = {name: getattr(options, name) for name in ("owners", "moves", "long_runs")}
        for outcome in each(partial(run, trace=options.trace, **only), seeds):
            tally.update(outcome)
    print(", ".join(f"{count} {name}" for name, count in sorted(tally.items())))
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
