import pytest

from gangline.formats import config
from gangline.model.accelerators import is_accelerator
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from tests.support.build import node, pod
from tests.support.scene import Scene

CARDS = """
nvidia.com/gpu nvidia.com/A100 nvidia.com/gpu.shared nvidia.com/mig-1g.10gb nvidia.com/GA100_A100
nvidia.com/mig-1g.5gb.shared gpu.intel.com/i915 gpu.intel.com/xe amd.com/gpu amd.com/cpx_nps4
habana.ai/gaudi google.com/tpu cloud-tpus.google.com/v3 aws.amazon.com/neuron huawei.com/Ascend910B
cambricon.com/mlu370 hygon.com/dcunum deviceclass/gpu.nvidia.com
"""
OTHERS = """
cpu memory hugepages-2Mi nvidia.com/gpumem nvidia.com/gpucores nvidia.com/gpumem-percentage
nvidia.com/priority nvidia.com/hostdev nvidia.com/mlnxnics nvidia.com/roce nvidia.com/rdma_a
nvidia.com/ib0 nvidia.com/sriov_a nvidia.com/nvswitch rdma/hca vpc.amazonaws.com/efa
gpu.intel.com/memory.max gpu.intel.com/millicores gpu.intel.com/i915_monitoring intel.com/sriov
huawei.com/Ascend910B-memory volcano.sh/vgpu-memory nvidia.com/gpu@H100 nvidia.com/gpu!
"""


@pytest.mark.parametrize("name", (CARDS + OTHERS).split())
def test_accelerators_are_known_by_vendor(name):
    assert is_accelerator(name) == (name in CARDS.split())


@pytest.mark.parametrize(("named", "victim"), [("example.com/fpga", "etl"), ("a.b/c", "train")])
def test_a_configured_accelerator_is_evicted_last(named, victim):
    cards = {"example.com/fpga": "8"}
    running = pod("train", cpu=4, resources=cards, on="n"), pod("etl", cpu=12, on="n")
    scene = Scene(node("n", gpus=0, cpu=16, resources=cards), running).run()
    scene.engine.configure(Policy(accelerators=frozenset({named})))
    assert scene.apply(pod("urgent", cpu=4, priority=9)).run().victims == [victim]


def test_the_configuration_sets_pools_holds_and_accelerators():
    text = b"""{actions: "allocate, backfill", poolLabels: [example.com/model], oneGpuModel: false,
        elasticPodsEvict: false, holdTime: 1m30s, accelerators: [example.com/fpga]}"""
    policy, warnings = config.read(text, "file")
    assert (policy.pool_labels, policy.hold_seconds, warnings) == (("example.com/model",), 90, [])
    assert (policy.one_gpu_model, policy.elastic_pods_evict) == (False, False)
    assert policy.is_accelerator("example.com/fpga")


@pytest.mark.parametrize("line", ["holdTime: soon", "holdTime: -1s", "accelerators: [cpu]"])
def test_a_bad_setting_is_refused_by_name(line):
    with pytest.raises(InvalidError, match=line.partition(":")[0]):
        config.read(line.encode(), "file")
