"""Finds what a scheduler still remembers of pods and jobs."""

from collections import deque
from functools import partial
from types import GeneratorType, MethodType

from msgspec import Struct

from gangline.engine.ledger.records import Job, PodInfo


def remembered(core):
    """The path from the core to each record of a pod or a job."""
    seen, todo = {id(core)}, [(core, "core")]
    while todo:
        item, path = todo.pop()
        if isinstance(item, PodInfo | Job):
            yield path
            continue
        for name, part in _parts(item):
            if not isinstance(part, str | int | float | None) and id(part) not in seen:
                seen.add(id(part))
                todo.append((part, f"{path}.{name}" if name else path))


def _parts(item):
    if isinstance(item, dict):
        return (("", part) for pair in item.items() for part in pair)
    if isinstance(item, list | tuple | set | deque):
        return (("", part) for part in item)
    if isinstance(item, GeneratorType):
        return item.gi_frame.f_locals.items() if item.gi_frame else ()
    if isinstance(item, partial):
        return (("", part) for part in item.args)
    if isinstance(item, MethodType):
        return [("", item.__self__)]
    if not type(item).__module__.startswith("gangline."):
        return ()
    names = item.__struct_fields__ if isinstance(item, Struct) else getattr(item, "__slots__", ())
    return [
        *((name, getattr(item, name)) for name in names),
        *getattr(item, "__dict__", {}).items(),
    ]
