import base64
import subprocess

import pytest

from gangline.formats.kinds import (
    BATCH_JOB,
    CONFIG_MAP,
    COSCHEDULING_GROUP,
    MPI_JOB,
    POD,
    SECRET,
    SERVICE,
    VOLCANO_GROUP,
)
from gangline.model.api import Reply
from tests.controllers.driver import Driver, killed_at_every_step
from tests.support.build import GPU, priority_class
from tests.support.jobs import conditions, mpijob, template

WAIT = {"launcherCreationPolicy": "WaitForWorkersReady"}


def running(job, **options):
    driver = Driver(job, **options)
    driver.run()
    return driver


def state(driver):
    return conditions(driver.get(MPI_JOB, "pi"))


def finish(driver, type_="Complete", **fields):
    done = {"conditions": [{"type": type_, "status": "True", **fields}]}
    driver.edit(BATCH_JOB, "pi-launcher", status=done)


def workers(driver):
    return sorted(name for name in driver.pods() if "worker" in name)


def scale(driver, replicas):
    driver.edit(MPI_JOB, "pi", spec={"mpiReplicaSpecs": {"Worker": {"replicas": replicas}}})


def env(pod):
    return {each["name"]: each["value"] for each in pod["spec"]["containers"][0]["env"]}


def test_a_job_gets_its_objects_runs_and_succeeds():
    driver = running(mpijob())
    assert state(driver) == {"Created": "MPIJobCreated", "Running": "MPIJobRunning"}
    counts = driver.get(MPI_JOB, "pi")["status"]["replicaStatuses"]
    assert counts == {"Launcher": {"active": 1}, "Worker": {"active": 2}}
    worker = driver.get(POD, "pi-worker-1")
    assert worker["spec"]["containers"][0]["command"] == ["/usr/sbin/sshd", "-De"]
    assert (worker["spec"]["hostname"], worker["spec"]["subdomain"]) == ("pi-worker-1", "pi")
    selector = driver.get(SERVICE, "pi")["spec"]["selector"]
    assert selector.items() <= worker["metadata"]["labels"].items()
    key = driver.get(SECRET, "pi-ssh")["data"]["ssh-privatekey"]
    assert base64.b64decode(key).startswith(b"private ecdsa")
    driver.assert_settled()

    finish(driver)
    assert state(driver) == {"Created": "MPIJobCreated", "Succeeded": "MPIJobSucceeded"}
    assert [reason for reason, _ in driver.events] == [
        "MPIJobCreated",
        "MPIJobRunning",
        "MPIJobSucceeded",
    ]
    assert driver.runner.counts == {"mpi_operator_jobs_successful": 1}
    driver.assert_settled()


@pytest.mark.parametrize(
    ("implementation", "line", "variable"),
    [
        ("OpenMPI", "pi-worker-0.pi.default.svc slots=2", "OMPI_MCA_orte_default_hostfile"),
        ("Intel", "pi-worker-0.pi.default.svc:2", "I_MPI_HYDRA_HOST_FILE"),
        ("MPICH", "pi-worker-0.pi.default.svc:2", "HYDRA_HOST_FILE"),
    ],
)
def test_each_implementation_gets_its_own_hostfile(implementation, line, variable):
    driver = Driver(mpijob(workers=1, mpiImplementation=implementation, slotsPerWorker=2))
    assert driver.get(CONFIG_MAP, "pi-config")["data"]["hostfile"] == line + "\n"
    variables = env(driver.get(POD, "pi-launcher"))
    assert (variables[variable], variables["NVIDIA_VISIBLE_DEVICES"]) == ("/etc/mpi/hostfile", "")


def test_scaling_follows_the_spec_and_spares_the_rest_when_the_launcher_is_a_worker():
    driver = running(mpijob(workers=3, runLauncherAsWorker=True))
    before = driver.pods()
    assert "NVIDIA_VISIBLE_DEVICES" not in env(driver.get(POD, "pi-launcher"))
    scale(driver, 2)
    assert driver.pods() == {name: uid for name, uid in before.items() if name != "pi-worker-2"}
    scale(driver, 4)
    data = driver.get(CONFIG_MAP, "pi-config")["data"]
    assert len(data["hostfile"].splitlines()) == 5
    assert data["discover_hosts.sh"].splitlines()[1:] == [
        f"echo pi-{name}.pi.default.svc" for name in ("launcher", "worker-0", "worker-1")
    ]
    assert driver.get(VOLCANO_GROUP, "pi")["spec"]["minMember"] == 5


