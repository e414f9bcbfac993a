"""How many more pods of one kind fit on each node, kept in step with the ledger's bookings."""

from collections.abc import Callable, Sequence

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import ALL, Vector
from gangline.engine.plugins.interface import Check, Filter

_FEW_ROWS = 4  # up to here, scalar arithmetic beats setting up vectors


class Rooms:
    """This is the least room that some filters leave. None of them may be coupled."""

    def __init__(self, ledger: Ledger, filters: Sequence[Filter]) -> None:
        self._touched, self._filters, self._passes = ledger.touched, filters, passes_of(filters)
        self._pass_work = pass_work(ledger)
        self._room: Vector | None = None
        self._seen = 0

    @staticmethod
    def of(ledger: Ledger, filters: Sequence[Filter]) -> "Rooms":
        """With lasting filters, the next job of the same kind starts from this one's answers."""
        if all(check.lasting for check in filters):
            return ledger.nodes.recent(tuple(filters), lambda: Rooms(ledger, filters))
        return Rooms(ledger, filters)

    def current(self, spend: Callable[[int], None]) -> Vector:
        touched, filters, room = self._touched, self._filters, self._room
        behind = touched.mark - self._seen
        if room is not None and not behind:
            return room
        if room is None or not touched.knows(self._seen) or behind > 8 * len(room):
            spend(3 * self._pass_work * self._passes)
            room = self._room = smallest([check.room(ALL) for check in filters])
        else:
            spend(10 + 8 * self._passes + behind // 10)
            if len(stale := set(touched.since(self._seen))) <= _FEW_ROWS:
                for row in stale:
                    room[row] = min([check.room_at(row) for check in filters])
            else:
                rows = np.fromiter(stale, np.intp, len(stale))
                room[rows] = smallest([check.room(rows) for check in filters])
        self._seen = touched.mark
        return room

    def accounted_for(self) -> None:
        """The caller has taken all its bookings since `current` off the vector itself."""
        self._seen = self._touched.mark


def pass_work(ledger: Ledger) -> int:
    """This is the work of one check's look at every node."""
    return 4 + ledger.nodes.size // 400


def passes_of(checks: Sequence[Check]) -> int:
    return sum([check.passes for check in checks])


def smallest(rooms: list[Vector]) -> Vector:
    least = rooms[0].copy()
    for room in rooms[1:]:
        np.minimum(least, room, out=least)
    return least
