import pytest

from benchmarks.harness.burst import check_first_bind
from benchmarks.harness.filling import fill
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
    fill(cluster.plane, jobsets(0.01))
    owner, job = cluster.get("jobsets", "job-0"), cluster.get(BATCH_JOB, "job-0-workers-0")
    meta = cluster.get("pods", "job-0-workers-0-99")["metadata"]
    assert meta["labels"]["jobset.sigs.k8s.io/jobset-uid"] == owner["metadata"]["uid"]
    assert meta["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    assert job["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"]


def test_pods_that_are_copied_in_etcd_keep_their_own_names_nodes_and_uids(cluster):
    pods = [build.pod(f"pod-{i}", on=f"node-{i}", group=f"job-{i}") for i in range(10, 40)]
    fill(cluster.plane, pods)
    stored = Stage(cluster.plane, pods).bound_pods()
    assert len({pod["metadata"]["uid"] for pod in stored}) == 30
    for i, pod in enumerate(stored, 10):
        assert pod["metadata"]["name"] == f"pod-{i}"
        assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == f"job-{i}"
        assert (pod["spec"]["nodeName"], pod["status"]["phase"]) == (f"node-{i}", "Running")
