import json
from collections import Counter

import pytest
import yaml
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import config, kinds
from gangline.model.api import Kind
from gangline.model.errors import InvalidError
from tests.support import dra, operators
from tests.support import workloads as w
from tests.support.build import flatten, gang, hypernode, node, nodes, pod, queue
from tests.support.upstream import UPSTREAM, needs_upstream

ADDED = {
    "apiVersion": "example.com/v1",
    "kind": "Run",
    "plural": "runs",
    "roles": [{"name": "Node", "replicas": "spec.size", "template": "spec.pod"}],
    "queue": "spec.queue",
}


@pytest.fixture
def ask(tmp_path):
    def invoke(*manifests, workloads=None, command=("plan",)):
        (tmp_path / "in.yaml").write_text(yaml.safe_dump_all(flatten(manifests)))
        arguments = [*command, str(tmp_path / "in.yaml"), "-o", "json"]
        if workloads:
            (tmp_path / "conf").write_text(json.dumps({"workloads": workloads}))
            arguments += ["--scheduler-conf", str(tmp_path / "conf")]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return json.loads(result.stdout) if result.stdout.startswith("{") else result.output

    return invoke


def jobs(rows):
    return Counter(each["job"].partition("/")[2] for each in rows)


def train_job(name):
    """Its launcher is one of the nodes, and is created when the others are ready."""
    made_from = w.template(gpus=0)
    made_from["spec"]["containers"][0]["name"] = "node"
    launcher = w.replicated("launcher", 1, made_from=made_from, node="Ready")
    launcher["template"]["metadata"] = {
        "labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
    }
    template = {
        "spec": {"replicatedJobs": [w.replicated("node", 1, made_from=made_from), launcher]}
    }
    policy = {"mpi": {"runLauncherAsNode": True}}
    trainer = {"numNodes": 4, "resourcesPerNode": {"limits": {"nvidia.com/gpu": 8}}}
    return [
        w.workload(kinds.CLUSTER_TRAINING_RUNTIME, name, template=template, mlPolicy=policy),
        w.workload(kinds.TRAIN_JOB, name, runtimeRef={"name": name}, trainer=trainer),
    ]


def tf_job(name):
    specs = {role: {"replicas": 2, "template": w.template()} for role in ("PS", "Worker")}
    return w.workload(kinds.TF_JOB, name, tfReplicaSpecs=specs)


@pytest.mark.parametrize(
    ("make", "name", "pods"),
    [
        (lambda name: w.pytorch_job(name, 3), "a", 4),
        (tf_job, "a", 4),
        (
            lambda name: w.jobset(name, w.replicated("x", 1), w.replicated("y", 3, x="Ready")),
            "a",
            4,
        ),
        (train_job, "a", 4),
        (lambda name: w.leader_worker_set(name, 4, startupPolicy="LeaderReady"), "a-0", 4),
        (lambda name: w.workload(kinds.RAY_JOB, name, rayClusterSpec=w.ray_spec(4)), "a", 5),
        (lambda name: w.workload(kinds.RAY_SERVICE, name, rayClusterConfig=w.ray_spec(4)), "a", 5),
        (lambda name: w.spark_application(name, 3), "a", 4),
    ],
)
def test_of_two_manifests_with_room_for_one_and_a_half_one_starts(ask, make, name, pods):
    manifests = nodes(6), make("a"), make("b")
    plan = ask(manifests)
    assert (jobs(plan["bindings"]), len(plan["pending"]), plan["notes"]) == ({name: pods}, pods, [])
    answer = ask(manifests, command=("explain", "b", "-f"))
    assert answer["reason"] == "InsufficientResources"


@needs_upstream
@pytest.mark.parametrize(
    ("path", "sizes"),
    [
        ("jobset/depends-on", [1]),
        ("jobset/exclusive-placement", [9]),
        ("jobset/startup-driver-ready", [5]),
        ("lws/lws-exclusive-placement", [4, 4, 4]),
        ("lws/sglang", [2, 2]),
        ("trainer/03-kueue-integration", []),
        ("trainer/04-volcano-integration", [4]),
        ("training-operator/elastic-imagenet", [2]),
        ("kuberay/ray-cluster.autoscaler-v2", [1]),
        ("kuberay/ray-job.volcano-scheduler-queue", [3]),
        ("spark-operator/spark-pi-dynamic-allocation", [3]),
    ],
)
def test_the_operators_examples(ask, path, sizes):
    pools = [node(f"n{i}", labels={"cloud.google.com/gke-nodepool": f"p{i}"}) for i in range(3)]
    example = yaml.safe_load_all((UPSTREAM / f"examples/{path}.yaml").read_text())
    plan = ask(pools, filter(None, example))
    assert (list(jobs(plan["bindings"]).values()), plan["pending"]) == (sizes, [])


def test_exclusive_jobs_do_not_share_a_domain(ask):
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
    owner = w.jobset("a", w.replicated("w", 2, replicas=2), annotations=exclusive)
    one = nodes(4, labels={"rack": "one"})
    assert not ask(one, owner)["bindings"]
    assert len(ask(one, nodes(2, "m", labels={"rack": "two"}), owner)["bindings"]) == 4


@pytest.mark.parametrize(
    ("title", "domains"),
    [
        ("only later Jobs exclusive", 3),
        ("exclusive subgroups", 2),
        ("exclusive subgroups, LeaderReady", 2),
    ],
)
def test_small_exclusive_pods_need_as_many_domains_as_in_a_cluster(ask, title, domains):
    owners = []
    next(operators.JOBS[title]("a", lambda owner: owners.append(owner) or owner))
    assert not ask(operators.NODES[: 2 * domains - 2], owners)["bindings"]
    assert len(ask(operators.NODES[: 2 * domains], owners)["bindings"]) == 4


