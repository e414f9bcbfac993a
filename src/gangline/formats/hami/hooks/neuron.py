"""AWS Neuron devices. Their cores are numbered, so they are booked as partitions."""

from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Given, Hook, commas
from gangline.formats.hami.protocol import LARGEST
from gangline.formats.hami.registers import Host
from gangline.formats.hami.stated import Stated
from gangline.model.cards import Card, CardRequest, Profile, Share, Wiring
from gangline.model.errors import InvalidError

_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_MOST_CORES = 31  # an allocation has them as the bits of a 32-bit number


class Neuron(Hook):
    def cards(self, host: Host) -> list[Card]:
        vendor = self.vendor
        cores = max(host.capacity.get(vendor.cores, 0) // host.capacity[vendor.count], 1)
        if cores > _MOST_CORES:
            raise InvalidError(vendor.cores, f"a device may have at most {_MOST_CORES}")
        profiles = tuple(
            Profile(
                f"{n} of {cores} cores", 0, n, tuple((at, n) for at in range(0, cores - n + 1, n))
            )
            for n in sorted({1, min(2, cores), cores})
        )
        ring = "inf" in host.labels.get(_INSTANCE_TYPE, "").lower()
        wiring = Wiring.RING if ring else Wiring.BLOCKS
        return [
            replace(card, slots=cores, cores=cores, profiles=profiles, wiring=wiring)
            for card in super().cards(host)
        ]

    def request(self, stated: Stated, annotations: Annotations) -> CardRequest | None:
        vendor = self.vendor
        count, cores = (stated.number(name, LARGEST) or 0 for name in (vendor.count, vendor.cores))
        whole = CardRequest(stated.container, count, cores=100, cores_relative=True)
        if count or not cores:
            return whole if count else None
        if cores <= 2:
            return CardRequest(stated.container, 1, cores=cores, slices=cores)
        if cores % 2:
            raise stated.invalid(vendor.cores, "is neither 1 nor even")
        return replace(whole, count=cores // 2, slices=cores)

    def written(self, given: Given, share: Share) -> Share:
        first, size = share.span or (0, 0)
        return replace(share, cores=((1 << size) - 1) << first)

    def read(self, shares: list[Share], annotations: Annotations) -> list[Share]:
        return [_from_mask(share) if share.cores else share for share in shares]

    def annotations(self, given: Given) -> dict[str, str]:
        """The plugin is given the numbers of devices, or of cores if the pod asked for those."""
        ids: list[int] = []
        for request in given.ask.requests:
            own = given.by_container()[request.container.index]
            places = [(given.cards[share.card], share.span or (0, 0)) for share in own]
            cores = [card.index * card.cores + at + i for card, (at, n) in places for i in range(n)]
            ids += sorted(cores)[: request.slices] or sorted(card.index for card, _ in places)
        annotations = {
            "AWS_NEURON_IDS": commas(ids),
            "NEURON_ALLOCATED": "false",
            "NEURON_ALLOC_TIME": given.nanoseconds,
            "aws.amazon.com/predicate-node": given.node,
        }
        by_cores = any(request.slices for request in given.ask.requests)
        return annotations | ({"NEURON_RESOURCE_TYPE": self.vendor.cores} if by_cores else {})


def _from_mask(share: Share) -> Share:
    first = (share.cores & -share.cores).bit_length() - 1
    size = share.cores.bit_length() - first
    return replace(share, memory_mib=0, cores=size, span=(first, size))
