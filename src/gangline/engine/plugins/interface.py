"""The interfaces of a plugin. A new kind of constraint is one module that implements some of them.

A `Plugin` lives as long as the ledger. It may be any of `PreFilter` and `Checker` below, and of
`Index`, `Pricing` and `Capacity`, which the ledger declares. For each decision a `Checker` makes a
`Check` for some alike pods, which may be any of `Filter`, `Score` and `Allocator`. A check must
read the plugin's live state on each call, because trials book and remove pods between calls.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Rows, Vector
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.work import Cycle
from gangline.model.numa import Zones
from gangline.model.pods import Grant, Shape
from gangline.model.reasons import Reason, Refusal, Topic

UNLIMITED = 2**31
SCORE = 10_000  # the range of a score of weight 1


def offered(resource: str) -> Topic:
    """The topic is woken when something other than a node's allocatable may offer the resource."""
    return "resource", resource


def pods_by_shape(cycle: Cycle, job: Job) -> dict[Shape, list[PodInfo]]:
    """All the checks of a decision share this, or a job of many shapes would cost their square."""

    def sort() -> dict[Shape, list[PodInfo]]:
        cycle.budget.spend(len(job.pods) // 4)
        pods: dict[Shape, list[PodInfo]] = {}
        for info in job.pods.values():
            pods.setdefault(info.pod.shape, []).append(info)
        return pods

    return cycle.shared.fetch((pods_by_shape, job), sort)


class Obstacle(Struct, frozen=True):
    """These nodes cannot take the next pod. The text follows a count: "3 nodes <text>"."""

    nodes: Mask
    reason: Reason
    text: str
    wake: tuple[Topic, ...] = ()
    new_too: bool = False  # it would keep the pod off a new node that is like these


class Check:
    """A check is one plugin's view of some alike pods. Its flags say which shortcuts are safe."""

    # A booking on one node can change the answers on another, so pods go one at a time.
    coupled = False
    # A score can fall as a node fills, or `choose` must see each booking before the next pick.
    stepwise = False
    # Its answers follow from the node's free resources and from `room`, so two nodes that are
    # equal in those are interchangeable.
    plain = False
    # These topics are woken by a change that may let the pods fit, whatever took the blame.
    wake: tuple[Topic, ...] = ()
    # `wake` is complete, so although the check is coupled its pods need not wake at every booking.
    precise = False
    # One answer for all nodes costs about this many simple passes over them, as for several terms.
    passes = 1
    # Time alone changes its answers then.
    until = math.inf


class Filter(Check, ABC):
    """A check that limits where the pods may go. It answers for all nodes at once."""

    # Alike pods can get different answers from `gate` or `choose`. Such a check is also coupled.
    personal = False
    # Its plugin returns it again for later decisions. Until the nodes change, its `room` on a node
    # changes only with the bookings there, so the answers for the other nodes are kept.
    lasting = False
    # What keeps `ceiling` low, in words, where the size of the nodes does not explain it.
    rationing = ""

    @abstractmethod
    def room(self, rows: Rows) -> Vector:
        """This returns at most how many more pods fit on each node. Booking never raises it."""

    @abstractmethod
    def ceiling(self) -> Vector:
        """This returns at most how many pods would fit on each node if nothing were booked."""

    @abstractmethod
    def why(self, info: PodInfo) -> Iterable[Obstacle]:
        """This names every node that `room`, `gate` or `choose` refuses to the pod, by cause."""

    def room_at(self, row: int) -> int:
        """This is `room` for one node. A filter overrides it where it can do without vectors."""
        return int(self.room(np.array([row]))[0])

    def has_room(self, row: int) -> bool:
        """An allocator may answer more cheaply than `room_at`, and leave the rest to `choose`."""
        return self.room_at(row) > 0

    def uncordoned(self) -> Vector:
        """This returns what `ceiling` would be if no node were cordoned, booked or excluded."""
        return self.ceiling()

    def postpone(self, start: float | None) -> None:
        """The pods would start only then, which may close more nodes. None undoes every call."""

    def after_eviction(self) -> Vector:
        """This is `ceiling`, less the nodes where no eviction could help.

        For example, evicting pods never creates the pod that an affinity term needs.
        """
        return self.ceiling()

    def most_in(self, room: Vector) -> int:
        """A coupled filter says how many pods it allows in all, if evictions made this room."""
        return UNLIMITED

    def colocation(self) -> Vector | None:
        """If the pods must share a domain that is yet to be chosen, this gives each node's."""
        return None

    def follows(self, info: PodInfo) -> bool:
        """This says whether the pods must be in the same domain as this other pod of their job."""
        return False

    def limit(self) -> int:
        """A coupled filter says at most how many more pods fit in all, if less than its `room`."""
        return UNLIMITED

    def gate(self, info: PodInfo) -> Mask | None:
        """A coupled filter says where this pod may go next. A later booking may open a node."""
        return None

    def admits(self, sample: PodInfo, row: int) -> bool:
        """This says whether the pod, or else one like it, may go to the node next."""
        gate = self.gate(sample)
        return gate is None or bool(gate[row])

    def freedom(self, info: PodInfo) -> int:
        """A personal filter says on at most how many nodes this pod could ever go."""
        return UNLIMITED


class FixedFilter(Filter, ABC):
    """A filter that no booking changes, such as a node selector. A subclass sets `_room`."""

    plain = True
    _room: Vector

    def room(self, rows: Rows) -> Vector:
        return self._room[rows]

    def room_at(self, row: int) -> int:
        return self._room.item(row)

    def ceiling(self) -> Vector:
        return self._room


class Score(Check, ABC):
    """A check that ranks the nodes."""

    @abstractmethod
    def score(self, rows: Rows) -> Vector | None:
        """This returns a score for each node, higher being better, or None if all are equal."""

    def preference(self, rows: Rows) -> Vector | None:
        """This is the part of the score that says where the pod belongs, not how well it packs."""
        return self.score(rows) if self.coupled else None


class Allocator(Check, ABC):
    """A check that gives each pod something with its node, such as a device or a volume."""

    @abstractmethod
    def choose(self, info: PodInfo, row: int) -> tuple[Grant, ...] | None:
        """This returns what the pod gets on the node, or None to veto it. It changes nothing."""

    def choices(self, info: PodInfo, row: int) -> Iterable[tuple[Grant, ...]]:
        """This yields every answer of `choose` that a gang may try, best first."""
        chosen = self.choose(info, row)
        return () if chosen is None else (chosen,)

    def choose_in(self, info: PodInfo, row: int, zones: Zones) -> tuple[Grant, ...] | None:
        """This is `choose`, among the devices of these NUMA nodes."""
        return self.choose(info, row)


class Aligner(Check, ABC):
    """A check that has the allocators give a pod its devices from the same NUMA nodes."""

    @abstractmethod
    def zones(self, row: int) -> Iterable[Zones | None]:
        """This yields the sets of NUMA nodes to try, best first. None stands for any."""

    @abstractmethod
    def apart(self, nodes: Mask) -> Obstacle:
        """These nodes have the devices, but in none of those sets."""


class Plugin:
    """The ledger makes one of each plugin when it is made itself."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger


class PreFilter(Plugin, ABC):
    """A plugin that looks at each pod before any node is looked at."""

    @abstractmethod
    def prefilter(self, info: PodInfo) -> Refusal | Hashable:
        """This refuses the pod, or returns a token.

        Pods of one shape with equal tokens share a check, and may share a verdict.
        """


class TimedPreFilter(Plugin, ABC):
    """A plugin that tells pods apart by something that depends on the time."""

    @abstractmethod
    def prefilter_at(self, now: float) -> Callable[[PodInfo], Hashable] | None:
        """This returns what gives each pod a token, as `prefilter` does, if any pod needs one."""


class Preparer(Plugin, ABC):
    """A plugin whose `prefilter` needs something that is dear to work out, but can be kept."""

    @abstractmethod
    def prepare(self, job: Job, work: int) -> bool:
        """This does about so much of that for the job's pods, and says whether all is done."""


class Deferrer(Plugin, ABC):
    """A plugin that needs an answer from outside before a job can be decided."""

    @abstractmethod
    def defer(self, job: Job) -> Refusal | None:
        """The job keeps its nominations meanwhile. Whoever brings the answer wakes it."""


class Checker(Plugin, ABC):
    """A plugin that has a say in where pods go."""

    @abstractmethod
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        """This returns the check for the pod and those like it, or None if there is none."""
