"""The command line. Each command imports its machinery when it runs, to keep start-up quick."""

import io
import sys

import typer

from gangline.cli import job, queue
from gangline.cli.explain import explain
from gangline.cli.manifests import manifests
from gangline.cli.plan import plan
from gangline.cli.run import run
from gangline.cli.sandbox import sandbox
from gangline.cli.simulate import simulate
from gangline.cli.snapshot import snapshot

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(run)
app.command()(plan)
app.command()(explain)
app.command()(snapshot)
app.command()(simulate)
app.add_typer(job.app, name="job")
app.add_typer(queue.app, name="queue")
app.command()(manifests)
app.command()(sandbox)


@app.callback()
def gangline() -> None:
    """Schedule AI and HPC work on Kubernetes."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")


def main() -> None:
    app(prog_name="gangline")


def kubectl_plugin() -> None:
    app(prog_name="kubectl gangline")
