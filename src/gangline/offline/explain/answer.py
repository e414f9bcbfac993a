"""Where a job runs, or why it waits and what would start it.

`explain` is for files. The running scheduler takes the same steps on its own engine.
"""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from gangline.engine import Engine, Job, LedgerView, PodInfo, Survey, counted, lack
from gangline.formats import wire
from gangline.formats.documents import Document
from gangline.formats.group_apis import api_of
from gangline.formats.pod_wire import PodObject
from gangline.model.holds import spares_key
from gangline.model.quantity import PODS, add
from gangline.model.reasons import Reason
from gangline.model.wording import count
from gangline.offline.explain import remedies
from gangline.offline.explain.cluster import Cluster, InFiles
from gangline.offline.explain.explanation import (
    Explanation,
    Funnel,
    Hold,
    Place,
    Quota,
    Rival,
    State,
    Step,
)
from gangline.offline.explain.names import jobs_for
from gangline.offline.explain.suggestions import Case, suggest
from gangline.offline.explain.whatif import WhatIf
from gangline.offline.loading.load import Loaded
from gangline.offline.windows import notes_on
from gangline.scheduler import messages
from gangline.scheduler.overview.names import name_of
from gangline.scheduler.status import reports
from gangline.scheduler.workloads.fragile import at_risk

_FUNNELS = 4
_NAMED_NODES = 6
_AHEAD = 10
_SILENCE_SECONDS = 30
_USUAL = ("gangline", "volcano")


def explain(
    loaded: Loaded, name: str, now: float, schedulers: Collection[str] = (), namespace: str = ""
) -> Explanation:
    """Uses up the engine. Raises InvalidError if nothing has this name."""
    files = InFiles(loaded.documents)
    cluster = Cluster(loaded.engine, loaded.sources, loaded.resolver, files)
    what_if = WhatIf(cluster, now)

    def named() -> list[str]:
        return [job.key for job in jobs_for(cluster, name, namespace)]

    try:
        notes = list(loaded.notes)
        _choose_pods(what_if, files.pods, named(), schedulers, notes)
        return _explain(what_if, named(), notes)
    finally:
        what_if.close()


def _choose_pods(
    what_if: WhatIf,
    documents: dict[str, Document],
    keys: list[str],
    schedulers: Collection[str],
    notes: list[str],
) -> None:
    """Settles which pods are Gangline's. It neither places nor evicts another scheduler's."""
    own = {uid for key in keys for uid in what_if.ledger.jobs[key].pods}
    own |= {uid for uid, pod in what_if.pods.items() if pod.group in keys}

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


def _explain(what_if: WhatIf, keys: list[str], notes: list[str]) -> Explanation:
    cluster, ledger, now = what_if.cluster, what_if.ledger, what_if.now
    own = {info.pod.key for key in keys for info in ledger.jobs[key].pods.values()}
    plan = what_if.trial()
    if lost := [eviction for eviction in plan.evictions if eviction.pod in own]:
        takers = ", ".join(sorted({eviction.beneficiary for eviction in lost}))
        notes.append(f"{len(lost)} of its pods would now be evicted for {takers}")
        what_if.restore()  # to say where it is, rather than what would be left of it
    job = next_of(cluster, [ledger.jobs[key] for key in keys], notes)
    result = describe(cluster, job, now, notes)
    result.evictions = [each for each in plan.evictions if each.beneficiary == job.name]
    if result.state is State.STARTING and (said := _last_said(cluster, job, now)):
        notes.append(said)
    if result.reason is not None:
        undecided = filter(None, map(ledger.jobs.get, what_if.waiting))
        starting = [other for other in undecided if _state(other) is State.STARTING]
        add_obstacles(cluster, job, now, result, starting)
        add_suggestions(what_if, job, result, goal(ledger, job))
    return result


def next_of(cluster: Cluster, jobs: list[Job], notes: list[str]) -> Job:
    order = cluster.engine.places
    job = min(jobs, key=lambda job: (job not in order, order.get(job, ("", ()))[1], job.key))
    if len(jobs) > 1:
        name = name_of(job).name
        notes.append(f"{name} has {len(jobs)} pods or groups, scheduled apart; this is the next")
    return job


def add_obstacles(
    cluster: Cluster, job: Job, now: float, result: Explanation, starting: Sequence[Job] = ()
) -> None:
    """A plan gives the `starting` jobs their room first."""
    engine = cluster.engine
    result.funnels = [_funnel(engine, survey) for survey in engine.survey(job, now)[:_FUNNELS]]
    result.quota = _quota(engine, job)
    if result.reason is not Reason.PREEMPTING and (job.admitted or not job.grouped):
        result.reclaim = engine.reclaim_outlook(job, now)
        result.preempt = engine.preempt_outlook(job, now)
        result.in_the_way = engine.in_the_way(job, now)
    rivals = _ahead(engine, job, starting)
    if result.reason in (Reason.NO_ROOM, Reason.QUEUE_QUOTA, Reason.QUEUE_ORDER):
        result.past_use = engine.behind_by_use(job, list(starting))
    result.ahead, result.ahead_count = rivals[:_AHEAD], len(rivals)


