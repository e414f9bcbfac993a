"""`gangline sandbox`."""

import shlex
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from gangline.sandbox.errors import SandboxError


def sandbox(
    nodes: Annotated[int, typer.Option(min=0, max=20_000, help="Simulated nodes.")] = 8,
    gpus: Annotated[int, typer.Option(min=0, max=1024, help="GPUs on each node.")] = 8,
    share_gpus: Annotated[
        bool, typer.Option("--share-gpus", help="Simulate HAMi's device plugin on each node.")
    ] = False,
    dra: Annotated[
        bool, typer.Option("--dra", help="Publish the GPUs in ResourceSlices, like a DRA driver.")
    ] = False,
    kubeconfig: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where to write the kubeconfig, if not a temporary file."
        ),
    ] = None,
    binaries: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            envvar="GANGLINE_BINARIES",
            help="A folder with etcd and Kubernetes' programs, instead of fetching them.",
        ),
    ] = None,
) -> None:
    """Run a real Kubernetes control plane with simulated nodes, on this machine."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            _serve(nodes, gpus, share_gpus, dra, kubeconfig, binaries)
    except SandboxError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _serve(
    nodes: int,
    gpus: int,
    share_gpus: bool,
    dra: bool,
    kubeconfig: Path | None,
    binaries: Path | None,
) -> None:
    from gangline.model.cards import MOST_CARDS
    from gangline.sandbox import cluster, device_plugin
    from gangline.sandbox.kubelets import Behaviour

    if share_gpus and dra:
        raise SandboxError("--share-gpus and --dra would offer each GPU twice; choose one")
    if share_gpus and gpus > MOST_CARDS:
        raise SandboxError(f"a node can share at most {MOST_CARDS} GPUs")
    behaviour = Behaviour(device_plugin=device_plugin.allocate if share_gpus else None)
    if kubeconfig:
        cluster.check_replaceable(kubeconfig)
    typer.echo("Starting a control plane...", err=True)
    with ExitStack() as stack:
        started = stack.enter_context(cluster.start(nodes, gpus, behaviour, binaries, dra))
        admin = started.plane.kubeconfig
        if kubeconfig:
            admin = stack.enter_context(cluster.exported(admin, kubeconfig.absolute()))
        typer.echo(
            f"The sandbox is ready. Nodes: {nodes}. GPUs on each: {gpus}. In another terminal:\n\n"
            f"  export KUBECONFIG={shlex.quote(str(admin))}\n"
            f"  alias kubectl={shlex.quote(shlex.quote(str(started.plane.kubectl)))}\n\n"
            "No scheduler runs yet. To start Gangline under its own service account:\n\n"
            f"  gangline run --kubeconfig {shlex.quote(str(started.scheduler_kubeconfig))}\n\n"
            "Ctrl-C stops the sandbox and discards everything in it."
        )
        started.wait()
