"""Weighs victims by the work that they would lose, where their checkpoints tell."""

import numpy as np
from numpy.typing import NDArray

from gangline.engine.ledger.records import PodInfo
from gangline.engine.ledger.running import Table

_RESTART_SECONDS = 300.0  # even a job that has just saved its work must start up again
_UNIT_SECONDS = 3600.0
_MOST_SECONDS = 1000 * _UNIT_SECONDS  # so that the products fit their columns
_NOTICED = 1 / 64  # a pod that has had notice has saved its work, or soon will


def unsaved_seconds(info: PodInfo, now: float) -> float:
    if info.pod.held_for:
        return 0.0
    saved, interval = info.pod.checkpointed, info.options.checkpoint_seconds
    seconds = max(now - max(info.started, saved), 0.0)
    return seconds % interval if interval and saved <= info.started else seconds


def weights(table: Table, candidates: NDArray[np.bool_], now: float) -> NDArray[np.float64] | None:
    """This gives a factor for each running pod's size, or None if size alone is to count.

    Once one candidate speaks of checkpoints, all are weighed by their unsaved work.
    """
    intervals, saved, noticed = table["checkpoints"], table["checkpointed"], table["ends_at"] > 0
    found: NDArray[np.float64] | None = None
    if (candidates & ((intervals > 0) | (saved > 0))).any():
        found = factors(_unsaved(table, now))
    if (candidates & noticed).any():
        found = np.where(noticed, _NOTICED, 1.0 if found is None else found)
    return found


def weighed(table: Table, by: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """This gives each pod's size and loss. Every member of a gang counts by its own factor."""
    size = np.ceil(table["size"] * by).astype(np.int64)
    whole = np.bincount(table["job"], size * (table["account"] > 0)).astype(np.int64)
    return size, np.where(table["loss"] > table["size"], whole[table["job"]], size)


def if_moved(table: Table, now: float) -> NDArray[np.float64]:
    """This gives each pod's unsaved seconds. A service that never saves has nothing to lose."""
    stateless = table["endless"] & (table["checkpoints"] == 0) & (table["checkpointed"] == 0)
    return np.where(stateless, 0.0, _unsaved(table, now))


def factors(unsaved: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.minimum(unsaved + _RESTART_SECONDS, _MOST_SECONDS) / _UNIT_SECONDS


def _unsaved(table: Table, now: float) -> NDArray[np.float64]:
    intervals, saved = table["checkpoints"], table["checkpointed"]
    seconds: NDArray[np.float64] = np.maximum(now - np.maximum(table["started"], saved), 0.0)
    np.fmod(seconds, intervals, out=seconds, where=(intervals > 0) & (saved <= table["started"]))
    seconds[table["held"]] = 0.0  # however long it has been held, no work was done there
    return seconds
