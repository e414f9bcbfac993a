"""Runs a workload under one policy. Binds land at once, and evicted jobs start again."""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gangline.engine import Decision
from gangline.formats import kinds
from gangline.formats.sources import sources
from gangline.model.groups import Group, Queue
from gangline.model.nodes import Topology
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.quantity import base_of, pool_of, pooled
from gangline.offline.plan import carry_out
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.workload import SOFT, TimedJob

_GRACE_SECONDS = 30.0  # that an evicted pod takes to go, as by default in Kubernetes
_MOST_IDLE_ALARMS = 100  # once nothing runs and nothing is to come, the rest will never start


class Run(Struct):
    start: float
    racks: int
    end: float = math.inf
    evicted: bool = False


class History(Struct, eq=False):
    job: TimedJob
    key: str
    runs: list[Run] = []
    waited: float = 0.0
    queued_at: float = 0.0
    uids: list[str] = []
    problem: str = ""  # why it never finished

    @property
    def delay(self) -> float:
        """This is its end, less its submit time and its run time, so lost work counts."""
        return max(self.runs[-1].end - self.job.submit - self.job.run_time, 0.0)


class Replay:
    """A replay submits timed jobs to one engine, and records each job's history."""

    def __init__(
        self, site: Site, policy: Policy, wish: Callable[[TimedJob], Topology | None]
    ) -> None:
        self.histories: dict[str, History] = {}
        # By queue, in GPU-seconds: its fair share, and how much of that it had.
        self.due: dict[str, float] = {}
        self.had: dict[str, float] = {}
        # By queue and pool with a quota: the GPU-seconds that it used, and the most GPUs at once.
        self.in_pools: dict[str, dict[str, tuple[float, float]]] = {}
        self._site, self._wish = site, wish
        self._engine = site.engine(policy)
        self._source = next(s for s in sources({"gangline"}) if s.kind is kinds.POD)
        self._templates: dict[tuple[str, bytes], Pod] = {}
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = count()
        self._held: Counter[str] = Counter()  # thousandths of a GPU, by queue
        self._finished: Callable[[], None] = lambda: None

    def run(self, jobs: list[TimedJob], finished: Callable[[], None]) -> None:
        engine, self._finished = self._engine, finished
        for name in sorted({job.queue for job in jobs}):
            self.due[name] = self.had[name] = 0.0
            if name not in engine.ledger.all(Queue):
                engine.put(Queue(key=name), name)
        for i, job in enumerate(jobs):
            history = History(job, f"{job.namespace}/job-{i:07}")
            self.histories[history.key] = history
            self._at(job.submit, partial(self._submit, history))
        changed, idle = True, 0
        while idle < _MOST_IDLE_ALARMS:
            # The engine's other alarm is to look for victims, in vain if nothing has changed.
            alarm = engine.next_alarm() if changed else engine.next_retry()
            due = self._events[0][0] if self._events else math.inf
            if (until := min(due, alarm if alarm > self._now else self._now + 1)) == math.inf:
                break
            idle = 0 if self._events else idle + 1
            self._advance(until)
            changed = self._step()
        for history in self.histories.values():
            if history.uids:
                refusal = engine.refusal(engine.ledger.pods[history.uids[0]])
                history.problem = refusal.message if refusal else "it still waits"

    def _step(self) -> bool:
        changed = bool(self._events) and self._events[0][0] <= self._now
        while self._events and self._events[0][0] <= self._now:
            heapq.heappop(self._events)[2]()
        while decision := self._engine.decide(self._now):
            carry_out(self._engine, decision, self._now)
            changed |= bool(decision.placed or decision.victims)
            self._act(decision)
        self._engine.changed.clear()
        return changed

    def _at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._serial), action))

    def _advance(self, until: float) -> None:
        if (seconds := until - self._now) <= 0:
            return
        shares = self._engine.queues.shares(self._site.resource)
        for queue in self.due:
            share = shares.get(queue, 0) and min(shares[queue], self._demand(queue))
            self.due[queue] += seconds * share / 1000
            self.had[queue] += seconds * min(self._held[queue], share) / 1000
            if self._engine.queues.pooled:
                self._count_pools(queue, seconds)
        self._now = until

    def _count_pools(self, queue: str, seconds: float) -> None:
        pools = self.in_pools.setdefault(queue, {})
        for name, units in self._engine.queues.allocated(queue).items():
            if (pool := pool_of(name)) and base_of(name) == self._site.resource:
                used, most = pools.get(pool, (0.0, 0.0))
                pools[pool] = used + seconds * units / 1000, max(most, units / 1000)

    def quota(self, queue: str, pool: str) -> tuple[float | None, ...]:
        """This returns the GPUs that a queue deserves in a pool, and its capability there."""
        stated, name = self._engine.ledger.all(Queue)[queue], pooled(self._site.resource, pool)
        return tuple(
            t[name] / 1000 if name in t else None for t in (stated.stated, stated.capability)
        )

    def _demand(self, queue: str) -> int:
        accounts = self._engine.queues.accounts(queue)
        return sum(account.demand.get(self._site.resource, 0) for account in accounts)

    def _submit(self, history: History) -> None:
        job = history.job
        group = Group(
            key=history.key,
            created=job.submit,
            minimum=job.pods,
            queue=job.queue,
            topology=self._wish(job) if job.pods > 1 or job.topology != SOFT else None,
        )
        self._engine.put(group, group.key)
        self._create_pods(history)

    def _create_pods(self, history: History) -> None:
        job = history.job
        template: Pod = replace(
            self._decoded(job),
            ours=True,
            group=history.key,
            created=self._now,
            priority=job.priority,
            run_seconds=job.stated_time,
        )
        history.queued_at = self._now
        for rank in range(job.pods):
            name = f"{history.key.partition('/')[2]}-{len(history.runs)}-{rank}"
            history.uids.append(name)
            self._engine.put_pod(replace(template, uid=name, name=name, rank=rank))

    def _decoded(self, job: TimedJob) -> Pod:
        key = job.namespace, msgspec.json.encode(job.pod)
        if key not in self._templates:
            manifest = job.pod | {"metadata": job.pod["metadata"] | {"namespace": job.namespace}}
            self._templates[key] = self._source.read(msgspec.convert(manifest, self._source.wire))
        return self._templates[key]

    def _act(self, decision: Decision) -> None:
        if decision.placed:
            self._start(self.histories[decision.job.key], decision)
        for job in dict.fromkeys(info.job for info in decision.victims):
            self._evict(self.histories[job.key])

    def _start(self, history: History, decision: Decision) -> None:
        racks = {self._site.racks.get(info.pod.node, info.pod.node) for info in decision.placed}
        run = Run(self._now, len(racks))
        history.runs.append(run)
        history.waited += self._now - history.queued_at
        self._held[history.job.queue] += round(history.job.gpus * 1000)
        self._at(self._now + history.job.run_time, partial(self._finish, history, run))

    def _evict(self, history: History) -> None:
        history.runs[-1].evicted = True
        self._at(self._now + _GRACE_SECONDS, partial(self._requeue, history))

    def _requeue(self, history: History) -> None:
        self._stop(history)
        self._create_pods(history)

    def _finish(self, history: History, run: Run) -> None:
        if not run.evicted:
            self._stop(history)
            self._engine.remove(Group, history.key)
            self._finished()

    def _stop(self, history: History) -> None:
        history.runs[-1].end = self._now
        self._held[history.job.queue] -= round(history.job.gpus * 1000)
        while history.uids:
            self._engine.remove_pod(history.uids.pop())
