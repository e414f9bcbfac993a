"""What HAMi's webhook sets in a pod as it is created."""

from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gangline.formats.hami.hooks.base import Annotations, Edit
from gangline.formats.hami.hooks.table import hook_for
from gangline.formats.hami.pods import containers_of
from gangline.formats.hami.protocol import LARGEST, Vendor
from gangline.formats.hami.requests import read_request
from gangline.formats.hami.stated import Stated
from gangline.formats.hami.vendors import Vendors
from gangline.formats.pod_wire import PodObject, PodSpec
from gangline.formats.templates import convert
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.cards import CardRequest
from gangline.model.errors import InvalidError


class Edited(Struct):
    """These are the JSON patch for a pod, and whether the pod asks for cards."""

    patch: list[Json] = []
    asks: bool = False
    # Whether it asks for more than a number of whole cards.
    shares: bool = False
    requests: dict[Vendor, list[CardRequest]] = {}


def edit(vendors: Vendors, manifest: Json, pod: PodObject) -> Edited:
    """An invalid request is left as it is, for validation to refuse."""
    spec, annotations, edited = manifest["spec"], pod.metadata.annotations, Edited()
    places = [
        (f"/spec/{group}/{i}", container)
        for group in ("initContainers", "containers")
        for i, container in enumerate(spec.get(group) or ())
    ]
    added: dict[str, str] = {}
    runtime_class = ""
    for stated, (path, container) in zip(containers_of(pod.spec), places, strict=True):
        changes = Edit()
        asked = [name for name, amount in stated.amounts.items() if quantity.parse(amount)]
        for vendor in dict.fromkeys(filter(None, map(vendors.by_resource.get, asked))):
            edited.asks = True
            edited.shares |= not vendor.counts_whole or any(name in asked for name in vendor.sizes)
            runtime_class = runtime_class or vendor.edits.runtime_class
            with suppress(InvalidError):
                if request := _for_cards(vendor, stated, annotations, changes):
                    edited.requests.setdefault(vendor, []).append(request)
        for vendor in vendors.supported:
            _for_all(vendors, vendor, asked, container, changes)
        added |= changes.annotations
        edited.patch += _patch(path, container, changes)
    if added.keys() - annotations.keys():
        edited.patch.append(setting("/metadata/annotations", added | dict(annotations)))
    if runtime_class and not spec.get("runtimeClassName"):
        edited.patch.append(setting("/spec/runtimeClassName", runtime_class))
    return edited


def with_counts(vendors: Vendors, manifest: Json) -> tuple[Json, str]:
    """This adds the count that the webhook gives a container which names only memory or cores.

    It returns the pod or template, and a warning if it added any. Raises InvalidError.
    """
    spec, warning = dict(manifest["spec"]), ""
    containers = iter(containers_of(convert(spec, PodSpec, "spec")))
    for group in filter(spec.get, ("initContainers", "containers")):
        spec[group] = list(spec[group])
        for (i, container), stated in zip(enumerate(spec[group]), containers, strict=False):
            for vendor in filter(None, map(vendors.by_resource.get, stated.amounts)):
                if counts := _default_count(vendor, stated):
                    spec[group][i] = container | {"resources": _resources(container, counts)}
                    warning = (
                        f"{stated.field} has no {vendor.count}: only the webhook that routes "
                        "GPU pods adds it, and without that the pod is invalid"
                    )
    return manifest | {"spec": spec}, warning


def _default_count(vendor: Vendor, stated: Stated) -> dict[str, int]:
    countless = vendor.edits.default_count and vendor.count not in stated.amounts
    with suppress(InvalidError):
        if countless and any(stated.number(name, LARGEST) for name in vendor.sizes):
            return {vendor.count: vendor.edits.default_count}
    return {}


def _for_cards(
    vendor: Vendor, stated: Stated, annotations: Annotations, changes: Edit
) -> CardRequest | None:
    if counts := _default_count(vendor, stated):
        changes.limits |= counts
        stated = replace(stated, amounts={**stated.amounts, **changes.limits})
    if request := read_request(vendor, stated, annotations):
        own = hook_for(vendor).edit(stated, request)
        changes.limits |= own.limits
        changes.env |= own.env
        changes.annotations |= own.annotations
    return request


def _for_all(
    vendors: Vendors, vendor: Vendor, asked: list[str], container: Json, changes: Edit
) -> None:
    resources = container.get("resources", {})
    if vendor.priority in resources.get("limits", {}):
        changes.env["CUDA_TASK_PRIORITY"] = str(
            quantity.parse(resources["limits"][vendor.priority])
        )
    if vendor.edits.core_policy:
        changes.env["GPU_CORE_UTILIZATION_POLICY"] = vendor.edits.core_policy
    if vendor.edits.hides_cards and not resources.get("claims"):
        # Static MIG, another chip's row and Volcano's plugin give out the same maker's cards.
        domain = vendor.count.partition("/")[0] + "/"
        rows = [row for row in vendors.rows if row.word == vendor.word]
        counts = {row.count for row in rows} | {row.memory for row in rows if row.implies_count}
        others = (name for name in asked if name.startswith(domain) and name not in vendors.details)
        if not (any(others) or counts.intersection([*asked, *changes.limits])):
            changes.env.setdefault(*vendor.hidden)


def _patch(path: str, container: Json, changes: Edit) -> list[Json]:
    patch = []
    if changes.limits:
        patch.append(setting(f"{path}/resources", _resources(container, changes.limits)))
    if changes.env:
        kept = [each for each in container.get("env") or () if each["name"] not in changes.env]
        own = [{"name": name, "value": value} for name, value in changes.env.items()]
        patch.append(setting(f"{path}/env", kept + own))
    return patch


def _resources(container: Json, limits: dict[str, int]) -> Json:
    resources: Json = container["resources"]
    amounts = {name: str(amount) for name, amount in limits.items()}
    sides = ("limits", "requests")
    return resources | {side: (resources.get(side) or {}) | amounts for side in sides}


def setting(path: str, value: object) -> Json:
    return {"op": "add", "path": path, "value": value}
