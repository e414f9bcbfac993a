"""The chart, under real Helm."""

import json
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from typer.testing import CliRunner

from gangline import manifests
from gangline.cli import app
from tests.cluster.chart import CHART, Release
from tests.cluster.support import GANGLINE, environment
from tests.support.build import gang, node
from tests.support.history import Stored
from tests.support.jobs import vcjob
from tests.support.upstream import UPSTREAM, needs_upstream

CRDS = {crd["metadata"]["name"]: crd for crd in manifests.crds()}


def printed(*arguments):
    result = CliRunner().invoke(app, ["manifests", "--namespace=sched", *arguments])
    return list(yaml.safe_load_all(result.stdout))


def rights(objects):
    """Each verb that each role grants, and each binding."""
    found = set()
    for item in objects:
        role = item["kind"], item["metadata"].get("namespace"), item["metadata"]["name"]
        if "roleRef" in item:
            found.add((*role, json.dumps([item["roleRef"], item["subjects"]], sort_keys=True)))
        found |= {
            (*role, group, resource, name, verb)
            for rule in item.get("rules", ())
            for group in rule["apiGroups"]
            for resource in rule["resources"]
            for name in rule.get("resourceNames", [""])
            for verb in rule["verbs"]
        }
    return found


@pytest.fixture
def bare(private_cluster):
    cluster = private_cluster(crds=False)
    for kind in ("clusterroles", "clusterrolebindings"):
        cluster.delete(kind, "gangline")
    return cluster


def definitions(cluster):
    return {crd["metadata"]["name"]: crd for crd in cluster.list("customresourcedefinitions")}


def test_the_generated_files_are_current():
    for name, text in runpy.run_path(CHART.parent / "generate.py")["files"]().items():
        assert (CHART / "files" / name).read_text() == text, "run python deploy/generate.py"


@pytest.mark.parametrize("controllers", [[], ["mpijob", "queue"], ["all"]], ids=str)
def test_the_chart_grants_and_defines_what_manifests_prints(cluster, controllers):
    rendered = Release(cluster).render(controllers=controllers)
    assert rights(rendered) == rights(printed("--controllers", ",".join(controllers)))
    specs = {
        item["metadata"]["name"]: item["spec"] for item in rendered if "Custom" in item["kind"]
    }
    assert specs == {crd["metadata"]["name"]: crd["spec"] for crd in printed("--no-rbac")}
    [flow_schema] = (item for item in rendered if item["kind"] == "FlowSchema")
    assert flow_schema in printed("--no-crds")


def test_the_chart_has_the_policies_that_manifests_prints(cluster):
    def policies(objects):
        found = [item for item in objects if "AdmissionPolicy" in item["kind"]]
        return sorted(found, key=lambda item: (item["kind"], item["metadata"]["name"]))

    rendered = policies(Release(cluster).render(schedulerNames=["a", "volcano"]))
    assert rendered == policies(printed("--scheduler-name=a", "--scheduler-name=volcano")) != []
    assert policies(Release(cluster).render(admissionPolicies=False)) == []
    assert policies(printed("--no-policies")) == []


def test_a_new_install_keeps_tenants_from_the_metrics_and_an_upgrade_changes_nothing(cluster):
    release = Release(cluster)
    values = {"networkPolicy": {"scrapers": ["watch"]}, "webhook": {"enabled": True}}
    seeing = "template", "--dry-run=server", "--take-ownership"
    rendered = filter(None, yaml.safe_load_all(release.helm(*seeing, values=values)))
    [policy] = (item for item in rendered if item["kind"] == "NetworkPolicy")
    policy["metadata"]["namespace"] = "default"
    metrics, webhook = cluster.create(policy)["spec"]["ingress"]
    [admitted] = metrics["from"][0]["namespaceSelector"]["matchExpressions"]
    assert admitted["values"] == ["sched", "watch"]
    assert webhook == {"ports": [{"port": "webhook", "protocol": "TCP"}]}
    assert "kind: NetworkPolicy" not in release.helm(*seeing, "--is-upgrade", values={})
    assert "kind: NetworkPolicy" not in release.helm("template", values={})  # as in Argo CD


