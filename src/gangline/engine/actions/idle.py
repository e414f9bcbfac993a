"""The idle room that a gang could use, which is all that counts towards its queue's share."""

import math
from functools import reduce

import numpy as np

from gangline.engine.ledger.nodes import Mask
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.entitlement import Entitlement
from gangline.model.quantity import Resources, base_of


def entitlement_of(gang: Gang) -> Entitlement:
    """This is for the pools that the gang is confined to just now."""
    charge, rows = gang.least_charge, _usable(gang) if gang.choice else None
    return Entitlement(gang.state.queues, gang.job.queue, charge, lambda: _idle(gang, charge, rows))


def _usable(gang: Gang) -> Mask:
    usable: Mask = reduce(np.logical_or, [placer.ceiling() != 0 for placer in gang.placers])
    return usable


def _idle(gang: Gang, charge: Resources, rows: Mask | None) -> Resources:
    """This adds up what is idle on the nodes where a pod fits, or might after evictions."""
    running, size, budget = gang.state.running, gang.ledger.nodes.size, gang.cycle.budget
    running.refresh(budget)
    table = running.table
    budget.spend(len(charge) * (20 + running.size // 100))
    may_go = (table["account"] > 0) & ((table["safe_until"] < math.inf) | table["releasing"])
    hopeful = np.zeros(size, bool)
    hopeful[table["row"][may_go]] = True
    for placer in gang.placers:
        hopeful |= placer.room() > 0
    hopeful &= _usable(gang) if rows is None else rows
    idle = {}
    for name in charge:
        if base_of(name) == name:
            left = gang.state.queues.by_node(name)
            if name in running.charges:
                left -= np.bincount(table["row"], running.charges[name], size)
            idle[name] = int(left[hopeful & (left > 0)].sum())
    return idle
