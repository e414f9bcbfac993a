"""Divides one resource among sibling queues, and so down their tree."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gangline.model.groups import Queue


class ShareRequest(Struct, frozen=True, gc=False):
    """A request is what one queue is guaranteed, deserves and wants of a resource."""

    guarantee: int
    deserved: int | None  # None for a queue that goes by its weight
    want: int
    weight: int
    below: int = 0  # what the queues below it are owed and want

    @property
    def stated(self) -> int:
        """A parent that states nothing is owed what its children are."""
        return self.below if self.deserved is None else self.deserved

    @property
    def owed(self) -> int:
        return max(min(self.stated, self.want), self.guarantee)


def divide_tree(
    root: Queue,
    children: Mapping[str, Sequence[Queue]],
    demand: Mapping[str, int],
    resource: str,
    total: int,
    unit: int,
) -> dict[str, int]:
    """This gives each queue's share of a total. `demand` is that of each queue's own jobs."""
    requests: dict[str, list[ShareRequest]] = {}  # of each parent's children
    shares: dict[str, int] = {}

    def request(queue: Queue) -> ShareRequest:
        want, below, guarantee = demand.get(queue.key, 0), 0, queue.guarantee.get(resource, 0)
        if queue.key in children:
            theirs = requests[queue.key] = [*map(request, children[queue.key])]
            want += sum([each.want for each in theirs])
            below = sum([each.owed for each in theirs])
        want = max(min(want, queue.capability.get(resource, want)), guarantee)
        return ShareRequest(guarantee, queue.deserves(resource), want, queue.weight, below)

    request(root)
    todo = [(root, total)]
    for queue, offered in todo:
        amount = shares[queue.key] = min(offered, queue.capability.get(resource, offered))
        if queue.key in children:
            todo += zip(children[queue.key], divide(amount, requests[queue.key], unit), strict=True)
    return shares


def divide(amount: int, requests: Sequence[ShareRequest], unit: int = 1) -> list[int]:
    """Guarantees first, then stated shares, then the rest by weight. Nobody gets more than
    it wants or, where there is too little for all, than its stated share. The result is in whole
    units where it can be, with none lost to rounding.
    """
    if sum([request.want for request in requests]) <= amount:
        return [request.want for request in requests]
    stated, owed = [each.stated for each in requests], [each.owed for each in requests]
    tops = [r.want if r.deserved is None else n for n, r in zip(owed, requests, strict=True)]
    shares, parts = _pour(amount, [request.guarantee for request in requests], owed, stated)
    if parts == 1:  # or else nothing is left
        weights = [each.weight if each.deserved is None else 0 for each in requests]
        shares, parts = _pour(amount, shares, tops, weights)

    whole = [
        top if share >= top * parts else max(share // parts // unit * unit, request.guarantee)
        for share, top, request in zip(shares, tops, requests, strict=True)
    ]
    spare = amount - sum(whole)
    for i in sorted(range(len(requests)), key=lambda i: whole[i] * parts - shares[i]):
        if spare <= 0:
            break
        more = max(min(unit, spare, tops[i] - whole[i]), 0)
        whole[i] += more
        spare -= more
    return whole


def _pour(
    amount: int, shares: list[int], tops: list[int], weights: list[int]
) -> tuple[list[int], int]:
    """Raise each share to level times weight, up to its top, at the level that uses `amount`.

    The new shares are fractions. They are returned as numerators, with their one denominator.
    """
    rising = [i for i, top in enumerate(tops) if top > shares[i] and weights[i]]
    spare = amount - sum(shares)
    if spare <= 0 or not rising:
        return shares, 1
    # A share starts to rise when the level passes it, and stops at its top. Two different levels
    # are too far apart for the shifted quotients to be equal.
    shift = 2 * max(weights).bit_length()
    turns = [((shares[i] << shift) // weights[i], shares[i], weights[i], 1) for i in rising]
    turns += [((tops[i] << shift) // weights[i], tops[i], weights[i], -1) for i in rising]
    level, parts = 0, 0  # with no further turn, all would be used at (level + spare) / parts
    for _, at, weight, sign in sorted(turns):
        if parts and (level + spare) * weight <= at * parts:
            break
        level, parts = level + sign * at, parts + sign * weight
    raised = [share * (parts or 1) for share in shares]
    for i in rising:
        reached = min((level + spare) * weights[i], tops[i] * parts) if parts else tops[i]
        raised[i] = max(raised[i], reached)
    return raised, parts or 1
