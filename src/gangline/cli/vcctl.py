"""What `job` and `queue` share: vcctl's common flags, tables, and completion of names."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gangline.cli.common import Format, print_json
from gangline.formats.documents import printable
from gangline.model.api import Json, Kind

if TYPE_CHECKING:
    from gangline.cli.remote import Remote

Kubeconfig = Annotated[
    Path | None,
    typer.Option("--kubeconfig", "-k", help="By default $KUBECONFIG or ~/.kube/config."),
]
Master = Annotated[
    str, typer.Option("--master", "-s", metavar="URL", help="Overrides the kubeconfig's server.")
]
Asker = Annotated[
    str,
    typer.Option("--namespace", help="Ask as one who may view this, if it is not your context's."),
]


def connect(kubeconfig: Path | None, master: str) -> "AbstractContextManager[Remote]":
    from gangline.cli import remote

    return remote.connect(kubeconfig, master)


def one_name(argument: str, flag: str, default: str = "") -> str:
    if (argument and flag) or not (argument or flag or default):
        raise typer.BadParameter("give one name, either as an argument or with --name")
    return argument or flag or default


def names_of(*kinds: Kind) -> Callable[[typer.Context, str], list[str]]:
    def complete(ctx: typer.Context, incomplete: str) -> list[str]:
        given, names = ctx.params, set[str]()
        kubeconfig = Path(given["kubeconfig"]) if given.get("kubeconfig") else None
        with suppress(typer.Exit), connect(kubeconfig, given.get("master") or "") as remote:
            for kind in kinds:
                found = remote.items(kind, given.get("namespace") or "default")
                names.update(item["metadata"]["name"] for item in found)
        return sorted(name for name in names if name.startswith(incomplete))

    return complete


def report(output: Format, value: object, lines: Iterable[str]) -> None:
    if output is Format.JSON:
        print_json(value)
        return
    for line in lines:
        typer.echo(line)


def table(rows: Sequence[Json], columns: Sequence[str]) -> list[str]:
    """Plain columns that are never wrapped or cut, since scripts split them at spaces."""
    cells = [[name[0].upper() + name[1:] for name in columns]]
    cells += ([printable(str(row[name])) or "-" for name in columns] for row in rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
