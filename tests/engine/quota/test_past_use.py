"""The averages of what queues and namespaces have held, and their record."""

import json

import pytest

from gangline.formats import config, kinds, wire
from gangline.formats.past_use import RecordObject, read, spec_of
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from tests.support.build import GPU, node, nodes, pod, queue
from tests.support.past_use import DAY, WEEK, record
from tests.support.scene import START, Scene

MODEL = "nvidia.com/gpu.product"


def used(scene):
    queues = scene.engine.past_use.record(scene.now).queues
    return {name: use.gpus for name, use in queues.items()}


def written(scene):
    spec = spec_of(scene.engine.past_use.record(scene.now))
    return kinds.USAGE_RECORD.typed(metadata={"name": "past-use"}, spec=spec)


def in_h100(gpus):
    return {"gangline.io/pool-quotas": json.dumps({"H100": {"deserved": {GPU: gpus}}})}


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        pytest.param([queue("a"), pod("p", gpus=3, cpu=60, queue="a")], {"a": 3}, id="GPUs"),
        pytest.param([queue("a"), pod("p", cpu=16, queue="a")], {"a": 0.5}, id="CPUs alone"),
        pytest.param([queue("a"), pod("p", memory="64Gi", queue="a")], {"a": 0.25}, id="memory"),
        pytest.param([queue("a"), pod("p", gpus=99, queue="a")], {}, id="a pod that waits"),
        pytest.param([pod("p", gpus=2, on="h", schedulerName="x")], {}, id="another scheduler's"),
        pytest.param(
            [queue("a", deserved={GPU: 2}), pod("p", gpus=5, queue="a")],
            {"a": 3},
            id="only what is above the quota",
        ),
        pytest.param(
            [
                queue("a", annotations=in_h100(6)),
                pod("p", gpus=4, queue="a", on="h"),
                pod("q", gpus=1, queue="a", on="other"),
            ],
            {"a": 1},
            id="quota for a model covers no other",
        ),
        pytest.param(
            [
                queue("top"),
                queue("a", parent="top", guarantee={"resource": {GPU: 2}}),
                queue("b", parent="top"),
                pod("p", gpus=5, queue="a"),
                pod("q", gpus=1, queue="b"),
            ],
            {"top": 4, "a": 3, "b": 1},
            id="a parent has its children's",
        ),
    ],
)
def test_what_counts_as_use(objects, expected):
    scene = Scene(node("h", labels={MODEL: "H100"}), node("other"), objects).run().run(DAY)
    assert used(scene) == pytest.approx(expected)


def test_use_halves_in_a_half_life_however_often_the_engine_looks():
    for steps in (1, 50):
        scene = Scene(nodes(1), record(default=8))
        scene.run()
        for _ in range(steps):
            scene.run(WEEK / steps)
        assert used(scene) == pytest.approx({"default": 4}, rel=0.002)


@pytest.mark.parametrize("gap", [0, 300, DAY])
def test_a_new_leader_adds_what_running_pods_have_used_since_the_record(gap):
    site = nodes(2), queue("a", deserved={GPU: 1}), queue("b")
    old = Scene(site, pod("ended", gpus=8, queue="b"), pod("early", gpus=4, queue="a")).run()
    old.run(3 * DAY).delete_pods("ended").run()
    saved = written(old)
    old.run(gap / 2).apply(pod("late", gpus=2, queue="b")).run().run(gap / 2)

    new = Scene(site, saved)
    for info in old.ledger.pods.values():
        new.engine.put_pod(info.pod)
    new.now = old.now
    assert used(new.run()) == pytest.approx(used(old), rel=0.001)
    assert used(new.run(DAY)) == pytest.approx(used(old.run(DAY)), rel=0.001)


def test_a_record_from_the_future_counts_as_written_now():
    assert used(Scene(nodes(1), record(START + WEEK, default=8)).run()) == pytest.approx(
        {"default": 8}
    )


def test_a_new_half_life_keeps_the_averages_and_turning_it_off_forgets_them():
    scene = Scene(nodes(1), record(default=8), pod("p", gpus=2)).run()
    scene.engine.configure(Policy(half_life_seconds=DAY))
    assert used(scene.run().run(DAY)) == pytest.approx({"default": 5}, rel=0.002)
    scene.engine.configure(Policy(half_life_seconds=0))
    assert used(scene.run(60)) == {}
    scene.engine.configure(Policy())
    assert used(scene.run().run(DAY)) == pytest.approx({"default": 2})


def test_the_record_keeps_the_largest_users_and_stays_small():
    spaces = {f"{i:063}": 1 + i / 7 for i in range(30)}
    scene = Scene(nodes(1), record(**{f"{q:063}": spaces for q in range(500)})).run()
    saved = written(scene)
    kept = [name for use in saved["spec"]["queues"].values() for name in use["namespaces"]]
    assert (len(kept), set(kept)) == (5000, set(list(spaces)[20:]))
    assert len(json.dumps(saved)) < 2**19


def test_what_has_decayed_to_nothing_is_forgotten():
    assert used(Scene(nodes(1), record(gone=8)).run().run(20 * WEEK)) == {}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"queues": {"a": {"gpus": -1}}}, "gpus"),
        ({"queues": {"a": {"namespaces": {"n": "much"}}}}, "namespaces"),
        ({"at": "today"}, "spec.at"),
        ({"since": "2999-01-01T00:00:00Z"}, "spec.since"),
    ],
)
def test_a_malformed_record_names_its_field(change, field):
    bad = record()
    bad["spec"] |= change
    with pytest.raises(InvalidError, match=field):
        read(wire.decode(json.dumps(bad).encode(), RecordObject))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("14d", 2 * WEEK), ("0", 0), ("0s", 0), ("5s", None), ("soon", None)],
)
def test_the_half_life_is_configured(text, seconds):
    data = f"pastUseHalfLife: {text}".encode()
    if seconds is None:
        with pytest.raises(InvalidError, match="pastUseHalfLife"):
            config.read(data, "conf")
    else:
        assert config.read(data, "conf")[0].half_life_seconds == seconds


def test_a_queue_with_no_past_reclaims_from_one_whose_jobs_are_small():
    scene = Scene(node("n", cpu=2), queue("old"), queue("new"), pod("done", cpu=1, queue="old"))
    scene.run().run(60).delete(pod("done", cpu=1, queue="old")).run().run(7200)
    scene.apply([pod(f"old-{i}", cpu=1, queue="old") for i in range(2)]).run().run(60)
    scene.apply(pod("first", cpu=1, queue="new")).run().reap()
    assert "first" in scene.run().running
