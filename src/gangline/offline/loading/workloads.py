"""The pods that Kubernetes' own controllers would add for a workload."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count, islice
from typing import Annotated, Literal

import msgspec

from gangline.formats.documents import MAX_BYTES, Document
from gangline.formats.kinds import (
    BATCH_JOB,
    DEPLOYMENT,
    NATIVE_GROUP,
    POD,
    REPLICA_SET,
    STATEFUL_SET,
    VOLUME_CLAIM,
)
from gangline.formats.wire import Condition, LabelSelector, Meta, Object, PhaseStatus, Wire, seconds
from gangline.model.api import Json, Kind
from gangline.offline.loading.identity import (
    Key,
    changed,
    child,
    from_template,
    merged,
    owned_by,
    uid,
)
from gangline.offline.loading.pod_defaults import ClaimTemplate, Pod

MAX_PODS = 200_000

_HASH = "pod-template-hash"
_INDEX = "batch.kubernetes.io/job-completion-index"
_JOB_CONTROLLER = "kubernetes.io/job-controller"
_JOB_ENDS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")
_INDEX_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Ordinals(Wire):
    start: _Count = 0


class _Spec(Wire):
    """The four kinds' specs in one: no field means different things in two of them."""

    template: Pod
    selector: LabelSelector = LabelSelector()
    replicas: _Count = 1
    paused: bool = False
    service_name: str = ""
    ordinals: _Ordinals = _Ordinals()
    volume_claim_templates: tuple[ClaimTemplate, ...] = ()
    parallelism: _Count = 1
    completions: _Count | None = None
    completion_mode: Literal["NonIndexed", "Indexed"] = "NonIndexed"
    suspend: bool = False
    manual_selector: bool = False
    managed_by: str = _JOB_CONTROLLER
    scheduling: Json | None = None


class _Status(Wire):
    conditions: tuple[Condition, ...] = ()
    succeeded: _Count = 0
    completed_indexes: str = ""
    failed_indexes: str = ""


class _Workload(Object):
    spec: _Spec
    status: _Status = _Status()


class _Member(Object):
    status: PhaseStatus = PhaseStatus()

    @property
    def active(self) -> bool:
        return not (
            self.metadata.deletion_timestamp or self.status.phase in ("Succeeded", "Failed")
        )


# How many pods are missing, and those pods with their claims, not made until asked for.
_Missing = tuple[int, Iterator[Document]]
_NOTHING: _Missing = (0, iter(()))


def missing(objects: Mapping[Key, Document]) -> Iterator[Document]:
    """Pods and claims that the workloads lack. Add each to `objects` before taking the next."""
    controllers = _Controllers(objects)
    # StatefulSets go first, since their pods' names are not ours to choose.
    table: dict[Kind, Callable[[Document, _Workload], _Missing]] = {
        STATEFUL_SET: controllers.stateful_set,
        BATCH_JOB: controllers.job,
        DEPLOYMENT: controllers.deployment,
        REPLICA_SET: controllers.replica_set,
    }
    total, size, batches = 0, 0, []
    for kind, controller in table.items():
        for document in [objects[key] for key in objects if key[0] is kind]:
            if document.stored:  # a snapshot has its pods, and too little of its template
                continue
            workload = document.read(_Workload)
            if not workload.spec.template.spec.containers:
                raise document.error("spec.template.spec.containers", "is required")
            if workload.metadata.deletion_timestamp:
                continue
            pods, batch = controller(document, workload)
            total += pods
            size += pods * len(msgspec.json.encode(document.body["spec"]))
            if total > MAX_PODS or size > MAX_BYTES:
                field = "spec.parallelism" if kind is BATCH_JOB else "spec.replicas"
                limit = f"{MAX_PODS:,} pods" if total > MAX_PODS else f"{MAX_BYTES >> 30} GiB"
                problem = f"workloads expand to {total:,} pods, more than the limit of {limit}"
                raise document.error(field, problem)
            batches.append(batch)
    for batch in batches:
        yield from batch


