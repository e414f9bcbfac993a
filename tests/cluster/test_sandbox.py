import json
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from gangline.sandbox.control_plane import API_SERVER, ControlPlane, offered
from gangline.sandbox.errors import SandboxError
from tests.cluster.support import GANGLINE, environment, wait_until


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


@pytest.fixture
def spawn(tmp_path):
    """Starts a command whose temporary files go to tmp_path/scratch."""
    (tmp_path / "scratch").mkdir()
    env = environment() | {"TMPDIR": str(tmp_path / "scratch")}
    started = []

    def start(*command):
        started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_the_command_serves_kubectl_on_loopback_and_leaves_nothing(programs, spawn, tmp_path):
    kubeconfig = tmp_path / "my config"
    sandbox = spawn(*GANGLINE, "sandbox", "--nodes=5", "--gpus=4", "--kubeconfig", kubeconfig)
    printed = ""
    while "Ctrl-C" not in printed:
        line = sandbox.stdout.readline()
        assert line, printed
        printed += line
    children = psutil.Process(sandbox.pid).children(recursive=True)

    def kubectl(config, *arguments):
        command = [programs / "kubectl", "--kubeconfig", config, f"--cache-dir={tmp_path}/cache"]
        return subprocess.run([*command, *arguments], capture_output=True, text=True).stdout

    assert f"export KUBECONFIG='{kubeconfig}'" in printed
    nodes = json.loads(kubectl(kubeconfig, "get", "nodes", "-ojson"))["items"]
    assert [node["status"]["allocatable"]["nvidia.com/gpu"] for node in nodes] == ["4"] * 5
    assert len({node["metadata"]["labels"]["sandbox.gangline.io/rack"] for node in nodes}) == 2
    assert "podgroups.scheduling.volcano.sh" in kubectl(kubeconfig, "get", "crds")
    account = re.search(r"gangline run --kubeconfig (\S+)", printed)[1]
    assert kubectl(account, "auth", "can-i", "list", "pods") == "yes\n"
    assert kubectl(account, "auth", "can-i", "delete", "nodes") == "no\n"
    sockets = [socket for child in children for socket in child.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}

    sandbox.send_signal(signal.SIGTERM)

    assert sandbox.wait(60) == 0
    assert not alive(children)
    assert not kubeconfig.exists()
    assert not list((tmp_path / "scratch").iterdir())


def test_nothing_outlives_a_killed_parent(spawn, tmp_path):
    parent = spawn(
        sys.executable,
        "-c",
        "from gangline.sandbox.processes import Processes\n"
        "processes = Processes()\n"
        "child = processes.start('sleep', ['sleep', '600'])\n"
        "print(flush=True)\n"
        "child.popen.wait()",
    )
    parent.stdout.readline()
    children = psutil.Process(parent.pid).children()
    assert len(alive(children)) == 2

    parent.kill()

    wait_until(lambda: not alive(children))
    assert not list((tmp_path / "scratch").iterdir())


def test_a_failed_start_shows_the_right_log_and_leaves_nothing(programs):
    before = psutil.Process().children()
    plane = ControlPlane(programs, flags={API_SERVER: ["--no-such-flag"]})

    with pytest.raises(SandboxError, match=r"(?s)kube-apiserver exited.*no-such-flag"), plane:
        pass

    assert set(psutil.Process().children()) <= set(before)
    assert not plane.folder.exists()


def test_a_program_may_start_while_the_others_are_checked(programs):
    plane, checked = ControlPlane(programs), []
    late = SimpleNamespace(check=lambda: checked.append("late"))
    plane.running["early"] = SimpleNamespace(check=lambda: plane.running.update(late=late))
    plane.check()
    plane.check()
    assert checked == ["late"]


def test_a_token_user_has_no_rights_and_is_audited(private_cluster):
    audit = [{"level": "Metadata", "users": ["guest"]}]
    cluster = private_cluster(crds=False, users=["guest"], audit=audit)
    guest = f"--kubeconfig={cluster.plane.user_kubeconfig('guest')}"

    with pytest.raises(AssertionError, match='User "guest" cannot list'):
        cluster.kubectl(guest, "get", "--raw=/api/v1/pods")

    wait_until(lambda: '"requestURI":"/api/v1/pods"' in cluster.plane.audit_log.read_text())
    assert cluster.list("customresourcedefinitions") == []


def test_only_the_gates_that_the_server_knows_are_set(programs):
    gates = {"DRADeviceTaints": True, "DeviceTaints": True, "OfALaterRelease": True}
    assert offered(programs, gates) == {"DRADeviceTaints": True}
