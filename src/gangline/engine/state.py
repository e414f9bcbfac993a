"""The ledger together with what is derived from it on demand."""

from functools import cached_property

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.moves import MoveLimits
from gangline.engine.ledger.network import NetworkTree
from gangline.engine.ledger.running import RunningPods
from gangline.engine.quota.past_use import PastUse
from gangline.engine.quota.queues import Queues
from gangline.model.groups import DisruptionBudget, Queue
from gangline.model.nodes import HyperNode
from gangline.model.policy import Policy


class ClusterState:
    """This holds the ledger, and builds the queue tree and the network tree when first read."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.running = RunningPods(ledger)
        self.past = PastUse(ledger)
        # By budget: the pods that we evicted and that its status may not reflect yet.
        self.disrupted: dict[str, set[str]] = {}
        self.resized = True  # the capacity may have changed; for the loop to reset
        self.moves = MoveLimits()
        self._tree: NetworkTree | None = None
        self._had_rules = ledger.rules.in_use
        self._layout = 0  # of the nodes, when the tree was built

    @cached_property
    def queues(self) -> Queues:
        return Queues(self.ledger, self.past)

    @property
    def tree(self) -> NetworkTree:
        if self._tree is None or self._layout != self.ledger.nodes.layout:
            self._tree, self._layout = NetworkTree(self.ledger), self.ledger.nodes.layout
        return self._tree

    def changed(self, kind: type) -> None:
        """This drops what is derived from objects of a kind. The nodes track their own changes."""
        if kind is HyperNode or kind is Policy:
            self._tree = None
        if kind is DisruptionBudget:
            self.running.budgets_changed = True
        if kind is Queue or kind is Policy:
            self.forget_queues()
            if self._had_rules or self.ledger.rules.in_use:  # pods' ends and vetoes follow them
                self.running.note(self.ledger.pods.values())
            self._had_rules = self.ledger.rules.in_use

    def forget_capacity(self) -> None:
        self.resized = True
        if "queues" in self.__dict__:
            self.queues.forget()

    def forget_queues(self) -> None:
        self.__dict__.pop("queues", None)
