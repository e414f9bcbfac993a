"""Says in words when past use puts a waiting job behind others."""

from collections.abc import Iterable, Iterator

from gangline.engine.actions.fair_order import goes_first, orders_namespaces, ranks, where_they_part
from gangline.engine.ledger.records import Job
from gangline.engine.quota.gpu_units import measured
from gangline.engine.state import ClusterState

_SHOWN = 5


def behind(state: ClusterState, job: Job, starting: list[Job], waiting: Iterable[Job]) -> list[str]:
    """There is a line for each queue or namespace that has used less, and has a job go first."""
    if not state.past.in_force or job.placed:
        return []
    first = [*starting, *(other for other in waiting if goes_first(state, other, job))]
    wanted, lines = _resources(state, job), dict[str, str]()
    for other in first:
        if wanted & _resources(state, other):
            for comparison in _compare(state, job, other):
                lines.setdefault(comparison, f"{other.name} goes first: {comparison}")
    return list(lines.values())[:_SHOWN]


def _resources(state: ClusterState, job: Job) -> set[str]:
    charges = {info.pod.shape: info.charge for info in job.pods.values()}
    return {r for charge in charges.values() for r in measured(state.ledger.policy, charge)}


def _compare(state: ClusterState, job: Job, other: Job) -> Iterator[str]:
    past = state.past
    if job.queue != other.queue and (parted := where_they_part(state, ranks(state, job), other)):
        own, theirs = (state.queues.paths[each.queue][0] for each in parted)
        if past.mean(theirs.key) / theirs.weight < past.mean(own.key) / own.weight:
            yield ", and ".join(
                f"queue {each.key} (weight {each.weight}) has held {past.mean(each.key):.1f} "
                f"GPUs on average{' above its quota' * bool(each.stated)}"
                for each in (theirs, own)
            )
    elif job.queue == other.queue and job.priority == other.priority:
        mine, less = (past.mean(each.queue, each.namespace) for each in (job, other))
        if less < mine and orders_namespaces(state, job.queue):
            yield (
                f"namespace {other.namespace} has held {less:.1f} GPUs of the queue on average, "
                f"and namespace {job.namespace} has held {mine:.1f}"
            )
