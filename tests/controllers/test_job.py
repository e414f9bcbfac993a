import pytest

from gangline.controllers import job_objects
from gangline.formats.kinds import COMMAND, POD, QUEUE, VOLCANO_GROUP, VOLCANO_JOB, VOLUME_CLAIM
from gangline.model.api import Reply
from tests.controllers.driver import Driver, killed_at_every_step
from tests.support.build import GPU, priority_class, queue
from tests.support.jobs import command, on, task, template, vcjob

HALVES = {"totalPartitions": 2, "partitionSize": 2}


def running(job, **options):
    driver = Driver(job, **options)
    driver.run()
    return driver


def status(driver):
    return driver.get(VOLCANO_JOB, "train")["status"]


def phase(driver):
    return status(driver)["state"]["phase"]


def group(driver):
    (only,) = driver.all(VOLCANO_GROUP).values()
    return only


def recreated(driver):
    again = (name for (kind, name), n in driver.created.items() if kind == "Pod" and n > 1)
    return sorted(name.removeprefix("train-") for name in again)


def order(driver, action):
    driver.add(command(action, driver.get(VOLCANO_JOB, "train")))


def test_no_pod_is_created_until_the_group_is_admitted():
    driver = Driver(vcjob(), admit=False)
    assert (phase(driver), driver.pods()) == ("Pending", {})
    spec = group(driver)["spec"]
    assert (spec["minMember"], spec["minTaskMember"], spec["queue"]) == (2, {"work": 2}, "default")
    assert spec["minResources"] == dict.fromkeys(
        ("count/pods", GPU, "pods", f"requests.{GPU}"), "2"
    )
    driver.edit(VOLCANO_GROUP, group(driver)["metadata"]["name"], status={"phase": "Inqueue"})
    assert list(driver.pods()) == ["train-work-0", "train-work-1"]
    driver.assert_settled()


@pytest.mark.parametrize(
    ("job", "codes", "expected"),
    [
        pytest.param(vcjob(), [0, 0], "Completed", id="all succeed"),
        pytest.param(vcjob(), [0, 1], "Failed", id="fewer than the minimum succeed"),
        pytest.param(vcjob(), [1], "Running", id="a failure with no policy changes nothing"),
        pytest.param(vcjob(minAvailable=1), [1, 0], "Completed", id="the minimum succeeds"),
        pytest.param(vcjob(minSuccess=1), [0], "Completed", id="minSuccess ends it early"),
        pytest.param(vcjob(minAvailable=1, minSuccess=2), [0, 1], "Failed", id="minSuccess unmet"),
        pytest.param(
            vcjob(task("a", 2, minAvailable=1), task("b", 1)),
            [0, 0, 1],
            "Failed",
            id="one task is below its own minimum",
        ),
    ],
)
def test_how_a_job_ends(job, codes, expected):
    driver = running(job)
    for name, code in zip(list(driver.pods()), codes, strict=False):
        driver.end(name, code)
    assert phase(driver) == expected
    assert status(driver).get("succeeded", 0) == codes.count(0)
    if expected != "Running":
        assert len(driver.pods()) == len(codes)
        assert not driver.all(VOLCANO_GROUP)
    driver.assert_settled()


def fail(driver):
    driver.end("train-a-2", code=3)


def evict(driver):
    driver.remove(POD, "train-a-2")


def drain(driver):
    driver.edit(POD, "train-a-2", metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})


def complete(driver):
    driver.end("train-b-0")


def crash_loop(driver):
    driver.edit(POD, "train-a-2", status={"containerStatuses": [{"restartCount": 3}]})


def lose_gang(driver):
    driver.edit(POD, "train-a-2", status={"phase": "Pending"})
    driver.edit(VOLCANO_GROUP, group(driver)["metadata"]["name"], status={"phase": "Unknown"})
    assert "retryCount" not in status(driver), "the pod has had no time to be placed"
    driver.wait(10)


EVERY_POD = ["a-0", "a-1", "a-2", "a-3", "b-0"]


