import sys

import pytest

from tests.cluster import support
from tests.support import build

# Says that it is ready to end, then does what the test asks when told to.
STAND_IN = """
import signal, sys
signal.signal(signal.SIGTERM, lambda *_: ({}))
print("waiting", flush=True)
signal.pause()
"""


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


def test_a_deleted_definition_comes_back(cluster, checkpoint):
    name = "queues.scheduling.volcano.sh"
    definition = cluster.get("customresourcedefinitions", name)
    cluster.delete("customresourcedefinitions", name)
    cluster.wait_until(lambda: not cluster.get("customresourcedefinitions", name))

    assert checkpoint.restore()

    cluster.plane.api.wait_until_served(definition)
    assert cluster.create(build.queue("q"))["metadata"]["uid"]


@pytest.mark.parametrize(
    ("on_sigterm", "complaint"),
    [("sys.exit(3)", "exited with 3 on SIGTERM"), ("print('Traceback'), sys.exit(0)", "Traceback")],
)
def test_an_unclean_scheduler_fails_its_test(cluster, monkeypatch, on_sigterm, complaint):
    monkeypatch.setattr(support, "GANGLINE", [sys.executable, "-c", STAND_IN.format(on_sigterm)])
    started = support.Scheduler(cluster.plane, (), cluster.kubeconfig, leader_elect=False)
    cluster.wait_until(started.log)

    with pytest.raises(AssertionError, match=complaint):
        started.stop()
