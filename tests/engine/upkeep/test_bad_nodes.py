"""Which nodes are excluded as bad, for how long, and what an admin can do about it."""

import msgspec
import pytest
from msgspec.structs import replace

from gangline.engine import NodeHealth
from gangline.formats import wire
from gangline.formats.pod_wire import PodObject
from gangline.model.maintenance import BadNodes, FailureRule, NodeExclusion
from gangline.model.policy import Policy
from gangline.scheduler.overview.slices import finish
from gangline.server.dashboard.views import node_detail
from tests.support.build import gang, group, node, nodes, pod, window
from tests.support.moves import defragmenting, small
from tests.support.scene import START, Scene, plan, reasons_of

HOUR = 3600
MODEL = "nvidia.com/gpu.product"
CRASH = {"containerStatuses": [{"state": {"terminated": {"reason": "Error", "exitCode": 1}}}]}


def settings(percent=50, **rule):
    bad = BadNodes(conditions=("Xid=True",), failures=FailureRule(**rule), max_percent=percent)
    return Policy(bad_nodes=bad)


def sick(name, status="True", beat="", **options):
    manifest = node(name, **options)
    manifest["status"]["conditions"] = [
        {"type": "Xid", "status": status, "lastHeartbeatTime": beat}
    ]
    return manifest


def excluded(scene):
    return sorted(scene.run().engine.upkeep(NodeHealth).exclusions.closed)


def echo(scene, name):
    """The leader's object comes back through the watch."""
    scene.engine.put(scene.run().engine.upkeep(NodeHealth).exclusions.closed[name], name)


def fail(scene, manifest, status=CRASH):
    scene.apply(manifest)
    info, failed = scene.info(manifest["metadata"]["name"]), {"phase": "Failed"} | status
    body = manifest | {"status": failed, "metadata": manifest["metadata"] | {"uid": info.pod.uid}}
    last = scene.sources["v1", "Pod"].read(wire.decode(msgspec.json.encode(body), PodObject))
    for _ in range(2):  # a finished pod may be updated again
        scene.engine.pod_ending(info, last)
        scene.engine.put_pod(last)
    scene.run()


def fail_three(scene, on="n0", status=CRASH, namespaces="abc", apart=1):
    for i, namespace in enumerate(namespaces):
        fail(scene.run(apart), pod(f"{on}-{i}-{scene.now}", on=on, namespace=namespace), status)
    return scene


def test_a_condition_closes_a_node_until_it_clears():
    scene = Scene(sick("n0"), node("n1"), gang("a", 2, gpus=8), policy=settings()).run()
    assert scene.why("a-0").startswith("NodesExcluded")
    assert "for the condition Xid=True (NodeExclusion n0)" in scene.why("a-0")
    assert not scene.run(5 * HOUR).bound
    assert scene.apply(sick("n0", "False")).run().running == {"a": 2}


def test_a_new_leader_blames_no_node_for_failures_that_it_saw_days_ago(monkeypatch):
    scene = Scene(nodes(2), policy=settings())
    with monkeypatch.context() as standby:
        standby.setattr(scene.engine, "decide", scene.engine.stand_by)
        fail_three(scene, apart=24 * HOUR)
    scene.engine.take_over(scene.now)
    assert excluded(scene) == []


@pytest.mark.parametrize(("status", "moved"), [("True", []), ("False", ["a"])])
def test_no_pod_is_moved_to_a_bad_node_that_is_over_the_cap(status, moved):
    cluster = node("n0"), sick("m"), sick("n1", status)
    running = small("a", "n0"), pod("b", gpus=7, on="n1"), pod("c", gpus=8, on="m")
    policy = replace(defragmenting(), bad_nodes=settings(10).bad_nodes)
    assert Scene(cluster, running, pod("big", gpus=8), policy=policy).run().victims == moved


def test_without_the_settings_a_condition_means_nothing():
    assert Scene(sick("n0"), node("n1"), gang("a", 2, gpus=8)).run().running == {"a": 2}


def test_the_settings_take_effect_when_they_are_reloaded():
    scene = Scene(sick("n0"), node("n1")).run()
    scene.engine.configure(settings())
    assert excluded(scene) == ["n0"]
    scene.engine.configure(Policy(bad_nodes=BadNodes(conditions=("Other=True",))))
    assert excluded(scene) == []


