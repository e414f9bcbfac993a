"""`gangline job`."""

from typing import Annotated

import typer

from gangline.cli.common import Format, Output
from gangline.cli.job_summary import describe, summary
from gangline.cli.vcctl import Kubeconfig, Master, connect, names_of, one_name, report, table
from gangline.formats import kinds
from gangline.model.api import Json

app = typer.Typer(no_args_is_help=True, help="Run and manage Volcano Jobs and MPIJobs.")

_COLUMNS = (
    *("name", "creation", "phase", "jobType", "replicas", "min"),
    *("pending", "running", "succeeded", "failed", "unknown", "retryCount"),
)
_RESOURCES = "cpu=1000m,memory=100Mi"

_names = names_of(kinds.VOLCANO_JOB, kinds.MPI_JOB)
Name = Annotated[str, typer.Argument(metavar="[NAME]", autocompletion=_names, show_default=False)]
NameFlag = Annotated[
    str, typer.Option("--name", "-N", autocompletion=_names, help="The job's name.")
]
Namespace = Annotated[str, typer.Option("--namespace", "-n")]
Queue = Annotated[str, typer.Option("--queue", "-q", autocompletion=names_of(kinds.QUEUE))]
Scheduler = Annotated[str, typer.Option("--scheduler", "-S", help="The job's schedulerName.")]


@app.command()
def run(
    ctx: typer.Context,
    name: Name = "",
    flag: NameFlag = "",
    filename: Annotated[
        str, typer.Option("--filename", "-f", help="Jobs or MPIJobs to create; - is stdin.")
    ] = "",
    image: Annotated[str, typer.Option("--image", "-i")] = "busybox",
    minimum: Annotated[int, typer.Option("--min", "-m", min=1, help="The gang's size.")] = 1,
    replicas: Annotated[int, typer.Option("--replicas", "-r", min=1)] = 1,
    requests: Annotated[str, typer.Option("--requests", "-R", help="Of each pod.")] = _RESOURCES,
    limits: Annotated[str, typer.Option("--limits", "-L", help="Of each pod.")] = _RESOURCES,
    scheduler: Scheduler = "",
    queue: Queue = "",
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """Create the jobs in a file, or a job of one task from flags."""
    from gangline.cli import job_client

    with connect(kubeconfig, master) as remote:
        if filename:
            _refuse_beside_a_file(ctx)
            manifests = job_client.from_file(filename)
        else:
            name = one_name(name, flag)
            spec = {"minAvailable": minimum, "schedulerName": scheduler, "queue": queue}
            manifests = [job_client.from_flags(name, image, replicas, requests, limits, spec)]
        created: list[Json] = []
        for job in job_client.create(remote, namespace, manifests):
            created.append(summary(job))
            if output is Format.TABLE:
                typer.echo(f"run job {created[-1]['name']} successfully")
        report(output, created, [])


def _refuse_beside_a_file(ctx: typer.Context) -> None:
    allowed = ("filename", "namespace", "kubeconfig", "master", "output")
    for option in ctx.command.params:
        if option.name and option.name not in allowed and ctx.params[option.name] != option.default:
            raise typer.BadParameter("has no effect with --filename", param_hint=option.opts[0])


@app.command("list")
def list_(
    queue: Queue = "",
    scheduler: Scheduler = "",
    selector: Annotated[str, typer.Option(help="Only jobs whose name holds this text.")] = "",
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A")] = False,
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    """List jobs."""
    from gangline.cli import job_client

    with connect(kubeconfig, master) as remote:
        rows = [
            row
            for row in map(summary, job_client.listed(remote, "" if all_namespaces else namespace))
            if selector in row["name"]
            and queue in ("", row["queue"])
            and scheduler in ("", row["scheduler"])
        ]
        rows.sort(key=lambda row: (row["namespace"], row["name"]))
        dated = [row | {"creation": row["creation"][:10]} for row in rows]
        report(output, rows, table(dated, ("namespace",) * all_namespaces + _COLUMNS))


def _on_one_job(
    ctx: typer.Context,
    name: Name = "",
    flag: NameFlag = "",
    namespace: Namespace = "default",
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Output = Format.TABLE,
) -> None:
    from gangline.cli import job_client

    name = one_name(name, flag)
    with connect(kubeconfig, master) as remote:
        job = job_client.find(remote, namespace, name)
        if ctx.info_name == "view":
            details = job_client.details(remote, job)
            report(output, details, describe(details))
        elif ctx.info_name == "delete":
            remote.delete(job_client.kind_of(job), job)
            report(output, summary(job), [f"delete job {job['metadata']['name']} successfully"])
        else:
            job_client.suspend(remote, job, ctx.info_name == "suspend")
            report(output, summary(job_client.find(remote, namespace, name)), [])


app.command("view", help="Show a job, its tasks and its events.")(_on_one_job)
app.command("suspend", help="Stop a job's pods, and keep the job.")(_on_one_job)
app.command("resume", help="Start a suspended job again.")(_on_one_job)
app.command("delete", help="Delete a job and its pods.")(_on_one_job)
