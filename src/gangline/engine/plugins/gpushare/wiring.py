"""The sets of cards that can work together, where a vendor's wiring allows only some."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from gangline.model.cards import Wiring

# Each takes the indexes of the cards that fit, best first, and a count above one.
Sets = Callable[[Sequence[int], int], Iterator[Sequence[int]]]

_WING = 4


def _pairs(free: Sequence[int], count: int) -> Iterator[Sequence[int]]:
    modules = dict.fromkeys(index // 2 for index in free if index ^ 1 in free)
    for some in combinations(modules, count // 2) if count % 2 == 0 else ():
        yield [2 * module + side for module in some for side in (0, 1)]


def _wings(free: Sequence[int], count: int) -> Iterator[Sequence[int]]:
    """The wing with the fewest cards to spare goes first, and a set across both goes last."""
    spare = Counter(index // _WING for index in free if index < 2 * _WING)
    for wing in sorted(spare, key=spare.__getitem__):
        yield from combinations([index for index in free if index // _WING == wing], count)
    across = [index for index in free if index < _WING and index + _WING in free]
    for some in combinations(across, count // 2) if count % 2 == 0 else ():
        yield [*some, *(index + _WING for index in some)]


def _ring(free: Sequence[int], count: int) -> Iterator[Sequence[int]]:
    runs = (range(first, first + count) for first in sorted(free))
    return (run for run in runs if all(index in free for index in run))


def _blocks(free: Sequence[int], count: int) -> Iterator[Sequence[int]]:
    return (run for run in _ring(free, count) if count in (4, 8, 16) and run[0] % count == 0)


SETS: dict[Wiring, Sets] = {
    Wiring.PAIRS: _pairs,
    Wiring.WINGS: _wings,
    Wiring.RING: _ring,
    Wiring.BLOCKS: _blocks,
}
