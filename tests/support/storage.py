"""Storage manifests. Claims and volumes have the status that a cluster would give them."""

from tests.support.build import _object, group, pod

DRIVER = "disk.example.com"
HOST = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
_API = "storage.k8s.io/v1"


def storage_class(name, *, driver=None, waits=True, zones=()):
    fields = {
        "provisioner": driver or "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer" if waits else "Immediate",
    }
    if zones:
        expression = {"key": ZONE, "values": list(zones)}
        fields["allowedTopologies"] = [{"matchLabelExpressions": [expression]}]
    return _object(_API, "StorageClass", name, **fields)


def volume(
    name,
    storage_class="",
    *,
    size=10,
    on=None,
    zone=None,
    mode="ReadWriteOnce",
    driver=DRIVER,
    labels=None,
    phase="Available",
    **spec,
):
    spec = {
        "storageClassName": storage_class,
        "capacity": {"storage": f"{size}Gi"},
        "accessModes": [mode],
        "csi": {"driver": driver, "volumeHandle": name},
    } | spec
    if on or zone:
        expression = {"key": HOST if on else ZONE, "operator": "In", "values": [on or zone]}
        terms = [{"matchExpressions": [expression]}]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
    status = {"phase": phase} if phase else {}
    return _object("v1", "PersistentVolume", name, None, labels, spec=spec, status=status)


def claim(
    name,
    storage_class="",
    *,
    size=10,
    mode="ReadWriteOnce",
    namespace="default",
    annotations=None,
    phase="Pending",
    **spec,
):
    spec |= {
        "storageClassName": storage_class,
        "accessModes": [mode],
        "resources": {"requests": {"storage": f"{size}Gi"}},
    }
    status = {"phase": phase} if phase else {}
    kind = "PersistentVolumeClaim"
    return _object("v1", kind, name, namespace, None, annotations, spec=spec, status=status)


def bound(name, *, mode="ReadWriteOnce", namespace="default", prefix="pv-", **options):
    """A volume pv-NAME, and the claim that is bound to it."""
    done, pv = {"pv.kubernetes.io/bind-completed": "yes"}, prefix + name
    reference = {"namespace": namespace, "name": name}
    return [
        volume(pv, mode=mode, phase="Bound", claimRef=reference, **options),
        claim(name, mode=mode, namespace=namespace, annotations=done, phase="Bound", volumeName=pv),
    ]


def mounting(*claims):
    """For a pod's `volumes`."""
    return [
        {"name": f"v{i}", "persistentVolumeClaim": {"claimName": name}}
        for i, name in enumerate(claims)
    ]


def user(name, *claims, **options):
    return pod(name, volumes=mounting(*claims), **options)


def members(claims, **options):
    """The gang g, with one pod for each of these claims."""
    pods = [user(f"g-{i}", name, group="g", **options) for i, name in enumerate(claims)]
    return [group("g", len(claims)), *pods]


def ephemeral(name, storage_class):
    template = {"spec": claim(name, storage_class)["spec"]}
    return {"name": name, "ephemeral": {"volumeClaimTemplate": template}}


def metered_driver(name=DRIVER):
    return _object(_API, "CSIDriver", name, spec={"storageCapacity": True})


def capacity(name, storage_class, size, labels, *, namespace="default", **fields):
    fields |= {"storageClassName": storage_class, "nodeTopology": {"matchLabels": labels}}
    return _object(_API, "CSIStorageCapacity", name, namespace, capacity=f"{size}Gi", **fields)


def csi_node(name, limit=None, *, driver=DRIVER, **fields):
    if limit is not None:
        fields["allocatable"] = {"count": limit}
    drivers = [{"name": driver, "nodeID": name, **fields}]
    return _object(_API, "CSINode", name, spec={"drivers": drivers})


def attachment(volume, node, *, driver=DRIVER):
    spec = {"attacher": driver, "nodeName": node, "source": {"persistentVolumeName": volume}}
    return _object(_API, "VolumeAttachment", f"{volume}-{node}", spec=spec)
