"""Processes killed and paused for real, in the middle of a burst of binds."""

import signal
import time
from collections import Counter

import pytest

from gangline.formats.kinds import POD
from gangline.model import api
from gangline.sandbox.control_plane import API_SERVER, ETCD
from tests.support.build import gang, nodes, pod

GANGS = [gang(f"g{i}", 20, gpus=1) for i in range(24)]
ROOM = 400


def await_the_first_bind(cluster):
    """It looks often, as the whole burst takes under a second."""
    request = api.get(f"{POD.path('default')}?limit=1&fieldSelector=spec.nodeName!=")
    deadline = time.monotonic() + 60
    while not cluster.plane.api.call(request)["items"]:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_full_of_whole_gangs(cluster, running, bound_before):
    cluster.wait_bound(ROOM)
    cluster.wait_until(lambda: running.metric('gangline_queued_writes{lane="bind"}') == 0)
    bound = cluster.bound()
    assert set(Counter(bound.values()).values()) == {8}
    assert set(Counter(name.partition("-")[0] for name in bound).values()) == {20}
    if bound_before == ROOM:
        pytest.skip("the burst was over before the kill")


@pytest.mark.parametrize("victim", [API_SERVER, ETCD])
def test_a_kill_overbooks_no_node_and_leaves_no_gang_partial(victim, cluster, scheduler):
    cluster.create(nodes(50), GANGS)
    running = scheduler(wait=False)
    await_the_first_bind(cluster)
    cluster.plane.kill(victim)
    bound = running.metric("gangline_binds_total")
    cluster.plane.start(victim)
    assert_full_of_whole_gangs(cluster, running, bound)


def test_a_warm_standby_finishes_the_burst_of_a_leader_that_is_killed(cluster, scheduler):
    cluster.create(nodes(50), [members for _, *members in GANGS])
    leader = scheduler(leader_elect=True)
    cluster.wait_until(lambda: leader.metric("gangline_leading"))
    standby = scheduler(leader_elect=True)
    assert (standby.metric("gangline_pods"), standby.metric("gangline_leading")) == (480, 0)

    leader.process.popen.send_signal(signal.SIGSTOP)  # so that all the gangs arrive at once
    cluster.create([group for group, *_ in GANGS])
    leader.process.popen.send_signal(signal.SIGCONT)
    await_the_first_bind(cluster)
    leader.kill()
    assert_full_of_whole_gangs(cluster, standby, len(cluster.bound()))


def test_a_leader_paused_past_its_lease_binds_nothing_when_it_resumes(cluster, scheduler):
    cluster.create(nodes(1), pod("first", gpus=1))
    leader = scheduler(leader_elect=True)
    cluster.wait_bound(1)
    standby = scheduler(leader_elect=True)
    leader.process.popen.send_signal(signal.SIGSTOP)
    cluster.create(pod("second", gpus=7), pod("third", gpus=7))
    assert sorted(cluster.wait_bound(2)) == ["first", "second"]
    cluster.wait_until(lambda: standby.metric("gangline_binds_total") == 1)

    standby.kill()
    cluster.create(pod("bait"))
    leader.process.popen.send_signal(signal.SIGCONT)
    assert leader.wait_exit() == 1
    assert "lost the lease" in leader.log()
    assert sorted(cluster.bound()) == ["first", "second"]
