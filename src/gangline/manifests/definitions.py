"""Our definitions of the custom resources that Volcano, coscheduling and mpi-operator use.

A spec is typed field by field, so that kubectl catches a misspelling. A status is written by
controllers, and a pod template is checked when its pod is made, so both are kept as they come.
"""

from gangline.formats import kinds
from gangline.manifests import own
from gangline.manifests.schema import (
    ANYTHING,
    COUNT,
    DNS_LABEL,
    DNS_NAME,
    FLAG,
    LABEL_SELECTOR,
    RESOURCES,
    TEXT,
    TEXTS,
    define,
    integer,
    list_of,
    map_of,
    one_of,
    record,
    text,
)
from gangline.model.api import Json

_QUEUE_NAME = DNS_NAME | {"default": "default"}
_TIER = integer(64, minimum=0)
_TOPOLOGY = record(
    mode=one_of("hard soft", default="hard"), highestTierAllowed=_TIER, highestTierName=TEXT
)

_VOLCANO_GROUP = record(
    queue=_QUEUE_NAME,
    priorityClassName=TEXT,
    minMember=COUNT,
    minTaskMember=map_of(integer()),
    minResources=RESOURCES,
    networkTopology=_TOPOLOGY,
    subGroupPolicy=list_of(
        record(
            name=TEXT,
            labelSelector=LABEL_SELECTOR,
            matchLabelKeys=TEXTS,
            subGroupSize=integer(minimum=1, default=1),
            minSubGroups=integer(minimum=0, default=0),
            networkTopology=_TOPOLOGY,
        )
    ),
)

_COSCHEDULING_GROUP = record(
    minMember=integer(minimum=1), minResources=RESOURCES, scheduleTimeoutSeconds=integer()
)

_NODE_GROUPS = record(
    requiredDuringSchedulingIgnoredDuringExecution=TEXTS,
    preferredDuringSchedulingIgnoredDuringExecution=TEXTS,
)
_QUEUE = record(
    parent=DNS_NAME,
    weight=integer(minimum=1, maximum=65535, default=1),
    priority=COUNT,
    guarantee=record(resource=RESOURCES),
    deserved=RESOURCES,
    capability=RESOURCES,
    reclaimable=FLAG,
    dequeueStrategy=one_of("traverse fifo", default="traverse"),
    affinity=record(nodeGroupAffinity=_NODE_GROUPS, nodeGroupAntiAffinity=_NODE_GROUPS),
    type=TEXT,
    extendClusters=list_of(record(name=TEXT, weight=integer(), capacity=RESOURCES)),
)

_MEMBER_SELECTOR = record(
    exactMatch=record("name", name=DNS_NAME),
    regexMatch=record("pattern", pattern=text(minLength=1)),
    labelMatch=LABEL_SELECTOR,
) | {"minProperties": 1, "maxProperties": 1}
_HYPERNODE = record(
    "tier",
    tier=_TIER,
    tierName=TEXT,
    members=list_of(
        record("type", type=one_of("Node HyperNode"), selector=_MEMBER_SELECTOR), minItems=1
    ),
)

_NUMA_TOPOLOGY = record(
    policies=map_of(TEXT),
    resReserved=map_of(TEXT),
    numares=map_of(record(allocatable=TEXT, capacity=integer(64))),
    cpuDetail=map_of(record(numa=COUNT, socket=COUNT, core=COUNT)),
    podAllocations=list_of(
        record(
            uid=TEXT,
            namespace=TEXT,
            name=TEXT,
            containerAllocations=list_of(record(name=TEXT, allocations=map_of(TEXT))),
        )
    ),
)

_JOB_EVENT = one_of(
    "* CommandIssued JobUpdated OutOfSync PodEvicted PodFailed PodPending PodRunning"
    " TaskCompleted TaskFailed Unknown"
)
_POLICIES = list_of(
    record(
        event=_JOB_EVENT, events=list_of(_JOB_EVENT), exitCode=integer(), action=TEXT, timeout=TEXT
    )
)
_TASK = record(
    name=DNS_LABEL,
    replicas=COUNT,
    minAvailable=COUNT,
    maxRetry=COUNT,
    template=ANYTHING,
    policies=_POLICIES,
    dependsOn=record(name=TEXTS, iteration=TEXT),
    topologyPolicy=one_of("none best-effort restricted single-numa-node"),
    partitionPolicy=record(
        "totalPartitions",
        "partitionSize",
        totalPartitions=integer(minimum=1),
        partitionSize=integer(minimum=1),
        minPartitions=integer(minimum=0, default=0),
        networkTopology=_TOPOLOGY,
    ),
)
_VOLUME = record(
    "mountPath", mountPath=text(pattern="^[^:]+$"), volumeClaimName=TEXT, volumeClaim=ANYTHING
)
_VOLCANO_JOB = record(
    schedulerName=TEXT,
    queue=_QUEUE_NAME,
    priorityClassName=DNS_NAME,
    minAvailable=COUNT,
    minSuccess=integer(minimum=1),
    maxRetry=integer(minimum=0, default=3),
    tasks=list_of(_TASK, minItems=1),
    policies=_POLICIES,
    plugins=map_of(TEXTS),
    volumes=list_of(_VOLUME),
    networkTopology=_TOPOLOGY,
    runningEstimate=TEXT,
    ttlSecondsAfterFinished=COUNT,
)

