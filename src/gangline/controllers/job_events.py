"""A Volcano Job's lifecycle events, and the policy that answers each.

Events are read from the state and not from watch notices, so one that happens while no controller
runs is still answered, and only once. A pod counts as evicted when the status has it but it is no
longer there. Timers are kept in the status too, and so is the record of our last eviction.
"""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from gangline.controllers import eviction, job_objects, job_plugins, parts
from gangline.controllers.eviction import Eviction
from gangline.formats import wire
from gangline.formats.controlled import Pod
from gangline.formats.templates import whole_number
from gangline.formats.volcano_job import Job, Policy, Status, Task

# Entries of status.controlledResources, or their prefixes.
TIMER, HOLES, RESTART, EVICTION = "since-", "absent-", "restart", "eviction"
# What a restart takes: one of these, or spans of the form "task/first/count".
ALL, UNFINISHED = "all", "unfinished"
# A group also reads Unknown for a moment whenever we add pods to a running gang.
_PLACING_SECONDS = 10
_FAILURES = ("PodFailed", "TaskFailed")


def stamp(pod: Pod, key: str) -> int:
    return whole_number(pod.metadata.annotations.get(key, "")) or 0


class Crew:
    """A job's pods. `members` holds, by task and index, those that are wanted and not going."""

    def __init__(self, job: Job, pods: dict[str, Pod]) -> None:
        self.pods = pods
        self.slots = {
            task.name: [pods.get(job_plugins.pod_name(job, task, i)) for i in range(task.replicas)]
            for task in job.tasks.values()
        }
        self.members = {
            name: {i: pod for i, pod in enumerate(slots) if pod and not pod.terminating}
            for name, slots in self.slots.items()
        }
        self.phases = {
            name: Counter(pod.status.phase for pod in members.values())
            for name, members in self.members.items()
        }
        self.total = sum(self.phases.values(), Counter[str]())
        self.terminating = sum(pod.terminating for pod in pods.values())

    def pod_of(self, event: "Event") -> Pod | None:
        slots = self.slots[event.task.name] if event.task else ()
        return slots[event.index] if event.index < len(slots) else None

    def holes(self) -> dict[str, str]:
        """The indexes missing below each task's last. With its count, they tell who was there."""
        return {
            HOLES + name: " ".join(str(i) for i in range(max(members)) if i not in members)
            for name, members in self.members.items()
            if members and max(members) >= len(members)
        }


def spanned(reach: str) -> set[tuple[str, int]]:
    """The tasks and indexes that a partial restart takes. Empty for any other."""
    spans = (span.split("/") for span in reach.split() if "/" in span)
    return {(task, int(first) + i) for task, first, count in spans for i in range(int(count))}


class Event(Struct, frozen=True):
    name: str
    task: Task | None = None
    index: int = 0
    exit_code: int = 0
    since: float | None = None
    # Whether it rests on a pod not being in our copy of the cluster.
    inferred: bool = False

    def subject(self, job: Job) -> str:
        if self.task is None:
            return "the group"
        if self.name.startswith("Task"):
            return f"task {self.task.name}"
        return job_plugins.pod_name(job, self.task, self.index)

    @property
    def timer(self) -> str:
        index = self.index if self.name.startswith("Pod") else ""
        return f"{TIMER}{self.name}/{self.task.name if self.task else ''}/{index}"


class Verdict(Struct, frozen=True):
    """The events whose time has come, what to do about them, and the timers of the others."""

    due: list[Event]
    action: str
    reach: str
    timers: dict[str, str] = {}
    again_at: float | None = None
    excused: bool = False  # all that is due follows from our own eviction


def judge(job: Job, status: Status, crew: Crew, group_phase: str, now: float) -> Verdict:
    """One fault, such as a lost node, hits many pods. Their partial restarts are joined in one."""
    timers: dict[str, str] = {}
    deadlines, due, action = [], [], ""
    spans = status.controlled_resources.get(RESTART, "").split()
    taken = spanned(" ".join(spans))
    last = eviction.read(status.controlled_resources.get(EVICTION))
    events = _events(job, status, crew, group_phase, every_task=last is not None)
    judged = ((event, bool(last and _follows(event, last, status, crew, now))) for event in events)
    all_excused = True
    # A real failure comes first, so that it is counted even if an eviction restarts the job too.
    for event, excused in sorted(judged, key=lambda pair: pair[1]):
        policy = _excused_policy(job, event, crew) if excused else _policy(job, event)
        if policy is None or policy.action == "ResumeJob":
            continue
        if event.task and (event.task.name, event.index) in taken:
            continue
        started = status.controlled_resources.get(event.timer, wire.timestamp(now))
        since = parts.seconds(started) if event.since is None else event.since
        if now < since + policy.delay_seconds:
            deadlines.append(since + policy.delay_seconds)
            if event.since is None:
                timers[event.timer] = started
        elif (span := _span(policy.action, event)) == ALL:
            return Verdict([event], policy.action, ALL, excused=excused and all_excused)
        else:
            action = action or policy.action
            all_excused &= excused
            due.append(event)
            spans.append(span)
            taken |= spanned(span)
    again_at = min(deadlines, default=None)
    return Verdict(due, action, " ".join(spans), timers, again_at, all_excused)


