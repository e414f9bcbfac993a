"""Jobs as the upstream controllers leave them, written out here and not made by ours."""

from gangline.formats.kinds import MPI_JOB, POD, VOLCANO_JOB
from tests.build import group, pod
from tests.controllers.driver import Driver
from tests.jobs import conditions, mpijob, on, task, vcjob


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


def test_a_running_mpijob_is_adopted_as_it_is():
    job = mpijob()
    job["metadata"]["uid"] = "job"
    reasons = {"Created": "MPIJobCreated", "Running": "MPIJobRunning"}
    job["status"] = {
        "conditions": [{"type": t, "status": "True", "reason": r} for t, r in reasons.items()],
        "startTime": "2026-01-01T00:00:00Z",
        "replicaStatuses": {"Launcher": {"active": 1}, "Worker": {"active": 2}},
    }
    launcher = bare("batch/v1", "Job", "pi-launcher", spec={"template": {"spec": {}}})
    launcher["metadata"]["uid"] = "launcher"
    role = {"training.kubeflow.org/job-role": "launcher"}
    up = {"status": {"phase": "Running"}}
    other = {"schedulerName": "default-scheduler", "on": "n0"}
    hosts = [f"pi-worker-{i}.pi.default.svc" for i in range(2)]
    data = {
        "hostfile": "".join(f"{host} slots=1\n" for host in hosts),
        "discover_hosts.sh": "#!/bin/sh\n" + "".join(f"echo {host}\n" for host in hosts),
    }
    selector = {"operator-name": "mpi-operator", "job-name": "pi"}
    selector = {f"training.kubeflow.org/{key}": value for key, value in selector.items()}
    driver = adopt(
        job,
        owned(launcher, job),
        owned(pod("pi-launcher", labels=role, **other), launcher, **up),
        *(owned(pod(f"pi-worker-{i}", **other), job, **up) for i in range(2)),
        owned(bare("v1", "ConfigMap", "pi-config", data=data), job),
        owned(bare("v1", "Service", "pi", spec={"clusterIP": "None", "selector": selector}), job),
    )
    assert driver.requests == []
    assert conditions(driver.get(MPI_JOB, "pi")) == reasons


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
