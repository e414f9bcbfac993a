"""Volcano Job plugins: what each adds to a pod, and the objects that some of them need."""

import json
import shlex
from collections.abc import Callable, Iterator

from msgspec import Struct

from gangline.controllers import parts
from gangline.controllers.cache import KeyPair, View
from gangline.controllers.writes import Ensure
from gangline.formats import kinds
from gangline.formats.volcano_job import Job, Task
from gangline.formats.volcano_plugins import Flag, Flags
from gangline.model.api import Json, Kind

_SSH_FILES = ("id_rsa", "id_rsa.pub", "authorized_keys", "config")

# $1 is the master's host, $2 its port and $3 the most seconds to wait.
_WAIT_FOR_MASTER = """\
end=$(($(date +%s) + $3))
until nc -z -w 2 "$1" "$2" 2>/dev/null || bash -c ': </dev/tcp/$0/$1' "$1" "$2" 2>/dev/null; do
  [ "$(date +%s)" -lt "$end" ] || { echo "$1:$2 did not answer within $3 s"; exit 1; }
  sleep 2
done
"""


class Draft(Struct, frozen=True):
    """A pod on its way to being created."""

    job: Job
    task: Task
    index: int
    annotations: dict[str, str]
    spec: Json

    @property
    def containers(self) -> list[Json]:
        return list(self.spec["containers"])

    @property
    def all_containers(self) -> list[Json]:
        return [*self.containers, *self.spec.get("initContainers", ())]


def pod_name(job: Job, task: Task, index: int) -> str:
    return f"{job.meta.name}-{task.name}-{index}"


def _host(job: Job, task: Task, index: int) -> str:
    name = task.pod.hostname or pod_name(job, task, index)
    return f"{name}.{task.pod.subdomain or job.meta.name}"


def _hosts(job: Job, task: Task) -> list[str]:
    return list(dict.fromkeys(_host(job, task, index) for index in range(task.replicas)))


def _replicas(job: Job, name: Flag) -> int:
    return job.tasks[str(name)].replicas if name in job.tasks else 0


def _rank(pod: Draft, flags: Flags, masters: int) -> int | None:
    ranks = {flags["worker"]: masters + pod.index, flags["master"]: pod.index}
    return ranks.get(pod.task.name)


def _expose(containers: list[Json], name: str, number: Flag) -> None:
    for container in containers:
        if all(port.get("containerPort") != number for port in container.get("ports", ())):
            parts.append([container], "ports", {"name": name, "containerPort": number})


def _host_variables(task: Task) -> tuple[str, str]:
    name = task.name.replace("-", "_").upper()
    return f"VC_{name}_HOSTS", f"VC_{name}_NUM"


def _env(pod: Draft, _: Flags) -> None:
    parts.set_env(pod.all_containers, {"VK_TASK_INDEX": pod.index, "VC_TASK_INDEX": pod.index})


def _svc(pod: Draft, flags: Flags) -> None:
    job, name = pod.job, f"{pod.job.meta.name}-svc"
    pod.spec["hostname"] = pod.task.pod.hostname or pod_name(job, pod.task, pod.index)
    pod.spec["subdomain"] = pod.task.pod.subdomain or job.meta.name
    if flags["inject-hosts-env"]:
        for key in (key for task in job.tasks.values() for key in _host_variables(task)):
            source = {"configMapKeyRef": {"name": name, "key": key}}
            parts.append(pod.all_containers, "env", {"name": key, "valueFrom": source})
    volume = {"name": name, "configMap": {"name": name}}
    parts.mount(pod.spec, pod.all_containers, volume, "/etc/volcano")


def _ssh(pod: Draft, flags: Flags) -> None:
    name, path = f"{pod.job.meta.name}-ssh", str(flags["ssh-key-file-path"])
    volume = parts.ssh_volume(name, name, path, ((file, f".ssh/{file}") for file in _SSH_FILES))
    parts.mount(pod.spec, pod.all_containers, volume, path, subPath=".ssh")


def _mpi(pod: Draft, flags: Flags) -> None:
    if pod.task.name == flags["master"]:
        if not (workers := pod.job.tasks.get(str(flags["worker"]))):
            return
        parts.set_env(pod.all_containers, {"MPI_HOST": ",".join(_hosts(pod.job, workers))})
    _expose(pod.all_containers, "mpijob-port", flags["port"])


def _pytorch(pod: Draft, flags: Flags) -> None:
    if not (master := pod.job.tasks.get(str(flags["master"]))):
        return
    address, port = _host(pod.job, master, 0), flags["port"]
    variables = parts.present(
        MASTER_ADDR=address,
        MASTER_PORT=port,
        WORLD_SIZE=master.replicas + _replicas(pod.job, flags["worker"]),
        RANK=_rank(pod, flags, master.replicas),
    )
    _expose(pod.containers, "pytorchjob-port", port)
    parts.set_env(pod.containers, variables)
    if flags["wait-master-enabled"] and pod.task.name == flags["worker"]:
        name, arguments = "wait-for-master", (address, port, flags["wait-master-timeout"])
        command = ["/bin/sh", "-c", _WAIT_FOR_MASTER, name, *map(str, arguments)]
        waiter = {"name": name, "image": flags["wait-master-image"], "command": command}
        if all(container.name != name for container in pod.task.pod.init_containers):
            parts.append([pod.spec], "initContainers", waiter)


