"""What the ledger tells its plugins, and what it asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from gangline.engine.ledger.nodes import Thousandths
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.model.pods import Grant, Pod
from gangline.model.quantity import Resources
from gangline.model.reasons import Topic


class Index:
    """A plugin that keeps its own counts, such as the host ports in use on each node."""

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        """The ledger counts a booking in (1) or out (-1).

        Counts must commute, because a rollback does not undo them in order.
        """

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        """An object other than a pod came, changed or went. This returns the topics to wake.

        A deleted node still has its row. The topic (type, key) is woken anyway, and a job that is
        returned as a topic is tried afresh.
        """
        return ()

    def note(self, info: PodInfo, old: Pod | None, new: Pod | None) -> None:
        """A pod with claims or inter-pod terms came, changed or went. It is not booked just now."""

    def released(self, info: PodInfo, booking: Booking) -> Iterable[Topic]:
        """A pod with volumes has lost this booking for good. This returns the topics to wake."""
        return ()

    def news(self) -> Iterable[Topic]:
        """This returns the topics that the counts since the last call wake. No trial is open."""
        return ()


class Pricing(ABC):
    """A plugin that corrects what queues pay, as a share costs only part of a card."""

    @abstractmethod
    def charge(
        self, info: PodInfo, row: int | None, grants: tuple[Grant, ...], charge: Resources
    ) -> Resources:
        """This returns what a queue pays for a pod on a node or, with no row, the least it could.

        When the answer for a pod changes, the plugin must call `Ledger.reprice`.
        """

    def shared_charge(self, infos: Sequence[PodInfo]) -> Resources:
        """This returns what queues pay for things that these booked pods share with others."""
        return {}


class Capacity(ABC):
    """A plugin that knows of something for the queues to share."""

    @abstractmethod
    def capacity(self, total: dict[str, int]) -> None:
        """The plugin adds to, or corrects, the cluster's total of each resource, in thousandths."""

    @abstractmethod
    def by_node(self, resource: str, amounts: Thousandths) -> None:
        """The plugin adds to, or corrects, how much of one resource each node has."""
