"""Jobs as the upstream controllers leave them, written out here and not made by ours."""

import pytest

from gangline.formats.kinds import BATCH_JOB, MPI_JOB, NETWORK_POLICY, POD, SERVICE, VOLCANO_JOB
from tests.controllers.driver import Driver
from tests.support.build import group, pod
from tests.support.jobs import conditions, mpijob, on, task, vcjob


def owned(manifest, owner, **fields):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [reference]}} | fields


def bare(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def adopt(*manifests):
    driver = Driver(manifests)
    touched = [request for request in driver.requests if request[0] == "DELETE"]
    assert touched == []
    assert len(driver.pods()) == sum(each["kind"] == "Pod" for each in manifests)
    driver.assert_settled()
    return driver


CREATED = {"Created": "MPIJobCreated"}
RUNNING = CREATED | {"Running": "MPIJobRunning"}


def operators(reasons, counts, second_worker):
    """An MPIJob of two workers, with what mpi-operator made for it outside any gang."""
    job = mpijob()
    job["metadata"]["uid"] = "job"
    job["status"] = {
        "conditions": [{"type": t, "status": "True", "reason": r} for t, r in reasons.items()],
        "startTime": "2026-01-01T00:00:00Z",
        "replicaStatuses": {"Launcher": {"active": 1}, "Worker": counts},
    }
    launcher = bare("batch/v1", "Job", "pi-launcher", spec={"template": {"spec": {}}})
    launcher["metadata"]["uid"] = "launcher"
    role = {"training.kubeflow.org/job-role": "launcher"}
    up = {"phase": "Running"}
    other = {"schedulerName": "default-scheduler", "on": "n0"}
    hosts = [f"pi-worker-{i}.pi.default.svc" for i in range(2)]
    data = {
        "hostfile": "".join(f"{host} slots=1\n" for host in hosts),
        "discover_hosts.sh": "#!/bin/sh\n"
        + "".join(f"echo {h}\n" for h in hosts[: counts["active"]]),
    }
    selector = {"operator-name": "mpi-operator", "job-name": "pi"}
    selector = {f"training.kubeflow.org/{key}": value for key, value in selector.items()}
    return (
        job,
        owned(launcher, job),
        owned(pod("pi-launcher", labels=role, **other), launcher, status=up),
        owned(pod("pi-worker-0", **other), job, status=up),
        owned(pod("pi-worker-1", **other), job, status=second_worker),
        owned(bare("v1", "ConfigMap", "pi-config", data=data), job),
        owned(bare("v1", "Service", "pi", spec={"clusterIP": "None", "selector": selector}), job),
    )


@pytest.mark.parametrize(
    ("reasons", "counts", "second_worker"),
    [
        pytest.param(RUNNING, {"active": 2}, {"phase": "Running"}, id="healthy"),
        pytest.param(
            CREATED | {"Failed": "MPIJobEvicted"},
            {"active": 1, "failed": 1},
            {"phase": "Failed", "reason": "Evicted"},
            id="running on after an eviction",
        ),
        pytest.param(
            RUNNING,
            {"active": 1, "failed": 1},
            {"phase": "Failed", "reason": "Terminated"},
            id="running on after a node's shutdown",
        ),
    ],
)
def test_a_running_mpijob_is_adopted_as_it_is(reasons, counts, second_worker):
    driver = adopt(*operators(reasons, counts, second_worker))
    assert driver.requests == []
    assert conditions(driver.get(MPI_JOB, "pi")) == reasons
    driver.edit(
        BATCH_JOB, "pi-launcher", status={"conditions": [{"type": "Complete", "status": "True"}]}
    )
    assert set(conditions(driver.get(MPI_JOB, "pi"))) == {"Created", "Succeeded"}


def test_an_eviction_that_the_operator_never_saw_is_answered():
    driver = Driver(operators(RUNNING, {"active": 2}, {"phase": "Failed", "reason": "Evicted"}))
    assert conditions(driver.get(MPI_JOB, "pi"))["Failed"] == "MPIJobEvicted"


def volcanos(job, phase="Running", **status):
    job["metadata"]["uid"] = "job"
    job["status"] = {"state": {"phase": phase}, "minAvailable": 2, **status}
    return job


def member(job, index, phase="Running", annotations=None):
    made = pod(f"train-work-{index}", group="train-job", annotations=annotations, on="n0")
    return owned(made, job, status={"phase": phase})


def test_what_a_user_opened_in_a_jobs_service_and_policy_stays_open():
    job = volcanos(vcjob(plugins={"svc": []}))
    policy = bare("networking.k8s.io/v1", "NetworkPolicy", "train", spec={"ingress": [{}]})
    service = bare("v1", "Service", "train", spec={"publishNotReadyAddresses": True})
    driver = adopt(job, owned(policy, job), owned(service, job), member(job, 0), member(job, 1))
    assert driver.get(NETWORK_POLICY, "train")["spec"] == policy["spec"]
    assert driver.get(SERVICE, "train")["spec"] == service["spec"]


def test_a_failed_pod_that_volcano_marked_but_did_not_delete_is_answered():
    job = volcanos(vcjob(policies=[on("PodFailed", "RestartPod")]))
    marked = member(job, 0, "Failed", {"volcano.sh/controller-out-of-sync": "true"})
    driver = Driver(job, marked, member(job, 1))
    assert [driver.created["Pod", f"train-work-{index}"] for index in (0, 1)] == [2, 1]


def test_a_partial_restart_that_volcano_began_ends_without_the_other_pods():
    job = vcjob(policies=[on("*", "RestartPod")])
    job = volcanos(job, "Restarting", retryCount=1, terminating=1)
    going = member(job, 0, annotations={"volcano.sh/controller-out-of-sync": "true"})
    going["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    driver = Driver(job, going, member(job, 1))
    assert [driver.created["Pod", f"train-work-{index}"] for index in (0, 1)] == [2, 1]
    assert driver.get(VOLCANO_JOB, "train")["status"]["retryCount"] == 1


def test_a_volcano_job_that_has_restarted_before_is_adopted_with_its_claim_and_old_group():
    volume = {"mountPath": "/d", "volumeClaim": {}, "volumeClaimName": "train-pvc-a1b2c3d4e5f6"}
    job = vcjob(task(), volumes=[volume], policies=[on("*", "RestartJob")], maxRetry=5)
    job["metadata"]["uid"] = "job"
    job["status"] = {
        "state": {"phase": "Running"},
        "minAvailable": 2,
        "running": 2,
        "version": 3,
        "retryCount": 1,
        "taskStatusCount": {"work": {"phase": {"Running": 2}}},
    }
    stamps = {"volcano.sh/job-version": "3", "volcano.sh/job-retry-count": "1"}
    pods = (pod(f"train-work-{i}", group="train", annotations=stamps, on="n0") for i in range(2))
    driver = adopt(
        job,
        owned(group("train", 2), job, status={"phase": "Running"}),
        owned(bare("v1", "PersistentVolumeClaim", volume["volumeClaimName"]), job),
        *(owned(each, job, status={"phase": "Running"}) for each in pods),
    )
    assert [request for request in driver.requests if request[0] == "POST"] == []
    driver.remove(POD, "train-work-0")
    assert driver.get(VOLCANO_JOB, "train")["status"]["retryCount"] == 2
