import json

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.history import schema, storing
from gangline.history.database import Database
from gangline.model.history import Batch, JobRecord, Run
from tests.support.history import Stored, job, run

NOON = 1_767_614_400.0  # on 2026-01-05


def test_a_history_is_replayed_over_a_span(tmp_path):
    """Two jobs ran side by side. On half of the nodes, one would have waited for the other."""
    jobs, runs, where = [], [], {"namespace": "ml", "queue": "vision"}
    for number, (at, gpus) in enumerate([(NOON - 86400, 8), (NOON, 8), (NOON + 600, 0.5)], 1):
        named = {"name": f"job-{number}", "alias": "", "kind": "Pod", "priority": 0, **where}
        times = {"submitted": at, "stated_seconds": 0, "as_of": at, "ended": at + 3600}
        jobs.append(JobRecord(id=number, **named, **times))
        pod = {"uid": f"u{number}", "pod": "p", "node": f"n{number}", **where}
        runs.append(Run(job=number, gpus=gpus, started=at, ended=at + 3600, **pod))
    database = Database(path := str(tmp_path / "history.db"))
    schema.migrate(database)
    with database.engine.begin() as connection:
        storing.store(connection, Batch(NOON + 9000, jobs, runs))
    flags = ["--nodes", "1", "--policy", "default", "--since", "2026-01-05", "-o", "json"]
    report = json.loads(CliRunner().invoke(app, ["simulate", path, *flags]).stdout)
    assert (report["jobs"], report["results"][0]["meanDelaySeconds"]) == (2, 3000 / 2)
    assert "rounded the shares of 1 job up" in report["notes"][0]


def replayed(stored):
    flags = ["--nodes", "1", "--policy", "default", "-o", "json"]
    result = CliRunner().invoke(app, ["simulate", stored.location, *flags])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_jobs_that_cannot_be_replayed_are_counted(tmp_path):
    done, running = (job(1, ended=20), run("a", 10, 20, model="")), (job(2), run("b", 10, job=2))
    stored = Stored(tmp_path / "history.db").put(*done, *running, job(3), job(4, ended=5))
    assert [note.partition(": ")[2] for note in replayed(stored)["notes"]] == [
        "left out 2 jobs that had not ended",
        "left out 1 job that never started",
    ]


@pytest.mark.parametrize(
    "odd", [{"name": "total"}, {"queue": "root"}, {"queue": "q."}, {"stated_seconds": 1e15}]
)
def test_one_tenant_s_job_cannot_make_a_history_unreadable(tmp_path, odd):
    jobs = job(1, ended=20), job(2, submitted=2, ended=20, **odd)
    stored = Stored(tmp_path / "history.db").put(*jobs, run("a", 10, 20), run("b", 10, 20, job=2))
    assert replayed(stored)["results"][0]["finishedJobs"] == 2


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:secret@/history?host=/nonexistent", "me:secret@db/x", "password=secret"],
)
def test_a_password_stays_out_of_an_error(url):
    result = CliRunner().invoke(app, ["simulate", url, "--nodes", "1"])
    assert (result.exit_code, "secret" in result.output) == (2, False)
