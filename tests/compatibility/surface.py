"""What a release offers to scripts. The test and the recorder both look at it through these."""

import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support import cards
from tests.support.build import GPU, gang, node, pod, priority_class, queue
from tests.support.jobs import mpijob, task, template, vcjob

FOLDER = Path(__file__).parent / "first-release"

# These work on the files in that folder.
PLANS = [
    "plan snapshot.json new.json",
    "plan snapshot.json new.json --scheduler-conf scheduler.conf",
    "plan snapshot.json new.json --scheduler-conf configmap.yaml",
    "plan snapshot.json new.json --device-config-file device-config.yaml",
]
OFFLINE = [
    *PLANS,
    "explain wide -f snapshot.json",
    "explain capped -f snapshot.json",
    "explain low -f snapshot.json",
    "explain urgent -f snapshot.json new.json",
    "simulate --nodes 2 --jobs 6 --policy default",
]
LIVE = [
    "job list",
    "job view train",
    "job view pi",
    "job run another",
    "job delete another",
    "queue list",
    "queue get lab",
    "queue create more",
    "queue operate more -a update -w 2",
    "queue delete more",
]
ONE_RACK = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
NEW = [
    pod("urgent", gpus=8, priorityClassName="high", nodeSelector={"kubernetes.io/hostname": "n0"}),
    cards.pod("share", 1, None, 10, nodeSelector={"kubernetes.io/hostname": "shared"}),
    gang("close", 2, cpu=1, spec=ONE_RACK),
]


def populate(cluster):
    """Each part of the output should have something in it."""
    cluster.create(
        [node(f"n{i}", labels={"rack": "a"}) for i in range(2)],
        cards.node("shared"),
        priority_class("high", 100),
        queue("lab", capability={GPU: 2}),
        gang("low", 2, gpus=8, nodeSelector={"rack": "a"}),
        cards.pod("small", 1, 1024, 10, nodeSelector={"kubernetes.io/hostname": "shared"}),
    )
    cluster.wait_bound(3)
    waiting = gang("wide", 2, gpus=8), gang("capped", 1, gpus=4, spec={"queue": "lab"})
    light = {"template": template(cpu=1, spec={"restartPolicy": "Never"})}
    cluster.create(waiting, vcjob(task(**light)), mpijob(worker=light))
    cluster.wait_bound(5)  # the MPIJob waits, as no controller makes its launcher's pod


def flags(command, path="gangline"):
    found = {path: sorted(o for p in command.params for o in (*p.opts, *p.secondary_opts))}
    found[path] = [flag for flag in found[path] if flag.startswith("-")]
    for name, below in getattr(command, "commands", {}).items():
        found |= flags(below, f"{path} {name}")
    return found


def fields(value, path=""):
    """Each field of some JSON, with its type unless it is null."""
    if isinstance(value, dict):
        parts = [fields(part, f"{path}.{key}") for key, part in value.items()]
    elif isinstance(value, list):
        parts = [fields(part, f"{path}[]") for part in value]
    else:
        kinds = {bool: "boolean", str: "string", int: "number", float: "number"}
        parts = [{f"{path}: {kinds[type(value)]}"}] if value is not None else []
    return {path}.union(*parts) - {""}


def briefly(found):
    """This leaves out the fields that the longer ones imply."""
    longer = {each[: cut.start()] for each in found for cut in re.finditer(r"[.:\[]", each)}
    return sorted(found - longer)


def decisions(plan):
    """Which nodes a pod gets may change from one release to the next."""
    return {
        "bound": sorted([each["pod"], each["devices"]] for each in plan["bindings"]),
        "evicted": sorted([each["pod"], each["for"]] for each in plan["evictions"]),
        "pending": sorted(each["pod"] for each in plan["pending"]),
    }


def metrics(text):
    """Each series, with the names of its labels and its family's type."""
    return {
        f"{sample.name}{{{','.join(sorted(sample.labels))}}} {family.type}"
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
