"""ProvisioningRequests on a real API server. The test plays the autoscaler."""

import subprocess

from gangline.formats import kinds
from tests.cluster.support import GANGLINE, environment
from tests.support.build import GPU, container, gang, node, pod

REQUEST = kinds.PROVISIONING_REQUEST
CLASS = "best-effort-atomic-scale-up.autoscaling.x-k8s.io"


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def definition():
    """It has the fields and limits that the autoscaler's API documents."""
    text = {"type": "string", "maxLength": 253}
    pod_set = fields(count={"type": "integer", "minimum": 1}, podTemplateRef=fields(name=text))
    spec = fields(
        provisioningClassName=text,
        parameters={"type": "object", "additionalProperties": text},
        podSets={"type": "array", "items": pod_set, "minItems": 1, "maxItems": 32},
    )
    status = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"type": "object", "properties": {"spec": spec, "status": status}}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": str(REQUEST)},
        "spec": {
            "group": REQUEST.group,
            "scope": "Namespaced",
            "names": {"kind": REQUEST.name, "plural": REQUEST.plural},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


def test_a_gang_gets_its_nodes_through_a_restart(cluster, scheduler, tmp_path):
    conf = tmp_path / "conf"
    conf.write_text(f"actions: allocate, backfill\nprovisioning: {{className: {CLASS}}}")
    mounted = container(gpus=8, volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}])
    spec = {"containers": [mounted], "volumes": [{"name": "shm", "emptyDir": {}}]}
    cluster.create(pod("rival", gpus=8), gang("g", 2, **spec))

    def says(name, text):
        cluster.wait_until(lambda: text in str(cluster.get("pods", name)["status"]))

    first = scheduler("--scheduler-conf", conf)
    says("g-0", f"{REQUEST} is not installed")
    first.kill()
    cluster.plane.install([definition()])
    second = scheduler("--scheduler-conf", conf)
    (request,) = cluster.wait_until(lambda: cluster.list(REQUEST))
    name, (pod_set,) = request["metadata"]["name"], request["spec"]["podSets"]
    template = cluster.get(kinds.POD_TEMPLATE, pod_set["podTemplateRef"]["name"])["template"]
    assert (request["spec"]["provisioningClassName"], pod_set["count"]) == (CLASS, 2)
    assert template["spec"]["containers"][0]["resources"]["limits"] == {GPU: "8"}
    says("g-1", "Unschedulable")
    assert name in cluster.get("pods", "g-1")["metadata"]["annotations"].values()

    status = {"conditions": [{"type": "Provisioned", "status": "True"}]}
    cluster.patch(REQUEST, name, {"status": status}, subresource="status")
    cluster.create(node("n0"))
    says("g-0", "room is kept")
    second.kill()
    scheduler("--scheduler-conf", conf)
    cluster.create(pod("small", gpus=1))
    says("small", "InsufficientResources")
    command = [*GANGLINE, "explain", "g", "--kubeconfig", cluster.kubeconfig]
    explained = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert name in explained.stdout, explained.stderr
    cluster.create(node("n1"))
    assert set(cluster.wait_bound(2)) == {"g-0", "g-1"}
    cluster.wait_until(lambda: not (cluster.list(REQUEST) or cluster.list(kinds.POD_TEMPLATE)))
