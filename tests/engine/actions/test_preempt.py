import random

import pytest

from gangline.engine.actions.removal import Removal
from gangline.engine.ledger import running
from gangline.model.policy import Policy
from tests.support.build import GPU, budget, flatten, gang, node, nodes, pod, priority_class, queue
from tests.support.interpod import app, near, spread, term, zones
from tests.support.scene import START, Scene, evicted, nodes_of, plan

HIGH = {"priority": 10}
CLASSES = [priority_class(f"p{value}", value) for value in (0, 1, 2, 10)]
OWNED_BY_DAEMON_SET = [{"kind": "DaemonSet", "name": "d", "uid": "d", "controller": True}]


def low(name, gpus, on="n0", **options):
    return pod(name, gpus=gpus, on=on, **options)


def with_meta(manifest, **meta):
    return manifest | {"metadata": manifest["metadata"] | meta}


def allowing(count, name="budget", labels=None):
    return budget(name, labels or {"app": "a"}) | {"status": {"disruptionsAllowed": count}}


@pytest.mark.parametrize(
    ("running", "victims"),
    [
        pytest.param([low("a", 4), low("b", 4, priority=1)], ["a"], id="the lowest priority goes"),
        pytest.param(
            [low("a", 1), low("b", 1), low("c", 6)], ["c"], id="no victim that could be spared"
        ),
        pytest.param(
            [low("a", 8), low("b", 4, "n1"), low("c", 4, "n1", **HIGH)],
            ["b"],
            id="the smallest that will do",
        ),
        pytest.param([low("a", 2), low("b", 2), low("c", 4)], ["c"], id="one pod rather than two"),
        pytest.param([low("a", 4, **HIGH), low("b", 4, **HIGH)], [], id="equals are safe"),
        pytest.param(gang("g", 2, gpus=4, on=["n0"] * 2), ["g-0", "g-1"], id="a gang goes whole"),
        pytest.param(
            gang("g", 2, gpus=4, minimum=1, on=["n0"] * 2), ["g-1"], id="or keeps its minimum"
        ),
        pytest.param(
            [*gang("g", 2, gpus=4, on=["n0", "n1"]), low("a", 4, **HIGH), low("b", 4, "n1")],
            ["b"],
            id="a lone pod is cheaper than a gang",
        ),
        pytest.param(
            [low("a", 8, annotations={"volcano.sh/preemptable": "false"})], [], id="not preemptable"
        ),
        pytest.param(
            [low("a", 8, labels={"volcano.sh/preemptable": "maybe"})],
            [],
            id="unclear is not preemptable",
        ),
        pytest.param(
            [low("a", 8, annotations={"volcano.sh/cooldown-time": "10m"})], [], id="cooling down"
        ),
        pytest.param([low("a", 8, namespace="kube-system")], [], id="system pods"),
        pytest.param(
            [with_meta(low("a", 8), ownerReferences=OWNED_BY_DAEMON_SET)], [], id="daemons"
        ),
        pytest.param([low("a", 8, schedulerName="other")], [], id="another scheduler's pods"),
        pytest.param([low("a", 8, group="gone")], ["a"], id="pods whose group is gone"),
        pytest.param(
            [
                *gang("g", 1, gpus=4, minimum=2, on=["n0"]),
                low("g-1", 4, group="g", labels={"volcano.sh/preemptable": "false"}),
            ],
            [],
            id="one protected member protects its gang",
        ),
        pytest.param(
            gang("g", 1, gpus=8, on=["n0"], **HIGH), [], id="urgent pods in a group with no class"
        ),
        pytest.param(
            gang("g", 1, gpus=8, on=["n0"], spec={"priorityClassName": "gone"}),
            [],
            id="a group whose class is missing",
        ),
        pytest.param(
            [low("a", 8), low("b", 0, cpu="1e15", **HIGH)],
            ["a"],
            id="an absurd request beside it",
        ),
        pytest.param([low("a", 8, labels={"app": "a"}), allowing(0)], [], id="a spent budget"),
        pytest.param(
            [low("a", 8), allowing(0) | {"spec": {"selector": {}}}], [], id="a budget for all pods"
        ),
        pytest.param(
            [low("a", 8, labels={"app": "a"}, namespace="other"), allowing(0)],
            ["a"],
            id="a budget of another namespace",
        ),
        pytest.param(
            [
                low("a", 8, labels={"app": "a", "job": "2"}),
                *(allowing(i % 2, f"b{i}", {"app": "a", "job": str(i)}) for i in range(4)),
            ],
            [],
            id="its own among many budgets",
        ),
        pytest.param(
            [low("a", 8, labels={"app": "a"}), allowing(1)], ["a"], id="a budget with room"
        ),
        pytest.param(
            [low("a", 8, labels={"app": "a"}), allowing(1), allowing(1, "second")],
            [],
            id="two budgets",
        ),
        pytest.param(
            [low("a", 8, labels={"app": "a"}), budget("b", {"app": "a"}, minAvailable=1)],
            [],
            id="a budget with no status",
        ),
        pytest.param(
            [*gang("g", 2, gpus=4, on=["n0"] * 2, labels={"app": "a"}), allowing(1)],
            [],
            id="a budget too small for the set",
        ),
        pytest.param(
            [
                *(low(f"a{i}", 2, labels={"app": "a"}) for i in range(4)),
                low("b", 8, "n1", labels={"app": "a"}),
                allowing(1),
            ],
            ["b"],
            id="the set that the budget allows",
        ),
    ],
)
def test_victims_for_four_gpus(running, victims):
    cluster = [node(name) for name in {m.get("spec", {}).get("nodeName") for m in running} if name]
    result = plan(cluster, running, pod("new", gpus=4, **HIGH))
    assert evicted(result) == victims
    assert ("new" in nodes_of(result)) == bool(victims)


