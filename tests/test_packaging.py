"""The project as users install it, away from the checkout."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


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
    for folder in ("server/dashboard/static", "history"):  # these hold more than modules
        ours, theirs = (
            {p.name for p in (top / "gangline" / folder).iterdir()}
            for top in (ROOT / "src", target)
        )
        assert source == "git" or ours - {"__pycache__"} <= theirs
    gangline = target / "bin" / "gangline"
    plan = json.loads(call(gangline, "plan", ROOT / "examples/quickstart", "-o", "json", **away))
    assert (len(plan["bindings"]), len(plan["pending"])) == (6, 9)
    assert "kubectl gangline job" in call(target / "bin/kubectl-gangline", "job", "--help", **away)
    assert call(gangline, "--version", **away) == f"gangline {PROJECT['version']}\n"
    assert "podgroups.scheduling.volcano.sh" in call(gangline, "manifests", **away)


def needed(requirements, extras=("",)):
    for each in map(Requirement, requirements or ()):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            yield canonicalize_name(each.name)
            yield from needed(metadata.requires(each.name), ("", *each.extras))


def test_the_image_pins_every_library():
    assert "-c constraints.txt" in (ROOT / "Dockerfile").read_text()
    assert "!.ci/constraints.txt" in (ROOT / ".dockerignore").read_text().split()
    pins = [line.split("==") for line in (ROOT / ".ci/constraints.txt").read_text().split()]
    assert set(needed(PROJECT["dependencies"])) <= {canonicalize_name(name) for name, _ in pins}


def test_the_chart_has_the_version_of_the_package():
    chart = (ROOT / "deploy/chart/Chart.yaml").read_text().splitlines()
    assert f"appVersion: {PROJECT['version']}" in chart
