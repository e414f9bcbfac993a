"""Opening and closing queues, and the Commands that ask for it."""

from gangline.controllers import defaults
from gangline.controllers.cache import View
from gangline.controllers.writes import (
    Confirm,
    Create,
    Delete,
    Note,
    Optional,
    Outcome,
    Patch,
    Write,
)
from gangline.formats import keys, kinds, volcano, wire
from gangline.formats.controlled import Command, Group, Queue
from gangline.formats.templates import require
from gangline.formats.wire import Meta
from gangline.model.api import Json, Kind
from gangline.model.groups import admits
from gangline.model.policy import DEFAULT_QUEUE, ROOT, queue_for

_CLOSED_BY_PARENT = "volcano.sh/closed-by-parent"


def _resolved(name: str, namespace: str, view: View) -> str:
    home = view.get(kinds.NAMESPACE, namespace, wire.Object)
    return queue_for(name, home.metadata.annotations.get(keys.QUEUE_NAME, "") if home else "")


def check_accepts_jobs(name: str, namespace: str, view: View) -> None:
    """Raises InvalidError unless a new job of this namespace may go into this queue."""
    name = _resolved(name, namespace, view)
    queue = view.get(kinds.QUEUE, name, Queue)
    require(name != ROOT, "spec.queue", "the root queue takes no jobs")
    require(queue or name == DEFAULT_QUEUE, "spec.queue", f"queue {name} does not exist")
    require(not (queue and queue.closed), "spec.queue", f"queue {name} is closed")
    children = view.find(kinds.QUEUE, "parent", name, Queue)
    require(not children, "spec.queue", f"queue {name} has child queues; use one of those")
    above, seen = name, set()
    while above not in seen:
        seen.add(above)
        queue = view.get(kinds.QUEUE, above, Queue)
        allowed = not queue or admits(volcano.namespaces_of(queue.metadata), namespace)
        require(allowed, "spec.queue", f"namespace {namespace} may not use queue {name}")
        above = (queue.spec.parent if queue else "") or ROOT


def _aims_at(command: Command, kind: Kind) -> bool:
    return (command.target.api_version, command.target.kind) == (kind.api_version, kind.name)


def _is_barred(command: Command, view: View) -> bool:
    """Whoever may stop a job of their own can create Commands, but a queue is not theirs."""
    trusted = command.metadata.namespace in view.settings.queue_command_namespaces
    return _aims_at(command, kinds.QUEUE) and not trusted


def next_command(kind: Kind, target: Meta, view: View) -> Command | None:
    commands = view.find(kinds.COMMAND, "target", target.key, Command)
    commands = [command for command in commands if not _is_barred(command, view)]
    return min(
        (c for c in commands if _aims_at(c, kind) and c.metadata.deletion_timestamp is None),
        key=lambda c: (
            wire.seconds(c.metadata.creation_timestamp),
            int(c.metadata.resource_version or 0),
        ),
        default=None,
    )


def drop_stray_command(kind: Kind, command: Command, view: View, _: float) -> Outcome:
    """Left alone, a Command whose target does not exist would strike a later namesake."""
    if not _aims_at(command, kind) or command.metadata.deletion_timestamp:
        return Outcome()
    if view.get(kind, command.target_key, object):
        return Outcome()
    absent = Confirm(kind, command.metadata.namespace, command.target.name)
    return Outcome([absent, Delete(kinds.COMMAND, command.metadata)])


def screen_command(command: Command, view: View, now: float) -> Outcome:
    """This drops a Command for a queue that must not, or cannot, be carried out."""
    if command.metadata.deletion_timestamp or not _is_barred(command, view):
        return drop_stray_command(kinds.QUEUE, command, view, now)
    trusted = ", ".join(view.settings.queue_command_namespaces)
    note = Note("CommandRefused", f"a queue obeys Commands only from {trusted}", warning=True)
    return Outcome([Delete(kinds.COMMAND, command.metadata), note])


