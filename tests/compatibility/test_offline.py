"""The first release's flags, JSON fields, snapshots and configuration files still work."""

import json

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from gangline.cli import app
from tests.compatibility import surface
from tests.compatibility.surface import recorded


def test_every_command_keeps_its_flags():
    now = surface.flags(get_command(app))
    lost = {name: set(flags) - set(now[name]) for name, flags in recorded("flags").items()}
    assert {name: flags for name, flags in lost.items() if flags} == {}


@pytest.mark.parametrize("line", surface.OFFLINE)
def test_its_files_give_the_same_fields_and_decisions(line, monkeypatch):
    monkeypatch.chdir(surface.FOLDER)
    result = CliRunner().invoke(app, [*line.split(), "-o", "json"], catch_exceptions=False)
    assert (result.exit_code, result.stderr.strip()) == (0, "")
    printed = json.loads(result.stdout)
    assert set(recorded("fields")[line]) - surface.fields(printed) == set()
    if line in surface.PLANS:
        assert surface.decisions(printed) == recorded("decisions")[line]
        ignored = [note for note in printed["notes"] if line.split()[-1] in note]
        assert set(ignored) <= set(recorded("notes")[line])
