import itertools
import json
import random

import msgspec
import pytest

from gangline.engine.plugins.dra.demand import demand
from gangline.engine.plugins.dra.pools import Pools
from gangline.engine.plugins.dra.search import Search, SelectorError
from gangline.engine.work import Budget
from gangline.formats.dra import allocation_json
from tests.support.dra import (
    DRIVER,
    allocated,
    ask,
    attribute,
    claim,
    device,
    device_class,
    device_slice,
    pin,
    read,
)

INDEX = attribute("index")
NUMA = f"{DRIVER}/numa"
RACK_A = {"key": "rack", "operator": "In", "values": ["a"]}
ON_RACK_A = {"nodeSelectorTerms": [{"matchExpressions": [RACK_A]}]}
SICK = {"key": "sick", "value": "very", "effect": "NoSchedule"}


def search(*objects, node="n", labels=None, **options):
    pools, classes, claims = Pools(), {}, []
    for each in (device_class(), *objects):
        value, name = read(each), each["metadata"]["name"]
        match each["kind"]:
            case "ResourceSlice":
                pools.put_slice(name, value)
            case "DeviceTaintRule":
                pools.set_rules(filter(None, [value]))
            case "DeviceClass":
                classes[name] = value
            case _ if "status" in each:
                pools.count(value.allocation.results, 1)
            case _:
                claims.append(value)
    demands = [demand(each.spec, classes) for each in claims]
    options |= {"budget": Budget(), "judge": lambda wanted, _, device: wanted.selects(device)}
    return Search(pools, node, labels or {}, demands, **options)


def chosen(*objects, **options):
    solution = next(search(*objects, **options).solutions(), None)
    return solution and " ".join(r.device[2] for each in solution for r in each.results)


def written(*objects, **options):
    (allocation,) = next(search(*objects, **options).solutions())
    body = allocation_json(read(objects[-1]), allocation, 0)
    return json.loads(msgspec.json.encode(body))


def held(*devices, **result):
    return allocated(claim("other"), "n", *devices, **result)


def numa(*values):
    return device_slice("n", [device(f"d{i}", {"numa": v}) for i, v in enumerate(values)])


def partitions():
    sizes = {"whole": 80, "left": 40, "right": 40}
    devices = [device(k, {"size": v}, uses={"card": {"memory": v}}) for k, v in sizes.items()]
    return device_slice("n", devices, counters={"card": {"memory": 80}})


def shared(value=10, **policy):
    capacity = {"value": str(value)} | ({"requestPolicy": policy} if policy else {})
    return device_slice(
        "n", [device("d", capacity={"bw": capacity}, allowMultipleAllocations=True)]
    )


def share(amount):
    return held("d", shareID="x", consumedCapacity={"bw": str(amount)})


def rule(**spec):
    return {"kind": "DeviceTaintRule", "metadata": {"name": "r"}, "spec": {"taint": SICK, **spec}}


def c(*requests, **fields):
    return claim("c", *requests, **fields)


