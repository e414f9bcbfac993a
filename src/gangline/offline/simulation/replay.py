"""Runs a workload under one policy, on a virtual clock. Binds land at once."""

import math
from collections.abc import Callable, Iterable

from gangline.model.groups import Queue
from gangline.model.nodes import Topology
from gangline.model.policy import Policy
from gangline.model.quantity import base_of, pool_of, pooled
from gangline.offline.simulation.clock import Clock
from gangline.offline.simulation.machines import Failures, Machines, Span
from gangline.offline.simulation.operators import Operators
from gangline.offline.simulation.outcomes import History
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.workload import SOFT, TimedJob

_MOST_REPEATS = 100
_MOST_IDLE_STEPS = 1000  # once nothing runs and no job is to come, the rest will never start


class Replay:
    """A replay submits timed jobs to one engine, and records each job's history."""

    def __init__(
        self,
        site: Site,
        policy: Policy,
        wish: Callable[[TimedJob], Topology | None] = lambda job: job.topology,
        failures: Failures | None = None,
        cordons: Iterable[Span] = (),
    ) -> None:
        self.histories: dict[str, History] = {}
        # By queue, in GPU-seconds: its fair share, and how much of that it had.
        self.due: dict[str, float] = {}
        self.had: dict[str, float] = {}
        # By queue and pool with a quota: the GPU-seconds that it used, and the most GPUs at once.
        self.in_pools: dict[str, dict[str, tuple[float, float]]] = {}
        self.bound_gpu_seconds = 0.0
        self._site, self._engine, self._clock = site, site.engine(policy), Clock()
        self._open = 0
        self._finished: Callable[[], None] = lambda: None
        self.machines = Machines(self._engine, self._clock, site.gpus_by_node)
        self._operators = Operators(
            self._engine,
            self._clock,
            self.machines.down,
            lambda job: wish(job) if job.pods > 1 or job.topology != SOFT else None,
            self._job_ended,
        )
        if failures:
            self.machines.start_failing(failures, self._operators)
        for span in cordons:
            self.machines.cordon(span)

    def run(self, jobs: list[TimedJob], finished: Callable[[], None] = lambda: None) -> None:
        engine, clock = self._engine, self._clock
        self._open, self._finished = len(jobs), finished
        for name in sorted({job.queue for job in jobs}):
            self.due[name] = self.had[name] = 0.0
            if name not in engine.ledger.all(Queue):
                engine.put(Queue(key=name), name)
        for i, job in enumerate(jobs):
            history = History(job, f"{job.namespace}/job-{i:07}")
            self.histories[history.key] = history
            clock.jobs.at(job.submit, self._operators.submit, history, job.run_time)
        changed, idle, repeats = True, 0, 0
        while self._open and idle < _MOST_IDLE_STEPS:
            # The engine's other alarm is to look for victims, in vain if nothing has changed.
            alarm = engine.next_alarm() if changed else engine.next_retry()
            # Upkeep may ask to go on at once, but time must not stand still for good.
            repeats = repeats + 1 if alarm <= clock.now else 0
            alarm = max(alarm, clock.now + (repeats > _MOST_REPEATS))
            if (until := min(alarm, clock.jobs.next_due, clock.nodes.next_due)) == math.inf:
                break
            idle = idle + 1 if clock.jobs.next_due == math.inf else 0
            self._advance(until)
            changed = self._step()
        for live in self._operators.live.values():
            waiting = (engine.refusal(info) for info in live.pods.values() if info.waiting)
            refusal = next(filter(None, waiting), None)
            live.history.problem = refusal.message if refusal else "it still waits"

    def _job_ended(self) -> None:
        self._open -= 1
        self._finished()

    def _step(self) -> bool:
        clock = self._clock
        changed = clock.jobs.happen(clock.now) | clock.nodes.happen(clock.now)
        while decision := self._engine.decide(clock.now):
            if decision.placed or decision.victims:
                self._operators.act(decision)
                changed = True
        self._engine.changed.clear()
        return changed

    def _advance(self, until: float) -> None:
        if (seconds := until - self._clock.now) <= 0:
            return
        shares, held = self._engine.queues.shares(self._site.resource), self._operators.held
        for queue in self.due:
            share = shares.get(queue, 0) and min(shares[queue], self._demand(queue))
            self.due[queue] += seconds * share / 1000
            self.had[queue] += seconds * min(held[queue], share) / 1000
            if self._engine.queues.pooled:
                self._count_pools(queue, seconds)
        self.bound_gpu_seconds += seconds * held.total() / 1000
        self._clock.now = until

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
