"""Remembers where jobs have just failed, to tell a faulty node from faulty jobs."""

from collections import OrderedDict
from typing import NamedTuple

from gangline.model.containers import enlist, tally_in
from gangline.model.maintenance import FailureRule


class Failure(NamedTuple):
    job: str
    namespace: str
    node: str  # empty if the job itself, or an eviction, was the cause


class Failures:
    """Only a job's first failure counts for a while.

    When one member of a gang fails its peers follow, and a broken job fails wherever it is retried.
    """

    def __init__(self) -> None:
        self._first: OrderedDict[str, tuple[float, Failure]] = OrderedDict()  # by job, oldest first
        self._on_node: dict[str, dict[Failure, None]] = {}
        self._nodes_of: dict[str, dict[str, int]] = {}  # by namespace

    def add(self, failure: Failure, rule: FailureRule, most_nodes: int, now: float) -> int:
        """This returns how many jobs have failed on the node, if that makes it bad, or else 0.

        A namespace whose jobs fail on more than `most_nodes` nodes says nothing about any of them.
        """
        while self._first and next(iter(self._first.values()))[0] + rule.within_seconds <= now:
            self._count(self._first.popitem(last=False)[1][1], -1)
        if failure.job in self._first:
            return 0
        self._first[failure.job] = now, failure
        self._count(failure, 1)
        namespaces = [
            each.namespace
            for each in self._on_node.get(failure.node, ())
            if len(self._nodes_of[each.namespace]) <= most_nodes
        ]
        bad = len(namespaces) >= rule.jobs and len(set(namespaces)) >= rule.namespaces
        return len(namespaces) if bad else 0

    def forget(self, node: str) -> None:
        """The node starts afresh. Its jobs still blame no other."""
        for failure in list(self._on_node.get(node, ())):
            self._count(failure, -1)
            self._first[failure.job] = self._first[failure.job][0], failure._replace(node="")

    def _count(self, failure: Failure, sign: int) -> None:
        if failure.node:
            enlist(self._on_node, failure.node, failure, sign)
            tally_in(self._nodes_of, failure.namespace, failure.node, sign)
