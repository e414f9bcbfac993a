"""Carries records to the database on a thread of its own, so that nothing waits for it."""

import threading
import time
from collections import deque

import structlog

from gangline.history import schema, storing
from gangline.history.database import Database
from gangline.model.history import Batch

log = structlog.get_logger()

MOST_QUEUED = 200_000  # records
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_EXPIRY_SECONDS = 3600.0


class Writer:
    """One thread puts batches in. Any may read the counts, each of which one thread writes."""

    def __init__(self, database: Database, retention: float, limit: int = MOST_QUEUED) -> None:
        """A retention of 0 seconds keeps everything."""
        self.database, self._retention, self._limit = database, retention, limit
        self.accepted = self.written = self.dropped = self.errors = 0
        self.problem = ""  # why the last try failed
        self._batches: deque[Batch] = deque()
        self._work, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._mended = 0, 0  # `errors` and `dropped` when all was last sent again
        self._expire_at = 0.0

    @property
    def queued(self) -> int:
        return self.accepted - self.written

    @property
    def has_room(self) -> bool:
        """Repeating a large cluster must not fill the queue, or it would be repeated again."""
        return self.queued < self._limit / 2

    def start(self) -> None:
        self._thread.start()

    def put(self, batch: Batch) -> None:
        """After one batch is dropped, all are until `needs_repeat`.

        Otherwise a pod whose end was dropped would seem to run on.
        """
        size = len(batch)
        if self.dropped > self._mended[1] or (size and self.queued >= self._limit):
            if self.dropped == self._mended[1]:
                log.warning("history is dropping records", queued=self.queued)
            self.dropped += size
        elif size or not self._batches:  # an empty one only says that time has passed
            self.accepted += size
            self._batches.append(batch)
            self._work.set()

    def needs_repeat(self) -> int | None:
        """Once it has caught up after trouble, this returns how many records were dropped.

        Even if none was, the database may have come back without its last commits.
        """
        if self.queued or self.problem or (self.errors, self.dropped) == self._mended:
            return None
        dropped, self._mended = self.dropped - self._mended[1], (self.errors, self.dropped)
        return dropped

    def close(self, patience: float) -> None:
        """This waits for what is queued, unless the database is failing."""
        self._closing.set()
        self._work.set()
        self._thread.join(patience)
        if self.queued:
            log.warning("history was not written", records=self.queued)

    def _run(self) -> None:
        pause, ready = _FIRST_PAUSE, False
        while True:
            self._work.clear()
            closing = self._closing.is_set()
            try:
                if not ready:
                    schema.migrate(self.database)
                more = self._write()
            except Exception as error:  # whatever it is, the records must stay and be tried again
                self._failed(error)
                if closing:
                    break
                self._closing.wait(pause)
                pause, ready = min(2 * pause, _LONGEST_PAUSE), False
            else:
                if not ready:
                    log.info("recording history", database=self.database.name)
                self.problem, pause, ready = "", _FIRST_PAUSE, True
                if closing:
                    break
                if not more:
                    self._work.wait()
        self.database.engine.dispose()

    def _write(self) -> bool:
        """This returns whether old jobs are left to delete."""
        engine, more = self.database.engine, False
        if self.database.file:  # or SQLite would go on writing to a file that was deleted
            self.database.file.stat()
        if self._retention and time.monotonic() >= self._expire_at:  # first, as it frees room
            with engine.begin() as connection:
                more = storing.expire(connection, time.time() - self._retention)
            self._expire_at = 0.0 if more else time.monotonic() + _EXPIRY_SECONDS
        while self._batches:
            with engine.begin() as connection:
                storing.store(connection, self._batches[0])
            self.written += len(self._batches.popleft())
        return more

    def _failed(self, error: Exception) -> None:
        problem = self.database.problem(error)
        if problem != self.problem:
            log.warning("cannot write history", database=self.database.name, error=problem)
        self.problem = problem
        self.errors += 1
        self.database.engine.dispose()
