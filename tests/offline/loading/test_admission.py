import copy
import re
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gangline.formats.documents import Document
from gangline.model.errors import InvalidError
from gangline.offline.loading.admission import Admission
from tests.support import build

INDEX = "batch.kubernetes.io/job-completion-index"
VERSIONS = {
    "Job": "batch/v1",
    "RuntimeClass": "node.k8s.io/v1",
    "StorageClass": "storage.k8s.io/v1",
}
CLAIM = "PersistentVolumeClaim"


def thing(kind, name, meta=None, **fields):
    version = VERSIONS.get(kind, "v1")
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name} | (meta or {})} | fields


def workload(kind, name="w", meta=None, status=None, **spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "c"}]}}
    body = thing(kind, name, meta, spec={"template": template} | spec, status=status or {})
    return body | {"apiVersion": VERSIONS.get(kind, "apps/v1")}


def owner(kind, name):
    version = VERSIONS.get(kind, "apps/v1")
    reference = {"apiVersion": version, "kind": kind, "name": name, "uid": "u", "controller": True}
    return {"ownerReferences": [reference]}


def member(name, kind, of="w", phase="Running", **options):
    pod = build.pod(name, **options)
    return pod | {"metadata": pod["metadata"] | owner(kind, of), "status": {"phase": phase}}


def documents(*bodies):
    return [Document("f", f"line {i}", body) for i, body in enumerate(bodies, 1)]


def admit(documents, now):
    return Admission(documents, now).admitted()


def served(*bodies, kind="Pod"):
    found = (each.body for each in admit(documents(*bodies), 0).documents)
    return {body["metadata"]["name"]: body for body in found if body["kind"] == kind}


def spec(*others, **fields):
    return served(build.pod("p", **fields), *others)["p"]["spec"]


def runtime():
    scheduling = {"nodeSelector": {"vm": "yes"}, "tolerations": [{"key": "vm"}]}
    return thing("RuntimeClass", "kata", overhead={"podFixed": {"cpu": "1"}}, scheduling=scheduling)


def default_class(name, created):
    marks = {"storageclass.kubernetes.io/is-default-class": "true"}
    return thing("StorageClass", name, {"annotations": marks, "creationTimestamp": created})


def test_an_object_gets_a_namespace_a_uid_and_an_age():
    meta = served(build.pod("p", namespace=None))["p"]["metadata"]
    assert (meta["namespace"], meta["creationTimestamp"]) == ("default", "1970-01-01T00:00:00Z")
    pods = served(build.pod("q"), build.pod("p"))
    assert pods["q"]["metadata"]["uid"] != pods["p"]["metadata"]["uid"] == meta["uid"]


def test_a_node_has_no_namespace_and_offers_its_capacity():
    node = thing("Node", "n", {"namespace": "x"}, status={"capacity": {"cpu": "4"}})
    node = served(node, kind="Node")["n"]
    assert "namespace" not in node["metadata"]
    assert node["status"]["allocatable"] == {"cpu": "4"}


def test_namespaces_given_or_implied_are_labelled_with_their_name():
    found = served(thing("Namespace", "a"), build.pod("p", namespace="b"), kind="Namespace")
    labels = [body["metadata"]["labels"] for body in found.values()]
    assert labels == [{"kubernetes.io/metadata.name": name} for name in "ab"]


def test_generated_names_avoid_those_in_use():
    nameless = build.pod("") | {"metadata": {"generateName": "p-"}}
    assert set(served(nameless, nameless, build.pod("p-00000"))) == {f"p-0000{i}" for i in "012"}


def test_requests_come_from_limits():
    container = {"resources": {"limits": {"cpu": "2", "x/y": "1"}, "requests": {"cpu": "1"}}}
    limits = {"limits": {"cpu": "4", "memory": "1Gi"}}
    pod = build.pod("p", containers=[container], initContainers=[container])
    pod["spec"]["resources"] = limits
    filled = served(pod)["p"]["spec"]
    for each in (*filled["containers"], *filled["initContainers"]):
        assert each["resources"]["requests"] == {"cpu": "1", "x/y": "1"}
    assert filled["resources"]["requests"] == {"memory": "1Gi"}


@pytest.mark.parametrize(
    ("fields", "priority", "policy"),
    [
        ({}, 5, "PreemptLowerPriority"),
        ({"priorityClassName": "meek"}, 9, "Never"),
        ({"priorityClassName": "system-node-critical"}, 2_000_001_000, "PreemptLowerPriority"),
        ({"priorityClassName": "gone", "priority": 7}, 7, "PreemptLowerPriority"),
    ],
)
def test_priority_comes_from_its_class(fields, priority, policy):
    usual = build.priority_class("usual", 5, globalDefault=True)
    filled = spec(usual, build.priority_class("meek", 9, preemptionPolicy="Never"), **fields)
    assert (filled["priority"], filled["preemptionPolicy"]) == (priority, policy)


