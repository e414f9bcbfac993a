"""Past use through crashes, and the checker that watches it."""

import pytest

from gangline.engine.pending.first_round import FirstRound
from gangline.engine.quota.entitlement import Entitlement
from gangline.engine.quota.past_use import PastUse as Averages
from gangline.formats import kinds
from gangline.model.policy import Policy
from tests.faults.actors import owned
from tests.faults.checker import Checker
from tests.faults.features import Resources
from tests.faults.past_use import HALF_LIFE, PastUse
from tests.faults.world import World
from tests.support.build import gang, nodes, pod, queue

BIG = owned(gang("big", 3, gpus=8, spec={"queue": "quiet"}))


def on_its_turn():
    """A gang above its queue's share has just started, while the hog has more jobs waiting."""
    policy = Policy(half_life_seconds=HALF_LIFE, reserve_after_seconds=5)
    world = World(nodes(4), queue("hog"), queue("quiet"), policy=policy)
    watcher = PastUse(world, Checker(world, [Resources()]))
    hogs = [pod(f"hog-{i}", gpus=8, queue="hog") for i in range(9)]
    world.create(hogs).run(100).create(BIG).run(10)
    return world.delete(hogs[:3]), watcher


def test_a_turn_survives_a_crash():
    world, _ = on_its_turn()
    assert world.run(2).crash().run(40).running == {"hog": 1, "big": 3}
    assert not world.sent("POST", "/eviction")


def test_a_turn_survives_a_restart_of_its_gang(monkeypatch):
    monkeypatch.setattr(Entitlement, "has_used_more", lambda *_: False)  # only the turn protects it
    world, _ = on_its_turn()
    world.run(2).workloads.ended.add("owner")
    assert world.delete(BIG[1:]).run(20).running == {"hog": 1}
    assert world.create(BIG[1:]).run(20).running == {"hog": 1, "big": 3}


def test_the_checker_finds_a_turn_that_is_not_kept(monkeypatch):
    monkeypatch.setattr(Entitlement, "has_used_more", lambda *_: False)
    monkeypatch.setattr(Entitlement, "waits_for_turns", lambda *_: False)
    world, _ = on_its_turn()
    with pytest.raises(AssertionError, match="during its queue's turn"):
        world.run(40)


def test_the_checker_finds_use_that_a_failover_drops(monkeypatch):
    world, watcher = on_its_turn()
    old = world.run(20).core
    watcher.compare(old, world.crash().run(1).core)
    monkeypatch.setattr(Averages, "_restore", lambda *_: None)
    # Or the new leader would reclaim at once, and another check would find the loss first.
    monkeypatch.setattr(FirstRound, "end_early", lambda *_: False)
    with pytest.raises(AssertionError, match="became"):
        watcher.compare(old, world.crash().run(1).core)


def test_the_record_is_written_seldom_and_goes_when_past_use_is_turned_off():
    world = World(nodes(1), pod("long", gpus=1))
    for i in range(20):
        world.create(short := pod(f"short-{i}", gpus=1)).run(30).delete(short)
    world.run(7200)

    def writes():
        return len(world.sent("POST", "/usagerecords") + world.sent("PUT", "/past-use"))

    assert 3 <= writes() <= 5
    world.core.engine.configure(Policy(half_life_seconds=0))
    assert not world.create(pod("next")).run(5).all(kinds.USAGE_RECORD)


def test_a_job_is_tried_again_once_the_other_queues_past_is_forgotten():
    gone, policy = pod("gone", gpus=8, queue="a"), Policy(half_life_seconds=HALF_LIFE)
    world = World(nodes(2), queue("a"), queue("b"), gone, policy=policy).run(100).delete(gone)
    world.create([pod(f"p{i}", gpus=8, queue="b") for i in range(3)]).run(1)
    engine, shared_at_turns = world.core.engine, []
    decide, past = engine.decide, engine.queues.past

    def noting(now):
        if decision := decide(now):
            shared_at_turns.append(past.is_shared)
        return decision

    engine.decide = noting
    world.run(30 * HALF_LIFE)
    assert (shared_at_turns[0], shared_at_turns[-1]) == (True, False)
