"""Pods of which each NUMA node holds one, on nodes whose exporter never reports them."""

from msgspec.structs import replace

from gangline.formats import keys, kinds
from tests.faults.features import Feature
from tests.faults.objects import annotations_of, name_of, node_of
from tests.support.numa import SINGLE, topology


class PinnedCpus(Feature):
    def start(self, world):
        world.policy = replace(world.policy, numa_weight=1)

    def furnish(self, dice, nodes):
        return [topology(name_of(node), size=3) for node in nodes[:3]]

    def dress(self, dice, draft):
        if dice.random() < 0.8:
            draft.gpus = 0  # or a node's GPUs would run out before its NUMA nodes
            draft.pod = {key: part for key, part in draft.pod.items() if key != "container"}
            amounts = {"cpu": "2", "memory": "1Gi"}
            draft.add({"container": {"resources": {"requests": amounts, "limits": amounts}}})
            draft.add({"metadata": {"annotations": {keys.NUMA_POLICY: SINGLE}}})

    def holds(self, pod, view):
        return {(self, node_of(pod)): 1} if keys.NUMA_POLICY in annotations_of(pod) else {}

    def capacity(self, slot, view):
        return 2

    def forbids(self, pod, node, view):
        unreported = name_of(node) not in view[kinds.NUMA_TOPOLOGY]
        return "it has no Numatopology" if unreported and self.holds(pod, view) else None
