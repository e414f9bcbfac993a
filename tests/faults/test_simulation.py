"""Runs seeds of the fault simulation."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.support import environment
from tests.faults.simulation import PLAIN, Simulation


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_every_guarantee_holds_through_a_storm_of_faults(first):
    tallies = [Simulation(seed).run().checker.tally for seed in range(first, first + 25)]
    assert all(sum(tally[name] for tally in tallies) for name in ("binds", "evictions"))


@pytest.mark.parametrize("seed", [411, 831, 1926, 1993, 2816, 3361, 5040, 9956])
def test_a_seed_that_once_found_a_bug_passes(seed):
    assert Simulation(seed, shares=PLAIN).run().checker.tally["binds"]


def test_past_use_does_not_keep_retrying_a_job_that_no_node_could_take():
    assert Simulation(271).run().checker.tally["binds"]


def test_a_group_may_be_deleted_while_its_search_waits():
    assert Simulation(9431).run().checker.tally["binds"]


def test_no_status_flaps_behind_a_job_that_never_fits_and_is_searched_for_again():
    assert Simulation(1091).run().checker.tally["binds"]


def test_a_seed_replays_exactly_whatever_the_hashes_and_addresses():
    command = [sys.executable, "-m", "tests.faults", "0", "9", "--trace"]
    root = Path(__file__).parents[2]
    traces = [
        subprocess.check_output(command, cwd=root, env=environment() | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert b"/binding" in traces[0]
    assert traces[0].splitlines() == traces[1].splitlines()
