"""Our own evictions spend no retry, and real failures still do."""

import pytest

from gangline.controllers.eviction import AFTERMATH_SECONDS
from gangline.formats.kinds import BATCH_JOB, MPI_JOB, POD, VOLCANO_JOB
from gangline.formats.wire import timestamp
from gangline.model.api import Reply
from tests.controllers.driver import Driver, killed_at_every_step
from tests.support.build import pod
from tests.support.jobs import conditions, mpijob, on, task, vcjob

W0, W1 = "train-work-0", "train-work-1"
LAUNCHER = "pi-launcher"


def running(*manifests, **options):
    driver = Driver(*manifests, **options)
    driver.run()
    driver.wait(60)
    return driver


def outcome(driver):
    driver.run()
    status = driver.get(VOLCANO_JOB, "train")["status"]
    return status["state"]["phase"], status.get("retryCount", 0), status.get("running", 0)


def crash(driver, name, **exit):
    ended = {"exitCode": 1, "finishedAt": timestamp(driver.now)} | exit
    status = {"phase": "Failed", "containerStatuses": [{"state": {"terminated": ended}}]}
    driver.edit(POD, name, status=status)


def restart_in_place(driver, name, count):
    driver.edit(POD, name, status={"containerStatuses": [{"restartCount": count}]})


RESTARTS = [
    [],
    [on("PodEvicted", "RestartJob")],
    [on("PodEvicted", "RestartTask")],
    [on("PodEvicted", "RestartPod")],
    [on("PodFailed", "RestartJob")],
    [on("*", "RestartJob")],
]
STOPS = [[on("PodFailed", "AbortJob")], [{"exitCode": 1, "action": "TerminateJob"}]]


@pytest.mark.parametrize("policies", RESTARTS + STOPS, ids=str)
def test_a_job_outlives_more_evictions_than_it_has_retries(policies):
    driver = running(vcjob(policies=policies, maxRetry=1))
    for _ in range(2):
        before = driver.pods()
        driver.announce(W0, W1)
        # The second pod loses its peer before its own eviction lands.
        driver.evict(W0)
        if driver.pods()[W1] == before[W1]:
            crash(driver, W1)
        assert outcome(driver) == ("Running", 0, 2)
        assert not before.items() & driver.pods().items()
        driver.wait(60)
    assert "eviction" not in driver.get(VOLCANO_JOB, "train")["status"].get(
        "controlledResources", {}
    )
    assert sum(n for (kind, _), n in driver.created.items() if kind == "PodGroup") == 1
    driver.assert_settled()


@pytest.mark.parametrize("policies", [RESTARTS[1], RESTARTS[3], STOPS[0]], ids=str)
def test_the_next_leader_knows_of_an_eviction_however_late_it_looks(policies):
    def story(die_at):
        driver = running(vcjob(policies=policies))
        driver.announce(W0, W1)
        driver.muted = {POD}
        driver.evict(W0)
        crash(driver, W1)
        driver.now += 2 * AFTERMATH_SECONDS
        driver.muted, driver.die_at = set(), die_at
        driver.restart()
        driver.settle()
        return driver

    for driver in killed_at_every_step(story):
        assert outcome(driver) == ("Running", 0, 2)


def test_a_policy_that_stops_an_evicted_job_holds_as_written():
    driver = running(vcjob(policies=[on("PodEvicted", "AbortJob")]))
    driver.announce(W0, W1)
    driver.evict(W0, W1)
    assert outcome(driver) == ("Aborted", 0, 0)


def test_waiting_out_the_timeout_of_an_eviction_spends_no_retry():
    driver = running(vcjob(policies=[on("PodEvicted", "RestartJob", timeout="1h")]))
    driver.announce(W0, W1)
    driver.evict(W0, W1)
    driver.wait(3599)
    driver.wait(2)
    assert driver.created["Pod", W0] == 3
    assert outcome(driver) == ("Running", 0, 2)


def test_restarts_in_place_that_follow_an_eviction_do_not_fail_the_task():
    driver = running(vcjob(task(minAvailable=1), policies=[on("TaskFailed", "TerminateJob")]))
    driver.announce(W0)
    driver.evict(W0)
    restart_in_place(driver, W1, 3)
    driver.wait(2 * AFTERMATH_SECONDS)
    assert outcome(driver) == ("Running", 0, 2)


