import pytest

from tests.support.build import GPU, container, gang, node, nodes, pod
from tests.support.scene import Scene, nodes_of, plan, reasons_of

ZONE_A = {"labels": {"zone": "a", "cores": "64"}}
TAINT = {"key": "team", "value": "ml", "effect": "NoSchedule"}


def requiring(*terms):
    required = {"nodeSelectorTerms": list(terms)}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def term(key, operator, *values, on="matchExpressions"):
    return {on: [{"key": key, "operator": operator, "values": list(values)}]}


def sidecar(name, **wants):
    return container(name, restartPolicy="Always", **wants)


def listening(name, port, address="", protocol="TCP", **options):
    ports = [{"containerPort": 80, "hostPort": port, "hostIP": address, "protocol": protocol}]
    return pod(name, containers=[container(ports=ports)], **options)


@pytest.mark.parametrize(
    ("spec", "cpus"),
    [
        pytest.param(
            {"containers": [container("a", cpu=1), container("b", cpu=2)]},
            3,
            id="containers add up",
        ),
        pytest.param(
            {"cpu": 1, "initContainers": [container(cpu=4), container(cpu=2)]},
            4,
            id="the largest init container counts",
        ),
        pytest.param(
            {"cpu": 2, "initContainers": [sidecar("s", cpu=1)]},
            3,
            id="a sidecar runs beside the containers",
        ),
        pytest.param(
            {"cpu": 1, "initContainers": [sidecar("s", cpu=1), container(cpu=4)]},
            5,
            id="an earlier sidecar runs beside an init container",
        ),
        pytest.param(
            {"cpu": 1, "initContainers": [container(cpu=4), sidecar("s", cpu=1)]},
            4,
            id="a later sidecar does not",
        ),
        pytest.param({"cpu": 1, "overhead": {"cpu": "2"}}, 3, id="overhead is added"),
    ],
)
def test_request_rule(spec, cpus):
    assert nodes_of(plan(node("n", cpu=cpus), pod("p", **spec))) == {"p": "n"}
    assert reasons_of(plan(node("n", cpu=f"{cpus * 1000 - 1}m"), pod("p", **spec))) == {
        "p": "NeverFits"
    }


def test_pod_level_resources_replace_the_containers():
    manifest = pod("p", cpu=1)
    manifest["spec"]["resources"] = {"requests": {"cpu": "6"}}
    assert Scene(manifest).info("p").pod.shape.requests == {"cpu": 6000, "pods": 1}


@pytest.mark.parametrize(
    ("wanted", "held", "conditions", "taken"),
    [
        pytest.param(6, 2, [], 6, id="growing takes the new size"),
        pytest.param(2, 6, [], 6, id="shrinking keeps the old size until it is done"),
        pytest.param(
            99,
            2,
            [{"type": "PodResizePending", "reason": "Infeasible"}],
            2,
            id="an infeasible resize takes nothing",
        ),
    ],
)
def test_resized_pod(wanted, held, conditions, taken):
    manifest = pod("p", cpu=wanted, on="n")
    status = {"name": "main", "resources": {"requests": {"cpu": str(held)}}}
    manifest["status"] = {"containerStatuses": [status], "conditions": conditions}
    assert Scene(manifest).info("p").pod.shape.requests["cpu"] == taken * 1000


@pytest.mark.parametrize(
    ("cluster", "wants", "reason"),
    [
        pytest.param([], {}, "NoMatchingNode", id="no nodes"),
        pytest.param(
            [node("n", **ZONE_A)], {"nodeSelector": {"zone": "a"}}, None, id="selector matches"
        ),
        pytest.param(
            [node("n", **ZONE_A)],
            {"nodeSelector": {"zone": "b"}},
            "NoMatchingNode",
            id="selector does not",
        ),
        pytest.param(
            [node("n", **ZONE_A)],
            {"affinity": requiring(term("zone", "In", "b"), term("cores", "Gt", "8"))},
            None,
            id="any term will do",
        ),
        pytest.param(
            [node("n", **ZONE_A)],
            {"affinity": requiring(term("cores", "Lt", "8"))},
            "NoMatchingNode",
            id="numbers are compared",
        ),
        pytest.param(
            [node("n")],
            {"affinity": requiring(term("zone", "NotIn", "a"))},
            None,
            id="NotIn passes without the label",
        ),
        pytest.param(
            [node("n")],
            {"affinity": requiring({})},
            "NoMatchingNode",
            id="an empty term matches nothing",
        ),
        pytest.param(
            [node("n")],
            {"affinity": requiring(term("metadata.name", "NotIn", "n", on="matchFields"))},
            "NoMatchingNode",
            id="by name",
        ),
        pytest.param([node("n", taints=[TAINT])], {}, "NoMatchingNode", id="a taint repels"),
        pytest.param(
            [node("n", taints=[TAINT])],
            {"tolerations": [{"operator": "Exists"}]},
            None,
            id="unless tolerated",
        ),
        pytest.param(
            [node("n", taints=[TAINT])],
            {"tolerations": [{"key": "team", "value": "web"}]},
            "NoMatchingNode",
            id="by its own value",
        ),
        *(
            pytest.param(
                [node("n", taints=[TAINT | {"value": "900"}])],
                {"tolerations": [{"key": "team", "operator": operator, "value": value}]},
                reason,
                id=f"900 {operator} {value}",
            )
            for operator, value, reason in (
                ("Gt", "899", None),
                ("Gt", "900", "NoMatchingNode"),
                ("Lt", "1000", None),
            )
        ),
        pytest.param([node("n", unschedulable=True)], {}, "NodesDraining", id="a cordon repels"),
        pytest.param(
            [node("n", pods=1), pod("x", on="n")],
            {},
            "InsufficientResources",
            id="pod slots run out",
        ),
        pytest.param(
            [node("n")],
            {"resources": {"example.com/fpga": "1"}},
            "NeverFits",
            id="nobody offers the resource",
        ),
        pytest.param(
            [node("n"), pod("x", gpus=8, on="n", schedulerName="other")],
            {"gpus": 1},
            "InsufficientResources",
            id="another scheduler's pod uses room",
        ),
        pytest.param(
            [node("n"), pod("x", gpus=8, on="n") | {"status": {"phase": "Succeeded"}}],
            {"gpus": 1},
            None,
            id="a finished pod does not",
        ),
        pytest.param(
            [node("n")],
            {"schedulingGates": [{"name": "a/b"}]},
            "SchedulingGated",
            id="a gate holds",
        ),
        pytest.param(
            [node("n")],
            {"workloadRef": {"name": "w", "podGroup": "g"}},
            "Unsupported",
            id="an unknown constraint is refused",
        ),
        pytest.param(
            [node("n")],
            {"annotations": {"gangline.io/run-time": "soon"}},
            "Invalid",
            id="a bad annotation is refused",
        ),
    ],
)
def test_one_pod(cluster, wants, reason):
    result = plan(cluster, pod("p", **wants))
    assert reasons_of(result) == ({"p": reason} if reason else {})
    assert nodes_of(result) == ({} if reason else {"p": "n"})


