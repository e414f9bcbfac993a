"""The API types that Gangline reads or writes."""

from gangline.model.api import Kind

POD = Kind("Pod", "v1", "pods")
NODE = Kind("Node", "v1", "nodes", namespaced=False)
NAMESPACE = Kind("Namespace", "v1", "namespaces", namespaced=False)
EVENT = Kind("Event", "v1", "events")
RESOURCE_QUOTA = Kind("ResourceQuota", "v1", "resourcequotas")
PRIORITY_CLASS = Kind("PriorityClass", "scheduling.k8s.io/v1", "priorityclasses", namespaced=False)
BUDGET = Kind("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")
LEASE = Kind("Lease", "coordination.k8s.io/v1", "leases")

VOLUME = Kind("PersistentVolume", "v1", "persistentvolumes", namespaced=False)
VOLUME_CLAIM = Kind("PersistentVolumeClaim", "v1", "persistentvolumeclaims")
STORAGE_CLASS = Kind("StorageClass", "storage.k8s.io/v1", "storageclasses", namespaced=False)
STORAGE_CAPACITY = Kind("CSIStorageCapacity", "storage.k8s.io/v1", "csistoragecapacities")
CSI_DRIVER = Kind("CSIDriver", "storage.k8s.io/v1", "csidrivers", namespaced=False)
CSI_NODE = Kind("CSINode", "storage.k8s.io/v1", "csinodes", namespaced=False)
VOLUME_ATTACHMENT = Kind(
    "VolumeAttachment", "storage.k8s.io/v1", "volumeattachments", namespaced=False
)


def _dra(name: str, plural: str, namespaced: bool) -> Kind:
    versions = ("v1", "v1beta2", "v1beta1", "v1alpha3")
    return Kind(name, "resource.k8s.io/v1", plural, namespaced, optional=True, versions=versions)


RESOURCE_CLAIM = _dra("ResourceClaim", "resourceclaims", namespaced=True)
CLAIM_TEMPLATE = _dra("ResourceClaimTemplate", "resourceclaimtemplates", namespaced=True)
RESOURCE_SLICE = _dra("ResourceSlice", "resourceslices", namespaced=False)
DEVICE_CLASS = _dra("DeviceClass", "deviceclasses", namespaced=False)
TAINT_RULE = _dra("DeviceTaintRule", "devicetaintrules", namespaced=False)

_VOLCANO = "scheduling.volcano.sh/v1beta1"
VOLCANO_GROUP = Kind("PodGroup", _VOLCANO, "podgroups", optional=True)
QUEUE = Kind("Queue", _VOLCANO, "queues", namespaced=False, optional=True)
HYPERNODE = Kind(
    "HyperNode", "topology.volcano.sh/v1alpha1", "hypernodes", namespaced=False, optional=True
)
NUMA_TOPOLOGY = Kind(
    "Numatopology",
    "nodeinfo.volcano.sh/v1alpha1",
    "numatopologies",
    namespaced=False,
    optional=True,
    deniable=True,
)
COSCHEDULING_GROUP = Kind("PodGroup", "scheduling.x-k8s.io/v1alpha1", "podgroups", optional=True)
NATIVE_GROUP = Kind(
    "PodGroup",
    "scheduling.k8s.io/v1beta1",
    "podgroups",
    optional=True,
    versions=("v1beta1", "v1alpha3", "v1alpha2"),
    deniable=True,
)

VOLCANO_JOB = Kind("Job", "batch.volcano.sh/v1alpha1", "jobs", optional=True, deniable=True)
VOLCANO_CRON_JOB = Kind(
    "CronJob", VOLCANO_JOB.api_version, "cronjobs", optional=True, deniable=True
)
JOB_FLOW, JOB_TEMPLATE = (
    Kind(name, "flow.volcano.sh/v1alpha1", f"{name.lower()}s", optional=True, deniable=True)
    for name in ("JobFlow", "JobTemplate")
)
COMMAND = Kind("Command", "bus.volcano.sh/v1alpha1", "commands", optional=True)
MPI_JOB = Kind("MPIJob", "kubeflow.org/v2beta1", "mpijobs", optional=True, deniable=True)

POD_TEMPLATE = Kind("PodTemplate", "v1", "podtemplates")
PROVISIONING_REQUEST = Kind(
    "ProvisioningRequest",
    "autoscaling.x-k8s.io/v1",
    "provisioningrequests",
    optional=True,
    deniable=True,
)


