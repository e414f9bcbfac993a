"""Features for the rules that look at one node."""

from tests.cluster.differential.case import labels_of, name_of
from tests.support import build

_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")


def _amounts(case):
    options = {"cpu": ("250m", "1", "1500m", "2"), "memory": ("512Mi", "1G", "2Gi")}
    return {name: case.pick(*options[name]) for name in case.some(options, 0.8)}


def resources(case):
    for node in case.nodes:
        room = {"cpu": case.pick("3", "4500m", "8"), "memory": case.pick("4G", "4Gi", "9Gi")}
        room |= {"pods": case.pick("2", "9", "9"), build.GPU: case.pick("0", "2", "4")}
        node["status"] = {"capacity": room, "allocatable": room}
    for pod in case.pods:
        spec = pod["spec"]
        spec["containers"] = [
            build.container(f"main-{i}", gpus=case.pick(0, 0, 0, 1), resources=_amounts(case))
            for i in range(case.pick(1, 1, 2))
        ]
        spec["initContainers"] = [
            build.container(f"init-{i}", resources=_amounts(case))
            | case.pick({}, {"restartPolicy": "Always"})
            for i in range(case.pick(0, 0, 1, 3))
        ]
        if not spec["initContainers"] and case.chance(0.15):
            spec["resources"] = {"requests": {"cpu": "4"}}
        elif case.chance(0.15):
            spec["runtimeClassName"] = case.named("heavy")
    runtime = {"handler": "heavy", "overhead": {"podFixed": {"cpu": "750m"}}}
    meta = {"name": case.named("heavy")}
    case.add({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": meta} | runtime)


def resize(case):
    for node in case.nodes:
        node["status"]["allocatable"]["cpu"] = node["status"]["capacity"]["cpu"] = "5"
    for pod in case.pods:
        pod["spec"].pop("resources", None)
        pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": case.pick(*"123")}}
    for pod in case.some(case.residents, 0.8):
        held = {
            "name": pod["spec"]["containers"][0]["name"],
            "allocatedResources": {"cpu": case.pick(*"123")},
        } | case.pick({}, *[{"resources": {"requests": {"cpu": cpu}}} for cpu in "123"])
        reasons = case.pick((), ("Deferred",), ("Infeasible",))
        pod.setdefault("status", {}).update(
            containerStatuses=[held],
            conditions=[
                {"type": "PodResizePending", "status": "True", "reason": r} for r in reasons
            ],
        )


def lifecycle(case):
    for pod in case.some(case.residents):
        if case.chance(0.6):
            pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        elif "deletionTimestamp" not in pod["metadata"]:
            pod.setdefault("status", {})["phase"] = case.pick("Succeeded", "Failed")


def node_affinity(case):
    def requirement():
        operator = case.pick("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
        size = {"In": 2, "NotIn": 2, "Gt": 1, "Lt": 1}.get(operator, 0)
        values = case.random.sample(("1", "2", "10"), size)
        return {"key": case.pick("size", "age"), "operator": operator, "values": values}

    def term():
        names = [name_of(case.pick(*case.nodes))]
        field = {"key": "metadata.name", "operator": case.pick("In", "NotIn"), "values": names}
        return {
            "matchExpressions": [requirement() for _ in range(case.pick(0, 1, 1, 1, 2))],
            "matchFields": case.some([field], 0.2),
        }

    for node in case.nodes:
        for key in case.some(("size", "age"), 0.8):
            labels_of(node)[key] = case.pick("1", "2", "2", "10", "x")
    for probe in case.probes:
        if case.chance(0.2):
            probe["spec"]["nodeSelector"] = {"size": "2"}
        wishes = {}
        if case.chance(0.7):
            terms = {"nodeSelectorTerms": [term() for _ in range(case.pick(1, 2, 3))]}
            wishes["requiredDuringSchedulingIgnoredDuringExecution"] = terms
        if case.chance(0.3):
            liked = {"weight": 50, "preference": term()}
            wishes["preferredDuringSchedulingIgnoredDuringExecution"] = [liked]
        probe["spec"].setdefault("affinity", {})["nodeAffinity"] = wishes


def taints(case):
    def toleration():
        how = case.pick({"operator": "Exists"}, {"value": "x"}, {"operator": "Equal"})
        key = case.pick(
            "a", "b", "node.kubernetes.io/unschedulable", *[""] * ("Exists" in str(how))
        )
        return how | {"key": key, "effect": case.pick("", "", *_EFFECTS)}

    for node in case.nodes:
        node["spec"]["unschedulable"] = case.chance(0.15)
        node["spec"]["taints"] = [
            {"key": key, "value": case.pick("", "x"), "effect": case.pick(*_EFFECTS)}
            for key in case.some("ab", 0.35)
        ]
    for probe in case.probes:
        probe["spec"]["tolerations"] = [toleration() for _ in range(case.pick(0, 1, 2, 4))]


def ports(case):
    for pod in case.pods:
        spec = pod["spec"]
        holder = case.pick(*spec["containers"], *spec.get("initContainers", ()))
        number = case.pick(80, 80, 81)
        port = {"containerPort": number, "protocol": case.pick("TCP", "TCP", "UDP")}
        if case.chance(0.2):
            spec["hostNetwork"] = True
        else:
            port |= {"hostPort": number, "hostIP": case.pick("", "0.0.0.0", "10.0.0.1", "10.0.0.2")}
        holder["ports"] = [port]
