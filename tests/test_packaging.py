"""The project as users install it, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_works(source, tmp_path):
    pip, target = [sys.executable, "-m", "pip"], tmp_path / "site"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    call(*pip, "install", "--no-deps", "--target", target, package)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    where = call(sys.executable, "-c", "import gangline.server.run as m; print(m.__file__)", **away)
    assert where.startswith(str(target))
    gangline = target / "bin" / "gangline"
    plan = json.loads(call(gangline, "plan", ROOT / "examples/quickstart", "-o", "json", **away))
    assert (len(plan["bindings"]), len(plan["pending"])) == (6, 9)
    assert "kubectl gangline job" in call(target / "bin/kubectl-gangline", "job", "--help", **away)
    assert "podgroups.scheduling.volcano.sh" in call(gangline, "manifests", **away)
