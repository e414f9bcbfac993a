"""Runs seeds with rules for long runs, and shows that their checks find planted bugs."""

import re
from collections import Counter

import pytest
from msgspec.structs import replace

from gangline.engine.actions import take_back
from gangline.engine.actions.victims import OVERRUN
from gangline.engine.ledger.rules import Rules
from gangline.engine.upkeep.give_back import GiveBack
from gangline.engine.upkeep.held_room import HeldRoom
from gangline.engine.upkeep.restarts import Restarts
from gangline.engine.upkeep.spares import Spares
from gangline.engine.upkeep.time_limits import TimeLimits
from gangline.scheduler.notice import Notices
from tests.faults.features import Priorities, Resources
from tests.faults.long_runs import LongRuns, LongRunSimulation
from tests.faults.queues import Queues
from tests.faults.simulation import SeedFailedError


def test_the_rules_hold_while_jobs_restart_and_lose_nodes():
    tally = sum((LongRunSimulation(seed).run().checker.tally for seed in range(16)), Counter())
    assert {"restarts in held room", "spares lent", "evictions after notice"} <= tally.keys()
    assert {"decisions of purpose TimeLimit", "victims with a minimum run time"} <= tally.keys()


def test_a_member_whose_binding_is_held_up_does_not_end_its_gang_before_the_limit():
    assert LongRunSimulation(9747).run().checker.tally["decisions of purpose TimeLimit"]


def test_a_status_stops_telling_of_held_room_once_that_is_handed_over():
    assert LongRunSimulation(1287).run().checker.tally["binds"]


def test_a_job_that_restarts_in_another_queue_leaves_the_spare_that_the_old_one_pays_for():
    assert LongRunSimulation(5342).run().checker.tally["binds"]


def misread(patch, **changes):
    read = Rules.__call__

    def wrongly(self, name):
        rules = read(self, name)
        return replace(rules, **{f: change(getattr(rules, f)) for f, change in changes.items()})

    patch(Rules, "__call__", wrongly)


def hold_no_room(patch):
    patch(Restarts, "_needs", lambda *_: False)


def end_no_hold(patch):
    patch(HeldRoom, "next_alarm", lambda _: float("inf"))
    patch(HeldRoom, "review", lambda *_: None)


def ignore_the_minimum_run_time(patch):
    misread(patch, min_run_seconds=lambda _: 0)


def cut_notice_short(patch):
    due = Notices.due
    patch(Notices, "due", lambda self, decision: min(due(self, decision), self._tasks.now + 1))
    patch(Notices, "_note", lambda self, info, at: self._given.update({info: at}))


def halve_time_limits(patch):
    misread(patch, default_run_seconds=lambda n: n / 2, max_run_seconds=lambda n: n / 2)


def time_no_new_job(patch):
    patch(TimeLimits, "decided", lambda *_: None)


def give_back_too_soon(patch):
    misread(patch, give_back_seconds=lambda n: n / 2)


def give_back_with_the_rule_off(patch):
    patch(GiveBack, "_patience", lambda *_: 5)


def take_spares_beyond_the_cap(patch):
    patch(Spares, "_can_pay", lambda *_: True)
    patch(Spares, "_is_over_cap", lambda *_: False)


def evict_anybody_for_a_spare(patch):
    start = take_back.Borrowers.__init__

    def carelessly(self, gang, rows):
        start(self, gang, rows)
        for info, slot in gang.state.running.slots.items():
            if info.placed and info.job is not gang.job and not info.pod.placeholder:
                self.rank[slot] = OVERRUN

    patch(take_back.Borrowers, "__init__", carelessly)


# Each search begins at a seed that is known to find the bug, to save time.
@pytest.mark.parametrize(
    ("plant", "finding", "first_seed"),
    [
        (hold_no_room, "took the room of", 5),
        (end_no_hold, "the held room of|has no end", 0),
        (ignore_the_minimum_run_time, "within its minimum run time", 2),
        (cut_notice_short, "before its notice has run out", 0),
        (halve_time_limits, "before their limit", 0),
        (time_no_new_job, "past its limit|long after their limit", 0),
        (give_back_too_soon, "given back too soon", 3),
        (give_back_with_the_rule_off, "gives back nothing", 7),
        (take_spares_beyond_the_cap, "passes its cap", 11),
        (evict_anybody_for_a_spare, "chosen as a victim|within its minimum run time", 6),
    ],
    ids=lambda value: getattr(value, "__name__", "").replace("_", " "),
)
def test_a_planted_bug_is_found(monkeypatch, plant, finding, first_seed):
    plant(monkeypatch.setattr)
    shares = dict.fromkeys((LongRuns, Resources, Priorities), 1) | {Queues: 0.5}
    for seed in range(first_seed, first_seed + 60):
        try:
            LongRunSimulation(seed, shares=shares).run()
        except SeedFailedError as failure:
            if re.search(finding, str(failure)):
                return print(plant.__name__, str(failure).splitlines()[0])
    return pytest.fail("no seed found it")
