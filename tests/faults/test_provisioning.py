"""Gangs ask an autoscaler for nodes and keep them. The tests play the autoscaler."""

import pytest
from msgspec.structs import replace

from gangline.formats import kinds
from gangline.model.api import Change
from gangline.model.policy import Policy
from gangline.model.provisioning import Provisioning
from tests.faults.memory import remembered
from tests.faults.network import Fate, error
from tests.faults.objects import annotations_of, condition_of, name_of, stamp
from tests.faults.world import World
from tests.support import workloads as w
from tests.support.build import flatten, gang, group, node, nodes, pod, priority_class, queue
from tests.support.scene import ALL_IN_SLICES

REQUEST, TEMPLATE = kinds.PROVISIONING_REQUEST, kinds.POD_TEMPLATE
CLASS = "best-effort-atomic-scale-up.autoscaling.x-k8s.io"
CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"
HOLD = 900
POLICY = Policy(provisioning=Provisioning(CLASS, {"a": "b"}))


def asking(*manifests):
    """The nodes among them are older than any request."""
    old = [each for each in flatten(manifests) if each["kind"] == "Node"]
    others = [each for each in flatten(manifests) if each["kind"] != "Node"]
    return World(old, policy=POLICY).run(5).create(others).run(10)


def answer(world, condition, requests=None):
    for request in requests or world.all(REQUEST):
        new = {"type": condition, "status": "True", "lastTransitionTime": stamp(int(world.now))}
        old = request.get("status", {}).get("conditions", [])
        world.patch(request, {"status": {"conditions": [*old, new]}})
    return world.run(3)


def marks(world):
    return {annotations_of(each).get(CONSUMES) for each in world.all(kinds.POD)}


def reasons(world):
    return {condition_of(each, "PodScheduled").get("reason") for each in world.all(kinds.POD)}


def created(world):
    return len(world.sent("POST", "/provisioningrequests"))


def test_a_gang_asks_for_its_minimum_once_and_leaves_nothing_behind():
    container = {"name": "main", "image": "i", "env": [{"name": "TOKEN", "value": "secret"}]}
    launcher = pod("g-launcher", group="g", task="launcher", containers=[container])
    spec = {"minTaskMember": {"launcher": 1}}
    world = asking(gang("g", 4, minimum=3, spec=spec, gpus=8), launcher)
    (request,) = world.all(REQUEST)
    assert (request["spec"]["provisioningClassName"], request["spec"]["parameters"]) == (
        CLASS,
        {"a": "b"},
    )
    counts = {}
    for each in request["spec"]["podSets"]:
        template = world.get(TEMPLATE, each["podTemplateRef"]["name"])
        counts[template["template"]["spec"]["containers"][0]["image"]] = each["count"]
        assert template["metadata"]["ownerReferences"] == request["metadata"]["ownerReferences"]
        assert "secret" not in str(template)
    assert counts == {"worker": 2, "i": 1}
    (owner,) = request["metadata"]["ownerReferences"]
    assert owner["uid"] == world.get(kinds.VOLCANO_GROUP, "g")["metadata"]["uid"]
    assert marks(world) == {name_of(request)}
    assert f"ProvisioningRequest {name_of(request)}: no autoscaler has" in world.why("g-0")
    world.crash().run(600).create(nodes(2)).run(10)
    assert (world.running, created(world)) == ({"g": 3}, 1)
    assert world.all(REQUEST) == world.all(TEMPLATE) == []
    assert CONSUMES not in annotations_of(world.pod("g-3"))  # it may now get a node of its own
    world.delete(world.all(kinds.POD), group("g", 3)).run(120)
    assert list(remembered(world.core)) == []


@pytest.mark.parametrize("crashes", [False, True], ids=["one leader", "a failover at each node"])
@pytest.mark.parametrize("provisioned", [False, True], ids=["unanswered", "provisioned"])
def test_nodes_that_arrive_one_at_a_time_are_kept_from_every_other_job(crashes, provisioned):
    rivals = pod("old", gpus=8), pod("urgent", gpus=8, priority=9), pod("other", gpus=8, queue="b")
    world = asking(queue("b"), rivals).run(400).create(gang("g", 3, gpus=8)).run(10)
    if provisioned:
        answer(world, "Provisioned")
    for new in nodes(2):
        (world.crash() if crashes else world).create(new).run(200)
        assert world.running == {}
    assert "nominatedNodeName" not in world.pod("g-0")["status"]
    assert "room is kept" in world.why("g-0")
    world.policy = replace(POLICY, preempt=False, reclaim=False)
    world.core.engine.configure(world.policy)
    assert world.create(node("last")).run(5).running == {"g": 3}


