"""The command line. Each command imports its machinery when it runs, to keep start-up quick."""

import io
import sys

import typer

from gangline.cli import job, jobflow, queue, window
from gangline.cli.explain import explain
from gangline.cli.history import history, usage
from gangline.cli.manifests import manifests
from gangline.cli.plan import plan
from gangline.cli.run import run
from gangline.cli.sandbox import sandbox
from gangline.cli.simulate import simulate
from gangline.cli.snapshot import snapshot


def _gangline() -> None:
    """Schedule AI and HPC work on Kubernetes."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")


def _app(completion: bool) -> typer.Typer:
    app = typer.Typer(
        callback=_gangline,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        add_completion=completion,
    )
    for command in (run, plan, explain, snapshot, simulate, history, usage, manifests, sandbox):
        app.command()(command)
    app.add_typer(job.app, name="job")
    app.add_typer(jobflow.app("Manage Volcano's JobFlows."), name="jobflow")
    app.add_typer(jobflow.app("Manage the JobTemplates that JobFlows run."), name="jobtemplate")
    app.add_typer(queue.app, name="queue")
    app.add_typer(window.app, name="window")
    return app


app = _app(completion=True)


def main() -> None:
    app(prog_name="gangline")


def kubectl_plugin() -> None:
    # A completion script for this name would take the place of kubectl's own.
    _app(completion=False)(prog_name="kubectl gangline")
