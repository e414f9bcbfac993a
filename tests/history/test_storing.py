"""Records merge to the same rows however often, and in whichever order, they come."""

from itertools import permutations

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from gangline.history import storing, tables
from gangline.history.finished import finished_jobs
from gangline.model.history import Census, Event
from tests.support.history import Stored, job, run

HOUR = 3600.0


def test_migrations_make_the_tables_that_the_code_uses_however_often_they_run(location):
    Stored(location)
    stored = Stored(location)
    with stored.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
    assert len(stored.rows(tables.progress)) == 1


def test_what_replicas_saw_of_one_pod_merges_alike_in_any_order(stored):
    seen = [
        run(started=100.0, gpus=0.0, model="", job=-5),  # before its claim and its group
        run(started=101.0, ended=200.0, outcome="Evicted", lost_from=150.0),
        run(started=101.0, ended=230.0, outcome="Deleted"),  # through a watch that was cut
        run(started=101.0, ended=101.0, outcome="Failed", estimated=True),
    ]
    for index, order in enumerate(permutations(seen)):
        for record in order * 2:
            stored.put(replace(record, uid=str(index)))
    fields = "job", "gpus", "model", "started", "ended", "estimated", "outcome", "lost_from"
    merged = {tuple(getattr(row, name) for name in fields) for row in stored.rows(tables.runs)}
    assert merged == {(1, 8.0, "H100", 100.0, 200.0, False, "Evicted", 150.0)}


def test_what_went_unseen_ends_when_it_was_last_known_until_a_witness_reports(stored):
    stored.put(job(1), job(2), run("gone"), run("stays", job=2), at=2 * HOUR)
    stored.put(at=5 * HOUR, census=Census(frozenset(["stays"]), frozenset([2]), True))
    assert stored.hours() == (8 * 1 + 8 * 4, 0)
    assert [(life.state, life.ended) for life in stored.lives()] == [
        ("Unknown", 2 * HOUR),
        ("Running", None),
    ]
    assert [(gap.since, gap.until) for gap in stored.usage().gaps] == [(2 * HOUR, 5 * HOUR)]
    assert stored.usage(since=5 * HOUR).gaps == []
    assert stored.put(run("gone", ended=4 * HOUR)).hours() == (8 * 3 + 8 * 4, 0)


def test_a_span_takes_its_part_of_each_run(stored):
    stored.put(
        run("evicted", HOUR, 5 * HOUR, lost_from=3 * HOUR),
        run("share", 2 * HOUR, gpus=0.25, model="A10", queue="r"),
        run("launcher", HOUR, gpus=0.0, model=""),
        at=10 * HOUR,
    )
    spans = {
        (0, 99): (34, 16),
        (2, 4): (16.5, 8),
        (4, 6): (8.5, 8),
        (0, 1): (0, 0),
        (10, 11): (0, 0),
    }
    assert {span: stored.hours(span[0] * HOUR, span[1] * HOUR) for span in spans} == spans
    by_model = [(row.labels, row.gpu_hours) for row in stored.usage(by=["model"]).rows]
    assert by_model == [({"model": "H100"}, 32), ({"model": "A10"}, 2)]
    assert [row.gpu_hours for row in stored.usage(queue="r").rows] == [2]


def test_pods_that_share_a_claim_divide_it(stored):
    shared = {"claims": "c", "claimed_gpus": 2.0}
    stored.put(
        job(),
        run("a", HOUR, 3 * HOUR, gpus=2.0, lost_from=HOUR, **shared),
        run("b", 2 * HOUR, 5 * HOUR, gpus=3.0, queue="r", **shared),  # and one GPU of its own
    )
    rows = {row.labels["queue"]: (row.gpu_hours, row.lost_gpu_hours) for row in stored.usage().rows}
    assert rows == {"q": (2 + 1, 3), "r": (1 + 4 + 3, 0)}
    assert stored.hours(2.5 * HOUR, 4 * HOUR) == pytest.approx((3 + 1.5, 0.5))
    assert [(life.gpus, life.gpu_hours) for life in stored.lives()] == [(3, 11)]


def test_only_jobs_that_ended_long_ago_expire(stored):
    for number, ended in ((1, 50.0), (2, 500.0), (3, None)):
        event = Event(job=number, key="1", at=2.0, reason="QueueQuota", message="")
        stored.put(job(number, ended=ended), run(str(number), 10.0, ended, job=number), event)
    with stored.database.engine.begin() as connection:
        assert not storing.expire(connection, 100.0)
    assert [row.id for row in stored.rows(tables.jobs)] == [2, 3]
    assert [row.job for t in (tables.runs, tables.events) for row in stored.rows(t)] == [2, 3] * 2


def test_a_finished_job_is_replayed_at_its_full_size_without_what_it_lost(stored):
    first = [run(f"a{i}", 100.0, 400.0, outcome="Evicted", lost_from=300.0) for i in range(2)]
    second = [run(f"b{i}", 500.0, 1500.0) for i in range(2)]
    launcher = run("launcher", 500.0, 1510.0, gpus=0.0, model="")
    stored.put(job(ended=1510.0, stated_seconds=2000.0, priority=7), *first, *second, launcher)
    stored.put(job(2), run("runs on", job=2), job(3, ended=9.0))
    expected = "job-1", "default", "q", 7, 1.0, 1200.0, 2000.0, 16.0, 2, "H100"
    assert list(finished_jobs(stored.location)) == [expected]
    assert list(finished_jobs(stored.location, since=2.0)) == []