def test_nodes_are_kept_while_decisions_are_made_in_the_background():
    world = World(pod("a", gpus=8), gang("g", 3, gpus=8), policy=POLICY)
    world.limits = ALL_IN_SLICES
    for new in nodes(3):
        assert world.run(400).running == {}
        world.create(new)
    assert world.run(60).running == {"g": 3}


def test_no_pod_is_unschedulable_before_it_names_the_request():
    world = World(gang("g", 2, gpus=8), policy=POLICY)
    world.network.rules.append(lambda r: Fate(5, 6) if r.path.endswith("requests") else None)
    assert reasons(world.run(4)) == {"NoMatchingNode"}
    assert reasons(world.run(10)) == {"Unschedulable"}


@pytest.mark.parametrize("crashes", [False, True], ids=["one leader", "a failover"])
def test_a_workload_asks_for_its_later_stages_too(crashes):
    later = w.template(gpus=4, nodeSelector={"a": "b"})
    owner = w.jobset("g", w.replicated("lead", 1), w.replicated("rest", 2, 1, later, lead="Ready"))
    world = asking(pod("rival", gpus=4), owner)
    owner = world.get(kinds.JOBSET, "g")
    job = world.server.create(w.jobset_job(owner, "lead"))
    world.create([w.owned(each, job) for each in w.jobset_pods(owner, "lead")]).run(10)
    (request,) = world.all(REQUEST)
    assert request["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"]
    (name,) = (s["podTemplateRef"]["name"] for s in request["spec"]["podSets"] if s["count"] == 2)
    spec = world.get(TEMPLATE, name)["template"]["spec"]
    assert spec["nodeSelector"] == {"a": "b"}
    assert spec["containers"][0]["resources"]["requests"] == {"nvidia.com/gpu": "4"}
    (world.crash() if crashes else world).create(node("n0", labels={"a": "b"})).run(60)
    assert (world.running, created(world)) == ({}, 1)
    assert world.create(node("n1")).run(10).running == {"g": 1}
    assert world.all(REQUEST) == []


def test_only_the_room_that_the_gang_needs_is_kept():
    world = asking(gang("g", 3, gpus=6)).create(node("n"), pod("a", gpus=2), pod("b", gpus=2))
    assert world.run(5).running == {"a": 1}


def test_room_that_was_free_is_kept_only_once_the_rest_is_ordered():
    world = asking(nodes(2), gang("g", 4, gpus=8)).create(pod("a", gpus=8)).run(5)
    answer(world, "Provisioned").create(pod("b", gpus=8))
    assert world.run(5).running == {"a": 1}


def test_kept_room_does_not_make_a_gang_mix_gpu_models():
    a, b = ({"labels": {"nvidia.com/gpu.product": model}} for model in "ab")
    world = asking(nodes(2, **a), pod("busy", gpus=8, on="n0"), gang("g", 2, gpus=8))
    answer(world, "Provisioned").create(node("b0", **b)).run(5).create(pod("small", gpus=8))
    assert world.run(5).bound == {"busy": "n0", "small": "n1"}
    assert world.create(node("b1", **b)).run(5).running["g"] == 2


def test_two_gangs_do_not_split_the_nodes_that_were_ordered_for_one():
    world = asking(gang("a", 2, gpus=8), gang("b", 2, gpus=8)).create(node("n0")).run(5)
    second = [r for r in world.all(REQUEST) if r["metadata"]["ownerReferences"][0]["name"] == "b"]
    assert answer(world, "Provisioned", second).create(node("n1")).run(5).running == {"b": 2}


def test_a_gang_evicts_nobody_while_its_nodes_are_on_their_way():
    urgent = gang("g", 2, gpus=8, spec={"priorityClassName": "high"})
    world = asking(node("old"), pod("low", gpus=8, on="old"), priority_class("high", 9), urgent)
    answer(world, "Provisioned").create(node("n0")).run(60).create(node("n1"))
    assert world.run(5).running == {"low": 1, "g": 2}


@pytest.mark.parametrize("ending", ["Failed", "BookingExpired", "CapacityRevoked"])
def test_an_ended_request_frees_the_nodes_and_is_made_again_ever_more_slowly(ending):
    world = asking(gang("g", 2, gpus=8)).create(node("n"), pod("a", gpus=8)).run(5)
    assert world.running == {}
    for made, pause in enumerate((60, 120, 240), 1):
        assert answer(world, ending).running == {"a": 1}
        assert f"has ended ({ending})" in world.why("g-0")
        assert created(world.crash().run(pause - 10)) == made
        assert created(world.run(15)) == made + 1
    assert len(world.all(REQUEST)) == len(world.all(TEMPLATE)) == 1


