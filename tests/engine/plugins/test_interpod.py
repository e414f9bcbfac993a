"""Affinity and spread in gangs and over time. tests/cluster compares single verdicts."""

import random
from collections import Counter

import pytest

from gangline.engine.placement.placer import Placer
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.plugins.interpod.domains import domains_of
from gangline.engine.plugins.interpod.index import ANY, AffinityIndex
from gangline.engine.work import Budget, Cycle
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from tests.support.build import gang, group, node, pod, priority_class
from tests.support.interpod import HOST, ZONE, apart, app, near, spread, term, zones
from tests.support.scene import Scene

SOFT = {"whenUnsatisfiable": "ScheduleAnyway"}


def by_zone(scene, prefix):
    return dict(Counter(on[0] for name, on in scene.bound.items() if name.startswith(prefix)))


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def nominated(name, on, **options):
    return pod(name, schedulerName="other", **options) | {"status": {"nominatedNodeName": on}}


def terminating(manifest):
    meta = manifest["metadata"] | {"deletionTimestamp": "2026-01-01T00:00:00Z"}
    return manifest | {"metadata": meta}


@pytest.mark.parametrize(
    ("size", "terms", "expected"),
    [
        pytest.param(6, apart(term("g", HOST)), {"a": 1, "b": 2, "c": 3}, id="one on each host"),
        pytest.param(7, apart(term("g", HOST)), {}, id="one more than the hosts"),
        pytest.param(3, apart(term("g")), {"a": 1, "b": 1, "c": 1}, id="one in each zone"),
        pytest.param(4, apart(term("g")), {}, id="one more than the zones"),
        pytest.param(6, near(term("g")), {"c": 6}, id="the first zones are too small"),
        pytest.param(7, near(term("g")), {}, id="every zone is too small"),
        pytest.param(8, spread("g"), {"a": 2, "b": 3, "c": 3}, id="spread within the skew"),
        pytest.param(9, spread("g"), {}, id="the smallest zone caps the others"),
        pytest.param(4, spread("g", minDomains=4), {}, id="too few domains"),
        pytest.param(6, spread("g", **SOFT), {"a": 2, "b": 2, "c": 2}, id="soft spread is even"),
        pytest.param(12, spread("g", **SOFT), {"a": 2, "b": 4, "c": 6}, id="soft spread yields"),
        pytest.param(3, apart(term("g"), weight=1), {"a": 1, "b": 1, "c": 1}, id="rather apart"),
    ],
)
def test_terms_hold_among_the_members_of_a_gang(size, terms, expected):
    scene = Scene(zones(a=1, b=2, c=3), gang("g", size, gpus=4, **app("g"), **terms)).run()
    assert by_zone(scene, "g") == expected
    assert expected or not scene.why("g-0").startswith("PlacementNotFound")


@pytest.mark.parametrize("workers", [3, 100])
def test_workers_follow_a_launcher_to_a_zone_that_holds_them(workers):
    members = [pod(f"g-{i}", group="g", gpus=8, **near(term("lead"))) for i in range(workers)]
    launcher = pod("g-launcher", group="g", cpu=1, **app("lead"))
    scene = Scene(zones(a=workers - 1, b=workers), group("g", workers + 1), members, launcher)
    assert by_zone(scene.run(), "g") == {"b": workers + 1}


def test_a_launcher_moves_when_its_zone_only_seemed_to_hold_the_workers():
    terms = {"affinity": near(term("lead"))["affinity"] | apart(term("w", HOST))["affinity"]}
    members = [pod(f"g-{i}", group="g", **app("w"), **terms) for i in range(70)]
    launcher = pod("g-launcher", group="g", **app("lead"))
    scene = Scene(zones(a=3, b=70), group("g", 71), members, launcher)
    assert by_zone(scene.run(), "g") == {"b": 71}


def test_a_chain_of_members_is_placed_from_its_head():
    links = [
        pod(f"g-{i}", group="g", **app(f"l{i}"), **(near(term(f"l{i + 1}")) if i < 5 else {}))
        for i in range(6)
    ]
    assert by_zone(Scene(zones(a=1, b=1), group("g", 6), links).run(), "g") == {"a": 6}


@pytest.mark.parametrize("launcher_gpus", [1, 8])
def test_a_members_anti_affinity_keeps_off_members_with_no_terms(launcher_gpus):
    launcher = pod("lead", group="g", gpus=launcher_gpus, **apart(term("w")))
    workers = [pod(f"w-{i}", group="g", gpus=1, **app("w")) for i in range(2)]
    scene = Scene(zones(a=2, b=2), group("g", 3), workers, launcher).run()
    assert len(scene.bound) == 3
    assert scene.bound["lead"][0] not in by_zone(scene, "w")


