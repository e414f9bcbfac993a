"""Users with only Kubernetes' own roles ask the running scheduler, on a real API server."""

import json
import re

import pytest
from typer.testing import CliRunner

from gangline import manifests
from gangline.cli import app, asking
from gangline.formats import kinds, questions
from gangline.formats.questions import UnansweredError
from gangline.kube import credentials
from gangline.model import api
from gangline.model.errors import InvalidError
from gangline.sandbox.api import Endpoint
from tests.support.build import gang, node, pod, priority_class, queue

RBAC = "rbac.authorization.k8s.io"
RACKS = "topologyLabels: [rack]\nactions: enqueue, allocate, backfill, preempt, reclaim, reserve\n"
ONE_RACK = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}


def gangline(kubeconfig, *words):
    return CliRunner().invoke(app, [*map(str, words), "--kubeconfig", str(kubeconfig)])


def answer(kubeconfig, *words):
    result = gangline(kubeconfig, *words, "-o", "json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def user(cluster, role, namespace):
    """A kubeconfig with one role in one namespace, which is its context's too."""
    kubeconfig = cluster.plane.service_account_kubeconfig(namespace, role)
    cluster.create(
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "RoleBinding",
            "metadata": {"name": role, "namespace": namespace},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": role, "namespace": namespace}],
        }
    )
    cluster.kubectl(
        "config", "set-context", "--current", "--namespace", namespace, "--kubeconfig", kubeconfig
    )
    return kubeconfig


def namespaces(*names):
    return [kinds.NAMESPACE.typed(metadata={"name": name}) for name in names]


def aggregate_roles(cluster):
    cluster.start_controller_manager()
    for role, word in (("view", "questions"), ("admin", "commands"), ("admin", "secrets")):
        cluster.wait_until(lambda: word in str(cluster.get("clusterroles", role)))  # noqa: B023
    cluster.plane.kill("kube-controller-manager")


def test_a_viewer_gets_answers_and_no_other_namespaces_names(cluster, scheduler, tmp_path):
    aggregate_roles(cluster)
    racks = [node(f"n{i}", labels={"rack": f"r{i // 2}"}) for i in range(4)]
    cluster.create(namespaces("team", "rival"), racks, queue("a"), priority_class("high", 100))
    theirs = {"namespace": "rival", "queue": "a", "priorityClassName": "high", "gpus": 8}
    cluster.create(pod("victim", namespace="team", gpus=8, queue="a", nodeSelector={"rack": "r0"}))
    (tmp_path / "conf").write_text(RACKS)
    running = scheduler("--scheduler-conf", tmp_path / "conf", "--history", tmp_path / "history")
    cluster.start_kubelets()
    cluster.wait_bound(1, "team")
    cluster.create(pod(f"secret-{i}", nodeSelector={"rack": "r0"}, **theirs) for i in range(3))
    cluster.wait_bound(2, "rival")
    cluster.create(
        gang(
            "train", 3, namespace="team", gpus=8, labels={"a": "b"}, spec={"queue": "a"} | ONE_RACK
        ),
        pod("late", namespace="team", gpus=8, queue="a", nodeSelector={"rack": "r0"}),
    )
    cluster.wait_until(
        lambda: all("conditions" in p["status"] for p in cluster.list("pods", "team"))
    )
    viewer = user(cluster, "view", "team")

    # The racks are known only from the scheduler's configuration.
    train = answer(viewer, "explain", "podgroup/train")
    said = cluster.get("pods", "train-0", "team")["status"]["conditions"][0]["message"]
    assert f"{train['reason']}: {train['message']}" == said
    assert train["reason"] == "NetworkTopology"
    assert "run 2 replicas, not 3" in [each["text"] for each in train["suggestions"]]
    assert any(each["text"].startswith("add 1 node like") for each in train["suggestions"])

    late = answer(viewer, "explain", "team/late")
    assert late["preempt"] == ["2 pods of queue a: priority 100 is not below its own"]
    assert late["ahead"][0]["job"] == "a job of another namespace"
    in_full = answer(cluster.kubeconfig, "explain", "late")
    assert in_full["ahead"][0] == late["ahead"][0] | {"job": "rival/secret-2"}
    text = gangline(viewer, "explain", "late", "-n", "team").stdout
    assert text.startswith(f"team/late is waiting: {late['message']}")

    def evictions(kubeconfig):
        lives = answer(kubeconfig, "history")["jobs"]
        return [e["beneficiary"] for life in lives for e in life["events"] if e["beneficiary"]]

    assert cluster.wait_until(lambda: evictions(cluster.kubeconfig))[0].startswith("rival/secret-")
    history, usage = answer(viewer, "history"), answer(viewer, "usage")
    assert "a job of another namespace" in str(history)
    assert {row["namespace"] for row in usage["usage"]} == {"team"}

    for words in (["rival/secret-0"], ["rival/pod/secret-0"], ["secret-0", "-n", "rival"]):
        assert gangline(viewer, "explain", *words).exit_code in (1, 2)
    assert "you may not ask" in gangline(viewer, "history", "-n", "rival").stderr
    # A question that is written by hand is confined too.
    by_hand = {"name": "secret-0", "namespace": "rival"}
    with pytest.raises(InvalidError, match="no pod or group with this name in namespace team"):
        asking.ask(viewer, "explain", by_hand, dict)
    with pytest.raises(UnansweredError, match="may view every namespace"):
        asking.ask(viewer, "configuration", {}, dict)

    lists = [answer(viewer, *words.split()) for words in ("job list -A", "queue list", "node list")]
    assert "train" in str(lists[0])
    readable = [train, late, text, history, usage, lists, everything_readable(cluster, viewer)]
    assert "Evicted for a job of another namespace" in str(readable)
    assert re.findall(r".{0,80}(?:secret-|rival).{0,40}", str(readable)) == []
    assert cluster.list(kinds.QUESTION) == cluster.list(kinds.CLUSTER_QUESTION) == []

    admin = user(cluster, "admin", "team")
    for resource in ("jobs.batch.volcano.sh", "mpijobs", "commands"):
        cluster.kubectl("auth", "can-i", "create", resource, "--kubeconfig", admin)

    taken = gangline(cluster.kubeconfig, "snapshot")
    assert (taken.exit_code, taken.stderr) == (0, "")
    (tmp_path / "snapshot").write_text(taken.stdout)
    offline = CliRunner().invoke(
        app, ["explain", "train", "-f", str(tmp_path / "snapshot"), "-ojson"]
    )
    assert json.loads(offline.stdout)["suggestions"] == train["suggestions"]
    assert running.metric("gangline_internal_errors_total") == 0


