"""Restarts, lost nodes, spares, notice and time limits, through the whole scheduler."""

import pytest

from gangline.formats import kinds
from gangline.model.policy import Policy
from gangline.model.runs import RunRules
from tests.faults.actors import owned, owned_by
from tests.faults.memory import remembered
from tests.faults.network import Fate, error
from tests.faults.objects import annotations_of, phase_of
from tests.faults.patches import merge
from tests.faults.world import START, World
from tests.support import cards
from tests.support.build import budget, gang, group, node, nodes, pod, queue, window
from tests.support.scene import ALL_IN_SLICES

HOLD = Policy().restart_hold_seconds
ENDS_AT = "gangline.io/ends-at"
IN_ONE_RACK = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
CAPPED = {"spec": {"capability": {"nvidia.com/gpu": "16"}}}


def racks(*sizes):
    return [
        node(f"r{rack}n{i}", labels={"rack": f"r{rack}"})
        for rack, size in enumerate(sizes)
        for i in range(size)
    ]


def ruled(*manifests, **rules):
    policy = Policy(rules=RunRules(**rules), topology_labels=("rack",))
    return World(*manifests, policy=policy).run(5)


def lose_node(world, member):
    name = world.bound[member]
    return world.patch(node(name), {"spec": {"unschedulable": True}}).delete(pod(member))


def evictions(world):
    requests = (request for _, request in world.network.sent if request.path.endswith("/eviction"))
    return {request.path.split("/")[-2] for request in requests if b"All" not in request.body}


def holds(world):
    return {each["spec"]["reason"]: each["spec"] for each in world.all(kinds.ROOM_HOLD)}


def spares(world):
    return {place["node"] for place in holds(world).get("Spare", {}).get("places", ())}


def events(world, reason):
    return [each["message"] for each in world.all(kinds.EVENT) if each["reason"] == reason]


# Restarts


@pytest.mark.parametrize("fault", ["none", "crash", "crash with a standby", "crash before"])
@pytest.mark.parametrize("shares", [False, True], ids=["whole GPUs", "shares"])
def test_a_job_that_restarts_keeps_its_room(fault, shares):
    if shares:
        members = [cards.pod(f"g-{i}", memory=30000, group="g") for i in range(2)]
        site, rival = cards.node("n", [cards.card("c", 65536)]), cards.pod("new", memory=30000)
    else:
        members, site, rival = gang("g", 2, gpus=8)[1:], nodes(2), pod("new", gpus=1)
    world = World(site, group("g", 2), members := owned(members)).run(5).create(rival).run(400)
    before = world.bound
    assert set(before) == {"g-0", "g-1"}
    world.workloads.ended.add("owner")
    if fault in ("crash with a standby", "crash before"):
        world.add_replica()
        world.run(1)
    if fault == "crash before":
        world.pause(1000)
    world.delete(members, grace=None).run(30)
    if fault != "crash before":
        late = merge(rival, {"metadata": {"name": "late"}})
        world.delete(rival).create(late).run(2)
        assert "while default/g restarts" in world.why("late")
    if fault.startswith("crash") and fault != "crash before":
        world.crash()
    assert world.run(30).create(members[0]).run(10).bound == {}
    assert world.create(members[1]).run(5).bound == before
    assert not holds(world)


def test_held_room_is_given_up_in_time_and_leaves_nothing_behind():
    members = owned(gang("g", 2, gpus=8))
    world = World(nodes(2), members).run(5).create(pod("new", gpus=1))
    world.workloads.ended.add("owner")
    assert world.delete(members[1:]).run(HOLD - 2).bound == {}
    assert set(world.run(4).bound) == {"new"}
    assert not holds(world)
    assert list(remembered(world.delete(members[0], pod("new")).run(60).core)) == []


def test_another_queue_reclaims_held_room_as_it_would_the_pods():
    members = owned(gang("g", 2, gpus=8, spec={"queue": "a"}))
    world = World(nodes(2), queue("a"), queue("b"), members).run(5)
    world.workloads.ended.add("owner")
    world.delete(members[1:]).run(5).create(pod("new", gpus=8, queue="b")).run(5)
    assert (set(world.bound), evictions(world)) == ({"new"}, set())


