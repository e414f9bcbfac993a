"""The PodGroup of scheduler-plugins."""

from msgspec import Raw

from gangline.formats import keys, runs, wire
from gangline.formats.wire import Meta, Object, Wire
from gangline.model.errors import InvalidError
from gangline.model.groups import Group, GroupStatus
from gangline.model.quantity import PODS, Quantity

SUFFIX = "/coscheduling"  # keeps its key apart from a Volcano PodGroup's


class _Spec(Wire):
    min_member: int = 0
    min_resources: dict[str, Quantity] = {}


class _Status(Wire):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0


class GroupObject(Object):
    spec: _Spec = _Spec()
    status: _Status = _Status()


def read(source: GroupObject) -> Group:
    meta, spec = source.metadata, source.spec
    if spec.min_member < 0:
        raise InvalidError("spec.minMember", f"{spec.min_member} is negative")
    min_free = wire.resources(spec.min_resources, "spec.minResources")
    return Group(
        key=meta.key + SUFFIX,
        uid=meta.uid,
        created=wire.seconds(meta.creation_timestamp),
        minimum=spec.min_member,
        min_free={name: units for name, units in min_free.items() if name != PODS},
        queue=meta.annotations.get(keys.QUEUE_NAME, ""),
        options=runs.options(meta),
        started=started(meta, source.status.phase in ("Running", "Finished", "Failed")),
    )


def broken(body: Raw | bytes, error: InvalidError) -> Group:
    meta = wire.identify(body)
    key, queue = meta.key + SUFFIX, meta.annotations.get(keys.QUEUE_NAME, "")
    return Group(key=key, uid=meta.uid, queue=queue, evictable=False, problem=str(error))


def observed(source: GroupObject) -> GroupStatus:
    status = source.status
    return GroupStatus(status.phase, status.running, status.succeeded, status.failed)


def report(ours: GroupStatus, before: GroupStatus | None, pods: int, minimum: int) -> GroupStatus:
    """A group has not failed while its failed pods have been replaced, as a launcher is."""
    replaced = pods - ours.failed >= minimum
    if before and (before.phase == "Finished" or (before.phase == "Failed" and not replaced)):
        return before
    if pods < minimum:
        phase = "Pending"
    elif ours.succeeded >= minimum:
        phase = "Finished"
    elif not replaced and ours.failed + ours.running + ours.succeeded >= minimum:
        phase = "Failed"
    else:
        phase = "Running" if ours.running + ours.succeeded >= minimum else "Scheduling"
    return ours._replace(phase=phase, conditions=())


def started(meta: Meta, by_phase: bool) -> bool | None:
    """What a group of any API records of whether it ever had its minimum."""
    return by_phase or {"true": True, "false": False}.get(meta.annotations.get(keys.STARTED, ""))
