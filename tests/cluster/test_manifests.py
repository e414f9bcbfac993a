import json
from contextlib import closing
from http.client import HTTPSConnection

import pytest
import yaml
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats.kinds import LEASE, POD
from gangline.kube import credentials
from gangline.manifests import crds
from gangline.model import api
from tests.support.build import group, queue
from tests.support.upstream import UPSTREAM, needs_upstream

OURS = {crd["metadata"]["name"]: crd["spec"] for crd in crds()}


def printed(*arguments):
    result = CliRunner().invoke(app, ["manifests", *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def documents(path):
    return [item for item in yaml.load_all(path.read_bytes(), yaml.CSafeLoader) if item]


def dry_run(cluster, manifest):
    path = cluster.plane.api.kind_of(manifest).path("default")
    manifest["metadata"].pop("namespace", None)
    return cluster.send(api.post(f"{path}?dryRun=All&fieldValidation=Strict", manifest))


def contains(whole, part):
    if isinstance(part, dict):
        return all(contains(whole.get(key), value) for key, value in part.items())
    if isinstance(part, list):
        return all(contains(*pair) for pair in zip(whole, part, strict=True))
    return part is None or whole == part


def test_kubectl_applies_what_is_printed(cluster):
    cluster.kubectl("apply", "-f", "-", input=printed("--namespace", "elsewhere"))
    binding = cluster.get("clusterrolebindings", "gangline")
    assert [subject["namespace"] for subject in binding["subjects"]] == ["elsewhere"]
    assert cluster.get("roles", "gangline", "elsewhere")
    cluster.create(queue("research", weight=7))
    assert cluster.kubectl("get", "q", "--no-headers").split()[:2] == ["research", "7"]


@pytest.mark.parametrize("namespace", ["gangline-system", "elsewhere"])
def test_the_lease_alone_gets_the_priority_level_of_elections(cluster, namespace):
    cluster.kubectl("apply", "-f", "-", input=printed("--no-crds", "--namespace", namespace))
    account = credentials.load(cluster.plane.service_account_kubeconfig(namespace, "gangline"))
    levels = cluster.list("prioritylevelconfigurations")
    names = {level["metadata"]["uid"]: level["metadata"]["name"] for level in levels}

    def level(method, path):
        connection = HTTPSConnection("127.0.0.1", cluster.plane.api.port, context=account.tls)
        with closing(connection):
            connection.request(method, path, headers={"Authorization": account.authorization})
            return names[connection.getresponse().headers["X-Kubernetes-Pf-Prioritylevel-Uid"]]

    listing = f"{LEASE.path(namespace)}?fieldSelector=metadata.name=gangline"
    cluster.wait_until(lambda: level("GET", listing) == "leader-election")
    assert level("POST", LEASE.path(namespace)) == "leader-election"
    assert level("PATCH", LEASE.path(namespace, "gangline")) == "leader-election"
    assert level("GET", POD.path()) == level("GET", LEASE.path("default")) == "workload-low"


@pytest.mark.parametrize("flag", ["--no-rbac", "--shadow"])
def test_there_is_no_flow_schema_without_the_account_that_holds_the_lease(flag):
    assert "FlowSchema" not in printed(flag)


def test_either_half_can_be_left_out():
    assert printed("--no-rbac") + "---\n" + printed("--no-crds") == printed()
    assert len(list(yaml.safe_load_all(printed("--no-rbac")))) == len(OURS)


def test_controllers_get_rights_only_when_named_and_never_list_secrets():
    assert "secrets" not in printed() + printed("--controllers", "queue,podgroup")
    *_, role, _ = yaml.safe_load_all(printed("--no-crds", "--controllers", "all"))
    verbs = [rule["verbs"] for rule in role["rules"] if rule["resources"] == ["secrets"]]
    assert verbs == [["create", "get"]]
    assert CliRunner().invoke(app, ["manifests", "--controllers", "cron"]).exit_code == 2


def test_a_bad_namespace_is_refused():
    assert CliRunner().invoke(app, ["manifests", "--namespace", "a\nb: c"]).exit_code == 2


@pytest.mark.parametrize(
    ("verb", "resource", "name", "allowed"),
    [
        ("create", "pods/binding", "p", True),
        ("patch", "coordination.k8s.io:leases", "gangline", True),
        ("patch", "coordination.k8s.io:leases", "another", False),
        ("create", "pods/exec", "p", False),
        ("delete", "nodes", "n", False),
    ],
)
def test_the_account_has_only_the_rights_it_needs(cluster, verb, resource, name, allowed):
    api_group, _, resource = resource.rpartition(":")
    resource, _, subresource = resource.partition("/")
    asked = {"group": api_group, "resource": resource, "subresource": subresource, "name": name}
    spec = {
        "user": "system:serviceaccount:gangline-system:gangline",
        "resourceAttributes": asked | {"verb": verb, "namespace": "gangline-system"},
    }
    review = api.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    assert cluster.plane.api.call(review)["status"]["allowed"] == allowed


@pytest.mark.parametrize(
    ("spec", "status"),
    [
        *(({"minResources": {"cpu": q}}, 201) for q in (2, "+.5", "1.", "5m", "3k", "1Gi", "1E-3")),
        *(({"minResources": {"cpu": q}}, 422) for q in ("", "1 Gi", "1GB", "1K")),
        ({"minMembers": 2}, 400),
    ],
)
def test_quantities_and_field_names_are_checked(cluster, spec, status):
    assert dry_run(cluster, group("g", 1, **spec)).status == status


@needs_upstream
def test_upstreams_examples_are_accepted_unpruned(cluster):
    defined = {(spec["group"], spec["names"]["kind"]) for spec in OURS.values()}
    examples = [
        (path, manifest)
        for path in sorted((UPSTREAM / "examples").rglob("*.yaml"))
        for manifest in documents(path)
        if (manifest.get("apiVersion", "").partition("/")[0], manifest.get("kind")) in defined
    ]
    assert len(examples) > 20
    for path, manifest in examples:
        reply = dry_run(cluster, manifest)
        assert reply.ok, (path, reply.message)
        assert contains(json.loads(reply.body), manifest), path


def assert_accepts_as_much(ours, theirs, path):
    assert ours.get("default") == theirs.get("default"), path
    if ours.get("x-kubernetes-preserve-unknown-fields"):
        return
    for rule in ("type", "minimum", "maximum", "minItems"):
        assert ours.get(rule) == theirs.get(rule), path
    for rule in ("enum", "required"):
        assert set(ours.get(rule, ())) == set(theirs.get(rule, ())), path
    for part in ("items", "additionalProperties"):
        if part in theirs:
            assert_accepts_as_much(ours[part], theirs[part], f"{path}[]")
    for name, field in theirs.get("properties", {}).items():
        if f"{path}.{name}" not in (".apiVersion", ".kind", ".metadata"):
            assert_accepts_as_much(ours["properties"][name], field, f"{path}.{name}")


@needs_upstream
@pytest.mark.parametrize("name", [name for name in OURS if "gangline.io" not in name])
def test_a_definition_has_upstreams_names_fields_and_defaults(name):
    plural, _, api_group = name.partition(".")
    [path] = (UPSTREAM / "crds").rglob(f"{api_group}_{plural}.yaml")
    ours, theirs = OURS[name], documents(path)[0]["spec"]
    assert ours["scope"] == theirs["scope"]
    assert ours["names"] == {k: v for k, v in theirs["names"].items() if k != "listKind"}
    [mine], [other] = ours["versions"], theirs["versions"]
    assert (mine["name"], mine["subresources"]) == (other["name"], other.get("subresources", {}))
    assert_accepts_as_much(*(v["schema"]["openAPIV3Schema"] for v in (mine, other)), "")
