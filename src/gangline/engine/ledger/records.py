"""What the ledger keeps about each pod and each job.

These structs are hidden from the garbage collector, whose full passes would stall a large
cluster. So the ledger must break the cycle between a Job and a PodInfo when it drops either.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto
from sys import intern

from msgspec import Struct

from gangline.engine.ledger.headcount import Member, Members, SubgroupKey
from gangline.model.groups import Group
from gangline.model.holds import Hold
from gangline.model.pods import Grant, Phase, Pod
from gangline.model.quantity import Resources, add
from gangline.model.reasons import Reason, Refusal
from gangline.model.runs import RunOptions, least_time
from gangline.model.selectors import matches

# A pod with a longer cooldown counts as work that cannot be evicted.
LONGEST_COOLDOWN_SECONDS = 3600.0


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
    reserved: bool = False  # it is nominated for a reservation, and nobody was evicted for it


class Account(Struct, eq=False, gc=False):
    """An account sums what the jobs of one queue and priority hold and want, in thousandths."""

    queue: str  # empty for pods that no queue answers for
    priority: int
    used: dict[str, int] = {}
    leaving: dict[str, int] = {}  # the part of `used` that is releasing
    nominated: dict[str, int] = {}  # the part of `used` that is only nominated
    reserved: dict[str, int] = {}  # the part of `nominated` that is only reserved
    demand: dict[str, int] = {}  # of every live pod, placed or not
    unfit: dict[str, int] = {}  # the part of `demand` that can never fit
    jobs: int = 0

    def pay(self, booking: Booking, charge: Resources, sign: int) -> None:
        add(self.used, charge, sign)
        if booking.state is State.RELEASING:
            add(self.leaving, charge, sign)
        elif booking.state is State.NOMINATED:
            add(self.nominated, charge, sign)
            if booking.reserved:
                add(self.reserved, charge, sign)

    def holds(self, resource: str, settled: bool) -> int:
        used = self.used.get(resource, 0)
        return used - self.leaving.get(resource, 0) if settled else used

    def claims(self, resource: str) -> int:
        return self.holds(resource, True) - self.reserved.get(resource, 0)


class Reservation(Struct, frozen=True, gc=False):
    made: float
    start: float = math.inf  # when the room should be free, if run times say
    firm: bool = False  # it keeps nodes that were added for the gang, so it gives way to nobody


class Seniority(Struct, frozen=True, gc=False):
    """This is a waiting job's rank among its priority. pending/seniority.py works it out."""

    passable: bool = True  # smaller and shorter jobs go before it
    gpu_seconds: float = math.inf
    time: float = math.inf
    passed_until: float = math.inf  # when its rank is to be worked out again
    size: float = 0.0  # in GPUs
    promised_seconds: float = 0.0  # its rank rests on this run time, which only we can enforce

    @property
    def order(self) -> tuple[bool, float, float]:
        return self.passable, self.gpu_seconds, self.time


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
    evicted: bool = False  # we have decided that it goes
    moved: bool = False  # it was placed as a moved pod's successor, which outlasts a failed bind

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
    def stands_in(self) -> bool:
        """A trial has taken this running pod off its node, to see where its successor could go."""
        pod = self.pod
        return self.booking is None and bool(pod.node) and not (pod.terminating or pod.finished)

    @property
    def counts(self) -> bool:
        """Whether it counts towards its gang's minimum."""
        return self.placed or (self.pod.phase is Phase.SUCCEEDED and not self.pod.terminating)

    @property
    def evictable(self) -> bool:
        """This says whether its queue pays for it as work that can be evicted."""
        pod, group = self.pod, self.job.group
        if pod.terms:
            return pod.terms.evictable
        patient = pod.cooldown_seconds <= LONGEST_COOLDOWN_SECONDS
        return pod.evictable and patient and (group is None or group.evictable)

    @property
    def bound_priority(self) -> int:
        return self.pod.terms.priority if self.pod.terms else self.pod.priority

    @property
    def precedence(self) -> tuple[int, int]:
        """Of a job's pods, the lowest get their room first."""
        wishes = self.job.group and self.job.group.task_topology
        return -self.pod.task_priority, wishes.order.get(self.pod.task, 0) if wishes else 0

    @property
    def options(self) -> RunOptions:
        group = self.job.group
        return self.pod.options.over(group.options) if group else self.pod.options

    @property
    def stated_seconds(self) -> float:
        """This is the run time that its owner has stated, or 0."""
        return least_time(self.pod.run_seconds, self.options.run_seconds or 0)

    @property
    def started(self) -> float:
        return self.pod.started or self.since or self.pod.created

    @property
    def began(self) -> float:
        """This is when its run started, for time limits and the minimum run time."""
        return (self.pod.terms and self.pod.terms.began) or self.started

    @property
    def subgroup(self) -> SubgroupKey | None:
        group, labels = self.job.group, self.pod.labels
        if group:
            for index, policy in enumerate(group.subgroups):
                values = tuple([labels[key] for key in policy.keys if key in labels])
                if len(values) == len(policy.keys) and (
                    not policy.selector or matches(policy.selector, labels)
                ):
                    return index, values
        return None

    def as_member(self, has_subgroups: bool) -> Member:
        pod, booking = self.pod, self.booking
        placed, finished = booking if self.placed else None, pod.finished
        subgroup = self.subgroup if has_subgroups else None
        has_devices = bool(pod.claims or pod.shape.cards) or "/" in "".join(pod.shape.requests)
        return Member(
            (pod.task, subgroup, pod.priority, pod.created, self.bound_priority, has_devices),
            placed is not None or self.counts,
            placed is None and self.waiting,
            bool(pod.gates),
            bool(pod.node),
            finished,
            booking is not None and booking.state is State.RELEASING,
            pod.phase if finished or not pod.terminating else None,
            placed.row if placed else None,
            placed.charge if placed else {},
        )