def test_a_backfilled_job_that_restarts_keeps_its_room_and_its_promise():
    long = pod("long", gpus=8, annotations={"gangline.io/run-time": "10h"})
    big = [group("big", 2, annotations={"sla-waiting-time": "1m"}), gang("big", 2, gpus=8)[1:]]
    members = owned(gang("g", 2, gpus=4, annotations={"gangline.io/run-time": "1h"}))
    world = World(nodes(2), long).run(5).create(big).run(100).create(members).run(600)
    until = annotations_of(world.pod("g-0"))["gangline.io/backfilled-until"]
    assert world.delete(members[1:]).run(10).running == {"long": 1, "g": 2}
    assert annotations_of(world.pod("g-0"))["gangline.io/backfilled-until"] == until


def test_a_small_pod_that_could_not_reclaim_the_gang_gets_none_of_its_held_room():
    members = owned(gang("g", 2, gpus=8, priority=9))
    world = World(nodes(2), queue("other"), members).run(5)
    world.create(pod("small", gpus=1, queue="other")).workloads.ended.add("owner")
    for member in members[1:]:
        assert "small" not in world.run(5).delete(member, grace=None).run(10).bound
    assert world.create(members[1:]).run(5).running == {"g": 2}


def test_a_victim_holds_nothing():
    world = World(nodes(2), owned(gang("g", 2, gpus=8))).run(5)
    world.create(pod("urgent", gpus=8, priority=9)).run(10).create(pod("new", gpus=8)).run(5)
    assert set(world.bound) == {"urgent", "new"}


# Lost nodes


def test_a_successor_preempts_inside_its_gangs_rack():
    members = owned(gang("g", 2, gpus=8, priority=5, spec=IN_ONE_RACK))
    world = ruled(racks(3, 1), members).create(pod("low", gpus=8, nodeSelector={"rack": "r0"}))
    lose_node(world.run(5), "g-1").run(10)
    assert (world.running, evictions(world)) == ({"g": 2}, {"low"})


def test_a_pod_that_is_stuck_on_a_dead_node_leaves_its_quota_to_its_successor():
    head, *members = gang("g", 2, gpus=8, spec={"queue": "a"})
    members = [merge(each, owned_by("ReplicaSet")) for each in members]
    world = ruled(nodes(3), queue("a", capability={"nvidia.com/gpu": "16"}), head, members)
    world.kubelets.lingers = lambda pod: 1e6
    dead = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
    name = world.bound["g-1"]
    world.patch(node(name), {"status": dead, "spec": {"unschedulable": True}})
    assert world.delete(members[1], grace=None).run(10).running == {"g": 2}


@pytest.mark.parametrize(
    ("case", "given_back"),
    [("plain", True), ("crash", True), ("off", False), ("bare", False), ("budget", False)],
)
def test_a_gang_that_finds_no_node_is_given_back_and_starts_whole_elsewhere(case, given_back):
    head, first, second = gang("g", 2, gpus=8, labels={"app": "g"}, spec=IN_ONE_RACK)
    members = [first, *owned([second])] if case == "bare" else owned([first, second])
    guard = budget("b", {"app": "g"}, minAvailable=1) if case == "budget" else []
    world = ruled(racks(2, 2), head, members, guard, give_back_seconds=600 * (case != "off"))
    lose_node(world, "g-1").run(590)
    assert (world.running, evictions(world)) == ({"g": 1}, set())
    if case == "crash":
        world.crash().run(600)
    assert world.run(30).running == {"g": 2 if given_back else 1}
    assert {name[:2] for name in world.bound.values()} == {"r1" if given_back else "r0"}


