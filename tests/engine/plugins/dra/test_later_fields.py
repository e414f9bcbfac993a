"""DRA fields that came after Kubernetes 1.34, and those that we do not know."""

import json

import pytest

from gangline.formats import kinds, snapshot
from gangline.formats.sources import sources
from tests.faults.world import World
from tests.support.build import node, pod
from tests.support.dra import (
    DRIVER,
    allocated,
    ask,
    attribute,
    claim,
    device,
    device_class,
    device_slice,
    using,
)
from tests.support.scene import plan

NUMA = f"{DRIVER}/numa"
MATCH, DISTINCT = [{"matchAttribute": NUMA}], [{"distinctAttribute": NUMA}]


def planned(*manifests):
    return plan(node("n"), device_class(), manifests, pod("p", **using("c")))


def given(*manifests):
    bindings = planned(*manifests).bindings
    return " ".join(each["id"].rpartition("/")[2] for b in bindings for each in b.devices)


def numa(*values):
    typed = ({"ints": each} if isinstance(each, list) else each for each in values)
    return device_slice("n", [device(f"d{i}", {"numa": each}) for i, each in enumerate(typed)])


@pytest.mark.parametrize(
    ("values", "wanted", "devices"),
    [
        ([[0, 1]], claim("c"), "d0"),
        ([[0, 1], [2, 3], [1, 0]], claim("c", ask(count=2), constraints=MATCH), "d0 d2"),
        ([[0, 1], 2, 1], claim("c", ask(count=2), constraints=MATCH), "d0 d2"),
        ([[0, 1], [1, 2], [2, 0]], claim("c", ask(count=3), constraints=MATCH), ""),
        ([[0, 1], [1, 2], [2, 3]], claim("c", ask(count=2), constraints=DISTINCT), "d0 d2"),
        ([[1], {"strings": ["1"]}], claim("c", ask(count=2), constraints=MATCH), ""),
        ([[0, 1], [2, 3]], claim("c", ask(f"{attribute('numa')}.includes(3)")), "d1"),
        ([0, 3], claim("c", ask(f"{attribute('numa')}.includes(3)")), "d1"),
        (
            [{"versions": ["1.0.0"]}, {"versions": ["1.0.0", "2.0.0"]}],
            claim("c", ask(f"{attribute('numa')}.includes(semver('2.0.0'))")),
            "d1",
        ),
    ],
)
def test_list_attributes(values, wanted, devices):
    assert given(numa(*values), wanted) == devices


@pytest.mark.parametrize(
    ("groups", "count", "devices"),
    [
        (["a", "b", "ab"], 2, "d0 d2"),
        (["", "a", ""], 2, "d0 d2"),
        (["ab", "bc", "ca"], 3, ""),
        (["ab", "bc", "b"], 3, "d0 d1 d2"),
    ],
)
def test_devices_on_one_counter_set_need_a_compatibility_group_in_common(groups, count, devices):
    parts = [device(f"d{i}", uses={"card": {"slots": 1}}) for i in range(3)]
    for part, names in zip(parts, groups, strict=True):
        part["consumesCounters"][0]["compatibilityGroups"] = list(names)
    offered = device_slice("n", parts, counters={"card": {"slots": 8}})
    assert given(offered, claim("c", ask(count=count))) == devices
    first, *others = devices.split() or ["d0"]
    held = allocated(claim("other"), "n", first)
    assert given(offered, held, claim("c", ask(count=count - 1))) == " ".join(others)


@pytest.mark.parametrize(("asked", "devices"), [("1400m", "d"), ("1501m", "")])
def test_a_range_may_have_fractional_steps(asked, devices):
    policy = {"default": "250m", "validRange": {"min": "250m", "step": "250m"}}
    shared = device(
        "d",
        capacity={"cores": {"value": "1700m", "requestPolicy": policy}},
        allowMultipleAllocations=True,
    )
    assert given(device_slice("n", [shared]), claim("c", ask(capacity={"cores": asked}))) == devices


def test_skipped_operations_need_a_node_that_declares_them_and_are_copied_to_the_result():
    offered = device_slice("n", 1, skipNodeOperations=["*"])
    world = World(node("n"), device_class(), offered, claim("c"), pod("p", **using("c"))).run(5)
    assert "not declaring DRAOptionalNodeOperations" in world.why("p")
    world.patch(node("n"), {"status": {"declaredFeatures": ["DRAOptionalNodeOperations"]}})
    assert world.run(5).bound == {"p": "n"}
    status = world.get(kinds.RESOURCE_CLAIM, "c")["status"]
    assert status["allocation"]["devices"]["results"][0]["skipNodeOperations"] == ["*"]
    assert not given(offered, allocated(claim("c"), "n", "gpu-0", skipNodeOperations=["*"]))


def one(**fields):
    return device_slice("n", [device("d", **fields)])


SECRET = {"text": "s3cret"}
UNKNOWN = {
    "nodeAllocatableResources[cpu].later": one(nodeAllocatableResources={"cpu": {"later": SECRET}}),
    "capacity[memory].later": one(capacity={"memory": {"value": "1", "later": SECRET}}),
    "taints[0].later": one(taints=[{"key": "k", "effect": "None", "later": SECRET}]),
    "spec.later": device_slice("n", 1, later=SECRET),
    "spec.later of device class gpu": device_class(later=SECRET),
    "exactly.derivedAttributes": claim("c", ask(derivedAttributes=[SECRET])),
    "firstAvailable[0].later": claim("c", [ask(later=SECRET)]),
    "constraints[0].later": claim("c", constraints=[MATCH[0] | {"later": SECRET}]),
}


@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize("field", UNKNOWN)
def test_an_unknown_field_is_refused_by_name(field, from_snapshot):
    manifest = UNKNOWN[field]
    if from_snapshot:
        source = next(each for each in sources(()) if each.kind.name == manifest["kind"])
        item = snapshot.item(source, json.dumps(manifest).encode())
        assert b"s3cret" not in item
        manifest = json.loads(item)
    (waiting,) = planned(one(), claim("c"), manifest).pending
    assert field in waiting.message
    assert "not supported" in waiting.message


def test_a_withheld_device_is_reported_even_if_no_pod_lacks_it():
    offered = device_slice("n", [device("new", later=1), device("old", taints=[])])
    result = planned(offered, claim("c"))
    assert [each["id"] for each in result.bindings[0].devices] == [f"{DRIVER}/n/old"]
    assert "devices with later are not offered" in result.notes[0]
    lines = World(offered, offered | {"metadata": {"name": "b"}}).run(1).leader.log.lines
    assert [event for event, _ in lines].count("devices are not offered") == 1