def test_a_heartbeat_wakes_nothing():
    scene = Scene(sick("n0"), node("n1"), gang("a", 2, gpus=8), policy=settings()).run()
    before = scene.decisions
    assert scene.apply(sick("n0", beat="2026-01-01T00:00:10Z")).run().decisions == before


def test_a_pod_that_names_the_cordon_taint_may_test_a_bad_node():
    toleration = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
    burn_in = pod("p", nodeSelector={"kubernetes.io/hostname": "n0"}, tolerations=[toleration])
    assert Scene(sick("n0"), node("n1"), burn_in, policy=settings()).run().bound == {"p": "n0"}


@pytest.mark.parametrize(
    ("percent", "models", "expected"),
    [
        pytest.param(20, "AAAAAaaaaa", ["n0", "n1"], id="a part of the cluster"),
        pytest.param(10, "AAa", ["n0"], id="at least one"),
        pytest.param(100, "AAA", ["n0", "n1"], id="never all"),
        pytest.param(50, "BBaaaaaaAA", ["n0", "n8", "n9"], id="a part of each model"),
        pytest.param(50, "Baaa", [], id="never a model's only node"),
    ],
)
def test_the_cap(percent, models, expected):
    """Each letter is a node's model, and a capital has the condition."""
    cluster = [
        sick(f"n{i}", str(model.isupper()), labels={MODEL: model.lower()})
        for i, model in enumerate(models)
    ]
    assert excluded(Scene(cluster, policy=settings(percent))) == expected


def test_a_node_over_the_cap_is_used_last_and_takes_the_next_free_place():
    scene = Scene(sick("n0"), sick("n1"), node("n2"), pod("a", gpus=8), policy=settings())
    assert scene.run().apply(pod("b", gpus=8)).run().bound == {"a": "n2", "b": "n1"}
    assert excluded(scene.apply(sick("n0", "False"))) == ["n1"]


def test_a_cordoned_node_neither_takes_nor_adds_to_the_cap():
    cluster = sick("n0", unschedulable=True), sick("n1"), sick("n2"), node("n3")
    assert excluded(Scene(cluster, policy=settings())) == ["n1"]


def test_a_condition_goes_before_failures():
    scene = fail_three(Scene(nodes(3), policy=settings()))
    assert excluded(scene) == ["n0"]
    assert excluded(scene.apply(sick("n1"))) == ["n1"]


def ended(reason, code):
    return {"containerStatuses": [{"state": {"terminated": {"reason": reason, "exitCode": code}}}]}


