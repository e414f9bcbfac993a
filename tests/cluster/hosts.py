"""Really runs pods, each in network, mount and UTS namespaces over this machine's own files.

The network is a bridge in a namespace of its own, with no way out. A pod gets its command, its
environment and its Secret and ConfigMap volumes from its manifest, and nothing else of the job.
"""

import base64
import os
import shlex
import signal
import subprocess
from contextlib import suppress

# What an MPI image brings. A shared /etc/hosts stands in for the cluster's DNS.
_IMAGE = {
    "ssh/ssh_config": "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n",
    "ssh/sshd_config": "HostKey /etc/ssh/host_key\nPasswordAuthentication no\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
    "shadow": "root:*:20000::::::\n",
    "hosts": "",
}
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def _ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


class Hosts:
    def __init__(self, folder, cluster):
        self._folder, self._cluster = folder, cluster
        self._switch = f"gangline-{os.getpid()}"
        self._namespaces, self._processes, self.addresses = [], [], {}
        self._image, self._names = folder / "image", folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n")
        for path, text in _IMAGE.items():
            (self._image / path).parent.mkdir(parents=True, exist_ok=True)
            (self._image / path).write_text(text)
        keygen = ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self._image / "ssh/host_key"]
        subprocess.run(keygen, check=True)

    def __enter__(self):
        self._add_namespace(self._switch)
        _ip(f"-n {self._switch} link add switch up type bridge")
        return self

    def __exit__(self, *_):
        # Each pod is a PID namespace, so whatever it started dies with it.
        for process in self._processes:
            with suppress(ProcessLookupError):
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for namespace in self._namespaces:
            _ip(f"netns delete {namespace}")

    def publish(self, pod):
        """Give a pod the name that its headless Service would."""
        meta, spec = pod["metadata"], pod["spec"]
        service = self._cluster.get("services", spec["subdomain"])["spec"]
        assert service["clusterIP"] == "None"
        assert service["selector"].items() <= meta["labels"].items()
        name = f"{spec['hostname']}.{spec['subdomain']}.{meta['namespace']}.svc"
        with self._names.open("a") as names:
            names.write(f"{self.addresses[meta['name']]} {name}\n")

    def start(self, pod, container):
        """The container's process. Its output is in `log(pod, container)`."""
        name = pod["metadata"]["name"]
        if name not in self.addresses:
            self._connect(name)
        scratch = self._folder / f"{name}-{container['name']}"
        scratch.mkdir()
        layers = f"lowerdir=/etc,upperdir={scratch}/upper,workdir={scratch}/work"
        steps = [
            ["hostname", pod["spec"]["hostname"]],
            *(["mount", "-t", "tmpfs", "none", path] for path in (scratch, "/run", "/dev/shm")),
            ["mkdir", f"{scratch}/work", f"{scratch}/home", "/run/sshd"],
            ["cp", "-r", self._image, f"{scratch}/upper"],
            ["mount", "-t", "overlay", "-o", layers, "none", "/etc"],
            ["mount", "--bind", self._names, "/etc/hosts"],
            ["mount", "--bind", f"{scratch}/home", "/root"],
        ]
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            source = self._project(volumes[mount["name"]], f"{scratch}-{mount['name']}")
            steps += [["mkdir", "-p", mount["mountPath"]]]
            steps += [["mount", "--bind", "-o", "ro", source, mount["mountPath"]]]
        steps.append(["exec", *container["command"], *container.get("args", ())])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        isolated = ["unshare", "--mount-proc", "--uts", "--pid", "--kill-child", "sh", "-c", script]
        environment = {each["name"]: each.get("value", "") for each in container["env"]}
        with open(f"{scratch}.log", "w") as log:
            process = subprocess.Popen(
                ["ip", "netns", "exec", f"{self._switch}-{name}", *isolated],
                env={"PATH": _PATH, "HOME": "/root"} | environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def log(self, pod, container):
        return (self._folder / f"{pod['metadata']['name']}-{container['name']}.log").read_text()

    def _add_namespace(self, name):
        _ip(f"netns add {name}")
        self._namespaces.append(name)
        _ip(f"-n {name} link set lo up")

    def _connect(self, name):
        number, namespace = len(self.addresses) + 1, f"{self._switch}-{name}"
        self.addresses[name] = f"10.99.0.{number}"
        self._add_namespace(namespace)
        _ip(f"-n {self._switch} link add port{number} type veth peer eth0 netns {namespace}")
        _ip(f"-n {self._switch} link set port{number} master switch up")
        _ip(f"-n {namespace} address add {self.addresses[name]}/24 dev eth0")
        _ip(f"-n {namespace} link set eth0 up")

    def _project(self, volume, folder):
        """Write a volume's files as a kubelet would."""
        if source := volume.get("secret"):
            data = self._cluster.get("secrets", source["secretName"])["data"]
            data = {key: base64.b64decode(value).decode() for key, value in data.items()}
        else:
            source = volume["configMap"]
            data = self._cluster.get("configmaps", source["name"])["data"]
        os.mkdir(folder)
        for item in source["items"]:
            with open(f"{folder}/{item['path']}", "w") as file:
                file.write(data[item["key"]])
                os.fchmod(file.fileno(), item.get("mode", source["defaultMode"]))
        return folder
