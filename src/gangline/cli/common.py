"""What several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gangline.model.errors import InvalidError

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
