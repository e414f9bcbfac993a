"""Room, or a place in line, that is kept for a job whose pods are yet to be made again."""

import math
from enum import StrEnum

from msgspec import Struct

from gangline.model.pods import Grant, Shape
from gangline.model.quantity import Resources


class HoldReason(StrEnum):
    RESTART = "Restart"
    MOVE = "Move"
    SPARE = "Spare"
    GIVEN_BACK = "GivenBack"  # it keeps only its place in line
    TIME_LIMIT = "TimeLimit"  # it has gone to the back of the line


class Hold(Struct, frozen=True, kw_only=True, gc=False):
    """The key is the `identity` of the jobs that may use it."""

    key: str
    reason: HoldReason
    job: str  # its name, for users
    queue: str
    priority: int = 0
    since: float = 0.0  # the job counts as submitted then
    began: float = 0.0  # the start of the run that goes on in the held room
    backfilled_until: int = 0  # that run has the room only until then
    turn_until: int = 0  # it started on its queue's turn, which lasts until then


class Place(Struct, frozen=True, kw_only=True, gc=False):
    """This is the room of one pod, or one spare node."""

    name: str
    node: str
    shape: Shape
    charge: Resources  # what its queue paid for the pod
    grants: tuple[Grant, ...] = ()
    evictable: bool = True
    maker: str = ""  # the owner that is to make the successor
    until: float = math.inf  # a spare lasts as long as its gang


class RoomHold(Struct, frozen=True, gc=False):
    """This is a hold as the cluster records it. The key is the object's name."""

    key: str
    hold: Hold
    places: tuple[Place, ...]
    until: float


def spares_key(identity: str) -> str:
    """For a queue's spares, give its name after a slash. No job's identity starts so."""
    return f"{identity}/spares"
