"""Defragmentation on the real API server, with Kubernetes' own controllers."""

from gangline.formats import kinds
from tests.cluster.support import wait_until
from tests.support import workloads as w
from tests.support.build import node, pod
from tests.support.moves import MOVABLE


def test_a_replica_moves_into_held_room_and_the_job_starts(cluster, scheduler, tmp_path):
    (tmp_path / "config").write_text("actions: allocate, backfill\ndefragmentation: {}\n")
    cluster.start_kubelets()
    cluster.start_controller_manager()
    cluster.create(node("n0"))
    process = scheduler("--scheduler-conf", str(tmp_path / "config"))
    labels = {"app": "web"}
    spec = {"selector": {"matchLabels": labels}, "template": w.template(1, labels=labels)}
    meta = {"name": "web", "namespace": "default", "annotations": {MOVABLE: "true"}}
    cluster.create(kinds.DEPLOYMENT.typed(metadata=meta, spec=spec))
    (old,) = cluster.wait_bound(1)
    cluster.create(pod("fixed", gpus=7, on="n1"), node("n1"), pod("big", gpus=8))

    wait_until(lambda: cluster.bound().get("big") == "n0" and len(cluster.bound()) == 3)
    bound = cluster.bound()
    (new,) = bound.keys() - {"fixed", "big"}
    assert (new != old, bound[new]) == (True, "n1")
    terms = cluster.get("pods", new)["metadata"]["annotations"]["gangline.io/bound-as"]
    assert '"moved":true' in terms
    assert process.metric("gangline_moves_total") == 1
    wait_until(lambda: any("moves to node n1" in e["message"] for e in cluster.list("events")))
    wait_until(lambda: not cluster.list("roomholds"))
