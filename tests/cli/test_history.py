"""`gangline history` and `gangline usage`."""

import csv
import json
import subprocess
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.model.history import Event
from tests.cluster.support import GANGLINE, environment
from tests.support.history import Stored, job, run

DAY = datetime(2026, 1, 5, tzinfo=UTC).timestamp()
HOUR = 3600.0
HOSTILE = '=HYPERLINK("x"),[red]'


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    evicted = {
        "reason": "Preempted",
        "message": "its priority 0 is below 10",
        "beneficiary": "default/big",
    }
    return (
        Stored(tmp_path_factory.mktemp("history") / "history.db")
        .put(
            job(1, name="train", submitted=DAY, ended=DAY + 3 * HOUR),
            Event(job=1, key="7", at=DAY + 1, reason="QueueQuota", message="q has 2 left"),
            Event(job=1, key="8", at=DAY + 2, reason="QueueQuota", message="q has 2 left"),
            run("train-0", DAY + HOUR, DAY + 3 * HOUR, outcome="Evicted", lost_from=DAY + 2 * HOUR),
            Event(job=1, key="train-0", at=DAY + 3 * HOUR, pod="train-0", **evicted),
            job(2, name="notebook", namespace="lab", queue=HOSTILE, submitted=DAY + HOUR),
            run(
                "notebook", DAY + HOUR, job=2, gpus=0.5, model="A10", namespace="lab", queue=HOSTILE
            ),
            at=DAY + 9 * HOUR,
        )
        .location
    )


@pytest.fixture
def gangline(file):
    return lambda *words: CliRunner().invoke(app, words, env={"GANGLINE_HISTORY": file})


def test_usage_as_json(gangline):
    report = json.loads(gangline("usage", "--by=model", "--since=2026-01-05", "-ojson").stdout)
    assert report == {
        "since": "2026-01-05T00:00:00Z",
        "until": None,
        "recordedUntil": "2026-01-05T09:00:00Z",
        "gpuHours": 20,
        "lostGpuHours": 8,
        "usage": [
            {"model": "H100", "gpuHours": 16, "lostGpuHours": 8, "share": 0.8},
            {"model": "A10", "gpuHours": 4, "lostGpuHours": 0, "share": 0.2},
        ],
        "gaps": [],
    }


def test_users_text_stays_text_in_a_spreadsheet_and_a_table(gangline):
    text = gangline("usage", "-n", "lab", "--until=2026-01-05T04:00+02:00", "-ocsv").stdout
    assert list(csv.reader(text.splitlines())) == [
        ["queue", "namespace", "model", "gpuHours", "lostGpuHours", "share"],
        [f"'{HOSTILE}", "lab", "A10", "0.5", "0", "1"],
    ]
    result = gangline("usage")
    assert HOSTILE in result.stdout
    assert "nothing has been recorded since 2026-01-05T09:00:00Z" in result.stderr


def test_history_tells_a_job_s_life(gangline):
    lines = [
        " ".join(line.split()) for line in gangline("history", "default/train").stdout.splitlines()
    ]
    assert lines[0] == "Pod default/train: Evicted; priority 0; 16.00 GPU-hours, of which 8.00 lost"
    assert lines[3:] == [
        "2026-01-05T00:00:00Z Submitted to queue q",
        "2026-01-05T00:00:01Z Waiting QueueQuota: q has 2 left",
        "2026-01-05T01:00:00Z Started 1 pod on n0 with 8 x H100",
        "2026-01-05T03:00:00Z Evicted Preempted for default/big: "
        "its priority 0 is below 10; train-0",
    ]
    rows = list(csv.DictReader(gangline("history", "train", "-ocsv").stdout.splitlines()))
    assert (rows[-1]["beneficiary"], rows[-1]["pods"]) == ("default/big", "train-0")


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ([], ["train", "notebook"]),
        (["--limit=1"], ["notebook"]),
        (["-q", "q"], ["train"]),
        (["--since=2026-01-05T04:00:00Z"], ["notebook"]),
        (["--until=2026-01-05T00:30:00Z"], ["train"]),
    ],
    ids=str,
)
def test_history_lists_the_jobs_that_existed(gangline, flags, names):
    jobs = json.loads(gangline("history", *flags, "-ojson").stdout)["jobs"]
    rows = csv.DictReader(gangline("history", *flags, "-ocsv").stdout.splitlines())
    assert [each["name"] for each in jobs] == [row["name"] for row in rows] == names


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["history", "lab/train"], 1, "has no job 'lab/train'"),
        (["history", "' OR 1=1 --"], 1, "has no job"),
        (["history", "--history", __file__], 1, "not a database"),
        (["usage", "--history", f"{__file__}.absent"], 1, "no history has been recorded"),
        (["usage", "--history=off"], 2, "--history"),
        (["usage", "--by=user"], 2, "--by: 'user' is not one of queue"),
        (["usage", "--since=05/01/2026"], 2, "--since: '05/01/2026' is not a date"),
        (["usage", "--since=1d", "--until=2d"], 2, "--until: is not after"),
    ],
    ids=str,
)
def test_trouble_is_one_line(gangline, words, status, complaint):
    result = gangline(*words)
    assert (result.exit_code, result.stdout) == (status, "")
    assert complaint in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_dump_is_a_whole_history(file, tmp_path):
    command = [*GANGLINE, "history", "--dump", "--history", file]
    (tmp_path / "copy.db").write_bytes(subprocess.check_output(command, env=environment()))
    assert Stored(tmp_path / "copy.db").hours() == (20, 8)
