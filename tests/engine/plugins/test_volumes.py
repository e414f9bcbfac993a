"""Pods go only where they can have their volumes."""

import pytest

from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.plugins.volumes.plugin import VolumesPlugin
from gangline.engine.work import Cycle
from tests.support.build import gang, group, node, nodes, pod, priority_class
from tests.support.scene import Scene, evicted, nodes_of, plan, reasons_of
from tests.support.storage import (
    DRIVER,
    HOST,
    SELECTED_NODE,
    ZONE,
    attachment,
    bound,
    capacity,
    claim,
    csi_node,
    ephemeral,
    members,
    metered_driver,
    mounting,
    storage_class,
    user,
    volume,
)

NODES = [node(f"n{i}", labels={ZONE: zone}) for i, zone in enumerate("aabb")]
LOCAL, FAST = storage_class("local"), storage_class("fast", driver=DRIVER)
METERED = [FAST, metered_driver()]
LIMIT_1 = [csi_node(f"n{i}", 1) for i in range(4)]
DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
RWX, RWOP = {"mode": "ReadWriteMany"}, {"mode": "ReadWriteOncePod"}


def with_meta(manifest, **fields):
    return manifest | {"metadata": manifest["metadata"] | fields}


def fitting(objects, volumes):
    pinned = ({HOST: f"n{i}"} for i in range(4))
    scenes = (Scene(NODES, objects, pod("p", volumes=volumes, nodeSelector=s)) for s in pinned)
    return "".join(scene.run().bound.get("p", "")[1:] for scene in scenes)


ONE_CLAIM = {
    "a bound volume with no affinity is usable anywhere": (bound("c"), "0123"),
    "a bound volume keeps to its node affinity": (bound("c", on="n2"), "2"),
    "a bound volume keeps to its zone label": (bound("c", labels={ZONE: "b"}), "23"),
    "a zone label can list several zones": (bound("c", labels={ZONE: "a__b"}), "0123"),
    "an old zone label matches the new one on nodes": (
        bound("c", labels={"failure-domain.beta.kubernetes.io/zone": "a"}),
        "01",
    ),
    "a free volume must be large enough and of the right kind": (
        [
            [LOCAL, claim("c", "local")],
            volume("small", "local", on="n0", size=9),
            volume("block", "local", on="n1", volumeMode="Block"),
            volume("read-only", "local", on="n1", mode="ReadOnlyMany"),
            volume("other-class", "other", on="n2"),
            volume("released", "local", on="n2", phase="Released"),
            with_meta(volume("deleted", "local", on="n2"), **DELETED),
            volume("good", "local", on="n3", size=11),
        ],
        "3",
    ),
    "a claim's selector picks among volumes": (
        [
            [LOCAL, claim("c", "local", selector={"matchLabels": {"disk": "nvme"}})],
            [volume("a", "local", on="n0"), volume("b", "local", on="n1", labels={"disk": "nvme"})],
        ],
        "1",
    ),
    "a volume that names the claim is its only choice": (
        [
            [LOCAL, claim("c", "local"), volume("a", "local", on="n0")],
            volume("b", "local", on="n1", claimRef={"namespace": "default", "name": "c"}),
        ],
        "1",
    ),
    "provisioning keeps to the allowed topologies, and a free volume need not": (
        [
            storage_class("fast", driver=DRIVER, zones=["b"]),
            [claim("c", "fast"), volume("a", "fast", on="n0")],
        ],
        "023",
    ),
    "a selected node is the only one": (
        [FAST, claim("c", "fast", annotations={SELECTED_NODE: "n1"})],
        "1",
    ),
    "reported capacity and the largest volume limit provisioning": (
        [
            [METERED, claim("c", "fast")],
            capacity("a", "fast", 9, {HOST: "n0"}),
            capacity("b", "fast", 10, {HOST: "n1"}),
            capacity("c", "fast", 99, {HOST: "n2"}, maximumVolumeSize="5Gi"),
        ],
        "1",
    ),
    "capacity counts only if the driver says so": (
        [FAST, claim("c", "fast"), capacity("a", "fast", 1, {})],
        "0123",
    ),
    "a full node takes no new attachment": (
        [LIMIT_1, bound("c"), bound("d"), user("other", "d", on="n0")],
        "123",
    ),
    "a volume that a full node has already takes no slot": (
        [LIMIT_1, bound("c"), user("other", "c", on="n0")],
        "0123",
    ),
    "a claim yet to be provisioned takes a slot": (
        [FAST, claim("c", "fast"), csi_node("n1", 0)],
        "023",
    ),
    "a volume that is still attached takes a slot": (
        [LIMIT_1, bound("c"), bound("d"), attachment("pv-d", "n3")],
        "012",
    ),
    "ReadWriteOncePod rules out every node": ([bound("c", **RWOP), user("o", "c", on="n0")], ""),
}


