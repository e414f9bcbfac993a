"""The controllers against a real API server, under the rights that `manifests` prints."""

import pytest
import yaml

from gangline.formats.kinds import BATCH_JOB, MPI_JOB, VOLCANO_GROUP, VOLCANO_JOB
from gangline.sandbox.pod_status import RUN_SECONDS
from tests.support.build import GPU, hypernode, nodes, pod, priority_class, queue
from tests.support.jobs import command, conditions, mpijob, on, task, template, vcjob
from tests.support.upstream import UPSTREAM, needs_upstream

EXAMPLES = UPSTREAM / "examples"
REFUSALS = {
    "invalid-job-duplicate-task-name": "'task-1' is used twice",
    "invalid-job-min-available": "spec.minAvailable: must be from 0 to the 4 replicas",
}


def state(cluster, name, namespace="default"):
    return cluster.get(VOLCANO_JOB, name, namespace).get("status", {}).get("state", {})


def wait_state(cluster, name, phase):
    def reached():
        assert state(cluster, name).get("phase") == phase
        return True

    cluster.wait_until(reached)


def wait_condition(cluster, name, type_):
    return cluster.wait_until(lambda: conditions(cluster.get(MPI_JOB, name)).get(type_))


def uids(cluster):
    return {p["metadata"]["name"]: p["metadata"]["uid"] for p in cluster.list("pods", "default")}


def evict(cluster, name):
    status = {"status": {"phase": "Failed", "reason": "Evicted"}}
    cluster.patch("pods", name, status, subresource="status")


def examples(folder):
    for path in sorted((EXAMPLES / folder).glob("*.yaml")):
        for position, manifest in enumerate(filter(None, yaml.safe_load_all(path.read_text()))):
            yield path.stem, position, manifest


@needs_upstream
def test_every_upstream_example_runs_to_its_end_or_is_refused(cluster, controllers):
    cluster.start_controller_manager()
    cluster.start_kubelets()
    controllers("--scheduler-name", "volcano")
    cluster.create(nodes(8, labels={"kubernetes.io/os": "linux"}))
    jobs = []
    for stem, position, manifest in (*examples("volcano"), *examples("mpi-operator")):
        if stem == "queues-hierarchical":
            cluster.create(manifest)
        elif manifest.get("kind") in ("Job", "MPIJob"):
            namespace = manifest["metadata"]["namespace"] = f"{stem}-{position}"
            # Nothing really runs, so say for how long it would. sshd never ends by itself.
            spec = manifest["spec"]
            for role in spec.get("tasks") or [spec["mpiReplicaSpecs"]["Launcher"]]:
                role["template"].setdefault("metadata", {})["annotations"] = {RUN_SECONDS: "1"}
            jobs.append((stem, manifest))
            cluster.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
            )
    members = [{"type": "Node", "selector": {"regexMatch": {"pattern": "^n"}}}]
    cluster.create(hypernode("leaf", 1, members=members), [manifest for _, manifest in jobs])
    assert len(jobs) >= 17

    def ended(stem, manifest):
        name, namespace = manifest["metadata"]["name"], manifest["metadata"]["namespace"]
        if manifest["kind"] == "MPIJob":
            assert "Succeeded" in conditions(cluster.get(MPI_JOB, name, namespace)), stem
        elif stem.startswith("invalid-"):
            assert REFUSALS[stem] in state(cluster, name, namespace).get("message", "")
            assert not cluster.list("pods", namespace)
        else:
            assert state(cluster, name, namespace).get("phase") == "Completed", stem
        return True

    for job in jobs:
        cluster.wait_until(lambda job=job: ended(*job))


