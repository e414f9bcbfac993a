"""Windows and bad nodes through the whole scheduler, with failovers."""

import pytest

from gangline.engine.plugins.bad_nodes import BadNodesPlugin
from gangline.engine.plugins.windows import WindowsPlugin
from gangline.engine.upkeep import windows
from gangline.formats import keys, kinds
from gangline.model.maintenance import BadNodes as Settings
from gangline.model.maintenance import FailureRule
from gangline.model.policy import Policy
from gangline.model.runs import RunRules
from gangline.scheduler import maintenance
from gangline.scheduler.records import Records
from tests.faults.api_server import RefusedError
from tests.faults.features import Resources
from tests.faults.maintenance import BadNodes, Windows
from tests.faults.simulation import SeedFailedError, Simulation
from tests.faults.world import START, World
from tests.support.build import gang, nodes, pod, window

FAILURES = Policy(bad_nodes=Settings(failures=FailureRule(jobs=2), exclude_seconds=600))
NOTICE = Policy(rules=RunRules(notice_seconds=600))


def events(world, reason):
    found = (each for each in world.all(kinds.EVENT) if each["reason"] == reason)
    return [(each["involvedObject"]["name"], each["message"]) for each in found]


def test_a_pod_is_warned_once_beforehand_and_left_alone():
    short = pod("short", on="n0", activeDeadlineSeconds=7000)
    booked = window("w", START + 7200, START + 9000, "n0")
    world = World(nodes(2), pod("a", on="n0"), short, pod("b", on="n1"), booked).run(3599)
    assert events(world, "NodeWindow") == []
    ((name, message),) = events(world.run(3000), "NodeWindow")
    assert (name, "is left to run" in message, "window w" in message) == ("a", True, True)
    assert [name for name, _ in events(world.run(9000), "NodeWindow")] == ["a", "short"]
    assert len(world.bound) == 3


def test_a_window_that_starts_during_a_failover_still_evicts():
    booked = window("w", START + 100, START + 900, "n0", evict=True)
    world = World(nodes(2), gang("a", 2, on=["n0", "n1"]), booked)
    assert world.run(90).running == {"a": 2}
    assert "will be evicted" in dict(events(world, "NodeWindow"))["a-0"]
    assert world.outage(60).crash().run(200).running == {}


@pytest.mark.parametrize(("start", "gone"), [(900, 900), (100, 600)], ids=["early", "late"])
def test_a_queues_notice_is_given_ahead_of_the_window_and_in_full(start, gone):
    booked = window("w", START + start, START + 2000, "n0", evict=True)
    world = World(nodes(1), pod("a", on="n0"), booked, policy=NOTICE)
    assert world.run(gone - 1).bound
    assert len(events(world, "EndingSoon")) == 1
    assert not world.run(35).bound


def test_a_window_that_is_deleted_during_the_notice_evicts_nobody():
    booked = window("w", START, START + 2000, "n0", evict=True)
    world = World(nodes(1), pod("a", on="n0"), booked, policy=NOTICE).run(100)
    assert events(world, "EndingSoon")
    world.delete(booked).run(5)
    assert keys.ENDS_AT not in world.pod("a")["metadata"].get("annotations", {})
    assert world.run(1000).bound


@pytest.mark.parametrize(
    ("spec", "kept"),
    [
        pytest.param(None, False, id="deleted"),
        pytest.param({"evict": False}, False, id="it no longer evicts"),
        pytest.param({"start": "2026-01-01T00:30:00Z"}, False, id="put off"),
        pytest.param({"nodeNames": ["n1"]}, False, id="other nodes"),
        pytest.param({"reason": "firmware"}, True, id="reworded"),
    ],
)
def test_a_notice_that_was_given_ahead_lasts_only_while_it_is_true(spec, kept):
    booked = window("w", START + 900, START + 2000, "n0", evict=True)
    world = World(nodes(2), pod("a", on="n0"), booked, policy=NOTICE).run(400)
    assert keys.ENDS_AT in world.pod("a")["metadata"]["annotations"]
    world.patch(booked, {"spec": spec}) if spec else world.delete(booked)
    assert (keys.ENDS_AT in world.run(5).pod("a")["metadata"].get("annotations", {})) == kept


def test_every_pod_is_warned_though_that_takes_many_slices(monkeypatch):
    monkeypatch.setattr(maintenance, "_SLICE_PODS", 2)
    pods = [pod(f"p{i}", on=f"n{i % 2}") for i in range(7)]
    world = World(nodes(2), pods, window("w", START + 600, START + 900, "n0", "n1")).run(10)
    assert len(dict(events(world, "NodeWindow"))) == 7


def test_a_malformed_window_is_named_keeps_its_nodes_and_evicts_nobody():
    broken = window("w", START, START + 60, "n0", evict=True)
    broken["spec"]["end"] = "friday"
    world = World(nodes(2), pod("old", on="n0"), broken, gang("a", 2, gpus=8)).run(600)
    assert world.bound == {"old": "n0"}
    assert "window w, which is malformed (spec.end: 'friday' is not" in world.why("a-0")
    assert [name for name, _ in events(world, "Malformed")] == ["w"]


def with_a_failed_node(world):
    world.create(nodes(2), [pod("p", on="n0", namespace=name) for name in "ab"]).run(5)
    for each in world.all(kinds.POD):
        world.kubelets.set_status(each, phase="Failed")
    return world.run(5).create(gang("a", 2, gpus=8))


def test_an_exclusion_survives_a_failover_and_then_expires():
    world = with_a_failed_node(World(policy=FAILURES)).crash().run(500)
    assert "NodeExclusion n0" in world.why("a-0")
    assert [name for name, _ in events(world, "NodeExcluded")] == ["n0"]
    assert world.run(100).running == {"a": 2}
    assert world.all(kinds.NODE_EXCLUSION) == []
    assert [name for name, _ in events(world, "NodeExclusionEnded")] == ["n0"]


def test_a_node_is_excluded_even_if_that_cannot_be_recorded():
    def old_roles(request):
        if "nodeexclusions" in request.path:
            raise RefusedError(403, "forbidden")

    world = World(policy=FAILURES)
    world.server.admission.append(old_roles)
    assert with_a_failed_node(world).run(200).running == {}
    assert len([line for line, _ in world.leader.log.lines if "cannot write" in line]) == 1
    world.server.admission.clear()
    assert len(world.run(61).all(kinds.NODE_EXCLUSION)) == 1


@pytest.mark.parametrize(
    ("plant", "feature", "finding"),
    [
        ((WindowsPlugin, "check", lambda *_: None), Windows, "a window has booked it"),
        ((windows, "lost_with", lambda _, info: [info]), Windows, "a window tore a gang"),
        ((BadNodesPlugin, "check", lambda *_: None), BadNodes, "it is a bad node"),
        (
            (Records, "keep", lambda self, specs: [self.put(*e) for e in specs.items()]),
            BadNodes,
            "leaked",
        ),
    ],
    ids=["no window holds", "part of a gang goes", "no exclusion holds", "no exclusion ends"],
)
def test_the_simulation_finds_a_planted_bug(monkeypatch, plant, feature, finding):
    monkeypatch.setattr(*plant)
    with pytest.raises(SeedFailedError, match=finding):
        [Simulation(seed, shares={Resources: 1, feature: 1}).run() for seed in range(200)]
