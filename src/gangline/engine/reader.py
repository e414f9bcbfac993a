"""The questions that other packages may put to the engine. No answer changes a booking."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from gangline.engine.actions.behind import behind
from gangline.engine.actions.in_the_way import Fragmentation, in_the_way
from gangline.engine.actions.outlook import outlook, preempt_outlook
from gangline.engine.background.searches import Searches
from gangline.engine.inventory import Inventory
from gangline.engine.ledger.network import NetworkTree
from gangline.engine.ledger.pools import in_pool
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.pending.backlog import Backlog, Verdicts
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.placement.diagnosis import funnel
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.plugins.extender import ExtenderPlugin
from gangline.engine.plugins.node_affinity import selected
from gangline.engine.plugins.verdicts import Verdicts as Judged
from gangline.engine.quota.past_use import PastUse
from gangline.engine.quota.queues import Queues
from gangline.engine.state import ClusterState
from gangline.engine.views import LedgerView, Survey
from gangline.engine.work import Cycle
from gangline.model.pods import Shape
from gangline.model.policy import Order
from gangline.model.reasons import Refusal


class Reader:
    """This is the reading half of `Engine`."""

    def __init__(self, state: ClusterState, pending: PendingQueue, searches: Searches) -> None:
        self._state, self._ledger = state, state.ledger
        self._pending, self._searches = pending, searches
        self.ledger: LedgerView = state.ledger

    @property
    def queues(self) -> Queues:
        return self._state.queues

    @property
    def past_use(self) -> PastUse:
        return self._state.past

    @property
    def tree(self) -> NetworkTree:
        return self._state.tree

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self._ledger)

    @property
    def places(self) -> Mapping[Job, tuple[str, Order]]:
        """This gives each waiting job's line, and its order in that line."""
        return self._pending.places

    @property
    def parked(self) -> Collection[Job]:
        """These waiting jobs have been refused."""
        return self._pending.parked

    def alike(self, job: Job) -> Sequence[tuple[Order, Job]]:
        """These parked jobs share the job's verdict. They are in order, and include it."""
        eq_class = self._pending.parked.get(job)
        return eq_class.jobs if eq_class else ()

    @property
    def pod_count(self) -> int:
        """This counts the real pods, and not the placeholders that hold room for pods to come."""
        return len(self._ledger.pods) - len(self._ledger.placeholders)

    @property
    def work(self) -> int:
        """This is all the work counted so far, in units of about a microsecond."""
        return self._ledger.meter.work + self._searches.work

    @property
    def searching(self) -> bool:
        """This says whether jobs are held back, or are being searched for in the background."""
        return bool(self._searches.next_job or self._pending.deferred)

    def survey(self, job: Job, now: float) -> list[Survey]:
        """This says how the nodes stand for each kind of the job's pods, most numerous first."""
        ledger, alike = self._ledger, dict[Hashable, list[PodInfo]]()
        with ledger.trial():
            for info in list(ledger.nominations.get(job, ())):  # its own room is no obstacle
                ledger.assign(info, None)
            for info, kind in ready_pods(ledger, job, job.waiting(), now).kinds.items():
                alike.setdefault(kind, []).append(info)
            surveys = []
            for pods in sorted(alike.values(), key=len, reverse=True):
                placer = Placer(ledger, Cycle(now), pods[0])
                steps, nodes = funnel(placer, pods[0]), selected(ledger.nodes, pods[0].pod.shape)
                room, ceiling = placer.room().copy(), placer.ceiling()
                surveys.append(Survey(pods, steps, nodes, room, ceiling, placer.most()))
        return surveys

    @property
    def unanswered(self) -> dict[str, None]:
        """The jobs with these keys wait for the extender. Whoever asks it empties this."""
        return self._ledger.plugin(ExtenderPlugin).unanswered

    def nodes_for(self, info: PodInfo, now: float) -> list[str]:
        """The pod could ever run on these nodes, its claims and admins' own code aside."""
        bare = PodInfo(replace(info.pod, claims=(), mounts=()), info.job)
        nodes = self._ledger.nodes
        possible = nodes.present.copy()
        for check in Placer(self._ledger, Cycle(now), bare).filters:
            if not isinstance(check, Judged):
                possible &= check.uncordoned() > 0
        return [nodes.names[row] for row in possible.nonzero()[0].tolist()]

    def reclaim_outlook(self, job: Job, now: float) -> list[str]:
        """This says on what grounds a waiting job may reclaim, and what the vetoes are."""
        return outlook(self._state, job, now)

    def preempt_outlook(self, job: Job, now: float) -> list[str]:
        """This says what keeps a waiting job from preempting in its own queue."""
        return preempt_outlook(self._state, job, now)

    def in_the_way(self, job: Job, now: float) -> Fragmentation | None:
        """This names the pods that keep a waiting job from cards that are free but scattered."""
        return in_the_way(self._state, job, now)

    def behind_by_use(self, job: Job, starting: list[Job]) -> list[str]:
        """This says which of the starting and waiting jobs go before this one by past use."""
        firsts = (each.jobs[0][1] for each in self._pending.classes if not each.unresolvable)
        return behind(self._state, job, starting, firsts)

    def may_use_pool(self, shapes: Iterable[Shape], pool: str) -> bool:
        nodes = self._ledger.nodes
        inside = in_pool(nodes, self._ledger.policy, pool)
        return any((selected(nodes, shape) & inside).any() for shape in shapes)

    def backlog(self, jobs: Iterable[Job]) -> Iterator[Verdicts]:
        """This says which pods of these jobs, in this order, quota would hold back on any nodes."""
        return Backlog(self._state).count(jobs)

    def refusal(self, pod_or_job: PodInfo | Job) -> Refusal | None:
        """Why a waiting pod, or a job, waits."""
        if isinstance(pod_or_job, PodInfo):
            return pod_or_job.refusal or self.refusal(pod_or_job.job)
        eq_class = self._pending.parked.get(pod_or_job)
        return eq_class.refusal if eq_class else pod_or_job.refusal
