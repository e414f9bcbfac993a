import pytest

from benchmarks.harness.burst import check_first_bind
from benchmarks.harness.stage import BadRunError, Stage
from benchmarks.scenarios import jobsets
from gangline.formats.kinds import BATCH_JOB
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


def test_loaded_pods_name_their_owners_by_the_servers_uids(cluster):
    Stage(cluster.plane, jobsets(0.01)).create()
    owner, job = cluster.get("jobsets", "job-0"), cluster.get(BATCH_JOB, "job-0-workers-0")
    meta = cluster.get("pods", "job-0-workers-0-99")["metadata"]
    assert meta["labels"]["jobset.sigs.k8s.io/jobset-uid"] == owner["metadata"]["uid"]
    assert meta["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    assert job["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"]
