"""On small random clusters, the engine keeps what queues promise. The judge is brute force.

This is the fault simulation's quota check without the faults, so it gets through far more seeds.
"""

import random
from collections import defaultdict

import pytest

from gangline.formats import kinds
from gangline.model.policy import Policy
from tests.faults import clusters, features, gangs, objects, queues
from tests.faults.api_server import kind_of
from tests.faults.promise import Promise, is_oversold
from tests.faults.search import Search, on, tenants
from tests.faults.simulation import manifests_of
from tests.support import build
from tests.support.scene import ALL_IN_SLICES, Scene

FEATURES = {
    features.Resources: 1.0,
    clusters.Pools: 0.6,
    clusters.Taints: 0.3,
    queues.QueueTrees: 1.0,
    clusters.ElasticGangs: 0.5,
    features.Priorities: 0.4,
    features.Topology: 0.2,
    clusters.ScatteredUse: 0.3,
}
_MOST_ROUNDS = 25


class Cluster(Scene):
    """A scene that keeps its manifests for the judge, and recreates each victim at once."""

    def __init__(self, seed):
        self.view = defaultdict(dict)
        self.dice = dice = random.Random(seed)
        self.features = [feature() for feature, share in FEATURES.items() if dice.random() < share]
        self.search, self.promise = Search(self.features), Promise(self.features)
        self.reclaims = 0
        count = dice.choice((1, 2, 2, 2, 3, 4))
        nodes = [build.node(f"n{i}", gpus=dice.choice((4, 8)), cpu=16) for i in range(count)]
        furniture = [feature.furnish(dice, nodes) for feature in self.features]
        policy = Policy(reservations=dice.choice((0, 1)))
        limits = ALL_IN_SLICES if seed % 16 == 15 else None
        super().__init__(nodes, furniture, policy=policy, limits=limits)

    def apply(self, *manifests):
        for manifest in build.flatten(manifests):
            super().apply(manifest)
            kept = manifest | {"metadata": manifest["metadata"] | {"uid": ""}}
            if kind_of(kept) is kinds.POD:
                kept["status"] = {"phase": "Running"}
            self.view[kind_of(kept)][objects.key_of(kept)] = kept
        return self

    def carry_out(self, decision):
        view, pods = self.view, self.view[kinds.POD]
        if decision.victims:
            victims = [pods[info.pod.key] for info in decision.victims]
            claimant = next(pods[info.pod.key] for info in decision.job.pods.values())
            self.reclaims += self.promise.judge_victims(victims, claimant, view)
        placed = [on(pods[info.pod.key], self.ledger.node_of(info)) for info in decision.placed]
        if placed:
            members = [*filter(gangs.is_member, gangs.peers_of(placed[0], view)), *placed]
            for feature in self.features:
                feature.judge_placement(placed, members, view, self.search)
            pods.update({objects.key_of(pod): pod for pod in placed})
            for slot, units in self.search.usage(tenants(view), view).items():
                assert units <= slot[0].capacity(slot, view), f"{slot[1:]} is overbooked"
        super().carry_out(decision)

    def submit(self, index):
        dice = self.dice
        size = dice.choice((1, 2, 2, 3) if index < 3 else (1, 1, 1, 2))
        gpus = dice.choice((2, 2, 4, 4, 4) if index < 3 else (1, 1, 2, 2, 4, 4, 8))
        draft = features.Draft(f"j{index}", size, gpus, arrives=6 * index)
        for feature in self.features:
            feature.dress(dice, draft)
        self.apply(manifests_of(dice, draft))

    def settle(self, seconds):
        self.run(seconds)
        for _ in range(_MOST_ROUNDS):
            if not (names := self.reap()):
                return
            for name in names:
                pod = self.view[kinds.POD][f"default/{name}"]
                meta = {key: value for key, value in pod["metadata"].items() if key != "uid"}
                self.apply(on(pod, "") | {"metadata": meta, "status": {"phase": "Pending"}})
            self.run(1)
        raise AssertionError(f"evictions never end: {self.evictions[-6:]}")

    def judge(self):
        waiting = list(filter(gangs.is_waiting, self.view[kinds.POD].values()))
        reasons = {objects.name_of(pod): self.why(objects.name_of(pod)) for pod in waiting}
        for pod in waiting:
            reason = reasons[objects.name_of(pod)].partition(":")[0]
            pod["status"]["conditions"] = [{"type": "PodScheduled", "reason": reason}]
        holders = [pod for pod in waiting if "reserved on" in reasons[objects.name_of(pod)]]
        self.promise.judge_rest(self.view, holders)

    def play(self):
        """Jobs arrive one or a few at a time, and some wait long enough to reserve."""
        for index in range(self.dice.randint(5, 8)):
            self.submit(index)
            if self.dice.random() < 0.7:
                self.settle(self.dice.choice((1, 1, 400)))
        for _ in range(_MOST_ROUNDS):
            before = len(self.evictions), self.bound
            for seconds in (400, 2, 2):  # a job's tries may be spaced
                self.settle(seconds)
            if before == (len(self.evictions), self.bound):
                self.judge()
                return self
        raise AssertionError(f"the cluster never settles: {self.evictions[-6:]}")


def useless_nodes():
    """One node of each pool, with a taint that nobody tolerates."""
    taints = [{"key": "broken", "effect": "NoSchedule"}]
    return [
        build.node(f"x{model}", gpus=32, labels={clusters.MODEL: model}, taints=taints)
        for model in clusters.MODELS
    ]


def compare_with_idle_room(seed):
    """Returns whether there was an eviction to compare."""
    plain = Cluster(seed)
    # More room does end the cut of quotas that the cluster could not meet, and hosts guarantees.
    names = plain.view[kinds.QUEUE]
    if any(is_oversold(n, plain.view) or queues.stated(n, "guarantee", plain.view) for n in names):
        return False
    roomy, before = Cluster(seed).play(), len(plain.play().evictions)
    roomy.apply(useless_nodes()).settle(400)
    plain.settle(400)
    for cluster in (plain, roomy):
        cluster.submit(9)
        cluster.run(1)
    # What follows the first victims depends on whose turn it is, which any node may change.
    assert roomy.evictions[: before + 1] == plain.evictions[: before + 1], seed
    return len(plain.evictions) > before


@pytest.mark.parametrize("first", range(0, 200, 100))
def test_the_promise_is_kept_and_the_cluster_settles(first):
    assert sum(Cluster(seed).play().reclaims for seed in range(first, first + 100))


def test_idle_room_that_no_job_can_use_changes_no_eviction():
    assert sum(map(compare_with_idle_room, range(120)))
