"""Whatever happens, a parked job is woken by the change that lets it fit."""

import random

import pytest

from gangline.model.pods import Phase
from gangline.model.policy import Policy
from tests.support import storage
from tests.support.build import (
    GPU,
    _object,
    container,
    flatten,
    gang,
    group,
    node,
    nodes,
    pod,
    queue,
)
from tests.support.interpod import HOST, ZONE, apart, app, near, spread, term
from tests.support.scene import Scene


def some_node(rng, number):
    labels = {ZONE: rng.choice("ab")} if rng.random() < 0.9 else {}
    cordoned = rng.random() < 0.15
    return node(f"n{number}", gpus=rng.choice([2, 4]), labels=labels, unschedulable=cordoned)


def some_pod(rng, name, **options):
    other, key = rng.choice("xy"), rng.choice([ZONE, HOST])
    scope = rng.choice([{}, {}, {"namespaceSelector": {"matchLabels": {"tier": "1"}}}])
    pods, claims = term(other, key, **scope), storage.mounting(f"c{rng.randrange(3)}")
    port = {"containers": [container(ports=[{"hostPort": 80}])]}
    wish = rng.choice([{}, near(pods), apart(pods), spread(other, key), port, {"volumes": claims}])
    return pod(name, gpus=rng.choice([0, 1, 2]), **app(rng.choice("xy")), **wish, **options)


def some_objects(rng, name):
    i, mode = rng.randrange(3), rng.choice(["ReadWriteOnce", "ReadWriteOncePod"])
    nominee = some_pod(rng, name, schedulerName="other")
    choices = [
        *(some_pod(rng, name) for _ in range(3)),
        [group(name, 2), [some_pod(rng, f"{name}-{j}", group=name) for j in range(2 + i % 2)]],
        nominee | {"status": {"nominatedNodeName": f"n{i}"}},
        some_node(rng, i),
        _object("v1", "Namespace", "default", labels={"tier": rng.choice("01")}),
        storage.claim(f"c{i}", "local", mode=mode),
        storage.bound(f"c{i}", mode=mode, zone=rng.choice(["a", None])),
        storage.volume(f"v{i}", "local", on=f"n{rng.randrange(3)}", mode=mode),
        storage.csi_node(f"n{i}", rng.randrange(3)),
    ]
    return list(flatten([rng.choice(choices)]))


@pytest.mark.parametrize("seed", range(12))
def test_trying_every_job_again_places_nothing_more(seed):
    rng = random.Random(seed)
    policy = Policy(preempt=False, reclaim=False, reservations=0)
    cluster = [storage.storage_class("local"), *(some_node(rng, i) for i in range(3))]
    scene, made, woken = Scene(cluster, policy=policy), [], 0
    for step in range(100):
        infos, dice = list(scene.ledger.pods.values()), rng.random()
        waited = {info.pod.name for info in infos if info.waiting}
        if dice < 0.55 or not (made and infos):
            new = some_objects(rng, f"p{step}")
            made += new
            scene.apply(new)
        elif dice < 0.7:
            changes = [app(rng.choice("xy")), {"terminating": True}, {"phase": Phase.FAILED}]
            scene.update(rng.choice(infos), **rng.choice(changes))
        else:
            scene.delete(made.pop(rng.randrange(len(made))))
        bound = scene.run().bound
        woken += len(waited & bound.keys())
        scene.engine.reconsider()
        assert scene.run().bound == bound, step
    assert woken


@pytest.mark.parametrize(
    "unfit",
    [
        pytest.param(lambda i: pod(f"w{i}", gpus=8, cpu=f"{i + 1}m"), id="no node has the room"),
        pytest.param(
            lambda i: gang(f"w{i}", 15, gpus=1, cpu=f"{i + 1}m"), id="all together lack it"
        ),
    ],
)
def test_jobs_that_cannot_fit_are_not_tried_as_others_come_and_go(unfit):
    busy = [pod(f"busy{i}", gpus=1, on=f"n{i}", queue="other") for i in range(2)]
    scene = Scene(nodes(2), queue("other"), busy, [unfit(i) for i in range(20)]).run()
    before = scene.decisions
    for _ in range(5):
        assert "new" in scene.apply(pod("new", gpus=1)).run(10).bound
        scene.delete_pods("new").run(10)
    assert scene.decisions == before + 5
    assert any(name.startswith("w") for name in scene.delete_pods("busy0").run().bound)


@pytest.mark.parametrize("seed", range(10))
def test_no_wake_up_is_lost_among_queues_priorities_and_reservations(seed):
    rng = random.Random(seed)
    queues = queue("a"), queue("b", capability={GPU: 12}), queue("c", weight=2)
    scene, made = Scene(nodes(3), queues, policy=Policy(reservations=seed % 2)), []
    for step in range(60):
        if made and rng.random() < 0.4:
            scene.delete(made.pop(rng.randrange(len(made))))
        else:
            spec, priority = {"queue": rng.choice("abc")}, rng.choice([0, 0, 0, 1])
            sizes = rng.choice([1, 2, 3, 6]), rng.choice([1, 2, 4])
            made.append(gang(f"g{step}", sizes[0], gpus=sizes[1], spec=spec, priority=priority))
            scene.apply(made[-1])
        bound = None
        scene.run(400)
        while scene.reap() or bound != scene.bound:  # victims are looked for only now and then
            bound = scene.bound
            scene.run(2)
        scene.engine.reconsider()
        assert scene.run().bound == bound, step


@pytest.mark.parametrize(
    "waiting", [pod("big", gpus=8), gang("big", 2, gpus=4)], ids=["pod", "gang"]
)
@pytest.mark.parametrize("later", [{"priority": -1}, {"queue": "guest"}], ids=["lower", "borrower"])
def test_a_job_evicts_work_that_started_after_it_in_room_too_small_for_it(waiting, later):
    peers = [pod(f"peer{i}", gpus=4, on="n") for i in range(2)]
    queues = queue("default", deserved={GPU: 8}), queue("guest", deserved={GPU: 0})
    scene = Scene(node("n"), queues, peers, waiting, policy=Policy(reservations=0)).run()
    for i, peer in enumerate(peers):
        assert scene.victims == []
        scene.delete(peer).apply(pod(f"later{i}", gpus=4, on="n", **later)).run(5)
    assert scene.victims == ["later0", "later1"]


def test_a_pod_goes_first_once_its_own_namespace_is_selected():
    own = near(term("x", HOST, namespaceSelector={"matchLabels": {"tier": "1"}}))
    scene = Scene(node("n"), pod("p", **app("x"), **own)).run()
    assert scene.why("p").startswith("PodAffinity")
    scene.apply(_object("v1", "Namespace", "default", labels={"tier": "1"}))
    assert scene.run().bound == {"p": "n"}


def test_a_job_that_never_fits_counts_the_nodes_again_but_not_at_every_change():
    scene = Scene(nodes(4), gang("big", 9, gpus=8)).run()
    assert "hold only 4" in scene.delete(node("other")).run().why("big-0")
    assert "hold only 3" in scene.delete(node("n3")).run().why("big-0")
    assert "hold only 3" in scene.delete(node("n2")).run(1).why("big-0")
    assert "hold only 2" in scene.run(10).why("big-0")
