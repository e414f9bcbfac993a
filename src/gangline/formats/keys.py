"""The labels and annotations that the scheduler reads or writes. Snapshots keep these."""

GROUP_NAME = "scheduling.k8s.io/group-name"
GROUP_SIZE = "scheduling.volcano.sh/group-min-member"
COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"
QUEUE_NAME = "scheduling.volcano.sh/queue-name"
TASK = "volcano.sh/task-spec"
TASK_PRIORITY = "volcano.sh/task-priority"
PREEMPTABLE = "volcano.sh/preemptable"
COOLDOWN = "volcano.sh/cooldown-time"
MAX_WAIT = ("volcano.sh/sla-waiting-time", "sla-waiting-time")
TOPOLOGY_MODE = "volcano.sh/network-topology-mode"
TOPOLOGY_TIER = "volcano.sh/network-topology-highest-tier"
DOMAIN = "volcano.sh/job-allocated-hypernode"
NODE_GROUP = "volcano.sh/nodegroup-name"
NODE_GROUP_LIMITS = "volcano.sh/nodegroup-resource-limits"
QUEUE_GATE = "scheduling.volcano.sh/queue-allocation-gate"  # also the name of the gate
JOB_BUDGET = ("volcano.sh/jdb-min-available", "volcano.sh/jdb-max-unavailable")
DRF_HIERARCHY = ("volcano.sh/hierarchy", "volcano.sh/hierarchy-weights")
TASK_AFFINITY = "volcano.sh/task-topology-affinity"
TASK_ANTI_AFFINITY = "volcano.sh/task-topology-anti-affinity"
TASK_ORDER = "volcano.sh/task-topology-task-order"
NUMA_POLICY = "volcano.sh/numa-topology-policy"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

OLD_CLASS = "volume.beta.kubernetes.io/storage-class"
DEFAULT_CLASS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
SELECTED_NODE = "volume.kubernetes.io/selected-node"
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"

REQUESTED_FOR = "gangline.io/requested-for"
REQUEST_DIGEST = "gangline.io/request-digest"
ATTEMPT = "gangline.io/attempt"
CONSUMES_REQUEST = "autoscaling.x-k8s.io/consume-provisioning-request"
CONSUMES_REQUEST_DEPRECATED = "cluster-autoscaler.kubernetes.io/consume-provisioning-request"
PROVISIONING_CLASS = "autoscaling.x-k8s.io/provisioning-class-name"
RUN_TIME = "gangline.io/run-time"
BACKFILLED_UNTIL = "gangline.io/backfilled-until"
BOUND_AS = "gangline.io/bound-as"
QUEUE_NAMESPACES = "gangline.io/namespaces"
STARTED = "gangline.io/gang-started"
DEFAULTED = "gangline.io/defaulted-min-available"
EVICTIONS = "gangline.io/evictions"
MIN_LIMITS = "gangline.io/min-limits"
POOL_QUOTAS = "gangline.io/pool-quotas"

# Long runs: on Queues; on pods, groups and workloads; and the notice that we give a pod.
GIVE_BACK_AFTER = "gangline.io/give-back-after"
MIN_RUN_TIME = "gangline.io/min-run-time"
DEFAULT_RUN_TIME = "gangline.io/default-run-time"
MAX_RUN_TIME = "gangline.io/max-run-time"
EVICTION_NOTICE = "gangline.io/eviction-notice"
MAX_SPARE_NODES = "gangline.io/max-spare-nodes"
SPARE_NODES = "gangline.io/spare-nodes"
OPPORTUNISTIC = "gangline.io/opportunistic"
CHECKPOINT_INTERVAL = "gangline.io/checkpoint-interval"
LAST_CHECKPOINT = "gangline.io/last-checkpoint"
DEFRAGMENT = "gangline.io/defragment"
MOVABLE = "gangline.io/movable"
ENDS_AT = "gangline.io/ends-at"

# On workloads and their pods.
BATCH_JOB_NAME = "batch.kubernetes.io/job-name"
TEMPLATE_HASH = "pod-template-hash"
JOBSET_ROLE = "jobset.sigs.k8s.io/replicatedjob-name"
JOBSET_ATTEMPT = "jobset.sigs.k8s.io/restart-attempt"
JOBSET_JOB_KEY = "jobset.sigs.k8s.io/job-key"
JOBSET_PRIORITY = "jobset.sigs.k8s.io/priority"
JOBSET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
JOBSET_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
LWS_GROUP = "leaderworkerset.sigs.k8s.io/group-index"
LWS_WORKER = "leaderworkerset.sigs.k8s.io/worker-index"
LWS_SIZE = "leaderworkerset.sigs.k8s.io/size"
LWS_SUBGROUP_KEY = "leaderworkerset.sigs.k8s.io/subgroup-key"
LWS_SUBGROUP_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology"
LWS_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"
RAY_QUEUE = "volcano.sh/queue-name"
RAY_PRIORITY = "ray.io/priority-class-name"
RAY_TOPOLOGY_TIER = "volcano.sh/network-topology-highest-tier-allowed"

# What users of Kueue and KAI already write.
QUEUE_HINTS = (
    "kai.scheduler/queue",
    "kueue.x-k8s.io/queue-name",
    "kueue.x-k8s.io/local-queue-name",
    "kueue.x-k8s.io/cluster-queue-name",
)
REQUIRED_TOPOLOGY = (
    "kueue.x-k8s.io/podset-required-topology",
    "kai.scheduler/topology-required-placement",
)
PREFERRED_TOPOLOGY = (
    "kueue.x-k8s.io/podset-preferred-topology",
    "kai.scheduler/topology-preferred-placement",
)
SEGMENT_REQUIRED_TOPOLOGY = (
    "kueue.x-k8s.io/podset-slice-required-topology",
    "kai.scheduler/segment-topology-required-placement",
)
KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_GROUP_SIZE = "kueue.x-k8s.io/pod-group-total-count"
KUEUE_GROUP_INDEX = "kueue.x-k8s.io/pod-group-pod-index"
KUEUE_FAST_ADMISSION = "kueue.x-k8s.io/pod-group-fast-admission"
KUEUE_PODSET_GROUP = "kueue.x-k8s.io/podset-group-name"
KUEUE_SLICE_SIZE = "kueue.x-k8s.io/podset-slice-size"
KAI_GROUP = "pod-group-name"
KAI_PRIORITY = "priorityClassName"
KAI_PREEMPTIBILITY = "kai.scheduler/preemptibility"
KAI_MINIMUM = "kai.scheduler/batch-min-member"
KAI_SEGMENT_SIZE = "kai.scheduler/segment-size"
KAI_SEGMENT_PREFERRED_TOPOLOGY = "kai.scheduler/segment-topology-preferred-placement"

# KAI's pods ask for a part of a GPU by these annotations alone.
KAI_SHARES = frozenset(("gpu-fraction", "gpu-memory"))
