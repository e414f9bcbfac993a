from tests import build


def test_a_checkpoint_undoes_creations_edits_and_deletions(cluster, checkpoint):
    held = build.pod("held", on="n0", namespace="team")
    held["metadata"]["finalizers"] = ["example.com/hold"]
    team = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team"}}
    cluster.create(team, build.node("n0"), held, build.gang("g", 2))
    cluster.patch("namespaces", "default", {"metadata": {"labels": {"edited": "yes"}}})
    cluster.delete("clusterroles", "view")

    checkpoint.restore()

    assert cluster.list("pods") == cluster.list("nodes") == []
    assert cluster.list("podgroups.scheduling.volcano.sh") == []
    assert cluster.get("namespaces", "team") is None
    assert "edited" not in cluster.get("namespaces", "default")["metadata"]["labels"]
    assert cluster.get("clusterroles", "view")
    assert not checkpoint.restore()
