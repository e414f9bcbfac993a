"""Groups for the pods of plain workloads: one for each owner, or for each pod with none.

The pods of operators' workloads get none, as the scheduler derives better groups for those.
"""

from functools import partial
from typing import Any

from msgspec.structs import replace

from gangline.controllers import parts
from gangline.controllers.cache import View
from gangline.controllers.writes import Confirm, Create, Outcome, Patch, Write
from gangline.formats import keys, kinds
from gangline.formats.controlled import Group, LonePod, Pod, Queue, Workload, workload_group
from gangline.formats.sources import Source
from gangline.formats.templates import whole_number
from gangline.formats.volcano import namespaces_of
from gangline.formats.wire import Meta, Owner, resources
from gangline.formats.workloads.table import table_for
from gangline.model.api import Json, Kind
from gangline.model.groups import admits
from gangline.model.policy import DEFAULT_QUEUE, WorkloadKinds

_SCALED = (kinds.REPLICA_SET, kinds.STATEFUL_SET)
OWNER_KINDS = (*_SCALED, kinds.DAEMON_SET, kinds.BATCH_JOB)
_DESIRED_REPLICAS = "deployment.kubernetes.io/desired-replicas"
_FOLLOWED = ("minMember", "minResources", "queue", "priorityClassName", "networkTopology")


def _kind_of(owner: Owner | None) -> Kind | None:
    identity = (owner.api_version, owner.kind) if owner else None
    return next((kind for kind in OWNER_KINDS if (kind.api_version, kind.name) == identity), None)


def _is_plain(pod: Meta, workloads: WorkloadKinds) -> bool:
    table = table_for(workloads)
    found = table.owner(pod)
    return not (
        table.named_group(pod) or (found and (found[0].gangs or found[0].kind == kinds.WORKFLOW))
    )


def holding_lone_pods(sources: list[Source], workloads: WorkloadKinds) -> list[Source]:
    """The scheduler would bind a pod as a gang of one before its group could be made."""

    def read(source: Source, decoded: Any) -> Any:
        pod = source.read(decoded)
        lone = pod.ours and not (pod.group or pod.node) and _is_plain(decoded.metadata, workloads)
        return replace(pod, gates=(*pod.gates, "gangline.io/podgroup")) if lone else pod

    return [replace(s, read=partial(read, s)) if s.kind == kinds.POD else s for s in sources]


def reconcile(pod: Pod, view: View, _: float) -> Outcome:
    if not isinstance(pod, LonePod) or pod.ended or pod.terminating:
        return Outcome()
    if pod.spec.node_name:  # it stays as it was bound, so a group would stay empty
        return Outcome()
    meta, owner, name = pod.metadata, pod.metadata.controller, pod.own_group
    if not (pod.grouped or _is_plain(meta, view.settings.workloads)):
        return Outcome()
    writes: list[Write] = []
    group, kind = view.get(kinds.VOLCANO_GROUP, f"{meta.namespace}/{name}", Group), _kind_of(owner)
    # A StatefulSet keeps its UID, and so its group, when its template changes.
    if group is None or (kind == kinds.STATEFUL_SET and not pod.grouped):
        workload = None
        if owner and kind:
            workload = view.get(kind, f"{meta.namespace}/{owner.name}", Workload)
            if workload is None:
                # Without the owner's annotations, a gang would get a minimum of one.
                writes.append(Confirm(kind, meta.namespace, owner.name))
            elif kind in _SCALED and workload.spec.replicas == 0:
                return Outcome()
        wanted = _group(name, pod, workload, view)
        if group is None:
            writes.append(Create(kinds.VOLCANO_GROUP, wanted))
        else:
            writes += _following(group, wanted["spec"])
    if not pod.grouped:
        writes.append(
            Patch(kinds.POD, meta, {"metadata": {"annotations": {keys.GROUP_NAME: name}}})
        )
    return Outcome(writes)


def _following(group: Group, spec: Json) -> list[Write]:
    """This patches the fields that come from the template, if any differs."""
    patch = {name: spec.get(name) for name in _FOLLOWED if spec.get(name) != group.spec.get(name)}
    if "queue" not in spec and group.queue == DEFAULT_QUEUE:  # the CRD fills that name in
        patch.pop("queue", None)
    for name, value in patch.items():
        if isinstance(value, dict):
            patch[name] = dict.fromkeys(group.spec.get(name) or ()) | value
    return [Patch(kinds.VOLCANO_GROUP, group.metadata, {"spec": patch})] if patch else []


