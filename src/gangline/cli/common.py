"""What several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gangline.model.errors import InvalidError

if TYPE_CHECKING:
    from gangline.formats.hami.vendors import Vendors

Kubeconfig = Annotated[
    Path | None,
    typer.Option(help="By default $KUBECONFIG, the pod's service account, or ~/.kube/config."),
]
SchedulerConf = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Volcano's scheduler configuration, or its ConfigMap."),
]
DeviceConfigFile = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="HAMi's device config: resource names and their defaults."),
]
NodePolicy = Annotated[
    str, typer.Option(metavar="binpack|spread", help="For pods with cards that name no policy.")
]
CardPolicy = Annotated[
    str,
    typer.Option(
        metavar="POLICY,...", help="binpack, spread, numa, mutex or topology-aware, likewise."
    ),
]
NodeLabelSelector = Annotated[
    str, typer.Option(metavar="KEY=VALUE,...", help="Give out shared cards only on these nodes.")
]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]


def vendors_in(
    path: str | None, nodes: str = "", cards: str = "", selector: str = "", webhook: bool = False
) -> "Vendors":
    """Prints the file's warnings. Raises InvalidError."""
    from gangline.formats.documents import printable
    from gangline.formats.hami.config import read_device_config, with_flags
    from gangline.formats.hami.requests import CARD_POLICY, NODE_POLICY
    from gangline.offline.loading import files

    try:
        document = None if path is None else files.settings(path)
        vendors, warnings = read_device_config(document, webhook)
    except InvalidError as error:
        raise InvalidError(printable(str(path)), printable(str(error))) from None
    for warning in warnings:
        typer.echo(printable(f"warning: {path}: {warning}"), err=True)
    return with_flags(vendors, {NODE_POLICY: nodes, CARD_POLICY: cards}, selector)


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Bad input ends the command with one line and status 2."""
    try:
        yield
    except InvalidError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def print_json(result: object) -> None:
    import msgspec

    # JSON is UTF-8, whatever the locale.
    typer.echo(msgspec.json.format(msgspec.json.encode(result)))
