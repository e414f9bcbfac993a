"""Faults that users of other schedulers have met, on the modelled cluster and a fake clock."""

import itertools
import json
from collections import Counter

import pytest

from gangline.formats import kinds
from tests.faults.actors import RUNS_FOR, owned_by
from tests.faults.api_server import kind_of
from tests.faults.checker import Checker
from tests.faults.devices import Claims, DevicePlugin, Shares
from tests.faults.features import Resources
from tests.faults.jobs import Housekeeper
from tests.faults.network import NO_ANSWER, OVERLOADED, Fate, error
from tests.faults.objects import annotations_of, condition_of, is_terminating, name_of, phase_of
from tests.faults.patches import merge
from tests.faults.world import World
from tests.support import cards, dra, jobs
from tests.support.build import GPU, budget, gang, group, node, nodes, pod, priority_class, queue


def checked(*manifests, features=()):
    """A world that fails on any overbooking or wrong eviction."""
    world, features = World(), [Resources(), *(feature() for feature in features)]
    for feature in features:
        feature.start(world)
    Checker(world, features)
    return world.create(*manifests)


def on(world, ending, *fates):
    """The next requests whose path ends so meet these fates."""
    left = list(fates)
    world.network.rules.append(lambda r: left.pop(0) if left and r.path.endswith(ending) else None)
    return world


def is_empty(world):
    ledger = world.core.ledger
    used = [account.used for each in ledger.accounts.values() for account in each.values()]
    return not (ledger.pods_on_node or ledger.nominations or any(used))


# Loading


def test_nothing_is_decided_until_the_running_pods_are_applied():
    full = [pod(f"old-{i}", gpus=8, on=f"n{i}") for i in range(100)]
    world = checked(nodes(100), pod("new", gpus=1), full)
    world.network.lags[kinds.POD] = 2.5
    world.run(4.9)
    assert (world.core.missing(), world.network.sent) == ([kinds.POD], [])
    assert world.run(10).why("new").startswith("InsufficientResources")
    assert world.sent("POST", "/binding") == world.sent("POST", "/eviction") == []


def test_queues_that_load_before_any_node_reclaim_nothing():
    queues = [queue("sure", guarantee={"resource": {GPU: "16"}}), queue("other")]
    pods = [pod("old", gpus=8, queue="other", on="n0"), pod("new", gpus=8, queue="sure")]
    world = checked(nodes(3), queues, pods)
    world.network.lags[kinds.NODE] = 5
    assert world.run(20).running == {"old": 1, "new": 1}


def test_a_kind_that_never_syncs_is_named_and_holds_everything_back():
    world = checked(nodes(1), pod("p", gpus=1)).run(0).stall(kinds.BUDGET, 1000).run(999)
    assert (world.core.missing(), world.network.sent) == ([kinds.BUDGET], [])
    assert world.run(5).bound == {"p": "n0"}


def test_a_list_that_breaks_off_does_not_count_as_loaded():
    world = checked(nodes(1), pod("a", gpus=8), pod("b", gpus=8, on="n0"))
    delays = iter((0.1, 0.1, 0.1, 9, 9))  # the list begins, and brings only its first pod
    world.network.lag = lambda kind: next(delays, 0.1) if kind is kinds.POD else 0.0
    world.run(1)
    assert (len(world.core.ledger.pods), world.core.missing()) == (1, [kinds.POD])
    assert world.cut(kinds.POD, 1).run(30).bound == {"b": "n0"}
    assert world.core.missing() == []


def test_a_malformed_object_stops_nothing_and_keeps_its_place_in_the_quota():
    bad = {"metadata": {"annotations": {"sla-waiting-time": "soon"}}}
    running = gang("old", 1, gpus=4, on=["n0"], spec={"queue": "q"})
    capped = queue("q", capability={GPU: "4"})
    world = checked(nodes(1), capped, merge(running[0], bad), running[1])
    world.create(pod("over", gpus=4, queue="q"), pod("free", gpus=1)).run(5)
    assert world.running == {"old": 1, "free": 1}
    assert world.why("over").startswith("QueueQuota")
    said = condition_of(world.get(kinds.VOLCANO_GROUP, "old"), "Unschedulable")
    assert "sla-waiting-time" in said["message"]


