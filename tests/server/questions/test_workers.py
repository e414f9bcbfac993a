"""Answers are worked out in forks, within limits."""

import asyncio
import multiprocessing
import os
import random
import select
import subprocess
import time

import pytest

from gangline.formats.questions import UnansweredError
from gangline.scheduler.core import Core
from gangline.server.questions import workers
from gangline.server.questions.table import QUESTIONS
from tests.support.build import nodes, pod
from tests.support.fed import Fed


def stuck(asked):
    if asked.arguments:
        asked.offer("a part")
    time.sleep(60)


def destructive(asked):
    asked.core.engine.remove_pod("p")
    return len(asked.core.ledger.pods)


@pytest.fixture
def pool(monkeypatch):
    for name, answer in {"stuck": stuck, "destructive": destructive}.items():
        monkeypatch.setitem(QUESTIONS, name, answer)
    monkeypatch.setitem(QUESTIONS, "huge", lambda asked: random.Random(0).randbytes(2**20))
    monkeypatch.setitem(QUESTIONS, "buggy", lambda asked: 1 / 0)
    monkeypatch.setattr(workers, "_REST_PER_SECOND_FORKING", 0)
    fed = Fed(Core, nodes(1), pod("p"))
    yield workers.Workers(fed.core, None, None)
    assert list(fed.core.ledger.pods) == ["p"]
    assert multiprocessing.active_children() == []


def test_a_slow_asker_holds_up_only_itself_and_a_deleted_question_is_dropped(pool):
    async def scene():
        slow = [asyncio.create_task(pool.ask("stuck", {}, "a")) for _ in range(5)]
        await asyncio.sleep(0)
        assert await pool.ask("destructive", {}, "b") == b"0"
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.wait(slow)

    asyncio.run(scene())


def test_a_deleted_question_leaves_no_program_running(pool, monkeypatch, tmp_path):
    """Otherwise an asker could pile up readers of the history, by asking and deleting."""
    os.mkfifo(fifo := tmp_path / "fifo")
    end = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    program = ["sh", "-c", 'exec >"$0"; echo; exec sleep 20', fifo]
    monkeypatch.setitem(QUESTIONS, "reading", lambda asked: subprocess.call(program))

    def read():
        return select.select([end], [], [], 15)[0] and os.read(end, 1)

    async def scene():
        task = asyncio.create_task(pool.ask("reading", {}, "a"))
        assert await asyncio.to_thread(read) == b"\n"
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(scene())
    assert read() == b""
    os.close(end)


def test_at_the_time_limit_the_last_offer_stands(pool, monkeypatch):
    monkeypatch.setattr(workers, "SECONDS", 2)

    async def scene():
        both = pool.ask("stuck", {"offer": 1}, "a"), pool.ask("stuck", {}, "b")
        return await asyncio.gather(*both, return_exceptions=True)

    offered, silent = asyncio.run(scene())
    assert offered == b'"a part"'
    assert "no answer within" in str(silent)


def test_each_asker_has_a_rate(pool, monkeypatch):
    monkeypatch.setattr(workers, "_BURST", 2)
    monkeypatch.setattr(workers, "_PER_SECOND", 1 / 1024)

    async def scene():
        return [(await pool.answer("destructive", {}, asker, "")).state for asker in "aaab"]

    assert asyncio.run(scene()) == ["Answered", "Answered", "Failed", "Answered"]


@pytest.mark.parametrize(
    ("about", "problem"), [("huge", "too long"), ("buggy", "see the log"), ("new", "this release")]
)
def test_a_failure_is_told(pool, about, problem):
    with pytest.raises(UnansweredError, match=problem):
        asyncio.run(pool.ask(about, {}, "a"))
