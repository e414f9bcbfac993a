"""With `hardLimit`, a queue does not borrow the share that another queue wants."""

import pytest

from gangline.formats import config
from gangline.model.policy import Policy
from tests.offline.explain.test_answer import explain
from tests.support.build import gang, nodes, pod, queue
from tests.support.scene import Scene

HARD = Policy(hard_shares=True, reservations=0, reclaim=False)
QUEUES = [queue("a"), queue("b")]
SMALL = [pod(f"a-{i}", gpus=8, queue="a") for i in range(4)]
LARGE = gang("b", 4, gpus=8, spec={"queue": "b"})


@pytest.mark.parametrize(("arguments", "hard"), [("{}", False), ("{hardLimit: true}", True)])
def test_it_is_off_unless_asked_for(arguments, hard):
    text = (
        f"actions: allocate\ntiers: [{{plugins: [{{name: proportion, arguments: {arguments}}}]}}]"
    )
    assert config.read(text.encode(), "conf")[0].hard_shares is hard


def test_a_share_is_lent_only_once_nobody_else_wants_it():
    soft = Policy(reservations=0, reclaim=False)
    assert Scene(nodes(4), QUEUES, SMALL, LARGE, policy=soft).run().running == {"a": 4}
    scene = Scene(nodes(4), QUEUES, SMALL, LARGE, policy=HARD).run()
    assert scene.running == {"a": 2}
    assert "left of its fair share, which is a hard limit" in scene.why("a-3")
    assert scene.delete(LARGE).run(2).running == {"a": 4}


def test_a_job_that_can_never_fit_limits_nobody():
    unfit = pod("b", gpus=32, queue="b")
    assert Scene(nodes(4), QUEUES, SMALL, unfit, policy=HARD).run().run(2).running == {"a": 4}


def test_explain_names_the_limit():
    answer = explain("a-3", nodes(4), QUEUES, SMALL, LARGE, policy=HARD)
    assert (answer.reason, "hard limit" in answer.message) == ("QueueQuota", True)


def test_reclaim_and_preemption_stop_at_the_share():
    held = [pod(f"a-{i}", gpus=8, queue="a", on=f"n{i}") for i in range(4)]
    others = [pod(f"b-{i}", gpus=8, queue="b") for i in range(4)]
    scene = Scene(nodes(4), QUEUES, held, others, policy=Policy(hard_shares=True)).run()
    scene.reap()
    assert scene.run(2).running == {"a": 2, "b": 2}
    scene.apply(pod("urgent", gpus=8, queue="b", priority=9)).run(2).reap()
    assert scene.run(2).running == {"a": 2, "b": 1, "urgent": 1}
    assert not scene.run(3600).reap()
