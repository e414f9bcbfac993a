"""Blocking requests to a cluster, for the commands that make a few and end."""

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec
import typer

from gangline.formats import kinds
from gangline.formats.documents import printable
from gangline.formats.questions import UnansweredError
from gangline.formats.templates import require
from gangline.kube import credentials
from gangline.kube.client import Client, ReplyError
from gangline.model import api
from gangline.model.api import Json, Kind, Request
from gangline.model.errors import InvalidError

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_PAGE = 500
_COMMAND_SECONDS = 10


class FailedError(Exception):
    """The cluster cannot do what was asked."""


def path(kind: Kind, namespace: str = "", name: str | None = None) -> str:
    """Raises InvalidError for a name that would address something else."""
    for part in (namespace or None, name):
        valid = part is None or _NAME.fullmatch(part)
        require(
            valid, "", f"{str(part)[:80]!r} is not a name of lower-case letters, digits, - and ."
        )
    return kind.path(namespace, name or "")


class Remote:
    def __init__(
        self, client: Client, runner: asyncio.Runner, access: credentials.Credentials
    ) -> None:
        self._client, self._runner, self.access = client, runner, access

    def call(self, request: Request) -> Json:
        """Raises ReplyError."""
        reply = self._runner.run(self._client.send(request))
        if not reply.ok:
            raise ReplyError(reply)
        return msgspec.json.decode(reply.body, type=Json)

    def find(self, at: str) -> Json | None:
        try:
            return self.call(api.get(at))
        except ReplyError as error:
            if error.reply.status != 404:
                raise
            return None

    def items(self, kind: Kind, namespace: str = "", query: str = "") -> Iterator[Json]:
        """A kind whose CRD is not installed has none."""
        first = at = f"{path(kind, namespace)}?limit={_PAGE}&{query}"
        while page := self.find(at):
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return
            at = f"{first}&continue={quote(token, safe='')}"

    def create(self, kind: Kind, namespace: str, manifest: Json, dry_run: bool = False) -> Json:
        typed = kind.typed() | manifest
        query = "fieldValidation=Strict" + "&dryRun=All" * dry_run
        try:
            return self.call(api.post(f"{path(kind, namespace)}?{query}", typed))
        except ReplyError as error:
            if error.reply.status == 404 and not error.reply.body.startswith(b"{"):
                raise FailedError(f"the CRD {kind} is not installed") from None
            raise

    def delete(self, kind: Kind, target: Json) -> None:
        meta = target["metadata"]
        self.call(api.delete(kind.path(meta.get("namespace", ""), meta["name"]), meta["uid"]))

    def command(self, action: str, kind: Kind, target: Json, namespace: str = "default") -> None:
        """Ask the target's controller to act, and wait for it to take the Command."""
        meta = target["metadata"]
        namespace = meta.get("namespace", namespace)
        owner = kind.typed(controller=True, name=meta["name"], uid=meta["uid"])
        own = {"generateName": f"{meta['name']}-{action.lower()}-", "ownerReferences": [owner]}
        made = self.create(
            kinds.COMMAND, namespace, {"metadata": own, "action": action, "target": owner}
        )
        if not self._taken(kinds.COMMAND.path(namespace, made["metadata"]["name"])):
            raise FailedError(
                f"no controller has taken the Command {namespace}/{made['metadata']['name']} yet; "
                f"it waits for `gangline run --controllers {kind.name.lower()}`"
            )

    def _taken(self, at: str) -> bool:
        deadline = time.monotonic() + _COMMAND_SECONDS
        try:
            while self.find(at):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.1)
        except ReplyError as error:
            # A role made for vcctl may create Commands without reading them.
            if error.reply.status != 403:
                raise
        return True


@contextmanager
def connect(kubeconfig: Path | None, master: str) -> Iterator[Remote]:
    """A refusal ends the command with one line and status 1, and bad input with status 2."""
    try:
        client = Client(access := _credentials(kubeconfig, master))
        with asyncio.Runner() as runner:
            runner.run(client.__aenter__())
            try:
                yield Remote(client, runner, access)
            finally:
                runner.run(client.__aexit__())
    except (ReplyError, FailedError, InvalidError, UnansweredError) as error:
        typer.echo(printable(f"error: {error}"), err=True)
        raise typer.Exit(2 if isinstance(error, InvalidError) else 1) from None


def _credentials(kubeconfig: Path | None, master: str) -> credentials.Credentials:
    found = credentials.load(kubeconfig)
    if not master:
        return found
    credentials.check_url(master, "--master")
    # Like kubectl, send no token in the clear.
    token = found.authorization if urlsplit(master).scheme == "https" else ""
    return replace(found, server=master.rstrip("/"), authorization=token)
