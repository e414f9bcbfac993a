"""What the recorder makes of a modelled cluster."""

import pytest

from gangline.formats import keys
from gangline.history import tables
from gangline.scheduler.history.recorder import _seen
from tests.faults.actors import RUNS_FOR
from tests.faults.network import Fate, error
from tests.faults.world import World
from tests.support import cards, dra, workloads
from tests.support.build import gang, group, node, nodes, pod, priority_class, queue
from tests.support.history import Recorded

H100 = {"nvidia.com/gpu.product": "H100"}
UID = "0b1c2d3e-0000-4000-8000-000000000001"
URGENT = {"priority": 10, "priorityClassName": "high"}


@pytest.fixture
def recorded(tmp_path):
    return lambda *manifests: Recorded(World(*manifests), tmp_path / "history.db")


def story(life):
    return [(s.event, s.reason, s.beneficiary, len(s.pods)) for s in life.events]


def seconds(history):
    return pytest.approx([hours * 3600 for hours in history.flush().hours()], rel=0.02)


def test_a_life_has_each_reason_its_start_its_eviction_and_its_end(recorded):
    history = recorded(
        nodes(2, labels=H100),
        priority_class("high", 10),
        queue("q", capability={"nvidia.com/gpu": 16}),
    )
    world = history.world
    world.create(gang("train", 2, gpus=8, spec={"queue": "absent"})).run(10)
    world.patch(group("train", 2), {"spec": {"queue": "q"}}).run(100)
    lasts = {RUNS_FOR: "50"}
    world.create(
        gang(
            "urgent",
            2,
            gpus=8,
            annotations=lasts,
            spec={"queue": "q", "priorityClassName": "high"},
            **URGENT,
        )
    )
    world.run(200)
    train, urgent = history.lives()
    assert story(train) == [
        ("Submitted", "", "", 0),
        ("Waiting", "QueueMissing", "", 0),
        ("Started", "", "", 2),
        ("Evicted", "Preempted", "default/urgent", 2),
    ]
    assert (train.queue, train.state, train.gpus, train.evictions) == ("q", "Evicted", 16, 2)
    assert {(p.node, p.model) for p in train.events[2].pods} == {("n0", "H100"), ("n1", "H100")}
    assert "priority" in train.events[3].message
    assert train.lost_gpu_hours == train.gpu_hours > 0
    assert (urgent.state, urgent.lost_gpu_hours) == ("Succeeded", 0)
    assert story(urgent)[-1] == ("Ended", "Succeeded", "", 2)
    [total] = history.recorders[world.leader].totals.by_labels.values()
    assert [total.used(world.now), total.lost_seconds] == seconds(history)


@pytest.mark.parametrize(
    ("stamp", "now", "recorded"),
    [
        (0, 100.3, 100.3),
        (100, 100.9, 100.9),
        (100, 101.02, 101),
        (100, 101.4, 101),
        (100, 103, 100.5),
    ],
)
def test_a_watch_that_is_a_moment_late_costs_no_half_second(stamp, now, recorded):
    assert _seen(stamp, now) == recorded


def test_a_bind_that_is_refused_is_no_start(recorded):
    history = recorded(nodes(1), pod("a", gpus=8))
    refused = Fate(lands=None, reply=error(403))
    history.world.network.rules.append(lambda r: refused if "/binding" in r.path else None)
    history.world.run(30)
    assert history.world.sent("POST", "/binding")
    assert [(life.state, life.started) for life in history.lives()] == [("Waiting", None)]
    assert history.rows(tables.runs) == []


@pytest.mark.parametrize(
    ("annotations", "lost"),
    [({}, 1000), ({keys.CHECKPOINT_INTERVAL: "5m"}, 100)],
    ids=["all of it", "since the last checkpoint"],
)
def test_an_eviction_loses_work(recorded, annotations, lost):
    history = recorded(
        nodes(1), priority_class("high", 10), pod("a", gpus=8, annotations=annotations)
    )
    history.world.run(1000).create(pod("b", gpus=8, **URGENT)).run(60)
    [life] = history.lives("a")
    ran = life.ended - life.started
    assert life.lost_gpu_hours * 3600 == pytest.approx(8 * (ran - 1000 + lost))


def test_a_gang_that_is_taken_down_after_a_drain_loses_all_its_work(recorded):
    _, *members = manifests = gang("a", 2, gpus=8)
    history = recorded(nodes(2), manifests)
    drained = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
    world = history.world.run(100).patch(members[0], {"status": {"conditions": [drained]}})
    world.delete(members[0]).run(5).delete(members[1]).run(5)
    assert seconds(history) == [8 * 205, 8 * 205]
    assert ("Evicted", "EvictionByEvictionAPI", "", 1) in story(history.lives()[0])


PARTITIONS = [dra.device(name, uses={"card": {"memory": "10Gi"}}) for name in ("p0", "p1")]