@pytest.mark.parametrize(
    ("policy", "happen", "expected", "again"),
    [
        (on("PodFailed", "RestartJob"), fail, "Pending", EVERY_POD),
        (on("PodFailed", "RestartTask"), fail, "Pending", EVERY_POD[:4]),
        (on("PodFailed", "RestartPartition"), fail, "Pending", ["a-2", "a-3"]),
        (on("PodFailed", "RestartPod"), fail, "Pending", ["a-2"]),
        (on("PodEvicted", "RestartJob"), evict, "Pending", EVERY_POD),
        (on("PodEvicted", "RestartJob"), drain, "Pending", EVERY_POD),
        (on("*", "RestartPartition"), drain, "Pending", ["a-2", "a-3"]),
        (on("*", "RestartJob"), fail, "Pending", EVERY_POD),
        (on("TaskFailed", "RestartPod"), crash_loop, "Pending", ["a-2"]),
        (on("Unknown", "RestartJob"), lose_gang, "Pending", EVERY_POD),
        ({"exitCode": 3, "action": "AbortJob"}, fail, "Aborted", []),
        ({"exitCode": 4, "action": "AbortJob"}, fail, "Running", []),
        (on("PodEvicted", "TerminateJob"), evict, "Terminated", []),
        (on("TaskCompleted", "CompleteJob"), complete, "Completed", []),
        (on("PodFailed", "AbortJob"), evict, "Pending", ["a-2"]),
    ],
)
def test_a_policy_acts_exactly_once_wherever_the_controller_is_killed(
    policy, happen, expected, again
):
    def story(die_at):
        tasks = task("a", 4, partitionPolicy=HALVES), task("b", 1)
        driver = running(vcjob(*tasks, policies=[policy], plugins={"ssh": []}), die_at=die_at)
        happen(driver)
        return driver

    for driver in killed_at_every_step(story):
        assert (phase(driver), recreated(driver)) == (expected, again)
        assert status(driver).get("retryCount", 0) == policy["action"].startswith("Restart")
        assert max(driver.created.values()) <= 2
        assert driver.created["Secret", "train-ssh"] == 1
        driver.assert_settled()


def lose(driver, how, *indexes):
    """The controller hears of them all at once, as when a node goes."""
    driver.muted = {POD}
    for name in (f"train-work-{index}" for index in indexes):
        driver.end(name, code=1) if how == "PodFailed" else driver.remove(POD, name)
    driver.muted = set()
    driver.restart()
    driver.settle()


@pytest.mark.parametrize("event", ["PodFailed", "PodEvicted"])
@pytest.mark.parametrize(
    ("action", "again"), [("RestartPod", "025"), ("RestartPartition", "012345")]
)
def test_pods_that_are_lost_together_spend_one_retry(event, action, again):
    def story(die_at):
        pairs = task(replicas=8, partitionPolicy=HALVES | {"totalPartitions": 4})
        driver = running(vcjob(pairs, policies=[on(event, action)]), die_at=die_at)
        lose(driver, event, 0, 2, 5)
        return driver

    for driver in killed_at_every_step(story):
        assert (phase(driver), status(driver)["retryCount"]) == ("Pending", 1)
        assert recreated(driver) == [f"work-{index}" for index in again]


@pytest.mark.parametrize(
    ("action", "again"), [("RestartPartition", "0145"), ("RestartJob", "012345")]
)
def test_a_pod_evicted_during_a_partial_restart_is_answered_too(action, again):
    policies = [on("PodFailed", "RestartPartition"), on("PodEvicted", action)]
    pairs = task(replicas=6, partitionPolicy=HALVES | {"totalPartitions": 3})
    driver = running(vcjob(pairs, policies=policies))
    driver.lingering = {"train-work-1"}
    driver.end("train-work-0", code=1)
    assert phase(driver) == "Restarting"
    driver.remove(POD, "train-work-5")
    driver.lingering = set()
    driver.settle()
    assert (phase(driver), status(driver)["retryCount"]) == ("Pending", 1)
    assert recreated(driver) == [f"work-{index}" for index in again]
    driver.assert_settled()


def test_a_partial_restart_leaves_the_timers_of_other_pods_running():
    policies = [on("PodFailed", "RestartPod"), on("PodEvicted", "AbortJob", timeout="1m")]
    driver = running(vcjob(policies=policies))
    driver.remove(POD, "train-work-0")
    driver.wait(30)
    driver.end("train-work-1", code=1)
    driver.run("train-work-1")
    driver.wait(30)
    assert phase(driver) == "Aborted"
    assert "PodEvicted on train-work-0" in status(driver)["state"]["message"]


