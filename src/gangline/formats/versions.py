"""Converts between older API versions and the one layout of each kind that we work with."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from gangline.formats import kinds
from gangline.formats.native_group import SCHEDULED
from gangline.model.api import Json, Kind

_EACH = "*"
_GROUP_136 = kinds.NATIVE_GROUP, "scheduling.k8s.io/v1alpha2"
_SCHEDULED_136 = "PodGroupScheduled"


def _at(path: str, change: Callable[[Json], Json]) -> Callable[[Any], Any]:
    """This changes the maps at a dotted path. Whatever is malformed stays so, for the reader."""

    def walk(value: Any, steps: list[str]) -> Any:
        match steps, value:
            case [], dict():
                return change(value)
            case [step, *rest], list() if step == _EACH:
                return [walk(item, rest) for item in value]
            case [step, *rest], dict():
                return {k: walk(v, rest) if step in (k, _EACH) else v for k, v in value.items()}
        return value

    return lambda body: walk(body, path.split("."))


def _request(old: Json) -> Json:
    """Before v1beta2, the fields of `exactly` sit on the request itself."""
    if old.get("firstAvailable"):
        return {name: value for name, value in old.items() if value}
    fields = dict(old)
    return {"name": fields.pop("name", None), "exactly": fields}


def _device(old: Json) -> Json:
    """Before v1beta2, a device's fields sit under `basic`. In v1alpha3 a capacity is bare."""
    if not isinstance(old.get("basic"), dict):
        return old
    new = dict(old)
    new |= new.pop("basic")
    if isinstance(sizes := new.get("capacity"), dict):
        new["capacity"] = {k: v if isinstance(v, dict) else {"value": v} for k, v in sizes.items()}
    return new


def _group_spec(old: Json) -> Json:
    """In v1alpha2 the disruption mode is a word."""
    mode = old.get("disruptionMode")
    if mode not in ("Pod", "PodGroup"):
        return old
    return old | {"disruptionMode": {"single" if mode == "Pod" else "all": {}}}


def _renamed(body: Json, old: str, new: str) -> Json:
    rename = _at("status.conditions.*", lambda c: c | {"type": new} if c.get("type") == old else c)
    renamed: Json = rename(body)
    return renamed


def _group(old: Json) -> Json:
    return _renamed(_at("spec", _group_spec)(old), _SCHEDULED_136, SCHEDULED)


_UPGRADES: dict[tuple[Kind, str], Callable[[Json], Json]] = {_GROUP_136: _group} | {
    (kind, f"{kind.group}/{version}"): upgrade
    for kind, upgrade in (
        (kinds.RESOURCE_CLAIM, _at("spec.devices.requests.*", _request)),
        (kinds.CLAIM_TEMPLATE, _at("spec.spec.devices.requests.*", _request)),
        (kinds.RESOURCE_SLICE, _at("spec.devices.*", _device)),
    )
    for version in ("v1beta1", "v1alpha3")
}


def upgraded(kind: Kind, api_version: str, body: Json) -> Json:
    """This returns the object as `kind.api_version` would have it."""
    upgrade = _UPGRADES.get((kind, api_version))
    new = upgrade(body) if upgrade else body
    return new | {"apiVersion": kind.api_version}


def upgraded_json(kind: Kind, api_version: str, body: Raw | bytes) -> Raw | bytes:
    """This is `upgraded` for JSON, which it leaves alone where the layouts are the same."""
    if (kind, api_version) not in _UPGRADES:
        return body
    return msgspec.json.encode(upgraded(kind, api_version, msgspec.json.decode(body)))


def downgraded(kind: Kind, api_version: str, patch: Json) -> Json:
    """This returns a patch to an object's status as that version takes it."""
    if (kind, api_version) == _GROUP_136:
        return _renamed(patch, SCHEDULED, _SCHEDULED_136)
    return patch