def test_pods_that_differ_by_an_index_label_are_of_one_kind():
    terms = apart(term("g", HOST)) | spread("g", matchLabelKeys=["run"])
    pods = [pod(f"g-{i}", group="g", **app("g", run="1", i=str(i)), **terms) for i in range(5)]
    scene = Scene(zones(a=5), group("g", 5), pods)
    job = scene.info("g-0").job
    kinds = ready_pods(scene.ledger, job, job.waiting(), scene.now).kinds
    assert (len(kinds), len(set(kinds.values()))) == (5, 1)


@pytest.mark.parametrize(
    ("other", "terms", "on"),
    [
        pytest.param(pod("x", on="b0", **app("x")), near(term("x"), weight=1), "b0", id="drawn"),
        pytest.param(pod("x", on="a0", **app("x")), apart(term("x"), weight=1), "b0", id="shy"),
        pytest.param(pod("x", on="a0", **apart(term("p"), weight=1)), {}, "b0", id="unwelcome"),
        pytest.param(pod("x", on="b0", **near(term("p"), weight=1)), {}, "b0", id="welcome"),
        pytest.param(nominated("x", "a0", **app("x")), apart(term("x")), "b0", id="promise repels"),
        pytest.param(
            nominated("x", "a0", **app("x")), near(term("x")), None, id="promise is no pod"
        ),
        pytest.param(nominated("x", "a0", **app("p")), spread("p"), "b0", id="promise fills"),
        pytest.param(
            [pod("x", on="a0", **app("p")), nominated("y", "b0", **app("p"))],
            spread("p"),
            None,
            id="promise does not raise the minimum",
        ),
        pytest.param(
            terminating(pod("x", on="a0", **app("x"))), apart(term("x")), "b0", id="leaver repels"
        ),
        pytest.param(
            terminating(pod("x", on="a0", **app("p"))), spread("p"), "a0", id="leaver is not spread"
        ),
    ],
)
def test_where_other_pods_send_a_pod(other, terms, on):
    scene = Scene(zones(a=1, b=1), other, pod("p", **app("p"), **terms)).run()
    assert scene.bound.get("p") == on


@pytest.mark.parametrize(("team", "on"), [("t", "a0"), ("u", "b0")])
def test_a_namespace_selector_may_exclude_namespaces(team, on):
    others = {"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["t"]}]}
    pods = pod("x", on="a0", **app("x")), pod("p", **apart(term("x", namespaceSelector=others)))
    assert Scene(zones(a=1, b=1), namespace("default", team=team), pods).run().bound["p"] == on


def test_a_weight_of_zero_turns_a_preference_off():
    pods = pod("x", on="b0", **app("x")), pod("p", **near(term("x"), weight=100))
    scene = Scene(zones(a=1, b=1), pods, policy=Policy(pod_affinity_weight=0)).run()
    assert scene.bound["p"] == "a0"


@pytest.mark.parametrize(
    ("other", "terms", "why"),
    [
        (
            app("x"),
            apart(term("x")),
            "PodAntiAffinity: no node fits: 2 nodes near a pod that its anti-affinity avoids "
            f"(app=x), like default/x in {ZONE}=a",
        ),
        (
            apart(term("p")),
            {},
            "PodAntiAffinity: no node fits: 2 nodes near a pod whose anti-affinity avoids it "
            f"(app=p), like default/x in {ZONE}=a",
        ),
        (
            {},
            near(term("y")),
            f"PodAffinity: no node fits: 2 nodes in a {ZONE} with no pod that its pod affinity "
            "needs (app=y)",
        ),
        (
            app("p"),
            spread("p", minDomains=2),
            f"would pass maxSkew 1 (minDomains is 2, and {ZONE} has 1 domain)",
        ),
        (
            app("p"),
            spread("p", HOST, nodeAffinityPolicy="Ignore") | {"nodeSelector": {HOST: "a0"}},
            f"spread of app=p would pass maxSkew 1 ({HOST}=a1 has 0 such pods)",
        ),
        (
            {},
            spread("p", "rack"),
            "2 nodes without the label rack, which its topology spread needs",
        ),
    ],
)
def test_a_reason_names_the_rule_and_what_is_at_fault(other, terms, why):
    scene = Scene(zones(a=2), pod("x", on="a0", **other), pod("p", **app("p"), **terms)).run()
    assert scene.why("p").endswith(why)


def test_a_gang_with_too_few_hosts_is_told_of_its_anti_affinity():
    scene = Scene(zones(a=2), gang("g", 3, **app("g"), **apart(term("g", HOST)))).run()
    assert scene.why("g-0").endswith(f"its anti-affinity allows one in each {HOST}")


@pytest.mark.parametrize(
    ("low", "terms", "victims"),
    [
        pytest.param(app("x"), apart(term("x")), ["x"], id="a pod that it avoids, from afar"),
        pytest.param(apart(term("p")), {}, ["x"], id="a pod that avoids it"),
        pytest.param(
            app("p"),
            spread("p", minDomains=2, nodeAffinityPolicy="Ignore"),
            ["x"],
            id="a pod that skews its zone",
        ),
        pytest.param(app("x"), near(term("y")), [], id="nobody, for a pod that is missing"),
    ],
)
def test_preemption_evicts_only_who_is_in_the_way(low, terms, victims):
    running = [pod("x", on="a0", **low), *(pod(f"idle-{i}", on=f"a{i}") for i in range(2))]
    urgent = pod("p", priority=9, nodeSelector={HOST: "a1"}, **app("p"), **terms)
    scene = Scene(zones(a=2), running, urgent).run()
    assert scene.victims == victims
    scene.reap()
    assert ("p" in scene.run(5).bound) == bool(victims)
    assert scene.victims == victims


def test_preemption_spares_the_pod_that_the_preemptor_needs():
    running = [pod("needed", on="a0", gpus=8, **app("x")), pod("other", on="a1", gpus=8)]
    far = pod("far", on="b0", gpus=8, priority=-1)
    scene = Scene(zones(a=2, b=1), running, far, pod("p", gpus=8, priority=9, **near(term("x"))))
    assert scene.run().victims == ["other"]
    scene.reap()
    assert scene.run().bound["p"] == "a1"


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (spread("g"), {"a": 2, "b": 2}),
        (near(term("g")), {"b": 4}),
        (apart(term("g", HOST)), None),
    ],
)
def test_a_gang_that_preempts_keeps_its_terms(terms, expected):
    hosts = zones(a=3, b=5)
    full = [pod(f"low-{i}", on=n["metadata"]["name"], gpus=8) for i, n in enumerate(hosts)]
    gpus = 8 if expected else 1
    members = gang("g", 4, gpus=gpus, spec={"priorityClassName": "high"}, **app("g"), **terms)
    scene = Scene(hosts, priority_class("high", 9), full, members).run()
    assert len(scene.reap()) == 4
    scene.run(5)
    assert len({on for name, on in scene.bound.items() if name[0] == "g"}) == 4
    assert len(scene.victims) == 4
    assert expected in (None, by_zone(scene, "g"))


