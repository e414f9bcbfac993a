"""What a user with only `edit`, and Volcano's objects, in one namespace can cause."""

import copy
import subprocess

import pytest
import yaml

from gangline import manifests
from gangline.formats import keys, kinds
from gangline.manifests.policies import ONLY_LABEL
from gangline.model import api
from gangline.sandbox.api import Api
from gangline.sandbox.errors import RefusedError
from tests.cluster.support import GANGLINE, Cluster, environment
from tests.support import build
from tests.support.build import GPU, nodes, queue
from tests.support.jobs import command

TEAM = "team"
RBAC = "rbac.authorization.k8s.io"
VETO = {keys.PREEMPTABLE: "false"}


def pod(name, **options):
    return build.pod(name, namespace=TEAM, **options)


def group(name, **options):
    return build.group(name, 1, namespace=TEAM, **options)


@pytest.fixture
def tenant(cluster):
    """The cluster, as the tenant sees it."""
    kubeconfig = cluster.plane.service_account_kubeconfig(TEAM, "tenant")
    # No controller manager runs here to aggregate the parts of `edit`.
    parts = [cluster.get("clusterroles", f"system:aggregate-to-{x}") for x in ("edit", "view")]
    volcano = [kinds.VOLCANO_GROUP, kinds.VOLCANO_JOB, kinds.COMMAND]
    rules = [rule for part in parts for rule in part["rules"]]
    rules += [{"apiGroups": [k.group], "resources": [k.plural], "verbs": ["*"]} for k in volcano]
    head = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": "edit", "namespace": TEAM}}
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "edit"},
        "subjects": [{"kind": "ServiceAccount", "name": "tenant", "namespace": TEAM}],
    }
    cluster.create(
        head | {"kind": "Role", "rules": rules}, head | {"kind": "RoleBinding"} | binding
    )
    cluster.plane.install(
        [
            {
                "apiVersion": "v1",
                "kind": "ServiceAccount",
                "metadata": head["metadata"] | {"name": "default"},
            }
        ]
    )
    plane = copy.copy(cluster.plane)
    token = yaml.safe_load(kubeconfig.read_text())["users"][0]["user"]["token"]
    plane.api = Api(plane.api.port, plane._certificate, token)
    cluster.wait_until(lambda: plane.api.send(api.get(kinds.POD.path(TEAM))).ok)
    assert plane.api.send(api.get(kinds.QUEUE.path())).status == 403
    return Cluster(plane)


def annotate(user, kind, name, annotations):
    user.patch(kind, name, {"metadata": {"annotations": annotations}}, TEAM)


def waits(user, name, reason):
    def said():
        conditions = user.get(kinds.POD, name, TEAM)["status"].get("conditions", [])
        assert [condition.get("reason") for condition in conditions] == [reason]
        return True

    user.wait_until(said)


def test_edits_and_a_restart_take_no_pod_out_of_its_queue(cluster, tenant, scheduler):
    cluster.create(nodes(5), queue("small", capability={GPU: 24}))
    first = scheduler()
    tenant.create(pod("lone", gpus=8, queue="small"))
    for name in ("orphan", "moved"):
        tenant.create(group(name, queue="small"), pod(name, gpus=8, group=name))
    tenant.wait_bound(3, TEAM)
    annotate(tenant, kinds.POD, "lone", {keys.QUEUE_NAME: "nowhere"} | VETO)
    annotate(tenant, kinds.POD, "moved", VETO)
    tenant.delete(kinds.VOLCANO_GROUP, "orphan", TEAM)
    tenant.patch(kinds.VOLCANO_GROUP, "moved", {"spec": {"queue": "default"}}, TEAM)
    tenant.create(pod("more", gpus=8, queue="small"))
    waits(tenant, "more", "QueueQuota")
    assert "the admission policy is missing" in first.log()

    first.kill()
    scheduler()
    tenant.create(pod("again", gpus=8, queue="small"))
    waits(tenant, "again", "QueueQuota")
    cluster.create(build.priority_class("high", 100))
    cluster.wait_until(lambda: refusal(tenant, "POST", pod("x", priorityClassName="high")) == "")
    tenant.create(pod("urgent", gpus=8, queue="small", priorityClassName="high"))

    def leaving():
        return [p for p in tenant.list(kinds.POD, TEAM) if "deletionTimestamp" in p["metadata"]]

    assert len(cluster.wait_until(leaving)) == 1


def refusal(user, method, body, kind=kinds.POD, name=""):
    """Why a dry run is refused, or nothing."""
    path = f"{kind.path(TEAM, name)}?dryRun=All"
    reply = user.send(api.post(path, body) if method == "POST" else api.patch(path, body))
    return "" if reply.ok else reply.message


