import random
from collections import Counter

import pytest

from gangline.engine.engine import Engine
from gangline.engine.ledger.members import lack_in, lack_now
from gangline.engine.plugins.node_ports import NodePortsPlugin
from gangline.model.groups import Group, PriorityClass, Queue
from gangline.model.nodes import Node
from gangline.model.quantity import add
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


def check_counts(job):
    """A job's running counts equal what a pass over its pods finds."""
    members, infos = job.members, list(job.pods.values())
    waiting, counted = [e for e in infos if e.waiting], [e for e in infos if e.counts]
    assert job.waiting() == members.waiting_in_order() == waiting
    assert job.waiting_count == len(waiting)
    for headcount, pods in (
        (members.counted, counted),
        (members.started, [e for e in counted if e.pod.node]),
        (members.present, counted + waiting),
        (members.ungated, counted + [e for e in waiting if not e.pod.gates]),
    ):
        sizes = Counter(e.subgroup for e in pods if e.subgroup)
        whole = [sum(n >= each.size for n in sizes.values()) for each in members.policies]
        assert (headcount.total, headcount.sizes) == (len(pods), sizes)
        assert headcount.whole == {index: n for index, n in enumerate(whole) if n}
        assert headcount.tasks == Counter(e.pod.task for e in pods)
    assert lack_now(job, waiting) == lack_in(job, members.present)
    bound, placed = [e.pod for e in infos if e.pod.node], [e.booking for e in infos if e.placed]
    assert (members.bound, members.unfinished) == (len(bound), sum(not p.finished for p in bound))
    assert members.rows == Counter(booking.row for booking in placed)
    assert members.leaving == sum(bool(e.booking and not (e.placed or e.nominated)) for e in infos)
    phases = Counter(
        e.pod.phase if e.pod.finished or not e.pod.terminating else None for e in infos
    )
    assert members.phases == phases
    used = {}
    for booking in placed:
        add(used, booking.charge)
    assert members.used == used
    assert members.created.value == min((e.pod.created for e in infos), default=0)
    assert members.waiting_since.value == min((e.pod.created for e in waiting), default=0)
    assert -members.negated_priority.value == max((e.pod.priority for e in infos), default=0)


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
    member |= {"task": name([None, "t"]), "labels": {"part": name("xy")}}
    parts = {"name": "p", "matchLabelKeys": ["part"], "subGroupSize": name([1, 2])}
    return name(
        [
            node(f"n{rng.randrange(4)}", gpus=name([0, 4, 8, 8]), unschedulable=rng.random() < 0.1),
            group(
                f"g{rng.randrange(3)}",
                rng.randint(1, 3),
                queue=name(["a", "b", ""]),
                priorityClassName=name(["", "high"]),
                minTaskMember=name([{}, {}, {"t": 1}]),
                subGroupPolicy=name([[], [], [parts | {"minSubGroups": 1}]]),
            ),
            queue(name("ab"), **name([{}, {"capability": {GPU: 8}}, {"parent": "b"}])),
            priority_class("high", name([1, 9])),
            pod(f"p{rng.randrange(24)}", **wants, **member),
            pod(f"p{rng.randrange(24)}", **wants, **member, schedulingGates=[{"name": "g"}]),
            pod(f"p{rng.randrange(24)}", **wants, **member, on="n0")
            | {"status": {"phase": name(["Running", "Succeeded", "Failed"])}},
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
        for job in scene.ledger.jobs.values():
            if job.grouped and rng.random() < 0.5:
                check_counts(job)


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
