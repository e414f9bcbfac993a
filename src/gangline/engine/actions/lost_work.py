"""Weighs victims by the work that they would lose, where their checkpoints tell."""

import numpy as np
from numpy.typing import NDArray

from gangline.engine.ledger.records import PodInfo

_RESTART_SECONDS = 300.0  # even a job that has just saved its work must start up again
_UNIT_SECONDS = 3600.0
_MOST_SECONDS = 1000 * _UNIT_SECONDS  # so that the products fit their columns
_NOTICED = 1 / 64  # a pod that has had notice has saved its work, or soon will


def unsaved_seconds(info: PodInfo, now: float) -> float:
    saved, interval = info.pod.checkpointed, info.options.checkpoint_seconds
    seconds = max(now - max(info.started, saved), 0.0)
    return seconds % interval if interval and saved <= info.started else seconds


def weights(
    table: np.ndarray, candidates: NDArray[np.bool_], now: float
) -> NDArray[np.float64] | None:
    """This gives a factor for each running pod's size, or None if size alone is to count.

    Once one candidate speaks of checkpoints, all are weighed by their unsaved work.
    """
    intervals, saved, noticed = table["checkpoints"], table["checkpointed"], table["ends_at"] > 0
    factors: NDArray[np.float64] | None = None
    if (candidates & ((intervals > 0) | (saved > 0))).any():
        seconds = np.maximum(now - np.maximum(table["started"], saved), 0.0)
        on_schedule = (intervals > 0) & (saved <= table["started"])
        np.fmod(seconds, intervals, out=seconds, where=on_schedule)
        factors = np.minimum(seconds + _RESTART_SECONDS, _MOST_SECONDS) / _UNIT_SECONDS
    if (candidates & noticed).any():
        factors = np.where(noticed, _NOTICED, 1.0 if factors is None else factors)
    return factors
