"""What the claim controller would do: make claims from templates, and free those of gone pods."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gangline.engine import Engine
from gangline.formats import kinds
from gangline.formats.documents import Document
from gangline.formats.pod_wire import PodClaim
from gangline.formats.wire import Object, Wire
from gangline.model.api import Json
from gangline.model.devices import Claim
from gangline.model.pods import Pod
from gangline.offline.loading.identity import Key, changed, child, owned_by

_CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"


class _Spec(Wire):
    node_name: str = ""
    resource_claims: tuple[PodClaim, ...] = ()


class _Status(Wire):
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class _Pod(Object):
    spec: _Spec = _Spec()
    status: _Status = _Status()


class _TemplateSpec(Wire):
    spec: Json = {}


class _Template(Wire):
    spec: _TemplateSpec = _TemplateSpec()


class _Name(Wire):
    name: str


class _Channel(Wire):
    resource_claim_template: _Name


class _DomainSpec(Wire):
    channel: _Channel


class _ComputeDomain(Object):
    spec: _DomainSpec


def of_compute_domains(objects: Mapping[Key, Document]) -> Iterator[Document]:
    """NVIDIA's controller makes a claim template for the channel of each ComputeDomain."""
    for key in [key for key in objects if key[0] is kinds.COMPUTE_DOMAIN]:
        name = objects[key].read(_ComputeDomain).spec.channel.resource_claim_template.name
        if (kinds.CLAIM_TEMPLATE, key[1], name) not in objects:
            request = {"name": "channel", "exactly": {"deviceClassName": _CHANNEL_CLASS}}
            spec = {"spec": {"devices": {"requests": [request]}}}
            yield child(objects[key], kinds.CLAIM_TEMPLATE, {"name": name}, spec)


def from_templates(
    pod: Document, objects: Mapping[Key, Document]
) -> Iterator[tuple[str, Document]]:
    """A claim for each entry that lacks one. A bound pod's would be unallocated, and so untrue."""
    if not pod.body["spec"].get("resourceClaims"):
        return
    wire = pod.read(_Pod)
    meta, made = wire.metadata, {each.name for each in wire.status.resource_claim_statuses}
    if not wire.spec.node_name:
        for entry in wire.spec.resource_claims:
            key = (kinds.CLAIM_TEMPLATE, meta.namespace, entry.resource_claim_template_name)
            if entry.name not in made and (template := objects.get(key)):
                metadata: Json = {"generateName": f"{meta.name}-{entry.name}-"}
                metadata |= owned_by(kinds.POD, meta.name, meta.uid)
                spec = template.read(_Template).spec.spec
                yield entry.name, child(pod, kinds.RESOURCE_CLAIM, metadata, spec)


def noted(pod: Document, entry: str, claim: Document) -> Document:
    """The pod, with the claim's name in its status."""
    status = pod.body.get("status", {})
    note = {"name": entry, "resourceClaimName": claim.body["metadata"]["name"]}
    notes = [*status.get("resourceClaimStatuses", ()), note]
    return changed(pod, status=status | {"resourceClaimStatuses": notes})


def release_claims(engine: Engine, gone: Pod) -> None:
    for ref in gone.claims:
        claim = engine.ledger.all(Claim).get(ref.key)
        if claim and gone.uid in claim.consumers:
            others = tuple(uid for uid in claim.consumers if uid != gone.uid)
            allocation = claim.allocation if others or not claim.freeable else None
            engine.put(replace(claim, consumers=others, allocation=allocation), claim.key)
