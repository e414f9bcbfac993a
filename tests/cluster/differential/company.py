"""Features for the rules between pods."""

from tests.cluster.differential.case import labels_of, name_of

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# True of every namespace. Without it kube-scheduler 1.34.3 takes a selector of only NotIn or
# DoesNotExist to match them all: https://github.com/kubernetes/kubernetes/pull/141563
_ANY_NAMESPACE = {"key": "kubernetes.io/metadata.name", "operator": "Exists"}


def _label(case):
    for node in case.nodes:
        values = {"host": name_of(node), "zone": case.pick(*"aab"), "rack": case.pick("a", "b", "")}
        labels_of(node).update({case.named(key): values[key] for key in case.some(values, 0.9)})
    for pod in case.pods:
        labels_of(pod).update({key: case.pick(*"xxy") for key in case.some(("app", "run"), 0.85)})
    for namespace in case.namespaces:
        labels_of(namespace).update(dict.fromkeys(case.some(["team"], 0.8), case.pick(*"xy")))


def _selector(case, key):
    operator = case.pick("In", "NotIn", "Exists", "DoesNotExist")
    values = case.pick(["x"], ["y"], ["x", "y"]) if operator.endswith("In") else []
    expression = {"key": key, "operator": operator, "values": values}
    equal = {"matchLabels": {key: case.pick(*"xxy")}}
    return case.pick({}, equal, equal, equal, *[{"matchExpressions": [expression]}] * 3)


def _pods(case, *label_keys):
    if case.chance(0.05):
        return {}
    keys = {case.pick(*label_keys): ["run"]} if case.chance(0.3) else {}
    return {"labelSelector": _selector(case, "app")} | keys


def _term(case):
    term = _pods(case, "matchLabelKeys", "mismatchLabelKeys")
    if case.chance(0.25):
        term["namespaces"] = case.some(map(name_of, case.namespaces), 0.6)
    if case.chance(0.3):
        selector = term["namespaceSelector"] = _selector(case, "team")
        if "matchExpressions" in selector:
            selector["matchExpressions"].append(_ANY_NAMESPACE)
    return term | {"topologyKey": case.named(case.pick("host", "zone", "rack"))}


def _terms(case, side, pods):
    for pod in pods:
        pod["spec"].setdefault("affinity", {})[side] = {
            _REQUIRED: [_term(case) for _ in range(case.pick(1, 1, 2))],
            _PREFERRED: case.some([{"weight": 9, "podAffinityTerm": _term(case)}], 0.3),
        }


def pod_affinity(case):
    _label(case)
    _terms(case, "podAffinity", case.probes + case.some(case.residents, 0.2))


def anti_affinity(case):
    _label(case)
    _terms(case, "podAntiAffinity", case.some(case.probes, 0.7) + case.some(case.residents, 0.3))


def spread(case):
    def constraint(key):
        hard = case.chance(0.85)
        policies = case.some(("nodeAffinityPolicy", "nodeTaintsPolicy"), 0.7)
        return {
            "topologyKey": case.named(key),
            "maxSkew": case.pick(1, 1, 1, 2),
            "whenUnsatisfiable": "DoNotSchedule" if hard else "ScheduleAnyway",
            **({"minDomains": case.pick(2, 3, 4)} if hard and case.chance(0.3) else {}),
            **{policy: case.pick("Honor", "Ignore") for policy in policies},
            **_pods(case, "matchLabelKeys"),
        }

    _label(case)
    # The policies matter only where the pod is kept off the emptiest domain.
    emptiest = min(case.nodes, key=lambda n: str(case.residents).count(f"'{name_of(n)}'"))
    emptiest["spec"].setdefault("taints", []).extend(
        case.some([{"key": "kept", "effect": case.pick("NoSchedule", "PreferNoSchedule")}])
    )
    for node in case.nodes:
        labels_of(node)["pool"] = "spare" if node is emptiest else "main"
    for probe in case.probes:
        keys = case.random.sample(("host", "zone", "rack"), case.pick(1, 1, 2))
        probe["spec"]["topologySpreadConstraints"] = list(map(constraint, keys))
        if case.chance(0.3):
            probe["spec"].setdefault("nodeSelector", {})["pool"] = "main"
