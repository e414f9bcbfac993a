"""Watches the Questions, writes each answer in its status, and deletes those that are left."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Raw

from gangline.formats import kinds, questions, wire
from gangline.formats.questions import Question, State, Status
from gangline.kube.client import Client
from gangline.kube.watch import Reflector
from gangline.model import api
from gangline.model.api import Change, Json, Kind, Request
from gangline.model.errors import InvalidError
from gangline.server.questions.workers import Workers

_QUICK_SECONDS = 0.3  # an answer that takes longer is announced, so that its asker keeps waiting
_TRIES = 3


async def follow(client: Client, workers: Workers, leading: Callable[[], bool]) -> None:
    """Runs until cancelled. No decision waits for it, nor does readiness."""
    while not leading():
        await asyncio.sleep(0.1)
    tasks: dict[str, asyncio.Task[None]] = {}  # by UID

    def receive(kind: Kind, change: Change, body: Raw) -> None:
        if change not in (Change.PUT, Change.DELETED):
            return
        uid = wire.identify(body).uid
        if change is Change.DELETED and uid in tasks:
            tasks[uid].cancel()
        elif change is Change.PUT and uid not in tasks:
            with suppress(InvalidError):
                question = wire.decode(body, Question)
                tasks[uid] = asyncio.create_task(_attend(client, workers, kind, question))
                tasks[uid].add_done_callback(lambda _: tasks.pop(uid))

    try:
        both = kinds.QUESTION, kinds.CLUSTER_QUESTION
        await asyncio.gather(*(Reflector(client, kind, receive).run() for kind in both))
    finally:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)


async def _attend(client: Client, workers: Workers, kind: Kind, question: Question) -> None:
    meta = question.metadata
    if not question.status.is_final:
        answer = asyncio.create_task(_answer(workers, kind, question))
        try:
            if not (await asyncio.wait([answer], timeout=_QUICK_SECONDS))[0]:
                await _send(client, questions.status_patch(kind, meta, Status(State.ACCEPTED)))
            await _send(client, questions.status_patch(kind, meta, await answer))
        finally:
            answer.cancel()
            await asyncio.wait([answer])
    await asyncio.sleep(questions.KEPT_SECONDS)
    await _send(client, api.delete(kind.path(meta.namespace, meta.name), meta.uid))


async def _answer(workers: Workers, kind: Kind, question: Question) -> Status:
    tenant = question.metadata.namespace if kind.namespaced else ""
    try:
        arguments = msgspec.json.decode(question.spec.arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return Status(State.INVALID, "spec.arguments: is not a JSON object")
    return await workers.answer(question.spec.about, arguments, f"namespace {tenant}", tenant)


async def _send(client: Client, request: Request) -> None:
    for _ in range(_TRIES):
        if not (await client.send(request)).transient:
            return
        await asyncio.sleep(1)
