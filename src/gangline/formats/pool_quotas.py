"""A Queue's quota for each pool of nodes. It is in annotations, which upstream's CRD accepts."""

from msgspec import Struct

from gangline.formats import keys, wire
from gangline.formats.limits import charge
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity, pooled
from gangline.model.selectors import Labels

Amounts = dict[str, Quantity]

ANNOTATIONS = keys.POOL_QUOTAS, keys.NODE_GROUP_LIMITS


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

    for pool, amounts in wire.json_annotation(
        annotations, keys.NODE_GROUP_LIMITS, dict[str, Amounts]
    ).items():
        note("capability", pool, amounts, f"{_field(keys.NODE_GROUP_LIMITS)}.{pool}")
    for pool, quota in wire.json_annotation(
        annotations, keys.POOL_QUOTAS, dict[str, _Quota]
    ).items():
        for field in found:
            note(field, pool, getattr(quota, field), f"{_field(keys.POOL_QUOTAS)}.{pool}.{field}")
    return found


def capping(annotations: Labels, resource: str, below: int) -> list[str]:
    """This names the annotations that cap a pooled resource at less than an amount."""
    caps = {key: read({key: annotations.get(key, "")})["capability"] for key in ANNOTATIONS}
    return [key for key in ANNOTATIONS if caps[key].get(resource, below) < below]


def _field(key: str) -> str:
    return f"metadata.annotations[{key}]"
