"""Gives pods and nodes the bulk of real ones, which every list, watch and write has to carry.

With the server's managedFields, a running pod is 8 kB of JSON, and a node 11.
Nothing that is added changes where a pod fits.
"""

from hashlib import sha256

from gangline.sandbox import pod_status

MODEL = "nvidia.com/gpu.product"
SINCE = "2026-01-05T10:00:00Z"

_REGISTRY = "registry.example.com/ml-platform"
_ENVIRONMENT = {
    "MASTER_ADDR": "trainer-master-0.trainer.default.svc.cluster.local",
    "MASTER_PORT": "23456",
    "NCCL_DEBUG": "WARN",
    "NCCL_IB_HCA": "mlx5_0,mlx5_1,mlx5_2,mlx5_3",
    "NCCL_SOCKET_IFNAME": "eth0",
    "OMP_NUM_THREADS": "4",
    "PYTHONUNBUFFERED": "1",
    "CHECKPOINT_DIR": "/data/checkpoints/pretrain",
}
_FROM_FIELDS = {"POD_NAME": "metadata.name", "POD_IP": "status.podIP", "NODE": "spec.nodeName"}
_TOKEN = [
    {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
    {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    {"downwardAPI": {"items": [{"path": "ns", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
]
_VOLUMES = {
    "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}},
    "/data": {"name": "data", "hostPath": {"path": "/mnt/shared/data", "type": "Directory"}},
    "/etc/trainer": {"name": "config", "configMap": {"name": "trainer-config"}},
    "/var/run/secrets/kubernetes.io/serviceaccount": {
        "name": "kube-api-access",
        "projected": {"sources": _TOKEN},
    },
}
_CONTAINER = {
    "image": f"{_REGISTRY}/trainer:2.5.1-cuda12.4-cudnn9",
    "command": ["torchrun", "--max-restarts=3", "train.py", "--config=/etc/trainer/run.yaml"],
    "env": [
        *({"name": name, "value": value} for name, value in _ENVIRONMENT.items()),
        *(
            {"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}}
            for n, f in _FROM_FIELDS.items()
        ),
    ],
    "ports": [{"name": "rendezvous", "containerPort": 23456}],
    "volumeMounts": [{"name": each["name"], "mountPath": at} for at, each in _VOLUMES.items()],
    "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
}
_POD = {
    "volumes": list(_VOLUMES.values()),
    "restartPolicy": "Never",
    "serviceAccountName": "default",
    "imagePullSecrets": [{"name": "registry"}],
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
}
_POD_LABELS = {
    "app.kubernetes.io/name": "trainer",
    "app.kubernetes.io/component": "worker",
    "app.kubernetes.io/managed-by": "ml-platform",
    "example.com/project": "language-models",
    "example.com/cost-center": "research-4711",
}
_POD_ANNOTATIONS = {"prometheus.io/scrape": "true", "example.com/commit": "5d41402abc4b2a76b971"}

_CPU_FLAGS = "ADX AESNI AVX AVX2 AVX512BW AVX512CD AVX512DQ AVX512F AVX512VL FMA3 SHA VAES"
_OPERANDS = "container-toolkit dcgm dcgm-exporter device-plugin driver gpu-feature-discovery"
_NODE_LABELS = {
    MODEL: "NVIDIA-A100-SXM4-80GB",
    "kubernetes.io/arch": "amd64",
    "node.kubernetes.io/instance-type": "gpu-8x",
    "topology.kubernetes.io/region": "region-1",
    "nvidia.com/cuda.driver-version.full": "550.127.05",
    "nvidia.com/gpu.count": "8",
    "nvidia.com/gpu.memory": "81920",
    "nvidia.com/gpu.present": "true",
    **{f"nvidia.com/gpu.deploy.{name}": "true" for name in _OPERANDS.split()},
    **{f"feature.node.kubernetes.io/cpu-cpuid.{flag}": "true" for flag in _CPU_FLAGS.split()},
}
_NODE_ANNOTATIONS = {
    "node.alpha.kubernetes.io/ttl": "0",
    "volumes.kubernetes.io/controller-managed-attach-detach": "true",
    "nfd.node.kubernetes.io/feature-labels": ",".join(f"cpu-cpuid.{f}" for f in _CPU_FLAGS.split()),
}
_CONDITIONS = {
    "MemoryPressure": ("False", "KubeletHasSufficientMemory"),
    "DiskPressure": ("False", "KubeletHasNoDiskPressure"),
    "PIDPressure": ("False", "KubeletHasSufficientPID"),
    "Ready": ("True", "KubeletReady"),
}


def _digest(text):
    return sha256(text.encode()).hexdigest()


_NODE_STATUS = {
    "conditions": [
        {"type": name, "status": status, "reason": reason, "message": f"kubelet says {reason}"}
        | dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), SINCE)
        for name, (status, reason) in _CONDITIONS.items()
    ],
    "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    "nodeInfo": {
        "architecture": "amd64",
        "containerRuntimeVersion": "containerd://1.7.22",
        "kernelVersion": "5.15.0-122-generic",
        "kubeletVersion": "v1.34.3",
        "operatingSystem": "linux",
        "osImage": "Ubuntu 22.04.5 LTS",
        **{name: _digest(name)[:32] for name in ("bootID", "machineID", "systemUUID")},
    },
    "images": [
        {"names": [f"{name}@sha256:{_digest(name)}", f"{name}:v1.2.3"], "sizeBytes": 10**9}
        for name in (f"{_REGISTRY}/image-{i}" for i in range(30))
    ],
}


def fat(manifest):
    """Other kinds are returned as they are."""
    if manifest["kind"] == "Pod":
        spec = _POD | manifest["spec"]
        spec["containers"] = [container | _CONTAINER for container in spec["containers"]]
        return _marked(manifest, _POD_LABELS, _POD_ANNOTATIONS) | {"spec": spec}
    if manifest["kind"] == "Node":
        addresses = [{"type": "Hostname", "address": manifest["metadata"]["name"]}]
        status = manifest["status"] | _NODE_STATUS | {"addresses": addresses}
        return _marked(manifest, _NODE_LABELS, _NODE_ANNOTATIONS) | {"status": status}
    return manifest


def running_status(pod, now):
    """This is what a kubelet reports once the pod has started."""
    status = pod_status.running(pod, "10.128.0.1", now)
    status["conditions"].append(status["conditions"][0] | {"type": "PodScheduled"})
    for container, state in zip(
        pod["spec"]["containers"], status["containerStatuses"], strict=True
    ):
        state["containerID"] = f"containerd://{_digest(state['name'])}"
        state["imageID"] = f"{_REGISTRY}/trainer@sha256:{_digest(state['image'])}"
        state["volumeMounts"] = container["volumeMounts"]
    return status | {"hostIP": "10.0.0.1", "hostIPs": [{"ip": "10.0.0.1"}]}


def _marked(manifest, labels, annotations):
    meta = dict(manifest["metadata"])
    meta["labels"] = labels | meta.get("labels", {})
    meta["annotations"] = annotations | meta.get("annotations", {})
    return manifest | {"metadata": meta}
