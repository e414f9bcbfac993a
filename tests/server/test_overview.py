"""What the dashboard is told."""

import asyncio
import json

import msgspec
import pytest

from gangline.scheduler.core import Core
from gangline.scheduler.overview.slices import finish
from gangline.server.dashboard import views
from gangline.server.dashboard.answers import Answers
from gangline.server.dashboard.overview import overview
from gangline.server.dashboard.waiting import waiting
from tests.engine.placement.test_pools import cluster, team
from tests.support import cards, dra
from tests.support.build import GPU, gang, hypernode, node, nodes, pod, queue
from tests.support.fed import Fed


def as_json(work):
    return json.loads(msgspec.json.encode(finish(work)))


def state_of(fed):
    return as_json(overview(fed.core, "scheduling", fed.now))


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
    detail = as_json(views.node_detail(fed.core.engine, "n", fed.now))["cards"]
    assert [sum(part for _, _, part in holders) for _, _, holders in detail] == used


def test_racks_queues_and_waiting_jobs():
    racks = hypernode("r0", 1, nodes=["n0"]), hypernode("spine", 2, children=["r0"])
    queues = queue("org", capability={GPU: 12}), queue("q", parent="org")
    jobs = [gang(name, 1, gpus=8, spec={"queue": "q"}) for name in "abc"]
    state = state_of(Fed(Core, nodes(2), node("cpu", gpus=0), racks, queues, jobs).run())
    assert [(rack, [n[0] for n in members]) for rack, members in state["racks"]] == [
        ("r0", ["n0"]),
        ("", ["n1"]),
    ]
    assert [(q["name"], q["depth"], q["waiting"], q["amounts"]) for q in state["queues"]] == [
        ("root", 0, 2, [[GPU, 8, 16, None, 16]]),
        ("org", 1, 2, [[GPU, 8, 12, None, 12]]),
        ("q", 2, 2, [[GPU, 8, 12, None, None]]),
    ]
    assert [(job["job"], job["place"], job["reason"]) for job in state["waiting"]["jobs"]] == [
        ("default/b", 1, "QueueQuota"),
        ("default/c", 2, "QueueQuota"),
    ]
    assert state["decisions"] == [], "the API server has yet to accept the Binding"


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
    found = finish(waiting(Fed(Core, nodes(1), sweep, pod("z", gpus=9)).run().core, find))
    shown = [(job["job"].partition("/")[2], job["place"], job["alike"]) for job in found["jobs"]]
    assert (shown, found["total"]) == (rows, total)


@pytest.mark.parametrize(
    "view",
    [
        lambda core: overview(core, "scheduling", 0),
        lambda core: views.job_detail(core, "default", "p5"),
        lambda core: views.jobs(core.engine, "q1", ""),
        lambda core: views.node_detail(core.engine, "n15", 0),
        lambda core: views.nodes(core.engine, 0, None, None),
        lambda core: views.search(core.engine, "1", 0),
    ],
)
def test_the_ledger_may_change_whenever_the_scheduler_gets_a_turn(view):
    jobs = [pod(f"p{i}", gpus=8, queue=f"q{i % 3}", on=f"n{i}" * (i < 20)) for i in range(60)]
    fed = Fed(Core, nodes(20), [queue(f"q{i}") for i in range(3)], jobs).run()
    engine, turn = fed.core.engine, 0
    for turn, _ in enumerate(view(fed.core)):
        for uid in (f"p{turn}", f"p{59 - turn}") if turn % 2 else ():
            engine.remove_pod(uid)
        if gone := engine.ledger.nodes.at[19 - turn % 20]:
            engine.remove(type(gone), gone.key)
        if turn < 60:
            fed.put(queue(f"new{turn}", parent="q0"))
    assert turn > 3


@pytest.mark.parametrize(
    ("text", "found"),
    [("train", ["train", "a-train"]), ("Team", ["a-train"]), ("default/", ["train"]), ("z", [])],
)
def test_a_search_leads_with_the_exact_name_and_knows_namespaces(text, found):
    jobs = pod("train", on="n0"), pod("a-train", gpus=9, namespace="team")
    engine = Fed(Core, nodes(1), jobs).run().core.engine
    assert [row.name for row in finish(views.search(engine, text, 0))["jobs"].jobs] == found


def test_viewers_share_one_answer_and_a_dear_one_is_kept_for_longer():
    made = []

    async def make(pace):
        made.append(pace)
        pace.worked = 0.5 * (len(made) > 1)
        await asyncio.sleep(0)
        return len(made)

    async def ask():
        answers = Answers()
        rounds = [
            await asyncio.gather(*(answers.get("key", make, fresh_seconds=0) for _ in range(5)))
            for _ in range(3)
        ]
        return [{answer.body for answer in each} for each in rounds]

    assert asyncio.run(ask()) == [{b"1"}, {b"2"}, {b"2"}]


def test_a_queue_shows_its_use_and_cap_in_each_pool_with_a_quota():
    work = team("a", h100={"capability": 16}), pod("p", gpus=8, queue="a", on="h100-0")
    state = state_of(Fed(Core, cluster(a100=1, h100=2), work).run())
    [amounts] = (row["amounts"] for row in state["queues"] if row["name"] == "a")
    assert [f"{GPU}@h100", 8, 8, None, 16] in amounts
