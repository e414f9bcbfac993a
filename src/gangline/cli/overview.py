"""The lists' rows come from the running scheduler, or else from the cluster's objects."""

import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, TypeVar

import typer

from gangline.cli import asking
from gangline.kube.credentials import Credentials
from gangline.model.errors import InvalidError
from gangline.model.overview import JobList, JobQuestion, NodeList, QueueList

if TYPE_CHECKING:
    from gangline.engine import Engine

T = TypeVar("T")

_USUAL = ("gangline", "volcano")


def jobs(access: Credentials, wanted: JobQuestion, asker: str, scheduler: str) -> JobList:
    """A tenant asks in the namespace `asker`, or with none in their context's."""

    def here(engine: "Engine", now: float) -> JobList:
        from gangline.scheduler.overview.jobs import list_jobs
        from gangline.scheduler.overview.slices import finish

        while engine.decide(now):  # for the reasons; no decision is carried out
            pass
        return finish(list_jobs(engine, wanted, wanted.limit))

    return _rows(access, "jobs", wanted, JobList, asker, here, {*_USUAL, scheduler} - {""})


def queues(access: Credentials, asker: str) -> QueueList:
    def here(engine: "Engine", _: float) -> QueueList:
        from gangline.scheduler.overview.queues import list_queues
        from gangline.scheduler.overview.slices import finish

        why = "only the scheduler reads its history"
        return QueueList(queues=finish(list_queues(engine)), unrecorded=why)

    return _rows(access, "queues", {}, QueueList, asker, here)


def nodes(access: Credentials, asker: str) -> NodeList:
    def here(engine: "Engine", now: float) -> NodeList:
        from gangline.scheduler.overview.nodes import list_nodes
        from gangline.scheduler.overview.slices import finish

        return finish(list_nodes(engine, now))

    return _rows(access, "nodes", {}, NodeList, asker, here)


def _rows(
    access: Credentials,
    about: str,
    arguments: object,
    answer: type[T],
    asker: str,
    here: Callable[["Engine", float], T],
    schedulers: Collection[str] = _USUAL,
) -> T:
    """Raises InvalidError or UnansweredError."""
    try:
        return asking.ask(access, about, arguments, answer, asker)
    except asking.NoSchedulerError as unasked:
        now = time.time()
        try:
            engine = _engine(access, schedulers, now)
        except InvalidError as error:
            raise type(unasked)(f"{unasked}; and {error}") from None
        typer.echo(f"note: {unasked}. So this is worked out from the cluster's objects", err=True)
        return here(engine, now)


def _engine(access: Credentials, schedulers: Collection[str], now: float) -> "Engine":
    from gangline.cli import configuration
    from gangline.formats.documents import Document, parse
    from gangline.offline.capture import capture
    from gangline.offline.loading import files
    from gangline.offline.loading.load import load

    def waits_for_another(each: Document) -> bool:
        spec = each.body.get("spec", {}) if each.body.get("kind") == "Pod" else None
        return bool(spec and not spec.get("nodeName") and spec["schedulerName"] not in schedulers)

    policy, vendors, _ = configuration.given(None).over(configuration.installed(access, ask=False))
    captured = capture(access, policy.workloads, policy.keys_read.annotations)
    documents = files.unpack(parse(captured, "the cluster")).documents
    # A plan would take every waiting pod for ours.
    ours = [each for each in documents if not waits_for_another(each)]
    return load(ours, policy, now, vendors).engine