def test_a_launcher_that_waits_for_workers_is_in_the_gang_and_its_deadline_starts_late():
    driver = Driver(mpijob(policy={"activeDeadlineSeconds": 100}, **WAIT))
    assert len(driver.pods()) == driver.get(VOLCANO_GROUP, "pi")["spec"]["minMember"] == 3
    assert driver.get(POD, "pi-launcher")["spec"]["initContainers"][0]["command"][-1] == ""
    driver.wait(500)
    assert "activeDeadlineSeconds" not in driver.get(BATCH_JOB, "pi-launcher")["spec"]
    driver.run("pi-worker-0", "pi-worker-1")
    assert driver.get(BATCH_JOB, "pi-launcher")["spec"]["activeDeadlineSeconds"] == 600


def test_a_waiting_launcher_that_is_a_worker_gets_its_name_once_the_workers_are_ready():
    driver = Driver(mpijob(runLauncherAsWorker=True, **WAIT))
    published = []
    for name in ("pi-worker-0", "pi-worker-1"):
        driver.run(name)
        published.append(driver.get(SERVICE, "pi")["spec"]["publishNotReadyAddresses"])
    assert published == [False, True]


def test_a_launcher_does_not_wait_for_a_worker_that_has_ended():
    driver = Driver(mpijob(**WAIT))
    driver.end("pi-worker-0", code=1)
    assert state(driver)["Failed"] == "MPIJobWorkerEnded"
    assert list(driver.pods()) == ["pi-worker-0"]


def test_an_elastic_launcher_starts_without_every_worker():
    driver = Driver(mpijob(policy={"schedulingPolicy": {"minAvailable": 2}}))
    assert "initContainers" not in driver.get(POD, "pi-launcher")["spec"]


def classed(launcher_class, worker_class, minimum):
    def role(name, **options):
        return {"template": template(spec={"priorityClassName": name} if name else {}, **options)}

    return mpijob(
        workers=4,
        launcher=role(launcher_class, cpu=1),
        worker=role(worker_class, cpu=4, gpus=2),
        policy={"schedulingPolicy": {"minAvailable": minimum}},
    )


@pytest.mark.parametrize(
    ("gang_scheduling", "kind", "scheduler"),
    [
        ("", VOLCANO_GROUP, "gangline"),
        ("volcano", VOLCANO_GROUP, "volcano"),
        ("plugins", COSCHEDULING_GROUP, "plugins"),
    ],
)
@pytest.mark.parametrize(
    ("launcher_class", "worker_class", "minimum", "cpu", "gpus"),
    [
        pytest.param("", "", None, "17", "8", id="the whole job by default"),
        pytest.param("", "", 3, "9", "4", id="the launcher first among equals"),
        pytest.param("", "high", 3, "12", "6", id="workers first when they matter more"),
        pytest.param("high", "low", 3, "9", "4", id="the launcher first when it matters more"),
        pytest.param("", "missing", 3, "9", "4", id="a missing class counts as zero"),
        pytest.param("low", "missing", 3, "12", "6", id="zero beats a negative class"),
        pytest.param("missing", "high", 9, "17", "8", id="never more than the job has"),
    ],
)
def test_minimum_resources_follow_priority(
    gang_scheduling, kind, scheduler, launcher_class, worker_class, minimum, cpu, gpus
):
    classes = [priority_class("high", 1000), priority_class("low", -5)]
    job = classed(launcher_class, worker_class, minimum)
    driver = Driver(classes, job, gang_scheduling=gang_scheduling)
    assert driver.get(kind, "pi")["spec"]["minResources"] == {"cpu": cpu, GPU: gpus}
    assert {pod["spec"]["schedulerName"] for pod in driver.all(POD).values()} == {scheduler}
    driver.assert_settled()


@pytest.mark.parametrize(("setting", "kind"), [("", VOLCANO_GROUP), ("x", COSCHEDULING_GROUP)])
def test_a_priority_class_that_appears_later_corrects_the_minimum(setting, kind):
    driver = Driver(classed("", "high", 3), gang_scheduling=setting)
    driver.add(priority_class("high", 1000))
    assert driver.get(kind, "pi")["spec"]["minResources"] == {"cpu": "12", GPU: "6"}


@pytest.mark.parametrize(
    ("policy", "left"),
    [("None", ["pi-worker-0", "pi-worker-1"]), ("Running", ["pi-worker-0"]), ("All", [])],
)
def test_clean_up_follows_its_policy(policy, left):
    driver = running(mpijob(policy={"cleanPodPolicy": policy}))
    driver.end("pi-worker-0")
    finish(driver, "Failed", reason="DeadlineExceeded")
    assert state(driver)["Failed"] == "DeadlineExceeded"
    assert workers(driver) == left
    assert bool(driver.get(VOLCANO_GROUP, "pi")) == (policy == "None")
    driver.assert_settled()


