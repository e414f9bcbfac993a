"""API versions other than the 1.34 server's defaults, as far as it can be made to serve them."""

import pytest
from msgspec.structs import replace

from gangline.formats import kinds
from gangline.kube.watch import Reflector
from gangline.model.api import Change, Listing
from gangline.offline.capture import capture
from gangline.sandbox.control_plane import API_SERVER
from tests.cluster.network import asynchronous, connect, running, until
from tests.support import build, dra


@pytest.mark.parametrize("version", ["v1beta2", "v1beta1"])
def test_claims_are_allocated_where_only_a_beta_version_is_served(
    private_cluster, scheduler, version
):
    flags = ["--emulated-version=1.33", f"--runtime-config=resource.k8s.io/{version}=true"]
    gates = {"DynamicResourceAllocation": True}
    cluster = private_cluster(crds=False, gates=gates, flags={API_SERVER: flags})
    manifests = dra.device_class(), dra.device_slice("n", 2)
    manifests += (dra.claim("c", dra.ask(f"{dra.attribute('index')} == 1")),)
    cluster.create(build.node("n"), [dra.in_version(version, each) for each in manifests])
    assert cluster.kind("ResourceClaim").api_version.endswith(version)
    assert b'"exactly":{' in capture(cluster.kubeconfig)
    scheduler(on=cluster)
    cluster.create(build.pod("p", **dra.using("c")))
    cluster.wait_bound(1)
    results = cluster.get("ResourceClaim", "c")["status"]["allocation"]["devices"]["results"]
    assert [each["device"] for each in results] == ["gpu-1"]


@asynchronous
async def test_a_kind_that_the_role_lacks_is_empty_until_it_is_granted(cluster):
    """The server has no native PodGroup, so DeviceTaintRules stand in for a kind that it serves."""
    served, heard = replace(kinds.TAINT_RULE, deniable=True), []

    def sink(kind, change, body):
        if change is Change.LIST_STARTED:
            heard.append((kind, Listing.of(body).forbidden, Listing.of(body).api_version))

    rule = {"apiGroups": [served.group], "resources": [served.plural], "verbs": ["list", "watch"]}
    rbac, meta = "rbac.authorization.k8s.io", {"name": "late"}
    head = {"apiVersion": f"{rbac}/v1", "metadata": meta}
    grant = {
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", **meta},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", **meta}],
    }
    async with connect(cluster.plane.service_account_kubeconfig("default", "late")) as client:
        await Reflector(client, kinds.NATIVE_GROUP, sink).list_once()
        async with running(Reflector(client, served, sink).run()):
            await until(lambda: len(heard) == 2)
            cluster.create(head | {"kind": "ClusterRole", "rules": [rule]})
            cluster.create(head | {"kind": "ClusterRoleBinding"} | grant)
            await until(lambda: len(heard) == 3)
    assert heard == [
        (kinds.NATIVE_GROUP, False, ""),
        (served, True, ""),
        (served, False, "resource.k8s.io/v1alpha3"),
    ]
