"""The roles hold no right that the source does not use.

The tests on a real API server run under these roles, so they show that none is lacking. Many
requests are sent only after a conflict or a fault, so this reads the calls that make them.
"""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

import gangline
from gangline import manifests
from gangline.controllers.catalog import CONTROLLERS
from gangline.controllers.podgroup import OWNER_KINDS
from gangline.formats import kinds
from gangline.formats.group_apis import GROUP_APIS
from gangline.formats.sources import sources
from gangline.formats.workloads.table import ROWS
from gangline.model.api import Kind

SOURCE = Path(gangline.__file__).parent
KINDS = {name: kind for name, kind in vars(kinds).items() if isinstance(kind, Kind)}
SUBRESOURCES = ("status", "binding", "eviction")

# The verbs that a call sends. A creation that conflicts reads the object.
CALLS = {
    **{f"api.{name}": name for name in ("get", "patch", "delete")},
    "api.post": "create",
    "api.put": "update",
    "patch": "patch",
    "DELETE": "delete",
    "reread": "get",
    "questions.status_patch": "patch",
    "Reflector": "list watch",
    "Records": "get create update delete",
    "Create": "create get",
    "Ensure": "create get",
    "Confirm": "get",
    "Precaution": "get",
    "Patch": "patch",
    "set_status": "patch",
    "keep": "create get patch",
    "Delete": "delete",
    "remove": "delete",
}
# These modules take their kinds from a table.
TABLES = {
    "scheduler/status/writer.py": [api.kind for api in GROUP_APIS],
    "scheduler/owner_lookup.py": [row.kind for row in ROWS],
    "controllers/mpijob.py": [*(api.kind for api in GROUP_APIS), kinds.SERVICE, kinds.CONFIG_MAP],
    "controllers/job.py": [kinds.SERVICE, kinds.CONFIG_MAP, kinds.NETWORK_POLICY],
    "controllers/podgroup.py": OWNER_KINDS,
}
SCHEDULER = "scheduler/**/*.py", "server/**/*.py", "formats/**/*.py", "kube/lease.py"
MODULES = {"mpijob": "mpi*", "job": "job.py job_*", "cronjob": "cron_job.py"}


def named_in(node, aliases):
    """This returns the kinds and the subresources that some code names."""
    names = [getattr(each, "attr", None) or getattr(each, "id", None) for each in ast.walk(node)]
    texts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
    parts = {part for part in SUBRESOURCES if part in texts or f"/{part}" in texts}
    named = {KINDS[name] for name in names if name in KINDS}
    return named.union(*(aliases.get(name, ()) for name in names)), parts


def verbs_of(call, path):
    name = ast.unparse(call.func)
    method = name.rpartition(".")[2]
    if name == "Request" and isinstance(call.args[0], ast.Constant):
        name = call.args[0].value
    plain = path.parent.name == "controllers" or method == "reread"
    return CALLS.get(method if plain else name, "").split()


@cache
def sent_by(path):
    """A call whose kind is a variable counts for those that its function, or else module, names."""
    tree, sent, aliases = ast.parse(path.read_text()), set(), {}
    for each in tree.body:
        if isinstance(each, ast.Assign):
            aliases[ast.unparse(each.targets[0])] = named_in(each.value, aliases)[0]
    tabled = set(TABLES.get(str(path.relative_to(SOURCE)), ()))
    for function in (
        each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)
    ):
        for call in (each for each in ast.walk(function) if isinstance(each, ast.Call)):
            if not (verbs := verbs_of(call, path)):
                continue
            named, parts = named_in(call, aliases)
            parts |= {"status"} if "status" in ast.unparse(call.func) else set()
            if not named:
                near, near_parts = named_in(function, aliases)
                named = (tabled | near) or named_in(tree, aliases)[0]
                parts = parts or ({"", "status"} if path.name == "writer.py" else near_parts)
            sent |= {(k, part, verb) for k in named for part in parts or [""] for verb in verbs}
    return {(k.group, f"{k.plural}/{part}".rstrip("/"), verb) for k, part, verb in sent}


def rights(kinds, verbs, subresource=""):
    return {(k.group, k.plural + subresource, verb) for k in kinds for verb in verbs.split()}


def unused(objects, paths, implied):
    used, left = implied.union(*map(sent_by, paths)), defaultdict(set)
    for rule in (rule for each in objects for rule in each.get("rules", ())):
        [group], [resource] = rule["apiGroups"], rule["resources"]
        for verb in rule["verbs"]:
            if (group, resource, verb) not in used:
                left[resource].add(verb)
    return dict(left)


def unused_by_the_scheduler(objects):
    paths = [path for pattern in SCHEDULER for path in SOURCE.glob(pattern)]
    paths = [path for path in paths if path.parent.name not in ("webhook", "reconcile")]
    implied = rights([source.kind for source in sources(())], "list watch")
    # The API server asks for this one when a claim's allocation is written.
    return unused(objects, paths, implied | rights([kinds.RESOURCE_CLAIM], "patch", "/binding"))


def test_the_scheduler_uses_each_of_its_rights():
    assert unused_by_the_scheduler(manifests.rbac()) == {}
    assert (
        unused(manifests.shadow_rbac(), [], rights((s.kind for s in sources(())), "list watch"))
        == {}
    )


@pytest.mark.parametrize(
    ("resource", "verb"),
    [("nodes", "delete"), ("pods", "create"), ("secrets", "get"), ("nodes/status", "patch")],
)
def test_a_needless_right_would_be_found(resource, verb):
    role = {"rules": [{"apiGroups": [""], "resources": [resource], "verbs": [verb]}]}
    assert unused_by_the_scheduler([role]) == {resource: {verb}}


@pytest.mark.parametrize("name", CONTROLLERS)
def test_a_controller_uses_each_of_its_rights(name):
    controller, patterns = CONTROLLERS[name], MODULES.get(name, f"{name}.py").split()
    paths = [path for pattern in patterns for path in SOURCE.glob(f"controllers/{pattern}")]
    # An owner is read before its lost objects are made again. Where the API server enforces it, an
    # owner reference that blocks deletion takes the right to update the owner's finalizers.
    owners = set(controller.reconcilers) - {kinds.COMMAND, kinds.NAMESPACE, kinds.JOB_TEMPLATE}
    implied = rights(owners, "get") | rights(owners, "update", "/finalizers")
    implied |= rights(controller.watches, "list watch")
    assert unused(manifests.controller_rbac([controller]), paths, implied) == {}
