"""The MPIJob reconciler. The launcher is a batch Job, which does the retries and the deadline."""

from gangline.controllers import mpi_objects, mpi_retries, mpi_status, parts
from gangline.controllers.cache import View
from gangline.controllers.mpi_objects import Gang
from gangline.controllers.mpi_status import Members, Report
from gangline.controllers.writes import (
    CreateEach,
    Note,
    Outcome,
    Patch,
    Write,
    difference,
    set_status,
)
from gangline.formats import keys, kinds, mpijob
from gangline.formats.controlled import BatchJob, Child, Group, Pod
from gangline.formats.mpijob import Job, MPIJob, Status
from gangline.model.api import Json, Kind
from gangline.model.errors import InvalidError

_GROUP_KINDS = (kinds.VOLCANO_GROUP, kinds.COSCHEDULING_GROUP)


def reconcile(stored: MPIJob, view: View, now: float) -> Outcome:
    if not view.settings.manages(stored) or stored.metadata.deletion_timestamp:
        return Outcome()
    report = Report(stored.status, now)
    writes: list[Write] = []
    again_at = None
    try:
        job = mpijob.read(stored)
    except InvalidError as error:
        report.refuse(str(error))
    else:
        step = _Pass(job, stored.status, view, now)
        writes, again_at = step.run(report), step.again_at
    # The status goes first: if it was computed from a stale job, nothing else happens.
    recorded = set_status(kinds.MPI_JOB, stored.metadata, stored.status, report.status)
    return Outcome([*recorded, *report.notes, *writes], again_at)


