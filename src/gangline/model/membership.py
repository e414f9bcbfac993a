"""What a pod's own metadata says about the workload that it belongs to."""

from msgspec import Struct

from gangline.model.nodes import Topology
from gangline.model.runs import NO_OPTIONS, RunOptions


class Wishes(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    """These are the scheduling labels and annotations of one object or pod template."""

    queue: str = ""
    queue_hints: tuple[str, ...] = ()  # other systems' queues, used if a Queue has that name
    priority_class: str = ""
    minimum: int = 0
    topology: Topology | None = None  # for the whole job
    own_topology: Topology | None = None  # for the pods of this template
    shares_topology: bool = False  # with the job's other templates
    segment_size: int = 0  # runs of so many ranks each share a domain
    segment_topology: Topology | None = None
    evictable: bool = True
    max_wait_seconds: float = 0.0
    options: RunOptions = NO_OPTIONS


NO_WISHES = Wishes()


class Membership(Struct, frozen=True, kw_only=True, gc=False):
    """A pod's place in its workload. With no owner, only its wishes count."""

    owner: str = ""  # the key of a Workload
    owner_uid: str = ""  # empty if the pod does not say
    role: str = ""
    replica: int = 0  # within its role: the Job of a JobSet, or a Ray replica of several hosts
    index: int | None = None  # within its replica
    part: str = ""  # the group of a LeaderWorkerSet, which is a job of its own
    attempt: str = ""  # pods of different attempts never count together
    size: int = 0  # of its gang, where the pod states it
    standalone: bool = False  # no object stands behind `owner`
    wishes: Wishes = NO_WISHES
