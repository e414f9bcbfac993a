"""What a tenant's own objects can and cannot change. docs/tenancy.md states the rules."""

import pytest
from msgspec.structs import replace

from gangline.formats import keys, terms
from gangline.model.pods import Phase
from gangline.model.reasons import Reason, Refusal
from tests.support.build import GPU, budget, gang, group, node, nodes, pod, priority_class, queue
from tests.support.scene import ALL_IN_SLICES, PASSED, Scene, evicted, nodes_of, plan, reasons_of

SMALL = queue("small", capability={GPU: 8})
VETO = {keys.PREEMPTABLE: "false"}
DAEMON = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d", "controller": True}


def held(scene, name):
    return scene.engine.queues.allocated(name).get(GPU, 0) // 1000


def namespace(name, default):
    meta = {"name": name, "annotations": {keys.QUEUE_NAME: default}}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": meta}


def only(name, namespaces, **spec):
    return queue(name, annotations={keys.QUEUE_NAMESPACES: namespaces}, **spec)


def owned(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [DAEMON]}}


def mine(**options):
    return pod("mine", gpus=8, on="n0", **{"group": "g"} | options)


G = group("g", 1, queue="small")
# What the group and the pod are afterwards.
EDITS = {
    "the pod leaves its group": (G, mine(group=None, queue="nowhere")),
    "the pod names another group": (G, mine(group="other")),
    "the group moves": (group("g", 1, queue="default"), mine()),
    "the group is deleted": (None, mine()),
    "the group gets a veto": (group("g", 1, queue="small", annotations=VETO), mine()),
    "the pod gets a veto": (G, mine(annotations=VETO)),
    "the pod gets a cooldown": (G, mine(annotations={keys.COOLDOWN: "999h"})),
    "the pod gets a malformed option": (G, mine(annotations={keys.RUN_TIME: "soon"})),
    "the pod gets a DaemonSet": (G, owned(mine())),
}


