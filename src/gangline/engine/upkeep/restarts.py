"""Keeps a gang's room while an owner makes its lost pods again: one of them, or all.

A gang has first call on room only for pods that exist. In a busy cluster the room would be gone a
moment before that.
"""

import math
from collections import deque
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from gangline.engine.ledger.members import lack_now
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.held_room import HeldRoom, is_free, place_of
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.model.containers import Cache
from gangline.model.groups import Group
from gangline.model.holds import Hold, HoldReason, Place
from gangline.model.pods import Phase, Pod

_MOST_LOSSES = 20_000  # that a standby remembers
_MOST_DELETED = 10_000
_STANDBY_SECONDS = 60.0  # a leader has recorded any older loss, or has long been gone


class Loss(Struct, gc=False):
    hold: Hold
    job: str  # the key of the one that lost the pod
    place: Place
    again: bool  # it was noted when the pod began to terminate
    ends: float  # when its run reaches its time limit
    seen: float = 0.0  # by a standby


class Restarts(Upkeep):
    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._room = door.upkeep(HeldRoom)
        self._deleted = Cache(_MOST_DELETED)  # owners, whose pods go some time after them
        # This says whether an owner will make more pods, or None if there is no such object.
        self.look_up: Callable[[str], bool | None] = lambda maker: None
        self._losses: deque[Loss] = deque(maxlen=_MOST_LOSSES)
        self._in_doubt = False  # whether the owner or group of some hold may have ended

    def pod_terminating(self, info: PodInfo) -> None:
        """From now on, other jobs would count on its room."""
        self._note(info, again=False)

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        if last.terminating or last.phase is not Phase.SUCCEEDED:
            self._note(info, again=info.pod.terminating)

    def _note(self, info: PodInfo, again: bool) -> None:
        pod, job, terms = info.pod, info.job, info.pod.terms
        if not (job.grouped and pod.node and pod.replaceable and info.booking) or info.evicted:
            return
        lent = terms and terms.borrowed
        replicas = pod.endless and job.minimum == 1
        if lent or replicas or not self.ledger.policy.restart_hold_seconds:
            return
        if self._is_expected(job.identity, pod.maker):
            ends = info.began + (self.ledger.rules.time_limit(info) or math.inf)
            place = place_of(self.ledger, info)
            self._losses.append(Loss(self._hold_for(info), job.key, place, again, ends))

    def _hold_for(self, info: PodInfo) -> Hold:
        job = info.job
        return Hold(
            key=job.identity,
            reason=HoldReason.RESTART,
            job=job.name,
            queue=job.queue,
            priority=job.priority,
            since=job.created,
            began=self.ledger.rules.carried_start(info),
            backfilled_until=info.pod.terms.backfilled_until if info.pod.terms else 0,
            turn_until=info.pod.terms.turn_until if info.pod.terms else 0,
        )

    def is_active(self, maker: str) -> bool | None:
        """This says whether an owner will make more pods, or None if we have never seen it."""
        active = self.look_up(maker)
        return False if active is None and maker.partition("#")[0] in self._deleted else active

    def owner_ended(self, maker: str, deleted: bool) -> None:
        if deleted:
            self._deleted.fetch(maker, bool)
        self._in_doubt |= bool(self._room.holds)

    def object_changed(self, kind: type, key: str) -> None:
        self._in_doubt |= kind is Group and key in self._room.holds

    def stand_by(self, now: float) -> None:
        """A job may restart while nobody leads, so the next leader must have seen its pods go."""
        for loss in reversed(self._losses):
            if loss.seen:
                break
            loss.seen = now
        while self._losses and self._losses[0].seen < now - _STANDBY_SECONDS:
            self._losses.popleft()

    def take_over(self, now: float) -> None:
        """The last leader may have started the successors of the losses that a standby saw."""
        whole = (job for job in self.ledger.jobs.values() if job.grouped and job.placed)
        running = {job.identity for job in whole if not lack_now(job)} if self._losses else set()
        losses = [
            replace(each, again=False) for each in self._losses if each.hold.key not in running
        ]
        self._losses.clear()
        self._losses.extend(losses)

    def review(self, now: float) -> None:
        if self._in_doubt:
            self._in_doubt = False
            self._end_those_in_vain(now)
        until = now + self.ledger.policy.restart_hold_seconds
        while self._losses:
            loss = self._losses.popleft()
            key, place = loss.hold.key, replace(loss.place, until=until)
            held, hold = self._room.places.get(key, {}), self._room.holds.get(key)
            if (old := held.get(place.name)) and hold:
                if old.node == place.node:  # the pod's claims may have gone since, before the pod
                    place = replace(place, grants=old.grants)
                if hold.reason is not HoldReason.MOVE:  # a new leader does not know who evicted it
                    self._room.keep(hold, [place], now)
            elif self._needs(loss, now) and is_free(self.ledger, place):
                new = replace(loss.hold, began=min(loss.hold.began, now))
                self._room.keep(_merged(hold, new), [place], now)

    def _needs(self, loss: Loss, now: float) -> bool:
        """A hold that has ended while its pods terminated is not made again as they go."""
        job: Job | None = self.ledger.jobs.get(loss.job)
        if loss.again and not self._room.places.get(loss.hold.key):
            return False
        overran = 0 < loss.hold.backfilled_until <= now or loss.ends <= now
        if overran or not self._is_expected(loss.hold.key, loss.place.maker):
            return False
        return job is None or (bool(lack_now(job)) and bool(job.placed or job.started is not False))

    def _is_expected(self, key: str, maker: str) -> bool:
        """The owner is a better sign than the group, which Volcano deletes when a job restarts."""
        active = self.is_active(maker)
        return key in self.ledger.all(Group) if active is None else active

    def _is_in_vain(self, hold: Hold, place: Place) -> bool:
        if hold.reason is HoldReason.MOVE:  # its pod may have no group
            return self.is_active(place.maker) is False
        return hold.reason is HoldReason.RESTART and not self._is_expected(hold.key, place.maker)

    def _end_those_in_vain(self, now: float) -> None:
        room = self._room
        for key, hold in list(room.holds.items()):
            places = room.places[key]
            vain = [name for name, place in places.items() if self._is_in_vain(hold, place)]
            if vain and len(vain) == len(places):
                room.drop(key)
            elif vain:
                room.release(key, vain, now)


def _merged(old: Hold | None, new: Hold) -> Hold:
    if old is None or old.reason is not HoldReason.RESTART:
        return new
    return replace(
        old, since=min(old.since, new.since), began=min(old.began or new.began, new.began)
    )
