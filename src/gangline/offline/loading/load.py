"""Builds an engine from documents, as the live scheduler builds one from its lists."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gangline.engine import Engine
from gangline.formats import kinds, marks, wire
from gangline.formats.documents import Document
from gangline.formats.hami.edits import with_counts
from gangline.formats.hami.vendors import DEFAULT_VENDORS, Vendors
from gangline.formats.limits import BudgetObject
from gangline.formats.sources import Source, sources
from gangline.model.api import Kind
from gangline.model.devices import Slice
from gangline.model.errors import InvalidError
from gangline.model.groups import DisruptionBudget, PriorityClass
from gangline.model.nodes import HyperNode, Node
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.quantity import PODS
from gangline.model.selectors import matches
from gangline.offline.loading.admission import Admission
from gangline.offline.loading.jobs import expand_jobs
from gangline.offline.loading.operators import expand_operators
from gangline.offline.loading.volumes import bind_claims
from gangline.scheduler.workloads.resolver import Resolver

_USUAL_NAMES = ("gangline", "volcano")
_POD_SLOTS = 110  # what a kubelet would report
_SYSTEM_CLASSES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class Loaded(NamedTuple):
    engine: Engine
    notes: list[str]
    documents: dict[Kind | None, list[Document]]  # as admitted
    sources: list[Source]
    resolver: Resolver


def load(
    documents: list[Document], policy: Policy, now: float, vendors: Vendors = DEFAULT_VENDORS
) -> Loaded:
    """Raises InvalidError."""
    admission = Admission(documents, now)
    expand_jobs(admission, now)
    expand_operators(admission, policy.workloads, now)
    _add_counts(admission, vendors)
    notes = admission.admitted().notes
    by_kind: dict[Kind | None, list[Document]] = {}
    for (kind, _, _), document in admission.objects.items():
        by_kind.setdefault(kind, []).append(document)
    if admission.unknown:
        by_kind[None] = admission.unknown
    engine = Engine(policy)
    for name, value in _SYSTEM_CLASSES.items():
        engine.put(PriorityClass(name, value), name)
    table = sources(_our_names(by_kind.get(kinds.POD, [])), vendors, policy.workloads)
    table = marks.keeping(policy.keys_read, table)
    resolver = Resolver(engine, _USUAL_NAMES)
    resolver.start()
    for source in table:
        for document in by_kind.get(source.kind, ()):
            value = value_of(source, document, notes)
            if isinstance(value, Pod):
                resolver.put_pod(value)
            elif value is not None:
                resolver.put(value, value.key)
    _settle(resolver, engine, now)
    bind_claims(engine)
    for document in by_kind.get(kinds.BUDGET, ()):
        if not document.stored:
            _fill_budget(engine, document)
    if unknown := Counter(_type(document) for document in by_kind.get(None, ())):
        listed = ", ".join(f"{count} {name}" for name, count in sorted(unknown.items()))
        notes.append(f"ignored objects of unknown kinds: {listed}")
    if engine.ledger.all(HyperNode):
        problems = sorted(engine.tree.problems.items())
        notes += [f"HyperNode {name} is set aside: {problem}" for name, problem in problems]
    for name, node in sorted(engine.ledger.all(Node).items()):
        notes += [f"node {name}: {problem}" for problem in node.cards.problems]
    slices = sorted(engine.ledger.all(Slice).items(), reverse=True)
    withheld = {each.withheld: name for name, each in slices if each.withheld}  # one for each cause
    notes += sorted(f"ResourceSlice {name}: {why}" for why, name in withheld.items())
    notes += _redacted(documents, policy)
    return Loaded(engine, notes, by_kind, table, resolver)


def _add_counts(admission: Admission, vendors: Vendors) -> None:
    """A new pod gets its default number of cards, as if the webhook had routed it."""
    warned = set()
    for key, document in admission.objects.items():
        if key[0] is not kinds.POD or document.stored or not _may_lack_count(document, vendors):
            continue
        with document.blamed():
            body, warning = with_counts(vendors, document.body)
        admission.objects[key] = replace(document, body=body)
        if warning and warning not in warned:  # a job's pods all have the same
            warned.add(warning)
            admission.note(document, warning)


def _may_lack_count(pod: Document, vendors: Vendors) -> bool:
    """This spares most pods a second decoding. Admission has made every limit a request too."""
    spec = pod.body["spec"]
    return not spec.get("nodeName") and any(
        not vendors.details.isdisjoint(container.get("resources", {}).get("requests", ()))
        for container in (*spec.get("initContainers", ()), *spec["containers"])
    )


def _redacted(documents: list[Document], policy: Policy) -> list[str]:
    """Nothing else would show that a policy was tried without the annotations that it reads."""
    unseen = set(policy.keys_read.annotations)
    if not (stored := unseen and [each for each in documents if each.stored]):
        return []
    for document in stored:
        with suppress(InvalidError):
            unseen -= document.read(wire.Object).metadata.annotations.keys()
    return [
        f"a policy reads the annotation {key}, which none of the cluster's objects has; "
        "a snapshot keeps it only if taken with --scheduler-conf"
        for key in sorted(unseen)
    ]


def _settle(resolver: Resolver, engine: Engine, now: float) -> None:
    """A gang that began long ago has stopped waiting for later pods, as it has on the cluster."""
    resolver.settle(now)
    for job in engine.ledger.jobs.values():
        if job.group and job.group.expected:
            began = min((info.started for info in job.pods.values() if info.counts), default=now)
            if began + engine.ledger.policy.hold_seconds * job.group.hold_periods <= now:
                resolver.job_changed(job)
    resolver.settle(now)


def value_of(source: Source, document: Document, notes: list[str]) -> Any:
    """Raises InvalidError, unless a server holds the object: one tenant's mistake must not stop
    everyone's plans, so it is set aside as the live scheduler would.
    """
    try:
        decoded: Any = document.read(source.wire)
        with document.blamed():
            value = source.read(decoded)
    except InvalidError as error:
        if not document.stored:
            raise
        notes.append(f"set aside: {error}")
        cause = InvalidError("", error.problem)
        return source.salvage and source.salvage(msgspec.json.encode(document.body), cause)
    return _with_slots(value) if source.kind is kinds.NODE else value


def _type(document: Document) -> str:
    return f"{document.body['kind']} ({document.body['apiVersion']})"


def _our_names(pods: list[Document]) -> set[str]:
    """Every unbound pod is ours, and so is a bound one whose scheduler we stand in for."""
    names = set(_USUAL_NAMES)
    for pod in pods:
        spec = pod.body.get("spec", {})
        if not spec.get("nodeName"):
            names.add(str(spec.get("schedulerName", "")))
    return names


def _with_slots(node: Any) -> Any:
    return replace(node, allocatable={PODS: _POD_SLOTS, **node.allocatable})


def _fill_budget(engine: Engine, document: Document) -> None:
    """Work out a budget's status where the file has none, as its controller would."""
    source = document.read(BudgetObject)
    budget = engine.ledger.all(DisruptionBudget)[source.metadata.key]
    if source.status.disruptions_allowed is not None or budget.selector is None:
        return
    pods = [
        pod
        for info in engine.ledger.pods.values()
        if (pod := info.pod).namespace == source.metadata.namespace
        and not pod.finished
        and matches(budget.selector, pod.labels)
    ]
    spec = source.spec
    with document.blamed():
        if spec.max_unavailable is None:
            needed = _scaled(spec.min_available or 0, len(pods), "spec.minAvailable")
        else:
            needed = len(pods) - _scaled(spec.max_unavailable, len(pods), "spec.maxUnavailable")
    healthy = sum(bool(pod.node) and not pod.terminating for pod in pods)
    engine.put(replace(budget, allowed=max(healthy - max(needed, 0), 0)), budget.key)


def _scaled(value: int | str, pods: int, field: str) -> int:
    if isinstance(value, int):
        return value
    if not (value.endswith("%") and value[:-1].isdecimal() and len(value) <= 4):
        raise InvalidError(field, f"{value[:80]!r} is not a number or a percentage")
    return math.ceil(int(value[:-1]) * pods / 100)