def test_a_gang_that_is_given_back_keeps_its_place_though_its_group_is_made_anew():
    head, *members = owned(gang("g", 2, gpus=8, spec=IN_ONE_RACK))
    world = ruled(racks(2, 2), head, members, give_back_seconds=60)
    world.create(busy := gang("busy", 2, gpus=8, spec=IN_ONE_RACK)).run(5)
    lose_node(world.create(gang("young", 2, gpus=8, spec=IN_ONE_RACK)), "g-1").run(100)
    world.delete(head).create(head).run(2000).crash().run(30)
    assert world.delete(busy).run(5).running == {"g": 2}


# Spares


def with_a_spare(*more, asked="queue", **rules):
    wish = {"gangline.io/spare-nodes": "1"} if asked == "job" else {}
    members = owned(gang("g", 2, gpus=8, annotations=wish, spec=IN_ONE_RACK | {"queue": "a"}))
    rules = {"max_spare_nodes" if asked == "job" else "spare_nodes": 1} | rules
    never = queue("b", deserved={"nvidia.com/gpu": "0"})
    return ruled(racks(3), more or queue("a"), never, members, **rules).run(15)


@pytest.mark.parametrize("asked", ["queue", "job"])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_spare_is_lent_and_taken_back_at_once(asked, crashes):
    world = with_a_spare(asked=asked, min_run_seconds=3600, notice_seconds=600)
    (spare,) = spares(world)
    assert world.get(kinds.QUEUE, "a")["status"]["allocated"]["nvidia.com/gpu"] == "24"
    protected = pod("kept", gpus=1, queue="a", annotations={"volcano.sh/preemptable": "false"})
    world.create(
        protected, gang("pair", 2, gpus=1, spec={"queue": "b"}), pod("small", gpus=1, queue="b")
    ).run(5)
    world.delete(gang("pair", 2))
    assert world.bound["small"] == spare
    if crashes:
        world.crash().run(30)
    lose_node(world, "g-1").run(5)
    assert (world.bound["g-1"], evictions(world)) == (spare, {"small"})


@pytest.mark.parametrize(
    ("other", "heals"),
    [({}, True), ({"priority": 5}, False), ({"spec": {"queue": "b"}}, False)],
    ids=["of its queue", "not of a higher priority", "not of another queue"],
)
def test_a_gang_with_no_spare_takes_another_jobs(other, heals):
    wish = {"gangline.io/spare-nodes": "1"}
    careful = owned(gang("c", 2, gpus=8, annotations=wish, **other), "c")
    members = owned(gang("g", 2, gpus=8, preemptionPolicy="Never"))
    world = ruled(nodes(5), queue("b"), members, careful, max_spare_nodes=1).run(15)
    assert spares(world)
    assert lose_node(world, "g-1").run(5).running == {"c": 2, "g": 1 + heals}


def test_volcanos_root_queue_keeps_nobody_from_borrowing():
    world = with_a_spare(queue("root", reclaimable=False), queue("a"))
    assert {world.create(pod("small", gpus=1, queue="b")).run(5).bound["small"]} == spares(world)


def test_a_spare_counts_against_quota():
    assert not spares(with_a_spare(queue("a", capability={"nvidia.com/gpu": "16"})))
    world = with_a_spare(queue("a", capability={"nvidia.com/gpu": "24"}))
    assert "QueueQuota" in world.create(pod("own", gpus=1, queue="a")).run(5).why("own")


def test_a_spare_ends_with_its_job():
    world = with_a_spare()
    assert spares(world)
    world.workloads.ended.add("owner")
    assert not holds(world.delete(gang("g", 2)).run(30))
    assert list(remembered(world.core)) == []


def test_a_job_is_told_if_its_queue_allows_no_spares():
    world = with_a_spare(asked="job", max_spare_nodes=0)
    assert not spares(world)
    assert events(world, "SparesNotAllowed") == [
        "gangline.io/spare-nodes asks for 1 node, but queue a allows 0"
    ]


# Eviction with care


def test_a_minimum_run_time_protects_a_job_for_that_long():
    world = ruled(nodes(1), pod("low", gpus=8), min_run_seconds=600)
    assert set(world.create(pod("high", gpus=8, priority=9)).run(590).bound) == {"low"}
    assert set(world.run(15).bound) == {"high"}


