"""Job manifests with defaults, so that a test states only what matters."""

from tests.support.build import container


def template(annotations=None, spec=None, **options):
    pod = {"containers": [container(**options)]} | (spec or {})
    return {"metadata": {"annotations": annotations or {}}, "spec": pod}


def mpijob(name="pi", workers=2, *, launcher=None, worker=None, policy=None, **spec):
    """`launcher` and `worker` are fields of the replica specs, and `policy` is the runPolicy."""
    roles = {"Launcher": {"template": template(cpu=1)} | (launcher or {})}
    if workers is not None:
        roles["Worker"] = {"replicas": workers, "template": template(gpus=1)} | (worker or {})
    return {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"mpiReplicaSpecs": roles, "runPolicy": policy or {}, **spec},
    }


def task(name="work", replicas=2, **fields):
    pod = template(gpus=1, spec={"restartPolicy": "Never"})
    return {"name": name, "replicas": replicas, "template": pod, **fields}


def vcjob(*tasks, name="train", **spec):
    return {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"tasks": list(tasks) or [task()], **spec},
    }


def _named(api_version, kind, name, spec):
    meta = {"name": name, "namespace": "default"}
    return {"apiVersion": api_version, "kind": kind, "metadata": meta, "spec": spec}


def cron_job(every="* * * * *", **spec):
    made_from = {"metadata": {"labels": {"team": "a"}}, "spec": {"tasks": [task()]}}
    spec = {"schedule": every, "jobTemplate": made_from} | spec
    return _named("batch.volcano.sh/v1alpha1", "CronJob", "nightly", spec)


def job_templates(names, **fields):
    spec = {"tasks": [task(**fields)]}
    return [_named("flow.volcano.sh/v1alpha1", "JobTemplate", name, spec) for name in names]


def job_flow(steps, **spec):
    """Each step has a letter for its name, and the letters of those that it waits for."""
    flows = [
        {"name": name, "dependsOn": {"targets": [*targets]}} for name, targets in steps.items()
    ]
    return _named("flow.volcano.sh/v1alpha1", "JobFlow", "flow", {"flows": flows} | spec)


def on(event, action, **fields):
    return {"event": event, "action": action, **fields}


def command(action, target):
    identity = {key: target[key] for key in ("apiVersion", "kind")}
    meta = target["metadata"]
    return {
        "apiVersion": "bus.volcano.sh/v1alpha1",
        "kind": "Command",
        "metadata": {"name": f"{meta['name']}-{action.lower()}", "namespace": "default"},
        "action": action,
        "target": identity | {"name": meta["name"], "uid": meta.get("uid", "")},
    }


def conditions(job):
    """Of an MPIJob: the reason of each condition that holds, by type."""
    found = job.get("status", {}).get("conditions", ())
    return {each["type"]: each["reason"] for each in found if each["status"] == "True"}
