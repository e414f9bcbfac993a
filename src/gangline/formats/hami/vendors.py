"""One row per kind of card. Everything that differs between vendors is here."""

from collections.abc import Iterable

from msgspec import Struct

from gangline.model.cards import Units

# The protocol's numbers are 32-bit.
LARGEST = 2**31 - 1


class Lock(Struct, frozen=True):
    """A node annotation that admits one pod at a time between its Binding and its start."""

    key: str
    names_pod: bool
    expiry_seconds: int


HAMI_LOCK = Lock("hami.io/mutex.lock", names_pod=True, expiry_seconds=300)
CAMBRICON_LOCK = Lock("cambricon.com/dsmlu.lock", names_pod=False, expiry_seconds=120)
VOLCANO_LOCK = Lock("hamivgpu", names_pod=False, expiry_seconds=300)
LOCKS = (HAMI_LOCK, CAMBRICON_LOCK, VOLCANO_LOCK)


class Counted(Struct, frozen=True):
    """Cards that a node does not list: they are implied by its capacity."""

    infix: str
    slots: int
    # 0 when the node's capacity states memory and cores, which are then divided among cards.
    memory_mib: int = 0


class Template(Struct, frozen=True):
    name: str
    memory: int


class Vendor(Struct, frozen=True):
    """A vendor's row names the resources and annotations that its device plugin uses."""

    word: str
    # Resource names.
    count: str
    memory: str = ""
    cores: str = ""
    percentage: str = ""
    priority: str = ""
    # Where the device config file names the first three.
    section: str = ""
    config_keys: tuple[str, ...] = ("resourceCountName", "resourceMemoryName", "resourceCoreName")
    # What it would take to support this vendor, when we do not.
    unsupported: str = ""
    # The resources under which other device plugins would offer the same cards.
    rivals: tuple[str, ...] = ()

    # The node annotations that list cards and score their links, or else how to count cards.
    register: str = ""
    links: str = ""
    counted: Counted | None = None

    memory_unit_mib: int = 1
    default_memory_mib: int = 0
    default_percent: int = 100
    default_cores: int = 0
    # A container that asks for whole memory and names no cores gets all of them.
    whole_is_exclusive: bool = False
    # A container with several cards gets all the cores of each.
    several_are_whole: bool = False
    cores_relative: bool = False
    # Memory is rounded up to one of these. The last has no name, and is the whole card.
    templates: tuple[Template, ...] = ()
    largest_request_mib: int = LARGEST

    # Pod annotations: the allow and deny lists, and the mode.
    model_keys: tuple[str, str] = ("", "")
    id_keys: tuple[str, str] = ("", "")
    mode_key: str = ""
    modes: tuple[str, ...] = ()
    numa_key: str = ""

    # Pod annotations that carry the allocation.
    stem: str = ""
    writes_model: bool = False
    writes_profile: bool = False
    lock: Lock | None = HAMI_LOCK
    # Volcano's plugin has its own spelling of registrations and allocations.
    volcano: bool = False

    @property
    def units(self) -> Units:
        return Units(self.count, self.memory, self.cores, self.memory_unit_mib)

    @property
    def domain(self) -> str:
        return "volcano.sh" if self.volcano else "hami.io"

    @property
    def allocated_key(self) -> str:
        if self.volcano:
            return "volcano.sh/vgpu-ids-new"
        return f"hami.io/{self.stem}-devices-allocated"

    @property
    def to_allocate_key(self) -> str:
        if self.volcano:
            return "volcano.sh/devices-to-allocate"
        return f"hami.io/{self.stem}-devices-to-allocate"

    @property
    def details(self) -> tuple[str, ...]:
        """The resources that describe a share. Most nodes do not advertise them."""
        return tuple(filter(None, (self.memory, self.cores, self.percentage, self.priority)))


def _keys(domain: str, noun: str, deny: str = "nouse") -> tuple[str, str]:
    return f"{domain}/use-{noun}", f"{domain}/{deny}-{noun}"