def test_a_missing_class_is_one_note_and_priority_zero():
    pods = [build.pod(name, priorityClassName="gone") for name in "ab"]
    found, notes = admit(documents(*pods), 0)
    assert found[0].body["spec"]["priority"] == 0
    assert notes == ["PriorityClass gone is not in the input: its priority is 0"]


def test_a_runtime_class_adds_overhead_and_placement():
    filled = spec(runtime(), runtimeClassName="kata", nodeSelector={"a": "b"})
    assert filled["overhead"] == {"cpu": "1"}
    assert filled["nodeSelector"] == {"a": "b", "vm": "yes"}
    assert filled["tolerations"] == [{"key": "vm"}]


def test_ports_on_the_host_network_are_host_ports():
    filled = spec(hostNetwork=True, containers=[{"ports": [{"containerPort": 80}]}])
    assert filled["containers"][0]["ports"] == [{"containerPort": 80, "hostPort": 80}]


def test_label_keys_join_their_selector():
    terms = [{"labelSelector": {}, "matchLabelKeys": ["a", "absent"]}]
    (term,) = spec(labels={"a": "b"}, topologySpreadConstraints=terms)["topologySpreadConstraints"]
    wanted = {"key": "a", "operator": "In", "values": ["b"]}
    assert term["labelSelector"] == {"matchExpressions": [wanted]}


