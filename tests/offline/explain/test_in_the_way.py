"""`explain` names the pods that keep a job from scattered cards, and `plan` shows their moves."""

import json

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import kinds
from gangline.formats.documents import Document
from gangline.model.policy import Policy
from gangline.offline.explain.answer import explain
from gangline.offline.loading.load import load
from tests.engine.actions.test_move import BIG, HOST, fixed, two
from tests.support import workloads as w
from tests.support.build import GPU, budget, flatten, nodes, queue
from tests.support.moves import MOVABLE, defragmenting, small
from tests.support.scene import START


def in_the_way(manifests, policy):
    documents = [Document("test", "", body) for body in flatten(manifests)]
    return explain(load(documents, policy, START), "big", START).in_the_way


def owner(failed, **spec):
    job = w.workload(
        kinds.BATCH_JOB, "a", status={"failed": failed}, template=w.template(1), **spec
    )
    job["metadata"]["uid"] = "a"
    return job


@pytest.mark.parametrize(
    ("manifests", "to", "veto"),
    [
        (two(annotations={MOVABLE: "false"}), "n1", "it is not marked gangline.io/movable"),
        (two(annotations={"volcano.sh/preemptable": "false"}), "n1", "it is not preemptable"),
        (two(budget("b", {"a": "a"}, minAvailable=1), labels={"a": "a"}), "n1", "PodDisruption"),
        (two(owner(0, backoffLimit=0)), "n1", "an eviction would fail its Job; put {action"),
        (two(owner(6)), "n1", "an eviction would fail its Job"),
        (
            [*two(nodeSelector={HOST: "n0"})[:2], fixed("n1", 2, nodeSelector={HOST: "n1"}), BIG],
            None,
            "no other node has room",
        ),
    ],
)
def test_a_pod_in_the_way_says_why_it_stays(manifests, to, veto):
    # The other node's pod is dearer to move.
    dearer = [m if m != fixed("n1") else fixed("n1", 2) for m in manifests]
    found = in_the_way(dearer, defragmenting())
    ((blocker,), vetoes) = found.pods, found.vetoes
    assert (blocker.pod, blocker.node, blocker.to, vetoes) == ("default/a", "n0", to, [])
    assert [each.startswith(veto) for each in blocker.vetoes] == [True]


def test_it_names_them_while_defragmentation_is_off():
    found = in_the_way(two(), Policy())
    assert [(each.pod, each.to, each.vetoes) for each in found.pods] == [("default/a", "n1", [])]
    assert found.vetoes == ["defragmentation is off for queue default; an admin can turn it on"]


@pytest.mark.parametrize(
    "manifests",
    [
        pytest.param([nodes(2), small("a", "n0"), fixed("n1", 8), BIG], id="too few cards"),
        pytest.param(two(queue("default", capability={GPU: "9"})), id="quota"),
        pytest.param(two(owner(5)), id="it would start"),
    ],
)
def test_nothing_is_in_the_way_of_a_job_that_waits_for_another_reason(manifests):
    assert in_the_way(manifests, defragmenting()) is None


def test_the_commands_show_moves_and_pods_in_the_way(tmp_path):
    cluster, config = tmp_path / "cluster.yaml", tmp_path / "config.yaml"
    cluster.write_text("\n---\n".join(map(json.dumps, flatten(two()))))
    config.write_text("defragmentation: {podsPerHour: 5}")

    def output(*arguments):
        return " ".join(CliRunner().invoke(app, [*map(str, arguments)]).stdout.split())

    assert "default/a n0 n1 default/big" in output("plan", cluster, "--scheduler-conf", config)
    move = {"pod": "default/a", "from": "n0", "to": "n1", "for": "default/big"}
    assert json.loads(output("plan", cluster, "--scheduler-conf", config, "-o", "json"))[
        "moves"
    ] == [move]
    assert "default/a on n0 fits on n1 movable" in output("explain", "big", "-f", cluster)
