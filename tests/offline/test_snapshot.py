"""Snapshots: what they leave out, and that plans do not notice."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import snapshot, wire
from gangline.formats.documents import Document, parse
from gangline.formats.redaction import redact
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.offline import plan as planner
from gangline.offline.loading import files
from gangline.offline.loading.load import load
from tests.support import build, cards, dra, storage
from tests.support.build import GPU, flatten, gang, node, nodes, pod
from tests.support.scene import START, nodes_of, reasons_of

VERSION_1 = str(Path(__file__).parent / "data" / "snapshot-v1.json")
SECRET = "hunter2"
HOST = "kubernetes.io/hostname"
APART = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": HOST}
OPAQUE = [{"opaque": {"driver": dra.DRIVER, "parameters": {"token": SECRET}}}]
LAST_APPLIED = {"kubectl.kubernetes.io/last-applied-configuration": SECRET, "note": SECRET}


def one_of_everything():
    talkative = build.container(
        gpus=1, image=SECRET, command=[SECRET], args=[SECRET], env=[{"name": "A", "value": SECRET}]
    )
    inline = {"name": "inline", "csi": {"driver": "d", "volumeAttributes": {"key": SECRET}}}
    disk = storage.bound("data", on="n1")
    disk[0]["spec"]["csi"]["volumeAttributes"] = {"key": SECRET}
    return [
        nodes(3, annotations=LAST_APPLIED),
        node("kept", taints=[{"key": "team", "value": "x", "effect": "NoSchedule"}]),
        build.hypernode("r0", 1, nodes=["n1", "n2"]),
        build.priority_class("high", 10, description=SECRET),
        build.queue("q", capability={GPU: "16"}, annotations=LAST_APPLIED),
        build.budget("b", {"app": "web"}, minAvailable=1) | {"status": {"disruptionsAllowed": 0}},
        gang("big", 3, gpus=8, spec={"queue": "q", "networkTopology": {"highestTierAllowed": 1}}),
        pod("talkative", containers=[talkative], volumes=[inline], annotations=LAST_APPLIED),
        pod("timed", gpus=8, on="n0", annotations={"gangline.io/run-time": "1h"}),
        [
            pod(
                f"web-{i}",
                labels={"app": "web"},
                affinity={
                    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}
                },
                topologySpreadConstraints=[
                    APART | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
                ],
            )
            for i in range(2)
        ],
        cards.node("shared", 3, annotations={"hami.io/device-cordon": "shared-2"}),
        cards.pod("held", memory=9000, on="shared", holds="shared-1,NVIDIA,9000,0:;"),
        cards.pod("picky", memory=2000, annotations={"nvidia.com/use-gpuuuid": "shared-1"}),
        node("dynamic", gpus=0),
        dra.device_class(config=OPAQUE),
        dra.device_slice("dynamic", 2),
        dra.claim("c", dra.ask(f"{dra.attribute('index')} == 1"), config=OPAQUE),
        pod("claims", **dra.using("c")),
        storage.storage_class("fast", driver=storage.DRIVER) | {"parameters": {"key": SECRET}},
        disk,
        storage.csi_node("n1", 4),
        storage.user("reads", "data"),
        pod("scratch", volumes=[storage.ephemeral("tmp", "fast")]),
    ]


def documents(*manifests):
    return [Document("test", "", body) for body in flatten(manifests)]


def served(*manifests):
    """Each object as a server would list it, with its row of the table."""
    loaded = load(documents(*manifests), Policy(), START)
    return [(s, d.body) for s in loaded.sources for d in loaded.documents.get(s.kind, ())]


def taken(objects):
    return snapshot.write(
        (snapshot.item(s, json.dumps(body).encode()) for s, body in objects), START
    )


def plan(data, *later):
    return planner.make(
        [*files.unpack(parse(data, "s")).documents, *documents(*later)], Policy(), START
    )


def test_it_holds_no_secret_and_gives_the_plan_of_a_full_dump():
    objects = served(one_of_everything())
    assert json.dumps([body for _, body in objects]).count(SECRET) > 15
    assert SECRET.encode() not in taken(objects)
    full = planner.make(documents(body for _, body in objects), Policy(), START)
    assert (len(full.bindings), len(full.pending)) == (7, 3)
    assert plan(taken(objects)) == full


def test_every_object_reads_as_it_did_but_for_opaque_parameters():
    for source, body in served(one_of_everything()):
        if "opaque" not in json.dumps(body):
            before, after = (
                source.read(Document("", "", each).read(source.wire))
                for each in (body, redact(body, source.wire))
            )
            assert repr(before) == repr(after)


def test_one_malformed_object_is_set_aside_and_hides_nothing_in_its_place():
    objects = served(nodes(1), pod("a", gpus=1), gang("g", 1))
    group = next(body for source, body in objects if source.kind.name == "PodGroup")
    group["spec"] |= {"minMember": {"key": SECRET}}
    result = plan(taken(objects))
    assert SECRET.encode() not in taken(objects)
    assert (nodes_of(result), reasons_of(result)) == ({"a": "n0"}, {"g-0": "Invalid"})
    assert "PodGroup default/g: spec.minMember" in result.notes[0]


def change(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def test_a_later_file_names_only_what_it_changes():
    scratch = [storage.ephemeral("tmp", "fast")]
    pods = pod("a", gpus=8, on="n0", volumes=scratch), pod("b", gpus=8, nodeSelector={HOST: "n0"})
    data = taken(served(nodes(2), pods))
    drain = change("Node", "n0", spec={"unschedulable": True})
    ended = change("Pod", "a", status={"phase": "Failed"})
    assert reasons_of(plan(data)) == {"b": "InsufficientResources"}
    assert nodes_of(plan(data, ended)) == {"b": "n0"}
    assert reasons_of(plan(data, ended, drain)) == {"b": "NodesDraining"}
    with pytest.raises(InvalidError, match=r"test: Node n0: spec\.unschedulable"):
        plan(data, change("Node", "n0", spec={"unschedulable": "soon"}))


def test_a_pod_without_its_node_is_placed_again():
    data = taken(served(nodes(2), pod("a", gpus=8, on="n0")))
    drain = change("Node", "n0", spec={"unschedulable": True})
    assert nodes_of(plan(data, drain, change("Pod", "a", spec={"nodeName": ""}))) == {"a": "n1"}


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"apiVersion": "gangline.io/v2", "items": 1}, "v2 is newer than v1.*upgrade"),
        ({"apiVersion": "gangline.io/x"}, "version x is not v1"),
        ({"time": "noon"}, "time: Invalid"),
        ({"items": {}}, "items: Expected array"),
        ({"items": [1]}, r"items\[0\]: expected an object"),
    ],
)
def test_bad_snapshots(fields, problem):
    with pytest.raises(InvalidError, match=problem):
        plan(json.dumps(json.loads(taken([])) | fields).encode())


def run(*arguments):
    result = CliRunner().invoke(app, [*arguments, "-o", "json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_version_1_is_read_for_ever():
    placed = {each["pod"]: each for each in run("plan", VERSION_1)["bindings"]}
    assert placed["default/reads"]["node"] == "n1"
    assert placed["default/claims"]["devices"][0]["id"].endswith("/dynamic/gpu-1")
    (place,) = run("explain", "held", "-f", VERSION_1)["places"]
    assert (place["node"], place["devices"][0]["id"]) == ("shared", "shared-1")
    assert run("simulate", "-f", VERSION_1, "--jobs", "5", "--policy", "default")


def test_its_time_is_the_default_for_now(tmp_path):
    timed = pod("a", gpus=8, on="n0", annotations={"gangline.io/run-time": "1h"})
    (tmp_path / "s").write_bytes(taken(served(nodes(1), timed, pod("b", gpus=8))))
    command = "explain", "b", "-f", str(tmp_path / "s")
    assert run(*command)["expectedStart"] == wire.timestamp(START + 3600)
    assert run(*command, "--now", wire.timestamp(START + 7200))["expectedStart"] is None
