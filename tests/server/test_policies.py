import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import marks, snapshot
from gangline.formats.sources import sources
from gangline.model.custom import Failure
from gangline.model.errors import InvalidError
from gangline.server import config, policies
from tests.support.build import flatten, gang, node, pod
from tests.support.policies import custom

ROOT = Path(__file__).parents[2]
PAGE = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs/policies.md").read_text(), re.S))
REGION, DATA = "example.com/region", "example.com/data-region"
CLUSTER = [
    node("a", labels={REGION: "eu"}),
    node("b", labels={REGION: "us"}),
    node("c", labels={REGION: "us", "example.com/power": "solar"}),
]


def install(folder, name, entries, **modules):
    """This writes what an installer would, outside the checkout."""
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [line for g, e in entries.items() for line in (f"[{g}]", *map("=".join, e.items()))]
    (info / "entry_points.txt").write_text("\n".join(lines))
    for module, text in modules.items():
        (folder / f"{module}.py").write_text(text)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The manual's example is installed, and its configuration is in the working directory."""
    project = tomllib.loads(PAGE["pyproject.toml"])["project"]
    folder = tmp_path / "site-packages"
    install(folder, project["name"], project["entry-points"], site_rules=PAGE["site_rules.py"])
    (tmp_path / "scheduler.yaml").write_text(PAGE["scheduler.yaml"])
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    yield folder
    sys.modules.pop("site_rules", None)
    sys.modules.pop("odd", None)


def write(name, *manifests):
    Path(name).write_text(yaml.safe_dump_all(json.loads(json.dumps(list(flatten(manifests))))))
    return name


