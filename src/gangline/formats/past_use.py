"""The UsageRecord, in which past use outlives a leader."""

from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta

from gangline.formats import wire
from gangline.formats.wire import Wire
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.past_use import QueueUse, UsageRecord

_Amount = Annotated[float, Meta(ge=0, le=1e9)]


class _Queue(Wire):
    gpus: _Amount = 0.0
    run_seconds: _Amount = 0.0
    job_gpus: _Amount = 0.0
    namespaces: dict[str, _Amount] = {}


class _Spec(Wire):
    since: datetime
    at: datetime
    queues: dict[str, _Queue] = {}


class RecordObject(wire.Object):
    spec: _Spec


def read(record: RecordObject) -> UsageRecord:
    spec = record.spec
    since, at = wire.seconds(spec.since), wire.seconds(spec.at)
    if since > at:
        raise InvalidError("spec.since", "is later than spec.at")
    queues = {
        n: QueueUse(q.gpus, q.run_seconds, q.job_gpus, q.namespaces) for n, q in spec.queues.items()
    }
    return UsageRecord(record.metadata.key, since, at, queues)


def observed(record: RecordObject) -> Json:
    spec: Json = msgspec.to_builtins(record.spec)
    return spec


def spec_of(record: UsageRecord) -> Json:
    queues = {
        name: _Queue(
            _short(use.gpus),
            round(use.run_seconds),
            _short(use.job_gpus),
            {namespace: _short(gpus) for namespace, gpus in use.namespaces.items()},
        )
        for name, use in record.queues.items()
    }
    times = {"since": wire.timestamp(record.since), "at": wire.timestamp(record.at)}
    return times | {"queues": msgspec.to_builtins(queues)}


def _short(gpus: float) -> float:
    return round(min(gpus, 1e9), 4)