def test_claims_that_name_no_class_get_the_newest_default():
    volumes = [{"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}]
    claims = served(
        default_class("old", "2020-01-01T00:00:00Z"),
        default_class("recent", "2021-01-01T00:00:00Z"),
        thing(CLAIM, "classless", spec={"storageClassName": ""}),
        build.pod("p", volumes=volumes),
        kind=CLAIM,
    )
    classes = {name: body["spec"]["storageClassName"] for name, body in claims.items()}
    assert classes == {"classless": "", "p-v": "recent"}
    assert claims["p-v"]["metadata"]["ownerReferences"][0]["name"] == "p"


def test_the_later_of_two_wins_and_keeps_what_the_server_wrote():
    old = build.pod("p", on="n", labels={"v": "1"})
    old["metadata"]["uid"] = "first"
    (pod, _), notes = admit(documents(old, build.pod("p", labels={"v": "2"})), 0)
    assert pod.body["metadata"]["labels"] == {"v": "2"}
    assert (pod.body["metadata"]["uid"], pod.body["spec"]["nodeName"]) == ("first", "n")
    assert notes == ["Pod default/p is given twice: f: line 2 replaces f: line 1"]


def test_unknown_kinds_pass_untouched():
    unknown = documents({"apiVersion": "x/v1", "kind": "Pod", "metadata": 3})
    assert admit(unknown, 0).documents == unknown


def test_a_later_pod_is_filled_in_too():
    admission = Admission(documents(build.priority_class("high", 9)), 0)
    *_, pod = admission.create(*documents(build.pod("p", priorityClassName="high")))
    assert pod.body["spec"]["priority"] == 9


HASHED = {"labels": {"pod-template-hash": "abc"}}


@pytest.mark.parametrize(
    ("bodies", "added"),
    [
        pytest.param([workload("Deployment")], "w-0", id="one replica by default"),
        pytest.param([workload("Deployment", paused=True)], "", id="paused from the start"),
        pytest.param(
            [
                workload("Deployment", replicas=3),
                workload("ReplicaSet", "w-abc", owner("Deployment", "w"), replicas=3),
                member("a", "ReplicaSet", "w-abc"),
                member("b", "ReplicaSet", "w-abc", "Failed"),
            ],
            "w-0 w-1",
            id="a dump gets only its missing pods",
        ),
        pytest.param(
            [workload("Deployment", replicas=2), member("a", "ReplicaSet", "w-abc", **HASHED)],
            "w-0",
            id="a dump without its ReplicaSets",
        ),
        pytest.param([workload("ReplicaSet", replicas=2)], "w-0 w-1", id="bare ReplicaSet"),
        pytest.param(
            [
                workload("StatefulSet", replicas=3, ordinals={"start": 1}),
                member("w-2", "StatefulSet"),
            ],
            "w-1 w-3",
            id="a StatefulSet fills its gaps",
        ),
        pytest.param([workload("Job", parallelism=5, completions=2)], "w-0 w-1", id="few to do"),
        pytest.param([workload("Job", suspend=True)], "", id="suspended"),
        pytest.param([workload("Job", status={"succeeded": 1})], "", id="work queue is empty"),
        pytest.param(
            [workload("Job", status={"conditions": [{"type": "Failed", "status": "True"}]})],
            "",
            id="finished",
        ),
        pytest.param(
            [
                workload(
                    "Job",
                    status={"succeeded": 3, "completedIndexes": "0,2-3"},
                    parallelism=3,
                    completions=9,
                    completionMode="Indexed",
                ),
                member("a", "Job", annotations={INDEX: "4"}),
            ],
            "w-1 w-5",
            id="an Indexed Job takes the lowest open indexes",
        ),
    ],
)
def test_workloads_add_their_missing_pods(bodies, added):
    given = {body["metadata"]["name"] for body in bodies}
    assert [name for name in served(*bodies) if name not in given] == added.split()


def test_a_stateful_pod_has_its_index_its_owner_and_its_claims():
    body = workload("StatefulSet", volumeClaimTemplates=[{"metadata": {"name": "data"}}])
    pod = served(body)["w-0"]
    assert pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] == "0"
    parent = served(body, kind="StatefulSet")["w"]
    assert pod["metadata"]["ownerReferences"][0]["uid"] == parent["metadata"]["uid"]
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "data-w-0"}
    assert list(served(body, kind=CLAIM)) == ["data-w-0"]


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        ([{"kind": "Pod"}], "f: line 1: Pod: apiVersion: is required"),
        ([build.pod("")], "metadata.name: is required"),
        ([build.pod("p", containers="c")], "Pod default/p: spec.containers: Expected array"),
        ([workload("Deployment", replicas=-1)], "spec.replicas: Expected int >= 0"),
        ([workload("StatefulSet", replicas=10**9)], "spec.replicas: workloads expand to"),
        ([workload("Job", name, parallelism=150_000) for name in "ab"], "300,000 pods"),
        ([workload("StatefulSet", replicas=10**5, serviceName="x" * 10**5)], "limit of 4 GiB"),
        (
            [runtime(), build.pod("p", runtimeClassName="kata", nodeSelector={"vm": "no"})],
            "spec.nodeSelector[vm]: conflicts",
        ),
    ],
)
def test_bad_objects_are_refused_by_field(bodies, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        served(*bodies)


def everything():
    term = {"labelSelector": {"matchExpressions": [{"key": "k"}]}, "matchLabelKeys": ["a"]}
    terms = {
        "requiredDuringSchedulingIgnoredDuringExecution": [term],
        "preferredDuringSchedulingIgnoredDuringExecution": [{"podAffinityTerm": term}],
    }
    claim = {"metadata": {"name": "v", "labels": {"a": "b"}}, "spec": {}}
    pod = build.pod(
        "p",
        labels={"a": "b"},
        hostNetwork=True,
        runtimeClassName="kata",
        priorityClassName="high",
        initContainers=[build.container(cpu=1, ports=[{"containerPort": 80}])],
        volumes=[{"name": "v", "ephemeral": {"volumeClaimTemplate": claim}}],
        affinity={"podAntiAffinity": terms},
        topologySpreadConstraints=[term],
    )
    pod["spec"]["resources"] = {"limits": {"cpu": "1"}}
    done = {"completedIndexes": "0-1", "conditions": [{"type": "Complete", "status": "False"}]}
    return [
        pod,
        runtime(),
        build.node("n"),
        build.node("n"),
        build.priority_class("high", 1, globalDefault=True),
        default_class("fast", "2020-01-01T00:00:00Z"),
        thing("Namespace", "default", {"labels": {"a": "b"}}),
        workload("Deployment", replicas=2),
        member("a", "ReplicaSet", "w-abc", **copy.deepcopy(HASHED)),
        workload("StatefulSet", template={"spec": pod["spec"]}, volumeClaimTemplates=[claim]),
        workload("Job", status=done, parallelism=2, completions=4, completionMode="Indexed"),
        member("b", "Job", annotations={INDEX: "2"}),
    ]


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def test_admission_changes_no_input_and_nothing_the_second_time():
    bodies = everything()
    once = admit(documents(*bodies), 0).documents
    assert bodies == everything()
    assert admit(copy.deepcopy(once), 99).documents == once


JUNK = st.recursive(
    st.booleans() | st.integers(-2, 3) | st.just(2**70) | st.just(0.5) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner),
    max_leaves=3,
)


@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([path for path in paths(everything()) if path[1:]]), st.none() | JUNK)
def test_any_field_wrong_or_absent_is_accepted_or_named(path, junk):
    bodies = everything()
    parent = reduce(getitem, path[:-1], bodies)
    if junk is None:
        del parent[path[-1]]
    else:
        parent[path[-1]] = junk
    message = "f: line 1: fine"
    try:
        admit(documents(*bodies), 0)
    except InvalidError as error:
        message = str(error)
    assert re.match(r"f: line \d+.*: .", message)
