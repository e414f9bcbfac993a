"""Divides one resource among sibling queues."""

from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct


class ShareRequest(Struct, frozen=True):
    """A request is what one queue is guaranteed, deserves and wants of a resource."""

    guarantee: int
    deserved: int | None  # None for a queue that goes by its weight
    want: int
    weight: int
    below: int = 0  # what the queues below it are owed and want


def divide(amount: int, requests: Sequence[ShareRequest], unit: int = 1) -> list[int]:
    """Guarantees first, then stated shares, then the rest by weight. Nobody gets more than
    it wants or, where there is too little for all, than its stated share. The result is in whole
    units where it can be, with none lost to rounding.
    """
    shares = [Fraction(request.guarantee) for request in requests]
    if sum(request.want for request in requests) <= amount:
        return [request.want for request in requests]
    stated = [each.below if each.deserved is None else each.deserved for each in requests]
    owed = [max(min(n, r.want), r.guarantee) for n, r in zip(stated, requests, strict=True)]
    tops = [r.want if r.deserved is None else n for n, r in zip(owed, requests, strict=True)]
    _pour(amount, shares, owed, stated)
    _pour(amount, shares, tops, [each.weight if each.deserved is None else 0 for each in requests])

    whole = [
        top if share >= top else max(int(share) // unit * unit, request.guarantee)
        for share, top, request in zip(shares, tops, requests, strict=True)
    ]
    spare = amount - sum(whole)
    for i in sorted(range(len(requests)), key=lambda i: whole[i] - shares[i]):
        more = max(min(unit, spare, tops[i] - whole[i]), 0)
        whole[i] += more
        spare -= more
    return whole


def _pour(amount: int, shares: list[Fraction], tops: list[int], weights: list[int]) -> None:
    """Raise each share to level times weight, up to its top, at the level that uses `amount`."""
    rising = [i for i, top in enumerate(tops) if top > shares[i] and weights[i]]
    spare = Fraction(amount - sum(shares))
    # A share starts to rise when the level passes it, and stops at its top.
    turns = [(shares[i] / weights[i], weights[i]) for i in rising]
    turns += [(Fraction(tops[i], weights[i]), -weights[i]) for i in rising]
    level, slope = Fraction(0), 0
    for turn, change in sorted(turns):
        if spare <= 0:
            break
        step = min(turn - level, spare / slope) if slope else turn - level
        level += step
        spare -= step * slope
        slope += change
    for i in rising:
        shares[i] = max(shares[i], min(level * weights[i], Fraction(tops[i])))
