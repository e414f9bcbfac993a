"""Whatever is kept from one job to the next, each is decided as if it were the first."""

import random
from collections import Counter

import pytest
from msgspec.structs import astuple

from gangline.engine.actions import batch
from gangline.engine.actions.victim_search import VictimSearch
from gangline.engine.ledger.by_node import ByNode
from gangline.engine.ledger.running import RunningPods
from gangline.engine.placement.rooms import Rooms
from gangline.model.node_load import LoadRules, Overloaded
from gangline.model.policy import Policy
from tests.support.build import GPU, budget, gang, node, nodes, pod, queue
from tests.support.scene import START, Scene

MODEL = "nvidia.com/gpu.product"


def some_queue(rng, name, total):
    some = {GPU: rng.randrange(1, total)}
    specs = [{}, {"weight": 3}, {"deserved": some}, {"capability": some}]
    return queue(name, **rng.choice([*specs, {"guarantee": {"resource": some}}]))


def running(rng, name, gpus):
    """These pods fill most of a node. Some are in gangs, or have a veto or a known end."""
    sizes = rng.choice([[1], [1], [2], [1, 1, 2, 4]])
    while gpus >= (size := rng.choice(sizes)):
        options = {"gpus": size, "cpu": rng.choice([1, 1, 1, 6]), "priority": -rng.randrange(2)}
        home, wish = rng.choice("aab"), rng.random()
        if wish < 0.1 and gpus >= 2 * size:
            least, gpus = rng.choice([1, 2]), gpus - size
            spec, on = {"queue": home}, [name, name]
            yield gang(f"{name}-{gpus}", 2, minimum=least, on=on, spec=spec, **options)
        else:
            rare = [
                {"annotations": {"volcano.sh/preemptable": "false"}},
                {"annotations": {"volcano.sh/cooldown-time": "130s"}},
                {"labels": {"app": "budgeted"}},
                {"activeDeadlineSeconds": 400},
            ]
            more = rng.choice(rare) if wish < 0.25 else {}
            yield pod(f"{name}-{gpus}", on=name, queue=home, **options, **more)
        gpus -= size


def waiting(rng):
    for run in range(rng.randrange(1, 4)):
        options = {"gpus": rng.choice([1, 1, 1, 2, 4]), "cpu": rng.choice([1, 1, 8])}
        options |= rng.choice([{}, {}, {"nodeSelector": {MODEL: "A"}}])
        home, grouped, options["priority"] = rng.choice("abc"), rng.random() < 0.3, rng.randrange(2)
        for name in (f"w{run}-{i:02}" for i in range(rng.randrange(4, 16))):
            lone = pod(name, queue=home, **options)
            yield gang(name, 1, spec={"queue": home}, **options) if grouped else lone


def decisions(seed):
    rng = random.Random(seed)
    sizes = {f"n{i}": rng.choice([4, 8]) for i in range(rng.randrange(3, 8))}
    scene = Scene(
        [
            node(name, gpus=n, cpu=24, labels={MODEL: rng.choice("AAB")})
            for name, n in sizes.items()
        ],
        [some_queue(rng, name, sum(sizes.values())) for name in "abc"],
        [list(running(rng, name, n - (rng.random() < 0.2))) for name, n in sizes.items()],
        budget("few", {"app": "budgeted"}) | {"status": {"disruptionsAllowed": 1}},
        policy=Policy(reservations=rng.choice([0, 1])),
    )
    for info in list(scene.ledger.pods.values()):
        scene.update(info, started=START - rng.choice([1, 1, 60, 120]))
    scene.apply(list(waiting(rng)))
    made, late, echoes = [], [], rng.random() < 0.5
    while len(made) < 150 and ((decision := scene.engine.decide(scene.now)) or late):
        if decision:
            job, refusal = decision.job, decision.refusal
            booked = [(e.pod.name, scene.ledger.node_of(e)) for e in job.pods.values()]
            victims = {info.pod.name: why for info, why in decision.victims.items()}
            made.append((booked, victims, refusal and (refusal.reason, refusal.message)))
            late.append(decision)
        if echoes or not decision or rng.random() < 0.2:
            while late:
                scene.carry_out(late.pop())
            disturb(rng, scene)
    return made


def disturb(rng, scene):
    wish, bound = rng.random(), sorted(scene.bound)
    if wish < 0.05:
        scene.reap()
    elif wish < 0.08 and bound:
        scene.delete_pods(rng.choice(bound))
    elif wish < 0.16 and bound:
        leaving = {e.pod.node for e in scene.ledger.pods.values() if e.pod.terminating}
        beside = [name for name in bound if scene.bound[name] in leaving]
        scene.update(scene.info(rng.choice(beside or bound)), started=scene.now)
    elif wish < 0.18:
        scene.apply(some_queue(rng, rng.choice("abc"), 24))
    elif wish < 0.35:
        scene.now += rng.choice([1, 1, 20])


