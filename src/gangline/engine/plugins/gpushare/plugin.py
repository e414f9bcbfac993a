"""Shares of cards, and the choice of node that leaves accelerators least fragmented."""

from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.gpushare.checks import Scored, Shared
from gangline.engine.plugins.gpushare.index import CardIndex
from gangline.engine.plugins.interface import Check, Checker
from gangline.engine.work import Cycle


class GpuSharePlugin(CardIndex, Checker):
    def check(self, cycle: Cycle, info: PodInfo) -> Check:
        self.occupancy.prepare(cycle.budget)
        shape = info.pod.shape
        ask = shape.cards
        if ask and (self.sharers[ask.units.count] or not ask.plain):
            return Shared(self, cycle, shape, ask)
        return Scored(self, shape)