def gangline(*words):
    result = CliRunner().invoke(app, [*words, "--scheduler-conf", "scheduler.yaml", "-o", "json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_example_plans_in_a_new_process(site):
    assert len(PAGE["site_rules.py"].splitlines()) <= 20
    pods = [pod(r, gpus=1, annotations={DATA: r}) for r in ("eu", "us", "mars")]
    command = ["plan", write("in.yaml", CLUSTER, pods), "--scheduler-conf", "scheduler.yaml"]
    path = os.pathsep.join((str(site), str(ROOT / "src")))
    output = subprocess.check_output(
        [sys.executable, "-m", "gangline", *command, "-o", "json"],
        env=os.environ | {"PYTHONPATH": path},
    )
    result = json.loads(output)
    assert {b["pod"]: b["node"] for b in result["bindings"]} == {
        "default/eu": "a",
        "default/us": "c",
    }
    assert "3 nodes refused by policy residency (outside mars)" in result["pending"][0]["message"]
    assert result["notes"] == []


def test_plan_orders_by_the_example_and_names_its_failure(site):
    jobs = {name: gang(name, 1, gpus=8) for name in "xyz"}
    for name, deadline in (("x", "tomorrow"), ("y", "20270102"), ("z", "20270101")):
        jobs[name][0]["metadata"]["annotations"] = {"example.com/deadline": deadline}
    result = gangline("plan", write("in.yaml", CLUSTER[:2], jobs.values()))
    assert [each["job"] for each in result["bindings"]] == ["default/z", "default/y"]
    assert re.match(r"policy residency: .* order failed, .* last; .*'tomorrow'", result["notes"][0])


@pytest.mark.parametrize("with_conf", [True, False])
def test_a_snapshot_keeps_a_policys_annotations_or_explain_says_that_it_lacks_them(site, with_conf):
    keys = config.load(Path("scheduler.yaml") if with_conf else None)[0].keys_read
    table = {source.kind.name: source for source in sources(()) if source.model in marks.MARKED}
    waiting = pod("p", gpus=1, annotations={DATA: "mars", "token": "secret"})
    items = [
        snapshot.item(table[each["kind"]], json.dumps(each).encode(), keys.annotations)
        for each in (*CLUSTER, waiting)
    ]
    Path("in.json").write_bytes(snapshot.write(items, 1e9))
    assert "secret" not in Path("in.json").read_text()
    result = gangline("explain", "p", "-f", "in.json")
    assert result["reason"] == ("RefusedByPolicy" if with_conf else None)
    assert any(DATA in note for note in result["notes"]) is not with_conf


def test_simulate_tries_the_example_on_a_table_of_jobs(site):
    rows = "".join(f"0,100,8,{DATA}=eu team=a\n" for _ in range(3))
    Path("jobs.csv").write_text(f"submit,run_time,gpus,annotations\n{rows}")
    report = gangline("simulate", "jobs.csv", "-f", write("in.yaml", CLUSTER))
    assert [each["makespanSeconds"] for each in report["results"]] == [100, 300]
    Path("jobs.csv").write_text("submit,run_time,gpus\n0,100,8\n")
    notes = gangline("simulate", "jobs.csv", "-f", "in.yaml")["notes"]
    assert "scheduler.yaml: no job has a label or an annotation that its policies read" in notes


@pytest.mark.parametrize(
    ("entry", "code", "said"),
    [
        ("{name: absent}", "", r"policies\[0\]: no policy named absent .*installed: .*residency"),
        ("{name: residency, arguments: {x: 1}}", "", "residency failed to load: TypeError.*'x'"),
        ("{name: residency, wieght: 2}", "", "wieght"),
        ("{name: residency, weight: -1}", "", "weight"),
        ("{name: residency}, {name: residency}", "", "names a policy twice"),
        ("{name: odd}", "import sys; sys.exit(3)", "odd failed to load: SystemExit: 3"),
        ("{name: odd}", "def (", "odd failed to load: SyntaxError"),
        ("{name: odd}", "class Odd: pass", "has no method filter, score or order"),
        ("{name: odd}", "class Odd: labels = ('a')", "`labels` of policy odd must be a list"),
    ],
)
def test_a_policy_that_cannot_be_used_makes_the_file_bad(site, entry, code, said):
    install(site, "odd", {policies.ENTRY_POINTS: {"odd": "odd:Odd"}}, odd=code)
    Path("scheduler.yaml").write_text(f"policies: [{entry}]")
    with pytest.raises(InvalidError, match=f"scheduler.yaml.*{said}"):
        config.load(Path("scheduler.yaml"))


@pytest.mark.parametrize("at_start", [True, False])
def test_a_reload_takes_only_policies_whose_keys_have_been_kept(site, at_start):
    path = Path("scheduler.yaml")
    if not at_start:
        path.write_text("actions: allocate")
    file = config.ConfigFile(path)
    path.write_text("policies: [{name: residency, weight: 7}]")
    assert [file.reload(), file.reload()] == [False, at_start]
    assert [each.weight for each in file.policy.custom] == [7] * at_start


@pytest.mark.parametrize(
    ("hook", "answer", "taken"),
    [
        ("filter", True, True),
        ("filter", False, False),
        ("filter", "too\nhot", "too\\nhot"),
        *(("filter", rubbish, None) for rubbish in (None, "", 1, [])),
        ("score", 100, 100.0),
        *(("score", rubbish, None) for rubbish in (None, "1", -1, 101, float("nan"), 10**400)),
        ("order", -5, -5.0),
        *(("order", rubbish, None) for rubbish in ((1, 2), float("-inf"))),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_only_valid_answers_reach_the_engine(hook, answer, taken):
    (got,) = custom(**{hook: lambda: answer}).code.ask(hook, [()])
    assert type(got) is Failure if taken is None else got == taken


def test_failures_are_all_counted_and_logged_once_and_prints_keep_off_stdout(capsys):
    logged = []
    code = custom(
        score=lambda: sys.exit(print("hello")), report=lambda _, **fields: logged.append(fields)
    ).code
    assert code.ask("score", [()] * 3) == [Failure("SystemExit")] * 3
    assert code.failures == {"score": 3}
    assert [(each["policy"], each["hook"]) for each in logged] == [("site", "score")]
    assert not capsys.readouterr().out


def spin():
    while True:
        try:
            sum(range(100))
        except Exception:
            continue


@pytest.mark.parametrize(
    "slow",
    [spin, lambda: time.sleep(600), lambda: time.sleep(0.01) or 0],
    ids=["loops", "sleeps", "dawdles"],
)
def test_a_slow_policy_is_interrupted_and_paused(slow, monkeypatch):
    monkeypatch.setattr(policies, "_MOST_SECONDS", 0.05)
    calls, handler = [], signal.getsignal(signal.SIGALRM)
    code = custom(order=lambda: calls.append(1) or slow()).code
    answers = [code.ask("order", [()])[0] for _ in range(50)]
    assert answers[-1] == Failure("it was too slow, and is paused")
    assert len(calls) < 25
    assert signal.getsignal(signal.SIGALRM) is handler
