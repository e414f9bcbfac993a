"""`gangline run` on a real API server, under its own service account."""

import yaml

from gangline import manifests
from gangline.formats.kinds import COSCHEDULING_GROUP, VOLCANO_GROUP
from tests.support.build import (
    GPU,
    budget,
    container,
    coscheduled,
    gang,
    group,
    hypernode,
    node,
    nodes,
    pod,
    priority_class,
    queue,
)
from tests.support.upstream import UPSTREAM, needs_upstream


def condition(cluster, name):
    conditions = cluster.get("Pod", name)["status"].get("conditions", [])
    return next((c for c in conditions if c["type"] == "PodScheduled"), {})


def group_status(cluster, name):
    return cluster.get(VOLCANO_GROUP, name).get("status", {})


def events(cluster, reason):
    found = cluster.list("Event", fields=f"reason={reason}")
    return {event["involvedObject"]["name"]: event["message"] for event in found}


def test_gangs_start_whole_and_say_why_they_wait(cluster, scheduler):
    cluster.create(nodes(4), gang("a", 4, gpus=8), gang("b", 4, gpus=8), group("empty", 3))
    running = scheduler()
    assert sorted(cluster.wait_bound(4)) == ["a-0", "a-1", "a-2", "a-3"]
    cluster.wait_until(lambda: group_status(cluster, "a").get("phase") == "Running")
    cluster.wait_until(lambda: group_status(cluster, "empty").get("phase") == "Inqueue")
    cluster.wait_until(lambda: "b-3" in events(cluster, "FailedScheduling"))
    waiting = condition(cluster, "b-3")
    assert (waiting["status"], waiting["reason"]) == ("False", "Unschedulable")
    assert f"4 nodes without 8 {GPU} free" in waiting["message"]
    (shown,) = group_status(cluster, "b")["conditions"]
    assert (shown["type"], shown["reason"]) == ("Unschedulable", "NotEnoughResources")
    assert events(cluster, "Scheduled")["a-0"].startswith("Successfully assigned default/a-0 to n")
    metrics = running.get("/metrics").body.decode()
    assert 'gangline_waiting_pods{queue="default",reason="InsufficientResources"} 4.0' in metrics

    for i in range(4):
        cluster.delete("Pod", f"a-{i}")
    assert sorted(cluster.wait_bound(4)) == ["b-0", "b-1", "b-2", "b-3"]
    cluster.wait_until(lambda: group_status(cluster, "b")["conditions"][0]["type"] == "Scheduled")
    cluster.create(pod("other", schedulerName="other"), pod("last"))
    assert "other" not in cluster.wait_bound(5)


def test_it_schedules_with_no_crds_and_picks_up_upstreams_later(private_cluster, scheduler):
    cluster = private_cluster(crds=False)
    scheduler(on=cluster)
    cluster.create(nodes(2), pod("lone", gpus=1), gang("g", 2, gpus=4)[1:])
    assert cluster.wait_bound(1) == {"lone": "n0"}
    cluster.wait_until(lambda: condition(cluster, "g-0").get("reason") == "GroupMissing")

    theirs = UPSTREAM / "crds/volcano/scheduling.volcano.sh_podgroups.yaml"
    cluster.plane.install(
        [yaml.safe_load(theirs.read_text())] if theirs.exists() else manifests.crds()
    )
    cluster.create(group("g", 2))
    cluster.wait_bound(3)
    cluster.wait_until(lambda: group_status(cluster, "g").get("phase") == "Running")


def test_nothing_is_decided_while_a_kind_cannot_be_listed(cluster, scheduler):
    role = cluster.get("ClusterRole", "gangline")
    rules = [rule for rule in role["rules"] if rule["resources"] != ["poddisruptionbudgets"]]
    cluster.patch("ClusterRole", "gangline", {"rules": rules})
    cluster.create(nodes(1), pod("p"))
    running = scheduler("--resource-sync-timeout", "200ms", wait=False)
    cluster.wait_until(lambda: running.log().count("still loading") >= 3)
    ready = running.get("/readyz")
    assert (ready.status, running.get("/healthz").status) == (503, 200)
    assert b"not loaded: poddisruptionbudgets.policy: 403" in ready.body
    assert cluster.bound() == {}

    cluster.patch("ClusterRole", "gangline", {"rules": role["rules"]})
    assert cluster.wait_bound(1) == {"p": "n0"}


def test_a_coscheduling_group_runs_to_its_end(cluster, scheduler):
    cluster.start_kubelets(default_run_seconds=1)
    cluster.create(nodes(1), coscheduled("g", 2, 2, restartPolicy="Never"))
    scheduler()
    finished = {"phase": "Finished", "running": 0, "succeeded": 2, "failed": 0}
    cluster.wait_until(lambda: cluster.get(COSCHEDULING_GROUP, "g").get("status") == finished)


def test_a_standby_takes_over_from_a_leader_that_stops(cluster, scheduler):
    cluster.create(nodes(1), pod("first", gpus=8))
    leader = scheduler(leader_elect=True)
    cluster.wait_bound(1)
    standby = scheduler(leader_elect=True)
    assert b"gangline_leading 0.0" in standby.get("/metrics").body
    leader.stop()
    cluster.create(pod("second", gpus=8), pod("third"))
    assert sorted(cluster.wait_bound(2)) == ["first", "third"]


