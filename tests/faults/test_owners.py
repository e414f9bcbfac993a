"""Runs seeds with owners, and shows that their checker finds the bugs that are planted for it."""

from collections import Counter

import pytest
from msgspec.structs import replace

from gangline.engine.expected import Holds
from gangline.scheduler.workloads import lineage, resolver
from gangline.scheduler.workloads.gangs import Layout
from tests.faults.owners import OwnerSimulation
from tests.faults.simulation import SeedFailedError


def test_gangs_hold_while_owners_come_late_restart_and_vanish():
    tally = sum((OwnerSimulation(seed).run().checker.tally for seed in range(30)), Counter())
    assert {"owners seen late", "owners restarted", "owners deleted"} <= tally.keys()
    assert {"first stages", "evictions", "pods without an owner"} <= tally.keys()


@pytest.mark.parametrize("seed", [207, 343, 351, 1745])
def test_a_seed_that_once_found_a_bug_passes(seed):
    assert OwnerSimulation(seed).run().checker.tally["binds"]


def wait_for_no_owner(patch):
    patch(resolver, "PATIENCE_SECONDS", 0.0)


def count_all_attempts_together(patch):
    key = lineage.gang_key

    def without_attempt(pod, *rest):
        return key(replace(pod, membership=replace(pod.membership, attempt="")), *rest)

    patch(lineage, "gang_key", without_attempt)


def start_a_first_stage_alone(patch):
    group = Layout.group
    patch(Layout, "group", lambda *arguments: group(*arguments[:-1], late=True))


def hold_no_room_for_later_pods(patch):
    settle = Holds.settle

    def let_go(self, decision, now):
        settle(self, decision, now)
        if decision.placed and decision.job in self.ends:
            self._release(decision.job)

    patch(Holds, "settle", let_go)


def forget_no_gang(patch):
    patch(resolver.Resolver, "_drop_if_empty", lambda self, gang: None)


@pytest.mark.parametrize(
    ("plant", "finding", "first_seed"),
    [
        (wait_for_no_owner, "did not wait for its owner", 0),
        (count_all_attempts_together, "placed in part|the rest cannot fit", 28),
        (start_a_first_stage_alone, "the rest cannot fit", 0),
        (hold_no_room_for_later_pods, "took the room", 5),
        (forget_no_gang, "still remembered|still has", 0),
    ],
    ids=lambda value: getattr(value, "__name__", "").replace("_", " "),
)
def test_a_planted_bug_is_found(monkeypatch, plant, finding, first_seed):
    def search():
        for seed in range(first_seed, first_seed + 60):
            OwnerSimulation(seed).run()

    plant(monkeypatch.setattr)
    with pytest.raises(SeedFailedError, match=finding):
        search()
