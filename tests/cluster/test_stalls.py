"""`gangline run` with a scheduling loop that is blocked, or connections that are forgotten."""

import asyncio
import signal
import sys
import time

import pytest
import yaml

from gangline.sandbox.cluster import ACCOUNT
from gangline.sandbox.processes import free_port
from tests.cluster import stalling
from tests.cluster.chart import Release
from tests.cluster.network import Relay, asynchronous
from tests.cluster.test_webhook import BAD_JOB, attempt
from tests.support.build import nodes, pod

NEVER = 600


def program(folder, stuck_seconds=NEVER):
    return [sys.executable, stalling.__file__, str(folder), str(stuck_seconds)]


def stall(cluster, folder):
    """Blocks the leader's loop, just after it has decided where the pod `bait` goes."""
    cluster.create(nodes(1), pod("first"))
    cluster.wait_bound(1)
    (folder / "stall").touch()
    cluster.create(pod("bait"))
    cluster.wait_until((folder / "stalled").exists)


def lease(cluster, namespace=ACCOUNT[0]):
    return cluster.get("leases", "gangline", namespace)["spec"]


def test_a_long_decision_holds_up_no_renewal_probe_or_review(cluster, scheduler, tmp_path):
    for kind in ("clusterroles", "clusterrolebindings"):
        cluster.delete(kind, "gangline")
    release = Release(cluster)
    release.install(webhook={"enabled": True, "port": free_port()})
    release.reach_webhook_on_loopback()
    leader = release.start_pod(scheduler, tmp_path, program=program(tmp_path))
    cluster.wait_until(lambda: attempt(cluster, BAD_JOB))

    stall(cluster, tmp_path)
    until = time.monotonic() + stalling.DURATION
    while time.monotonic() < until:
        assert (leader.get("/healthz").status, leader.get("/readyz").status) == (200, 200)
        assert "spec.minAvailable" in attempt(cluster, BAD_JOB)
        scrape = leader.get("/metrics")
        assert (scrape.status, scrape.body) == (
            503,
            b"the scheduling loop gave no metrics in 1 s\n",
        )
    assert list(cluster.bound()) == ["first"]

    (tmp_path / "stall").unlink()
    cluster.wait_bound(2)
    cluster.wait_until(lambda: leader.get("/metrics").ok)
    assert leader.metric("gangline_longest_stall_seconds") > stalling.DURATION - 0.1
    assert lease(cluster, release.namespace)["leaseTransitions"] == 0


def test_a_stuck_leader_fails_its_probes_and_the_standby_takes_over(cluster, scheduler, tmp_path):
    leader = scheduler(leader_elect=True, program=program(tmp_path, 3))
    cluster.wait_until(lambda: "deciding" in leader.log())
    standby = scheduler(leader_elect=True, program=program(tmp_path / "elsewhere"))
    stall(cluster, tmp_path)
    cluster.wait_until(lambda: not leader.get("/healthz").ok)
    for route in ("/healthz", "/readyz"):
        reply = leader.get(route)
        assert (reply.status, reply.body) == (503, b"the scheduling loop has been stuck for 3 s\n")
    assert leader.wait_exit() == 1
    assert "in stalling" in leader.log()  # the stack says where

    cluster.wait_bound(2)
    cluster.wait_until(lambda: standby.metric("gangline_binds_total") == 1)


@pytest.mark.parametrize("elect", [True, False], ids=["with a Lease", "without"])
def test_a_stuck_loop_that_wakes_up_sends_nothing(cluster, scheduler, tmp_path, elect):
    leader = scheduler(leader_elect=elect, program=program(tmp_path, 2))
    stall(cluster, tmp_path)
    cluster.wait_until(lambda: not leader.get("/healthz").ok)
    (tmp_path / "stall").unlink()
    assert leader.wait_exit() == 1
    assert list(cluster.bound()) == ["first"]
    # An empty holder would tell the next leader not to wait for writes in doubt.
    assert not elect or lease(cluster)["holderIdentity"]


def test_a_blocked_leader_that_loses_its_lease_ends_at_once(cluster, scheduler, tmp_path):
    leader = scheduler(leader_elect=True, program=program(tmp_path))
    stall(cluster, tmp_path)
    cluster.patch("leases", "gangline", {"spec": {"holderIdentity": "other"}}, ACCOUNT[0])
    assert leader.wait_exit() == 1
    assert "lost the lease" in leader.log()
    assert list(cluster.bound()) == ["first"]


def test_a_process_that_was_suspended_is_not_taken_for_stuck(cluster, scheduler, tmp_path):
    running = scheduler(program=program(tmp_path, 2))
    stall(cluster, tmp_path)
    running.process.popen.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    running.process.popen.send_signal(signal.SIGCONT)
    assert running.get("/healthz").ok
    (tmp_path / "stall").unlink()
    cluster.wait_bound(2)


@asynchronous
async def test_a_leader_outlives_a_relay_that_forgets_its_connections(cluster, scheduler, tmp_path):
    relay = Relay(cluster.plane.api.port)
    server = await asyncio.start_server(relay.accept, "127.0.0.1", 0)
    config = yaml.safe_load(cluster.plane.service_account_kubeconfig(*ACCOUNT).read_text())
    url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    config["clusters"][0]["cluster"]["server"] = url
    (tmp_path / "config").write_text(yaml.safe_dump(config))

    def scenario():
        cluster.create(nodes(1), [pod(f"p{i}") for i in range(30)])
        leader = scheduler(
            kubeconfig=tmp_path / "config", leader_elect=True, program=program(tmp_path)
        )
        cluster.wait_bound(30)
        cluster.wait_until(lambda: len(cluster.list("events", fields="reason=Scheduled")) == 30)
        relay.silence()
        cluster.create(pod("after"))
        # Sooner than a dead watch or a Binding on a dead connection would time out by itself.
        cluster.wait_until(lambda: "after" in cluster.bound(), timeout=12)
        time.sleep(stalling.DURATION)
        assert leader.metric("gangline_leading") == 1
        assert leader.metric("gangline_bind_errors_total") == 0
        assert "cannot renew the lease" in leader.log()
        leader.stop()

    try:
        await asyncio.to_thread(scenario)
    finally:
        server.close()
        relay.cut()
