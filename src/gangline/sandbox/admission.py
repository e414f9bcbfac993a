"""Whether a node has room for a pod, as its kubelet sees it.

This shares no accounting with the engine, so that it can catch the engine's mistakes.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gangline.model import quantity
from gangline.model.api import Json

Amounts = Counter[str]


class Rejection(NamedTuple):
    reason: str
    message: str


def amounts(quantities: Mapping[str, str] | None) -> Amounts:
    return Counter({name: quantity.amount(name, q) for name, q in (quantities or {}).items()})


def requests(pod: Json) -> Amounts:
    """The most that a pod needs at any moment of its life."""
    spec = pod["spec"]
    steady, starting = Amounts(), Amounts()
    for container in spec.get("initContainers", ()):
        starting |= steady + _asked(container)
        if container.get("restartPolicy") == "Always":
            steady += _asked(container)
    for container in spec["containers"]:
        steady += _asked(container)
    peak = Counter({**(steady | starting), **_asked(spec)})
    return peak + amounts(spec.get("overhead")) + Counter({quantity.PODS: 1})


def rejection(node: Json, admitted: Iterable[Amounts], wanted: Amounts) -> Rejection | None:
    allocatable = amounts(node.get("status", {}).get("allocatable"))
    used = sum(admitted, Amounts())
    for name, units in wanted.items():
        extended = "/" in name and "kubernetes.io/" not in name
        if (extended and name not in allocatable) or used[name] + units <= allocatable[name]:
            continue
        asks, taken, has = (quantity.spell(name, n) for n in (units, used[name], allocatable[name]))
        # A kubelet asks its device manager before it adds up the rest.
        reason = "UnexpectedAdmissionError" if extended else f"OutOf{name}"
        return Rejection(reason, f"it needs {asks} {name}, and {taken} of {has} are in use")
    return None


def _asked(holder: Json) -> Amounts:
    return amounts(holder.get("resources", {}).get("requests"))