def test_the_policies_refuse_what_would_change_a_bound_pods_terms(cluster, tenant, scheduler):
    cluster.create(nodes(1), manifests.policies())
    running = scheduler()
    forged = {keys.BOUND_AS: '{"queue": "theirs"}', keys.COOLDOWN: "1m"}
    tenant.create(group("g"), pod("p", gpus=1, group="g", annotations=forged))
    tenant.wait_bound(1, TEAM)
    record = tenant.get(kinds.POD, "p", TEAM)["metadata"]["annotations"][keys.BOUND_AS]
    assert yaml.safe_load(record) == {"queue": "default", "group": "team/g", "cooldownSeconds": 60}
    cluster.patch(kinds.NAMESPACE, TEAM, {"metadata": {"labels": {ONLY_LABEL: "true"}}})
    cluster.wait_until(lambda: refusal(tenant, "POST", pod("x", schedulerName="other")))
    cluster.wait_until(
        lambda: tenant.get(kinds.VOLCANO_GROUP, "g", TEAM)["status"]["phase"] == "Running"
    )

    def edit(kind=kinds.POD, name="p", **meta):
        return refusal(tenant, "PATCH", {"metadata": meta}, kind, name)

    for key, value in (
        (keys.BOUND_AS, None),
        (keys.BOUND_AS, "{}"),
        (keys.BACKFILLED_UNTIL, "1"),
        (keys.GROUP_NAME, None),
        (keys.QUEUE_NAME, "theirs"),
        (keys.PREEMPTABLE, "false"),
        (keys.COOLDOWN, "9h"),
        (keys.RUN_TIME, "soon"),
        (keys.TASK_PRIORITY, "high"),
    ):
        assert f"denied request: {key}" in edit(annotations={key: value})
    assert f"request: {keys.PREEMPTABLE}" in edit(labels=VETO)
    assert "the cards" in edit(annotations={"hami.io/vgpu-devices-allocated": ";"})
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}
    assert "request: metadata.ownerReferences" in edit(ownerReferences=[owner])
    for key, value in ((keys.STARTED, "true"), (keys.PREEMPTABLE, "false")):
        assert f"request: {key}" in edit(kinds.VOLCANO_GROUP, "g", annotations={key: value})
    cluster.patch(kinds.NAMESPACE, TEAM, {"metadata": {"labels": {ONLY_LABEL: None}}})
    cluster.wait_until(lambda: not refusal(tenant, "POST", pod("x", schedulerName="other")))
    for options in ({}, {"schedulerName": "volcano", "group": "g"}):
        assert "request: spec.nodeName" in refusal(tenant, "POST", pod("x", on="n0", **options))

    harmless = {keys.PREEMPTABLE: "true", keys.COOLDOWN: None, keys.RUN_TIME: "2h30m", "a": "b"}
    assert edit(annotations=harmless, labels={"a": "b"}) == ""
    assert edit(ownerReferences=[owner | {"kind": "ReplicaSet"}]) == ""
    assert edit(kinds.VOLCANO_GROUP, "g", labels={"a": "b"}) == ""
    assert refusal(cluster, "POST", pod("x", on="n0")) == ""
    tenant.create(build.gang("two", 2, namespace=TEAM))
    cluster.wait_until(
        lambda: (
            tenant.get(kinds.VOLCANO_GROUP, "two", TEAM)["metadata"].get("annotations")
            == {keys.STARTED: "true"}
        )
    )
    assert "admission policy" not in running.log()


def job(name, **spec):
    template = {"spec": {"restartPolicy": "Never", "containers": [build.container(gpus=1)]}}
    tasks = [{"name": "w", "replicas": 1, "template": template}]
    return kinds.VOLCANO_JOB.typed(
        metadata={"name": name, "namespace": TEAM}, spec={"tasks": tasks} | spec
    )


def test_a_tenant_reaches_no_other_teams_queue_or_job(cluster, tenant, controllers):
    theirs = queue("theirs", annotations={keys.QUEUE_NAMESPACES: "other-*"})
    _, theirs = cluster.create(queue("ours"), theirs)
    cluster.create(nodes(1))
    cluster.patch(kinds.NAMESPACE, TEAM, {"metadata": {"annotations": {keys.QUEUE_NAME: "ours"}}})
    controllers()
    with pytest.raises(RefusedError, match="forbidden"):
        tenant.patch(kinds.NAMESPACE, TEAM, {"metadata": {"annotations": {keys.QUEUE_NAME: "x"}}})
    close = command("CloseQueue", theirs)
    close["metadata"]["namespace"] = TEAM
    tenant.create(close, job("copied", schedulerName="volcano"))
    tenant.create(job("intruder", queue="theirs"), pod("intruder", queue="theirs"))
    waits(tenant, "intruder", "QueueForbidden")
    cluster.wait_until(lambda: tenant.get(kinds.POD, "copied-w-0", TEAM))
    state = cluster.wait_until(
        lambda: tenant.get(kinds.VOLCANO_JOB, "intruder", TEAM).get("status")
    )
    assert "namespace team may not use queue theirs" in state["state"]["message"]

    tenant.create(job("sound"))
    assert list(tenant.wait_bound(1, TEAM)) == ["sound-w-0"]
    cluster.wait_until(
        lambda: cluster.get(kinds.QUEUE, "ours")["status"].get("allocated", {}).get(GPU) == "1"
    )

    cluster.wait_until(lambda: not tenant.list(kinds.COMMAND, TEAM))
    cluster.wait_until(
        lambda: "CommandRefused" in [e["reason"] for e in tenant.list("events", TEAM)]
    )
    assert cluster.get(kinds.QUEUE, "theirs")["status"]["state"] == "Open"
    operate = [
        *GANGLINE,
        "queue",
        "operate",
        "theirs",
        "-a",
        "close",
        "--kubeconfig",
        cluster.kubeconfig,
    ]
    done = subprocess.run(
        [*operate, "--command-namespace", TEAM], env=environment(), capture_output=True, text=True
    )
    assert done.returncode
    assert "did not obey" in done.stderr
