"""What each object's status should say, worked out from the ledger."""

from collections.abc import Iterable, Mapping

from gangline.engine import CLIQUE_LABEL, Engine, Job, PodInfo, lack_now
from gangline.formats import pods, volcano
from gangline.model.groups import GroupCondition, GroupStatus, Queue
from gangline.model.pods import Phase
from gangline.model.quantity import CPU, MEMORY, spell
from gangline.model.reasons import Reason, Refusal
from gangline.scheduler.messages import describe

PREPARING = "PreparingToBind"

# An autoscaler adds nodes for a pod that is Unschedulable. No new node would help these.
_NOT_FOR_LACK_OF_NODES = (
    Reason.INVALID,
    Reason.UNSUPPORTED,
    Reason.GROUP_MISSING,
    Reason.GANG_INCOMPLETE,
    Reason.CLAIM_NOT_READY,
    Reason.CLASS_MISSING,
    Reason.QUEUE_MISSING,
    Reason.QUEUE_BROKEN,
    Reason.QUEUE_CLOSED,
    Reason.QUEUE_FORBIDDEN,
    Reason.QUEUE_QUOTA,
    Reason.QUEUE_ORDER,
    Reason.RUN_TIME,
    Reason.NAMESPACE_QUOTA,
)


def is_limited(engine: Engine, job: Job) -> bool:
    """This says whether any quota could hold the job back, however many nodes there were."""
    return _states_quota(engine.queues.paths.get(job.queue, ()))


def limited_queues(engine: Engine) -> set[str]:
    return {name for name, path in engine.queues.paths.items() if _states_quota(path)}


def _states_quota(path: Iterable[Queue]) -> bool:
    return any(queue.capability or queue.deserved or queue.guarantee for queue in path)


def lacks_nodes(refusal: Refusal | None) -> bool:
    """A job that has yet to be tried may turn out to."""
    return refusal is None or (
        refusal.new_nodes_help and refusal.reason not in _NOT_FOR_LACK_OF_NODES
    )


def _awaits_request(engine: Engine, info: PodInfo, refusal: Refusal) -> bool:
    """Until a pod names its gang's request, an autoscaler would add a node for it as well."""
    job = info.job
    may_ask = engine.ledger.policy.provisioning and job.minimum > 1 and not info.pod.consumes
    return bool(may_ask) and job.asks_nothing_for is not refusal.reason


def pod_report(
    engine: Engine, info: PodInfo, backlog: Mapping[PodInfo, Refusal | None]
) -> pods.Observed | None:
    """`backlog` has the last count of the waiting pods against their queues' limits."""
    refusal = engine.refusal(info)
    if refusal is None or not info.waiting or info.pod.gates:
        return None
    reason = "Unschedulable"
    if refusal.reason in (Reason.BIND_FAILED, Reason.INTERNAL_ERROR):
        reason = "SchedulerError"
    elif not lacks_nodes(refusal):
        reason = refusal.reason.value
    elif not info.booking and is_limited(engine, info.job):
        of_job = engine.refusal(info.job)
        if of_job and not lacks_nodes(of_job):  # the backlog leaves such a job out
            refusal, reason = of_job, of_job.reason.value
        elif info not in backlog:  # one write of Unschedulable is enough to buy a node
            return None
        elif beyond := backlog[info]:
            refusal, reason = beyond, beyond.reason.value
    if reason == "Unschedulable" and _awaits_request(engine, info, refusal):
        reason = refusal.reason.value
    nominated = "" if info.job.reservation else engine.ledger.node_of(info)
    message = f"{refusal.reason}: {describe(refusal, info.job)}"
    return pods.Observed(reason, refusal.reason, message, nominated)


def preparing_report(engine: Engine, info: PodInfo) -> pods.Observed:
    """Autoscalers count a pod on its nominated node, and ask no other node for it."""
    node = engine.ledger.node_of(info)
    message = f"{PREPARING}: it has room on {node}, and waits for its job's volumes or devices"
    return pods.Observed(PREPARING, PREPARING, message, node)


def group_report(engine: Engine, job: Job, place: int | None) -> GroupStatus:
    """Returns the status in Volcano's terms, from which each API's row derives its own."""
    members, phases = job.members, (Phase.RUNNING, Phase.SUCCEEDED, Phase.FAILED)
    running, succeeded, failed = (members.phases.get(phase, 0) for phase in phases)
    bound = members.bound >= job.minimum - job.extra
    over = bound and not (members.unfinished or members.waiting)
    lacking = "" if over else lack_now(job)
    refusal = engine.refusal(job)
    conditions: tuple[GroupCondition, ...] = ()
    if not lacking:
        conditions = (GroupCondition("Scheduled", volcano.READY, volcano.READY),)
    elif refusal:
        text = describe(refusal, job)
        if place is not None:
            text += f"; it is {'about ' * (place > 10)}number {place} in queue {job.queue}"
        conditions = (_unschedulable(refusal.reason, text),)
    elif job.placed and not (members.leaving or members.waiting):
        conditions = (_unschedulable(Reason.GANG_INCOMPLETE, f"the gang needs {lacking}"),)
    if over:
        phase = "Completed"
    elif running and job.placed and conditions and lacking:
        phase = "Unknown"
    elif bound:
        phase = "Running"
    else:
        phase = "Inqueue" if job.admitted else "Pending"
    if job.group and job.group.problem:  # its minimum is not known, so it cannot be called whole
        conditions = (_unschedulable(Reason.INVALID, f"PodGroup {job.name}: {job.group.problem}"),)
    return GroupStatus(phase, running, succeeded, failed, conditions)


def _unschedulable(reason: Reason, text: str) -> GroupCondition:
    return GroupCondition("Unschedulable", reason, f"{reason}: {text}")


def domain_report(engine: Engine, job: Job) -> str:
    """The tightest network domain that holds all of a topology job's placed pods."""
    rows = job.members.rows
    if not (rows and job.group and (job.group.topology or job.group.subgroups)):
        return ""
    root = engine.tree.root
    # Readers of the annotation look the name up, and a clique is no HyperNode.
    around = root.around(rows, root.tier)
    return next((each.name for each in around if each.tier or each.tier_name != CLIQUE_LABEL), "")


def queue_report(engine: Engine, name: str) -> dict[str, str]:
    allocated = {CPU: 0, MEMORY: 0} | engine.queues.allocated(name)
    return {
        resource: spell(CPU, n) if resource == CPU or n % 1000 else spell(resource, n // 1000)
        for resource, n in allocated.items()
    }


def places(engine: Engine) -> dict[Job, int]:
    """Each waiting gang's place in its queue. Past 10 it is rounded, or every start would
    rewrite every waiting group.
    """
    lines: dict[str, list[Job]] = {}
    for job in sorted(engine.places, key=lambda job: engine.places[job][1]):
        if not job.placed:
            lines.setdefault(job.queue, []).append(job)
    return {
        job: round(place, 1 - len(str(place)))
        for line in lines.values()
        for place, job in enumerate(line, 1)
    }
