"""Puts a question to the running scheduler, through the API server."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec
import typer

from gangline.cli.remote import path
from gangline.formats import kinds, questions, wire
from gangline.formats.documents import printable
from gangline.formats.questions import Question, State, UnansweredError
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.model.api import Json, Kind, Reply
from gangline.model.errors import InvalidError

T = TypeVar("T")

_ACCEPT_SECONDS, _ANSWER_SECONDS = 5.0, 120.0


class NoSchedulerError(UnansweredError):
    """The question never reached a scheduler, so an admin may read the cluster instead."""


class NotTakenError(NoSchedulerError):
    """The question was stored, and a scheduler may only have been too busy to take it."""


@contextmanager
def failing() -> Iterator[None]:
    """A question that is not answered ends the command with one line and status 1."""
    try:
        yield
    except UnansweredError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def ask(
    kubeconfig: credentials.Access,
    about: str,
    arguments: object,
    answer: type[T],
    *namespaces: str,
) -> T:
    """Those who may not view every namespace ask in the first of `namespaces` that they may.

    An empty one, or none, stands for their context's. Raises InvalidError or UnansweredError.
    """
    access = credentials.load(kubeconfig)
    places = [each or access.namespace for each in namespaces or [""]]
    if len(msgspec.json.encode(arguments)) > questions.LONGEST_ARGUMENTS:
        raise InvalidError("", "the names and filters are too long")
    status = asyncio.run(_ask(access, about, arguments, places))
    if status.state == State.INVALID:
        raise InvalidError("", printable(status.message))
    if status.state != State.ANSWERED:
        raise UnansweredError(printable(status.message))
    try:
        return msgspec.json.decode(questions.unpacked(status.answer), type=answer)
    except msgspec.DecodeError as error:
        problem = f"cannot read the answer ({error}); use the scheduler's release of gangline"
        raise UnansweredError(printable(problem)) from None


async def _ask(
    access: credentials.Credentials, about: str, arguments: object, namespaces: list[str]
) -> questions.Status:
    places = [(kinds.CLUSTER_QUESTION, ""), *((kinds.QUESTION, each) for each in namespaces)]
    async with Client(access) as client:
        for kind, namespace in places:
            reply = await _create(client, kind, namespace, about, arguments)
            if reply.status != 403:
                break
        if not reply.ok:
            raise NoSchedulerError(printable(_why_not(reply, " or ".join(namespaces))))
        meta = wire.identify(reply.body)
        at = kind.path(namespace, meta.name)
        try:
            return await _wait(client, at, meta.uid)
        finally:
            await client.send(api.delete(at, meta.uid))


async def _create(
    client: Client, kind: Kind, namespace: str, about: str, arguments: object
) -> Reply:
    for name in random.sample(questions.NAMES, len(questions.NAMES)):
        body: Json = questions.manifest(kind, name, about, arguments)
        reply = await client.send(api.post(path(kind, namespace), body))
        if reply.status != 409:
            break
        await _delete_if_old(client, kind.path(namespace, name))
    return reply


async def _delete_if_old(client: Client, at: str) -> None:
    """Its asker was killed while no scheduler ran."""
    if (reply := await client.send(api.get(at))).ok:
        meta = wire.identify(reply.body)
        if wire.seconds(meta.creation_timestamp) + questions.KEPT_SECONDS < time.time():
            await client.send(api.delete(at, meta.uid))


def _why_not(reply: Reply, namespace: str) -> str:
    if reply.status == 403:
        return (
            f"you may not ask the scheduler in namespace {namespace}; name yours with -n. "
            "It takes the role view there, and Gangline's role gangline-view in the cluster"
        )
    if reply.status == 404 and not reply.body.startswith(b"{"):
        return f"the scheduler cannot be asked, as the CRD {kinds.QUESTION} is not installed"
    if reply.status == 409:
        return f"{len(questions.NAMES)} other questions are open; ask again in a moment"
    return f"cannot ask the scheduler: {reply.message}"


async def _wait(client: Client, at: str, uid: str) -> questions.Status:
    began, patience = time.monotonic(), _ACCEPT_SECONDS
    while (waited := time.monotonic() - began) < patience:
        await asyncio.sleep(min(0.03 + waited / 5, 0.5))
        reply = await client.send(api.get(at))
        if reply.transient:
            continue
        if not reply.ok or (question := wire.decode(reply.body, Question)).metadata.uid != uid:
            raise UnansweredError("the question was deleted before its answer was read")
        if question.status.is_final:
            return question.status
        patience = _ANSWER_SECONDS if question.status.state else patience
    if patience == _ACCEPT_SECONDS:
        raise NotTakenError(
            f"no scheduler took the question within {patience:g} s: Gangline is down or starting, "
            f"runs in shadow mode, or may not read {kinds.QUESTION}"
        )
    raise UnansweredError(f"the scheduler took the question, but gave no answer in {patience:g} s")
