"""Long reads of the ledger that their caller can pause.

The ledger may change at every `yield`, so a reader copies what it iterates over.
"""

import heapq
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Sliced: TypeAlias = Generator[None, None, T]

_AT_ONCE = 200


def finish(work: Sliced[T]) -> T:
    """This does the work without a pause."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: T = end.value
            return result


def batches(items: Iterable[T], size: int = _AT_ONCE) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def release(*collections: list[Any] | dict[Any, Any]) -> Sliced[None]:
    """This empties them, as freeing everything at once could not be paused either."""
    for each in collections:
        take = each.pop if isinstance(each, list) else each.popitem
        while each:
            for _ in range(min(len(each), 10 * _AT_ONCE)):
                take()
            yield


def in_order(items: Iterable[T], key: Callable[[T], Any]) -> Sliced[list[T]]:
    """One call to `sorted` cannot be paused, and takes a third of a second for 100,000 jobs."""
    runs, result = [], []
    for batch in batches(items, 10 * _AT_ONCE):
        runs.append(sorted(batch, key=key))
        yield
    for batch in batches(heapq.merge(*runs, key=key)):
        result += batch
        yield
    return result