def add_suggestions(
    what_if: WhatIf, job: Job, result: Explanation, reached: Callable[[], bool]
) -> None:
    """This follows a trial with no changes, and also works out the expected start."""
    if result.reason is not Reason.PREEMPTING and not reached():
        if what_if.fetch_pods(job.key):
            found = remedies.remedies(Case(what_if, job, what_if.engine.survey(job, what_if.now)))
            result.suggestions = suggest(what_if, job.key, found, reached)
        else:
            result.notes.append("its pods are changing, so ask again for suggestions")
        if what_if.exhausted:
            result.notes.append("the search for suggestions was cut short, so there may be more")
    if start := what_if.foresee(reached):
        result.expected_start = wire.timestamp(start)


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


def describe(cluster: Cluster, job: Job, now: float, notes: list[str]) -> Explanation:
    engine, real = cluster.engine, [e for e in job.pods.values() if not e.pod.placeholder]
    waiting = [info for info in real if info.waiting]
    held = [e for e in real if e.booking and not e.nominated]
    held.sort(key=lambda info: (info.pod.task, info.pod.rank, info.pod.name))
    refusal = engine.refusal(job) or next(filter(None, map(engine.refusal, waiting)), None)
    notes += notes_on(engine, job, now) + _held_for(engine.ledger, job)
    state, start = _state(job), job.reservation.start if job.reservation else math.inf
    if state is State.ADMITTED and _has_completed(cluster, job):
        state = State.FINISHED
    if leaving := sum(info.pod.terminating for info in held):
        notes.append(f"terminating, and holding room until gone: {count(leaving, 'pod')}")
    notes += _conditions(held)
    if risk := at_risk(job, engine, cluster.resolver.workloads):
        notes.append(risk.warning)
    return Explanation(
        job=job.name,
        state=state,
        queue=job.queue,
        priority=job.priority,
        minimum=job.minimum - job.extra,
        pods=len(real),
        hold=_hold(engine, job),
        waiting=len(waiting),
        reason=refusal.reason if refusal else None,
        message=messages.describe(refusal, job) if refusal else "",
        domain=reports.domain_report(engine, job),
        places=[
            Place(e.pod.key, engine.ledger.node_of(e), engine.inventory.devices_of(e)) for e in held
        ],
        expected_start=wire.timestamp(start) if refusal and now < start < math.inf else None,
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


def _hold(engine: Engine, job: Job) -> Hold | None:
    expected, total = [e for e in job.pods.values() if e.pod.placeholder], dict[str, int]()
    if not expected:
        return None
    for info in expected:
        add(total, info.charge)
    until = engine.holds.get(job)
    return Hold(
        {resource: units / 1000 for resource, units in total.items() if resource != PODS},
        sorted({engine.ledger.node_of(info) for info in expected if info.placed}),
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


def _has_completed(cluster: Cluster, job: Job) -> bool:
    """Its pods may have been cleared away since."""
    stated = job.group and not job.group.derived
    groups = cluster.manifests.named(api_of(job.key).kind, job.name) if stated else []
    return any(g.body.get("status", {}).get("phase") in ("Completed", "Finished") for g in groups)


def _last_said(cluster: Cluster, job: Job, now: float) -> str:
    """A pod that could start, and has not, is another scheduler's or met a refused write."""
    info = next(e for e in job.pods.values() if e.placed and not (e.pod.node or e.pod.placeholder))
    document = cluster.manifests.of_waiting([info.pod])[info.pod.uid]
    pod = document.read(PodObject)
    said, whose = pod.status.condition("PodScheduled"), f"its scheduler, {pod.spec.scheduler_name},"
    if said and said.message:
        return f"{whose} last said: {said.message}"
    silent = document.stored and now - info.pod.created > _SILENCE_SECONDS
    return f"{whose} has not answered: is one running under that name?" * silent


def goal(ledger: LedgerView, job: Job) -> Callable[[], bool]:
    """The next thing that the job waits for: admission, its minimum, or the rest of its pods."""
    key, admission = job.key, not job.admitted and len(job.pods) < job.minimum
    grows = not lack(job, counted(job))

    def reached() -> bool:
        job = ledger.jobs.get(key)
        if job is None or admission:
            return bool(job and job.admitted)
        return not job.waiting() if grows else not lack(job, counted(job))

    return reached


def _funnel(engine: Engine, survey: Survey) -> Funnel:
    left = nodes = int(np.count_nonzero(engine.ledger.nodes.present))
    steps = [
        Step(ruled_out, left := left - ruled_out, obstacle.reason, obstacle.text)
        for obstacle, ruled_out in survey.funnel
    ]
    return Funnel(survey.pods[0].pod.key, len(survey.pods), nodes, steps, left and survey.most)


def _quota(engine: Engine, job: Job) -> list[Quota]:
    queues, needed = engine.queues, remedies.needed_in_pools(engine, job)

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


def _ahead(engine: Engine, job: Job, starting: Sequence[Job]) -> list[Rival]:
    """Those that start first, those for which room is held, and those before it in its queue."""
    ledger, order = engine.ledger, engine.places
    before = [o for o in order if o.queue == job.queue and job in order and order[o] < order[job]]
    holding = {*ledger.nominations, *engine.holds}
    rivals = dict.fromkeys(
        (
            *starting,
            *sorted(holding, key=lambda other: other.key),
            *sorted(before, key=order.__getitem__),
        )
    )
    return [
        Rival(o.name, o.queue, o.priority, _real_pods(o), _state(o), o in holding)
        for o in rivals
        if o is not job
    ]
