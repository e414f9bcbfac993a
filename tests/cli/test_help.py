import re
import subprocess
import sys
from importlib import metadata

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from gangline.cli import app


def walk(command, *path):
    yield pytest.param(path, command, id=" ".join(("gangline", *path)))
    for name, below in getattr(command, "commands", {}).items():
        yield from walk(below, *path, name)


@pytest.mark.parametrize(("path", "command"), list(walk(ROOT := get_command(app))))
def test_help_spells_every_flag_out_and_shows_no_python(path, command, capsys):
    with pytest.raises(SystemExit) as ended:
        ROOT.main([*path, "--help"], "gangline", terminal_width=80)
    text = capsys.readouterr().out
    assert ended.value.code == 0
    assert command.help
    words = set(re.findall(r"-[-\w]+", text))
    for each in command.params:
        flags = {flag for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")}
        assert flags <= words or each.hidden
    assert not re.findall(r"<[\w |\[\]]+>|\b(?:str|int|float|bool|None|list\[)\b|…", text)
    assert not re.findall(r"(?m)^  \w+  .*\.\.\.$", text), "a command's summary is cut off"


def test_version():
    printed = CliRunner().invoke(app, ["--version"]).stdout
    assert printed == f"gangline {metadata.version('gangline')}\n"


def test_the_scheduler_and_its_dashboard_start_without_the_historys_library():
    code = (
        "import sys, types, gangline.server.run as run; "
        "run.Api(types.SimpleNamespace(core=None), None, None, 'history.db'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gangline.server.dashboard.api" in modules
    assert "sqlalchemy" not in modules


def test_a_command_imports_no_other():
    code = (
        "import atexit, sys; from gangline.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main()"
    )
    done = subprocess.run([sys.executable, "-c", code, "job", "-h"], capture_output=True, text=True)
    modules = set(done.stdout.split())
    assert "gangline.cli.job" in modules
    assert not modules & {"gangline.cli.simulate", "gangline.engine", "numpy", "sqlalchemy"}
