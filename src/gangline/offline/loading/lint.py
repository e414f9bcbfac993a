"""Notes on input that reads well, but probably does not say what its author meant."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from gangline.formats import keys, kinds, unhonoured
from gangline.formats.documents import Document
from gangline.formats.wire import Object
from gangline.manifests import crds
from gangline.manifests.schema import ANYTHING, LABEL_SELECTOR, list_of, record
from gangline.model.api import Json, Kind
from gangline.model.wording import count
from gangline.offline.loading.load import Loaded
from gangline.scheduler.workloads.fragile import at_risk

_NOTED_FIELDS = 20
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def _fields(names: str = "", **known: Json) -> Json:
    return record(**dict.fromkeys(names.split(), ANYTHING), **known)


_RESOURCES = _fields("requests limits claims")
_CONTAINERS = list_of(
    _fields(
        """args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports
        readinessProbe resizePolicy restartPolicy restartPolicyRules securityContext startupProbe
        stdin stdinOnce terminationMessagePath terminationMessagePolicy tty volumeDevices
        volumeMounts workingDir""",
        resources=_RESOURCES,
    )
)
_NODE_TERM = _fields("matchExpressions matchFields")
_NODE_AFFINITY = {
    _REQUIRED: _fields(nodeSelectorTerms=list_of(_NODE_TERM)),
    _PREFERRED: list_of(_fields("weight", preference=_NODE_TERM)),
}
_POD_TERM = _fields(
    "topologyKey namespaces matchLabelKeys mismatchLabelKeys",
    labelSelector=LABEL_SELECTOR,
    namespaceSelector=LABEL_SELECTOR,
)
_POD_AFFINITY = {
    _REQUIRED: list_of(_POD_TERM),
    _PREFERRED: list_of(_fields("weight", podAffinityTerm=_POD_TERM)),
}
_SPREAD = _fields(
    """topologyKey maxSkew whenUnsatisfiable matchLabelKeys minDomains nodeAffinityPolicy
    nodeTaintsPolicy""",
    labelSelector=LABEL_SELECTOR,
)
# In depth only where the scheduler reads it.
_POD_SPEC = _fields(
    """activeDeadlineSeconds automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks
    ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname hostnameOverride
    imagePullSecrets nodeName nodeSelector os overhead preemptionPolicy priority priorityClassName
    readinessGates resourceClaims restartPolicy runtimeClassName schedulerName schedulingGates
    schedulingGroup securityContext serviceAccount serviceAccountName setHostnameAsFQDN
    shareProcessNamespace subdomain terminationGracePeriodSeconds volumes workloadRef
    evictionResponders""",
    containers=_CONTAINERS,
    initContainers=_CONTAINERS,
    resources=_RESOURCES,
    tolerations=list_of(_fields("key operator value effect tolerationSeconds")),
    topologySpreadConstraints=list_of(_SPREAD),
    affinity=record(
        nodeAffinity=record(**_NODE_AFFINITY),
        podAffinity=record(**_POD_AFFINITY),
        podAntiAffinity=record(**_POD_AFFINITY),
    ),
)


def doubts(loaded: Loaded) -> Iterator[str]:
    documents = loaded.documents
    if not documents:
        yield "the input holds no objects"
    yield from _unknown_fields(documents)
    yield from _unhonoured(documents)
    yield from _unaligned(loaded)
    ledger = loaded.engine.ledger
    jobs = ledger.jobs.values()
    idle = [j.name for j in jobs if j.group and not j.pods and j.key not in ledger.foreign]
    if idle:
        yield f"no pod in the input belongs to {count(len(idle), 'PodGroup')}, such as {min(idle)}"
    for job in jobs:
        group = job.group if any(info.waiting for info in job.pods.values()) else None
        if group and (warning := loaded.engine.tree.unmet_preference(group)):
            yield f"{job.name}: {warning}"
    # Of a dump, only the jobs that are about to start: the rest are not this reader's.
    starting = (job for job in jobs if job.waiting_count)
    risks = (at_risk(job, loaded.engine, loaded.resolver.workloads) for job in starting)
    for risk in list(dict.fromkeys(filter(None, risks)))[:_NOTED_FIELDS]:
        yield f"{risk.subject.key}: {risk.warning}"
    if daemons := documents.get(kinds.DAEMON_SET):
        metas = (pod.read(Object).metadata for pod in documents.get(kinds.POD, ()))
        owners = {f"{meta.namespace}/{meta.controller.name}" for meta in metas if meta.controller}
        if absent := {each.read(Object).metadata.key for each in daemons} - owners:
            sets = count(len(absent), "DaemonSet")
            yield f"no room is counted for the pods of {sets}, such as {min(absent)}"
    for document in documents.get(kinds.CONFIG_MAP, ()):
        if isinstance(data := document.body.get("data"), dict) and "volcano-scheduler.conf" in data:
            yield f"{document.title} takes effect only when given as --scheduler-conf"


def _unhonoured(documents: Mapping[Kind | None, list[Document]]) -> Iterator[str]:
    """Each annotation is noted once, with the first object that has it."""
    first: dict[str, Document] = {}
    for kind in (kinds.QUEUE, kinds.VOLCANO_JOB, kinds.VOLCANO_GROUP, kinds.POD):
        for document in documents.get(kind, ()):
            for warning in unhonoured.warnings(document.body):
                first.setdefault(warning, document)
    return (f"{document.title}: {warning}" for warning, document in first.items())


def _unaligned(loaded: Loaded) -> Iterator[str]:
    ledger, first = loaded.engine.ledger, dict[str, str]()
    for info in ledger.pods.values():
        if (ask := info.pod.shape.numa) and ask.policy and info.waiting:
            if ledger.policy.numa_weight is None:
                first.setdefault("the configuration does not list numa-aware", info.pod.key)
            elif not (ask.cpus or ask.init_cpus):
                first.setdefault("the pod is not Guaranteed with whole CPUs", info.pod.key)
    for why, pod in first.items():
        yield f"Pod {pod}: annotation {keys.NUMA_POLICY} is ignored: {why}"


def _unknown_fields(documents: Mapping[Kind | None, list[Document]]) -> Iterator[str]:
    """kubectl would refuse these. Here they are only noted, since a later release may add any."""
    specs = {
        crd["metadata"]["name"]: crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        for crd in crds()
    }
    specs[str(kinds.POD)] = record(spec=_POD_SPEC)
    noted: set[tuple[Kind | None, str]] = set()
    for kind, some in documents.items():
        if kind is kinds.MPI_JOB_V1:  # it shares its name with the kind that we have a schema for
            continue
        if not (schema := specs.get(str(kind), {}).get("properties", {}).get("spec")):
            continue
        for document in some:
            spec = document.body.get("spec")
            if document.stored or not isinstance(spec, dict) or "nodeName" in spec:
                continue
            for path, name, known in _strangers(spec, schema, "spec"):
                if (kind, name) not in noted and len(noted) < _NOTED_FIELDS:
                    noted.add((kind, name))
                    name = name[:80]
                    hint = "".join(f" (is it {n}?)" for n in get_close_matches(name, known, 1, 0.8))
                    yield str(document.error(f"{path}.{name}", f"unknown field, ignored{hint}"))


def _strangers(value: Any, schema: Json, path: str) -> Iterator[tuple[str, str, Json]]:
    if isinstance(value, list) and "items" in schema:
        for i, item in enumerate(value):
            yield from _strangers(item, schema["items"], f"{path}[{i}]")
    elif isinstance(value, dict) and (known := schema.get("properties")):
        for name, item in value.items():
            if name not in known:
                yield path, name, known
            elif known[name] is not ANYTHING:
                yield from _strangers(item, known[name], f"{path}.{name}")