@pytest.mark.parametrize(
    ("wants", "policy"),
    [({"preemptionPolicy": "Never"}, Policy()), ({}, Policy(preempt=False))],
)
def test_preemption_can_be_turned_off(wants, policy):
    assert not plan(
        node("n0"), low("a", 8), pod("new", gpus=1, **HIGH, **wants), policy=policy
    ).evictions


def test_a_groups_class_can_forbid_it_to_preempt_and_holds_up_no_other_group():
    classes = priority_class("polite", 10, preemptionPolicy="Never"), priority_class("rude", 10)
    scene = Scene(node("n0"), classes, low("a", 8))
    assert not scene.apply(gang("g", 1, gpus=8, spec={"priorityClassName": "polite"})).run().victims
    scene.apply(gang("h", 1, gpus=8, spec={"priorityClassName": "rude"}))
    assert scene.run().evictions == [("a", "h")]


def test_nothing_is_evicted_when_no_node_can_be_cleared():
    running = [
        low(f"p{n}{i}", 1, f"n{n}", priority=10 * (i < 6)) for n in range(4) for i in range(8)
    ]
    scene = Scene(nodes(4), running, pod("big", gpus=8, **HIGH)).run()
    assert scene.victims == []
    scene.apply(pod("small", gpus=1, **HIGH)).run().reap()
    assert "small" in scene.run().bound
    assert len(scene.victims) == 1


def test_nothing_is_evicted_for_part_of_a_gang():
    running = low("a", 8), low("b", 8, "n1", **HIGH)
    urgent = gang("g", 2, gpus=8, spec={"priorityClassName": "p10"})
    assert not plan(nodes(2), CLASSES, running, urgent).evictions


def test_a_full_queue_does_not_stop_higher_priority_work():
    running = [low(f"a{i}", 4, queue="q") for i in range(2)]
    urgent = pod("new", gpus=4, queue="q", nodeSelector={"kubernetes.io/hostname": "n1"}, **HIGH)
    result = plan(nodes(2), queue("q", capability={GPU: 8}), running, urgent)
    assert (len(result.evictions), nodes_of(result)) == (1, {"new": "n1"})


def test_two_preemptors_do_not_overspend_one_budget():
    running = [low(f"a{i}", 4, labels={"app": "a"}) for i in range(2)]
    urgent = [pod(f"new{i}", gpus=4, **HIGH) for i in range(2)]
    assert len(plan(node("n0"), running, allowing(1), urgent).evictions) == 1


def test_freed_room_is_held_until_the_last_victim_has_gone():
    scene = Scene(node("n0"), low("a", 4), low("b", 4), pod("new", gpus=8, **HIGH)).run()
    assert scene.why("new").startswith("WaitingForVictims")
    scene.delete_pods("a").apply(pod("thief", gpus=4, **HIGH)).run()
    assert scene.bound == {}
    assert scene.delete_pods("b").run().bound == {"new": "n0"}
    assert scene.victims == ["a", "b"]


