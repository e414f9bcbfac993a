"""The command line. A command is imported only when it is named, and its machinery when it runs."""

import io
import sys
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Annotated

import typer

import gangline
from gangline.cli.help_text import Command

# In the order of the help: where each command, or group of commands, is in this package.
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
    "queue": "queue:app",
    "node": "node:app",
    "window": "window:app",
    "jobflow": "jobflow:flows",
    "jobtemplate": "jobflow:templates",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"gangline {gangline.version()}")
        raise typer.Exit


def _gangline(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Schedule AI and HPC work on Kubernetes."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")


def _app(names: Iterable[str], completion: bool = True) -> typer.Typer:
    app = typer.Typer(
        callback=_gangline,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        add_completion=completion,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in names:
        command = resolve_name(f"{__name__}.{_COMMANDS[name]}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
            for each in command.registered_commands:
                each.cls = Command
        else:
            app.command(name, cls=Command)(command)
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command."""
    if name != "app":
        raise AttributeError(name)
    return _app(_COMMANDS)


def _needed() -> Iterable[str]:
    return _COMMANDS.keys() & sys.argv[1:2] or _COMMANDS


def main() -> None:
    _app(_needed())(prog_name="gangline")


def kubectl_plugin() -> None:
    # A completion script for this name would take the place of kubectl's own.
    _app(_needed(), completion=False)(prog_name="kubectl gangline")
