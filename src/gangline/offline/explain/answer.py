"""Where a job runs, or why it waits and what would start it."""

import math
from collections.abc import Callable, Collection
from enum import StrEnum

import numpy as np
from msgspec import Struct

from gangline.engine import Fragmentation, Job, LedgerView, PodInfo, Survey, counted, lack
from gangline.formats import wire
from gangline.formats.documents import Document, printable
from gangline.formats.group_apis import GROUP_APIS
from gangline.formats.pod_wire import PodObject
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.holds import spares_key
from gangline.model.quantity import PODS, add
from gangline.model.reasons import Reason
from gangline.model.wording import count
from gangline.offline.explain import remedies
from gangline.offline.explain.suggestions import Case, Suggestion, suggest
from gangline.offline.explain.whatif import WhatIf
from gangline.offline.loading.load import Loaded
from gangline.offline.plan import Eviction, Plan
from gangline.offline.windows import notes_on
from gangline.scheduler.status import reports
from gangline.scheduler.workloads.fragile import at_risk

_FUNNELS = 4
_NAMED_NODES = 6
_AHEAD = 10
_SILENCE_SECONDS = 30
_USUAL = ("gangline", "volcano")


class State(StrEnum):
    RUNNING = "Running"
    STARTING = "Starting"  # the scheduler would place it now
    WAITING = "Waiting"
    ADMITTED = "Admitted"  # a group whose pods are still to be created
    FINISHED = "Finished"


class Place(Struct):
    pod: str
    node: str
    devices: list[Json]


class Step(Struct):
    nodes: int  # ruled out
    left: int
    reason: Reason
    text: str


class Funnel(Struct):
    """For the pods that are like `pod`."""

    pod: str
    pods: int
    nodes: int
    steps: list[Step]
    room: int  # for at most this many


class Quota(Struct):
    """In CPUs, bytes and counts."""

    queue: str
    resource: str
    needed: float
    used: float
    deserved: float | None
    capability: float | None


class Rival(Struct):
    job: str
    queue: str
    priority: int
    pods: int
    state: State
    reserved: bool  # room is held for it


class Hold(Struct):
    """The room for pods that a group has yet to create, in CPUs, bytes and counts."""

    resources: dict[str, float]
    nodes: list[str]  # none while the group waits
    until: str | None


class Explanation(Struct, rename="camel", kw_only=True):
    job: str
    state: State
    queue: str
    priority: int
    minimum: int
    pods: int
    waiting: int
    reason: Reason | None = None
    message: str = ""
    domain: str = ""
    places: list[Place] = []
    hold: Hold | None = None
    evictions: list[Eviction] = []
    funnels: list[Funnel] = []
    quota: list[Quota] = []
    reclaim: list[str] = []  # its grounds, and what stands in the way
    in_the_way: Fragmentation | None = None
    past_use: list[str] = []  # who goes first for having used less
    ahead: list[Rival] = []
    ahead_count: int = 0
    expected_start: str | None = None
    suggestions: list[Suggestion] = []
    notes: list[str] = []


def explain(loaded: Loaded, name: str, now: float, schedulers: Collection[str] = ()) -> Explanation:
    """Uses up the engine. Raises InvalidError if nothing has this name."""
    what_if = WhatIf(loaded, now)
    try:
        notes = list(loaded.notes)
        _choose_pods(what_if, _named(what_if, name), schedulers, notes)
        return _explain(what_if, name, _named(what_if, name), notes)
    finally:
        what_if.close()


