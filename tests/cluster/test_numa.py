"""The scheduler follows a node's Numatopology on a real API server."""

from tests.support.build import node
from tests.support.numa import SINGLE, pinned, topology


def test_a_pod_waits_for_a_report_with_room_on_one_numa_node(cluster, scheduler, tmp_path):
    conf = tmp_path / "conf.yaml"
    conf.write_text("actions: allocate\ntiers: [{plugins: [{name: numa-aware}]}]")
    running = cluster.create(pinned("r", 4, 4, on="n"))["metadata"]["uid"]

    def holding(cpus):
        return [{"uid": running, "containerAllocations": [{"allocations": {"cpu": cpus}}]}]

    report = topology("n", free="4-7,12-15", podAllocations=holding("0-3,8-11"))
    cluster.create(node("n"), report, pinned("p", 6, policy=SINGLE))
    scheduler("--scheduler-conf", str(conf))
    cluster.wait_until(lambda: "scattered over NUMA" in str(cluster.get("pods", "p")["status"]))
    spec = {"numares": {"cpu": {"allocatable": "8-15"}}, "podAllocations": holding("0-7")}
    cluster.patch("numatopologies", "n", {"spec": spec})
    assert cluster.wait_bound(2)["p"] == "n"
