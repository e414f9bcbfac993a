"""Windows and bad nodes on a real API server."""

import json

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.sandbox.errors import RefusedError
from tests.cluster.test_job_and_queue_commands import cli  # noqa: F401
from tests.support.build import gang, node, nodes, pod, window


def reasons(cluster, name):
    return {e["reason"] for e in cluster.list("events", fields=f"involvedObject.name={name}")}


def said(cluster, name):
    """The PodScheduled condition, once there is one."""
    conditions = cluster.wait_until(lambda: cluster.get("pods", name)["status"].get("conditions"))
    return conditions[0]


def test_the_life_of_a_window(cluster, scheduler, cli):  # noqa: F811
    cluster.create(node("n0", labels={"rack": "a"}), node("n1"), gang("old", 2, gpus=5))
    scheduler()
    there = next(name for name, on in cluster.wait_bound(2).items() if on == "n0")
    create = "window create fw -l rack=a --start +2h --for 4h --reason firmware"
    assert "default/old" in cli(f"{create} --dry-run")
    assert cli("window list -o json") == []
    assert "no node is named n9" in cli(f"{create} --nodes n9", status=2)
    assert "queue typo does not exist" in cli(f"{create} --queue typo", status=2)
    cli(f"{create} --warn-before 3h")
    assert "already exists" in cli(create, status=1)
    (listed,) = cli("window list -o json")
    assert (listed["nodes"], listed["hits"][0]["pods"]) == (["n0"], [f"default/{there}"])
    cluster.wait_until(lambda: "NodeWindow" in reasons(cluster, there))

    rack = {"nodeSelector": {"rack": "a"}}
    cluster.create(pod("long", **rack), pod("short", activeDeadlineSeconds=3600, **rack))
    assert "long" not in cluster.wait_bound(3)
    assert said(cluster, "long")["reason"] == "NodesBooked"
    explained = CliRunner().invoke(
        app, ["explain", "long", "--kubeconfig", str(cluster.kubeconfig), "-o", "json"]
    )
    assert f"until {listed['end']}" in json.loads(explained.stdout)["message"]
    cli("window delete fw")
    assert "long" in cluster.wait_bound(4)

    cli("window create now --nodes n0 --start now --for 1h --evict")
    cluster.wait_until(
        lambda: all("deletionTimestamp" in each["metadata"] for each in cluster.list("pods"))
    )


@pytest.mark.parametrize(
    ("manifest", "text"),
    [(window("w", 100, 50, "n"), "later than start"), (window("w", 50, 100), "needs nodeNames")],
)
def test_the_server_refuses_a_senseless_window(cluster, manifest, text):
    with pytest.raises(RefusedError, match=text):
        cluster.create(manifest)


def test_bad_nodes_are_excluded_shown_and_lifted(cluster, scheduler, tmp_path):
    conf = tmp_path / "conf.yaml"
    settings = {"conditions": ["Xid"], "failures": {"jobs": 2, "namespaces": 1}, "maxPercent": 90}
    conf.write_text(json.dumps({"actions": "allocate, backfill", "badNodes": settings}))
    cluster.create(nodes(3), pod("a", on="n1"), pod("b", on="n1"))
    first = scheduler("--scheduler-conf", conf)
    sick = {"status": {"conditions": [{"type": "Xid", "status": "True"}]}}
    cluster.patch("nodes", "n0", sick, subresource="status")
    cluster.wait_until(lambda: cluster.list("nodeexclusions"))
    for name in "ab":
        cluster.patch("pods", name, {"status": {"phase": "Failed"}}, subresource="status")
    cluster.wait_until(lambda: "NodeExcluded" in reasons(cluster, "n1"))
    assert first.metric('gangline_bad_node{cause="Xid=True",node="n0",state="excluded"}') == 1
    assert "2 different jobs failed" in cluster.kubectl("get", "nodeexclusions")

    first.stop()
    first.kill()
    second = scheduler("--scheduler-conf", conf)
    cluster.create(gang("job", 2, gpus=8))
    assert "NodeExclusion n1" in said(cluster, "job-0")["message"]
    assert second.metric('gangline_bad_node{cause="failures",node="n1",state="excluded"}') == 1
    cluster.kubectl("delete", "nodeexclusion", "n1")
    bound = cluster.wait_bound(4)
    assert {bound["job-0"], bound["job-1"]} == {"n1", "n2"}