def test_victims_are_chosen_again_when_the_bounds_promised_too_much():
    # Room for one launcher and one worker says nothing of whether it is in one zone.
    ranks = {"a0": 0, "b0": 1, "b1": 2, "a1": 3}
    full = [pod(f"low-{on}", on=on, gpus=8, priority=rank) for on, rank in ranks.items()]
    members = [
        group("g", 2, priorityClassName="high"),
        pod("g-0", group="g", gpus=8, **app("lead")),
        pod("g-1", group="g", gpus=8, **near(term("lead"))),
    ]
    scene = Scene(zones(a=2, b=2), priority_class("high", 9), full, members).run()
    assert scene.reap() == ["low-b0", "low-b1"]
    assert by_zone(scene.run(5), "g") == {"b": 2}


ONLY_A = {"nodeSelector": {ZONE: "a"}}
SKEWED = spread("x", nodeAffinityPolicy="Ignore") | ONLY_A | app("x")
IN_TEAM = term("x", namespaceSelector={"matchLabels": {"team": "t"}})


@pytest.mark.parametrize(
    ("terms", "cure"),
    [
        pytest.param(apart(term("x")) | ONLY_A, pod("x", on="a0"), id="a label goes"),
        pytest.param(apart(term("x", HOST)) | ONLY_A, pod("x", on="a0"), id="the same by host"),
        pytest.param(SKEWED, node("b0"), id="the empty zone goes"),
        pytest.param(near(term("y")), pod("y", on="b0", **app("y")), id="the needed pod comes"),
        pytest.param(near(IN_TEAM), namespace("default", team="t"), id="a namespace is labelled"),
        pytest.param(SKEWED, pod("y", on="b0", **app("x")), id="the minimum rises"),
        pytest.param(SKEWED, terminating(pod("x", on="a0", **app("x"))), id="a pod is deleted"),
    ],
)
def test_a_parked_pod_wakes_on_what_helps_and_not_on_other_pods(terms, cure):
    running = pod("x", on="a0", **app("x"))
    scene = Scene(zones(a=1, b=1), namespace("default"), running, pod("p", **terms)).run()
    assert (scene.decisions, "p" in scene.bound) == (1, False)
    scene.apply(pod("stranger", on="a0", **app("z"))).run(2)
    scene.apply(pod("stranger", on="a0", **app("zz")), namespace("other", team="t")).run(2)
    assert scene.decisions == 1
    assert "p" in scene.apply(cure).run().bound


