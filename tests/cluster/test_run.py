"""`gangline run` on a real API server, under its own service account."""

from tests.build import GPU, gang, group, nodes, pod


def condition(cluster, name):
    conditions = cluster.get("Pod", name)["status"].get("conditions", [])
    return next((c for c in conditions if c["type"] == "PodScheduled"), {})


def group_status(cluster, name):
    return cluster.get("PodGroup", name).get("status", {})


def events(cluster, reason):
    found = cluster.list("Event", fields=f"reason={reason}")
    return {event["involvedObject"]["name"]: event["message"] for event in found}


def test_gangs_start_whole_and_say_why_they_wait(cluster, scheduler):
    cluster.create(nodes(4), gang("a", 4, gpus=8), gang("b", 4, gpus=8), group("empty", 3))
    running = scheduler()
    assert sorted(cluster.wait_bound(4)) == ["a-0", "a-1", "a-2", "a-3"]
    cluster.wait_until(lambda: group_status(cluster, "a").get("phase") == "Running")
    cluster.wait_until(lambda: group_status(cluster, "empty").get("phase") == "Inqueue")
    cluster.wait_until(lambda: "b-3" in events(cluster, "FailedScheduling"))
    waiting = condition(cluster, "b-3")
    assert (waiting["status"], waiting["reason"]) == ("False", "Unschedulable")
    assert f"4 nodes without 8 {GPU} free" in waiting["message"]
    (shown,) = group_status(cluster, "b")["conditions"]
    assert (shown["type"], shown["reason"]) == ("Unschedulable", "NotEnoughResources")
    assert events(cluster, "Scheduled")["a-0"].startswith("Successfully assigned default/a-0 to n")
    metrics = running.get("/metrics").body.decode()
    assert 'gangline_waiting_pods{queue="default",reason="InsufficientResources"} 4.0' in metrics

    for i in range(4):
        cluster.delete("Pod", f"a-{i}")
    assert sorted(cluster.wait_bound(4)) == ["b-0", "b-1", "b-2", "b-3"]
    cluster.wait_until(lambda: group_status(cluster, "b")["conditions"][0]["type"] == "Scheduled")
    cluster.create(pod("other", schedulerName="other"), pod("last"))
    assert "other" not in cluster.wait_bound(5)
