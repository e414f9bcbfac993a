"""What the admission webhook refuses and edits. The rules are those of the controllers."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from gangline.controllers import defaults, mpi_objects, queue_rules
from gangline.controllers.cache import ControllerCache, Settings, View
from gangline.controllers.queue import check_accepts_jobs
from gangline.controllers.routing import Routing
from gangline.formats import (
    controlled,
    jobflow,
    keys,
    kinds,
    mpijob,
    pool_quotas,
    unhonoured,
    volcano,
    volcano_cron_job,
    volcano_job,
    wire,
)
from gangline.formats.hami.edits import with_counts
from gangline.formats.hami.pods import PodCards
from gangline.formats.hami.vendors import Vendors
from gangline.formats.pod_wire import PodObject
from gangline.formats.templates import Role, convert, require
from gangline.model.api import Json, Kind
from gangline.model.cards import CardAsk
from gangline.model.errors import InvalidError
from gangline.model.policy import queue_for

_CHANGEABLE = "only minAvailable, priorityClassName, and a task's replicas and minAvailable can"


class Change(Struct, frozen=True):
    """A creation has no `old`, and a deletion no `new`."""

    kind: Kind
    new: Json | None
    old: Json | None = None

    @property
    def needs_queues(self) -> bool:
        return self.kind in (kinds.VOLCANO_JOB, kinds.VOLCANO_GROUP, kinds.QUEUE)


class _Known(Struct, frozen=True):
    """These are the other objects that a check may read."""

    queues: list[Json]
    namespace: Json | None


class Admission:
    """The webhook asks this class whether to refuse or edit each object."""

    def __init__(self, settings: Settings, vendors: Vendors) -> None:
        self._settings, self._vendors = settings, vendors
        self.routing = Routing(settings.scheduler_names, vendors)
        self._cards = PodCards(vendors)
        self._checks: dict[Kind, Callable[[Json, Json | None, _Known], list[str]]] = {
            kinds.VOLCANO_JOB: self._job,
            kinds.MPI_JOB: self._mpijob,
            kinds.VOLCANO_GROUP: self._group,
            kinds.QUEUE: self._queue,
            kinds.VOLCANO_CRON_JOB: _cron_job,
            kinds.JOB_FLOW: _job_flow,
            kinds.JOB_TEMPLATE: _job_template,
            kinds.HYPERNODE: _hypernode,
            kinds.POD: self._pod,
        }
        self.kinds = tuple(self._checks)

    def check(self, change: Change, queues: list[Json], namespace: Json | None = None) -> list[str]:
        """Returns warnings. Raises InvalidError. `namespace` is that of the changed object."""
        new, old = change.new, change.old
        if new is None:
            if change.kind == kinds.QUEUE and old:
                queue_rules.check_delete(old["metadata"]["name"], queues)
            return []
        # However bad an object is, its labels and finalizers must stay editable.
        if old and _terms(change.kind, old) == _terms(change.kind, new):
            return []
        warnings = self._checks[change.kind](new, old, _Known(queues, namespace))
        if change.kind == kinds.POD and not self._is_ours(new):
            return warnings
        return warnings + unhonoured.warnings(new)

    def defaults(self, kind: Kind, new: Json, namespace: Json | None = None) -> list[Json]:
        """This returns a JSON patch for a new object. An invalid one is left to `check`."""
        patch: Json = {}
        with suppress(InvalidError):
            patch = self._missing(kind, new, namespace)
        return list(_operations(new, patch, ""))

    def _missing(self, kind: Kind, new: Json, namespace: Json | None) -> Json:
        if kind == kinds.QUEUE:
            spec = convert(new, controlled.Queue, "").spec
            rooted = unhonoured.rooted(_annotations(new))
            patch = defaults.for_queue(spec.reclaimable, spec.weight)
            return patch | {"metadata": {"annotations": rooted}} if rooted else patch
        if kind == kinds.POD:
            return self._queue_gate(new)
        if kind == kinds.VOLCANO_GROUP and namespace:
            stated = convert(new, controlled.Group, "").queue
            home = convert(namespace, wire.Object, "").metadata.annotations.get(keys.QUEUE_NAME, "")
            queue = queue_for(stated, home)
            return {"spec": {"queue": queue}} if queue != stated else {}
        if kind == kinds.VOLCANO_JOB:
            # A name is generated only after this webhook.
            named = new | {"metadata": {"name": "job"} | new["metadata"]}
            stored = convert(named, volcano_job.VolcanoJob, "")
            job = volcano_job.read(stored)
            return defaults.for_job(stored, job, self._settings.scheduler_names[0])
        return {}

    def _queue_gate(self, pod: Json) -> Json:
        spec, gate = pod["spec"], {"name": keys.QUEUE_GATE}
        gates = spec.get("schedulingGates") or []
        wanted = _annotations(pod).get(keys.QUEUE_GATE) == "true" and self._is_ours(pod)
        # The API server refuses a gate on a pod that has a node.
        if not wanted or gate in gates or spec.get("nodeName"):
            return {}
        return {"spec": {"schedulingGates": [*gates, gate]}}

    def _is_ours(self, pod: Json) -> bool:
        return pod["spec"].get("schedulerName") in self._settings.scheduler_names

    def _filled(self, manifest: Json) -> volcano_job.Job:
        stored = convert(manifest, volcano_job.VolcanoJob, "")
        spec = defaults.job_spec(
            stored, volcano_job.read(stored), self._settings.scheduler_names[0]
        )
        return volcano_job.read(msgspec.structs.replace(stored, spec=spec))

    def _job(self, new: Json, old: Json | None, known: _Known) -> list[str]:
        job = self._filled(new)
        if old and _is_accepted(old):
            _check_unchanged(_fixed(self._filled(old)), _fixed(job))
        else:
            self._check_queue(job.queue, job.meta.namespace, known)
        warnings = list(job.warnings)
        for i, task in enumerate(job.tasks.values()):
            scheduler = task.pod.scheduler_name or job.spec.scheduler_name
            warnings += self._check_template(f"spec.tasks[{i}]", task, scheduler)
        return warnings

    def _mpijob(self, new: Json, *_: object) -> list[str]:
        source = convert(new, mpijob.MPIJob, "")
        if not self._settings.manages(source):
            return []
        job = mpijob.read(source)
        gang = mpi_objects.new_gang(job, self._settings)
        warnings = list(mpi_objects.warnings(job, gang).values())
        for role in job.roles:
            own = role.pod.scheduler_name or "default-scheduler"
            field = f"spec.mpiReplicaSpecs.{role.name}"
            warnings += self._check_template(field, role, gang.scheduler_name if gang else own)
        return warnings

    def _group(self, new: Json, old: Json | None, known: _Known) -> list[str]:
        group = volcano.read_group(convert(new, volcano.GroupObject, ""))
        if not old or group.queue != old.get("spec", {}).get("queue", ""):
            self._check_queue(group.queue, group.key.partition("/")[0], known)
        return []

    def _queue(self, new: Json, old: Json | None, known: _Known) -> list[str]:
        before, after = _annotations(old) if old else {}, _annotations(new)
        if any(before.get(key) != after.get(key) for key in keys.DRF_HIERARCHY):
            others = {queue["metadata"]["name"]: _annotations(queue) for queue in known.queues}
            others.pop(new["metadata"].get("name"), None)
            unhonoured.check_hierarchy(after, others)
        queue_rules.check_change(new, known.queues)
        return []

    def _pod(self, new: Json, *_: object) -> list[str]:
        spec = new["spec"]
        if self._is_ours(new):
            unhonoured.check_job_budget(_annotations(new))
            ask = self._ask(new)
            placed = ask and not ask.plain and spec.get("nodeName")
            require(not placed, "spec.nodeName", "skips the scheduler, which must choose a share")
        return []

    def _check_template(self, field: str, role: Role, scheduler: str) -> list[str]:
        if scheduler not in ("", *self._settings.scheduler_names):
            return []
        try:
            pod, warning = with_counts(self._vendors, {"metadata": {}} | role.template)
            self._ask(pod)
        except InvalidError as error:
            raise InvalidError("", f"{field}.template.{error}") from None
        return [f"{field}.template.{warning}"] if warning else []

    def _ask(self, pod: Json) -> CardAsk | None:
        asked = self._cards.asked(convert(pod, PodObject, ""))
        if asked.refusal:
            raise InvalidError("", asked.refusal.message)
        return asked.cards

    def _check_queue(self, name: str, namespace: str, known: _Known) -> None:
        cache = ControllerCache()
        if known.namespace:
            cache.set(kinds.NAMESPACE, namespace, convert(known.namespace, wire.Object, ""))
        for manifest in known.queues:
            queue = convert(manifest, controlled.Queue, "")
            cache.set(kinds.QUEUE, queue.metadata.key, queue)
        check_accepts_jobs(name, namespace, View(cache, self._settings))


def _annotations(manifest: Json) -> Json:
    return manifest.get("metadata", {}).get("annotations") or {}


def _terms(kind: Kind, manifest: Json) -> object:
    """Some of a queue's terms are in annotations."""
    checked = (*pool_quotas.ANNOTATIONS, *keys.DRF_HIERARCHY) if kind == kinds.QUEUE else ()
    return manifest.get("spec"), [_annotations(manifest).get(key) for key in checked]


