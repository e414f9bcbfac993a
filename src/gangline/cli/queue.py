"""`gangline queue`."""

from collections import Counter
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from gangline.cli.common import Format, Output, print_json
from gangline.cli.vcctl import Asker, Kubeconfig, Master, connect, names_of, one_name, report, table
from gangline.formats import kinds
from gangline.model import api
from gangline.model.api import Json
from gangline.model.policy import DEFAULT_QUEUE, ROOT

if TYPE_CHECKING:
    from gangline.cli.remote import Remote

app = typer.Typer(no_args_is_help=True, help="Create, inspect, open and close queues.")

_PHASES = ("inqueue", "pending", "running", "unknown", "completed")
_COLUMNS = ("name", "weight", "state", "parent", *_PHASES)
_IMPLICIT_DEFAULT: Json = {"metadata": {"name": DEFAULT_QUEUE}}

_names = names_of(kinds.QUEUE)
Name = Annotated[str, typer.Argument(metavar="[NAME]", autocompletion=_names, show_default=False)]
NameFlag = Annotated[
    str, typer.Option("--name", "-n", autocompletion=_names, help="The queue's name.")
]
_WEIGHT = typer.Option("--weight", "-w", min=1, max=65535, help="Its share beside its siblings.")

CommandNamespace = Annotated[
    str, typer.Option(help="Where to create the Command that opens or closes the queue.")
]


def _quota(about: str) -> Any:
    return typer.Option(metavar="RESOURCE=N,...", help=about)


class State(StrEnum):
    OPEN = "Open"
    CLOSED = "Closed"


class Action(StrEnum):
    OPEN = "open"
    CLOSE = "close"
    UPDATE = "update"