_CRON_JOB = record(
    "schedule",
    "jobTemplate",
    schedule=TEXT,
    timeZone=TEXT,
    suspend=FLAG | {"default": False},
    concurrencyPolicy=one_of("Allow Forbid Replace", default="Allow"),
    startingDeadlineSeconds=integer(64, minimum=0),
    successfulJobsHistoryLimit=COUNT | {"default": 3},
    failedJobsHistoryLimit=COUNT | {"default": 1},
    jobTemplate=record(metadata=ANYTHING, spec=_VOLCANO_JOB),
)
_FLOW_STEP = record(
    "name", name=text(minLength=1), dependsOn=record(targets=TEXTS, probe=ANYTHING), patch=ANYTHING
)
_JOB_FLOW = record(flows=list_of(_FLOW_STEP), jobRetainPolicy=one_of("retain delete"))

_TARGET = record(
    *("apiVersion", "kind", "name", "uid"),
    **dict.fromkeys(("apiVersion", "kind", "name", "uid"), TEXT),
    controller=FLAG,
    blockOwnerDeletion=FLAG,
)

_MPI_JOB = record(
    "mpiReplicaSpecs",
    mpiReplicaSpecs=map_of(record(replicas=integer(), restartPolicy=TEXT, template=ANYTHING)),
    mpiImplementation=one_of("OpenMPI Intel MPICH", default="OpenMPI"),
    slotsPerWorker=integer(default=1),
    launcherCreationPolicy=text(default="AtStartup"),
    runLauncherAsWorker=FLAG | {"default": False},
    sshAuthMountPath=text(default="/root/.ssh"),
    runPolicy=record(
        suspend=FLAG | {"default": False},
        managedBy=TEXT,
        cleanPodPolicy=TEXT,
        backoffLimit=integer(),
        activeDeadlineSeconds=integer(64),
        ttlSecondsAfterFinished=integer(),
        schedulingPolicy=record(
            queue=TEXT,
            priorityClass=TEXT,
            minAvailable=integer(),
            minResources=RESOURCES,
            scheduleTimeoutSeconds=integer(),
        ),
    ),
)


def crds() -> list[Json]:
    """The definitions. They share their parts, so copy one before changing it."""
    return [
        define(
            kinds.VOLCANO_GROUP,
            {"spec": _VOLCANO_GROUP, "status": ANYTHING},
            short_names="pg podgroup-v1beta1",
            # Volcano's clients write the status with the rest of the object.
            status_subresource=False,
            Status="string .status.phase",
            MinMember="integer .spec.minMember",
            Running="integer .status.running",
            Queue="string .spec.queue",
        ),
        define(
            kinds.QUEUE,
            {"spec": _QUEUE, "status": ANYTHING},
            short_names="q queue-v1beta1",
            Parent="string .spec.parent",
            State="string .status.state",
            Weight="integer .spec.weight",
        ),
        define(
            kinds.HYPERNODE,
            {"spec": _HYPERNODE, "status": ANYTHING},
            short_names="hn",
            Tier="integer .spec.tier",
            TierName="string .spec.tierName",
            NodeCount="integer .status.nodeCount",
        ),
        define(
            kinds.NUMA_TOPOLOGY,
            {"spec": _NUMA_TOPOLOGY},
            short_names="numatopo",
            status_subresource=False,
            Policy="string .spec.policies.TopologyManagerPolicy",
        ),
        define(
            kinds.VOLCANO_JOB,
            {"spec": _VOLCANO_JOB, "status": ANYTHING},
            short_names="vcjob vj",
            Status="string .status.state.phase",
            MinAvailable="integer .status.minAvailable",
            Running="integer .status.running",
            Queue="string .spec.queue",
        ),
        define(
            kinds.VOLCANO_CRON_JOB,
            {"spec": _CRON_JOB, "status": ANYTHING},
            short_names="cronvcjob cronvj",
            Schedule="string .spec.schedule",
            Suspend="boolean .spec.suspend",
            LastSchedule="date .status.lastScheduleTime",
        ),
        define(
            kinds.JOB_FLOW,
            {"spec": _JOB_FLOW, "status": ANYTHING},
            short_names="jf",
            Status="string .status.state.phase",
        ),
        define(kinds.JOB_TEMPLATE, {"spec": _VOLCANO_JOB, "status": ANYTHING}, short_names="jt"),
        define(
            kinds.COMMAND,
            {"action": TEXT, "target": _TARGET, "reason": TEXT, "message": TEXT},
            status_subresource=False,
            Action="string .action",
            Target="string .target.name",
        ),
        define(
            kinds.COSCHEDULING_GROUP,
            {"spec": _COSCHEDULING_GROUP, "status": ANYTHING},
            short_names="pg pgs",
            Phase="string .status.phase",
            MinMember="integer .spec.minMember",
            Running="integer .status.running",
            Succeeded="integer .status.succeeded",
            Failed="integer .status.failed",
        ),
        define(
            kinds.MPI_JOB,
            {"spec": _MPI_JOB, "status": ANYTHING},
            Workers="integer .spec.mpiReplicaSpecs.Worker.replicas",
            Active="integer .status.replicaStatuses.Worker.active",
            Completed="date .status.completionTime",
        ),
        *own.crds(),
    ]
