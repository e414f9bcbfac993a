"""The demo, and the commands that open the manual's pages, as written and on one sandbox."""

import runpy
import shlex
import subprocess
from contextlib import contextmanager

import pytest

from gangline.sandbox import binaries, cluster
from gangline.sandbox.kubelets import Behaviour
from tests.cluster.support import GANGLINE, Cluster, Scheduler, environment, wait_until
from tests.support.build import pod, queue
from tests.support.manual import ROOT, assert_shows, block, blocks

DEMO = runpy.run_path(str(ROOT / "examples/demo.py"))


@pytest.fixture(scope="module")
def sandbox(programs):
    with cluster.start(4, 8, Behaviour()) as started:
        started.plane.install([DEMO["jobset_definition"]()])
        yield started


@pytest.fixture
def admin(sandbox):
    """Removes a test's jobs and queues afterwards."""
    admin = Cluster(sandbox.plane)
    yield admin
    for kind in ("deployments", "replicasets", "jobs.batch", "queues", "pods"):
        for each in admin.list(kind):
            admin.delete(kind, each["metadata"]["name"], each["metadata"].get("namespace", ""))


@pytest.fixture
def shell(sandbox, tmp_path):
    """Runs an example in Bash, as the sandbox's admin, in a folder that looks like a clone."""
    plane, programs = sandbox.plane, tmp_path / "bin"
    programs.mkdir()
    (programs / "kubectl").symlink_to(plane.kubectl)
    (programs / "helm").symlink_to(binaries.helm())
    for folder in ("examples", "deploy"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    env = {k: v for k, v in environment().items() if not k.startswith(("HELM_", "XDG_"))}
    env |= {"KUBECONFIG": str(plane.kubeconfig), "HOME": str(plane.folder)}
    env |= {"PATH": f"{programs}:{env['PATH']}", "REGISTRY": "registry.example.com"}

    def run(example):
        script = f'gangline() {{ {shlex.join(GANGLINE)} "$@"; }}\n{example}'
        command = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@contextmanager
def running(sandbox, *arguments):
    scheduler = Scheduler(sandbox.plane, arguments, sandbox.scheduler_kubeconfig, False)
    try:
        scheduler.wait_ready()
        yield scheduler
    finally:
        scheduler.stop()


def test_the_demo_goes_as_the_readme_shows(sandbox, admin):
    with running(sandbox):
        lines = [DEMO["STARTING"], *DEMO["story"](sandbox.plane)]
    assert_shows(block(ROOT / "README.md", "make demo"), "\n".join(lines))


def test_a_job_is_planned_on_a_snapshot(admin, shell, tmp_path):
    admin.create(queue("research"))
    (tmp_path / "train.yaml").write_text(blocks("jobs.md", "yaml")[0])
    assert "4 pods to bind" in shell(blocks("jobs.md", "sh")[0])


def test_a_window_books_a_rack(admin, shell):
    assert "firmware" in shell(blocks("nodes.md", "sh")[0])
    assert admin.get("nodewindows", "firmware", "")["spec"]["nodeSelector"]
    admin.delete("nodewindows", "firmware", "")


def test_a_tenant_is_held_to_its_queue(admin, shell):
    admin.kubectl("create", "namespace", "vision")
    admin.create(queue("vision"))
    shell(blocks("tenancy.md", "sh")[0])
    admin.create(pod("guest", annotations={"scheduling.volcano.sh/queue-name": "vision"}))
    assert "QueueForbidden" in shell("gangline explain guest")


def test_the_shadow_starts(sandbox):
    _, _, *arguments = shlex.split(blocks("migrate.md", "sh")[0])
    with running(sandbox, *arguments) as shadow:
        assert b"gangline_shadow_gangs" in shadow.get("/metrics").body


def test_the_quickstart_runs(sandbox, admin, shell):
    with running(sandbox):
        assert "llama-0" in shell(block("try.md", "kubectl create"))
        wait_until(lambda: sum(name.startswith("llama") for name in admin.bound()) == 3)


def test_the_chart_installs_and_takes_a_database(admin, shell):
    """This comes last, as the chart takes over the sandbox's roles."""
    shell(block("install.md", "helm install"))
    shell(block("install.md", "postgresqlSecret"))
    spec = admin.get("deployments", "gangline", "gangline-system")["spec"]["template"]["spec"]
    [container] = spec["containers"]
    assert container["image"].startswith("registry.example.com/gangline:")
    sources = [each.get("valueFrom") for each in container["env"]]
    assert {"secretKeyRef": {"name": "history", "key": "uri"}} in sources
