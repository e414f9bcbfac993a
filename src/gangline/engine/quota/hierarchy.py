"""The tree that the Queue objects form. It is made anew when one of them changes."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from gangline.engine.ledger.ledger import Ledger
from gangline.model.groups import Queue
from gangline.model.policy import DEFAULT_QUEUE, ROOT
from gangline.model.quantity import base_of
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_IMPLICIT = {name: Queue(key=name) for name in (ROOT, DEFAULT_QUEUE)}


def lineage(ledger: Ledger, name: str) -> list[Queue]:
    """This returns a queue and its ancestors. It ends at the root, unless the chain is broken."""
    queues, path = ledger.all(Queue), dict[str, Queue]()
    while (queue := queues.get(name) or _IMPLICIT.get(name)) and name not in path:
        path[name] = queue
        if name == ROOT:
            break
        name = queue.parent or ROOT
    return list(path.values())


class Hierarchy:
    """`paths` has each queue that hangs from the root, with its ancestors, leaf first."""

    def __init__(self, ledger: Ledger) -> None:
        self._lineages = {n: lineage(ledger, n) for n in sorted({*_IMPLICIT, *ledger.all(Queue)})}
        self._ancestries = {n: tuple(q.key for q in path) for n, path in self._lineages.items()}
        self.paths = {name: path for name, path in self._lineages.items() if path[-1].key == ROOT}
        self.children: dict[str, list[Queue]] = {name: [] for name in self.paths}
        # By queue and resource: what is guaranteed to its children, in all.
        self.guaranteed_below: dict[str, Counter[str]] = {name: Counter() for name in self.paths}
        for name, path in self.paths.items():
            if name != ROOT:
                self.children[path[1].key].append(path[0])
                self.guaranteed_below[path[1].key].update(path[0].guarantee)
        queues = [path[0] for path in self.paths.values()]
        self.guaranteed = sorted({name for q in queues for name, n in q.guarantee.items() if n})
        named = {name for q in queues for name in (*q.capability, *q.deserved, *q.guarantee)}
        self.pooled = sorted(name for name in named if base_of(name) != name)

    def ancestry(self, name: str) -> tuple[str, ...]:
        """These queues answer for what this one uses: itself, and those above it."""
        return self._ancestries.get(name) or (name,)

    def branches(self, names: Iterable[str]) -> dict[str, dict[str, Queue]]:
        """By parent, these are the children that lead to the named queues."""
        found: dict[str, dict[str, Queue]] = {}
        for name in names:
            for child, parent in pairwise(self.paths.get(name, ())):
                found.setdefault(parent.key, {})[child.key] = child
        return found

    def refusal(self, name: str) -> Refusal | None:
        """This says why nothing can start in the queue."""

        def refuse(reason: Reason, text: str) -> Refusal:
            return Refusal(reason, text, (ClusterEvent.QUOTA,))

        if name not in self._lineages:
            return refuse(Reason.QUEUE_MISSING, f"queue {name} does not exist")
        if name not in self.paths:
            last = self._lineages[name][-1]
            fault = "closes a loop" if last.parent in self._lineages else "is missing"
            text = f"queue {name} is cut off: {last.key}'s parent {last.parent} {fault}"
            return refuse(Reason.QUEUE_BROKEN, text)
        if self.children[name]:
            text = f"queue {name} has child queues, and only a leaf takes jobs"
            return refuse(Reason.QUEUE_BROKEN, text)
        for queue in self.paths[name]:
            if queue.problem:
                return refuse(Reason.QUEUE_BROKEN, f"queue {queue.key}: {queue.problem}")
            if not queue.open:
                return refuse(Reason.QUEUE_CLOSED, f"queue {queue.key} is closed")
        return None

    def apart(self, name: str, other: str) -> list[Queue]:
        """This returns the queue and those of its ancestors that the other does not share."""
        shared = self._ancestries[other]
        return [queue for queue in self.paths[name] if queue.key not in shared]

    def yields(self, name: str, other: str) -> bool:
        """This says whether the queue's pods may be evicted for the other's at all."""
        return name in self.paths and all(queue.reclaimable for queue in self.apart(name, other))