@app.command()
def create(
    name: Name = "",
    flag: NameFlag = "",
    weight: Annotated[int, _WEIGHT] = 1,
    state: Annotated[
        State,
        typer.Option("--state", "-S", case_sensitive=False, help="A closed queue starts no job."),
    ] = State.OPEN,
    parent: Annotated[
        str, typer.Option("--parent", "-p", autocompletion=_names, help="The queue above it.")
    ] = "",
    deserved: Annotated[
        list[str] | None,
        _quota(
            "Its quota, which others may borrow while it is idle, as in "
            "nvidia.com/gpu=16,cpu=200. For one GPU model, as `node list` names it, say "
            "nvidia.com/gpu@MODEL=8."
        ),
    ] = None,
    guarantee: Annotated[list[str] | None, _quota("The part that is never lent.")] = None,
    capability: Annotated[list[str] | None, _quota("The most that it may use.")] = None,
    command_namespace: CommandNamespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """Create a queue."""
    from gangline.cli import queue_quotas

    name = one_name(name, flag, default="test")
    quotas = {
        "deserved": deserved or [],
        "guarantee": guarantee or [],
        "capability": capability or [],
    }
    with connect(kubeconfig, master) as remote:
        spec = {"weight": weight} | ({"parent": parent} if parent else {})
        manifest = queue_quotas.manifest(name, spec, quotas)
        if parent or any(quotas.values()):
            queue_quotas.check(manifest, list(remote.items(kinds.QUEUE)))
        queue = remote.create(kinds.QUEUE, "", manifest)
        if state is State.CLOSED:
            # The API server drops the status of a new object.
            closed = {"status": {"state": state}}
            queue = remote.call(api.patch(kinds.QUEUE.path("", name, "status"), closed))
        report(output, _summary(queue), [f"create queue {name} successfully"])


class ListFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    VCCTL = "vcctl"


@app.command("list")
def list_(
    namespace: Asker = "",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Annotated[
        ListFormat, typer.Option("--output", "-o", help="vcctl prints that program's columns.")
    ] = ListFormat.TABLE,
) -> None:
    """Show the tree of queues, with quota, use, loans, demand and GPU-hours by GPU model."""
    from gangline.cli import list_text, overview

    with connect(kubeconfig, master) as remote:
        if output is ListFormat.JSON:
            return print_json(_as_json(remote, namespace))
        if output is ListFormat.VCCTL:
            return typer.echo("\n".join(table(_stored(remote), _COLUMNS)))
        listed = overview.queues(remote.access, namespace)
    if listed.unrecorded:
        typer.echo(f"note: there are no GPU-hours, as {listed.unrecorded}", err=True)
    return typer.echo("\n".join(list_text.queues(listed)))


def _stored(remote: "Remote") -> list[Json]:
    queues = {DEFAULT_QUEUE: _IMPLICIT_DEFAULT}
    queues |= {queue["metadata"]["name"]: queue for queue in remote.items(kinds.QUEUE)}
    return _counted(remote, [queues[name] for name in sorted(queues)])


def _as_json(remote: "Remote", namespace: str) -> list[Json]:
    """Some users may only read the Queues and their groups, and others may only ask."""
    from gangline.cli import asking, overview
    from gangline.kube.client import ReplyError

    try:
        listed = overview.queues(remote.access, namespace)
    except asking.NoSchedulerError as error:
        typer.echo(f"warning: {error}. So there are no amounts", err=True)
        return _stored(remote)
    unknown = {"gpuHours": None} if listed.unrecorded else {}
    rows = {row.name: msgspec.to_builtins(row) | unknown for row in listed.queues}
    # The scheduler leaves out a default queue that has neither an object nor a job.
    idle: Json = {"depth": 1, "leaf": True, "problem": "", "runningJobs": 0, "waitingJobs": 0}
    idle |= {"amounts": [], "gpuHours": {}} | unknown
    try:
        return [rows.get(each["name"], idle) | each for each in _stored(remote)]
    except ReplyError as error:
        if error.reply.status != 403:
            raise
        return [rows[name] for name in sorted(rows)]


@app.command()
def get(
    name: Name = "",
    flag: NameFlag = "",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """Show one queue."""
    name = one_name(name, flag)
    with connect(kubeconfig, master) as remote:
        if name == DEFAULT_QUEUE:
            queue = remote.find(kinds.QUEUE.path("", name)) or _IMPLICIT_DEFAULT
        else:
            queue = _read(remote, name)
        rows = _counted(remote, [queue])
        report(output, rows[0], table(rows, _COLUMNS))


@app.command()
def operate(
    action: Annotated[Action, typer.Option("--action", "-a", help="update takes --weight.")],
    name: Name = "",
    flag: NameFlag = "",
    weight: Annotated[int | None, _WEIGHT] = None,
    command_namespace: CommandNamespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """Open or close a queue, or change its weight."""
    name = one_name(name, flag)
    if (action is Action.UPDATE) != (weight is not None):
        raise typer.BadParameter("--action update and --weight go together")
    with connect(kubeconfig, master) as remote:
        if name == DEFAULT_QUEUE and not remote.find(kinds.QUEUE.path("", name)):
            remote.create(kinds.QUEUE, "", _IMPLICIT_DEFAULT | {"spec": {"weight": 1}})
        queue = _read(remote, name)
        if action is Action.UPDATE:
            remote.call(api.patch(kinds.QUEUE.path("", name), {"spec": {"weight": weight}}))
        else:
            _command(remote, f"{action.title()}Queue", queue, command_namespace)
        report(output, _summary(_read(remote, name)), [])


@app.command()
def delete(
    name: Name = "",
    flag: NameFlag = "",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """Delete a queue that has no children."""
    from gangline.controllers import queue_rules

    name = one_name(name, flag)
    with connect(kubeconfig, master) as remote:
        queue = _read(remote, name)
        queue_rules.check_delete(name, remote.items(kinds.QUEUE))
        remote.delete(kinds.QUEUE, queue)
        report(output, _summary(queue), [f"delete queue {name} successfully"])


def _read(remote: "Remote", name: str) -> Json:
    from gangline.cli.remote import path

    return remote.call(api.get(path(kinds.QUEUE, "", name)))


def _command(remote: "Remote", action: str, queue: Json, namespace: str) -> None:
    """The controller would refuse with only an Event, so its objection is raised here."""
    from gangline.cli.remote import FailedError
    from gangline.controllers.queue import objection
    from gangline.formats.controlled import Queue
    from gangline.formats.templates import convert

    read = convert(queue, Queue, "")
    parent = remote.find(kinds.QUEUE.path("", read.spec.parent or ROOT))
    if problem := objection(action, read, bool(parent and convert(parent, Queue, "").closed)):
        raise FailedError(f"queue {read.metadata.name}: {problem}")
    remote.command(action, kinds.QUEUE, queue, namespace)
    if convert(_read(remote, read.metadata.name), Queue, "").closed != (action == "CloseQueue"):
        raise FailedError(
            f"queue {read.metadata.name} did not obey the Command from namespace {namespace}; "
            "--command-namespace must be one of the scheduler's --queue-command-namespace"
        )


def _summary(queue: Json) -> Json:
    name, spec, status = queue["metadata"]["name"], queue.get("spec", {}), queue.get("status", {})
    return {
        "name": name,
        "weight": spec.get("weight", 1),
        "state": status.get("state") or State.OPEN.value,
        "parent": spec.get("parent") or ("" if name == ROOT else ROOT),
        "allocated": status.get("allocated", {}),
    }


def _counted(remote: "Remote", queues: list[Json]) -> list[Json]:
    groups = Counter(
        (
            group.get("spec", {}).get("queue") or DEFAULT_QUEUE,
            (group.get("status", {}).get("phase") or "Pending").lower(),
        )
        for group in remote.items(kinds.VOLCANO_GROUP)
    )
    return [
        row | {phase: groups[row["name"], phase] for phase in _PHASES}
        for row in map(_summary, queues)
    ]
