"""Binding pods with shares, against a modelled API server on a fake clock."""

import json
import re

import pytest
import yaml

from gangline.formats import kinds, wire
from tests.faults.network import NO_ANSWER, Fate, error
from tests.faults.world import START, World
from tests.support import build, vendors
from tests.support.cards import (
    ALLOCATED,
    LINKS,
    LOCK,
    MLU,
    MLU_CORES,
    MLU_MEMORY,
    REGISTER,
    card,
    container,
    mig_card,
    mlu_node,
    node,
    pod,
)
from tests.support.scene import plan
from tests.support.upstream import UPSTREAM, needs_upstream

MLU_LOCK = "cambricon.com/dsmlu.lock"
NOW = str(int(START))
NOW_NS = f"{NOW} in nanoseconds"
MLU_SHARE = {MLU: "1", MLU_MEMORY: "20", MLU_CORES: "10"}


def annotations(world, name="p"):
    return world.pod(name)["metadata"].get("annotations", {})


def lock(world, key=LOCK, name="n"):
    return world.get(kinds.NODE, name)["metadata"].get("annotations", {}).get(key)


def set_lock(world, value, key=LOCK):
    world.server.update(kinds.NODE, "n", {"metadata": {"annotations": {key: value}}})


def events(world, reason):
    return [event["message"] for event in world.all(kinds.EVENT) if event["reason"] == reason]


def frozen(*manifests):
    """A world whose kubelets never get round to starting a pod."""
    world = World(*manifests)
    world.kubelets.start_seconds = 10_000
    return world


def listing(resource, key, *cards):
    return node("n", list(cards), resource=resource, key=key)


def in_rows(key, text, **room):
    return build.node("n", gpus=0, resources=room, annotations={key: text})


VOLCANO = {f"volcano.sh/vgpu-{name}": "9999" for name in ("number", "memory", "cores")}
NODES = {
    "nvidia": node("n", [card("a", 24576), card("b", 24576)]),
    "mlu": mlu_node("n"),
    "hygon": in_rows(
        "hami.io/node-dcu-register", "a,4,32768,100,DCU-Z100,0,true:", **{"hygon.com/dcunum": "4"}
    ),
    "iluvatar": in_rows(
        "hami.io/node-BI-V150-register",
        "a,10,32768,100,BI-V150,0,true:",
        **{"iluvatar.ai/BI-V150-vgpu": "10"},
    ),
    "volcano": in_rows(
        "volcano.sh/node-vgpu-register", "a,10,24576,NVIDIA-A10,true,hami-core:", **VOLCANO
    ),
    "amd": listing(
        "amd.com/gpu", "hami.io/node-amd-register", card("a", type="MI300X", devcore=304)
    ),
    "biren": listing("birentech.com/gpu", "hami.io/node-biren-register", card("a", 0)),
    "vastai": listing("vastaitech.com/va", "hami.io/node-va-register", card("a", 0)),
    "ascend": listing(
        "huawei.com/Ascend310P", "hami.io/node-register-Ascend310P", card("a", 21527)
    ),
    "gcu": build.node("n", resources={"enflame.com/gcu": "2"}),
    "metax": build.node("n", resources={"metax-tech.com/gpu": "2"}),
    "neuron": vendors.neuron_node(),
    "enflame": vendors.enflame_node(),
    "xpu": vendors.xpu_node(),
    "kunlun": vendors.kunlun_node(),
    "sgpu": vendors.sgpu_node(),
    "mthreads": vendors.mthreads_node(),
}


def test_the_plugin_finds_the_pod_through_the_lock_and_its_cards_by_container():
    spec = {
        "initContainers": [container("i")],
        "containers": [container("a", 2, 3000, 30), container("b")],
    }
    world = frozen(NODES["nvidia"], build.pod("p", **spec)).run(1)
    devices = ";a,NVIDIA,3000,30:b,NVIDIA,3000,30:;;"
    assert annotations(world) == {
        "gangline.io/bound-as": '{"queue":"default"}',
        "hami.io/vgpu-node": "n",
        "hami.io/vgpu-time": NOW,
        "hami.io/bind-time": NOW,
        "hami.io/bind-phase": "allocating",
        "hami.io/vgpu-devices-to-allocate": devices,
        ALLOCATED: devices,
    }
    assert world.pod("p")["metadata"]["labels"] == {"hami.io/vgpu-node": "n"}
    assert lock(world) == "2026-01-01T00:00:00Z,default,p"