class _Pass:
    """A pass works out the writes that bring one MPIJob up to date."""

    def __init__(self, job: Job, status: Status, view: View, now: float) -> None:
        self.job, self.view, self.now = job, view, now
        self.policy, self.domain = job.spec.run_policy, view.settings.cluster_domain
        self.pods = view.owned(kinds.POD, job.meta, Pod)
        self.indexes = {mpi_objects.worker_name(job, i): i for i in range(job.workers)}
        workers = [p for name, p in self.pods.items() if name in self.indexes and not p.terminating]
        batch_jobs = view.owned(kinds.BATCH_JOB, job.meta, BatchJob)
        launcher = batch_jobs.get(mpi_objects.launcher_name(job))
        launchers = [*view.owned(kinds.POD, launcher.metadata, Pod).values()] if launcher else []
        self.again_at: float | None = None
        self.broken: list[Pod] = []  # by our own eviction of other pods
        self.account, excused = mpi_retries.account_of(launcher), 0
        if self.account:
            account = self.account = self.account.settled(launchers, now)
            excused = account.excused
            self.broken = [pod for pod in workers if account.eviction.broke(pod, now)]
            workers = [pod for pod in workers if not account.eviction.broke(pod, now)]
            self.broken += account.crashed(launchers)
            if account.exposed and now < account.eviction.until:
                self.again_at = account.eviction.until
        evicted = mpi_status.evicted(job, workers, status)
        self.members = Members(launcher, launchers, workers, evicted, excused)
        self.workers_ready = sum(pod.ready for pod in workers) == job.workers

    def run(self, report: Report) -> list[Write]:
        report.drop("Invalid")
        if report.status.completion_time:
            return self._keep_account() + self._clean_up(report.status)
        gang = self._gang()
        if not report.status.holds("Created"):
            unused = mpi_objects.warnings(self.job, gang).items()
            report.notes += [Note(reason, text, warning=True) for reason, text in unused]
        mpi_status.update(report, self.job, self.members)
        if report.status.completion_time:
            return []
        writes = self._keep_account() + parts.remove(kinds.POD, self.broken) + self._keep_names()
        if self.policy.suspend:
            doomed = self._workers_to_clean(everything=self.policy.clean_pod_policy != "Running")
            # One that was evicted would fail the job as soon as it is resumed.
            doomed += [pod for pod in self.members.evicted if pod not in doomed]
            writes += self._suspend_launcher() + self._release(doomed)
        else:
            if gang:
                writes += self._keep_group(gang)
                if self._awaits_admission(gang):
                    return writes
            writes += self._shed() + self._run_launcher(gang)
        return writes + self._create_missing(gang)

    def _keep_account(self) -> list[Write]:
        launcher, pods = self.members.launcher, self.members.launcher_pods
        if not (launcher and self.account):
            return []
        patch = mpi_retries.keep(launcher, self.account, pods)
        return [patch] if patch else []

    def _awaits_admission(self, gang: Gang) -> bool:
        """Two jobs that each created some pods could use up a ResourceQuota, and neither start.

        Only Volcano's groups are admitted, and another scheduler may never do it.
        """
        ours = gang.scheduler_name in self.view.settings.scheduler_names
        if gang.kind != kinds.VOLCANO_GROUP or not ours or self.pods or self.members.launcher_pods:
            return False
        group = self.view.owned(gang.kind, self.job.meta, Group).get(self.job.meta.name)
        return group is None or group.status.phase in ("", "Pending")

    def _gang(self) -> Gang | None:
        """A job stays as it began: new pods could not fill a gang that the rest are not in."""
        if launcher := self.members.launcher:
            template = launcher.spec["template"]
            meta, scheduler = template.get("metadata", {}), template["spec"].get("schedulerName")
            labels, annotations = meta.get("labels", {}), meta.get("annotations", {})
        elif pod := next(iter(self.pods.values()), None):
            labels, annotations = pod.metadata.labels, pod.metadata.annotations
            scheduler = pod.spec.scheduler_name
        else:
            return mpi_objects.new_gang(self.job, self.view.settings)
        for kind, link in zip(
            _GROUP_KINDS,
            (annotations.get(keys.GROUP_NAME), labels.get(keys.COSCHEDULING_GROUP)),
            strict=True,
        ):
            if link == self.job.meta.name:
                return Gang(kind, scheduler)
        return None

    def _owned(self, kind: Kind) -> dict[str, Child]:
        return self.view.owned(kind, self.job.meta, Child)

    def _keep(self, kind: Kind, wanted: Json) -> list[Write]:
        return parts.keep(kind, self._owned(kind).get(wanted["metadata"]["name"]), wanted)

    def _keep_group(self, gang: Gang) -> list[Write]:
        wanted = mpi_objects.group(self.job, gang, self.view)
        writes, group = (
            self._keep(gang.kind, wanted),
            self._owned(gang.kind).get(self.job.meta.name),
        )
        limits = wanted["metadata"].get("annotations", {}).get(keys.MIN_LIMITS)
        # Only admission reads the limits, so a job that has pods is left alone.
        if (
            not group
            or writes
            or self.pods
            or limits == group.metadata.annotations.get(keys.MIN_LIMITS)
        ):
            return writes
        body = {"metadata": {"annotations": {keys.MIN_LIMITS: limits}}}
        return [Patch(gang.kind, group.metadata, body)]

    def _keep_names(self) -> list[Write]:
        job = self.job
        publish = job.spec.run_launcher_as_worker
        if publish and job.waits_for_workers:
            # The launcher waits for every name in the hostfile, its own included. Publishing
            # the names of unready pods is therefore what lets it go.
            service = self._owned(kinds.SERVICE).get(job.meta.name)
            already = bool(service and service.spec.get("publishNotReadyAddresses"))
            started = already and bool(self.members.launchers_in("Running"))
            publish = self.workers_ready or started
        running = (p.metadata.name for p in self.members.workers if p.status.phase == "Running")
        return [
            *self._keep(kinds.SERVICE, mpi_objects.service(job, publish)),
            *self._keep(kinds.CONFIG_MAP, mpi_objects.config_map(job, running, self.domain)),
        ]

    def _create_missing(self, gang: Gang | None) -> list[Write]:
        job = self.job
        creations: list[Write] = []
        missing = [index for name, index in self.indexes.items() if name not in self.pods]
        if (role := job.worker) and missing and not self.policy.suspend:
            workers = (mpi_objects.worker(job, role, i, gang, self.domain) for i in missing)
            creations.append(CreateEach(workers))
        if self.members.launcher is None:
            creations.append(mpi_objects.launcher(job, gang))
        return [mpi_objects.secret(job, self.view), *creations] if creations else []

    def _shed(self) -> list[Write]:
        """Delete the workers that scaling has dropped, and evicted ones so that they come back."""
        evicted = self.members.evicted
        launchers = self.members.launchers_in("Running")
        if evicted and launchers and not mpi_status.can_spare(self.job, self.members):
            # The launcher goes first, while an evicted pod still records why. Its batch Job
            # counts that as a retry, and its replacement waits for the new worker.
            return parts.remove(kinds.POD, launchers)
        surplus = [pod for name, pod in self.pods.items() if name not in self.indexes]
        return parts.remove(kinds.POD, [*evicted, *surplus])

    def _patch_launcher(self, **spec: object) -> list[Write]:
        launcher = self.members.launcher
        if launcher is None:
            return []
        changed = {name: value for name, value in spec.items() if launcher.spec.get(name) != value}
        return [Patch(kinds.BATCH_JOB, launcher.metadata, {"spec": changed})] if changed else []

    def _suspend_launcher(self) -> list[Write]:
        if self.job.waits_for_workers:
            return self._patch_launcher(suspend=True, activeDeadlineSeconds=None)
        return self._patch_launcher(suspend=True)

    def _run_launcher(self, gang: Gang | None) -> list[Write]:
        launcher, deadline = self.members.launcher, self.policy.active_deadline_seconds
        if launcher is None:
            return []
        if launcher.spec.get("suspend"):
            return self._resume(launcher, gang)
        if deadline is None or "activeDeadlineSeconds" in launcher.spec:
            return []
        if not (self.job.waits_for_workers and self.workers_ready):
            return []
        # The batch Job's clock has been running, but waiting for workers does not count.
        waited = self.now - (parts.seconds(launcher.status.start_time) or self.now)
        return self._patch_launcher(activeDeadlineSeconds=deadline + max(int(waited), 0))

    def _resume(self, launcher: BatchJob, gang: Gang | None) -> list[Write]:
        """Carry over what an admission system such as Kueue set while the job was suspended."""
        old, new = launcher.spec["template"], mpi_objects.launcher_template(self.job, gang)
        placement = ("nodeSelector", "tolerations", "schedulingGates")
        before, after = ({k: t["spec"][k] for k in placement if k in t["spec"]} for t in (old, new))
        metadata = {key: new["metadata"][key] for key in ("labels", "annotations")}
        template = {"metadata": metadata, "spec": difference(before, after)}
        writes = self._patch_launcher(suspend=False, template=template)
        if launcher.status.start_time:
            # The template of a batch Job can be changed only while it has no start time.
            unstarted = {"status": {"startTime": None}}
            writes.insert(0, Patch(kinds.BATCH_JOB, launcher.metadata, unstarted, "status"))
        return writes

    def _workers_to_clean(self, everything: bool) -> list[Pod]:
        return [pod for pod in self.pods.values() if everything or not pod.ended]

    def _release(self, workers: list[Pod]) -> list[Write]:
        writes = parts.remove(kinds.POD, workers)
        for kind in _GROUP_KINDS:
            writes += parts.remove(kind, self._owned(kind).values())
        return writes

    def _clean_up(self, status: Status) -> list[Write]:
        failure = status.condition("Failed") if status.holds("Failed") else None
        stopped = failure and failure.reason in (mpi_status.EVICTED, mpi_status.WORKER_ENDED)
        writes = self._patch_launcher(suspend=True) if stopped else []
        if self.policy.clean_pod_policy != "None" or stopped:
            writes += self._release(self._workers_to_clean(self.policy.clean_pod_policy == "All"))
        # Only now that the result is on record: a launcher that expired unseen would run again.
        if (ttl := self.policy.ttl_seconds_after_finished) is not None:
            writes += self._patch_launcher(ttlSecondsAfterFinished=ttl)
        return writes
