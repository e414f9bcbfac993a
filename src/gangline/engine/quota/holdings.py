"""What each queue's and namespace's pods hold now. Unlike the accounts, it ignores trials."""

import math

from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo, State
from gangline.engine.quota.gpu_units import gpus, measured
from gangline.model.containers import Timers, tally
from gangline.model.quantity import Resources, add


class Held(Struct, frozen=True, gc=False):
    queue: str
    charge: Resources
    turn_until: float
    gang: int  # its job's minimum


class Holdings:
    """Queues are counted without those below them. The reader empties `changed`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.pods: dict[PodInfo, Held] = {}
        self.of_queue: dict[str, dict[str, int]] = {}
        self.of_namespace: dict[tuple[str, str], dict[str, int]] = {}
        self.on_turn: dict[str, dict[str, int]] = {}  # by queue: the charges of pods with a turn
        self.sizes: dict[tuple[str, int], int] = {}  # the same by queue and GPUs of the pod's gang
        self.changed: dict[tuple[str, str], None] = {}
        self._turns = Timers[str]()  # by UID, which the copy of the ledger shares

    def note(self, info: PodInfo) -> Held | None:
        """This reads a pod again. If it has just given up its room, that is returned."""
        booking, queue, old = info.booking, info.job.queue, self.pods.get(info)
        new = None
        if booking and queue and booking.state is not State.NOMINATED:
            turn_until = info.pod.terms.turn_until if info.pod.terms else 0
            new = Held(queue, booking.charge, turn_until, info.job.minimum)
        if new == old:
            return None
        if old:
            self._count(info, self.pods.pop(info), -1)
            if self.has_turn(info.pod.uid):
                self._turns.cancel(info.pod.uid)
                self._end_turn(info, old)
        if new:
            self.pods[info] = new
            self._count(info, new, 1)
            if new.turn_until:
                self._turns.set(info.pod.uid, new.turn_until)
                add(self.on_turn.setdefault(queue, {}), new.charge)
        return None if new else old

    def has_turn(self, uid: str) -> bool:
        return self._turns.when(uid) < math.inf

    def end_turns(self, now: float) -> None:
        for uid in self._turns.due(now):
            info = self._ledger.pods[uid]
            self._end_turn(info, self.pods[info])

    def _end_turn(self, info: PodInfo, held: Held) -> None:
        add(self.on_turn.setdefault(held.queue, {}), held.charge, -1)
        if not self.on_turn[held.queue]:
            del self.on_turn[held.queue]
        self.changed[held.queue, info.pod.namespace] = None

    def _count(self, info: PodInfo, held: Held, sign: int) -> None:
        amounts, key = measured(self._ledger.policy, held.charge), (held.queue, info.pod.namespace)
        add(self.of_queue.setdefault(held.queue, {}), amounts, sign)
        add(self.of_namespace.setdefault(key, {}), amounts, sign)
        size = gpus(amounts)
        tally(self.sizes, (held.queue, math.ceil(size * held.gang)), sign * round(1000 * size))
        if not self.of_queue[held.queue]:
            del self.of_queue[held.queue]
        if not self.of_namespace[key]:
            del self.of_namespace[key]
        self.changed[key] = None
