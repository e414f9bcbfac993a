"""Alibaba's GPU sharing trace of 2023 ("openb"): a table of nodes and a table of pods."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from gangline.formats.hami.vendors import NVIDIA
from gangline.model.api import Json
from gangline.model.cards import MOST_CARDS, WHOLE
from gangline.offline.simulation import tables
from gangline.offline.simulation.tables import Row

NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")

# The trace gives shares in thousandths and cards no size, so each card gets one that divides.
MIB_PER_THOUSANDTH = 16
_SLOTS = 100
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class TraceNode:
    name: str
    cpu_milli: int
    memory_mib: int
    gpus: int
    model: str

    def manifest(self) -> Json:
        """A node on which HAMi's device plugin has registered the cards."""
        room = _host(self.cpu_milli, self.memory_mib) | {"pods": "1000"}
        metadata: Json = {"name": self.name, "labels": {"kubernetes.io/hostname": self.name}}
        if self.gpus:
            room[NVIDIA.count] = str(self.gpus * _SLOTS)
            card = {"count": _SLOTS, "devmem": WHOLE * MIB_PER_THOUSANDTH, "devcore": 100}
            card_type = {"type": _model(self.model), "health": True}
            cards = [
                {"id": f"{self.name}-{i}", "index": i} | card | card_type for i in range(self.gpus)
            ]
            metadata["annotations"] = {NVIDIA.register: msgspec.json.encode(cards).decode()}
        status = {"capacity": room, "allocatable": room}
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}


@dataclass(frozen=True)
class TracePod:
    name: str
    cpu_milli: int
    memory_mib: int
    gpus: int
    # Of each of its GPUs.
    gpu_milli: int
    models: tuple[str, ...]
    # Seconds from the start of the trace. Some files have no times.
    created: int | None
    run_seconds: int | None

    def manifest(self) -> Json:
        wanted = _host(self.cpu_milli, self.memory_mib)
        metadata: Json = {"name": self.name, "namespace": "default"}
        if self.gpus:
            wanted[NVIDIA.count] = str(self.gpus)
            wanted[NVIDIA.memory] = str(self.gpu_milli * MIB_PER_THOUSANDTH)
            wanted[NVIDIA.cores] = str(self.gpu_milli // 10)
            if self.models:
                metadata["annotations"] = {NVIDIA.model_keys[0]: ",".join(map(_model, self.models))}
        resources = {"requests": wanted, "limits": wanted}
        container = {"name": "main", "image": "trace", "resources": resources}
        spec = {"schedulerName": "gangline", "restartPolicy": "Never", "containers": [container]}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _host(cpu_milli: int, memory_mib: int) -> dict[str, str]:
    return {"cpu": f"{cpu_milli}m", "memory": f"{memory_mib}Mi"}


def _model(name: str) -> str:
    # Filters match any part of a model's name, and the brackets keep A10 from matching A100.
    return f"NVIDIA ({name})"


def read_nodes(data: bytes, source: str) -> list[TraceNode]:
    """Raises InvalidError."""
    return [
        TraceNode(
            row.text("sn"),
            row.number("cpu_milli"),
            row.number("memory_mib"),
            row.number("gpu", MOST_CARDS),
            _checked_model(row, "model", row.text("model")),
        )
        for row in _named(tables.rows(data, source, NODE_COLUMNS), "sn")
    ]


def read_pods(data: bytes, source: str) -> list[TracePod]:
    """Raises InvalidError."""
    return [_pod(row) for row in _named(tables.rows(data, source, POD_COLUMNS), "name")]


def _named(rows: Iterable[Row], column: str) -> Iterator[Row]:
    seen = set()
    for row in rows:
        name = row.text(column)
        if not _NAME.fullmatch(name):
            raise row.error(column, f"{name[:80]!r} is not a name: use a-z, 0-9, dots and dashes")
        if name in seen:
            raise row.error(column, f"{name!r} appears twice")
        seen.add(name)
        yield row


def _pod(row: Row) -> TracePod:
    gpus, gpu_milli = row.number("num_gpu", MOST_CARDS), row.number("gpu_milli", WHOLE)
    if gpus and not gpu_milli:
        raise row.error("gpu_milli", "is 0 for a pod with GPUs")
    created, scheduled, deleted = (
        row.number(column) if row.text(column) else None
        for column in ("creation_time", "scheduled_time", "deletion_time")
    )
    started = created if scheduled is None else scheduled
    if started is not None and deleted is not None and deleted < started:
        raise row.error("deletion_time", "is before the pod's start")
    models = {_checked_model(row, "gpu_spec", name) for name in row.text("gpu_spec").split("|")}
    return TracePod(
        row.text("name"),
        row.number("cpu_milli"),
        row.number("memory_mib"),
        gpus,
        gpu_milli,
        tuple(sorted(models - {""})),
        created,
        None if started is None or deleted is None else deleted - started,
    )


def _checked_model(row: Row, column: str, name: str) -> str:
    if len(name) > 80 or not name.isprintable() or any(mark in name for mark in ",:;"):
        raise row.error(column, f"{name[:80]!r} is not a model's name")
    return name.strip()