def test_held_room_survives_a_restart():
    leaving = with_meta(low("a", 4), deletionTimestamp="2026-01-01T00:00:00Z")
    nominated = pod("new", gpus=8, **HIGH) | {"status": {"nominatedNodeName": "n0"}}
    scene = Scene(
        nodes(2),
        leaving,
        low("b", 8, "n1"),
        pod("early", gpus=4, **HIGH, preemptionPolicy="Never"),
        nominated,
    ).run()
    assert (scene.victims, scene.bound) == ([], {"b": "n1"})
    scene.reap()
    assert scene.run().bound == {"b": "n1", "new": "n0"}


def test_a_cooldown_ends():
    cooling = low("a", 8, annotations={"volcano.sh/cooldown-time": "10m"})
    scene = Scene(node("n0"), cooling, pod("new", gpus=1, **HIGH)).run().run(599)
    assert scene.victims == []
    assert scene.engine.next_alarm() <= START + 600
    assert scene.run(1).victims == ["a"]


@pytest.mark.parametrize("leaving", [[], ["new0"]])
def test_a_cooldown_ends_for_alike_jobs_too(leaving):
    cooling = low("a", 8, annotations={"volcano.sh/cooldown-time": "10m"})
    urgent = [pod(f"new{i}", gpus=1, **HIGH) for i in range(3)]
    scene = Scene(node("n0"), cooling, policy=Policy(reservations=0)).apply(urgent).run()
    assert scene.delete_pods(*leaving).run(5).run(594).victims == []
    assert scene.run(1).victims == ["a"]


def test_a_class_that_is_replaced_with_a_higher_value_protects_its_jobs():
    running = gang("g", 1, gpus=8, on=["n0"], spec={"priorityClassName": "c"})
    other = low("other", 1, "n1"), low("pinned", 7, "n1", **HIGH)
    scene = Scene(nodes(2), priority_class("c", 0), running, other, pod("first", gpus=1, **HIGH))
    assert scene.run().victims == ["other"]
    scene.apply(low("cpu", 0, cpu=1)).delete(priority_class("c", 0))
    assert scene.apply(pod("new", gpus=8, **HIGH)).run(10).victims == ["other"]
    assert scene.apply(priority_class("c", 20)).run(10).victims == ["other"]
    assert scene.apply(priority_class("c", 5)).run(10).victims == ["g-0", "other"]


@pytest.mark.parametrize("terms", [spread("g"), near(term("g"))], ids=["spread", "affinity"])
def test_a_large_gang_with_ties_between_its_pods_opens_only_nodes_that_it_can_use(
    terms, monkeypatch
):
    taken, take = [], Removal.take
    monkeypatch.setattr(Removal, "take", lambda self, info: taken.append(info) or take(self, info))
    cluster = zones(a=6, b=6, c=6)
    names = [each["metadata"]["name"] for each in cluster]
    running = [low(f"{n}-{i}", 1, n, priority=-1 - (i < 2)) for n in names for i in range(8)]
    result = plan(cluster, running, gang("g", 12, gpus=1, **app("g"), **terms))
    assert len(result.bindings) == len(result.evictions) == 12
    assert {name[-1] for name in evicted(result)} <= {"0", "1"}
    assert len(taken) <= 40