def test_a_new_node_is_kept_for_the_hold_time_and_a_failover_does_not_renew_it():
    world = asking(gang("g", 2, gpus=8)).create(node("n"), pod("a", gpus=8))
    assert world.run(HOLD / 2).crash().run(HOLD / 2 - 5).running == {}
    assert world.run(10).running == {"a": 1}


def test_a_tenant_who_renews_its_request_does_not_hold_nodes_for_ever():
    world = asking(node("n"), gang("g", 2, gpus=8))
    answer(world, "Provisioned").create(pod("a", gpus=8))
    for _ in range(HOLD // 100):
        assert world.running == {}
        world.run(100)
        for request in world.all(REQUEST):
            fresh = {"type": "Provisioned", "status": "True"}
            world.delete(request).create(request | {"status": {"conditions": [fresh]}})
    assert world.run(5).running == {"a": 1}


def test_a_forged_request_holds_nothing_beyond_quota():
    world = asking(queue("q"), gang("g", 3, gpus=8, spec={"queue": "q"}))
    (request,) = answer(world, "Provisioned").all(REQUEST)
    world.patch(queue("q"), {"spec": {"capability": {"nvidia.com/gpu": "16"}}}).run(5)
    assert (world.all(REQUEST), marks(world)) == ([], {None})
    request["metadata"] |= {"finalizers": ["example.com/stay"]}
    assert world.create(request, nodes(2), gang("a", 2, gpus=8)).run(1).running == {"a": 2}


def test_a_forged_request_gets_nobody_elses_template_deleted():
    world = asking(
        gang("g", 2, gpus=8), TEMPLATE.typed(metadata={"name": "t", "namespace": "default"})
    )
    (request,) = world.all(REQUEST)
    world.patch(request, {"spec": {"podSets": [{"podTemplateRef": {"name": "t"}}]}})
    world.delete(gang("g", 2)).run(5)
    assert (world.all(REQUEST), list(map(name_of, world.all(TEMPLATE)))) == ([], ["t"])


def test_a_gang_that_changes_shape_asks_anew_but_cannot_make_a_loop():
    world = asking(gang("g", 3, minimum=2, gpus=8))
    world.patch(group("g", 3), {"spec": {"minMember": 3}}).run(10)
    assert [each["spec"]["podSets"][0]["count"] for each in world.all(REQUEST)] == [3]
    assert len(world.all(TEMPLATE)) == 1
    for turn in range(200):
        world.patch(group("g", 3), {"spec": {"minMember": 2 + turn % 2}}).run(3)
    assert created(world) <= 8


def test_turning_the_setting_off_withdraws_everything():
    world = asking(gang("g", 2, gpus=8)).create(node("n"), pod("a", gpus=8)).run(5)
    world.policy = Policy()
    assert world.crash().run(10).running == {"a": 1}
    assert (world.all(REQUEST), world.all(TEMPLATE), marks(world)) == ([], [], {None})


def test_a_request_that_is_refused_is_reported_and_the_pods_are_left_to_an_ordinary_scale_up():
    world, refused = World(gang("g", 2, gpus=8), policy=POLICY), Fate(None, reply=error(403))
    world.network.rules.append(lambda r: refused if r.path.endswith("requests") else None)
    assert "it cannot ask for nodes" in world.run(600).why("g-0")
    assert (world.all(TEMPLATE), marks(world), reasons(world)) == ([], {None}, {"Unschedulable"})
    assert created(world) <= 8
    world.network.rules.clear()
    assert len(world.run(700).all(REQUEST)) == 1


@pytest.mark.parametrize(
    ("listing", "text"), [(b"", "is not installed"), (b'{"forbidden":true}', "role does not allow")]
)
def test_a_kind_that_is_absent_or_forbidden_is_named_and_may_come_later(listing, text):
    world = asking(node("n"))
    world.leader.receive(REQUEST, Change.LIST_STARTED, listing)
    world.leader.receive(REQUEST, Change.LIST_FINISHED, b"")
    world.create(gang("g", 2, gpus=8), pod("a", gpus=8)).run(60)
    assert text in world.why("g-0")
    assert "provisioningrequests.autoscaling.x-k8s.io" in world.why("g-0")
    assert (world.running, created(world), marks(world)) == ({"a": 1}, 0, {None})
    assert reasons(world) == {"Unschedulable", None}
    world.leader.watches[REQUEST].relist()
    assert created(world.run(30)) == 1
