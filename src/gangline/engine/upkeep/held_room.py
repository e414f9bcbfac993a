"""Holds room for pods that are yet to be made again, with a placeholder pod in each place.

A placeholder is booked, charged and evicted as the job's own pod would be, so holding room gives
a job nothing that running would not. At the job's turn its placeholders step aside.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import lack_now
from gangline.engine.ledger.records import Booking, Job, PodInfo, State
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.model.containers import Timers, enlist
from gangline.model.devices import Claim
from gangline.model.groups import Group
from gangline.model.holds import Hold, HoldReason, Place, RoomHold
from gangline.model.pods import ClaimGrant, Phase, Pod, Terms
from gangline.model.quantity import Resources, add, base_of
from gangline.model.runs import least_time

# A hold with no room keeps a job's place in line. It ends after a week, or at the first look that
# finds no pod of the job waiting.
_LINE_SECONDS, _LOOK_SECONDS = 7 * 86400.0, 600.0


class HeldRoom(Upkeep):
    """Other upkeep says what to hold. This hands it over, ends it, and adopts recorded holds."""

    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self.holds = self.ledger.all(Hold)
        self.places: dict[str, dict[str, Place]] = {}  # by hold and name
        self.changed: dict[str, None] = {}  # for whoever records the holds to empty
        self._ends = Timers[tuple[str, str]]()  # of a place, or of a hold under the name ""
        self._in_line_until: dict[str, float] = {}
        self._adopted = False
        self._identities: dict[str, str] = {}  # of the groups whose keys differ from them
        self._groups: dict[str, dict[str, None]] = {}  # the same, by identity

    def object_changed(self, kind: type, key: str) -> None:
        if kind is Group:
            if old := self._identities.pop(key, ""):
                enlist(self._groups, old, key, -1)
            if (group := self.ledger.all(Group).get(key)) and group.identity:
                self._identities[key] = group.identity
                enlist(self._groups, group.identity, key, 1)

    def record(self, key: str) -> RoomHold | None:
        if key not in self.holds:
            return None
        places = tuple(self.places[key].values())
        until = max((each.until for each in places), default=self._in_line_until[key])
        return RoomHold("", self.holds[key], places, until)

    def keep(self, hold: Hold, places: Iterable[Place], now: float) -> None:
        """This makes a hold, or adds to it. A place replaces one of the same name."""
        key, known = hold.key, self.places.setdefault(hold.key, {})
        self.door.put(hold, key)
        for place in places:
            old, known[place.name] = known.get(place.name), place
            self._ends.cancel((key, place.name))
            self._ends.set((key, place.name), place.until)
            if old is None or old.node != place.node:
                self.door.remove_pod(_uid(key, place.name))
                self.door.put_pod(_placeholder(hold, place, now))
                if self.ledger.spares and hold.reason is not HoldReason.SPARE:
                    self._open(place.node, now)
        self._note(key, now)

    def _open(self, node: str, now: float) -> None:
        """A spare that was waiting for the lost pod to end would keep its successor out."""
        there = self.ledger.pods_on_node.get(self.ledger.nodes.rows[node], ())
        for spare in [info for info in there if info.pod.spare]:
            self.release(spare.pod.held_for, [name_of(spare)], now)

    def release(self, key: str, names: Iterable[str], now: float) -> None:
        """These places are given up, but the job keeps its place in line."""
        for name in list(names):
            del self.places[key][name]
            self._ends.cancel((key, name))
            self.door.remove_pod(_uid(key, name))
            self.door.wake((Hold, key))  # jobs whose reasons tell of this room
        self._note(key, now)

    def drop(self, key: str) -> None:
        if key in self.holds:
            self.release(key, self.places[key], 0.0)
            self._ends.cancel((key, ""))
            del self.places[key], self._in_line_until[key]
            self.door.remove(Hold, key)

    def _note(self, key: str, now: float) -> None:
        self.changed[key] = None
        self._ends.cancel((key, ""))
        self._in_line_until.setdefault(key, now + _LINE_SECONDS)
        if not self.places[key]:
            self._ends.set((key, ""), now + _LOOK_SECONDS)
        if self.holds[key].reason is not HoldReason.SPARE:
            self.door.wake(*self._successors(key))

    def _successors(self, key: str) -> list[Job]:
        jobs = self._grouped(key)
        if not jobs and self.holds[key].reason is HoldReason.MOVE:  # its pod may have no group
            return [job for job in self.door.places if job.identity == key]
        return [job for job in jobs if job.waiting_count]

    def _grouped(self, identity: str) -> list[Job]:
        jobs = map(self.ledger.jobs.get, (identity, *self._groups.get(identity, ())))
        return [job for job in jobs if job]

    def _end_run(self, key: str, now: float) -> None:
        """The job has lost its room. Whenever it starts again, its clock does too."""
        hold = self.holds[key]
        if (hold.began or hold.backfilled_until or hold.turn_until) and not self.places[key]:
            self.keep(replace(hold, began=0.0, backfilled_until=0, turn_until=0), (), now)

    def next_alarm(self) -> float:
        return self._ends.earliest()

    def review(self, now: float) -> None:
        if not self._adopted:
            self._adopted = True
            for record in list(self.ledger.all(RoomHold).values()):
                self._adopt(record, now)
        while self.holds and self._ends.earliest() <= now:
            key, name = self._ends.pop()
            if name:
                self.release(key, [name], now)
            if self.places[key]:
                continue
            if now >= self._in_line_until[key] or not self._successors(key):
                self.drop(key)
            elif name:
                self._end_run(key, now)
            else:
                self._ends.set((key, ""), now + _LOOK_SECONDS)

    def _adopt(self, record: RoomHold, now: float) -> None:
        """The last leader may have handed the room over without recording that."""
        hold = record.hold
        self.changed[hold.key] = None
        if hold.reason is HoldReason.MOVE:
            self._adopt_move(record, now)
        elif record.until > now and (hold.reason is HoldReason.SPARE or not self.is_running(hold)):
            if not record.places:
                self._in_line_until[hold.key] = record.until
            # Each place is looked at once those before it are booked.
            due = (place for place in record.places if place.until > now)
            self.keep(hold, (place for place in due if is_free(self.ledger, place)), now)
            if record.places:
                self._end_run(hold.key, now)

    def _adopt_move(self, record: RoomHold, now: float) -> None:
        """A pod that still runs under a place's name was never evicted, or is the successor."""
        hold, jobs = record.hold, self.ledger.jobs.values()
        infos = (info for job in jobs if job.identity == hold.key for info in job.pods.values())
        running = {info.pod.name for info in infos if info.placed}
        for place in record.places:
            if place.until > now and place.name not in running and is_free(self.ledger, place):
                self.keep(hold, [place], now)

    def is_running(self, hold: Hold) -> bool:
        return any(job.placed and not lack_now(job) for job in self._grouped(hold.key))

    def forget(self) -> None:
        for key in list(self.holds):
            self.drop(key)
        self._adopted = False

    def decided(self, decision: Decision, now: float) -> None:
        if not self.holds:
            return
        for info in [info for info in decision.victims if info.pod.held_for]:
            del decision.victims[info]
            self.release(info.pod.held_for, [name_of(info)], now)
            self._end_run(info.pod.held_for, now)
        for victim in dict.fromkeys(info.job for info in decision.victims):
            lost = self.holds.get(victim.identity) if victim.grouped and not victim.placed else None
            if lost and lost.reason is HoldReason.RESTART:
                self.release(lost.key, self.places[lost.key], now)
                self._end_run(lost.key, now)
        job = decision.job
        if decision.waits or (hold := self.holds.get(job.identity)) is None:
            return
        if decision.placed:
            decision.began, decision.ends_move = hold.began, hold.reason is HoldReason.MOVE
            decision.backfilled_until = least_time(decision.backfilled_until, hold.backfilled_until)
            decision.turn_until = hold.turn_until or decision.turn_until
            self._hand_over(hold, job, decision.placed, now)
        elif job not in self.ledger.nominations or job.reservation:
            self._end_run(hold.key, now)
        elif self.places[hold.key]:
            self._hand_over(hold, job, list(self.ledger.nominations[job]), now)

    def _hand_over(self, hold: Hold, job: Job, infos: list[PodInfo], now: float) -> None:
        """Each pod uses up one place, on its own node and of its own size if there is one."""
        left, used, places = dict[str, list[str]](), list[str](), self.places[hold.key]
        for name, place in places.items():
            left.setdefault(place.node, []).append(name)
        for info in infos:
            if names := left.get(self.ledger.node_of(info)):
                alike = [n for n in names if places[n].shape.requests == info.pod.shape.requests]
                used.append((alike or names)[-1])
                names.remove(used[-1])
        rest = [name for names in left.values() for name in names]
        used += rest[: len(infos) - len(used)]
        whole = hold.reason is HoldReason.RESTART and not job.waiting_count
        if infos[0].placed and (whole or len(used) == len(self.places[hold.key])):
            self.drop(hold.key)
        else:
            self.release(hold.key, used, now)


