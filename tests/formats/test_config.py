import json

import pytest
import yaml
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import config
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy, ResourceScore
from gangline.model.provisioning import Provisioning
from tests.support import cards
from tests.support.build import GPU, gang, node, nodes, pod, queue
from tests.support.scene import evicted, nodes_of, plan
from tests.support.upstream import UPSTREAM, needs_upstream

BASE = ("gang", "predicates", "proportion", "conformance", "pdb", "cdp")
HOST = {"cpu": 1, "memory": 1}


def text(*plugins, actions="", base=BASE, **keys):
    listed = [{"name": p} if isinstance(p, str) else p for p in (*base, *plugins)]
    body = {"actions": f"enqueue, allocate, backfill, {actions}", "tiers": [{"plugins": listed}]}
    return yaml.safe_dump(body | keys)


def plugin(name, arguments=None, **switches):
    return {"name": name, "arguments": arguments, **switches}


def read(text):
    return config.read(text.encode(), "f")


def config_map(files):
    return yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMap", "data": files})


def discovery(source="label", **types):
    types = {name: [{"nodeLabel": key} for key in keys.split()] for name, keys in types.items()}
    entry = {"source": source, "enabled": True, "config": {"networkTopologyTypes": types}}
    return {"networkTopologyDiscovery": [entry]}


SETTINGS = {
    "provisioning": (
        text(provisioning={"className": "c", "parameters": {"a": "b"}, "holdTime": "1h"}),
        {"provisioning": Provisioning("c", {"a": "b"}, 3600, 8)},
    ),
    "only the listed actions run": (
        text(),
        {"preempt": False, "reclaim": False, "reservations": 0},
    ),
    "reclaim alone": (text(actions="reclaim"), {"preempt": False, "reclaim": True}),
    "the gang actions mean the plain ones": (
        text("priority", actions="gangpreempt, gangreclaim"),
        {"preempt": True, "reclaim": True},
    ),
    "jobs go by age without priority and drf": (
        text(plugin("drf", enableJobOrder=False)),
        {"order_by_priority": False, "order_by_share": False},
    ),
    "priority and drf order jobs": (
        text("priority", "drf"),
        {"order_by_priority": True, "order_by_share": True},
    ),
    "overcommit has a default": (text("overcommit"), {"overcommit": 1.2}),
    "sla reserves": (
        text(plugin("sla", {"sla-waiting-time": "1h2m"})),
        {"reservations": 1, "reserve_after_seconds": 3720},
    ),
    "reserve has arguments": (
        text(
            actions="reserve",
            configurations=[
                plugin("reserve", {"after": "90s", "reservations": 5, "reclaimWithin": "0s"})
            ],
        ),
        {"reservations": 5, "reserve_after_seconds": 90, "reclaim_within_seconds": 0},
    ),
    "nodeorder spreads, and weighs preferences": (
        text(plugin("nodeorder", {"nodeaffinity.weight": 7, "imagelocality.weight": 0})),
        {"resource_scores": (ResourceScore(1, spread=HOST),), "node_affinity_weight": 7},
    ),
    "binpack lists resources": (
        text(
            plugin(
                "binpack",
                {
                    "binpack.weight": 10,
                    "binpack.resources": f"{GPU}, x/y",
                    "binpack.resources.x/y": 3,
                },
            )
        ),
        {"resource_scores": (ResourceScore(10, HOST | {GPU: 1, "x/y": 3}),)},
    ),
    "deviceshare spreads shares, given a weight": (
        text(
            plugin(
                "deviceshare",
                {"deviceshare.SchedulePolicy": "spread", "deviceshare.ScheduleWeight": 1},
            )
        ),
        {"spread_shares": True},
    ),
    "a score can be switched off": (
        text(plugin("binpack", enableNodeOrder=False)),
        {"resource_scores": None},
    ),
    "a veto is not missed where nothing is evicted": (
        text(plugin("gang", enablePreemptable=False)),
        {"preempt": False},
    ),
    "our tiers come tightest first": (
        text(topologyLabels=["x.io/rack", "x.io/spine"]),
        {"topology_labels": ("x.io/rack", "x.io/spine")},
    ),
    "Volcano's come widest first, and end with the host": (
        text(**discovery(net="spine rack kubernetes.io/hostname")),
        {"topology_labels": ("rack", "spine")},
    ),
    "both of Volcano's ConfigMaps in one file": (
        config_map({"volcano-scheduler.conf": text(actions="reclaim"), "other": ""})
        + "---\n"
        + config_map({"volcano-controller.conf": yaml.safe_dump(discovery(net="rack host"))}),
        {"reclaim": True, "topology_labels": ("rack",)},
    ),
}