def test_a_pod_that_becomes_malformed_is_reported_once_each_time():
    def reports_after(cpu):
        world.patch(pod("p"), {"spec": pod("p", gpus=8, cpu=cpu)["spec"]}).run(5)
        return world.core.counts["malformed_objects"]

    world = checked(nodes(1), pod("p", gpus=8), pod("q", gpus=8)).run(5)
    assert [reports_after(each) for each in ("-1", "-2", "1", "-1")] == [1, 1, 1, 2]
    assert world.bound == {"p": "n0"}


# An object goes in the middle of a decision

MEMBERS = [pod(f"g-{i}", gpus=2, group="g", **dra.using(f"c{i}")) for i in range(4)]
PARTS = {
    "group": group("g", 4, queue="q"),
    "pod": MEMBERS[3],
    "node": node("n0"),
    "queue": queue("q"),
    "claim": dra.claim("c3"),
}
MOMENTS = {
    "before the decision": lambda world: True,
    "while claims are written": lambda world: world.sent("PATCH", "/c0"),
    "between binds": lambda world: world.bound,
    "before the status write": lambda world: len(world.bound) == 4,
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("part", PARTS)
def test_a_deletion_at_any_moment_leaks_nothing_and_stops_no_other_job(part, moment):
    devices = [dra.device_class(), dra.device_slice("n0"), [dra.claim(f"c{i}") for i in range(3)]]
    world = checked(devices, MEMBERS[:3], PARTS.values(), features=[Claims])
    on(world, "/binding", Fate(), *[Fate(0.1, 0.2)] * 3)
    world.run(5, until=lambda: MOMENTS[moment](world)).delete(PARTS[part]).run(5)
    assert len(world.bound) == len(world.core.ledger.pods_on_node.get(0, ()))
    world.delete(MEMBERS).create(node("n1"), pod("other", gpus=8)).run(60)
    assert world.running == {"other": 1}
    assert is_empty(world.delete(pod("other")).run(1))
    assert not any("allocation" in c.get("status", {}) for c in world.all(kinds.RESOURCE_CLAIM))


def test_a_bind_that_was_turned_away_is_not_repeated_for_a_node_that_has_gone():
    world = on(checked(nodes(1), pod("p", gpus=1)), "/binding", Fate(None, reply=OVERLOADED))
    assert world.run(0.5).delete(node("n0")).run(10).bound == {}


def test_a_bind_in_doubt_is_fenced_off_rather_than_repeated_for_a_node_that_has_gone():
    world = on(checked(nodes(1), pod("p", gpus=1)), "/binding", Fate(10, 1, NO_ANSWER))
    assert world.run(0.5).delete(node("n0")).run(20).bound == {}
    assert world.create(node("n1")).run(1).bound == {"p": "n1"}


# Bad requests and missing data


def volcano_job(template):
    return jobs.vcjob(jobs.task(replicas=1, template=template), schedulerName="gangline")


def mpi_job(template):
    return jobs.mpijob(workers=1, worker={"template": template})


@pytest.mark.parametrize("make", [volcano_job, mpi_job])
@pytest.mark.parametrize("namesake", [False, True])
def test_a_deleted_job_gets_no_new_dependents_while_its_watch_is_late(make, namesake):
    job, world = make(jobs.template(gpus=1)), World(node("n"), queue("default"))
    world.controllers = ("job", "mpijob")
    Housekeeper(world)
    assert world.create(job).run(30).bound
    world.stall(kind_of(job), 100).delete(job).create([job] * namesake)
    # Only one object goes at first, so no change of status is there to be refused.
    world.delete(world.all(kinds.SERVICE) or world.all(kinds.VOLCANO_GROUP))
    before = len(world.sent("POST"))
    made = world.run(90).sent("POST")[before:]
    assert [path for path in made if not path.endswith(("/events", "/roomholds"))] == []
    assert bool(world.run(120).bound) == namesake


@pytest.mark.parametrize("make", [volcano_job, mpi_job])
@pytest.mark.parametrize("machine", [cards.node("n"), node("n", gpus=0)], ids=["cards", "no GPUs"])
@pytest.mark.parametrize(
    ("resource", "value"),
    [
        *((cards.MEMORY, value) for value in ("1.5", "-1", "16Gi")),
        *((cards.CORES, value) for value in ("101", "-1")),
        *((GPU, value) for value in ("-1", "2147483648")),
    ],
)
def test_a_bad_request_in_a_jobs_template_is_refused_by_its_field(make, machine, resource, value):
    job = make(jobs.template(gpus=1, resources={resource: value}))
    world = World(machine, queue("default"), job)
    world.controllers = ("job", "mpijob")
    assert world.run(30).bound == {}
    said = [each["status"] for each in world.all(kinds.POD) or world.all(kind_of(job))]
    assert f"[{resource}]: {value} " in json.dumps(said)


def test_a_request_larger_than_every_profile_waits_for_size_and_a_small_one_binds():
    pods = cards.pod("large", memory=20000), cards.pod("small", memory=4864)
    world = World(cards.node("n", [cards.mig_card("a", "1g.5gb")]), pods).run(5)
    assert world.bound == {"small": "n"}
    assert "CardMigTopologyInfeasible" in world.why("large")


def test_nodes_with_all_some_or_no_link_scores_all_take_a_pod_that_wants_close_cards():
    def linked(name, *pairs):
        links = [{"uuid": f"{name}-{a}", "score": {f"{name}-{b}": 100}} for a, b in pairs]
        return cards.node(name, 3, annotations={cards.LINKS: json.dumps(links)} if pairs else {})

    close = {"hami.io/gpu-scheduler-policy": "topology-aware"}
    pods = [cards.pod(f"p-{i}", 2, annotations=close) for i in range(3)]
    world = World(linked("all", (0, 1), (1, 2), (2, 0)), linked("some", (0, 1)), linked("no"), pods)
    assert sorted(world.run(5).bound.values()) == ["all", "no", "some"]


# A device given twice


def test_an_api_server_that_dies_in_a_burst_of_binds_leaves_no_node_overbooked():
    world = World(nodes(200), [pod(f"p-{i}", gpus=1) for i in range(1920)])
    world.kubelets.start_seconds = 1000
    world.run(5, until=lambda: len(world.network.sent) > 700)
    on(world, "/binding", *[Fate(0.001, 0.01, NO_ANSWER), Fate(None, 0.01, NO_ANSWER)] * 16)
    world.run(0.004).outage(3).run(10)
    assert Counter(Counter(world.bound.values()).values()) == {8: 200}


@pytest.mark.parametrize("gap", [0, 2, 2.1, 2.5])
def test_a_small_pod_that_starts_while_a_large_one_restarts_gets_its_own_card_and_limit(gap):
    large = merge(cards.pod("large", memory=30480), owned_by("Job"))
    machine = cards.node("n", [cards.card(name, 30720) for name in "ab"])
    world, given = World(machine, large), {}
    DevicePlugin(world)

    def allocate(kind, old, new):
        """The plugin is not told which pod is starting, and goes by the node's lock."""
        if kind is kinds.POD and old and new and phase_of(old) != phase_of(new) == "Running":
            holder = annotations_of(world.get(kinds.NODE, "n"))[cards.LOCK].split(",")[-1]
            given[name_of(new)] = annotations_of(world.pod(holder))[cards.ALLOCATED].split(",")

    world.run(5).server.observers.append(allocate)
    world.delete(large, grace=None).run(gap).create(cards.pod("small", memory=1024)).run(10)
    assert {name: share[2] for name, share in given.items()} == {"large": "30480", "small": "1024"}
    assert {share[0] for share in given.values()} == {"a", "b"}


@pytest.mark.parametrize("reply", [NO_ANSWER, error(504), error(409)], ids=["none", "504", "409"])
def test_a_bind_that_timed_out_keeps_its_room_until_it_cannot_land(reply):
    world = checked(nodes(1), pod("a", gpus=8), pod("b", gpus=8))
    on(world, "/a/binding", Fate(10, 1, reply), *[Fate(None, reply=error(403))] * 9)
    assert len(world.run(30).bound) == 1


def test_a_new_leader_waits_for_the_binds_of_the_old_one():
    world = on(checked(nodes(1), pod("b", gpus=8)), "/binding", Fate(10, 11)).run(1)
    assert world.create(pod("a", gpus=8, priority=1, preemptionPolicy="Never")).crash().run(
        30
    ).bound == {"b": "n0"}


def test_a_standby_keeps_the_groups_that_the_leader_admitted():
    def wanting(name):
        return group(name, 1, queue="q", minResources={GPU: "8"})

    world = World(nodes(1), queue("q", capability={GPU: "8"})).run(1)
    world.add_replica()
    world.run(1).create(wanting("b")).run(0.5).create(wanting("a")).run(5).crash().run(5)
    phases = [world.get(kinds.VOLCANO_GROUP, name)["status"]["phase"] for name in "ab"]
    assert phases == ["Pending", "Inqueue"]


# Leaked capacity


def test_a_pod_deleted_while_the_watch_is_down_frees_its_room_at_the_relist():
    world = checked(nodes(1), pod("old", gpus=8)).run(5).cut(kinds.POD, 10)
    assert world.delete(pod("old")).create(pod("new", gpus=8)).run(9).bound == {}
    assert world.run(2).bound == {"new": "n0"}


@pytest.mark.parametrize("answered", [1.05, 3], ids=["during the list", "after it"])
def test_a_slow_reply_does_not_bring_back_what_a_relist_found_gone(answered):
    world = checked(nodes(1), pod("ghost", gpus=9))
    on(world, "/ghost/status", Fate(0.2, answered)).run(5, until=lambda: world.sent("PATCH"))
    world.cut(kinds.POD, 1).run(0.5).delete(pod("ghost"))
    delays = iter((0.0, 0.5))
    world.network.lag = lambda kind: next(delays, 0.0)
    assert world.run(10).core.ledger.pods == {}


def test_groups_that_outlive_their_pods_hold_nothing():
    world = checked(node("n", cpu=8), queue("q", capability={"cpu": "8"}))
    for i in range(20):
        job = gang(f"j{i}", 1, cpu=1, spec={"queue": "q", "minResources": {"cpu": "1"}})
        assert world.create(job).run(3).bound == {f"j{i}-0": "n"}
        world.delete(job[1])
    assert is_empty(world.run(3))
    assert world.get(kinds.QUEUE, "q")["status"]["allocated"]["cpu"] == "0"


# Partial gangs


def test_of_two_interleaved_gangs_one_runs_whole_and_then_the_other():
    world = checked(nodes(4))
    gangs = [gang(name, 4, gpus=8, annotations={RUNS_FOR: "60"}) for name in "ab"]
    for pair in zip(*gangs, strict=True):
        world.create(pair).run(0.1)
    assert world.run(30).running == {"a": 4}
    assert world.run(40).running == {"b": 4}


def test_a_gang_gets_its_drained_node_back_before_a_newcomer():
    head, *members = gang("g", 4, gpus=8)
    world = checked(nodes(4), head, [merge(each, owned_by("Job")) for each in members]).run(5)
    drained = node(world.bound["g-3"])
    world.patch(drained, {"spec": {"unschedulable": True}}).delete(members[3], grace=None)
    assert world.create(pod("new", gpus=8)).run(600).running == {"g": 3}
    assert world.patch(drained, {"spec": {"unschedulable": None}}).run(1).running == {"g": 4}


def test_a_gang_gets_its_node_back_though_the_member_is_recreated_after_the_drain():
    head, *members = gang("g", 4, gpus=8)
    members = [merge(each, owned_by("Job")) for each in members]
    world = checked(nodes(4), head, members).run(5)
    drained = node(world.bound["g-3"])
    world.patch(drained, {"spec": {"unschedulable": True}}).delete(members[3], grace=None)
    world.create(pod("new", gpus=8)).run(1).patch(drained, {"spec": {"unschedulable": None}})
    assert world.run(5).running == {"g": 4}


@pytest.mark.parametrize(
    ("event", "held"),
    [
        ("a member fails", 120),
        ("a member is deleted", 120),
        ("a member succeeds", 0),
        ("a bare member is deleted", 0),
        ("a spare member is deleted", 0),
        ("the job is deleted", 0),
        ("the newcomer is more urgent", 0),
        ("the newcomer is more urgent, but may not preempt", 120),
    ],
)
def test_a_lost_members_room_is_kept_for_a_while_if_a_successor_is_due(event, held):
    head, *members = gang("g", 2, gpus=8, spec={"minMember": 1 if "spare" in event else 2})
    members = [merge(each, {} if "bare" in event else owned_by("Job")) for each in members]
    urgency = {"priority": 1} if "urgent" in event else {}
    urgency |= {"preemptionPolicy": "Never"} if "may not" in event else {}
    world = checked(nodes(2), head, members).run(5)
    if event != "the newcomer is more urgent":
        world.create(pod("new", gpus=8, **urgency)).run(5)
    world.workloads.ended.add("owner")
    if phase := {"a member fails": "Failed", "a member succeeds": "Succeeded"}.get(event):
        world.patch(members[0], {"status": {"phase": phase}})
    else:
        world.delete(members[0]).run(0.5).delete([members[1], head] if "job" in event else [])
    if not world.pod("new"):
        world.create(pod("new", gpus=8, **urgency))
    began = world.now
    world.run(200, until=lambda: "new" in world.bound)
    assert world.now - began == pytest.approx(held, abs=1)


# The bind path blocks nobody


def test_eight_shares_of_one_node_are_bound_without_waiting_for_a_lock_to_expire():
    shares = [cards.pod(f"p-{i}", memory=1000) for i in range(8)]
    world = checked(cards.node("n"), shares, features=[Shares])
    world.kubelets.start_seconds = 0.3
    assert world.run(5).running == {"p": 8}


def test_a_pod_whose_binds_are_refused_backs_off_and_says_so_and_another_runs():
    world = checked(node("n", gpus=1), pod("a", gpus=1))
    on(world, "/a/binding", *[Fate(None, reply=error(422))] * 99).run(2).create(pod("b", gpus=1))
    assert world.why("a").startswith("BindFailed: binding it to n was refused (422)")
    assert world.run(5).bound == {"b": "n"}
    assert len(world.delete(pod("b")).run(600).sent("POST", "/a/binding")) < 12


# Evictions


@pytest.mark.parametrize(
    "relief",
    [
        pytest.param(lambda world: world.delete(pod("high")), id="the preemptor is deleted"),
        pytest.param(lambda world: world.create(node("more")), id="it finds other room"),
    ],
)
def test_an_eviction_that_is_held_up_is_dropped_once_nobody_needs_it(relief):
    world = checked(nodes(1), pod("low", gpus=8)).run(5).create(pod("high", gpus=8, priority=1))
    on(world, "/eviction", *[Fate(None, reply=OVERLOADED)] * 3).run(1.5)
    assert "low" in relief(world).run(60).bound


def test_a_pod_that_may_not_be_bound_evicts_nobody_until_it_may():
    world = checked(nodes(1), pod("high", gpus=8, priority=1))
    refused = Fate(None, reply=error(422))
    world.network.rules.append(lambda r: refused if "/high/binding" in r.path else None)
    assert world.run(0.5).create(pod("low", gpus=8)).run(1000).bound == {"low": "n0"}
    assert world.why("high").startswith("BindFailed: binding it to n0 was refused (422)")
    world.network.rules.clear()
    assert world.run(310).bound == {"high": "n0"}


def test_a_gang_that_may_not_be_bound_evicts_nobody_for_a_member_that_was_never_tried():
    members = [pod(f"high-{i}", gpus=4 + 4 * i, group="high", priority=1) for i in range(2)]
    urgent = priority_class("p1", 1), group("high", 1, priorityClassName="p1"), members
    world = checked(nodes(1), pod("low", gpus=4)).run(5)
    refused = Fate(None, reply=error(422))
    world.network.rules.append(lambda r: refused if "/binding" in r.path else None)
    assert world.create(*urgent).run(100).bound == {"low": "n0"}
    assert world.sent("POST", "/eviction") == []


def test_an_overloaded_server_does_not_fail_a_gangs_dry_run():
    urgent = gang("g", 20, gpus=8, priority=1, spec={"priorityClassName": "p1"})
    low = [pod(f"low-{i}", gpus=8, on=f"n{i}") for i in range(20)]
    world = World(nodes(20), priority_class("p1", 1), low, urgent[:-1]).run(2)
    world.core.pod("default/g-0").failures = 1
    fates = itertools.cycle([None] * 4 + [Fate(None, reply=OVERLOADED)])
    world.network.rules.append(lambda request: "dryRun" in request.path and next(fates))
    assert world.create(urgent[-1]).run(60).running == {"g": 20}
    assert len(world.sent("POST", "dryRun=All")) > 20


def test_a_pod_evicts_the_one_that_holds_its_cards_memory_and_is_bound_to_that_card():
    world = checked(cards.node("n"), cards.pod("low", memory=12288), features=[Shares]).run(5)
    world.create(cards.pod("high", memory=12288, priority=1))
    assert world.run(10).bound == {"high": "n"}
    assert annotations_of(world.pod("high"))[cards.ALLOCATED].startswith("n-0,NVIDIA,12288,")


def test_a_gang_is_evicted_whole_even_if_its_first_member_made_room_enough():
    world = checked(nodes(1), gang("low", 2, gpus=4)).run(5).create(pod("high", gpus=4, priority=1))
    on(world, "/low-1/eviction", Fate(), *[Fate(None, reply=OVERLOADED)] * 6)
    assert world.run(60).bound == {"high": "n0"}
    assert not any(map(is_terminating, world.all(kinds.POD)))


def test_an_evicted_gang_is_queued_again_and_returns_whole():
    head, *members = gang("low", 2, gpus=4)
    world = checked(nodes(1), head, [merge(each, owned_by("Job")) for each in members]).run(5)
    world.create(pod("high", gpus=4, priority=1, annotations={RUNS_FOR: "60"}))
    assert world.run(30).running == {"high": 1}
    assert world.get(kinds.VOLCANO_GROUP, "low")["status"]["phase"] == "Inqueue"
    assert world.run(60).running == {"low": 2}


# Statuses


def test_a_reason_that_lands_when_it_is_no_longer_true_is_put_right():
    world = checked(nodes(1), pod("old", gpus=8), pod("p", gpus=8)).run(5)
    on(world, "/p/status", Fate(12, 0.1, NO_ANSWER))
    world.patch(node("n0"), {"spec": {"unschedulable": True}}).run(0.8)
    world.patch(node("n0"), {"spec": {"unschedulable": None}})
    world.run(20, until=lambda: world.why("p").startswith("NodesDraining"))
    assert world.run(5).why("p").startswith("InsufficientResources")


def test_waiting_gangs_move_up_when_one_ahead_of_them_is_deleted():
    def place(name):
        return condition_of(world.get(kinds.VOLCANO_GROUP, name), "Unschedulable")["message"]

    first = gang("a", 1, gpus=8)
    world = checked(nodes(1), pod("old", gpus=8, on="n0"), first, gang("b", 1, gpus=16)).run(10)
    assert "number 2 in queue" in place("b")
    world.delete(first).run(10)
    assert "number 1 in queue" in place("b")


# Wasted work


def test_a_new_leader_rewrites_no_waiting_group():
    world = World(nodes(1), [gang(f"g{i}", 2, gpus=8) for i in range(30)]).run(20)
    sent = len(world.network.sent)
    world.network.slice = lambda: 1
    assert world.crash().run(20).network.sent[sent:] == []


def test_a_restart_among_running_pods_decides_and_writes_for_the_new_pod_alone():
    old = [pod(f"old-{i}", cpu=1, on=f"n{i % 50}") for i in range(1400)]
    world = World(nodes(50), old, pod("new", gpus=1))
    world.kubelets.start_seconds = 1000
    assert "new" in world.run(0.1).bound
    assert (world.core.counts["decisions"], len(world.network.sent)) == (1, 2)


@pytest.mark.parametrize("missing", ["claim", "class"])
def test_pods_that_await_their_claims_are_tried_only_when_what_they_lack_appears(missing):
    parts = {"claim": dra.claim("c7", dra.ask(of="rare")), "class": dra.device_class("rare")}
    awaited, other = parts.pop(missing), dra.claim("other")
    waiting = [pod(f"p-{i}", **dra.using(f"c{i}")) for i in range(1000)]
    world = World(nodes(1), dra.device_slice("n0"), other, parts.values(), waiting).run(10)
    before = world.core.counts["decisions"]
    for i in range(1000):
        world.patch(other, {"metadata": {"labels": {"turn": str(i)}}}).run(0.01)
    assert world.core.counts["decisions"] == before
    assert world.create(awaited).run(0.1).bound == {"p-7": "n0"}
    assert world.core.counts["decisions"] == before + 1


def test_an_eviction_that_its_budget_never_shows_does_not_count_for_ever():
    low = {"priority": -1, "labels": {"app": "a"}, "on": "n0", "gpus": 4}
    world = checked(
        nodes(1), pod("a", **low), pod("b", **low), budget("pdb", {"app": "a"}, minAvailable=1)
    )
    world.run(10).stall(kinds.BUDGET, 10_000)
    assert world.create(pod("first", gpus=4)).run(30).bound.keys() & {"a", "b"}
    assert "first" in world.bound
    world.create(pod("c", cpu=1, on="n0", labels={"app": "a"}), pod("second", gpus=4))
    assert "second" not in world.run(60).bound
    assert "second" in world.run(120).bound
