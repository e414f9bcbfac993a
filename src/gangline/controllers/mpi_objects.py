"""The objects that an MPIJob is made of."""

import json
from collections.abc import Iterable

from msgspec import Struct

from gangline.controllers import parts
from gangline.controllers.cache import Settings, View
from gangline.controllers.writes import Create, Ensure
from gangline.formats import keys, kinds
from gangline.formats.mpijob import Job, SchedulingPolicy
from gangline.formats.templates import PodSpec, Role, is_extended
from gangline.model.api import Json, Kind

_LABEL = "training.kubeflow.org/"
JOB_NAME = f"{_LABEL}job-name"
_CONFIG_PATH = "/etc/mpi"
_HOSTFILE = f"{_CONFIG_PATH}/hostfile"
_SSH_RETRIES = "-o ConnectionAttempts=10"
_SSH_FILES = (
    ("ssh-privatekey", "id_rsa"),
    ("ssh-publickey", "id_rsa.pub"),
    ("ssh-publickey", "authorized_keys"),
)
OTHER_SCHEDULER = "SetPodTemplateSchedulerName"
_AT_STARTUP_PATIENCE_SECONDS = 300

# ssh retries a refused connection, but gives up at once on a name that does not resolve. A
# worker's name resolves only once it is ready, so this one loop waits for both. The hostfile is
# read afresh each time, because the job may be scaled meanwhile. $1 is the hostfile, and $2 the
# most seconds to wait, if there is a limit.
_WAIT_SCRIPT = """\
command -v getent >/dev/null || { echo "cannot wait: the image has no getent"; exit 0; }
unresolved() {
  while IFS=': ' read -r host _; do
    getent hosts "$host" >/dev/null || { echo "$host"; return; }
  done <"$1"
}
waited=0
while host=$(unresolved "$1"); [ -n "$host" ] && [ "$waited" != "$2" ]; do
  [ "$host" = "$last" ] || echo "waiting for $host"
  last=$host waited=$((waited + 1))
  sleep 1
done
"""


class Gang(Struct, frozen=True):
    """Which PodGroup API a job's pods use, and which scheduler they name."""

    kind: Kind
    scheduler_name: str


def new_gang(job: Job, settings: Settings) -> Gang | None:
    """With None, the job gets no PodGroup and each template keeps its schedulerName."""
    setting, ours = settings.gang_scheduling, settings.scheduler_names
    named = [role.pod.scheduler_name for role in job.roles if role.pod.scheduler_name]
    if setting == "none" or (setting == "template" and not set(named) <= set(ours)):
        return None
    if setting in ("", "template"):
        return Gang(kinds.VOLCANO_GROUP, next((name for name in named if name in ours), ours[0]))
    return Gang(kinds.VOLCANO_GROUP if setting == "volcano" else kinds.COSCHEDULING_GROUP, setting)


def warnings(job: Job, gang: Gang | None) -> dict[str, str]:
    """What the spec says to no effect, by the reason of its Event."""
    found, policy = {}, job.spec.run_policy.scheduling_policy
    if others := sorted(job.spec.mpi_replica_specs.keys() - {"Launcher", "Worker"}):
        found["UnknownReplicaType"] = f"spec.mpiReplicaSpecs.{others[0]} gets no pods"
    for role in job.roles:
        subject = f"the {role.name.lower()} template's"
        if role.pod.restart_policy not in ("", job.restart_policy(role)):
            problem = f"restartPolicy gives way to the replica spec's, {job.restart_policy(role)}"
            found["SetPodTemplateRestartPolicy"] = f"{subject} {problem}"
        if gang and role.pod.scheduler_name not in ("", gang.scheduler_name):
            found[OTHER_SCHEDULER] = f"{subject} schedulerName gives way to {gang.scheduler_name}"
        if role.template.get("metadata", {}).get("finalizers"):
            found["UnusedFinalizers"] = f"{subject} finalizers are not copied to its pods"
    if gang is None:
        unused = {"UnusedSchedulingPolicy": "schedulingPolicy has no use without a gang"}
        return found if policy == SchedulingPolicy() else found | unused
    field, stated = "scheduleTimeoutSeconds", bool(policy.schedule_timeout_seconds)
    if gang.kind == kinds.COSCHEDULING_GROUP:
        field, stated = "priorityClass", bool(policy.priority_class)
    if stated:
        found["UnusedSchedulingPolicy"] = f"{gang.kind} have no use for schedulingPolicy.{field}"
    return found


def worker_name(job: Job, index: int) -> str:
    return f"{job.meta.name}-worker-{index}"