def _choose_pods(
    what_if: WhatIf, keys: list[str], schedulers: Collection[str], notes: list[str]
) -> None:
    """Settles which pods are Gangline's. It neither places nor evicts another scheduler's."""
    own = {uid for key in keys for uid in what_if.ledger.jobs[key].pods}
    own |= {uid for uid, pod in what_if.pods.items() if pod.group in keys}
    documents = what_if.pod_documents

    def scheduler(uid: str) -> str:
        return str(documents[uid].body.get("spec", {}).get("schedulerName", ""))

    names = set(schedulers) or {*_USUAL, *(scheduler(u) for u in own if documents[u].stored)}

    def serves(uid: str) -> bool:
        if uid in own:  # only a group of ours holds its pods together
            return what_if.pods[uid].ours or bool(what_if.pods[uid].group)
        if not (schedulers or documents[uid].stored):
            return what_if.pods[uid].ours  # as in a plan
        return scheduler(uid) in names

    others = {scheduler(uid) for uid in own if documents[uid].stored} - set(schedulers or _USUAL)
    if others:
        notes.append(f"its scheduler is {', '.join(sorted(others))}; this is how Gangline sees it")
    what_if.serve(serves)


def _explain(what_if: WhatIf, name: str, keys: list[str], notes: list[str]) -> Explanation:
    engine, ledger = what_if.engine, what_if.ledger
    own = {info.pod.key for key in keys for info in ledger.jobs[key].pods.values()}
    plan = what_if.trial()
    if lost := [eviction for eviction in plan.evictions if eviction.pod in own]:
        takers = ", ".join(sorted({eviction.beneficiary for eviction in lost}))
        notes.append(f"{len(lost)} of its pods would now be evicted for {takers}")
        what_if.restore()  # to say where it is, rather than what would be left of it
    jobs = [ledger.jobs[key] for key in keys]
    order = engine.places
    job = min(jobs, key=lambda job: (job not in order, order.get(job, ("", ()))[1], job.key))
    if len(jobs) > 1:
        notes.append(f"{name} has {len(jobs)} pods or groups, scheduled apart; this is the next")
    notes += notes_on(engine, job, what_if.now) + _held_for(ledger, job)
    result = _describe(what_if, job, plan, notes)
    if result.reason is None:
        return result
    surveys = engine.survey(job, what_if.now)
    result.funnels = [_funnel(what_if, survey) for survey in surveys[:_FUNNELS]]
    result.quota = _quota(what_if, job)
    if result.reason is not Reason.PREEMPTING and (job.admitted or not job.grouped):
        result.reclaim = engine.reclaim_outlook(job, what_if.now)
        result.in_the_way = engine.in_the_way(job, what_if.now)
    rivals = _ahead(what_if, job)
    if result.reason in (Reason.NO_ROOM, Reason.QUEUE_QUOTA, Reason.QUEUE_ORDER):
        result.past_use = engine.behind_by_use(job, _starting(what_if))
    result.ahead, result.ahead_count = rivals[:_AHEAD], len(rivals)
    start = job.reservation.start if job.reservation else math.inf
    reached = _goal(ledger, job)
    if result.reason is not Reason.PREEMPTING:
        found = remedies.remedies(Case(what_if, job, surveys))
        result.suggestions = suggest(what_if, job.key, found, reached)
        if what_if.exhausted:
            result.notes.append("the search for suggestions was cut short, so there may be more")
    start = what_if.foresee(reached) or start
    result.expected_start = wire.timestamp(start) if what_if.now < start < math.inf else None
    return result


def _held_for(ledger: LedgerView, job: Job) -> list[str]:
    holds = {
        job.identity: "room is held for it on",
        spares_key(job.identity): "its spares are",
        spares_key(f"/{job.queue}"): "its queue's spares are",
    }
    notes = []
    for key, text in holds.items():
        if nodes := sorted({info.pod.node for info in ledger.held.get(key, ())}):
            more = " and others" * (len(nodes) > _NAMED_NODES)
            notes.append(f"{text} {', '.join(nodes[:_NAMED_NODES])}{more}")
    return notes


