import pytest

from gangline.formats import keys, terms
from gangline.model.policy import Policy
from gangline.model.runs import RunRules
from tests.support.build import GPU, budget, gang, nodes, pod, queue
from tests.support.scene import ALL_IN_SLICES, PASSED, START, Scene, plan

YES, NO = {keys.OPPORTUNISTIC: "true"}, {keys.OPPORTUNISTIC: "false"}
NO_PAST = Policy(
    half_life_seconds=0
)  # or a queue that has used less would take the room as its turn


def reserved(*more, holder=None, **options):
    """A gang holds two nodes. One is idle, and nobody knows when the other frees."""
    big = gang("big", 2, gpus=8, **(holder or {}))
    return Scene(nodes(2), more, pod("old", gpus=8, on="n0"), big, **options).run().run(PASSED)


def guest(annotations=YES, gpus=4, **options):
    return pod("guest", gpus=gpus, annotations=annotations, labels={"app": "x"}, **options)


@pytest.mark.parametrize(
    ("newcomer", "more", "policy", "gets_in"),
    [
        pytest.param(guest({}), [], None, False, id="nobody opts in"),
        pytest.param(guest(), [], None, True, id="the job does"),
        pytest.param(
            guest({}), [queue("default", annotations=YES)], None, True, id="its queue does"
        ),
        pytest.param(guest({}), [], Policy(rules=RunRules(opportunistic=True)), True, id="all do"),
        pytest.param(guest(NO), [queue("default", annotations=YES)], None, False, id="it opts out"),
        pytest.param(guest(priority=-1), [], None, True, id="a lower priority"),
        pytest.param(
            guest(YES | {"volcano.sh/preemptable": "false"}), [], None, False, id="a veto"
        ),
        pytest.param(
            guest(YES | {"volcano.sh/cooldown-time": "1m"}), [], None, False, id="cooldown"
        ),
        pytest.param(
            guest(), [budget("b", {"app": "x"}, minAvailable=1)], None, False, id="budget"
        ),
        pytest.param(guest(), [], Policy(preempt=False, reclaim=False), False, id="no evictions"),
        pytest.param(guest(), [], Policy(evict_whole_gangs=False), False, id="none of whole jobs"),
        pytest.param(
            guest(queue="q"), [queue("q", deserved={GPU: 0})], NO_PAST, True, id="another queue"
        ),
        pytest.param(
            guest(queue="q"),
            [queue("q", deserved={GPU: 0}, reclaimable=False)],
            NO_PAST,
            False,
            id="one that is not reclaimable",
        ),
    ],
)
def test_who_may_run_in_reserved_room(newcomer, more, policy, gets_in):
    assert ("guest" in reserved(more, policy=policy).apply(newcomer).run().bound) == gets_in


def test_a_holder_that_may_not_evict_lends_nothing():
    assert "guest" not in reserved(holder={"preemptionPolicy": "Never"}).apply(guest()).run().bound


def test_it_does_not_wait_with_its_like_that_has_not_opted_in():
    scene = reserved().apply(pod("early", gpus=4, labels={"app": "x"})).run().run(1)
    assert scene.apply(guest()).run().running == {"old": 1, "guest": 1}


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in the background"])
def test_it_is_evicted_only_when_the_holder_can_start(limits):
    scene = reserved(limits=limits).apply(guest()).run()
    scene.update(scene.info("guest"), evictable=False, backfilled_until=0)
    assert scene.run(86400).run(60).victims == []
    assert scene.delete_pods("old").run(2).reap() == ["guest"]
    assert scene.run(1).running == {"big": 2}


def test_it_stays_if_the_holder_finds_other_room():
    scene = reserved().apply(guest()).run().apply(nodes(3)).delete_pods("old").run(2)
    assert (scene.victims, scene.running) == ([], {"guest": 1, "big": 2})


def test_a_job_that_came_later_does_not_evict_it():
    scene = reserved().apply(guest()).run().delete(gang("big", 2)).delete_pods("old").run(10)
    assert scene.apply(gang("later", 2, gpus=8)).run().run(PASSED).run(60).victims == []


def test_a_new_leader_evicts_it_and_says_why():
    record = terms.annotations(reserved().apply(guest()).run().info("guest").pod.terms)
    big = gang("big", 2, gpus=8)
    for manifest in big:
        manifest["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    (eviction,) = plan(nodes(2), guest(record, on="n1"), big, now=START + 2 * PASSED).evictions
    assert (eviction.pod, eviction.beneficiary) == ("default/guest", "default/big")
    assert "opportunistically" in eviction.why
