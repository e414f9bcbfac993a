"""`gangline run`."""

import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gangline.cli.common import (
    CardPolicy,
    DeviceConfigFile,
    Kubeconfig,
    NodeLabelSelector,
    NodePolicy,
    SchedulerConf,
    refusing_bad_input,
)
from gangline.cli.history import Location
from gangline.manifests import DEFAULT_NAMESPACE, NAME
from gangline.model.errors import InvalidError

_DASHBOARD = "127.0.0.1:8090"
_INCUMBENTS = ("default-scheduler", "volcano", "hami-scheduler")


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def run(
    kubeconfig: Kubeconfig = None,
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(help="Schedule pods with this schedulerName. Repeatable.", show_default=NAME),
    ] = None,
    scheduler_conf: SchedulerConf = None,
    device_config_file: DeviceConfigFile = None,
    node_scheduler_policy: NodePolicy = "",
    gpu_scheduler_policy: CardPolicy = "",
    node_label_selector: NodeLabelSelector = "",
    listen_address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve /healthz, /readyz, /metrics.")
    ] = ":8080",
    metrics_job_names: Annotated[
        bool, typer.Option(help="Serve the series that name a job or a pod. /metrics has no login.")
    ] = True,
    dashboard_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT|off",
            help="Where to serve the dashboard, which names every job and has no login.",
            show_default=_DASHBOARD,
        ),
    ] = None,
    webhook_address: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT", help="Serve the admission webhook that the chart sets up."
        ),
    ] = "",
    shadow: Annotated[
        bool,
        typer.Option(
            "--shadow", help="Write nothing. Report where the present scheduler does otherwise."
        ),
    ] = False,
    leader_elect: Annotated[
        bool, typer.Option(help="Schedule only while holding a Lease, so that replicas are safe.")
    ] = True,
    leader_elect_resource_namespace: Annotated[
        str, typer.Option(help="The namespace of the Lease, and of the webhook's Secret.")
    ] = DEFAULT_NAMESPACE,
    leader_elect_resource_name: Annotated[str, typer.Option(help="The Lease's name.")] = NAME,
    resource_sync_timeout: Annotated[
        str,
        typer.Option(
            metavar="DURATION",
            help="Log what is still not loaded after this long, and keep waiting.",
        ),
    ] = "60s",
    controllers: Annotated[
        str,
        typer.Option(
            metavar="NAME,...",
            help="Also run these: mpijob, job, cronjob, jobflow, podgroup, queue, or all.",
        ),
    ] = "",
    gang_scheduling: Annotated[
        str,
        typer.Option(
            metavar="volcano|NAME|none|template",
            help="The scheduler for MPIJobs. Any but volcano gets coscheduling's PodGroup. With "
            "none there are no gangs, and with template none if a job names another scheduler.",
        ),
    ] = "",
    namespace: Annotated[str, typer.Option(help="Run only the MPIJobs of this namespace.")] = "",
    cluster_domain: Annotated[
        str, typer.Option(help="End the host names in an MPIJob's hostfile with this domain.")
    ] = "",
    queue_command_namespace: Annotated[
        list[str] | None,
        typer.Option(
            help="Obey Commands for queues only from this namespace. Repeatable.",
            show_default="default",
        ),
    ] = None,
    history: Location = None,
    history_retention: Annotated[
        str,
        typer.Option(
            metavar="DURATION", help="Forget a job this long after it has ended. 0 keeps all."
        ),
    ] = "400d",
    log_level: Annotated[
        LogLevel, typer.Option(help="debug adds how each waiting pod's request was read.")
    ] = LogLevel.INFO,
    check: Annotated[
        bool, typer.Option("--check", help="Only check the flags and files. Needs no cluster.")
    ] = False,
) -> None:
    """Schedule pods on a cluster."""
    gc.set_threshold(50_000)  # or collections take a seventh of the time of these imports
    from gangline.cli import configuration
    from gangline.controllers import catalog
    from gangline.formats import wire
    from gangline.server import run as server

    with refusing_bad_input():
        dashboard = dashboard_address or _DASHBOARD
        lease = leader_elect_resource_namespace, leader_elect_resource_name
        seconds = resource_sync_timeout + "s" * resource_sync_timeout[-1:].isdigit()
        named = catalog.named(controllers.split(","))
        _check_mpi_flags("mpijob" in named, gang_scheduling, namespace, cluster_domain)
        if queue_command_namespace and "queue" not in named:
            problem = "has no effect without --controllers queue"
            raise InvalidError("--queue-command-namespace", problem)
        if shadow and (named or webhook_address):
            flag = "--controllers" if named else "--webhook-address"
            raise InvalidError(flag, "cannot run with --shadow, which writes nothing")
        flags = device_config_file, node_scheduler_policy, gpu_scheduler_policy, node_label_selector
        given = configuration.given(None, *flags)
        options = server.Options(
            kubeconfig=kubeconfig,
            scheduler_names=tuple(scheduler_name or (_INCUMBENTS if shadow else [NAME])),
            controllers=named,
            gang_scheduling=gang_scheduling,
            mpi_namespace=namespace,
            cluster_domain=cluster_domain,
            queue_command_namespaces=tuple(queue_command_namespace or ["default"]),
            scheduler_conf=scheduler_conf,
            vendors=given.vendors(webhook=bool(webhook_address)),
            devices=given.devices,
            shadow=shadow,
            probes=_address(listen_address, "--listen-address"),
            metrics_job_names=metrics_job_names,
            dashboard=None if dashboard == "off" else _address(dashboard, "--dashboard-address"),
            dashboard_required=bool(dashboard_address),
            lease=lease if leader_elect and not shadow else None,
            webhook=_address(webhook_address, "--webhook-address") if webhook_address else None,
            namespace=leader_elect_resource_namespace,
            sync_timeout=wire.duration(seconds, "--resource-sync-timeout"),
            log_level=log_level,
            history=history or ("off" if shadow else ""),
            history_retention=wire.run_time(history_retention, "--history-retention"),
        )
        if check:
            _check(options.scheduler_conf, options.history)
            return typer.echo("The configuration is valid.")
        raise typer.Exit(server.run(options))


def _check(scheduler_conf: Path | None, history: str) -> None:
    """This reads what the scheduler would read at its start, and connects to nothing."""
    from gangline.history.database import Database
    from gangline.server import logs
    from gangline.server.config import ConfigFile

    logs.configure("warning")
    if scheduler_conf:
        ConfigFile(scheduler_conf)
    if history != "off":
        Database(history)


def _check_mpi_flags(running: bool, gang_scheduling: str, namespace: str, domain: str) -> None:
    from gangline.formats.templates import is_dns_label, require

    flags = {"gang-scheduling": gang_scheduling, "namespace": namespace, "cluster-domain": domain}
    for flag, value in flags.items():
        require(running or not value, f"--{flag}", "has no effect without --controllers mpijob")
    valid = not namespace or is_dns_label(namespace)
    require(valid, "--namespace", f"{namespace!r} is not a namespace's name")
    valid = not domain or all(map(is_dns_label, domain.split(".")))
    require(valid, "--cluster-domain", f"{domain!r} is not a domain such as cluster.local")


def _address(text: str, flag: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 2**16):
        raise InvalidError(flag, f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)