@pytest.mark.parametrize(("objects", "expected"), ONE_CLAIM.values(), ids=ONE_CLAIM)
def test_where_a_claim_can_be_had(objects, expected):
    assert fitting(objects, mounting("c")) == expected


def test_a_node_with_no_zone_label_takes_a_volume_of_any_zone():
    assert Scene(node("n"), bound("c", labels={ZONE: "b"}), user("p", "c")).run().bound


def test_two_claims_of_a_pod_need_two_volumes():
    claims = [LOCAL, claim("c", "local", size=5), claim("d", "local")]
    sizes = {"n0": [10], "n1": [5, 5], "n2": [10, 5], "n3": [10, 10]}
    volumes = [
        volume(f"{name}-{i}", "local", on=name, size=size)
        for name in sizes
        for i, size in enumerate(sizes[name])
    ]
    assert fitting([claims, volumes], mounting("c", "d")) == "23"


@pytest.mark.parametrize(
    ("kind", "disk", "readers_clash"),
    [
        ("gcePersistentDisk", {"pdName": "d"}, False),
        ("awsElasticBlockStore", {"volumeID": "d"}, True),
        ("iscsi", {"iqn": "d"}, False),
        ("rbd", {"monitors": ["m"], "image": "d"}, False),
    ],
)
def test_an_inline_disk_has_one_writer_on_a_node(kind, disk, readers_clash):
    writer, reader = ([{"name": "v", kind: disk | {"readOnly": flag}}] for flag in (False, True))
    others = [pod("w", on="n0", volumes=writer), pod("r", on="n1", volumes=reader)]
    assert fitting(others, writer) == "23"
    assert fitting(others, reader) == ("23" if readers_clash else "123")


NOT_READY = "VolumeClaimNotReady: volume claim default/c"
# What is there, why the pod waits, and the change that lets it start.
WAITS = {
    "missing": ([], f"{NOT_READY} does not exist", bound("c")),
    "lost": ([claim("c", phase="Lost", volumeName="v")], f"{NOT_READY} has lost", bound("c")),
    "terminating": (
        [bound("c")[0], with_meta(bound("c")[1], **DELETED)],
        f"{NOT_READY} is being deleted",
        bound("c"),
    ),
    "immediate": (
        [storage_class("now", waits=False), claim("c", "now")],
        f"{NOT_READY} is not bound yet (storage class now)",
        bound("c"),
    ),
    "no class": ([claim("c", "fast")], "its storage class fast does not exist", FAST),
    "no volume object": (bound("c")[1], "volume pv-c, which does not exist", bound("c")[0]),
    "out of reach": (
        bound("c", on="n9"),
        "VolumeOutOfReach: no node fits: 4 nodes not matching the node affinity of volume pv-c",
        node("n9"),
    ),
    "no free volume": (
        [LOCAL, claim("c", "local")],
        "NoVolumeAvailable: no node fits: 4 nodes with no free volume of class local for claim",
        volume("v", "local"),
    ),
    "no capacity": (
        [METERED, claim("c", "fast"), capacity("a", "fast", 1, {})],
        "default/c (10Gi), and without the capacity to provision one",
        capacity("a", "fast", 10, {}),
    ),
    "attach limit": (
        [bound("c"), [csi_node(f"n{i}", 0) for i in range(4)]],
        f"VolumeAttachLimit: no node fits: 4 nodes at the limit of volumes that {DRIVER} can",
        csi_node("n2", 1),
    ),
}


@pytest.mark.parametrize(("objects", "why", "cure"), WAITS.values(), ids=WAITS)
def test_a_pod_says_what_is_at_fault_and_wakes_only_for_a_cure(objects, why, cure):
    scene = Scene(NODES, objects, user("p", "c")).run()
    assert why in scene.why("p")
    before = scene.decisions
    scene.apply(bound("unrelated"), volume("spare", "other"), pod("new", on="n0")).run()
    assert scene.decisions == before
    assert "p" in scene.apply(cure).run().bound


