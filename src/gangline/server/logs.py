"""The live scheduler's log."""

import sys

import msgspec
import structlog

from gangline.formats import kinds
from gangline.model.api import Kind
from gangline.scheduler.context import Context


def configure(level: str) -> None:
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
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def log_requests(core: Context) -> None:
    """Say how each waiting pod's request was read, whenever the pod changes."""
    log = structlog.get_logger()

    def changed(kind: Kind, key: str) -> None:
        info = core.pod(key) if kind is kinds.POD else None
        if info and info.pod.ours and not info.pod.node:
            shape = info.pod.shape
            log.debug(
                "request",
                pod=key,
                resources=dict(shape.requests),
                cards=msgspec.to_builtins(shape.cards.requests) if shape.cards else (),
                problem=shape.refusal and shape.refusal.message,
            )

    core.watchers.append(changed)
