"""Builds the record of past use."""

from gangline.formats import kinds, wire
from tests.support.scene import START

DAY = 86400
WEEK = 7 * DAY


def record(at=START, **queues):
    """Each queue has held so many GPUs for ten weeks, or its namespaces have."""
    used = {
        name: {"gpus": sum(use.values()), "namespaces": use}
        if isinstance(use, dict)
        else {"gpus": use, "namespaces": {"default": use}}
        for name, use in queues.items()
    }
    spec = {"since": wire.timestamp(at - 10 * WEEK), "at": wire.timestamp(at), "queues": used}
    return kinds.USAGE_RECORD.typed(metadata={"name": "past-use"}, spec=spec)
