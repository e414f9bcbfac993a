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


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]


def vendors_in(path: str | None) -> "Vendors":
    """Prints the file's warnings. Raises InvalidError."""
    from gangline.formats.documents import printable
    from gangline.formats.hami.config import read_device_config
    from gangline.offline.loading import files

    try:
        vendors, warnings = read_device_config(None if path is None else files.settings(path))
    except InvalidError as error:
        raise InvalidError(printable(str(path)), printable(str(error))) from None
    for warning in warnings:
        typer.echo(printable(f"warning: {path}: {warning}"), err=True)
    return vendors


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
