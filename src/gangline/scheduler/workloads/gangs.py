"""Works out one gang's Group from its workload, and from the pods that have been seen."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from gangline.formats.pods import GENERATED_GROUP
from gangline.model.groups import ExpectedPods, Group, SubgroupPolicy
from gangline.model.membership import Membership, Wishes
from gangline.model.nodes import Topology
from gangline.model.pods import Pod
from gangline.model.selectors import Labels, equal_to
from gangline.model.workloads import Role, Workload
from gangline.scheduler.workloads import exclusive

# The engine finds subgroups by label. These two are added in memory, and never written.
_ROLE, _SEGMENT = "gangline.io/role", "gangline.io/segment"
# A first stage may take long to be Ready, as it pulls its image and loads a model.
_HOLD_PERIODS = 12
_MOST_EXPECTED = 20_000  # anyone can ask for two billion replicas, and each takes memory


class Headcount(Struct):
    """This counts a gang's pods by role."""

    ours: Counter[str] = field(default_factory=Counter)
    most: Counter[str] = field(default_factory=Counter)  # that `ours` has been
    # Those of another scheduler or of an explicit group, which the gang must not wait for.
    elsewhere: Counter[str] = field(default_factory=Counter)
    succeeded: Counter[str] = field(default_factory=Counter)  # and still there
    ever_succeeded: Counter[str] = field(default_factory=Counter)


