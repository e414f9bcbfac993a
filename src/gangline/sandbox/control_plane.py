"""A real etcd, API server, controller manager and scheduler, on loopback."""

import base64
import re
import secrets
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import msgspec
import yaml

from gangline.formats.kinds import NAMESPACE
from gangline.model import api
from gangline.model.api import Json
from gangline.sandbox import binaries, certificates
from gangline.sandbox.api import Api, Endpoint
from gangline.sandbox.errors import RefusedError
from gangline.sandbox.processes import Process, Processes, free_port

ETCD = "etcd"
API_SERVER = "kube-apiserver"
CONTROLLER_MANAGER = "kube-controller-manager"
KUBE_SCHEDULER = "kube-scheduler"

DRA_GATES = dict.fromkeys(
    ("DRAPartitionableDevices", "DRAConsumableCapacity", "DRADeviceTaints", "DRAExtendedResource"),
    True,
)


def offered(programs: Path, gates: Mapping[str, bool]) -> dict[str, bool]:
    """An API server does not start with a feature gate that it does not know."""
    command = [str(programs / API_SERVER), "--help"]
    listed = subprocess.run(command, capture_output=True, text=True, env={}).stdout
    return {gate: on for gate, on in gates.items() if re.search(rf"\b{gate}=", listed)}


# No node-lifecycle: simulated kubelets send no heartbeats, so it would taint every node.
_CONTROLLERS = (
    "clusterrole-aggregation",
    "deployment",
    "disruption",
    "ephemeral-volume",
    "garbage-collector",
    "job",
    "namespace",
    "persistentvolume-binder",
    "persistentvolume-protection",
    "persistentvolumeclaim-protection",
    "pod-garbage-collector",
    "replicaset",
    "resourceclaim",
    "resourcequota",
    "statefulset",
    "ttl-after-finished",
)
# The health check and own flags of each program that is a client of the API server.
_CLIENTS = {
    CONTROLLER_MANAGER: (
        "/healthz",
        "--controllers=" + ",".join(f"{name}-controller" for name in _CONTROLLERS),
    ),
    KUBE_SCHEDULER: ("/readyz",),
}
_CLIENT_FLAGS = ("--leader-elect=false", "--kube-api-qps=100000", "--kube-api-burst=100000")
_ADMIN = "admin"
_YEAR_SECONDS = 365 * 24 * 3600