def test_a_subgroup_goes_whole_and_its_job_lives_on():
    policy = {"name": "s", "matchLabelKeys": ["part"], "subGroupSize": 2, "minSubGroups": 1}
    job = gang("g", 4, gpus=2, minimum=2, on=["n0"] * 4, spec={"subGroupPolicy": [policy]})
    for i, member in enumerate(job[1:]):
        member["metadata"]["labels"] = {"part": str(i // 2)}
    assert evicted(plan(node("n0"), job, pod("new", gpus=1, **HIGH))) == ["g-2", "g-3"]


def random_jobs(rng, count, queues):
    jobs = {}
    for i in range(count):
        size = rng.choice([1, 1, 2, 3])
        spec = {"queue": rng.choice(queues), "priorityClassName": rng.choice(["p0", "p1", "p2"])}
        minimum = rng.choice([size, size, rng.randint(1, size)])
        jobs[f"j{i}"] = gang(
            f"j{i}", size, minimum=minimum, gpus=rng.choice([1, 2, 3, 4, 8]), spec=spec
        )
    return jobs


def fits(scene, gone, gpus, pods):
    free = dict.fromkeys(scene.ledger.nodes.rows, 8)
    for info in scene.ledger.pods.values():
        if info.pod.node and info.pod.name not in gone:
            free[info.pod.node] -= info.pod.shape.requests[GPU]
    return sum(room // gpus for room in free.values()) >= pods


@pytest.mark.parametrize("seed", range(6))
def test_evictions_are_needed_enough_and_minimal(seed):
    rng = random.Random(seed)
    preempted = 0
    for _ in range(40):
        jobs = random_jobs(rng, 10, ["default"])
        scene = Scene(
            nodes(rng.randint(1, 4)), CLASSES, jobs.values(), policy=Policy(preempt=False)
        ).run()
        scene.delete_pods(*(e.pod.name for e in scene.ledger.pods.values() if not e.pod.node))
        scene.engine.configure(Policy())
        before = scene.bound
        pods, gpus = rng.randint(1, 3), rng.choice([2, 4, 6, 8])
        scene.apply(gang("new", pods, gpus=gpus, spec={"priorityClassName": "p2"}))
        lower = {name for name in before if scene.info(name).job.priority < 2}
        already, possible = fits(scene, set(), gpus, pods), fits(scene, lower, gpus, pods)
        victims = set(scene.run().victims)
        assert bool(victims) == (possible and not already)
        assert victims <= lower
        for name, (manifest, *_) in jobs.items() if victims else ():
            members = {member for member in before if member.startswith(f"{name}-")}
            taken = members & victims
            left = len(members - taken)
            assert left == 0 or left >= manifest["spec"]["minMember"]
            for spared in [{member} for member in taken] if left else [taken] if taken else []:
                assert not fits(scene, victims - spared, gpus, pods), (spared, victims)
        scene.reap()
        assert scene.run().running.get("new", 0) == (pods if possible else 0)
        preempted += bool(victims)
    assert preempted > 5


@pytest.mark.parametrize("seed", range(6))
def test_with_victims_recreated_at_once_the_cluster_settles(seed):
    rng = random.Random(seed)
    for _ in range(12):
        queues = [
            queue(
                name,
                weight=rng.randint(1, 3),
                **rng.choice(
                    [
                        {},
                        {},
                        {"deserved": {GPU: rng.randint(0, 12)}},
                        {"capability": {GPU: rng.randint(4, 16)}},
                    ]
                ),
            )
            for name in "abc"
        ]
        jobs = random_jobs(rng, 14, "abc")
        manifests = {m["metadata"]["name"]: m for m in flatten(jobs.values())}
        scene = Scene(nodes(3), CLASSES, queues)
        for job in [*jobs.values(), *[[]] * 25]:
            before = len(scene.evictions)
            scene.apply(job).run(40)
            helped = {name for _, name in scene.evictions[before:]}
            gone = scene.reap()
            scene.run()
            assert all(
                name in scene.running or scene.info(f"{name}-0").nominated for name in helped
            )
            scene.apply([manifests[name] for name in gone])
        settled = len(scene.evictions)
        assert len(scene.run(400).run(400).evictions) == settled == before


def test_preemptors_are_not_woken_by_each_others_victims():
    scene = Scene(nodes(4), [low(f"old-{i}", 1, f"n{i // 8}") for i in range(32)])
    for i in range(32):
        scene.apply(pod(f"new-{i}", gpus=1, **HIGH)).run()
    for victim, _ in list(scene.evictions):
        scene.delete_pods(victim).run()
    assert (scene.running, scene.decisions) == ({"new": 32}, 2 * 32)


def test_a_preemptor_whose_victim_is_stuck_takes_other_room():
    scene = Scene(nodes(2), low("a", 8), low("b", 8, "n1", priority=1), pod("new", gpus=8, **HIGH))
    assert scene.run().victims == ["a"]
    assert scene.delete_pods("b").run().bound == {"new": "n1"}


def test_reading_the_running_pods_ahead_changes_no_victim(monkeypatch):
    monkeypatch.setattr(running, "_BACKLOG", 3)
    monkeypatch.setattr(running, "_BATCH", 4)
    old = [low(f"old-{i}", 1, f"n{i // 8}", priority=int(i != 13)) for i in range(16)]
    scene = Scene(nodes(2), old, low("gone", 0))
    assert sum(1 for _ in iter(scene.engine.read_ahead, False)) == 7
    scene.delete_pods("gone").apply(pod("new", gpus=1, **HIGH))
    assert scene.run().victims == ["old-13"]