def _tensorflow(pod: Draft, flags: Flags) -> None:
    job = pod.job
    if len(job.tasks) == 1 and job.replicas == 1:
        return
    roles = {str(flags[role]): role for role in ("ps", "worker", "chief", "evaluator")}
    cluster = {
        role: [f"{_host(job, task, index)}:{flags['port']}" for index in range(task.replicas)]
        for name, role in roles.items()
        if (task := job.tasks.get(name)) and task.replicas
    }
    place = {"type": roles.get(pod.task.name, pod.task.name), "index": pod.index}
    config = json.dumps({"cluster": cluster, "task": place}, separators=(",", ":"))
    parts.set_env(pod.containers, {"TF_CONFIG": config})


def _ray_ports(flags: Flags) -> dict[str, Flag]:
    names = {"gcs": "port", "dashboard": "dashboardPort", "client-server": "clientPort"}
    return {name: flags[flag] for name, flag in names.items()}


def _ray(pod: Draft, flags: Flags) -> None:
    head = _host(pod.job, pod.job.tasks[str(flags["head"])], 0)
    commands = {
        "head": f"--head --block --dashboard-host=0.0.0.0 --port={flags['port']} "
        f"--dashboard-port={flags['dashboardPort']} --ray-client-server-port={flags['clientPort']}",
        "worker": f"--block --address={shlex.quote(head)}:{flags['port']}",
    }
    for role, options in commands.items():
        for container in pod.containers:
            if (pod.task.name, container["name"]) == (flags[role], flags[f"{role}Container"]):
                container["command"] = ["sh", "-c", f"ray start {options}"]
                if role == "head":
                    for name, number in _ray_ports(flags).items():
                        _expose([container], name, number)


def _hcclrank(pod: Draft, flags: Flags) -> None:
    variables = (each for container in pod.containers for each in container.get("env", ()))
    stated = (each["value"] for each in variables if each.get("name") == "RANK" and "value" in each)
    rank = next(stated, _rank(pod, flags, _replicas(pod.job, flags["master"])))
    if rank is not None:
        pod.annotations.setdefault("hccl/rankIndex", str(rank))


_PLUGINS: dict[str, Callable[[Draft, Flags], None]] = {
    "env": _env,
    "svc": _svc,
    "ssh": _ssh,
    "mpi": _mpi,
    "pytorch": _pytorch,
    "tensorflow": _tensorflow,
    "ray": _ray,
    "hcclrank": _hcclrank,
}


def apply(pod: Draft) -> None:
    for name, flags in pod.job.plugins.items():
        _PLUGINS[name](pod, flags)


def objects(job: Job) -> Iterator[tuple[Kind, Json]]:
    """The watched objects that the job's plugins need."""

    def child(kind: Kind, suffix: str, **content: Json) -> tuple[Kind, Json]:
        return kind, parts.child(
            kind, job.meta.name + suffix, kinds.VOLCANO_JOB, job.meta
        ) | content

    members = {"volcano.sh/job-name": job.meta.name, "volcano.sh/job-namespace": job.meta.namespace}
    if svc := job.plugins.get("svc"):
        data: Json = {}
        for task in job.tasks.values():
            hosts, (hosts_key, count_key) = _hosts(job, task), _host_variables(task)
            data[f"{task.name.replace('-', '_')}.host"] = "\n".join(hosts)
            data |= {hosts_key: ",".join(hosts), count_key: str(len(hosts))}
        yield child(kinds.CONFIG_MAP, "-svc", data=data)
        publish = bool(svc["publish-not-ready-addresses"])
        yield child(kinds.SERVICE, "", spec=parts.headless(members, publish))
        if not svc["disable-network-policy"]:
            peers = {"podSelector": {"matchLabels": members}}
            rules = {"ingress": [{"from": [peers]}], "policyTypes": ["Ingress"]}
            yield child(kinds.NETWORK_POLICY, "", spec=peers | rules)
    if ray := job.plugins.get("ray"):
        ports = [
            {"name": name, "port": number, "targetPort": number, "protocol": "TCP"}
            for name, number in _ray_ports(ray).items()
        ]
        head = members | {"volcano.sh/task-spec": ray["head"]}
        yield child(kinds.SERVICE, "-head-svc", spec={"selector": head, "ports": ports})


def ssh_config(job: Job) -> str:
    """Short names match by pattern: a subPath mount is never refreshed, yet the job may grow."""
    lines = ["StrictHostKeyChecking no", "UserKnownHostsFile /dev/null"]
    port = f"  Port {job.plugins['ssh']['ssh-port']}"
    # The longest name goes first, because ssh takes the first match and `a-*` matches `a-b-0`.
    for task in sorted(job.tasks.values(), key=lambda task: -len(task.name)):
        short = task.pod.hostname or f"{job.meta.name}-{task.name}-*"
        domain = task.pod.subdomain or job.meta.name
        lines += [f"Host {short} !*.*", f"  HostName %h.{domain}", port]
        lines += [f"Host {short}.{domain}", port]
    return "\n".join(lines) + "\n"


def secret(job: Job, view: View) -> list[Ensure]:
    if not (flags := job.plugins.get("ssh")):
        return []

    def data() -> dict[str, str]:
        given = KeyPair(str(flags["ssh-private-key"]), str(flags["ssh-public-key"]))
        keys = given if given.private else view.settings.make_keys("rsa")
        contents = (keys.private, keys.public, keys.public, ssh_config(job))
        return dict(zip(_SSH_FILES, contents, strict=True))

    body = parts.child(kinds.SECRET, f"{job.meta.name}-ssh", kinds.VOLCANO_JOB, job.meta)
    return [Ensure(kinds.SECRET, body, data)]
