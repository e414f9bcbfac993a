"""A burst of pods that each have a claim for one device."""

import base64
import bisect

from benchmarks.harness.burst import burst
from benchmarks.harness.stage import BadRunError
from gangline.formats.kinds import RESOURCE_CLAIM
from gangline.model import api

_CLAIMS = {
    "key": base64.b64encode(b"/registry/resourceclaims/").decode(),
    "range_end": base64.b64encode(b"/registry/resourceclaims0").decode(),
    "keys_only": True,
    "limit": 1,
}


def claim_burst(stage, contender, cap):
    """The clock starts at the first write to a claim, so writing them all first gains nothing."""
    loaded = int(stage.plane.etcd.call(api.post("/v3/kv/range", _CLAIMS))["header"]["revision"])

    def is_written(revision):
        query = _CLAIMS | {"revision": revision, "min_mod_revision": loaded + 1}
        return bool(stage.plane.etcd.call(api.post("/v3/kv/range", query)).get("kvs"))

    def first_write(first_bind):
        return bisect.bisect_left(range(first_bind), True, lo=loaded, key=is_written)

    figures = burst(stage, contender, cap, first_write=first_write)
    check_devices(stage.list(RESOURCE_CLAIM), stage.bound_pods())
    return figures


def check_devices(claims, bound):
    """Raise unless each pod has a device of its own, on its node. A pool has its node's name."""
    statuses = {claim["metadata"]["name"]: claim["status"] for claim in claims}
    taken = set()
    for pod in bound:
        meta, spec = pod["metadata"], pod["spec"]
        status = statuses[spec["resourceClaims"][0]["resourceClaimName"]]
        if meta["uid"] not in [consumer["uid"] for consumer in status.get("reservedFor", ())]:
            raise BadRunError(f"{meta['name']} is bound, but its claim is not reserved for it")
        (result,) = status["allocation"]["devices"]["results"]
        device = result["pool"], result["device"]
        if device in taken or result["pool"] != spec["nodeName"]:
            raise BadRunError(f"{meta['name']} cannot use {'/'.join(device)}")
        taken.add(device)
