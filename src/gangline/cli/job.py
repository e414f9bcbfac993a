"""`gangline job`."""

import sys
import time
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import typer

from gangline.cli.common import Format, Output, print_json
from gangline.cli.job_summary import describe, summary
from gangline.cli.vcctl import Kubeconfig, Master, connect, names_of, one_name, report, table
from gangline.formats import kinds
from gangline.model.api import Json
from gangline.model.overview import JobQuestion, JobState

app = typer.Typer(
    no_args_is_help=True, help="List jobs of every kind; manage Volcano Jobs and MPIJobs."
)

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
Namespace = Annotated[str, typer.Option("--namespace", "-n", help="The job's namespace.")]
Queue = Annotated[
    str,
    typer.Option("--queue", "-q", autocompletion=names_of(kinds.QUEUE), help="The job's queue."),
]
Scheduler = Annotated[str, typer.Option("--scheduler", "-S", help="The job's schedulerName.")]


@app.command()
def run(
    ctx: typer.Context,
    name: Name = "",
    flag: NameFlag = "",
    filename: Annotated[
        str, typer.Option("--filename", "-f", help="Jobs or MPIJobs to create; - is stdin.")
    ] = "",
    image: Annotated[str, typer.Option("--image", "-i", help="Of each pod.")] = "busybox",
    minimum: Annotated[int, typer.Option("--min", "-m", min=1, help="The gang's size.")] = 1,
    replicas: Annotated[int, typer.Option("--replicas", "-r", min=1, help="How many pods.")] = 1,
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


class ListFormat(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    VCCTL = "vcctl"


@app.command("list")
def list_(
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", show_default="default, or a tenant's own", help="Only this one."
        ),
    ] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="All that you may view.")
    ] = False,
    queue: Annotated[
        str,
        typer.Option(
            "--queue", "-q", autocompletion=names_of(kinds.QUEUE), help="It, and those below it."
        ),
    ] = "",
    state: Annotated[
        list[JobState] | None,
        typer.Option("--state", "-t", case_sensitive=False, help="Repeatable."),
    ] = None,
    kind: Annotated[str, typer.Option(help="Such as jobset, deployment or vcjob.")] = "",
    reason: Annotated[str, typer.Option(help="Only jobs that wait for this reason.")] = "",
    node: Annotated[str, typer.Option(help="Only jobs with a pod on this node.")] = "",
    selector: Annotated[
        str, typer.Option(metavar="TEXT", help="Only jobs whose name holds this text.")
    ] = "",
    scheduler: Annotated[
        str, typer.Option("--scheduler", "-S", help="Only Volcano Jobs and MPIJobs that name it.")
    ] = "",
    limit: Annotated[int, typer.Option(min=1, help="Show at most so many.")] = 10_000,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Repeat until Ctrl-C.")] = False,
    interval: Annotated[int, typer.Option(min=2, help="The seconds between two lists.")] = 5,
    kubeconfig: Kubeconfig = None,
    master: Master = "",
    output: Annotated[
        ListFormat,
        typer.Option("--output", "-o", help="vcctl prints that program's jobs and columns."),
    ] = ListFormat.TABLE,
) -> None:
    """List the workloads of every kind that run or wait, and why they wait."""
    from gangline.cli import job_list, list_text

    wanted = JobQuestion(
        namespace="" if all_namespaces else "default" if namespace is None else namespace,
        queue=queue,
        states=frozenset(state or ()),
        kind=kind,
        reason=reason,
        node=node,
        text=selector,
        limit=limit,
    )
    with connect(kubeconfig, master) as remote, suppress(*[KeyboardInterrupt] * watch):
        while True:
            if output is ListFormat.VCCTL:
                rows = job_list.as_in_vcctl(remote, wanted, scheduler)
                lines = table(rows, ("namespace",) * all_namespaces + _COLUMNS)
            else:
                rows = job_list.rows(remote, wanted, namespace or "", scheduler)
                lines = list_text.jobs(rows, time.time(), all_namespaces, output is ListFormat.WIDE)
            if output is ListFormat.JSON:
                print_json(rows)
            else:
                home = "\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n"
                typer.echo("\n".join([home + time.ctime()] * watch + lines))
            if not watch:
                return
            time.sleep(interval)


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