class Job(Struct, eq=False, gc=False):
    """A job is what is scheduled as one: the pods of a PodGroup, or one pod with no group."""

    key: str
    account: Account
    grouped: bool
    group: Group | None = None
    pods: dict[str, PodInfo] = {}
    placed: int = 0
    extra: int = 0  # it needs this many pods beyond its group's minimum, to hold minResources
    named_queue: str = ""  # the queue that it asks for, which it may not be in
    pods_queues: dict[str, int] = {}  # how many of a group's pods name each queue
    bound_in: dict[str, int] = {}  # by queue: its unfinished pods that have terms
    scheduled: int = 0  # those of them that we bound
    follows_pods: bool = False  # its priority depends on its pods'
    admitted: bool = False
    started: bool | None = None  # whether it ever had its minimum bound; None when unknown
    refusal: Refusal | None = None
    reservation: Reservation | None = None
    seniority: Seniority = Seniority()  # as of when it last went in line
    ranks: tuple[float, ...] = ()  # from the policies in Python, as of then too
    hold: Hold | None = None  # what is kept for it, as of when it last went in line
    protected_until: float = 0.0  # by its queue's minimum run time
    provisioning: str = ""  # for users: whether it asks an autoscaler for nodes
    asks_nothing_for: Reason | None = None  # it makes no request while it waits for this reason
    releases: int = 0  # how often it was given back as a partial gang
    moves: int = 0  # how often its nomination has moved while it waits
    held_until: float = 0.0
    unfit: tuple[Account, Resources] | None = None  # its demand, if it can never fit
    not_before: float = 0.0  # its last try was dear, so the next one waits
    overruns: int = 0  # how many searches for it, in a row, have run out of work
    next_look: float = 0.0  # it has many waiting pods, which need not be checked again before this
    looked_at: int = 0  # how many pods waited at its last turn
    # The counts are made when first read. After that only the pods that changed are read again.
    _members: Members[PodInfo] | None = None
    uncounted: dict[PodInfo, None] | None = None
    namespace: str = ""  # it follows from the key

    def __post_init__(self) -> None:
        self.namespace = intern(self.key.partition("/")[0])

    @property
    def name(self) -> str:
        return "/".join(self.key.split("/")[:2])

    @property
    def queue(self) -> str:
        return self.account.queue

    @property
    def priority(self) -> int:
        return self.account.priority

    @property
    def indivisible(self) -> bool:
        """Its pods are evicted all together if its group says so, or if its minimum is unknown."""
        group = self.group
        return group.indivisible or bool(group.problem) if group else self.grouped

    @property
    def minimum(self) -> int:
        return max(self.group.minimum, 1) + self.extra if self.group else 1

    @property
    def identity(self) -> str:
        """A job that is made again has the same, though its key may differ."""
        if self.grouped:
            return (self.group and self.group.identity) or self.key
        return next((info.pod.maker for info in self.pods.values()), "")

    @property
    def created(self) -> float:
        if self.hold:
            return self.hold.since
        if self.group:
            return self.group.created
        if self.grouped:
            return self.members.created.value
        return min((info.pod.created for info in self.pods.values()), default=0.0)

    @property
    def members(self) -> Members[PodInfo]:
        """These are the counts of its pods. Do not keep them across a change to the ledger."""
        members, policies = self._members, self.group.subgroups if self.group else ()
        if members is None or (members.policies is not policies and members.policies != policies):
            members = self._members = Members(policies)
            self.uncounted = dict.fromkeys(self.pods.values())
        if self.uncounted:
            for info in self.uncounted:
                members.put(info, info.as_member(bool(policies)))
            self.uncounted = {}
        return members

    def remove(self, info: PodInfo) -> None:
        del self.pods[info.pod.uid]
        if self._members and self.uncounted is not None:
            self.uncounted.pop(info, None)
            self._members.remove(info)

    @property
    def waiting_count(self) -> int:
        if self.placed == len(self.pods):
            return 0
        return len(self.members.waiting if self.grouped else self.waiting())

    def waiting(self) -> list[PodInfo]:
        if self.placed == len(self.pods):
            return []
        # During a search many bookings change, and a plain pass is cheaper than counting them.
        if self.uncounted is not None and 8 * len(self.uncounted) < len(self.pods):
            return self.members.waiting_in_order()
        return [info for info in self.pods.values() if info.waiting]


