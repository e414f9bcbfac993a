"""The Volcano Job reconciler.

An action only changes the status. Which pods must go then follows from the status on every pass,
so a restart that is cut short is finished by the next controller, and is never counted twice.
"""

from collections import Counter

from msgspec.structs import replace

from gangline.controllers import (
    defaults,
    eviction,
    job_events,
    job_objects,
    job_plugins,
    parts,
    queue,
)
from gangline.controllers.cache import View
from gangline.controllers.eviction import Eviction
from gangline.controllers.job_events import ALL, EVICTION, RESTART, UNFINISHED, Crew, stamp
from gangline.controllers.writes import (
    Confirm,
    CreateEach,
    Delete,
    Note,
    Optional,
    Outcome,
    Patch,
    Precaution,
    Write,
    set_status,
)
from gangline.formats import kinds, volcano_job, wire
from gangline.formats.controlled import Child, Group, Pod
from gangline.formats.volcano_job import REFUSED, Job, State, Status, Task, TaskCounts, VolcanoJob
from gangline.model.errors import InvalidError

_NO_CLAIM = "PVCError"

_POD_PHASES = ("Pending", "Running", "Succeeded", "Failed", "Unknown")
_LIVE = ("Pending", "Running")
_FINAL = ("Completed", "Failed", "Terminated")
_STOPS = {"AbortJob": "Aborting", "TerminateJob": "Terminating", "CompleteJob": "Completing"}
_STOPPED = {"Aborting": "Aborted", "Terminating": "Terminated", "Completing": "Completed"}
_RESTARTS = ("RestartJob", "RestartTask", "RestartPod", "RestartPartition")
_PLUGIN_KINDS = (kinds.SERVICE, kinds.CONFIG_MAP, kinds.NETWORK_POLICY)
_COMMAND = "command"
_EXCUSED = f"{RESTART}-excused"  # the restart under way has spent no retry


def reconcile(stored: VolcanoJob, view: View, now: float) -> Outcome:
    if stored.metadata.deletion_timestamp:
        return Outcome()
    old, meta = stored.status, stored.metadata
    try:
        job = volcano_job.read(stored)
        if not old.state.phase or (old.state.reason == REFUSED and not old.min_available):
            queue.check_accepts_jobs(job.queue, meta.namespace, view)
    except InvalidError as error:
        since = old.state.last_transition_time or wire.timestamp(now)
        state = State(old.state.phase or "Pending", REFUSED, str(error), since)
        writes = set_status(kinds.VOLCANO_JOB, meta, old, replace(old, state=state))
        return Outcome([*writes, Note(REFUSED, str(error), warning=True)] if writes else [])
    step = _Pass(job, old, view, now)
    writes = step.run()
    recorded = set_status(kinds.VOLCANO_JOB, meta, old, step.status)
    # Both are guarded, so they cannot go in one pass.
    settled = not recorded and step.phase not in _FINAL
    scheduler = view.settings.scheduler_names[0]
    if settled and (patch := defaults.for_job(stored, job, scheduler, step.existing_claims())):
        otherwise = "Jobs get no stored defaults, which a roll-back to Volcano needs"
        recorded = [Optional(Patch(kinds.VOLCANO_JOB, meta, patch, guarded=True), otherwise)]
    # The status goes before any act: if it was computed from a stale job, nothing else happens.
    return Outcome([*step.checks, *recorded, *step.notes, *writes], step.again_at)


def before_eviction(victim: Pod, view: View) -> Precaution | None:
    owner, kind = victim.metadata.controller, kinds.VOLCANO_JOB
    if owner is None or (owner.api_version, owner.kind) != (kind.api_version, kind.name):
        return None

    def patch(job: VolcanoJob, now: float) -> Patch | None:
        record = Eviction.of(view.owned(kinds.POD, job.metadata, Pod).values(), now)
        body = {"status": {"controlledResources": {EVICTION: str(record)}}}
        return Patch(kind, job.metadata, body, "status") if job.metadata.uid == owner.uid else None

    return Precaution(kind, f"{victim.metadata.namespace}/{owner.name}", patch)


