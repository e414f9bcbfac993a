"""Warnings about workloads that an eviction would fail."""

import json

import pytest

from gangline.formats import kinds
from gangline.formats.wire import decode
from gangline.formats.workloads.table import ROWS
from gangline.model.policy import Policy
from tests.scheduler.workloads.test_resolver import Live
from tests.support import workloads as w
from tests.support.build import group, nodes, priority_class, queue, window
from tests.support.scene import plan

EVICTED = [{"type": "DisruptionTarget"}]
IGNORE = {"action": "Ignore", "onPodConditions": EVICTED}
FAIL = {"action": "FailJob", "onPodConditions": EVICTED}
FREE = {"action": "RestartJobSetAndIgnoreMaxRestarts", "onJobFailureReasons": ["PodFailurePolicy"]}
HIGH = priority_class("high", 1000)


def job(pods=8, *rules, **spec):
    spec |= {"parallelism": pods, "podFailurePolicy": {"rules": list(rules)}}
    return w.workload(kinds.BATCH_JOB, "j", template=w.template(1, restartPolicy="Never"), **spec)


def jobset(*rules, **spec):
    replicated = w.replicated("work", 2)
    replicated["template"]["spec"] |= {"backoffLimit": 0, "podFailurePolicy": {"rules": rules}}
    return w.jobset("j", replicated, **spec)


def kubeflow(kind, field, restart="", **spec):
    roles = {"Worker": {"replicas": 4, "restartPolicy": restart}}
    return w.workload(kind, "j", **{f"{field}ReplicaSpecs": roles}, **spec)


def codes(action, operator, *values):
    return {"action": action, "onExitCodes": {"operator": operator, "values": values}}


@pytest.mark.parametrize(
    ("manifest", "remedy"),
    [
        (job(7), "{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}"),
        (job(6), ""),
        (job(1, backoffLimit=0), "podFailurePolicy"),
        (job(8, IGNORE), ""),
        (job(8, codes("FailJob", "In", 42), IGNORE), ""),
        (job(1, codes("FailJob", "NotIn", 42), IGNORE), "first in spec.podFailurePolicy"),
        (job(8, backoffLimitPerIndex=1), ""),
        (job(1, backoffLimitPerIndex=0), "podFailurePolicy"),
        (w.owned(job(8), w.workload(kinds.MPI_JOB, "pi")), ""),
        (jobset(), "RestartJobSetAndIgnoreMaxRestarts"),
        (w.owned(jobset(), w.workload(kinds.TRAIN_JOB, "j")), "in its runtime's JobSet"),
        (jobset(IGNORE), ""),
        (jobset(failurePolicy={"maxRestarts": 3}), ""),
        (jobset(FAIL, failurePolicy={"rules": [FREE]}), ""),
        (jobset(failurePolicy={"rules": [FREE]}), "replicated job work"),
        (jobset(failurePolicy={"maxRestarts": 3, "rules": [{"action": "FailJobSet"}]}), "work"),
        (kubeflow(kinds.PYTORCH_JOB, "pytorch"), ""),
        (kubeflow(kinds.PYTORCH_JOB, "pytorch", runPolicy={"backoffLimit": 3}), "remove spec.run"),
        (kubeflow(kinds.JAX_JOB, "jax"), "spec.jaxReplicaSpecs.Worker.restartPolicy: OnFailure"),
        (kubeflow(kinds.XGBOOST_JOB, "xgb", "OnFailure"), "restartPolicy: ExitCode"),
        (kubeflow(kinds.TF_JOB, "tf", "ExitCode"), ""),
        (w.leader_worker_set("j", 8), ""),
        (w.workload(kinds.RAY_JOB, "j"), "raise spec.backoffLimit"),
        (w.workload(kinds.RAY_JOB, "j", backoffLimit=2), ""),
        (w.spark_application("j", 2), "onFailureRetries"),
        (w.workload(kinds.SPARK_APPLICATION, "j", restartPolicy={"type": "Always"}), ""),
        (w.workload(kinds.WORKFLOW, "j", retryStrategy={"limit": 3}), "retryPolicy: OnError"),
        (w.workload(kinds.WORKFLOW, "j", retryStrategy={"retryPolicy": "Always"}), ""),
        (w.workload(kinds.WORKFLOW, "j", workflowTemplateRef={"name": "unseen"}), ""),
    ],
)
def test_the_remedy_of_each_kind(manifest, remedy):
    type_ = manifest["apiVersion"], manifest["kind"]
    row = next(row for row in ROWS if (row.kind.api_version, row.kind.name) == type_)
    found = row.eviction_remedy(decode(json.dumps(manifest).encode(), row.wire))
    assert remedy in found if remedy else not found


@pytest.mark.parametrize(
    ("others", "options", "policy", "warned"),
    [
        pytest.param([], {}, {}, False, id="nobody could outrank it"),
        pytest.param([HIGH], {}, {}, True, id="a higher class"),
        pytest.param([HIGH], {}, {"preempt": False}, False, id="no preemption"),
        pytest.param([queue("other")], {}, {}, True, id="another queue"),
        pytest.param(
            [queue("other"), queue("default", reclaimable=False)], {}, {}, False, id="no reclaim"
        ),
        pytest.param([HIGH], {"volcano.sh/preemptable": "false"}, {}, False, id="protected"),
        pytest.param([window("w", 0, 9, "n0", evict=True)], {}, {}, True, id="a window evicts"),
        pytest.param([window("w", 0, 9, "n0")], {}, {}, False, id="a window does not"),
        pytest.param([], {"gangline.io/movable": "true"}, {}, True, id="movable"),
    ],
)
def test_a_plan_warns_only_where_an_eviction_can_happen(others, options, policy, warned):
    notes = plan(nodes(1), others, job(annotations=options), policy=Policy(**policy)).notes
    assert [note.startswith("default/j: it can be evicted") for note in notes] == [True] * warned


def warnings(live):
    found = (event for event in live.events if event["reason"] == "EvictionWouldFail")
    return [event["involvedObject"]["kind"] for event in found]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_workload_gets_one_event_for_all_its_pods(grouped):
    pods = w.plain_pods(job(), 8, **{"group": "g"} if grouped else {})
    for each in pods:
        each["metadata"].setdefault("labels", {})["batch.kubernetes.io/job-name"] = "j"
    assert warnings(Live(nodes(1), HIGH, group("g", 8), job(), pods).run().run(5)) == ["Job"]


def test_a_ray_job_is_warned_through_its_cluster_and_not_again_by_the_next_leader():
    front = w.workload(kinds.RAY_JOB, "j")
    cluster = w.owned(w.workload(kinds.RAY_CLUSTER, "j-x", **w.ray_spec(1)), front)
    first = Live(nodes(1), HIGH, front, cluster, w.ray_pods(cluster)).run().run(5)
    assert warnings(first) == ["RayJob"]
    assert warnings(Live(nodes(1), HIGH, front, cluster, [*first.pods.values()]).run()) == []
