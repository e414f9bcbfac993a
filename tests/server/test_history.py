"""The recorder and the writer together, while the database cannot be made."""

import asyncio
import time

from gangline.formats import kinds
from gangline.history.database import Database
from gangline.history.writer import Writer
from gangline.model.api import Change
from gangline.scheduler.core import Core
from gangline.server.history import History
from tests.support.build import node, pod
from tests.support.fed import Fed
from tests.support.history import Stored


def test_a_cluster_larger_than_the_queue_is_recorded_whole_after_a_loss(tmp_path, monkeypatch):
    monkeypatch.setattr("gangline.server.history._PERIOD_SECONDS", 0.01)
    monkeypatch.setattr("gangline.scheduler.history.recorder._OBJECTS_AT_ONCE", 2)
    (blocker := tmp_path / "folder").write_text("a file where the folder should be")
    fed = Fed(
        Core,
        node("n", gpus=100),
        [pod(f"a{i}", gpus=1, on="n") for i in range(30)],
        now=time.time(),
    )
    writer = Writer(Database(str(blocker / "history.db")), 0, limit=20)
    history = History(fed.core, lambda: writer, lambda: True)

    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.02)

    async def play():
        async with history.recording():
            await until(lambda: writer.problem and not writer.has_room)
            fed.put([pod(f"b{i}", gpus=1, on="n") for i in range(10)])
            await until(lambda: writer.queued >= 20)
            gone = b'{"metadata": {"namespace": "default", "name": "b0", "uid": "b0"}}'
            fed.core.receive(kinds.POD, Change.DELETED, gone)
            await until(lambda: writer.dropped)
            blocker.unlink()
            await until(lambda: not writer.problem)
            stored = Stored(blocker / "history.db")
            await until(lambda: stored.usage().gaps)
            return stored

    stored = asyncio.run(play())
    states = {life.name: life.state for life in stored.lives()}
    assert (states.pop("b0"), list(states.values())) == ("Unknown", ["Running"] * 39)
    assert [gap.dropped for gap in stored.usage().gaps] == [writer.dropped] == [2]
    served = {family.name: family.samples for family in history.collect()}
    assert served["gangline_history_dropped_records"][0].value == 2
