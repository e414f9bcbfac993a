"""Each test runs on the fault simulator's model and on a real API server, so they stay alike."""

import msgspec
import pytest

from gangline.formats import kinds
from gangline.model import api
from gangline.model.api import MERGE_PATCH, STRATEGIC_PATCH, Request
from tests.faults.api_server import ApiServer, kind_of
from tests.faults.objects import condition_of, is_terminating, node_of, uid_of, version_of
from tests.faults.patches import merge
from tests.support import build

POD = build.pod("p", cpu=1, labels={"app": "a"})
BUDGET = build.budget("b", {"app": "a"}, minAvailable=1)
STALE, STRANGER = {"resourceVersion": "1"}, {"uid": "another"}


class Client:
    def __init__(self, send, watch):
        self.send, self.watch = send, watch

    def call(self, request):
        reply = self.send(request)
        assert reply.ok, reply
        return msgspec.json.decode(reply.body)

    def create(self, manifest):
        return self.call(api.post(kind_of(manifest).path("default"), manifest))

    def get(self, item):
        reply = self.send(api.get(path(item)))
        return None if reply.status == 404 else msgspec.json.decode(reply.body)

    def patch(self, item, body, subresource="", content_type=MERGE_PATCH):
        return self.send(api.patch(path(item, subresource), body, content_type))

    def bind(self, pod, node="n", **meta):
        body = {"metadata": {"name": pod["metadata"]["name"], **meta}, "target": {"name": node}}
        return self.send(api.post(path(pod, "binding"), body)).status

    def evict(self, pod, **options):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "deleteOptions": options}
        body["metadata"] = {"name": pod["metadata"]["name"]}
        return self.send(api.post(path(pod, "eviction"), body))

    def running(self, phase="Running"):
        pod = self.create(POD)
        assert self.bind(pod) == 201
        ready = [{"type": "Ready", "status": "True"}]
        assert self.patch(pod, {"status": {"phase": phase, "conditions": ready}}, "status").ok
        return self.get(pod)

    def budget(self, allowed, name="b"):
        budget = self.create(merge(BUDGET, {"metadata": {"name": name}}))
        if allowed is not None:
            status = {"disruptionsAllowed": allowed, "observedGeneration": 1}
            assert self.patch(budget, {"status": status}, "status").ok
        return budget


def path(item, subresource=""):
    return kind_of(item).path("default", item["metadata"]["name"], subresource)


@pytest.fixture(params=["model", "real"])
def client(request):
    if request.param == "model":
        server, events = ApiServer(lambda: 0), []
        server.observers.append(lambda _, old, new: events.append((bool(new), new or old)))
        return Client(server.send, lambda since: [e for e in events if version_of(e[1]) > since])
    send = request.getfixturevalue("cluster").send

    def watch(since):
        query = f"?watch=1&timeoutSeconds=1&resourceVersion={since}"
        lines = send(api.get(kinds.POD.path() + query)).body.splitlines()
        return [(e["type"] != "DELETED", e["object"]) for e in map(msgspec.json.decode, lines)]

    return Client(send, watch)


def test_a_new_pod_is_filled_in_and_its_name_is_taken(client):
    client.create(build.priority_class("high", 7))
    containers = [{"name": "c", "image": "i", "resources": {"limits": {"cpu": "2"}}}]
    pod = client.create(build.pod("p", containers=containers, priorityClassName="high"))
    assert (pod["spec"]["priority"], pod["status"]["phase"]) == (7, "Pending")
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "2"}
    assert client.send(api.post(kinds.POD.path("default"), POD)).status == 409
    unknown = build.pod("q", priorityClassName="none")
    assert client.send(api.post(kinds.POD.path("default"), unknown)).status == 403


def test_a_binding_lands_once_with_its_annotations_even_on_a_missing_node(client):
    pod = client.create(POD)
    assert [client.bind(pod, **meta) for meta in (STALE, STRANGER)] == [409, 409]
    exact = {"uid": uid_of(pod), "resourceVersion": str(version_of(pod))}
    assert client.bind(pod, annotations={"a": "b"}, **exact) == 201
    bound = client.get(pod)
    assert (node_of(bound), bound["metadata"]["annotations"]) == ("n", {"a": "b"})
    assert condition_of(bound, "PodScheduled")["status"] == "True"
    assert client.bind(pod) == 409


def test_a_dry_run_of_a_binding_is_judged_but_changes_nothing(client):
    pod = client.create(POD)
    body = {"metadata": {"name": "p", "uid": uid_of(pod)}, "target": {"name": "n"}}
    rehearsal = api.post(path(pod, "binding") + "?dryRun=All", body)
    assert client.send(rehearsal).status == 201
    assert client.get(pod) == pod
    assert (client.bind(pod), client.send(rehearsal).status) == (201, 409)


def test_a_gated_a_terminating_and_a_missing_pod_cannot_be_bound(client):
    gated = client.create(build.pod("gated", schedulingGates=[{"name": "gate"}]))
    held = client.create(merge(POD, {"metadata": {"finalizers": ["example.com/hold"]}}))
    client.call(api.delete(path(held), uid_of(held)))
    assert [client.bind(pod) for pod in (gated, held, build.pod("absent"))] == [409, 409, 404]


