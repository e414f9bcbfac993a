"""Which changes to the queue tree Volcano's admission allows."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from gangline.formats.templates import convert, require
from gangline.formats.volcano import QueueObject, read_queue
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.groups import Queue
from gangline.model.policy import DEFAULT_QUEUE, ROOT
from gangline.model.quantity import base_of, pool_of, say

_MAX_DEPTH = 5
_AMOUNTS = ("guarantee", "deserved", "capability")

QueueTree = dict[str, Queue]
# The queue and the field at fault, and what is wrong.
Fault = tuple[tuple[str, str], str]


def check_delete(name: str, existing: Iterable[Json]) -> None:
    """Raises InvalidError."""
    require(name not in (ROOT, DEFAULT_QUEUE), "", f"the queue {name} cannot be deleted")
    children = [q["metadata"]["name"] for q in existing if q.get("spec", {}).get("parent") == name]
    require(not children, "", f"queue {name} has child queues: {', '.join(children[:5])}")


def check_change(manifest: Json, existing: list[Json]) -> None:
    """Refuse only the faults that this adds, so that a broken tree can be mended step by step.

    Raises InvalidError.
    """
    queue, before = _read(manifest), _tree(existing)
    require(not queue.problem, "", queue.problem)
    old = before.get(queue.key)
    if queue.key == ROOT and old:
        for field in _AMOUNTS:
            same = getattr(queue, field) == getattr(old, field)
            require(same, f"spec.{field}", "cannot be edited on the root queue")
    if not old or old.parent != queue.parent:
        _check_idle(queue.parent, before, existing)
    known = {place for place, _ in _faults(before)}
    for (name, field), problem in _faults(before | {queue.key: queue}):
        where = field if name == queue.key else f"queue {name}: {field}"
        require((name, field) in known, where, problem)


def _read(manifest: Json) -> Queue:
    return read_queue(convert(manifest, QueueObject, ""))


def _tree(existing: list[Json]) -> QueueTree:
    tree = {DEFAULT_QUEUE: Queue(key=DEFAULT_QUEUE)}
    for manifest in existing:
        name = manifest["metadata"]["name"]
        tree[name] = Queue(key=name)
        with suppress(InvalidError):
            tree[name] = _read(manifest)
    return tree


def _check_idle(parent: str, tree: QueueTree, existing: list[Json]) -> None:
    """Only a leaf takes jobs, so a first child would strand those that the parent has."""
    if parent in ("", ROOT) or any(queue.parent == parent for queue in tree.values()):
        return
    for manifest in existing:
        if manifest["metadata"]["name"] == parent:
            held = manifest.get("status", {}).get("allocated", {}).values()
            idle = not any(map(quantity.parse, held))
            require(idle, "spec.parent", f"queue {parent} has pods, so it cannot gain a child")


def _faults(tree: QueueTree) -> Iterator[Fault]:
    families: dict[str, list[Queue]] = {}
    for queue in tree.values():
        families.setdefault(queue.parent, []).append(queue)
        yield from _own_faults(queue)
        yield from _ancestral_faults(queue, tree)
    for name, children in families.items():
        if name != ROOT and name in tree:
            yield from _family_faults(tree[name], children)


def _field(name: str, resource: str) -> str:
    if pool := pool_of(resource):
        return f"pool {pool}: {name}[{base_of(resource)}]"
    return f"spec.{name}[{resource}]"


def _own_faults(queue: Queue) -> Iterator[Fault]:
    # Pools may overlap, so each is compared with the queue's whole capability on its own.
    for resource, amount in queue.stated.items():
        if pool_of(resource) and amount > (most := queue.capability.get(base_of(resource), amount)):
            problem = f"is above the queue's capability, {say(base_of(resource), most)}"
            yield (queue.key, _field("deserved", resource)), f"{say(resource, amount)} {problem}"
    for resource in queue.guarantee:
        if resource not in queue.deserved:
            yield (queue.key, _field("deserved", resource)), "is required beside a guarantee"
    for lower, upper in pairwise(_AMOUNTS):
        for resource, amount in getattr(queue, lower).items():
            if amount > (most := getattr(queue, upper).get(resource, amount)):
                problem = f"{say(resource, amount)} is above its {upper}, {say(resource, most)}"
                yield (queue.key, _field(lower, resource)), problem


def _ancestral_faults(queue: Queue, tree: QueueTree) -> Iterator[Fault]:
    place, path = (queue.key, "spec.parent"), [queue]
    if queue.key == ROOT and queue.parent:
        yield place, "the root queue has no parent"
    while (parent := path[-1].parent) not in ("", ROOT):
        if parent not in tree:
            yield place, f"queue {parent} does not exist"
        elif any(parent == each.key for each in path):
            yield place, f"{parent} closes a loop"
        elif len(path) == _MAX_DEPTH:
            yield place, f"queues nest at most {_MAX_DEPTH} deep"
        else:
            path.append(tree[parent])
            continue
        return
    for resource, amount in queue.capability.items():
        capped = next((each for each in path[1:] if resource in each.capability), queue)
        if amount > (most := capped.capability[resource]):
            problem = f"{say(resource, amount)} is above {capped.key}'s {say(resource, most)}"
            yield (queue.key, _field("capability", resource)), problem


def _family_faults(parent: Queue, children: list[Queue]) -> Iterator[Fault]:
    for field in ("guarantee", "deserved"):
        total: dict[str, int] = {}
        for child in children:
            quantity.add(total, getattr(child, field))
        for resource, amount in total.items():
            if amount > (own := getattr(parent, field).get(resource, 0)):
                problem = f"{say(resource, own)} is below its children's {say(resource, amount)}"
                yield (parent.key, _field(field, resource)), problem
