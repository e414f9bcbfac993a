"""The manual keeps up with the product. tests/cluster/test_manual.py runs what needs a cluster."""

import json
import re
import shlex

import pytest
import yaml
from msgspec.structs import asdict
from typer.main import get_command
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import config
from gangline.model.policy import Policy
from gangline.model.reasons import Reason
from gangline.sandbox.cluster import node
from tests.support.build import queue
from tests.support.manual import PAGES, ROOT, assert_shows, block, blocks

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def gangline(tmp_path, monkeypatch):
    """Runs a line of the manual, in an empty folder that has the examples."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run(line):
        program, *arguments = shlex.split(line.removeprefix("$ "))
        result = CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})
        assert (program, result.exit_code) == ("gangline", 0), result.output
        return result.stdout

    return run


@pytest.mark.parametrize(
    ("page", "bound", "evicted", "waiting"),
    [("try.md", 6, 0, 9), ("queues.md", 3, 2, 1), ("gpus.md", 4, 0, 1)],
)
def test_a_page_s_first_plan(gangline, page, bound, evicted, waiting):
    plan = json.loads(gangline(blocks(page, "sh")[0] + " -o json"))
    counts = [len(plan[key]) for key in ("bindings", "evictions", "pending")]
    assert counts == [bound, evicted, waiting]


def test_the_queue_that_is_shown_is_the_example_s():
    example = yaml.safe_load_all((ROOT / "examples/five-teams/cluster.yaml").read_text())
    assert yaml.safe_load(blocks("queues.md", "yaml")[0]) in list(example)


@pytest.mark.parametrize("kind", ["JobSet", "Job"])
def test_the_first_job_starts_as_one_gang(gangline, tmp_path, kind):
    cluster = [*map(node, range(4)), queue("research")]
    (tmp_path / "cluster.json").write_text("\n".join(map(json.dumps, cluster)))
    (tmp_path / "train.yaml").write_text(block("jobs.md", f"kind: {kind}\n"))
    plan = json.loads(gangline(block("jobs.md", "gangline plan").splitlines()[-1] + " -o json"))
    assert [binding["job"] for binding in plan["bindings"]] == ["default/train"] * 4


@pytest.mark.parametrize(
    ("page", "kind"),
    [("long-runs.md", "Queue"), ("jobs.md", "PodGroup"), ("nodes.md", "NodeWindow")],
)
def test_a_manifest_is_read_without_complaint(gangline, tmp_path, page, kind):
    (tmp_path / "it.yaml").write_text(block(page, f"kind: {kind}"))
    (tmp_path / "nodes.json").write_text("\n".join(json.dumps(node(i)) for i in range(8)))
    notes = json.loads(gangline("gangline plan nodes.json it.yaml -o json"))["notes"]
    assert [note for note in notes if not note.startswith("no pod in")] == []


def test_the_explanation_reads_as_shown(gangline):
    transcript = block("waiting.md", "-f examples/")
    assert_shows(transcript, gangline(transcript.partition("\n")[0]))


def test_the_replay_writes_its_report(gangline, tmp_path):
    gangline(blocks("simulate.md", "sh")[0])
    assert "no-preemption" in (tmp_path / "report.html").read_text()


def turned_off(text):
    """The defaults that a configuration switches off, and its warnings."""
    policy, warnings = config.read(text.encode(), "scheduler.yaml")
    given, defaults = asdict(policy), asdict(Policy())
    return [key for key in defaults if defaults[key] and not given[key]], warnings


@every_page
def test_no_configuration_turns_a_feature_off(page):
    for text in blocks(page, "yaml"):
        if next(yaml.safe_load_all(text)).keys() & config._KEYS:
            assert turned_off(text) == ([], []), text


def test_a_configuration_that_forgets_an_action_would_be_noticed():
    assert turned_off("actions: enqueue, allocate, backfill, reclaim, reserve")[0] == ["preempt"]


def test_every_reason_is_explained():
    table = (ROOT / "docs/waiting.md").read_text().partition("## Reasons")[2].partition("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert sorted(re.findall(r"\w+", cells)) == sorted(Reason)


def test_every_command_is_listed():
    listed = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/commands.md").read_text()))
    assert {name for name, each in get_command(app).commands.items() if not each.hidden} <= listed


@every_page
def test_the_commands_and_flags_that_a_page_shows_exist(page):
    text = "\n".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ )?gangline (.*)", text, re.MULTILINE)
    for line in lines + re.findall(r"`gangline ([a-z-][^`]*)`", page.read_text()):
        command, words = get_command(app), shlex.split(line.partition("|")[0], comments=True)
        while words and words[0][0] != "-" and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if re.match("-.", word)} <= known | {"--help"}, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_pages_that_the_code_names_exist():
    for folder in ("src", "deploy", "examples", "benchmarks", "tests"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".yaml", ".txt", ".tpl"):
                for name in re.findall(r"docs/[\w/-]+\.md", path.read_text()):
                    assert (ROOT / name).exists(), path
