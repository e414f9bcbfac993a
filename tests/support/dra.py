"""DRA manifests with defaults, so that a test states only what matters."""

import json

from gangline.formats.sources import sources
from gangline.formats.wire import decode

DRIVER = "gpu.example.com"
API = "resource.k8s.io/v1"


def _object(kind, name, spec, namespace=None):
    meta = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": API, "kind": kind, "metadata": meta, "spec": spec}


def _cel(expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def _values(amounts):
    return {
        name: amount if isinstance(amount, dict) else {"value": str(amount)}
        for name, amount in amounts.items()
    }


def attribute(name, driver=DRIVER):
    return f"device.attributes['{driver}'].{name}"


def device_class(name="gpu", *selectors, **spec):
    selectors = selectors or [f"device.driver == '{DRIVER}'"]
    return _object("DeviceClass", name, {"selectors": _cel(selectors), **spec})


def device(name, attributes=None, *, capacity=None, uses=None, **fields):
    """`uses` maps counter sets to the counters that the device takes from each."""
    types = {bool: "bool", int: "int", str: "string"}
    typed = {
        key: value if isinstance(value, dict) else {types[type(value)]: value}
        for key, value in (attributes or {}).items()
    }
    counters = [{"counterSet": key, "counters": _values(v)} for key, v in (uses or {}).items()]
    parts = {"attributes": typed, "capacity": _values(capacity or {}), "consumesCounters": counters}
    return {"name": name} | {key: value for key, value in parts.items() if value} | fields


def device_slice(
    node,
    devices=8,
    *,
    name=None,
    pool=None,
    driver=DRIVER,
    generation=1,
    of=1,
    counters=None,
    **spec,
):
    """With no node, the other keywords say where the devices can be used."""
    if isinstance(devices, int):
        devices = [device(f"gpu-{i}", {"index": i}) for i in range(devices)]
    pool = {"name": pool or node, "generation": generation, "resourceSliceCount": of}
    spec |= {"driver": driver, "pool": pool, "devices": devices}
    if node:
        spec["nodeName"] = node
    if counters:
        spec["sharedCounters"] = [{"name": k, "counters": _values(v)} for k, v in counters.items()]
    return _object("ResourceSlice", name or f"{pool['name']}-{driver}", spec)


def ask(*selectors, count=1, of="gpu", capacity=None, **fields):
    """A count of None asks for all."""
    fields |= {"allocationMode": "All"} if count is None else {"count": count}
    if selectors:
        fields["selectors"] = _cel(selectors)
    if capacity:
        fields["capacity"] = {"requests": {key: str(value) for key, value in capacity.items()}}
    return {"deviceClassName": of, **fields}


def _spec(requests, fields):
    """Requests are named r0, r1... A list holds alternatives, named a0, a1..."""
    named = [
        {"name": f"r{i}", "firstAvailable": [{"name": f"a{j}", **a} for j, a in enumerate(each)]}
        if isinstance(each, list)
        else {"name": f"r{i}", "exactly": each}
        for i, each in enumerate(requests or [ask()])
    ]
    return {"devices": {"requests": named, **fields}}


def claim(name, *requests, namespace="default", **fields):
    return _object("ResourceClaim", name, _spec(requests, fields), namespace)


def template(name, *requests, namespace="default", **fields):
    return _object("ResourceClaimTemplate", name, {"spec": _spec(requests, fields)}, namespace)


def pin(node):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"nodeSelectorTerms": [term]}


def allocated(claim, node, *devices, pods=(), driver=DRIVER, **result):
    """The claim, holding devices of the node's pool. `pods` are pairs of name and UID."""
    results = [
        {"request": "r0", "driver": driver, "pool": node, "device": name, **result}
        for name in devices
    ]
    status = {"allocation": {"devices": {"results": results}, "nodeSelector": pin(node)}}
    if pods:
        status["reservedFor"] = [{"resource": "pods", "name": n, "uid": uid} for n, uid in pods]
    meta = claim["metadata"] | {"finalizers": ["resource.kubernetes.io/delete-protection"]}
    return claim | {"metadata": meta, "status": status}


def using(*claims, templates=()):
    """Keywords for a pod that uses these claims and templates."""
    infos = [{"resourceClaimName": name} for name in claims]
    infos += [{"resourceClaimTemplateName": name} for name in templates]
    return {"resourceClaims": [{"name": f"c{i}", **each} for i, each in enumerate(infos)]}


def read(manifest):
    """A DRA manifest as the scheduler reads it."""
    source = next(s for s in sources(()) if s.kind.name == manifest["kind"])
    return source.read(decode(json.dumps(manifest).encode(), source.wire))


def taint_rule(name, effect="NoSchedule", **selector):
    taint = {"key": "example.com/broken", "effect": effect}
    return _object("DeviceTaintRule", name, {"deviceSelector": selector, "taint": taint})


def in_version(version, manifest):
    """A v1 manifest in the layout of another version."""
    old = json.loads(json.dumps(manifest)) | {"apiVersion": f"resource.k8s.io/{version}"}
    devices = old["spec"].get("spec", old["spec"]).get("devices")
    if version in ("v1", "v1beta2") or not devices:
        return old
    if old["kind"] != "ResourceSlice":
        for request in devices["requests"]:
            request |= request.pop("exactly", {})
        return old
    for each in devices:
        each["basic"] = basic = {key: each.pop(key) for key in list(each) if key != "name"}
        if version == "v1alpha3":
            basic["capacity"] = {k: v["value"] for k, v in basic.get("capacity", {}).items()}
    return old
