"""A Volcano Job's lifecycle events, and the policy that answers each.

Events are read from the state and not from watch notices, so one that happens while no controller
runs is still answered, and only once. A pod counts as evicted when the status has it but it is no
longer there. Timers are kept in the status too.
"""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from gangline.controllers import job_objects, job_plugins, parts
from gangline.formats import wire
from gangline.formats.controlled import Pod
from gangline.formats.volcano_job import Job, Policy, Status, Task

TIMER = "since-"
# A group also reads Unknown for a moment whenever we add pods to a running gang.
_PLACING_SECONDS = 10


def stamp(pod: Pod, key: str) -> int:
    text = pod.metadata.annotations.get(key, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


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
    """The first event whose time has come, and the timers of those still waiting."""

    due: tuple[Event, Policy] | None
    timers: dict[str, str]
    again_at: float | None


def judge(job: Job, status: Status, crew: Crew, group_phase: str, now: float) -> Verdict:
    timers: dict[str, str] = {}
    deadlines = []
    for event in _events(job, status, crew, group_phase):
        policy = _policy(job, event)
        if policy is None or policy.action == "ResumeJob":
            continue
        since = event.since
        if since is None:
            started = status.controlled_resources.get(event.timer, wire.timestamp(now))
            timers.setdefault(event.timer, started)
            since = parts.seconds(started)
        if now >= since + policy.delay_seconds:
            return Verdict((event, policy), {}, None)
        deadlines.append(since + policy.delay_seconds)
    return Verdict(None, timers, min(deadlines, default=None))


def _policy(job: Job, event: Event) -> Policy | None:
    for policy in (*(event.task.spec.policies if event.task else ()), *job.spec.policies):
        named = event.name in policy.all_events or "*" in policy.all_events
        if named and (event.name != "PodPending" or policy.timeout):
            return policy
        if policy.exit_code == event.exit_code:
            return policy
    return None


def _events(job: Job, status: Status, crew: Crew, group_phase: str) -> Iterator[Event]:
    for task in job.tasks.values():
        if task.spec.policies or job.spec.policies:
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
        for index in range(max(recorded, task.replicas)):
            # Beyond the replicas, it is scaling down that takes the pod.
            if index not in members and (index < recorded or recorded == task.replicas):
                yield Event("PodEvicted", task, index, inferred=index < task.replicas)


def _is_current(pod: Pod, status: Status) -> bool:
    killed = "volcano.sh/controller-out-of-sync" in pod.metadata.annotations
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