def test_a_single_pod_claim_passes_on_although_its_node_has_no_use_for_the_next_pod():
    holder = user("old", "c", on="small")
    scene = Scene(node("small", gpus=0), node("big"), bound("c", **RWOP), holder)
    scene.apply(user("new", "c", gpus=8)).run()
    assert "VolumeInUse" in scene.why("new")
    assert "pod old uses claim default/c" in scene.why("new")
    assert scene.delete(holder).run().bound == {"new": "big"}


def test_a_slot_is_free_once_the_pod_and_the_attachment_have_gone():
    old = [user("old", "d", on="n0"), attachment("pv-d", "n0")]
    scene = Scene(node("n0"), csi_node("n0", 1), bound("c"), bound("d"), old, user("p", "c")).run()
    assert not scene.delete(old[0]).run().bound
    assert scene.delete(old[1]).run().bound == {"p": "n0"}


def test_an_ephemeral_volume_needs_the_claim_that_was_made_for_its_pod():
    scene = Scene(NODES, FAST, pod("p", volumes=[ephemeral("v", "fast")])).run()
    assert "default/p-v has not been made for it yet" in scene.why("p")
    assert "was not made for it" in scene.apply(claim("p-v", "fast")).run().why("p")
    owner = {"uid": scene.info("p").pod.uid, "controller": True}
    assert scene.apply(with_meta(claim("p-v", "fast"), ownerReferences=[owner])).run().bound


OWN = [claim(name, "fast") for name in "abc"]
GANGS = {
    "members follow their own volumes": (
        [bound("a", on="n3"), bound("b", on="n0"), bound("c", on="n2"), members("abc")],
        "302",
    ),
    "a member gives way to one that has no choice": (
        [bound("a", zone="a"), bound("b", on="n0"), members("ab", gpus=8)],
        "10",
    ),
    "no free volume goes to two members": (
        [storage_class("fast"), OWN, volume("v", "fast"), volume("w", "fast"), members("abc")],
        "",
    ),
    "capacity is counted across members": (
        [METERED, OWN, [capacity(n, "fast", 25, {HOST: n}) for n in ("n1", "n3")], members("abc")],
        "113",
    ),
    "a gang that passes the capacity does not start": (
        [METERED, OWN, capacity("all", "fast", 25, {}), members("abc")],
        "",
    ),
    "attachments are counted across members": ([FAST, OWN, LIMIT_1, members("abc")], "012"),
    "a shared claim takes one free volume": (
        [LOCAL, claim("a", "local"), volume("v", "local", on="n2"), members("aaa")],
        "222",
    ),
    "a shared claim takes capacity once": (
        [METERED, OWN, capacity("one", "fast", 10, {HOST: "n1"}), members("aaa")],
        "111",
    ),
    "a new volume for one node cannot serve two": ([FAST, OWN, members("aa", gpus=8)], ""),
    "a new volume for many nodes serves those in its driver's topology": (
        [
            [FAST, claim("a", "fast", **RWX), members("aa", gpus=8), pod("o", gpus=8, on="n1")],
            [csi_node(f"n{i}", topologyKeys=[ZONE]) for i in range(4)],
        ],
        "23",
    ),
    "members cannot share a ReadWriteOncePod claim": ([bound("a", **RWOP), members("aa")], ""),
}


@pytest.mark.parametrize(("objects", "expected"), GANGS.values(), ids=GANGS)
def test_volumes_among_the_members_of_a_gang(objects, expected):
    placed = Scene(NODES, objects).run().bound
    assert "".join(placed[name][1:] for name in sorted(placed) if name != "o") == expected


def test_the_smallest_volume_that_serves_is_chosen():
    volumes = [volume(f"v{size}", "local", size=size) for size in (50, 5, 12, 20)]
    scene = Scene(NODES, LOCAL, volumes, claim("c", "local"), user("p", "c")).run()
    assert [grant.volume for grant in scene.info("p").booking.grants] == ["v12"]


