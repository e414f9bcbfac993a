"""`plan` binds what the volume controller and the provisioners would have."""

from functools import partial

import pytest

from tests.support import storage
from tests.support.build import node, pod
from tests.support.scene import nodes_of, plan
from tests.support.storage import DRIVER, ZONE, ephemeral, mounting, storage_class

NODES = [node("n0", labels={ZONE: "a"}), node("n1", labels={ZONE: "b"})]
claim, volume = partial(storage.claim, phase=None), partial(storage.volume, phase=None)
IMMEDIATE = storage_class("now", driver=DRIVER, waits=False, zones=["b"])

CASES = {
    "a claim that names a volume is bound": ([claim("c", volumeName="v"), volume("v", on="n1")], 1),
    "a volume that names a claim is bound": (
        [claim("c"), volume("v", on="n1", claimRef={"namespace": "default", "name": "c"})],
        1,
    ),
    "a named volume that is too small is not": (
        [claim("c", volumeName="v"), volume("v", size=1)],
        None,
    ),
    "a named volume that another claim has is not": (
        [claim("b", volumeName="v"), claim("c", volumeName="v"), volume("v")],
        None,
    ),
    "an immediate claim gets the smallest volume that serves": (
        [claim("c"), volume("a", on="n0", size=99), volume("b", on="n1"), volume("c", size=1)],
        1,
    ),
    "one volume serves one claim": ([claim("b"), claim("c"), volume("v")], None),
    "an immediate claim is provisioned in the allowed zones": ([IMMEDIATE, claim("c", "now")], 1),
    "a claim that a cluster has left pending is not provisioned": (
        [IMMEDIATE, claim("c", "now", phase="Pending")],
        None,
    ),
    "a volume with no status is free for a claim that waits for its pod": (
        [storage_class("local"), claim("c", "local"), volume("v", "local", on="n1")],
        1,
    ),
}


@pytest.mark.parametrize(("objects", "expected"), CASES.values(), ids=CASES)
def test_hand_written_claims(objects, expected):
    result = plan(NODES, objects, pod("p", volumes=mounting("c")))
    assert nodes_of(result) == ({"p": f"n{expected}"} if expected else {})
    assert [p.reason for p in result.pending] == ([] if expected else ["VolumeClaimNotReady"])


def test_an_ephemeral_volume_gets_its_claim():
    result = plan(NODES, IMMEDIATE, pod("p", volumes=[ephemeral("scratch", "now")]))
    assert nodes_of(result) == {"p": "n1"}
