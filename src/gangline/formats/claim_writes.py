"""The requests that change a claim. Each fails if the claim has changed since it was read."""

from collections.abc import Mapping

from gangline.formats.dra import FINALIZER
from gangline.formats.kinds import RESOURCE_CLAIM
from gangline.model import api
from gangline.model.api import Json, Request
from gangline.model.devices import Claim

# Pods' names by their UIDs.
Consumers = Mapping[str, str]


def _unchanged(claim: Claim) -> Json:
    return {"resourceVersion": claim.version}


def _status(claim: Claim, content_type: str = api.STRATEGIC_PATCH, **status: object) -> Request:
    body = {"metadata": _unchanged(claim), "status": status}
    return api.patch(RESOURCE_CLAIM.path_of(claim.key, "status"), body, content_type)


def _reservations(pods: Consumers) -> list[Json]:
    return [{"resource": "pods", "name": name, "uid": uid} for uid, name in pods.items()]


def protect(claim: Claim, on: bool = True) -> Request:
    """The claim controller frees only a claim with this finalizer, and `/status` cannot set it."""
    finalizers = [each for each in claim.finalizers if each != FINALIZER] + [FINALIZER] * on
    meta = _unchanged(claim) | {"finalizers": finalizers}
    return api.patch(RESOURCE_CLAIM.path_of(claim.key), {"metadata": meta})


def allocate(claim: Claim, allocation: Json, pods: Consumers) -> Request:
    return _status(claim, api.MERGE_PATCH, allocation=allocation, reservedFor=_reservations(pods))


def reserve(claim: Claim, pods: Consumers) -> Request:
    return _status(claim, reservedFor=_reservations(pods))


def unreserve(claim: Claim, uid: str) -> Request:
    return _status(claim, reservedFor=[{"$patch": "delete", "uid": uid}])


def deallocate(claim: Claim) -> Request:
    return _status(claim, api.MERGE_PATCH, allocation=None, reservedFor=None, devices=None)
