"""The quota flags of `gangline queue create`, as a Queue's manifest."""

import json

import typer

from gangline.controllers import queue_rules
from gangline.formats import keys, wire
from gangline.formats.templates import require
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.quantity import CPU, PODS, base_of, in_bytes, pool_of


def manifest(name: str, spec: Json, quotas: dict[str, list[str]]) -> Json:
    """`quotas` has the values of each field's flag. Raises InvalidError."""
    amounts = {field: _amounts(",".join(texts), f"--{field}") for field, texts in quotas.items()}
    # Volcano takes no guarantee without a `deserved`.
    amounts["deserved"] = amounts["guarantee"] | amounts["deserved"]
    pools: Json = {}
    for field, stated in amounts.items():
        if whole := {resource: n for resource, n in stated.items() if not pool_of(resource)}:
            spec = spec | {field: {"resource": whole} if field == "guarantee" else whole}
        for resource in stated.keys() - whole.keys():
            of_pool = pools.setdefault(pool_of(resource), {}).setdefault(field, {})
            of_pool[base_of(resource)] = stated[resource]
    notes = {"annotations": {keys.POOL_QUOTAS: json.dumps(pools, sort_keys=True)}} if pools else {}
    return {"metadata": {"name": name} | notes, "spec": spec}


def check(manifest: Json, existing: list[Json]) -> None:
    """This refuses as the webhook would, but the scheduler lets children exceed their parent."""
    try:
        queue_rules.check_change(manifest, existing)
    except InvalidError as error:
        if not error.field.startswith("queue "):
            raise
        typer.echo(f"warning: {error}; the webhook, if it is on, refuses that", err=True)


def _amounts(text: str, flag: str) -> dict[str, str]:
    amounts = wire.listed_resources(text, flag)
    for name in amounts:
        base = base_of(name)
        known = ("/" in base or base in (CPU, PODS) or in_bytes(base)) and "!" not in name
        like = "is not like cpu, memory, nvidia.com/gpu or nvidia.com/gpu@MODEL"
        require(known and not name.endswith("@"), flag, f"{name[:80]!r} {like}")
    return amounts