def _named(what_if: WhatIf, name: str) -> list[str]:
    """The keys of the jobs that a name stands for: a group, a pod, or what owns some."""
    namespace, _, wanted = name.rpartition("/")
    jobs = [job for job in what_if.ledger.jobs.values() if namespace in ("", job.namespace)]
    owned = {g.read(wire.Object).metadata.key for g in _groups(what_if) if _owns(wanted, g)}
    tests: tuple[Callable[[Job], bool], ...] = (
        lambda job: job.grouped and (job.name.endswith(f"/{wanted}") or job.name in owned),
        lambda job: any(info.pod.name == wanted for info in job.pods.values()),
        lambda job: any(_owns(wanted, what_if.pod_documents[uid]) for uid in job.pods),
    )
    for test in tests:
        if found := list(filter(test, jobs)):
            namespaces = sorted({job.namespace for job in found})
            if len(namespaces) > 1:
                listed = ", ".join(f"{each}/{wanted}" for each in namespaces[:10])
                raise InvalidError(printable(name), printable(f"could be any of {listed}"))
            return [job.key for job in found]
    problem = "there is no pod or group with this name, and no job by this name has any"
    raise InvalidError(printable(name), problem)


def _owns(name: str, document: Document) -> bool:
    """A Deployment owns pods through a ReplicaSet, which is named after it."""
    meta = document.read(wire.Object).metadata
    names = name, f"{name}-{meta.labels.get('pod-template-hash')}"
    return any(owner.name in names for owner in meta.owner_references)


def _describe(what_if: WhatIf, job: Job, plan: Plan, notes: list[str]) -> Explanation:
    engine, real = what_if.engine, [e for e in job.pods.values() if not e.pod.placeholder]
    waiting = [info for info in real if info.waiting]
    held = [e for e in real if e.booking and not e.nominated]
    held.sort(key=lambda info: (info.pod.task, info.pod.rank, info.pod.name))
    refusal = engine.refusal(job) or next(filter(None, map(engine.refusal, waiting)), None)
    state = _state(job)
    if state is State.ADMITTED and _has_completed(what_if, job):
        state = State.FINISHED
    if leaving := sum(info.pod.terminating for info in held):
        notes.append(f"terminating, and holding room until gone: {count(leaving, 'pod')}")
    notes += _conditions(held)
    if risk := at_risk(job, engine, what_if.workloads):
        notes.append(risk.warning)
    if state is State.STARTING and (said := _last_said(what_if, held)):
        notes.append(said)
    return Explanation(
        job=job.name,
        state=state,
        queue=job.queue,
        priority=job.priority,
        minimum=job.minimum - job.extra,
        pods=len(real),
        hold=_hold(what_if, job),
        waiting=len(waiting),
        reason=refusal.reason if refusal else None,
        message=reports.describe(refusal, job) if refusal else "",
        domain=reports.domain_report(engine, job),
        places=[
            Place(e.pod.key, what_if.ledger.node_of(e), what_if.engine.inventory.devices_of(e))
            for e in held
        ],
        evictions=[eviction for eviction in plan.evictions if eviction.beneficiary == job.name],
        notes=notes,
    )


def _conditions(held: list[PodInfo]) -> list[str]:
    """This says on what condition a job's pods got ahead of others, if they did."""
    marked = (info.pod.terms for info in held if info.pod.terms and info.pod.terms.backfilled_until)
    if (terms := next(marked, None)) is None:
        return []
    if terms.borrowed:
        return [
            "it runs opportunistically in reserved room, and is evicted when the holder can start"
        ]
    until = wire.timestamp(terms.backfilled_until)
    return [f"its stated run time let it pass other jobs, so it may be evicted after {until}"]


def _hold(what_if: WhatIf, job: Job) -> Hold | None:
    expected, total = [e for e in job.pods.values() if e.pod.placeholder], dict[str, int]()
    if not expected:
        return None
    for info in expected:
        add(total, info.charge)
    until = what_if.engine.holds.get(job)
    return Hold(
        {resource: units / 1000 for resource, units in total.items() if resource != PODS},
        sorted({what_if.ledger.node_of(info) for info in expected if info.placed}),
        wire.timestamp(until) if until else None,
    )