def test_an_evicted_worker_ends_in_a_restart_or_a_failure_that_frees_the_gpus(cluster, controllers):
    cluster.start_controller_manager()
    cluster.start_kubelets()
    controllers()
    cluster.create(
        nodes(2),
        mpijob("fails", 8, policy={"cleanPodPolicy": "Running"}),
        mpijob("restarts", 8, worker={"restartPolicy": "OnFailure"}),
    )
    for name in ("fails", "restarts"):
        wait_condition(cluster, name, "Running")
    cluster.create(pod("next", gpus=8))
    before = uids(cluster)

    evict(cluster, "restarts-worker-3")
    wait_condition(cluster, "restarts", "Restarting")
    wait_condition(cluster, "restarts", "Running")
    replaced = sorted(name for name, _ in before.items() - uids(cluster).items())
    assert [name.rpartition("-")[0] for name in replaced] == [
        "restarts-launcher",
        "restarts-worker",
    ]
    assert "next" not in cluster.bound()

    evict(cluster, "fails-worker-3")
    assert wait_condition(cluster, "fails", "Failed") == "MPIJobEvicted"
    cluster.wait_until(lambda: [n for n in uids(cluster) if "fails" in n] == ["fails-worker-3"])


def test_preemptions_spend_no_retry_of_ours_and_other_owners_are_warned(cluster, controllers):
    def preempt():
        before = set(uids(cluster).values())
        cluster.create(pod("urgent", gpus=8, priorityClassName="high"))
        cluster.wait_phase("urgent", "Running")
        cluster.wait_until(lambda: len(before - set(uids(cluster).values())) >= 5)

    def runs_again():
        cluster.delete("pods", "urgent")
        cluster.wait_until(lambda: len(cluster.list("pods", fields="status.phase=Running")) >= 5)

    cluster.start_controller_manager()
    cluster.start_kubelets()
    first = controllers()
    cluster.create(
        nodes(1),
        priority_class("high", 1000),
        vcjob(maxRetry=1, policies=[on("PodEvicted", "RestartJob"), on("PodFailed", "AbortJob")]),
        mpijob(policy={"backoffLimit": 0}),
    )
    wait_state(cluster, "train", "Running")
    wait_condition(cluster, "pi", "Running")
    preempt()
    first.kill()
    controllers()
    runs_again()
    wait_state(cluster, "train", "Running")
    assert "retryCount" not in cluster.get(VOLCANO_JOB, "train")["status"]
    assert "Failed" not in conditions(cluster.get(MPI_JOB, "pi"))
    launcher = cluster.get(BATCH_JOB, "pi-launcher")
    assert launcher["status"]["failed"] == launcher["spec"]["backoffLimit"] == 1

    cluster.delete("pods", "train-work-0")
    cluster.delete("pods", next(name for name in uids(cluster) if "launcher" in name))
    wait_state(cluster, "train", "Failed")
    assert wait_condition(cluster, "pi", "Failed") == "BackoffLimitExceeded"

    pods = template(spec={"schedulerName": "gangline", "restartPolicy": "Never"})
    spec = {"parallelism": 2, "backoffLimit": 1, "template": pods}
    cluster.create(BATCH_JOB.typed(metadata={"name": "j"}, spec=spec))
    (event,) = cluster.wait_until(lambda: cluster.list("events", fields="reason=EvictionWouldFail"))
    assert event["involvedObject"]["name"] == "j"
    assert "podFailurePolicy" in event["message"]


def test_a_waiting_launcher_holds_its_room_and_survives_suspension(cluster, controllers):
    cluster.start_controller_manager()
    controllers()
    job = mpijob(
        launcherCreationPolicy="WaitForWorkersReady", policy={"activeDeadlineSeconds": 900}
    )
    cluster.create(nodes(1, cpu=1), job)
    cluster.wait_bound(3)
    cluster.create(pod("rival", cpu=1))
    cluster.wait_until(lambda: cluster.get("pods", "rival")["status"].get("conditions"))
    assert "rival" not in cluster.bound()
    cluster.delete("pods", "rival")

    cluster.start_kubelets()
    wait_condition(cluster, "pi", "Running")
    cluster.wait_until(
        lambda: cluster.get(BATCH_JOB, "pi-launcher")["spec"].get("activeDeadlineSeconds", 0) >= 900
    )
    cluster.patch(MPI_JOB, "pi", {"spec": {"runPolicy": {"suspend": True}}})
    cluster.wait_until(lambda: not uids(cluster))
    pinned = {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "n0"}}}}
    resumed = {"runPolicy": {"suspend": False}, "mpiReplicaSpecs": {"Launcher": pinned}}
    cluster.patch(MPI_JOB, "pi", {"spec": resumed})
    wait_condition(cluster, "pi", "Running")
    assert cluster.list("pods", "default")[0]["spec"]["nodeSelector"]