class _Controllers:
    """Owners are matched by name: a manifest laid over a dump does not know its own UID."""

    def __init__(self, objects: Mapping[Key, Document]) -> None:
        self._objects = objects
        self._owned: dict[tuple[str, str, str, str], list[_Member]] = defaultdict(list)
        self._groups: dict[tuple[str, str], str] = {}  # by the namespace and name of their Job
        for (kind, namespace, name), document in objects.items():
            if kind is NATIVE_GROUP:
                owner = document.read(Object).metadata.controller
                if owner and owner.kind == BATCH_JOB.name:
                    self._groups[namespace, owner.name] = name
            elif kind is POD or kind is REPLICA_SET:
                member = document.read(_Member)
                if owner := member.metadata.controller:
                    self._owned[owner.api_version, owner.kind, namespace, owner.name].append(member)
        # `kubectl get deployments,pods` leaves out the ReplicaSets, but their names tell.
        for (version, kind_name, namespace, name), pods in list(self._owned.items()):
            if kind_name == REPLICA_SET.name and (REPLICA_SET, namespace, name) not in objects:
                first = pods[0].metadata
                if first.controller and (revision := first.labels.get(_HASH)):
                    meta = msgspec.structs.replace(first, name=name, uid=first.controller.uid)
                    parent = name.removesuffix(f"-{revision}")
                    self._owned[version, DEPLOYMENT.name, namespace, parent].append(_Member(meta))

    def _members(self, kind: Kind, meta: Meta) -> list[_Member]:
        return self._owned.get((kind.api_version, kind.name, meta.namespace, meta.name), [])

    def _active(self, kind: Kind, meta: Meta) -> int:
        return sum(pod.active for pod in self._members(kind, meta))

    def deployment(self, document: Document, workload: _Workload) -> _Missing:
        meta = workload.metadata
        sets = [each.metadata for each in self._members(DEPLOYMENT, meta)]
        if sets:
            current = max(sets, key=lambda each: (seconds(each.creation_timestamp), each.name))
        elif workload.spec.paused:
            return _NOTHING
        else:
            name = f"{meta.name}-{_revision(document)}"
            current = Meta(name=name, uid=uid((REPLICA_SET, meta.namespace, name)))
        pods = workload.spec.replicas - sum(self._active(REPLICA_SET, each) for each in sets)
        labels = {_HASH: current.labels.get(_HASH) or _revision(document)}
        return self._alike(document, pods, labels, owned_by(REPLICA_SET, current.name, current.uid))

    def replica_set(self, document: Document, workload: _Workload) -> _Missing:
        meta, owner = workload.metadata, workload.metadata.controller
        parent = (DEPLOYMENT, meta.namespace, owner.name if owner else "")
        if owner and owner.kind == DEPLOYMENT.name and parent in self._objects:
            return _NOTHING
        pods = workload.spec.replicas - self._active(REPLICA_SET, meta)
        return self._alike(document, pods, {}, owned_by(REPLICA_SET, meta.name, meta.uid))

    def stateful_set(self, document: Document, workload: _Workload) -> _Missing:
        meta, spec = workload.metadata, workload.spec
        for i, template in enumerate(spec.volume_claim_templates):
            if not template.metadata.name:
                raise document.error(f"spec.volumeClaimTemplates[{i}].metadata.name", "is required")
        ordinals = range(spec.ordinals.start, spec.ordinals.start + spec.replicas)
        present = len(self._members(STATEFUL_SET, meta))
        return max(spec.replicas - present, 0), self._ordered(document, workload, ordinals)

    def _ordered(
        self, document: Document, workload: _Workload, ordinals: range
    ) -> Iterator[Document]:
        meta, spec = workload.metadata, workload.spec
        owner = owned_by(STATEFUL_SET, meta.name, meta.uid)
        revision = f"{meta.name}-{_revision(document)}"
        templates = document.body["spec"].get("volumeClaimTemplates", ())
        for ordinal in ordinals:
            name = f"{meta.name}-{ordinal}"
            if (POD, meta.namespace, name) in self._objects:
                continue
            volumes = {}
            for template in templates:
                volume = template["metadata"]["name"]
                claim = f"{volume}-{name}"
                volumes[volume] = {"name": volume, "persistentVolumeClaim": {"claimName": claim}}
                if (VOLUME_CLAIM, meta.namespace, claim) not in self._objects:
                    claim_meta = from_template(template, claim, spec.selector.match_labels)
                    yield child(document, VOLUME_CLAIM, claim_meta, template.get("spec", {}))
            labels = {
                "statefulset.kubernetes.io/pod-name": name,
                "apps.kubernetes.io/pod-index": str(ordinal),
                "controller-revision-hash": revision,
            }
            pod = _pod(document, name, labels, owner, hostname=name, subdomain=spec.service_name)
            if volumes:
                own = pod.body["spec"].get("volumes", ())
                kept = (volume for volume in own if volume.get("name") not in volumes)
                pod.body["spec"]["volumes"] = [*volumes.values(), *kept]
            yield pod

    def job(self, document: Document, workload: _Workload) -> _Missing:
        meta, spec, status = workload.metadata, workload.spec, workload.status
        ended = any(each.type in _JOB_ENDS and each.status == "True" for each in status.conditions)
        if ended or spec.suspend or spec.managed_by != _JOB_CONTROLLER:
            return _NOTHING
        members = self._members(BATCH_JOB, meta)
        succeeded = max(status.succeeded, sum(pod.status.phase == "Succeeded" for pod in members))
        if spec.completions is not None:
            wanted = min(spec.parallelism, spec.completions - succeeded)
        else:
            wanted = 0 if succeeded else spec.parallelism
        pods = max(wanted - self._active(BATCH_JOB, meta), 0)
        labels = {
            prefix + key: value
            for prefix in ("", "batch.kubernetes.io/")
            for key, value in (("job-name", meta.name), ("controller-uid", meta.uid))
            if not spec.manual_selector
        }
        owner = owned_by(BATCH_JOB, meta.name, meta.uid)
        groups = []
        if (
            spec.scheduling is not None
            and "schedulingGroup" not in document.body["spec"]["template"]["spec"]
        ):
            if not (name := self._groups.get((meta.namespace, meta.name))):
                name = next(self._free_group_names(meta))
                groups = [
                    child(
                        document, NATIVE_GROUP, {"name": name} | owner, _group_spec(document, spec)
                    )
                ]
            joined = {"template": {"spec": {"schedulingGroup": {"podGroupName": name}}}}
            document = changed(document, spec=merged(document.body["spec"], joined))
        if spec.completion_mode != "Indexed":
            return pods, chain(groups, self._alike(document, pods, labels, owner)[1])
        indexes = islice(_open_indexes(document, workload, members), pods)
        return pods, chain(groups, (self._indexed(document, i, labels, owner) for i in indexes))

    def _free_group_names(self, job: Meta) -> Iterator[str]:
        names = chain([job.name], (f"{job.name}-group-{i}" for i in count()))
        return (name for name in names if (NATIVE_GROUP, job.namespace, name) not in self._objects)

    def _indexed(self, job: Document, index: int, labels: dict[str, str], owner: Json) -> Document:
        meta = job.body["metadata"]
        name = host = f"{meta['name']}-{index}"
        if (POD, meta["namespace"], name) in self._objects:
            name = next(self._free_names(meta["namespace"], name))
        pod = _pod(job, name, labels | {_INDEX: str(index)}, owner, hostname=host)
        pod_meta = pod.body["metadata"]
        pod_meta["annotations"] = pod_meta["annotations"] | {_INDEX: str(index)}
        return pod

    def _alike(self, parent: Document, pods: int, labels: dict[str, str], owner: Json) -> _Missing:
        meta, pods = parent.body["metadata"], max(pods, 0)
        names = islice(self._free_names(meta["namespace"], meta["name"]), pods)
        return pods, (_pod(parent, name, labels, owner) for name in names)

    def _free_names(self, namespace: str, prefix: str) -> Iterator[str]:
        names = (f"{prefix}-{i}" for i in count())
        return (name for name in names if (POD, namespace, name) not in self._objects)


