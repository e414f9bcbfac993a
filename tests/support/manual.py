"""The manual's pages, and the examples on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    """The fenced examples of a page, which is a path or a name under docs/."""
    text = (ROOT / "docs" / page).read_text()
    found = re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [body for language, body in found if language in languages]


def block(page, containing):
    """The page's first example that has this text."""
    return next(body for body in blocks(page, "sh", "console", "yaml") if containing in body)


def assert_shows(transcript, output):
    """A transcript is a command and its output, in which `...` stands for anything."""
    parts = " ".join(transcript.partition("\n")[2].split()).split("...")
    pattern = ".*".join(re.escape(part.strip()) for part in parts)
    assert re.search(pattern, " ".join(output.split())), output
