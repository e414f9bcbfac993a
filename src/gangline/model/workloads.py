"""Workloads: the objects that own pods, such as a JobSet, as far as they bear on scheduling."""

from msgspec import Struct

from gangline.model.custom import Marks
from gangline.model.groups import Subject
from gangline.model.membership import NO_WISHES, Wishes
from gangline.model.pods import Shape


class Exclusion(Struct, frozen=True, gc=False):
    """An operator gives each unit of a role's pods one value of a node label to itself."""

    node_label: str
    unit_label: str  # the pod label by which the operator tells units apart
    scope_label: str = ""  # units with different values of this pod label may share a domain
    all_namespaces: bool = False
    with_leader: bool = False  # the first unit includes the gang's leader


class Role(Struct, frozen=True, kw_only=True, gc=False):
    """The pods that a workload makes from one template."""

    name: str = ""
    pods: int  # that run at once
    minimum: int  # of them that the gang needs
    per_replica: int = 1
    scheduler: str = ""  # as the template names it
    ours: bool = True
    stage: str = ""  # roles of different stages never overlap, and are separate gangs
    shape: Shape | None = None  # set if some of its pods are created only after others start
    has_claims: bool = False  # for devices, which the shape leaves out
    exclusion: Exclusion | None = None  # its units are its segments
    dispensable: bool = False  # the gang needs it in order to start, but not to go on
    wishes: Wishes = NO_WISHES
    template: tuple[str | int, ...] = ()  # the path to it in the object


class Completions(Struct, frozen=True, gc=False):
    """So many pods of a batch Job have succeeded, whether or not they still exist."""

    owner_uid: str  # of the workload whose gang they count for
    attempt: str
    role: str
    pods: int


class Fragility(Struct, frozen=True, gc=False):
    """An eviction would fail this object for good, unless its owner applies the remedy."""

    subject: Subject
    remedy: str

    @property
    def warning(self) -> str:
        kind = self.subject.kind.name
        return f"it can be evicted, and that would fail the {kind} for good; {self.remedy}"


class Workload(Struct, frozen=True, kw_only=True, gc=False):
    """The key is namespace/name/Kind.group. One with no roles leaves each pod a job of its own."""

    key: str
    uid: str = ""
    created: float = 0.0
    subject: Subject | None = None  # its jobs go by this name
    parent: str = ""  # the key of the workload that controls it
    roles: tuple[Role, ...] = ()
    parts: int = 0  # how many gangs of these roles it has, if it numbers them
    # The pod of its own batch Job joins the gang of another workload that it owns, in this role.
    guest: Role | None = None
    host: str = ""  # the key of that workload
    wishes: Wishes = NO_WISHES
    idle: bool = False  # it is suspended or has ended, so no more pods will come
    completions: Completions | None = None
    fragility: Fragility | None = None
    marks: Marks | None = None  # for policies in Python
    problem: str = ""