def _follows(event: Event, last: Eviction, status: Status, crew: Crew, now: float) -> bool:
    """This says whether an event follows from our last eviction of the job's pods."""
    started = status.controlled_resources.get(event.timer)
    if started and (event.name != "PodEvicted" or parts.seconds(started) < last.at):
        return False
    pod = crew.pod_of(event)
    if event.name == "PodFailed":
        return pod is not None and last.broke(pod, now)
    if event.name in ("PodEvicted", "TaskFailed"):
        return bool(started) or pod is None or last.saw(pod)
    return event.name == "Unknown"


def _excused_policy(job: Job, event: Event, crew: Crew) -> Policy | None:
    """A policy for evictions holds as written. One for failures may restart, but never stop."""
    policy, pod = _policy(job, event), crew.pod_of(event)
    if event.name == "PodEvicted":
        return policy
    if pod and pod.terminating:
        return None
    if policy and policy.action.startswith("Restart"):
        return Policy(policy.action) if event.name in _FAILURES else policy
    # Left alone, a failed pod would fail the job in the end, and restarts would count again.
    replaced = event.name == "PodFailed" or (policy and event.name == "TaskFailed")
    return Policy("RestartPod") if replaced else None


def _span(action: str, event: Event) -> str:
    """The pods that an action takes. One with no pod to go by takes them all."""
    if action.endswith("Job") or event.task is None:
        return ALL
    task, partitions = event.task, event.task.spec.partition_policy
    if action == "RestartPod":
        return f"{task.name}/{event.index}/1"
    if action == "RestartPartition" and partitions:
        size = partitions.partition_size
        return f"{task.name}/{event.index // size * size}/{size}"
    return f"{task.name}/0/{task.replicas}"


def _policy(job: Job, event: Event) -> Policy | None:
    for policy in (*(event.task.spec.policies if event.task else ()), *job.spec.policies):
        named = event.name in policy.all_events or "*" in policy.all_events
        if named and (event.name != "PodPending" or policy.timeout):
            return policy
        if policy.exit_code == event.exit_code:
            return policy
    return None


def _events(
    job: Job, status: Status, crew: Crew, group_phase: str, every_task: bool
) -> Iterator[Event]:
    for task in job.tasks.values():
        if task.spec.policies or job.spec.policies or every_task:
            yield from _evictions(task, status, crew)
            yield from _pod_events(task, status, crew)
            yield from _task_events(task, status, crew)
    if group_phase == "Unknown":
        members = (pod for task in crew.members.values() for pod in task.values())
        waiting = [
            pod for pod in members if pod.status.phase == "Pending" and not pod.spec.node_name
        ]
        if waiting:
            oldest = min(wire.seconds(pod.metadata.creation_timestamp) for pod in waiting)
            yield Event("Unknown", since=oldest + _PLACING_SECONDS)


def _evictions(task: Task, status: Status, crew: Crew) -> Iterator[Event]:
    counts = status.task_status_count.get(task.name)
    recorded, members = sum(counts.phase.values()) if counts else 0, crew.members[task.name]
    if recorded > len(members):
        holes = set(status.controlled_resources.get(HOLES + task.name, "").split())
        for index in range(recorded + len(holes)):
            if index not in members and str(index) not in holes:
                # Beyond the replicas, it is scaling down that takes the pod.
                yield Event("PodEvicted", task, index, inferred=index < task.replicas)


def _is_current(pod: Pod, status: Status) -> bool:
    # Volcano marks a pod just before it deletes it, and may have been stopped in between.
    killed = pod.terminating and "volcano.sh/controller-out-of-sync" in pod.metadata.annotations
    return not killed and stamp(pod, job_objects.VERSION) >= status.version


def _pod_events(task: Task, status: Status, crew: Crew) -> Iterator[Event]:
    for index, pod in enumerate(crew.slots[task.name]):
        phase = pod.status.phase if pod else ""
        if pod and _is_current(pod, status):
            if phase == "Failed":
                yield Event("PodFailed", task, index, pod.exit_code)
            elif phase == "Pending" and not pod.terminating:
                created = wire.seconds(pod.metadata.creation_timestamp)
                yield Event("PodPending", task, index, since=created)
        if index not in crew.members[task.name] or phase not in ("Running", "Succeeded"):
            # A running timer outlives its pod, until a namesake runs.
            for event in (Event("PodFailed", task, index), Event("PodEvicted", task, index)):
                if event.timer in status.controlled_resources:
                    yield event


def _task_events(task: Task, status: Status, crew: Crew) -> Iterator[Event]:
    current = {i: pod for i, pod in crew.members[task.name].items() if _is_current(pod, status)}
    if current and crew.phases[task.name]["Succeeded"] == task.replicas:
        yield Event("TaskCompleted", task, max(current))
    restarts = {index: pod.restarts for index, pod in current.items() if not pod.ended}
    if 0 < task.max_retry <= sum(restarts.values()):
        yield Event("TaskFailed", task, max(restarts, key=restarts.__getitem__))
