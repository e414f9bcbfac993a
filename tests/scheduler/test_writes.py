"""Which writes a burst makes, and in what order."""

import math
from collections import Counter

import pytest

from gangline.formats import kinds
from gangline.model import api
from gangline.model.api import Lane, Reply
from gangline.scheduler.core import Core
from gangline.scheduler.tasks import Tasks
from tests.faults.world import World
from tests.support.build import gang, nodes, priority_class, queue


def asking(path):
    yield api.get(path)


def sent(tasks):
    paths = []
    while call := tasks.take():
        paths.append(call.request.path)
        tasks.answer(call, Reply(200))
    return paths


@pytest.mark.parametrize(
    ("deciding", "after", "expected"),
    [
        pytest.param(True, 0.05, [], id="while binds are being decided they wait"),
        pytest.param(False, 0.05, ["status", "event"], id="with nothing to decide they go"),
        pytest.param(True, 0.15, ["status", "event"], id="refusals alone hold nothing back"),
    ],
)
def test_statuses_and_events_give_way_to_a_burst(deciding, after, expected):
    tasks = Tasks(pytest.fail)
    tasks.advance(100)
    tasks.start(asking("earlier status"), Lane.STATUS)
    tasks.start(asking("bind"), Lane.BIND)
    assert len(sent(tasks)) == 2
    tasks.deciding = deciding
    tasks.start(asking("event"), Lane.EVENT)
    tasks.start(asking("status"), Lane.STATUS)
    tasks.advance(100 + after)
    assert sent(tasks) == expected


@pytest.mark.parametrize(
    ("deciding", "after", "held_back"), [(True, 0.2, 2), (False, 0.2, 0), (True, 1.2, 0)]
)
def test_statuses_trickle_during_a_new_leaders_first_decisions(deciding, after, held_back):
    tasks = Tasks(pytest.fail)
    tasks.expect_burst(100)
    tasks.deciding = deciding
    for _ in range(3):
        tasks.start(asking("status"), Lane.STATUS)
    tasks.advance(100 + after)
    assert len(sent(tasks)) == 3 - held_back


def test_a_new_leader_holds_statuses_back_while_it_refuses_its_first_jobs(monkeypatch):
    step, bursts = Core.step, []

    def noting(core, now):
        if more := step(core, now):
            bursts.append(core.tasks.in_burst)
        return more

    monkeypatch.setattr(Core, "step", noting)
    World(nodes(1), [gang(f"g{i}", 1, gpus=16) for i in range(5)]).run(0.5)
    assert bursts[:5] == [True] * 5


@pytest.mark.parametrize(
    ("lane", "seconds", "due"),
    [
        pytest.param(Lane.STATUS, 1, 101.25, id="a status waits for the next tick"),
        pytest.param(Lane.STATUS, 0.001, 100.011, id="a short pause stays short"),
        pytest.param(Lane.STATUS, math.inf, math.inf, id="a wait may have no end"),
        pytest.param(Lane.BIND, 1, 101.01, id="a bind is never put off"),
        pytest.param(Lane.OBJECT, 1, 101.01, id="nor is an object"),
    ],
)
@pytest.mark.parametrize("delayed", [True, False], ids=["before it begins", "asleep"])
def test_statuses_share_their_alarms(lane, seconds, due, delayed):
    def sleeping():
        yield tasks.sleep(seconds)

    tasks = Tasks(pytest.fail)
    tasks.advance(100.01)
    tasks.start(sleeping(), lane, delay=seconds if delayed else 0)
    assert sent(tasks) == []
    assert tasks.next_alarm() == pytest.approx(due)


def test_a_delayed_task_works_out_its_request_only_when_it_can_go():
    def status():
        yield api.get(f"as of {tasks.now:g}")

    tasks = Tasks(pytest.fail)
    tasks.start(status(), Lane.STATUS, delay=1)
    assert sent(tasks) == []
    tasks.advance(1)
    tasks.advance(3)
    assert sent(tasks) == ["as of 3"]


def test_a_preemption_whose_victims_go_at_once_writes_nothing_that_would_be_outdated():
    low = gang("low", 4, gpus=2, on=["n0"] * 4, terminationGracePeriodSeconds=0)
    world = World(nodes(1), priority_class("high", 10), low).run(10)
    world.network.sent.clear()
    urgent = gang("urgent", 1, gpus=8, spec={"priorityClassName": "high"})
    assert world.create(urgent).run(10).bound == {"urgent-0": "n0"}
    assert not world.sent("PATCH", "/pods/urgent-0/status")
    events = (each for each in world.all(kinds.EVENT) if each["reason"] != "Scheduled")
    assert Counter((each["involvedObject"]["kind"], each["reason"]) for each in events) == {
        ("Pod", "Evict"): 4,
        ("PodGroup", "Evict"): 1,
    }


def moved_up(count):
    """The first of ten waiting groups has just left each of so many queues."""
    queues = [f"q{i}" for i in range(count)]
    lines = [[gang(f"{q}-{i}", 1, gpus=16, spec={"queue": q}) for i in range(10)] for q in queues]
    world = World(nodes(1), map(queue, queues), lines).run(30)
    assert not told(world)
    return world.delete([line[0] for line in lines])


def told(world):
    """These are the places of the groups that know that they have moved up."""
    groups = (each for each in world.all(kinds.VOLCANO_GROUP) if "status" in each)
    said = ((g["metadata"]["name"][-1], g["status"]["conditions"][0]) for g in groups)
    return [int(at) for at, condition in said if f"number {at} in" in condition["message"]]


def test_groups_that_move_up_in_many_queues_are_told_at_a_pace_and_heads_first():
    world = moved_up(6)
    assert Counter(told(world.run(1))) == {1: 6, 2: 6, 3: 6, 4: 2}
    assert len(told(world.run(2.2))) == 40
    assert len(told(world.run(3))) == 54


def test_a_new_group_is_told_its_place_while_many_others_have_yet_to_be():
    world = moved_up(20).run(1)
    world.create(gang("late", 1, gpus=16, spec={"queue": "q0"})).run(7)
    (condition,) = world.get(kinds.VOLCANO_GROUP, "late")["status"]["conditions"]
    assert "number 10 in queue q0" in condition["message"]
    assert len(told(world)) < 100
