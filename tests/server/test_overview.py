"""What the dashboard is told."""

import asyncio
import json

import pytest

from gangline.scheduler.core import Core
from gangline.server.dashboard.overview import node_detail, overview
from gangline.server.dashboard.waiting import waiting
from gangline.server.pace import Pace
from tests.engine.placement.test_pools import cluster, team
from tests.support import cards, dra
from tests.support.build import GPU, gang, hypernode, node, nodes, pod, queue
from tests.support.fed import Fed


def state_of(fed, pace=None):
    return json.loads(asyncio.run(overview(fed.core, True, pace or Pace())))


def holder(*devices, **result):
    claim = dra.allocated(dra.claim("c"), "n", *devices, pods=[("p", "p")], **result)
    return [node("n", gpus=0), dra.device_class(), claim, pod("p", on="n", **dra.using("c"))]


HALVES = [dra.device(name, uses={"card": {"memory": 20}}) for name in ("left", "right")]
SHAREABLE = [dra.device("gpu-0", capacity={"memory": 40}, allowMultipleAllocations=True)]


@pytest.mark.parametrize(
    ("manifests", "used"),
    [
        pytest.param([node("n", gpus=3), pod("p", gpus=2, on="n")], [1000, 1000, 0], id="whole"),
        pytest.param(
            [cards.node("n", 2), cards.pod("p", memory=4096, on="n", holds="n-1,NVIDIA,4096,0:;")],
            [0, 250],
            id="a share",
        ),
        pytest.param([dra.device_slice("n", 2), holder("gpu-1")], [0, 1000], id="a claim"),
        pytest.param(
            [
                dra.device_slice("n", HALVES, of=2),
                dra.device_slice("n", [], name="counters", of=2, counters={"card": {"memory": 40}}),
                holder("left"),
            ],
            [500],
            id="a partition",
        ),
        pytest.param(
            [
                dra.device_slice("n", SHAREABLE),
                holder("gpu-0", shareID="s", consumedCapacity={"memory": "10"}),
            ],
            [250],
            id="a claim on part of a device",
        ),
    ],
)
def test_cards_are_shown_however_they_are_advertised(manifests, used):
    fed = Fed(Core, manifests)
    state = state_of(fed)
    ((_, [(_, _, cells)]),) = state["racks"]
    assert cells[::2] == used
    assert state["jobs"] == [["default/p", "default"]]
    detail = node_detail(fed.core.engine, "n")["cards"]
    assert [sum(part for _, _, part in holders) for _, _, holders in detail] == used


def test_racks_queues_waiting_jobs_and_decisions():
    racks = hypernode("r0", 1, nodes=["n0"]), hypernode("spine", 2, children=["r0"])
    queues = queue("org", capability={GPU: 12}), queue("q", parent="org")
    jobs = [gang(name, 1, gpus=8, spec={"queue": "q"}) for name in "abc"]
    state = state_of(Fed(Core, nodes(2), node("cpu", gpus=0), racks, queues, jobs).run())
    assert [(rack, [n[0] for n in members]) for rack, members in state["racks"]] == [
        ("r0", ["n0"]),
        ("", ["n1"]),
    ]
    assert [(q["name"], q["depth"], q["waiting"], q["amounts"]) for q in state["queues"]] == [
        ("root", 0, 0, [[GPU, 8, 16, None, 16]]),
        ("org", 1, 0, [[GPU, 8, 12, None, 12]]),
        ("q", 2, 2, [[GPU, 8, 12, None, None]]),
    ]
    assert [(job["job"], job["place"], job["reason"]) for job in state["waiting"]["jobs"]] == [
        ("default/b", 1, "QueueQuota"),
        ("default/c", 2, "QueueQuota"),
    ]
    assert [(each["job"], each["pods"]) for each in state["decisions"]] == [("default/a", 1)]


@pytest.mark.parametrize(
    ("find", "rows", "total"),
    [
        ("", [("p000", 1, 0), ("p001", 2, 0), ("p002", 3, 597), ("z", 601, 0)], 601),
        ("p599", [("p599", 600, 0)], 1),
        ("nobody", [], 0),
    ],
)
def test_a_sweep_hides_no_other_waiting_job_and_any_can_be_found(find, rows, total):
    sweep = [pod(f"p{i:03}", gpus=16) for i in range(600)]
    engine = Fed(Core, nodes(1), sweep, pod("z", gpus=9)).run().core.engine
    found = asyncio.run(waiting(engine, Pace(), find))
    shown = [(job["job"].partition("/")[2], job["place"], job["alike"]) for job in found.jobs]
    assert (shown, found.total) == (rows, total)


def test_the_ledger_may_change_whenever_the_scheduler_gets_a_turn():
    jobs = [pod(f"p{i}", gpus=8, queue=f"q{i % 3}", on=f"n{i}" * (i < 20)) for i in range(60)]
    fed = Fed(Core, nodes(20), [queue(f"q{i}") for i in range(3)], jobs).run()
    engine, turns = fed.core.engine, []

    class Meddling(Pace):
        async def rest(self):
            turns.append(turn := len(turns))
            for uid in (f"p{turn}", f"p{59 - turn}") if turn % 2 else ():
                engine.remove_pod(uid)
            if gone := engine.ledger.nodes.at[19 - turn % 20]:
                engine.remove(type(gone), gone.key)
            fed.put(queue(f"new{turn}", parent="q0"))

    assert state_of(fed, Meddling())["mode"] == "scheduling"
    assert len(turns) > 20


def test_a_queue_shows_its_use_and_cap_in_each_pool_with_a_quota():
    work = team("a", h100={"capability": 16}), pod("p", gpus=8, queue="a", on="h100-0")
    state = state_of(Fed(Core, cluster(a100=1, h100=2), work).run())
    [amounts] = (row["amounts"] for row in state["queues"] if row["name"] == "a")
    assert [f"{GPU}@h100", 8, 8, None, 16] in amounts
