"""What an explanation reads: an engine, and the few manifests that the engine does not keep."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from gangline.engine import Engine
from gangline.formats import kinds, wire
from gangline.formats.documents import Document
from gangline.formats.sources import Source
from gangline.model.api import Kind
from gangline.model.pods import Pod
from gangline.scheduler.workloads.resolver import Resolver


class Manifests(Protocol):
    """They come from files, or from the API server. Any that has gone is left out."""

    def named(self, kind: Kind, key: str) -> list[Document]: ...
    def on_node(self, kind: Kind, node: str) -> list[Document]: ...
    def of_waiting(self, pods: Collection[Pod]) -> dict[str, Document]:
        """These are by UID. The pods are of one job."""

    def gone_by(self, pod: Pod) -> float:
        """This is when a terminating pod's grace period ends."""


class Cluster(NamedTuple):
    engine: Engine
    sources: list[Source]
    resolver: Resolver
    manifests: Manifests


class InFiles:
    def __init__(self, documents: Mapping[Kind | None, list[Document]]) -> None:
        self._documents = documents
        self.pods = {each.body["metadata"]["uid"]: each for each in documents.get(kinds.POD, ())}

    def named(self, kind: Kind, key: str) -> list[Document]:
        name = key.rpartition("/")[2]
        found = (d for d in self._documents.get(kind, ()) if d.body["metadata"]["name"] == name)
        return [each for each in found if each.read(wire.Object).metadata.key == key]

    def on_node(self, kind: Kind, node: str) -> list[Document]:
        documents = self._documents.get(kind, ())
        return [each for each in documents if each.body.get("spec", {}).get("nodeName") == node]

    def of_waiting(self, pods: Collection[Pod]) -> dict[str, Document]:
        return {pod.uid: self.pods[pod.uid] for pod in pods}

    def gone_by(self, pod: Pod) -> float:
        return wire.seconds(self.pods[pod.uid].read(wire.Object).metadata.deletion_timestamp)
