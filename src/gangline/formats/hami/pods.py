"""The cards in a Pod, and in its group."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gangline.formats import keys
from gangline.formats.hami import requests
from gangline.formats.hami.allocations import has_failed, read_shares
from gangline.formats.hami.requests import read_ask
from gangline.formats.hami.stated import Stated
from gangline.formats.hami.vendors import Vendors
from gangline.formats.pod_wire import PodObject, PodSpec
from gangline.model.cards import CardAsk, Container, Stage
from gangline.model.errors import InvalidError, UnsupportedError
from gangline.model.groups import Group
from gangline.model.pods import Grant, Held
from gangline.model.quantity import Resources
from gangline.model.reasons import Reason, Refusal


class Asked(NamedTuple):
    cards: CardAsk | None
    refusal: Refusal | None
    # The resources that are not to be taken from a node's allocatable.
    uncounted: frozenset[str]


class PodCards:
    """This reader finds the cards that a pod asks for, and those that it holds."""

    def __init__(self, vendors: Vendors) -> None:
        self._vendors = vendors
        self._allocation_keys = frozenset(vendor.allocated_key for vendor in vendors.supported)
        self._wish_keys = frozenset(requests.POLICY_KEYS).union(
            *(vendor.wish_keys for vendor in vendors.supported)
        )

    def wishes(self, annotations: Mapping[str, str]) -> dict[str, str] | None:
        """The annotations that `asked` depends on."""
        if self._wish_keys.isdisjoint(annotations):
            return None
        wanted = self._wish_keys
        if requests.GROUP_POLICY in annotations:
            wanted |= {keys.GROUP_NAME}
        return {key: annotations[key] for key in sorted(wanted.intersection(annotations))}

    def asked(self, pod: PodObject) -> Asked:
        vendors, stated, meta = self._vendors, containers_of(pod.spec), pod.metadata
        name = meta.annotations.get(keys.GROUP_NAME)
        group = f"{meta.namespace}/{name}" if name else ""
        try:
            return Asked(read_ask(vendors, stated, meta.annotations, group), None, vendors.details)
        except InvalidError as error:
            reason = Reason.UNSUPPORTED if isinstance(error, UnsupportedError) else Reason.INVALID
            refusal = Refusal(reason, str(error))
        # Annotations can be edited, and that must not make a running pod any cheaper.
        with suppress(InvalidError):
            return Asked(read_ask(vendors, stated, {}), refusal, vendors.details)
        unreadable = {
            name
            for one in stated
            for name in one.amounts
            if name in vendors.by_resource and not one.is_number(name)
        }
        return Asked(None, refusal, vendors.details | unreadable)

    def held(self, pod: PodObject) -> tuple[Grant, ...]:
        """Anyone can write an allocation, so it means nothing until the pod is bound."""
        annotations = pod.metadata.annotations
        if not pod.spec.node_name or self._allocation_keys.isdisjoint(annotations):
            return ()
        initialized = pod.status.condition("Initialized")
        shares = read_shares(self._vendors, containers_of(pod.spec), annotations)
        done = initialized is not None and initialized.status == "True"
        return (Held(shares, done, has_failed(annotations)),)


def containers_of(spec: PodSpec) -> list[Stated]:
    stated: list[Stated] = []
    for field, containers in (
        ("initContainers", spec.init_containers),
        ("containers", spec.containers),
    ):
        for i, container in enumerate(containers):
            stage = Stage.SIDECAR if container.is_sidecar else Stage.INIT
            stated.append(
                Stated(
                    Container(
                        len(stated), container.name, Stage.APP if field == "containers" else stage
                    ),
                    f"spec.{field}[{i}].resources.limits",
                    container.resources.requests | container.resources.limits,
                )
            )
    return stated


def without_shares(vendors: Vendors, group: Group) -> Group:
    """A sum of shares counts slots, and says nothing of how many cards they will take."""
    if not (group.min_resources or group.min_free):
        return group

    def without(amounts: Resources) -> Resources:
        sharing = [vendors.by_resource[name] for name in amounts if name in vendors.details]
        dropped = {name for vendor in sharing for name in (vendor.count, *vendor.details)}
        return {name: units for name, units in amounts.items() if name not in dropped}

    return replace(
        group, min_resources=without(group.min_resources), min_free=without(group.min_free)
    )
