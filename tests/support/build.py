"""Manifests with defaults, so that a test states only what matters."""

from datetime import UTC, datetime

GPU = "nvidia.com/gpu"


def flatten(manifests):
    for item in manifests:
        if isinstance(item, dict):
            yield item
        else:
            yield from flatten(item)


def _object(api_version, kind, name, namespace=None, labels=None, annotations=None, **fields):
    meta = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    meta = {key: value for key, value in meta.items() if value}
    return {"apiVersion": api_version, "kind": kind, "metadata": meta, **fields}


def _quantities(gpus, cpu, memory, more):
    named = {GPU: gpus, "cpu": cpu, "memory": memory}
    return {name: str(value) for name, value in named.items() if value} | (more or {})


def node(
    name,
    *,
    gpus=8,
    cpu=64,
    memory="512Gi",
    pods=110,
    resources=None,
    labels=None,
    annotations=None,
    **spec,
):
    room = _quantities(gpus, cpu, memory, resources) | {"pods": str(pods)}
    labels = {"kubernetes.io/hostname": name} | (labels or {})
    status = {"capacity": room, "allocatable": dict(room)}
    return _object("v1", "Node", name, None, labels, annotations, spec=spec, status=status)


def nodes(count, prefix="n", **options):
    return [node(f"{prefix}{i}", **options) for i in range(count)]


def container(name="main", *, gpus=0, cpu=0, memory=0, resources=None, **fields):
    wanted = _quantities(gpus, cpu, memory, resources)
    resources = {"requests": wanted, "limits": dict(wanted)}
    return {"name": name, "image": "worker", "resources": resources, **fields}


def pod(
    name,
    *,
    gpus=0,
    cpu=0,
    memory=0,
    resources=None,
    group=None,
    task=None,
    queue=None,
    on=None,
    namespace="default",
    labels=None,
    annotations=None,
    **spec,
):
    """Other keywords are fields of the pod's spec. `on` names the node it is bound to."""
    named = {
        "scheduling.k8s.io/group-name": group,
        "volcano.sh/task-spec": task,
        "scheduling.volcano.sh/queue-name": queue,
    }
    annotations = {key: value for key, value in named.items() if value} | (annotations or {})
    main = container(gpus=gpus, cpu=cpu, memory=memory, resources=resources)
    spec = {"schedulerName": "gangline", "containers": [main]} | spec
    if on:
        spec["nodeName"] = on
    return _object("v1", "Pod", name, namespace, labels, annotations, spec=spec)


def group(name, minimum, *, namespace="default", annotations=None, **spec):
    return _object(
        "scheduling.volcano.sh/v1beta1",
        "PodGroup",
        name,
        namespace,
        None,
        annotations,
        spec={"minMember": minimum, **spec},
    )


def gang(name, size, *, minimum=None, on=(), spec=None, **options):
    """A group, with `spec` in its spec, and pods name-0, name-1... bound to the nodes in `on`."""
    on = [*on, *[None] * size]
    namespace = options.get("namespace", "default")
    return [
        group(name, size if minimum is None else minimum, namespace=namespace, **(spec or {})),
        *(pod(f"{name}-{i}", group=name, on=on[i], **options) for i in range(size)),
    ]


def coscheduled(name, size, minimum, *, gpus=4, spec=None, **options):
    """A gang under the PodGroup of scheduler-plugins."""
    spec = {"minMember": minimum} | (spec or {})
    labels = {"scheduling.x-k8s.io/pod-group": name}
    return [
        _object("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, "default", spec=spec),
        *(pod(f"{name}-{i}", gpus=gpus, labels=labels, **options) for i in range(size)),
    ]


def native_group(name, minimum, *, version="v1beta1", **spec):
    """Kubernetes' own PodGroup. With no minimum it is `basic`."""
    policy = {"basic": {}} if minimum is None else {"gang": {"minCount": minimum}}
    spec = {"schedulingPolicy": policy} | spec
    return _object(f"scheduling.k8s.io/{version}", "PodGroup", name, "default", spec=spec)


def native(name, size, minimum, *, on=(), spec=None, gpus=8, **options):
    """A native group, and pods name-0, name-1... bound to the nodes in `on`."""
    on, options = [*on, *[None] * size], options | {"schedulingGroup": {"podGroupName": name}}
    pods = (pod(f"{name}-{i}", gpus=gpus, on=on[i], **options) for i in range(size))
    return [native_group(name, minimum, **(spec or {})), *pods]


def queue(name, *, annotations=None, **spec):
    return _object(
        "scheduling.volcano.sh/v1beta1", "Queue", name, None, None, annotations, spec=spec
    )


def priority_class(name, value, **fields):
    return _object("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)


def budget(name, labels, *, namespace="default", **spec):
    spec = {"selector": {"matchLabels": labels}, **spec}
    return _object("policy/v1", "PodDisruptionBudget", name, namespace, spec=spec)


def hypernode(name, tier, *, nodes=(), children=(), members=(), **spec):
    exact = [
        {"type": kind, "selector": {"exactMatch": {"name": member}}}
        for kind, names in (("Node", nodes), ("HyperNode", children))
        for member in names
    ]
    spec = {"tier": tier, "members": [*exact, *members], **spec}
    return _object("topology.volcano.sh/v1alpha1", "HyperNode", name, spec=spec)


def window(name, start, end, *nodes, **spec):
    """The times are Unix times."""
    times = (f"{datetime.fromtimestamp(each, UTC):%Y-%m-%dT%H:%M:%SZ}" for each in (start, end))
    spec = dict(zip(("start", "end"), times, strict=True)) | spec
    spec |= {"nodeNames": list(nodes)} if nodes else {}
    return _object("scheduling.gangline.io/v1alpha1", "NodeWindow", name, spec=spec)