def _minimum(workload: Workload | None) -> int:
    """A rolling update splits a Deployment's replicas over ReplicaSets, and each has a group."""
    if workload is None:
        return 1
    annotations = workload.metadata.annotations
    minimum = whole_number(annotations.get(keys.GROUP_SIZE, "")) or 1
    in_all = whole_number(annotations.get(_DESIRED_REPLICAS, "")) or 0
    replicas = workload.spec.replicas if isinstance(workload, Workload) else None  # or a Job
    return min(minimum, replicas) if replicas and replicas < in_all else minimum


def _queue(pod: Meta, workload: Workload | None, view: View) -> str | None:
    owner = workload.metadata if workload else Meta()
    if named := pod.annotations.get(keys.QUEUE_NAME) or owner.annotations.get(keys.QUEUE_NAME):
        return named
    for name in (meta.labels.get(key) for meta in (owner, pod) for key in keys.QUEUE_HINTS):
        queue = view.get(kinds.QUEUE, name, Queue) if name else None
        if queue and admits(namespaces_of(queue.metadata), pod.namespace):
            return name
    return None


def _group(name: str, pod: LonePod, workload: Workload | None, view: View) -> Json:
    meta, owner, minimum = pod.metadata, pod.metadata.controller, _minimum(workload)
    of_owner = workload.metadata.annotations if workload else {}
    usage = {key: units * minimum for key, units in parts.quota_usage(pod.spec.pod).items()}
    spec = parts.present(
        minMember=minimum,
        minResources=parts.spelled(usage),
        queue=_queue(meta, workload, view),
        priorityClassName=pod.spec.priority_class_name or None,
        networkTopology=_topology(of_owner | meta.annotations),
    )
    labels, annotations = parts.passed_down(meta.labels | meta.annotations)
    inherited = {key: text for key, text in of_owner.items() if key.startswith("volcano.sh/")}
    inherited |= parts.run_options(workload.metadata) if workload else {}
    owner_kind, owner_meta = kinds.POD, meta
    if owner:
        owner_kind = Kind(owner.kind, owner.api_version, "")
        owner_meta = Meta(owner.name, meta.namespace, owner.uid)
    metadata = {"labels": labels, "annotations": inherited | annotations}
    body = parts.child(kinds.VOLCANO_GROUP, name, owner_kind, owner_meta, **metadata)
    # Blocking takes a permission on the owner's kind, and that may be any kind at all.
    del body["metadata"]["ownerReferences"][0]["blockOwnerDeletion"]
    return body | {"spec": spec}


def _topology(annotations: dict[str, str]) -> Json | None:
    mode = annotations.get(keys.TOPOLOGY_MODE)
    tier = annotations.get(keys.TOPOLOGY_TIER) or None
    if mode is None and tier is None:
        return None
    number = whole_number(tier or "")
    limit = {"highestTierName": tier} if number is None else {"highestTierAllowed": number}
    return parts.present(mode="soft" if (mode or "").lower() == "soft" else "hard", **limit)


def follow_scale(group: Group, view: View, _: float) -> Outcome:
    """A workload scaled to zero, such as an old ReplicaSet of a Deployment, gives up its group."""
    meta, owner = group.metadata, group.metadata.controller
    if owner and meta.name == workload_group(owner) and (kind := _kind_of(owner)) in _SCALED:
        workload = view.get(kind, f"{meta.namespace}/{owner.name}", Workload)
        if workload and workload.spec.replicas == 0:
            return Outcome(parts.remove(kinds.VOLCANO_GROUP, [group]))
        if (
            workload
            and {keys.GROUP_SIZE, _DESIRED_REPLICAS} <= workload.metadata.annotations.keys()
        ):
            return Outcome(_resized(group, _minimum(workload)))
    return Outcome()


def _resized(group: Group, minimum: int) -> list[Write]:
    old = group.spec.get("minMember") or 1
    if old == minimum:
        return []
    amounts = resources(group.spec.get("minResources") or {}, "spec.minResources")
    scaled = parts.spelled({name: units * minimum // old for name, units in amounts.items()})
    spec = {"minMember": minimum, "minResources": scaled}
    return [Patch(kinds.VOLCANO_GROUP, group.metadata, {"spec": spec}, guarded=True)]
