"""`gangline jobflow` and `gangline jobtemplate`, which have the same commands."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from gangline.cli.common import Format, Output, print_json
from gangline.cli.vcctl import Kubeconfig, Master, connect, one_name, report, table
from gangline.formats import kinds
from gangline.model.api import Json, Kind

if TYPE_CHECKING:
    from gangline.cli.remote import Remote

Name = Annotated[str, typer.Argument(metavar="[NAME]", show_default=False)]
NameFlag = Annotated[str, typer.Option("--name", "-N", help="In place of NAME.")]
Namespace = Annotated[str, typer.Option("--namespace", "-n", help="Its namespace.")]
File = Annotated[str, typer.Option("--file", "-f", help="A file or a folder; - is stdin.")]


class Syntax(StrEnum):
    YAML = "yaml"
    JSON = "json"


def _kind(ctx: typer.Context) -> Kind:
    flow = ctx.parent is not None and ctx.parent.info_name == "jobflow"
    return kinds.JOB_FLOW if flow else kinds.JOB_TEMPLATE


def create(
    ctx: typer.Context,
    file: File,
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
) -> None:
    """Create those in a file. All are checked before any is created."""
    kind = _kind(ctx)
    with connect(kubeconfig, master) as remote:
        wanted = _in_file(kind, file, namespace, check=True)
        for home, manifest in wanted:
            remote.create(kind, home, manifest, dry_run=True)
        for home, manifest in wanted:
            _say("Created", kind, remote.create(kind, home, manifest))


def delete(
    ctx: typer.Context,
    name: Name = "",
    flag: NameFlag = "",
    file: File = "",
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
) -> None:
    """Delete one by name, or those in a file."""
    kind = _kind(ctx)
    if file and (name or flag):
        raise typer.BadParameter("give a name or --file, not both")
    named = [] if file else [(namespace, one_name(name, flag))]
    with connect(kubeconfig, master) as remote:
        if file:
            listed = _in_file(kind, file, namespace, check=False)
            named = [(home, manifest["metadata"]["name"]) for home, manifest in listed]
        for found in [_find(remote, kind, *each) for each in named]:
            remote.delete(kind, found)
            _say("Deleted", kind, found)


def list_(
    ctx: typer.Context,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")
    ] = False,
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """List them."""
    kind = _kind(ctx)
    with connect(kubeconfig, master) as remote:
        rows = [
            _row(kind, each) for each in remote.items(kind, "" if all_namespaces else namespace)
        ]
        report(output, rows, table(rows, list(rows[0])) if rows else ["No resources found"])


def get(
    ctx: typer.Context,
    name: Name = "",
    flag: NameFlag = "",
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """Show one as a row."""
    kind, name = _kind(ctx), one_name(name, flag)
    with connect(kubeconfig, master) as remote:
        row = _row(kind, _find(remote, kind, namespace, name))
        report(output, row, table([row], list(row)))


def describe(
    ctx: typer.Context,
    name: Name = "",
    flag: NameFlag = "",
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    syntax: Annotated[
        Syntax, typer.Option("--format", "-o", help="How to print it.")
    ] = Syntax.YAML,
) -> None:
    """Print one whole, or all of the namespace."""
    import yaml

    kind, name = _kind(ctx), one_name(name, flag) if name or flag else ""
    with connect(kubeconfig, master) as remote:
        found = [_find(remote, kind, namespace, name)] if name else [*remote.items(kind, namespace)]
    for each in found:
        each["metadata"].pop("managedFields", None)
    if syntax is Syntax.JSON:
        print_json(found[0] if name else found)
    else:
        typer.echo(yaml.safe_dump_all(found), nl=False)


def _in_file(kind: Kind, file: str, namespace: str, check: bool) -> list[tuple[str, Json]]:
    """This returns each manifest with its namespace. Raises InvalidError."""
    from gangline.formats import jobflow, volcano_job
    from gangline.formats.documents import printable
    from gangline.formats.templates import require
    from gangline.offline.loading import files

    documents, found = files.read([file]), []
    require(documents, printable(file), f"holds no {kind.name}")
    for document in documents:
        with document.blamed():
            typed = {key: document.body.get(key) for key in ("apiVersion", "kind")}
            require(typed == kind.typed(), "kind", f"must be {kind.name} of {kind.api_version}")
        source = document.read(jobflow.FlowObject)
        with document.blamed():
            require(source.metadata.name, "metadata.name", "is required")
            if check and kind is kinds.JOB_FLOW:
                for warning in jobflow.read(source).warnings:
                    typer.echo(printable(f"warning: {document.title}: {warning}"), err=True)
            elif check:
                volcano_job.check_template("flow", source.spec, "")
        found.append((source.metadata.namespace or namespace, document.body))
    return found


def _find(remote: "Remote", kind: Kind, namespace: str, name: str) -> Json:
    from gangline.cli.remote import FailedError, path

    if found := namespace and remote.find(path(kind, namespace, name)):
        return found
    raise FailedError(f"there is no {kind.name} {name} in namespace {namespace}")


def _say(verb: str, kind: Kind, item: Json) -> None:
    typer.echo(f"{verb} {kind.name}: {item['metadata']['namespace']}/{item['metadata']['name']}")


def _row(kind: Kind, item: Json) -> Json:
    meta = item["metadata"]
    row = {"name": meta["name"], "namespace": meta["namespace"]}
    if kind is kinds.JOB_FLOW:
        row["phase"] = item.get("status", {}).get("state", {}).get("phase", "")
        row["creation"] = meta["creationTimestamp"]
    return row


def _app(about: str) -> typer.Typer:
    commands = typer.Typer(no_args_is_help=True, help=about)
    for command in (create, list_, get, describe, delete):
        commands.command(command.__name__.rstrip("_"))(command)
    return commands


flows = _app("Manage Volcano's JobFlows.")
templates = _app("Manage the JobTemplates that JobFlows run.")
