"""`gangline run` with an extender, a metrics source and a policy in Python."""

import json
import subprocess
import sys
import threading

from tests.cluster.support import environment
from tests.server.test_policies import DATA, PAGE, REGION, install
from tests.support.build import GPU, gang, node, pod
from tests.support.services import prometheus_reply, serving

LATENCY = "volcano_plugin_scheduling_latency_milliseconds"


def said(cluster, name):
    conditions = cluster.get("pods", name)["status"].get("conditions") or [{}]
    return f"{conditions[0].get('reason')} / {conditions[0].get('message')}"


def configure(path, plugin, arguments, **more):
    plugins = [{"name": plugin, "arguments": arguments}]
    path.write_text(json.dumps({"actions": "allocate", "tiers": [{"plugins": plugins}]} | more))


def test_an_extender_filters_and_scores_and_holds_up_only_its_own_pods(
    cluster, scheduler, tmp_path
):
    asked, mended = [], threading.Event()

    def extender(path, body, _):
        if path == "/admit":
            return {"status": -1 if body["job"]["Name"] == "barred" else 1}
        task = body["task"]
        asked.append(task)
        if task["Name"] == "slow":
            mended.wait(60)
        if path == "/score":
            return {
                "nodeScore": {each["Name"]: 900 * (each["Name"] == "c") for each in body["nodes"]}
            }
        wanted = task["Pod"]["metadata"].get("annotations", {}).get("zone", "y")
        has = body["node"]["Node"]["metadata"]["annotations"]["zone"]
        return {"status": "" if wanted == has else f"not in {wanted}", "code": 3 * (wanted != has)}

    path = tmp_path / "scheduler.conf"
    cluster.create(node(name, annotations={"zone": zone}) for name, zone in ("ax", "by", "cy"))
    with serving(extender) as url:
        stated = {"urlPrefix": url, "predicateVerb": "filter", "prioritizeVerb": "score"}
        stated |= {"jobEnqueueableVerb": "admit", "managedResources": [GPU], "httpTimeout": "2s"}
        arguments = {f"extender.{name}": value for name, value in stated.items()}
        configure(path, "extender", arguments)
        run = scheduler("--scheduler-conf", path)
        cluster.create(pod("slow", gpus=1), pod("plain", cpu=1), gang("barred", 1, cpu=1))
        cluster.create(gang("g", 2, gpus=1), pod("x", gpus=1, annotations={"zone": "x"}))
        cluster.create(pod("z", gpus=1, annotations={"zone": "z"}))
        bound = cluster.wait_bound(4)
        assert bound == {"plain": bound["plain"], "g-0": "c", "g-1": "c", "x": "a"}
        for name, words in (
            ("z", "3 nodes refused by the extender (not in z)"),
            ("slow", "3 nodes closed as the extender failed (no answer in 2s)"),
            ("barred-0", "the extender does not let its job start"),
        ):
            cluster.wait_until(lambda name=name, words=words: words in said(cluster, name))
            assert said(cluster, name).startswith("RefusedByPolicy / ")
        assert run.metric("gangline_extender_failures_total") >= 1
        assert run.metric(LATENCY + '_sum{OnSession="filter",plugin="extender"}') >= 2000
        assert {task["Resreq"]["ScalarResources"][GPU] for task in asked} == {1000}
        assert "plain" not in {task["Name"] for task in asked}

        configure(path, "extender", arguments | {"extender.ignorable": True})
        assert "slow" in cluster.wait_bound(5)
        mended.set()
        assert not {"z", "barred-0"} & cluster.bound().keys()


def test_measured_load_and_a_python_policy_hold_together(cluster, scheduler, tmp_path):
    loads, hang, read = {"a": 0.9, "b": 0.1}, threading.Event(), threading.Semaphore(0)

    def prometheus(*_):
        read.release()
        if hang.is_set():
            threading.Event().wait(20)
        return prometheus_reply(**loads)

    entries = {"gangline.policies": {"residency": "site_rules:Residency"}}
    install(tmp_path, "site-rules", entries, site_rules=PAGE["site_rules.py"])
    start = f"import sys; sys.path.append({str(tmp_path)!r}); import gangline.cli as c; c.main()"
    program, path = [sys.executable, "-c", start], tmp_path / "scheduler.conf"
    cluster.create(node("a", labels={REGION: "eu"}), node("b", labels={REGION: "us"}))
    with serving(prometheus) as url:
        metrics = {"type": "prometheus", "address": url, "interval": "1s"}
        configure(path, "usage", {}, metrics=metrics, policies=[{"name": "residency"}])
        run = scheduler("--scheduler-conf", path, program=program)
        assert all(read.acquire(timeout=60) for _ in range(3))  # so one reading is complete
        cluster.create(pod(each, gpus=1, annotations={DATA: each}) for each in ("eu", "mars"))
        cluster.wait_until(lambda: "1 node with a CPU load above 80%" in said(cluster, "eu"))
        assert said(cluster, "eu").startswith("Unschedulable / NodesOverloaded")
        loads["a"] = 0.5
        assert cluster.wait_bound(1) == {"eu": "a"}

        hang.set()
        cluster.create(pod("us", gpus=1, annotations={DATA: "us"}))
        assert cluster.wait_bound(2)["us"] == "b"
        assert not run.metric('gangline_policy_failures_total{hook="filter",policy="residency"}')
        assert run.metric(LATENCY + '_count{OnSession="filter",plugin="residency"}') >= 3
        explain = ["explain", "mars", "--kubeconfig", cluster.kubeconfig, "--scheduler-conf", path]
        output = subprocess.check_output([*program, *explain, "-o", "json"], env=environment())
    assert "refused by policy residency (outside mars)" in json.loads(output)["message"]
