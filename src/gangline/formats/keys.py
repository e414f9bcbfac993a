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
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

OLD_CLASS = "volume.beta.kubernetes.io/storage-class"
DEFAULT_CLASS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
SELECTED_NODE = "volume.kubernetes.io/selected-node"
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"

RUN_TIME = "gangline.io/run-time"
BACKFILLED_UNTIL = "gangline.io/backfilled-until"
BOUND_AS = "gangline.io/bound-as"
QUEUE_NAMESPACES = "gangline.io/namespaces"
STARTED = "gangline.io/gang-started"
MIN_LIMITS = "gangline.io/min-limits"
POOL_QUOTAS = "gangline.io/pool-quotas"
