"""How many GPUs each queue and namespace has held on average, with older use counting for less.

An average is brought up to date only when what it counts changes, so idle queues cost nothing.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo
from gangline.engine.quota.drains import Drains, User
from gangline.engine.quota.gpu_units import above, gpus, measured
from gangline.engine.quota.holdings import Held, Holdings
from gangline.engine.quota.usage import Usage
from gangline.model.past_use import RECORD_NAME, QueueUse, UsageRecord
from gangline.model.policy import ROOT, Policy
from gangline.model.quantity import Resources, add

# In half-lives. With the default of a week, these are a minute, an hour and twelve hours.
_TICK, HOUR, _USUAL_RUN = 1 / 10080, 1 / 168, 1 / 14
_LONGEST_RUN = 1 / 2
_CLEARING = 1.4  # usual run times, for the last of many small jobs to end
_NEGLIGIBLE_GPUS = 1e-4
_MOST_QUEUES, _MOST_NAMESPACES = 2000, 5000  # in a record, which is then under 1 MiB


class Average(Struct, gc=False):
    """From time `at`, `level` approaches `rate`, and halves the distance in each half-life."""

    level: float = 0.0
    rate: float = 0.0
    at: float = 0.0
    # The usual job, or 0 until one has ended.
    run_seconds: float = 0.0
    job_gpus: float = 0.0


class Branch(Average):
    """This is for a queue with all those below it. Its rate leaves out stated quota."""

    held: Resources = {}
    on_turn: Resources = {}


_NOTHING = Branch()


class PastUse:
    """Counting begins with the first `review`, from the cluster's record if there is one."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._reset()
        self._loaded = False
        self.changes = 0  # how often what is held has changed

    def _reset(self) -> None:
        self.half_life = self._ledger.policy.half_life_seconds
        self.holdings = Holdings(self._ledger)
        self.drains = Drains()
        self._branches: dict[str, Branch] = {}
        self._namespaces: dict[tuple[str, str], Average] = {}
        self._ended: list[tuple[Held, str, float]] = []  # with each pod's namespace and start
        self._tree: Usage | None = None
        self._clearing: dict[int, float] = {}
        self._since, self._forgot_at = math.inf, -math.inf
        self.now = -math.inf  # it moves in ticks, so that what follows from it can be kept
        self.in_force = False  # too short a past says nothing

    def configure(self) -> None:
        """The policy has changed. Turning past use off forgets it."""
        ledger, old = self._ledger, self.holdings
        if not (self.half_life and ledger.policy.half_life_seconds):
            self._reset()
        elif self._since < math.inf:
            means = self.record(self.now)
            self.half_life = ledger.policy.half_life_seconds
            self._restore(means, self.now)
        self.half_life, self.holdings = ledger.policy.half_life_seconds, Holdings(ledger)
        self.holdings.changed |= old.changed | dict.fromkeys(old.of_namespace)
        self.note(ledger.pods.values())

    def note(self, infos: Iterable[PodInfo]) -> None:
        """These pods, or their bookings, may have changed. No trial is open."""
        if not self.half_life:
            return
        for info in infos:
            left = self.holdings.note(info)
            if left and info.pod.node and not info.pod.placeholder and self._tree:
                self._ended.append((left, info.pod.namespace, info.started))
        if self._tree is None:  # a standby
            self.holdings.changed.clear()

    def review(self, tree: Usage, now: float) -> list[str]:
        """This counts from now on what is held now. It returns the queues where that changed."""
        holdings, loaded, self._loaded = self.holdings, self._loaded, True
        if not self.half_life:
            return []
        if tree is not self._tree:
            self.now = -math.inf
            holdings.changed |= dict.fromkeys(holdings.of_namespace)
            holdings.changed |= {(name, ""): None for name in self._branches}
        self._tree, self._since = tree, min(self._since, now)
        holdings.end_turns(now)
        changed = self._settle(tree, now) if holdings.changed else []
        if not loaded and (record := self._ledger.all(UsageRecord).get(RECORD_NAME)):
            self._restore(record, now)
            self._count_since(tree, min(record.at, now), now)
        self.drains.review(self.held_by, now)
        while self._ended:
            self._learn(tree, *self._ended.pop(), now)
        if not 0 <= now - self.now < _TICK * self.half_life:
            self.now, self.in_force = now, now - self._since >= HOUR * self.half_life
            self._clearing.clear()
        if now - self._forgot_at >= self.half_life:
            self._forgot_at = now
            self._forget_idle(now)
        return changed

    # Answers

    @property
    def policy(self) -> Policy:
        return self._ledger.policy

    @property
    def is_shared(self) -> bool:
        return len(self._namespaces) > 1

    def branch(self, queue: str) -> Branch:
        return self._branches.get(queue, _NOTHING)

    def held_by(self, user: User) -> float:
        return (
            self._namespaces.get(user, _NOTHING).rate
            if user[1]
            else gpus(self.branch(user[0]).held)
        )

    def usual_run(self, queue: str) -> float:
        return self._run(self.branch(queue))

    def mean(self, queue: str, namespace: str = "") -> float:
        return self._mean(self._average(queue, namespace), self.now)

    def _average(self, queue: str, namespace: str) -> Average:
        return (
            self._namespaces.get((queue, namespace), _NOTHING) if namespace else self.branch(queue)
        )

    def expected(self, queue: str, namespace: str = "") -> float:
        """This is `projected`, within the bounds that drains set."""
        return self.drains.bound((queue, namespace), self.projected(queue, namespace))

    def projected(self, queue: str, namespace: str = "") -> float:
        """This is the average as it would be halfway through one more job of the usual kind.

        Going by the average of this moment, a queue would get all the room that frees at once, and
        one with large jobs would overshoot its share by half a job at each turn. Going by the job
        at hand, its small jobs would keep its average just too high for a large one.
        """
        average = self._average(queue, namespace)
        size, ahead = average.job_gpus or 1.0, self._run(average, self.branch(queue)) / 2
        then = self.now + self._time_to_clear(round(size)) + ahead
        level = self._level(average, then) + size * self._weight(ahead)
        return level / self._weight(then - self._since)

    def _run(self, average: Average, fallback: Average = _NOTHING) -> float:
        seconds = average.run_seconds or fallback.run_seconds or _USUAL_RUN * self.half_life
        return min(max(seconds, HOUR * self.half_life), _LONGEST_RUN * self.half_life)

    def _time_to_clear(self, size: int) -> float:
        """A job of this many GPUs must wait about this long for smaller ones to clear its nodes."""
        if size > 1 and size not in self._clearing:
            sizes = self.holdings.sizes
            waits = (
                held * self.usual_run(queue) * max(size - other, 0) / (size + other)
                for (queue, other), held in sizes.items()
            )
            # Idle room counts, or the wait would seem longest just when a large job has ended.
            capacity = self._tree.capacity if self._tree else {}
            room = max(1000 * gpus(measured(self.policy, capacity)), sum(sizes.values()), 1)
            self._clearing[size] = _CLEARING * math.fsum(waits) / room
        return self._clearing.get(size, 0.0)

    # Averages

    def _weight(self, seconds: float) -> float:
        """The last so many seconds count for this part of an endless past."""
        return -math.expm1(-math.log(2) * max(seconds, 0.0) / self.half_life)

    def _level(self, average: Average, now: float) -> float:
        return average.level + (average.rate - average.level) * self._weight(now - average.at)

    def _mean(self, average: Average, now: float) -> float:
        weight = self._weight(now - self._since) if self.half_life else 0.0
        return self._level(average, now) / weight if weight else 0.0

    def _change(self, average: Average, rate: float, now: float) -> None:
        average.level, average.rate, average.at = self._level(average, now), rate, now

    def _settle(self, tree: Usage, now: float) -> list[str]:
        holdings, depths = self.holdings, dict[str, int]()
        for key in holdings.changed:
            if key[1]:
                rate = gpus(holdings.of_namespace.get(key, {}))
                self._change(self._namespaces.setdefault(key, Average()), rate, now)
            depths |= {name: depth for depth, name in enumerate(tree.ancestry(key[0])[::-1])}
        depths.pop(ROOT, None)
        for name in sorted(depths, key=depths.__getitem__, reverse=True):
            self._settle_branch(tree, name, now)
        holdings.changed.clear()
        self.changes += 1
        return list(depths)

    def _settle_branch(self, tree: Usage, name: str, now: float) -> None:
        held = dict(self.holdings.of_queue.get(name, {}))
        on_turn, rate = dict(self.holdings.on_turn.get(name, {})), gpus(held)
        for child in map(self.branch, tree.busy_children(name) if tree.children.get(name) else ()):
            add(held, child.held)
            add(on_turn, child.on_turn)
            rate += child.rate
        if name in tree.paths and (quota := tree.paths[name][0].stated):
            rate = gpus(above(held, quota))
        branch = self._branches.setdefault(name, Branch())
        branch.held, branch.on_turn = held, on_turn
        self._change(branch, rate, now)

    def _learn(self, tree: Usage, held: Held, namespace: str, started: float, now: float) -> None:
        """A pod that has ended says as much about the usual job as it counts in an average."""
        size, seconds = gpus(measured(self.policy, held.charge)), max(now - started, 0.0)
        averages = [self._namespaces.get((held.queue, namespace))]
        averages += map(self._branches.get, tree.ancestry(held.queue))
        for average in filter(None, averages) if (work := size * self._weight(seconds)) else ():
            # What a quota covers is in no average, so what is held stands in for it.
            holds = gpus(average.held) if isinstance(average, Branch) else 0.0
            part = work / max(self._level(average, now), holds * work / size, work)
            usual, job = self._run(average), size * held.gang
            average.run_seconds = usual + (min(seconds, self.half_life) - usual) * part
            average.job_gpus += (job - average.job_gpus) * (part if average.job_gpus else 1)

    # The record

    def record(self, now: float) -> UsageRecord:
        """Of too many queues or namespaces, those that have used least are left out."""
        used = {key: self._mean(each, now) for key, each in self._namespaces.items()}
        namespaces: dict[str, dict[str, float]] = {}
        for queue, name in heapq.nlargest(_MOST_NAMESPACES, used, key=used.__getitem__):
            namespaces.setdefault(queue, {})[name] = used[queue, name]
        means = {name: self._mean(each, now) for name, each in self._branches.items()}
        queues = {
            name: QueueUse(means[name], each.run_seconds, each.job_gpus, namespaces.get(name, {}))
            for name in heapq.nlargest(_MOST_QUEUES, means, key=means.__getitem__)
            for each in [self.branch(name)]
        }
        return UsageRecord(RECORD_NAME, min(self._since, now), now, queues)

    def _forget_idle(self, now: float) -> None:
        def counts(average: Average) -> bool:
            return bool(average.rate) or self._mean(average, now) >= _NEGLIGIBLE_GPUS

        self._namespaces = {key: each for key, each in self._namespaces.items() if counts(each)}
        used = {queue for queue, _ in self._namespaces}
        self._branches = {
            name: each
            for name, each in self._branches.items()
            if each.held or each.on_turn or name in used or counts(each)
        }

    def _restore(self, record: UsageRecord, now: float) -> None:
        at = min(record.at, now)  # the last leader's clock may have been ahead of ours
        self._since = at - (record.at - record.since)
        weight = self._weight(at - self._since) * (1 - self._weight(now - at))
        for queue, use in record.queues.items():
            branch = self._branches.setdefault(queue, Branch())
            branch.level, branch.at = use.gpus * weight, now
            branch.run_seconds, branch.job_gpus = use.run_seconds, use.job_gpus
            for name, mean in use.namespaces.items():
                average = self._namespaces.setdefault((queue, name), Average())
                average.level, average.at = mean * weight, now

    def _count_since(self, tree: Usage, written: float, now: float) -> None:
        """This adds what the pods that still run have used since the record was written."""
        gained: dict[tuple[str, str], float] = defaultdict(float)
        for info, held in self.holdings.pods.items():
            size = gpus(measured(self.policy, held.charge))
            seconds = now - max(info.started, written)
            gained[held.queue, info.pod.namespace] += size * self._weight(seconds)
        for key, level in gained.items():
            self._namespaces.setdefault(key, Average(at=now)).level += level
            for branch in map(self._branches.get, tree.ancestry(key[0])):
                if branch and branch.rate:
                    branch.level += level * branch.rate / gpus(branch.held)
