import asyncio
import time

import pytest

from gangline.kube.lease import Lease
from gangline.model.api import WRITE_TIMEOUT, get
from tests.cluster.network import asynchronous, connect, relayed, running, until

NAMESPACE, NAME = "gangline-system", "gangline"
QUICK = {"duration": 2, "renew_every": 0.1, "give_up_after": 1.5}
# Expires only after the test has timed out.
PATIENT = {"duration": 600, "renew_every": 0.1, "give_up_after": 400}


@pytest.fixture
def account(cluster):
    return cluster.plane.service_account_kubeconfig(NAMESPACE, NAME)


def stored(cluster):
    return cluster.get("leases", NAME, NAMESPACE)["spec"]


@asynchronous
async def test_one_of_many_contenders_leads_and_each_release_hands_over(cluster, account):
    async with connect(account) as client:
        leases = [Lease(client, NAMESPACE, NAME, **PATIENT) for _ in range(3)]
        waiting = {asyncio.create_task(lease.acquire()): lease for lease in leases}
        while waiting:
            [won], _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            leader = waiting.pop(won)
            assert won.result() == 0
            async with running(leader.keep()):
                await until(lambda: stored(cluster)["renewTime"] > stored(cluster)["acquireTime"])
                assert [lease for lease in leases if lease.held] == [leader]
                assert stored(cluster)["holderIdentity"] == leader.identity
            await leader.release()
            assert not leader.held
    assert stored(cluster)["leaseTransitions"] == 2


@asynchronous
async def test_a_leader_cut_off_stops_before_its_successor_starts(cluster, account):
    async with relayed(cluster, account) as (far, relay), connect(account) as near:
        old, new = (Lease(client, NAMESPACE, NAME, **QUICK) for client in (far, near))
        await old.acquire()
        async with running(old.keep()) as keeping, running(new.acquire()) as acquiring:
            await until(lambda: new.holder == old.identity)
            relay.down = True
            relay.silence()
            wait = await acquiring
            assert not old.held
            assert 0 < wait < WRITE_TIMEOUT
            await keeping
        # A release now would tell the next leader that the first one's writes are over.
        await new.release()
        assert stored(cluster)["holderIdentity"] == new.identity


@asynchronous
async def test_a_cut_connection_does_not_cost_the_lease(cluster, account):
    async with relayed(cluster, account) as (client, relay):
        lease = Lease(client, NAMESPACE, NAME, **PATIENT)
        await lease.acquire()
        async with running(lease.keep()) as keeping:
            relay.cut()
            before = stored(cluster)["renewTime"]
            await until(lambda: stored(cluster)["renewTime"] > before)
            assert lease.held
            assert not keeping.done()


@pytest.mark.parametrize("renewed", ["1999", "2999"], ids=["slow clock", "fast clock"])
@asynchronous
async def test_expiry_ignores_the_holders_clock(cluster, account, renewed):
    spec = {
        "holderIdentity": "other",
        "leaseDurationSeconds": 1,
        "renewTime": f"{renewed}-01-01T00:00:00.000000Z",
    }
    metadata = {"name": NAME, "namespace": NAMESPACE}
    head = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    cluster.create(head | {"metadata": metadata, "spec": spec})
    async with connect(account) as client:
        started = time.monotonic()
        assert await Lease(client, NAMESPACE, NAME, **PATIENT).acquire() > 0
        assert time.monotonic() - started >= 1


@pytest.mark.parametrize("fate", ["deleted", "taken"])
@asynchronous
async def test_a_lease_that_is_no_longer_ours_is_lost_at_once(cluster, account, fate):
    async with connect(account) as client:
        lease = Lease(client, NAMESPACE, NAME, **PATIENT)
        await lease.acquire()
        if fate == "deleted":
            cluster.delete("leases", NAME, NAMESPACE)
        else:
            cluster.patch("leases", NAME, {"spec": {"holderIdentity": "other"}}, NAMESPACE)
        await lease.keep()
        assert not lease.held


@asynchronous
async def test_a_renewal_that_times_out_is_repeated_on_a_new_connection(cluster, account):
    async with relayed(cluster, account) as (client, relay):
        lease = Lease(client, NAMESPACE, NAME, duration=4, renew_every=0.1, give_up_after=3)
        await lease.acquire()
        await asyncio.gather(*(client.send(get("/version")) for _ in range(5)))
        relay.silence()
        async with running(lease.keep()):
            await asyncio.sleep(3.2)
            assert lease.held
