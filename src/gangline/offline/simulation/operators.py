"""Stands in for the jobs' operators and kubelets: it makes their pods, runs them and ends them."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Container
from itertools import count

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gangline.engine import Decision, Engine, PodInfo
from gangline.formats import kinds, marks
from gangline.formats.sources import sources
from gangline.model.groups import Group
from gangline.model.nodes import Topology
from gangline.model.pods import Phase, Pod
from gangline.model.runs import Purpose
from gangline.offline.plan import carry_out
from gangline.offline.simulation.clock import Clock
from gangline.offline.simulation.outcomes import FINISHED, NODE_FAILED, History, Run
from gangline.offline.simulation.workload import TimedJob

_GRACE_SECONDS = 30.0  # that a deleted pod takes to go, as by default in Kubernetes
_MOST_FRUITLESS_FAILURES = 100  # in a row, after which a job's owner gives up


class Live(Struct, eq=False):
    """A job that has been submitted and has not ended."""

    history: History
    left: float  # seconds of work, from its last checkpoint
    pods: dict[int, PodInfo] = {}  # by rank
    run: Run | None = None
    queued_at: float | None = None
    remake_at: float = 0.0
    left_at_submit: float = 0.0
    timed_out: bool = False
    fruitless: int = 0  # failures since it last saved any work


class Operators:
    """A job works while all its pods run on live nodes. Any stop loses what it has not saved."""

    def __init__(
        self,
        engine: Engine,
        clock: Clock,
        down: Container[str],
        wish: Callable[[TimedJob], Topology | None],
        ended: Callable[[], None],
    ) -> None:
        self.live: dict[str, Live] = {}
        self.held: Counter[str] = Counter()  # thousandths of a GPU that bound pods have, by queue
        self._engine, self._clock, self._down = engine, clock, down
        self._wish, self._ended = wish, ended
        self._keys = engine.ledger.policy.keys_read
        table = marks.keeping(self._keys, sources({"gangline"}))
        self._source = next(s for s in table if s.kind is kinds.POD)
        self._templates: dict[tuple[str, bytes], Pod] = {}
        self._serial = count()

    def submit(self, history: History, left: float) -> None:
        job, key = history.job, history.key
        group = Group(
            key=key,
            uid=f"group-{next(self._serial)}",
            created=self._clock.now,
            minimum=job.pods,
            queue=job.queue,
            topology=self._wish(job),
            options=job.options,
            marks=self._keys.pick(*job.metadata),
        )
        self._engine.put(group, key)
        self.live[key] = Live(history, left, left_at_submit=left)
        self._reconcile(self.live[key])

    def act(self, decision: Decision) -> None:
        now = self._clock.now
        if decision.placed:
            carry_out(self._engine, replace(decision, victims={}), now)
            live = self.live[decision.job.key]
            self.held[live.history.job.queue] += _charge(live) * len(decision.placed)
            self._start_if_whole(live)
        by_job: dict[str, list[PodInfo]] = {}
        for info in decision.victims:
            by_job.setdefault(info.pod.group, []).append(info)
        # The victims go together, when the longest of their notices has run out.
        longest = max((self._notice(infos[0], decision) for infos in by_job.values()), default=0.0)
        for key, infos in by_job.items():
            warned = decision.purpose is Purpose.TIME_LIMIT or self._notice(infos[0], decision) > 0
            if longest:
                self._clock.jobs.at(
                    now + longest, self._evict, self.live[key], infos, decision.purpose, warned
                )
            else:
                self._evict(self.live[key], infos, decision.purpose, warned)

    def _notice(self, info: PodInfo, decision: Decision) -> float:
        """The engine gives notice of a time limit before it decides."""
        borrowed = info.pod.terms and info.pod.terms.borrowed
        if borrowed or decision.purpose in (Purpose.GIVE_BACK, Purpose.TIME_LIMIT):
            return 0.0
        return self._engine.ledger.rules(info.job.queue).notice_seconds

    def node_died(self, node: str) -> None:
        for live, _ in self._on(node):
            self._stop_work(live, NODE_FAILED)

    def node_found_dead(self, node: str, restart_seconds: float) -> None:
        for live, lost in self._on(node):
            live.remake_at = self._clock.now + restart_seconds
            live.fruitless += 1
            self._remove(live, lost, Phase.FAILED)
            if live.history.job.restarts_whole:
                self._delete(live, list(live.pods.values()))
            self._clock.jobs.at(live.remake_at, self._reconcile, live)

    def _on(self, node: str) -> list[tuple[Live, list[PodInfo]]]:
        found = (
            (live, [info for info in live.pods.values() if info.pod.node == node])
            for live in self.live.values()
        )
        return [(live, infos) for live, infos in found if infos]

    # Work

    def _start_if_whole(self, live: Live) -> None:
        history, now = live.history, self._clock.now
        pods = [info.pod for _, info in sorted(live.pods.items())]
        if len(pods) < history.job.pods:
            return
        if all(pod.node and pod.node not in self._down and not pod.terminating for pod in pods):
            live.run = Run(now, tuple(pod.node for pod in pods))
            history.runs.append(live.run)
            history.waited += now - (now if live.queued_at is None else live.queued_at)
            live.queued_at = None
            self._clock.jobs.at(now + live.left, self._finish, live, live.run)

    def _finish(self, live: Live, run: Run) -> None:
        if live.run is run:
            run.end, run.kept, run.cause = self._clock.now, live.left, FINISHED
            live.run = None
            self._close(live, Phase.SUCCEEDED)
            self._ended()

    def _stop_work(self, live: Live, cause: str, warned: bool = False) -> None:
        """A job that checkpoints at all also does so when its notice runs out."""
        if not (run := live.run):
            return
        worked, every = self._clock.now - run.start, live.history.job.options.checkpoint_seconds
        if every:
            run.kept = min(worked if warned else math.floor(worked / every) * every, live.left)
        run.cause = cause
        run.end = self._clock.now + (_GRACE_SECONDS if run.evicted else 0.0)
        live.run, live.left = None, live.left - run.kept
        if run.kept:
            live.fruitless = 0

    def _evict(self, live: Live, infos: list[PodInfo], purpose: Purpose, warned: bool) -> None:
        if infos := _present(live, infos):
            self._stop_work(live, purpose, warned)
            live.timed_out |= purpose is Purpose.TIME_LIMIT
            whole = live.history.job.restarts_whole or live.timed_out
            self._delete(live, list(live.pods.values()) if whole else infos)

    # Pods

    def _reconcile(self, live: Live) -> None:
        history, job = live.history, live.history.job
        if self.live.get(history.key) is not live or self._clock.now < live.remake_at:
            return
        if live.pods and (job.restarts_whole or live.timed_out):
            return
        if live.fruitless >= _MOST_FRUITLESS_FAILURES:
            self._give_up(
                live, f"it lost a node {live.fruitless} times in a row, and saved no work"
            )
        elif live.timed_out and live.left == live.left_at_submit:
            self._give_up(live, "it reached its time limit, and had saved no work")
        elif live.timed_out:  # its owner submits it again, so it goes to the back of the line
            self._close(live)
            self.submit(history, live.left)
        else:
            self._create_missing(live)

    def _create_missing(self, live: Live) -> None:
        key, job, now = live.history.key, live.history.job, self._clock.now
        template = replace(
            self._decoded(job),
            ours=True,
            replaceable=True,
            group=key,
            maker=key,
            created=now,
            priority=job.priority,
            run_seconds=job.stated_time,
        )
        live.queued_at = now if live.queued_at is None else live.queued_at
        for rank in range(job.pods):
            if rank not in live.pods:
                name, uid = f"{key.partition('/')[2]}-{rank}", f"pod-{next(self._serial):09}"
                pod = replace(template, uid=uid, name=name, rank=rank)
                live.pods[rank] = self._engine.put_pod(pod)

    def _decoded(self, job: TimedJob) -> Pod:
        key = job.namespace, msgspec.json.encode(job.pod)
        if key not in self._templates:
            manifest = job.pod | {"metadata": job.pod["metadata"] | {"namespace": job.namespace}}
            self._templates[key] = self._source.read(msgspec.convert(manifest, self._source.wire))
        return self._templates[key]

    def _delete(self, live: Live, infos: list[PodInfo]) -> None:
        self._remove(live, [info for info in infos if not info.pod.node])
        going = [info for info in infos if info.pod.node and not info.pod.terminating]
        for info in going:
            self._engine.put_pod(replace(info.pod, terminating=True))
        self._clock.jobs.at(self._clock.now + _GRACE_SECONDS, self._gone, live, going)

    def _gone(self, live: Live, infos: list[PodInfo]) -> None:
        self._remove(live, _present(live, infos))
        self._reconcile(live)

    def _remove(self, live: Live, infos: Collection[PodInfo], phase: Phase | None = None) -> None:
        for info in infos:
            pod = info.pod
            self.held[live.history.job.queue] -= _charge(live) * bool(pod.node)
            del live.pods[pod.rank]
            self._engine.pod_ending(info, replace(pod, phase=phase or pod.phase))
            self._engine.remove_pod(pod.uid)

    def _give_up(self, live: Live, why: str) -> None:
        live.history.problem = why
        self._close(live)
        self._ended()

    def _close(self, live: Live, phase: Phase | None = None) -> None:
        self._remove(live, list(live.pods.values()), phase)
        self._engine.remove(Group, live.history.key)
        del self.live[live.history.key]


def _present(live: Live, infos: list[PodInfo]) -> list[PodInfo]:
    return [info for info in infos if live.pods.get(info.pod.rank) is info]


def _charge(live: Live) -> int:
    return round(live.history.job.gpus * 1000 / live.history.job.pods)
