"""Writes the chart's copies of the CRDs, RBAC rules and policies: `python deploy/generate.py`."""

import json
from pathlib import Path

import yaml

from gangline import manifests
from gangline.controllers.catalog import CONTROLLERS

FOLDER = Path(__file__).parent / "chart" / "files"


def _lines(items: list[dict]) -> str:
    """A YAML list with one item a line."""
    flat = {"default_flow_style": True, "sort_keys": False, "width": 2**20}
    return "".join(f"- {yaml.safe_dump(json.loads(json.dumps(item)), **flat)}" for item in items)


def files() -> dict[str, str]:
    roles = {role["kind"]: role.get("rules") for role in manifests.rbac()}
    rules = {"scheduler": roles["ClusterRole"], "lease": roles["Role"]}
    for name, controller in CONTROLLERS.items():
        rules[name] = manifests.controller_rbac([controller])[0]["rules"]
    texts = {
        "crds.yaml": f"crds:\n{_lines(manifests.crds())}",
        "user-roles.yaml": f"roles:\n{_lines(manifests.user_roles())}",
        "rules.yaml": "".join(f"{name}:\n{_lines(each)}" for name, each in rules.items()),
        "policies.yaml": "".join(
            f"---\n{json.dumps(each)}\n" for each in manifests.policies(["SCHEDULER_NAMES"])
        ),
    }
    return {name: f"# Written by deploy/generate.py.\n{text}" for name, text in texts.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
