"""The check for what an admin's own code has said about each node."""

from collections.abc import Iterator, Sequence

import numpy as np

from gangline.engine.ledger.nodes import Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import UNLIMITED, FixedFilter, Obstacle, Score
from gangline.model.reasons import Reason

_CAUSES_NAMED = 3


class Verdicts(FixedFilter, Score):
    """No booking changes these verdicts, so no eviction is made to get past one."""

    def __init__(self, size: int) -> None:
        self._room: Vector = np.full(size, UNLIMITED)
        self._score: Vector | None = None
        self._closed: list[tuple[Vector, Sequence[str], str]] = []

    def close(self, causes: Vector, texts: Sequence[str], judge: str) -> None:
        """A row's cause is 0 if it stays open, and else counts from 1 in `texts`."""
        self._room[causes > 0] = 0
        self._closed.append((causes, texts, judge))

    def add(self, score: Vector) -> None:
        self._score = score if self._score is None else self._score + score

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        # An autoscaler cannot ask the judge, and would add nodes without end.
        for causes, texts, judge in self._closed:
            counts = np.bincount(causes, minlength=len(texts) + 1)[1:].tolist()
            commonest = sorted(range(len(texts)), key=lambda i: (-counts[i], texts[i]))
            for i in commonest[:_CAUSES_NAMED]:
                yield Obstacle(causes == i + 1, Reason.POLICY, texts[i], new_too=True)
            yield Obstacle(causes > 0, Reason.POLICY, f"refused otherwise by {judge}", new_too=True)

    def score(self, rows: Rows) -> Vector | None:
        return None if self._score is None else self._score[rows]

    def preference(self, rows: Rows) -> Vector | None:
        return self.score(rows)
