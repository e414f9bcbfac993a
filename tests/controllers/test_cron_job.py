import pytest

from gangline.formats.kinds import VOLCANO_CRON_JOB, VOLCANO_JOB
from gangline.formats.wire import timestamp
from tests.controllers.driver import Driver, killed_at_every_step
from tests.support.jobs import cron_job

START = 1_800_000_000  # the driver's, which is on the hour


def start(*arguments, die_at=None, **spec):
    return Driver(cron_job(*arguments, **spec), controllers="cronjob", die_at=die_at)


def name(minute):
    return f"nightly-{START // 60 + minute}"


def runs(driver):
    """The minutes after the start at which the Jobs that exist were due."""
    return [int(each.rpartition("-")[2]) - START // 60 for each in driver.all(VOLCANO_JOB)]


def end(driver, minute, phase="Completed"):
    state = {"phase": phase, "lastTransitionTime": timestamp(driver.now)}
    driver.edit(VOLCANO_JOB, name(minute), status={"state": state})


def status(driver):
    return driver.get(VOLCANO_CRON_JOB, "nightly")["status"]


def test_a_job_is_made_from_the_template_when_its_time_comes():
    driver = start("*/5 * * * *", timeZone="Asia/Kolkata")
    driver.wait(299)
    assert runs(driver) == []
    driver.wait(1)
    meta = driver.get(VOLCANO_JOB, name(5))["metadata"]
    assert meta["annotations"]["volcano.sh/cronjob-scheduled-timestamp"].endswith("T13:35:00+05:30")
    assert (meta["labels"], meta["ownerReferences"][0]["kind"]) == ({"team": "a"}, "CronJob")
    assert [each["uid"] for each in status(driver)["active"]] == [meta["uid"]]
    end(driver, 5)
    at = timestamp(START + 300)
    assert status(driver) == {"lastScheduleTime": at, "lastSuccessfulTime": at}
    driver.assert_settled()


@pytest.mark.parametrize(
    ("policy", "left"), [("Allow", [1, 2, 3]), ("Forbid", [1]), ("Replace", [3])]
)
def test_each_run_is_made_once_whenever_the_controller_dies(policy, left):
    def story(die_at):
        driver = start(concurrencyPolicy=policy, die_at=die_at)
        for _ in range(3):
            driver.wait(60)
        return driver

    for driver in killed_at_every_step(story):
        assert (runs(driver), set(driver.created.values())) == (left, {1})


@pytest.mark.parametrize(("deadline", "left"), [(None, [1, 2]), (30, [1, 2]), (29, [1])])
def test_a_run_that_was_held_back_starts_late_within_its_deadline(deadline, left):
    driver = start(concurrencyPolicy="Forbid", startingDeadlineSeconds=deadline)
    for seconds in (60, 60, 30):
        driver.wait(seconds)
    end(driver, 1)
    assert runs(driver) == left
    assert [reason for reason, _ in driver.events].count("ForbidConcurrent") == 1


def test_only_the_last_of_many_missed_runs_is_made():
    driver = start(suspend=True)
    driver.wait(400 * 86400)
    assert runs(driver) == []
    driver.edit(VOLCANO_CRON_JOB, "nightly", spec={"suspend": False})
    assert runs(driver) == [400 * 1440]


@pytest.mark.parametrize(("limit", "left"), [(2, [3, 4, 5]), (0, [4])])
def test_history_is_trimmed_and_nothing_runs_again(limit, left):
    driver = start(successfulJobsHistoryLimit=limit)
    for minute, phase in enumerate(
        ("Completed", "Failed", "Completed", "Terminated", "Completed"), 1
    ):
        driver.wait(60)
        end(driver, minute, phase)
    assert runs(driver) == left
    driver.assert_settled()


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"schedule": "61 * * * *"}, "spec.schedule: '61 * * * *': bad minute"),
        ({"jobTemplate": {"spec": {}}}, "spec.jobTemplate.spec.tasks: needs at least one task"),
    ],
)
def test_an_invalid_one_says_so_and_runs_nothing(spec, complaint):
    driver = start(**spec)
    driver.wait(3600)
    assert (runs(driver), driver.events) == ([], [("ValidationError", complaint)])


@pytest.mark.parametrize("by_hand", ["nightly-manual-99999999", "nightly-99999999"])
def test_a_job_that_was_started_by_hand_puts_off_no_run(by_hand):
    driver = start()
    driver.wait(60)
    job = driver.get(VOLCANO_JOB, name(1))
    meta = {"name": by_hand, "ownerReferences": job["metadata"]["ownerReferences"]}
    driver.add(VOLCANO_JOB.typed(metadata=meta, spec=job["spec"]))
    driver.wait(60)
    assert name(2) in driver.all(VOLCANO_JOB)
