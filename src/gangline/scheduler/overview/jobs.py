"""Every workload as one row, however many groups and lone pods the engine schedules it as."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from gangline.engine import Engine, Job, PodInfo, State
from gangline.model.nodes import Node
from gangline.model.overview import JobFilter, JobList, JobName, JobRow, JobState, PodRow, is_kind
from gangline.model.pods import Phase
from gangline.scheduler.messages import describe
from gangline.scheduler.overview.names import charge_of, gpus_in, name_of
from gangline.scheduler.overview.racks import pool_of, racks_of
from gangline.scheduler.overview.slices import Sliced, batches, in_order, release

_EVERYTHING = JobFilter()
_ENDED = frozenset((JobState.SUCCEEDED, JobState.FAILED))
# A workload has the first of these states that any of its parts has.
_PRECEDENCE = (
    *(JobState.RUNNING, JobState.STARTING, JobState.WAITING),
    *(JobState.ENDING, JobState.FAILED, JobState.SUCCEEDED),
)
_FAR = 2**37  # later than this, a time has no date


class Workload(Struct, gc=False):
    name: JobName
    queue: str
    jobs: list[Job]
    states: frozenset[JobState]
    place: float = math.inf

    @property
    def state(self) -> JobState:
        return next(state for state in _PRECEDENCE if state in self.states)


def list_jobs(
    engine: Engine,
    wanted: JobFilter = _EVERYTHING,
    limit: int | None = None,
    pods: bool = False,
    shown: Callable[[Workload], bool] | None = None,
) -> Sliced[JobList]:
    """The jobs that wait come first, by their places, so a limit cuts every queue's line alike.

    `shown` is asked of each in that order, and those that it rejects get no row.
    """
    found = yield from workloads(engine, wanted)
    places = yield from _places(engine, {w.queue for w in found if JobState.WAITING in w.states})
    for batch in batches(found if places else ()):
        for each in batch:
            each.place = min([places.get(job, math.inf) for job in each.jobs])
        yield
    ordered = yield from in_order(found, _rank)
    if shown:
        everyone, ordered = ordered, []
        for batch in batches(everyone):
            ordered += filter(shown, batch)
            yield
    racks = yield from racks_of(engine)
    rows = []
    for each in ordered[:limit]:
        rows.append((yield from _row(engine, each, places, racks, pods)))
    total = len(found)
    yield from release(found, ordered)
    return JobList(jobs=rows, total=total)


def _rank(each: Workload) -> tuple[bool, float, str, JobName]:
    return each.state is not JobState.WAITING, each.place, each.queue, each.name


def workloads(engine: Engine, wanted: JobFilter = _EVERYTHING) -> Sliced[list[Workload]]:
    """A workload whose pods name several queues is listed once for each."""
    found: dict[str, Workload] = {}
    matching: dict[str, None] = {}
    # Each tuple or set that is kept would lengthen the garbage collector's pauses.
    shared: dict[frozenset[JobState], frozenset[JobState]] = {}
    prefix = f"{wanted.namespace}/" if wanted.namespace else ""
    for batch in batches(list(engine.ledger.jobs.values())):
        for job in batch:
            if not (job.key.startswith(prefix) and (states := _states(engine, job))):
                continue
            name = name_of(job)
            key = "/".join((*name, job.queue))
            each = found.get(key) or found.setdefault(
                key, Workload(name, job.queue, [], frozenset())
            )
            each.jobs.append(job)
            each.states = shared.setdefault(both := each.states | states, both)
            if wanted is _EVERYTHING or _matches(engine, job, name, wanted):
                matching[key] = None
            if len(job.pods) > len(batch):
                yield
        yield
    result: list[Workload] = []
    for keys in batches(matching):
        result += [found[key] for key in keys if _has_state(found[key], wanted.states)]
        yield
    yield from release(found, matching)
    return result


def _has_state(each: Workload, states: frozenset[JobState]) -> bool:
    if not states:
        return not each.states <= _ENDED
    return each.state in states or JobState.WAITING in states & each.states


def _matches(engine: Engine, job: Job, name: JobName, wanted: JobFilter) -> bool:
    if wanted.name not in ("", name.name) or not is_kind(name.kind, wanted.kind):
        return False
    if wanted.queue and wanted.queue not in engine.queues.ancestry(job.queue):
        return False
    infos = job.pods.values()
    if wanted.node and not any(e.booking and e.pod.node == wanted.node for e in infos):
        return False
    if wanted.reason and _why(engine, job)[0].lower() != wanted.reason.lower():
        return False
    text = wanted.text
    return (
        text in name.name
        or text in job.name.partition("/")[2]
        or any(text in info.pod.name for info in infos)
    )


def _states(engine: Engine, job: Job) -> set[JobState]:
    """These are its pods' states. It has none if it is not to be listed."""
    infos = [info for info in job.pods.values() if not info.pod.placeholder]
    if infos and not infos[0].pod.ours:
        infos = [e for e in infos if e.pod.node and gpus_in(engine.ledger.policy, charge_of(e))]
    states = set(map(_state, infos))
    # An operator makes no pods until its group is admitted.
    if job.group and not job.started and states <= _ENDED and job.key not in engine.ledger.foreign:
        if not job.admitted:
            states.add(JobState.WAITING)
        elif not states:
            states.add(JobState.STARTING)
    return states


