"""When the shell may write, when it may hand over, and when it must stop."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest

from gangline.formats.kinds import POD
from gangline.formats.sources import sources
from gangline.model.api import Change, Lane, Reply, get
from gangline.model.policy import Policy
from gangline.scheduler.core import Core
from gangline.server.scheduler import Scheduler
from tests.cluster.network import asynchronous, connect, running, until
from tests.faults.replica import Log
from tests.support.build import nodes, pod


class Term:
    """A Supervisor that has yet to notice the loss of its Lease, as just after a pause."""

    held, released, failure = True, False, ""

    def may_write(self):
        return self.held

    async def acquire(self):
        return 0.0

    async def watch(self):
        await asyncio.Future()

    async def release(self):
        self.released = True


@asynccontextmanager
async def leading(cluster, term, stop):
    cluster.create(nodes(1))
    async with connect(cluster.kubeconfig) as client:
        shell = Scheduler(Core(sources({"gangline"}), Policy(), Log()), client, term)
        async with running(shell.run(stop, 0)) as run:
            await until(lambda: shell.leading)
            yield shell, client, run


@asynchronous
async def test_no_write_is_sent_once_the_lease_has_run_out(cluster):
    term = Term()
    async with leading(cluster, term, asyncio.Event()) as (shell, _, _):
        cluster.create(pod("in-time"))
        await until(cluster.bound)
        term.held = False
        cluster.create(pod("late"))
        await until(lambda: shell.core.counts["decisions"] == 2)
        await asyncio.sleep(0.5)
    assert list(cluster.bound()) == ["in-time"]


@pytest.mark.parametrize(("gpus", "longest"), [(0, 40), (9, 5)], ids=["binds", "refusals"])
@asynchronous
async def test_slices_of_deciding_grow_only_while_they_leave_binds_to_send(cluster, gpus, longest):
    cluster.create(nodes(1), [pod(f"p{i}", gpus=gpus, cpu="10m") for i in range(100)])
    async with connect(cluster.kubeconfig) as client:
        shell = Scheduler(Core(sources({"gangline"}), Policy(), Log()), client, Term())
        slices, decide, counts = [], shell._decide, shell.core.counts
        began = time.time()
        shell._now = lambda: began + 0.00101 * counts["decisions"]  # each takes a millisecond

        def counted():
            before = counts["decisions"]
            decide()
            slices.append(counts["decisions"] - before)

        shell._decide = counted
        async with running(shell.run(asyncio.Event(), 0)):
            await until(lambda: counts["decisions"] >= 100)
    assert (slices[0], max(slices)) == (5, longest)


def paused(shell):
    """The shell has no more rounds. This lists when it would have had them."""
    rounds = []
    if shell._alarm:
        shell._alarm.cancel()
    shell.kick, shell._ring_by = lambda: rounds.append("now"), lambda _: rounds.append("later")
    shell._work = lambda: None
    return rounds


@pytest.mark.parametrize(
    ("change", "known", "expected"),
    [(Change.PUT, False, "now"), (Change.PUT, True, "later"), (Change.DELETED, True, "now")],
    ids=["news", "an echo", "a deletion"],
)
@asynchronous
async def test_only_news_from_a_watch_gets_a_round_at_once(cluster, change, known, expected):
    cluster.create(pod("p", schedulerName="other"))
    async with leading(cluster, Term(), asyncio.Event()) as (shell, client, _):
        # Its version is raised, so that the real watch cannot have shown it first.
        stored = json.loads((await client.send(get(POD.path("default", "p")))).body)
        stored["metadata"]["resourceVersion"] = str(10**12)
        body = json.dumps(stored).encode()
        rounds = paused(shell)
        if known:
            shell.core.store.observe(POD, body)
        shell._receive(POD, change, body)
        assert rounds == [expected]


@pytest.mark.parametrize(
    ("lane", "expected"),
    [(Lane.BIND, "now"), (Lane.OBJECT, "now"), (Lane.STATUS, "later"), (Lane.EVENT, "later")],
)
@asynchronous
async def test_replies_that_no_bind_waits_for_are_gathered(cluster, lane, expected):
    def asking():
        yield get("/version")

    async with connect(cluster.kubeconfig) as client:
        shell = Scheduler(Core(sources({"gangline"}), Policy(), Log()), client, Term())
        rounds = paused(shell)
        shell.core.tasks.advance(time.time())
        shell.core.tasks.start(asking(), lane)
        await shell._send(shell.core.tasks.take())
    assert rounds == [expected]


@pytest.mark.parametrize(("status", "released"), [(429, True), (409, False), (0, False)])
@asynchronous
async def test_the_lease_is_handed_over_only_if_no_binding_may_yet_land(cluster, status, released):
    term, stop, replies = Term(), asyncio.Event(), [Reply(status)]
    async with leading(cluster, term, stop) as (_, client, run):
        send = client.send

        async def spoil(request, **options):
            spoilt = replies and request.path.endswith("/binding")
            return replies.pop() if spoilt else await send(request, **options)

        client.send = spoil
        cluster.create(pod("p"))
        await until(cluster.bound)
        stop.set()
        await run
    assert term.released == released


@pytest.mark.parametrize("part", ["receive", "step"])
@asynchronous
async def test_an_exception_that_escapes_the_core_stops_the_process(cluster, part):
    async def fail():
        async with leading(cluster, Term(), asyncio.Event()) as (shell, _, run):
            setattr(shell.core, part, lambda *_: 1 / 0)
            cluster.create(pod("p"))
            await run

    with pytest.raises(ZeroDivisionError):
        await fail()
    assert cluster.bound() == {}