def _cron_job(new: Json, *_: object) -> list[str]:
    volcano_cron_job.read(convert(new, volcano_cron_job.CronJobObject, ""))
    return []


def _job_flow(new: Json, *_: object) -> list[str]:
    return jobflow.read(convert(new, jobflow.FlowObject, "")).warnings


def _job_template(new: Json, *_: object) -> list[str]:
    volcano_job.check_template("flow", new.get("spec") or {}, "")
    return []


def _hypernode(new: Json, *_: object) -> list[str]:
    """Its members need not exist yet, so a tree can be applied in any order."""
    source = convert(new, volcano.HyperNodeObject, "")
    require(source.spec.members, "spec.members", "needs at least one member")
    hypernode = volcano.read_hypernode(source)
    require(not hypernode.problem, "", hypernode.problem)
    require(hypernode.key not in hypernode.children, "spec.members", "cannot include itself")
    return []


def _operations(old: Json, patch: Json, path: str) -> Iterator[Json]:
    """This turns a merge patch that removes nothing into a JSON patch."""
    for key, value in patch.items():
        at = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            yield from _operations(old[key], value, at)
        else:
            yield {"op": "add", "path": at, "value": value}


def _is_accepted(manifest: Json) -> bool:
    """Any edit may put right a job that the controller turns away."""
    with suppress(InvalidError):
        source = convert(manifest, volcano_job.VolcanoJob, "")
        volcano_job.read(source)
        return source.status.state.reason != volcano_job.REFUSED
    return False


