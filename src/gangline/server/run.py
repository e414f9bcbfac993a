"""Starts the live scheduler, and stops it cleanly."""

import asyncio
import gc
import signal
import sys
from pathlib import Path

import structlog
import uvloop
from aiohttp import web
from msgspec import Struct

from gangline.control.core import Core
from gangline.control.runner import Runner
from gangline.controllers import podgroup
from gangline.controllers.catalog import Controller
from gangline.controllers.world import Settings
from gangline.formats.hami.vendors import Vendors
from gangline.formats.sources import sources
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.kube.lease import Lease
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.server import probes
from gangline.server.config import ConfigFile
from gangline.server.keys import make_keys
from gangline.server.scheduler import LeaseLostError, Scheduler

log = structlog.get_logger()


class Options(Struct, frozen=True, kw_only=True):
    kubeconfig: Path | None
    scheduler_names: tuple[str, ...]
    controllers: dict[str, Controller]
    gang_scheduling: str
    scheduler_conf: Path | None
    vendors: Vendors
    host: str
    port: int
    lease: tuple[str, str] | None  # namespace and name
    sync_timeout: float


def run(options: Options) -> int:
    """Returns the exit status. Raises InvalidError."""
    _configure_logs()
    return uvloop.run(_serve(options))


def _configure_logs() -> None:
    """JSON lines, or key=value at a terminal. Both escape whatever users have named things."""
    processors = structlog.processors
    first = ["timestamp", "level", "event"]
    structlog.configure(
        processors=[
            processors.add_log_level,
            processors.TimeStamper(fmt="iso"),
            processors.format_exc_info,
            processors.KeyValueRenderer(key_order=first)
            if sys.stderr.isatty()
            else processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def _core(options: Options, policy: Policy) -> Core:
    read = sources(options.scheduler_names, options.vendors)
    if "podgroup" in options.controllers:
        read = podgroup.holding_lone_pods(read)
    core = Core(read, policy, log)
    if options.controllers:
        settings = Settings(make_keys, options.scheduler_names, options.gang_scheduling)
        core.runner = Runner(core, options.controllers, settings)
    return core


async def _serve(options: Options) -> int:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    file = ConfigFile(options.scheduler_conf) if options.scheduler_conf else None
    core = _core(options, file.policy if file else Policy())
    async with Client(credentials.load(options.kubeconfig)) as client:
        scheduler = Scheduler(
            core, client, Lease(client, *options.lease) if options.lease else None
        )
        runner = web.AppRunner(probes.application(scheduler), access_log=None, shutdown_timeout=1)
        await runner.setup()
        following = asyncio.create_task(file.follow(scheduler.configure)) if file else None
        try:
            await _listen(runner, options.host, options.port)
            log.info(
                "starting", names=sorted(options.scheduler_names), probes=runner.addresses[0][:2]
            )
            # Modules are most of what a collection would walk, and they never go.
            gc.freeze()
            gc.set_threshold(20_000, 20, 20)
            await scheduler.run(stop, options.sync_timeout)
        except LeaseLostError:
            return 1
        finally:
            if following:
                following.cancel()
            await runner.cleanup()
    log.info("stopped")
    return 0


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host or None, port).start()
    except OSError as error:
        raise InvalidError("--listen-address", error.strerror or str(error)) from None
