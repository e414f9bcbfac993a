"""Stands between the watches and the engine, and puts each pod in the gang of its workload.

The engine gets ordinary groups and pods, and never sees a Workload. A gang's group exists for as
long as the gang has pods, so a suspended workload holds nothing.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from gangline.engine import Engine, Job, Moves, PodInfo, Restarts
from gangline.formats.templates import whole_number
from gangline.model.containers import Timers, enlist, tally_in
from gangline.model.groups import Group, PriorityClass, Queue
from gangline.model.membership import Membership
from gangline.model.pods import Phase, Pod
from gangline.model.reasons import Reason, Refusal
from gangline.model.workloads import Completions, Role, Workload
from gangline.scheduler.workloads import lineage
from gangline.scheduler.workloads.fragile import fragility
from gangline.scheduler.workloads.gangs import Headcount, Layout
from gangline.scheduler.workloads.lineage import Lineage
from gangline.scheduler.workloads.stated import StatedGroups

PATIENCE_SECONDS = 30.0  # the longest that pods wait for an owner whose kind is watched


class Family(Struct, eq=False):
    """The pods that name one owner, and have the same wishes of their own."""

    key: Hashable
    namespace: str
    member: Membership
    pods: dict[str, "Entry"] = {}
    reads: dict[Hashable, None] = {}
    lineage: Lineage | None = None  # None until it has been looked up
    layout: Layout | None = None
    waits: bool = False  # for its owner
    asked: bool = False  # the API server for it, or has no need to
    gave_up: bool = False


class Gang(Struct, eq=False):
    key: str
    family: Family  # the one that it last heard from
    sample: Pod  # one of that family
    job: str  # the key of its group in the engine, which may be a PodGroup's
    pods: int = 0
    seen: Headcount = field(default_factory=Headcount)
    reads: dict[Hashable, None] = {}
    late: bool = False  # it has begun, and no room is held for pods that have yet to come


class Entry(Struct, eq=False, gc=False):
    pod: Pod  # as it was read
    family: Family
    gang: Gang | None = None
    role: str = ""
    inside: bool = False  # it is scheduled with that gang


class Resolver:
    """It has the engine's methods for changes. Call `settle` before each decision."""

    def __init__(self, engine: Engine, names_in_files: Collection[str] = ()) -> None:
        """In files every waiting pod is ours, so a plan says which scheduler names are usual."""
        self._engine, self._names_in_files = engine, names_in_files
        self.workloads: dict[str, Workload] = {}
        self.watched: set[str] = set()  # the key suffixes of the kinds that are being watched
        self.on_unseen: Callable[[str], None] = lambda key: None
        self._restarts = engine.upkeep(Restarts)
        self.answer_for(engine)
        self._stated = StatedGroups(engine)
        self._entries: dict[str, Entry] = {}
        self._families: dict[Hashable, Family] = {}
        self._gangs: dict[str, Gang] = {}
        self._readers: dict[Hashable, dict[Family | Gang, None]] = {}
        self._done: dict[tuple[str, str], dict[str, int]] = {}  # by owner and attempt, and role
        self._stale: dict[Gang, None] = {}
        self._unseen: dict[Family, None] = {}  # they have yet to be given a deadline
        # Pods that are being bound outside their gang. They join it if the Binding fails.
        self._in_flight: dict[Entry, None] = {}
        self._deadlines = Timers[Family]()
        self._started = False

    def answer_for(self, engine: Engine) -> None:
        """An engine asks what pods' owners will do, as it never sees them."""
        engine.upkeep(Restarts).look_up = self.is_active
        engine.upkeep(Moves).ask_owners(self._veto_on_moving)

    def start(self) -> None:
        """Owned pods are kept back until the first lists are in, so that none changes its job."""
        if not self._started:
            self._started = True
            for family in self._families.values():
                self._refresh(family)

    def settle(self, now: float) -> None:
        while self._unseen:
            self._deadlines.set(self._unseen.popitem()[0], now + PATIENCE_SECONDS)
        for family in self._deadlines.due(now):
            family.gave_up = True
            self._refresh(family)
        pods = self._engine.ledger.pods
        for entry in [each for each in self._in_flight if not pods[each.pod.uid].placed]:
            self._pass_on(entry, entry.pod)
        while self._stale:
            self._put_group(self._stale.popitem()[0])

    @property
    def unsettled(self) -> bool:
        return bool(self._stale)

    def next_alarm(self) -> float:
        return self._deadlines.earliest()

    # Owners

    def put(self, value: object, key: str) -> None:
        self._store(type(value), key, value)

    def remove(self, model: type, key: str) -> None:
        self._store(model, key, None)

    def watch(self, suffix: str, readable: bool) -> None:
        """Pods do not wait for an owner of a kind that we cannot read."""
        if readable != (suffix in self.watched):
            self.watched ^= {suffix}
            self._changed(suffix)

    def is_active(self, key: str) -> bool | None:
        """This says whether a workload will make more pods, or None if there is none."""
        key, _, part = key.partition("#")  # a LeaderWorkerSet that scales down loses its last parts
        if (workload := self.workloads.get(key)) is not None:
            return not workload.idle and (whole_number(part) or 0) < (workload.parts if part else 1)
        return None

    def _veto_on_moving(self, info: PodInfo) -> str:
        if self._restarts.is_active(info.pod.maker) is False:
            return "its owner has ended, or is suspended"
        if found := fragility(info, self.workloads):
            return f"an eviction would fail its {found.subject.kind.name}; {found.remedy}"
        return ""

    def unseen(self) -> list[str]:
        waiting = (each for each in self._families.values() if each.waits and each.asked)
        return list(dict.fromkeys(each.member.owner for each in waiting))

    def awaited(self, key: str) -> bool:
        return any(isinstance(each, Family) and each.waits for each in self._readers.get(key, ()))

    def give_up(self, key: str) -> None:
        """The API server has said that there is no such owner, or none with the pods' UID."""
        for reader in list(self._readers.get(key, ())):
            if isinstance(reader, Family) and reader.waits:
                reader.gave_up = True
                self._refresh(reader)

    def job_changed(self, job: Job) -> None:
        """Once its hold has ended, a gang stops waiting for pods that may never come."""
        gang = self._gangs.get(self._stated.gang_of(job.key))
        if gang and gang.family.layout and gang.family.layout.has_later_pods:
            begun = any(job.members.counted.tasks.get(role) for role in gang.seen.ours)
            late = begun and job not in self._engine.holds
            if late != gang.late:
                gang.late, self._stale[gang] = late, None
                gang.seen.most = gang.seen.ours.copy()

    def _store(self, model: type, key: str, new: Any) -> None:
        if model is Workload:
            return self._store_workload(key, new)
        if model is Group:
            return self._stated.put(key, new)
        if new is None:
            self._engine.remove(model, key)
        else:
            self._engine.put(new, key)
        return self._changed((model, key)) if model in (Queue, PriorityClass) else None

    def _store_workload(self, key: str, new: Workload | None) -> None:
        old = self.workloads.pop(key, None)
        if new:
            self.workloads[key] = new
        if new is None or new.idle:
            self._restarts.owner_ended(key, deleted=new is None)
        before, after = (each.completions if each else None for each in (old, new))
        if before != after:
            self._count_completions(before, -1)
            self._count_completions(after, 1)
        if not (old and new) or replace(old, completions=after) != new:
            self._changed(key)

    def _count_completions(self, done: Completions | None, sign: int) -> None:
        if done:
            tally_in(self._done, (done.owner_uid, done.attempt), done.role, sign * done.pods)
            self._changed((done.owner_uid, done.attempt))

    def _changed(self, topic: Hashable) -> None:
        for reader in list(self._readers.get(topic, ())):
            if isinstance(reader, Gang):
                self._stale[reader] = None
            else:
                self._refresh(reader)

    def _listen(self, reader: Family | Gang, topics: Iterable[Hashable]) -> None:
        for topic in reader.reads:
            enlist(self._readers, topic, reader, -1)
        reader.reads = dict.fromkeys(topics)
        for topic in reader.reads:
            enlist(self._readers, topic, reader, 1)

    def _refresh(self, family: Family) -> None:
        """This looks the family's owner up again, and passes on its pods if that matters."""
        member, old = family.member, family.lineage
        if self._names_in_files:  # a manifest does not know its own UID
            member = replace(member, owner_uid="")
        found = lineage.trace(member, family.namespace, self.workloads, self._engine.ledger)
        suffix = "/" + member.owner.rpartition("/")[2]
        self._listen(family, (suffix, *found.topics) if found.owner is None else found.topics)
        family.gave_up &= found.owner is None
        waits = found.owner is None and suffix in self.watched and not family.gave_up
        if found == old and waits == family.waits:
            return
        if waits and not family.waits:
            self._unseen[family] = None
            family.asked = old is not None  # a deleted owner's pods get the full time to follow it
        elif not waits:
            self._stop_waiting(family)
        family.lineage, family.waits, owner = found, waits, found.owner
        family.layout = Layout(owner, found.wishes) if owner and owner.roles else None
        for entry in family.pods.values():
            self._pass_on(entry, entry.pod)
            if entry.gang:
                self._stale[entry.gang] = None
                if entry.inside and entry.gang.family is not family:
                    entry.gang.family, entry.gang.sample = family, entry.pod

    def _stop_waiting(self, family: Family) -> None:
        self._unseen.pop(family, None)
        self._deadlines.cancel(family)

    # Pods

    def put_pod(self, pod: Pod) -> None:
        entry, member = self._entries.get(pod.uid), pod.membership
        key = member and (member.owner or pod.namespace, member.owner_uid, member.wishes)
        if member is None or (entry and entry.family.key != key):
            left = self._drop(entry) if entry else None
            if member is None:
                self._engine.put_pod(pod)
            else:
                self.put_pod(pod)
            return self._drop_if_empty(left)
        if entry is None:
            family = self._families.get(key) or self._families.setdefault(
                key, Family(key, pod.namespace, member)
            )
            if self._started and family.lineage is None:
                self._refresh(family)
            entry = family.pods[pod.uid] = self._entries[pod.uid] = Entry(pod, family)
        if self._started:
            self._pass_on(entry, pod)
        entry.pod = pod
        return None

    def remove_pod(self, uid: str) -> None:
        self._engine.remove_pod(uid)
        if entry := self._entries.get(uid):
            self._drop_if_empty(self._drop(entry))

    def resolved(self, pod: Pod) -> Pod:
        """This returns a changed copy of a known pod as the engine would get it."""
        entry = self._entries.get(pod.uid)
        return self._resolve(pod, entry.family)[0] if entry and pod.membership else pod

    def _drop(self, entry: Entry) -> Gang | None:
        family = entry.family
        self._count(entry, -1)
        self._in_flight.pop(entry, None)
        del self._entries[entry.pod.uid], family.pods[entry.pod.uid]
        if not family.pods:
            del self._families[family.key]
            self._listen(family, ())
            self._stop_waiting(family)
        return entry.gang

    def _resolve(self, pod: Pod, family: Family) -> tuple[Pod, str, str]:
        """This returns the pod for the engine, and the gang and role that it is counted in."""
        found, layout = family.lineage, family.layout
        assert found
        member = lineage.member_of(pod, found)
        role = layout.role_of(member) if layout else None
        key = lineage.gang_key(pod, found, role)
        if pod.group and pod.ours and role and layout and layout.can_mend(pod, role):
            return layout.placed(pod, member, role, pod.group), f"{key}/{pod.group}", role.name
        if pod.group or not pod.ours or self._is_left_out(role, layout):
            return pod, key if role else "", role.name if role else ""
        if family.waits and not (pod.node or pod.refusal or pod.finished):
            _, name, kind = member.owner.split("/")[:3]
            text = f"its {kind.partition('.')[0]} {name} is not known to the scheduler"
            return replace(pod, refusal=Refusal(Reason.GROUP_MISSING, text)), "", ""
        if not key:
            return lineage.as_lone_pod(pod, found), "", ""
        if not (layout and role):
            return replace(pod, group=key), key, ""
        return layout.placed(pod, member, role, key), key, role.name

    def _is_left_out(self, role: Role | None, layout: Layout | None) -> bool:
        """A plan places a pod alone if a cluster would give it to another scheduler."""
        if not ((names := self._names_in_files) and role and layout) or role.scheduler in names:
            return False
        return any(other.scheduler in names for other in layout.workload.roles)

    def _pass_on(self, entry: Entry, read: Pod) -> None:
        pod, key, role = self._resolve(read, entry.family)
        if pod.refusal is not read.refusal and not entry.family.asked:  # it waits for its owner
            entry.family.asked = True
            self.on_unseen(entry.family.member.owner)
        job = read.group if read.group and key.endswith(f"/{read.group}") else key
        # A pod that was bound outside the gang stays outside it.
        info = self._engine.put_pod(pod)
        old, inside = entry.gang, info.job.key == job
        if not inside and (read.terminating or read.phase is Phase.FAILED):
            key = role = ""  # its replacement may well join the gang
        self._in_flight.pop(entry, None)
        if key and not (inside or read.node) and info.placed:
            self._in_flight[entry] = None
        place = key, role, inside, _succeeded(read)
        if place != (old.key if old else "", entry.role, entry.inside, _succeeded(entry.pod)):
            first_success = place[3] and not (old and _succeeded(entry.pod))
            self._count(entry, -1)
            gang = self._gangs.get(key)
            if key and gang is None:
                gang = self._gangs[key] = Gang(key, entry.family, read, job)
            entry.pod, entry.gang, entry.role, entry.inside = read, gang, role, inside
            self._count(entry, 1)
            if gang and inside:
                gang.seen.ever_succeeded[role] += first_success
                if gang.seen.ours.total() == 1:
                    gang.family, gang.sample = entry.family, read
                    self._put_group(gang)
        self._drop_if_empty(old)

    def _count(self, entry: Entry, sign: int) -> None:
        if gang := entry.gang:
            seen, role, succeeded = gang.seen, entry.role, _succeeded(entry.pod)
            gang.pods += sign
            (seen.ours if entry.inside else seen.elsewhere)[role] += sign
            seen.succeeded[role] += sign * (succeeded and entry.inside)
            record = seen.ours[role] > seen.most[role]
            seen.most[role] += record
            if succeeded or not entry.inside or seen.ours[role] <= 1 or (record and gang.late):
                self._stale[gang] = None

    # Gangs

    def _drop_if_empty(self, gang: Gang | None) -> None:
        if gang and not gang.pods:
            del self._gangs[gang.key]
            self._stale.pop(gang, None)
            self._listen(gang, ())
            self._remove_group(gang)

    def _remove_group(self, gang: Gang) -> None:
        self._stated.forget(gang.job, gang.key)
        self._engine.remove(Group, gang.key)

    def _put_group(self, gang: Gang) -> None:
        found, layout = gang.family.lineage, gang.family.layout
        assert found
        member = lineage.member_of(gang.sample, found)
        if not gang.seen.ours.total():
            return self._remove_group(gang)
        group = lineage.group_of(gang.key, gang.sample, found)
        if layout and layout.role_of(member):
            topic = layout.workload.uid, member.attempt
            self._listen(gang, (topic,))
            done = Counter(self._done.get(topic, {}))
            late = gang.late or not self._engine.ledger.policy.hold_seconds
            sample = replace(gang.sample, membership=member, group=gang.job)
            group = layout.group(group, sample, gang.seen, done, late)
        if gang.job == gang.key:
            self._engine.put(group, gang.key)
        elif layout and gang.seen.ours != gang.seen.succeeded:  # or else a later stage has it
            self._stated.derive(gang.job, group, layout.workload)
        return None


def _succeeded(pod: Pod) -> bool:
    """Such a pod counts towards its gang's minimum in the engine."""
    return pod.phase is Phase.SUCCEEDED and not pod.terminating
