import pytest

from gangline.formats.hami.config import read_device_config
from gangline.formats.hami.requests import read_ask
from gangline.formats.hami.stated import Stated
from gangline.formats.hami.vendors import DEFAULT_VENDORS
from gangline.model.cards import Container
from gangline.model.errors import InvalidError, UnsupportedError
from tests.support.build import GPU
from tests.support.cards import CORES, MEMORY, MLU, MLU_CORES, MLU_MEMORY, PERCENT, wanted

NPU = "huawei.com/Ascend310P"
BI = "iluvatar.ai/BI-V150"
VGPU = "volcano.sh/vgpu-"


def ask(amounts, annotations=None, config=None):
    vendors = read_device_config(config)[0] if config else DEFAULT_VENDORS
    return read_ask(vendors, [Stated(Container(0, "c"), "limits", amounts)], annotations or {})


def sizes(amounts, **config):
    (request,) = ask(amounts, config={"nvidia": config}).requests
    return request.count, request.memory_mib, request.memory_percent, request.cores


@pytest.mark.parametrize(
    ("amounts", "expected"),
    [
        pytest.param(wanted(2), (2, 0, 100, 100), id="a bare count is exclusive"),
        pytest.param(wanted(percent=100), (1, 0, 100, 100), id="so is all the memory"),
        pytest.param(wanted(cores=30), (1, 0, 100, 30), id="unless cores are named"),
        pytest.param(wanted(memory="3k"), (1, 3000, 0, 0), id="memory reserves no cores"),
        pytest.param(wanted(1, 3000, 30, 50), (1, 3000, 0, 30), id="memory beats a percentage"),
        pytest.param(wanted(1, 0, None, 50), (1, 0, 50, 0), id="no memory is absent memory"),
        pytest.param(wanted(2**31 - 1, 1), (2**31 - 1, 1, 0, 0), id="the largest count is valid"),
        pytest.param({MLU: 1}, (1, 0, 100, 100), id="an MLU is whole by default"),
        pytest.param({MLU: 1, MLU_MEMORY: 20, MLU_CORES: 10}, (1, 5120, 0, 10), id="MLU units"),
        pytest.param({NPU: 1, f"{NPU}-memory": 2000}, (1, 3072, 0, 0), id="up to a template"),
        pytest.param({NPU: 1, f"{NPU}-memory": 24576}, (1, 21527, 0, 0), id="or the whole NPU"),
        pytest.param({f"{BI}-vgpu": 2, f"{BI}.vCore": 200}, (2, 0, 100, 100), id="Iluvatar totals"),
        pytest.param({"birentech.com/gpu": 1}, (1, 0, 0, 0), id="Biren takes only a slot"),
        pytest.param({f"{VGPU}memory": 100}, (1, 100, 0, 0), id="Volcano implies one card"),
        pytest.param({f"{VGPU}number": 1}, (1, 0, 100, 0), id="and no cores"),
        pytest.param(
            {f"{VGPU}memory": 100, f"{VGPU}memory-percentage": 50},
            (1, 0, 50, 0),
            id="and there a percentage beats memory",
        ),
    ],
)
def test_a_request_is_completed_with_its_vendors_defaults(amounts, expected):
    assert sizes(amounts) == expected


def test_the_config_file_sets_factors_defaults_and_names():
    assert sizes(wanted(memory=3), memoryFactor=1024) == (1, 3072, 0, 0)
    defaults = {"memoryFactor": 2, "defaultMemory": 500, "defaultCores": 7}
    assert sizes(wanted(cores=1), **defaults) == (1, 500, 0, 1)
    assert sizes(wanted(percent=10), **defaults) == (1, 0, 10, 7)
    assert sizes(
        {"x.io/g": 1, "x.io/p": 5},
        resourceCountName="x.io/g",
        resourceMemoryPercentageName="x.io/p",
    ) == (1, 0, 5, 0)


@pytest.mark.parametrize("amounts", [{}, wanted(0), wanted(0, 3000, 30), {MLU: 0, MLU_MEMORY: 4}])
def test_a_count_of_zero_asks_for_nothing(amounts):
    assert ask(amounts) is None


