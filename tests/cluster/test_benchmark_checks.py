import pytest

from benchmarks.harness.burst import check_first_bind
from benchmarks.harness.stage import BadRunError, Stage
from tests.support import build


def test_a_pod_rewritten_after_its_binding_spoils_the_timing(cluster):
    stage = Stage(cluster.plane, [build.pod("a")])
    cluster.create(stage.manifests)
    cluster.bind("a", "n0")
    bound = cluster.get("pods", "a")
    edited = cluster.patch("pods", "a", {"metadata": {"labels": {"edited": "yes"}}})

    check_first_bind(stage, int(bound["metadata"]["resourceVersion"]))
    with pytest.raises(BadRunError, match="changed after they were bound"):
        check_first_bind(stage, int(edited["metadata"]["resourceVersion"]))
