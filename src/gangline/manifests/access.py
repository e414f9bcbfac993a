"""The rights that Gangline needs, and no others."""

from collections.abc import Iterable

from gangline.controllers.catalog import Controller
from gangline.formats import kinds
from gangline.formats.sources import sources
from gangline.formats.workloads.table import ROWS
from gangline.model.api import Json, Kind

# Of the service account, its roles and the Lease.
NAME = "gangline"
DEFAULT_NAMESPACE = "gangline-system"

RBAC = "rbac.authorization.k8s.io"

# Kind, subresource, verbs.
_CLUSTER_RULES: list[tuple[Kind, str, str]] = [
    (kinds.POD, "", "get list watch delete"),
    (kinds.POD, "binding", "create"),
    (kinds.POD, "eviction", "create"),
    (kinds.POD, "status", "patch"),
    (kinds.EVENT, "", "create"),
    (kinds.NODE, "", "list watch"),
    # For shared cards: the node's lock, and the label by which HAMi's monitor finds a pod.
    (kinds.NODE, "", "get patch"),
    (kinds.POD, "", "patch"),
    (kinds.NAMESPACE, "", "list watch"),
    (kinds.PRIORITY_CLASS, "", "list watch"),
    (kinds.BUDGET, "", "list watch"),
    (kinds.RESOURCE_QUOTA, "", "list watch"),
    (kinds.VOLUME, "", "get list watch patch"),
    (kinds.VOLUME_CLAIM, "", "get list watch patch"),
    (kinds.STORAGE_CLASS, "", "list watch"),
    (kinds.STORAGE_CAPACITY, "", "list watch"),
    (kinds.CSI_DRIVER, "", "list watch"),
    (kinds.CSI_NODE, "", "list watch"),
    (kinds.VOLUME_ATTACHMENT, "", "list watch"),
    # Its status is not a subresource.
    (kinds.VOLCANO_GROUP, "", "list watch patch"),
    (kinds.COSCHEDULING_GROUP, "", "list watch patch"),
    (kinds.COSCHEDULING_GROUP, "status", "patch"),
    (kinds.NATIVE_GROUP, "", "list watch patch"),
    (kinds.NATIVE_GROUP, "status", "patch"),
    (kinds.QUEUE, "", "list watch"),
    (kinds.QUEUE, "status", "patch"),
    (kinds.DEVICE_CLASS, "", "list watch"),
    (kinds.RESOURCE_SLICE, "", "list watch"),
    (kinds.TAINT_RULE, "", "list watch"),
    (kinds.RESOURCE_CLAIM, "", "get list watch create patch delete"),
    (kinds.RESOURCE_CLAIM, "status", "patch"),
    # Not a URL: from Kubernetes 1.36, the right to write a claim's allocation.
    (kinds.RESOURCE_CLAIM, "binding", "patch"),
    # Written only with the setting `provisioning`.
    (kinds.PROVISIONING_REQUEST, "", "list watch create delete"),
    (kinds.POD_TEMPLATE, "", "create delete"),
    (kinds.HYPERNODE, "", "list watch"),
    (kinds.HYPERNODE, "status", "patch"),
    (kinds.NUMA_TOPOLOGY, "", "list watch"),
    (kinds.NODE_WINDOW, "", "list watch"),
    (kinds.NODE_EXCLUSION, "", "get list watch create update delete"),
    (kinds.ROOM_HOLD, "", "get list watch create update delete"),
    (kinds.USAGE_RECORD, "", "get list watch create update delete"),
    (kinds.QUESTION, "", "list watch delete"),
    (kinds.QUESTION, "status", "patch"),
    (kinds.CLUSTER_QUESTION, "", "list watch delete"),
    (kinds.CLUSTER_QUESTION, "status", "patch"),
    # Pods' owners, from which gangs and queues follow.
    *((row.kind, "", "get list watch") for row in ROWS),
]


def rbac(namespace: str = DEFAULT_NAMESPACE) -> list[Json]:
    """The namespace, the service account and its roles, in the order to create them."""
    local = {"name": NAME, "namespace": namespace}
    lease_rules = [
        # A right to create cannot be limited to a name.
        rule(kinds.LEASE, "", "create"),
        rule(kinds.LEASE, "", "list watch patch") | {"resourceNames": [NAME]},
    ]
    rules = [rule(*row) for row in _CLUSTER_RULES]
    rules.append(
        rule(kinds.POLICY_BINDING, "", "get") | {"resourceNames": [kinds.BOUND_PODS_POLICY]}
    )
    return [
        *_home(local),
        *_grant("ClusterRole", {"name": NAME}, rules, local),
        *_grant("Role", local, lease_rules, local),
    ]


def shadow_rbac(namespace: str = DEFAULT_NAMESPACE) -> list[Json]:
    """An account of its own, which can only read what the scheduler reads."""
    account = {"name": f"{NAME}-shadow", "namespace": namespace}
    rules = [rule(source.kind, "", "list watch") for source in sources(())]
    return [*_home(account), *_grant("ClusterRole", {"name": account["name"]}, rules, account)]


def controller_rbac(
    controllers: Iterable[Controller], namespace: str = DEFAULT_NAMESPACE
) -> list[Json]:
    """A role apart, since the right to create pods is far more than a scheduler needs."""
    verbs: dict[tuple[Kind, str], set[str]] = {}
    for controller in controllers:
        reads = {(kind, ""): ("list", "watch") for kind in controller.watches}
        for resource, more in (*reads.items(), *controller.writes.items()):
            # A creation that conflicts is followed by a read of the namesake.
            verbs.setdefault(resource, set()).update(more, ["get"] * ("create" in more))
    rules = [rule(*resource, " ".join(sorted(each))) for resource, each in verbs.items()]
    account = {"name": NAME, "namespace": namespace}
    return _grant("ClusterRole", {"name": f"{NAME}-controllers"}, rules, account) if rules else []


def _home(account: Json) -> list[Json]:
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": account["namespace"]}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
    ]


def rule(kind: Kind, subresource: str, verbs: str) -> Json:
    resource = f"{kind.plural}/{subresource}" if subresource else kind.plural
    return {"apiGroups": [kind.group], "resources": [resource], "verbs": verbs.split()}


def _grant(role: str, metadata: Json, rules: list[Json], account: Json) -> list[Json]:
    return [
        {"apiVersion": f"{RBAC}/v1", "kind": role, "metadata": metadata, "rules": rules},
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": f"{role}Binding",
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": role, "name": metadata["name"]},
            "subjects": [{"kind": "ServiceAccount", **account}],
        },
    ]