@pytest.mark.parametrize(
    ("count", "resource", "value"),
    [
        *((GPU, MEMORY, v) for v in ("1.5", "-1", "16Gi", "16.0Gi", "1Gi", "10e18", "lots")),
        *((GPU, CORES, v) for v in ("101", "-1", "0.5")),
        *((GPU, PERCENT, v) for v in ("101", "-1")),
        *((count, count, v) for count in (GPU, MLU) for v in ("-1", "2147483648", "500m")),
        *((MLU, MLU_MEMORY, v) for v in ("1.5", "-1", "16Gi", "8388608")),
        *((MLU, MLU_CORES, v) for v in ("101", "-1")),
        ("amd.com/gpu", "amd.com/gpucores", "0"),
        (NPU, f"{NPU}-memory", "24577"),
        ("cpu", MEMORY, "3000"),
    ],
)
def test_a_bad_amount_is_invalid_and_names_its_field_and_value(count, resource, value):
    with pytest.raises(InvalidError) as caught:
        ask({count: 1, resource: value}, config={"nvidia": {"memoryFactor": 2}})
    assert type(caught.value) is InvalidError
    assert str(caught.value).startswith(f"limits[{resource}]: {value} ")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hami.io/node-scheduler-policy", "fastest"),
        ("hami.io/gpu-scheduler-policy", "binpack,fastest"),
        ("hami.io/device-scoring-weights", "slot=1,core=1"),
        ("hami.io/device-scoring-weights", "slot=0,core=0,memory=0"),
        ("hami.io/device-scoring-weights", "slot=1,core=-1,memory=3"),
        ("nvidia.com/numa-bind", "yes"),
        ("nvidia.com/vgpu-mode", "vfio"),
    ],
)
def test_a_bad_annotation_is_refused_by_name(key, value):
    with pytest.raises(InvalidError, match=key):
        ask(wanted(), {key: value})


@pytest.mark.parametrize(
    ("amounts", "annotations", "words"),
    [
        ({f"{VGPU}number": 1}, {f"{VGPU}mode": "vfio"}, "mode 'vfio'"),
        ({GPU: 1, MLU: 1}, {}, "cannot ask for both"),
    ],
)
def test_what_we_do_not_handle_says_so(amounts, annotations, words):
    with pytest.raises(UnsupportedError, match=words):
        ask(amounts, annotations)


def test_with_volcanos_plugin_a_list_of_allowed_models_overrides_the_denied():
    lists = {"nvidia.com/use-gputype": "A10", "nvidia.com/nouse-gputype": "A100"}
    assert ask({f"{VGPU}number": 1}, lists).filter.models.deny == ()


def test_only_a_request_for_whole_cards_of_any_kind_may_go_to_an_ordinary_node():
    assert ask(wanted(2), {"hami.io/node-scheduler-policy": "spread"}).plain
    assert not ask(wanted(percent=100)).plain
    assert not ask(wanted(), {"nvidia.com/use-gputype": "A100"}).plain


def test_an_empty_name_in_the_config_file_makes_a_resource_ordinary():
    config = {"awsneuron": {"resourceCountName": ""}}
    assert ask({"aws.amazon.com/neuron": 1}, config=config) is None


def test_a_list_of_chips_replaces_the_built_in_one():
    chip = {"commonWord": "X1", "resourceName": "x.io/npu", "resourceMemoryName": "x.io/mem"}
    chip |= {
        "memoryAllocatable": "900",
        "templates": [{"name": "half", "memory": 450, "aiCore": 2}],
    }
    config = {"vnpus": {"configs": [chip]}}
    assert ask({"x.io/npu": 1, "x.io/mem": 1}, config=config).requests[0].memory_mib == 450
    assert ask({NPU: 1}, config=config) is None


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ([1], "Expected object"),
        ({"kind": "Pod"}, "or its ConfigMap"),
        ({"kind": "ConfigMap", "data": {"x": ""}}, "has no key device-config.yaml"),
        ({"kind": "ConfigMap", "data": {"device-config.yaml": "a: ["}}, r"data\[device-config"),
        ({"nvidia": {"gpuCorePolicy": "always"}}, r"nvidia\.gpuCorePolicy"),
        ({"nvidia": {"defaultCores": 101}}, r"nvidia\.defaultCores"),
        ({"nvidia": {"resourceCountName": 3}}, r"nvidia\.resourceCountName"),
        ({"hygon": {"resourceCountName": GPU}}, "two meanings"),
        ({"vnpus": {"configs": [{"commonWord": "X"}]}}, r"vnpus\[0\].*memoryAllocatable"),
    ],
)
def test_a_bad_config_file_names_its_field(config, words):
    with pytest.raises(InvalidError, match=words):
        read_device_config(config)


def test_the_config_map_is_read_as_it_is():
    data = {"device-config.yaml": "nvidia:\n  defaultMemory: 2000\n"}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "data": data}
    assert ask(wanted(cores=1), config=config_map).requests[0].memory_mib == 2000


def test_settings_that_do_nothing_here_are_warned_of():
    config = {"acme": {}, "nvidia": {"runtimeClassName": "nvidia", "overwriteEnv": False}}
    config["hygon"] = {"memoryFacter": 2, "deviceMemoryScaling": 2, "defaultGPUNum": 1}
    assert read_device_config(config)[1] == [
        "acme: unknown vendor, ignored",
        "nvidia.runtimeClassName: takes effect only through the webhook that routes pods",
        "hygon.memoryFacter: unknown, ignored; did you mean memoryFactor?",
    ]