class _Pass:
    """A pass works out the writes that bring one Volcano Job up to date."""

    def __init__(self, job: Job, status: Status, view: View, now: float) -> None:
        self.job, self.status, self.view, self.now = job, status, view, now
        self.crew = Crew(job, view.owned(kinds.POD, job.meta, Pod))
        groups = view.owned(kinds.VOLCANO_GROUP, job.meta, Group)
        self.group_name = f"{job.meta.name}-{job.meta.uid}"
        if job.meta.name in groups:
            self.group_name = job.meta.name
        self.group = groups.get(self.group_name)
        self.checks: list[Write] = []
        self.notes: list[Write] = []
        self.again_at: float | None = None

    @property
    def phase(self) -> str:
        return self.status.state.phase

    @property
    def reach(self) -> str:
        return self.status.controlled_resources.get(RESTART, "")

    @property
    def restarts_in_part(self) -> bool:
        """The other pods run on meanwhile, so what befalls them is still answered."""
        return self.phase == "Restarting" and "/" in self.reach

    def run(self) -> list[Write]:
        if not self.phase or self.status.state.reason == REFUSED:
            self._enter(self.phase or "Pending")
            self.notes += [Note("PluginError", text, warning=True) for text in self.job.warnings]
        if writes := self._obey():
            return writes
        if self.restarts_in_part:
            self._apply_policies()
        elif self.phase in _LIVE and not self._apply_policies():
            self._follow_pods()
        # Counted last, since a pod that was counted before and is gone now has been evicted.
        self._count()
        self._forget_eviction()
        if self.phase in _LIVE:
            return self._sync()
        writes = self._restart() if self.phase == "Restarting" else self._stop()
        self._count_deleted(writes)
        return writes

    def _enter(self, phase: str, reason: str = "", message: str = "") -> None:
        status, since = self.status, self.status.state.last_transition_time
        if phase != self.phase or not status.conditions:
            since = wire.timestamp(self.now)
            earlier = (each for each in status.conditions if each.get("status") != phase)
            latest = {"status": phase, "lastTransitionTime": since}
            status = replace(status, conditions=(*earlier, latest))
        if phase not in _LIVE and phase != self.phase:
            age = self.now - wire.seconds(self.job.meta.creation_timestamp)
            status = replace(status, running_duration=_duration(age))
        self.status = replace(status, state=State(phase, reason, message, since))

    def _remember(self, prefix: str, entries: dict[str, str]) -> None:
        """Replace the entries of status.controlledResources that start with a prefix."""
        old = self.status.controlled_resources
        kept = {key: value for key, value in old.items() if not key.startswith(prefix)}
        self.status = replace(self.status, controlled_resources=kept | entries)

    def _count(self) -> None:
        watched = self.job.spec.policies or any(t.policies for t in self.job.spec.tasks)
        running = self.phase in (*_LIVE, "Restarting")
        self._remember(job_events.HOLES, self.crew.holes() if watched and running else {})
        self.status = replace(
            self.status,
            min_available=self.job.minimum,
            task_status_count={
                name: TaskCounts(dict(phases))
                for name, phases in self.crew.phases.items()
                if phases
            },
        )
        self._set_counts(self.crew.total, self.crew.terminating)

    def _count_deleted(self, writes: list[Write]) -> None:
        """A pod that has ended goes at once, so no later pass would see it terminating."""
        names = (w.target.name for w in writes if isinstance(w, Delete) and w.kind == kinds.POD)
        if going := {name: self.crew.pods[name].status.phase for name in names}:
            members = (pod for task in self.crew.members.values() for pod in task.values())
            staying = Counter(p.status.phase for p in members if p.metadata.name not in going)
            self._set_counts(staying, self.crew.terminating + len(going))

    def _set_counts(self, phases: Counter[str], terminating: int) -> None:
        counts = {phase.lower(): phases[phase] for phase in _POD_PHASES}
        self.status = replace(self.status, terminating=terminating, **counts)

    def _forget_eviction(self) -> None:
        """The record is dropped only after a pass has judged by it, however late that comes."""
        entries = self.status.controlled_resources
        if (last := eviction.read(entries.get(EVICTION))) is None:
            return
        if any(key.startswith(job_events.TIMER) for key in entries):
            return
        seen = [pod for pod in self.crew.pods.values() if last.saw(pod)]
        if seen and self.now < last.until:
            self.again_at = min(self.again_at or last.until, last.until)
        elif not any(pod.terminating for pod in seen):
            self._remember(EVICTION, {})

    def _obey(self) -> list[Write]:
        """Carry out the oldest Command. Its UID is recorded with its effect, so it acts once."""
        command = queue.next_command(kinds.VOLCANO_JOB, self.job.meta, self.view)
        if command is None:
            return []
        if self.status.controlled_resources.get(_COMMAND) != command.metadata.uid:
            self._remember(_COMMAND, {_COMMAND: command.metadata.uid})
            cause = f"Command {command.metadata.name}"
            done = self._act(command.action, cause)
            outcome = "is carried out" if done else f"does not apply to a job that is {self.phase}"
            message = f"{cause}: {command.action} {outcome}"
            self.notes.insert(0, Note("CommandIssued", message, warning=not done))
        return [Delete(kinds.COMMAND, command.metadata)]

    def _apply_policies(self) -> bool:
        group_phase = self.group.status.phase if self.group else ""
        verdict = job_events.judge(self.job, self.status, self.crew, group_phase, self.now)
        self._remember(job_events.TIMER, verdict.timers)
        self.again_at = verdict.again_at
        if not verdict.due:
            return False
        job, (first, *others) = self.job, verdict.due
        inferred = (event.subject(job) for event in verdict.due if event.inferred)
        self.checks += [Confirm(kinds.POD, job.meta.namespace, name) for name in inferred]
        cause = f"{first.name} on {first.subject(job)}" + f" and {len(others)} more" * bool(others)
        cause += ", after an eviction by the scheduler" * verdict.excused
        return self._act(verdict.action, cause, verdict.reach, verdict.excused)

    def _act(self, action: str, cause: str, reach: str = ALL, excused: bool = False) -> bool:
        """Returns whether the action is one that the present phase allows."""
        if action in _STOPS and self.phase in (*_LIVE, "Restarting"):
            self._kill(_STOPS[action], action, cause)
        elif action in _RESTARTS and (self.phase in _LIVE or self.restarts_in_part):
            self._begin_restart(reach, action, cause, excused)
        elif action == "ResumeJob" and self.phase in ("Aborting", "Aborted"):
            self._begin_restart(UNFINISHED, action, cause)
        else:
            return False
        self.notes.append(Note("ExecuteAction", f"{action} after {cause}"))
        return True

    def _kill(self, phase: str, reason: str = "", message: str = "") -> None:
        """Raising the version makes every pod that exists a pod of the past."""
        self._enter(phase, reason, message)
        self._remember(job_events.TIMER, {})
        self._remember(RESTART, {})
        self.status = replace(self.status, version=self.status.version + 1)

    def _begin_restart(self, reach: str, action: str, cause: str, excused: bool = False) -> None:
        """A restart spends one retry however often it is widened, or none if it is excused."""
        unpaid = self.phase != "Restarting" or _EXCUSED in self.status.controlled_resources
        retries = self.status.retry_count + (unpaid and not excused)
        begin = self._kill if reach in (ALL, UNFINISHED) else self._enter
        begin("Restarting", action, cause)
        self._remember(
            RESTART, {RESTART: reach} | ({_EXCUSED: "true"} if unpaid and excused else {})
        )
        self.status = replace(self.status, retry_count=retries)

    def _follow_pods(self) -> None:
        job, total = self.job, self.crew.total
        succeeded, ended = total["Succeeded"], total["Succeeded"] + total["Failed"]
        needed = job.spec.min_success
        if self.phase == "Pending" and total["Running"] + ended >= job.minimum:
            self._enter("Running")
        elif job.replicas == 0:
            return
        elif self.phase == "Running" and needed is not None and succeeded >= needed:
            self._kill("Completed")
        elif total["Failed"] and self.again_at is None and (stranded := self._stranded(ended)):
            message = f"task {stranded} cannot start: a task that it depends on has failed"
            self._kill("Failed", "DependencyFailed", message)
        elif self.phase == "Pending":
            return
        elif ended == job.replicas:
            shortfall = self._shortfall()
            self._kill(*(("Failed", "TooFewSucceeded", shortfall) if shortfall else ("Completed",)))
        elif total["Pending"] > job.replicas - job.minimum:
            self._enter("Pending")

    def _stranded(self, ended: int) -> str:
        """A task that still waits for others, when every pod that could release it has ended."""
        waiting = [t for t in self.job.tasks.values() if t.replicas and not self._is_released(t)]
        hopeless = waiting and ended + sum(task.replicas for task in waiting) == self.job.replicas
        return waiting[0].name if hopeless else ""

    def _shortfall(self) -> str:
        job = self.job
        needs = [("the job", self.crew.total, max(job.minimum, job.spec.min_success or 0))]
        if job.minimum >= sum(task.minimum for task in job.tasks.values()):
            needs += [(f"task {n}", self.crew.phases[n], t.minimum) for n, t in job.tasks.items()]
        for subject, phases, needed in needs:
            if phases["Succeeded"] < needed:
                return f"{subject} needs {needed} pods to succeed, and {phases['Succeeded']} did"
        return ""

    def _sync(self) -> list[Write]:
        job, crew = self.job, self.crew
        writes: list[Write] = []
        for kind, wanted in job_plugins.objects(job):
            existing = self.view.owned(kind, job.meta, Child).get(wanted["metadata"]["name"])
            # As under Volcano, a user may open the job's Service or NetworkPolicy to others.
            if existing is None or kind == kinds.CONFIG_MAP:
                writes += parts.keep(kind, existing, wanted)
        self._remember("plugin-", {f"plugin-{name}": name for name in job.plugins})
        if (claims := self._claims()) is None:
            return writes
        released = [task for task in job.tasks.values() if self._is_released(task)]
        group = job_objects.group(job, self.group_name, released, self.view)
        writes += claims + parts.keep(kinds.VOLCANO_GROUP, self.group, group)
        wanted_pods = {pod.metadata.name for slots in crew.slots.values() for pod in slots if pod}
        writes += parts.remove(kinds.POD, (p for n, p in crew.pods.items() if n not in wanted_pods))
        admitted = self.group and self.group.status.phase not in ("", "Pending")
        if admitted or (self.group and crew.total["Pending"] + crew.total["Running"]):
            missing = [(t, i) for t in released for i, p in enumerate(crew.slots[t.name]) if not p]
            pods = (
                job_objects.pod(job, task, index, self.group_name, self.status, self.view)
                for task, index in missing
            )
            writes += [*job_plugins.secret(job, self.view), CreateEach(pods)] if missing else []
        return writes

    def _claims(self) -> list[Write] | None:
        """The claims to create, or None while one that the user must provide is missing."""
        writes: list[Write] = []
        names = {job_objects.claim_name(self.job, v): v for v in self.job.spec.volumes}
        for name, volume in names.items():
            if self._claim_exists(name):
                continue
            if volume.volume_claim is None:
                message = f"the PersistentVolumeClaim {name} does not exist"
                if self.status.state.message != message:
                    self._enter(self.phase, _NO_CLAIM, message)
                    self.notes.append(Note(_NO_CLAIM, message, warning=True))
                return None
            writes.append(job_objects.claim(self.job, volume))
        if self.status.state.reason == _NO_CLAIM:
            self._enter(self.phase)
        self._remember("volume-pvc-", {f"volume-pvc-{name}": name for name in names})
        return writes

    def _claim_exists(self, name: str) -> bool:
        key = f"{self.job.meta.namespace}/{name}"
        return self.view.get(kinds.VOLUME_CLAIM, key, wire.Object) is not None

    def existing_claims(self) -> list[str]:
        """This names each volume's claim, once all of them exist."""
        names = [job_objects.claim_name(self.job, volume) for volume in self.job.spec.volumes]
        return names if all(map(self._claim_exists, names)) else []

    def _is_released(self, task: Task) -> bool:
        """Whether the tasks that this one depends on are up, or once were."""

        def is_up(name: str) -> bool:
            up = sum(
                pod.status.phase == "Succeeded"
                or (pod.status.phase == "Running" and pod.containers_ready)
                for pod in self.crew.members[name].values()
            )
            return up >= self.job.tasks[name].minimum

        depends_on = task.spec.depends_on
        enough = any if depends_on.iteration == "any" else all
        if not depends_on.name or self.crew.members[task.name]:
            return True
        return enough(map(is_up, depends_on.name))

    def _restart(self) -> list[Write]:
        job, status, state = self.job, self.status, self.status.state
        if status.retry_count >= job.max_retry:
            spent = f"all {job.max_retry} attempts are spent"
            self._kill("Failed", "MaxRetryReached", "; ".join(filter(None, (spent, state.message))))
            return []
        reach = self.reach
        if taken := job_events.spanned(reach):
            doomed = [
                pod
                for name, slots in self.crew.slots.items()
                for index, pod in enumerate(slots)
                if pod and (name, index) in taken
            ]
            # They carry the present version, so their last moments would read as new failures.
            done = not doomed
            writes = parts.remove(kinds.POD, doomed)
        else:
            past = (
                p for p in self.crew.pods.values() if stamp(p, job_objects.VERSION) < status.version
            )
            writes = parts.remove(
                kinds.POD, (p for p in past if reach != UNFINISHED or not p.ended)
            )
            # The new gang is admitted afresh, but one that we evicted keeps its place in line.
            if self.group and reach and _EXCUSED not in status.controlled_resources:
                writes += parts.remove(kinds.VOLCANO_GROUP, [self.group])
            done = not writes and job.replicas - self.crew.terminating >= job.minimum
        if done:
            self._remember(RESTART, {})
            self._enter("Pending")
        return writes

    def _stop(self) -> list[Write]:
        unfinished = [pod for pod in self.crew.pods.values() if not pod.ended]
        writes = parts.remove(kinds.POD, unfinished)
        for kind in (kinds.VOLCANO_GROUP, *_PLUGIN_KINDS):
            writes += parts.remove(kind, self.view.owned(kind, self.job.meta, Child).values())
        self._remember("plugin-", {})
        if self.phase in _STOPPED and not unfinished and not self.crew.terminating:
            self._enter(_STOPPED[self.phase], self.status.state.reason, self.status.state.message)
        ttl = self.job.spec.ttl_seconds_after_finished
        if self.phase in _FINAL and ttl is not None:
            expiry = parts.seconds(self.status.state.last_transition_time) + ttl
            if self.now >= expiry:
                return [*writes, Delete(kinds.VOLCANO_JOB, self.job.meta, "Foreground")]
            self.again_at = expiry
        return writes


def _duration(seconds: float) -> str:
    minutes, rest = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}h{minutes % 60}m{rest}s".removeprefix("0h").removeprefix("0m")