def _pod(parent: Document, name: str, labels: dict[str, str], owner: Json, **spec: str) -> Document:
    template = parent.body["spec"]["template"]
    return child(
        parent, POD, from_template(template, name, labels) | owner, template["spec"] | spec
    )


def _group_spec(job: Document, spec: _Spec) -> Json:
    """The Job controller copies `spec.scheduling` into a PodGroup, and fills in its minimum."""
    copied: Json = {"schedulingPolicy": {"basic": {}}} | (spec.scheduling or {})
    match copied["schedulingPolicy"]:
        case {"gang": {"minCount": int() as minimum}} if minimum > spec.parallelism:
            field = "spec.scheduling.schedulingPolicy.gang.minCount"
            raise job.error(field, f"{minimum} is more than the parallelism of {spec.parallelism}")
        case {"gang": dict() as gang} as policy:
            gang = {"minCount": max(spec.parallelism, 1)} | gang
            return copied | {"schedulingPolicy": {**policy, "gang": gang}}
    return copied


def _revision(document: Document) -> str:
    template = msgspec.json.encode(document.body["spec"]["template"], order="sorted")
    return hashlib.sha256(template).hexdigest()[:10]


def _open_indexes(document: Document, job: _Workload, members: list[_Member]) -> Iterator[int]:
    """An Indexed Job's indexes that are neither done nor being worked on, lowest first."""
    completions = job.spec.completions
    if completions is None:
        if "parallelism" in document.body["spec"]:
            raise document.error("spec.completions", "is required when completionMode is Indexed")
        completions = 1
    taken = [
        *_ranges(document, "status.completedIndexes", job.status.completed_indexes),
        *_ranges(document, "status.failedIndexes", job.status.failed_indexes),
    ]
    for pod in members:
        index = _INDEX_RANGE.fullmatch(pod.metadata.annotations.get(_INDEX, ""))
        if index and (pod.active or pod.status.phase == "Succeeded"):
            taken.append((int(index[1]), int(index[1])))
    start = 0
    for first, last in [*sorted(taken), (completions, completions)]:
        yield from range(start, min(first, completions))
        start = max(start, last + 1)


def _ranges(document: Document, field: str, text: str) -> Iterator[tuple[int, int]]:
    if text:
        for part in text.split(","):
            found = _INDEX_RANGE.fullmatch(part)
            if not found or int(found[2] or found[1]) < int(found[1]):
                raise document.error(field, f"{part[:80]!r} is not an index or a range such as 3-5")
            yield int(found[1]), int(found[2] or found[1])
