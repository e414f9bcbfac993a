"""One row per kind of card. What a row cannot say about a vendor is in `hooks/`."""

from collections.abc import Iterable, Mapping

from gangline.formats.hami.protocol import (
    CAMBRICON_LOCK,
    VOLCANO_LOCK,
    Counted,
    Edits,
    Template,
    Vendor,
)
from gangline.model.cards import Wiring


def _keys(domain: str, noun: str, deny: str = "nouse") -> tuple[str, str]:
    return f"{domain}/use-{noun}", f"{domain}/{deny}-{noun}"


def iluvatar(word: str) -> Vendor:
    return Vendor(
        word,
        f"iluvatar.ai/{word}-vgpu",
        f"iluvatar.ai/{word}.vMem",
        f"iluvatar.ai/{word}.vCore",
        section="iluvatars",
        hook="iluvatar",
        register=f"hami.io/node-{word}-register",
        memory_unit_mib=256,
        several_are_whole=True,
        id_keys=_keys("hami.io", f"{word}-uuid", "no-use"),
        stem=word,
    )


def ascend(word: str, whole_mib: int, templates: dict[str, int], capacity_mib: int = 0) -> Vendor:
    by_size = sorted(templates.items(), key=lambda template: template[1])
    return Vendor(
        word,
        f"huawei.com/{word}",
        f"huawei.com/{word}-memory",
        f"huawei.com/{word}-core",
        section="vnpus",
        config_keys=("resourceName", "resourceMemoryName", "resourceCoreName"),
        hook="ascend",
        node_keys=("hami-vnpu-core",),
        group_key="NetworkID" if word.startswith("Ascend910") else "",
        prefers_one_group=word.startswith("Ascend910"),
        wiring=Wiring.PAIRS if word == "Ascend910C" else None,
        modules=word == "Ascend910C",
        hidden=("ASCEND_VISIBLE_DEVICES", ""),
        register=f"hami.io/node-register-{word}",
        templates=(*(Template(*template) for template in by_size), Template("", whole_mib)),
        largest_request_mib=max(capacity_mib, whole_mib),
        id_keys=_keys("hami.io", f"{word}-uuid", "no-use"),
        mode_key="huawei.com/vnpu-mode",
        stem=word,
    )


def _slots_only(word: str, count: str, short: str, board_key: str = "") -> Vendor:
    domain = count.partition("/")[0]
    return Vendor(
        word,
        count,
        section=word.lower(),
        register=f"hami.io/node-{short}-register",
        group_key=board_key,
        groups_are_boards=bool(board_key),
        prefers_one_group=bool(board_key),
        default_percent=0,
        id_keys=_keys(domain, "gpuuuid"),
        stem=word,
    )


_OLDER_VOLCANO = ("volcano.sh/gpu-number", "volcano.sh/gpu-memory")

NVIDIA = Vendor(
    "NVIDIA",
    "nvidia.com/gpu",
    "nvidia.com/gpumem",
    "nvidia.com/gpucores",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/priority",
    section="nvidia",
    hook="nvidia",
    rivals=_OLDER_VOLCANO,
    edits=Edits(default_count=1),
    hidden=("NVIDIA_VISIBLE_DEVICES", "none"),
    register="hami.io/node-nvidia-register",
    links="hami.io/node-nvidia-score",
    whole_is_exclusive=True,
    model_keys=_keys("nvidia.com", "gputype"),
    id_keys=_keys("nvidia.com", "gpuuuid"),
    mode_key="nvidia.com/vgpu-mode",
    modes=("hami-core", "mig", "mps"),
    numa_key="nvidia.com/numa-bind",
    stem="vgpu",
)

_ASCEND_64 = {"vir05_1c_16g": 16384, "vir10_3c_32g": 32768}
_SHARED_KEYS = ("resourceVCountName", "resourceVMemoryName", "resourceVCoreName")

