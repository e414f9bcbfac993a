"""The command line. Only the command that runs is imported, to keep start-up quick."""

import io
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

# Each command's module, and the name there of its function or of its group of commands.
_COMMANDS = {
    "run": "run:run",
    "plan": "plan:plan",
    "explain": "explain:explain",
    "snapshot": "snapshot:snapshot",
    "simulate": "simulate:simulate",
    "history": "history:history",
    "usage": "history:usage",
    "manifests": "manifests:manifests",
    "sandbox": "sandbox:sandbox",
    "job": "job:app",
    "jobflow": "jobflow:flows",
    "jobtemplate": "jobflow:templates",
    "queue": "queue:app",
    "window": "window:app",
}


class _Imported(UserDict[str, Any]):
    """This maps names to commands, each of which is imported when it is asked for."""

    def __getitem__(self, name: str) -> Any:
        module, _, attribute = self.data[name].partition(":")
        found = getattr(import_module(f"gangline.cli.{module}"), attribute)
        holder = typer.Typer()
        if isinstance(found, typer.Typer):
            holder.add_typer(found, name=name)
        else:
            holder.command(name)(found)
        return typer.main.get_group(holder).commands[name]


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Imported(_COMMANDS)


def _gangline() -> None:
    """Schedule AI and HPC work on Kubernetes."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")


def _app(completion: bool) -> typer.Typer:
    return typer.Typer(
        cls=_Commands,
        callback=_gangline,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        add_completion=completion,
    )


app = _app(completion=True)


def main() -> None:
    app(prog_name="gangline")


def kubectl_plugin() -> None:
    # A completion script for this name would take the place of kubectl's own.
    _app(completion=False)(prog_name="kubectl gangline")
