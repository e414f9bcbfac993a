"""Holds the room of moved pods for their successors, and gives it up if they stay after all."""

from collections.abc import Callable

from msgspec.structs import replace

from gangline.engine.actions.decision import Decision
from gangline.engine.actions.movable import standing_vetoes
from gangline.engine.actions.relocation import is_sound
from gangline.engine.ledger.records import PodInfo
from gangline.engine.placement.placer import Placer
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.held_room import HeldRoom, place_of
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.engine.work import Cycle
from gangline.model.holds import Hold, HoldReason, Place
from gangline.model.pods import Phase, Pod

_LONGEST_GRACE_SECONDS = 3600.0  # a pod may state any grace period, and its room must not idle


class Moves(Upkeep):
    """Each place is named after the pod that is moved there."""

    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._room = door.upkeep(HeldRoom)
        self._now = 0.0
        self._staying: list[tuple[str, str]] = []  # the places that no successor will come for

    def ask_owners(self, veto: Callable[[PodInfo], str]) -> None:
        """`veto` says why a pod's owner would not make it again, or nothing if it would."""
        self.state.moves.owner_veto = veto

    def decided(self, decision: Decision, now: float) -> None:
        if not decision.moves:
            return
        ledger, by_key = self.ledger, dict[str, list[PodInfo]]()
        # The victims go together, when the longest of their notices has run out.
        due = now + max(ledger.rules(info.job.queue).notice_seconds for info in decision.moves)
        for info in decision.moves:
            by_key.setdefault(info.job.identity, []).append(info)
            self.state.moves.add(ledger, info, now)
        grace = min(max(e.pod.grace_seconds for e in decision.moves), _LONGEST_GRACE_SECONDS)
        until = due + grace + ledger.policy.defragmentation.hold_seconds
        for key, infos in by_key.items():
            job = infos[0].job
            hold = Hold(
                key=key,
                reason=HoldReason.MOVE,
                job=job.name,
                queue=job.queue,
                priority=job.priority,
                since=job.created,
            )
            places = [place_of(ledger, info, decision.moves[info]) for info in infos]
            self._room.keep(hold, [replace(place, until=until) for place in places], now)

    def stands(self, decision: Decision) -> bool:
        """This says whether the moves are still needed and allowed, and each pod still has room."""
        job, ledger = decision.job, self.ledger
        if job.reservation or job not in ledger.nominations:
            return False
        going = [info for info in decision.moves if info.booking and not info.pod.terminating]
        return ledger.rules(job.queue).defragment and all(
            self._has_room(info) and not any(standing_vetoes(self.state, info, job.queue))
            for info in going
        )

    def _has_room(self, info: PodInfo) -> bool:
        """Held room is of no use behind a new taint, label or window."""
        ledger, place = self.ledger, self._place_of(info)
        row = ledger.nodes.rows.get(place.node) if place else None
        if row is None or not is_sound(ledger, row):
            return False
        successor = replace(info.pod, node="", terms=None, grants=(), claims=(), mounts=())
        placer = Placer(ledger, Cycle(self._now), PodInfo(successor, info.job, info.charge))
        placer.postpone(self._now + info.pod.grace_seconds)
        return bool(placer.ceiling()[row])

    def _place_of(self, info: PodInfo) -> Place | None:
        key = info.job.identity
        return self._room.places[key].get(info.pod.name) if self._is_moving(key) else None

    def _is_moving(self, key: str) -> bool:
        return key in self._room.holds and self._room.holds[key].reason is HoldReason.MOVE

    def pod_reprieved(self, info: PodInfo) -> None:
        self.state.moves.cancel(info)
        if self._room.holds and self._is_moving(info.job.identity):
            self._staying.append((info.job.identity, info.pod.name))

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        if info.evicted and last.phase is Phase.SUCCEEDED and not last.terminating:
            self.pod_reprieved(info)

    def next_alarm(self) -> float:
        return 0.0 if self._staying else super().next_alarm()

    def review(self, now: float) -> None:
        self._now = now
        while self._staying:
            key, name = self._staying.pop()
            if self._is_moving(key):
                self._room.release(key, self._room.places[key].keys() & {name}, now)
                if not self._room.places[key]:
                    self._room.drop(key)

    def forget(self) -> None:
        self._staying.clear()
        self.state.moves.forget()
