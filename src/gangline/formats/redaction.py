"""Cuts an object down to what the scheduler reads. Whatever is not named as read is dropped."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import Struct, inspect

from gangline.formats import keys
from gangline.formats.hami import nodes, requests
from gangline.formats.hami.hooks.nvidia import MIG_ALLOCATIONS
from gangline.formats.hami.vendors import ROWS
from gangline.formats.wire import Meta
from gangline.model.api import Json

Cut = Callable[[Any], Any]

# Stands for a value of which only the presence is read.
OMITTED = {"omitted": True}

ANNOTATIONS = frozenset(
    (
        *(
            key
            for name, value in vars(keys).items()
            if name.isupper()
            for key in ((value,) if isinstance(value, str) else value)
        ),
        MIG_ALLOCATIONS,
        nodes.CORDON,
        *requests.POLICY_KEYS,
        *(key for row in ROWS for key in (row.register, row.links, row.allocated_key)),
        *(key for row in ROWS for key in (*row.wish_keys, *row.node_keys, *row.ratings)),
    )
)
# The same keys, for the chips that a device config file adds.
_CHIP_ANNOTATION = re.compile(
    r"hami\.io/(node-register-.+|node-.+-register|.+-devices-allocated|(no-)?use-.+-uuid)"
)


def redact(body: Json, wire: type) -> Json:
    """The fields that a wire struct names. A malformed object stays malformed in the same way."""
    kept: Json = _cut_for(wire)(body)
    return kept


@cache
def _cut_for(wire: type) -> Cut:
    return _cut(inspect.type_info(wire), strict=False)


def _cut(node: inspect.Type, strict: bool) -> Cut:
    """With `strict`, unknown fields keep their names."""
    match node:
        case inspect.Metadata(extra={"wire": inner}):
            return _cut(inspect.type_info(inner), strict=True)
        case inspect.Metadata():
            return _cut(node.type, strict)
        case inspect.StructType():
            cuts = {field.encode_name: _cut(field.type, strict) for field in node.fields}
            return _fields(node.cls, cuts, strict)
        case inspect.DictType():
            each = _cut(node.value_type, strict)
            return lambda v: {k: each(v[k]) for k in v} if type(v) is dict else _scalar(v)
        case inspect.CollectionType():
            item = _cut(node.item_type, strict)
            return lambda v: list(map(item, v)) if type(v) is list else _scalar(v)
        case inspect.UnionType():  # at most one of its members has parts
            parts = (inspect.StructType, inspect.DictType, inspect.CollectionType)
            return next(
                (_cut(one, strict) for one in node.types if isinstance(one, parts)), _scalar
            )
        case inspect.AnyType() | inspect.RawType():
            return _presence
    return _scalar


def _fields(struct: type[Struct], cuts: dict[str, Cut], strict: bool) -> Cut:
    if issubclass(struct, Meta):
        cuts["annotations"] = _annotations

    def cut(value: Any) -> Any:
        if type(value) is not dict:
            return _scalar(value)
        kept = (name for name in value if strict or name in cuts)
        return {name: cuts.get(name, _presence)(value[name]) for name in kept}

    return cut


def _presence(value: Any) -> Any:
    return OMITTED if value else value


def _annotations(value: Any) -> Any:
    if type(value) is not dict:
        return _scalar(value)
    read = (key for key in value if key in ANNOTATIONS or _CHIP_ANNOTATION.fullmatch(key))
    return {key: _scalar(value[key]) for key in read}


def _scalar(value: Any) -> Any:
    return type(value)() if type(value) in (dict, list) else value