def test_the_webhook_adds_rights_only_to_its_own_objects(cluster):
    added = rights(Release(cluster).render(webhook={"enabled": True})) - rights(printed())
    assert {right[4:] for right in added if right[4:]} == {
        (resource, name, verb)
        for resource, name in (
            ("secrets", "gangline-webhook"),
            ("validatingwebhookconfigurations", "gangline"),
            ("mutatingwebhookconfigurations", "gangline"),
        )
        for verb in ("get", "patch")
    }


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"schedulerNames": ["default-scheduler"]}, "its own first pod"),
        ({"controllers": ["cron"]}, "controllers"),
        ({"webhook": {"enable": True}}, "enable"),
        ({"webhook": {"routeGpuPods": True}}, "needs webhook.enabled"),
        ({"history": {"sqliteClaim": "data"}}, "needs replicas=1"),
    ],
)
def test_bad_values_are_refused(cluster, values, complaint):
    assert complaint in Release(cluster).helm("template", values=values, fails=True)


@pytest.mark.parametrize(
    ("history", "location", "volume"),
    [
        (None, "/var/lib/gangline/history.db", "emptyDir"),
        ({"sqliteClaim": "data"}, "/var/lib/gangline/history.db", "persistentVolumeClaim"),
        ({"postgresqlSecret": "pg"}, {"secretKeyRef": {"name": "pg", "key": "uri"}}, "emptyDir"),
        ({"enabled": False}, "off", "emptyDir"),
    ],
    ids=["an older release's values", "a volume", "PostgreSQL", "off"],
)
def test_the_chart_offers_both_databases(cluster, history, location, volume):
    rendered = Release(cluster).render(history=history, replicas=1)
    [deployment] = (item for item in rendered if item["kind"] == "Deployment")
    cluster.create(deployment | {"metadata": {"name": "gangline", "namespace": "default"}})
    pod = deployment["spec"]["template"]["spec"]
    [variable] = pod["containers"][0]["env"]
    assert variable["name"] == "GANGLINE_HISTORY"
    assert (variable.get("value") or variable["valueFrom"]) == location
    assert volume in pod["volumes"][-1]


@pytest.mark.parametrize("history", [{}, {"sqliteClaim": "data"}], ids=str)
def test_on_openshift_the_pods_name_no_user_or_group(cluster, history):
    values = {"history": history, "replicas": 1, "schedulerConfig": "reservations: 2"}
    text = Release(cluster).helm("template", "-a", "security.openshift.io/v1", values=values)
    assert text.count("runAsNonRoot: true") == 2
    assert not any(key in text for key in ("runAsUser", "runAsGroup", "fsGroup"))
    assert ("fsGroup" in Release(cluster).helm("template", values=values)) == bool(history)


def upgrade_with_check(release, values, folder, fails):
    """This plays the kubelet for the pod that checks, and returns what the pod printed."""
    cluster = release.cluster
    with ThreadPoolExecutor() as pool:
        helm = pool.submit(release.helm, "upgrade", "--timeout=60s", values=values, fails=fails)

        def new_pod():
            pod = cluster.get("pods", "gangline-check", "sched")
            return pod and pod["status"]["phase"] == "Pending" and pod["spec"]

        spec = cluster.wait_until(new_pod)
        files = cluster.get("configmaps", spec["volumes"][0]["configMap"]["name"], "sched")
        for name, text in files["data"].items():
            (folder / name).write_text(text)
        [container] = spec["containers"]
        mount = container["volumeMounts"][0]["mountPath"]
        arguments = [each.replace(mount, str(folder)) for each in container["args"]]
        done = subprocess.run(
            [*GANGLINE, *arguments], env=environment(), capture_output=True, text=True, timeout=60
        )
        status = {"status": {"phase": "Failed" if done.returncode else "Succeeded"}}
        cluster.patch("pods", "gangline-check", status, "sched", subresource="status")
        helm.result()
    return done.stdout + done.stderr


