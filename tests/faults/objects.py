"""Reads plain API objects. The model and the checker use this, and nothing of the product's."""

import re
from datetime import UTC, datetime
from functools import cache

_UNITS = {"": 1000, "m": 1, "k": 10**6, "Ki": 1000 << 10, "Mi": 1000 << 20, "Gi": 1000 << 30}


@cache
def amount(quantity):
    """In thousandths. What is not a quantity counts as nothing."""
    parts = re.fullmatch(r"(\d+)(m|k|[KMG]i)?", str(quantity))
    return int(parts[1]) * _UNITS[parts[2] or ""] if parts else 0


@cache
def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def dig(value, *path, default=None):
    for name in path:
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value


def key_of(item):
    meta = item["metadata"]
    return f"{meta['namespace']}/{meta['name']}" if "namespace" in meta else meta["name"]


def name_of(item):
    return item["metadata"]["name"]


def uid_of(item):
    return item["metadata"]["uid"]


def version_of(item):
    return int(item["metadata"]["resourceVersion"])


def labels_of(item):
    return item["metadata"].get("labels", {})


def annotations_of(item):
    return item["metadata"].get("annotations", {})


def owner_of(item):
    return next(
        (o for o in item["metadata"].get("ownerReferences", ()) if o.get("controller")), None
    )


def condition_of(item, name):
    conditions = dig(item, "status", "conditions") or ()
    return next((condition for condition in conditions if condition["type"] == name), {})


def selects(selector, item):
    return selector["matchLabels"].items() <= labels_of(item).items()


def node_of(pod):
    return pod["spec"].get("nodeName", "")


def phase_of(pod):
    return pod["status"]["phase"]


def is_finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_terminating(item):
    return "deletionTimestamp" in item["metadata"]


def holds_room(pod):
    return bool(node_of(pod)) and not is_finished(pod)


def requests_of(pod):
    requests = {"pods": 1000}
    for container in pod["spec"]["containers"]:
        for name, quantity in dig(container, "resources", "requests", default={}).items():
            requests[name] = requests.get(name, 0) + amount(quantity)
    return requests
