"""Cuts what a group's pods leave of its minResources into pieces that can be placed like pods."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import accumulate

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.node_affinity import ADMINS_TAINTS, selected
from gangline.model.pods import Shape
from gangline.model.quantity import CPU, PODS, Resources, add, in_thousandths

_MOST_PIECES = 4096
_PIECES_ON_A_NODE = 16


def split(ledger: Ledger, minimum: Resources, pods: list[PodInfo]) -> Iterator[Shape]:
    """A piece is as large as the group's largest pod, or else a small part of a node."""
    left, count = {}, 0
    shapes = [info.pod.shape for info in pods]
    for name, wanted in _holdable(ledger, minimum, pods).items():
        asked = [_asked(shape, name) for shape in shapes]
        if (units := wanted - sum(asked)) > 0:
            size = max(*asked, int(ledger.allocatable[name].max()) // _PIECES_ON_A_NODE, 1)
            left[name], count = units, max(count, -(-units // size))
    count = min(count, _MOST_PIECES)
    for index in range(count):
        piece = {name: units // count + (index < units % count) for name, units in left.items()}
        yield _shape(shapes[0].namespace, tuple([each for each in piece.items() if each[1]]))


def pods_to_cover(ledger: Ledger, minimum: Resources, pods: list[PodInfo]) -> int:
    """At least so many of the pods, the placed ones first, take up the minimum. Else it is all."""
    most = 0
    for name, wanted in _holdable(ledger, minimum, pods).items():
        asked = sorted([(info.counts, _asked(info.pod.shape, name)) for info in pods], reverse=True)
        most = max(most, bisect_left([*accumulate(units for _, units in asked)], wanted) + 1)
    return min(most, len(pods))


def _holdable(ledger: Ledger, minimum: Resources, pods: list[PodInfo]) -> Resources:
    """This returns the part of the minimum that nodes offer, in the units of requests."""
    # minResources counts a share of a card as a whole one, so the two cannot be compared.
    shares = any(info.pod.shape.cards and not info.pod.shape.cards.plain for info in pods)
    return {
        name: thousandths // (1 if name == CPU else 1000)
        for name, thousandths in minimum.items()
        if name != PODS and name in ledger.allocatable
        if not (shares and ledger.policy.is_accelerator(name))
    }


def give_up(
    ledger: Ledger, pieces: Collection[PodInfo], pod: PodInfo
) -> dict[PodInfo, Shape | None]:
    """This returns what is left of the pieces that a new pod takes up, its best node's first."""
    shape, room = pod.pod.shape, dict[int, dict[str, int]]()
    for piece in pieces:
        if piece.booking:
            add(room.setdefault(piece.booking.row, {}), piece.pod.shape.requests)
    allowed = selected(ledger.nodes, shape)

    def suits(row: int) -> tuple[bool, bool]:
        asked = [(name, n) for name, n in shape.requests.items() if name in ledger.free]
        fits = all(ledger.free[name][row] + room[row].get(name, 0) >= n for name, n in asked)
        return bool(allowed[row]), fits

    best = pod.booking.row if pod.booking else max(room, key=suits, default=None)
    taken: dict[str, int] = {}
    changes: dict[PodInfo, Shape | None] = {}
    for piece in sorted(pieces, key=lambda each: not (each.booking and each.booking.row == best)):
        has = dict(piece.pod.shape.requests)
        part = {name: min(n, _asked(shape, name) - taken.get(name, 0)) for name, n in has.items()}
        if any(part.values()):
            add(taken, part)
            add(has, part, -1)
            changes[piece] = _shape(shape.namespace, tuple(has.items())) if has else None
    return changes


def _asked(shape: Shape, name: str) -> int:
    return shape.charge.get(name, 0) // (1 if name == CPU else 1000)


@lru_cache(maxsize=1024)
def _shape(namespace: str, requests: tuple[tuple[str, int], ...]) -> Shape:
    # Nothing says which nodes the pods to come will accept, so a piece may go to any in service.
    tolerations = (ADMINS_TAINTS,)
    return Shape(namespace, dict(requests), in_thousandths(dict(requests)), tolerations=tolerations)
