"""Accelerator cards that pods share, what pods ask of them, and what they get."""

from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

# Parts of a card are counted in thousandths.
WHOLE = 1000
MOST_CARDS = 64  # on one node

# The slices of a partitioned card that one instance covers: the first, and how many.
Span = tuple[int, int]
# Where a card is cut in one of several fixed geometries, each has this many slice numbers.
GEOMETRY = 128


class Units(Struct, frozen=True, gc=False):
    """The resources in which one vendor's cards are asked for, charged and limited."""

    count: str
    memory: str = ""
    cores: str = ""
    memory_unit_mib: int = 1

    def charge(self, part: int, load: "Load") -> dict[str, int]:
        """In thousandths, like every charge."""
        amounts = {
            self.count: part,
            self.memory: load.memory_mib * 1000 // self.memory_unit_mib,
            self.cores: load.cores * 1000,
        }
        return {name: amount for name, amount in amounts.items() if name and amount}


class Load(Struct, frozen=True, gc=False):
    slots: int = 0
    memory_mib: int = 0
    cores: int = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.slots + other.slots, self.memory_mib + other.memory_mib, self.cores + other.cores
        )

    def __or__(self, other: "Load") -> "Load":
        """The larger of each amount."""
        return Load(
            max(self.slots, other.slots),
            max(self.memory_mib, other.memory_mib),
            max(self.cores, other.cores),
        )


NO_LOAD = Load()


class Profile(Struct, frozen=True, gc=False):
    """A size of hardware partition, and where on the card it may go, best place first."""

    name: str
    memory_mib: int
    cores: int
    spans: tuple[Span, ...] = ()
    # For a size that has no places: how many of the card's slices it takes.
    slices: int = 0
    # What the device plugin calls it, or its geometry.
    id: str = ""

    @property
    def size(self) -> int:
        """A card that registers no memory is partitioned by its cores."""
        return self.memory_mib or self.cores


class Wiring(Enum):
    """Which sets of a node's cards can work together, by their indexes."""

    PAIRS = auto()  # whole modules: 0 and 1, 2 and 3...
    WINGS = auto()  # within 0 to 3 or 4 to 7, or else the same places in both
    RING = auto()  # consecutive
    BLOCKS = auto()  # 4, 8 or 16 consecutive, from a multiple of that number


