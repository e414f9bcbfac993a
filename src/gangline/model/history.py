"""What is recorded of each job. Times are Unix seconds.

Any replica may send any record any number of times, so each names what it is about.
"""

import re
from enum import StrEnum
from typing import Literal

from msgspec import Struct

# A file's name that matches is more likely a mistyped database, and must not be repeated.
CREDENTIALS = re.compile(r"password\s*=|:.*@")


class Outcome(StrEnum):
    """How a pod ended. Of a job's last pods, the one that comes first here speaks for the job."""

    EVICTED = "Evicted"
    FAILED = "Failed"
    SUCCEEDED = "Succeeded"
    DELETED = "Deleted"
    UNKNOWN = "Unknown"  # it went while nothing was recorded


class JobRecord(Struct, gc=False, kw_only=True):
    id: int  # negative while its group, and so the job that it really is, is not known
    namespace: str
    name: str
    alias: str  # another name that users know it by, such as its owner's
    kind: str
    queue: str
    priority: int
    submitted: float
    stated_seconds: float
    as_of: float  # the later of two records prevails
    ended: float | None = None


class Run(Struct, gc=False, kw_only=True):
    """A run is one pod's time on its node."""

    uid: str
    job: int
    pod: str
    node: str
    queue: str
    namespace: str
    model: str = ""
    gpus: float = 0.0
    devices: str = ""  # their IDs, with commas between
    # Other pods may use the same ResourceClaims, which then count once.
    claims: str | None = None
    claimed_gpus: float = 0.0  # the part of `gpus` that is theirs
    started: float
    ended: float | None = None
    estimated: bool = False  # nobody saw it end, so `ended` is when it was last known to run
    outcome: str = ""
    reason: str = ""  # of its DisruptionTarget condition
    lost_from: float | None = None  # its work from then on was thrown away


class Event(Struct, gc=False, kw_only=True):
    """A job waits for a new reason, or one of its pods was evicted."""

    job: int
    key: str  # the evicted pod's UID, or the resourceVersion that gave the reason
    at: float
    reason: str
    message: str
    pod: str = ""  # set for an eviction
    beneficiary: str = ""


class Census(Struct, gc=False):
    """These pods and jobs exist. Any other that the database has as running has ended."""

    pods: frozenset[str]
    jobs: frozenset[int]
    after_gap: bool  # the sender has just started, or has dropped records
    dropped: int = 0


class Batch(Struct, gc=False):
    at: float  # the sender has reported all that it saw until then
    jobs: list[JobRecord] = []
    runs: list[Run] = []
    events: list[Event] = []
    census: Census | None = None

    def __len__(self) -> int:
        return len(self.jobs) + len(self.runs) + len(self.events) + (self.census is not None)


class Wanted(Struct, kw_only=True, tag=True):
    """This asks for the lives of the latest jobs that existed during a span."""

    since: float
    until: float
    limit: int
    name: str = ""
    namespace: str = ""
    queue: str = ""


class UsageWanted(Struct, kw_only=True, tag=True):
    since: float
    until: float
    by: list[Literal["queue", "namespace", "model"]]
    queue: str = ""
    namespace: str = ""
    model: str = ""


class Reading(Struct):
    location: str
    tenant: str  # if set, other namespaces' names are left out
    wanted: Wanted | UsageWanted
