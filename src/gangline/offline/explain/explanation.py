"""What `explain` answers, as its JSON has it."""

from enum import StrEnum

from msgspec import Struct

from gangline.engine import Fragmentation
from gangline.model.api import Json
from gangline.model.reasons import Reason
from gangline.offline.explain.suggestions import Suggestion
from gangline.offline.plan import Eviction


class State(StrEnum):
    RUNNING = "Running"
    STARTING = "Starting"  # the scheduler would place it now
    WAITING = "Waiting"
    ADMITTED = "Admitted"  # a group whose pods are still to be created
    FINISHED = "Finished"


class Place(Struct):
    pod: str
    node: str
    devices: list[Json]


class Step(Struct):
    nodes: int  # ruled out
    left: int
    reason: Reason
    text: str


class Funnel(Struct):
    """For the pods that are like `pod`."""

    pod: str
    pods: int
    nodes: int
    steps: list[Step]
    room: int  # for at most this many


class Quota(Struct):
    """In CPUs, bytes and counts."""

    queue: str
    resource: str
    needed: float
    used: float
    deserved: float | None
    capability: float | None


class Rival(Struct):
    job: str
    queue: str
    priority: int
    pods: int
    state: State
    reserved: bool  # room is held for it


class Hold(Struct):
    """The room for pods that a group has yet to create, in CPUs, bytes and counts."""

    resources: dict[str, float]
    nodes: list[str]  # none while the group waits
    until: str | None


class Explanation(Struct, rename="camel", kw_only=True):
    job: str
    state: State
    queue: str
    priority: int
    minimum: int
    pods: int
    waiting: int
    reason: Reason | None = None
    message: str = ""
    domain: str = ""
    places: list[Place] = []
    hold: Hold | None = None
    evictions: list[Eviction] = []
    funnels: list[Funnel] = []
    quota: list[Quota] = []
    reclaim: list[str] = []  # its grounds, and what stands in the way
    preempt: list[str] = []  # the same, for its own queue's pods
    in_the_way: Fragmentation | None = None
    past_use: list[str] = []  # who goes first for having used less
    ahead: list[Rival] = []
    ahead_count: int = 0
    expected_start: str | None = None
    suggestions: list[Suggestion] = []
    notes: list[str] = []
