"""A bug that one job or one object meets is counted, and costs the others nothing."""

import pytest

from gangline.engine.actions.batch import Batch
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.pending import order
from gangline.engine.pending.fairness import Fairness
from gangline.formats import pods
from gangline.scheduler.binding.hami import ShareStep
from gangline.scheduler.status.writer import StatusWriter
from tests.faults.simulation import SeedFailedError, Simulation
from tests.faults.world import World
from tests.support import cards
from tests.support.build import node, nodes, pod, queue


def tolerant(*manifests):
    """A world whose scheduler may log errors."""
    world = World(*manifests).run(0)
    world.leader.log.error = world.leader.log.warning
    return world


def sabotage(monkeypatch, owner, name, when):
    works = getattr(owner, name)

    def fails(*arguments):
        if when(*arguments):
            raise ZeroDivisionError
        return works(*arguments)

    monkeypatch.setattr(owner, name, fails)


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (Batch, "decide", lambda _, turn, __: turn.job.name == "default/bad"),
        (order, "place_in_line", lambda _, job: job.name == "default/bad"),
        (Fairness, "next_line", lambda fairness: "a" in fairness._pending.lines),
        (ShareStep, "_label", lambda _, info, *__: info.pod.name == "bad"),
    ],
    ids=["placing it", "lining it up", "choosing its queue", "preparing its bind"],
)
def test_a_job_that_meets_a_bug_is_set_aside_and_tried_again(monkeypatch, owner, name, when):
    sabotage(monkeypatch, owner, name, when)
    bad = cards.pod("bad", memory=9000, queue="a", preemptionPolicy="Never")
    good = cards.pod("good", memory=9000)
    world = tolerant(cards.node("n"), queue("a"), bad, good).run(10)
    assert world.bound == {"good": "n"}
    assert 1 <= world.core.counts["internal_errors"] <= 4
    assert world.delete(good).run(10).why("bad").startswith("InternalError")
    monkeypatch.undo()
    assert world.run(61).bound == {"bad": "n"}


def test_a_job_that_is_set_aside_holds_no_room(monkeypatch):
    world = tolerant(nodes(1), pod("low", gpus=8)).run(5)
    world.create(pod("bad", gpus=8, priority=1)).run(1)
    assert world.core.ledger.nominations
    sabotage(monkeypatch, Batch, "decide", lambda _, turn, __: turn.job.name == "default/bad")
    assert world.create(pod("good", gpus=1)).run(10).bound == {"good": "n0"}


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (pods, "_with_options", lambda *_: True),
        (Ledger, "_price", lambda _, info, *__: info.pod.run_seconds),
    ],
    ids=["in reading it", "in booking it"],
)
def test_a_pod_that_meets_a_bug_keeps_its_room_and_stops_no_list(monkeypatch, owner, name, when):
    sabotage(monkeypatch, owner, name, when)
    odd = pod("odd", gpus=6, on="n", activeDeadlineSeconds=100)
    odd["metadata"]["annotations"] = {"volcano.sh/task-priority": "1"}
    world = tolerant(node("n"), odd, pod("large", gpus=3), pod("small", gpus=2)).run(0.5)
    assert world.bound == {"odd": "n", "small": "n"}
    assert world.core.counts["internal_errors"] == 1
    account = world.core.ledger.accounts["default"][0]
    assert account.demand["nvidia.com/gpu"] == 11_000


def test_a_bug_in_reporting_stops_no_scheduling(monkeypatch):
    sabotage(monkeypatch, StatusWriter, "object_changed", lambda _, kind, key: key == "default/p")
    world = tolerant(nodes(1)).run(1).create(pod("p")).run(1)
    assert world.bound == {"p": "n0"}
    assert world.core.counts["internal_errors"]


def test_in_the_simulation_such_an_error_fails_the_run(monkeypatch):
    sabotage(monkeypatch, Batch, "decide", lambda *_: True)
    with pytest.raises(SeedFailedError, match="logged an error"):
        Simulation(0).run()
