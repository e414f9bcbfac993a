"""Works out each answer in a forked process, within limits.

A fork has the ledger as it was at one moment, and copies only the pages that either side changes.
It may use its engine up, take seconds on another core, or be killed, and scheduling goes on.
"""

import asyncio
import gc
import multiprocessing
import os
import resource
import signal
import time
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import msgspec
import structlog

from gangline.formats import questions
from gangline.formats.documents import printable
from gangline.formats.questions import State, Status, UnansweredError
from gangline.kube.client import Client
from gangline.model import api
from gangline.model.api import Json, Reply
from gangline.model.errors import InvalidError
from gangline.scheduler.context import Context
from gangline.server.questions.asked import Asked, Setup
from gangline.server.questions.table import QUESTIONS

log = structlog.get_logger()

SECONDS = 30  # for one answer
_AT_ONCE = 2
_BURST, _PER_SECOND = 60, 2.0  # questions from one asker
_REST_PER_SECOND_FORKING = 20  # a fork holds the scheduling loop while page tables are copied


class _Crash(NamedTuple):
    traceback: str


class Workers:
    """Each asker has one question in work at a time, so askers take turns."""

    def __init__(self, core: Context, client: Client, setup: Setup) -> None:
        self._core, self._client, self._setup = core, client, setup
        self._free, self._forking = asyncio.Semaphore(_AT_ONCE), asyncio.Lock()
        self._rested_at = 0.0
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._in_line = Counter[str]()
        self._paid_until: dict[str, float] = {}

    async def ask(self, about: str, arguments: Json, asker: str) -> bytes:
        """This gives an admin's answer as JSON. Raises InvalidError or UnansweredError."""
        status = await self.answer(about, arguments, asker, "")
        if status.state == State.INVALID:
            raise InvalidError("", status.message)
        if status.state == State.FAILED:
            raise UnansweredError(status.message)
        return questions.unpacked(status.answer)

    async def answer(self, about: str, arguments: Json, asker: str, tenant: str) -> Status:
        if about not in QUESTIONS:
            problem = f"this release of the scheduler answers no question about {about!r}"
            return Status(State.FAILED, problem)
        if not self._admit(asker):
            problem = f"too many questions; {_PER_SECOND:g} a second are answered for a namespace"
            return Status(State.FAILED, problem)
        self._in_line[asker] += 1
        try:
            async with self._turns[asker], self._free:
                return await self._in_a_fork(about, arguments, tenant)
        finally:
            self._in_line[asker] -= 1
            if not self._in_line[asker]:
                del self._in_line[asker], self._turns[asker]

    def _admit(self, asker: str) -> bool:
        now = time.monotonic()
        self._paid_until = {name: at for name, at in self._paid_until.items() if at > now}
        until = self._paid_until.get(asker, now) + 1 / _PER_SECOND
        if admitted := until <= now + _BURST / _PER_SECOND:
            self._paid_until[asker] = until
        return admitted

    async def _in_a_fork(self, about: str, arguments: Json, tenant: str) -> Status:
        status = Status(State.FAILED, f"the scheduler found no answer within its {SECONDS} s")
        pipe, far_end = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=self._work, args=(far_end, about, arguments, tenant), daemon=True
        )
        try:
            async with self._forking:
                await asyncio.sleep(self._rested_at - time.monotonic())
                began = time.monotonic()
                with far_end:
                    process.start()
                self._rested_at = began + _REST_PER_SECOND_FORKING * (time.monotonic() - began)
            with suppress(TimeoutError, EOFError, ConnectionError):
                async with asyncio.timeout(SECONDS):
                    # The pipe ends when the process does.
                    while message := await asyncio.to_thread(pipe.recv):
                        if isinstance(message, str):
                            reply = await self._client.send(api.get(message))
                            await asyncio.to_thread(pipe.send, reply)
                        elif isinstance(message, _Crash):
                            log.error("cannot answer", about=about, error=message.traceback)
                            status = Status(State.FAILED, "answering failed; see the log")
                        else:
                            status = message
        except OSError as error:
            status = Status(State.FAILED, f"cannot start a process: {error.strerror}")
        finally:
            if process.pid:
                process.kill()
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)  # it may have started a program
                await asyncio.to_thread(_reap, process, process.pid)
        return status

    def _work(self, pipe: Connection, about: str, arguments: Json, tenant: str) -> None:
        _leave_the_scheduler(pipe)
        deadline = time.monotonic() + SECONDS

        def get(path: str) -> Reply:
            pipe.send(path)
            reply: Reply = pipe.recv()
            return reply

        def offer(answer: object) -> None:
            pipe.send(Status(State.ANSWERED, answer=questions.packed(msgspec.json.encode(answer))))

        asked = Asked(
            core=self._core,
            now=time.time(),
            tenant=tenant,
            arguments=arguments,
            setup=self._setup,
            get=get,
            offer=offer,
            seconds_left=lambda: deadline - time.monotonic(),
        )
        try:
            offer(QUESTIONS[about](asked))
        except InvalidError as error:
            pipe.send(Status(State.INVALID, printable(str(error))))
        except UnansweredError as error:
            pipe.send(Status(State.FAILED, printable(str(error))))
        except ConnectionError:  # the scheduler has gone
            pass
        except Exception:
            pipe.send(_Crash(traceback.format_exc()))


def _reap(process: BaseProcess, group: int) -> None:
    """In a container the scheduler is process 1, and so inherits what a killed fork started."""
    process.join()
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)


def _leave_the_scheduler(pipe: Connection) -> None:
    """A fork must not hold the scheduler's ports, pass it signals, or compete with it for a CPU."""
    gc.disable()  # it would copy every page, and close descriptors that are no longer its own
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    os.closerange(3, pipe.fileno())
    os.closerange(pipe.fileno() + 1, max(map(int, os.listdir("/dev/fd"))) + 1)
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))  # in case the scheduler is killed
