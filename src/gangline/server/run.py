"""Starts the live scheduler, and stops it cleanly."""

import asyncio
import gc
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
import uvloop
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from gangline.controllers import podgroup
from gangline.controllers.admission import Admission
from gangline.controllers.cache import Settings
from gangline.controllers.catalog import Controller
from gangline.formats import marks
from gangline.formats.carried import Configuration, Devices, without_secrets
from gangline.formats.hami.vendors import Vendors
from gangline.formats.sources import sources
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.kube.lease import Lease
from gangline.model.errors import InvalidError
from gangline.model.history import CREDENTIALS
from gangline.model.node_load import LoadRules, MetricsSource
from gangline.model.policy import Policy
from gangline.scheduler.core import Core
from gangline.scheduler.reconcile.runner import Runner
from gangline.scheduler.shadow import Shadow
from gangline.server import extender, logs, node_load, policy_check, probes
from gangline.server.config import ConfigFile
from gangline.server.dashboard import site
from gangline.server.dashboard.api import Api
from gangline.server.history import History
from gangline.server.keys import make_keys
from gangline.server.metrics.volcano import PluginLatency
from gangline.server.outside import while_configured
from gangline.server.questions import watch as questions
from gangline.server.questions.asked import Setup
from gangline.server.questions.workers import Workers
from gangline.server.scheduler import DeposedError, Scheduler
from gangline.server.supervisor import Supervisor
from gangline.server.threads import LoopThread, hide_tls_tracebacks, run_on
from gangline.server.webhook import certificates, reviews

if TYPE_CHECKING:
    from gangline.history.writer import Writer

log = structlog.get_logger()

Address = tuple[str, int]


class Options(Struct, frozen=True, kw_only=True):
    kubeconfig: Path | None
    scheduler_names: tuple[str, ...]
    controllers: dict[str, Controller]
    gang_scheduling: str
    mpi_namespace: str
    cluster_domain: str
    queue_command_namespaces: tuple[str, ...]
    scheduler_conf: Path | None
    vendors: Vendors
    devices: Devices  # what the vendors were read from
    shadow: bool
    probes: Address
    metrics_job_names: bool
    dashboard: Address | None
    dashboard_required: bool
    lease: tuple[str, str] | None  # namespace and name
    sync_timeout: float
    log_level: str
    webhook: Address | None
    namespace: str  # of the webhook's Service and Secret
    history: str  # a file, a URL, "off", or empty for the default file
    history_retention: float

    @property
    def settings(self) -> Settings:
        return Settings(
            make_keys,
            self.scheduler_names,
            self.gang_scheduling,
            self.queue_command_namespaces,
            mpi_namespace=self.mpi_namespace,
            cluster_domain=self.cluster_domain,
        )


def run(options: Options) -> int:
    """Returns the exit status. Raises InvalidError."""
    logs.configure(options.log_level)
    return uvloop.run(_serve(options))


def _core(options: Options, policy: Policy) -> Core:
    read = sources(options.scheduler_names, options.vendors, policy.workloads)
    read = marks.keeping(policy.keys_read, read)
    if "podgroup" in options.controllers:
        read = podgroup.holding_lone_pods(read, policy.workloads)
    core = (Shadow if options.shadow else Core)(read, policy, log)
    if options.controllers:
        core.runner = Runner(
            core, options.controllers, replace(options.settings, workloads=policy.workloads)
        )
    if options.log_level == "debug":
        logs.log_requests(core)
    return core