def test_the_launcher_cannot_expire_before_its_result_is_recorded():
    driver = running(mpijob(policy={"ttlSecondsAfterFinished": 0}))
    assert "ttlSecondsAfterFinished" not in driver.get(BATCH_JOB, "pi-launcher")["spec"]
    finish(driver)
    assert driver.get(BATCH_JOB, "pi-launcher")["spec"]["ttlSecondsAfterFinished"] == 0
    driver.remove(BATCH_JOB, "pi-launcher")
    assert "Succeeded" in state(driver)
    assert driver.created["Job", "pi-launcher"] == 1


@pytest.mark.parametrize("clean", ["None", "Running"])
def test_an_evicted_worker_fails_the_job_and_frees_its_gpus(clean):
    driver = running(mpijob(workers=8, policy={"cleanPodPolicy": clean}))
    driver.end("pi-worker-3", code=137, reason="Evicted")
    assert state(driver)["Failed"] == "MPIJobEvicted"
    assert list(driver.pods()) == ["pi-worker-3"]
    driver.assert_settled()


def restarting():
    driver = running(mpijob(worker={"restartPolicy": "OnFailure"}))
    driver.end("pi-worker-1", code=137, reason="Evicted")
    return driver


def test_a_restart_with_no_retry_left_frees_the_gpus_too():
    driver = restarting()
    finish(driver, "Failed", reason="BackoffLimitExceeded")
    assert (state(driver)["Failed"], workers(driver)) == ("MPIJobEvicted", [])


def test_a_suspended_job_is_no_longer_restarting():
    driver = restarting()
    driver.edit(MPI_JOB, "pi", spec={"runPolicy": {"suspend": True}})
    assert set(state(driver)) == {"Created", "Suspended"}


def test_an_elastic_job_replaces_an_evicted_worker_and_keeps_its_launcher():
    driver = running(mpijob(workers=3, policy={"schedulingPolicy": {"minAvailable": 3}}))
    driver.end("pi-worker-1", code=137, reason="Evicted")
    assert "Failed" not in state(driver)
    assert (driver.created["Pod", "pi-worker-1"], driver.created["Pod", "pi-launcher"]) == (2, 1)


def test_a_kill_at_any_step_of_creation_and_restart_duplicates_nothing():
    def story(die_at):
        driver = running(mpijob(worker={"restartPolicy": "OnFailure"}), die_at=die_at)
        driver.end("pi-worker-1", code=137, reason="Evicted")
        assert "Restarting" in state(driver)
        driver.run()
        return driver

    for driver in killed_at_every_step(story):
        again = {name for (_, name), times in driver.created.items() if times > 1}
        assert again == {"pi-worker-1", "pi-launcher"}
        assert driver.created.total() == 11
        assert set(state(driver)) == {"Created", "Running"}
        driver.assert_settled()


def test_suspending_frees_everything_and_resuming_takes_the_new_placement():
    placed = {"template": template(spec={"nodeSelector": {"old": "x"}})}
    driver = running(mpijob(launcher=placed))
    driver.edit(MPI_JOB, "pi", spec={"runPolicy": {"suspend": True}})
    assert set(state(driver)) == {"Created", "Suspended"}
    assert not driver.pods()
    assert not driver.get(VOLCANO_GROUP, "pi")
    driver.assert_settled()

    moved = {"Launcher": {"template": {"spec": {"nodeSelector": {"old": None, "new": "y"}}}}}
    started = driver.get(MPI_JOB, "pi")["status"]["startTime"]
    driver.edit(MPI_JOB, "pi", spec={"runPolicy": {"suspend": False}, "mpiReplicaSpecs": moved})
    assert driver.get(POD, "pi-launcher")["spec"]["nodeSelector"] == {"new": "y"}
    assert len(driver.pods()) == 3
    assert driver.get(MPI_JOB, "pi")["status"]["startTime"] > started


@pytest.mark.parametrize("manager", ["kueue.x-k8s.io/multikueue", ""])
def test_a_job_managed_elsewhere_is_left_alone(manager):
    assert Driver(mpijob(workers=0, policy={"managedBy": manager})).requests == []


