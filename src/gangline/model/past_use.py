"""What queues and namespaces have used, as it is kept in the cluster."""

from collections.abc import Mapping

from msgspec import Struct

RECORD_NAME = "past-use"


class QueueUse(Struct, frozen=True, gc=False):
    """Amounts are the GPUs held on average, where older use counts for less."""

    gpus: float = 0.0  # above its stated quota
    run_seconds: float = 0.0  # how long its pods usually run; 0 if none has ended
    job_gpus: float = 0.0  # the size of its usual job
    namespaces: Mapping[str, float] = {}


class UsageRecord(Struct, frozen=True, gc=False):
    key: str
    since: float  # when counting began
    at: float
    queues: Mapping[str, QueueUse]
