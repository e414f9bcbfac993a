"""`usage` against a count from the test's own watch, through a kill and a database restart."""

import json
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.sandbox.pod_status import RUN_SECONDS
from tests.support import postgres as server
from tests.support.build import GPU, gang, nodes, priority_class, queue

postgres = pytest.fixture(server.running, name="postgres")


class Count:
    """This notes when each pod gets a node, and when it finishes or goes."""

    def __init__(self, cluster):
        self.pods, self.ends = {}, {}
        command = [cluster.plane.kubectl, f"--kubeconfig={cluster.kubeconfig}", "get", "--raw"]
        watch = subprocess.Popen(
            [*command, "/api/v1/pods?watch=1&resourceVersion=0"], stdout=subprocess.PIPE
        )
        cluster.cleanup.enter_context(watch)
        cluster.cleanup.callback(watch.kill)
        threading.Thread(target=self._follow, args=[watch.stdout], daemon=True).start()

    def _follow(self, lines):
        for event in map(json.loads, lines):
            item = event["object"]
            if item["spec"].get("nodeName"):
                name = item["metadata"]["name"]
                gpus = int(item["spec"]["containers"][0]["resources"]["requests"][GPU])
                self.pods.setdefault(name, (gpus, time.time()))
                if event["type"] == "DELETED" or item["status"]["phase"] in ("Succeeded", "Failed"):
                    self.ends.setdefault(name, time.time())

    def hours(self):
        """By job, which is the part of a pod's name before any hyphen."""
        hours = Counter()
        for name, (gpus, start) in self.pods.items():
            hours[name.partition("-")[0]] += gpus * (self.ends[name] - start) / 3600
        return hours


class Trial:
    """Queue a has A100 nodes and queue b has H100 nodes. Each has a job that runs throughout."""

    def __init__(self, cluster, location):
        self.cluster, self.location, self.count = cluster, str(location), Count(cluster)
        for name, model in (("a", "A100"), ("b", "H100")):
            cluster.create(queue(name), nodes(6, name, labels={"nvidia.com/gpu.product": model}))
        cluster.create(priority_class("high", 10))
        cluster.start_kubelets()
        self.queues = {}

    def submit(self, name, queue, size, seconds=None, gpus=8, **spec):
        self.queues[name] = queue
        model = {"nvidia.com/gpu.product": {"a": "A100", "b": "H100"}[queue]}
        options = {"annotations": seconds and {RUN_SECONDS: str(seconds)}, "restartPolicy": "Never"}
        options |= {"gpus": gpus, "nodeSelector": model, "terminationGracePeriodSeconds": 1}
        self.cluster.create(gang(name, size, spec={"queue": queue, **spec}, **options, **spec))
        self.cluster.wait_until(lambda: f"{name}-{size - 1}" in self.count.pods)

    def begin(self):
        self.submit("longa", "a", 4, priorityClassName="high")
        self.submit("longb", "b", 4)
        self.submit("victim", "a", 2)
        time.sleep(3)
        self.submit("urgent", "a", 2, priorityClassName="high")
        self.cluster.wait_until(lambda: [len(step["pods"]) for step in self.evictions()] == [2])
        # The victims are gone, so a leader that is killed before it writes their end loses that.
        self.cluster.wait_until(lambda: self.ask("usage")["lostGpuHours"])

    def evictions(self):
        """Only the leader knows whom they were for."""
        [job] = self.ask("history", "victim")["jobs"]
        return [step for step in job["events"] if step["beneficiary"]]

    def ask(self, *words):
        result = CliRunner().invoke(app, [*words, "--history", self.location, "-ojson"])
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def state(self, name):
        [job] = self.ask("history", name)["jobs"]
        return job["state"]

    def end_and_compare(self):
        for name in set(self.count.pods) - set(self.count.ends):
            self.cluster.delete("pods", name)
        self.cluster.wait_until(lambda: self.count.ends.keys() == self.count.pods.keys())
        self.cluster.wait_until(lambda: all(job["ended"] for job in self.ask("history")["jobs"]))
        counted, expected = self.count.hours(), Counter()
        for name, hours in counted.items():
            expected[self.queues[name]] += hours
        report = self.ask("usage")
        found = {row["queue"]: row["gpuHours"] for row in report["usage"]}
        print(f"recorded {found}, counted {dict(expected)}")
        assert found == pytest.approx(expected, rel=0.01)
        assert {row["queue"] + row["model"] for row in report["usage"]} == {"aA100", "bH100"}
        assert report["lostGpuHours"] == pytest.approx(counted["victim"], rel=0.15)
        assert sorted(job["name"] for job in self.ask("history")["jobs"]) == sorted(counted)
        [evicted] = self.evictions()
        assert (evicted["beneficiary"], len(evicted["pods"])) == ("default/urgent", 2)


def test_postgresql_with_two_replicas(cluster, scheduler, postgres):
    trial = Trial(cluster, postgres.new_database())
    replicas = [scheduler("--history", trial.location, leader_elect=True, wait=False) for _ in "12"]
    for replica in replicas:  # they have raced to create the tables
        replica.wait_ready()
    cluster.wait_until(lambda: any(each.metric("gangline_leading") for each in replicas))
    standby, leader = sorted(replicas, key=lambda each: each.metric("gangline_leading"))
    trial.begin()

    postgres.crash()
    trial.submit("unwritten", "b", 1, seconds=2)  # it is scheduled while the database is down
    trial.submit("leaderless", "b", 1)
    cluster.wait_until(lambda: "unwritten-0" in trial.count.ends)
    cluster.delete("pods", "unwritten-0")
    cluster.wait_until(lambda: leader.metric("gangline_history_queued_records"))
    assert leader.metric("gangline_history_up") == 0
    leader.kill()
    time.sleep(3)
    cluster.delete("pods", "leaderless-0")
    postgres.start()
    trial.submit("after", "b", 1)

    trial.end_and_compare()
    assert trial.ask("usage")["gaps"] == []
    series = 'gangline_gpu_seconds_total{model="H100",namespace="default",queue="b"}'
    [row] = trial.ask("usage", "--queue=b")["usage"]
    assert standby.metric(series) == pytest.approx(row["gpuHours"] * 3600, rel=0.02)
    assert standby.metric("gangline_history_dropped_records_total") == 0
    assert "cannot write history" in standby.log()
    assert server.PASSWORD not in leader.log() + standby.log()


def test_sqlite_with_one_replica(cluster, scheduler, tmp_path):
    trial = Trial(cluster, tmp_path / "history.db")
    leader = scheduler("--history", trial.location)
    trial.begin()

    # SQLite has no server to restart. It is out of reach while another program holds its lock.
    with closing(sqlite3.connect(trial.location, isolation_level=None)) as locker:
        locker.execute("BEGIN IMMEDIATE")
        trial.submit("unwritten", "b", 1, gpus=2)
        trial.submit("leaderless", "b", 1, seconds=4, gpus=2)
        cluster.wait_until(lambda: leader.metric("gangline_history_queued_records"))
        leader.kill()
    cluster.wait_until(lambda: "leaderless-0" in trial.count.ends)
    scheduler("--history", trial.location)
    trial.submit("after", "b", 1)
    cluster.wait_until(lambda: trial.state("leaderless") == "Succeeded")
    trial.end_and_compare()
