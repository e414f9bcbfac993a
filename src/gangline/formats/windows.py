"""NodeWindow objects."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gangline.formats import wire
from gangline.formats.documents import printable
from gangline.formats.wire import Object, Wire
from gangline.model.errors import InvalidError
from gangline.model.maintenance import WARN_SECONDS, NodeWindow
from gangline.model.selectors import Selector

T = TypeVar("T")

LONGEST_REASON = 200
_YEAR_9999 = 253_370_764_800


class _Selector(wire.LabelSelector, forbid_unknown_fields=True):
    """A misspelt field must not widen the window."""


class _Spec(Wire, forbid_unknown_fields=True):
    start: str
    end: str
    node_names: tuple[str, ...] = ()
    node_selector: _Selector | None = None
    all_nodes: bool = False
    queue: str = ""
    reason: str = ""
    evict: bool = False
    lead_time: str = ""
    warn_before: str = ""


class WindowObject(Object):
    spec: _Spec


def read(source: WindowObject) -> NodeWindow:
    """Raises InvalidError."""
    spec = source.spec
    start, end = moment(spec.start, "spec.start"), moment(spec.end, "spec.end")
    if end <= start:
        raise InvalidError("spec.end", "must be later than the start")
    selector = _selector(spec.node_selector) if spec.node_selector else None
    if not (spec.node_names or selector or spec.all_nodes):
        raise InvalidError("spec", "needs nodeNames, nodeSelector or allNodes")
    warn = spec.warn_before
    return NodeWindow(
        key=source.metadata.name,
        start=start,
        end=end,
        names=frozenset(spec.node_names),
        selector=() if spec.all_nodes else selector,
        queue=spec.queue,
        reason=printable(spec.reason[:LONGEST_REASON]),
        evict=spec.evict,
        lead_seconds=wire.run_time(spec.lead_time, "spec.leadTime") if spec.lead_time else None,
        warn_seconds=wire.run_time(warn, "spec.warnBefore") if warn else WARN_SECONDS,
    )


def moment(text: str, field: str) -> float:
    """Raises InvalidError, also for a time that could not be written again."""
    if not 0 <= (seconds := wire.moment(text, field)) < _YEAR_9999:
        raise InvalidError(field, f"{text} is not from 1970 to 9998")
    return seconds


def _selector(source: _Selector) -> Selector:
    selector = source.read("spec.nodeSelector")
    if not selector:
        raise InvalidError("spec.nodeSelector", "is empty; allNodes: true books every node")
    for i, each in enumerate(source.match_expressions):
        if bool(each.values) != (each.operator in ("In", "NotIn")):
            problem = "must be given for In and NotIn, and only for those"
            raise InvalidError(f"spec.nodeSelector.matchExpressions[{i}].values", problem)
    return selector


def salvage(body: Raw | bytes, error: InvalidError) -> NodeWindow:
    """A malformed window evicts nobody, and books only the nodes that it clearly names.

    Without a start it has begun, and without an end it lasts until it is mended.
    """
    spec = msgspec.json.decode(body).get("spec")

    def part(name: str, form: Any, read: Callable[[Any], T], default: T) -> T:
        with suppress(InvalidError, msgspec.ValidationError, KeyError, TypeError):
            return read(msgspec.convert(spec[name], form))
        return default

    start = part("start", str, lambda text: moment(text, ""), 0.0)
    end = part("end", str, lambda text: moment(text, ""), math.inf)
    selector = part("nodeSelector", _Selector, _selector, None)
    return NodeWindow(
        key=wire.identify(body).name,
        start=start,
        end=end if end > start else math.inf,
        names=part("nodeNames", list[str], frozenset, frozenset[str]()),
        selector=() if part("allNodes", bool, bool, False) else selector,
        queue=part("queue", str, str, ""),
        lead_seconds=part("leadTime", str, lambda text: wire.run_time(text, ""), None),
        problem=printable(str(error)),
    )
