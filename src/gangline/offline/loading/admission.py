"""Turns documents into the objects that an API server would serve after applying them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from gangline.formats import keys, kinds
from gangline.formats.documents import Document
from gangline.formats.wire import Object, Wire, seconds
from gangline.model.api import Json, Kind
from gangline.model.quantity import Quantity
from gangline.offline.loading import claims, workloads
from gangline.offline.loading.identity import (
    Key,
    changed,
    child,
    from_template,
    identified,
    in_our_version,
    kind_of,
    merged,
    owned_by,
    wanted_key,
)
from gangline.offline.loading.pod_defaults import PodDefaults

_REPEATS_NAMED = 10


class _Room(Wire):
    capacity: dict[str, Quantity] = {}


class _Taint(Wire):
    key: str
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class _NodeSpec(Wire):
    taints: tuple[_Taint, ...] = ()  # a misspelt effect would keep no pod off the node


class _Node(Wire):
    spec: _NodeSpec = _NodeSpec()
    status: _Room = _Room()


class _Parts(Object):
    spec: Json = {}
    status: Json = {}


class Admitted(NamedTuple):
    documents: list[Document]
    notes: list[str]


class Admission:
    """Admission holds the admitted objects, which controllers add to. It changes no document."""

    def __init__(self, documents: Iterable[Document], now: float) -> None:
        self.objects: dict[Key, Document] = {}
        self.unknown: list[Document] = []
        # A set that keeps its order.
        self.notes: dict[str, None] = {}
        self._now = now
        self._generated: Counter[Key] = Counter()
        self._apply(documents)
        self._pods = PodDefaults(
            self._all(kinds.PRIORITY_CLASS), self._all(kinds.RUNTIME_CLASS), self._note
        )
        self._storage_class = _default_class(self._all(kinds.STORAGE_CLASS))
        for template in claims.of_compute_domains(self.objects):
            self.create(template)
        for key in list(self.objects):
            self._fill(key)
        for document in workloads.missing(self.objects):
            self.create(document)

    def admitted(self) -> Admitted:
        return Admitted([*self.objects.values(), *self.unknown], list(self.notes))

    def create(self, document: Document) -> list[Document]:
        """Admits one more object. Returns it, after any namespace and claims made for it."""
        if kind := kind_of(document):
            key, is_prefix = wanted_key(document, kind)
            key = self._generate(key) if is_prefix else key
            self.objects[key] = identified(document, key, self._now)
            return self._fill(key)
        self.unknown.append(document)
        return [document]

    def note(self, document: Document, text: str) -> None:
        self._note(f"{document.title}: {text}")

    def _note(self, note: str) -> None:
        self.notes[note] = None

    def _all(self, kind: Kind) -> list[Document]:
        return [document for key, document in self.objects.items() if key[0] is kind]

    def _apply(self, documents: Iterable[Document]) -> None:
        nameless, repeats = [], 0
        for document in documents:
            if not (kind := kind_of(document)):
                self.unknown.append(document)
                continue
            document = in_our_version(document, kind)
            key, is_prefix = wanted_key(document, kind)
            if is_prefix:
                nameless.append((key, document))
                continue
            old = self.objects.get(key)
            if old and old.stored and not document.stored:
                # Nobody has a snapshot's manifests, so a change need name only what it changes.
                document = changed(document, **merged(old.body, document.body))
            elif old:
                document = _applied_over(old, document)
                repeats += 1
                if repeats <= _REPEATS_NAMED:
                    self._note(f"{old.title} is given twice: {document.where} replaces {old.where}")
            self.objects[key] = identified(document, key, self._now)
        if repeats > _REPEATS_NAMED:
            self._note(f"{repeats - _REPEATS_NAMED:,} more objects replace earlier ones")
        # These go last, so that a generated name never takes one that is written out.
        for prefix, document in nameless:
            key = self._generate(prefix)
            self.objects[key] = identified(document, key, self._now)

    def _generate(self, prefix: Key) -> Key:
        kind, namespace, start = prefix
        while True:
            key = (kind, namespace, f"{start}{self._generated[prefix]:05}")
            self._generated[prefix] += 1
            if key not in self.objects:
                return key

    def _fill(self, key: Key) -> list[Document]:
        kind, namespace, name = key
        document = self.objects[key]
        made = []
        if namespace and (kinds.NAMESPACE, "", namespace) not in self.objects:
            body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
            made += self.create(Document(document.source, document.place, body))
        if document.stored:
            return [*made, document]
        if kind is kinds.POD:
            document = self._pods.fill(document)
            for claim in _ephemeral_claims(document):
                if wanted_key(claim, kinds.VOLUME_CLAIM)[0] not in self.objects:
                    made += self.create(claim)
            for entry, claim in claims.from_templates(document, self.objects):
                made += self.create(claim)
                document = claims.noted(document, entry, made[-1])
        elif kind is kinds.NODE:
            document = _with_allocatable(document)
        elif kind is kinds.VOLUME_CLAIM:
            document = _with_class(document, self._storage_class)
        elif kind is kinds.NAMESPACE:
            meta = document.body["metadata"]
            labels = meta.get("labels", {}) | {"kubernetes.io/metadata.name": name}
            document = changed(document, metadata=meta | {"labels": labels})
        self.objects[key] = document
        return [*made, document]


def _applied_over(old: Document, new: Document) -> Document:
    """As with kubectl apply, what the server wrote survives: identity, status and a binding."""
    before, after = old.read(_Parts), new.read(_Parts)
    kept = {field: old.body["metadata"][field] for field in ("uid", "creationTimestamp")}
    fields = {"metadata": kept | new.body["metadata"]}
    if before.status and not after.status:
        fields["status"] = before.status
    if new.body["kind"] == kinds.POD.name and "nodeName" in before.spec:
        fields["spec"] = {"nodeName": before.spec["nodeName"]} | after.spec
    return changed(new, **fields)


def _with_allocatable(node: Document) -> Document:
    capacity = node.read(_Node).status.capacity
    return changed(node, status={"allocatable": capacity} | node.body.get("status", {}))


def _default_class(classes: list[Document]) -> str:
    """Of several defaults the newest counts, and then the first by name."""
    metas = (document.read(Object).metadata for document in classes)
    defaults = [
        (-seconds(meta.creation_timestamp), meta.name)
        for meta in metas
        if any(meta.annotations.get(key) == "true" for key in keys.DEFAULT_CLASS)
    ]
    return min(defaults)[1] if defaults else ""


def _with_class(claim: Document, default: str) -> Document:
    parts = claim.read(_Parts)
    if not default or keys.OLD_CLASS in parts.metadata.annotations:
        return claim
    if parts.status.get("phase") == "Bound":
        return claim
    return changed(claim, spec={"storageClassName": default} | parts.spec)


def _ephemeral_claims(pod: Document) -> Iterator[Document]:
    meta, spec = pod.body["metadata"], pod.body["spec"]
    # A bound pod had its claim already. One made up now would be unbound, and so untrue.
    if not spec.get("nodeName"):
        for volume in spec.get("volumes", ()):
            if "ephemeral" in volume:
                template = volume["ephemeral"]["volumeClaimTemplate"]
                claim = from_template(template, f"{meta['name']}-{volume.get('name', '')}", {})
                owner = owned_by(kinds.POD, meta["name"], meta["uid"])
                yield child(pod, kinds.VOLUME_CLAIM, claim | owner, template.get("spec", {}))
