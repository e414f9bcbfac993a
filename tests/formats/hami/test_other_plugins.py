"""Volcano's older sharing, and cards that two device plugins offer."""

import pytest

from tests.support import build
from tests.support.cards import card, node
from tests.support.scene import plan

VGPU = {f"volcano.sh/vgpu-{name}": "9999" for name in ("number", "memory", "cores")}
ROWS = {"volcano.sh/node-vgpu-register": "a,10,40960,NVIDIA-A100,true,hami-core:"}


@pytest.mark.parametrize("resource", ["volcano.sh/gpu-memory", "volcano.sh/gpu-number"])
def test_volcanos_older_sharing_is_refused_by_name(resource):
    host = build.node("n", resources={resource: "32000"})
    (waiting,) = plan(host, build.pod("p", resources={resource: "1"})).pending
    assert waiting.reason == "Unsupported"
    assert resource in waiting.message


@pytest.mark.parametrize(
    ("host", "words"),
    [
        (build.node("n", gpus=0, resources=VGPU, annotations=ROWS), ""),
        (build.node("n", gpus=1, resources=VGPU, annotations=ROWS), "plugin offers nvidia.com/gpu"),
        (node("n", [card("a")], annotations=ROWS), "two device plugins offer one card"),
    ],
)
def test_a_node_that_offers_its_cards_twice_is_named(host, words):
    notes = [note for note in plan(host).notes if note.startswith("node n: ")]
    assert [words in note for note in notes] == [True] * bool(words)


@pytest.mark.parametrize("key", ["gpu-fraction", "gpu-memory"])
def test_a_pod_that_asks_for_a_share_in_kais_way_does_not_start_without_a_gpu(key):
    pods = [build.pod(f"p{n}", gpus=n, annotations={key: "1"}) for n in (0, 1)]
    result = plan(build.node("n"), pods)
    (waiting,) = result.pending
    assert (waiting.pod, waiting.reason) == ("default/p0", "Unsupported")
    assert key in waiting.message
