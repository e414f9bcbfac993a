"""Past use decides who gets room. It never decides that somebody is evicted."""

import pytest

from gangline.model.policy import Policy
from tests.support.build import GPU, gang, nodes, pod, queue
from tests.support.past_use import DAY, WEEK, record
from tests.support.scene import ALL_IN_SLICES, Scene, evicted, nodes_of, plan

OFF = Policy(half_life_seconds=0)
both_ways = pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "on the copy"])


def pods(name, count, gpus=1, **options):
    return [pod(f"{name}-{i}", gpus=gpus, **options) for i in range(count)]


def one_each(*names, **options):
    return [pod(name, gpus=8, queue=name, **options) for name in names]


@pytest.mark.parametrize(
    ("objects", "winner"),
    [
        pytest.param([queue("a"), queue("b")], "a", id="with no past, the name"),
        pytest.param([queue("a"), queue("b"), record(a=5, b=4)], "b", id="who has used less"),
        pytest.param(
            [queue("a", weight=2), queue("b"), record(a=5, b=4)], "a", id="for its weight"
        ),
        pytest.param(
            [queue("a", deserved={GPU: 8}), queue("b"), record(a=50)], "a", id="deserved first"
        ),
        pytest.param(
            [queue("a", deserved={GPU: 4}), queue("b"), record(a=50)], "b", id="if the job fits it"
        ),
        pytest.param(
            [queue("a", priority=1), queue("b"), record(a=50)], "a", id="a queue's priority first"
        ),
        pytest.param(
            [
                [queue("x"), queue("y"), queue("a", parent="x"), queue("b", parent="y")],
                record(x=9, y=5, a=0, b=5),
            ],
            "b",
            id="parents before their children",
        ),
    ],
)
def test_free_room_goes_to(objects, winner):
    assert list(nodes_of(plan(nodes(1), objects, one_each("a", "b")))) == [winner]


def test_with_no_half_life_the_record_is_ignored():
    site = nodes(1), queue("a"), queue("b"), record(a=5), one_each("a", "b")
    assert list(nodes_of(plan(*site, policy=OFF))) == ["a"]


def test_room_that_frees_at_once_is_divided_and_does_not_all_go_to_who_is_just_behind():
    waiting = pods("a", 32, queue="a"), pods("b", 32, queue="b")
    scene = Scene(nodes(4), queue("a"), queue("b"), record(a=16.1, b=15.9), waiting).run()
    assert 16 < scene.running["b"] < 24


@pytest.mark.parametrize(
    ("fields", "priority", "winner"),
    [({}, 0, "light"), ({}, 1, "heavy"), ({"dequeueStrategy": "fifo"}, 0, "heavy")],
    ids=["by use", "priority wins", "fifo wins"],
)
def test_namespaces_of_one_queue_go(fields, priority, winner):
    scene = Scene(nodes(1), queue("q", **fields), record(q={"heavy": 6, "light": 2}))
    scene.apply(pod("old", gpus=8, queue="q", on="n0", priority=1, namespace="old")).run()
    scene.apply(pod("heavy", gpus=8, queue="q", namespace="heavy", priority=priority)).run(10)
    scene.apply(pod("light", gpus=8, queue="q", namespace="light")).run(10).run(3600)
    assert list(scene.delete_pods("old").run().bound) == [winner]


def test_parked_jobs_change_places_as_their_namespaces_use_the_queue():
    waiting = [pods(name, 6, gpus=8, namespace=name) for name in "ab"]
    scene, order = Scene(nodes(1), waiting).run(), ""
    for _ in range(6):
        (name,) = scene.run(DAY).bound
        order += name[0]
        scene.delete_pods(name).run()
    assert order == "ababab"


def hog_and_quiet(limits=None, policy=None, **options):
    """A gang above its queue's share has waited while the hog's four jobs ended."""
    scene = Scene(nodes(4), queue("hog"), queue("quiet"), limits=limits, policy=policy)
    scene.apply(pods("hog", 12, gpus=8, queue="hog")).run().run(3 * DAY)
    scene.apply(gang("big", 3, gpus=8, spec={"queue": "quiet"}, **options)).run().run(600)
    for name in list(scene.bound):
        scene.delete_pods(name).run(600)
    return scene.run(600)