def test_the_first_steps_of_a_workflow_are_each_a_job(ask):
    step = {"name": "train", "container": w.template()["spec"]["containers"][0]}
    tasks = [{"template": "train", "withItems": [1, 2, 3]}, {"template": "train", "depends": "x"}]
    templates = [{"name": "main", "dag": {"tasks": tasks}}, step]
    plan = ask(nodes(2), w.workload(kinds.WORKFLOW, "a", entrypoint="main", templates=templates))
    assert (list(jobs(plan["bindings"]).values()), len(plan["pending"])) == ([1, 1], 1)


@pytest.mark.parametrize("form", ["containerSet", "sidecars"])
def test_all_containers_of_an_inline_step_count(ask, form):
    (main,) = w.template(gpus=5)["spec"]["containers"]
    step = {"container": main, "sidecars": [main]}
    step = step if form == "sidecars" else {"containerSet": {"containers": [main, main]}}
    templates = [{"name": "main", "steps": [[{"inline": step}]]}]
    plan = ask(nodes(1), w.workload(kinds.WORKFLOW, "a", entrypoint="main", templates=templates))
    assert [each["reason"] for each in plan["pending"]] == ["NeverFits"]


ON_B = {"spec": {"nodeSelector": {"pool": "b"}}}
NODE_ON_B = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": ON_B}}}]}


@pytest.mark.parametrize(
    "patch",
    [
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}]} | ON_B]},
        {"runtimePatches": [{"trainingRuntimeSpec": {"template": {"spec": NODE_ON_B}}}]},
    ],
)
def test_a_train_job_patches_its_runtime(ask, patch):
    runtime, job = train_job("a")
    job["spec"] |= patch
    plan = ask(nodes(4, "a"), nodes(3, "b", labels={"pool": "b"}), runtime, job)
    assert sorted(each["node"][0] for each in plan["bindings"]) == list("abbb")


def test_a_role_of_another_scheduler_is_not_in_the_gang(ask):
    owner = w.pytorch_job("a", 2, master=w.template(gpus=9, scheduler="default-scheduler"))
    assert jobs(ask(nodes(2), owner)["bindings"]) == {"a": 2}


def test_a_workload_with_pods_in_the_input_gets_no_more(ask):
    owner = w.pytorch_job("a", 1)
    assert jobs(ask(nodes(4), owner, w.pytorch_pods(owner))["bindings"]) == {"a": 2}


def test_a_compute_domain_makes_its_claim_template(ask):
    channel = {"resourceClaimTemplate": {"name": "channel"}}
    worker = pod("p", resourceClaims=[{"name": "c", "resourceClaimTemplateName": "channel"}])
    driver = dra.device_class()
    driver["metadata"]["name"] = "compute-domain-default-channel.nvidia.com"
    domain = w.workload(kinds.COMPUTE_DOMAIN, "d", channel=channel)
    (binding,) = ask(node("n"), driver, dra.device_slice("n", 1), domain, worker)["bindings"]
    assert [each["request"] for each in binding["devices"]] == ["channel"]


@pytest.mark.parametrize("where", [0, slice(1, None)], ids=["group", "pods"])
def test_volcanos_topology_annotations_hold_in_an_explicit_group(ask, where):
    manifests = gang("g", 2, gpus=8)
    for each in flatten([manifests[where]]):
        each["metadata"].setdefault("annotations", {})[
            "volcano.sh/network-topology-highest-tier"
        ] = "1"
    racks = [hypernode(f"r{i}", 1, nodes=[f"n{i}"]) for i in range(2)]
    assert {e["reason"] for e in ask(nodes(2), racks, manifests)["pending"]} == {"NetworkTopology"}


def test_an_admin_adds_a_kind(ask):
    run = w.workload(
        Kind("Run", "example.com/v1", "runs"), "a", size=3, pod=w.template(), queue="q"
    )
    capped = queue("q", capability={"nvidia.com/gpu": 16})
    plan = ask(nodes(4), capped, run, workloads={"kinds": [ADDED]})
    assert [(e["job"], e["reason"]) for e in plan["pending"]] == [("default/a", "QueueQuota")] * 3


def test_an_admin_turns_a_kind_off(ask):
    owner = w.pytorch_job("a", 2)
    plan = ask(nodes(2), owner, w.pytorch_pods(owner), workloads={"disabled": ["PyTorchJob"]})
    assert len(plan["bindings"]) == 2


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({"disabled": ["Jobset"]}, r"workloads.disabled\[0\]: 'Jobset' is not one of"),
        ({"kinds": [ADDED | {"roles": []}]}, "needs replicaSpecs or roles"),
        ({"kinds": [ADDED | {"minimum": "spec.pod.size"}]}, "overlaps another"),
        ({"kinds": [ADDED | {"queue": "metadata.name"}]}, r"workloads.kinds\[0\].queue"),
        ({"kinds": [ADDED | {"size": "spec.n"}]}, "unknown field size"),
    ],
)
def test_a_bad_kind_is_refused(section, problem):
    with pytest.raises(InvalidError, match=problem):
        config.read(json.dumps({"workloads": section}).encode(), "conf")


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        (w.pytorch_job("a", -1), "PyTorchJob default/a: spec.pytorchReplicaSpecs"),
        (w.pytorch_job("a", 10**9), "expand to over"),
        (w.leader_worker_set("a", 0, replicas=10**9), "expand to over"),
        (
            w.pytorch_job("a", 1, master={"spec": {}}),
            "Master.template.spec.containers: is required",
        ),
        (w.workload(kinds.SPARK_APPLICATION, "a", driver={"memory": "lots"}), "spec.driver.memory"),
    ],
)
def test_a_bad_manifest_names_its_field(ask, manifest, problem):
    assert problem in ask(manifest)
