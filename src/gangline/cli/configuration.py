"""Which configuration an offline command uses: its flags', or else the scheduler's own."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import typer
from msgspec.structs import asdict, replace

from gangline.formats import kinds
from gangline.formats.carried import Configuration, Devices, without_secrets
from gangline.formats.documents import parse_settings, printable
from gangline.formats.hami.vendors import Vendors
from gangline.model import api
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.offline.loading import files
from gangline.server import config

if TYPE_CHECKING:
    from gangline.kube.credentials import Access

_SOURCE = "the scheduler's configuration"
_BINDINGS = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"


class Given(NamedTuple):
    """What the flags say. Each file is read once, as it may be a pipe."""

    path: Path | None
    contents: bytes
    device_path: str | None
    devices: Devices

    def over(self, carried: Configuration) -> tuple[Policy, Vendors, list[str]]:
        """This also returns notes. Raises InvalidError."""
        policy, notes = Policy(), list[str]()
        if self.path:
            policy, notes = config.offline(self.contents, str(self.path))
        elif carried.scheduler is not None:
            policy, notes = config.offline(carried.file(), _SOURCE)
        notes += [] if self.path else carried.lacks()
        return policy, self._replace(devices=self._devices(carried)).vendors(), notes

    def vendors(self, webhook: bool = False) -> Vendors:
        """Prints the file's warnings. Raises InvalidError."""
        vendors, warnings = self.devices.vendors(self.device_path or _SOURCE, webhook)
        for warning in warnings:
            typer.echo(f"warning: {warning}", err=True)
        return vendors

    def to_carry(self, carried: Configuration) -> Configuration:
        if self.path:
            carried = Configuration(without_secrets(self.contents, str(self.path)), carried.devices)
        return replace(carried, devices=self._devices(carried))

    def _devices(self, carried: Configuration) -> Devices:
        stated = {name: value for name, value in asdict(self.devices).items() if value}
        if self.device_path:
            stated["config"] = self.devices.config
        return replace(carried.devices, **stated)


def given(
    conf: Path | None, path: str | None = None, nodes: str = "", cards: str = "", selector: str = ""
) -> Given:
    """Raises InvalidError."""
    contents = config.contents(conf) if conf else b""
    try:
        devices = Devices(None if path is None else files.settings(path), nodes, cards, selector)
    except InvalidError as error:
        raise InvalidError(printable(str(path)), printable(str(error))) from None
    return Given(conf, contents, path, devices)


def installed(kubeconfig: "Access", ask: bool = True) -> Configuration:
    """The running scheduler knows best. While none answers, the chart's ConfigMap does."""
    from gangline.cli import asking
    from gangline.formats.questions import UnansweredError

    if ask:
        with suppress(UnansweredError):
            return asking.ask(kubeconfig, "configuration", {}, Configuration)
    return asyncio.run(_from_the_chart(kubeconfig))


async def _from_the_chart(kubeconfig: "Access") -> Configuration:
    """Any tenant can make a ConfigMap of that name, so only the scheduler's namespace counts."""
    from gangline.kube import credentials
    from gangline.kube.client import Client
    from gangline.manifests import DEFAULT_NAMESPACE, NAME

    async with Client(credentials.load(kubeconfig), read_only=True) as client:
        reply = await client.send(api.get(f"{_BINDINGS}/{NAME}"))
        subjects = msgspec.json.decode(reply.body).get("subjects") if reply.ok else None
        namespace = (subjects or [{}])[0].get("namespace", DEFAULT_NAMESPACE)
        reply = await client.send(api.get(kinds.CONFIG_MAP.path(namespace, NAME)))
    source = f"ConfigMap {namespace}/{NAME}"
    if not reply.ok:
        why = {403: "may not be read", 404: "does not exist"}.get(reply.status, "cannot be read")
        return Configuration(unread=f"no scheduler answered, and {source} {why}")
    data = msgspec.json.decode(reply.body).get("data") or {}
    text, devices = (data.get(key, "").encode() for key in ("scheduler.conf", "device-config.yaml"))
    try:
        scheduler = without_secrets(text, source) if text else None
        return Configuration(scheduler, Devices(parse_settings(devices) if devices else None))
    except InvalidError as error:
        return Configuration(unread=str(error))
