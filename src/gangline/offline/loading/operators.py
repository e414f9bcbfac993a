"""The pods that operators would create for their workloads, made from the table of kinds.

A plan shows where the whole gang ends up, so it has the pods that only come once others run.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from gangline.formats import keys, kinds
from gangline.formats.documents import Document, printable
from gangline.formats.sources import sources
from gangline.formats.wire import Object
from gangline.formats.workloads import jobset, spark
from gangline.formats.workloads.reading import field_name
from gangline.formats.workloads.table import ROWS, Row, Table, table_for
from gangline.model.api import Json
from gangline.model.policy import WorkloadKinds
from gangline.model.workloads import Role, Workload
from gangline.offline.loading import fronts, workloads
from gangline.offline.loading.admission import Admission
from gangline.offline.loading.identity import child, from_template, identified, owned_by, wanted_key

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def expand_operators(admission: Admission, settings: WorkloadKinds, now: float) -> None:
    """A workload that is from a snapshot, or has pods in the input, gets no more."""
    table = table_for(settings)
    readers = {source.kind: source.read for source in sources((), workloads=settings)}
    _adopt_added_kinds(admission, table, now)
    fronts.expand(admission)
    off = {row.kind for row in ROWS if row.gangs} - {row.kind for row in table.rows}
    for document in [d for key, d in admission.objects.items() if key[0] in off and not d.stored]:
        admission.note(document, "the configuration turns its kind off, so it gets no pods")
    rows = {row.kind: row for row in table.rows if row.gangs and row.kind != kinds.KAI_GROUP}
    owners = [
        (rows[k[0]], d) for k, d in admission.objects.items() if k[0] in rows and not d.stored
    ]
    present: dict[str, set[str]] = defaultdict(set)  # by workload: the parts that have pods
    for key, pod in admission.objects.items() if owners else ():
        if key[0] is kinds.POD and (member := table.membership(pod.read(Object).metadata, True)):
            present[member.owner].add(member.part)
    total = 0
    for row, document in owners:
        decoded: Any = document.read(row.wire)
        with document.blamed():
            workload = readers[row.kind](decoded)
        if decoded.metadata.deletion_timestamp:
            continue
        if workload.idle:
            admission.note(document, "it is suspended or has ended, and gets no pods")
            continue
        roles = [role for role in workload.roles if not role.stage]
        total += max(sum(role.pods for role in roles), 1) * max(workload.parts, 1)
        if total > workloads.MAX_PODS:
            raise document.error("spec", f"workloads expand to over {workloads.MAX_PODS:,} pods")
        numbered = row.kind is kinds.LEADER_WORKER_SET
        for part in map(str, range(workload.parts)) if numbered else ("",):
            if part not in present[workload.key]:
                for pod in _pods(row, document, workload, roles, part):
                    _create(admission, pod)
        later = [role.name for role in workload.roles if role.stage]
        if later and not present[workload.key] - {""}:
            text = "each a gang that starts when others have completed, and left out"
            admission.note(document, f"{printable(', '.join(later))}: {text}")


def _adopt_added_kinds(admission: Admission, table: Table, now: float) -> None:
    unknown, admission.unknown = admission.unknown, []
    for document in unknown:
        if row := table.row(document.body["apiVersion"], document.body["kind"]):
            key, _ = wanted_key(document, row.kind)
            admission.objects[key] = identified(document, key, now)
        else:
            admission.unknown.append(document)


def _create(admission: Admission, pod: Document) -> None:
    """Two kinds of workload may have one name, and so may their pods."""
    meta = pod.body["metadata"]
    if (kinds.POD, meta["namespace"], meta["name"]) in admission.objects:
        meta["generateName"] = meta.pop("name") + "-"
    admission.create(pod)


def _pods(
    row: Row, document: Document, workload: Workload, roles: list[Role], part: str
) -> Iterator[Document]:
    meta = document.body["metadata"]
    owner = owned_by(row.kind, meta["name"], meta["uid"])
    for role in (role for role in roles if role.pods):
        template = _template(row, document, role)
        for position in range(role.pods):
            replica, index = divmod(position, role.per_replica)
            numbers = [replica, index] if row.replica_label else [position]
            labels = {
                row.name_label: meta["name"],
                row.role_label: role.name,
                row.replica_label: str(replica),
                row.index_label: str(numbers[-1]),
            }
            name, spec = [meta["name"], role.name, *numbers], template["spec"]
            if part:
                worker = position + (role is not workload.roles[0])
                labels |= {keys.LWS_GROUP: part, keys.LWS_WORKER: str(worker)}
                name = [meta["name"], part, worker] if worker else [meta["name"], part]
                if rule := role.exclusion:
                    size = workload.wishes.segment_size
                    extra = not workload.roles[-1].pods % size  # the leader, in the first subgroup
                    unit = f"{meta['uid']}-{part}-{max(worker - extra, 0) // size}"
                    labels[rule.unit_label] = unit
                    spec = _keeping_others_out(spec, rule.node_label, rule.unit_label, unit)
                    spec = _keeping_together(spec, rule.node_label, rule.unit_label, unit)
            label = _exclusive_label(row, document, role)
            if label or row.kind is kinds.JOBSET:
                unit = labels[keys.JOBSET_JOB_KEY] = (
                    f"{meta['uid']}-{part or f'{role.name}-{replica}'}"
                )
                if label and not (index or (part and role is not workload.roles[0])):
                    spec = _keeping_others_out(spec, label, keys.JOBSET_JOB_KEY, unit)
            labels.pop("", None)
            pod_meta = from_template(template, "-".join(map(str, name)), labels)
            yield child(document, kinds.POD, pod_meta | owner, spec)


def _template(row: Row, document: Document, role: Role) -> Json:
    template: Json = document.body
    if row.kind is kinds.SPARK_APPLICATION:
        made = spark.template_of(document.read(spark.ApplicationObject), role.name)
        return msgspec.json.decode(msgspec.json.encode(made), type=dict)
    try:
        for step in role.template:
            template = template[step]  # type: ignore[index]
        template["spec"]["containers"]
    except (LookupError, TypeError):
        field = field_name((*role.template, "spec", "containers"))
        raise document.error(field, "is required") from None
    return template


def _exclusive_label(row: Row, document: Document, role: Role) -> str:
    meta = document.body["metadata"]
    if row.kind is kinds.LEADER_WORKER_SET:
        return str(meta.get("annotations", {}).get(keys.LWS_EXCLUSIVE, ""))
    if row.kind is not kinds.JOBSET or role.shape is None:
        return ""
    job = document.body["spec"]["replicatedJobs"][role.template[2]]["template"]
    own = job.get("metadata", {}).get("annotations", {})
    return jobset.exclusive_label(meta.get("annotations", {}) | own)


def _keeping_others_out(spec: Json, label: str, key: str, own: str) -> Json:
    """The operators' webhooks add such a term for exclusive topology."""
    others = [
        {"key": key, "operator": "Exists"},
        {"key": key, "operator": "NotIn", "values": [own]},
    ]
    return _with_term(spec, "podAntiAffinity", {"matchExpressions": others}, label)


def _keeping_together(spec: Json, label: str, key: str, own: str) -> Json:
    return _with_term(spec, "podAffinity", {"matchLabels": {key: own}}, label)


def _with_term(spec: Json, side: str, selector: Json, label: str) -> Json:
    affinity = spec.get("affinity", {})
    terms = affinity.get(side, {})
    required = [*terms.get(_REQUIRED, ()), {"labelSelector": selector, "topologyKey": label}]
    return spec | {"affinity": affinity | {side: terms | {_REQUIRED: required}}}
