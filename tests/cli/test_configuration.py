"""The configuration that a snapshot carries."""

import json

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import snapshot
from gangline.formats.carried import Configuration, Devices, without_secrets
from tests.support.build import flatten, nodes, pod
from tests.support.scene import START

PRIVATE = b"""
actions: allocate, backfill
tiers:
- plugins:
  - name: usage
  - name: extender
    arguments: {extender.urlPrefix: "http://u:hush@e.invalid", extender.predicateVerb: p}
metrics: {type: elasticsearch, address: "http://hush.invalid", elasticsearch: {password: hush}}
policies: [{name: no_such.Code, arguments: {token: hush}}]
"""


@pytest.fixture
def plan(tmp_path):
    def run(configuration, *flags):
        objects = nodes(1), pod("low", gpus=8, on="n0"), pod("high", gpus=8, priority=9)
        items = [json.dumps(each).encode() for each in flatten(objects)]
        (tmp_path / "s").write_bytes(snapshot.write(items, START, configuration))
        return CliRunner().invoke(app, ["plan", str(tmp_path / "s"), "-ojson", *map(str, flags)])

    return run


def test_it_is_used_without_its_secrets_and_loads_no_code(plan):
    carried = Configuration(without_secrets(PRIVATE, "file"))
    assert "hush" not in str(carried)
    result = json.loads(plan(carried).stdout)
    assert result["evictions"] == []
    assert any("policies in Python" in note for note in result["notes"])


def test_a_flag_prevails_and_an_older_snapshot_has_the_defaults(plan, tmp_path):
    (tmp_path / "conf").write_text("actions: allocate, backfill, preempt")
    carried = Configuration({"actions": "allocate, backfill"})
    for result in (plan(carried, "--scheduler-conf", tmp_path / "conf"), plan(None)):
        assert [each["pod"] for each in json.loads(result.stdout)["evictions"]] == ["default/low"]


def test_simulate_compares_it_with_the_others(tmp_path):
    items = [json.dumps(each).encode() for each in flatten(nodes(1))]
    carried = Configuration({"actions": "allocate, backfill"})
    (tmp_path / "s").write_bytes(snapshot.write(items, START, carried))
    words = ["simulate", "-f", str(tmp_path / "s"), "--jobs=2", "--policy=default", "-ojson"]
    report = json.loads(CliRunner().invoke(app, words).stdout)
    assert [each["policy"] for each in report["results"]] == ["default", "installed"]


@pytest.mark.parametrize(
    ("carried", "field"),
    [
        (Configuration({"holdTime": "soon"}), "holdTime"),
        (Configuration(devices=Devices({"nvidia": 3})), "nvidia"),
    ],
)
def test_a_bad_one_is_refused_by_name(plan, carried, field):
    result = plan(carried)
    assert result.exit_code == 2
    assert result.stderr.startswith("error: the scheduler's configuration")
    assert field in result.stderr