@pytest.mark.parametrize(
    ("old", "victim"),
    [
        ({}, "young"),
        ({"gangline.io/checkpoint-interval": "1h"}, "old"),
        ({"gangline.io/checkpoint-interval": "6h"}, "young"),
        ({"gangline.io/last-checkpoint": "2026-01-01T10:05:00Z"}, "old"),
    ],
)
def test_a_victim_is_costed_by_the_work_since_its_checkpoint(old, victim):
    world = ruled(nodes(2), pod("old", gpus=8, annotations=old)).run(9 * 3600)
    world.create(pod("young", gpus=8)).run(4200).create(pod("high", gpus=8, priority=9)).run(5)
    assert evictions(world) == {victim}


@pytest.mark.parametrize("crashes", [False, True])
def test_victims_get_notice_before_they_go(crashes):
    world = ruled(nodes(2), pod("low-0", gpus=8), pod("low-1", gpus=8), notice_seconds=300)
    world.create(pod("high", gpus=8, priority=9)).run(100)
    (told,) = (name for name in world.bound if ENDS_AT in annotations_of(world.pod(name)))
    if crashes:
        world.crash()
    assert not evictions(world.run(195))
    assert (evictions(world.run(15)), "high" in world.bound) == ({told}, True)
    assert len(events(world, "EndingSoon")) == 1


@pytest.mark.parametrize("change", ["the preemptor is deleted", "a node is added", "is cordoned"])
def test_a_notice_is_withdrawn_if_the_eviction_would_be_in_vain(change):
    world = ruled(nodes(1), pod("low", gpus=8), notice_seconds=300)
    world.create(pod("high", gpus=8, priority=9)).run(100)
    if "deleted" in change:
        world.delete(pod("high"))
    elif "added" in change:
        world.create(node("more"))
    else:
        world.patch(node("n0"), {"spec": {"unschedulable": True}})
    assert not evictions(world.run(600))
    assert ENDS_AT not in annotations_of(world.pod("low"))


@pytest.mark.parametrize("status", [403, 409, 500])
def test_a_notice_is_withdrawn_once_the_server_lets_it(status):
    world = ruled(nodes(1), pod("low", gpus=8), notice_seconds=300)
    world.create(pod("high", gpus=8, priority=9)).run(100)
    world.network.rules.append(lambda _: Fate(None, reply=error(status)))
    assert ENDS_AT in annotations_of(world.delete(pod("high")).run(100).pod("low"))
    world.network.rules.clear()
    assert ENDS_AT not in annotations_of(world.run(100).pod("low"))


def test_a_late_withdrawal_does_not_erase_a_new_notice():
    world = ruled(nodes(1), pod("low", gpus=8), notice_seconds=300)
    world.create(pod("high", gpus=8, priority=9)).run(100)
    failed = []

    def fail_withdrawals(request):
        if b'ends-at":null' in request.body:
            failed.append(request)
            return Fate(None, reply=error(500))
        return None

    world.network.rules.append(fail_withdrawals)
    world.delete(pod("high")).run(60, until=lambda: len(failed) == 4).network.rules.clear()
    world.create(pod("higher", gpus=8, priority=9)).run(100)
    assert ENDS_AT in annotations_of(world.pod("low"))


# Time limits


def test_a_pod_beyond_the_minimum_may_not_state_too_long_a_run():
    long = pod("g-1", gpus=1, group="g", annotations={"gangline.io/run-time": "2h"})
    world = ruled(nodes(1), group("g", 1), pod("g-0", gpus=1, group="g"), max_run_seconds=3600)
    assert "states a run time of 2" in world.create(long).run(5).why("g-1")


