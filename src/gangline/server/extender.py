"""Asks an extender about the jobs that wait, and gives its answers to the engine.

A job waits for its first answer. After that, decisions use the latest while the next is fetched.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakValueDictionary

import structlog
from msgspec import Raw

from gangline.engine import Job, PodInfo
from gangline.formats import extender as protocol
from gangline.formats import kinds, wire
from gangline.kube.client import Client
from gangline.kube.watch import Reflector
from gangline.model import api
from gangline.model.api import Change, Json, Kind
from gangline.model.containers import Timers
from gangline.model.extender import Answers, Extender, Verdict
from gangline.server.outside import CallError, Service, UnreachableError, service
from gangline.server.pace import Pace
from gangline.server.policies import Timed, ignore
from gangline.server.scheduler import Scheduler

log = structlog.get_logger()

_REFRESH_SECONDS, _RETRY_SECONDS = 30.0, 5.0
_JOBS_AT_ONCE, _CALLS_FOR_A_JOB = 4, 8
_JOBS_TO_PAUSE = 3  # once it has been unreachable for so many in a row, nobody waits for it a while
_MOST_BYTES = 10 * 2**20


async def follow(scheduler: Scheduler, client: Client, timed: Timed, extender: Extender) -> None:
    engine, nodes = scheduler.core.engine, dict[str, Raw]()

    def keep(_: Kind, change: Change, body: Raw) -> None:
        """The ledger keeps too little of a node, so they are watched a second time."""
        if change is Change.PUT:
            nodes[wire.identify(body).name] = Raw(bytes(body))
        elif change is Change.DELETED:
            nodes.pop(wire.identify(body).name, None)
        elif change is Change.LIST_FINISHED:
            listed.set()

    listed = asyncio.Event()
    try:
        async with (
            service("extender", extender.timeout_seconds, _MOST_BYTES) as outside,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(Reflector(client, kinds.NODE, keep).run())
            await listed.wait()
            await Asker(scheduler, client, extender, outside, nodes, timed).run()
    finally:
        for key in list(engine.ledger.all(Answers)):
            engine.remove(Answers, key)
        engine.reconsider()
        scheduler.kick()


class Asker:
    """The asker picks the jobs to ask about: those with no answer, then those with an old one."""

    def __init__(
        self,
        scheduler: Scheduler,
        client: Client,
        extender: Extender,
        outside: Service,
        nodes: Mapping[str, Raw],
        timed: Timed = ignore,
    ) -> None:
        self.engine, self.client, self.extender = scheduler.core.engine, client, extender
        self.nodes, self._timed = nodes, timed
        self.scheduler, self._outside = scheduler, outside
        self._due = Timers[str]()
        self._asking: set[str] = set()
        self._unreachable_for: set[str] = set()
        self._paused_until, self._pause_cause, self._logged_at = -math.inf, "", -math.inf
        self._verdicts = WeakValueDictionary[int, Verdict]()

    async def run(self) -> None:
        worked = self.scheduler.worked
        async with asyncio.TaskGroup() as tasks:
            while True:
                worked.clear()
                while len(self._asking) < _JOBS_AT_ONCE and (key := self._next()) is not None:
                    self._asking.add(key)
                    tasks.create_task(self._ask(key))
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await worked.wait()

    def _next(self) -> str | None:
        unanswered = self.engine.unanswered
        for key in unanswered:
            if key not in self._asking:
                del unanswered[key]
                self._due.cancel(key)
                return key
        return self._due.pop() if self._due.earliest() <= time.monotonic() else None

    async def _ask(self, key: str) -> None:
        try:
            await self._refresh(key)
        except Exception as error:  # a bug that one job meets must not cost the others' answers
            self.scheduler.core.failed(error)
            self._due.set(key, time.monotonic() + _REFRESH_SECONDS)
        self._asking.remove(key)
        self.scheduler.worked.set()
        self.scheduler.kick()

    async def _refresh(self, key: str) -> None:
        engine = self.engine
        job, old = engine.ledger.jobs.get(key), engine.ledger.all(Answers).get(key)
        if job is None or not job.waiting_count:
            engine.remove(Answers, key)
        else:
            inquiry = Inquiry(self, job)
            new = await inquiry.answers(old)
            if inquiry.failed and old and job in engine.ledger.nominations:
                # An outage must not cost a job the room that pods were evicted for.
                new = Answers({**new.verdicts, **old.verdicts}, old.refusal)
            if new != old:
                engine.put(new, key)
            # It may have had a turn meanwhile, for pods that these answers lack.
            again = engine.unanswered.pop(key, False) is None
            if (new != old or again) and (job := engine.ledger.jobs.get(key)):
                engine.wake(job)
            pause = _RETRY_SECONDS if inquiry.failed else _REFRESH_SECONDS
            self._due.set(key, time.monotonic() + pause)

    def shared(self, verdict: Verdict) -> Verdict:
        """Most jobs get one of a few verdicts, each of which may name thousands of nodes."""
        known = self._verdicts.setdefault(hash(verdict), verdict)
        return known if known == verdict else verdict

    def check_reachable(self) -> None:
        if time.monotonic() < self._paused_until:
            raise UnreachableError(self._pause_cause)

    async def call(self, job: Job, verb: str, body: Json) -> bytes:
        """Raises CallError."""
        self.check_reachable()
        began = time.monotonic()
        try:
            reply = await self._outside.call(f"{self.extender.url}/{verb}", body)
        except UnreachableError as error:
            if len(self._unreachable_for) < _JOBS_TO_PAUSE:
                self._unreachable_for.add(job.key)
            if len(self._unreachable_for) == _JOBS_TO_PAUSE:
                self._paused_until = time.monotonic() + _RETRY_SECONDS
                self._pause_cause = str(error)
            raise
        finally:
            self._timed("extender", verb, time.monotonic() - began)
        self._unreachable_for.clear()
        return reply

    def note_failure(self, job: Job, error: ValueError) -> None:
        self.scheduler.core.counts["extender_failures"] += 1
        if time.monotonic() >= self._logged_at + _REFRESH_SECONDS:
            self._logged_at, ignored = time.monotonic(), self.extender.ignorable
            log.warning("the extender failed", job=job.name, problem=str(error), ignored=ignored)


class Inquiry:
    """An inquiry is one round of questions about one job. The ledger may change at each await."""

    def __init__(self, asker: Asker, job: Job) -> None:
        self._asker, self._job, self._extender = asker, job, asker.extender
        self._pace = Pace()
        self.failed = False

    async def answers(self, old: Answers | None) -> Answers:
        job, extender = self._job, self._extender
        waiting = [info for info in job.waiting() if not (info.pod.gates or info.pod.placeholder)]
        permitted = job.placed or not extender.enqueueable or (old and not old.refusal)
        if not permitted and (refusal := await self._job_refusal(waiting)):
            return Answers(refusal=refusal)
        waiting.sort(key=lambda info: (info.pod.rank, info.pod.name), reverse=True)
        samples = {(e.pod.shape, e.pod.task): e for e in waiting if extender.may_judge(e.pod)}
        shared = self._asker.shared
        return Answers({kind: shared(await self._verdict(e)) for kind, e in samples.items()})

    def _failure(self, error: ValueError, phrase: str = "closed as the extender failed") -> str:
        """This returns what to tell the job, or nothing if the extender may be ignored."""
        if not self.failed:
            self.failed = True
            self._asker.note_failure(self._job, error)
        return "" if self._extender.ignorable else f"{phrase} ({error})"

    async def _job_refusal(self, waiting: list[PodInfo]) -> str:
        job, pods = self._job, (info.pod for info in waiting)
        about = protocol.job_info(job.name, job.queue, job.priority, job.minimum - job.extra, pods)
        try:
            reply = await self._asker.call(job, self._extender.enqueueable, {"job": about})
            return "the extender does not let its job start" if protocol.rejects(reply) else ""
        except ValueError as error:
            return self._failure(error, "the extender failed")

    async def _verdict(self, info: PodInfo) -> Verdict:
        extender = self._extender
        try:
            self._asker.check_reachable()
            whole = await self._read(info)
        except CallError as error:
            return Verdict(others=self._failure(error))
        if extender.resources and extender.resources.isdisjoint(protocol.resources_named(whole)):
            return Verdict()
        task = protocol.task_info(info.pod, self._job.name, whole=Raw(whole))
        passed: dict[str, Raw | None] = {}
        refused: dict[str, list[str]] = {}
        others = "new to the extender" if extender.predicate else ""
        scores: Mapping[str, float] = {}
        try:
            await self._filter(
                task, self._asker.engine.nodes_for(info, time.time()), passed, refused
            )
            if extender.prioritize and passed:
                body = {"task": task, "nodes": [*passed.values()]}
                reply = await self._asker.call(self._job, extender.prioritize, body)
                scores = protocol.scores(reply)
        except ValueError as error:
            others, passed = self._failure(error), {}
        return Verdict(
            frozenset(passed if others else ()),
            tuple([(text, frozenset(names)) for text, names in sorted(refused.items())]),
            others,
            tuple(sorted((name, score) for name, score in scores.items() if name in passed)),
        )

    async def _read(self, info: PodInfo) -> bytes:
        reply = await self._asker.client.send(api.get(kinds.POD.path_of(info.pod.key)))
        if not (reply.ok and self._asker.scheduler.core.exists(info)):
            raise CallError(f"pod {info.pod.name} could not be read for it")
        return reply.body

    async def _filter(
        self,
        task: Json,
        names: list[str],
        passed: dict[str, Raw | None],
        refused: dict[str, list[str]],
    ) -> None:
        """This sorts the nodes into `passed` and `refused`. Raises UnreachableError."""
        left, errors = iter(names), list[UnreachableError]()

        async def work() -> None:
            for name in left:
                await self._pace.rest()
                if errors:
                    return
                if (node := self._node_info(name)) is None:
                    self.failed = True  # our second watch is behind, so ask again soon
                    continue
                try:
                    if text := await self._objection(task, node):
                        refused.setdefault(text, []).append(name)
                    else:
                        passed[name] = node if self._extender.prioritize else None
                except UnreachableError as error:
                    errors.append(error)

        await asyncio.gather(*(work() for _ in range(_CALLS_FOR_A_JOB)))
        if errors:
            raise errors[0]

    async def _objection(self, task: Json, node: Raw) -> str:
        if not (verb := self._extender.predicate):
            return ""
        try:
            reply = await self._asker.call(self._job, verb, {"task": task, "node": node})
            text = protocol.objection(reply)
        except UnreachableError:
            raise
        except ValueError as error:
            return self._failure(error)
        return text and f"refused by the extender ({text})"

    def _node_info(self, name: str) -> Raw | None:
        ledger, whole = self._asker.engine.ledger, self._asker.nodes.get(name)
        row = ledger.nodes.rows.get(name)
        if whole is None or row is None or (node := ledger.nodes.at[row]) is None:
            return None
        there = (e for e in ledger.pods_on_node.get(row, ()) if not e.nominated)
        pods = ((e.pod, e.job.name) for e in there if not e.pod.placeholder)
        return protocol.node_info(name, whole, node.ready, node.allocatable, pods)
