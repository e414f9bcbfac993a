"""A test's view of a real control plane: plain dicts in, plain dicts out."""

import base64
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import gangline
from gangline.model import api
from gangline.model.api import Kind, Request
from gangline.sandbox.api import Endpoint
from gangline.sandbox.control_plane import CONTROLLER_MANAGER, KUBE_SCHEDULER
from gangline.sandbox.errors import RefusedError
from gangline.sandbox.kubelets import Behaviour, in_thread
from gangline.sandbox.processes import free_port
from tests.support.build import flatten

GANGLINE = [sys.executable, "-m", "gangline"]


def environment():
    """For a child that runs the code under test, and can find no cluster or history by itself."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
    source = str(Path(gangline.__file__).parents[1])
    return kept | {"PYTHONPATH": source, "KUBECONFIG": os.devnull, "GANGLINE_HISTORY": "off"}


def wait_until(condition, timeout=60):
    """The first true result of `condition`. A failed assertion in it counts as not yet."""
    deadline = time.monotonic() + timeout
    while True:
        late = time.monotonic() > deadline
        try:
            if result := condition():
                return result
        except AssertionError:
            if late:
                raise
        assert not late, f"still {result!r} after {timeout} s"
        time.sleep(0.05)


class Cluster:
    """Acts as admin. A `kind` is a Kind or a name: "pods", "Pod", "jobs.batch.volcano.sh".

    A refused request raises RefusedError, which has the `status`.
    """

    wait_until = staticmethod(wait_until)

    def __init__(self, plane):
        self.plane = plane
        self.kubeconfig = plane.kubeconfig
        self.send = plane.api.send
        self.cleanup = ExitStack()
        self._kinds = {}

    def create(self, *manifests):
        """Takes manifests and lists of them. Returns the object, or a list if given several."""
        created = [self.plane.api.create(manifest) for manifest in flatten(manifests)]
        return created[0] if len(manifests) == 1 and isinstance(manifests[0], dict) else created

    def get(self, kind, name, namespace="default"):
        """The object, or None."""
        return self._unless_absent(api.get(self.kind(kind).path(namespace, name)))

    def list(self, kind, namespace="", *, labels="", fields=""):
        query = f"?labelSelector={labels}&fieldSelector={fields}"
        return self.plane.api.call(api.get(self.kind(kind).path(namespace) + query))["items"]

    def patch(self, kind, name, body, namespace="default", *, subresource="", strategic=False):
        path = self.kind(kind).path(namespace, name, subresource)
        content_type = api.STRATEGIC_PATCH if strategic else api.MERGE_PATCH
        return self.plane.api.call(api.patch(path, body, content_type))

    def delete(self, kind, name, namespace="default", *, grace=0):
        """Removes a pod at once. With `grace=None` a bound pod stays until a kubelet ends it."""
        query = "" if grace is None else f"&gracePeriodSeconds={grace}"
        path = f"{self.kind(kind).path(namespace, name)}?propagationPolicy=Background{query}"
        self._unless_absent(Request("DELETE", path))

    def bind(self, name, node, namespace="default"):
        binding = {"metadata": {"name": name}, "target": {"name": node}}
        self.plane.api.call(api.post(self.kind("pods").path(namespace, name, "binding"), binding))

    def bound(self, namespace="default"):
        """The node of each bound pod, by the pod's name."""
        pods = self.list("pods", namespace, fields="spec.nodeName!=")
        return {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in pods}

    def wait_bound(self, count, namespace="default"):
        """`bound()`, once it holds at least this many pods."""

        def enough():
            bound = self.bound(namespace)
            assert len(bound) >= count, f"only {bound} are bound, not {count} pods"
            return [bound]

        return wait_until(enough)[0]

    def wait_phase(self, name, phase, namespace="default"):
        """The pod, once it is in this phase."""

        def reached():
            pod = self.get("pods", name, namespace)
            assert pod, f"there is no pod {name}"
            assert pod["status"]["phase"] == phase, pod["status"]
            return pod

        return wait_until(reached)

    def kubectl(self, *arguments, input=None):
        """Its output. Fails the test if kubectl fails."""
        cache = f"--cache-dir={self.plane.folder / 'kubectl'}"
        command = [self.plane.kubectl, f"--kubeconfig={self.kubeconfig}", cache, *arguments]
        done = subprocess.run(command, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start_kubelets(self, **behaviour):
        """Simulated kubelets for every node. The keywords are those of `Behaviour`."""
        self.cleanup.enter_context(in_thread(self.kubeconfig, Behaviour(**behaviour)))

    def start_controller_manager(self):
        self._start(CONTROLLER_MANAGER)

    def start_kube_scheduler(self):
        self._start(KUBE_SCHEDULER)

    def kind(self, kind):
        if isinstance(kind, Kind):
            return kind
        if kind not in self._kinds:
            for served in reversed(self.plane.api.discover()):
                self._kinds |= dict.fromkeys((served.name, served.plural, str(served)), served)
        return self._kinds[kind]

    def _start(self, program):
        self.cleanup.callback(self.plane.kill, program)
        self.plane.start(program)

    def _unless_absent(self, request):
        try:
            return self.plane.api.call(request)
        except RefusedError as error:
            if error.status != 404:
                raise
            return None


class Checkpoint:
    """Puts a control plane back as it was.

    It writes to etcd, where no finalizer, grace period or admission policy is in the way.
    The API server sees ordinary changes.
    """

    def __init__(self, plane):
        self._etcd = plane.etcd
        self._saved = self._read()

    def restore(self):
        """Returns whether any object had to be put back, rather than removed."""
        now = self._read(keys_only=True)
        added = [{"request_delete_range": {"key": key}} for key in now.keys() - self._saved.keys()]
        changed = [
            {"request_put": {"key": key, "value": saved["value"]}}
            for key, saved in self._saved.items()
            if now.get(key, {}).get("mod_revision") != saved["mod_revision"]
        ]
        # One each: the API server's caches expect every change to have a revision of its own.
        for step in added + changed:
            self._etcd.call(api.post("/v3/kv/txn", {"success": [step]}))
        if any(b"admissionpolic" in base64.b64decode(key) for key in now):
            # The server recompiles its policies once a second, and gives no sign of it.
            time.sleep(1.2)
        if changed:
            self._saved = self._read()
        return bool(changed)

    def _read(self, **options):
        start, end = (base64.b64encode(key).decode() for key in (b"/registry/", b"/registry0"))
        found = self._etcd.call(
            api.post("/v3/kv/range", {"key": start, "range_end": end} | options)
        )
        return {
            item["key"]: item
            for item in found["kvs"]
            if not base64.b64decode(item["key"]).startswith(b"/registry/leases/kube-system/apiserv")
        }


class Scheduler:
    """One `gangline run`, under its own service account."""

    def __init__(self, plane, arguments, kubeconfig, leader_elect, program=None):
        self.http = Endpoint(free_port())
        self.url = self.http.url
        command = [*(program or GANGLINE), "run", "--kubeconfig", kubeconfig]
        command += ["--listen-address", f"127.0.0.1:{self.http.port}"]
        self.dashboard = Endpoint(free_port())
        command += ["--dashboard-address", f"127.0.0.1:{self.dashboard.port}"]
        command += [] if leader_elect else ["--no-leader-elect"]
        command += map(str, arguments)
        self.process = plane.processes.start("gangline", command, environment())
        self.log = self.process.log
        self._exit_expected = False

    def get(self, path):
        """A Reply from its HTTP server."""
        return self.http.send(api.get(path))

    def metric(self, series):
        lines = self.get("/metrics").body.decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{series} "))

    def wait_ready(self):
        self.process.wait_until(lambda: self.http.answers("/readyz"), timeout=60)

    def kill(self):
        self._exit_expected = True
        self.process.kill()

    def wait_exit(self):
        """The exit code of a scheduler that is expected to end by itself."""
        self._exit_expected = True
        return self.process.popen.wait(60)

    def stop(self):
        """SIGTERM, which must end it cleanly."""
        try:
            if not self._exit_expected:
                self.process.check()
                self.process.popen.terminate()
                code = self.wait_exit()
                assert code == 0, self.process.failure(f"exited with {code} on SIGTERM")
        finally:
            self.kill()
        log = self.log()
        assert "Traceback" not in log, log[log.find("Traceback") :][:5000]