@pytest.mark.parametrize(
    ("policies", "expected"),
    [([], "Failed"), ([on("PodFailed", "RestartJob", timeout="1m")], "Pending")],
)
def test_a_job_does_not_wait_for_ever_on_a_failed_dependency(policies, expected):
    tasks = task("a", 2), task("b", 1, dependsOn={"name": ["a"]})
    driver = Driver(vcjob(*tasks, policies=policies))
    driver.end("train-a-0", code=1)
    assert phase(driver) == "Pending"
    driver.end("train-a-1")
    assert phase(driver) == expected
    driver.assert_settled()


def test_a_tasks_policy_comes_before_the_jobs():
    own = task(policies=[on("PodFailed", "AbortJob")])
    driver = running(vcjob(own, policies=[on("PodFailed", "RestartJob")]))
    driver.end("train-work-0", code=1)
    assert phase(driver) == "Aborted"


def test_max_retry_counts_runs_and_the_last_failure_is_kept():
    driver = Driver(vcjob(policies=[on("PodFailed", "RestartJob")]))
    for _ in range(3):
        driver.run()
        driver.end("train-work-0", code=1)
    assert (phase(driver), driver.created["Pod", "train-work-0"]) == ("Failed", 3)
    assert list(driver.pods()) == ["train-work-0"]
    assert "PodFailed on train-work-0" in status(driver)["state"]["message"]


@pytest.mark.parametrize(("recovers", "expected"), [(True, "Running"), (False, "Aborted")])
@pytest.mark.parametrize("event", ["PodPending", "PodEvicted", "PodFailed"])
def test_a_timeout_survives_a_restart_and_is_cancelled_by_a_running_pod(event, recovers, expected):
    driver = running(vcjob(policies=[on(event, "AbortJob", timeout="1m30s")]))
    if event == "PodFailed":
        driver.end("train-work-0", code=1)
    driver.remove(POD, "train-work-0")
    driver.wait(60)
    driver.restart()
    driver.wait(29)
    assert phase(driver) == "Pending"
    if recovers:
        driver.run()
    driver.wait(1)
    assert phase(driver) == expected


def test_a_pod_that_only_a_late_watch_lacks_is_not_evicted():
    driver = running(vcjob(policies=[on("PodEvicted", "RestartJob")]))
    driver.runner.cache.set(POD, "default/train-work-0", None)
    driver.edit(VOLCANO_JOB, "train", metadata={"labels": {"look": "again"}})
    assert (phase(driver), recreated(driver)) == ("Running", [])


def test_a_change_wakes_its_readers_in_a_fixed_order():
    cache = running(vcjob()).runner.cache
    touched = cache.set(VOLCANO_GROUP, next(iter(cache.all(VOLCANO_GROUP))), None)
    assert [index for _, index, _ in touched] == ["key", "owner", "queue"]


def test_nothing_is_repeated_while_the_watch_has_not_shown_it():
    driver = Driver()
    driver.muted = {POD}
    driver.add(vcjob())
    driver.edit(VOLCANO_JOB, "train", metadata={"labels": {"look": "again"}})
    assert driver.requests.count(("POST", POD.path("default"))) == 2


def test_a_refused_pod_is_retried_with_back_off_and_holds_up_no_other_job():
    driver = Driver()
    driver.refuse = lambda request: b'"train-work-' in request.body and Reply(403, b"no quota")
    driver.add(vcjob(task(replicas=50)), vcjob(name="other"))
    for _ in range(60):
        driver.wait(1)
    assert len(driver.pods()) == 2
    assert driver.requests.count(("POST", POD.path("default"))) < 15
    assert driver.events == [("FailedCreate", "cannot create Pod train-work-0: no quota")]
    driver.refuse = lambda request: None
    driver.wait(30)
    assert len(driver.pods()) == 52


def test_pods_behind_a_refused_one_are_never_built(monkeypatch):
    built, build = [], job_objects.pod
    monkeypatch.setattr(job_objects, "pod", lambda *given: built.append(1) or build(*given))
    driver = Driver()
    driver.refuse = lambda request: b'"train-work-' in request.body and Reply(403, b"no quota")
    driver.add(vcjob(task(replicas=2000)))
    assert len(built) == driver.requests.count(("POST", POD.path("default"))) > 0