def count(monkeypatch, calls, owner, name):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.update([name]) or real(*a))


def audit_estimates(monkeypatch):
    """Every plan is proven, so wrong estimates seldom change a decision. This compares them."""
    real = VictimSearch.find_again

    def estimates(search):
        level, offers = search._first_try
        ((placer, offer),) = offers.items()
        useful = offer.room > placer.room()
        return level, useful.tolist(), [each[useful].tolist() for each in astuple(offer)]

    def find_again(search):
        fresh = VictimSearch(search._gang, search._candidates)
        if plan := real(search):
            assert fresh.find()
            assert estimates(search) == estimates(fresh)
        return plan

    monkeypatch.setattr(VictimSearch, "find_again", find_again)


def keep_nothing(monkeypatch):
    monkeypatch.setattr(batch.Batch, "_is_lone", lambda *_: False)
    monkeypatch.setattr(Rooms, "of", Rooms)
    monkeypatch.setattr(RunningPods, "by_node", lambda self, _: ByNode(self, self._ledger))


@pytest.mark.parametrize("first", [0, 20])
def test_batching_changes_no_decision(first, monkeypatch):
    seeds, calls = range(first, first + 20), Counter()
    audit_estimates(monkeypatch)
    count(monkeypatch, calls, VictimSearch, "find_again")
    batched = [decisions(seed) for seed in seeds]
    assert calls.pop("find_again") > 5
    keep_nothing(monkeypatch)
    for seed, expected in zip(seeds, batched, strict=True):
        assert decisions(seed) == expected, f"seed {seed}"
    assert not calls


@pytest.mark.parametrize("home", ["a", "b"], ids=["preempt", "reclaim"])
def test_a_run_of_equivalent_jobs_makes_one_search_for_victims(home, monkeypatch):
    old = [pod(f"old-{i}", gpus=1, on=f"n{i // 8}", queue="a", priority=-1) for i in range(80)]
    new = [pod(f"new-{i}", gpus=1, queue=home) for i in range(30)]
    calls = Counter()
    count(monkeypatch, calls, VictimSearch, "find")
    queues = [queue(name, deserved={GPU: 40}) for name in "ab"]
    scene = Scene(nodes(10), queues, old, new).run()
    assert (len(scene.victims), calls["find"]) == (30, 1)


def test_no_job_of_a_run_reclaims_room_that_more_urgent_work_of_its_queue_would_take():
    sizes = {"small": 1, "large-0": 2, "large-1": 2, "large-2": 2, "large-3": 2}
    old = [[node(name, gpus=n), pod(name, gpus=n, on=name, queue="a")] for name, n in sizes.items()]
    urgent = pod("urgent", gpus=2, queue="b", priority=5, preemptionPolicy="Never")
    new = [pod(f"new-{i}", gpus=1, queue="b") for i in range(2)]
    assert Scene(queue("a"), queue("b"), old, urgent, new).run().victims == ["small"]


def test_a_run_keeps_away_from_a_gang_that_was_booked_in_its_midst():
    term = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "zone"}
    shy = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    scene = Scene(
        [node(name, gpus=n, labels={"zone": name}) for name, n in (("n0", 1), ("n1", 8))],
        [pod(f"web-{i}", gpus=1, labels={"app": "web"}, priority=2 - 2 * i) for i in range(2)],
        gang("shy", 2, gpus=2, affinity=shy, priority=1),
    )
    # No Binding is seen to land meanwhile.
    decisions = list(iter(lambda: scene.engine.decide(scene.now), None))
    placed = [(e.pod.name, scene.ledger.node_of(e)) for each in decisions for e in each.placed]
    assert placed == [("web-0", "n0"), ("shy-0", "n1"), ("shy-1", "n1")]


def test_an_overloaded_node_is_open_only_to_the_job_that_is_nominated_for_it():
    first, second = (pod(f"p-{i}", gpus=1) for i in range(2))
    first["status"] = {"nominatedNodeName": "n0"}
    scene = Scene(nodes(1), first, second, policy=Policy(node_load=LoadRules()))
    scene.engine.put(Overloaded(by_resource={"cpu": frozenset({"n0"})}), "")
    assert list(scene.run().bound) == ["p-0"]


def test_a_run_sees_a_pod_beside_its_victims_give_up_its_veto():
    veto = {"volcano.sh/preemptable": "false"}
    old = [pod(f"old-{i}", gpus=2, on="n0", priority=-1) for i in range(3)]
    least = pod("least", gpus=2, on="n0", priority=-2, annotations=veto)
    scene = Scene(nodes(1), old, least, [pod(f"new-{i}", gpus=2) for i in range(2)])
    assert scene.step().victims
    scene.update(scene.info("least"), evictable=True)
    assert [info.pod.name for info in scene.step().victims] == ["least"]