def reconcile(queue: Queue, view: View, _: float) -> Outcome:
    """One write a pass, in an order that lets any pass be the last before a crash."""
    meta = queue.metadata
    if meta.name != ROOT and not queue.spec.parent:
        spec = defaults.for_queue(queue.spec.reclaimable, queue.spec.weight).get("spec", {})
        return Outcome([Patch(kinds.QUEUE, meta, {"spec": spec | {"parent": ROOT}}, guarded=True)])
    parent = view.get(kinds.QUEUE, queue.spec.parent, Queue)
    under_closed = parent is not None and parent.closed
    marked = meta.annotations.get(_CLOSED_BY_PARENT) == "true"

    if command := next_command(kinds.QUEUE, meta, view):
        done = Delete(kinds.COMMAND, command.metadata)
        if problem := objection(command.action, queue, under_closed):
            return Outcome([done, Note(command.action or "CommandIssued", problem, warning=True)])
        if marked:
            return Outcome([_mark(queue, False)])
        return Outcome([*_set_state(queue, view, command.action == "CloseQueue"), done])
    if under_closed and not queue.closed and not marked:
        return Outcome([_mark(queue, True)])
    if marked and not under_closed and not queue.closed:
        return Outcome([_mark(queue, False)])
    if writes := _set_state(queue, view, under_closed if marked else queue.closed):
        return Outcome(writes)
    patch = defaults.for_queue(queue.spec.reclaimable, queue.spec.weight)
    return Outcome([Patch(kinds.QUEUE, meta, patch, guarded=True)] if patch else [])


def create_standard(namespace: wire.Object, view: View, _: float) -> Outcome:
    """This keeps `root` and `default`. It runs for the one object that every cluster has."""
    if namespace.metadata.name != "kube-system":
        return Outcome()
    specs: dict[str, Json] = {
        ROOT: {"weight": 1, "reclaimable": False},
        DEFAULT_QUEUE: {"weight": 1, "reclaimable": True, "parent": ROOT},
    }
    otherwise = "the root and default queues get no Queue object, which Volcano's tools expect"
    missing = (name for name in specs if view.get(kinds.QUEUE, name, Queue) is None)
    bodies = (kinds.QUEUE.typed(metadata={"name": name}, spec=specs[name]) for name in missing)
    return Outcome([Optional(Create(kinds.QUEUE, body), otherwise) for body in bodies])


def objection(action: str, queue: Queue, under_closed: bool) -> str:
    """Why a Command cannot be carried out, or nothing."""
    if action == "CloseQueue":
        return "the root queue cannot be closed" if queue.metadata.name == ROOT else ""
    if action == "OpenQueue":
        return f"its parent {queue.spec.parent} is closed" if under_closed else ""
    return "a queue takes only OpenQueue and CloseQueue"


def _mark(queue: Queue, closed_by_parent: bool) -> Write:
    annotations = {_CLOSED_BY_PARENT: str(closed_by_parent).lower()}
    body = {"metadata": {"annotations": annotations}}
    return Patch(kinds.QUEUE, queue.metadata, body, guarded=True)


def _has_groups(name: str, view: View) -> bool:
    groups = view.find(kinds.VOLCANO_GROUP, "queue", name, Group)
    if view.find(kinds.NAMESPACE, "queue", name, wire.Object):
        groups += view.find(kinds.VOLCANO_GROUP, "queue", DEFAULT_QUEUE, Group)
    return any(_resolved(each.queue, each.metadata.namespace, view) == name for each in groups)


def _set_state(queue: Queue, view: View, closed: bool) -> list[Write]:
    state = "Open"
    if closed:
        in_use = _has_groups(queue.metadata.name, view)
        state = "Closing" if in_use and queue.status.state != "Closed" else "Closed"
    if state == queue.status.state:
        return []
    body = {"status": {"state": state}}
    return [Patch(kinds.QUEUE, queue.metadata, body, "status", guarded=True)]