def _fixed(job: volcano_job.Job) -> Json:
    """What an update may not change, by field. A manifest without the defaults still applies."""
    fields = _fields(job.spec, "spec", "minAvailable", "priorityClassName", "tasks") | {
        "spec.plugins": job.plugins,
        "spec.tasks": list(job.tasks),
        "spec.volumes": [
            (v.mount_path, v.volume_claim or v.volume_claim_name) for v in job.spec.volumes
        ],
    }
    for i, task in enumerate(job.tasks.values()):
        at = f"spec.tasks[{i}]"
        fields |= _fields(task.spec, at, "name", "replicas", "minAvailable")
        fields[f"{at}.template"] = _canonical(task.template)
    return fields


def _canonical(value: object) -> object:
    """Volcano's webhook also respelled quantities, and added empty fields."""
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _canonical(item) for key, item in value.items()}
    for side in ("requests", "limits"):
        if isinstance(amounts := value.get(side), dict):
            fields[side] = wire.resources(amounts, side)
    return {key: item for key, item in fields.items() if item not in (None, {}, [])}


def _fields(struct: Struct, prefix: str, *but: str) -> Json:
    return {
        f"{prefix}.{field.encode_name}": getattr(struct, field.name)
        for field in msgspec.structs.fields(struct)
        if field.encode_name not in but
    }


def _check_unchanged(before: Json, after: Json) -> None:
    for field, value in before.items():
        require(after.get(field) == value, field, f"cannot be changed; {_CHANGEABLE}")
