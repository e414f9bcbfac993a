"""What operators make for the kinds that stand in front of another, such as a TrainJob's JobSet."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial, reduce
from itertools import islice
from typing import Any

from gangline.formats import kinds
from gangline.formats.documents import Document, printable
from gangline.formats.wire import Meta, Object, Wire
from gangline.formats.workloads.jobset import JobSetObject
from gangline.formats.workloads.reading import Count
from gangline.model.api import Json, Kind
from gangline.offline.loading.admission import Admission
from gangline.offline.loading.identity import changed, child, from_template, owned_by

_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_MOST_STEPS, _DEEPEST = 10_000, 20

Expander = Callable[[Admission, Document], Iterator[Document]]


class _Suspendable(Wire):
    suspend: bool = False


class _Front(Object):
    spec: _Suspendable = _Suspendable()


def expand(admission: Admission) -> None:
    """One that is from a snapshot, or owns anything in the input, has been expanded already."""
    objects = admission.objects
    fronts = [(key, d) for key, d in objects.items() if key[0] in _EXPANDERS and not d.stored]
    metas = (document.read(Object).metadata for document in objects.values() if fronts)
    owners = {(m.controller.kind, m.namespace, m.controller.name) for m in metas if m.controller}
    for (kind, namespace, name), document in fronts:
        if (kind.name, namespace, name) in owners:
            continue
        if document.read(_Front).spec.suspend:
            admission.note(document, "it is suspended, and gets no pods")
            continue
        for made in list(_EXPANDERS[kind](admission, document)):
            admission.create(made)


def _owned(parent: Document, owner: Kind, kind: Kind, meta: Json, spec: Json) -> Document:
    own = parent.body["metadata"]
    # A generated name cannot replace an object that the input has.
    meta = meta | owned_by(owner, own["name"], own["uid"])
    return child(parent, kind, meta, spec)


class _RuntimeRef(Wire):
    name: str
    kind: str = kinds.CLUSTER_TRAINING_RUNTIME.name


class _Trainer(Wire):
    num_nodes: Count | None = None
    resources_per_node: Json = {}


class _JobSetTemplate(JobSetObject):
    metadata: Meta = Meta()


class _RuntimePatch(Wire):
    training_runtime_spec: Json = {}


class _Target(Wire):
    name: str


class _Override(Wire):
    target_jobs: tuple[_Target, ...] = ()
    metadata: Json = {}
    spec: Json = {}


class _TrainSpec(Wire):
    runtime_ref: _RuntimeRef
    trainer: _Trainer = _Trainer()
    runtime_patches: tuple[_RuntimePatch, ...] = ()
    pod_template_overrides: tuple[_Override, ...] = ()  # before Trainer 2.2


class _TrainJob(Object):
    spec: _TrainSpec


class _Mpi(Wire):
    run_launcher_as_node: bool = False


class _MlPolicy(Wire):
    num_nodes: Count = 1
    mpi: _Mpi | None = None


class _RuntimeSpec(Wire):
    template: _JobSetTemplate
    ml_policy: _MlPolicy = _MlPolicy()


class _Runtime(Wire):
    spec: _RuntimeSpec


def _train_job(admission: Admission, document: Document) -> Iterator[Document]:
    job = document.read(_TrainJob)
    ref, trainer = job.spec.runtime_ref, job.spec.trainer
    key = (kinds.CLUSTER_TRAINING_RUNTIME, "", ref.name)
    if ref.kind == kinds.TRAINING_RUNTIME.name:
        key = (kinds.TRAINING_RUNTIME, job.metadata.namespace, ref.name)
    if not (runtime := admission.objects.get(key)):
        admission.note(
            document, f"{key[0].name} {printable(ref.name)} is not in the input: no pods"
        )
        return
    policy = runtime.read(_Runtime).spec.ml_policy
    patched = reduce(_patched, _patches(job.spec), runtime.body["spec"])
    changed(document, spec=patched).read(_Runtime)  # a patch may have made it malformed
    template = deepcopy(patched["template"])
    nodes = policy.num_nodes if trainer.num_nodes is None else trainer.num_nodes
    launcher_works = bool(policy.mpi and policy.mpi.run_launcher_as_node)
    for each in template.get("spec", {}).get("replicatedJobs", ()):
        made = each.setdefault("template", {})
        spec, step = made.setdefault("spec", {}), made.get("metadata", {}).get("labels", {})
        trains = each.get("name") == "node" if policy.mpi else step.get(_STEP) == "trainer"
        if trains:
            spec["parallelism"] = spec["completions"] = max(nodes - launcher_works, 1)
        if trainer.resources_per_node and (trains or (launcher_works and _STEP in step)):
            for container in spec.get("template", {}).get("spec", {}).get("containers", ()):
                if container.get("name") == "node":
                    container["resources"] = trainer.resources_per_node
    meta = _named(admission, document, kinds.JOBSET, template)
    yield _owned(document, kinds.TRAIN_JOB, kinds.JOBSET, meta, template.get("spec", {}))


def _patches(spec: _TrainSpec) -> Iterator[Json]:
    for each in spec.pod_template_overrides:
        made = {"spec": {"template": {"metadata": each.metadata, "spec": each.spec}}}
        jobs = [{"name": target.name, "template": made} for target in each.target_jobs]
        yield {"template": {"spec": {"replicatedJobs": jobs}}}
    yield from (each.training_runtime_spec for each in spec.runtime_patches)


def _patched(old: Any, patch: Any) -> Any:
    """As in a strategic merge patch, the items of a list are merged if they have names."""
    if isinstance(old, dict) and isinstance(patch, dict):
        return old | {k: _patched(old.get(k), v) for k, v in patch.items() if v is not None}
    if isinstance(old, list) and isinstance(patch, list):
        items = [*old, *patch]
        if all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in items):
            by_name: Json = {}
            for each in items:
                by_name[each["name"]] = _patched(by_name.get(each["name"]), each)
            return list(by_name.values())
    return patch


def _named(admission: Admission, parent: Document, kind: Kind, template: Json) -> Json:
    """The child has its parent's name, unless an object of the input has taken that."""
    own = parent.body["metadata"]
    meta = from_template(template, own["name"], {})
    if (kind, own["namespace"], own["name"]) in admission.objects:
        meta["generateName"] = meta.pop("name") + "-"
    return meta


