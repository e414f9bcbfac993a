"""`gangline node`."""

from typing import Annotated

import typer

from gangline.cli.common import Format, Output
from gangline.cli.vcctl import Asker, Kubeconfig, Master, connect, report

app = typer.Typer(no_args_is_help=True, help="Show the nodes, by pool and rack.")


@app.command("list")
def list_(
    each: Annotated[bool, typer.Option("--nodes", "-N", help="Give each node a line.")] = False,
    bad: Annotated[
        bool, typer.Option("--bad", help="List the nodes that are unusable, or have such a card.")
    ] = False,
    pool: Annotated[str, typer.Option(help="Only this GPU model or node group.")] = "",
    rack: Annotated[str, typer.Option(help="Only this rack.")] = "",
    namespace: Asker = "",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """List pools and racks, with their free, stranded and unusable GPUs, and coming windows."""
    from gangline.cli import list_text, overview
    from gangline.model.overview import NodeList
    from gangline.scheduler.overview.slices import finish
    from gangline.scheduler.overview.sums import sums

    with connect(kubeconfig, master) as remote:
        listed = overview.nodes(remote.access, namespace)
    if pool or rack or bad:
        nodes = [n for n in listed.nodes if pool in ("", n.pool) and rack in ("", n.rack)]
        nodes = [node for node in nodes if node.is_bad or not bad]
        named = {name for node in nodes for name in node.windows}
        windows = [window for window in listed.windows if window.name in named]
        listed = NodeList(racks=finish(sums(nodes)), nodes=nodes, windows=windows)
    report(output, listed, list_text.nodes(listed) if each or bad else list_text.racks(listed))
