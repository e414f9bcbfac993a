"""Chooses the gangs that ask for nodes, and says for which pods."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import lack_in, lack_now
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.pending.backlog import Backlog, split
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.plugins.node_affinity import ADMINS_TAINTS
from gangline.engine.state import ClusterState
from gangline.model.pods import Shape
from gangline.model.provisioning import (
    MOST_POD_SETS,
    PREFIX,
    Provisioning,
    ProvisioningRequest,
    digest_of,
)
from gangline.model.reasons import Reason, Refusal
from gangline.model.wording import count

# A node group may have no nodes yet, so even a pod that matches none could be helped.
_MENDED_BY_NODES = (
    Reason.NO_ROOM,
    Reason.NEVER_FITS,
    Reason.NO_MATCHING_NODE,
    Reason.NODES_DRAINING,
    Reason.NODES_BOOKED,
    Reason.NODES_EXCLUDED,
    Reason.NODES_OVERLOADED,
    Reason.HOST_PORT,
    Reason.POD_ANTI_AFFINITY,
    Reason.TOPOLOGY_SPREAD,
)
# These are no cause to ask, but they pass, so they are no cause to withdraw a request either.
_PASSING = (
    Reason.NOT_FOUND,
    Reason.PREEMPTING,
    Reason.QUEUE_ORDER,
    Reason.BIND_FAILED,
    Reason.EXTENDER,
)
# Of one queue's gangs, this many times its number of requests are looked at.
_LOOKS = 4


class Ask(Struct, frozen=True):
    """A gang's request as it should be."""

    job: Job
    pod_sets: list[tuple[PodInfo, int]]  # a pod of each shape, and how many like it are needed
    digest: str


def request_key(job: Job) -> str:
    """A gang's requests all have one name, so a write that lands late cannot make a second."""
    return f"{job.namespace}/{PREFIX}{digest_of(job.key, job.group and job.group.uid)}"


def request_of(ledger: Ledger, job: Job) -> ProvisioningRequest | None:
    requests = ledger.all(ProvisioningRequest)
    return requests.get(request_key(job)) if requests and job.group else None


def may_ask(job: Job) -> bool:
    """A request cannot say that its nodes must share a network domain."""
    group = job.group
    if group is None or group.problem or job.minimum < 2 or not lack_now(job):
        return False
    wishes = group.topology, *(subgroup.topology for subgroup in group.subgroups)
    return not (any(wish and wish.hard for wish in wishes) or lack_in(job, job.members.ungated))