@pytest.mark.parametrize(
    ("setting", "groups"), [("volcano", VOLCANO_GROUP), ("other", "podgroups.scheduling.x-k8s.io")]
)
def test_a_job_starts_once_its_priority_class_exists(cluster, controllers, setting, groups):
    controllers("--gang-scheduling", setting, "--scheduler-name", setting)
    important = {"template": template(gpus=1, spec={"priorityClassName": "late"})}
    job = mpijob(workers=4, worker=important, policy={"schedulingPolicy": {"minAvailable": 3}})
    cluster.create(nodes(1), job)
    cluster.wait_until(lambda: "no PriorityClass with name late" in repr(cluster.list("events")))
    assert cluster.get(groups, "pi")["spec"]["minResources"] == {"cpu": "1", GPU: "2"}
    cluster.create(mpijob("other", workers=2, policy={"schedulingPolicy": {"minAvailable": 2}}))
    assert sorted(cluster.wait_bound(2)) == ["other-worker-0", "other-worker-1"]
    cluster.create(priority_class("late", 1000))
    cluster.wait_bound(6)
    assert cluster.get(groups, "pi")["spec"]["minResources"] == {GPU: "3"}


def test_the_operators_flags_and_a_roll_back_to_it(cluster, controllers, scheduler):
    cluster.start_controller_manager()
    first = controllers(
        "--gang-scheduling=template", "--cluster-domain=lab.example", "--namespace=default"
    )
    own = {"template": template(spec={"schedulerName": "other"})}
    foreign = mpijob("foreign") | {"metadata": {"name": "foreign", "namespace": "kube-public"}}
    cluster.create(nodes(1), foreign, mpijob("alone", 1, worker=own), mpijob(workers=1))
    assert len(cluster.wait_bound(2)) == 2
    alone = cluster.wait_until(lambda: cluster.get("pods", "alone-worker-0"))
    assert alone["spec"]["schedulerName"] == "other"
    assert [each["metadata"]["name"] for each in cluster.list(VOLCANO_GROUP)] == ["pi"]
    assert ".svc.lab.example slots" in cluster.get("configmaps", "pi-config")["data"]["hostfile"]
    assert "status" not in cluster.get(MPI_JOB, "foreign", "kube-public")

    first.stop()
    cluster.patch(BATCH_JOB, "pi-launcher", {"spec": {"suspend": True}})
    cluster.delete("pods", "pi-worker-0")
    cluster.start_kubelets()
    cluster.wait_until(lambda: not cluster.bound())
    scheduler("--scheduler-name=gangline", "--scheduler-name=volcano")
    # As mpi-operator makes it under --gang-scheduling=volcano. The launcher still names us.
    cluster.create(pod("pi-worker-0", gpus=1, group="pi", schedulerName="volcano"))
    cluster.patch(BATCH_JOB, "pi-launcher", {"spec": {"suspend": False}})
    cluster.wait_bound(2)


