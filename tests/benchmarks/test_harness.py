import pytest

from benchmarks import packing, preemption
from benchmarks.harness.contenders import first_fit, gangline
from benchmarks.harness.report import Target
from benchmarks.harness.stage import BadRunError, check_room
from benchmarks.shares import check_cards
from gangline.offline.simulation.alibaba import TraceNode, TracePod
from tests.support.build import node, nodes, pod


def test_the_ceiling_places_pods_where_there_is_room():
    manifests = [*nodes(2), pod("old", gpus=6, on="n0"), pod("a", gpus=8), pod("b", gpus=2)]
    assert list(first_fit(manifests)) == [("default", "a", "n1"), ("default", "b", "n0")]
    with pytest.raises(ValueError, match="no node has room for c"):
        list(first_fit([*manifests, pod("c", gpus=1)]))


@pytest.mark.parametrize("best_fit", [False, True])
def test_halves_of_a_card_are_packed_with_none_left_over(best_fit):
    cluster = [TraceNode(f"n{i}", 64_000, 262_144, 2, "A10") for i in range(2)]
    half = TracePod("half", 1000, 1024, 1, 500, (), None, None)
    assert packing.run(cluster, [half], 0, best_fit)[:2] == (100, 100)


@pytest.mark.parametrize(("on", "problem"), [("n0", "overbooks n0"), ("n9", "does not exist")])
def test_a_wrong_placement_spoils_a_run(on, problem):
    with pytest.raises(BadRunError, match=problem):
        check_room([node("n0")], [pod("a", gpus=8, on="n0"), pod("b", gpus=1, on=on)])


@pytest.mark.parametrize(
    ("bound", "word"),
    [({"at_least": 3}, "met"), ({"at_least": 4}, "MISSED"), ({"at_most": 2}, "MISSED")],
)
def test_a_verdict_takes_the_median_of_each_rounds_ratio(bound, word):
    results = {
        "gangline": [{"rate": 3}, {"rate": 40}, {"rate": 100}],
        "peer": [{"rate": 1}, {"rate": 20}, {"rate": 10}],
    }
    verdict = Target("rate", "peer", **bound).verdict(results)
    assert "= 3.00" in verdict
    assert verdict.endswith(f"{word})")


@pytest.mark.parametrize(
    ("count", "on", "problem"), [(5, "n0", "overbooks GPU-n0-0"), (1, "n1", "did not get")]
)
def test_a_wrong_share_spoils_a_run(count, on, problem):
    given = {"hami.io/vgpu-devices-allocated": "GPU-n0-0,NVIDIA,20000,25:;"}
    check_cards([pod("a", on="n0", annotations=given)] * 4)
    with pytest.raises(BadRunError, match=problem):
        check_cards([pod("a", on=on, annotations=given)] * count)


def test_a_needless_eviction_spoils_a_run(monkeypatch):
    monkeypatch.setattr(preemption, "burst", lambda *_: {"bound": 3, "evicted": 4})
    with pytest.raises(BadRunError, match="4 pods were evicted to start 3"):
        preemption.evicting_burst(None, gangline(), None)
