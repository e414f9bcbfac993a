"""Restarts, lost nodes, spares, notice and time limits, on a real API server."""

import json
import subprocess
import time

from gangline.formats import wire
from gangline.formats.kinds import ROOM_HOLD, VOLCANO_JOB
from gangline.sandbox.pod_status import RUN_SECONDS
from tests.cluster.support import GANGLINE, environment
from tests.support import dra
from tests.support.build import gang, node, nodes, pod, priority_class, queue
from tests.support.jobs import on, task, template, vcjob

RACK = "example.com/rack"
IN_ONE_RACK = {"kueue.x-k8s.io/podset-required-topology": RACK}


def racks(*sizes):
    return [
        node(f"r{rack}n{i}", labels={RACK: f"r{rack}"})
        for rack, size in enumerate(sizes)
        for i in range(size)
    ]


def batch_job(pods, *, gpus=8, spec=None, annotations=None):
    made = template(
        annotations,
        {"schedulerName": "gangline", "restartPolicy": "Never"} | (spec or {}),
        gpus=gpus,
    )
    meta = {"name": "j", "namespace": "default"}
    meta["annotations"] = {"scheduling.volcano.sh/group-min-member": str(pods)}
    spec = {"parallelism": pods, "completions": pods, "template": made}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": meta, "spec": spec}


def configured(tmp_path, **rules):
    path = tmp_path / "conf"
    actions = "allocate, backfill, preempt, reclaim, reserve"
    path.write_text(json.dumps({"actions": actions, "queueDefaults": rules}))
    return "--scheduler-conf", path


def running(cluster):
    pods = cluster.list("pods", "default", fields="status.phase=Running")
    live = (each for each in pods if "deletionTimestamp" not in each["metadata"])
    return {each["metadata"]["name"]: each["spec"]["nodeName"] for each in live}


def wait_running(cluster, count):
    return cluster.wait_until(lambda: len(found := running(cluster)) == count and found)


def held_nodes(cluster):
    return sorted(p["node"] for h in cluster.list(ROOM_HOLD) for p in h["spec"].get("places", ()))


def lose_node(cluster, name, node):
    cluster.patch("nodes", node, {"spec": {"unschedulable": True}})
    cluster.delete("pods", name)


def test_a_volcano_job_that_restarts_keeps_its_nodes(cluster, controllers):
    cluster.start_kubelets()
    controllers()
    made = template(gpus=8, spec={"restartPolicy": "Never", "schedulerName": "gangline"})
    restart = [on("PodFailed", "RestartJob")]
    job = vcjob(task(template=made), policies=restart, priorityClassName="normal")
    cluster.create(nodes(2), queue("other"), priority_class("normal", 100), job)
    before = wait_running(cluster, 2)
    cluster.create(pod("small", gpus=1, queue="other"))
    fails = {"sandbox.gangline.io/exit-code": "1", RUN_SECONDS: "1"}
    cluster.patch("pods", "train-work-0", {"metadata": {"annotations": fails}})
    cluster.wait_until(lambda: cluster.get(VOLCANO_JOB, "train")["status"].get("retryCount"))
    cluster.wait_until(
        lambda: cluster.get(VOLCANO_JOB, "train")["status"]["state"]["phase"] == "Running"
    )
    assert wait_running(cluster, 2).keys() == before.keys()
    cluster.delete(VOLCANO_JOB, "train")
    for name in before:
        cluster.delete("pods", name)
    assert cluster.wait_until(lambda: "small" in cluster.bound(), 20)


def test_devices_are_held_through_a_failover_and_explain_sees_them(cluster, scheduler):
    cluster.start_controller_manager()
    cluster.start_kubelets()
    first, wants = scheduler(), dra.using(templates=["one"])
    site = (
        node("n", gpus=0),
        dra.device_class(),
        dra.device_slice("n", 2),
        dra.template("one", dra.ask()),
    )
    cluster.create(site, batch_job(2, gpus=0, spec=wants))
    before = wait_running(cluster, 2)
    cluster.create(pod("rival", **wants))
    # The Job controller makes the successors only after its back-off of ten seconds.
    for name in before:
        cluster.delete("pods", name, grace=None)
    cluster.wait_until(lambda: held_nodes(cluster) == ["n", "n"])
    first.stop()
    scheduler()
    command = [*GANGLINE, "explain", "rival", "--kubeconfig", cluster.kubeconfig]
    cluster.wait_until(lambda: not before.keys() & cluster.bound().keys())
    said = subprocess.run(command, env=environment(), capture_output=True, text=True).stdout
    assert "while default/j restarts" in " ".join(said.split())
    assert all(name.startswith("j-") for name in wait_running(cluster, 2))
    cluster.wait_until(lambda: not cluster.list(ROOM_HOLD))


def test_a_spare_heals_a_gang_once_and_then_it_is_given_back(cluster, controllers, tmp_path):
    cluster.start_kubelets()
    controllers(*configured(tmp_path, spareNodes=1, giveBackAfter="3s"))
    made = template(gpus=8, spec={"restartPolicy": "Never", "schedulerName": "gangline"})
    made["metadata"]["annotations"] = {"volcano.sh/network-topology-highest-tier": RACK}
    cluster.create(racks(3), vcjob(task(template=made)))
    before = wait_running(cluster, 2)
    (spare,) = cluster.wait_until(lambda: held_nodes(cluster))
    cluster.create(pod("small", gpus=1))
    assert wait_running(cluster, 3)["small"] == spare
    lose_node(cluster, "train-work-1", before["train-work-1"])
    cluster.wait_until(lambda: running(cluster) == before | {"train-work-1": spare})

    cluster.create(racks(0, 2))
    lose_node(cluster, "train-work-1", spare)
    cluster.wait_until(lambda: set(running(cluster).values()) == {"r1n0", "r1n1"})


def test_notice_comes_before_an_eviction_and_before_a_time_limit(cluster, scheduler, tmp_path):
    cluster.start_kubelets()
    scheduler(*configured(tmp_path, evictionNotice="2s", minRunTime="2s", maxRunTime="1d"))
    cluster.create(nodes(2), priority_class("urgent", 9), gang("low", 2, gpus=8))
    wait_running(cluster, 2)
    stated = {"gangline.io/run-time": "00:00:04"}
    cluster.create(pod("high", gpus=8, priorityClassName="urgent", annotations=stated))

    def notice(name):
        return cluster.get("pods", name)["metadata"]["annotations"].get("gangline.io/ends-at")

    due = cluster.wait_until(lambda: notice("low-0"))
    ended = cluster.wait_phase("high", "Failed")
    assert ended["status"]["startTime"] >= due
    assert (ended["status"]["reason"], bool(notice("high"))) == ("DeadlineExceeded", True)
    assert cluster.bound().keys() == {"high"}


def test_the_victim_is_the_pod_that_has_just_saved_its_work(cluster, scheduler):
    """By size alone the two are equal, and the younger would go."""
    cluster.start_kubelets()
    scheduler()
    cluster.create(nodes(2), priority_class("urgent", 9))
    for name in ("old", "young"):
        cluster.create(pod(name, gpus=8))
        cluster.wait_phase(name, "Running")
        time.sleep(1.1)  # the API server keeps times in whole seconds
    saved = {"gangline.io/last-checkpoint": wire.timestamp(time.time())}
    cluster.patch("pods", "old", {"metadata": {"annotations": saved}})
    cluster.create(pod("high", gpus=8, priorityClassName="urgent"))
    cluster.wait_phase("high", "Running")
    assert cluster.bound().keys() == {"young", "high"}
