"""What happens to the pods that still run when a window starts."""

import pytest

from gangline.engine.upkeep import windows
from gangline.model.runs import Purpose
from tests.engine.plugins.test_windows import CORDON, HOUR, booked, runs
from tests.support.build import budget, gang, nodes, pod, queue
from tests.support.scene import START, Scene, plan

SHIELD = {"annotations": {"volcano.sh/preemptable": "false"}}
APP = {"labels": {"app": "a"}}


def allows(pods):
    return budget("b", APP["labels"]) | {"status": {"disruptionsAllowed": pods}}


@pytest.mark.parametrize(
    ("spec", "running", "victims"),
    [
        pytest.param({"evict": False}, [pod("a", on="n0")], [], id="left alone by default"),
        pytest.param({}, [pod("a", on="n0"), pod("b", on="n1")], ["a"], id="only its nodes"),
        pytest.param({}, gang("a", 2, on=["n0", "n1"]), ["a-0", "a-1"], id="a gang goes whole"),
        pytest.param({}, gang("a", 2, minimum=1, on=["n0", "n1"]), ["a-0"], id="a spare pod"),
        pytest.param(
            {},
            gang("a", 3, minimum=2, on=["n0", "n0", "n1"]),
            ["a-0", "a-1", "a-2"],
            id="more than it can spare",
        ),
        pytest.param({}, [pod("a", on="n0", **SHIELD)], [], id="not preemptable"),
        pytest.param(
            {},
            [*gang("a", 2, on=["n0"])[:2], pod("a-1", group="a", on="n1", **SHIELD)],
            [],
            id="a member elsewhere is not",
        ),
        pytest.param({}, [pod("a", on="n0", schedulerName="other")], [], id="not ours"),
        pytest.param({}, [pod("a", on="n0", tolerations=[CORDON])], [], id="tolerates cordons"),
        pytest.param({}, [allows(1), gang("a", 2, on=["n0", "n1"], **APP)], [], id="a budget"),
        pytest.param(
            {},
            [allows(1), pod("a", on="n0", **APP), pod("b", on="n0", **APP)],
            ["a"],
            id="a budget for one of two jobs",
        ),
        pytest.param(
            {"queue": "q"},
            [queue("q"), pod("a", on="n0"), pod("b", on="n0", queue="q")],
            ["a"],
            id="other queues' pods",
        ),
        pytest.param({"queue": "typo"}, [pod("a", on="n0")], [], id="its queue does not exist"),
    ],
)
def test_whom_a_window_evicts_at_its_start(spec, running, victims):
    scene = Scene(nodes(2), running, booked(1, 2, "n0", **({"evict": True} | spec)))
    assert scene.run().run(HOUR - 1).victims == []
    assert scene.run(1).victims == victims


def test_its_start_is_an_alarm_and_its_decision_says_why():
    scene = Scene(nodes(1), pod("a", on="n0"), booked(1, 2, "n0", evict=True)).run()
    assert scene.engine.next_alarm() == START + HOUR
    decision = scene.engine.decide(START + HOUR)
    assert decision.purpose is Purpose.WINDOW
    assert "window w (maintenance)" in decision.victims[scene.info("a")]


@pytest.mark.parametrize(("hours", "victims"), [(0.5, ["a"]), (1, [])])
def test_it_waits_for_a_budget_but_not_beyond_its_end(hours, victims):
    scene = Scene(nodes(1), allows(0), pod("a", on="n0", **APP), booked(0, 1, "n0", evict=True))
    assert scene.run().apply(allows(1)).run(hours * HOUR).victims == victims


def test_a_new_leader_evicts_the_rest_of_a_gang():
    scene = Scene(nodes(2), gang("a", 2, on=["n0", "n1"])).run(HOUR)
    scene.update(scene.info("a-0"), terminating=True)
    assert scene.apply(booked(1, 2, "n0", evict=True)).run().victims == ["a-1"]


def test_a_gang_that_is_healing_is_not_evicted_for_a_pod_that_it_has_already_lost():
    scene = Scene(nodes(2), gang("a", 2, on=["n0", "n1"])).run().run(HOUR)
    scene.update(scene.info("a-0"), terminating=True)
    assert scene.apply(booked(1, 2, "n0", evict=True)).run().run(60).victims == []


def test_other_jobs_get_turns_while_it_looks_through_many_pods(monkeypatch):
    monkeypatch.setattr(windows, "_SLICE_PODS", 1)
    running = [pod(f"a{i}", on="n0", **SHIELD) for i in range(5)], pod("z", on="n0")
    scene = Scene(nodes(2), running, pod("new"), booked(0, 1, "n0", evict=True))
    scene.step()
    assert (scene.bound["new"], scene.victims) == ("n1", [])
    assert scene.run().victims == ["z"]


def test_a_plan_shows_whom_it_would_hit():
    running = [
        pod("short", on="n0", **runs("30m")),
        pod("long", on="n0", **runs("90m")),
        pod("shielded", on="n0", **SHIELD),
        pod("elsewhere", on="n1"),
        gang("gang", 2, on=["n0", "n1"]),
    ]
    both = booked(1, 2, "n0", "typo", evict=True), booked(-2, -1, "n1", name="past")
    result = plan(nodes(2), running, both)
    (shown,) = result.windows
    assert (shown.state, shown.nodes, result.evictions) == ("Planned", ["n0"], [])
    assert shown.problems == ["no node is named typo"]
    assert [(hit.job, hit.pods, hit.ends, hit.evicted) for hit in shown.hits] == [
        ("default/gang", ["default/gang-0"], None, ["default/gang-0", "default/gang-1"]),
        ("default/long", ["default/long"], "2026-01-01T01:30:00Z", ["default/long"]),
        ("default/shielded", ["default/shielded"], None, []),
    ]