@both_ways
def test_a_gang_above_its_share_gets_its_turn_and_keeps_it_when_its_queue_is_ahead(limits):
    scene = hog_and_quiet(limits)
    assert scene.running == {"big": 3, "hog": 1}
    for _ in range(6):
        scene.run(DAY).run(60)
    past = scene.engine.past_use
    assert past.mean("quiet") > past.mean("hog")
    assert not scene.victims
    assert scene.run(DAY).run(3600).run(60).victims == ["big-0", "big-1", "big-2"]


def test_without_past_use_that_gang_waits():
    assert hog_and_quiet(policy=OFF).running == {"hog": 4}


@both_ways
@pytest.mark.parametrize(
    "fields", [{"deserved": {GPU: 16}}, {"weight": 4}], ids=["stated quota", "a newcomer"]
)
def test_a_turn_does_not_hold_against(fields, limits):
    scene = hog_and_quiet(limits).run(2 * DAY)
    scene.apply(queue("new", **fields), gang("new", 2, gpus=8, spec={"queue": "new"}))
    assert "big-0" in scene.run().run(60).victims


def test_a_new_leader_keeps_the_turn():
    old = hog_and_quiet()
    new = Scene(nodes(4), queue("hog"), queue("quiet"), record(old.now, hog=16, quiet=16))
    new.apply(gang("big", 3, spec={"queue": "quiet"})[0]).now = old.now
    for info in old.ledger.pods.values():
        new.engine.put_pod(info.pod)
    assert not new.run().run(60).victims


def test_pods_that_start_on_a_turn_do_not_expose_their_queues_older_ones():
    scene = Scene(nodes(1), queue("a"), queue("b"), record(a=5, b=3.5))
    scene.apply(pods("a", 4, queue="a", on="n0"), pods("b", 4, queue="b", on="n0")).run()
    scene.apply(pods("a2", 4, queue="a"), pods("b2", 4, queue="b")).run()
    for i in range(2):
        scene.delete_pods(f"a-{i}").run(600).run(600)
    assert (scene.running, scene.victims) == ({"a": 2, "b": 4, "b2": 2}, [])


@pytest.mark.parametrize(
    ("fields", "past", "evictions"),
    [
        pytest.param({}, {"a": 8, "b": 8}, 1, id="by weight, between equals"),
        pytest.param({}, {"a": 14, "b": 2}, 0, id="but not from a queue that has used far less"),
        pytest.param({"deserved": {GPU: 8}}, {"a": 14, "b": 0}, 1, id="a stated quota always"),
    ],
)
def test_a_queue_reclaims(fields, past, evictions):
    running = [pod(f"b-{i}", gpus=8, queue="b", on=f"n{i}") for i in range(2)]
    result = plan(
        nodes(2), queue("a", **fields), queue("b"), record(**past), running, one_each("a")
    )
    assert len(evicted(result)) == evictions


def draining():
    """Each queue holds half. One is just far enough behind for its second gang to go first."""
    site = nodes(4), queue("a", weight=3), queue("b"), record(a=18, b=6.5)
    scene = Scene(site, gang("first", 2, gpus=8, spec={"queue": "a"})).run()
    scene.apply(pods("small", 16, queue="b")).run()
    scene.apply(pods("later", 16, queue="b"), gang("second", 2, gpus=8, spec={"queue": "a"}))
    return scene.run().run(600).run(600)


def test_a_job_that_is_kept_out_of_reserved_room_does_not_evict_instead():
    scene = draining()
    for i in range(12):
        scene.delete_pods(f"small-{i}").run(600).run(60)
    assert (scene.running, scene.victims) == ({"first": 2, "small": 4}, [])


def test_a_gang_clears_the_nodes_of_the_queue_that_is_ahead_and_is_not_overtaken_meanwhile():
    scene = draining()
    for i in range(16):
        scene.delete_pods(f"small-{i}").run(7200).run(60)
    assert (scene.running, scene.victims) == ({"first": 2, "second": 2}, [])


def reserved_nodes(scene):
    held = (info for infos in scene.ledger.nominations.values() for info in infos)
    return {f"n{info.booking.row}" for info in held if info.job.queue == "a"}


