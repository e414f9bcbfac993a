"""Plugins spend from the decision's budget, and survive its end. These tests count work."""

import random

import numpy as np
import pytest

from gangline.engine import Limits
from gangline.engine.actions.attempt import Attempt
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.removal import Removal
from gangline.engine.actions.victim_search import VictimSearch
from gangline.engine.background.dispatch import Dispatcher
from gangline.engine.placement.placer import Placer
from gangline.engine.plugins.dra.cel import selector
from gangline.engine.plugins.gpushare.fill import fill_cards
from gangline.engine.plugins.gpushare.index import CardIndex
from gangline.engine.work import MILLISECOND, Budget, Cycle, OutOfWorkError
from gangline.model.policy import Policy
from gangline.model.reasons import Reason, Refusal
from tests.support import cards, dra, hard_jobs
from tests.support.build import gang, group, node, nodes, pod
from tests.support.interpod import HOST, ZONE, apart, app, near, spread, term
from tests.support.scene import Scene

SHORT = Limits(turn=2 * MILLISECOND, brief=2 * MILLISECOND, slice=2 * MILLISECOND)


def answers(scene, hard):
    """This gives what the ledger holds, and all that the checks say of the job's pods."""
    ledger, found = scene.ledger, []
    job = scene.info(f"{hard.name}-0").job
    for lookahead in (False, True):
        for info in {info.pod.shape: info for info in job.pods.values()}.values():
            placer = Placer(ledger, Cycle(scene.now, lookahead=lookahead), info)
            rows = np.flatnonzero(ledger.nodes.present)
            vectors = placer.room(), placer.ceiling(), placer.open(info), placer.best_first(rows)
            found.append([vector.tolist() for vector in vectors])
            slots = [placer.slots(row) for row in rows.tolist()]
            assert slots == (placer.room() * placer.open(info))[rows].tolist()
    for shared in ledger.plugin(CardIndex).occupancy.at.values():
        assert shared.fills == fill_cards(shared.registered.cards, shared.holdings, {})[0]
    return found, {uid: info.booking for uid, info in ledger.pods.items()}


@pytest.mark.parametrize("seed", range(10))
def test_decisions_that_run_out_at_random_points_leave_no_trace(seed, monkeypatch):
    rng, aborted = random.Random(seed), []
    kind = list(hard_jobs.KINDS)[seed % len(hard_jobs.KINDS)]
    hard = hard_jobs.job(seed, nodes=30, kind=kind, outlook="preempt")

    def abort_many_times(dispatcher, turn, now):
        limit = 100
        while limit < 20 * MILLISECOND:
            cycle = Cycle(now, Budget(scene.ledger.meter, limit, final=False))
            try:
                with scene.ledger.trial():
                    Attempt(dispatcher._state, cycle, turn).run()
            except OutOfWorkError:
                aborted.append(limit)
            limit *= rng.uniform(1, 1.6)
        return Decision(turn.job, refusal=Refusal(Reason.NOT_FOUND, "ran out"))

    policy = Policy(topology_labels=hard_jobs.TIERS)
    scene, fresh = (Scene(hard_jobs.cluster(30), policy=policy).run() for _ in range(2))
    monkeypatch.setattr(Dispatcher, "decide", abort_many_times)
    scene.apply(hard.manifests).run(2)
    fresh.apply(hard.manifests).now += 2
    assert len(aborted) > 5
    assert answers(scene, hard) == answers(fresh, hard)


def devices(count):
    def eight(name):
        return [dra.device(f"d{i}", {"uuid": f"{name}-{i}"}) for i in range(8)]

    slices = [dra.device_slice(f"n{i}", eight(f"n{i}")) for i in range(count)]
    return [nodes(count, gpus=0), slices, dra.device_class()]


def loops(size, salt=0):
    body = f"quantity('1Gi').sign() > -{salt} && {dra.attribute('uuid')} != ''"
    return f"lists.range({size}).all(a, {body})"


def claiming(*selectors):
    return [dra.claim("c", dra.ask(*selectors)), pod("p", **dra.using("c"))]


