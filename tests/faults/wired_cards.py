"""Kunlun's whole cards, of which only some sets can work together."""

from itertools import combinations

from gangline.formats import kinds
from tests.faults import objects
from tests.faults.features import UNKNOWN, Feature
from tests.faults.objects import annotations_of, dig, key_of, node_of

_XPU = "kunlunxin.com/xpu"


def _count(pod):
    return objects.requests_of(pod).get(_XPU, 0) // 1000


def _given(pod):
    listed = annotations_of(pod).get("BAIDU_COM_DEVICE_IDX", "")
    return [int(index) for index in listed.split(",") if index]


def _is_wired(cards):
    return len({card // 4 for card in cards}) == 1 or all(card ^ 4 in cards for card in cards)


class WiredCards(Feature):
    def furnish(self, dice, nodes):
        for node in nodes[-2:]:
            for side in node["status"].keys() & {"allocatable", "capacity"}:
                node["status"][side][_XPU] = "8"
        return []

    def dress(self, dice, draft):
        if dice.random() < 0.5:
            wanted = {_XPU: str(dice.choice((1, 1, 2, 4)))}
            draft.gpus = 0
            draft.pod = {key: part for key, part in draft.pod.items() if key != "container"}
            draft.add({"container": {"resources": {"requests": wanted, "limits": wanted}}})

    def holds(self, pod, view):
        return {(self, node_of(pod), card): 1 for card in _given(pod)}

    def forbids(self, pod, node, view):
        lacking = _count(pod) and not dig(node, "status", "allocatable", _XPU)
        return "it has no XPUs" if lacking else None

    def options(self, pod, view):
        if not _count(pod):
            return [{}]
        tenants = (p for p in view[kinds.POD].values() if node_of(p) == node_of(pod))
        if any(_count(p) and not _given(p) for p in tenants):
            return UNKNOWN
        wired = filter(_is_wired, combinations(range(8), _count(pod)))
        return [{(self, node_of(pod), card): 1 for card in cards} for cards in wired]

    def judge_bind(self, pod, view, truth):
        if count := _count(pod):
            cards = _given(pod)
            assert len(set(cards)) == count, f"{key_of(pod)} was given {cards}"
            assert _is_wired(cards), f"{key_of(pod)} was given {cards}, which are not wired"
