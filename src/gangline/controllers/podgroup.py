"""Groups for the pods of plain workloads: one for each owner, or for each pod with none."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from gangline.controllers import parts
from gangline.controllers.cache import View
from gangline.controllers.writes import Confirm, Create, Outcome, Patch, Write
from gangline.formats import keys, kinds
from gangline.formats.controlled import Group, LonePod, Pod, Workload, workload_group
from gangline.formats.sources import Source
from gangline.formats.templates import whole_number
from gangline.formats.wire import Meta, Owner
from gangline.model.api import Json, Kind

_SCALED = (kinds.REPLICA_SET, kinds.STATEFUL_SET)
OWNER_KINDS = (*_SCALED, kinds.DAEMON_SET, kinds.BATCH_JOB)


def _kind_of(owner: Owner | None) -> Kind | None:
    identity = (owner.api_version, owner.kind) if owner else None
    return next((kind for kind in OWNER_KINDS if (kind.api_version, kind.name) == identity), None)


def holding_lone_pods(sources: list[Source]) -> list[Source]:
    """The scheduler would bind a pod as a gang of one before its group could be made."""

    def read(source: Source, decoded: Any) -> Any:
        pod = source.read(decoded)
        lone = pod.ours and not (pod.group or pod.node)
        return replace(pod, gates=(*pod.gates, "gangline.io/podgroup")) if lone else pod

    return [replace(s, read=partial(read, s)) if s.kind == kinds.POD else s for s in sources]


def reconcile(pod: Pod, view: View, _: float) -> Outcome:
    if not isinstance(pod, LonePod) or pod.ended or pod.terminating:
        return Outcome()
    if pod.spec.node_name:  # it stays as it was bound, so a group would stay empty
        return Outcome()
    meta, owner, name = pod.metadata, pod.metadata.controller, pod.own_group
    writes: list[Write] = []
    if view.get(kinds.VOLCANO_GROUP, f"{meta.namespace}/{name}", Group) is None:
        workload = None
        if owner and (kind := _kind_of(owner)):
            workload = view.get(kind, f"{meta.namespace}/{owner.name}", Workload)
            if workload is None:
                # Without the owner's annotations, a gang would get a minimum of one.
                writes.append(Confirm(kind, meta.namespace, owner.name))
            elif kind in _SCALED and workload.spec.replicas == 0:
                return Outcome()
        inherited = workload.metadata.annotations if workload else {}
        writes.append(Create(kinds.VOLCANO_GROUP, _group(name, pod, inherited)))
    if not pod.grouped:
        writes.append(
            Patch(kinds.POD, meta, {"metadata": {"annotations": {keys.GROUP_NAME: name}}})
        )
    return Outcome(writes)


def _group(name: str, pod: LonePod, of_owner: dict[str, str]) -> Json:
    meta, owner = pod.metadata, pod.metadata.controller
    minimum = whole_number(of_owner.get("scheduling.volcano.sh/group-min-member", "")) or 1
    usage = {key: units * minimum for key, units in parts.quota_usage(pod.spec.pod).items()}
    spec = parts.present(
        minMember=minimum,
        minResources=parts.spelled(usage),
        queue=meta.annotations.get(keys.QUEUE_NAME) or None,
        priorityClassName=pod.spec.priority_class_name or None,
        networkTopology=_topology(meta.annotations),
    )
    labels, annotations = parts.passed_down(meta.labels | meta.annotations)
    inherited = {key: text for key, text in of_owner.items() if key.startswith("volcano.sh/")}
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


def drop_idle_group(group: Group, view: View, _: float) -> Outcome:
    """A workload scaled to zero, such as an old ReplicaSet of a Deployment, gives up its group."""
    meta, owner = group.metadata, group.metadata.controller
    if owner and meta.name == workload_group(owner) and (kind := _kind_of(owner)) in _SCALED:
        workload = view.get(kind, f"{meta.namespace}/{owner.name}", Workload)
        if workload and workload.spec.replicas == 0:
            return Outcome(parts.remove(kinds.VOLCANO_GROUP, [group]))
    return Outcome()
