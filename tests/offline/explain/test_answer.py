"""What `gangline explain` says."""

import json

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import wire
from gangline.formats.documents import Document
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.offline.explain import answer as explainer
from gangline.offline.explain import whatif
from gangline.offline.loading.load import load
from tests.support import build, cards, dra, storage
from tests.support.build import GPU, flatten, gang, group, hypernode, node, nodes, pod, queue
from tests.support.scene import START

TAINT = {"key": "team", "value": "vision", "effect": "NoSchedule"}
ONE_RACK = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
APART = {"labelSelector": {"matchLabels": {"app": "j"}}, "topologyKey": "kubernetes.io/hostname"}
ONE_PER_NODE = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}
RACKS = [
    hypernode("r0", 1, nodes=["n0", "n1"]),
    hypernode("r1", 1, nodes=["n2", "n3"]),
    hypernode("spine", 2, children=["r0", "r1"]),
]


def explain(name, *manifests, policy=None):
    documents = [Document("test", "", body) for body in flatten(manifests)]
    return explainer.explain(load(documents, policy or Policy(), START), name, START)


def texts(result):
    return [suggestion.text for suggestion in result.suggestions]


def daemon(name, **options):
    made = pod(name, **options)
    made["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": name, "controller": True}]
    return made


def runs_for(duration):
    return {"gangline.io/run-time": duration}


@pytest.mark.parametrize(
    ("manifests", "expected"),
    [
        pytest.param(
            [nodes(3), gang("j", 4, gpus=8)],
            [
                "run 3 replicas, not 4",
                f"request 4 {GPU} per container, not 8",
                "add 1 node like n0",
            ],
            id="too large for the cluster",
        ),
        pytest.param(
            [nodes(1, taints=[TAINT]), pod("j", gpus=1)],
            ["tolerate the taint team=vision:NoSchedule"],
            id="tainted nodes",
        ),
        pytest.param(
            [nodes(1), pod("j", gpus=1, nodeSelector={"model": "h100"})],
            ["drop model from the node selector"],
            id="a selector that nothing matches",
        ),
        pytest.param(
            [node("a", gpus=0, unschedulable=True), nodes(5, unschedulable=True), pod("j", gpus=1)],
            ["uncordon n0"],
            id="cordoned nodes",
        ),
        pytest.param(
            [nodes(1), gang("j", 2, minimum=3, gpus=8), pod("launcher", group="j", cpu=1)],
            [
                "run 1 replica like j-0, not 2",
                f"request 4 {GPU} per container, not 8",
                "add 1 node like n0",
            ],
            id="a launcher is no replica",
        ),
        pytest.param(
            [
                nodes(1, gpus=1),
                gang("j", 3, minimum=5, task="ps", cpu=1),
                [pod(f"w{i}", group="j", task="worker", gpus=1) for i in range(2)],
            ],
            ["run 1 replica of worker, not 2", "add 1 node like n0"],
            id="the task in the way is not the largest",
        ),
        pytest.param(
            [nodes(1), daemon("agent", cpu=1, on="n0"), gang("j", 3, cpu=32)],
            [
                "run 1 replica, not 3",
                "request 21 CPUs per container, not 32",
                "add 2 nodes like n0",
            ],
            id="new nodes run the daemons too",
        ),
        pytest.param(
            [nodes(4, gpus=1), RACKS, gang("j", 3, gpus=1, spec=ONE_RACK)],
            [
                "run 2 replicas, not 3",
                "allow tier 2 in the network topology",
                "add 1 node like n0 to r0",
            ],
            id="too large for a rack",
        ),
        pytest.param(
            [nodes(1), queue("q", capability={GPU: 2}), gang("j", 5, gpus=1, spec={"queue": "q"})],
            ["run 2 replicas, not 5", f"raise the capability of queue q to 5 {GPU}"],
            id="over quota",
        ),
        pytest.param(
            [
                nodes(1),
                queue("q", capability={GPU: 2}),
                group("j", 4, queue="q", minResources={GPU: 4}),
            ],
            [f"raise the capability of queue q to 4 {GPU}"],
            id="a group whose operator waits for admission",
        ),
        pytest.param(
            [nodes(1, gpus=1), pod("a", gpus=1), pod("b", gpus=1), pod("j", gpus=1)],
            ["add 2 nodes like n0"],
            id="a job that is ahead would take the first new node",
        ),
        pytest.param(
            [
                nodes(1, gpus=1),
                queue("q", capability={GPU: 1}),
                pod("a", gpus=1, queue="q", on="n0"),
                pod("j", gpus=1, queue="q"),
            ],
            [f"raise the capability of queue q to 2 {GPU}, and add 1 node like n0"],
            id="two things are in the way",
        ),
        pytest.param(
            [
                cards.node("n0"),
                cards.pod("a", memory=10000, on="n0", holds="n0-0,NVIDIA,10000,0:;"),
                cards.pod("j", memory=8000),
            ],
            [f"request 6384 {cards.MEMORY} per container, not 8000", "add 1 node like n0"],
            id="a share of a card",
        ),
        pytest.param(
            [
                node("n0", gpus=0),
                dra.device_class(),
                dra.device_slice("n0", 2),
                dra.template("t", dra.ask(count=2)),
                gang("j", 3, **dra.using(templates=["t"])),
            ],
            ["run 1 replica, not 3", "add 2 nodes like n0"],
            id="new nodes bring their devices",
        ),
        pytest.param(
            [nodes(2), gang("j", 3, labels={"app": "j"}, affinity=ONE_PER_NODE)],
            ["run 2 replicas, not 3", "drop spec.affinity.podAntiAffinity", "add 1 node like n0"],
            id="one pod to a node",
        ),
        pytest.param(
            [
                nodes(2),
                storage.bound("data", on="n0"),
                pod("a", gpus=6, on="n0"),
                storage.user("j", "data", gpus=4),
            ],
            [f"request 2 {GPU} per container, not 4"],
            id="new nodes do not help a pod with a local volume",
        ),
        pytest.param(
            [
                nodes(1),
                {
                    "apiVersion": "v1",
                    "kind": "ResourceQuota",
                    "metadata": {"name": "rq"},
                    "spec": {"hard": {"requests.cpu": "2"}},
                },
                group("j", 4, minResources={"cpu": 4}),
            ],
            ["raise ResourceQuota default/rq to 4 CPUs"],
            id="a namespace's quota",
        ),
        pytest.param([nodes(1), pod("j", group="lost")], [], id="nothing would help"),
    ],
)
def test_suggestions(manifests, expected):
    assert texts(explain("j", manifests)) == expected