@pytest.mark.parametrize(("iteration", "after_first"), [("any", 3), ("all", 2)])
def test_the_gang_grows_as_dependencies_come_up(iteration, after_first):
    last = task("c", 1, dependsOn={"name": ["a", "b"], "iteration": iteration})
    driver = Driver(vcjob(task("a", 1), task("b", 1), last))
    assert group(driver)["spec"]["minResources"][GPU] == "3"
    sizes = []
    for name in ("train-a-0", "train-b-0", "train-c-0"):
        sizes.append(len(driver.pods()))
        assert group(driver)["spec"]["minMember"] == sizes[-1]
        driver.run(name)
    assert (sizes, phase(driver)) == ([2, after_first, 3], "Running")


def test_partitions_become_subgroups():
    policy = HALVES | {"minPartitions": 1, "networkTopology": {"highestTierAllowed": 1}}
    driver = Driver(vcjob(task(replicas=4, partitionPolicy=policy)))
    spec = group(driver)["spec"]
    (sub,) = spec["subGroupPolicy"]
    assert (spec["minMember"], sub["subGroupSize"], sub["minSubGroups"]) == (2, 2, 1)
    assert sub["networkTopology"] == {"mode": "hard", "highestTierAllowed": 1}
    (key,) = sub["matchLabelKeys"]
    assert [pod["metadata"]["labels"][key] for pod in driver.all(POD).values()] == list("0011")


@pytest.mark.parametrize(("minimum", "cpu"), [(1, "4"), (2, "5"), (4, "13"), (5, "14")])
def test_minimum_resources_take_the_most_important_pods(minimum, cpu):
    small = task("small", 2, minAvailable=1, template=template(cpu=1))
    important = template(cpu=4, spec={"priorityClassName": "high"})
    large = task("large", 3, minAvailable=1, template=important)
    driver = Driver(priority_class("high", 9), vcjob(small, large, minAvailable=minimum))
    assert group(driver)["spec"]["minResources"]["requests.cpu"] == cpu


def test_a_label_that_forbids_preemption_reaches_the_pods():
    job = vcjob()
    job["metadata"]["labels"] = {"volcano.sh/preemptable": "false"}
    labels = Driver(job).get(POD, "train-work-0")["metadata"]["labels"]
    assert labels["volcano.sh/preemptable"] == "false"


@pytest.mark.parametrize(("plugins", "pods"), [({}, 11), ({"svc": []}, 0)])
def test_only_a_host_name_must_fit_for_every_index(plugins, pods):
    assert len(Driver(vcjob(task("w" * 55, 11), plugins=plugins)).pods()) == pods


def test_scaling_adds_and_removes_the_highest_indexes():
    driver = running(vcjob())
    for replicas in (4, 1):
        driver.edit(VOLCANO_JOB, "train", spec={"tasks": [task(replicas=replicas)]})
        assert list(driver.pods()) == [f"train-work-{i}" for i in range(replicas)]
        assert group(driver)["spec"]["minMember"] == min(replicas, 2)  # the stored default stays
    assert recreated(driver) == []


def test_a_job_waits_for_a_named_claim_and_makes_its_own_once():
    volumes = [
        {"mountPath": "/in", "volumeClaimName": "data"},
        {"mountPath": "/out", "volumeClaim": {"accessModes": ["ReadWriteOnce"]}},
    ]

    def story(die_at):
        driver = Driver(vcjob(volumes=volumes), die_at=die_at)
        assert (status(driver)["state"]["reason"], driver.pods()) == ("PVCError", {})
        driver.add({"apiVersion": "v1", "kind": VOLUME_CLAIM.name, "metadata": {"name": "data"}})
        return driver

    for driver in killed_at_every_step(story):
        mounted = driver.get(POD, "train-work-0")["spec"]["volumes"]
        claimed = [volume["persistentVolumeClaim"]["claimName"] for volume in mounted]
        assert claimed == list(driver.all(VOLUME_CLAIM))
        assert "reason" not in status(driver)["state"]


def test_a_failed_pod_counts_as_terminating_when_its_restart_begins():
    driver = running(vcjob(policies=[on("PodFailed", "RestartPod")]))
    driver.refuse = lambda request: Reply(500) if request.method == "DELETE" else None
    driver.end("train-work-0", 1)
    counts = [status(driver).get(name, 0) for name in ("running", "failed", "terminating")]
    assert (phase(driver), counts) == ("Restarting", [1, 0, 1])


