"""Pinned CPUs, among all the other features and faults."""

from tests.faults.numa import PinnedCpus
from tests.faults.simulation import FEATURES, Simulation


def test_no_numa_node_is_overbooked():
    runs = [Simulation(seed, shares=FEATURES | {PinnedCpus: 1}).run() for seed in range(5)]
    assert sum(run.checker.tally["binds"] for run in runs)
