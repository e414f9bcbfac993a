"""Use and waiting over time, and the latest activity, in both databases."""

import pytest

from gangline.history.activity import activity, ended_jobs
from gangline.history.series import STEPS, series
from gangline.model.history import Event
from tests.support.history import job, run

UNTIL = 1000.0 + 10 * STEPS  # so a step is 10 s, from 1000


def waits(of, at):
    return Event(job=of, key=str(at), at=at, reason="QueueQuota", message="")


def eviction(of, pod, at, beneficiary):
    why = {"reason": "Preempted", "message": "why", "beneficiary": beneficiary}
    return Event(job=of, key=pod, at=at, pod=pod, **why)


def claimed(uid, *span):
    return run(uid, *span, gpus=1.0, claims="c", claimed_gpus=1.0)


@pytest.mark.parametrize(
    ("records", "used", "waiting"),
    [
        pytest.param(
            [
                run("a", 5, 1015),
                run("b", 1017.5),
                run("old", 5, 900),
                run("c", 1010, 1015, model="A"),
            ],
            {"H100": [8, 6, 8, 8], "A": [0, 4, 0, 0]},
            {},
            id="a run counts for the part of a step that it lasts",
        ),
        pytest.param(
            [claimed("a", 1000, 1020), claimed("b", 1005, 1030), claimed("c", 1005, 1010)],
            {"H100": [1, 1, 1, 0]},
            {},
            id="a claim that pods share counts once",
        ),
        pytest.param(
            [waits(1, 900), waits(1, 1002), run("a", 1010, 1020), waits(1, 1025)],
            {"H100": [0, 8, 0, 0]},
            {"H100": [1, 0, 0.5, 1]},
            id="a job waits once whatever the reasons, and again after an eviction",
        ),
        pytest.param(
            [run("a", 900), waits(1, 1010)],
            {"H100": [8, 8, 8, 8]},
            {},
            id="a job that runs in part does not wait",
        ),
        pytest.param(
            [job(2), waits(2, 1010), job(3, ended=1020), waits(3, 1000)],
            {},
            {"asked": [0, 1, 1, 1], "": [1, 1, 0, 0]},
            id="a job that never ran waits for the model that it asks for",
        ),
        pytest.param(
            [job(2, queue="other"), waits(2, 900), run("a", 1010, job=2, queue="other")],
            {},
            {},
            id="other queues are left out",
        ),
    ],
)
def test_means_over_time(stored, records, used, waiting):
    with stored.put(job(1), *records, at=UNTIL).database.reading() as connection:
        found = series(connection, 10 * STEPS, ["q"], {2: "asked"})
    assert {model: means[:4] for model, means in found.used.items()} == used
    assert {model: means[:4] for model, means in found.waiting.items()} == waiting


def test_each_attempt_and_each_victim_has_an_entry_under_its_own_name(stored):
    attempts = [run(f"{at}-{i}", at + i / 10, at + 1) for at in (10, 12, 14) for i in range(2)]
    urgent = job(2, name="urgent", alias="podgroup-1", kind="PodGroup")
    victim = job(3, name="jobset-train", alias="train", kind="JobSet", ended=30)
    evictions = [eviction(3, pod, 20, "default/podgroup-1") for pod in "ab"]
    stored.put(job(1), urgent, victim, *attempts, *evictions, waits(3, 21))
    with stored.database.reading() as connection:
        assert [(e.at, e.event, e.job, e.pods, e.beneficiary) for e in activity(connection)] == [
            *[(at, "Placed", "default/job-1", 2, "") for at in (10, 12, 14)],
            (20, "Evicted", "default/train", 2, "default/urgent"),
        ]
        found = [ended_jobs(connection, text, 5) for text in ("default/rai", "%", "urgent")]
    assert found == [[{"job": "default/train", "queue": "q", "ended": 30}], [], []]
