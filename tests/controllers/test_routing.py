"""The webhook takes over, edits and refuses pods as HAMi's does."""

import pytest

from gangline.controllers.routing import Routing, check_quotas
from gangline.formats.hami.config import read_device_config
from gangline.model.errors import InvalidError
from tests.support import build
from tests.support.build import GPU
from tests.support.cards import MEMORY, container, wanted

NVIDIA = {"runtimeClassName": "nvidia", "overwriteEnv": True, "gpuCorePolicy": "force"}
FORCE = {"GPU_CORE_UTILIZATION_POLICY": "force"}
BI, MT, NPU = "iluvatar.ai/BI-V150", "mthreads.com/", "huawei.com/Ascend910C"
CHIP = {"commonWord": "Ascend910C", "memoryAllocatable": 65536, "overwriteEnv": True}
PRIVILEGED = {"securityContext": {"privileged": True}}


def route(pod, config=None):
    return Routing(["gangline"], read_device_config(config)[0]).route(pod)


def changes(amounts, config=None, scheduler="gangline", **options):
    """Each variable, limit, annotation and field that the patch sets to something new."""
    amounts = {name: str(n) for name, n in amounts.items()}
    pod = build.pod("p", resources=amounts, schedulerName=scheduler, **options)
    found = {}
    for step in route(pod, config).patch:
        value, field = step["value"], step["path"].rpartition("/")[2]
        if field == "env":
            found |= {each["name"]: each["value"] for each in value}
        elif field == "resources":
            new = dict(value["limits"].items() - amounts.items())
            assert new.items() <= value["requests"].items()
            found |= new
        else:
            found |= value if field == "annotations" else {field: value}
    return found


@pytest.mark.parametrize(
    ("scheduler", "amounts", "taken"),
    [
        ("default-scheduler", {GPU: 1}, True),
        ("default-scheduler", {GPU: 0}, False),
        ("default-scheduler", {"example.com/nic": 1}, False),
        ("default-scheduler", {"aws.amazon.com/neuroncore": 1}, True),
        ("default-scheduler", {"volcano.sh/gpu-memory": 1}, True),
        ("other", {GPU: 1}, False),
    ],
)
def test_the_default_schedulers_pods_with_cards_are_taken_over(scheduler, amounts, taken):
    assert changes(amounts, scheduler=scheduler) == ({"schedulerName": "gangline"} if taken else {})


@pytest.mark.parametrize(
    ("amounts", "config", "expected"),
    [
        ({MEMORY: 2000}, {}, {GPU: "1"}),
        ({MEMORY: 2000}, {"nvidia": {"defaultGPUNum": 2}}, {GPU: "2"}),
        ({MEMORY: 2000}, {"nvidia": {"defaultGPUNum": 0}}, {}),
        ({"nvidia.com/priority": 1}, {}, {"CUDA_TASK_PRIORITY": "1"}),
        (wanted(1, 2000), {"nvidia": NVIDIA}, FORCE | {"runtimeClassName": "nvidia"}),
        ({MEMORY: 1}, {"nvidia": NVIDIA}, FORCE | {"runtimeClassName": "nvidia", GPU: "1"}),
        ({"cpu": 1}, {"nvidia": NVIDIA}, FORCE | {"NVIDIA_VISIBLE_DEVICES": "none"}),
        ({GPU: 0}, {"nvidia": NVIDIA}, FORCE | {"NVIDIA_VISIBLE_DEVICES": "none"}),
        ({"nvidia.com/mig-1g.5gb": 1}, {"nvidia": NVIDIA}, FORCE),
        ({"volcano.sh/vgpu-number": 1}, {"nvidia": NVIDIA}, FORCE),
        ({f"{BI}-vgpu": 1, f"{BI}.vCore": 50}, {}, {"SOL_CONTINER_NAME": "main"}),
        ({f"{BI}-vgpu": 2}, {}, {"SOL_CONTINER_NAME": "main", f"{BI}.vCore": "200"}),
        ({f"{MT}vgpu": 1}, {}, {f"{MT}sgpu-core": "16", f"{MT}sgpu-memory": "96"}),
        (
            {f"{MT}vgpu": 2},
            {},
            {f"{MT}sgpu-core": "32", f"{MT}sgpu-memory": "192", f"{MT}request-gpu-num": "2"},
        ),
        ({NPU: 1, f"{NPU}-memory": 100}, {}, {NPU: "2", f"{NPU}-memory": "16384"}),
        ({NPU: 1}, {"vnpus": [CHIP]}, {}),
        ({"cpu": 1}, {"vnpus": [CHIP]}, {"ASCEND_VISIBLE_DEVICES": ""}),
        (
            {"kunlunxin.com/vxpu": 1, "kunlunxin.com/vxpu-memory": 100},
            {},
            {"kunlunxin.com/vxpu-memory": "24576"},
        ),
        ({"metax-tech.com/sgpu": 1}, {}, {"metax-tech.com/sgpu-qos-policy": "best-effort"}),
    ],
)
def test_edits(amounts, config, expected):
    assert changes(amounts, config) == expected


def test_a_pod_keeps_its_own_runtime_class_and_qos_but_not_its_view_of_all_cards():
    assert changes({GPU: 1}, {"nvidia": NVIDIA}, runtimeClassName="kata") == FORCE
    qos = {"metax-tech.com/sgpu-qos-policy": "fixed-share"}
    assert changes({"metax-tech.com/sgpu": 1}, annotations=qos) == {}
    env = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "A", "value": "b"}]
    pod = build.pod("p", containers=[container("c", env=env)])
    (step,) = route(pod, {"nvidia": {"overwriteEnv": True}}).patch
    assert step["value"] == [env[1], env[0] | {"value": "none"}]


@pytest.mark.parametrize(
    ("scheduler", "amounts", "refused"),
    [
        ("default-scheduler", (1,), True),
        ("gangline", (1, 2000), True),
        ("gangline", (1,), False),
        ("default-scheduler", (), False),
        ("other", (1, 2000), False),
    ],
)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"initContainers": [container("i", **PRIVILEGED)]}, "container i is privileged"),
        ({"on": "n"}, "pod has node assigned"),
    ],
)
def test_refusals(scheduler, amounts, refused, fault, words):
    pod = build.pod("p", containers=[container("c", *amounts)], schedulerName=scheduler, **fault)
    if refused:
        with pytest.raises(InvalidError, match=words):
            route(pod)
    else:
        assert not route(pod).patch


def test_a_pod_that_alone_is_over_a_quota_is_refused():
    def quota(memory):
        return {"metadata": {"name": "q"}, "spec": {"hard": {f"limits.{MEMORY}": str(memory)}}}

    spec = {"initContainers": [container("i", 1, 3000)], "containers": [container("c", 2, 2000)]}
    edited = route(build.pod("p", **spec))
    check_quotas(edited, [quota(4000)])
    with pytest.raises(InvalidError, match="exceeding resource quota"):
        check_quotas(edited, [quota(4000), quota(3999)])