def iluvatar(word: str) -> Vendor:
    return Vendor(
        word,
        f"iluvatar.ai/{word}-vgpu",
        f"iluvatar.ai/{word}.vMem",
        f"iluvatar.ai/{word}.vCore",
        section="iluvatars",
        register=f"hami.io/node-{word}-register",
        memory_unit_mib=256,
        several_are_whole=True,
        id_keys=_keys("hami.io", f"{word}-uuid", "no-use"),
        stem=word,
    )


def ascend(
    word: str, whole_mib: int, templates: dict[str, int], capacity_mib: int = 0, pairs: bool = False
) -> Vendor:
    by_size = sorted(templates.items(), key=lambda template: template[1])
    return Vendor(
        word,
        f"huawei.com/{word}",
        f"huawei.com/{word}-memory",
        f"huawei.com/{word}-core",
        section="vnpus",
        config_keys=("resourceName", "resourceMemoryName", "resourceCoreName"),
        unsupported="cards that are allocated in pairs" if pairs else "",
        register=f"hami.io/node-register-{word}",
        templates=(*(Template(*template) for template in by_size), Template("", whole_mib)),
        largest_request_mib=max(capacity_mib, whole_mib),
        id_keys=_keys("hami.io", f"{word}-uuid", "no-use"),
        mode_key="huawei.com/vnpu-mode",
        stem=word,
    )


def _slots_only(word: str, count: str, short: str) -> Vendor:
    domain = count.partition("/")[0]
    return Vendor(
        word,
        count,
        section=word.lower(),
        register=f"hami.io/node-{short}-register",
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
    rivals=_OLDER_VOLCANO,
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
        modes=("hami-core", "mps"),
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
        writes_profile=True,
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
    _slots_only("Vastai", "vastaitech.com/va", "va"),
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
    ascend("Ascend910C", 65536, _ASCEND_64, pairs=True),
    ascend("Ascend310P", 21527, {"vir01": 3072, "vir02": 6144, "vir04": 12288}, 24576),
    Vendor(
        "Mthreads",
        "mthreads.com/vgpu",
        "mthreads.com/sgpu-memory",
        "mthreads.com/sgpu-core",
        section="mthreads",
        unsupported="one card for all of a pod's containers",
    ),
    Vendor(
        "XPU",
        "kunlunxin.com/vxpu",
        "kunlunxin.com/vxpu-memory",
        section="kunlun",
        config_keys=_SHARED_KEYS,
        unsupported="one slice size per card, and Kunlun's card topology",
    ),
    Vendor("kunlun", "kunlunxin.com/xpu", section="kunlun", unsupported="Kunlun's card topology"),
    Vendor(
        "Metax-SGPU",
        "metax-tech.com/sgpu",
        "metax-tech.com/vmemory",
        "metax-tech.com/vcore",
        section="metax",
        config_keys=_SHARED_KEYS,
        unsupported="matching the QoS classes of pods on a card",
    ),
    Vendor(
        "Enflame",
        "enflame.com/drs-gcu",
        "enflame.com/gcu-memory",
        "enflame.com/gcu-core",
        section="enflame",
        config_keys=("resourceNameDRSGCU", "resourceNameGCUMemory", "resourceNameGCUCore"),
        unsupported="Enflame's slice profiles",
    ),
    Vendor(
        "AWSNeuron",
        "aws.amazon.com/neuron",
        cores="aws.amazon.com/neuroncore",
        section="awsneuron",
        unsupported="contiguous, aligned ranges of devices and cores",
    ),
)


class Vendors:
    """The rows in force, indexed."""

    def __init__(self, rows: Iterable[Vendor]) -> None:
        self.rows = tuple(row for row in rows if row.count)
        self.supported = tuple(row for row in self.rows if not row.unsupported)
        self.by_resource = {name: row for row in self.rows for name in (row.count, *row.details)}
        self.details = frozenset(name for row in self.supported for name in row.details)


DEFAULT_VENDORS = Vendors(ROWS)
