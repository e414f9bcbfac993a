"""Gangs from owners on a real API server. The tests stand in for the operators."""

import json

from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import config, kinds
from gangline.model.api import Kind
from gangline.offline.capture import capture
from tests.cluster.support import wait_until
from tests.support import workloads as w
from tests.support.build import nodes, pod

MINIMUM = {"scheduling.volcano.sh/group-min-member": "3"}


def install(cluster, kind):
    cluster.create(w.definition(kind))


def created(cluster, owner):
    """The owner as it was written, with the UID that the server gave it."""
    del owner["metadata"]["uid"]
    owner["metadata"]["uid"] = cluster.create(owner)["metadata"]["uid"]
    return owner


def why(cluster, name):
    conditions = cluster.get("pods", name)["status"].get("conditions", [])
    return next((each.get("message", "") for each in conditions), "")


def test_jobsets_of_a_late_crd_do_not_deadlock_and_a_snapshot_agrees(cluster, scheduler, tmp_path):
    cluster.create(nodes(6))
    scheduler()
    install(cluster, kinds.JOBSET)
    stages = w.replicated("first", 1), w.replicated("rest", 3, first="Ready")
    a, b = (created(cluster, w.jobset(name, *stages)) for name in "ab")
    cluster.create(w.jobset_pods(a, "first"))
    cluster.wait_bound(1)
    cluster.create(w.jobset_pods(b, "first"))
    wait_until(lambda: why(cluster, "b-first-0-0").startswith("InsufficientResources"))

    (tmp_path / "snapshot.json").write_bytes(capture(cluster.kubeconfig))
    result = CliRunner().invoke(app, ["plan", str(tmp_path / "snapshot.json"), "-o", "json"])
    plan = json.loads(result.stdout)
    assert (plan["bindings"], [each["job"] for each in plan["pending"]]) == ([], ["default/b"])

    cluster.create(w.jobset_pods(a, "rest"))
    cluster.wait_bound(4)
    assert {name[0] for name in cluster.bound()} == {"a"}
    wait_until(lambda: cluster.list("events", fields="involvedObject.kind=JobSet"))
    assert not cluster.list(kinds.VOLCANO_GROUP)


def test_an_annotated_job_is_a_gang_with_no_controller(cluster, scheduler):
    cluster.create(nodes(2))
    scheduler()
    made_from = w.template(restartPolicy="Never")
    job = w.workload(kinds.BATCH_JOB, "j", None, MINIMUM, parallelism=3, template=made_from)
    cluster.create(w.plain_pods(created(cluster, job), 3))
    wait_until(lambda: why(cluster, "j-0").startswith("NeverFits"))
    assert not cluster.bound()


def test_a_role_without_the_owners_kinds_schedules_pods_alone_and_says_so(cluster, scheduler):
    install(cluster, kinds.PYTORCH_JOB)
    rules = cluster.get("clusterroles", "gangline")["rules"]
    kept = [rule for rule in rules if rule["apiGroups"][0] not in ("kubeflow.org", "apps", "batch")]
    cluster.patch("clusterroles", "gangline", {"rules": kept})
    cluster.create(nodes(2), pod("lone"), w.pytorch_pods(created(cluster, w.pytorch_job("a", 2))))
    started = scheduler()
    cluster.wait_bound(3)
    said = [line for line in started.log().splitlines() if "may not list" in line]
    assert any("pytorchjobs.kubeflow.org" in line for line in said)


def test_an_added_kind_is_a_gang_and_a_snapshot_keeps_only_its_paths(cluster, scheduler, tmp_path):
    kind = Kind("Run", "example.com/v1", "runs")
    added = {"apiVersion": kind.api_version, "kind": kind.name, "plural": kind.plural}
    added["roles"] = [{"name": "node", "replicas": "spec.size", "template": "spec.template"}]
    (conf := tmp_path / "conf").write_text(json.dumps({"workloads": {"kinds": [added]}}))
    install(cluster, kind)
    rule = {"apiGroups": [kind.group], "resources": ["runs"], "verbs": ["get", "list", "watch"]}
    rules = cluster.get("clusterroles", "gangline")["rules"]
    cluster.patch("clusterroles", "gangline", {"rules": [*rules, rule]})
    run = created(cluster, w.workload(kind, "a", size=3, template=w.template(), token="hidden"))
    cluster.create(nodes(2), w.plain_pods(run, 3))
    scheduler("--scheduler-conf", conf)
    wait_until(lambda: why(cluster, "a-0").startswith("NeverFits"))
    policy, _ = config.read(conf.read_bytes(), "conf")
    snapshot = capture(cluster.kubeconfig, policy.workloads)
    assert (b'"size":3' in snapshot, b"hidden" in snapshot) == (True, False)
