"""A Volcano Job or an MPIJob as one kind of row, for `gangline job`."""

from collections.abc import Iterator

from gangline.cli.vcctl import table
from gangline.formats import keys, kinds
from gangline.formats.documents import printable
from gangline.model.api import Json

# The first of these conditions that holds stands for an MPIJob's phase.
_MPI_PHASES = ("Succeeded", "Failed", "Invalid", "Suspended", "Restarting", "Running")
_HEADLINES = (
    *("name", "namespace", "jobType", "creation", "queue", "scheduler"),
    *("phase", "message", "min", "retryCount"),
)


def summary(job: Json) -> Json:
    """Reads plain JSON, which the CRD has typed, so that an invalid job is listed too."""
    meta = job["metadata"]
    particular = _mpi if job["kind"] == kinds.MPI_JOB.name else _volcano
    row = particular(meta, job.get("spec", {}), job.get("status", {}))
    return {
        "name": meta["name"],
        "namespace": meta["namespace"],
        "creation": meta["creationTimestamp"],
        "replicas": sum(task["replicas"] for task in row["tasks"]),
    } | row


def _task(name: str, spec: Json, default: int = 0) -> Json:
    containers = spec.get("template", {}).get("spec")
    containers = containers.get("containers") if isinstance(containers, dict) else None
    images = [str(c.get("image", "")) for c in containers or () if isinstance(c, dict)]
    return {"task": name, "replicas": spec.get("replicas", default), "images": ",".join(images)}


def _volcano(meta: Json, spec: Json, status: Json) -> Json:
    state, tasks = status.get("state", {}), spec.get("tasks", ())
    minimum = sum(task.get("minAvailable", task.get("replicas", 0)) for task in tasks)
    counts = ("pending", "running", "succeeded", "failed", "unknown", "retryCount")
    return {
        "jobType": meta.get("labels", {}).get("volcano.sh/job-type", "Batch"),
        "queue": spec.get("queue") or "default",
        "scheduler": spec.get("schedulerName", ""),
        "phase": state.get("phase") or "Pending",
        "message": state.get("message", ""),
        "min": spec.get("minAvailable") or status.get("minAvailable") or minimum,
        "tasks": [_task(t.get("name") or f"default{i}", t) for i, t in enumerate(tasks)],
    } | {name: status.get(name, 0) for name in counts}


def _mpi(meta: Json, spec: Json, status: Json) -> Json:
    roles = spec.get("mpiReplicaSpecs", {})
    tasks = [_task(name, role, int(name == "Launcher")) for name, role in roles.items()]
    policy = spec.get("runPolicy", {}).get("schedulingPolicy", {})
    held = {c["type"]: c for c in status.get("conditions", ()) if c["status"] == "True"}
    phase = next((name for name in _MPI_PHASES if name in held), "Pending")
    replicas, pods = sum(task["replicas"] for task in tasks), status.get("replicaStatuses", {})
    running, succeeded, failed = (
        sum(role.get(name, 0) for role in pods.values())
        for name in ("active", "succeeded", "failed")
    )
    wanted = replicas if phase in ("Pending", "Restarting", "Running") else 0
    launcher = roles.get("Launcher", {}).get("template", {}).get("spec")
    return {
        "jobType": "MPI",
        "queue": policy.get("queue") or meta.get("annotations", {}).get(keys.QUEUE_NAME, "default"),
        "scheduler": launcher.get("schedulerName", "") if isinstance(launcher, dict) else "",
        "phase": phase,
        "message": held.get(phase, {}).get("message", ""),
        "min": policy.get("minAvailable", replicas),
        "tasks": tasks,
        "pending": max(wanted - running - succeeded - failed, 0),
        "running": running,
        "succeeded": succeeded,
        "failed": failed,
        "unknown": 0,
        "retryCount": pods.get("Launcher", {}).get("failed", 0),
    }


def describe(job: Json) -> Iterator[str]:
    for name in _HEADLINES:
        if job[name] != "":
            yield f"{name[0].upper() + name[1:] + ':':<13}{printable(str(job[name]))}"
    phases = ("pending", "running", "succeeded", "failed", "unknown")
    yield f"{'Pods:':<13}" + ", ".join(f"{job[phase]} {phase}" for phase in phases)
    for rows in (job["tasks"], job["events"]):
        if rows:
            yield from ("", *table(rows, list(rows[0])))