@pytest.mark.parametrize(
    ("job", "field"),
    [
        (mpijob(workers=0), "spec.mpiReplicaSpecs.Worker.replicas"),
        (mpijob(workers=10**9), "spec.mpiReplicaSpecs.Worker.replicas"),
        (mpijob(launcher={"replicas": 2}), "spec.mpiReplicaSpecs.Launcher.replicas"),
        (mpijob(worker={"restartPolicy": "Always"}), "Worker.restartPolicy"),
        (mpijob(worker={"template": {}}), "Worker.template.spec.containers"),
        (mpijob(worker={"template": {"spec": {"containers": 3}}}), "template.spec.containers"),
        (mpijob(worker={"template": template(gpus=1.5)}), f"resources.requests[{GPU}]"),
        (mpijob(worker={"template": template(gpus=-1)}), f"resources.requests[{GPU}]"),
        (mpijob(policy={"cleanPodPolicy": "Some"}), "spec.runPolicy.cleanPodPolicy"),
        (mpijob(policy={"backoffLimit": -1}), "spec.runPolicy.backoffLimit"),
        (mpijob(slotsPerWorker=-1), "spec.slotsPerWorker"),
        (mpijob("1pi"), "metadata.name"),
    ],
)
def test_an_invalid_job_says_so_in_its_status(job, field):
    driver = Driver(job)
    (condition,) = driver.get(MPI_JOB, job["metadata"]["name"])["status"]["conditions"]
    assert (condition["type"], condition["reason"]) == ("Invalid", "ValidationError")
    assert field + ":" in condition["message"]
    assert len(driver.objects) == 1
    driver.assert_settled()


@pytest.mark.parametrize(
    ("fields", "setting", "reason"),
    [
        (
            {"mpiReplicaSpecs": mpijob()["spec"]["mpiReplicaSpecs"] | {"w": {}}},
            "",
            "UnknownReplicaType",
        ),
        (
            {"launcher": {"template": template(spec={"restartPolicy": "Never"})}},
            "",
            "RestartPolicy",
        ),
        (
            {"worker": {"template": template(spec={"restartPolicy": "OnFailure"})}},
            "",
            "RestartPolicy",
        ),
        ({"worker": {"template": template(spec={"schedulerName": "x"})}}, "", "SchedulerName"),
        ({"policy": {"schedulingPolicy": {"scheduleTimeoutSeconds": 9}}}, "", "SchedulingPolicy"),
        ({"policy": {"schedulingPolicy": {"priorityClass": "high"}}}, "x", "SchedulingPolicy"),
    ],
)
def test_a_part_of_a_spec_that_has_no_effect_is_warned_of_once(fields, setting, reason):
    warning, _created, _running = running(mpijob(**fields), gang_scheduling=setting).events
    assert warning[0].endswith(reason)


@pytest.mark.parametrize(
    ("setting", "kind", "name"),
    [("", VOLCANO_GROUP, "pi"), ("x", COSCHEDULING_GROUP, "pi"), ("none", POD, "pi-worker-0")],
)
def test_a_jobs_run_time_goes_to_its_group_or_else_to_its_pods(setting, kind, name):
    job = mpijob()
    job["metadata"]["annotations"] = {"gangline.io/run-time": "2-00:00:00", "other": "x"}
    annotations = Driver(job, gang_scheduling=setting).get(kind, name)["metadata"]["annotations"]
    assert (annotations["gangline.io/run-time"], "other" in annotations) == ("2-00:00:00", False)


def test_a_coscheduling_group_is_in_the_jobs_queue():
    driver = Driver(mpijob(policy={"schedulingPolicy": {"queue": "lab"}}), gang_scheduling="x")
    annotations = driver.get(COSCHEDULING_GROUP, "pi")["metadata"]["annotations"]
    assert annotations == {"scheduling.volcano.sh/queue-name": "lab"}


def test_a_launcher_waits_a_minute_for_one_workers_name_without_failing(tmp_path):
    (waiter,) = Driver(mpijob()).get(POD, "pi-launcher")["spec"]["initContainers"]
    shell, flag, script, name, _, patience = waiter["command"]
    hostfile = tmp_path / "hostfile"
    hostfile.write_text("prompt slots=1\nlate slots=1\n")
    clock = "now=0; sleep() { now=$((now + $1)); }; getent() { [ $2 != late ] || [ $now = 60 ]; }"
    timed = f"{clock}\n{script}\nstatus=$?; echo $now; exit $status"
    said = subprocess.check_output([shell, flag, timed, name, hostfile, patience], text=True)
    assert said.splitlines() == ["waiting for late", "60"]


