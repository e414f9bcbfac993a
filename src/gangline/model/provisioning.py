"""Asking cluster-autoscaler for all of a gang's nodes at once."""

import hashlib
import math
from collections.abc import Mapping

import msgspec
from msgspec import Struct

PREFIX = "gangline-"  # of the names of our requests and their templates
MOST_POD_SETS = 32


class Provisioning(Struct, frozen=True):
    """The admin's settings."""

    class_name: str
    parameters: Mapping[str, str] = {}
    hold_seconds: float = 900.0
    requests_per_queue: int = 8


class ProvisioningRequest(Struct, frozen=True, kw_only=True, gc=False):
    """Tenants may be able to write any of this, so it never says how much room is held."""

    key: str
    uid: str = ""
    created: float = 0.0
    job: str = ""  # the key of the group that it claims to be for
    digest: str = ""  # of what it asks for
    attempt: int = 0  # how many requests the gang made before it
    templates: tuple[str, ...] = ()
    terminating: bool = False
    accepted: bool = False
    provisioned: float = math.inf  # when the autoscaler ordered the nodes
    ended: float = math.inf
    ending: str = ""  # the condition that ended it

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    def end(self, settings: Provisioning) -> float:
        """An autoscaler that has stopped would never say that its booking has expired."""
        return min(self.ended, self.provisioned + settings.hold_seconds)


def digest_of(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:16]
