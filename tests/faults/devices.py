"""Features that give out devices: shares of cards, with a device plugin, and DRA claims."""

import itertools
import json
from datetime import datetime

from gangline.formats import kinds
from tests.faults import objects
from tests.faults.actors import Actor
from tests.faults.features import CARD_MIB, UNKNOWN, Feature
from tests.faults.objects import annotations_of, dig, holds_room, key_of, name_of, node_of, uid_of
from tests.faults.queues import is_stuck
from tests.support import build, cards, dra

_LOCK_SECONDS = 300


def _cards(node):
    return [card["id"] for card in json.loads(annotations_of(node).get(cards.REGISTER, "[]"))]


def _holder(node):
    """The key of the pod that a node's lock names."""
    return "/".join(annotations_of(node).get(cards.LOCK, "").split(",")[1:])


def _asks(pod):
    requests = objects.requests_of(pod)
    return requests.get(build.GPU, 0) // 1000, requests.get(cards.MEMORY, 0) // 1000


class DevicePlugin(Actor):
    def changed(self, kind, old, new):
        if kind is kinds.POD and old and new and objects.phase_of(old) != objects.phase_of(new):
            self.later(0.01, self._release, new)

    def _release(self, pod):
        node = self.server.objects[kinds.NODE].get(node_of(pod))
        if node and _holder(node) == key_of(pod):
            self.world.patch(node, {"metadata": {"annotations": {cards.LOCK: None}}})


class Shares(Feature):
    def start(self, world):
        DevicePlugin(world)
        self._world = world
        self._locked = {}  # by pod key: the UID of the node that was last locked for it

    def furnish(self, dice, nodes):
        for node in nodes[: dice.randint(1, 2)]:
            name = name_of(node)
            shared = cards.node(name, [cards.card(f"{name}-{i}", count=4) for i in range(2)], cpu=8)
            node["metadata"]["annotations"] = shared["metadata"]["annotations"]
            node["status"] = shared["status"]
        return []

    def dress(self, dice, draft):
        if dice.random() < 0.6:
            draft.gpus = dice.choice((1, 1, 2))
            wanted = {cards.MEMORY: str(dice.choice((4000, 8000, 12000)))}
            draft.add({"container": {"resources": {"requests": wanted, "limits": wanted}}})

    def holds(self, pod, view):
        given = annotations_of(pod).get(cards.ALLOCATED, "").replace(";", "").split(":")
        return {(self, f[0]): int(f[2]) for text in given if len(f := text.split(",")) == 4}

    def capacity(self, slot, view):
        return CARD_MIB

    def forbids(self, pod, node, view):
        return "it shares no cards" if _asks(pod)[1] and not _cards(node) else None

    def options(self, pod, view):
        (count, memory), own = _asks(pod), _cards(view[kinds.NODE][node_of(pod)])
        if not (count and own):
            return [{}]
        tenants = [p for p in view[kinds.POD].values() if node_of(p) == node_of(pod)]
        if any(_asks(p)[0] and not self.holds(p, view) for p in tenants):
            return UNKNOWN
        chosen = itertools.combinations(own, count)
        return [{(self, card): memory or CARD_MIB for card in some} for some in chosen]

    def judge_write(self, kind, old, new, truth):
        if kind is kinds.NODE and _holder(new) != _holder(old):
            pod = truth[kinds.POD].get(_holder(old))
            starting = pod and node_of(pod) == name_of(old) and objects.phase_of(pod) == "Pending"
            assert not (starting and self._is_fresh(old)), f"{_holder(old)}'s lock was taken"
        if kind is kinds.NODE:
            self._locked[_holder(new)] = uid_of(new)

    def judge_bind(self, pod, view, truth):
        node, (count, memory) = truth[kinds.NODE].get(node_of(pod)), _asks(pod)
        if count and _cards(view[kinds.NODE][node_of(pod)]):
            given = list(self.holds(pod, view).values())
            assert given == [memory or CARD_MIB] * count, f"{key_of(pod)} was given {given}"
            if node and self._locked[key_of(pod)] == uid_of(node):
                assert _holder(node) == key_of(pod), f"{key_of(pod)} was bound without its lock"

    def _is_fresh(self, node):
        since = datetime.fromisoformat(annotations_of(node)[cards.LOCK].partition(",")[0])
        return self._world.now < since.timestamp() + _LOCK_SECONDS


