"""The scheduler's configuration, as a snapshot carries it."""

from typing import Any

import msgspec

from gangline.formats import config
from gangline.formats.documents import printable
from gangline.formats.hami.config import read_device_config, with_flags
from gangline.formats.hami.requests import CARD_POLICY, NODE_POLICY
from gangline.formats.hami.vendors import Vendors
from gangline.formats.wire import Wire
from gangline.model.api import Json
from gangline.model.errors import InvalidError

_NO_ADDRESS = "http://omitted.invalid"  # only `run` calls a service, and it reads no snapshot


class Devices(Wire):
    """HAMi's device config, and the flags that go with it."""

    config: Any = None
    node_policy: str = ""
    card_policy: str = ""
    node_selector: str = ""

    def vendors(self, source: str, webhook: bool = False) -> tuple[Vendors, list[str]]:
        """This also returns warnings. Raises InvalidError."""
        try:
            vendors, warnings = read_device_config(self.config, webhook)
        except InvalidError as error:
            raise InvalidError(printable(source), printable(str(error))) from None
        policies = {NODE_POLICY: self.node_policy, CARD_POLICY: self.card_policy}
        warnings = [printable(f"{source}: {warning}") for warning in warnings]
        return with_flags(vendors, policies, self.node_selector), warnings


class Configuration(Wire):
    scheduler: Json | None = None  # None if it runs with the defaults
    devices: Devices = Devices()
    unread: str = ""  # why the scheduler's configuration is not known

    def file(self) -> bytes:
        """A snapshot may come from anyone, so it never makes us load a policy's code."""
        return msgspec.json.encode((self.scheduler or {}) | {"policies": []})

    def lacks(self) -> list[str]:
        if self.unread:
            return [
                f"the scheduler's configuration was not read ({printable(self.unread[:500])}), "
                "so the defaults stand in for it; give --scheduler-conf"
            ]
        text = "the scheduler has policies in Python, which run here only with --scheduler-conf"
        return [text] if self.scheduler and self.scheduler.get("policies") else []


def without_secrets(data: bytes, source: str) -> Json:
    """Services' addresses, passwords and policies' arguments go. Raises InvalidError."""
    config.read(data, source)
    body: Json = msgspec.json.decode(msgspec.json.encode(config.merged(data, source)))
    if body.get("metrics"):
        body["metrics"] = {"address": _NO_ADDRESS}
    if body.get("policies"):
        body["policies"] = [{"name": each["name"]} for each in body["policies"]]
    for tier in body.get("tiers") or ():
        for plugin in tier.get("plugins") or ():
            if "extender.urlPrefix" in (plugin.get("arguments") or ()):
                plugin["arguments"]["extender.urlPrefix"] = _NO_ADDRESS
    for discovery in body.get("networkTopologyDiscovery") or ():
        if discovery["source"] != "label":
            discovery.pop("config", None)
            discovery.pop("credentials", None)
    return body