def test_a_suggestion_says_what_it_would_evict():
    low = pod("low", gpus=8, on="n0")
    result = explain("j", nodes(1), low, pod("j", gpus=16, priority=10))
    assert [(s.changes[0].value, s.evictions) for s in result.suggestions] == [("8", 1)]


def test_the_funnel_quota_rivals_and_start():
    result = explain(
        "j",
        [node("cpu", gpus=0), node("kept", taints=[TAINT]), *nodes(2)],
        queue("org", capability={GPU: 64}),
        queue("q", parent="org"),
        pod("busy", gpus=8, on="n0", queue="q", annotations=runs_for("2h")),
        gang("first", 2, gpus=8, spec={"queue": "q"}, annotations=runs_for("1h")),
        gang("j", 2, gpus=8, spec={"queue": "q"}),
    )
    (funnel,) = result.funnels
    assert [(step.nodes, step.left, step.reason) for step in funnel.steps] == [
        (1, 3, "NoMatchingNode"),
        (1, 2, "NeverFits"),
        (1, 1, "InsufficientResources"),
    ]
    assert (funnel.nodes, funnel.pods, funnel.room) == (4, 2, 1)
    assert [(q.queue, q.needed, q.used, q.capability) for q in result.quota] == [
        ("q", 16, 8, None),
        ("org", 16, 8, 64),
        ("root", 16, 8, None),
    ]
    assert [(rival.job, rival.state) for rival in result.ahead] == [("default/first", "Waiting")]
    assert result.expected_start == wire.timestamp(START + 3 * 3600)


@pytest.mark.parametrize(("grace", "start"), [(30, wire.timestamp(START + 30)), (-30, None)])
def test_a_terminating_pod_ends_with_its_grace_unless_it_is_stuck(grace, start):
    leaving = pod("a", gpus=8, on="n0")
    leaving["metadata"]["deletionTimestamp"] = wire.timestamp(START + grace)
    assert explain("j", nodes(1), leaving, pod("j", gpus=8)).expected_start == start


def on_a_cluster(name, *manifests, schedulers=()):
    admitted = load([Document("", "", body) for body in flatten(manifests)], Policy(), START)
    stored = [Document("", "", d.body, True) for each in admitted.documents.values() for d in each]
    return explainer.explain(load(stored, Policy(), START + 60), name, START + 60, schedulers)


@pytest.mark.parametrize(
    ("schedulers", "state", "evicted"),
    [((), "Waiting", []), (("gangline", "other"), "Starting", ["default/theirs"])],
)
def test_another_schedulers_pods_are_no_victims(schedulers, state, evicted):
    theirs = pod("theirs", gpus=8, on="n0", schedulerName="other")
    waits = pod("waits", gpus=9, schedulerName="other")
    job = pod("j", gpus=8, priority=10)
    result = on_a_cluster("j", nodes(1), theirs, waits, job, schedulers=schedulers)
    assert (result.state, [each.pod for each in result.evictions]) == (state, evicted)


def test_a_scheduler_that_does_not_answer_is_named():
    result = on_a_cluster("j", nodes(1), pod("j", schedulerName="ganglin"))
    assert result.state == "Starting"
    assert "its scheduler, ganglin, has not answered" in result.notes[-1]


def test_more_ends_than_are_foreseen_one_by_one_still_give_a_start(monkeypatch):
    monkeypatch.setattr(whatif, "_FORESEEN_STEPS", 3)
    busy = [pod(f"p{i}", gpus=1, on="n0", annotations=runs_for(f"{i + 1}h")) for i in range(8)]
    result = explain("j", nodes(1), busy, pod("j", gpus=8))
    assert result.expected_start == wire.timestamp(START + 8 * 3600)