@pytest.mark.parametrize(
    ("stated", "annotations", "hours"),
    [
        (None, {}, 1),
        ("02:00:00", {}, 2),
        (None, {"gangline.io/default-run-time": "0"}, 3),
        (None, {"gangline.io/default-run-time": "0.1d"}, 2.4),
    ],
)
def test_a_job_ends_at_its_time_limit_after_notice(stated, annotations, hours):
    wish = {"gangline.io/run-time": stated} if stated else {}
    job = [group("g", 2, queue="child", annotations=wish), gang("g", 2, gpus=8)[1:]]
    tree = queue("top", annotations=annotations), queue("child", parent="top")
    world = ruled(nodes(2), tree, job, default_run_seconds=3600, max_run_seconds=3 * 3600)
    world.patch(job[0], {"metadata": {"annotations": {"gangline.io/run-time": "3h"}}})
    assert not events(world.crash().run(hours * 3600 - 310), "EndingSoon")
    assert len(events(world.run(290), "EndingSoon")) == 2
    assert world.running == {"g": 2}
    assert {phase_of(each) for each in world.run(30).all(kinds.POD)} == {"Failed"}


def test_a_job_that_states_too_long_a_run_waits_until_its_queue_allows_it():
    job = pod("long", gpus=8, queue="a", annotations={"gangline.io/run-time": "2-00:00:00"})
    world = ruled(nodes(1), queue("a"), job, max_run_seconds=86400)
    assert "states a run time of 2d, and queue a allows 1d" in world.why("long")
    world.patch(queue("a"), {"metadata": {"annotations": {"gangline.io/max-run-time": "3d"}}})
    assert world.run(5).bound


def test_a_limit_spares_the_pods_that_ran_before_it_and_can_be_raised():
    world = ruled(nodes(2), queue("a"), pod("old", gpus=8, queue="a"))

    def limit(text):
        return world.patch(queue("a"), queue("a", annotations={"gangline.io/max-run-time": text}))

    limit("1h").run(5).create(pod("new", gpus=8, queue="a")).run(3500)
    assert set(limit("2h").run(3600).bound) == {"old", "new"}
    assert set(world.run(200).bound) == {"old"}


def test_a_restart_does_not_renew_the_limit_and_the_job_then_goes_to_the_back():
    members = owned(gang("g", 2, gpus=8))
    world = ruled(nodes(2), members, max_run_seconds=3600).create(gang("next", 2, gpus=8))
    assert world.run(3000).delete(members[1:]).run(10).running == {"g": 2}
    assert world.run(650).running == {"next": 2}


def test_backfill_trusts_a_queues_limit():
    long = pod("long", gpus=8, annotations={"gangline.io/run-time": "10h"})
    world = ruled(nodes(2), long, default_run_seconds=3600, max_run_seconds=86400)
    world.create(gang("big", 2, gpus=8, annotations={"gangline.io/run-time": "1d"}))
    world.patch(group("big", 2), {"metadata": {"annotations": {"sla-waiting-time": "1m"}}})
    assert "reserved" in world.run(400).why("big-0")
    assert "short" in world.create(pod("short", gpus=8)).run(5).bound


def set_rule(world, name, text, of="a"):
    return world.patch(queue(of), {"metadata": {"annotations": {f"gangline.io/{name}": text}}})


def test_a_victim_that_is_spared_still_has_its_limit():
    world = ruled(nodes(1), pod("low", gpus=8), notice_seconds=300, max_run_seconds=3600)
    world.run(3200).create(pod("high", gpus=8, priority=9)).run(200).delete(pod("high"))
    assert ENDS_AT in annotations_of(world.run(100).pod("low"))
    assert phase_of(world.run(110).pod("low")) == "Failed"


def test_each_pod_of_an_elastic_job_gets_its_whole_notice():
    _, first, second = gang("g", 2, gpus=8)
    world = ruled(nodes(2), group("g", 1), first, max_run_seconds=3600).run(5).create(second)
    assert len(events(world.run(3320), "EndingSoon")) == 2
    assert set(world.run(278).bound) == {"g-1"}


def test_a_queue_that_is_malformed_or_deleted_does_not_fall_back_to_a_shorter_limit():
    world = ruled(nodes(1), queue("a"), pod("p", gpus=8, queue="a"), max_run_seconds=3600)
    set_rule(world, "max-run-time", "9h").run(7200)
    assert set_rule(world, "min-run-time", "a while").run(1000).bound
    assert world.delete(queue("a")).run(1000).bound