def test_a_volume_that_a_failed_start_gives_back_wakes_the_next_pod():
    claims = [claim("c", "local"), claim("d", "local")]
    scene = Scene(NODES, LOCAL, volume("v", "local"), claims, user("a", "c"), user("b", "d")).run()
    assert list(scene.bound) == ["a"]
    assert list(scene.delete_pods("a").run().bound) == ["b"]


def test_pods_that_differ_only_by_their_claims_are_alike():
    scene = Scene(NODES, [bound(f"c{i}", on=f"n{i}") for i in range(4)])
    job = scene.apply(members(["c0", "c1", "c2", "c3"])).info("g-0").job
    kinds = ready_pods(scene.ledger, job, job.waiting(), 0).kinds
    assert (len(kinds), len(set(kinds.values()))) == (4, 1)


def test_a_pod_does_not_inherit_the_verdict_of_one_with_another_claim():
    claims = [bound("c", on="n9"), bound("d", on="n1")]
    assert Scene(NODES, claims, user("a", "c"), user("b", "d")).run().bound == {"b": "n1"}


def test_a_gang_evicts_only_where_its_volumes_are():
    low = [pod(f"low{i}", gpus=8, on=f"n{i}") for i in range(40)]
    claims = [bound("a", on="n7"), bound("b", on="n31")]
    urgent = [priority_class("high", 10), group("g", 2, priorityClassName="high")]
    result = plan(nodes(40), low, claims, urgent, members("ab", gpus=8)[1:])
    assert evicted(result) == ["low31", "low7"]
    assert nodes_of(result) == {"g-0": "n7", "g-1": "n31"}


def test_a_gang_on_a_file_system_that_every_node_mounts_needs_no_check():
    scene = Scene(NODES, bound("c", **RWX), gang("g", 4, gpus=8, volumes=mounting("c")))
    assert scene.ledger.plugin(VolumesPlugin).check(Cycle(0), scene.info("g-0")) is None
    assert len(scene.run().bound) == 4


MANY = [f"c{i}" for i in range(80)]  # more members than backtracking takes on


@pytest.mark.parametrize(
    ("supply", "gpus", "reason"),
    [
        pytest.param(
            [
                storage_class("s", driver=DRIVER),
                [claim(name, "s") for name in MANY[:40]],
                [bound(name, zone="a") for name in MANY[40:]],
            ],
            8,
            None,
            id="new disks leave a zone to those that are tied to it",
        ),
        pytest.param(
            [
                storage_class("s"),
                [volume(f"v{i}", "s", on=f"n{i:02}", size=99 if i < 40 else 9) for i in range(80)],
                [claim(name, "s", size=9 if i < 40 else 99) for i, name in enumerate(MANY)],
            ],
            1,
            None,
            id="small claims leave the large volumes",
        ),
        pytest.param(
            [
                storage_class("s"),
                [volume(f"v{i}", "s") for i in range(79)],
                [claim(name, "s") for name in MANY],
            ],
            1,
            "NoVolumeAvailable",
            id="one volume too few is no matter of search",
        ),
    ],
)
def test_a_large_gang_with_a_claim_for_each_member(supply, gpus, reason):
    cluster = [node(f"n{i:02}", labels={ZONE: "ab"[i % 2]}) for i in range(80)]
    result = plan(cluster, supply, members(MANY, gpus=gpus))
    assert len(result.bindings) == (0 if reason else 80)
    assert set(reasons_of(result).values()) == ({reason} if reason else set())


def test_members_that_share_a_single_pod_claim_are_told_so():
    result = plan(nodes(100), bound("c", mode="ReadWriteOncePod"), members("cc"))
    assert set(reasons_of(result).values()) == {"VolumeInUse"}


@pytest.mark.parametrize(
    ("homes", "why"),
    [
        (
            ("n0", "gone"),
            "VolumeOutOfReach: no node fits pod g-1: "
            "4 nodes not matching the node affinity of volume pv-c1 of claim default/c1",
        ),
        (
            ("n0", "n0"),
            "NeverFits: the gang needs 2 pods together, but even when empty its nodes hold only 1 "
            "like g-0; volumes limit its pods, such as g-0 to 1 node (default/c0)",
        ),
    ],
)
def test_a_gang_that_its_volumes_rule_out_is_told_which(homes, why):
    claims = [bound(f"c{i}", on=home) for i, home in enumerate(homes)]
    assert Scene(NODES, claims, members(["c0", "c1"], gpus=8)).run().why("g-0") == why