ROWS = (
    NVIDIA,
    Vendor(
        "NVIDIA",
        "volcano.sh/vgpu-number",
        "volcano.sh/vgpu-memory",
        "volcano.sh/vgpu-cores",
        "volcano.sh/vgpu-memory-percentage",
        rivals=(NVIDIA.count, *_OLDER_VOLCANO),
        register="volcano.sh/node-vgpu-register",
        model_keys=NVIDIA.model_keys,
        id_keys=("volcano.sh/vgpu-use-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid"),
        mode_key="volcano.sh/vgpu-mode",
        modes=NVIDIA.modes,
        hook="volcano",
        counts_whole=False,
        implies_count=True,
        allocated_as="volcano.sh/vgpu-ids-new",
        lock=VOLCANO_LOCK,
        volcano=True,
    ),
    Vendor(
        "Volcano's older GPU sharing",
        _OLDER_VOLCANO[0],
        _OLDER_VOLCANO[1],
        unsupported="its vgpu plugin, and volcano.sh/vgpu-number in place of this resource",
    ),
    Vendor(
        "MLU",
        "cambricon.com/vmlu",
        "cambricon.com/mlu.smlu.vmemory",
        "cambricon.com/mlu.smlu.vcore",
        section="cambricon",
        counted=Counted("cambricon-mlu", slots=100),
        memory_unit_mib=256,
        default_cores=100,
        model_keys=_keys("cambricon.com", "mlutype"),
        id_keys=_keys("cambricon.com", "gpuuuid"),
        stem="cambricon-mlu",
        hook="cambricon",
        lock=CAMBRICON_LOCK,
    ),
    Vendor(
        "DCU",
        "hygon.com/dcunum",
        "hygon.com/dcumem",
        "hygon.com/dcucores",
        section="hygon",
        register="hami.io/node-dcu-register",
        default_cores=100,
        model_keys=_keys("hygon.com", "dcutype"),
        id_keys=_keys("hygon.com", "gpuuuid"),
        stem="dcu",
    ),
    Vendor(
        "AMD",
        "amd.com/gpu",
        "amd.com/gpumem",
        "amd.com/gpucores",
        section="amd",
        register="hami.io/node-amd-register",
        default_cores=100,
        cores_relative=True,
        model_keys=_keys("amd.com", "gputype"),
        id_keys=_keys("amd.com", "gpu-uuid"),
        stem="amd",
        writes_model=True,
    ),
    _slots_only("Biren", "birentech.com/gpu", "biren"),
    _slots_only("Vastai", "vastaitech.com/va", "va", board_key="AIC"),
    Vendor(
        "GCU",
        "enflame.com/gcu",
        section="enflame",
        config_keys=("resourceNameGCU",),
        counted=Counted("GCU", slots=1, memory_mib=100),
        default_cores=100,
        stem="enflame-gcu",
        lock=None,
    ),
    Vendor(
        "Metax-GPU",
        "metax-tech.com/gpu",
        section="metax",
        counted=Counted("metax", slots=1, memory_mib=65536),
        default_cores=100,
        ratings=("metax-tech.com/gpu.topology.losses", "metax-tech.com/gpu.topology.scores"),
        stem="metax-gpu",
        lock=None,
    ),
    *map(iluvatar, ("MR-V100", "MR-V50", "BI-V100", "BI-V150")),
    ascend("Ascend910A", 32768, {"vir02": 2184, "vir04": 4369, "vir08": 8738, "vir16": 17476}),
    ascend(
        "Ascend910B2", 65536, {"vir03_1c_8g": 8192, "vir06_1c_16g": 16384, "vir12_3c_32g": 32768}
    ),
    ascend("Ascend910B3", 65536, _ASCEND_64),
    ascend("Ascend910B4-1", 65536, _ASCEND_64),
    ascend("Ascend910B4", 32768, {"vir05_1c_8g": 8192, "vir10_3c_16g": 16384}),
    ascend("Ascend910C", 65536, _ASCEND_64),
    ascend("Ascend310P", 21527, {"vir01": 3072, "vir02": 6144, "vir04": 12288}, 24576),
    Vendor(
        "Mthreads",
        "mthreads.com/vgpu",
        "mthreads.com/sgpu-memory",
        "mthreads.com/sgpu-core",
        section="mthreads",
        hook="mthreads",
        counted=Counted("mthreads", slots=100, cores=16),
        memory_unit_mib=512,
        id_keys=_keys("mthreads.ai", "gpuuuid"),
        stem="mthreads-vgpu",
        writes_to_allocate=False,
        lock=None,
    ),
    Vendor(
        "XPU",
        "kunlunxin.com/vxpu",
        "kunlunxin.com/vxpu-memory",
        section="kunlun",
        config_keys=_SHARED_KEYS,
        hook="kunlun-shared",
        register="hami.io/node-register-xpu",
        wiring=Wiring.WINGS,
        counts=(1, 2, 4, 8),
        counts_whole=False,
        largest_request_mib=98304,
        id_keys=_keys("hami.io", "xpu-uuid", "no-use"),
        more_id_keys=_keys("baidu.com", "gpuuuid"),
        stem="xpu",
    ),
    Vendor(
        "kunlun",
        "kunlunxin.com/xpu",
        section="kunlun",
        hook="kunlun",
        counted=Counted("kunlun", slots=1, memory_mib=98304),
        wiring=Wiring.WINGS,
        counts=(1, 2, 4, 8),
        default_cores=100,
        id_keys=_keys("hami.io", "xpu-uuid", "no-use"),
        more_id_keys=_keys("baidu.com", "gpuuuid"),
        allocated_as="hami.io/kunlun-allocated",
        writes_to_allocate=False,
        lock=None,
    ),
    Vendor(
        "Metax-SGPU",
        "metax-tech.com/sgpu",
        "metax-tech.com/vmemory",
        "metax-tech.com/vcore",
        section="metax",
        config_keys=_SHARED_KEYS,
        hook="metax",
        pod_keys=tuple(
            f"metax-tech.com/sgpu-{name}" for name in ("qos-policy", "app-class", "topology-aware")
        ),
        register="metax-tech.com/node-gpu-devices",
        group_key="linkZone",
        counts_whole=False,
        memory_unit_mib=1024,
        default_cores=100,
        id_keys=_keys("metax-tech.com", "gpuuuid"),
        stem="metax-sgpu",
    ),
    Vendor(
        "Enflame",
        "enflame.com/drs-gcu",
        "enflame.com/gcu-memory",
        "enflame.com/gcu-core",
        section="enflame",
        config_keys=("resourceNameDRSGCU", "resourceNameGCUMemory", "resourceNameGCUCore"),
        hook="enflame",
        register="enflame.com/gcu-drs-capacity",
        counts_whole=False,
        implies_count=True,
        id_keys=_keys("enflame.com", "gpuuuid"),
        stem="enflame-vgpu",
        writes_to_allocate=False,
        lock=None,
    ),
    Vendor(
        "AWSNeuron",
        "aws.amazon.com/neuron",
        cores="aws.amazon.com/neuroncore",
        section="awsneuron",
        hook="neuron",
        counted=Counted("AWSNeuron", slots=1),
        wiring=Wiring.BLOCKS,
        implies_count=True,
        id_keys=_keys("aws.amazon.com", "neuron-uuid"),
        stem="aws-neuron",
        writes_to_allocate=False,
        lock=None,
    ),
)


class Vendors:
    """The rows in force, indexed, with the settings that hold for all of them."""

    def __init__(
        self,
        rows: Iterable[Vendor],
        policies: Mapping[str, str] | None = None,
        node_labels: Mapping[str, str] | None = None,
    ) -> None:
        self.rows = tuple(row for row in rows if row.count)
        self.supported = tuple(row for row in self.rows if not row.unsupported)
        self.by_resource = {name: row for row in self.rows for name in (row.count, *row.details)}
        self.details = frozenset(name for row in self.supported for name in row.details)
        # The policy annotations of a pod that has none of its own.
        self.policies = dict(policies or {})
        # Only the cards of nodes with these labels take new pods.
        self.node_labels = dict(node_labels or {})


DEFAULT_VENDORS = Vendors(ROWS)
