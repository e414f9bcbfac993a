"""Asks an admin's policies in Python about pods, nodes and jobs.

A policy sees only the labels and annotations that it declares. So pods that look alike to it share
an answer, as do nodes, and an answer stands until what the policy sees has changed.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import reduce
from operator import or_
from types import MappingProxyType
from typing import Any

import numpy as np
from msgspec import Struct

from gangline import policy as views
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Nodes, Vector
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.interface import SCORE, Check, Checker, TimedPreFilter
from gangline.engine.plugins.verdicts import Verdicts
from gangline.engine.work import Cycle
from gangline.model.containers import Cache
from gangline.model.custom import RETRY_SECONDS, Code, CustomPolicy, Failure, Hook, Keys, Marks
from gangline.model.pods import Shape
from gangline.model.quantity import CPU, Resources

_CALL_WORK = 8
_REMEMBERED = 256  # kinds of pod, for each hook of each policy
_NO_MARKS = Marks()


class _PodKind(Struct, frozen=True, gc=False):
    shape: Shape
    queue: str
    priority: int
    task: str
    marks: Marks | None
    group_marks: Marks | None


class _NodeKind(Struct, frozen=True, gc=False, cache_hash=True):
    allocatable: tuple[tuple[str, int], ...]
    marks: Marks | None


class _Answers(Struct):
    """A hook has answered this for one kind of pod."""

    by_node: dict[_NodeKind, Any] = {}
    retry_at: float = math.inf  # for the failures among them


class CustomPlugin(TimedPreFilter, Checker):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._answers = Cache(_REMEMBERED)
        self._checks = Cache(_REMEMBERED // 4)

    def _placing(self) -> list[tuple[CustomPolicy, Code]]:
        named = ((each, each.code) for each in self.ledger.policy.custom if each.code)
        return [(each, code) for each, code in named if {"filter", "score"} & {*code.hooks}]

    def prefilter_at(self, now: float) -> Callable[[PodInfo], Hashable] | None:
        if not (self.ledger.policy.custom and (placing := self._placing())):
            return None
        keys = reduce(or_, (code.keys for _, code in placing))
        return lambda info: _kind_of(info, keys)

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        if not (self.ledger.policy.custom and (placing := self._placing())):
            return None
        kinds = ((code, _kind_of(info, code.keys)) for _, code in placing)
        key: tuple[object, ...] = self.ledger.nodes.version, *kinds
        if key in self._checks and self._checks[key][1] <= cycle.now:
            del self._checks[key]
        return self._checks.fetch(key, lambda: self._check(cycle, info))[0]

    def _check(self, cycle: Cycle, info: PodInfo) -> tuple[Verdicts, float]:
        """This also returns when a failure among its answers is to be tried again."""
        nodes, stale_at = self.ledger.nodes, math.inf
        verdicts = Verdicts(nodes.size)
        for policy, code in self._placing():
            pod, (_, ids) = _kind_of(info, code.keys), _node_kinds(nodes, code.keys)
            if "filter" in code.hooks:
                answers, retry_at = self._ask(cycle, code, "filter", pod)
                stale_at = min(stale_at, retry_at)
                _close(verdicts, policy, answers, ids)
                if not policy.ignorable:
                    verdicts.until = min(verdicts.until, retry_at)
            if "score" in code.hooks and policy.weight:
                answers, retry_at = self._ask(cycle, code, "score", pod)
                stale_at = min(stale_at, retry_at)
                points = np.array([0 if type(a) is Failure else a for a in answers] + [0], float)
                verdicts.add((points * (policy.weight * SCORE / 100)).astype(np.int64)[ids])
        return verdicts, stale_at

    def _ask(self, cycle: Cycle, code: Code, hook: Hook, pod: _PodKind) -> tuple[list[Any], float]:
        """This returns the answer for each kind of node, and when failures are tried again."""
        kinds, _ = _node_kinds(self.ledger.nodes, code.keys)
        key: tuple[object, ...] = code, hook, pod
        known = self._answers.fetch(key, _Answers)
        cycle.budget.spend(10 + len(kinds) // 4)
        if known.retry_at <= cycle.now:
            known.by_node = {k: a for k, a in known.by_node.items() if type(a) is not Failure}
            known.retry_at = math.inf
        if new := [kind for kind in kinds if kind not in known.by_node]:
            view = _pod_view(pod, code.keys)
            answers = code.ask(hook, [(view, kinds[kind]) for kind in new])
            merged = known.by_node | dict(zip(new, answers, strict=True))
            known.by_node = {kind: merged[kind] for kind in kinds}
            if any(type(answer) is Failure for answer in answers):
                known.retry_at = min(known.retry_at, cycle.now + RETRY_SECONDS)
            cycle.budget.invest(_CALL_WORK * len(new))
        return [known.by_node[kind] for kind in kinds], known.retry_at


def _close(verdicts: Verdicts, policy: CustomPolicy, answers: list[Any], ids: Vector) -> None:
    """A filter that fails keeps the pod off the node, as it may be what enforces a rule."""
    texts = {}
    for answer in dict.fromkeys(answers):
        if type(answer) is Failure and not policy.ignorable:
            texts[answer] = f"closed as policy {policy.name} failed ({answer.text})"
        elif answer is not True and type(answer) is not Failure:
            texts[answer] = f"refused by policy {policy.name}" + (f" ({answer})" if answer else "")
    if texts:
        numbers = {answer: number for number, answer in enumerate(texts, 1)}
        causes = np.array([numbers.get(answer, 0) for answer in answers] + [0])[ids]
        verdicts.close(causes, list(texts.values()), f"policy {policy.name}")


def ranks(ledger: Ledger, job: Job, now: float) -> tuple[float, ...]:
    """These are the policies' numbers for a waiting job.

    A job for which one fails goes last, so that nobody gains by making it fail.
    """
    codes = [c for each in ledger.policy.custom if (c := each.code) and "order" in c.hooks]
    if len(job.ranks) == len(codes) and now < job.next_look:
        return job.ranks  # its many pods are arriving one at a time
    if not codes:
        return ()
    first = min(job.waiting(), key=lambda info: (info.pod.rank, info.pod.name), default=None)
    found = []
    for code in codes:
        view = views.Job(
            name=job.name.partition("/")[2] if job.grouped or not first else first.pod.name,
            created=job.created,
            minimum=job.minimum - job.extra,
            run_seconds=(first.stated_seconds or None) if first else None,
            pod=_pod_view(_kind_of(first, code.keys) if first else _podless(job), code.keys),
        )
        (answer,) = code.ask("order", [(view,)])
        found.append(math.inf if type(answer) is Failure else answer)
    ledger.meter.add(3 * _CALL_WORK * len(codes))
    return tuple(found)


def _kind_of(info: PodInfo, keys: Keys) -> _PodKind:
    pod, job = info.pod, info.job
    marks = keys.narrow(pod.marks), keys.narrow(job.group.marks if job.group else None)
    return _PodKind(pod.shape, job.queue, job.priority, pod.task, *marks)


def _podless(job: Job) -> _PodKind:
    """A group is admitted in its turn, which may come before it has any pod."""
    shape, marks = Shape(job.namespace, {}, {}), job.group.marks if job.group else None
    return _PodKind(shape, job.queue, job.priority, "", None, marks)


def _node_kinds(nodes: Nodes, keys: Keys) -> tuple[dict[_NodeKind, views.Node], Vector]:
    """This returns each kind's view, and each row's place among the kinds. A vacant row has -1."""

    def sort() -> tuple[dict[_NodeKind, views.Node], Vector]:
        places: dict[_NodeKind, int] = {}
        ids = np.full(nodes.size, -1)
        for row, node in enumerate(nodes.at):
            if node:
                kind = _NodeKind(tuple(node.allocatable.items()), keys.narrow(node.marks))
                ids[row] = places.setdefault(kind, len(places))
        return {kind: _node_view(kind, keys) for kind in places}, ids

    return nodes.cached((_node_kinds, keys), sort)


def _node_view(kind: _NodeKind, keys: Keys) -> views.Node:
    return views.Node(allocatable=_amounts(dict(kind.allocatable)), **_shown(kind.marks, keys))


def _pod_view(kind: _PodKind, keys: Keys) -> views.Pod:
    return views.Pod(
        namespace=kind.shape.namespace,
        queue=kind.queue,
        priority=kind.priority,
        task=kind.task,
        requests=_amounts(kind.shape.requests),
        group=views.Group(**_shown(keys.narrow(kind.group_marks), keys)),
        **_shown(kind.marks, keys),
    )


def _amounts(resources: Resources) -> Mapping[str, float]:
    return MappingProxyType({r: n / 1000 if r == CPU else n for r, n in resources.items()})


def _shown(marks: Marks | None, keys: Keys) -> dict[str, Any]:
    marks = marks or _NO_MARKS
    return {
        "labels": _Declared(dict(marks.labels), keys.labels, "labels"),
        "annotations": _Declared(dict(marks.annotations), keys.annotations, "annotations"),
    }


class _Declared(Mapping[str, str]):
    """Reading a key that the policy has not declared is an error, or it would just seem absent."""

    __slots__ = ("_attribute", "_declared", "_values")

    def __init__(self, values: dict[str, str], declared: frozenset[str], attribute: str) -> None:
        self._values, self._declared, self._attribute = values, declared, attribute

    def __getitem__(self, key: str) -> str:
        if key not in self._declared:
            raise LookupError(f"{key!r} is not in the policy's `{self._attribute}`")
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