@pytest.mark.parametrize(
    ("manifests", "gpus", "model", "devices"),
    [
        pytest.param([node("n"), pod("a", gpus=2)], 2, "nvidia.com/gpu", [], id="no label"),
        pytest.param([node("n"), pod("a", cpu=2)], 0, "", [], id="no GPU"),
        pytest.param(
            [cards.node("n"), cards.pod("a", memory=4096)], 0.25, "NVIDIA A10", ["n-0"], id="share"
        ),
        pytest.param(
            [node("n", labels=H100 | {"nvidia.com/gpu.replicas": "4"}), pod("a", gpus=1)],
            *(0.25, "H100", []),
            id="time slice",
        ),
        pytest.param(
            [
                node("n", labels=H100, resources={"nvidia.com/mig-3g.40gb": "2"}),
                pod("a", resources={"nvidia.com/mig-3g.40gb": "1"}),
            ],
            *(3 / 7, "H100", []),
            id="MIG",
        ),
        pytest.param(
            [
                node("n", gpus=0),
                dra.device_class(),
                dra.device_slice("n", [dra.device(f"g{i}", {"productName": "B200"}) for i in "01"]),
                dra.claim("c", dra.ask(count=2)),
                pod("a", **dra.using("c")),
                pod("b", **dra.using("c")),
            ],
            *(2, "B200", [f"{dra.DRIVER}/n/g0", f"{dra.DRIVER}/n/g1"]),
            id="a claim that two pods share counts once",
        ),
        pytest.param(
            [
                node("n", gpus=0),
                dra.device_class(),
                dra.device_slice("n", PARTITIONS, counters={"card": {"memory": "40Gi"}}),
                dra.claim("c"),
                pod("a", **dra.using("c")),
            ],
            *(0.25, dra.DRIVER, [f"{dra.DRIVER}/n/p0"]),
            id="partition",
        ),
        pytest.param(
            [
                node("n", gpus=0),
                dra.device_class("gpu", "true"),
                dra.device_slice("n", driver="nic.example.com"),
                dra.claim("c"),
                pod("a", **dra.using("c")),
            ],
            *(0, "", []),
            id="a network card is no GPU",
        ),
    ],
)
def test_gpus_count_in_cards(recorded, manifests, gpus, model, devices):
    history = recorded(manifests)
    world = history.world.run(1000)
    [placed] = history.flush().lives("a")[0].events[-1].pods
    assert (placed.gpus, placed.model, placed.devices) == (pytest.approx(gpus), model, devices)
    assert seconds(history) == [1000 * gpus, 0]
    totals = history.recorders[world.leader].totals.by_labels.values()
    assert seconds(history) == [sum(total.used(world.now) for total in totals), 0]


def test_a_standby_records_what_ends_while_nobody_leads(recorded):
    history = recorded(nodes(1), member := pod("a", gpus=8))
    world = history.world.run(100)
    world.add_replica()
    world.run(100).pause(60).run(5).delete(member).run(100)
    assert seconds(history) == [8 * 205, 0]


def test_a_new_process_takes_an_end_from_the_pod_s_containers(recorded):
    members = pod("finishes", gpus=4), pod("deleted", gpus=2), pod("stays", gpus=1)
    history = recorded(nodes(1), members)
    world = history.world.run(100)
    history.flush()
    world.replicas.pop().alive = False
    ended = {"name": "main", "state": {"terminated": {"finishedAt": "2026-01-01T00:05:00Z"}}}
    world.run(400).patch(
        members[0], {"status": {"phase": "Succeeded", "containerStatuses": [ended]}}
    )
    world.delete(members[1]).add_replica().lead()
    world.run(100)
    found = {life.name: (life.state, life.gpu_hours * 3600) for life in history.flush().lives()}
    assert found == {
        "finishes": ("Succeeded", pytest.approx(4 * 300, abs=4)),
        "deleted": ("Unknown", pytest.approx(2 * 100, abs=2)),
        "stays": ("Running", pytest.approx(600, abs=1)),
    }
    assert len(history.usage().gaps) == 1


def test_jobs_have_the_names_that_users_know(recorded):
    history = recorded(
        nodes(3),
        gang(f"bert-{UID}", 1, gpus=1),
        pod("notebook"),
        pod("not-ours", on="n0", schedulerName="default-scheduler"),
    )
    owner = history.world.server.create(workloads.pytorch_job("sweep", 1))
    history.world.create(workloads.pytorch_pods(owner)).run(10)
    assert sorted((life.kind, life.name) for life in history.lives()) == [
        ("Pod", "notebook"),
        ("PodGroup", "bert"),
        ("PyTorchJob", "sweep"),
    ]
    for name in ("bert", f"bert-{UID}", f"bert-{UID}-0"):
        assert [life.name for life in history.lives(name)] == ["bert"]


def test_a_group_that_is_never_admitted_has_a_life_without_pods(recorded):
    waiting = group("big", 1, queue="q\0" + "x" * 9000)
    history = recorded(nodes(1), waiting)
    history.world.run(30).delete(waiting).run(5)
    [life] = history.lives()
    assert [step.event for step in life.events] == ["Submitted", "Waiting", "Ended"]
    assert (life.state, life.queue[:7], len(life.queue)) == ("Deleted", r"q\x00xx", 253)


def test_a_pod_that_is_seen_before_its_group_joins_its_job(recorded):
    stated, member = gang("a", 1, gpus=8, on=["n0"])
    history = recorded(nodes(1), member)
    history.world.run(10).create(stated).run(10)
    assert [(life.name, life.state) for life in history.lives()] == [("a", "Running")]
    assert history.rows(tables.runs)[0].job > 0
