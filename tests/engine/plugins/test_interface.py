"""A plugin of one's own takes part through the small interfaces alone."""

import numpy as np

from gangline.engine.ledger.index import Pricing
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Checker,
    Filter,
    Obstacle,
    Plugin,
    Score,
)
from gangline.model.reasons import Reason
from tests.support.build import gang, nodes, pod, queue
from tests.support.scene import Scene


def plugin(check):
    return type("Own", (Checker,), {"check": lambda self, cycle, info: check(self.ledger.nodes)})


class NotTheFirst(Filter):
    def __init__(self, table):
        self._first = np.array([name == "n0" for name in table.names])

    def room(self, rows):
        return self.ceiling()[rows]

    def ceiling(self):
        return ~self._first * UNLIMITED

    def why(self, info):
        yield Obstacle(self._first, Reason.NO_MATCHING_NODE, "named n0")


class TheLast(Score):
    def __init__(self, table):
        self._score = table.name_rank * 100 * SCORE

    def score(self, rows):
        return self._score[rows]


class Licence(Plugin, Pricing):
    def charge(self, info, row, grants, charge):
        return charge if row is None else {**charge, "example.com/licence": 1000}


def test_a_filter_rules_nodes_out_and_says_so():
    scene = Scene(nodes(2), pod("a", gpus=8), pod("b", gpus=8), plugins=[plugin(NotTheFirst)])
    assert scene.run().bound == {"a": "n1"}
    assert "1 node named n0" in scene.why("b")


def test_a_score_ranks_nodes():
    assert Scene(nodes(3), pod("a"), plugins=[plugin(TheLast)]).run().bound == {"a": "n2"}


def test_a_plugins_price_counts_against_quota_for_a_plain_gang():
    capped = queue("default", capability={"example.com/licence": 3})
    scene = Scene(nodes(2), capped, gang("a", 2), gang("b", 2), plugins=[Licence]).run()
    assert scene.running == {"a": 2}
    assert scene.why("b-0").startswith("QueueQuota")
