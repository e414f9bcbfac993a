"""The interface of a kind of upkeep. A new one is a module, and a row in `registry.py`."""

import math
from collections.abc import Mapping
from typing import Protocol, TypeVar

from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.state import ClusterState
from gangline.model.pods import Pod
from gangline.model.policy import Order
from gangline.model.reasons import Refusal, Topic

U = TypeVar("U", bound="Upkeep")


class Door(Protocol):
    """This is the part of the engine through which upkeep changes things."""

    @property
    def places(self) -> Mapping[Job, tuple[str, Order]]: ...
    def upkeep(self, kind: type[U]) -> U: ...
    def put_pod(self, pod: Pod) -> PodInfo: ...
    def remove_pod(self, uid: str) -> None: ...
    def put(self, new: object, key: str) -> None: ...
    def remove(self, kind: type, key: str) -> None: ...
    def wake(self, *topics: Topic) -> None: ...
    def refusal(self, pod_or_job: PodInfo | Job) -> Refusal | None: ...


class Upkeep:
    """The engine makes one of each. They are called often, so they must be cheap when unused.

    A standby is told of changes too, but never reviews: what it gathers must stay bounded.
    """

    def __init__(self, state: ClusterState, door: Door) -> None:
        self.state, self.ledger, self.door = state, state.ledger, door
        self.unfinished: Job | None = None  # a long review has paused at this job

    def object_changed(self, kind: type, key: str) -> None:
        """The ledger has a new version of an object other than a pod, or a new Policy."""

    def pod_terminating(self, info: PodInfo) -> None:
        """A bound pod is about to be updated as terminating."""

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        """A pod is about to be updated as finished, or removed. `last` is its last state."""

    def pod_reprieved(self, info: PodInfo) -> None:
        """A victim stays after all."""

    def decided(self, decision: Decision, now: float) -> None:
        """This sees each decision, which the ledger already shows, before the caller does."""

    def forget(self) -> None:
        """Nobody will carry out the decisions so far, as in a trial or in shadow mode."""

    def stand_by(self, now: float) -> None:
        """A standby calls this every second or so, in place of `review`."""

    def take_over(self, now: float) -> None:
        """This process has just become the leader."""

    def next_alarm(self) -> float:
        return math.inf

    def review(self, now: float) -> Decision | None:
        """This is called before each turn. It may mark pods as releasing, and return them."""
        return None