def _own(name: str) -> Kind:
    """These are cluster-scoped, so that no tenant can write one."""
    version, plural = "scheduling.gangline.io/v1alpha1", f"{name.lower()}s"
    return Kind(name, version, plural, namespaced=False, optional=True, deniable=True)


ROOM_HOLD = _own("RoomHold")
NODE_WINDOW = _own("NodeWindow")
NODE_EXCLUSION = _own("NodeExclusion")
USAGE_RECORD = _own("UsageRecord")
CLUSTER_QUESTION = _own("ClusterQuestion")
QUESTION = Kind("Question", ROOM_HOLD.api_version, "questions", optional=True, deniable=True)

SERVICE = Kind("Service", "v1", "services")
CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps")
SECRET = Kind("Secret", "v1", "secrets")
NETWORK_POLICY = Kind("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies")
DAEMON_SET = Kind("DaemonSet", "apps/v1", "daemonsets")
WEBHOOK_CONFIGURATIONS = tuple(
    Kind(name, "admissionregistration.k8s.io/v1", f"{name.lower()}s", namespaced=False)
    for name in ("ValidatingWebhookConfiguration", "MutatingWebhookConfiguration")
)
POLICY_BINDING = Kind(
    "ValidatingAdmissionPolicyBinding",
    "admissionregistration.k8s.io/v1",
    "validatingadmissionpolicybindings",
    namespaced=False,
)
BOUND_PODS_POLICY = "gangline-bound-pods"

# Read from files, to fill in what the API server and its controllers would have.
RUNTIME_CLASS = Kind("RuntimeClass", "node.k8s.io/v1", "runtimeclasses", namespaced=False)

# Workloads. An earlier release's role cannot read them.
DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments", deniable=True)
REPLICA_SET = Kind("ReplicaSet", "apps/v1", "replicasets", deniable=True)
STATEFUL_SET = Kind("StatefulSet", "apps/v1", "statefulsets", deniable=True)
BATCH_JOB = Kind("Job", "batch/v1", "jobs", deniable=True)
CRON_JOB = Kind("CronJob", "batch/v1", "cronjobs", deniable=True)

PYTORCH_JOB, TF_JOB, XGBOOST_JOB, PADDLE_JOB, JAX_JOB, MPI_JOB_V1 = (
    Kind(name, "kubeflow.org/v1", f"{name.lower()}s", optional=True, deniable=True)
    for name in ("PyTorchJob", "TFJob", "XGBoostJob", "PaddleJob", "JAXJob", "MPIJob")
)
RAY_CLUSTER, RAY_JOB, RAY_SERVICE = (
    Kind(name, "ray.io/v1", f"{name.lower()}s", optional=True, deniable=True)
    for name in ("RayCluster", "RayJob", "RayService")
)
JOBSET = Kind("JobSet", "jobset.x-k8s.io/v1alpha2", "jobsets", optional=True, deniable=True)
LEADER_WORKER_SET = Kind(
    "LeaderWorkerSet",
    "leaderworkerset.x-k8s.io/v1",
    "leaderworkersets",
    optional=True,
    deniable=True,
)
_TRAINER = "trainer.kubeflow.org/v1alpha1"
TRAIN_JOB = Kind("TrainJob", _TRAINER, "trainjobs", optional=True, deniable=True)
TRAINING_RUNTIME = Kind(
    "TrainingRuntime", _TRAINER, "trainingruntimes", optional=True, deniable=True
)
CLUSTER_TRAINING_RUNTIME = Kind(
    "ClusterTrainingRuntime",
    _TRAINER,
    "clustertrainingruntimes",
    namespaced=False,
    optional=True,
    deniable=True,
)
SPARK_APPLICATION = Kind(
    "SparkApplication",
    "sparkoperator.k8s.io/v1beta2",
    "sparkapplications",
    optional=True,
    deniable=True,
)
WORKFLOW = Kind("Workflow", "argoproj.io/v1alpha1", "workflows", optional=True, deniable=True)
KAI_GROUP = Kind(
    "PodGroup", "scheduling.run.ai/v2alpha2", "podgroups", optional=True, deniable=True
)
COMPUTE_DOMAIN = Kind(
    "ComputeDomain", "resource.nvidia.com/v1beta1", "computedomains", optional=True, deniable=True
)
