"""`explain` on an engine that has been deciding."""

import json
from urllib.parse import parse_qs, urlsplit

import msgspec
import pytest

from gangline.formats import kinds
from gangline.model.api import Reply
from gangline.server.questions.asked import Asked
from gangline.server.questions.explain import explain
from tests.faults.world import World
from tests.support.build import budget, gang, nodes, pod, queue
from tests.support.moves import movable


def asked(world, name, tenant=""):
    def get(path):
        url = urlsplit(path)
        field, _, value = parse_qs(url.query)["fieldSelector"][0].partition("=")
        items = [
            each
            for kind in (kinds.POD, kinds.NODE)
            if url.path.endswith(f"/{kind.plural}")
            for each in world.all(kind)
            if field != "metadata.name" or each["metadata"]["name"] == value
        ]
        return Reply(200, json.dumps({"metadata": {}, "items": items}).encode())

    offers = []
    question = Asked(
        core=world.core,
        now=world.now,
        tenant=tenant,
        arguments={"name": name},
        setup=None,
        get=get,
        offer=offers.append,
        seconds_left=lambda: 30,
    )
    return explain(question), offers


def test_a_hold_that_is_newer_than_the_verdict_is_told():
    group, *pods = gang("a", 2, gpus=4, on=["n0", "n1"])
    world = World(nodes(2), group, [movable(each) for each in pods], pod("big", gpus=8)).run(5)
    world.workloads.delays["a"] = 100
    result, _ = asked(world.delete(pods).run(5), "big")
    assert "while default/a restarts" in result.message
    assert result.suggestions[-1].text == "add 1 node like n0"


def test_a_tenant_sees_what_is_in_the_way_without_its_names():
    def world():
        options = {"namespace": "rival", "labels": {"a": "a"}, "gpus": 2}
        theirs = [pod(f"secret-{i}", on=f"n{i}", **options) for i in range(2)]
        guard = budget("secret", {"a": "a"}, namespace="rival", minAvailable=2)
        return World(nodes(2), theirs, guard, pod("big", gpus=8)).run(5)

    [blocker] = asked(world(), "big")[0].in_the_way.pods
    assert blocker.pod.startswith("rival/secret-")
    assert "PodDisruptionBudget rival/secret allows 0 disruptions" in blocker.vetoes

    result, offers = asked(world(), "big", "default")
    [blocker] = result.in_the_way.pods
    assert blocker.pod == "a pod of another namespace"
    assert "a PodDisruptionBudget of another namespace allows 0 disruptions" in blocker.vetoes
    assert offers
    said = msgspec.json.encode([result, offers])
    assert b"secret" not in said
    assert b"rival" not in said


def behind_in_line():
    head = pod("secret", namespace="rival", gpus=8, queue="q")
    site = nodes(1), queue("q", dequeueStrategy="fifo"), pod("old", gpus=4, on="n0")
    return World(site, head).run(5).create(pod("mine", gpus=1, queue="q"))


def avoided():
    term = {
        "labelSelector": {"matchExpressions": [{"key": "secret", "operator": "DoesNotExist"}]},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return World(nodes(1), pod("secret", namespace="rival", on="n0", affinity=apart), pod("mine"))


def kept_from_held_room():
    group, *pods = gang("secret", 2, namespace="rival", gpus=8, on=["n0", "n1"])
    world = World(nodes(2), group, [movable(each) for each in pods]).run(5)
    world.workloads.delays["secret"] = 100
    return world.delete(pods).run(5).create(pod("mine", gpus=8))


@pytest.mark.parametrize(
    ("scene", "told"),
    [
        (behind_in_line, "a job of another namespace is ahead of it"),
        (avoided, "avoids it, like a pod of another namespace"),
        (kept_from_held_room, "while a job restarts"),
    ],
)
def test_neither_an_answer_nor_the_tenants_objects_name_another_namespaces_job(scene, told):
    world = scene().run(10)
    assert told in world.why("mine")
    events = [e for e in world.all(kinds.EVENT) if e["involvedObject"]["namespace"] == "default"]
    said = msgspec.json.encode([world.pod("mine"), events, asked(world, "mine", "default")])
    assert b"secret" not in said
    assert b"rival" not in said