@pytest.mark.parametrize("crashes", [False, True])
def test_a_pod_that_is_suddenly_past_its_limit_gets_notice_first(crashes):
    world = ruled(nodes(1), queue("a"), pod("p", gpus=8, queue="a"), max_run_seconds=3600)
    set_rule(set_rule(world, "max-run-time", "9h").run(7200), "max-run-time", None).run(100)
    assert (world.crash() if crashes else world).run(195).bound
    assert not world.run(15).bound


@pytest.mark.parametrize("before", ["0", "9h"], ids=["is set", "is lowered"])
def test_a_restart_does_not_bring_a_run_under_a_limit_that_came_later(before):
    members = owned(gang("g", 2, gpus=8, spec={"queue": "a"}))
    world = set_rule(ruled(nodes(2), queue("a")), "max-run-time", before).run(1)
    set_rule(world.create(members).run(7200), "max-run-time", "1h").run(5)
    assert not events(world.delete(members[1]).run(3500), "TimeLimit")
    assert world.running == {"g": 2}


def test_a_job_that_loses_its_held_room_starts_its_clock_again():
    members = owned(gang("g", 2, gpus=8))
    world = ruled(nodes(2), members, max_run_seconds=3600).run(3000)
    world.workloads.delays["owner"] = 30
    world.delete(members[1:]).run(5).create(urgent := gang("u", 2, gpus=8, priority=9)).run(2000)
    assert not events(world.delete(urgent).run(3500), "TimeLimit")
    assert world.running == {"g": 2}


def test_a_gang_does_not_renew_its_limit_by_replacing_members_after_their_holds():
    members = owned(gang("g", 2, gpus=8))
    world = ruled(nodes(2), members, max_run_seconds=3600)
    world.workloads.delays["owner"] = HOLD + 10
    world.run(1000).delete(members[1]).run(1000).delete(members[2]).run(1620)
    assert len(events(world, "TimeLimit")) == 2


def test_a_new_leader_holds_no_room_for_a_job_that_has_reached_its_limit():
    world = ruled(nodes(2), owned(gang("g", 2, gpus=8)), max_run_seconds=600)
    world.create(pod("next", gpus=8)).add_replica()
    world.run(600, until=lambda: events(world, "TimeLimit"))
    assert set(world.pause(1000).run(40).bound) == {"next"}
    assert len(world.sent("POST", "/binding")) == 3


def test_a_minimum_run_time_covers_a_restart():
    members = owned(gang("g", 2, gpus=8))
    world = ruled(nodes(2), members, min_run_seconds=600).create(pod("high", gpus=8, priority=9))
    world.workloads.delays["owner"] = 30
    assert world.run(100).delete(members[1:]).run(60).running == {"g": 2}
    assert world.run(450).running == {"high": 1}


def test_a_gang_does_not_put_off_its_eviction_by_adding_pods():
    world = ruled(nodes(1), gang("g", 2, gpus=4), notice_seconds=300)
    world.create(pod("high", gpus=8, priority=9))
    for index in range(3):
        world.run(200).create(pod(f"g-more{index}", group="g", on="n0"))
    assert "high" in world.bound


def test_a_gang_gets_its_whole_time_after_each_loss_and_after_the_time_is_raised():
    head, *members = owned(gang("g", 3, gpus=8, spec={"queue": "a"}))
    world = ruled(nodes(3), queue("a"), head, members, give_back_seconds=600)
    lose_node(world, "g-2").run(100).patch(head, {"spec": {"minMember": 2}}).run(400)
    assert not evictions(lose_node(world, "g-1").run(590))
    assert not evictions(set_rule(world, "give-back-after", "20m").run(600))
    assert evictions(world.run(20)) == {"g-0"}