def test_a_successor_adopts_running_jobs_and_answers_what_happened_meanwhile(cluster, controllers):
    def versions():
        kinds = (MPI_JOB, VOLCANO_JOB, BATCH_JOB, "services", "configmaps", "networkpolicies")
        found = (each["metadata"] for kind in kinds for each in cluster.list(kind, "default"))
        return {m["uid"]: m["resourceVersion"] for m in found if m["name"].startswith("calm")}

    cluster.start_controller_manager()
    cluster.start_kubelets()
    first = controllers()
    everything = {"mpi": ["--master=head"], "ray": [], "pytorch": ["--master=head"], "env": []}
    volumes = [{"mountPath": "/data", "volumeClaimName": "data"}]
    cluster.create(
        nodes(2),
        mpijob("calm-mpi"),
        vcjob(task("head", 1), task("worker"), name="calm", plugins=everything),
        vcjob(name="hit", policies=[on("PodEvicted", "RestartJob")]),
        vcjob(name="unready", volumes=volumes),
    )
    wait_condition(cluster, "calm-mpi", "Running")
    cluster.wait_until(lambda: cluster.get(BATCH_JOB, "calm-mpi-launcher")["status"].get("ready"))
    for name in ("calm", "hit"):
        wait_state(cluster, name, "Running")
    first.kill()
    before, settled = uids(cluster), versions()
    cluster.delete("pods", "hit-work-0")

    second = controllers()
    cluster.wait_until(lambda: cluster.get(VOLCANO_JOB, "hit")["status"].get("retryCount"))
    wait_state(cluster, "hit", "Running")
    assert {name for name, _ in uids(cluster).items() ^ before.items()} == {
        "hit-work-0",
        "hit-work-1",
    }
    assert cluster.get(VOLCANO_JOB, "hit")["status"]["retryCount"] == 1
    assert versions() == settled
    assert state(cluster, "unready")["reason"] == "PVCError"

    cluster.create(command("AbortJob", cluster.get(VOLCANO_JOB, "calm")))
    wait_state(cluster, "calm", "Aborted")
    assert not cluster.list("commands")
    assert "cannot" not in second.log()


def test_defaults_are_stored_and_a_group_that_loses_its_pods_reads_pending(cluster, controllers):
    def group_phase():
        return cluster.list(VOLCANO_GROUP)[0]["status"]["phase"]

    cluster.start_kubelets()
    controllers()
    nameless = {"replicas": 2, "template": template(gpus=1)}
    cluster.create(nodes(1), vcjob(nameless, plugins={"pytorch": []}))
    wait_state(cluster, "train", "Running")
    spec = cluster.get(VOLCANO_JOB, "train")["spec"]
    assert (spec["minAvailable"], spec["tasks"][0]["name"]) == (2, "default0")
    assert spec["plugins"] == {"pytorch": [], "svc": []}
    assert [each["metadata"]["name"] for each in cluster.list("queues")] == ["default", "root"]

    cluster.wait_until(lambda: group_phase() == "Running")
    cluster.patch("nodes", "n0", {"spec": {"unschedulable": True}})
    for name in uids(cluster):
        cluster.delete("pods", name)
    for phase in ("Pending", "Inqueue"):
        cluster.wait_until(lambda phase=phase: group_phase() == phase)


def test_a_deployment_is_ganged_and_its_queue_closes_when_it_has_gone(cluster, controllers):
    cluster.start_controller_manager()
    running = controllers()
    pods = template(
        {"scheduling.volcano.sh/queue-name": "web"}, {"schedulerName": "gangline"}, gpus=8
    )
    pods["metadata"]["labels"] = {"app": "web"}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "annotations": {"scheduling.volcano.sh/group-min-member": "2"}},
        "spec": {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": pods},
    }
    cluster.create(nodes(1), queue("web"), deployment)
    cluster.wait_until(lambda: "Unschedulable" in repr(cluster.list(VOLCANO_GROUP)))
    assert not cluster.bound()
    cluster.create(nodes(1, "more"))
    cluster.wait_bound(2)

    cluster.create(command("CloseQueue", cluster.get("queues", "web")))
    cluster.wait_until(lambda: cluster.get("queues", "web")["status"]["state"] == "Closing")
    gauge = b'volcano_queue_pod_group_running_count{queue_name="web"} 1.0'
    cluster.wait_until(lambda: gauge in running.get("/metrics").body)
    cluster.patch("deployments", "web", {"spec": {"replicas": 0}})
    cluster.wait_until(lambda: cluster.get("queues", "web")["status"]["state"] == "Closed")
