"""The live scheduler follows namespaces and pods for affinity."""

from tests.support.build import pod
from tests.support.interpod import apart, app, term, zones


def test_a_pod_binds_once_the_namespace_that_it_avoids_loses_its_label(cluster, scheduler):
    meta = {"name": "noisy", "labels": {"noisy": "yes"}}
    cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": meta}, zones(a=2))
    avoided = term("x", namespaceSelector={"matchLabels": meta["labels"]})
    cluster.create(pod("x", on="a0", namespace="noisy", **app("x")), pod("p", **apart(avoided)))
    scheduler()
    cluster.wait_until(lambda: "of another namespace" in str(cluster.get("pods", "p")["status"]))
    assert "noisy/x" not in str(cluster.get("pods", "p")["status"])
    assert not cluster.bound()
    cluster.patch("namespaces", "noisy", {"metadata": {"labels": {"noisy": None}}}, "")
    assert cluster.wait_bound(1) == {"p": "a0"}