class ControlPlane:
    """Entering starts etcd and the API server; `start` adds the other programs.

    `flags` holds extra flags by program. `users` get a token and no rights. `audit` holds the
    rules of an audit policy, whose events go to `audit_log`.
    """

    def __init__(
        self,
        programs: Path | None = None,
        *,
        gates: Mapping[str, bool] | None = None,
        flags: Mapping[str, Sequence[str]] | None = None,
        users: Sequence[str] = (),
        audit: Sequence[Json] = (),
    ) -> None:
        self.programs = binaries.locate(programs)
        self.kubectl = self.programs / "kubectl"
        self.running: dict[str, Process] = {}
        self._gates = gates or {}
        self._flags = flags or {}
        self._audit = audit
        self._tokens = {user: secrets.token_hex(16) for user in (_ADMIN, *users)}

    def __enter__(self) -> Self:
        self.processes = Processes()
        self.folder = self.processes.folder
        self.etcd_data = self.folder / "etcd"
        self.audit_log = self.folder / "audit.log"
        try:
            self._write_credentials()
            self.etcd = Endpoint(free_port())
            self.api = Api(free_port(), self._certificate, self._tokens[_ADMIN])
            self.kubeconfig = self.user_kubeconfig(_ADMIN)
            self.start(ETCD)
            self.start(API_SERVER)
        except BaseException:
            self.processes.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.processes.close()

    def start(self, program: str) -> Process:
        """Start a program unless it runs, and wait until it is ready. Addresses and data stay."""
        if program in self.running:
            return self.running[program]
        endpoint: Endpoint
        if program == ETCD:
            endpoint, checks, flags = self.etcd, ["/health"], self._etcd_flags()
        elif program == API_SERVER:
            endpoint, flags = self.api, self._api_server_flags()
            checks = ["/readyz", NAMESPACE.path(name="default")]
        else:
            endpoint = Endpoint(free_port(), self._certificate)
            check, *flags = _CLIENTS[program]
            checks = [check]
            flags += [*self._serving_flags(endpoint), *_CLIENT_FLAGS]
            flags.append(f"--kubeconfig={self.kubeconfig}")
        command = [str(self.programs / program), *flags, *self._flags.get(program, ())]
        # An empty environment, so that no ETCD_* or in-cluster variable redirects anything.
        process = self.running[program] = self.processes.start(program, command, env={})
        process.wait_until(lambda: all(map(endpoint.answers, checks)))
        return process

    def kill(self, program: str) -> None:
        """SIGKILL a program, if it runs."""
        if process := self.running.pop(program, None):
            process.kill()

    def check(self) -> None:
        """Raise, with the end of its log, if a program has died."""
        for process in list(self.running.values()):  # another thread may be starting one
            process.check()

    def install(self, manifests: Iterable[Json]) -> None:
        """Create objects in order, leaving alone those that exist."""
        for manifest in manifests:
            try:
                self.api.create(manifest)
            except RefusedError as error:
                if error.status != 409:
                    raise

    def user_kubeconfig(self, user: str) -> Path:
        return self._write_kubeconfig(user, self._tokens[user])

    def service_account_kubeconfig(self, namespace: str, name: str) -> Path:
        """A kubeconfig for a service account, which is created if need be."""
        meta = {"namespace": namespace, "name": name}
        self.install(
            [
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
                {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta},
            ]
        )
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        issued = self.api.call(api.post(path, {"spec": {"expirationSeconds": _YEAR_SECONDS}}))
        return self._write_kubeconfig(f"{namespace}.{name}", issued["status"]["token"])

    def _write_credentials(self) -> None:
        self._certificate = self.folder / "tls.crt"
        key = certificates.write_key(self.folder / "tls.key")
        certificates.write_certificate(self._certificate, key)
        certificates.write_key(self.folder / "tokens.key")
        (self.folder / "tokens.csv").write_text(
            "".join(
                f"{token},{user},{user}{',system:masters' if user == _ADMIN else ''}\n"
                for user, token in self._tokens.items()
            )
        )

    def _write_kubeconfig(self, user: str, token: str) -> Path:
        name = "gangline-sandbox"
        authority = base64.b64encode(self._certificate.read_bytes()).decode()
        cluster = {"server": self.api.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
            "current-context": name,
        }
        path = self.folder / f"{user}.kubeconfig"
        # Replaced whole, because a running client may be reading it.
        draft = path.with_suffix(".draft")
        draft.write_text(yaml.safe_dump(config))
        return draft.replace(path)

    def _etcd_flags(self) -> list[str]:
        peer = f"http://127.0.0.1:{free_port()}"
        return [
            f"--data-dir={self.etcd_data}",
            f"--listen-client-urls={self.etcd.url}",
            f"--advertise-client-urls={self.etcd.url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]

    def _serving_flags(self, endpoint: Endpoint) -> list[str]:
        return [
            "--bind-address=127.0.0.1",
            f"--secure-port={endpoint.port}",
            f"--tls-cert-file={self._certificate}",
            f"--tls-private-key-file={self.folder / 'tls.key'}",
            *(f"--feature-gates={gate}={str(on).lower()}" for gate, on in self._gates.items()),
        ]

    def _api_server_flags(self) -> list[str]:
        flags = [
            *self._serving_flags(self.api),
            f"--etcd-servers={self.etcd.url}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=RBAC",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.folder / 'tokens.key'}",
            f"--service-account-signing-key-file={self.folder / 'tokens.key'}",
            "--allow-privileged",
            # Both wait for controllers that do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        ]
        if self._gates.get("DRADeviceTaints"):
            # Without this API the gate makes kube-scheduler bind no pod at all.
            flags.append("--runtime-config=resource.k8s.io/v1alpha3=true")
        if self._audit:
            policy = self.folder / "audit-policy.json"
            head = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy"}
            body = {"omitStages": ["RequestReceived"], "rules": self._audit}
            policy.write_bytes(msgspec.json.encode(head | body))
            flags += [f"--audit-policy-file={policy}", f"--audit-log-path={self.audit_log}"]
        return flags