def test_monitoring_is_optional(cluster):
    release = Release(cluster)
    on = dict.fromkeys(("serviceMonitor", "alerts", "dashboard"), True) | {"labels": {"a": "b"}}
    plain = release.render()
    added = {item["kind"]: item for item in release.render(monitoring=on) if item not in plain}
    assert added.keys() == {"ServiceMonitor", "PrometheusRule", "ConfigMap"}
    assert all(item["metadata"]["labels"]["a"] == "b" for item in added.values())
    assert added["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert json.loads(added["ConfigMap"]["data"]["gangline.json"])["panels"]
    [service] = (item for item in plain if item["kind"] == "Service")
    monitor = added["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_install_upgrade_and_uninstall_on_an_empty_cluster(bare, scheduler, tmp_path):
    release = Release(bare)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    bare.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "sched", "labels": labels}}
    )
    release.install()
    made = {name: crd["metadata"]["uid"] for name, crd in definitions(bare).items()}
    assert made.keys() == CRDS.keys()
    deployment = bare.get("deployments", "gangline", "sched")["spec"]
    assert deployment["replicas"] == 2
    meta = {"name": "restricted", "namespace": "sched"}
    bare.create({"apiVersion": "v1", "kind": "Pod"} | deployment["template"] | {"metadata": meta})

    first = release.start_pod(scheduler, tmp_path)
    bare.create(node("n"), gang("g", 2, gpus=1))
    bare.wait_bound(2)
    first.stop()
    assert [life.name for life in Stored(tmp_path / "history.db").lives()] == ["g"]

    config = "actions: enqueue, allocate, shuffle"
    names = ["volcano", "gangline"]
    values = {"controllers": ["all"], "schedulerNames": names, "schedulerConfig": config}
    ready = {"status": {"replicas": 2, "readyReplicas": 2}}
    bare.patch("deployments", "gangline", ready, "sched", subresource="status")
    bad = values | {"schedulerConfig": "tiers: many"}
    assert "scheduler.conf: " in upgrade_with_check(release, bad, tmp_path, fails=True)
    assert bare.get("configmaps", "gangline", "sched")["data"]["scheduler.conf"] == ""
    assert bare.get("deployments", "gangline", "sched")["spec"] == deployment
    assert "is valid" in upgrade_with_check(release, values, tmp_path, fails=False)
    assert "kind: CustomResourceDefinition" in release.helm("get", "manifest", "gangline")
    second = release.start_pod(scheduler, tmp_path)
    assert "action shuffle does nothing" in second.log()
    bare.create(vcjob())
    bare.wait_bound(4)
    second.stop()

    release.helm("uninstall", "gangline")
    assert not bare.get("deployments", "gangline", "sched")
    assert not bare.get("clusterroles", "gangline-controllers")
    release.install()
    kept = definitions(bare)
    assert {name: crd["metadata"]["uid"] for name, crd in kept.items()} == made
    assert not any("deletionTimestamp" in crd["metadata"] for crd in kept.values())
    assert bare.get("jobs.batch.volcano.sh", "train")


@pytest.mark.parametrize(
    "whose", ["another release's", pytest.param("upstream's", marks=needs_upstream)]
)
def test_definitions_that_exist_are_never_touched(bare, scheduler, tmp_path, whose):
    theirs = [name for name in CRDS if name.endswith("volcano.sh")]
    for name in theirs:
        if whose == "upstream's":
            plural, _, group = name.partition(".")
            [path] = (UPSTREAM / "crds").rglob(f"{group}_{plural}.yaml")
            bare.create(next(filter(None, yaml.load_all(path.read_bytes(), yaml.CSafeLoader))))
        else:
            owner = {
                "meta.helm.sh/release-name": "volcano",
                "meta.helm.sh/release-namespace": "sched",
            }
            bare.create(CRDS[name] | {"metadata": {"name": name, "annotations": owner}})
    before = definitions(bare)

    release = Release(bare)
    release.install()
    release.helm("upgrade", values={"controllers": ["all"]})
    running = release.start_pod(scheduler, tmp_path)
    bare.create(node("n"), vcjob())
    bare.wait_bound(2)
    running.stop()
    release.helm("uninstall", "gangline")

    after = definitions(bare)
    assert after.keys() == CRDS.keys()
    for name in theirs:
        assert after[name]["spec"] == before[name]["spec"]
        for part in ("uid", "labels", "annotations", "deletionTimestamp"):
            assert after[name]["metadata"].get(part) == before[name]["metadata"].get(part)