@pytest.mark.parametrize(("file", "fields"), SETTINGS.values(), ids=SETTINGS)
def test_settings(file, fields):
    policy, warnings = read(file)
    assert ({name: getattr(policy, name) for name in fields}, warnings) == (fields, [])


@pytest.mark.parametrize(
    ("file", "warning"),
    [
        (text("tdm", "tdm"), "plugin tdm is not supported"),
        (text("\x1b[2J"), r"plugin \x1b[2J is not supported"),
        (text(actions="shuffle"), "action shuffle does nothing without"),
        (text(metrics={"type": "prometheus"}), "key metrics does nothing without the usage"),
        ("actions: enqueue, backfill", "action allocate is not listed"),
        ("topologyLabels: [rack]", "no actions are listed"),
        (text(configurations=[plugin("reserve")]), "action reserve is configured, but"),
        (text(provisioning={"className": "check-capacity.autoscaling.x-k8s.io"}), "adds no nodes"),
        (text(base=BASE[1:]), "plugin gang is not listed"),
        (text(base=BASE[:2]), "plugin proportion or capacity is not listed"),
        (text(base=BASE[:5], actions="reclaim"), "plugin cdp is not listed"),
        (text(actions="preempt"), "plugin priority is not listed"),
        (text(plugin("gang", enableJobReady=False)), "switch enableJobReady is ignored"),
        (text(plugin("pdb", enableReclaimable=False), actions="reclaim"), "enableReclaimable"),
        (text(plugin("drf", enableHierarchy=True)), "switch enableHierarchy is ignored"),
        (text(plugin("drf", enabledJobOrder=False)), "switch enabledJobOrder is unknown"),
        (text(plugin("predicates", {"predicate.NodePortsEnable": False})), "always on"),
        (text(plugin("binpack", {"binpack.weight": "5"})), "binpack.weight is not a whole number"),
        (text(plugin("sla", {"sla-waiting-time": 5})), "sla-waiting-time is not a duration"),
        (text(plugin("capacity", {"ancestorReclaimLevel": 1})), "ancestorReclaimLevel is not"),
        (text(plugin("resource-strategy-fit", {"sra": {"enable": True}})), "argument sra is not"),
        (text(plugin("resource-strategy-fit", {"resources": {"a/*": {}}})), "resources.a/* is not"),
        (text(**discovery("ufm")), "topology source ufm is not supported"),
        (text(**discovery(a="rack host", b="row host")), "topology type b is ignored"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_what_is_not_honoured_gets_one_warning(file, warning):
    (only,) = read(file)[1]
    assert warning in only


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        ("", "f: has none of the keys"),
        ("actions: [", "f: line 2: not valid YAML"),
        ("actions: [allocate]", "f: actions: Expected str, got array"),
        ("tiers: [{name: gang}]", r"f: tiers\[0\]: Object contains unknown field name"),
        ("tiers: [{plugins: [gang]}]", r"f: tiers\[0\].plugins\[0\]: Expected object"),
        ("topologyLabels: [a, a]", "topologyLabels: names a label twice"),
        ("actions: a\n---\nactions: b", "actions: is given twice"),
        ("provisioning: {}", "provisioning: Object missing required field className"),
        ("provisioning: {className: c, holdTime: soon}", "provisioning.holdTime: 'soon' is not"),
        ("provisioning: {className: c, parameters: {a: 1}}", "provisioning.parameters"),
        ("kind: Pod", "expected a scheduler configuration"),
        (config_map({"a": "", "b": ""}), "has no key volcano-scheduler.conf"),
        (config_map({"a": "tiers: ["}), "f: a: line 2: not valid YAML"),
        pytest.param("#" * 2**21, "larger than the limit", id="huge"),
    ],
)
def test_a_bad_file_is_refused(file, problem):
    with pytest.raises(InvalidError, match=problem):
        read(file)


@needs_upstream
def test_upstream_examples_warn_only_of_what_is_always_on():
    files = sorted((UPSTREAM / "examples" / "volcano").glob("scheduler-conf*"))
    warnings = [config.read(file.read_bytes(), "")[1] for file in files]
    assert warnings[0] == []
    assert all("is not listed, but" in warning for some in warnings for warning in some)


@pytest.mark.parametrize(
    ("scoring", "used"),
    [
        ("nodeorder", 1),
        (plugin("resource-strategy-fit", {"resources": {GPU: {"type": "LeastAllocated"}}}), 4),
    ],
)
def test_accelerators_are_packed_unless_the_file_scores_them(scoring, used):
    pods = [pod(f"p{i}", gpus=1, cpu=4) for i in range(4)]
    assert len(set(nodes_of(plan(nodes(4), pods, policy=read(text(scoring))[0])).values())) == used


@pytest.mark.parametrize(("strict", "placed"), [(True, {}), (False, {"p": "z"})])
def test_nodegroup_keeps_a_queue_with_no_affinity_out_of_the_groups(strict, placed):
    policy, _ = read(text(plugin("nodegroup", {"strict": strict})))
    grouped = node("a", labels={"volcano.sh/nodegroup-name": "g"})
    assert nodes_of(plan(grouped, node("z"), queue("default"), pod("p"), policy=policy)) == placed


@pytest.mark.parametrize(
    ("whole", "minimum", "victims"), [(True, 2, 2), (False, 2, 0), (False, 1, 1)]
)
def test_a_file_can_spare_whole_gangs(whole, minimum, victims):
    arguments = [plugin("gangpreempt", {"allowWholeBundle": whole})]
    policy, _ = read(text(actions="gangpreempt", configurations=arguments))
    low = gang("low", 2, minimum=minimum, gpus=4, on=["n", "n"])
    result = plan(node("n"), low, pod("high", gpus=4, priority=9), policy=policy)
    assert len(evicted(result)) == victims


@pytest.mark.parametrize(("spread", "used"), [(False, 1), (True, 2)])
def test_shares_are_spread_on_request(spread, used):
    pods = [cards.pod(name, memory=1000) for name in "pq"]
    result = plan(cards.node("a"), cards.node("b"), pods, policy=Policy(spread_shares=spread))
    assert len(set(nodes_of(result).values())) == used


def test_plan_takes_a_file_and_notes_its_warnings(tmp_path):
    (tmp_path / "conf").write_text(text("tdm"))
    cluster = [node("a"), pod("low", gpus=8, on="a"), pod("high", gpus=8, priority=9)]
    command = ["plan", "-", "-o", "json", "--scheduler-conf", str(tmp_path / "conf")]
    result = json.loads(CliRunner().invoke(app, command, input=yaml.safe_dump_all(cluster)).stdout)
    assert result["evictions"] == []
    assert "plugin tdm" in result["notes"][0]


@pytest.mark.parametrize(
    ("file", "by_size"),
    [
        ("actions: allocate, backfill, reserve", True),
        ("{actions: reserve, configurations: [{name: reserve, arguments: {after: 1h}}]}", False),
        (text("priority"), False),
        (text("priority", jobOrder="size"), True),
        ("jobOrder: age", False),
    ],
)
def test_a_file_s_own_order_wins(file, by_size):
    assert read(file)[0].order_by_size == by_size
