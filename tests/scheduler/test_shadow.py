"""What shadow mode finds, and that it keeps and sends nothing."""

import pytest

from gangline.engine.ledger.records import State
from gangline.scheduler.shadow import GRACE_SECONDS, Shadow
from tests.support import cards
from tests.support.build import GPU, coscheduled, gang, group, nodes, pod, queue
from tests.support.fed import Fed


def findings(fed):
    return [(each.difference, each.job, each.gpus) for each in fed.core.findings]


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        pytest.param(gang("a", 2, gpus=8), [("would_start", "default/a", 16)], id="a gang fits"),
        pytest.param(
            [gang("a", 2, gpus=8), gang("b", 2, gpus=8)],
            [("would_start", "default/a", 16)],
            id="the same room is not given twice",
        ),
        pytest.param(gang("a", 3, gpus=8), [], id="a gang that is too large"),
        pytest.param(gang("a", 2, gpus=8, on=["n0", "n1"]), [], id="a gang that runs"),
        pytest.param(
            gang("a", 3, gpus=8, on=["n0", "n1"]), [("partial", "default/a", 16)], id="half a gang"
        ),
        pytest.param(
            [gang("low", 2, gpus=8, on=["n0", "n1"]), pod("vip", gpus=4, priority=9)],
            [("would_preempt", "default/vip", 4)],
            id="a job outranks those that run",
        ),
        pytest.param(
            [pod("busy", gpus=8, on="n0"), gang("a", 2, gpus=8)], [], id="room would be reserved"
        ),
        pytest.param(
            group("a", 2, minResources={GPU: 16}),
            [("would_admit", "default/a", 16)],
            id="a group waits for admission",
        ),
        pytest.param(group("a", 2) | {"status": {"phase": "Inqueue"}}, [], id="it is admitted"),
        pytest.param(coscheduled("a", 0, 2), [], id="coscheduling has no admission"),
        pytest.param([queue("q", weight=-1)], [], id="a malformed object gets no Event"),
    ],
)
def test_findings(jobs, expected):
    fed = Fed(Shadow, nodes(2), jobs).run()
    assert findings(fed) == []
    for _ in range(2):
        assert findings(fed.run(after=600)) == expected
        infos = fed.core.ledger.pods.values()
        assert [e.booking and e.booking.state for e in infos] == [
            State.BOUND if e.pod.node else None for e in infos
        ]
    assert fed.core.tasks.take() is None
    assert sum(event == "shadow" for event, _ in fed.log) == len(expected)


def test_what_the_other_scheduler_does_in_time_is_no_finding():
    fed = Fed(Shadow, nodes(2), gang("a", 2, gpus=8)).run()
    fed.put(gang("a", 2, gpus=8, on=["n1"])).run(after=GRACE_SECONDS / 2)
    fed.put(gang("a", 2, gpus=8, on=["n1", "n0"])).run(after=GRACE_SECONDS)
    assert fed.log == []


def test_only_the_other_schedulers_admissions_hold_quota():
    first, second = (group(name, 1, queue="q", minResources={GPU: 8}) for name in "ab")
    fed = Fed(Shadow, nodes(2), queue("q", capability={GPU: 8}), first, second).run()
    assert findings(fed.run(after=GRACE_SECONDS)) == [("would_admit", "default/a", 8)]
    fed.put(second | {"status": {"phase": "Inqueue"}})
    assert findings(fed.run(after=5).run(after=5)) == []


def test_the_other_scheduler_is_not_warned_of():
    fed = Fed(Shadow, cards.node("s")).run()
    fed.core.tasks.advance(fed.now)
    assert fed.core.tasks.take() is None
    fed.run(after=5).put(cards.pod("p", memory=100, on="s", holds="s-0,NVIDIA,100,0:;")).run()
    assert fed.log == []


def test_gpus_on_nodes_without_cpu_are_stranded():
    shared = cards.node("s", 2, cpu=4), cards.pod("half", memory=8192, cpu=4, on="s")
    fed = Fed(
        Shadow, nodes(2), pod("hog", cpu=60, on="n0"), pod("a", gpus=2, cpu=4, on="n0"), shared
    )
    assert fed.run().core.stranded == 6 + 1.5


def test_the_summary_adds_up_what_was_found_and_keeps_it():
    starved = pod("hungry", gpus=1, cpu=64, on="n1")
    fed = Fed(Shadow, nodes(2), starved, pod("a", gpus=8, cpu=1)).run().run(1800).run(1800)
    fed.put(pod("a", gpus=8, cpu=1, on="n0")).run(3600)
    lines = str(fed.core.summary).splitlines()
    assert lines[0].startswith("In 2h ")
    rows = {line.split()[0]: line.split()[1:4] for line in lines[3:]}
    assert rows["would_start"] == ["1", "8.00", "1h"]
    assert rows["partial"] == ["0", "0.00", "-"]
    assert rows["stranded"] == ["-", "14.00", "-"]