@pytest.mark.parametrize("how", ["we bound it", "in slices", "we restarted", "it has no record"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_bound_pod_keeps_its_queue_and_can_still_be_evicted(edit, how):
    first = mine() if how == "it has no record" else pod("mine", gpus=8, group="g")
    limits = ALL_IN_SLICES if how == "in slices" else None
    scene = Scene(node("n0"), SMALL, G, first, limits=limits).run()
    new_group, new_pod = EDITS[edit]
    if how == "we restarted":
        meta = new_pod["metadata"]
        record = meta.get("annotations", {}) | terms.annotations(scene.info("mine").pod.terms)
        new_pod = new_pod | {"metadata": meta | {"annotations": record}}
        scene = Scene(new_pod, node("n0"), SMALL, new_group or ())
    else:
        (scene.apply(new_group) if new_group else scene.delete(G)).apply(new_pod)
    scene.apply(node("n1"), pod("more", gpus=8, queue="small")).run()
    assert held(scene, "small") == 8
    assert scene.why("more").startswith("QueueQuota")
    assert scene.apply(pod("urgent", gpus=8, queue="small", priority=9)).run().victims == ["mine"]


def test_a_class_that_never_existed_does_not_protect_a_bound_group():
    scene = Scene(node("n0"), gang("g", 1, gpus=8)).run()
    scene.apply(group("g", 1, priorityClassName="x"), pod("urgent", gpus=8, priority=9))
    assert scene.run().victims == ["g-0"]


def test_a_forged_record_changes_nothing_while_we_run():
    forged = {keys.BOUND_AS: '{"queue": "other", "evictable": false}'}
    scene = Scene(node("n0"), SMALL, pod("mine", gpus=8, queue="small", annotations=forged)).run()
    assert held(scene.apply(mine(group=None, annotations=forged)), "small") == 8


@pytest.mark.parametrize(
    "record",
    [
        "[",
        '{"queue": ""}',
        '{"queue": "x", "group": "theirs/g"}',
        f'{{"queue": "x", "priority": {2**60}}}',
    ],
)
def test_a_record_that_cannot_be_ours_is_ignored(record):
    assert (
        held(Scene(node("n0"), SMALL, G, mine(annotations={keys.BOUND_AS: record})), "small") == 8
    )


def test_pods_of_one_group_that_were_bound_in_two_queues_count_in_each():
    records = {q: {keys.BOUND_AS: f'{{"queue": "{q}", "group": "default/g"}}'} for q in "ab"}
    pods = [pod(q, gpus=4, on="n0", group="g", annotations=records[q]) for q in "ab"]
    scene = Scene(node("n0"), queue("a"), queue("b"), G, pods)
    assert (held(scene, "a"), held(scene, "b")) == (4, 4)


def test_a_gang_moves_only_once_its_bound_pods_have_ended():
    scene = Scene(nodes(3), SMALL, queue("big"), G, pod("g-0", gpus=8, group="g")).run()
    scene.apply(group("g", 1, queue="big"), pod("g-1", gpus=8, group="g")).run()
    assert scene.why("g-1").startswith("QueueQuota: queue small")
    scene.update(scene.info("g-0"), terminating=True)
    assert "moves to queue big" in scene.run().why("g-1")
    scene.apply(pod("next", gpus=8, queue="small")).run().reap()
    assert sorted(scene.run().bound) == ["g-1", "next"]
    assert (held(scene, "small"), held(scene, "big")) == (8, 8)


@pytest.mark.parametrize("lands", [True, False])
def test_a_group_that_moves_while_its_bind_is_on_the_way(lands):
    scene = Scene(nodes(2), SMALL, queue("big"), G, pod("g-0", gpus=8, group="g"))
    [info] = scene.engine.decide(scene.now).placed
    scene.apply(group("g", 1, queue="big"), pod("next", gpus=8, queue="small")).run()
    assert scene.why("next").startswith("QueueQuota")
    if lands:
        scene.engine.put_pod(replace(info.pod, node=scene.ledger.node_of(info), terms=None))
    else:
        scene.engine.bind_failed(info, Refusal(Reason.BIND_FAILED, ""), scene.now)
    assert sorted(scene.run(5).bound) == (["g-0"] if lands else ["g-0", "next"])
    assert (held(scene, "small"), held(scene, "big")) == (8, 0 if lands else 8)


def test_a_gang_whose_group_is_gone_is_evicted_whole():
    scene = Scene(node("n0"), gang("g", 2, gpus=4)).run().delete(G)
    assert scene.apply(pod("urgent", gpus=1, priority=1)).run().victims == ["g-0", "g-1"]


@pytest.mark.parametrize(
    ("objects", "named", "home"),
    [
        pytest.param([queue("q"), namespace("a", "q")], None, "q", id="the namespace's default"),
        pytest.param(
            [queue("q"), namespace("a", "q")], "default", "q", id="default counts as none"
        ),
        pytest.param([queue("r"), namespace("a", "q")], "r", "r", id="a named queue prevails"),
        pytest.param([only("q", "b, a")], "q", "q", id="listed"),
        pytest.param([only("q", "*")], "q", "q", id="a wildcard"),
        pytest.param([only("q", "b")], "q", None, id="not listed"),
        pytest.param([only("q", "")], "q", None, id="nobody is listed"),
        pytest.param([only("default", "b")], None, None, id="the default queue"),
        pytest.param([only("root", "b"), queue("q")], "q", None, id="the root's list"),
        pytest.param([only("p", "b"), only("q", "a", parent="p")], "q", None, id="no widening"),
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_which_queue_takes_a_namespaces_work(objects, named, home, grouped):
    work = pod("p-0", gpus=1, namespace="a", queue=named)
    if grouped:
        work = gang("p", 1, gpus=1, namespace="a", spec={"queue": named or ""})
    for scene in (Scene(objects, work), Scene(work, objects), Scene(work, objects[::-1])):
        scene.apply(node("n0")).run()
        assert held(scene, home) == 1 if home else scene.why("p-0").startswith("QueueForbidden")
    assert reasons_of(plan(node("n0"), objects, work)) == (
        {} if home else {"p-0": "QueueForbidden"}
    )


@pytest.mark.parametrize("ends", ["fails", "is deleted"])
@pytest.mark.parametrize("spec", [{}, {"priorityClassName": "high"}], ids=["no class", "a class"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_barred_jobs_demand_leaves_the_queue_with_its_last_bound_pod(ends, spec, size):
    made = gang("p", size, gpus=1, spec={"queue": "q", **spec})
    scene = Scene(node("n0"), priority_class("high", 5), queue("q"), made).run()
    scene.apply(only("q", "others"), pod("retry", gpus=8, group="p")).run()
    assert scene.engine.queues.shares(GPU).get("q")
    for each in made[1:]:
        if ends == "fails":
            scene.update(scene.info(each["metadata"]["name"]), phase=Phase.FAILED)
        else:
            scene.delete(each)
    assert scene.run().why("retry").startswith("QueueForbidden")
    assert not scene.engine.queues.shares(GPU).get("q")


def test_a_queue_that_opens_to_a_namespace_wakes_its_work_and_keeps_it():
    scene = Scene(node("n0"), only("q", "b"), pod("p", gpus=1, queue="q")).run()
    assert held(scene.apply(only("q", "default")).run(), "q") == 1
    assert held(scene.apply(only("q", "b")).run(), "q") == 1


def test_a_pinned_pod_does_not_use_up_a_queue_that_bars_it():
    scene = Scene(node("n0"), only("q", "b"), pod("p", gpus=8, queue="q", on="n0"))
    assert (held(scene, "q"), held(scene, "default")) == (0, 8)


def rationed(*values, operator="In"):
    scope = {"scopeName": "PriorityClass", "operator": operator, "values": list(values)}
    spec = {"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [scope]}}
    meta = {"name": "rationed", "namespace": "default"}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": meta, "spec": spec}


@pytest.mark.parametrize(
    ("named", "quota", "priority"),
    [
        pytest.param("", (), 7, id="no class"),
        pytest.param("high", (), 100, id="a class"),
        pytest.param("high", rationed("high"), 7, id="a rationed class"),
        pytest.param("high", rationed("low", operator="NotIn"), 7, id="all but one are rationed"),
        pytest.param("high", rationed("low"), 100, id="another is rationed"),
        pytest.param("low", rationed("low"), 1, id="a rationed class may lower it"),
        pytest.param("system-node-critical", (), 7, id="a system class"),
    ],
)
def test_a_groups_priority(named, quota, priority):
    values = {"low": 1, "high": 100, "system-node-critical": 2_000_001_000}
    classes = [priority_class(*each) for each in values.items()]
    work = gang("g", 2, priority=7, spec={"priorityClassName": named})
    for scene in (Scene(classes, quota, work), Scene(work[::-1], classes, quota)):
        assert scene.info("g-0").job.priority == priority


@pytest.mark.parametrize(("recorded", "first"), [(True, "g-1"), (False, "theirs")])
def test_only_a_member_that_we_bound_gives_a_gang_first_call(recorded, first):
    record = {keys.BOUND_AS: '{"queue": "default", "group": "default/g"}'} if recorded else {}
    members = pod("g-0", group="g", on="n0", annotations=record), pod("g-1", gpus=8, group="g")
    theirs = queue("b", priority=10), pod("theirs", gpus=8, queue="b")
    scene = Scene(node("n0"), group("g", 2), members, theirs)
    assert [info.pod.name for info in scene.step().placed] == [first]


def test_a_pinned_member_brings_no_reservation_forward():
    scene = Scene(nodes(1), pod("old", gpus=8, on="n0"), gang("g", 2, gpus=8, on=["n9"])).run()
    assert scene.info("g-1").job.reservation is None
    assert scene.run(300).info("g-1").job.reservation


@pytest.mark.parametrize("deadline", [0, 60])
@pytest.mark.parametrize(
    ("annotations", "more", "protected"),
    [
        pytest.param({}, (), False, id="it can be evicted"),
        pytest.param({keys.COOLDOWN: "30s"}, (), False, id="a short cooldown"),
        pytest.param({keys.COOLDOWN: "30m"}, (), True, id="a long cooldown"),
        pytest.param(VETO, (), True, id="a veto"),
        pytest.param({}, budget("b", {"app": "x"}, maxUnavailable=0), True, id="a budget"),
        pytest.param({}, queue("default", reclaimable=False), True, id="its queue"),
    ],
)
def test_protected_work_backfills_only_by_its_deadline(annotations, more, protected, deadline):
    old = pod("old", gpus=8, on="n0", annotations={keys.RUN_TIME: "7h"})
    scene = Scene(nodes(2), old, gang("big", 2, gpus=8)).run().run(PASSED)
    annotations = annotations | {keys.RUN_TIME: "1m"}
    options = {"labels": {"app": "x"}, "activeDeadlineSeconds": deadline}
    scene.apply(more, pod("late", gpus=8, annotations=annotations, **options)).run()
    assert ("late" in scene.bound) == (not protected or deadline > 0)


@pytest.mark.parametrize(("cooldown", "started"), [("10m", 2), ("2h", 1)])
def test_a_long_cooldown_does_not_borrow(cooldown, started):
    pods = [pod(name, gpus=8, queue="a", annotations={keys.COOLDOWN: cooldown}) for name in "xy"]
    assert len(nodes_of(plan(nodes(2), queue("a", deserved={GPU: 8}), pods))) == started


def test_a_group_with_no_class_is_reclaimed_by_its_pods_priority():
    classes = priority_class("low", 10), priority_class("prod", 1000)
    serve = gang("serve", 1, gpus=8, on=["n0"], priorityClassName="prod", spec={"queue": "a"})
    batch = gang("batch", 1, gpus=8, on=["n1"], spec={"queue": "a", "priorityClassName": "low"})
    queues = [queue(name, deserved={GPU: 8}) for name in "ab"]
    result = plan(nodes(2), classes, queues, serve, batch, pod("b", gpus=8, queue="b"))
    assert evicted(result) == ["batch-0"]


def dependent_of(scene, name, manifest):
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": scene.info(name).pod.uid}
    manifest["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    return manifest


SHIELDS = {
    "a member": lambda _: pod("tiny", group="g", annotations=VETO),
    "a member in a cooldown": lambda _: pod("tiny", group="g", annotations={keys.COOLDOWN: "99h"}),
    "a dependent": lambda s: dependent_of(s, "g-0", pod("tiny", queue="a", annotations=VETO)),
    "a dependent in another queue": lambda s: dependent_of(s, "g-0", pod("tiny", queue="b")),
}


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])
@pytest.mark.parametrize(("deserved", "victims"), [(8, ["g-0", "g-1"]), (16, [])])
@pytest.mark.parametrize("shield", SHIELDS)
def test_a_small_pods_veto_covers_a_gang_only_within_its_quota(shield, deserved, victims, limits):
    queues = queue("a", deserved={GPU: deserved}), queue("b", deserved={GPU: 8})
    mine = gang("g", 2, gpus=8, spec={"queue": "a"})
    scene = Scene(nodes(2, labels={"fast": "yes"}), queues, mine, limits=limits).run()
    # With this pod the queue borrows in either case, but not where the other queue needs room.
    scene.apply(node("slow"), pod("other", gpus=8, queue="a")).run()
    scene.apply(SHIELDS[shield](scene)).run().apply(group("g", 3 - ("dep" in shield), queue="a"))
    scene.apply(pod("owed", gpus=8, queue="b", nodeSelector={"fast": "yes"})).run(1)
    assert scene.victims == victims
    assert "tiny" in scene.bound


def test_a_member_that_is_being_bound_is_not_left_behind_by_its_gang():
    queues = queue("a", deserved={GPU: 0}), queue("b", deserved={GPU: 8})
    scene = Scene(node("n0"), queues, gang("g", 3, gpus=2, spec={"queue": "a"})).run()
    binding = scene.apply(pod("g-3", gpus=2, group="g")).engine.decide(scene.now)
    assert scene.apply(pod("owed", gpus=6, queue="b")).run(1).victims == []
    scene.carry_out(binding)
    assert scene.run(5).victims == ["g-0", "g-1", "g-2", "g-3"]


def test_a_members_veto_still_covers_its_gang_in_its_own_queue_and_where_it_has_no_record():
    queues = queue("a", deserved={GPU: 0}), queue("b", deserved={GPU: 8})
    for on, claim in ((None, {"queue": "a", "priority": 9}), ("n0", {"queue": "b"})):
        members = (
            pod("big", gpus=8, group="g", on=on),
            pod("tiny", group="g", on="n0", annotations=VETO),
        )
        scene = Scene(node("n0"), queues, group("g", 2, queue="a"), members).run()
        assert scene.apply(pod("new", gpus=8, **claim)).run(1).victims == []
        assert "big" in scene.bound


@pytest.mark.parametrize("named", ["", "high"])
@pytest.mark.parametrize(
    ("quota", "small", "large", "priority"),
    [
        pytest.param(rationed("high"), 100, 7, 7, id="one small pod has the rationed class"),
        pytest.param(rationed("high"), 7, 100, 100, id="the pods with GPUs have it"),
        pytest.param(rationed("low"), 100, 7, 100, id="it is not rationed"),
    ],
)
def test_one_pod_does_not_lift_its_group_to_a_rationed_class(named, quota, small, large, priority):
    classes = priority_class("high", 100), priority_class("low", 1)
    work = gang("g", 2, gpus=4, priority=large, spec={"priorityClassName": named})
    work.append(pod("small", group="g", priority=small))
    for scene in (Scene(classes, quota, work), Scene(work[::-1], classes, quota)):
        assert scene.info("small").job.priority == priority


def test_a_small_owner_is_not_evicted_from_under_larger_pods_that_have_a_veto():
    queues = queue("a", deserved={"cpu": 8}), queue("b", deserved={"cpu": 1})
    scene = Scene(node("n0", cpu=9), queues, pod("driver", cpu=1, queue="a")).run()
    executor = pod("executor", cpu=8, queue="a", annotations=VETO)
    scene.apply(dependent_of(scene, "driver", executor)).run()
    assert scene.apply(pod("owed", cpu=1, queue="b")).run(1).running == {"driver": 1, "executor": 1}
