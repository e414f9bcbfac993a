"""The ValidatingAdmissionPolicies that docs/tenancy.md relies on."""

import json
from collections.abc import Iterable

from gangline.formats import keys, kinds
from gangline.manifests.access import NAME
from gangline.model.api import Json, Kind

ONLY_LABEL = "gangline.io/queues-only"

_API = "admissionregistration.k8s.io/v1"
_CREATED = "request.operation == 'CREATE'"
# No role grants this but by a wildcard. The right to bind would not do: our controllers have it,
# and they create pods from tenants' templates.
_MAY_BYPASS = (
    "authorizer.group('gangline.io').resource('queues').namespace(request.namespace)"
    ".check('bypass').allowed()"
)
_MAY_BIND = (
    "authorizer.group('').resource('pods').subresource('binding').namespace(request.namespace)"
    ".check('create').allowed()"
)
_MAY_EDIT_NODES = "authorizer.group('').resource('nodes').check('patch').allowed()"
_PINNED = "object.spec.?nodeName.orValue('') != ''"
_FIXED = (
    keys.BOUND_AS,
    keys.BACKFILLED_UNTIL,
    keys.QUEUE_NAME,
    keys.GROUP_NAME,
    keys.COSCHEDULING_GROUP,
    keys.TASK_PRIORITY,
    keys.TOPOLOGY_MODE,
    keys.TOPOLOGY_TIER,
)
_DURATION = "^(0|([0-9]{1,9}([.][0-9]+)?(ms|s|m|h))+)$"

Rule = tuple[str, str]  # an expression that must hold, and the message if it does not


def policies(scheduler_names: Iterable[str] = (NAME,)) -> list[Json]:
    """This returns each policy, followed by its binding."""
    ours = f"object.spec.schedulerName in {json.dumps([*scheduler_names], separators=(',', ':'))}"
    groups = (kinds.VOLCANO_GROUP, kinds.COSCHEDULING_GROUP)
    only = (
        f"({ours} && !({_PINNED})) || {_MAY_BYPASS}",
        f"spec.schedulerName: must name Gangline in a namespace labelled {ONLY_LABEL}",
    )
    labelled = {"namespaceSelector": {"matchLabels": {ONLY_LABEL: "true"}}}
    pinned = (
        f"!({_PINNED}) || {_MAY_BYPASS}",
        "spec.nodeName: skips the scheduler and its queues; use a nodeSelector",
    )
    grouped = f"{_values(keys.GROUP_NAME)}.exists(v, v.hasValue())"
    bound = f"{ours} && oldObject.spec.?nodeName.orValue('') != ''"
    # Viewers create questions. One must not keep its namespace or an owner from being deleted.
    extras = "finalizers", "ownerReferences", "labels", "annotations"
    bare = [(f"!has(object.metadata.{e})", f"metadata.{e}: a question has none") for e in extras]
    asked = kinds.QUESTION, kinds.CLUSTER_QUESTION
    return [
        *_policy("gangline-questions", asked, ["CREATE"], "true", bare),
        *_policy(kinds.BOUND_PODS_POLICY, [kinds.POD], ["UPDATE"], bound, _bound_pod_rules()),
        *_policy("gangline-new-pods", [kinds.POD], ["CREATE"], f"{ours} || {grouped}", [pinned]),
        *_policy("gangline-groups", groups, ["CREATE", "UPDATE"], "true", _group_rules()),
        *_policy("gangline-queues-only", [kinds.POD], ["CREATE"], "true", [only], labelled),
    ]


def _values(key: str, of: str = "object") -> str:
    """Most keys are read from either the labels or the annotations."""
    return f"[{of}.metadata.?annotations[?'{key}'], {of}.metadata.?labels[?'{key}']]"


def _unchanged(key: str) -> str:
    return f"{_values(key)} == {_values(key, 'oldObject')}"


def _stays_evictable() -> str:
    key = keys.PREEMPTABLE
    return f"{_unchanged(key)} || {_values(key)}.all(v, v.orValue('true') == 'true')"


def _bound_pod_rules() -> list[Rule]:
    shares = (
        "[object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key, "
        "!key.matches('^hami[.]io/(.+-devices|kunlun)-allocated$') || "
        "object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))"
    )
    owners = (
        "object.metadata.?ownerReferences.orValue([]).all(owner, "
        "!(owner.kind in ['DaemonSet', 'Node', 'Pod']) || "
        "owner in oldObject.metadata.?ownerReferences.orValue([]))"
    )
    cooldown, run_time = keys.COOLDOWN, keys.RUN_TIME
    return [
        *((_unchanged(key), f"{key}: cannot be changed once the pod is bound") for key in _FIXED),
        (_stays_evictable(), f"{keys.PREEMPTABLE}: can only become true once the pod is bound"),
        (
            f"{_unchanged(cooldown)} || {_values(cooldown)}.all(v, !v.hasValue())",
            f"{cooldown}: can only be removed once the pod is bound",
        ),
        (
            f"{_unchanged(run_time)} || "
            f"{_values(run_time)}.all(v, v.orValue('0').matches('{_DURATION}'))",
            f"{run_time}: must be a duration, such as 2h30m",
        ),
        (owners, "metadata.ownerReferences: a bound pod cannot get a DaemonSet, Node or Pod"),
        (f"{shares} || {_MAY_EDIT_NODES}", "the cards of a bound pod cannot be changed"),
    ]


def _group_rules() -> list[Rule]:
    # An operator that replaces its whole group drops the annotation, and must not be refused.
    absent = f"{_values(keys.STARTED)}.all(v, !v.hasValue())"
    runs = "oldObject.?status.?phase.orValue('') in ['Running', 'Unknown']"
    return [
        (
            f"{absent} || (!({_CREATED}) && {_unchanged(keys.STARTED)}) || {_MAY_BIND}",
            f"{keys.STARTED}: only the scheduler writes this",
        ),
        (
            f"{_CREATED} || !({runs}) || {_stays_evictable()}",
            f"{keys.PREEMPTABLE}: can only become true once the group runs",
        ),
    ]


def _policy(
    name: str,
    matched: Iterable[Kind],
    operations: list[str],
    condition: str,
    rules: list[Rule],
    scope: Json | None = None,
) -> list[Json]:
    resources = [
        {
            "apiGroups": [kind.group],
            "apiVersions": ["*"],
            "resources": [kind.plural],
            "operations": operations,
        }
        for kind in matched
    ]
    spec = {
        "matchConstraints": {"resourceRules": resources},
        "matchConditions": [{"name": "applies", "expression": condition}],
        "validations": [
            {"expression": expression, "message": message, "reason": "Forbidden"}
            for expression, message in rules
        ],
    }
    binding: Json = {"policyName": name, "validationActions": ["Deny"]}
    binding |= {"matchResources": scope} if scope else {}
    head = {"apiVersion": _API, "metadata": {"name": name}}
    return [
        head | {"kind": "ValidatingAdmissionPolicy", "spec": spec},
        head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    ]
