"""Sums that are kept up to date equal those that are made afresh."""

import random
from types import SimpleNamespace

import numpy as np

from gangline.engine.ledger.by_node import ByNode, Fold
from tests.support.build import nodes
from tests.support.scene import Scene


def test_kept_sums_follow_every_kind_of_change():
    rng, ledger = random.Random(0), Scene(nodes(4)).ledger
    rows, own, foreign, written = np.zeros((4, 12), np.int64)
    pods = SimpleNamespace(table={"row": rows}, written=written, writes=0)
    chosen, kept = np.ones(12, bool), ByNode(pods, ledger)
    folds = [Fold(np.add, own), Fold(np.minimum, foreign, 99, foreign=True)]
    for _ in range(200):
        slot, wish = rng.randrange(12), rng.randrange(3)
        if wish == 0:  # another pod takes the slot
            rows[slot], own[slot] = rng.randrange(4), rng.randrange(9)
            written[slot] = pods.writes = pods.writes + 1
        elif wish == 1:
            foreign[slot] = rng.randrange(9)
        else:
            chosen[slot] ^= True
        assert np.array_equal(kept.fold(chosen, folds), ByNode(pods, ledger).fold(chosen, folds))