class _RaySpec(Wire):
    ray_cluster_spec: Json = {}
    ray_cluster_config: Json = {}
    cluster_selector: dict[str, str] = {}


class _Ray(Wire):
    spec: _RaySpec = _RaySpec()


def _ray(kind: Kind, admission: Admission, document: Document) -> Iterator[Document]:
    spec = document.read(_Ray).spec
    cluster = spec.ray_cluster_spec or spec.ray_cluster_config
    if spec.cluster_selector or not cluster:
        admission.note(document, "it makes no cluster of its own, and gets no pods")
    else:
        meta = _named(admission, document, kinds.RAY_CLUSTER, {})
        yield _owned(document, kind, kinds.RAY_CLUSTER, meta, cluster)


class _Task(Wire):
    name: str = ""
    template: str = ""
    dependencies: tuple[str, ...] = ()
    depends: str = ""
    with_items: tuple[Any, ...] = (None,)
    inline: "_StepTemplate | None" = None


class _Dag(Wire):
    tasks: tuple[_Task, ...] = ()


class _ContainerSet(Wire):
    containers: tuple[Json, ...] = ()


class _Placement(Wire):
    pod_spec_patch: str = ""
    scheduler_name: str = ""
    node_selector: dict[str, str] = {}
    tolerations: tuple[Json, ...] = ()
    affinity: Json = {}


class _StepTemplate(_Placement):
    name: str = ""
    metadata: Meta = Meta()
    priority_class_name: str = ""
    container: Json | None = None
    script: Json | None = None
    container_set: _ContainerSet = _ContainerSet()
    sidecars: tuple[Json, ...] = ()
    steps: tuple[tuple[_Task, ...], ...] = ()
    dag: _Dag = _Dag()


class _WorkflowSpec(_Placement):
    entrypoint: str = ""
    templates: tuple[_StepTemplate, ...] = ()
    pod_priority_class_name: str = ""
    pod_metadata: Meta = Meta()


class _Workflow(Object):
    spec: _WorkflowSpec = _WorkflowSpec()


def _workflow(admission: Admission, document: Document) -> Iterator[Document]:
    """Only the steps that start at once have pods."""
    workflow = document.read(_Workflow)
    spec, templates = workflow.spec, {each.name: each for each in workflow.spec.templates}

    def first_steps(template: _StepTemplate | None, depth: int) -> Iterator[_StepTemplate | None]:
        tasks = [*template.steps[:1], template.dag.tasks] if template and depth < _DEEPEST else []
        first = [t for some in tasks for t in some if not (t.dependencies or t.depends)]
        for task in first:
            for _ in task.with_items or (None,):
                yield from first_steps(task.inline or templates.get(task.template), depth + 1)
        if not first:
            yield template

    admission.note(document, "only its first steps that run a container get pods")
    for i, step in enumerate(islice(first_steps(templates.get(spec.entrypoint), 0), _MOST_STEPS)):
        own = (step.container, step.script, *step.container_set.containers) if step else ()
        if step and any(own):
            if step.pod_spec_patch or spec.pod_spec_patch:
                admission.note(document, "podSpecPatch is not applied, so its pods may need more")
            pod = {
                "containers": [
                    {"name": f"c{n}", "resources": container.get("resources", {})}
                    for n, container in enumerate(filter(None, (*own, *step.sidecars)))
                ],
                "schedulerName": step.scheduler_name or spec.scheduler_name,
                "priorityClassName": step.priority_class_name or spec.pod_priority_class_name,
                "nodeSelector": step.node_selector or spec.node_selector,
                "tolerations": list(step.tolerations or spec.tolerations),
                "affinity": step.affinity or spec.affinity,
            }
            meta = {
                "name": f"{workflow.metadata.name}-{step.name or 'step'}-{i}",
                "labels": spec.pod_metadata.labels | step.metadata.labels,
                "annotations": spec.pod_metadata.annotations | step.metadata.annotations,
            }
            pod = {name: value for name, value in pod.items() if value}
            yield _owned(document, kinds.WORKFLOW, kinds.POD, meta, pod)


def _cron_job(admission: Admission, document: Document) -> Iterator[Document]:
    admission.note(document, "it gets no pods until its time comes")
    yield from ()


_EXPANDERS: dict[Kind, Expander] = {
    kinds.TRAIN_JOB: _train_job,
    kinds.RAY_JOB: partial(_ray, kinds.RAY_JOB),
    kinds.RAY_SERVICE: partial(_ray, kinds.RAY_SERVICE),
    kinds.WORKFLOW: _workflow,
    kinds.CRON_JOB: _cron_job,
}
