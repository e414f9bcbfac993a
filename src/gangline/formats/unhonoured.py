"""Volcano's annotations that Gangline checks as Volcano does, warns of, and does not act on."""

import math
import re
from collections.abc import Mapping

from gangline.formats import keys
from gangline.formats.templates import require
from gangline.model.api import Json
from gangline.model.policy import ROOT

_INSTEAD = {
    keys.JOB_BUDGET: "use a PodDisruptionBudget to limit evictions",
    keys.DRF_HIERARCHY: "a queue's place and weight come from spec.parent and spec.weight",
}
_COUNT = re.compile(r"\+?0*[1-9]\d{0,8}", re.ASCII)
_PERCENT = re.compile(r"\+?0*[1-9]\d?%", re.ASCII)
_PATH, _WEIGHTS = keys.DRF_HIERARCHY


def _field(key: str) -> str:
    return f"metadata.annotations[{key}]"


def warnings(manifest: Json) -> list[str]:
    """This looks at an object and, in a Volcano Job, at its tasks' templates."""
    tasks = _part(manifest, "spec").get("tasks")
    templates = [_part(task, "template") for task in tasks] if isinstance(tasks, list) else []
    given = [_part(_part(each, "metadata"), "annotations") for each in (manifest, *templates)]
    return [
        f"annotation {key} is ignored: {instead}"
        for some, instead in _INSTEAD.items()
        for key in some
        if any(key in annotations for annotations in given)
    ]


def _part(value: object, name: str) -> Json:
    part = value.get(name) if isinstance(value, dict) else None
    return part if isinstance(part, dict) else {}


def check_job_budget(annotations: Mapping[str, str]) -> None:
    """Raises InvalidError."""
    given = [key for key in keys.JOB_BUDGET if key in annotations]
    for key in given:
        value = annotations[key]
        problem = f"{value[:80]!r} must be a positive integer, or a percentage from 1% to 99%"
        require(_COUNT.fullmatch(value) or _PERCENT.fullmatch(value), _field(key), problem)
    require(len(given) < 2, "metadata.annotations", f"cannot have both {' and '.join(given)}")


def rooted(annotations: Mapping[str, str]) -> dict[str, str]:
    """These changes make a queue's hierarchy start at the root, where Volcano looks for it."""
    path, weights = annotations.get(_PATH), annotations.get(_WEIGHTS)
    if not (path and weights) or path.partition("/")[0] == ROOT:
        return {}
    return {_PATH: f"{ROOT}/{path}", _WEIGHTS: f"1/{weights}"}


def check_hierarchy(
    annotations: Mapping[str, str], others: Mapping[str, Mapping[str, str]]
) -> None:
    """`others` has the other queues' annotations, by name. Raises InvalidError."""
    path, weights = annotations.get(_PATH, ""), annotations.get(_WEIGHTS, "")
    if not (path or weights):
        return
    same = path and weights and path.count("/") == weights.count("/")
    require(same, _field(_WEIGHTS), f"must have the same length as {_PATH}")
    for weight in weights.split("/"):
        require(_is_positive(weight), _field(_WEIGHTS), f"{weight[:80]!r} is not a number above 0")
    for name, other in others.items():
        inner = other.get(_PATH, "").startswith(f"{path}/")
        require(not inner, _field(_PATH), f"must end at a leaf, but queue {name} is below it")


def _is_positive(text: str) -> bool:
    try:
        return 0 < float(text) < math.inf
    except ValueError:
        return False