def launcher_name(job: Job) -> str:
    return f"{job.meta.name}-launcher"


def _child(job: Job, kind: Kind, suffix: str = "") -> Json:
    name = job.meta.name
    return parts.child(kind, name + suffix, kinds.MPI_JOB, job.meta, labels={"app": name})


def _selector(job: Job) -> dict[str, str]:
    return {f"{_LABEL}operator-name": "mpi-operator", JOB_NAME: job.meta.name}


def service(job: Job, publish_not_ready: bool) -> Json:
    return _child(job, kinds.SERVICE) | {"spec": parts.headless(_selector(job), publish_not_ready)}


def config_map(job: Job, running_workers: Iterable[str], domain: str) -> Json:
    suffix = f"{job.meta.name}.{job.meta.namespace}.svc.{domain}".removesuffix(".")

    def hosts(workers: Iterable[str]) -> list[str]:
        first = [launcher_name(job)] if job.spec.run_launcher_as_worker else []
        return [f"{pod}.{suffix}" for pod in (*first, *workers)]

    slots = " slots=" if job.spec.mpi_implementation == "OpenMPI" else ":"
    wanted = hosts(worker_name(job, index) for index in range(job.workers))
    data = {
        "hostfile": "".join(f"{host}{slots}{job.spec.slots_per_worker}\n" for host in wanted),
        "discover_hosts.sh": "#!/bin/sh\n"
        + "".join(f"echo {host}\n" for host in hosts(sorted(running_workers))),
    }
    return _child(job, kinds.CONFIG_MAP, "-config") | {"data": data}


def secret(job: Job, view: View) -> Ensure:
    def data() -> dict[str, str]:
        pair = view.settings.make_keys("ecdsa")
        return {"ssh-privatekey": pair.private, "ssh-publickey": pair.public}

    body = _child(job, kinds.SECRET, "-ssh") | {"type": "kubernetes.io/ssh-auth"}
    return Ensure(kinds.SECRET, body, data)


def _cost(pod: PodSpec) -> dict[str, int]:
    return pod.total("requests")


def _limits(pod: PodSpec) -> dict[str, int]:
    return {name: n for name, n in pod.total("limits").items() if not is_extended(name)}


def group(job: Job, gang: Gang, view: View) -> Json:
    policy = job.spec.run_policy.scheduling_policy
    resources = policy.min_resources
    if resources is None:
        resources = dict(parts.gang_resources(job.roles, job.minimum, _cost, view))
    spec: Json = {"minMember": job.minimum or None, "minResources": resources or None}
    annotations = parts.run_options(job.meta)
    if gang.kind == kinds.COSCHEDULING_GROUP:
        spec["scheduleTimeoutSeconds"] = policy.schedule_timeout_seconds
        if job.queue:
            annotations[keys.QUEUE_NAME] = job.queue
    else:
        classes = (policy.priority_class, *(role.pod.priority_class_name for role in job.roles))
        spec["priorityClassName"] = next(filter(None, classes), None)
        if job.queue:
            spec["queue"] = job.queue
        if limits := parts.gang_resources(job.roles, job.minimum, _limits, view):
            annotations[keys.MIN_LIMITS] = json.dumps(limits)
    metadata = parts.present(annotations=annotations or None)
    body = parts.child(gang.kind, job.meta.name, kinds.MPI_JOB, job.meta, **metadata)
    return body | {"spec": spec}


def _template(job: Job, role: Role, hostname: str, index: int | None, gang: Gang | None) -> Json:
    name = job.meta.name
    labels = _selector(job) | {f"{_LABEL}job-role": role.name.lower()}
    annotations = {}
    if index is not None:
        labels[f"{_LABEL}replica-index"] = str(index)
    if gang and gang.kind == kinds.VOLCANO_GROUP:
        annotations[keys.GROUP_NAME] = name
    elif gang:
        labels[keys.COSCHEDULING_GROUP] = name
    template = parts.draft(role, labels, annotations)
    meta = template["metadata"]
    meta.pop("finalizers", None)
    if not gang and (options := parts.run_options(job.meta)):
        stated = meta["labels"] | meta.get("annotations", {})
        inherited = {key: text for key, text in options.items() if key not in stated}
        meta["annotations"] = inherited | meta.get("annotations", {})
    spec = template["spec"]
    spec |= {"hostname": hostname, "subdomain": name, "restartPolicy": job.restart_policy(role)}
    if gang:
        spec["schedulerName"] = gang.scheduler_name
    if spec.get("hostNetwork"):
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"
    main, path = spec["containers"][:1], job.spec.ssh_auth_mount_path
    parts.set_env(main, {"K_MPI_JOB_ROLE": role.name.lower()})
    parts.mount(spec, main, parts.ssh_volume("ssh-auth", f"{name}-ssh", path, _SSH_FILES), path)
    return template


