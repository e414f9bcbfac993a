"""What there is to say about a vendor's device plugin. `vendors.py` says it of each."""

from msgspec import Struct

from gangline.model.cards import Units, Wiring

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
    cores: int = 100


class Template(Struct, frozen=True):
    name: str
    memory: int


class Geometry(Struct, frozen=True):
    """This is one way to cut the cards of some models into MIG instances, listed in order."""

    models: tuple[str, ...]
    name: str
    instances: tuple[Template, ...]


class Edits(Struct, frozen=True):
    """These are the device config's settings for the webhook."""

    # For a container that names memory or cores, and no count.
    default_count: int = 0
    runtime_class: str = ""
    core_policy: str = ""
    # Whether a container that asks for no card is kept from seeing all of them.
    hides_cards: bool = False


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
    # Its row in `hooks/table.py`, if it needs code, and the annotations that only the hook reads.
    hook: str = ""
    pod_keys: tuple[str, ...] = ()
    node_keys: tuple[str, ...] = ()
    # What it would take to support this vendor, when we do not.
    unsupported: str = ""
    # The resources under which other device plugins would offer the same cards.
    rivals: tuple[str, ...] = ()

    # The node annotations that list cards and score their links, or else how to count cards.
    register: str = ""
    links: str = ""
    counted: Counted | None = None
    # The node annotations with the plugin's own losses and gains, by number of cards.
    ratings: tuple[str, str] = ("", "")
    # The key in a card's `custominfo` that names its board or network.
    group_key: str = ""
    groups_are_boards: bool = False
    wiring: Wiring | None = None
    geometries: tuple[Geometry, ...] = ()

    # The numbers of cards that a container may ask for, if not any.
    counts: tuple[int, ...] = ()
    # Whether a count alone means whole cards, which a node that registers none can give too.
    counts_whole: bool = True
    # Whether a container may leave out the count.
    implies_count: bool = False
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
    # The device config's `superPod`, `hamiVnpuCore` and `sgpuTopologyAware`.
    modules: bool = False
    soft: bool = False
    prefers_one_group: bool = False

    edits: Edits = Edits()
    # The environment variable, and its value, with which a container sees no card.
    hidden: tuple[str, str] = ("", "")

    # Pod annotations: the allow and deny lists, and the mode.
    model_keys: tuple[str, str] = ("", "")
    id_keys: tuple[str, str] = ("", "")
    more_id_keys: tuple[str, str] = ("", "")
    mode_key: str = ""
    modes: tuple[str, ...] = ()
    numa_key: str = ""

    # Pod annotations that carry the allocation.
    stem: str = ""
    allocated_as: str = ""  # where the key does not follow from the stem
    writes_to_allocate: bool = True
    writes_model: bool = False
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
        return self.allocated_as or f"hami.io/{self.stem}-devices-allocated"

    @property
    def to_allocate_key(self) -> str:
        if self.volcano:
            return "volcano.sh/devices-to-allocate"
        return f"hami.io/{self.stem}-devices-to-allocate"

    @property
    def wish_keys(self) -> tuple[str, ...]:
        """The pod annotations that bear on a request."""
        lists = (*self.model_keys, *self.id_keys, *self.more_id_keys)
        return tuple(filter(None, (*lists, self.mode_key, self.numa_key, *self.pod_keys)))

    @property
    def sizes(self) -> tuple[str, ...]:
        """The resources that say how large a share is."""
        return tuple(filter(None, (self.memory, self.percentage, self.cores)))

    @property
    def details(self) -> tuple[str, ...]:
        """The resources that describe a share. Most nodes do not advertise them."""
        return tuple(filter(None, (self.memory, self.cores, self.percentage, self.priority)))
