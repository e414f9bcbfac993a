"""The manual keeps up with the product."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from gangline.cli import app
from gangline.model.reasons import Reason

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_every_reason_is_explained():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/reasons.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(Reason)


@pytest.mark.parametrize("name", ["run", "plan", "manifests"])
def test_every_flag_is_explained(name):
    page = (ROOT / "docs/commands.md").read_text()
    for option in get_command(app).commands[name].params:
        flags = [flag for flag in (*option.opts, *option.secondary_opts) if flag.startswith("-")]
        assert not flags or any(flag in page for flag in flags), flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []
