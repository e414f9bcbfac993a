"""Says at start-up if the admission policy that protects bound pods is not installed."""

import structlog

from gangline.formats import kinds
from gangline.kube.client import Client
from gangline.model import api

log = structlog.get_logger()


async def report(client: Client) -> None:
    reply = await client.send(api.get(kinds.POLICY_BINDING.path("", kinds.BOUND_PODS_POLICY)))
    if not reply.ok:
        log.warning(
            "the admission policy is missing"
            if reply.status == 404
            else "cannot tell whether the admission policy is installed",
            policy=kinds.BOUND_PODS_POLICY,
            risk="without it, a tenant's edits of a bound pod take effect at our next restart",
            remedy="apply `gangline manifests`, or upgrade the chart",
        )
