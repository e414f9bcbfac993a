"""The defaults that Volcano's webhook writes into a spec, on which its controller and tools rely.

The controllers and our own webhook both write them. Each `for_` function returns a merge patch,
which is empty if nothing is missing.
"""

import json
from collections.abc import Sequence

from gangline.controllers.writes import difference
from gangline.formats import keys, volcano_job
from gangline.formats.volcano_job import Job, Task, VolcanoJob
from gangline.model.api import Json


def job_spec(stored: VolcanoJob, job: Job, scheduler_name: str) -> Json:
    spec = stored.spec | {
        "queue": job.queue,
        "schedulerName": job.spec.scheduler_name or scheduler_name,
        "maxRetry": job.max_retry,
        "tasks": list(map(_task, stored.spec["tasks"], job.tasks.values())),
    }
    if job.minimum or "minAvailable" in spec:
        spec["minAvailable"] = job.minimum
    if job.plugins:
        spec["plugins"] = {name: [] for name in job.plugins} | stored.spec["plugins"]
    return spec


def for_job(stored: VolcanoJob, job: Job, scheduler_name: str, claims: Sequence[str] = ()) -> Json:
    """`claims` names each volume's claim. Volcano would give a nameless volume a new, empty one."""
    spec = job_spec(stored, job, scheduler_name)
    if claims:
        named = zip(spec["volumes"], claims, strict=True)
        spec["volumes"] = [volume | {"volumeClaimName": name} for volume, name in named]
    if spec == stored.spec:
        return {}
    derived = {} if job.spec.min_available else {volcano_job.WHOLE_JOB: job.minimum}
    derived |= {t.name: t.minimum for t in job.tasks.values() if t.spec.min_available is None}
    patch: Json = {"spec": difference(stored.spec, spec)}
    if derived:
        marks = json.dumps(volcano_job.stored_minimums(stored.metadata) | derived)
        patch["metadata"] = {"annotations": {keys.DEFAULTED: marks}}
    return patch


def _task(stated: Json, task: Task) -> Json:
    filled = stated | {"name": task.name, "minAvailable": task.minimum, "maxRetry": task.max_retry}
    pod = stated["template"]["spec"]
    if pod.get("hostNetwork") and not pod.get("dnsPolicy"):
        pod = pod | {"dnsPolicy": "ClusterFirstWithHostNet"}
        filled["template"] = stated["template"] | {"spec": pod}
    return filled


def for_queue(reclaimable: bool | None, weight: int) -> Json:
    spec: Json = {"reclaimable": True} if reclaimable is None else {}
    spec |= {} if weight else {"weight": 1}
    return {"spec": spec} if spec else {}
