"""What every kind of job is made of: roles of indexed pods, a gang, a Service and SSH keys."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from gangline.controllers.cache import View
from gangline.controllers.writes import Create, Delete, Patch, Write, difference
from gangline.formats import kinds, runs, wire
from gangline.formats.controlled import Child, Pod, PriorityClass
from gangline.formats.templates import PodSpec, Role, is_extended
from gangline.formats.wire import Meta
from gangline.model import quantity
from gangline.model.api import Json, Kind

_PASSED_DOWN = ("volcano.sh/preemptable", "volcano.sh/cooldown-time")
_BUDGETS = ("volcano.sh/jdb-min-available", "volcano.sh/jdb-max-unavailable")


def present(**fields: Any) -> Json:
    """The fields that are set."""
    return {name: value for name, value in fields.items() if value is not None}


def seconds(timestamp: str) -> float:
    return wire.seconds(datetime.fromisoformat(timestamp)) if timestamp else 0.0


def reference(kind: Kind, owner: Meta) -> Json:
    return kind.typed(name=owner.name, uid=owner.uid, controller=True, blockOwnerDeletion=True)


def child(kind: Kind, name: str, owner_kind: Kind, owner: Meta, **metadata: Any) -> Json:
    """The start of an object that `owner` controls."""
    metadata |= {"name": name, "namespace": owner.namespace}
    metadata["ownerReferences"] = [reference(owner_kind, owner)]
    return kind.typed(metadata=metadata)


def keep(kind: Kind, existing: Child | None, wanted: Json) -> list[Write]:
    """Create an object, or patch the fields that `wanted` names. None there means unset."""
    section = "data" if kind == kinds.CONFIG_MAP else "spec"
    if existing is None:
        return [Create(kind, wanted | {section: present(**wanted[section])})]
    actual: Json = existing.data
    if section == "spec":
        # The API server leaves out a false flag and an empty list, and adds fields of its own.
        stated = wanted["spec"]
        actual = {k: existing.spec.get(k, None if stated[k] else stated[k]) for k in stated}
    patch = difference(actual, wanted[section])
    return [Patch(kind, existing.metadata, {section: patch})] if patch else []


def remove(kind: Kind, objects: Iterable[Child | Pod]) -> list[Write]:
    return [Delete(kind, o.metadata) for o in objects if o.metadata.deletion_timestamp is None]


def headless(selector: Mapping[str, str], publish_not_ready: bool) -> Json:
    """The spec of the Service that gives each pod of a job its DNS name."""
    return {
        "clusterIP": "None",
        "selector": selector,
        "publishNotReadyAddresses": publish_not_ready,
    }


def draft(role: Role, labels: Mapping[str, str], annotations: Mapping[str, str]) -> Json:
    """A private copy of a role's template, with these labels and annotations forced."""
    template: Json = msgspec.json.decode(msgspec.json.encode(role.template))
    meta = template.get("metadata", {})
    metadata = present(
        labels={**meta.get("labels", {}), **labels},
        annotations={**meta.get("annotations", {}), **annotations},
        finalizers=meta.get("finalizers"),
    )
    return {"metadata": metadata, "spec": template["spec"]}


def create_pod(name: str, template: Json, owner_kind: Kind, owner: Meta) -> Create:
    pod = child(kinds.POD, name, owner_kind, owner, **template["metadata"])
    return Create(kinds.POD, pod | {"spec": template["spec"]})


def append(holders: Iterable[Json], field: str, *items: object) -> None:
    for holder in holders:
        holder[field] = [*holder.get(field, ()), *items]


def set_env(containers: Iterable[Json], variables: Mapping[str, object]) -> None:
    append(containers, "env", *({"name": k, "value": str(v)} for k, v in variables.items()))


def mount(spec: Json, containers: Iterable[Json], volume: Json, path: str, **options: str) -> None:
    append([spec], "volumes", volume)
    append(containers, "volumeMounts", {"name": volume["name"], "mountPath": path, **options})


def ssh_volume(name: str, secret: str, path: str, files: Iterable[tuple[str, str]]) -> Json:
    # The files belong to root. ssh refuses a key of its own user that others can read, while
    # any other user could not read a key of mode 0600 at all.
    mode = 0o600 if path == "/root/.ssh" else 0o644
    items = [{"key": key, "path": file} for key, file in files]
    return {"name": name, "secret": {"secretName": secret, "items": items, "defaultMode": mode}}


def passed_down(annotations: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The labels and annotations that go from a job to its pods, or a pod to its group."""
    labels = {key: annotations[key] for key in _PASSED_DOWN if key in annotations}
    budgets = [key for key in _BUDGETS if key in annotations]
    others = ("volcano.sh/revocable-zone", *budgets[:1])
    return labels, labels | {key: annotations[key] for key in others if key in annotations}


def run_options(workload: Meta) -> dict[str, str]:
    """A workload's run time and the like, as annotations for a group that stands for it."""
    given = workload.labels | workload.annotations
    return {key: given[key] for key in runs.OPTION_KEYS if key in given}


def quota_usage(pod: PodSpec) -> dict[str, int]:
    """A pod's cost in the terms of a ResourceQuota."""
    usage = {"pods": 1, "count/pods": 1}
    for name, units in pod.total("requests").items():
        usage[name] = usage[f"requests.{name}"] = units
    for name, units in pod.total("limits").items():
        if not is_extended(name) and not name.startswith("hugepages-"):
            usage[f"limits.{name}"] = units
    return usage


def spelled(amounts: Mapping[str, int]) -> dict[str, str]:
    return {
        name: quantity.spell(name.removeprefix("requests.").removeprefix("limits."), units)
        for name, units in sorted(amounts.items())
    }


def gang_resources(
    roles: Sequence[Role], minimum: int, cost: Callable[[PodSpec], Mapping[str, int]], view: View
) -> dict[str, str]:
    """The cost of the `minimum` pods that matter most. A missing priority class counts as 0."""

    def priority(role: Role) -> int:
        found = view.get(kinds.PRIORITY_CLASS, role.pod.priority_class_name, PriorityClass)
        return found.value if found else 0

    ranked = sorted(roles, key=priority, reverse=True)
    shares = [(role, role.replicas) for role in ranked]
    if minimum >= sum(role.minimum for role in roles):
        shares = [(role, role.minimum) for role in ranked]
        shares += [(role, role.replicas - role.minimum) for role in ranked]
    total: dict[str, int] = {}
    for role, most in shares:
        count = min(most, minimum)
        quantity.add(total, cost(role.pod), count)
        minimum -= count
    return spelled(total)
