"""The writer, against databases that are down, full or not ours."""

import sqlite3
import time
from contextlib import closing

import pytest
import sqlalchemy as sa
from structlog.testing import capture_logs

from gangline.history import tables
from gangline.history.database import Database
from gangline.history.writer import Writer
from gangline.model.errors import InvalidError
from gangline.model.history import Batch
from tests.cluster.support import wait_until
from tests.support.history import Stored, job, run
from tests.support.postgres import PASSWORD


@pytest.fixture
def writer(monkeypatch):
    """Its log is kept in `logs`."""
    monkeypatch.setattr("gangline.history.writer._LONGEST_PAUSE", 0.25)
    started = []

    def start(location, retention=0, **options):
        started.append(Writer(Database(str(location)), retention, **options))
        started[-1].logs = logs
        started[-1].start()
        return started[-1]

    with capture_logs() as logs:
        yield start
        for each in started:
            each.close(10)


def batch(*uids):
    return Batch(time.time(), runs=[run(uid) for uid in uids])


def test_records_wait_up_to_the_limit_for_a_database_that_is_down(postgres, writer):
    url = postgres.new_database()
    postgres.crash()
    writing = writer(url, limit=3)
    for uids in ("ab", "cd", "ef", "g"):
        writing.put(batch(*uids))
    wait_until(lambda: writing.problem)
    assert (writing.queued, writing.dropped, writing.needs_repeat()) == (4, 3, None)
    postgres.start()
    assert wait_until(writing.needs_repeat) == 3
    assert writing.needs_repeat() is None
    writing.put(batch("h"))
    writing.close(10)
    assert [row.uid for row in Stored(url).rows(tables.runs)] == list("abcdh")


def test_a_full_file_loses_nothing_once_it_has_room(tmp_path, writer):
    stored = Stored(tmp_path / "history.db")
    writing, pages = writer(stored.location), [1]
    limit = lambda c: c.exec_driver_sql(f"PRAGMA max_page_count = {pages[0]}").close()  # noqa: E731
    sa.event.listen(writing.database.engine, "begin", limit)
    writing.put(batch(*map(str, range(500))))
    assert "full" in wait_until(lambda: writing.problem)
    pages[0] = 10**6
    wait_until(lambda: not writing.queued)
    assert len(stored.rows(tables.runs)) == 500


def test_a_file_that_is_deleted_is_made_again(tmp_path, writer):
    writing = writer(path := tmp_path / "history.db")
    writing.put(batch("a"))
    wait_until(lambda: not writing.queued)
    path.unlink()
    writing.put(batch("b"))
    wait_until(lambda: writing.needs_repeat() == 0)
    assert [row.uid for row in Stored(path).rows(tables.runs)] == ["b"]


def test_a_wrong_password_is_reported_but_never_shown(postgres, writer):
    url = postgres.new_database().replace(PASSWORD, "wr0ng%40word")
    writing = writer(url)
    assert "authentication failed" in wait_until(lambda: writing.problem)
    assert "gangline:***@127.0.0.1" in str(writing.logs)
    assert "wr0ng" not in str(writing.logs)


def test_a_later_release_s_database_is_left_alone(tmp_path, writer):
    stored = Stored(tmp_path / "history.db")
    with closing(sqlite3.connect(stored.location)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '99'")
    writing = writer(stored.location)
    writing.put(batch("a"))
    assert "'99', of a later release" in wait_until(lambda: writing.problem)
    assert writing.queued == 1


def test_retention_applies_from_the_start(tmp_path, writer):
    now = time.time()
    stored = Stored(tmp_path / "history.db").put(job(1, ended=now - 200), job(2, ended=now - 50))
    writer(stored.location, retention=100).close(10)
    assert [row.id for row in stored.rows(tables.jobs)] == [2]


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hunter@2@127.0.0.1/history",
        "postgresql://me:hunter@2/x@127.0.0.1/history",
        "postgresql://me:x@hunter?2@127.0.0.1/history",
        "postgresql://me:hunter2/history",
        "me:hunter2@127.0.0.1/history",
        "host=127.0.0.1 password=hunter2",
        "mysql://me:hunter2@127.0.0.1/history",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(text):
    with pytest.raises(InvalidError, match="--history") as refusal:
        Database(text)
    assert "hunter" not in str(refusal.value)


def test_a_password_in_the_query_is_not_in_the_name():
    name = Database("postgres://me@127.0.0.1/history?password=hunter2\n").name
    assert name == "postgresql://me@127.0.0.1/history"


def test_the_default_file_does_not_depend_on_the_working_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    assert Database(None).file == tmp_path / ".local/state/gangline/history.db"
    monkeypatch.setenv("XDG_STATE_HOME", "/var/lib")
    assert Database("").name == "/var/lib/gangline/history.db"
