"""The annotations and settings that say how long jobs may run, and how they are treated."""

from collections.abc import Callable, Mapping
from typing import Any

from gangline.formats import keys, wire
from gangline.formats.templates import whole_number
from gangline.model.errors import InvalidError
from gangline.model.runs import NO_OPTIONS, RunOptions, RunRules

Reader = Callable[[str, str], Any]

MOST_SPARE_NODES = 64


def _spares(text: str, field: str) -> int:
    if (nodes := whole_number(text)) is None or nodes > MOST_SPARE_NODES:
        raise InvalidError(field, f"{text[:80]!r} is not a number from 0 to {MOST_SPARE_NODES}")
    return nodes


def _flag(text: str, field: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise InvalidError(field, f"{text[:80]!r} is not true or false")
    return text.lower() == "true"


# A rule's field, its annotation on a Queue, and its key under `queueDefaults`.
_RULES: tuple[tuple[str, str, str, Reader], ...] = (
    ("give_back_seconds", keys.GIVE_BACK_AFTER, "giveBackAfter", wire.run_time),
    ("min_run_seconds", keys.MIN_RUN_TIME, "minRunTime", wire.run_time),
    ("default_run_seconds", keys.DEFAULT_RUN_TIME, "defaultRunTime", wire.run_time),
    ("max_run_seconds", keys.MAX_RUN_TIME, "maxRunTime", wire.run_time),
    ("notice_seconds", keys.EVICTION_NOTICE, "evictionNotice", wire.run_time),
    ("spare_nodes", keys.SPARE_NODES, "spareNodes", _spares),
    ("max_spare_nodes", keys.MAX_SPARE_NODES, "maxSpareNodes", _spares),
    ("defragment", keys.DEFRAGMENT, "defragment", _flag),
    ("opportunistic", keys.OPPORTUNISTIC, "opportunistic", _flag),
)
_OPTIONS: dict[str, tuple[str, Reader]] = {
    keys.RUN_TIME: ("run_seconds", wire.run_time),
    keys.CHECKPOINT_INTERVAL: ("checkpoint_seconds", wire.run_time),
    keys.SPARE_NODES: ("spare_nodes", _spares),
    keys.MOVABLE: ("movable", _flag),
    keys.OPPORTUNISTIC: ("opportunistic", _flag),
}
OPTION_KEYS = tuple(_OPTIONS)


def queue_rules(annotations: Mapping[str, str]) -> dict[str, Any]:
    """This returns the fields of RunRules that a Queue states. Raises InvalidError."""
    return {
        field: read(annotations[key], f"metadata.annotations[{key}]")
        for field, key, _, read in _RULES
        if key in annotations
    }


def default_rules(section: Mapping[str, object]) -> RunRules:
    """Raises InvalidError."""
    known = {name: (field, read) for field, _, name, read in _RULES}
    stated = {}
    for name, value in section.items():
        if name not in known:
            raise InvalidError(f"queueDefaults.{name}", f"is not one of {', '.join(known)}")
        field, read = known[name]
        stated[field] = read(str(value), f"queueDefaults.{name}")
    return RunRules(**stated)


def options(meta: wire.Meta, at: str = "metadata") -> RunOptions:
    """Each key may be a label or an annotation. Raises InvalidError."""
    stated = {
        field: read(given[key], f"{at}.{where}[{key}]")
        for where, given in (("labels", meta.labels), ("annotations", meta.annotations))
        for key, (field, read) in _OPTIONS.items()
        if key in given
    }
    return RunOptions(**stated) if stated else NO_OPTIONS