@pytest.mark.parametrize(
    ("vendor", "resources", "expected", "locks"),
    [
        (
            "mlu",
            MLU_SHARE,
            {
                "hami.io/cambricon-mlu-devices-to-allocate": "n-cambricon-mlu-0,MLU,5120,10:;",
                "CAMBRICON_DSMLU_ASSIGNED": "false",
                "CAMBRICON_DSMLU_PROFILE": "0_10_20",
            },
            {MLU_LOCK: "2026-01-01T00:00:00Z"},
        ),
        (
            "volcano",
            {"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory": "3000"},
            {
                "volcano.sh/vgpu-ids-new": "a,NVIDIA,3000,0:",
                "volcano.sh/devices-to-allocate": "a,NVIDIA,3000,0:",
                "volcano.sh/vgpu-node": "n",
                "volcano.sh/bind-phase": "allocating",
            },
            {"hamivgpu": "2026-01-01T00:00:00Z"},
        ),
        (
            "amd",
            {"amd.com/gpu": "1", "amd.com/gpumem": "100", "amd.com/gpucores": "25"},
            {"hami.io/amd-devices-allocated": "a,MI300X,100,76:;"},
            {LOCK: "2026-01-01T00:00:00Z,default,p"},
        ),
        (
            "vastai",
            {"vastaitech.com/va": "1"},
            {"hami.io/Vastai-devices-allocated": "a,Vastai,0,0:;"},
            {LOCK: "2026-01-01T00:00:00Z,default,p"},
        ),
        (
            "gcu",
            {"enflame.com/gcu": "1"},
            {"hami.io/enflame-gcu-devices-allocated": "n-GCU-0,GCU,100,100:;"},
            {},
        ),
        (
            "mthreads",
            {"mthreads.com/vgpu": "2"},
            {
                "hami.io/mthreads-vgpu-devices-allocated": (
                    "n-mthreads-0,Mthreads,49152,16:n-mthreads-1,Mthreads,49152,16:;"
                ),
                "mthreads.com/gpu-index": "0,1",
                "mthreads.com/predicate-node": "n",
                "mthreads.com/predicate-time": NOW_NS,
            },
            {},
        ),
        (
            "kunlun",
            {"kunlunxin.com/xpu": "1"},
            {
                "hami.io/kunlun-allocated": "n-kunlun-0,kunlun,98304,100:;",
                "BAIDU_COM_DEVICE_IDX": "0",
            },
            {},
        ),
        (
            "xpu",
            {"kunlunxin.com/vxpu": "1", "kunlunxin.com/vxpu-memory": "30000"},
            {"hami.io/xpu-devices-to-allocate": "x0,XPU,49152,50:;"},
            {LOCK: "2026-01-01T00:00:00Z,default,p"},
        ),
        (
            "sgpu",
            {
                "metax-tech.com/sgpu": "1",
                "metax-tech.com/vmemory": "512Mi",
                "metax-tech.com/vcore": "60",
            },
            {
                "hami.io/metax-sgpu-devices-to-allocate": "m0,Metax-SGPU,512,60:;",
                "metax-tech.com/gpu-devices-allocated": '[[{"uuid":"m0","compute":60,"vRam":512}]]',
                "metax-tech.com/predicate-time": NOW_NS,
            },
            {LOCK: "2026-01-01T00:00:00Z,default,p"},
        ),
        (
            "enflame",
            {"enflame.com/gcu-memory": "10"},
            {
                "hami.io/enflame-vgpu-devices-allocated": "n-enflame-drs-0,Enflame,20480,50:;",
                "enflame.com/gcu-assigned": "false",
                "enflame.com/gcu-assigned-index": "0",
                "enflame.com/gcu-assigned-minor": "4",
                "enflame.com/gcu-request-size": "3",
                "assigned-containers": '{"main":{"allocated":false,"request":3,'
                '"profileID":"1","profileName":"3g.20gb"}}',
            },
            {},
        ),
        (
            "neuron",
            {"aws.amazon.com/neuroncore": "4"},
            {
                "hami.io/aws-neuron-devices-allocated": (
                    "n-AWSNeuron-0,AWSNeuron,0,3:n-AWSNeuron-1,AWSNeuron,0,3:;"
                ),
                "AWS_NEURON_IDS": "0,1,2,3",
                "NEURON_RESOURCE_TYPE": "aws.amazon.com/neuroncore",
                "NEURON_ALLOCATED": "false",
                "NEURON_ALLOC_TIME": NOW_NS,
            },
            {},
        ),
        ("neuron", {"aws.amazon.com/neuron": "2"}, {"AWS_NEURON_IDS": "0,1"}, {}),
    ],
)
def test_each_vendors_plugin_gets_its_own_annotations_and_lock(vendor, resources, expected, locks):
    world = frozen(NODES[vendor], build.pod("p", resources=resources)).run(1)
    written = {k: re.sub(rf"^{NOW}\d{{9}}$", NOW_NS, v) for k, v in annotations(world).items()}
    assert expected.items() <= written.items()
    assert {k: v for k in (LOCK, MLU_LOCK, "hamivgpu") if (v := lock(world, k))} == locks
    before = world.core.engine.queues.allocated("default")
    assert world.crash().run(1).core.engine.queues.allocated("default") == before


