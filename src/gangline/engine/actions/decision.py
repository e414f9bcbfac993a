"""What the engine hands to its caller, after a job's turn or a piece of upkeep."""

import math

from msgspec import Struct

from gangline.engine.ledger.records import Booking, Job, Least, PodInfo
from gangline.model.maintenance import NodeWindow
from gangline.model.reasons import Refusal
from gangline.model.runs import Purpose


class Decision(Struct):
    """What one turn did for a job. The ledger already shows it, and the caller carries it out."""

    job: Job
    placed: list[PodInfo] = []
    victims: dict[PodInfo, str] = {}  # with why each was chosen
    purpose: Purpose = Purpose.PREEMPT  # for any other, `job` may be the victims' own
    moves: dict[PodInfo, Booking] = {}  # where the victims' successors are to go
    window: NodeWindow | None = None  # that evicts the victims
    ends_move: bool = False  # its pods are such successors
    lost_holds: set[Job] = set()  # victims whose room for later pods has been taken already
    displaced: dict[Job, float] = {}  # whose reserved nodes it took, and when each may plan anew
    moved: bool = False  # it evicted nobody more, yet its nominations are not what they were
    backfilled_until: float = 0.0
    turn_until: float = 0.0  # past use let it start above its queue's share
    began: float = 0.0  # its pods carry on a run that started then
    notices: dict[PodInfo, tuple[float, str]] = {}  # when and why these pods will have to end
    withdrawn: list[PodInfo] = []  # the notices that these pods have had no longer hold
    borrowed: bool = False  # its pods are placed in room that is held for another job
    ungated: list[PodInfo] = []  # their queue allocation gate is to be removed
    refusal: Refusal | None = None
    unresolvable: bool = False  # no amount of waiting would help
    waits: bool = False  # nothing was decided: the job waits for its search, or for its next try
    retry_at: float = math.inf
    least: Least = Least()  # less room than this is not worth another try
