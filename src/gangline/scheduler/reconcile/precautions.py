"""Lets a controller record an eviction of its pods before that is sent."""

from gangline.controllers import cache
from gangline.controllers.cache import Settings
from gangline.controllers.writes import Precaution
from gangline.model import api
from gangline.model.api import Reply
from gangline.scheduler.context import Context
from gangline.scheduler.reconcile import requests
from gangline.scheduler.tasks import Task, backoff

_TRIES = 8


def take(precaution: Precaution, context: Context, settings: Settings) -> Task[None]:
    """It gives up in the end, or a job whose record cannot be written could never be evicted."""
    pauses, problem = backoff(0.05, 5.0), ""
    for _ in range(_TRIES):
        found: Reply = yield api.get(precaution.kind.path_of(precaution.key))
        if found.status == 404:
            return
        if found.ok:
            _, stored = cache.decode(precaution.kind, found.body, settings)
            patch = precaution.patch(stored, context.tasks.now)
            if patch is None or (result := (yield from requests.carry_out(patch))).ok:
                return
            problem = result.note.message if result.note else "it keeps changing, or no answer came"
        else:
            problem = found.message
        yield context.tasks.sleep(next(pauses))
    context.log.warning("an eviction may spend a retry", object=precaution.key, error=problem)