def test_partitions_are_listed_for_the_plugin_and_survive_a_restart():
    spec = {"initContainers": [container("i")], "containers": [container("a", 2, 4000)]}
    world = World(node("n", [mig_card("a")]), build.pod("p", **spec)).run(1)
    assert annotations(world)[ALLOCATED] == ";a,NVIDIA,4864,15:a,NVIDIA,4864,15:;"
    assert json.loads(annotations(world)["hami.io/vgpu-mig-allocations"]) == [
        {"containerIndex": 1, "deviceIndex": i, "gpuUUID": "a", "profile": "1g.5gb"}
        | {"placement": {"start": 6 - i, "size": 1}}
        for i in range(2)
    ]
    world.crash().create(pod("q", 1, 100)).run(5)
    assert '"start":4' in annotations(world, "q")["hami.io/vgpu-mig-allocations"]


def test_neuron_cores_keep_their_numbers_over_a_restart():
    def core(name):
        return build.pod(name, resources={"aws.amazon.com/neuroncore": "1"})

    world = World(NODES["neuron"], core("a"), core("b")).run(5)
    world.delete(core("a"))
    world.run(5).crash().create(core("c"), core("d")).run(5)
    assert [annotations(world, name)["AWS_NEURON_IDS"] for name in "bcd"] == ["1", "0", "2"]


def test_a_soft_share_of_an_npu_has_no_template():
    host = vendors.ascend_node("310P", [None], **{"hami-vnpu-core": "true"})
    amounts = {"": "1", "-memory": "3072", "-core": "40"}
    resources = {f"huawei.com/Ascend310P{name}": n for name, n in amounts.items()}
    soft = build.pod("p", resources=resources, annotations={"huawei.com/vnpu-mode": "hami-core"})
    written = annotations(World(host, soft).run(1))["huawei.com/Ascend310P"]
    assert written == '[{"UUID":"0","memory":3072,"core":40}]'


UUID = "GPU-03f69c50-207a-2038-9b45-23cac89cb67d"
NODES["picky"] = node("n", [card("x"), card(UUID, type="NVIDIA V100"), card("y", type="A100")])
NODES["mig"] = node("n", [card("x"), mig_card("a")])
NODES["static"] = build.node("n", resources={"nvidia.com/mig-3g.20gb": "2"})
EXAMPLES = {
    "nvidia-default_use": ("nvidia", "a,NVIDIA,3000,30:;"),
    "nvidia-default_use_legacy": ("nvidia", "a,NVIDIA,24576,100:b,NVIDIA,24576,100:;"),
    "nvidia-use_memory_fraction": ("nvidia", "a,NVIDIA,12288,30:b,NVIDIA,12288,30:;"),
    "nvidia-use_sharing_card": ("nvidia", "a,NVIDIA,9830,60:; a,NVIDIA,14745,40:;"),
    "nvidia-specify_scheduling_policy": ("nvidia", "b,NVIDIA,24576,100:;"),
    "nvidia-specify_uuid_to_use": ("picky", f"{UUID},NVIDIA,16384,100:;"),
    "nvidia-specify_card_type_to_use": ("picky", f"{UUID},NVIDIA,16384,100:y,NVIDIA,16384,100:;"),
    "nvidia-dynamic_mig_example": ("mig", "a,NVIDIA,9856,29:a,NVIDIA,9856,29:;"),
    "nvidia-mig_example": ("static", ""),
    "hygon-default_use": ("hygon", "a,DCU,2000,60:;"),
    "iluvatar-default_use_BI-V150": ("iluvatar", "a,BI-V150,16384,50:;"),
    "biren-default_use": ("biren", "a,Biren,0,0:;"),
    "metax-gpu-binpack": ("metax", "n-metax-0,Metax-GPU,65536,100:;"),
    "ascend-job-310P": ("ascend", "a,Ascend310P,3072,0:;"),
    # It uses other resource names than the defaults, which a device config file must give.
    "mlu-default_use": (None, "too small for 10 cambricon.com/mlu370.smlu.vcore"),
    "awsneuron-allocate_core": ("neuron", "n-AWSNeuron-0,AWSNeuron,0,1:;"),
    "enflame-vgcu_use": (
        "enflame",
        " ".join(
            f"n-enflame-drs-{share}:;"
            for share in ("0,Enflame,20480,50", "1,Enflame,6144,17", "0,Enflame,20480,50")
        ),
    ),
    "kunlun-default_use": ("xpu", "x0,XPU,24576,25:;"),
    "metax-sgpu-default_use": ("sgpu", "m0,Metax-SGPU,4096,60:;"),
    "mthreads-default_use": ("mthreads", "n-mthreads-0,Mthreads,16384,8:;"),
}


