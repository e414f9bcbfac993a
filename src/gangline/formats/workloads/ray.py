"""RayCluster, which also stands behind every RayJob and RayService."""

from msgspec.structs import replace

from gangline.formats import kinds
from gangline.formats.wire import Object, Wire
from gangline.formats.workloads.reading import BriefTemplate, Count, Reading, Template, key_suffix
from gangline.model.workloads import Role, Workload


class _Head(Wire):
    template: BriefTemplate = BriefTemplate()


class _Workers(Wire):
    group_name: str = ""
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1
    num_of_hosts: Count = 1
    suspend: bool = False
    template: BriefTemplate = BriefTemplate()


class _Spec(Wire):
    head_group_spec: _Head = _Head()
    worker_group_specs: tuple[_Workers, ...] = ()
    enable_in_tree_autoscaling: bool = False
    suspend: bool = False


class ClusterObject(Object):
    spec: _Spec = _Spec()


class _JobSpec(Wire):
    submission_mode: str = ""
    backoff_limit: int = 0
    submitter_pod_template: Template | None = None


class _JobStatus(Wire):
    ray_cluster_name: str = ""


class JobObject(Object):
    spec: _JobSpec = _JobSpec()
    status: _JobStatus = _JobStatus()


def read_job(source: JobObject, reading: Reading) -> Workload:
    """The submitter is created once the cluster runs, which is of no use if it then cannot."""
    meta, template = source.metadata, source.spec.submitter_pod_template
    if template is None or source.spec.submission_mode not in ("", "K8sJobMode"):
        return reading.workload(meta)
    path, cluster = ("spec", "submitterPodTemplate"), kinds.RAY_CLUSTER
    shape = reading.shape(meta, template, path)
    guest = reading.role("ray.io/submitter", 1, template, path, shape=shape, dispensable=True)
    host = f"{meta.namespace}/{source.status.ray_cluster_name}"
    return reading.workload(
        meta, guest=guest, host=host + key_suffix(cluster.api_version, cluster.name)
    )


def eviction_remedy(source: JobObject) -> str:
    return "" if source.spec.backoff_limit else "raise spec.backoffLimit: each eviction spends one"


def read(source: ClusterObject, reading: Reading) -> Workload:
    spec = source.spec
    path = ("spec", "headGroupSpec", "template")
    head = reading.role("headgroup", 1, spec.head_group_spec.template, path)
    workers = (
        _workers(group, i, spec.enable_in_tree_autoscaling, reading)
        for i, group in enumerate(spec.worker_group_specs)
    )
    return reading.workload(source.metadata, (head, *workers), idle=spec.suspend)


def _workers(group: _Workers, i: int, autoscaled: bool, reading: Reading) -> Role:
    hosts, path = group.num_of_hosts, ("spec", "workerGroupSpecs", i, "template")
    wanted = min(max(group.replicas, group.min_replicas), group.max_replicas) * (not group.suspend)
    needed = min(group.min_replicas, wanted) if autoscaled else wanted
    role = reading.role(group.group_name, wanted * hosts, group.template, path)
    role = replace(role, minimum=needed * hosts, per_replica=hosts or 1)
    if hosts > 1 and not role.wishes.segment_size:  # a replica's hosts are of use only together
        role = replace(role, wishes=replace(role.wishes, segment_size=hosts))
    return role
