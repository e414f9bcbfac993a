"""`gangline queue`."""

from collections import Counter
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from gangline.cli.common import Format, Output
from gangline.cli.vcctl import Kubeconfig, Master, connect, names_of, one_name, report, table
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
    state: Annotated[State, typer.Option("--state", "-S", case_sensitive=False)] = State.OPEN,
    command_namespace: CommandNamespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """Create a queue."""
    name = one_name(name, flag, default="test")
    with connect(kubeconfig, master) as remote:
        manifest = {"metadata": {"name": name}, "spec": {"weight": weight}}
        queue = remote.create(kinds.QUEUE, "", manifest)
        if state is State.CLOSED:
            # The API server drops the status of a new object.
            closed = {"status": {"state": state}}
            queue = remote.call(api.patch(kinds.QUEUE.path("", name, "status"), closed))
        report(output, _summary(queue), [f"create queue {name} successfully"])


@app.command("list")
def list_(
    kubeconfig: Kubeconfig = None, master: Master = "", output: Output = Format.TABLE
) -> None:
    """List the queues, with their groups in each phase."""
    with connect(kubeconfig, master) as remote:
        queues = {DEFAULT_QUEUE: _IMPLICIT_DEFAULT}
        queues |= {queue["metadata"]["name"]: queue for queue in remote.items(kinds.QUEUE)}
        rows = _counted(remote, [queues[name] for name in sorted(queues)])
        report(output, rows, table(rows, _COLUMNS))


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
