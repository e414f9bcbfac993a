"""Cards that must be wired together, among all the other features and faults."""

from tests.faults.simulation import FEATURES, Simulation
from tests.faults.wired_cards import WiredCards


def test_every_guarantee_holds_for_wired_cards():
    runs = [Simulation(seed, shares=FEATURES | {WiredCards: 1}).run() for seed in range(12)]
    assert sum(run.checker.tally["binds"] for run in runs)