class Layout:
    """This says which gang, rank and subgroup each pod of a workload has."""

    def __init__(self, workload: Workload, owners: Sequence[Wishes]) -> None:
        """`owners` holds the wishes of the workload and of those above it, nearest first."""
        self.workload, self.owners = workload, owners
        self.roles = {role.name.lower(): role for role in workload.roles}
        self.has_later_pods = any(role.shape for role in workload.roles)
        self._first_rank: dict[str, int] = {}
        self._segments: dict[str, tuple[int, Topology | None]] = {}  # a size of 0 is all its pods
        self._topology: dict[str, Topology | None] = {}  # by stage
        ranks: Counter[str] = Counter()
        for role in workload.roles:
            self._first_rank[role.name] = ranks[role.stage]
            ranks[role.stage] += role.pods
        for stage in ranks:
            self._arrange(stage, [role for role in workload.roles if role.stage == stage])

    def _arrange(self, stage: str, roles: list[Role]) -> None:
        """The engine has two levels, the job and its subgroups. A third is moved up to the job."""
        stated = [each for o in self.owners for each in (o.topology, o.own_topology)]
        stated += [role.wishes.topology for role in roles]
        for role in roles:
            everyone = (role.wishes, *self.owners)
            size = next((each.segment_size for each in everyone if each.segment_size), 0)
            domain = _first(each.segment_topology for each in everyone)
            if size and (domain or size == role.per_replica > 1):
                self._segments[role.name] = size, domain
            if own := role.wishes.own_topology:
                if len(roles) == 1 or role.wishes.shares_topology or role.name in self._segments:
                    stated.append(own)
                else:
                    self._segments[role.name] = 0, own
        hard = (each for each in stated if each and each.hard)
        self._topology[stage] = _first(hard) or _first(stated)

    def role_of(self, member: Membership) -> Role | None:
        """Pods that name no role are all taken for the first."""
        return self.roles.get(member.role) if member.role else next(iter(self.roles.values()), None)

    def can_mend(self, pod: Pod, role: Role) -> bool:
        """This says whether the PodGroup that a pod names may need the workload's counts."""
        staged = self.has_later_pods or len(self._topology) > 1
        return staged and pod.task in ("", role.name) and GENERATED_GROUP not in pod.group

    def placed(self, pod: Pod, member: Membership, role: Role, group: str) -> Pod:
        position, labels = _position(member, role), self._labels(member, role)
        leader = bool(member.part) and role is self.workload.roles[0]
        if role.exclusion and position is not None and self._opens_segment(role, position):
            labels = {**labels, **exclusive.first_of_unit(group, leader)}
        return replace(
            pod,
            group=group,
            task=role.name,
            rank=pod.rank if position is None else self._first_rank[role.name] + position,
            labels={**pod.labels, **labels} if labels else pod.labels,
            leads=pod.leads or leader,
            maker=f"{member.owner}#{member.part}" if member.part else pod.maker,
        )

    def _labels(self, member: Membership, role: Role) -> Labels:
        if role.name not in self._segments:
            return {}
        size, position = self._segments[role.name][0], _position(member, role)
        if not size:
            return {_ROLE: role.name, _SEGMENT: "0"}
        if position is None:
            return {}
        return {_ROLE: role.name, _SEGMENT: str(self._segment(role, position, size))}

    def _segment(self, role: Role, position: int, size: int) -> int:
        """A LeaderWorkerSet's subgroups count its leader only where the workers are one short."""
        return (position + bool(self.workload.parts and role.pods % size)) // size

    def _opens_segment(self, role: Role, position: int) -> bool:
        size = self._segments.get(role.name, (0, None))[0]
        return bool(size) and (
            not position
            or self._segment(role, position, size) != self._segment(role, position - 1, size)
        )

    def group(
        self, base: Group, sample: Pod, seen: Headcount, done: Counter[str], late: bool
    ) -> Group:
        """This adds the minimums and topology to `base`.

        `sample` is one of the gang's pods, with its membership and the group that the engine knows.
        `done` is what Jobs count as succeeded. A `late` gang expects no more pods than it has had.
        """
        workload, member = self.workload, sample.membership
        assert member
        own = self.role_of(member)
        assert own
        roles = _counted([role for role in workload.roles if role.stage == own.stage], seen)
        if not member.role and len(roles) > 1:
            total = sum(role.minimum for role in roles)
            roles = [Role(name=own.name, pods=total, minimum=total)]
        needed, absent = {}, 0
        for role in roles:
            name, minimum = role.name, role.minimum
            if member.size and role is workload.roles[-1]:
                minimum = member.size - sum(other.pods for other in workload.roles[:-1])
            if late and role.shape:
                minimum = 0 if role.dispensable else min(minimum, seen.most[name])
            deleted = max(done[name], seen.ever_succeeded[name]) - seen.succeeded[name]
            lost = max(deleted, 0) + seen.elsewhere[name]
            needed[name], absent = max(minimum - lost, 0), absent + lost
        minimum = sum(needed.values())
        wishes = (*self.owners, *(role.wishes for role in roles))
        stated = next((each.minimum for each in wishes if each.minimum), 0)
        if len(roles) > 1:
            stated = min(stated, sum(role.pods for role in roles))
        if stated:
            # The number may also count pods that are not ours, or not of this stage.
            everyone = len(roles) == len(workload.roles) and not (late and self.has_later_pods)
            minimum = max(stated - absent, 0) if everyone else min(stated, minimum)
        # In a PodGroup, an earlier stage's pods count towards the total too.
        by_role = len(workload.roles) > 1 and bool(member.role) and minimum >= sum(needed.values())
        over = workload.idle or late
        return replace(
            base,
            minimum=minimum,
            task_minimums={name: n for name, n in needed.items() if n} if by_role else {},
            topology=self._topology[own.stage] or base.topology,
            subgroups=tuple(
                self._policy(role, whole=needed[role.name] == role.minimum)
                for role in roles
                if role.name in self._segments
            ),
            expected=() if over else self._expected(sample, roles, needed, minimum),
            hold_periods=1 if any(role.dispensable for role in roles) else _HOLD_PERIODS,
        )

    def _policy(self, role: Role, whole: bool) -> SubgroupPolicy:
        """A subgroup that has lost members for good must not wait for its full size."""
        size, topology = self._segments[role.name]
        size = size or role.minimum or 1
        size = size if whole and not role.minimum % size else 1
        selector = equal_to({_ROLE: role.name})
        return SubgroupPolicy(role.name or "pods", selector, (_SEGMENT,), size, 0, topology)

    def _expected(
        self, sample: Pod, roles: list[Role], needed: dict[str, int], minimum: int
    ) -> tuple[ExpectedPods, ...]:
        expected = []
        other = next((role.exclusion for role in roles if role.exclusion), None)
        left = min(minimum - sum(needed[r.name] for r in roles if not r.shape), _MOST_EXPECTED)
        for role in roles:
            if role.shape and (pods := min(needed[role.name], left)) > 0:
                left -= pods
                size = self._segments.get(role.name, (0, None))[0]
                segments = Counter(self._segment(role, i, size) if size else 0 for i in range(pods))
                for segment, count in segments.items():
                    labels = {_ROLE: role.name, _SEGMENT: str(segment)}
                    labels = labels if role.name in self._segments else {}
                    made = ExpectedPods(role.shape, count, role.name, labels, role.has_claims)
                    if not (rule := role.exclusion):
                        expected.append(exclusive.kept_out(made, other, sample) if other else made)
                    elif rule.with_leader and not segment:
                        expected.append(exclusive.beside_leader(made, rule, sample))
                    else:
                        expected += exclusive.as_unit(made, rule, sample)
        return tuple(expected)


def _first(topologies: Iterable[Topology | None]) -> Topology | None:
    return next(filter(None, topologies), None)


def _position(member: Membership, role: Role) -> int | None:
    """A Job with more completions than pods at once gives a finished pod's place to the next."""
    if member.index is None:
        return None
    index = member.index % role.per_replica if role.per_replica > 1 else member.index
    return member.replica * role.per_replica + index


def _counted(roles: list[Role], seen: Headcount) -> list[Role]:
    """These roles' pods are ours to schedule.

    A webhook may set a pod's scheduler, so a role's pods overrule its template, and speak for
    the templates that name the same scheduler until those have pods of their own.
    """
    rewritten = {role.scheduler for role in roles if seen.ours[role.name]}
    return [
        role
        for role in roles
        if seen.ours[role.name]
        or ((role.ours or role.scheduler in rewritten) and not seen.elsewhere[role.name])
    ]