def _state(info: PodInfo) -> JobState:
    pod = info.pod
    if pod.finished:
        return JobState.SUCCEEDED if pod.phase is Phase.SUCCEEDED else JobState.FAILED
    if pod.terminating:
        return JobState.ENDING
    if pod.node:
        return JobState.RUNNING
    assumed = info.booking is not None and info.booking.state is State.ASSUMED
    return JobState.STARTING if assumed else JobState.WAITING


def _why(engine: Engine, job: Job) -> tuple[str, str]:
    own = (info.refusal for info in job.pods.values() if info.refusal and info.waiting)
    refusal = engine.refusal(job) or next(own, None)
    return (refusal.reason.value, describe(refusal, job)) if refusal else ("", "")


def _places(engine: Engine, queues: set[str]) -> Sliced[dict[Job, int]]:
    """As in a PodGroup's status, only the jobs that have nothing placed are counted."""
    orders, waiting = dict(engine.places) if queues else {}, list[Job]()
    for batch in batches(orders):
        waiting += [job for job in batch if job.queue in queues and not job.placed]
        yield
    places, lengths = dict[Job, int](), Counter[str]()
    for batch in batches((yield from in_order(waiting, lambda job: orders[job][1]))):
        for job in batch:
            lengths[job.queue] += 1
            places[job] = lengths[job.queue]
        yield
    return places


def _row(
    engine: Engine, each: Workload, places: Mapping[Job, int], racks: Mapping[str, str], pods: bool
) -> Sliced[JobRow]:
    ledger, infos = engine.ledger, list[PodInfo]()
    first = min(each.jobs, key=lambda job: (places.get(job, math.inf), not job.waiting_count))
    row = JobRow(
        **each.name._asdict(),
        state=each.state,
        queue=each.queue,
        priority=first.priority,
        created=min([job.created for job in each.jobs]),
        minimum=first.minimum - first.extra,
        place=places.get(first),
        scheduled_as=first.name,
    )
    if JobState.WAITING in each.states:
        row.reason, row.message = _why(engine, first)
        row.expected_start = _dated(first.reservation.start) if first.reservation else None
    for job in each.jobs:
        infos += job.pods.values()
        if job.group and not job.pods:
            row.waiting_gpus += gpus_in(ledger.policy, job.group.min_resources)
    running, claims, models, pod_rows = [], set[str](), set[str](), list[PodRow]()
    for batch in batches(infos):
        for info in batch:
            pod, gpus = info.pod, gpus_in(ledger.policy, charge_of(info))
            if pod.node and info.booking and not pod.placeholder:
                running.append(info)
                if pod.claims:
                    held = engine.inventory.held_by(info)
                    gpus = held.gpus
                    row.gpus -= held.claimed_gpus * claims.issuperset(held.claims)
                    claims.update(held.claims)
                row.gpus += gpus
                if gpus:
                    models.add(pool_of(ledger.policy, ledger.all(Node).get(pod.node)))
            elif not (pod.node or pod.finished or pod.terminating):
                row.waiting_pods += not pod.placeholder
                row.waiting_gpus += gpus
            if pods and not pod.placeholder:
                pod_rows.append(_pod_row(engine, info, gpus, racks))
        yield
    row.gpus, row.waiting_gpus = round(row.gpus, 3), round(row.waiting_gpus, 3)
    row.running_pods, row.models = len(running), _named(models)
    row.pods = tuple(sorted(pod_rows, key=lambda pod: (len(pod.name), pod.name)))
    if running:
        row.nodes = _named(info.pod.node for info in running)
        row.racks = _named(racks.get(node, "") for node in row.nodes)
        row.started = min([info.started for info in running])
        row.expected_end = _dated(max(map(ledger.rules.end, running)))
    return row


def _pod_row(engine: Engine, info: PodInfo, gpus: float, racks: Mapping[str, str]) -> PodRow:
    pod = info.pod
    return PodRow(
        name=pod.name,
        state=_state(info),
        node=pod.node,
        rack=racks.get(pod.node, ""),
        gpus=gpus,
        devices=engine.inventory.held_by(info).devices if pod.grants or pod.claims else (),
    )


def _named(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names) - {""}))


def _dated(moment: float) -> float | None:
    return moment if moment < _FAR else None
