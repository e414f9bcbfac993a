"""A Queue's quota for each pool of nodes. It is in annotations, which upstream's CRD accepts."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from gangline.formats import keys
from gangline.formats.limits import charge
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity, pooled
from gangline.model.selectors import Labels

T = TypeVar("T")
Amounts = dict[str, Quantity]


class _Quota(Struct, forbid_unknown_fields=True):
    capability: Amounts = {}
    deserved: Amounts = {}
    guarantee: Amounts = {}


def read(annotations: Labels) -> dict[str, dict[str, int]]:
    """This returns each of capability, deserved and guarantee, by pooled resource."""
    found: dict[str, dict[str, int]] = {field: {} for field in _Quota.__struct_fields__}

    def note(field: str, pool: str, amounts: Amounts, where: str) -> None:
        if not pool or "@" in pool or "!" in pool:
            raise InvalidError(where, f"{pool[:80]!r} is not the value of a node label")
        for resource, units in charge(amounts, where).items():
            name = pooled(resource, pool)
            found[field][name] = min(units, found[field].get(name, units))

    for pool, amounts in _decode(annotations, keys.NODE_GROUP_LIMITS, dict[str, Amounts]).items():
        note("capability", pool, amounts, f"{_field(keys.NODE_GROUP_LIMITS)}.{pool}")
    for pool, quota in _decode(annotations, keys.POOL_QUOTAS, dict[str, _Quota]).items():
        for field in found:
            note(field, pool, getattr(quota, field), f"{_field(keys.POOL_QUOTAS)}.{pool}.{field}")
    return found


def _field(key: str) -> str:
    return f"metadata.annotations[{key}]"


def _decode(annotations: Labels, key: str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(annotations.get(key, "").strip() or "{}", type=shape)
    except msgspec.DecodeError as error:
        raise InvalidError(_field(key), str(error)) from None