def test_a_launcher_may_bring_a_waiter_of_its_own():
    own = {"initContainers": [{"name": "wait-for-workers", "image": "busybox"}]}
    driver = Driver(mpijob(launcher={"template": template(spec=own)}))
    names = [each["name"] for each in driver.get(POD, "pi-launcher")["spec"]["initContainers"]]
    assert names == ["gangline-wait-for-workers", "wait-for-workers"]


def test_a_corrected_job_starts():
    driver = Driver(mpijob(workers=0))
    scale(driver, 1)
    assert set(state(driver)) == {"Created"}
    assert workers(driver) == ["pi-worker-0"]


@pytest.mark.parametrize(("kind", "name"), [(SERVICE, "pi"), (SECRET, "pi-ssh")])
def test_a_stranger_with_a_needed_name_is_reported_once_and_never_adopted(kind, name):
    stranger = {"apiVersion": "v1", "kind": kind.name, "metadata": {"name": name}}
    driver = Driver(stranger, mpijob(), mpijob("other"))
    driver.wait(60)
    assert [reason for reason, _ in driver.events].count("ErrResourceExists") == 1
    assert workers(driver) == ["other-worker-0", "other-worker-1"]
    driver.remove(kind, name)
    driver.wait(30)
    assert len(workers(driver)) == 4


def test_a_refusal_that_quotes_the_secret_is_not_repeated():
    driver = Driver()
    driver.refuse = lambda request: b'"Secret"' in request.body and Reply(403, request.body)
    driver.add(mpijob())
    assert ("FailedCreate", "cannot create Secret pi-ssh: the API server answered 403") in (
        driver.events
    )


def test_a_job_that_began_outside_any_gang_stays_outside():
    driver = running(mpijob(), controllers="mpijob")
    unlinked = {"metadata": {"annotations": None}, "spec": {"schedulerName": "default-scheduler"}}
    driver.edit(BATCH_JOB, "pi-launcher", spec={"template": unlinked})
    driver.remove(VOLCANO_GROUP, "pi")
    driver.remove(POD, "pi-worker-0")
    assert "schedulerName" not in driver.get(POD, "pi-worker-0")["spec"]
    assert not driver.get(VOLCANO_GROUP, "pi")


def test_no_pod_is_created_until_the_whole_gang_is_admitted():
    driver = Driver(mpijob(), admit=False)
    driver.settle()
    assert not driver.pods()
    assert not driver.all(BATCH_JOB)
    driver.edit(VOLCANO_GROUP, "pi", status={"phase": "Inqueue"})
    driver.settle()
    assert workers(driver)


def test_the_limits_that_admission_checks_follow_a_waiting_jobs_size():
    driver = Driver(mpijob(worker={"template": template(cpu=2)}), admit=False)
    driver.settle()
    scale(driver, 5)
    driver.settle()
    annotations = driver.get(VOLCANO_GROUP, "pi")["metadata"]["annotations"]
    assert annotations["gangline.io/min-limits"] == '{"cpu": "11"}'


@pytest.mark.parametrize(
    ("setting", "named", "scheduler", "ganged"),
    [
        ("", "second", "second", True),
        ("", "other", "first", True),
        ("template", "", "first", True),
        ("template", "other", "other", False),
        ("none", "second", "second", False),
        ("none", "", "", False),
    ],
)
def test_whose_scheduler_a_job_gets(setting, named, scheduler, ganged):
    job = mpijob(worker={"template": template(spec={"schedulerName": named})})
    driver = running(job, gang_scheduling=setting, scheduler_names=("first", "second"))
    assert driver.get(POD, "pi-worker-0")["spec"]["schedulerName"] == scheduler
    assert ("pi" in driver.all(VOLCANO_GROUP), "Running" in state(driver)) == (ganged, True)
    driver.assert_settled()


def test_a_cluster_domain_ends_every_name_and_finalizers_are_left_out():
    held = template() | {"metadata": {"finalizers": ["example.com/keep"]}}
    driver = running(mpijob(workers=1, worker={"template": held}), cluster_domain="lab.example")
    data, worker = driver.get(CONFIG_MAP, "pi-config")["data"], driver.get(POD, "pi-worker-0")
    assert all("pi-worker-0.pi.default.svc.lab.example" in text for text in data.values())
    assert worker["spec"]["dnsConfig"]["searches"] == ["pi.default.svc.lab.example"]
    assert ("finalizers" in worker["metadata"], driver.events[0][0]) == (False, "UnusedFinalizers")


def test_another_namespaces_jobs_are_left_alone():
    assert Driver(mpijob(), mpi_namespace="lab").requests == []