def everything_readable(cluster, kubeconfig):
    """Every kind is listed in every scope. Most of these lists are refused."""
    token = credentials.load(kubeconfig).authorization.removeprefix("Bearer ")
    server = Endpoint(cluster.plane.api.port, cluster.plane.folder / "tls.crt", token)
    paths = {kind.path(ns) for kind in cluster.plane.api.discover() for ns in ("", "team", "rival")}
    paths.add("/api/v1/namespaces/gangline-system/services/gangline:8080/proxy/metrics")
    replies = (server.send(api.get(path)) for path in paths)
    return [reply.body.decode() for reply in replies if reply.ok]


def test_with_no_scheduler_a_viewer_is_told_and_an_admin_reads_the_chart(cluster, monkeypatch):
    monkeypatch.setattr(asking, "_ACCEPT_SECONDS", 0.2)
    racks = [node(f"n{i}", labels={"rack": f"r{i // 2}"}) for i in range(4)]
    cluster.create(namespaces("team"), racks, gang("j", 3, namespace="team", gpus=8, spec=ONE_RACK))
    viewer = user(cluster, "gangline-view", "team")
    told = cluster.wait_until(
        lambda: "no scheduler" in (r := gangline(viewer, "explain", "j")).stderr and r
    )
    assert (told.exit_code, told.stderr.count("\n")) == (1, 1)
    for kind in ("job", "queue", "node"):
        listed = gangline(viewer, kind, "list", "-ojson")
        assert (listed.exit_code, listed.stdout) == (1, "")
        assert "no scheduler took" in listed.stderr

    unconfigured = answer(cluster.kubeconfig, "explain", "j")
    assert "ConfigMap gangline-system/gangline does not exist" in unconfigured["notes"][1]
    meta = {"name": "gangline", "namespace": "gangline-system"}
    cluster.create(kinds.CONFIG_MAP.typed(metadata=meta, data={"scheduler.conf": RACKS}))
    configured = answer(cluster.kubeconfig, "explain", "j")
    assert configured["suggestions"][0]["text"] == "run 2 replicas, not 3"
    assert configured["message"] != unconfigured["message"]
    assert answer_of_snapshot(cluster)["scheduler"]["topologyLabels"] == ["rack"]
    assert cluster.list(kinds.CLUSTER_QUESTION) == []


def answer_of_snapshot(cluster):
    return json.loads(gangline(cluster.kubeconfig, "snapshot").stdout)["configuration"]


def test_the_api_server_bounds_what_is_stored(cluster):
    def create(name, **metadata):
        body = questions.manifest(kinds.QUESTION, name, "explain", {})
        body["metadata"] |= metadata
        return cluster.send(api.post(f"{kinds.QUESTION.path('default')}?dryRun=All", body)).status

    cluster.create(manifests.policies()[:2])
    cluster.wait_until(lambda: create("q0", finalizers=["example.com/stay"]) == 403)
    assert [create(name) for name in ("q0", "q31", "q32")] == [201, 201, 422]
    for name in questions.NAMES:
        cluster.create(questions.manifest(kinds.CLUSTER_QUESTION, name, "explain", {}))
    with pytest.raises(UnansweredError, match="32 other questions are open"):
        asking.ask(cluster.kubeconfig, "explain", {}, dict)