def most_one_by_one(scene, placer, infos, seen):
    """How many of the pods fit, over every order of nodes."""
    most = 0
    for row in placer.open(infos[0]).nonzero()[0].tolist() if infos else ():
        with scene.ledger.trial():
            placer.book(infos[0], row)
            rows = tuple(sorted(e.booking.row for e in infos[0].job.pods.values() if e.booking))
            if rows not in seen:
                seen.add(rows)
                most = max(most, 1 + most_one_by_one(scene, placer, infos[1:], seen))
    return most


@pytest.mark.parametrize("seed", range(4))
def test_a_gang_is_placed_whenever_its_pods_could_be_one_by_one(seed):
    rng, placed = random.Random(seed), Counter()
    for _ in range(40):
        hosts = [*zones(a=rng.randint(1, 2), b=2), node("c0")]
        others = [
            pod(f"x{i}", on=rng.choice(hosts)["metadata"]["name"], gpus=3, **app(rng.choice("gx")))
            for i in range(rng.randrange(4))
        ]
        one, two = ((rng.choice("ggx"), rng.choice((HOST, ZONE))) for _ in range(2))
        terms = rng.choice(({}, near(term(*one)), apart(term(*one))))
        terms = terms | rng.choice(({}, spread(*two, maxSkew=rng.randint(1, 2))))
        size = rng.randint(2, 5)
        scene = Scene(hosts, others, gang("g", size, gpus=4, **app("g"), **terms))
        infos = scene.info("g-0").job.waiting()
        fits = (
            most_one_by_one(scene, Placer(scene.ledger, Cycle(0), infos[0]), infos, set()) == size
        )
        assert ("g-0" in scene.run().bound) == fits, terms
        placed[fits] += 1
    assert min(placed[True], placed[False]) >= 5


def test_what_no_pod_asks_about_is_forgotten():
    scene = Scene(zones(a=1))
    for i in range(200):
        terms = apart({"labelSelector": {"matchLabels": {f"k{i}": "v"}}, "topologyKey": ZONE})
        scene.apply(pod("p", **terms)).delete_pods("p")
    assert len(scene.ledger.plugin(AffinityIndex).entries) < 30


@pytest.mark.parametrize("seed", range(10))
def test_counts_and_anti_affinity_survive_churn(seed):
    rng = random.Random(seed)
    scene = Scene(zones(a=2, b=2, c=1))
    index = scene.ledger.plugin(AffinityIndex)
    for step in range(40):
        other, key = rng.choice("xyz"), rng.choice((HOST, ZONE))
        terms = rng.choice(
            ({}, apart(term(other, key)), near(term(other, key)), spread(other, key))
        )
        options = {"gpus": rng.choice((1, 4)), "priority": rng.randrange(3)} | app(
            rng.choice("xyz")
        )
        scene.apply(gang(f"g{step}", rng.randint(1, 3), **options, **terms)).run(2)
        if rng.random() < 0.5:
            scene.reap()
            scene.delete_pods(*rng.sample(sorted(scene.bound), min(len(scene.bound), 2)))
        if rng.random() < 0.1:
            scene.apply(node(f"d{step}", labels={ZONE: "d"}))
        booked = [info for info in scene.ledger.pods.values() if info.booking]
        domains = domains_of(scene.ledger.nodes, ZONE, Budget())
        for query, entry in index.entries.items():
            if entry.matching:
                rows = [e.booking.row for e in booked if index.matches(query, e.pod)]
                tally = index.tally(entry.matching, domains, ANY, Budget())
                assert Counter(dict(enumerate(tally))) == Counter(domains.ids[rows])
        running = [info for info in booked if not info.nominated]
        for info in running:
            for avoided in info.pod.shape.inter_pod.forbidden if info.pod.shape.inter_pod else ():
                ids = domains_of(scene.ledger.nodes, avoided.key, Budget()).ids
                close = (e for e in running if ids[e.booking.row] == ids[info.booking.row])
                assert not any(
                    index.matches((avoided.pods,), e.pod) for e in close if e is not info
                )


@pytest.mark.parametrize(
    ("terms", "field"),
    [
        (apart(term("x", "")), r"podAntiAffinity.required\w+\[0\].topologyKey"),
        (near(term("x"), weight=101), r"podAffinity.preferred\w+\[0\].weight"),
        (spread("x", maxSkew=0), r"topologySpreadConstraints\[0\].maxSkew"),
        (spread("x", whenUnsatisfiable="No"), r"topologySpreadConstraints\[0\].whenUnsatisfiable"),
    ],
)
def test_a_bad_term_is_refused_by_its_field(terms, field):
    with pytest.raises(InvalidError, match=field):
        Scene(pod("p", **terms))
