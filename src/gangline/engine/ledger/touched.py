"""The nodes on which bookings have changed, so that what follows from them can catch up."""

_MOST = 4096


class Touched:
    """This lists the row of every change, rollbacks included. A reader keeps a mark in it."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._dropped = 0
        self.add = self._rows.append

    @property
    def mark(self) -> int:
        return self._dropped + len(self._rows)

    def knows(self, mark: int) -> bool:
        """A mark is good until the next commit, and often for longer."""
        return mark >= self._dropped

    def since(self, mark: int) -> list[int]:
        return self._rows[mark - self._dropped :]

    def trim(self) -> None:
        if len(self._rows) > _MOST:
            self._dropped += len(self._rows)
            self._rows.clear()