class Asks:
    """One pass over the waiting jobs, which also leaves a note on each for its users."""

    def __init__(
        self,
        state: ClusterState,
        pending: PendingQueue,
        now: float,
        refusal_of: Callable[[Job], Refusal | None],
    ) -> None:
        self._ledger, self._pending, self._now = state.ledger, pending, now
        self._backlog, self._refusal_of = Backlog(state), refusal_of
        self._asks: dict[str, Ask] = {}
        self._notes: dict[Job, str] = {}

    def choose(self, unavailable: str, refused: Mapping[str, str]) -> dict[str, Ask]:
        pending = self._pending
        if settings := self._ledger.policy.provisioning:
            self._choose(settings)
        asking = set()
        for key, ask in self._asks.items():
            if problem := unavailable or refused.get(key):
                self._notes[ask.job] = f"it cannot ask for nodes: {problem}"
            else:
                asking.add(ask.job)
        for job in (job for job in pending.places if job.grouped):
            note, refusal = self._notes.get(job, ""), self._refusal_of(job)
            # `explain` may have been given the cluster without the scheduler's configuration.
            if not settings and (request := request_of(self._ledger, job)):
                note = f"it has asked for nodes by ProvisioningRequest {request.name}"
            reason = refusal.reason if refusal and job not in asking else None
            if (job.provisioning, job.asks_nothing_for) != (note, reason):
                job.provisioning, job.asks_nothing_for, pending.changed[job] = note, reason, None
        return {} if unavailable else self._asks

    def _choose(self, settings: Provisioning) -> None:
        """Gangs that have asked go first, so that a newcomer does not cost them their request."""
        asking, looked_at = Counter[str](), Counter[str]()
        most, requests = settings.requests_per_queue, self._ledger.all(ProvisioningRequest)
        claimed = {request.job for request in requests.values()}
        # A new leader has not lined its jobs up yet, and must not take that for a change of mind.
        places, jobs = self._pending.places, self._ledger.jobs
        first = [jobs[key] for key in sorted(claimed) if key in jobs]
        others = [job for job in places if job.grouped and job.key not in claimed]
        for job in (*first, *sorted(others, key=lambda job: places[job][1])):
            if asking[job.queue] >= most or looked_at[job.queue] >= _LOOKS * most:
                continue
            refusal = self._refusal_of(job)
            asked = job.key in claimed and request_of(self._ledger, job)
            lacks_nodes = job.admitted and refusal and _is_mended_by_nodes(refusal)
            goes_on = asked and (refusal is None or refusal.reason in _PASSING)
            if (lacks_nodes or goes_on) and may_ask(job):
                looked_at[job.queue] += 1
                asking[job.queue] += self._consider(job, settings)

    def _consider(self, job: Job, settings: Provisioning) -> bool:
        needed, spare = split(job)
        real = [info for info in (*needed, *spare) if not info.pod.placeholder]
        if any(info.pod.consumes and not info.pod.consumes.startswith(PREFIX) for info in real):
            return False  # somebody else, such as Kueue, has asked for it
        counts = Counter(info.pod.shape for info in needed)
        samples = {info.pod.shape: info for info in needed if _describes_itself(info.pod.shape)}
        samples |= {info.pod.shape: info for info in reversed(real)}
        if len(counts) > MOST_POD_SETS:
            problem = f"it has {len(counts)} kinds of pod, and the limit is {MOST_POD_SETS}"
        elif not (counts and counts.keys() <= samples.keys()):
            problem = "it cannot describe the pods that are still to come"
        elif self._backlog.take(needed):
            problem = "its quota would not let it start, with the gangs that have asked"
        else:
            digests = {shape: _digest(shape, n) for shape, n in counts.items()}
            pod_sets = [(samples[s], counts[s]) for s in sorted(counts, key=digests.__getitem__)]
            digest = digest_of(settings.class_name, settings.parameters, sorted(digests.values()))
            self._asks[request_key(job)] = Ask(job, pod_sets, digest)
            self._notes[job] = self._note(job, len(needed), settings)
            return True
        self._notes[job] = f"it makes no ProvisioningRequest, as {problem}"
        return False

    def _note(self, job: Job, pods: int, settings: Provisioning) -> str:
        request, nodes = request_of(self._ledger, job), f"nodes for {count(pods, 'pod')}"
        if request is None:
            return f"it would ask for {nodes} by a ProvisioningRequest"
        if request.end(settings) <= self._now:
            state = f"it has ended ({request.ending or 'timed out'}), and will be made again"
        elif request.provisioned < math.inf:
            state = "they are on their way"
        else:
            state = "none is ordered yet" if request.accepted else "no autoscaler has answered"
        return f"it has asked for {nodes} by ProvisioningRequest {request.name}: {state}"


def _is_mended_by_nodes(refusal: Refusal) -> bool:
    return refusal.reason in _MENDED_BY_NODES and refusal.new_nodes_help


def _describes_itself(shape: Shape) -> bool:
    """A template can be written from this alone. That is not so of a piece of minResources."""
    shares = shape.cards and not shape.cards.plain
    return not (shares or shape.inter_pod or shape.ports or ADMINS_TAINTS in shape.tolerations)


def _digest(shape: Shape, pods: int) -> str:
    where = shape.node_selector, shape.node_affinity, shape.tolerations, shape.ports
    return digest_of(pods, shape.requests, where)