def _state(job: Job) -> State:
    infos = job.pods.values()
    if job.placed and not (job.waiting() and lack(job, counted(job))):
        starts = any(info.placed and not (info.pod.node or info.pod.placeholder) for info in infos)
        return State.STARTING if starts else State.RUNNING
    if job.waiting() or (job.group and not job.admitted):
        return State.WAITING
    return State.FINISHED if infos else State.ADMITTED


def _has_completed(what_if: WhatIf, job: Job) -> bool:
    """Its pods may have been cleared away since."""
    return any(
        group.body.get("status", {}).get("phase") in ("Completed", "Finished")
        for group in _groups(what_if)
        if group.read(wire.Object).metadata.key == job.name
    )


def _groups(what_if: WhatIf) -> list[Document]:
    return [group for api in GROUP_APIS for group in what_if.documents.get(api.kind, ())]


def _last_said(what_if: WhatIf, infos: list[PodInfo]) -> str:
    """A pod that could start, and has not, is another scheduler's or met a refused write."""
    info = next(info for info in infos if not info.pod.node)
    document = what_if.pod_documents[info.pod.uid]
    pod = document.read(PodObject)
    said, whose = pod.status.condition("PodScheduled"), f"its scheduler, {pod.spec.scheduler_name},"
    if said and said.message:
        return f"{whose} last said: {said.message}"
    silent = document.stored and what_if.now - info.pod.created > _SILENCE_SECONDS
    return f"{whose} has not answered: is one running under that name?" * silent


def _goal(ledger: LedgerView, job: Job) -> Callable[[], bool]:
    """The next thing that the job waits for: admission, its minimum, or the rest of its pods."""
    key, admission = job.key, not job.admitted and len(job.pods) < job.minimum
    grows = not lack(job, counted(job))

    def reached() -> bool:
        job = ledger.jobs.get(key)
        if job is None or admission:
            return bool(job and job.admitted)
        return not job.waiting() if grows else not lack(job, counted(job))

    return reached


def _funnel(what_if: WhatIf, survey: Survey) -> Funnel:
    left = nodes = int(np.count_nonzero(what_if.ledger.nodes.present))
    steps = [
        Step(ruled_out, left := left - ruled_out, obstacle.reason, obstacle.text)
        for obstacle, ruled_out in survey.funnel
    ]
    return Funnel(survey.pods[0].pod.key, len(survey.pods), nodes, steps, left and survey.most)


def _quota(what_if: WhatIf, job: Job) -> list[Quota]:
    queues, needed = what_if.engine.queues, remedies.needed_in_pools(what_if, job)

    def units(thousandths: int | None) -> float | None:
        return None if thousandths is None else thousandths / 1000

    return [
        Quota(
            queue.key,
            resource,
            needed[resource] / 1000,
            queues.allocated(queue.key).get(resource, 0) / 1000,
            units(queues.deserved[queue.key].get(resource)),
            units(queue.capability.get(resource)),
        )
        for queue in queues.paths.get(job.queue, ())
        for resource in sorted(needed, key=lambda name: ("/" not in name, name))
        if resource != PODS or PODS in queue.capability
    ]


def _real_pods(job: Job) -> int:
    return sum(not info.pod.placeholder for info in job.pods.values())


def _starting(what_if: WhatIf) -> list[Job]:
    undecided = filter(None, map(what_if.ledger.jobs.get, what_if.waiting))
    return [job for job in undecided if _state(job) is State.STARTING]


def _ahead(what_if: WhatIf, job: Job) -> list[Rival]:
    """Those that start first, those for which room is held, and those before it in its queue."""
    ledger, order = what_if.ledger, what_if.engine.places
    before = [o for o in order if o.queue == job.queue and job in order and order[o] < order[job]]
    holding = {*ledger.nominations, *what_if.engine.holds}
    rivals = dict.fromkeys(
        (
            *_starting(what_if),
            *sorted(holding, key=lambda other: other.key),
            *sorted(before, key=order.__getitem__),
        )
    )
    return [
        Rival(o.name, o.queue, o.priority, _real_pods(o), _state(o), o in holding)
        for o in rivals
        if o is not job
    ]
