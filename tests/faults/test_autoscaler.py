"""The fault simulation, with provisioning on and an autoscaler that may order, fail or dawdle."""

import pytest
from msgspec.structs import replace

from gangline.formats import kinds
from gangline.model.provisioning import Provisioning
from tests.faults import gangs
from tests.faults.actors import Actor
from tests.faults.features import Feature
from tests.faults.objects import annotations_of, key_of, name_of, stamp, uid_of
from tests.faults.patches import merge
from tests.faults.simulation import FEATURES, Simulation
from tests.faults.world import START

REQUEST, TEMPLATE = kinds.PROVISIONING_REQUEST, kinds.POD_TEMPLATE
CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"
_MOST_NEW_NODES = 2
_ANSWERS_FOR = 100  # seconds; a request that keeps ending would be made again for ever
_LONGEST_PAUSE = 2000


def _owner(item):
    return item["metadata"]["ownerReferences"][0]["uid"]


class Autoscaler(Actor):
    """It also collects what has lost its owner, as Kubernetes' garbage collector does."""

    added = requests = 0

    def changed(self, kind, old, new):
        world = self.world
        if kind is REQUEST and old is None:
            self.requests += 1
            world.after(world.random.choice((0.1, 3, 15)), lambda: self._answer(key_of(new)))
        if new is None or kind in (REQUEST, TEMPLATE):
            self.soon(20, self._collect)

    def _answer(self, key):
        world, dice = self.world, self.world.random
        if world.now > START + _ANSWERS_FOR:
            return
        answer = dice.choice(("Provisioned", "Provisioned", "Failed", "CapacityRevoked"))
        condition = {"type": answer, "status": "True", "lastTransitionTime": stamp(int(world.now))}
        self.server.update(REQUEST, key, {"status": {"conditions": [condition]}})
        while answer == "Provisioned" and self.added < _MOST_NEW_NODES:
            self.added += 1
            world.after(dice.uniform(0, 20), lambda name=f"new{self.added}": self._add(name))

    def _add(self, name):
        if nodes := self.world.all(kinds.NODE):
            labels = nodes[0]["metadata"]["labels"] | {"kubernetes.io/hostname": name}
            # It inherits no passing fault, since only the original would be healed.
            new = merge(nodes[0], {"spec": {"unschedulable": None}, "status": {"conditions": None}})
            self.world.create(new | {"metadata": {"name": name, "labels": labels}})

    def _collect(self):
        uids = {uid_of(each) for items in self.server.objects.values() for each in items.values()}
        dependents = self.world.all(REQUEST) + self.world.all(TEMPLATE)
        self.world.delete([each for each in dependents if _owner(each) not in uids])


class Requests(Feature):
    def judge_write(self, kind, old, new, truth):
        if kind is REQUEST and old is None:
            same = [each for each in truth[REQUEST].values() if _owner(each) == _owner(new)]
            assert len(same) == 1, "a gang has two requests"

    def leaks(self, view):
        waiting = list(filter(gangs.is_waiting, view[kinds.POD].values()))
        named = {annotations_of(pod).get(CONSUMES) for pod in waiting} - {None}
        needy = {
            uid_of(group)
            for pod in waiting
            if (group := gangs.group_of(pod, view))
            if sum(map(gangs.is_member, gangs.peers_of(pod, view))) < gangs.minimum_of(pod, view)
        }
        requests = view[REQUEST].values()
        needless = [key_of(each) for each in requests if _owner(each) not in needy]
        # A waiting pod names a request that exists, and each request has such a pod.
        return [*needless, *(named ^ set(map(name_of, requests)))]


class Scaling(Simulation):
    def __init__(self, seed, trace=None):
        super().__init__(seed, trace, FEATURES | {Requests: 1.0})
        world = self.world
        world.policy = replace(world.policy, provisioning=Provisioning("class", hold_seconds=90))
        self.autoscaler = Autoscaler(world)

    def _calm(self):
        self.world.run(_LONGEST_PAUSE)
        super()._calm()
        assert self.world.all(REQUEST) == self.world.all(TEMPLATE) == []


@pytest.mark.parametrize("first", [0, 20])
def test_every_guarantee_holds_while_gangs_ask_for_nodes(first):
    autoscalers = [Scaling(seed).run().autoscaler for seed in range(first, first + 20)]
    assert sum(each.requests for each in autoscalers) > 5
    assert any(each.added for each in autoscalers)