def test_no_start_is_promised_without_run_times():
    assert (
        explain("j", nodes(1), pod("a", gpus=8, on="n0"), pod("j", gpus=1)).expected_start is None
    )


@pytest.mark.parametrize(
    ("job", "state", "places"),
    [
        (gang("j", 2, gpus=8, on=["n1", "n0"]), "Running", ["n1", "n0"]),
        (gang("j", 2, gpus=8), "Starting", ["n0", "n1"]),
        (gang("j", 3, gpus=8, minimum=1, on=["n0", "n1"]), "Running", ["n0", "n1"]),
        (gang("j", 3, gpus=8, on=["n0"]), "Waiting", ["n0"]),
        (group("j", 2), "Admitted", []),
        (group("j", 2) | {"status": {"phase": "Completed"}}, "Finished", []),
        (gang("j", 2, on=["n1", "n0"], schedulerName="hami-scheduler"), "Running", ["n1", "n0"]),
        (pod("j", on="n0") | {"status": {"phase": "Succeeded"}}, "Finished", []),
        (
            [pod("j", gpus=8, on="n0"), gang("vip", 2, gpus=8, spec={"priorityClassName": "high"})],
            "Running",
            ["n0"],
        ),
    ],
)
def test_states(job, state, places):
    result = explain("j", nodes(2), build.priority_class("high", 9), job)
    assert (result.state, [place.node for place in result.places]) == (state, places)


def workload(api_version, kind, **spec):
    meta = {"name": "train", "namespace": "ml"}
    return {"apiVersion": api_version, "kind": kind, "metadata": meta, "spec": spec}


TEMPLATE = {"spec": pod("", gpus=8)["spec"]}


@pytest.mark.parametrize(
    "job",
    [
        workload("apps/v1", "Deployment", replicas=2, template=TEMPLATE),
        workload("batch/v1", "Job", parallelism=2, template=TEMPLATE),
        workload(
            "batch.volcano.sh/v1alpha1",
            "Job",
            tasks=[{"name": "w", "replicas": 2, "template": TEMPLATE}],
        ),
    ],
)
@pytest.mark.parametrize("name", ["train", "ml/train"])
def test_a_job_is_found_by_its_own_name(job, name):
    result = explain(name, nodes(1), job)
    assert result.state == "Waiting"
    assert "add 1 node like n0" in texts(result)


def test_the_message_names_the_jobs_own_pod():
    result = explain("j", nodes(1), pod("first", gpus=9), pod("j", gpus=9))
    assert result.message.startswith("no node can ever hold pod j:")


def test_a_pod_stands_for_its_gang():
    assert explain("j-1", gang("j", 2)).job == "default/j"


@pytest.mark.parametrize(
    ("name", "problem"), [("x", "could be any of a/x, b/x"), ("c/x", "no pod or group")]
)
def test_names_that_say_too_little(name, problem):
    with pytest.raises(InvalidError, match=problem):
        explain(name, pod("x", namespace="a"), pod("x", namespace="b"))


def test_the_engine_is_emptied():
    loaded = load([Document("", "", body) for body in gang("j", 2, gpus=1)], Policy(), START)
    explainer.explain(loaded, "j", START)
    assert loaded.engine.ledger.pods == loaded.engine.ledger.jobs == {}


def test_the_command_prints_text_as_text(tmp_path):
    hostile = TAINT | {"value": "[red]\x1b[2J"}
    for name, manifests in (("a", nodes(1, taints=[hostile])), ("b", gang("j", 2, gpus=1))):
        (tmp_path / name).write_text("".join(map(json.dumps, manifests)))
    command = ["explain", "j", "-f", str(tmp_path / "a"), str(tmp_path / "b")]
    shown = CliRunner().invoke(app, command).output
    assert shown.startswith("default/j is waiting")
    assert r"tolerate the taint team=[red]\x1b[2J:NoSchedule" in shown
    result = json.loads(CliRunner().invoke(app, [*command, "-o", "json"]).output)
    assert result["suggestions"][0]["changes"][0]["change"] == "Tolerate"
    (tmp_path / "empty").touch()
    refused = CliRunner().invoke(app, ["explain", "j", "-f", str(tmp_path / "empty")])
    assert "hold no objects" in refused.output
    for namespace, status in (("default", 0), ("other", 2)):
        assert CliRunner().invoke(app, [*command, "-n", namespace]).exit_code == status
    assert CliRunner().invoke(app, [*command, "--kubeconfig", "x"]).exit_code == 2


@pytest.mark.parametrize(
    ("borrowed", "note"),
    [(True, "evicted when the holder can start"), (False, "evicted after 2026-01-01T01:00:00Z")],
)
def test_it_says_on_what_condition_a_job_runs(borrowed, note):
    record = {"queue": "default", "backfilledUntil": int(START) + 3600, "borrowed": borrowed}
    running = pod("p", on="n", annotations={"gangline.io/bound-as": json.dumps(record)})
    assert explain("p", node("n"), running).notes[-1].endswith(note)
