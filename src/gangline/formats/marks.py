"""Keeps the labels and annotations that policies in Python read. With none, nothing is kept."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from gangline.formats.sources import Source
from gangline.model.custom import Keys
from gangline.model.groups import Group
from gangline.model.nodes import Node
from gangline.model.pods import Pod
from gangline.model.workloads import Workload

MARKED = (Pod, Node, Group, Workload)


def keeping(keys: Keys, table: list[Source]) -> list[Source]:
    def read(source: Source, decoded: Any) -> Any:
        value, meta = source.read(decoded), decoded.metadata
        marks = keys.pick(meta.labels, meta.annotations)
        return replace(value, marks=marks) if marks else value

    return [replace(s, read=partial(read, s)) if keys and s.model in MARKED else s for s in table]
