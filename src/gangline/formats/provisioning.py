"""ProvisioningRequests, and the PodTemplates that they name."""

import math
from collections.abc import Mapping
from typing import Any

from gangline.formats import keys, kinds, wire
from gangline.formats.pod_wire import Condition
from gangline.formats.wire import Named, Object, Wire
from gangline.model.api import Json
from gangline.model.pods import Pod
from gangline.model.provisioning import Provisioning, ProvisioningRequest
from gangline.model.quantity import PODS, spell

_ENDINGS = ("Failed", "CapacityRevoked", "BookingExpired")
# A template has only what bears on placement. Commands and variables may hold secrets.
_POD_FIELDS = (
    "nodeSelector",
    "affinity",
    "tolerations",
    "topologySpreadConstraints",
    "resources",
    "overhead",
    "runtimeClassName",
    "priorityClassName",
    "resourceClaims",
    "hostNetwork",
)
_CONTAINER_FIELDS = ("name", "image", "resources", "ports", "restartPolicy")
_VOLUME_SOURCES = ("persistentVolumeClaim", "ephemeral")


class _PodSet(Wire):
    pod_template_ref: Named = Named()


class _Spec(Wire):
    pod_sets: tuple[_PodSet, ...] = ()


class _Status(Wire):
    conditions: tuple[Condition, ...] = ()


class RequestObject(Object):
    spec: _Spec = _Spec()
    status: _Status = _Status()


def read(source: RequestObject) -> ProvisioningRequest:
    meta, annotations = source.metadata, source.metadata.annotations
    created, attempt = wire.seconds(meta.creation_timestamp), annotations.get(keys.ATTEMPT, "")
    since = {
        condition.type: max(wire.seconds(condition.last_transition_time), created)
        for condition in source.status.conditions
        if condition.status == "True"
    }
    ending = next(filter(since.__contains__, _ENDINGS), "")
    return ProvisioningRequest(
        key=meta.key,
        uid=meta.uid,
        created=created,
        job=annotations.get(keys.REQUESTED_FOR, ""),
        digest=annotations.get(keys.REQUEST_DIGEST, ""),
        attempt=int(attempt) if attempt.isdecimal() and len(attempt) < 10 else 0,
        templates=tuple([each.pod_template_ref.name for each in source.spec.pod_sets]),
        terminating=meta.deletion_timestamp is not None,
        accepted=bool(source.status.conditions),
        provisioned=since.get("Provisioned", math.inf),
        ended=since.get(ending, math.inf),
        ending=ending,
    )


def request(metadata: Json, settings: Provisioning, counts: Mapping[str, int]) -> Json:
    """`counts` gives the number of pods for each template's name."""
    spec = {
        "provisioningClassName": settings.class_name,
        "parameters": settings.parameters,
        "podSets": [{"count": n, "podTemplateRef": {"name": name}} for name, n in counts.items()],
    }
    return kinds.PROVISIONING_REQUEST.typed(metadata=metadata, spec=spec)


def template(metadata: Json, pod: Json) -> Json:
    given = pod["spec"]
    spec = _only(given, _POD_FIELDS)
    for name in ("containers", "initContainers"):
        spec[name] = [_only(each, _CONTAINER_FIELDS) for each in given.get(name, ())]
    spec["volumes"] = [each for each in given.get("volumes", ()) if _only(each, _VOLUME_SOURCES)]
    inner = {"metadata": _only(pod["metadata"], ("labels",)), "spec": spec}
    return kinds.POD_TEMPLATE.typed(metadata=metadata, template=inner)


def pod_to_come(pod: Pod) -> Json:
    """This describes a pod that its workload has yet to create, from its shape."""
    shape = pod.shape
    amounts = {name: spell(name, n) for name, n in shape.requests.items() if name != PODS}
    resources = {"requests": amounts, "limits": amounts}
    spec: Json = {
        "containers": [{"name": "main", "image": "never-pulled", "resources": resources}],
        "nodeSelector": {each.key: each.values[0] for each in shape.node_selector},
        "tolerations": shape.tolerations,
    }
    if shape.node_affinity is not None:
        terms = [
            {"matchExpressions": t.labels, "matchFields": t.names} for t in shape.node_affinity
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec["affinity"] = {"nodeAffinity": required}
    return {"metadata": {"labels": pod.labels}, "spec": spec}


def consuming(uid: str, name: str | None, class_name: str | None) -> Json:
    """This patch keeps a pod from starting a scale-up of its own. With None it undoes that."""
    annotations = {keys.CONSUMES_REQUEST: name, keys.PROVISIONING_CLASS: class_name}
    return {"metadata": {"uid": uid, "annotations": annotations}}


def _only(source: Json, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: source[name] for name in names if name in source}
