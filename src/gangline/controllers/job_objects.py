"""The group, pods and volume claims that a Volcano Job is made of."""

import hashlib
from collections.abc import Sequence

import msgspec

from gangline.controllers import job_plugins, parts
from gangline.controllers.cache import View
from gangline.controllers.writes import Create
from gangline.formats import keys, kinds
from gangline.formats.volcano_job import Job, Status, Task, Topology, Volume
from gangline.model.api import Json

VERSION = "volcano.sh/job-version"
RETRY_COUNT = "volcano.sh/job-retry-count"
_PARTITION = "volcano.sh/partition-id"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def claim_name(job: Job, volume: Volume) -> str:
    """Derived, not random, so that a pass cut short cannot leave a second claim behind."""
    digest = hashlib.sha256(f"{job.meta.uid}{volume.mount_path}".encode()).hexdigest()
    return volume.volume_claim_name or f"{job.meta.name}-pvc-{digest[:12]}"


def claim(job: Job, volume: Volume) -> Create:
    body = parts.child(kinds.VOLUME_CLAIM, claim_name(job, volume), kinds.VOLCANO_JOB, job.meta)
    return Create(kinds.VOLUME_CLAIM, body | {"spec": volume.volume_claim})


def _topology(topology: Topology | None) -> Json | None:
    return parts.present(**msgspec.to_builtins(topology)) if topology else None


def group(job: Job, name: str, released: Sequence[Task], view: View) -> Json:
    """A task that still waits for another has no pods, so the gang must not wait for them.

    It does count in minResources, so that a job is admitted only if all of it can run.
    """
    minimum = job.minimum
    if len(released) < len(job.tasks):
        minimum = max(min(minimum, sum(task.minimum for task in released)), 1)
    sub_groups = [
        parts.present(
            name=task.name,
            subGroupSize=partitions.partition_size,
            minSubGroups=partitions.min_partitions,
            labelSelector={"matchLabels": {keys.TASK: task.name}},
            matchLabelKeys=[_PARTITION],
            networkTopology=_topology(partitions.network_topology),
        )
        for task in released
        if (partitions := task.spec.partition_policy)
    ]
    resources = parts.gang_resources(list(job.tasks.values()), job.minimum, parts.quota_usage, view)
    spec = {
        "minMember": minimum or None,
        "minTaskMember": {task.name: task.minimum for task in released},
        "minResources": resources or None,
        "queue": job.queue,
        "priorityClassName": job.spec.priority_class_name or None,
        "networkTopology": _topology(job.spec.network_topology),
        "subGroupPolicy": sub_groups or None,
    }
    # That annotation repeats the whole spec, along with any SSH key given in it.
    annotations = {
        key: text
        for key, text in job.meta.annotations.items()
        if key not in (_LAST_APPLIED, keys.STARTED, keys.DEFAULTED)
    }
    metadata = {"labels": job.meta.labels, "annotations": annotations}
    body = parts.child(kinds.VOLCANO_GROUP, name, kinds.VOLCANO_JOB, job.meta, **metadata)
    return body | {"spec": spec}


def pod(job: Job, task: Task, index: int, group_name: str, status: Status, view: View) -> Create:
    identity = {
        "volcano.sh/job-name": job.meta.name,
        keys.TASK: task.name,
        "volcano.sh/task-index": str(index),
        "volcano.sh/queue-name": job.queue,
    }
    labels, annotations = parts.passed_down(job.meta.annotations)
    labels |= parts.passed_down(job.meta.labels)[0]
    labels |= identity | {"volcano.sh/job-namespace": job.meta.namespace}
    annotations |= identity | {
        keys.GROUP_NAME: group_name,
        VERSION: str(status.version),
        RETRY_COUNT: str(status.retry_count),
        "volcano.sh/template-uid": f"{job.meta.name}-{task.name}",
    }
    if partitions := task.spec.partition_policy:
        labels[_PARTITION] = str(index // partitions.partition_size)
    if task.spec.topology_policy:
        annotations[keys.NUMA_POLICY] = task.spec.topology_policy

    template = parts.draft(task, labels, annotations)
    spec = template["spec"]
    scheduler = task.pod.scheduler_name or job.spec.scheduler_name
    spec["schedulerName"] = scheduler or view.settings.scheduler_names[0]
    if priority_class := task.pod.priority_class_name or job.spec.priority_class_name:
        spec["priorityClassName"] = priority_class
    if spec.get("hostNetwork") and not spec.get("dnsPolicy"):
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"
    _mount_volumes(job, spec)
    job_plugins.apply(
        job_plugins.Draft(job, task, index, template["metadata"]["annotations"], spec)
    )
    name = job_plugins.pod_name(job, task, index)
    return parts.create_pod(name, template, kinds.VOLCANO_JOB, job.meta)


def _mount_volumes(job: Job, spec: Json) -> None:
    names: dict[str, str] = {}
    for volume in job.spec.volumes:
        claimed = claim_name(job, volume)
        # The kubelet cannot mount one claim through two volumes of a pod.
        if claimed not in names:
            names[claimed] = f"job-volume-{len(names)}"
            source = {"persistentVolumeClaim": {"claimName": claimed}}
            parts.append([spec], "volumes", {"name": names[claimed], **source})
        mount = {"name": names[claimed], "mountPath": volume.mount_path}
        parts.append(spec["containers"], "volumeMounts", mount)