def worker(job: Job, role: Role, index: int, gang: Gang | None, domain: str) -> Create:
    name = worker_name(job, index)
    template = _template(job, role, name, index + job.spec.run_launcher_as_worker, gang)
    spec = template["spec"]
    main = spec["containers"][0]
    if not main.get("command") and not main.get("args"):
        main["command"] = ["/usr/sbin/sshd", "-De"]
    search = f"{job.meta.name}.{job.meta.namespace}.svc.{domain or 'cluster.local'}"
    parts.append([spec.setdefault("dnsConfig", {})], "searches", search)
    return parts.create_pod(name, template, kinds.MPI_JOB, job.meta)


def _launcher_env(job: Job) -> dict[str, object]:
    slots = job.spec.slots_per_worker
    variables: dict[str, dict[str, object]] = {
        "OpenMPI": {
            "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
            "OMPI_MCA_orte_default_hostfile": _HOSTFILE,
            "OMPI_MCA_plm_rsh_args": _SSH_RETRIES,
            "OMPI_MCA_orte_set_default_slots": slots,
        },
        "Intel": {
            "I_MPI_HYDRA_HOST_FILE": _HOSTFILE,
            "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": _SSH_RETRIES,
            "I_MPI_PERHOST": slots,
        },
        "MPICH": {"HYDRA_HOST_FILE": _HOSTFILE, "HYDRA_LAUNCH_EXTRA_ARGS": _SSH_RETRIES},
    }
    env = variables[job.spec.mpi_implementation]
    if not job.spec.run_launcher_as_worker:
        env |= {"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": ""}
    return env


def _waiter(job: Job, main: Json) -> Json:
    """An init container that holds the launcher back while it already has its place in the gang.

    It has the launcher's image, user, CPU and memory, so it passes the same admission checks and
    adds nothing to the pod's request.
    """
    patience = "" if job.waits_for_workers else str(_AT_STARTUP_PATIENCE_SECONDS)
    pod, name = job.launcher.pod, "wait-for-workers"
    # Many manifests bring a waiter of their own, under the obvious name.
    if any(each.name == name for each in (*pod.init_containers, *pod.containers)):
        name = f"gangline-{name}"
    stated = pod.containers[0].resources
    resources = {
        side: {key: value for key, value in amounts.items() if "/" not in key}
        for side, amounts in (("requests", stated.requests), ("limits", stated.limits))
    }
    return {
        **{
            key: main[key] for key in ("image", "imagePullPolicy", "securityContext") if key in main
        },
        "name": name,
        "command": ["/bin/sh", "-c", _WAIT_SCRIPT, name, _HOSTFILE, patience],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": ""}],
        "resources": resources,
    }


def launcher_template(job: Job, gang: Gang | None) -> Json:
    index = 0 if job.spec.run_launcher_as_worker else None
    template = _template(job, job.launcher, launcher_name(job), index, gang)
    spec = template["spec"]
    readers = spec["containers"][:1]
    parts.set_env(readers, _launcher_env(job))
    # An elastic job may start with fewer workers than its hostfile lists.
    if job.workers and (job.waits_for_workers or job.minimum > job.workers):
        readers.append(_waiter(job, readers[0]))
        spec["initContainers"] = [readers[1], *spec.get("initContainers", ())]
    files = (("hostfile", 0o444), ("discover_hosts.sh", 0o555))
    source = {
        "name": f"{job.meta.name}-config",
        "items": [{"key": file, "path": file, "mode": mode} for file, mode in files],
    }
    parts.mount(spec, readers, {"name": "mpi-job-config", "configMap": source}, _CONFIG_PATH)
    return template


def launcher(job: Job, gang: Gang | None) -> Create:
    """Its TTL comes later, and so does its deadline if it has to wait for the workers."""
    policy = job.spec.run_policy
    spec = parts.present(
        template=launcher_template(job, gang),
        activeDeadlineSeconds=None if job.waits_for_workers else policy.active_deadline_seconds,
        backoffLimit=policy.backoff_limit,
        podReplacementPolicy="Failed",
        suspend=policy.suspend or None,
    )
    return Create(kinds.BATCH_JOB, _child(job, kinds.BATCH_JOB, "-launcher") | {"spec": spec})