def place_of(ledger: Ledger, info: PodInfo, elsewhere: Booking | None = None) -> Place:
    """This is the room that a booked pod has, or would have elsewhere, with its devices."""
    pod, booking = info.pod, elsewhere or info.booking
    assert booking
    claimed = (g for g in booking.grants if isinstance(g, ClaimGrant))
    grants = {g.key: g for g in claimed if g.fresh or not elsewhere}
    for ref in pod.claims:
        # A claim that the pod does not own outlives it, and its successor will name it again.
        claim = ledger.all(Claim).get(ref.key)
        if claim and claim.allocation and claim.owner == pod.uid:
            grants.setdefault(claim.key, ClaimGrant(claim.key, "", claim.spec, claim.allocation))
    devices = (replace(each, key=f"{key}/held", uid="") for key, each in grants.items())
    return Place(
        name=pod.name,
        node=ledger.nodes.names[booking.row],
        shape=pod.shape,
        charge=plain(booking.charge),
        grants=(*(g for g in booking.grants if not isinstance(g, ClaimGrant)), *devices),
        evictable=info.evictable,
        maker=pod.maker,
    )


def plain(charge: Resources) -> Resources:
    """The ledger itemises a charge again, by the node's pools."""
    return {name: units for name, units in charge.items() if base_of(name) == name}


