"""What a hook may change. Each method's default is what most vendors do."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Struct

from gangline.formats.hami import registers
from gangline.formats.hami.protocol import Vendor
from gangline.formats.hami.registers import Host
from gangline.formats.hami.stated import Stated, field, usual_request
from gangline.model.cards import Card, CardAsk, CardPolicy, CardRequest, Share
from gangline.model.errors import UnsupportedError

Annotations = Mapping[str, str]


class Given(Struct, frozen=True):
    """These are the shares with which a pod is about to be bound."""

    node: str
    cards: Mapping[str, Card]
    shares: Sequence[Share]
    ask: CardAsk
    now: float

    @property
    def seconds(self) -> str:
        return str(int(self.now))

    @property
    def nanoseconds(self) -> str:
        return str(int(self.now * 1e6) * 1000)

    def by_container(self) -> list[list[Share]]:
        """Every container has its place, init containers first."""
        segments: list[list[Share]] = [[] for _ in range(self.ask.containers)]
        for share in self.shares:
            segments[share.container.index].append(share)
        return segments

    def last_indexes(self) -> str:
        """These are the last container's cards, for a plugin that reads only one list."""
        last = self.by_container()[self.shares[-1].container.index]
        return commas(self.cards[share.card].index for share in last)


class Edit(Struct):
    """The webhook sets these in one container, and the annotations where its pod lacks them."""

    limits: dict[str, int] = {}
    env: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Hook:
    """Methods that read may raise InvalidError, except `read`."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    def cards(self, host: Host) -> list[Card]:
        vendor = self.vendor
        if vendor.counted:
            return registers.to_cards(vendor, registers.implied(vendor, vendor.counted, host))
        listed = registers.registered(vendor, host.annotations[vendor.register])
        return registers.to_cards(vendor, listed)

    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        return usual_request(self.vendor, stated)

    def modes(self, wanted: str) -> tuple[str, ...]:
        """The modes of the cards that a pod with this annotation may have, or none for any."""
        modes = tuple(known for known in self.vendor.modes if known in wanted)
        if wanted.strip() and not modes:
            problem = f"mode {wanted.strip()[:80]!r} is not supported"
            raise UnsupportedError(field(self.vendor.mode_key), problem)
        return modes

    def policy(self, policy: CardPolicy, annotations: Annotations) -> CardPolicy:
        return policy

    def edit(self, stated: Stated, request: CardRequest) -> Edit:
        return Edit()

    def written(self, given: Given, share: Share) -> Share:
        """The share with the id, memory and cores that go into the allocation."""
        return share

    def read(self, shares: list[Share], annotations: Annotations) -> list[Share]:
        """This is the reverse of `written` and `annotations`."""
        return shares

    def annotations(self, given: Given) -> dict[str, str]:
        """What the device plugin reads beside the allocation."""
        return {}


def commas(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def without_zeros(**fields: object) -> dict[str, object]:
    """Go's `omitempty`."""
    return {name: value for name, value in fields.items() if value}