def test_a_status_write_fences_off_a_binding_but_a_repeat_changes_nothing(client):
    pod = client.create(POD)
    body = {"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}}
    assert client.patch(pod, body, "status", STRATEGIC_PATCH).ok
    version = version_of(client.get(pod))
    assert client.patch(pod, body, "status", STRATEGIC_PATCH).ok
    assert version_of(client.get(pod)) == version > version_of(pod)
    assert client.bind(pod, resourceVersion=str(version_of(pod))) == 409


@pytest.mark.parametrize(
    ("content_type", "kept"), [(STRATEGIC_PATCH, ["A", "B"]), (MERGE_PATCH, ["B"])]
)
def test_only_a_strategic_patch_merges_conditions(client, content_type, kept):
    pod = client.create(POD)
    for name, nominated in (("A", "n"), ("B", None)):
        status = {"conditions": [{"type": name, "status": "True"}], "nominatedNodeName": nominated}
        assert client.patch(pod, {"status": status}, "status", content_type).ok
    status = client.get(pod)["status"]
    assert sorted(condition["type"] for condition in status["conditions"]) == kept
    assert "nominatedNodeName" not in status


@pytest.mark.parametrize(
    ("manifest", "subresource", "status"),
    [
        (POD, "status", {"message": "m"}),
        (build.node("n"), "status", {"phase": "Running"}),
        (build.queue("q"), "status", {"state": "Open"}),
        (build.group("g", 1), "", {"running": 1}),
    ],
    ids=["pod", "node", "queue", "group"],
)
def test_a_patch_honours_its_preconditions_and_its_subresource(
    client, manifest, subresource, status
):
    item, body = client.create(manifest), {"status": status}
    other = client.patch(item, body, "" if subresource else "status")
    assert other.status == (200 if subresource else 404)
    assert client.get(item).get("status") == item.get("status")
    refused = [client.patch(item, body | {"metadata": m}, subresource) for m in (STALE, STRANGER)]
    # The status subresource of a custom resource pays no heed to the UID.
    assert [reply.status for reply in refused] == [409, 200 if item["kind"] == "Queue" else 422]
    assert client.patch(item, body | {"metadata": {"uid": uid_of(item)}}, subresource).ok
    assert status.items() <= client.get(item)["status"].items()


def test_a_custom_resource_takes_no_strategic_patch(client):
    assert client.patch(client.create(build.group("g", 1)), {}, "", STRATEGIC_PATCH).status == 415


@pytest.mark.parametrize(
    ("phase", "lingers"), [(None, False), ("Running", True), ("Succeeded", False)]
)
def test_only_a_pod_that_holds_room_outlives_its_deletion(client, phase, lingers):
    pod = client.running(phase) if phase else client.create(POD)
    assert client.send(api.delete(path(pod), "another")).status == 409
    client.call(api.delete(path(pod), uid_of(pod)))
    left = client.get(pod)
    assert is_terminating(left) if lingers else left is None
    client.send(api.delete(path(pod), uid_of(pod), gracePeriodSeconds=0))
    assert client.get(pod) is None


def test_an_object_goes_with_its_last_finalizer(client):
    pod = client.create(merge(POD, {"metadata": {"finalizers": ["example.com/a"]}}))
    added = {"metadata": {"finalizers": ["example.com/b"]}}
    assert client.patch(pod, added, "", STRATEGIC_PATCH).ok
    client.call(api.delete(path(pod), uid_of(pod)))
    for finalizer in ("example.com/a", "example.com/b"):
        assert is_terminating(client.get(pod))
        removed = {"metadata": {"$deleteFromPrimitiveList/finalizers": [finalizer]}}
        assert client.patch(pod, removed, "", STRATEGIC_PATCH).ok
    assert client.get(pod) is None


def test_an_eviction_spends_its_budget_unless_it_is_a_dry_run(client):
    pod, budget = client.running(), client.budget(allowed=1)
    assert [client.evict(pod, dryRun=["All"]).status for _ in range(2)] == [201, 201]
    assert not is_terminating(client.get(pod))
    assert [client.evict(pod, dryRun=[]).status for _ in range(2)] == [201, 201]
    assert is_terminating(client.get(pod))
    assert condition_of(client.get(pod), "DisruptionTarget")["reason"] == "EvictionByEvictionAPI"
    status = client.get(budget)["status"]
    assert (status["disruptionsAllowed"], list(status["disruptedPods"])) == (0, ["p"])


@pytest.mark.parametrize(
    ("phase", "budgets", "status"),
    [
        pytest.param("Running", [0], 429, id="a spent budget refuses"),
        pytest.param("Running", [None], 429, id="so does one with no status yet"),
        pytest.param("Running", [1, 1], 500, id="two budgets are an error"),
        pytest.param("Pending", [0], 201, id="a pod that has not started needs no budget"),
    ],
)
def test_budgets(client, phase, budgets, status):
    pod = client.running(phase)
    for index, allowed in enumerate(budgets):
        client.budget(allowed, f"b{index}")
    reply = client.evict(pod)
    assert reply.status == status
    assert reply.refused_by_budget == (status != 201)


def test_evicting_a_namesake_fails_but_spends_the_budget(client):
    pod, budget = client.running(), client.budget(allowed=1)
    reply = client.evict(pod, preconditions=STRANGER)
    assert reply.uid_mismatch
    assert not is_terminating(client.get(pod))
    assert client.get(budget)["status"]["disruptionsAllowed"] == 0


def test_a_watch_gives_each_change_and_each_deletion_a_higher_version(client):
    first = client.create(POD)
    assert client.bind(first) == 201
    client.call(Request("DELETE", path(first), b'{"gracePeriodSeconds": 0}'))
    second = client.create(POD)
    events = client.watch(version_of(first))
    versions = [version_of(item) for _, item in events]
    assert versions == sorted(set(versions))
    ends = [(exists, uid_of(item), node_of(item)) for exists, item in (events[0], *events[-2:])]
    assert ends == [
        (True, uid_of(first), "n"),
        (False, uid_of(first), "n"),
        (True, uid_of(second), ""),
    ]