TWO = device_slice("n", 2)
HALF = device_slice("n", 1, name="half", of=2)
TAINTED = device_slice("n", [device("d", taints=[SICK])])
MATCH, DISTINCT = [{"matchAttribute": NUMA}], [{"distinctAttribute": NUMA}]
CASES = {
    "the first free device is taken": ([TWO, held("gpu-0"), c()], "gpu-1"),
    "a count takes different devices": ([TWO, c(ask(count=2))], "gpu-0 gpu-1"),
    "too few devices is no fit": ([TWO, c(ask(count=3))], None),
    "another node's devices are out of reach": ([device_slice("m"), c()], None),
    "another driver's devices are not of the class": ([device_slice("n", driver="x.y"), c()], None),
    "a greedy choice is undone for a later claim": (
        [TWO, c(), c(ask(f"{INDEX} == 0"))],
        "gpu-1 gpu-0",
    ),
    "only the newest generation counts": (
        [TWO, device_slice("n", [device("new")], name="z", generation=2), c()],
        "new",
    ),
    "an incomplete generation hides a complete older one": (
        [TWO, device_slice("n", name="z", generation=2, of=2), c()],
        None,
    ),
    "a slice on another node completes a pool": (
        [HALF, device_slice("m", [device("far")], pool="n", of=2), c()],
        "gpu-0",
    ),
    "a repeated device spoils its pool": ([HALF, device_slice("n", 2, of=2), c()], None),
    "an undefined counter spoils its pool": (
        [device_slice("n", [device("a"), device("b", uses={"x": {"y": 1}})]), c()],
        None,
    ),
    "a flawed pool leaves others usable": ([HALF, device_slice("n", 1, pool="p"), c()], "gpu-0"),
    "pools with binding conditions come last": (
        [device_slice("n", [device("slow", bindingConditions=["Up"])], pool="a"), TWO, c()],
        "gpu-0",
    ),
    "a device with an unknown type of attribute is not offered": (
        [device_slice("n", [device("d", {"x": {"colour": "red"}})]), c()],
        None,
    ),
    "all takes every match": (
        [device_slice("n", 3), c(ask(f"{INDEX} > 0", count=None))],
        "gpu-1 gpu-2",
    ),
    "all needs at least one": ([TWO, c(ask("false", count=None))], None),
    "all fails if one is busy": ([TWO, held("gpu-1"), c(ask(count=None))], None),
    "all fails beside a flawed pool": (
        [HALF, device_slice("n", 1, pool="p"), c(ask(count=None))],
        None,
    ),
    "all fails past 32 devices": ([device_slice("n", 33), c(ask(count=None))], None),
    "an alternative is used when the first fails": ([TWO, c([ask(count=3), ask()])], "gpu-0"),
    "an alternative is used when a later request fails": (
        [TWO, c([ask(count=2), ask()], ask())],
        "gpu-0 gpu-1",
    ),
    "admin access takes busy devices": (
        [TWO, held("gpu-0"), c(ask(count=None, adminAccess=True))],
        "gpu-0 gpu-1",
    ),
    "admin access takes no device twice": ([TWO, c(*[ask(count=2, adminAccess=True)] * 2)], None),
    "admin access is not usage": ([TWO, held("gpu-0", adminAccess=True), c()], "gpu-0"),
    "match backtracks to a pair": ([numa(0, 1, 1), c(ask(count=2), constraints=MATCH)], "d1 d2"),
    "match compares types": ([numa(1, True, "1"), c(ask(count=2), constraints=MATCH)], None),
    "match needs the attribute": ([TWO, c(constraints=MATCH)], None),
    "distinct compares all pairs": (
        [numa(0, 1, 0, 2), c(ask(count=3), constraints=DISTINCT)],
        "d0 d1 d3",
    ),
    "a constraint covers only the requests it names": (
        [
            numa(0, 1, 0),
            c(ask(), ask(), ask(), constraints=[MATCH[0] | {"requests": ["r0", "r1"]}]),
        ],
        "d0 d2 d1",
    ),
    "a constraint on one alternative spares the next": (
        [numa(0, 1), c([ask(count=2)] * 2, constraints=[MATCH[0] | {"requests": ["r0/a0"]}])],
        "d0 d1",
    ),
    "partitions share their counters": ([partitions(), c(ask(count=2))], "left right"),
    "a partition in use blocks the whole": (
        [partitions(), held("left"), c(ask(f"{attribute('size')} == 80"))],
        None,
    ),
    "usage seen before its slice spends counters": ([held("whole"), partitions(), c()], None),
    "shares add up to the capacity": ([shared(), share(6), c(ask(capacity={"bw": 4}))], "d"),
    "shares may not pass the capacity": ([shared(), share(6), c(ask(capacity={"bw": 5}))], None),
    "asking for no amount takes everything": ([shared(), share(1), c()], None),
    "asking for no amount takes the default": ([shared(default="2"), share(8), c()], "d"),
    "a share is raised to a valid value": (
        [shared(default="2", validValues=["2", "8"]), share(3), c(ask(capacity={"bw": 3}))],
        None,
    ),
    "a share above the range is refused": (
        [shared(default="1", validRange={"min": "1", "max": "4"}), c(ask(capacity={"bw": 5}))],
        None,
    ),
    "a result with no share holds the device": (
        [shared(), held("d"), c(ask(capacity={"bw": 1}))],
        None,
    ),
    "one device serves two requests": ([shared(), c(*[ask(capacity={"bw": 5})] * 2)], "d d"),
    "a capacity that the device lacks rules it out": ([TWO, c(ask(capacity={"bw": 1}))], None),
    "a taint blocks": ([TAINTED, c()], None),
    "a toleration lets a request in": (
        [TAINTED, c(ask(tolerations=[{"operator": "Exists"}]))],
        "d",
    ),
    "an unknown effect is ignored": (
        [device_slice("n", [device("d", taints=[SICK | {"effect": "None"}])]), c()],
        "d",
    ),
    "a rule taints what it selects": (
        [TWO, rule(deviceSelector={"device": "gpu-0"}), c()],
        "gpu-1",
    ),
    "a rule with no selector taints nothing": ([TWO, rule(), c()], "gpu-0"),
    "a selector never meets a busy device": (
        [
            device_slice("n", [device("bare"), device("d", {"index": 0})]),
            held("bare"),
            c(ask(f"{INDEX} == 0")),
        ],
        "d",
    ),
}