def test_a_gang_stays_on_the_nodes_that_it_is_clearing_when_others_have_fewer_pods():
    site = nodes(3), queue("a"), queue("b"), record(a=1, b=20)
    running = [pods(f"n{i}", 8, queue="b", on=f"n{i}") for i in range(3)]
    scene = Scene(site, running, pods("later", 16, queue="b"), policy=Policy(reclaim=False)).run()
    scene.apply(gang("big", 2, gpus=8, spec={"queue": "a"})).run().run(3600).run(600)
    first, second = sorted(reserved_nodes(scene))
    (other,) = {"n0", "n1", "n2"} - {first, second}
    scene.delete_pods(f"{first}-0").run(600)
    scene.delete_pods(*(f"{other}-{i}" for i in range(3))).run(600).run(600)
    assert (reserved_nodes(scene), scene.running["later"]) == ({first, second}, 3)


def test_a_parents_lead_ends_when_its_gang_starts_although_it_took_a_siblings_room():
    tree = queue("top"), queue("a", parent="top"), queue("b", parent="top"), queue("c")
    scene = Scene(nodes(2), tree, record(top=6, a=1, b=5, c=9), policy=Policy(reclaim=False))
    scene.apply(pods("b", 12, queue="b"), pods("c", 4, queue="c")).run()
    scene.apply(gang("big", 2, gpus=8, spec={"queue": "a"}), pods("b2", 1, gpus=8, queue="b"))
    scene.apply(pods("c2", 1, gpus=8, queue="c")).run().run(3600).run(600)
    assert scene.delete_pods(*scene.bound).run(60).running == {"big": 2}
    past = scene.run(3600).engine.past_use
    assert [past.expected(name) for name in ("top", "c")] == [
        past.projected(name) for name in ("top", "c")
    ]


@pytest.mark.parametrize(
    ("policy", "hours", "starts"),
    [(None, 4, True), (None, 7, False), (OFF, 7, True)],
    ids=["in half the time left", "not in more", "unless past use is off"],
)
def test_a_queue_that_is_ahead_backfills(policy, hours, starts):
    def stating(hours):
        return {"gangline.io/run-time": f"{hours}h"}

    site = nodes(2), queue("a", weight=9), queue("b"), record(a=1, b=9)
    scene = Scene(site, pod("old", gpus=8, queue="a", annotations=stating(11)), policy=policy).run()
    scene.apply(gang("big", 2, gpus=8, spec={"queue": "a"})).run().run(3600)
    scene.apply(pod("short", gpus=8, queue="b", annotations=stating(hours))).run().run(60)
    assert ("short" in scene.bound, scene.victims) == (starts, [])
    scene.apply(pod("shorter", gpus=8, queue="b", annotations=stating(1))).run().run(60)
    assert ("shorter" in scene.bound) != starts


def test_a_turn_lasts_for_the_run_time_that_the_job_states():
    scene = hog_and_quiet(annotations={"gangline.io/run-time": "240h"})
    assert not scene.run(9 * DAY).run(3600).run(60).victims


def test_having_used_less_is_no_ground_for_an_eviction():
    running = [pod(f"{name}-old", gpus=8, queue=name, on=f"n{i}") for i, name in enumerate("ab")]
    scene = Scene(nodes(2), queue("a"), queue("b"), record(b=99), running, one_each("a")).run()
    assert not scene.run(DAY).run(WEEK).victims


def test_idle_reserved_room_passes_to_a_queue_that_falls_behind_while_nothing_happens():
    site = nodes(2), queue("a"), queue("b"), record(a=1, b=9), pod("old", gpus=8, queue="a")
    scene = Scene(site, policy=Policy(reclaim=False)).run()
    scene.apply(gang("big", 2, gpus=8, spec={"queue": "a"})).run().run(DAY)
    assert "b" not in scene.apply(one_each("b")).run().run(600).bound
    while "b" not in scene.bound:
        assert scene.engine.next_alarm() < scene.now + WEEK
        scene.run(max(scene.engine.next_alarm() - scene.now, 12 * 3600))
    past = scene.engine.past_use
    assert abs(past.mean("a") - past.mean("b")) < 1.5


def test_idle_queues_add_no_work_to_a_decision():
    def work(idle):
        names = [f"idle{i}" for i in range(idle)]
        site = nodes(2), [queue(name) for name in ("a", "b", *names)]
        scene = Scene(site, record(a=1, **dict.fromkeys(names, 1))).run()
        before = scene.engine.work
        scene.apply(pods("a", 12, queue="a"), pods("b", 12, queue="b")).run(600)
        return scene.engine.work - before

    assert work(300) == work(0)
