"""The ledger together with what is derived from it on demand."""

from functools import cached_property

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.network import NetworkTree
from gangline.engine.ledger.running import RunningPods
from gangline.engine.quota.queues import Queues


class ClusterState:
    """This holds the ledger, and builds the queue tree and the network tree when first read."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.running = RunningPods(ledger)
        # By budget: the pods that we evicted and that its status may not reflect yet.
        self.disrupted: dict[str, set[str]] = {}

    @cached_property
    def queues(self) -> Queues:
        return Queues(self.ledger)

    @cached_property
    def tree(self) -> NetworkTree:
        return NetworkTree(self.ledger)

    def forget_queues(self) -> None:
        self.__dict__.pop("queues", None)

    def forget_tree(self) -> None:
        self.__dict__.pop("tree", None)