def is_free(ledger: Ledger, place: Place) -> bool:
    """This says whether no job has taken the room, or has evicted pods to get it."""
    if (row := ledger.nodes.rows.get(place.node)) is None:
        return False
    if ledger.nodes.at[row] is None:
        return True
    lacking = {
        r: n - ledger.free[r].item(row) for r, n in place.shape.requests.items() if r in ledger.free
    }
    for info in ledger.pods_on_node.get(row, ()):
        if info.booking and (info.booking.state is State.RELEASING or info.booking.reserved):
            add(lacking, info.pod.shape.requests, -1)
    return all(units <= 0 for units in lacking.values())


def name_of(placeholder: PodInfo) -> str:
    return placeholder.pod.uid.removeprefix(_uid(placeholder.pod.held_for, ""))


def _uid(key: str, name: str) -> str:
    return f"held/{key}/{name}"


def _placeholder(hold: Hold, place: Place, now: float) -> Pod:
    spare, (namespace, _, name) = hold.reason is HoldReason.SPARE, hold.job.rpartition("/")
    return Pod(
        uid=_uid(hold.key, place.name),
        namespace=namespace,
        name=f"{name} ({'spare' if spare else 'held'})",
        shape=place.shape,
        created=now,
        placeholder=True,
        held_for=hold.key,
        spare=spare,
        priority=hold.priority,
        terms=Terms(
            queue=hold.queue,
            priority=hold.priority,
            evictable=place.evictable,
            began=int(hold.began),
            turn_until=hold.turn_until,
        ),
        node=place.node,
        grants=place.grants,
        phase=Phase.RUNNING,
        evictable=place.evictable,
        backfilled_until=hold.backfilled_until,
        endless=spare,
        run_seconds=0.0 if spare else max(place.until - now, 1.0),
    )