class Need(Struct, frozen=True):
    """How many more pods must be placed: in all, and of each task."""

    pods: int
    tasks: Mapping[str, int] = {}


class Cap(Struct, frozen=True):
    """A job cannot start while a queue uses more than this of a resource."""

    queue: str
    resource: str
    most: int


class Least(Struct, frozen=True):
    """A parked job cannot start with less than these amounts, so less does not wake it.

    The other fields say what else it waits for.
    """

    on_a_node: Resources = {}  # what even its smallest pod requests
    in_all: Resources = {}  # what the pods that it needs request together
    charge: Resources = {}  # what its queue pays for those
    behind: tuple[Job, ...] = ()  # other queues' reservations, which give way if the shares shift
    nodes: bytes = b""  # by row, whether any of its pods could ever go there
    pods: int = 0  # it needs room for this many, if counting what fits on each node decides that
    worth: int = 0  # of the charge
    caps: tuple[Cap, ...] = ()  # it is too large for what is left of each, and one must suffice
    several_kinds: bool = False  # of pod, which may go to different pools
    overdue: bool = False
    planless: bool = False  # it may reserve, but pods or nominations blocked every plan
    passed: bool = False  # pods that passed it hold its quota, and give way once their time is up

    def may_use(self, row: int) -> bool:
        return row >= len(self.nodes) or bool(self.nodes[row])
