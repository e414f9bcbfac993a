"""Moves, through notice, refusals and failovers."""

import pytest

from gangline.formats import keys, kinds
from tests.faults.api_server import RefusedError
from tests.faults.jobs import Housekeeper
from tests.faults.moves import MoveSimulation
from tests.faults.world import START, World
from tests.support import jobs
from tests.support.build import GPU, gang, node, nodes, pod, queue, window
from tests.support.moves import MOVABLE, defragmenting, movable, small

BIG = pod("big", gpus=8)
TAINT = {"key": "example.com/repair", "effect": "NoSchedule"}
AFTER = {"fixed": "n1", "big": "n0", "a": "n1"}


def scattered(notice=0, **limits):
    """`a` is to move to the last free card of n1, which a thief then wants too."""
    policy = defragmenting({"notice_seconds": notice}, **limits)
    world = World(nodes(2), small("a", "n0"), pod("fixed", gpus=7, on="n1"), policy=policy)
    return world.run(5).create(BIG)


def evictions(world):
    sent = (request for _, request in world.network.sent if request.path.endswith("/eviction"))
    return sum(b'"All"' not in request.body for request in sent)


@pytest.mark.parametrize("standby", [False, True])
@pytest.mark.parametrize("notice", [0, 20])
@pytest.mark.parametrize("crash_after", [None, 1, 10, 25])
def test_the_successor_gets_its_room_whenever_the_leader_fails(crash_after, notice, standby):
    world = scattered(notice)
    world.kubelets.lingers = lambda pod: 15
    if standby:
        world.add_replica()
    if crash_after:
        world.run(crash_after).crash()
    world.run(5).create(pod("thief", gpus=1, nodeSelector={"kubernetes.io/hostname": "n1"}))
    assert world.run(120).bound == AFTER
    assert evictions(world) == 1
    assert not world.all(kinds.ROOM_HOLD)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda world: world.delete(BIG), id="the job is deleted"),
        pytest.param(lambda world: world.create(node("n2")), id="the job starts elsewhere"),
        pytest.param(
            lambda world: world.patch(node("n1"), {"spec": {"unschedulable": True}}),
            id="the new node is cordoned",
        ),
        pytest.param(
            lambda world: world.create(
                pod("urgent", gpus=1, priority=9, nodeSelector={"kubernetes.io/hostname": "n1"})
            ),
            id="the new room is preempted",
        ),
        pytest.param(
            lambda world: world.patch(node("n1"), {"spec": {"taints": [TAINT]}}),
            id="the new node is tainted",
        ),
        pytest.param(
            lambda world: world.create(window("w", START, START + 9000, "n1")),
            id="the new node is booked",
        ),
        pytest.param(
            lambda world: world.patch(pod("a"), {"metadata": {"annotations": {MOVABLE: "false"}}}),
            id="the mark is taken off",
        ),
        pytest.param(
            lambda world: world.create(
                queue("default")
                | {"metadata": {"name": "default", "annotations": {keys.DEFRAGMENT: "false"}}}
            ),
            id="defragmentation is turned off",
        ),
    ],
)
def test_a_move_is_called_off_during_its_notice(change):
    world = scattered(notice=60).run(10)
    assert world.all(kinds.ROOM_HOLD)
    change(world)
    assert world.run(120).bound["a"] == "n0"
    assert (evictions(world), world.all(kinds.ROOM_HOLD)) == (0, [])


@pytest.mark.parametrize("policies", [[], [jobs.on("PodEvicted", "RestartJob")]])
def test_a_volcano_job_moves_whole_and_spends_no_retry(policies):
    task = jobs.task(replicas=2, template=jobs.template(gpus=2))
    job = jobs.vcjob(task, schedulerName="gangline", policies=policies)
    job["metadata"]["annotations"] = {MOVABLE: "true"}
    world = World(node("n0"), job, policy=defragmenting())
    world.controllers = ("job",)
    Housekeeper(world)
    world.run(10).create(node("n1"), pod("fixed", gpus=4, on="n1"), BIG)
    world.run(1).create(pod("thief", gpus=1)).run(120)
    assert sorted(world.bound.values()) == ["n0", "n1", "n1", "n1"]
    assert (world.bound["big"], "thief" in world.bound) == ("n0", False)
    (status,) = (each["status"] for each in world.all(kinds.VOLCANO_JOB))
    assert (status["state"]["phase"], status.get("retryCount", 0)) == ("Running", 0)
    assert not world.all(kinds.ROOM_HOLD)


def test_a_pod_that_tolerates_a_cordon_is_not_sent_to_a_cordoned_node():
    tolerant = {"tolerations": [{"operator": "Exists"}]}
    cluster = node("n0"), node("n1", unschedulable=True), pod("fixed", gpus=7, on="n1")
    waiting = small("a", "n0", **tolerant), pod("big", gpus=8, **tolerant)
    world, decisions = World(cluster, waiting, policy=defragmenting()), []
    world.on_decision.append(decisions.append)
    assert (world.run(120).bound["a"], decisions) == ("n0", [])


def test_a_pod_stays_while_a_member_of_its_group_waits_that_would_take_its_room():
    group, *members = gang("a", 2, minimum=1, gpus=1, on=["n0"], spec={"queue": "q"})
    cluster = nodes(2), queue("q", capability={GPU: "1"}), pod("fixed", gpus=7, on="n1")
    world = World(cluster, group, [movable(each) for each in members], policy=defragmenting())
    assert world.run(5).create(BIG).run(120).bound == {"fixed": "n1", "a-0": "n0"}
    world.workloads.ended.add("a")
    assert world.delete(members[1]).run(120).bound["big"] == "n0"


def test_the_new_room_is_recorded_before_the_pod_is_evicted():
    world, held = scattered(), []

    def note(replica, request):
        if request.path.endswith("/eviction"):
            held.append(len(world.all(kinds.ROOM_HOLD)))

    world.on_request.append(note)
    assert (world.run(120).bound, held) == (AFTER, [1])


@pytest.mark.parametrize("status", [403, 500])
def test_a_move_goes_ahead_if_its_room_cannot_be_recorded(status):
    def refuse(request):
        if "roomholds" in request.path:
            raise RefusedError(status, "no")

    world = scattered()
    world.server.admission.append(refuse)
    assert world.run(60).bound == AFTER


def test_a_new_leader_keeps_to_the_rate_and_the_cooldown():
    world = scattered(pods_per_hour=1).run(30).crash().delete(BIG, pod("fixed"))
    world.create(small("b", "n0", 2), pod("again", gpus=8)).run(3000)
    assert evictions(world) == 1
    assert "again" in world.run(700).bound


def test_moves_keep_their_promises_through_a_storm_of_faults():
    tallies = [MoveSimulation(seed).run().checker.tally for seed in range(7, 12)]
    assert sum(tally["undisturbed moves"] for tally in tallies)


def test_a_notice_to_one_member_does_not_make_its_whole_gang_a_cheap_victim():
    """In this seed the gang was evicted, although taking room that was only held would do."""
    assert MoveSimulation(761).run().checker.tally["evictions"]