@needs_upstream
@pytest.mark.parametrize("path", sorted(UPSTREAM.glob("examples/hami/*")), ids=lambda p: p.stem)
def test_hamis_examples_are_placed_or_refused_with_a_reason(path):
    vendor, expected = EXAMPLES[path.stem]
    manifests = list(yaml.safe_load_all(path.read_text()))
    if vendor is None:
        result = plan(NODES["mlu"], manifests)
        assert [expected in pod.message for pod in result.pending] == [True] * len(manifests)
        return
    for manifest in manifests:
        manifest["metadata"] |= {
            "namespace": "default",
            "name": manifest["metadata"]["name"].lower(),
        }
        manifest["spec"]["schedulerName"] = "gangline"
        for one in manifest["spec"]["containers"]:
            amounts = {name: str(n) for name, n in one["resources"]["limits"].items()}
            one["resources"] = {"limits": amounts, "requests": amounts}
    world = World(NODES[vendor], manifests).run(5)
    assert len(world.bound) == len(manifests)
    written = [item for name in sorted(world.bound) for item in annotations(world, name).items()]
    assert " ".join(t for key, t in written if re.match("hami.*-allocated", key)) == expected
    if vendor == "ascend":
        assert ("huawei.com/Ascend310P", '[{"UUID":"a","temp":"vir01","memory":3072}]') in written


def test_pods_go_one_at_a_time_on_a_node_and_nodes_in_parallel():
    pods = [
        pod(f"{on}-{i}", 1, 100, nodeSelector={"kubernetes.io/hostname": on})
        for on in "nm"
        for i in range(8)
    ]
    world = frozen(node("n"), node("m"), pods).run(0.5)
    assert world.running == {"n": 1, "m": 1}
    for bound in range(2, 9):
        set_lock(world, None)
        assert world.run(0.1).running == {"n": bound, "m": 1}
        assert lock(world).rpartition(",")[2] in world.bound


SHARES = [pytest.param(node("n"), pod("p", 1, 100)["spec"], LOCK, id="nvidia")]
SHARES += [
    pytest.param(mlu_node("n"), build.pod("p", resources=MLU_SHARE)["spec"], MLU_LOCK, id="mlu")
]


def twins(spec, names="pq"):
    return [build.pod(name) | {"spec": spec} for name in names]


@pytest.mark.parametrize(("shared", "spec", "key"), SHARES)
@pytest.mark.parametrize("end", ["deleted", "Failed", "Running"])
def test_nobody_waits_for_a_lock_whose_pod_has_no_use_for_it(shared, spec, key, end):
    world = frozen(shared, twins(spec)).run(3)
    assert list(world.bound) == ["p"]
    if end == "deleted":
        world.delete(world.pod("p"))
    else:
        world.kubelets.set_status(world.pod("p"), phase=end)
    assert "q" in world.run(0.1).bound
    assert lock(world, key).startswith("2026-01-01T00:00:03Z")


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        pytest.param("{now},default,gone", 0, id="its pod is gone"),
        pytest.param("nonsense", 0, id="malformed"),
        pytest.param("{now},default,p", 0, id="for this very pod"),
        pytest.param("{now},default,stuck", 30, id="left by a crash before the bind"),
        pytest.param("{now},default,theirs", 300, id="another scheduler is binding"),
        pytest.param("{now}", 300, id="it names no pod"),
        pytest.param("2099-01-01T00:00:00Z", 300, id="from the future"),
    ],
)
def test_how_long_a_lock_is_respected(value, seconds):
    locked = node("n", annotations={LOCK: value.format(now=wire.timestamp(START))})
    others = [pod("stuck", 99), pod("theirs", schedulerName="other")]
    world = frozen(locked, others, pod("p", 1, 100))
    world.run(400, until=lambda: "p" in world.bound)
    assert world.now - START == pytest.approx(seconds, abs=1)
    assert len(events(world, "WaitingForNodeLock")) == (seconds > 0)


