"""Whatever happens, a parked job is woken by the change that lets it fit."""

import random

import pytest

from gangline.model.pods import Phase
from gangline.model.policy import Policy
from tests import storage
from tests.build import _object, container, flatten, group, node, pod
from tests.company import HOST, ZONE, apart, app, near, spread, term
from tests.scene import Scene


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
        entries, dice = list(scene.ledger.entries.values()), rng.random()
        waited = {entry.pod.name for entry in entries if entry.waiting}
        if dice < 0.55 or not (made and entries):
            new = some_objects(rng, f"p{step}")
            made += new
            scene.apply(new)
        elif dice < 0.7:
            changes = [app(rng.choice("xy")), {"terminating": True}, {"phase": Phase.FAILED}]
            scene.update(rng.choice(entries), **rng.choice(changes))
        else:
            scene.delete(made.pop(rng.randrange(len(made))))
        bound = scene.run().bound
        woken += len(waited & bound.keys())
        scene.engine.reconsider()
        assert scene.run().bound == bound, step
    assert woken


def test_a_pod_goes_first_once_its_own_namespace_is_selected():
    own = near(term("x", HOST, namespaceSelector={"matchLabels": {"tier": "1"}}))
    scene = Scene(node("n"), pod("p", **app("x"), **own)).run()
    assert scene.why("p").startswith("PodAffinity")
    scene.apply(_object("v1", "Namespace", "default", labels={"tier": "1"}))
    assert scene.run().bound == {"p": "n"}