@pytest.mark.parametrize(
    "fail",
    [
        pytest.param(lambda d: crash(d, W0), id="the replacement fails"),
        pytest.param(lambda d: (d.wait(AFTERMATH_SECONDS), crash(d, W1)), id="much later"),
        pytest.param(lambda d: crash(d, W1, finishedAt=timestamp(d.now - 30)), id="before it"),
        pytest.param(lambda d: crash(d, W1, reason="OOMKilled"), id="out of memory"),
        pytest.param(lambda d: d.end(W1, 143, "DeadlineExceeded"), id="over its time limit"),
    ],
)
def test_a_real_failure_after_an_eviction_counts(fail):
    driver = running(vcjob(task(minAvailable=1), policies=[on("PodFailed", "RestartJob")]))
    driver.announce(W0)
    driver.evict(W0)
    driver.run()
    fail(driver)
    assert outcome(driver) == ("Running", 1, 2)


def test_an_eviction_that_is_refused_restarts_nothing_and_excuses_nothing_for_long():
    driver = running(vcjob(policies=[on("*", "RestartJob")]))
    before = driver.pods()
    driver.announce(W0, W1)
    driver.wait(AFTERMATH_SECONDS)
    assert driver.pods() == before
    driver.evict(W0)
    assert outcome(driver) == ("Running", 1, 2)


def test_other_owners_victims_cost_no_request():
    elsewhere = mpijob("other", policy={"managedBy": "kueue.x-k8s.io/multikueue"})
    theirs = pod("theirs", labels={"training.kubeflow.org/job-name": "other"})
    driver = running(pod("bare"), theirs, elsewhere)
    before = len(driver.requests)
    driver.announce("bare", "theirs")
    assert driver.requests[before:] == []


def test_a_record_that_cannot_be_written_does_not_shield_a_job():
    driver = running(vcjob())
    driver.refuse = lambda request: Reply(403) if request.method == "PATCH" else None
    done = driver.announce(W0)
    for _ in range(10):
        driver.wait(5)
    assert done == [True]


def limit(driver):
    return driver.get(BATCH_JOB, LAUNCHER)["spec"]["backoffLimit"]


@pytest.mark.parametrize("stated", [0, 2])
@pytest.mark.parametrize(
    "befall",
    [
        pytest.param(lambda d: d.evict(LAUNCHER), id="it is evicted"),
        pytest.param(lambda d: crash(d, LAUNCHER), id="it fails"),
        pytest.param(lambda d: restart_in_place(d, LAUNCHER, 1), id="it restarts in place"),
    ],
)
def test_a_launcher_that_an_eviction_ends_is_added_to_the_limit(befall, stated):
    driver = running(mpijob(policy={"backoffLimit": stated}))
    for lost in (1, 2):
        driver.announce("pi-worker-0", "pi-worker-1")
        assert limit(driver) > stated + lost
        driver.evict("pi-worker-0")
        befall(driver)
        driver.restart()
        driver.edit(BATCH_JOB, LAUNCHER, status={"failed": lost})
        assert limit(driver) == stated + lost
        if driver.get(POD, LAUNCHER)["status"]["phase"] == "Failed":
            driver.remove(POD, LAUNCHER)
        driver.run()
        driver.wait(60)
    assert driver.get(MPI_JOB, "pi")["status"]["replicaStatuses"]["Launcher"] == {"active": 1}
    driver.assert_settled()
    restart_in_place(driver, LAUNCHER, max(stated, 1))
    assert limit(driver) == stated


def test_an_eviction_is_settled_although_the_job_has_ended():
    driver = running(mpijob(policy={"backoffLimit": 1}))
    driver.announce("pi-worker-0")
    driver.edit(
        BATCH_JOB, LAUNCHER, status={"conditions": [{"type": "Complete", "status": "True"}]}
    )
    assert "Succeeded" in conditions(driver.get(MPI_JOB, "pi"))
    driver.remove(POD, LAUNCHER)
    assert limit(driver) == 2


def test_a_launcher_that_survives_an_eviction_gains_no_retry():
    driver = running(mpijob(policy={"backoffLimit": 1, "schedulingPolicy": {"minAvailable": 2}}))
    driver.announce("pi-worker-1")
    driver.evict("pi-worker-1")
    driver.wait(AFTERMATH_SECONDS)
    crash(driver, LAUNCHER)
    assert limit(driver) == 1


def test_a_worker_that_fails_with_its_peers_is_replaced():
    driver = running(mpijob(launcherCreationPolicy="WaitForWorkersReady"))
    driver.announce("pi-worker-0", "pi-worker-1", LAUNCHER)
    driver.evict("pi-worker-0", LAUNCHER)
    crash(driver, "pi-worker-1")
    driver.run()
    assert driver.created["Pod", "pi-worker-1"] == 2
    assert conditions(driver.get(MPI_JOB, "pi")).keys() == {"Created", "Running"}
