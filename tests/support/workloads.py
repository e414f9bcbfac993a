"""Workloads, and their pods as the operators label them."""

from gangline.formats import kinds
from tests.support.build import container, pod

JOBSET = "jobset.sigs.k8s.io/"
LWS = "leaderworkerset.sigs.k8s.io/"
KUBEFLOW = "training.kubeflow.org/"
INDEX = "batch.kubernetes.io/job-completion-index"


def definition(kind):
    """A CRD that accepts anything."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": kind.api_version.partition("/")[2], "served": True, "storage": True}
    spec = {
        "group": kind.group,
        "scope": "Namespaced",
        "names": {"kind": kind.name, "plural": kind.plural},
        "versions": [version | {"schema": schema}],
    }
    typed = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return typed | {"metadata": {"name": str(kind)}, "spec": spec}


def template(gpus=8, scheduler="gangline", labels=None, annotations=None, **spec):
    """As users write one: with limits and no requests."""
    main = container(gpus=gpus)
    del main["resources"]["requests"]
    meta = {"labels": labels or {}, "annotations": annotations or {}}
    return {"metadata": meta, "spec": {"schedulerName": scheduler, "containers": [main], **spec}}


def workload(kind, name, labels=None, annotations=None, status=None, **spec):
    meta = {"name": name, "namespace": "default", "uid": f"{kind.plural}-{name}"}
    meta |= {"labels": labels or {}, "annotations": annotations or {}}
    return kind.typed(metadata=meta, spec=spec) | ({"status": status} if status else {})


def owned(manifest, owner):
    meta = owner["metadata"]
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
    reference |= {"name": meta["name"], "uid": meta["uid"]}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [reference]}}


def member(name, owner, made_from, labels=None, annotations=None, **options):
    meta, spec = made_from["metadata"], made_from["spec"]
    gpus = spec["containers"][0]["resources"]["limits"].get("nvidia.com/gpu")
    fields = {"gpus": gpus} | {key: value for key, value in spec.items() if key != "containers"}
    labels, annotations = meta["labels"] | (labels or {}), meta["annotations"] | (annotations or {})
    return owned(pod(name, labels=labels, annotations=annotations, **fields | options), owner)


def pytorch_job(name, workers, master=None, worker=None, **options):
    specs = {
        "Master": {"template": master or template()},
        "Worker": {"replicas": workers, "template": worker or template()},
    }
    return workload(kinds.PYTORCH_JOB, name, pytorchReplicaSpecs=specs, **options)


def pytorch_pods(job, **options):
    name = job["metadata"]["name"]
    return [
        member(
            f"{name}-{role.lower()}-{i}",
            job,
            spec["template"],
            {f"{KUBEFLOW}replica-type": role.lower(), f"{KUBEFLOW}replica-index": str(i)},
            **options,
        )
        for role, spec in job["spec"]["pytorchReplicaSpecs"].items()
        for i in range(spec.get("replicas", 1))
    ]


def replicated(name, pods, replicas=1, made_from=None, **after):
    """Other keywords are the replicated jobs that it depends on, each with a status."""
    spec = {"parallelism": pods, "completions": pods, "template": made_from or template()}
    depends = [{"name": other, "status": status} for other, status in after.items()]
    job = {"name": name, "replicas": replicas, "template": {"spec": spec}}
    return job | ({"dependsOn": depends} if depends else {})


def jobset(name, *jobs, **options):
    return workload(kinds.JOBSET, name, replicatedJobs=list(jobs), **options)


def jobset_job(owner, role, replica=0, attempt=0, **options):
    meta = owner["metadata"]
    job = next(each for each in owner["spec"]["replicatedJobs"] if each["name"] == role)
    labels = {"jobset-name": meta["name"], "jobset-uid": meta["uid"], "replicatedjob-name": role}
    labels |= {"job-index": str(replica), "restart-attempt": str(attempt)}
    labels = {JOBSET + key: value for key, value in labels.items()}
    name = f"{meta['name']}-{role}-{replica}"
    made = workload(kinds.BATCH_JOB, name, labels, **job["template"]["spec"], **options)
    return owned(made, owner)


def jobset_pods(owner, role, replica=0, attempt=0, **options):
    job = jobset_job(owner, role, replica, attempt)
    meta, spec = job["metadata"], job["spec"]
    return [
        member(
            f"{meta['name']}-{i}" + "-again" * attempt,
            job,
            spec["template"],
            meta["labels"] | {INDEX: str(i)},
            **options,
        )
        for i in range(spec["parallelism"])
    ]


def leader_worker_set(name, size, made_from=None, **options):
    group = {"size": size, "workerTemplate": made_from or template()}
    return workload(kinds.LEADER_WORKER_SET, name, leaderWorkerTemplate=group, **options)


def lws_pods(owner, group=0, **options):
    """The leader comes first."""
    name, spec = owner["metadata"]["name"], owner["spec"]["leaderWorkerTemplate"]
    labels = {f"{LWS}name": name, f"{LWS}group-index": str(group)}
    return [
        member(
            f"{name}-{group}" + f"-{i}" * bool(i),
            workload(kinds.STATEFUL_SET, name + f"-{group}" * bool(i)),
            spec["workerTemplate"],
            labels | {f"{LWS}worker-index": str(i)},
            {f"{LWS}size": str(spec["size"])},
            **options,
        )
        for i in range(spec["size"])
    ]


def ray_spec(workers, hosts=1, **group):
    group = {"groupName": "gpu", "replicas": workers, "numOfHosts": hosts} | group
    head = {"template": template(gpus=0)}
    return {"headGroupSpec": head, "workerGroupSpecs": [group | {"template": template()}]}


def ray_pods(cluster, **options):
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    (group,) = spec["workerGroupSpecs"]
    head = spec["headGroupSpec"]["template"]
    pods = [member(f"{name}-head", cluster, head, {"ray.io/group": "headgroup"}, **options)]
    for i in range(group["replicas"] * group["numOfHosts"]):
        replica, host = map(str, divmod(i, group["numOfHosts"]))
        labels = {"ray.io/group": "gpu", "ray.io/worker-group-replica-index": replica}
        labels |= {"ray.io/replica-host-index": host}
        pods.append(member(f"{name}-worker-{i}", cluster, group["template"], labels, **options))
    return pods


def spark_application(name, executors):
    pods = {"schedulerName": "gangline", "gpu": {"name": "nvidia.com/gpu", "quantity": 8}}
    executor = pods | {"instances": executors}
    return workload(kinds.SPARK_APPLICATION, name, driver=pods, executor=executor)


def spark_pods(application):
    """The driver comes first."""
    name, count = application["metadata"]["name"], application["spec"]["executor"]["instances"]
    labels = {"sparkoperator.k8s.io/app-name": name}
    driver = member(f"{name}-driver", application, template(), labels | {"spark-role": "driver"})
    owner = driver | {"metadata": driver["metadata"] | {"uid": f"{name}-driver"}}
    labels = labels | {"spark-role": "executor"}
    return [driver, *(member(f"{name}-exec-{i}", owner, template(), labels) for i in range(count))]


def plain_pods(owner, count, revision="a", **options):
    """These are pods of a Job, a StatefulSet or a Deployment."""
    name, made_from, labels = owner["metadata"]["name"], owner["spec"]["template"], {}
    if owner["kind"] == "Deployment":
        name, labels = f"{name}-{revision}", {"pod-template-hash": revision}
        owner = workload(kinds.REPLICA_SET, name)
    return [member(f"{name}-{i}", owner, made_from, labels, **options) for i in range(count)]
