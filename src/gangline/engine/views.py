"""What other packages may read of the ledger. Only the engine changes it."""

from collections.abc import Collection, Mapping
from typing import Protocol, TypeVar

from msgspec import Struct

from gangline.engine.ledger.nodes import Mask, Nodes, Vector
from gangline.engine.ledger.records import Account, Job, PodInfo
from gangline.engine.ledger.rules import Rules
from gangline.engine.plugins.interface import Obstacle
from gangline.model.policy import Policy

T = TypeVar("T")


class LedgerView(Protocol):
    """The ledger without the methods that change it. `Ledger` describes the fields."""

    @property
    def policy(self) -> Policy: ...
    @property
    def nodes(self) -> Nodes: ...
    @property
    def allocatable(self) -> Mapping[str, Vector]: ...
    @property
    def free(self) -> Mapping[str, Vector]: ...
    @property
    def pods(self) -> Mapping[str, PodInfo]: ...
    @property
    def jobs(self) -> Mapping[str, Job]: ...
    @property
    def pods_on_node(self) -> Mapping[int, Collection[PodInfo]]: ...
    @property
    def nominations(self) -> Mapping[Job, Collection[PodInfo]]: ...
    @property
    def accounts(self) -> Mapping[str, Mapping[int, Account]]: ...
    @property
    def foreign(self) -> Mapping[str, int]: ...
    @property
    def held(self) -> Mapping[str, Collection[PodInfo]]: ...
    @property
    def rules(self) -> Rules: ...
    def all(self, kind: type[T]) -> Mapping[str, T]: ...
    def keys(self) -> list[tuple[type, str]]: ...
    def node_of(self, info: PodInfo) -> str: ...
    def plugin(self, kind: type[T]) -> T: ...


class Survey(Struct, frozen=True):
    """How the nodes stand for some alike pods that wait. The vectors are by row."""

    pods: list[PodInfo]
    funnel: list[tuple[Obstacle, int]]  # each obstacle, and how many more nodes it rules out
    selected: Mask  # the nodes that match their node selector and affinity
    room: Vector
    ceiling: Vector  # what `room` would be if nothing were booked
    most: int  # at most how many of them fit now, in all
