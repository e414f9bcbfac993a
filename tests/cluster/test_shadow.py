"""`gangline run --shadow` beside the real kube-scheduler."""

import json
import re
import subprocess

from gangline.model import api
from tests.cluster.support import GANGLINE, environment
from tests.support.build import gang, nodes, pod, queue

ACCOUNT = "gangline-system", "gangline-shadow"


def test_it_reports_differences_and_writes_nothing(private_cluster, scheduler):
    cluster = private_cluster(audit=[{"level": "Metadata"}])
    command = [*GANGLINE, "manifests", "--shadow"]
    printed = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    cluster.kubectl("apply", "-f", "-", input=printed.stdout)
    cluster.start_kube_scheduler()
    # kube-scheduler knows no gangs, so it binds two of these three pods.
    cluster.create(nodes(2), gang("torn", 3, gpus=8, schedulerName="default-scheduler"))
    cluster.wait_bound(2)
    cluster.create(nodes(2, "m", gpus=2), gang("idle", 2, gpus=2, schedulerName="volcano"))
    cluster.create(
        queue("bad", capability={"cpu": "-1"}), pod("lost", schedulerName="volcano", queue="x")
    )
    kubeconfig = cluster.plane.service_account_kubeconfig(*ACCOUNT)
    shadow = scheduler("--shadow", on=cluster, kubeconfig=kubeconfig, leader_elect=True)

    def reported():
        metrics = shadow.get("/metrics").body.decode()
        assert 'gangline_shadow_gangs{finding="would_start"} 1.0' in metrics
        assert 'gangline_shadow_gpus{finding="partial"} 16.0' in metrics
        return True

    cluster.wait_until(reported)
    assert "2 pods could start now, on 2 nodes" in shadow.log()
    assert "set aside" in shadow.log()
    shown = shadow.dashboard.call(api.get("/api/state"))
    assert [each["job"] for each in shown["findings"]] == ["default/torn", "default/idle"]
    assert re.search(r"would_start +1 ", shadow.get("/shadow").body.decode())
    shadow.stop()
    assert re.search(r"partial +1 ", shadow.log())

    # The log has refused requests too, so this does not rest on the account's rights.
    events = map(json.loads, cluster.plane.audit_log.read_text().splitlines())
    user = "system:serviceaccount:" + ":".join(ACCOUNT)
    requests = [event for event in events if event["user"].get("username") == user]
    assert {event["verb"] for event in requests} <= {"get", "list", "watch"}
    read = {event.get("objectRef", {}).get("resource") for event in requests}
    assert "pods" in read
    assert "leases" not in read
    assert len(cluster.bound()) == 2
