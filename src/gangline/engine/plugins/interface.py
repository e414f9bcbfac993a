"""The interface of a placement rule. A new kind of constraint is one module that implements it.

A `Plugin` lives as long as the ledger and keeps whatever index it needs. A `Check` is that rule
applied to some alike pods during one decision. A check must read the rule's live state on each
call, because trials book and lift pods between calls.
"""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.nodes import Mask, Rows, Vector
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.model.pods import Grant, Pod
from gangline.model.quantity import Resources
from gangline.model.reasons import Reason, Refusal, Topic

if TYPE_CHECKING:
    from gangline.engine.ledger.ledger import Ledger

UNLIMITED = 2**31
SCORE = 10_000  # the range of a score of weight 1


def offered(resource: str) -> Topic:
    """Woken when something other than a node's own allocatable may offer an extended resource."""
    return "resource", resource


class Obstacle(Struct, frozen=True):
    """Nodes that cannot take the next pod. The text follows a count: "3 nodes: <text>"."""

    nodes: Mask
    reason: Reason
    text: str
    wake: tuple[Topic, ...] = ()


class Check:
    # A booking on one node can change the answers on another, so pods go one at a time.
    coupled = False
    # Alike pods can get different answers from `gate` or `choose`. Implies `coupled`.
    personal = False
    # A score can fall as a node fills, or `choose` must see each booking before the next pick.
    stepwise = False
    # Its answers follow from the node's free resources and from `room`, so two nodes that are
    # equal in those are interchangeable.
    plain = False
    # Woken by a change that may let these pods fit, whichever obstacle took the blame.
    wake: tuple[Topic, ...] = ()
    # `wake` is complete, so although it is coupled its pods need not wake at every booking.
    precise = False
    # What keeps `ceiling` low, in words, where the size of the nodes does not explain it.
    rationing = ""

    def room(self, rows: Rows) -> Vector | None:
        """At most how many more of these pods fit on each node. Booking never raises it."""
        return None

    def room_at(self, row: int) -> int:
        room = self.room(np.array([row]))
        return UNLIMITED if room is None else int(room[0])

    def ceiling(self) -> Vector | None:
        """At most how many would fit on each node if nothing were booked."""
        return None

    def uncordoned(self) -> Vector | None:
        """What `ceiling` would be if no node were draining."""
        return self.ceiling()

    def limit(self) -> int:
        """At most how many more fit in all, where that is less than the sum of `room`."""
        return UNLIMITED

    def freedom(self, info: PodInfo) -> int:
        """For a personal check, on at most how many nodes this pod could ever go."""
        return UNLIMITED

    def gate(self, info: PodInfo) -> Mask | None:
        """Where this pod may go next. Unlike `room`, a later booking may open a node."""
        return None

    def admits(self, sample: PodInfo, row: int) -> bool:
        """Whether this pod, or else one alike, may go to a node next."""
        gate = self.gate(sample)
        return gate is None or bool(gate[row])

    def score(self, rows: Rows) -> Vector | None:
        return None

    def choose(self, info: PodInfo, row: int) -> tuple[Grant, ...] | None:
        """What the pod gets on this node, or None to veto the node. Changes nothing."""
        return ()

    def choices(self, info: PodInfo, row: int) -> Iterable[tuple[Grant, ...]]:
        """Every answer of `choose` that a gang may try when it backtracks, best first."""
        chosen = self.choose(info, row)
        return () if chosen is None else (chosen,)

    def why(self, info: PodInfo) -> Iterable[Obstacle]:
        """Every node that `room`, `gate` or `choose` refuses to this pod now, by cause."""
        return ()


class Plugin:
    def __init__(self, ledger: "Ledger") -> None:
        self.ledger = ledger

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        """An object other than a pod came, changed or went. Returns the topics to wake.

        For a node, its row still exists. Topic (type, key) is woken without asking.
        A job among the topics is tried afresh.
        """
        return ()

    def note(self, info: PodInfo, old: Pod | None, new: Pod | None) -> None:
        """A pod with claims or with terms about other pods came, changed or went.

        It is not booked just now.
        """

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        """Count a booking in (1) or out (-1). Counts must commute: a rollback reorders them."""

    def released(self, info: PodInfo, booking: Booking) -> Iterable[Topic]:
        """A pod with volumes no longer has this booking, for good. Returns the topics to wake."""
        return ()

    def news(self) -> Iterable[Topic]:
        """The topics that the counts since the last call wake. No trial is open."""
        return ()

    def charge(
        self, info: PodInfo, row: int | None, grants: tuple[Grant, ...], charge: Resources
    ) -> Resources:
        """Correct what a queue pays for a pod on a node, or with no row the least it would pay.

        When the answer changes for a pod, the rule has the ledger reprice it.
        """
        return charge

    def capacity(self, total: dict[str, int]) -> None:
        """Add or correct what the queues have to share, in thousandths."""

    def prepare(self, info: PodInfo) -> Refusal | Hashable:
        """Refuse a pod before any node is looked at, or return a token.

        Pods of one shape with equal tokens share a check, and may share a verdict.
        """
        return None

    def check(self, info: PodInfo) -> Check | None:
        """The check for this pod and those alike, or None if the rule has nothing to say."""
        return None