class CardQuota(Feature):
    """A namespace's limit on the memory of shared cards."""

    def furnish(self, dice, nodes):
        hard = {f"limits.{cards.MEMORY}": dice.choice(("20000", "40000"))}
        meta = {"name": "cards", "namespace": "default"}
        quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": meta}
        return [quota | {"spec": {"hard": hard}}]

    def holds(self, pod, view):
        (count, memory), node = _asks(pod), view[kinds.NODE].get(node_of(pod))
        shares = count and (memory or (node and _cards(node))) and not is_stuck(pod, view)
        return {(self,): count * (memory or CARD_MIB)} if shares else {}

    def capacity(self, slot, view):
        quota = view[kinds.RESOURCE_QUOTA].get("default/cards")
        return int(dig(quota, "spec", "hard", f"limits.{cards.MEMORY}", default=10**9))


def _claim_key(pod):
    named = pod["spec"].get("resourceClaims")
    return named and f"default/{named[0]['resourceClaimName']}"


def _devices(claim):
    results = dig(claim, "status", "allocation", "devices", "results", default=())
    return {(result["pool"], result["device"]) for result in results}


def _consumers(claim):
    return {each["uid"] for each in dig(claim, "status", "reservedFor") or ()}


class ClaimController(Actor):
    """Frees a claim whose pods have all ended."""

    def changed(self, kind, old, new):
        if kind is kinds.RESOURCE_CLAIM or (kind is kinds.POD and _claim_key(new or old)):
            self.soon(0.3, self._sweep)

    def _sweep(self):
        live = {uid_of(pod) for pod in self.pods.values() if not objects.is_finished(pod)}
        for claim in self.world.all(kinds.RESOURCE_CLAIM):
            kept = [r for r in dig(claim, "status", "reservedFor") or () if r["uid"] in live]
            if kept:
                self.world.patch(claim, {"status": {"reservedFor": kept}})
            elif _consumers(claim) or objects.is_terminating(claim):
                self.world.patch(claim, {"status": {"reservedFor": None, "allocation": None}})
                self.world.patch(claim, {"metadata": {"finalizers": None}})


class Claims(Feature):
    """A pod takes a sliver of its claim's device, which it may share. A newcomer needs it all."""

    def start(self, world):
        ClaimController(world)

    def furnish(self, dice, nodes):
        return [dra.device_class(), *(dra.device_slice(name_of(node), 2) for node in nodes)]

    def dress(self, dice, draft):
        if dice.random() < 0.5:
            shared = dice.random() < 0.3
            names = [f"{draft.name}-{0 if shared else index}" for index in range(draft.size)]
            draft.needs += [dra.claim(name) for name in dict.fromkeys(names)]
            for index, name in enumerate(names):
                draft.add_to(index, {"spec": dra.using(name)})

    def holds(self, pod, view):
        claim = view[kinds.RESOURCE_CLAIM].get(_claim_key(pod))
        return {(self, *device): 1 for device in _devices(claim)}

    def capacity(self, slot, view):
        return 1000

    def options(self, pod, view):
        key, claims = _claim_key(pod), view[kinds.RESOURCE_CLAIM]
        if not key:
            return [{}]
        if key not in claims or objects.is_terminating(claims[key]) or not view[kinds.DEVICE_CLASS]:
            return []
        pods = view[kinds.POD].values()
        if sum(_claim_key(other) == key for other in pods) > 1 or self._in_flux(view):
            return UNKNOWN
        own = (s["spec"] for s in view[kinds.RESOURCE_SLICE].values())
        names = [
            d["name"] for spec in own if spec["nodeName"] == node_of(pod) for d in spec["devices"]
        ]
        return [{(self, node_of(pod), name): 1000} for name in names]

    def _in_flux(self, view):
        """The claims that are allocated but not in use, or the reverse."""
        used = {_claim_key(pod) for pod in view[kinds.POD].values() if holds_room(pod)} - {None}
        return used ^ {key for key, c in view[kinds.RESOURCE_CLAIM].items() if _devices(c)}

    def judge_write(self, kind, old, new, truth):
        if kind is not kinds.RESOURCE_CLAIM or not (old and new):
            return
        for other in truth[kind].values() if not _devices(old) else ():
            twice = other is not new and _devices(other) & _devices(new)
            assert not twice, f"{twice} was given to {key_of(new)} and {key_of(other)}"
        for pod in filter(holds_room, truth[kinds.POD].values()):
            dropped = uid_of(pod) in _consumers(old) - _consumers(new)
            assert not dropped, f"{key_of(pod)} lost its claim while bound"

    def judge_bind(self, pod, view, truth):
        claim = truth[kinds.RESOURCE_CLAIM].get(_claim_key(pod))
        if _claim_key(pod):
            here = [pool for pool, _ in _devices(claim)] == [node_of(pod)]
            assert here, f"{key_of(pod)} was bound away from its device"
            assert uid_of(pod) in _consumers(claim), f"{key_of(pod)} has no reservation"

    def leaks(self, view):
        return sorted(self._in_flux(view))
