"""The example of docs/queues.md, and how quota by pool shows in each command."""

import json
from pathlib import Path

import yaml
from typer.testing import CliRunner

from gangline.cli import app
from gangline.controllers import queue_rules
from tests.engine.placement.test_pools import cluster, jobs
from tests.support.build import flatten, queue

EXAMPLE = Path(__file__).parents[2] / "examples" / "five-teams"
CLUSTER, NEW = str(EXAMPLE / "cluster.yaml"), str(EXAMPLE / "new-jobs.yaml")
H100 = "NVIDIA-H100-80GB-HBM3"


def run(*arguments):
    result = CliRunner().invoke(app, [*arguments, "-o", "json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_the_plan_is_the_one_that_the_page_describes():
    plan = run("plan", CLUSTER, NEW)
    bound = {each["pod"]: each["node"][:4] for each in plan["bindings"]}
    assert bound == {"default/llm-0": "h100", "default/llm-1": "h100", "default/thesis": "a100"}
    evicted = sorted(each["pod"][:-2] for each in plan["evictions"])
    assert evicted == ["default/speech-h100", "default/vision-h100"]
    assert [(p["pod"], p["reason"]) for p in plan["pending"]] == [("default/demo", "QueueQuota")]


def test_the_webhook_accepts_its_queues():
    queues = [d for d in yaml.safe_load_all(Path(CLUSTER).read_text()) if d["kind"] == "Queue"]
    for i, manifest in enumerate(queues):
        queue_rules.check_change(manifest, queues[:i])
    assert len(queues) == 5


def test_explain_shows_the_pools_quota_and_why_nothing_is_reclaimed():
    answer = run("explain", "demo", "-f", CLUSTER, "-f", NEW)
    rows = {(row["queue"], row["resource"]): row["capability"] for row in answer["quota"]}
    assert rows["interns", f"nvidia.com/gpu@{H100}"] == 0
    assert not any("A100" in resource for _, resource in rows)
    assert "above its share, so it may not reclaim" in answer["reclaim"][0]


def test_explain_names_the_veto_that_stops_a_reclaim(tmp_path):
    path = tmp_path / "cluster.yaml"
    old = 'deserved": {"nvidia.com/gpu": 8}}}\nspec: {weight: 1'
    path.write_text(Path(CLUSTER).read_text().replace(old, f"{old}, reclaimable: false"))
    lines = "\n".join(run("explain", "llm", "-f", str(path), "-f", NEW)["reclaim"])
    assert "within the deserved quota of queue pretrain, so it may reclaim" in lines
    assert "1 pod of queue speech: the queue is not reclaimable" in lines
    assert "1 pod of queue serving: within that queue's own share" in lines


def test_a_suggestion_names_the_annotation_that_holds_the_cap(tmp_path):
    key, path = "volcano.sh/nodegroup-resource-limits", tmp_path / "all.yaml"
    capped = queue("a", annotations={key: '{"h100": {"nvidia.com/gpu": 4}}'})
    path.write_text(yaml.safe_dump_all(flatten([cluster(h100=1), capped, jobs("a", 1)])))
    texts = [each["text"] for each in run("explain", "a-0", "-f", str(path))["suggestions"]]
    raised = "raise the capability of queue a to 8 nvidia.com/gpu in pool h100"
    assert f"{raised}, in its annotation {key}" in texts


def test_simulate_honours_and_reports_the_cap_of_a_pool(tmp_path):
    table = tmp_path / "jobs.csv"
    table.write_text("submit,run_time,gpus,queue,model\n" + f"0,1h,8,vision,{H100}\n" * 3)
    report = run("simulate", "-f", CLUSTER, str(table), "--policy", "default")
    [result] = report["results"]
    assert result["makespanSeconds"] == 7200
    use = {"queue": "vision", "pool": H100, "gpuHours": 24, "peakGpus": 16}
    assert result["pools"] == [use | {"deserved": 8, "capability": 16}]
