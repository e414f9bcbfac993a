"""Takes a snapshot of a cluster."""

import asyncio
import sys
import time
from collections.abc import Set

import structlog
from msgspec import Raw

from gangline.formats import snapshot
from gangline.formats.carried import Configuration
from gangline.formats.documents import printable
from gangline.formats.sources import Source, sources
from gangline.formats.versions import upgraded_json
from gangline.kube import credentials
from gangline.kube.client import Client, ReplyError
from gangline.kube.watch import Reflector
from gangline.model.api import Change, Kind, Listing
from gangline.model.errors import InvalidError
from gangline.model.policy import WorkloadKinds

_TRIES = 5
_BUILT_IN = WorkloadKinds()


def capture(
    kubeconfig: credentials.Access,
    workloads: WorkloadKinds = _BUILT_IN,
    annotations: Set[str] = frozenset(),
    configuration: Configuration | None = None,
) -> bytes:
    """The file's contents. Raises InvalidError."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # stdout is the result's
    table = sources((), workloads=workloads)
    now = time.time()
    items = asyncio.run(_capture(credentials.load(kubeconfig), table, annotations))
    return snapshot.write(items, now, configuration)


async def _capture(
    access: credentials.Credentials, table: list[Source], annotations: Set[str]
) -> list[bytes]:
    forbidden = list[str]()
    async with Client(access, read_only=True) as client:
        # All at once, so that the kinds are as near to one moment as lists can be.
        lists = await asyncio.gather(
            *(_list(client, source, forbidden, annotations) for source in table)
        )
    if forbidden:
        print(
            f"warning: left out, as they may not be listed: {', '.join(sorted(forbidden))}",
            file=sys.stderr,
        )
    return [item for items in lists for item in items]


async def _list(
    client: Client, source: Source, forbidden: list[str], annotations: Set[str]
) -> list[bytes]:
    items: list[bytes] = []
    listing = Listing()

    def keep(_: Kind, change: Change, body: Raw) -> None:
        nonlocal listing
        if change is Change.LIST_STARTED:
            listing = Listing.of(body)
            items.clear()
        elif change is Change.PUT:
            upgraded = upgraded_json(source.kind, listing.api_version, body)
            items.append(snapshot.item(source, upgraded, annotations))

    for tries_left in reversed(range(_TRIES)):
        try:
            await Reflector(client, source.kind, keep, label_selector=source.selector).list_once()
            break
        except ReplyError as error:
            if not (tries_left and error.reply.status in (410, 429)):
                raise InvalidError(f"cannot list {source.kind}", printable(str(error))) from None
            await asyncio.sleep(1)
    if listing.forbidden:
        forbidden.append(str(source.kind))
    return items