def test_a_lock_is_not_taken_from_a_pod_that_the_watch_has_yet_to_show():
    world = frozen(node("n"), pod("p", 1, 100, schedulingGates=[{"name": "later"}])).run(1)
    world.server.update(kinds.POD, "default/p", {"spec": {"schedulingGates": None}})
    world.run(0.003).stall(kinds.POD, 60).create(pod("new", 1, 100, schedulerName="other"))
    set_lock(world, f"{wire.timestamp(world.now)},default,new")
    assert world.run(50).bound == {}


@pytest.mark.parametrize(("shared", "spec", "key"), SHARES)
def test_replacing_an_expired_lock_never_removes_a_newer_one(shared, spec, key):
    world = frozen(shared).run(1)
    set_lock(world, "2020-01-01T00:00:00Z", key)
    newer = wire.timestamp(world.now)

    def rival(_, request):
        if request.method == "PATCH" and "/nodes/" in request.path:
            set_lock(world, newer, key)

    world.on_request.append(rival)
    assert world.create(twins(spec, "p")).run(100).bound == {}
    assert lock(world, key) == newer


@pytest.mark.parametrize(("shared", "spec", "key"), SHARES)
def test_a_lock_that_was_written_without_an_answer_is_recognised(shared, spec, key):
    world, fates = frozen(shared, twins(spec, "p")), [Fate(reply=NO_ANSWER)]
    locking = lambda request: request.method == "PATCH" and "/nodes/" in request.path  # noqa: E731
    world.network.rules.append(lambda request: locking(request) and fates and fates.pop())
    assert list(world.run(2).bound) == ["p"]
    assert not fates


@pytest.mark.parametrize(("shared", "spec", "key"), SHARES)
def test_a_refused_bind_releases_the_lock_and_the_card_for_others(shared, spec, key):
    world = frozen(shared, twins(spec, "a"))
    world.network.rules.append(
        lambda r: r.path.endswith("/a/binding") and Fate(None, reply=error(422))
    )
    assert "was refused (422)" in world.run(0.8).why("a")
    assert lock(world, key) is None
    assert list(world.create(twins(spec, "b")).run(5).bound) == ["b"]


def test_a_pod_is_not_bound_without_its_lock():
    world = frozen(node("n"), pod("p"))
    world.network.rules.append(lambda r: "/nodes/" in r.path and Fate(None, reply=error(403)))
    assert "locking n was refused (403)" in world.run(0.8).why("p")
    assert world.bound == {}


def test_a_card_that_another_scheduler_took_meanwhile_is_not_given_twice():
    world = frozen(node("n")).run(2)
    set_lock(world, wire.timestamp(world.now))
    world.create(pod("p")).run(1)
    world.create(pod("theirs", on="n", schedulerName="other", holds="n-0,NVIDIA,16384,100:;")).run(
        1
    )
    set_lock(world, None)
    assert list(world.run(10).bound) == ["theirs"]
    assert "CardInsufficientMemory" in world.why("p")
    assert lock(world) is None
    assert len(events(world, "SecondAllocator")) == 1


def test_cards_can_change_while_a_pod_waits_for_its_lock():
    world = frozen(node("n"), pod("p", 1, 100), pod("q", 1, 100)).run(1)
    world.patch(node("n"), {"metadata": {"annotations": {REGISTER: json.dumps([card("new")])}}})
    set_lock(world, None)
    assert annotations(world.run(5), "q")[ALLOCATED] == "new,NVIDIA,100,0:;"


@pytest.mark.parametrize(("key", "bound"), [(REGISTER, ["cpu"]), (LINKS, ["cpu", "p"])])
def test_a_bad_annotation_is_reported_once_and_costs_only_what_it_describes(key, bound):
    world = World(node("n", annotations={key: "[{"}), pod("p"), build.pod("cpu")).run(5)
    world.patch(node("n"), {"metadata": {"labels": {"changed": "again"}}}).run(5)
    assert sorted(world.bound) == bound
    (text,) = events(world, "BadDeviceAnnotation")
    assert text.startswith(f"{key} is invalid")
