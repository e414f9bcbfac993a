"""`job list`, `queue list` and `node list` on a real API server, with a scheduler and without."""

import json
import shlex
import time

import pytest
from typer.testing import CliRunner

from gangline import manifests, version
from gangline.cli import app, asking
from gangline.formats import kinds
from tests.support.build import GPU, gang, node, nodes, pod, window
from tests.support.jobs import mpijob, vcjob
from tests.support.workloads import plain_pods, template, workload

MODEL, RACK = "nvidia.com/gpu.product", "topology.kubernetes.io/rack"
RBAC = "rbac.authorization.k8s.io"


@pytest.fixture
def cli(cluster):
    def call(line, kubeconfig=cluster.kubeconfig, status=0):
        arguments = [*shlex.split(line), "-k", str(kubeconfig)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        print(f"$ gangline {line}\n{result.output}")
        assert result.exit_code == status
        call.notes = result.stderr
        if "-o json" in line:
            return json.loads(result.stdout)
        return [line.split() for line in result.stdout.splitlines()]

    return call


def viewer(cluster, namespace):
    kubeconfig = cluster.plane.service_account_kubeconfig(namespace, "viewer")
    [role] = (each for each in manifests.user_roles() if each["metadata"]["name"].endswith("-view"))
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "viewer"},
        "subjects": [{"kind": "ServiceAccount", "name": "viewer", "namespace": namespace}],
    }
    head = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": "viewer", "namespace": namespace}}
    cluster.create(head | {"kind": "Role", "rules": role["rules"]})
    cluster.create(head | {"kind": "RoleBinding"} | binding)
    change = "config", "set-context", "--current", "--namespace", namespace
    cluster.kubectl(*change, "--kubeconfig", kubeconfig)
    return kubeconfig


def test_the_lists_of_an_admin_and_of_a_tenant(cluster, scheduler, cli, tmp_path, monkeypatch):
    cluster.create(
        kinds.NAMESPACE.typed(metadata={"name": "team"}),
        nodes(2, "h", labels={MODEL: "H100", RACK: "r1"}),
        node("a0", labels={MODEL: "A100", RACK: "r2"}, unschedulable=True),
        window("firmware", 4e9, 4e9 + 3600, "a0"),
    )
    cli(f"queue create org --deserved {GPU}@H100=16 --capability {GPU}=24")
    cli(f"queue create vision -p org --guarantee {GPU}@H100=8")
    running = scheduler("--history", tmp_path / "history")
    hour = {"gangline.io/run-time": "1h"}
    cluster.create(gang("secret", 2, gpus=8, annotations=hour, spec={"queue": "vision"}))
    cluster.wait_bound(2)
    sweep = workload(kinds.BATCH_JOB, "sweep", template=template(2))
    mine = [*plain_pods(sweep, 3, namespace="team", queue="vision")]
    cluster.create(mine, pod("lost", gpus=1, queue="typo"), vcjob(name="unborn"))
    cluster.create(mpijob("unborn-too"))
    cluster.wait_until(lambda: all("conditions" in p["status"] for p in cluster.list("pods")))
    # Its pods wait for their owner at first, which never comes.
    cluster.wait_until(lambda: "InsufficientResources" in str(cli("job list -n team")))

    def check():
        jobs = {row[1]: row for row in cli("job list -A")}
        assert jobs["sweep"][2:7] == ["Job", "Waiting", "vision", "6", "3"]
        assert jobs["sweep"][8:10] == ["1", "InsufficientResources"]
        assert jobs["secret"][2:7] == ["PodGroup", "Running", "vision", "16", "2"]
        assert jobs["secret"][-1] == "h[0-1]"
        assert (jobs["unborn"][2:4], jobs["lost"][9]) == (["VolcanoJob", "Waiting"], "QueueMissing")
        tree = cli("queue list")
        vision = next(index for index, row in enumerate(tree) if row[0] == "vision")
        assert tree[vision][:10] == ["vision", "Open", "1", "1", "all", "8", "-", "16", "8", "6"]
        assert tree[vision + 1][:5] == ["H100", "8", "-", "16", "8"]
        racks = cli("node list")
        assert ["A100", "r2", "1", "0", "1", "8", "0", "0", "0", "0", "8", "firmware"] in racks
        assert ["a0", "Cordoned", "8", "it", "is", "cordoned"] in racks

    check()
    assert running.metric(f'gangline_build_info{{version="{version()}"}}') == 1
    for flags, names in (
        ("-A -t running", ["secret"]),
        ("-A -q org --kind jobs", ["sweep"]),
        ("--reason QueueMissing", ["lost"]),
        ("--node h1", ["secret"]),
    ):
        assert [job["name"] for job in cli(f"job list {flags} -o json")] == names
    assert [row[0] for row in cli("node list -N --pool H100")] == ["Name", "h0", "h1"]

    def hours():
        return {row["name"]: row["gpuHours"] for row in cli("queue list -o json")}

    assert cluster.wait_until(lambda: hours()["org"])["H100"] < 16

    tenant = viewer(cluster, "team")
    for line in ("job list -o json", "job list -A -o json"):
        assert [job["name"] for job in cli(line, tenant)] == ["sweep"]
    assert "only namespace team" in cli.notes
    assert "vision" in [row["name"] for row in cli("queue list -o json", tenant)]
    assert "secret" not in str(cli("node list -o json", tenant))
    cli("job list -n default", tenant, status=1)

    def interrupt(seconds, rounds=iter(range(1))):  # noqa: B008
        if next(rounds, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", interrupt)
        assert [row[:1] for row in cli("job list --watch")].count(["secret"]) == 2

    running.stop()
    monkeypatch.setattr(asking, "_ACCEPT_SECONDS", 0.1)
    check()
    assert "worked out from the cluster's objects" in cli.notes


def test_a_queue_is_refused_for_what_the_webhook_would_refuse(cluster, cli):
    cli(f"queue create org --deserved {GPU}=8,cpu=2 --deserved memory=1Gi")
    assert cluster.get("queues", "org")["spec"]["deserved"] == {
        GPU: "8",
        "cpu": "2",
        "memory": "1Gi",
    }
    for flags, complaint in (
        ("-p gone", "queue gone does not exist"),
        (f"--deserved {GPU}=9 --capability {GPU}=4", "is above its capability"),
        ("--deserved gpu=8", "--deserved: 'gpu' is not like"),
        (f"--capability {GPU}=lots", "is not a quantity"),
        (f"--guarantee {GPU}@=1", "--guarantee"),
    ):
        cli(f"queue create a {flags}", status=2)
        assert complaint in cli.notes
    assert not cluster.get("queues", "a")
    cli(f"queue create a -p org --deserved {GPU}=9")
    assert "is below its children's" in cli.notes