@pytest.mark.parametrize(("objects", "devices"), CASES.values(), ids=CASES)
def test_search(objects, devices):
    assert chosen(*objects) == devices


def test_a_selector_that_fails_names_its_claim_and_the_device():
    with pytest.raises(SelectorError, match=r"gpu\.example\.com/n/gpu-1.*absent") as raised:
        chosen(TWO, c(), c(ask(f"{attribute('absent')} == 1")))
    assert raised.value.claim == 1


def per_device(**placement):
    return device_slice(None, [device("d", **placement)], pool="p", perDeviceNodeSelection=True)


@pytest.mark.parametrize(
    ("published", "selector"),
    [
        (TWO, pin("n")),
        (device_slice(None, pool="p", allNodes=True), None),
        (device_slice(None, pool="p", nodeSelector=ON_RACK_A), ON_RACK_A),
        (per_device(nodeName="n"), pin("n")),
        (per_device(nodeSelector=ON_RACK_A), ON_RACK_A),
        (per_device(allNodes=True, bindsToNode=True), pin("n")),
    ],
)
def test_an_allocation_says_where_it_can_be_used(published, selector):
    assert written(published, c(), labels={"rack": "a"}).get("nodeSelector") == selector


def test_a_node_that_a_slice_does_not_select_gets_nothing():
    assert chosen(per_device(nodeSelector=ON_RACK_A), c(), labels={"rack": "b"}) is None


def test_a_share_is_written_rounded_to_its_step():
    published = shared("16Gi", default="1Gi", validRange={"min": "1Gi", "step": "2Gi"})
    (result,) = written(published, c(ask(capacity={"bw": "2Gi"})))["devices"]["results"]
    assert result["consumedCapacity"] == {"bw": "3Gi"}
    assert len(result["shareID"]) == 36


def test_config_comes_from_the_class_then_from_the_claim_for_what_was_chosen():
    def opaque(value):
        return {"opaque": {"driver": DRIVER, "parameters": {"v": value}}}

    config = [opaque(1) | {"requests": ["r0/a0"]}, opaque(2) | {"requests": ["r0/a1"]}, opaque(3)]
    wanted = c([ask(count=3), ask()], config=config)
    assert written(TWO, device_class(config=[opaque(0)]), wanted)["devices"]["config"] == [
        opaque(0) | {"source": "FromClass", "requests": ["r0/a1"]},
        opaque(2) | {"source": "FromClaim", "requests": ["r0/a1"]},
        opaque(3) | {"source": "FromClaim"},
    ]


def test_one_claim_too_many_is_refuted_without_trying_every_order():
    unresolvable = search(device_slice("n", 32), *[c()] * 33)
    assert not list(unresolvable.solutions())
    assert not unresolvable.gave_up


def test_a_search_that_runs_out_of_steps_says_so():
    hard = search(numa(*range(20)), c(ask(count=21), constraints=DISTINCT), steps=500)
    assert not list(hard.solutions())
    assert hard.gave_up


@pytest.mark.parametrize("seed", range(60))
def test_the_search_finds_first_what_brute_force_finds_first(seed):
    rng = random.Random(seed)
    values = [rng.randrange(3) for _ in range(5)]
    wants = [
        (rng.randint(1, 2), rng.randrange(3), rng.random() < 0.5) for _ in range(rng.randint(1, 3))
    ]
    claims = [
        c(ask(f"{attribute('numa')} >= {least}", count=count), constraints=MATCH * match)
        for count, least, match in wants
    ]
    options = [
        [
            picked
            for picked in itertools.combinations(range(5), count)
            if min(values[i] for i in picked) >= least
            and (not match or len({values[i] for i in picked}) == 1)
        ]
        for count, least, match in wants
    ]
    flattened = ([i for picked in each for i in picked] for each in itertools.product(*options))
    first = next((each for each in flattened if len(set(each)) == len(each)), None)
    assert chosen(numa(*values), *claims) == (first and " ".join(f"d{i}" for i in first))
