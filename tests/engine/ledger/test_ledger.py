import random

import pytest

from gangline.engine.engine import Engine
from gangline.engine.plugins.node_ports import NodePortsPlugin
from gangline.model.groups import Group, PriorityClass, Queue
from gangline.model.nodes import Node
from tests.support.build import GPU, container, gang, group, node, pod, priority_class, queue
from tests.support.scene import Scene


def contents(ledger):
    """All that the ledger derives, by name, since rows depend on history."""
    names = ledger.nodes.names
    return {
        "rows": sorted(ledger.nodes.rows),
        "free": {
            (r, names[i]): n for r, column in ledger.free.items() for i, n in enumerate(column) if n
        },
        "promised": {
            (r, names[i]): n
            for r, column in ledger.nominated.items()
            for i, n in enumerate(column)
            if n
        },
        "tenants": {
            names[row]: sorted(e.pod.uid for e in infos)
            for row, infos in ledger.pods_on_node.items()
        },
        "promises": {job.key: len(infos) for job, infos in ledger.nominations.items()},
        "jobs": {
            key: (job.queue, job.priority, job.placed, sorted(job.pods))
            for key, job in ledger.jobs.items()
        },
        "accounts": {
            (a.queue, a.priority): (
                dict(a.used),
                dict(a.leaving),
                dict(a.nominated),
                dict(a.demand),
                a.jobs,
            )
            for accounts in ledger.accounts.values()
            for a in accounts.values()
        },
        "ports": {
            (port, names[row], address): n
            for port, holders in ledger.plugin(NodePortsPlugin).held.items()
            for (row, address), n in holders.items()
        },
    }


def rebuilt(ledger):
    fresh = Engine().ledger
    for kind in (Node, PriorityClass, Queue, Group):
        for key, value in ledger.all(kind).items():
            fresh.put(kind, key, value)
    for info in ledger.pods.values():
        twin = fresh.put_pod(info.pod)
        if info.nominated:
            row = fresh.nodes.row(ledger.node_of(info))
            fresh.assign(twin, fresh.booking(twin, row, info.booking.state))
    fresh.commit()
    return fresh


def random_object(rng):
    name = rng.choice
    ports = [{"containerPort": 1, "hostPort": 80}] if rng.random() < 0.1 else []
    wants = {"containers": [container(gpus=name([0, 1, 4, 8]), cpu=name([1, 8]), ports=ports)]}
    member = {"group": name([None, None, "g0", "g1", "g2"]), "priority": name([0, 5])}
    return name(
        [
            node(f"n{rng.randrange(4)}", gpus=name([0, 4, 8, 8]), unschedulable=rng.random() < 0.1),
            group(
                f"g{rng.randrange(3)}",
                rng.randint(1, 3),
                queue=name(["a", "b", ""]),
                priorityClassName=name(["", "high"]),
            ),
            queue(name("ab"), **name([{}, {"capability": {GPU: 8}}, {"parent": "b"}])),
            priority_class("high", name([1, 9])),
            pod(f"p{rng.randrange(24)}", **wants, **member),
            pod(f"p{rng.randrange(24)}", **wants, **member),
            pod(
                f"p{rng.randrange(24)}",
                **wants,
                **member,
                on=f"n{rng.randrange(5)}",
                schedulerName=name(["gangline", "other"]),
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_after_every_event_the_ledger_equals_one_rebuilt(seed):
    rng = random.Random(seed)
    scene = Scene()
    for _ in range(300):
        manifest, action = random_object(rng), rng.random()
        if action < 0.2 or manifest["kind"] == "Pod":
            scene.delete(manifest)
        if action >= 0.2:
            scene.apply(manifest)
        if rng.random() < 0.5:
            scene.run(rng.choice([0, 200]))
        if rng.random() < 0.2:
            scene.reap()
        assert contents(scene.ledger) == contents(rebuilt(scene.ledger))


def test_a_dropped_trial_leaves_no_trace():
    scene = Scene(node("n"), queue("q"), gang("g", 2, gpus=4, on=["n"], spec={"queue": "q"}))
    ledger, before = scene.ledger, contents(scene.ledger)
    with ledger.trial():
        with ledger.trial() as inner:
            ledger.assign(scene.info("g-1"), scene.info("g-0").booking)
            inner.keep()
        assert contents(ledger) != before
        ledger.assign(scene.info("g-0"), None)
    assert contents(ledger) == before


def test_nothing_is_left_when_everything_has_gone():
    manifests = [
        node("n"),
        queue("q"),
        gang("g", 3, gpus=4),
        pod("p", gpus=8),
        pod("x", gpus=8, priority=1),
    ]
    scene = Scene(manifests).run().run(400).delete(manifests).run()
    assert not any(contents(scene.ledger).values())
    pending = scene.engine._pending
    assert not any((pending.places, pending.parked, pending.listeners, scene.engine.changed))
