"""Runs seeds, and shows that the simulation finds bugs that are planted for it."""

import subprocess
import sys
from pathlib import Path

import pytest

from gangline.control.binding import Binder
from gangline.control.core import Core
from gangline.control.store import Store
from gangline.engine import victims
from gangline.engine.engine import Engine
from gangline.formats.hami import locks
from gangline.model.reasons import Reason, Refusal
from tests.cluster.support import environment
from tests.faults.devices import Shares
from tests.faults.features import Priorities, Resources
from tests.faults.simulation import SeedFailedError, Simulation
from tests.faults.world import World


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_every_guarantee_holds_through_a_storm_of_faults(first):
    tallies = [Simulation(seed).run().checker.tally for seed in range(first, first + 25)]
    assert all(sum(tally[name] for tally in tallies) for name in ("binds", "evictions"))


def test_a_seed_replays_exactly_whatever_the_hashes_and_addresses():
    command = [sys.executable, "-m", "tests.faults", "0", "9", "--trace"]
    root = Path(__file__).parents[2]
    traces = [
        subprocess.check_output(command, cwd=root, env=environment() | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert b"/binding" in traces[0]
    assert traces[0].splitlines() == traces[1].splitlines()


def skip_the_start_up_barrier(patch):
    patch(Core, "missing", lambda self: [])


def free_a_bind_that_timed_out(patch):
    post = Binder._post

    def give_up(*arguments):
        task, reply = post(*arguments), None
        try:
            while reply is None or getattr(reply, "status", None) != 0:
                reply = yield task.send(reply)
        except StopIteration as stop:
            return stop.value
        return Refusal(Reason.BIND_FAILED, "it timed out")

    patch(Binder, "_post", give_up)


def drop_the_precondition_of_a_lock(patch):
    swap = locks.swap
    patch(locks, "swap", lambda lock, node, version, value: swap(lock, node, "", value))


def keep_what_a_relist_lacks(patch):
    finish = Store._finish_list

    def keep(self, shelf):
        for known in shelf.known.values():
            known.listing = shelf.listing
        finish(self, shelf)

    patch(Store, "_finish_list", keep)


def evict_part_of_a_gang(patch):
    patch(victims, "_lost_with", lambda entry: (entry,))


def wake_nobody_when_room_is_freed(patch):
    patch(Engine, "_wake_for_room", lambda self: self._freed.clear())


def lead_while_the_last_leader_may_still_write(patch):
    elect = World._elect
    patch(World, "_elect", lambda self, wait: elect(self, 0))


@pytest.mark.parametrize(
    ("plant", "feature", "finding"),
    [
        (skip_the_start_up_barrier, Priorities, "decided before loading"),
        (free_a_bind_that_timed_out, Priorities, "overbooks"),
        (drop_the_precondition_of_a_lock, Shares, "lock"),
        (keep_what_a_relist_lacks, Priorities, "has seen go|fits, but waits|missing"),
        (evict_part_of_a_gang, Priorities, "gang was torn"),
        (wake_nobody_when_room_is_freed, Priorities, "fits, but waits"),
        (lead_while_the_last_leader_may_still_write, Priorities, "deposed leader"),
    ],
    ids=lambda value: getattr(value, "__name__", "").replace("_", " "),
)
def test_a_planted_bug_is_found(monkeypatch, plant, feature, finding):
    def search():
        for seed in range(1000):
            Simulation(seed, shares={Resources: 1, feature: 1}).run()

    plant(monkeypatch.setattr)
    with pytest.raises(SeedFailedError, match=finding) as failure:
        search()
    print(failure.value)