def test_a_gang_that_a_budget_keeps_is_not_asked_about_again_and_again():
    members = owned(gang("g", 2, gpus=8, labels={"app": "g"}))
    guard = budget("b", {"app": "g"}, minAvailable=1)
    world = lose_node(ruled(nodes(2), members, guard, give_back_seconds=60), "g-1").run(600)
    assert not world.sent("POST", "/eviction")
    assert evictions(world.delete(guard).run(65)) == {"g-0"}


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_small_job_pays_for_the_whole_node_that_its_spare_closes(gpus):
    job = gang("g", 1, gpus=gpus, annotations={"gangline.io/spare-nodes": "2"}, spec={"queue": "a"})
    capped = queue("a", capability={"nvidia.com/gpu": "12"})
    assert len(spares(ruled(nodes(3), capped, job, max_spare_nodes=2).run(30))) == 1


def test_a_spare_is_given_up_when_the_cap_is_lowered():
    world = with_a_spare()
    assert not spares(world.patch(queue("a"), CAPPED).run(15))


def test_a_gang_that_is_spared_after_its_notice_has_its_spare_again():
    members = owned(gang("g", 2, gpus=8))
    world = ruled(nodes(3), members, spare_nodes=1, notice_seconds=300).run(15)
    world.create(high := gang("high", 3, gpus=8, priority=9)).run(100)
    assert not spares(world)
    assert spares(world.delete(high).run(100))


def test_a_spare_that_is_not_ready_keeps_no_restarting_job_off_its_node():
    other = owned(gang("other", 2, gpus=4), "other")
    world = ruled(nodes(3), other, max_spare_nodes=1)
    world.create(gang("g", 2, gpus=8, annotations={"gangline.io/spare-nodes": "1"}))
    world.run(20, until=lambda: spares(world))
    assert spares(world) == {world.bound["other-0"]}
    assert "other-0" in world.delete(other[1]).run(1).bound


def test_a_spare_is_taken_back_by_a_search_in_the_background():
    world = with_a_spare().create(pod("small", gpus=1, queue="b")).run(5)
    world.limits = ALL_IN_SLICES
    assert lose_node(world.crash().run(30), "g-1").run(10).running == {"g": 2}


def test_a_record_that_is_deleted_or_comes_late_is_put_right():
    world = with_a_spare()
    (record,) = world.all(kinds.ROOM_HOLD)
    assert spares(world.delete(record).run(5))
    world.workloads.ended.add("owner")
    assert not holds(world.delete(gang("g", 2)).run(30).create(record).run(5))


def test_a_record_that_comes_late_while_its_namesake_is_being_deleted_is_deleted_too():
    world = with_a_spare()
    (record,) = world.all(kinds.ROOM_HOLD)
    world.network.rules.append(lambda r: Fate(answered=10) if r.method == "DELETE" else None)
    world.workloads.ended.add("owner")
    world.delete(gang("g", 2)).run(30, until=lambda: not holds(world))
    assert not holds(world.run(1).create(record).run(30))


@pytest.mark.parametrize("limit", ["2h", "0"])
def test_a_notice_is_withdrawn_when_the_limit_is_raised_or_lifted(limit):
    world = ruled(nodes(1), queue("a"), pod("p", gpus=8, queue="a"), max_run_seconds=3600).run(3400)
    assert ENDS_AT in annotations_of(world.pod("p"))
    assert ENDS_AT not in annotations_of(set_rule(world, "max-run-time", limit).run(5).pod("p"))


def test_a_spare_is_given_up_when_a_window_closes_its_node():
    booked = window("w", START + 7200, START + 90000, nodeNames=["n2"], leadTime="1h")
    world = ruled(nodes(3), booked, gang("g", 2, gpus=8, on=["n0", "n1"]), spare_nodes=1)
    assert spares(world.run(3500)) == {"n2"}
    assert not spares(world.run(200))


def test_an_old_spare_is_reclaimed_before_work_that_has_just_been_saved():
    saving = pod("saving", gpus=8, queue="a", annotations={"gangline.io/checkpoint-interval": "1m"})
    pair = gang("g", 2, gpus=8, spec={"queue": "a"})
    world = ruled(nodes(4), queue("a"), queue("b"), pair, saving, spare_nodes=1).run(5 * 3600)
    world.create(gang("new", 2, gpus=4, spec={"queue": "b"})).run(10)
    assert (evictions(world), "new" in world.running) == (set(), True)