@pytest.mark.parametrize(
    ("status", "counts"),
    [
        (CRASH, True),
        (ended("StartError", 128), True),
        ({"reason": "UnexpectedAdmissionError"}, True),
        (ended("OOMKilled", 137), False),
        (ended("Error", 127), False),
        (CRASH | {"reason": "DeadlineExceeded"}, False),
        (CRASH | {"reason": "Evicted"}, False),
        ({"reason": "OutOfcpu"}, False),
        (CRASH | {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, False),
        (CRASH | {"phase": "Succeeded"}, False),
    ],
)
def test_which_failures_count_against_a_node(status, counts):
    assert bool(excluded(fail_three(Scene(nodes(4), policy=settings()), status=status))) == counts


@pytest.mark.parametrize(
    ("how", "counts"),
    [
        pytest.param({"namespaces": "aab"}, True, id="two namespaces"),
        pytest.param({"namespaces": "ab"}, False, id="too few jobs"),
        pytest.param({"namespaces": "a" * 9}, False, id="one tenant"),
        pytest.param({"apart": 1000}, False, id="too far apart"),
    ],
)
def test_how_many_jobs_must_fail(how, counts):
    assert bool(excluded(fail_three(Scene(nodes(4), policy=settings()), **how))) == counts


def test_the_retries_of_one_owner_are_one_job():
    scene = Scene(nodes(2), policy=settings(namespaces=1))
    owner = {"apiVersion": "v1", "kind": "X", "name": "x", "uid": "x", "controller": True}
    for i in range(5):
        retry = pod(f"p{i}", on="n0")
        retry["metadata"]["ownerReferences"] = [owner]
        fail(scene, retry)
    assert excluded(scene) == []


@pytest.mark.parametrize(("first", "expected"), [(CRASH, ["n2"]), (ended("OOMKilled", 137), [])])
def test_a_gang_blames_only_the_node_on_which_it_failed_first(first, expected):
    scene = Scene(nodes(8), policy=settings())
    for name in "abc":
        scene.apply(group(name, 3, namespace=name))
        for i in (2, 0, 1):
            member = pod(f"{name}-{i}", group=name, namespace=name, on=f"n{i}")
            fail(scene, member, first if i == 2 else CRASH)
    assert excluded(scene) == expected


def test_a_tenant_that_fails_everywhere_cannot_build_on_anothers_failure():
    scene = Scene(nodes(6), policy=settings())
    for i in range(6):
        fail_three(scene, f"n{i}", namespaces="aa")
    assert excluded(fail_three(scene, namespaces="b")) == []


def test_an_exclusion_for_failures_expires_and_wakes_the_waiting():
    scene = fail_three(Scene(nodes(2), policy=settings())).apply(gang("a", 2, gpus=8))
    assert scene.run().why("a-0").startswith("NodesExcluded")
    assert "a" not in scene.run(HOUR - 1).running
    assert scene.engine.next_alarm() == scene.now + 1
    assert scene.run(1).running["a"] == 2


def test_deleting_its_object_lifts_it_and_the_node_starts_afresh():
    scene = fail_three(Scene(nodes(2), policy=settings()))
    echo(scene, "n0")
    scene.engine.remove(NodeExclusion, "n0")
    assert excluded(fail_three(scene, namespaces="ab")) == []
    assert excluded(fail_three(scene, namespaces="c")) == ["n0"]


@pytest.mark.parametrize("leads", [True, False], ids=["leader", "standby"])
def test_a_lifted_condition_is_ignored_for_one_period(leads):
    scene = Scene(sick("n0"), node("n1"), policy=settings())
    record = NodeExclusion(key="n0", since=START, until=START + 60, condition="Xid=True")
    scene.engine.put(record, "n0")
    if leads:
        assert excluded(scene) == ["n0"]
    scene.engine.remove(NodeExclusion, "n0")
    assert excluded(scene) == excluded(scene.run(HOUR - 1)) == []
    assert excluded(scene.run(1)) == ["n0"]


def test_the_late_echo_of_its_own_deletion_lifts_nothing():
    scene = Scene(sick("n0"), node("n1"), policy=settings())
    echo(scene, "n0")
    scene.apply(sick("n0", "False")).run().apply(sick("n0")).run()
    scene.engine.remove(NodeExclusion, "n0")
    assert excluded(scene) == ["n0"]


@pytest.mark.parametrize("policy", [None, settings()], ids=["no settings", "settings"])
@pytest.mark.parametrize(("seconds", "waits"), [(60, {"a-0", "a-1"}), (0, set())])
def test_an_earlier_leaders_exclusion_holds_until_it_expires(policy, seconds, waits):
    spec = {"until": wire.timestamp(START + seconds)}
    record = {"apiVersion": "scheduling.gangline.io/v1alpha1", "kind": "NodeExclusion"}
    record |= {"metadata": {"name": "n0"}, "spec": spec}
    result = plan(nodes(2), record, gang("a", 2, gpus=8), policy=policy)
    assert reasons_of(result) == dict.fromkeys(waits, "NodesExcluded")


def test_nobody_is_evicted_from_an_excluded_node():
    low = pod("low", gpus=8, on="n0"), pod("other", gpus=8, on="n1", priority=9)
    scene = Scene(sick("n0"), node("n1"), low, pod("high", gpus=8, priority=9), policy=settings())
    assert scene.run().victims == []


def test_the_dashboard_of_a_standby_shows_exclusions_and_windows():
    scene = Scene(nodes(2), window("w", 0, 2**33, "n1"))
    scene.engine.put(NodeExclusion(key="n0", since=0, until=START, message="it smokes"), "n0")
    excluded, booked = (finish(node_detail(scene.engine, name, 1)) for name in ("n0", "n1"))
    assert (excluded["state"], booked["state"]) == ("excluded", "booked")
    assert excluded["closures"] == ("excluded until 2026-01-01T00:00:00Z: it smokes",)
    assert "window w" in booked["closures"][0]