def test_a_pod_that_waits_for_quota_does_not_call_for_more_nodes(cluster, scheduler):
    cluster.create(nodes(1), queue("q", capability={GPU: 4}))
    cluster.create([pod(f"p{i}", gpus=3, queue="q") for i in range(2)])
    scheduler()
    cluster.wait_until(lambda: condition(cluster, "p1").get("reason") == "QueueQuota")
    allocated = {GPU: "3", "cpu": "0", "memory": "0", "pods": "1"}
    cluster.wait_until(lambda: cluster.get("Queue", "q")["status"]["allocated"] == allocated)


def test_preemption_waits_for_the_budget_and_holds_the_room_across_a_restart(cluster, scheduler):
    def allow(disruptions):
        status = {"observedGeneration": 1, "disruptionsAllowed": disruptions, "expectedPods": 2}
        status |= {"currentHealthy": 2, "desiredHealthy": 2 - disruptions}
        cluster.patch("PodDisruptionBudget", "b", {"status": status}, subresource="status")

    cluster.create(nodes(1), priority_class("high", 10), budget("b", {"app": "a"}, minAvailable=1))
    cluster.create(gang("low", 2, gpus=4, on=["n0"] * 2, labels={"app": "a"}))
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    for name in ("low-0", "low-1"):
        cluster.patch("Pod", name, {"status": ready}, subresource="status")
    allow(1)
    cluster.create(pod("urgent", gpus=4, priorityClassName="high"))
    first = scheduler()
    cluster.wait_until(lambda: condition(cluster, "urgent").get("reason") == "Unschedulable")
    assert not any("deletionTimestamp" in pod["metadata"] for pod in cluster.list("Pod"))

    allow(2)
    cluster.wait_until(lambda: {"low-0", "low-1"} <= events(cluster, "Evict").keys())
    assert (
        events(cluster, "Evict")["low-0"]
        == "Evicted for default/urgent: its priority 0 is below 10"
    )
    cluster.wait_until(lambda: cluster.get("Pod", "urgent")["status"].get("nominatedNodeName"))
    first.stop()
    cluster.delete("Pod", "low-0")
    cluster.create(pod("a-thief", gpus=4, priorityClassName="high"))
    scheduler()
    cluster.wait_until(lambda: condition(cluster, "a-thief"))
    cluster.delete("Pod", "low-1")
    cluster.wait_until(lambda: "urgent" in cluster.bound())


@needs_upstream
def test_upstreams_hypernodes_and_subgroups(cluster, scheduler):
    for name in ("hypernodes-three-tier-adapted", "hypernode-label-match", "podgroup-subgroups"):
        cluster.kubectl("create", "-f", UPSTREAM / f"examples/volcano/{name}.yaml")
    job = "network-topology-job"
    cluster.create(nodes(8, "node"), node("labelled", labels={"topology-rack": "rack-0"}))
    cluster.create(pod("busy", gpus=8, on="node0"))
    for task, size in (("task0", 3), ("task1", 2)):
        labels = {"volcano.sh/task-spec": task, "volcano.sh/partition-id": "0"}
        cluster.create([pod(f"{task}-{i}", gpus=4, group=job, labels=labels) for i in range(size)])
    scheduler()
    bound = cluster.wait_bound(6)
    assert {bound[f"task0-{i}"] for i in range(3)} == {"node2", "node3"}
    assert {bound[f"task1-{i}"] for i in range(2)} == {"node1"}

    def recorded():
        annotations = cluster.get(VOLCANO_GROUP, job)["metadata"].get("annotations", {})
        return annotations.get("volcano.sh/job-allocated-hypernode")

    cluster.wait_until(lambda: recorded() == "s4")
    cluster.wait_until(
        lambda: cluster.get("HyperNode", "rack-0").get("status", {}).get("nodeCount") == 1
    )

    cluster.create(hypernode("twin", 2, children=["s0"]))
    cluster.wait_until(
        lambda: "more than one parent" in events(cluster, "InvalidTopology").get("s0", "")
    )


def test_a_resize_holds_its_room_while_deferred_and_frees_it_once_done(cluster, scheduler):
    def resize(cpu):
        body = {"spec": {"containers": [container(cpu=cpu)]}}
        cluster.patch("pods", "a", body, subresource="resize", strategic=True)

    cluster.start_kubelets()
    cluster.create(node("n", cpu=8), pod("a", cpu=4, on="n"), pod("b", cpu=2, on="n"))
    for name in "ab":
        cluster.wait_phase(name, "Running")
    resize(7)
    cluster.wait_until(lambda: "Deferred" in str(cluster.get("pods", "a")["status"]))
    cluster.create(pod("c", cpu=2))
    scheduler()
    cluster.wait_until(lambda: "without 2 CPUs free" in condition(cluster, "c").get("message", ""))
    resize(1)
    cluster.create(pod("d", cpu=3))
    for name in "cd":
        cluster.wait_phase(name, "Running")
    assert "PodResizePending" not in str(cluster.get("pods", "a")["status"])
