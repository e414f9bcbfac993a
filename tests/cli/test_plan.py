import json

import pytest
import yaml
from typer.testing import CliRunner

from gangline.cli import app
from tests.support import cards
from tests.support.build import flatten, gang, group, node, pod, queue

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def plan(*manifests, arguments=("-o", "json")):
    text = yaml.safe_dump_all(flatten(manifests))
    return CliRunner().invoke(app, ["plan", "-", *arguments], input=text)


def test_json_keeps_its_contract():
    result = plan(
        node("n"), pod("low", gpus=8, on="n"), pod("a", gpus=8, priority=1), pod("b", gpus=9)
    )
    assert result.exit_code == 0
    output = json.loads(result.stdout)
    assert output["bindings"] == [
        {"pod": "default/a", "node": "n", "devices": [], "job": "default/a"}
    ]
    assert output["evictions"] == [
        {"pod": "default/low", "for": "default/a", "why": "its priority 0 is below 1"}
    ]
    (pending,) = output["pending"]
    assert (pending["pod"], pending["reason"]) == ("default/b", "NeverFits")


def test_every_unbound_pod_is_ours():
    result = plan(node("n"), pod("p", schedulerName="other"))
    assert len(json.loads(result.stdout)["bindings"]) == 1


def test_the_table_keeps_markup_and_escapes_as_text():
    odd = {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}}
    result = plan(node("[red]n\x1b[2J"), gang("g", 2, gpus=1), odd, arguments=())
    assert "[red]n\\x1b[2J x2" in result.stdout
    assert "1 Widget (example.com/v1)" in result.stdout
    assert "2 pods to bind, 0 to evict, 0 waiting." in result.stdout


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (pod("p", cpu="lots"), "Pod default/p: spec.containers[0].resources.requests[cpu]"),
        (pod("p", memory="-1Gi"), "resources.requests[memory]: -1Gi is negative"),
        (pod("p", tolerations="all"), "spec.tolerations"),
        (node("n", gpus="8 GPUs"), "Node n: status.allocatable[nvidia.com/gpu]"),
        (pod("p", tolerations=[{"operator": "exists"}]), "spec.tolerations[0].operator"),
        (node("n", taints=[{"key": "a", "effect": "Noschedule"}]), "spec.taints[0].effect"),
        (
            pod("p", affinity={"nodeAffinity": {PREFERRED: [{"weight": 10**19}]}}),
            "weight: must be from 1 to 100",
        ),
        ({"actions": "allocate"}, "give it as --scheduler-conf"),
        (group("g", "two"), "PodGroup default/g: spec.minMember"),
        (group("g", -1), "spec.minMember: -1 is negative"),
        (group("g", 1, networkTopology={"mode": "firm"}), "spec.networkTopology.mode"),
        (queue("q", capability={"cpu": "1x"}), "Queue q: spec.capability[cpu]"),
    ],
)
def test_bad_input_names_the_object_and_field(manifest, field):
    result = plan(manifest)
    assert (result.exit_code, result.stdout) == (2, "")
    assert field in result.stderr


def test_a_bad_time_is_refused():
    result = plan(node("n"), arguments=("--now", "noon"))
    assert result.exit_code == 2
    assert "--now" in result.stderr


@pytest.mark.parametrize(
    ("output", "shown"), [("json", "zo\u00eb".encode()), ("table", rb"zo\xeb")]
)
def test_a_name_that_the_locale_cannot_show_is_still_printed(output, shown):
    text = yaml.safe_dump_all([node("zo\u00eb"), pod("p")])
    result = CliRunner(charset="ascii").invoke(app, ["plan", "-", "-o", output], input=text)
    assert shown in result.stdout_bytes


def test_an_indenting_tab_is_named():
    result = CliRunner().invoke(app, ["plan", "-"], input="kind: Pod\nmetadata:\n\tname: p\n")
    assert "line 3" in result.stderr
    assert "indented with a tab" in result.stderr


@pytest.mark.parametrize(
    ("flags", "card"),
    [
        ((), "a-0"),
        (("--gpu-scheduler-policy", "spread"), "a-1"),
        (("--node-scheduler-policy", "spread"), "b-0"),
        (("--node-label-selector", "gpu=on"), "b-0"),
    ],
)
def test_it_takes_the_flags_of_hamis_scheduler(flags, card):
    hosts = [cards.node("a", 2), cards.node("b", 2, labels={"gpu": "on"})]
    old = cards.pod("old", 1, 4000, on="a", holds="a-0,NVIDIA,4000,0:;")
    result = plan(hosts, old, cards.pod("p", 1, 4000), arguments=("-o", "json", *flags))
    assert json.loads(result.stdout)["bindings"][0]["devices"][0]["id"] == card
