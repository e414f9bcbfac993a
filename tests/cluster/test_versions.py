"""API versions other than the 1.34 server's defaults, as far as it can be made to serve them."""

import pytest

from gangline.offline.capture import capture
from gangline.sandbox.control_plane import API_SERVER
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