def ruling_out(count):
    rules = [{"key": HOST, "operator": "NotIn", "values": [f"x{i}"]} for i in range(count)]
    required = {"nodeSelectorTerms": [{"matchExpressions": rules}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def crowd(count):
    return [nodes(50), [pod(f"old-{i}", on=f"n{i % 49}", **app("web")) for i in range(count)]]


HEAVY = {
    "a dear selector on many devices": lambda: (devices(20), claiming(loops(20))),
    "a term that selects many pods": lambda: (crowd(4000), pod("p", **apart(term("web", HOST)))),
    "many terms": lambda: (
        nodes(50),
        pod("p", **apart(*(term(f"a{i}", HOST) for i in range(200)))),
    ),
    "many node requirements": lambda: (nodes(50), pod("p", affinity=ruling_out(500))),
    "many shared cards": lambda: (
        [cards.node(f"n{i}", 8) for i in range(200)],
        cards.pod("p", memory=1024),
    ),
}


@pytest.mark.parametrize("case", HEAVY)
def test_a_heavy_pod_starts_after_several_short_steps(case):
    cluster, heavy = HEAVY[case]()
    scene = Scene(cluster, limits=SHORT).run().apply(heavy)
    steps = []
    while "p" not in scene.bound and len(steps) < 500:
        before = scene.engine.work
        if not scene.step():
            scene.now += 0.1
        steps.append(scene.engine.work - before)
    assert "p" in scene.bound
    *searched, _confirmed = [work for work in steps if work > MILLISECOND]
    assert len(searched) > 1
    assert max(searched) < 4 * SHORT.turn


@pytest.mark.parametrize(
    ("selectors", "problem"),
    [
        ([loops(900, salt) for salt in range(32)], "pass the cost limit of 20,000 for one device"),
        ([f"{[salt] * 3000}.size() > 0" for salt in range(3)], "are too large together"),
    ],
)
def test_selectors_beyond_a_limit_are_refused_without_a_look_at_every_device(selectors, problem):
    scene = Scene(devices(50), claiming(*selectors)).run()
    assert scene.why("p").startswith("Invalid")
    assert problem in scene.why("p")
    assert scene.engine.work < 150 * MILLISECOND  # compiling included


def test_a_gang_with_many_distinct_claims_has_them_compiled_a_few_at_a_time():
    def long(salt):
        return f"{[salt] * 100}.size() > 0"

    claims = [dra.claim(f"c{i}", dra.ask(long(i))) for i in range(16)]
    pods = [pod(f"g-{i}", group="g", **dra.using(f"c{i}", f"c{i + 8}")) for i in range(8)]
    scene = Scene(devices(2), limits=SHORT).run().apply(claims, group("g", 8), pods)
    selector.cache_clear()
    compiled = [0]
    while not scene.bound and len(compiled) < 500:
        scene.now += 0.1
        scene.step()
        compiled.append(selector.cache_info().misses)
    assert (len(scene.bound), max(np.diff(compiled))) == (8, 3)


def test_work_does_not_depend_on_what_the_process_has_evaluated_before():
    selector.cache_clear()
    first, second = (Scene(devices(3), claiming(loops(7))).run() for _ in range(2))
    assert "p" in first.bound
    assert first.engine.work == second.engine.work


def test_other_pods_selectors_show_in_the_work_of_a_booking():
    def work(selectors):
        wide = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}
        others = [
            pod(
                f"o{i}",
                on="far",
                **apart(
                    {"topologyKey": HOST, "labelSelector": wide, "namespaces": ["default", f"x{i}"]}
                ),
            )
            for i in range(selectors)
        ]
        scene = Scene(node("n"), node("far"), others).run()
        before = scene.engine.work
        assert scene.apply(pod("p", **app("web"))).run().bound["p"] == "n"
        return scene.engine.work - before

    assert work(300) > work(1) + 3000


def shunning(*selectors):
    terms = [{"topologyKey": HOST, "labelSelector": {"matchExpressions": [s]}} for s in selectors]
    return apart(*terms)


def all_but(value):
    return {"key": "app", "operator": "NotIn", "values": [value]}


def test_a_gang_whose_pods_each_select_all_the_others_is_not_matched_in_one_step():
    pods = [pod(f"g-{i}", group="g", **shunning(all_but(f"v{i}"))) for i in range(150)]
    scene = Scene(nodes(1), group("g", 150), pods, limits=SHORT)
    scene.step()
    assert scene.engine.searching
    assert scene.engine.work < 4 * SHORT.turn


def test_pods_that_very_many_queries_may_match_are_still_told_apart():
    picky = [{"key": "app", "operator": "NotIn", "values": ["friend", f"v{i}"]} for i in range(20)]
    host = pod("host", on="n", **shunning(*picky))
    guests = [pod(name, **app(name)) for name in ("enemy", "friend", "stranger")]
    scene = Scene(node("n", labels={HOST: "n"}), host, guests).run()
    assert set(scene.bound) == {"host", "friend"}


def test_the_first_subgroup_picks_a_domain_that_holds_those_that_follow_it(monkeypatch):
    def open_nodes(*_):
        raise AssertionError("going pod by pod should have been enough")

    monkeypatch.setattr(VictimSearch, "_remove_more", open_nodes)
    zones = "aabbbbbb"
    cluster = [node(f"n{i}", labels={ZONE: zone}) for i, zone in enumerate(zones)]
    old = [pod(f"old-{i}", gpus=8, on=f"n{i}", priority=-1 - (i < 2)) for i in range(8)]
    policy = {"name": "part", "matchLabelKeys": ["part"], "subGroupSize": 1}
    pods = [
        pod(f"g-{i}", group="g", gpus=4, **app("g", part=str(i)), **near(term("g")))
        for i in range(10)
    ]
    scene = Scene(cluster, old, group("g", 10, subGroupPolicy=[policy]), pods).run()
    assert len(scene.victims) == 5
    assert not {"old-0", "old-1"} & set(scene.victims)


@pytest.mark.parametrize(("pods", "searched"), [(4, True), (5, False)])
def test_no_victim_is_tried_where_spread_cannot_allow_enough_pods(pods, searched, monkeypatch):
    taken, take = [], Removal.take
    monkeypatch.setattr(Removal, "take", lambda *given: taken.append(1) or take(*given))
    cluster = [node(f"n{i}", gpus=8 * (i > 0), labels={HOST: f"n{i}"}) for i in range(5)]
    old = [pod(f"old-{i}", gpus=8, on=f"n{i}", priority=-1) for i in range(1, 5)]
    scene = Scene(cluster, old, gang("g", pods, gpus=1, **app("g"), **spread("g", HOST))).run()
    assert (bool(taken), len(scene.victims)) == (searched, 4 * searched)