class Card(Struct, frozen=True, gc=False):
    id: str
    units: Units
    index: int
    model: str
    slots: int
    memory_mib: int
    cores: int
    numa: int = 0
    mode: str = ""
    healthy: bool = True
    cordoned: bool = False
    # Best first. None on a card that is shared in software.
    profiles: tuple[Profile, ...] | None = None
    # Where a request is rounded up to a size that may go anywhere on the card: smallest first.
    sizes: tuple[Profile, ...] = ()
    # Cards with the same number above 0 are on one board or network.
    group: int = 0
    wiring: Wiring | None = None
    minor: str = ""  # its device file's number, for a plugin that must be told

    @property
    def fixes_cores(self) -> bool:
        """Whether memory picks a partition, which then has its profile's cores."""
        return self.profiles is not None and self.memory_mib > 0

    def anonymous(self) -> "Card":
        """Without all that tells it from others of its model."""
        return replace(
            self, id="", index=0, numa=0, healthy=True, cordoned=False, group=0, minor=""
        )

    def part(self, load: Load) -> int:
        """Thousandths of this card: the larger of two fractions. Slots count when neither does."""
        if not (load.memory_mib or load.cores):
            return max(thousandths(load.slots, self.slots), 1)
        memory = thousandths(load.memory_mib, self.memory_mib)
        if self.profiles and self.cores:
            # A profile's cores are rounded up, and seven sevenths must not come to more than one.
            return max(memory, thousandths(load.cores * self.slots // self.cores, self.slots), 1)
        return max(memory, thousandths(load.cores, self.cores), 1)


def thousandths(amount: int, total: int) -> int:
    """Rounded down, so that three thirds fit in a whole."""
    return amount * WHOLE // total if total else 0


class NodeCards(Struct, frozen=True, gc=False):
    cards: tuple[Card, ...] = ()
    # How well two cards are linked, by their ids in sorted order. A missing pair scores 0.
    links: Mapping[tuple[str, str], int] = {}
    # Memory and core resources that the node advertises, so that its kubelet adds them up.
    limits: Mapping[str, int] = {}
    # Resources that count sharing slots on this node, even if its cards could not be read.
    shared: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    # The plugin's own verdict on giving a pod so many cards: the links lost, and those it gets.
    losses: Mapping[int, int] = {}
    gains: Mapping[int, int] = {}


NO_CARDS = NodeCards()


class FailingCards(Struct, frozen=True):
    """These cards of one node have failed several pods lately, so they are chosen last."""

    key: str
    ids: frozenset[str]


class Stage(Enum):
    """When a container runs. An init container runs alone, but for the sidecars before it."""

    INIT = auto()
    SIDECAR = auto()
    APP = auto()


class Container(Struct, frozen=True, gc=False):
    # Counts init containers first.
    index: int
    name: str
    stage: Stage = Stage.APP

    def runs_with(self, other: "Container") -> bool:
        first, second = (self, other) if self.index < other.index else (other, self)
        return first.index == second.index or first.stage is not Stage.INIT


class CardRequest(Struct, frozen=True, gc=False):
    """One container's request. Memory and cores are per card; one of the memory fields is 0."""

    container: Container
    count: int
    memory_mib: int = 0
    memory_percent: int = 0
    cores: int = 0
    # Whether `cores` is a percentage of the number of cores that the card has.
    cores_relative: bool = False
    # Whether it is rounded up to one of the card's sizes.
    rounded: bool = False
    # The number of slices, or of single cores, if the container asked for those.
    slices: int = 0
    # Whether it takes cores from the others on its card, and so needs none to be free.
    urgent: bool = False
    # A card keeps the bits of its holders' marks, and refuses a request that shuns any of them.
    mark: int = 0
    shuns: int = 0

    @property
    def absolute(self) -> tuple[int, int]:
        """The memory and cores that this takes whatever the card."""
        return self.memory_mib, 0 if self.cores_relative else self.cores

    def crowds(self, other: "CardRequest") -> bool:
        """Whether it is the other, or runs beside it and takes at least as much of any card."""
        return self is other or (
            Stage.INIT not in (self.container.stage, other.container.stage)
            and self.memory_mib >= other.memory_mib
            and self.memory_percent >= other.memory_percent
            and self.cores >= other.cores
            and (self.slices, self.shuns) == (other.slices, other.shuns)
        )

    def size_on(self, card: Card) -> Profile | None:
        """The smallest of the card's sizes that will do."""
        fitting = (
            size
            for size in card.sizes
            if self.slices in (0, size.slices)
            and size.memory_mib >= self.memory_mib
            and size.cores >= self.cores
        )
        return next(fitting, None)

    def partition_on(self, card: Card) -> int:
        """The least size of a partition for this."""
        memory_mib, cores = self.on(card)
        return memory_mib if card.memory_mib else cores

    def on(self, card: Card) -> tuple[int, int]:
        """The memory and cores that this takes of a card."""
        if self.rounded and card.sizes:
            size = self.size_on(card) or card
            return size.memory_mib, size.cores
        memory_mib = self.memory_mib
        if self.memory_percent:  # never 0, which a device plugin takes for no limit
            memory_mib = max(card.memory_mib * self.memory_percent // 100, 1)
        cores = max(card.cores * self.cores // 100, 1) if self.cores_relative else self.cores
        return memory_mib, cores


class NameFilter(Struct, frozen=True, gc=False):
    """An empty list says nothing."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.allow or self.deny)


class CardFilter(Struct, frozen=True, gc=False):
    # Upper-case substrings of a model's name.
    models: NameFilter = NameFilter()
    ids: NameFilter = NameFilter()
    modes: tuple[str, ...] = ()

    def admits_type(self, card: Card) -> bool:
        model = card.model.upper()
        return (
            (not self.modes or card.mode in self.modes)
            and (not self.models.allow or any(word in model for word in self.models.allow))
            and not any(word in model for word in self.models.deny)
        )


class Prefer(Enum):
    FULLEST = auto()
    EMPTIEST = auto()
    HIGHEST_NUMA = auto()


class CardPolicy(Struct, frozen=True, gc=False):
    """A pod's own wishes. Where it has none, the choice is the one that strands least."""

    node: Prefer | None = None
    cards: tuple[Prefer, ...] = ()
    # What "full" means: the weights of slots, cores and memory.
    weights: tuple[int, int, int] = (1, 1, 1)
    best_linked: bool = False
    idle_only: bool = False
    same_numa: bool = False
    # Pods with the same name here never share a card.
    apart: str = ""
    # These are the vendor's rules, and no pod's wishes.
    same_cards: bool = False  # for all the pod's containers
    wired: bool = False  # only some sets of cards will do
    idle_group: bool = False  # no card in the group may be in use
    one_group: bool = False  # a node is better if one group has all the cards
    rated: bool = False  # nodes are ranked by their losses or gains


class CardAsk(Struct, frozen=True, cache_hash=True):
    """All that a pod asks of one vendor's cards."""

    units: Units
    requests: tuple[CardRequest, ...]
    filter: CardFilter = CardFilter()
    policy: CardPolicy = CardPolicy()
    # The pod's totals of the resources in NodeCards.limits, as its spec writes them.
    totals: tuple[tuple[str, int], ...] = ()
    # Whether it asks for whole cards and no more, which a node that shares none can give too.
    plain: bool = False
    # For whoever writes the allocation: how many containers the pod has, and its vendor's rules.
    containers: int = 1
    protocol: Hashable = None

    def least_charge(self, card: Card | None) -> dict[str, int]:
        """What it costs at least on cards like this one, or on cards of any size."""
        shares = [
            Share(request.container, "", *(request.on(card) if card else request.absolute))
            for request in self.requests
            for _ in range(min(request.count, MOST_CARDS))
        ]
        load = peak_loads(shares)[""]
        if card and card.fixes_cores:
            load = replace(load, cores=0)
        part = card.part(load) if card else 1
        return self.units.charge(part, load)


class Share(Struct, frozen=True, gc=False):
    """One container's part of one card."""

    container: Container
    card: str
    memory_mib: int
    cores: int
    profile: str = ""
    span: Span | None = None
    # Once the partition has been made: its UUID, and its GPU and compute instance ids.
    instance: tuple[str, int, int] | None = None


def peak_loads(shares: Iterable[Share]) -> dict[str, Load]:
    """The most that one pod's shares take of each card at any time. Shares come in spec order."""
    lasting: dict[str, Load] = {}
    peaks: dict[str, Load] = {}
    made: set[tuple[str, Span]] = set()
    for share in shares:
        if share.span:
            if (share.card, share.span) in made:  # an init container has passed it on
                continue
            made.add((share.card, share.span))
        load = lasting.get(share.card, NO_LOAD) + Load(1, share.memory_mib, share.cores)
        peaks[share.card] = peaks.get(share.card, NO_LOAD) | load
        # A partition exists for as long as its pod does.
        if share.container.stage is not Stage.INIT or share.span:
            lasting[share.card] = load
    return peaks
