"""Gathers changes between decisions, and wakes the parked jobs that they could help."""

import math

from gangline.engine.agenda import Agenda, Cohort
from gangline.engine.ledger import Ledger
from gangline.model.nodes import Node
from gangline.model.quantity import Resources, add
from gangline.model.reasons import Reason, Topic, Wake

# Looking for victims is dear, and nearly every change could matter to it. So jobs that wait
# for victims look again only this often, plus a little for each of them.
_VICTIMS_SECONDS = 1.0
_VICTIMS_SECONDS_EACH = 0.01


class Wakeups:
    def __init__(self, ledger: Ledger, agenda: Agenda) -> None:
        self._ledger, self._agenda = ledger, agenda
        self._topics: dict[Topic, None] = {}
        self._freed: set[int] = set()
        self._largest: dict[str, int] | None = None  # of the nodes that have changed
        self._victims_at = 0.0

    def add(self, *topics: Topic) -> None:
        for topic in topics:
            if topic in self._agenda.listeners:
                self._topics[topic] = None

    def freed(self, row: int) -> None:
        if Wake.ROOM in self._agenda.listeners:
            self._freed.add(row)
        self.add(Wake.QUOTA)

    def node_changed(self, node: Node | None) -> None:
        self._largest = _larger(self._largest or {}, node.allocatable if node else {})
        self.add(Wake.QUOTA)

    def next_alarm(self) -> float:
        return self._victims_at if Wake.VICTIMS in self._topics else math.inf

    def deliver(self, now: float) -> None:
        if self._freed:
            self._wake_for_room()
        if (largest := self._largest) is not None:
            self._largest = None
            self._agenda.wake(
                Wake.ALL, lambda c: c.refusal.reason is not Reason.NEVER_FITS or _fits(c, largest)
            )
        topics, self._topics = self._topics, {}
        if Wake.VICTIMS in topics and now < self._victims_at:
            self._topics[Wake.VICTIMS] = topics.pop(Wake.VICTIMS)
        elif Wake.VICTIMS in topics:
            waiting = len(self._agenda.listeners.get(Wake.VICTIMS, ()))
            self._victims_at = now + _VICTIMS_SECONDS + waiting * _VICTIMS_SECONDS_EACH
        for topic in topics:
            self._agenda.wake(topic)

    def _wake_for_room(self) -> None:
        ledger, rows = self._ledger, self._freed
        self._freed = set()
        most: dict[str, int] = {}
        for row in rows:
            # A promise may give way to the job that is woken, so its room counts as free.
            free = {name: column.item(row) for name, column in ledger.free.items()}
            for entry in ledger.tenants.get(row, ()) if ledger.promises else ():
                if entry.promised:
                    add(free, entry.pod.shape.requests)
            most = _larger(most, free)
        self._agenda.wake(Wake.ROOM, lambda cohort: _fits(cohort, most))


def _larger(one: dict[str, int], other: Resources) -> dict[str, int]:
    return one | {name: units for name, units in other.items() if units > one.get(name, 0)}


def _fits(cohort: Cohort, room: Resources) -> bool:
    for requests in cohort.requests:
        if all(room.get(name, 0) >= units for name, units in requests.items()):
            return True
    return not cohort.requests