def test_a_finished_job_is_deleted_after_its_ttl():
    driver = running(vcjob(task(replicas=1), ttlSecondsAfterFinished=60))
    driver.end("train-work-0")
    driver.wait(59)
    assert phase(driver) == "Completed"
    driver.wait(1)
    assert not driver.all(VOLCANO_JOB)


def test_commands_suspend_and_resume_once_wherever_the_controller_is_killed():
    def story(die_at):
        driver = running(vcjob(), die_at=die_at)
        driver.end("train-work-0")
        order(driver, "AbortJob")
        assert (phase(driver), list(driver.pods())) == ("Aborted", ["train-work-0"])
        order(driver, "ResumeJob")
        driver.run()
        return driver

    for driver in killed_at_every_step(story):
        assert (phase(driver), status(driver)["retryCount"]) == ("Running", 1)
        assert (recreated(driver), driver.all(COMMAND)) == (["work-1"], {})


def test_a_command_for_no_job_does_not_strike_a_later_one():
    driver = Driver(command("AbortJob", vcjob()))
    driver.add(vcjob())
    assert phase(driver) == "Pending"


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (vcjob(task(), task()), "spec.tasks[1].name: 'work' is used twice"),
        (vcjob(minAvailable=3), "spec.minAvailable:"),
        (vcjob(task(minAvailable=3)), "spec.tasks[0].minAvailable:"),
        (vcjob(task("w" * 60)), "over 63 characters"),
        (vcjob(task(replicas=2**31 - 1)), "over the limit"),
        (vcjob(task(dependsOn={"name": ["work"]})), "cycle: work -> work"),
        (vcjob(task(dependsOn={"name": ["nobody"]})), "no task is 'nobody'"),
        (vcjob(task(partitionPolicy=HALVES)), "totalPartitions x partitionSize"),
        (vcjob(task(topologyPolicy="restricted")), "needs whole CPUs"),
        (vcjob(task(template=template(gpus=1.5))), "1.5 is not a whole number"),
        (vcjob(plugins={"magic": []}), "spec.plugins.magic:"),
        (vcjob(task("ps", 9000), plugins={"tensorflow": []}), "TF_CONFIG would be over"),
        (vcjob(task("master", 1), task("worker", 9000), plugins={"mpi": []}), "MPI_HOST would be"),
        (vcjob(task(replicas=9000), plugins={"svc": []}), "set --inject-hosts-env=false"),
        (vcjob(plugins={"mpi": []}), "no task is 'master'"),
        (vcjob(policies=[{"action": "AbortJob"}]), "either events or an exitCode"),
        (vcjob(policies=[{"exitCode": 0, "action": "AbortJob"}]), "0 is not a failure"),
        (vcjob(policies=[on("PodFailed", "Explode")]), "spec.policies[0].action:"),
        (vcjob(policies=[on("OutOfSync", "AbortJob")]), "spec.policies[0].event:"),
        (vcjob(policies=[on("PodFailed", "AbortJob")] * 2), "already has a policy"),
        (vcjob(policies=[on("*", "AbortJob"), on("Unknown", "AbortJob")]), "beside other"),
        (vcjob(policies=[on("PodFailed", "AbortJob", timeout="soon")]), "a duration"),
        (vcjob(volumes=[{"mountPath": "/in"}]), "either volumeClaimName or volumeClaim"),
        (vcjob(networkTopology={"highestTierAllowed": 1, "highestTierName": "a"}), "not both"),
        (vcjob(queue="nowhere"), "queue nowhere does not exist"),
        (vcjob(queue="root"), "root queue takes no jobs"),
        (vcjob(queue="parent"), "has child queues"),
        (vcjob(queue="shut"), "queue shut is closed"),
    ],
)
def test_an_invalid_job_says_why_and_gets_nothing(job, message):
    shut = queue("shut") | {"status": {"state": "Closed"}}
    driver = Driver(queue("parent"), queue("child", parent="parent"), shut, job)
    assert status(driver)["state"]["reason"] == "ValidationError"
    assert message in status(driver)["state"]["message"]
    assert not driver.all(VOLCANO_GROUP)
    driver.assert_settled()


def test_a_job_starts_when_its_queue_appears_and_outlives_its_closing():
    driver = Driver(vcjob(queue="late"))
    driver.add(queue("late"))
    driver.add(command("CloseQueue", driver.get(QUEUE, "late")))
    driver.run()
    assert status(driver)["state"].keys() == {"phase", "lastTransitionTime"}
    assert phase(driver) == "Running"
