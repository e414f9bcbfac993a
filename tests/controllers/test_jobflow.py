import pytest

from gangline.formats.kinds import JOB_FLOW, JOB_TEMPLATE, VOLCANO_JOB
from tests.controllers.driver import Driver, killed_at_every_step
from tests.support.jobs import job_flow, job_templates

DIAMOND = {"a": "", "b": "a", "c": "a", "d": "bc"}


def start(steps=DIAMOND, templates="abcd", die_at=None, **spec):
    manifests = job_templates(templates), job_flow(steps, **spec)
    return Driver(*manifests, controllers="jobflow", die_at=die_at)


def enter(driver, steps, phase="Completed"):
    for step in steps:
        driver.edit(VOLCANO_JOB, f"flow-{step}", status={"state": {"phase": phase}})


def status(driver):
    return driver.get(JOB_FLOW, "flow")["status"]


def stand(driver):
    return status(driver)["state"]["phase"], "".join(name[-1] for name in driver.all(VOLCANO_JOB))


@pytest.mark.parametrize(("policy", "left"), [("retain", "abcd"), ("delete", "")])
def test_each_step_runs_once_after_its_targets_whenever_the_controller_dies(policy, left):
    def story(die_at):
        driver = start(jobRetainPolicy=policy, die_at=die_at)
        assert stand(driver) == ("Pending", "a")
        enter(driver, "ab")
        assert stand(driver) == ("Running", "abc")
        enter(driver, "cd")
        return driver

    for driver in killed_at_every_step(story):
        assert (stand(driver), set(driver.created.values())) == (("Succeed", left), {1})
        assert len(status(driver)["completedJobs"]) == 4
        driver.assert_settled()


def test_the_statuses_and_labels_are_volcanos():
    driver = start()
    for phase in ("Pending", "Running", "Completed"):
        enter(driver, "a", phase)
    enter(driver, "b", "Running")
    found = status(driver)
    lists = [found[name] for name in ("completedJobs", "runningJobs", "unKnowJobs")]
    assert lists == [["flow-a"], ["flow-b"], ["flow-c"]]
    history = found["jobStatusList"][0]["runningHistories"]
    assert [(each["state"], "endTimestamp" in each) for each in history] == [
        ("Pending", True),
        ("Running", True),
        ("Completed", False),
    ]
    assert found["conditions"]["flow-b"]["phase"] == "Running"
    assert driver.get(VOLCANO_JOB, "flow-a")["metadata"]["labels"] == {
        "volcano.sh/createdByJobFlow": "default.flow",
        "volcano.sh/createdByJobTemplate": "default.a",
    }
    assert driver.get(JOB_TEMPLATE, "a")["status"] == {"jobDependsOnList": ["flow-a"]}


@pytest.mark.parametrize("phase", ["Failed", "Terminated"])
def test_a_failed_step_fails_the_flow_and_nothing_more_starts(phase):
    driver = start({"a": "", "b": "", "c": "b"}, jobRetainPolicy="delete")
    enter(driver, "a", phase)
    enter(driver, "b")
    assert (stand(driver), status(driver)["completedJobs"]) == (("Failed", "ab"), ["flow-b"])
    assert driver.runner.counts == {"volcano_jobflow_failed_phase_count/default": 1}


def test_a_deleted_job_runs_again_only_if_it_had_not_completed():
    driver = start()
    enter(driver, "a")
    for name in ("flow-a", "flow-b"):
        driver.remove(VOLCANO_JOB, name)
    enter(driver, "bcd")
    assert stand(driver) == ("Succeed", "cbd")


def test_a_missing_template_holds_up_only_its_step():
    driver = start({"a": "", "b": ""}, templates="b")
    assert ("FailedCreate", "flow-a waits: there is no JobTemplate a") in driver.events
    driver.add(job_templates("a"))
    assert stand(driver) == ("Pending", "ba")


@pytest.mark.parametrize(
    ("flows", "said"),
    [
        ([{"name": "a", "dependsOn": {"targets": ["a"]}}], "dependsOn forms a cycle: a -> a"),
        ([{"name": "a", "dependsOn": {"targets": ["x"]}}], "no flow is 'x'"),
        ([{"name": "a", "patch": {"jobSpec": {}}}], "spec.flows[0].patch is ignored"),
    ],
)
def test_what_is_wrong_or_unused_is_named(flows, said):
    assert said in start(flows=flows).events[0][1]
