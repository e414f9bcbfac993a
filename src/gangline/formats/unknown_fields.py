"""Finds the fields of some JSON that its wire struct does not name.

Kubernetes keeps adding fields that restrict who may have a device. Where one may do so, a reader
refuses by name what it does not know.
"""

from functools import cache
from typing import Any

from msgspec import inspect

# For a struct, its fields' plans by name. For a list or a map, its items' plan under None.
_Plan = dict[str | None, Any] | None


def unknown_field(value: object, wire: type) -> str:
    """This returns the path of the first unknown field that is set, or nothing."""
    return _unknown(value, _plan_for(wire)).removeprefix(".")


def _unknown(value: object, plan: _Plan) -> str:
    if plan is None or not isinstance(value, (dict, list)):
        return ""
    each = plan.get(None)
    for name, part in value.items() if isinstance(value, dict) else enumerate(value):
        if each is not None:
            if rest := _unknown(part, each):
                return f"[{name}]{rest}"
        elif name not in plan:
            if part not in (None, "", []):
                return f".{str(name)[:80]}"
        elif plan[name] is not None and (rest := _unknown(part, plan[name])):
            return f".{name}{rest}"
    return ""


@cache
def _plan_for(wire: type) -> _Plan:
    return _plan(inspect.type_info(wire))


def _plan(node: inspect.Type) -> _Plan:
    match node:
        case inspect.StructType():
            return {field.encode_name: _plan(field.type) for field in node.fields}
        case inspect.DictType(value_type=item) | inspect.CollectionType(item_type=item):
            return {None: inner} if (inner := _plan(item)) else None
        case inspect.UnionType():
            return next(filter(None, map(_plan, node.types)), None)
    return None