async def _serve(options: Options) -> int:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    latency = PluginLatency()
    file = ConfigFile(options.scheduler_conf, latency.observe) if options.scheduler_conf else None
    core = _core(options, file.policy if file else Policy())
    asyncio.get_running_loop().set_exception_handler(hide_tls_tracebacks)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        # This thread schedules. The Lease, the probes and the refreshing of credentials are on
        # a second one, so that they never wait for a decision.
        thread = await enter(LoopThread("supervisor"))
        client = Client(credentials.load(options.kubeconfig), read_only=options.shadow)
        await enter(thread.inside(client))
        lease = Lease(client, *options.lease) if options.lease else None
        supervisor = Supervisor(thread.loop, lease)
        scheduler = Scheduler(core, await enter(client.fork()), supervisor)
        await _record_history(stack, scheduler, options)
        if file:
            stack.callback(asyncio.create_task(file.follow(scheduler.configure)).cancel)
            scheduler.metrics.registry.register(latency)
            _call_outside(stack, scheduler, await enter(client.fork()), latency)
        app = probes.application(scheduler, supervisor, options.metrics_job_names)
        address = await enter(thread.inside(_listening(app, options.probes, "--listen-address")))
        names = sorted(options.scheduler_names)
        log.info("starting", names=names, probes=address, shadow=options.shadow)
        asking = await enter(client.fork())
        workers = Workers(core, asking, Setup(options.history, partial(_carried, options, file)))
        if not options.shadow:
            answering = questions.follow(asking, workers, lambda: scheduler.leading)
            stack.push_async_callback(_stop, asyncio.create_task(answering))
            stack.callback(run_on(thread.loop, policy_check.report(client)).cancel)
        await _serve_dashboard(stack, scheduler, asking, workers, options)
        await _serve_webhook(stack, client, options)
        # Modules are most of what a collection would walk, and they never go.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        try:
            await scheduler.run(stop, options.sync_timeout)
        except DeposedError:
            return 1
    log.info("stopped")
    if isinstance(core, Shadow):
        print(core.summary, end="")
    return 0


def _carried(options: Options, file: ConfigFile | None) -> Configuration:
    return Configuration(without_secrets(file.in_force, "") if file else None, options.devices)


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _call_outside(
    stack: AsyncExitStack, scheduler: Scheduler, client: Client, latency: PluginLatency
) -> None:
    """A standby reads the loads too, so that it has them when it takes over."""
    engine = scheduler.core.engine

    def load_settings() -> tuple[LoadRules, MetricsSource] | None:
        rules, source = engine.ledger.policy.node_load, engine.ledger.policy.metrics
        return (rules, source) if rules and source else None

    for work in (
        while_configured(
            lambda: engine.ledger.policy.extender,
            partial(extender.follow, scheduler, client, latency.observe),
        ),
        while_configured(load_settings, partial(node_load.follow, engine, client, scheduler.kick)),
    ):
        stack.push_async_callback(_stop, asyncio.create_task(work))


async def _record_history(stack: AsyncExitStack, scheduler: Scheduler, options: Options) -> None:
    if options.history == "off":
        return

    @cache
    def make_writer() -> "Writer":
        from gangline.history.database import Database
        from gangline.history.writer import Writer

        return Writer(Database(options.history), options.history_retention)

    if "://" in options.history or CREDENTIALS.search(options.history):
        make_writer()  # anything but a file's name may be refused, and that stops the start
    history = History(scheduler.core, make_writer, lambda: scheduler.leading)
    scheduler.metrics.registry.register(history)
    await stack.enter_async_context(history.recording())


async def _serve_dashboard(
    stack: AsyncExitStack, scheduler: Scheduler, client: Client, workers: Workers, options: Options
) -> None:
    if options.dashboard is None:
        return
    app = site.application(Api(scheduler, client, workers, options.history), options.dashboard[0])
    try:
        listening = _listening(app, options.dashboard, "--dashboard-address")
        host, port = await stack.enter_async_context(listening)
    except InvalidError as error:
        if options.dashboard_required:
            raise
        log.warning("no dashboard", error=str(error))
    else:
        log.info("dashboard", url=f"http://{f'[{host}]' if ':' in host else host}:{port}/")


async def _serve_webhook(stack: AsyncExitStack, client: Client, options: Options) -> None:
    """It has a third thread, so that tenants' large objects cannot delay a renewal either."""
    if options.webhook is None:
        return
    enter = stack.enter_async_context
    thread = await enter(LoopThread("webhook"))
    client = await enter(thread.inside(client.fork()))
    keeper = certificates.Keeper(client, options.namespace)
    app = reviews.application(Admission(options.settings, options.vendors), client)
    await enter(thread.inside(_listening(app, options.webhook, "--webhook-address", keeper.tls)))
    stack.callback(run_on(thread.loop, keeper.run()).cancel)


@asynccontextmanager
async def _listening(
    app: web.Application,
    address: Address,
    flag: str,
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[Address]:
    """Serves on the running loop, and yields the address that it got."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, address[0] or None, address[1], ssl_context=tls).start()
    except OSError as error:
        raise InvalidError(flag, error.strerror or str(error)) from None
    else:
        yield runner.addresses[0][0], runner.addresses[0][1]
    finally:
        await runner.cleanup()
