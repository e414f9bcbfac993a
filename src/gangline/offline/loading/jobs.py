"""The groups and pods that the job controllers would create, found by running their reconcilers."""

from typing import Any, NoReturn

import msgspec

from gangline.controllers import cache, catalog, cron_job, mpi_objects
from gangline.controllers.cache import ControllerCache, Settings, View
from gangline.controllers.jobflow import job_for
from gangline.controllers.writes import Confirm, Create, Note, Patch, singly
from gangline.formats import jobflow, kinds, mpijob, volcano_cron_job, volcano_job, wire
from gangline.formats.documents import Document, printable
from gangline.formats.mpijob import MPIJob
from gangline.formats.volcano_job import VolcanoJob
from gangline.model.api import Kind
from gangline.model.errors import InvalidError
from gangline.offline.loading import workloads
from gangline.offline.loading.admission import Admission
from gangline.offline.loading.identity import Key, changed, merged

_CONTROLLERS = {
    kinds.MPI_JOB: catalog.CONTROLLERS["mpijob"],
    kinds.VOLCANO_JOB: catalog.CONTROLLERS["job"],
}
_READ = {kind for each in _CONTROLLERS.values() for kind in each.watches} - {kinds.COMMAND}
_READ |= {kinds.JOB_FLOW, kinds.JOB_TEMPLATE}
_MAKERS = (kinds.VOLCANO_CRON_JOB, kinds.JOB_FLOW)  # of Volcano Jobs
# Creating a job takes two passes. One that is being restarted would take any number.
_PASSES = 3


def no_keys(_: str) -> NoReturn:
    raise AssertionError("a plan makes no Secret")


def expand_jobs(admission: Admission, now: float) -> None:
    """Add what each job lacks; nothing is deleted. Raises InvalidError for a new, invalid job."""
    if any(key[0] in _CONTROLLERS or key[0] in _MAKERS for key in admission.objects):
        expansion = _Expansion(admission, now)
        for key in [key for key in admission.objects if key[0] in _MAKERS]:
            expansion.make_jobs(key)
        for key in [key for key in admission.objects if key[0] in _CONTROLLERS]:
            expansion.expand(key)
        for launcher in workloads.missing(admission.objects):
            admission.create(launcher)