@pytest.mark.parametrize(
    ("held", "wanted", "fits"),
    [
        ((80,), (80,), False),
        ((80,), (81,), True),
        ((80, "", "UDP"), (80,), True),
        ((80, "10.0.0.1"), (80, "10.0.0.2"), True),
        ((80, "10.0.0.1"), (80, "0.0.0.0"), False),
    ],
)
def test_host_ports(held, wanted, fits):
    result = plan(node("n"), listening("x", *held, on="n"), listening("p", *wanted))
    assert reasons_of(result) == ({} if fits else {"p": "HostPortInUse"})


def test_gpu_pods_fill_one_node_before_starting_another():
    result = plan(nodes(3), pod("x", gpus=2, on="n1"), gang("a", 6, gpus=1), pod("b", gpus=8))
    assert set(nodes_of(result).values()) == {"n1", "n0"}
    assert nodes_of(result)["b"] == "n0"


def test_cpu_pods_keep_off_gpu_nodes_while_they_can():
    cluster = node("gpu"), pod("x", cpu=40, on="gpu"), node("plain", gpus=0, cpu=8)
    assert nodes_of(plan(cluster, pod("a", cpu=8), pod("b", cpu=8))) == {"a": "plain", "b": "gpu"}


def test_preferences_outweigh_packing():
    liked = [{"weight": 1, "preference": term("zone", "In", "a")}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": liked}}
    busy = node("busy"), pod("x", gpus=7, on="busy")
    assert nodes_of(plan(busy, node("liked", **ZONE_A), pod("p", gpus=1, affinity=affinity))) == {
        "p": "liked"
    }
    shunned = node("busy", taints=[TAINT | {"effect": "PreferNoSchedule"}])
    assert nodes_of(plan(shunned, busy[1], node("idle"), pod("p", gpus=1))) == {"p": "idle"}


def test_a_node_that_loses_its_gpus_still_takes_cpu_pods():
    scene = Scene(node("n"), pod("old", gpus=4, on="n"), node("n", gpus=0))
    scene.apply(pod("plugin", cpu=1), [pod(f"new-{i}", gpus=1) for i in range(6)]).run()
    assert scene.running == {"old": 1, "plugin": 1}
    assert scene.apply(node("n")).run().running["new"] == 4


def test_usage_outlives_its_node():
    scene = Scene(pod("old", gpus=8, on="n"), node("n")).delete(node("n")).apply(node("n"))
    assert "new" not in scene.apply(pod("new", gpus=1)).run().bound


@pytest.mark.parametrize(("priority", "binds"), [(0, False), (5, False), (6, True)])
def test_another_schedulers_nomination_holds_against_equal_and_lower(priority, binds):
    theirs = pod("theirs", gpus=8, priority=5, schedulerName="other")
    scene = Scene(node("n"), theirs | {"status": {"nominatedNodeName": "n"}})
    assert ("p" in scene.apply(pod("p", gpus=1, priority=priority)).run().bound) == binds


def test_reasons_tell_draining_from_full_from_too_small():
    full = [pod(f"x{i}", gpus=8, on=f"n{i}") for i in range(4)]
    draining = Scene(nodes(4, unschedulable=True), full, pod("p", gpus=1)).run()
    assert draining.why("p") == "NodesDraining: no node fits: 4 nodes draining (cordoned)"
    scene = Scene(nodes(4), full, pod("p", gpus=1), pod("huge", gpus=9)).run()
    assert scene.why("p") == f"InsufficientResources: no node fits: 4 nodes without 1 {GPU} free"
    assert (
        scene.why("huge")
        == f"NeverFits: no node can ever hold pod huge: 4 nodes too small for 9 {GPU}"
    )
