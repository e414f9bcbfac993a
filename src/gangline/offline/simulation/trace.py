"""Alibaba's trace files as a cluster and as timed jobs."""

import os
from collections.abc import Sequence

from gangline.formats.carried import Configuration
from gangline.formats.documents import Document, printable
from gangline.model.cards import WHOLE
from gangline.model.errors import InvalidError
from gangline.model.wording import count
from gangline.offline.loading import files
from gangline.offline.simulation import alibaba, tables
from gangline.offline.simulation.workload import MOST_JOBS, TimedJob

_MOST_NODE_BYTES = 16 * 2**20
_UNTIMED_SECONDS = 3600


def read_cluster(paths: Sequence[str]) -> tuple[list[Document], Configuration]:
    """Each path is the trace's table of nodes, or else manifests. Raises InvalidError."""
    documents, carried = list[Document](), Configuration()
    for path in paths:
        some, taken, its = (n, None, carried) if (n := _nodes(path)) else files.read_dated([path])
        documents += some
        carried = carried if taken is None else its
    return documents, carried


def _nodes(path: str) -> list[Document]:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _MOST_NODE_BYTES:
            return []
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return []  # the reader of manifests says why
    if not tables.columns(data, path, alibaba.NODE_COLUMNS):
        return []
    if not (nodes := alibaba.read_nodes(data, path)):
        raise InvalidError(printable(path), "lists no node")
    return [Document(path, "", node.manifest()) for node in nodes]


def lists_pods(data: bytes, source: str) -> bool:
    """By two columns that only the trace has, so that a missing one is named as missing."""
    return any(tables.columns(data, source, (name,)) for name in ("cpu_milli", "gpu_milli"))


def read_jobs(data: bytes, source: str) -> tuple[list[TimedJob], list[str]]:
    """One job for each pod, from time 0 in order of submission, and notes. Raises InvalidError."""
    pods = alibaba.read_pods(data, source)
    if not 0 < len(pods) <= MOST_JOBS:
        raise InvalidError(source, f"must list from 1 to {MOST_JOBS:,} pods")
    start = min((pod.created for pod in pods if pod.created is not None), default=0)
    jobs = [
        TimedJob(
            name=pod.name,
            submit=i if pod.created is None else pod.created - start,
            run_time=_UNTIMED_SECONDS if pod.run_seconds is None else pod.run_seconds,
            gpus=pod.gpus * pod.gpu_milli / WHOLE,
            pods=1,
            pod=pod.manifest(),
        )
        for i, pod in enumerate(pods)
    ]
    notes = []
    if unsubmitted := sum(pod.created is None for pod in pods):
        notes.append(
            f"{source}: {count(unsubmitted, 'pod')} with no creation_time arrive 1 s apart"
        )
    if endless := sum(pod.run_seconds is None for pod in pods):
        notes.append(f"{source}: {count(endless, 'pod')} with no start or end run for an hour")
    return sorted(jobs, key=lambda job: job.submit), notes
