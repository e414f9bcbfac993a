"""The changes to the cluster's nodes that might start a job."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from gangline.engine import Windows
from gangline.formats import kinds
from gangline.formats.documents import Document
from gangline.model.maintenance import NodeWindow
from gangline.model.nodes import HyperNode, Node
from gangline.model.quantity import add
from gangline.model.wording import count
from gangline.offline.explain.suggestions import Case, Change, Remedy, Verb
from gangline.offline.explain.whatif import Draft, WhatIf
from gangline.offline.loading.identity import changed

_MOST_NODES = 2000
_NAMED = 4


def cordons(case: Case) -> Iterator[Remedy]:
    """As few as will do, since most nodes are cordoned for a reason."""
    nodes = case.what_if.ledger.nodes
    wanted = np.zeros(nodes.size, bool)
    for survey in case.surveys:
        wanted |= survey.selected
    asked = {name for survey in case.surveys for name in survey.pods[0].pod.shape.requests}

    def least_busy(row: int) -> tuple[object, ...]:
        node = nodes.at[row]
        assert node
        busy = len(case.what_if.ledger.pods_on_node.get(row, ()))
        return not node.ready, len(asked - node.allocatable.keys()), busy, node.key

    rows = [row for row, node in enumerate(nodes.at) if node and node.cordoned and wanted[row]]
    names = [nodes.names[row] for row in sorted(rows, key=least_busy)]

    def apply(draft: Draft, step: int) -> list[Change]:
        chosen = sorted(names[: step + 1])
        for node in (draft.get(Node, name) for name in chosen):
            taints = tuple(t for t in node.taints if t.key != "node.kubernetes.io/unschedulable")
            draft.put(replace(node, cordoned=False, taints=taints))
        rest = len(chosen) - _NAMED
        text = f"uncordon {', '.join(chosen[:_NAMED])}" + f" and {rest} more" * (rest > 0)
        return [Change(Verb.UNCORDON, text, ",".join(chosen))]

    yield Remedy(apply, len(names))


def windows_met(case: Case) -> list[NodeWindow]:
    """These have yet to end, and book nodes that the job's selectors allow."""
    what_if = case.what_if
    rows, nodes_of = what_if.ledger.nodes.rows, what_if.engine.upkeep(Windows).nodes
    return [
        window
        for _, window in sorted(what_if.ledger.all(NodeWindow).items())
        if what_if.now < window.end
        if any(s.selected[rows[name]] for name in nodes_of(window) for s in case.surveys)
    ]


def windows(case: Case) -> Iterator[Remedy]:
    def apply(window: NodeWindow, draft: Draft, step: int) -> list[Change]:
        draft.put(replace(window, end=0.0))
        return [Change(Verb.DELETE_WINDOW, f"delete window {window.key}", window.key)]

    return (Remedy(partial(apply, window)) for window in windows_met(case)[:_NAMED])


def more_nodes(case: Case) -> Iterator[Remedy]:
    what_if, row = case.what_if, _model_node(case)
    if row is None:
        return
    name = what_if.ledger.nodes.names[row]
    if not (parts := what_if.manifests.named(kinds.NODE, name)):
        return
    parts += what_if.manifests.named(kinds.CSI_NODE, name)
    parts += what_if.manifests.on_node(kinds.RESOURCE_SLICE, name)
    daemons = _daemons(what_if, row)
    domains = what_if.engine.tree.named
    homes = [
        key
        for key, domain in domains.items()
        if case.wishes and row in domain.members
        if not any(row in child.members for child in domain.children)
    ]

    def apply(draft: Draft, step: int) -> list[Change]:
        suffixes = [f"-new-{i}" for i in range(step + 1)]
        for document in parts:
            for suffix in suffixes:
                draft.add(_copy(document, name, suffix))
        for node in (draft.get(Node, name + suffix) for suffix in suffixes):
            room = {key: max(n - daemons.get(key, 0), 0) for key, n in node.allocatable.items()}
            draft.put(replace(node, allocatable=room))
        for home in (draft.get(HyperNode, key) for key in homes[:1]):
            draft.put(replace(home, node_names=(*home.node_names, *(name + s for s in suffixes))))
        text = f"add {count(step + 1, 'node')} like {name}{f' to {homes[0]}' if homes else ''}"
        return [Change(Verb.NODES, text, name, "".join(homes[:1]), str(step + 1))]

    yield Remedy(apply, min(sum(map(len, what_if.waiting.values())), _MOST_NODES))


def _daemons(what_if: WhatIf, row: int) -> dict[str, int]:
    """What the pods that a new node would also run ask for."""
    total: dict[str, int] = {}
    for info in what_if.ledger.pods_on_node.get(row, ()):
        if info.pod.controller.partition("/")[2].partition(".")[0] in ("DaemonSet", "Node"):
            add(total, info.pod.shape.requests)
    return total


def _model_node(case: Case) -> int | None:
    """The largest node for the scarcest kind of pod, in the domain that comes nearest."""
    if not case.surveys:
        return None
    survey = min(case.surveys, key=lambda survey: survey.most / len(survey.pods))
    nodes, parts = case.what_if.ledger.nodes, case.wishes
    tree = case.what_if.engine.tree.for_job(parts.pop("", None), parts.values())
    ceiling, room, nearness = survey.ceiling, survey.room, np.zeros(nodes.size, np.int64)
    anchors = {e.booking.row for e in case.job.pods.values() if e.booking and e.placed}
    wishes = [w for w in case.wishes.values() if w.tier_name in ("", *tree.tiers)]
    for domain in tree.root.around(anchors, max(map(tree.limit, wishes), default=0)):
        nearness[domain.rows] = np.maximum(nearness[domain.rows], 1 + room[domain.rows].sum())
    best = (
        int(np.lexsort((-nodes.name_rank, ceiling, nearness, ceiling > 0))[-1]) if nodes.size else 0
    )
    return best if nodes.size and ceiling[best] else None


def _copy(document: Document, node: str, suffix: str) -> Document:
    body = document.body
    names = (node, body["metadata"]["name"], body.get("spec", {}).get("pool", {}).get("name", node))

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(renamed, value))
        return value + suffix if value in names else value

    return changed(document, **renamed(body))
