"""What the ledger keeps about each pod and each job.

These structs are hidden from the garbage collector, whose full passes would stall a large
cluster. So the ledger must break the cycle between a Job and a PodInfo when it drops either.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from gangline.model.groups import Group
from gangline.model.pods import Grant, Phase, Pod
from gangline.model.quantity import Resources, add
from gangline.model.reasons import Refusal


class State(Enum):
    NOMINATED = auto()  # room is held for a pod that cannot start yet
    ASSUMED = auto()  # its bind is on the way
    BOUND = auto()
    RELEASING = auto()  # it is terminating, or we are evicting it


class Booking(Struct, frozen=True, gc=False):
    """A booking is the room that one pod holds on one node, with its devices and its cost."""

    row: int
    state: State
    charge: Resources
    grants: tuple[Grant, ...] = ()


class Account(Struct, eq=False, gc=False):
    """An account sums what the jobs of one queue and priority hold and want, in thousandths."""

    queue: str  # empty for pods that no queue answers for
    priority: int
    used: dict[str, int] = {}
    leaving: dict[str, int] = {}  # the part of `used` that is releasing
    nominated: dict[str, int] = {}  # the part of `used` that is only nominated
    demand: dict[str, int] = {}  # of every live pod, placed or not
    jobs: int = 0

    def pay(self, state: State, charge: Resources, sign: int) -> None:
        add(self.used, charge, sign)
        if state is State.RELEASING:
            add(self.leaving, charge, sign)
        elif state is State.NOMINATED:
            add(self.nominated, charge, sign)


class Reservation(Struct, frozen=True, gc=False):
    made: float
    start: float = math.inf  # when the room should be free, if run times say


class PodInfo(Struct, eq=False, gc=False):
    """This record holds a pod, its job, its booking, and how our attempts on it have gone."""

    pod: Pod
    job: "Job"
    charge: Resources = {}  # the least that its queue pays for it
    booking: Booking | None = None
    since: float = 0.0  # when we placed it
    refusal: Refusal | None = None  # what holds up this pod alone
    retry_at: float = 0.0  # after a refused bind or eviction
    failures: int = 0

    @property
    def placed(self) -> bool:
        booking = self.booking
        return booking is not None and booking.state in (State.ASSUMED, State.BOUND)

    @property
    def nominated(self) -> bool:
        return self.booking is not None and self.booking.state is State.NOMINATED

    @property
    def waiting(self) -> bool:
        pod = self.pod
        return (
            (self.booking is None or self.booking.state is State.NOMINATED)
            and pod.ours
            and not (pod.node or pod.terminating or pod.finished)
        )

    @property
    def counts(self) -> bool:
        """Whether it counts towards its gang's minimum."""
        return self.placed or (self.pod.phase is Phase.SUCCEEDED and not self.pod.terminating)

    @property
    def started(self) -> float:
        return self.pod.started or self.since or self.pod.created


class Job(Struct, eq=False, gc=False):
    """A job is what is scheduled as one: the pods of a PodGroup, or one pod with no group."""

    key: str
    account: Account
    grouped: bool
    group: Group | None = None
    pods: dict[str, PodInfo] = {}
    placed: int = 0
    admitted: bool = False
    started: bool | None = None  # whether it ever had its minimum bound; None when unknown
    refusal: Refusal | None = None
    reservation: Reservation | None = None
    releases: int = 0  # how often it was given back as a partial gang
    moves: int = 0  # how often its nomination has moved while it waits
    held_until: float = 0.0
    not_before: float = 0.0  # its last try was dear, so the next one waits
    overruns: int = 0  # how many searches for it, in a row, have run out of work

    @property
    def name(self) -> str:
        return "/".join(self.key.split("/")[:2])

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def queue(self) -> str:
        return self.account.queue

    @property
    def priority(self) -> int:
        return self.account.priority

    @property
    def minimum(self) -> int:
        return max(self.group.minimum, 1) if self.group else 1

    @property
    def created(self) -> float:
        if self.group:
            return self.group.created
        return min((info.pod.created for info in self.pods.values()), default=0.0)

    def waiting(self) -> list[PodInfo]:
        if self.placed == len(self.pods):
            return []
        return [info for info in self.pods.values() if info.waiting]


class Need(Struct, frozen=True):
    """How many more pods must be placed: in all, and of each task."""

    pods: int
    tasks: Mapping[str, int] = {}


class Least(Struct, frozen=True):
    """A parked job cannot start with less than these amounts, so less does not wake it.

    The other fields say what else it waits for.
    """

    on_a_node: Resources = {}  # what even its smallest pod requests
    in_all: Resources = {}  # what the pods that it needs request together
    charge: Resources = {}  # what its queue pays for those
    behind: tuple[Job, ...] = ()  # other queues' reservations, which give way if the shares shift
    overdue: bool = False
    planless: bool = False  # it may reserve, but pods or nominations blocked every plan
