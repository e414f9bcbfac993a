"""Processes killed and paused for real, in the middle of a burst of binds."""

import signal
from collections import Counter

import pytest

from gangline.sandbox.control_plane import API_SERVER, ETCD
from tests.build import gang, nodes, pod


def bound_so_far(running):
    return running.metric("gangline_binds_total")


@pytest.mark.parametrize("victim", ["scheduler", API_SERVER, ETCD])
def test_a_kill_overbooks_no_node_and_leaves_no_gang_partial(victim, cluster, scheduler):
    cluster.create(nodes(50), [gang(f"g{i}", 20, gpus=1) for i in range(24)])
    running = scheduler()
    cluster.wait_until(lambda: bound_so_far(running))
    if victim == "scheduler":
        running.kill()
        cluster.plane.kill(API_SERVER)  # so that nothing it sent is still on its way
        cluster.plane.start(API_SERVER)
        running = scheduler()
    else:
        cluster.plane.kill(victim)
        cluster.plane.start(victim)
    cluster.wait_until(lambda: running.metric('gangline_queued_writes{lane="bind"}') == 0)
    bound = cluster.wait_bound(400)
    assert set(Counter(bound.values()).values()) == {8}
    assert set(Counter(name.partition("-")[0] for name in bound).values()) == {20}


def test_a_leader_paused_past_its_lease_binds_nothing_when_it_resumes(cluster, scheduler):
    cluster.create(nodes(1), pod("first", gpus=1))
    leader = scheduler(leader_elect=True)
    cluster.wait_bound(1)
    standby = scheduler(leader_elect=True)
    leader.process.popen.send_signal(signal.SIGSTOP)
    cluster.create(pod("second", gpus=7), pod("third", gpus=7))
    assert sorted(cluster.wait_bound(2)) == ["first", "second"]
    assert bound_so_far(standby) == 1

    standby.process.popen.send_signal(signal.SIGSTOP)
    cluster.create(pod("bait"))
    leader.process.popen.send_signal(signal.SIGCONT)
    assert leader.wait_exit() == 1
    standby.kill()
    assert "lost the lease" in leader.log()
    assert sorted(cluster.bound()) == ["first", "second"]

    scheduler(leader_elect=True)
    assert sorted(cluster.wait_bound(3)) == ["bait", "first", "second"]
