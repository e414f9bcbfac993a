"""`gangline job` and `gangline queue` on a real API server."""

import json
import shlex

import pytest
import yaml
from typer.testing import CliRunner

from gangline.cli import app, kubectl_plugin, remote
from tests.support.build import group, node, queue
from tests.support.jobs import mpijob, vcjob


@pytest.fixture
def cli(cluster):
    def call(line, status=0, input=None):
        arguments = [*shlex.split(line), "-k", str(cluster.kubeconfig)]
        result = CliRunner().invoke(app, arguments, input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "-o json" in line else result.output

    return call


def test_the_life_of_jobs_and_a_queue(cluster, controllers, cli):
    cluster.create(node("n"))
    cluster.start_kubelets()
    controllers()

    def reach(name, phase):
        cluster.wait_until(lambda: cli(f"job view -N {name} -o json")["phase"] == phase)

    cli("queue create -n lab -w 3")
    assert (
        cli("job run -N train -r 2 -m 2 -i trainer -q lab -R nvidia.com/gpu=1")
        == "run job train successfully\n"
    )
    cli("job run -f -", input=yaml.safe_dump(mpijob()))
    reach("train", "Running")
    header, pi, train = map(str.split, cli("job list -o vcctl").splitlines())
    assert header[:6] == ["Name", "Creation", "Phase", "JobType", "Replicas", "Min"]
    assert (train[2:8], pi[3:6]) == (["Running", "Batch", "2", "2", "0", "2"], ["MPI", "3", "3"])
    for flags, names in (("-q lab", ["train"]), ("--selector p -A", ["pi"]), ("-n other", [])):
        assert [job["name"] for job in cli(f"job list {flags} -o json")] == names
    assert "trainer" in cli("job view train")
    cluster.wait_until(lambda: cli("job view pi -o json")["events"])
    cluster.wait_until(lambda: cli("queue get lab -o json")["running"] == 1)

    for name, stopped, again in (("train", "Aborted", "Running"), ("pi", "Suspended", "Pending")):
        assert cli(f"job suspend -N {name}") == ""
        reach(name, stopped)
        cli(f"job resume {name}")
        reach(name, again)

    assert cli("queue operate -n lab -a close -o json")["state"] == "Closing"
    assert cli("queue operate -n lab -a open -o json")["state"] == "Open"
    assert cli("queue operate -n lab -a update -w 7 -o json")["weight"] == 7
    assert cli("queue operate default -a update -w 2 -o json")["weight"] == 2
    assert cli("job delete -N train") == "delete job train successfully\n"
    cli("queue delete -n lab")
    assert not cluster.get("jobs.batch.volcano.sh", "train")
    assert [row["name"] for row in cli("queue list -o json")] == ["default", "root"]


def test_mistakes_get_one_clear_line(cluster, cli, monkeypatch):
    monkeypatch.setattr(remote, "_COMMAND_SECONDS", 0)
    cli("queue create shut -S Closed")
    cluster.create(vcjob(name="twin"), mpijob("twin"), queue("child", parent="shut"))
    for name, status in (
        ("spent", {"state": {"phase": "Aborted"}, "retryCount": 2}),
        ("wrong", {"state": {"reason": "ValidationError", "message": "no such queue"}}),
    ):
        cluster.create(vcjob(name=name))
        cluster.patch("jobs.batch.volcano.sh", name, {"status": status}, subresource="status")
    for line, status, complaint in (
        ("job resume spent", 1, "resuming would fail job spent"),
        ("job suspend wrong", 1, "until corrected: no such queue"),
        ("job view nothing", 1, "there is no job nothing"),
        ("job delete twin", 2, "say vcjob/twin or mpijob/twin"),
        ("job delete vcjob/", 2, "is not a name"),
        ("queue delete ../pods", 2, "is not a name"),
        ("job suspend vcjob/twin", 1, "--controllers job"),
        ("job run twin", 1, "already exists"),
        ("job run a -m 3", 2, "spec.minAvailable"),
        ("job run a -R cpu", 2, "--requests"),
        ("job run a -R cpu=2", 2, "is above --limits, which has 1000m"),
        ("job run -f x.yaml -i other", 2, "no effect"),
        ("job list -s nonsense", 2, "--master"),
        ("queue operate child -a open", 1, "its parent shut is closed"),
        ("queue operate child -a update", 2, "go together"),
        ("queue delete shut", 2, "has child queues"),
    ):
        assert complaint in cli(line, status), line
    both = yaml.safe_dump_all([vcjob(name="good"), vcjob(name="bad", minAvailable=9)])
    assert "Job default/bad: spec.minAvailable" in cli("job run -f -", 2, both)
    both = yaml.safe_dump_all([vcjob(name="good"), vcjob(name="twin")])
    assert "already exists" in cli("job run -f -", 1, both)
    assert not cluster.get("jobs.batch.volcano.sh", "good")
    cli("job delete mpijob/twin")
    assert cli(f"job view twin -s {cluster.plane.api.url} -o json")["jobType"] == "Batch"


def test_lists_are_paged_and_users_text_stays_text(cluster, cli, monkeypatch):
    monkeypatch.setattr(remote, "_PAGE", 2)
    cluster.create([group(f"g{i}", 1) for i in range(5)], vcjob(schedulerName="a\x1b[2J"))
    assert cli("queue get default -o json")["pending"] == 5
    assert "a\\x1b[2J" in cli("job view train")


def test_the_shell_completes_names(cluster):
    cluster.create(vcjob(), mpijob("tune"), mpijob("pi"))
    words = f"gangline job view -k {cluster.kubeconfig} t"
    env = {"_GANGLINE_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "5"}
    result = CliRunner().invoke(app, env=env, prog_name="gangline")
    assert result.stdout.split() == ["train", "tune"]


def test_the_kubectl_plugin_runs_commands_and_leaves_completion_to_kubectl(cluster, monkeypatch):
    def status(*arguments):
        monkeypatch.setattr("sys.argv", ["kubectl-gangline", *arguments])
        with pytest.raises(SystemExit) as ended:
            kubectl_plugin()
        return ended.value.code

    assert status("queue", "create", "lab", "-k", str(cluster.kubeconfig)) == 0
    assert cluster.get("queues", "lab")
    assert status("--show-completion", "bash") == 2