class _Expansion:
    """An expansion runs the job controllers on the input, and admits what they create."""

    def __init__(self, admission: Admission, now: float) -> None:
        self._admission, self._now = admission, now
        self._cache, self._settings = ControllerCache(), Settings(no_keys)
        self._pods = 0
        for (kind, _, _), document in admission.objects.items():
            self._see(kind, document)
        owners = ((pod.metadata, pod.metadata.controller) for pod in self._all(kinds.POD))
        # A dump of pods and MPIJobs may leave out the batch Jobs between them.
        self._launched = {(meta.namespace, owner.name) for meta, owner in owners if owner}

    def _all(self, kind: Kind) -> list[Any]:
        return list(self._cache.all(kind).values())

    def _see(self, kind: Kind, document: Document) -> None:
        if kind not in _READ:
            return
        body = document.body
        # Queues and admission are left to the scheduler, which can say why the pods must wait.
        if kind == kinds.VOLCANO_GROUP:
            body = body | {"status": {"phase": "Inqueue"}}
        elif kind == kinds.VOLCANO_JOB and not body.get("status"):
            body = body | {"status": {"state": {"phase": "Pending"}}}
        with document.blamed():
            meta, kept = cache.decode(kind, msgspec.json.encode(body), self._settings)
        self._cache.set(kind, meta.key, kept)

    def _note(self, job: Document, text: str) -> None:
        self._admission.notes[f"{job.title}: {printable(text)}"] = None

    def make_jobs(self, key: Key) -> None:
        """One that has a status is running on a cluster, whose controller has made its Jobs."""
        document = self._admission.objects[key]
        if document.stored or document.body.get("status"):
            return
        make = self._next_run if key[0] is kinds.VOLCANO_CRON_JOB else self._first_steps
        for creation in make(document):
            self._create(document, creation)

    def _next_run(self, document: Document) -> list[Create]:
        source = document.read(volcano_cron_job.CronJobObject)
        with document.blamed():
            cron = volcano_cron_job.read(source)
        if cron.spec.suspend or (at := cron.schedule.next_after(self._now, self._now)) is None:
            self._note(document, "it is suspended or never runs, and gets no pods")
            return []
        self._note(document, f"its run of {wire.timestamp(at)} is planned as if it began now")
        return [cron_job.job_for(cron, at)]

    def _first_steps(self, document: Document) -> list[Create]:
        source, creations = document.read(jobflow.FlowObject), []
        with document.blamed():
            flow = jobflow.read(source)
        for text in flow.warnings:
            self._note(document, text)
        if later := [step for step, targets in flow.steps.items() if targets]:
            self._note(document, f"steps that depend on others are left out: {', '.join(later)}")
        for step, targets in flow.steps.items():
            try:
                creation = job_for(flow, step, View(self._cache, self._settings))
            except InvalidError as error:
                self._note(document, f"step {step} would wait: {error}")
            else:
                creations += [] if targets else [creation]
        return creations

    def expand(self, key: Key) -> None:
        kind, namespace, name = key
        job, stored = self._admission.objects[key], self._cache.all(kind)[f"{namespace}/{name}"]
        if job.stored and not {"tasks", "mpiReplicaSpecs"} & job.body.get("spec", {}).keys():
            return  # a snapshot keeps only whether the job has ended
        if not job.body.get("status"):
            with job.blamed():
                self._check(job, stored)
        for _ in range(_PASSES):
            view = View(self._cache, self._settings)
            writes = _CONTROLLERS[kind].reconcilers[kind](stored, view, self._now).writes
            if any(isinstance(write, Confirm) for write in writes):
                self._note(job, "its status counts pods that are not in the input; none is added")
                return
            for write in singly(writes):
                if isinstance(write, Note) and write.warning:
                    # A plan does not know the names that the scheduler will serve.
                    if write.reason != mpi_objects.OTHER_SCHEDULER:
                        self._note(job, write.message)
                elif isinstance(write, Create):
                    self._create(job, write)
                elif isinstance(write, Patch) and write.kind != kind:
                    self._patch(write)

    def _check(self, job: Document, stored: MPIJob | VolcanoJob) -> None:
        if isinstance(stored, VolcanoJob):
            valid = volcano_job.read(stored)
            later = [task.name for task in valid.tasks.values() if task.spec.depends_on.name]
            for text in valid.warnings:
                self._note(job, text)
            if later:
                self._note(job, f"tasks that depend on others are left out: {', '.join(later)}")
        elif stored.managed_elsewhere:
            self._note(job, "it is managed by another controller, and gets no pods here")
        elif mpijob.read(stored).spec.run_policy.suspend:
            self._note(job, "it is suspended, and gets no pods")

    def _create(self, job: Document, write: Create) -> None:
        meta = write.body["metadata"]
        key = (write.kind, meta["namespace"], meta["name"])
        if key in self._admission.objects:
            self._note(job, f"{write.kind.name} {meta['name']} already exists, and not for it")
            return
        if write.kind == kinds.BATCH_JOB and key[1:] in self._launched:
            return
        self._pods += write.kind == kinds.POD
        if self._pods > workloads.MAX_PODS:
            raise job.error("spec", f"jobs expand to more than {workloads.MAX_PODS:,} pods")
        place = f"{job.place} ({job.title})".lstrip()
        self._see(write.kind, self._admission.create(Document(job.source, place, write.body))[-1])

    def _patch(self, write: Patch) -> None:
        key = (write.kind, write.target.namespace, write.target.name)
        document = self._admission.objects[key]
        document = changed(document, **merged(document.body, write.body))
        self._admission.objects[key] = document
        self._see(write.kind, document)
