"""A model of the API server. tests/cluster/test_contract.py holds it to the real one.

Stored objects are never changed in place, so whoever keeps one keeps that version.
"""

import re
from collections import defaultdict
from urllib.parse import parse_qsl

import msgspec

from gangline.formats import kinds
from gangline.model.api import STRATEGIC_PATCH, Kind, Reply
from tests.faults import objects
from tests.faults.objects import dig, key_of, name_of, node_of, uid_of
from tests.faults.patches import merge

KINDS = [kind for kind in vars(kinds).values() if isinstance(kind, Kind)]
_BY_PLURAL = {(v, kind.plural): kind for kind in KINDS for v in kind.api_versions}
_BY_NAME = {(v, kind.name): kind for kind in KINDS for v in kind.api_versions}
_PATH = re.compile(
    r"/(?:api/(v1)|apis/([^/]+/[^/]+))(?:/namespaces/([^/]+)(?=/))?"
    r"/([^/?]+)(?:/([^/?]+))?(?:/([^/?]+))?(?:\?(.*))?"
)
_CUSTOM = ("volcano.sh", "x-k8s.io", "kubeflow.org")


class RefusedError(Exception):
    def __init__(self, status, message, retry_after=0.0, **details):
        super().__init__(f"{status}: {message}")
        body = {"kind": "Status", "message": message, "details": details, "code": status}
        self.reply = Reply(status, msgspec.json.encode(body), retry_after)


def kind_of(manifest):
    return _BY_NAME[manifest["apiVersion"], manifest["kind"]]


def parse(path):
    """The kind, key, subresource and query that a path names."""
    core, group, namespace, plural, name, subresource, query = _PATH.fullmatch(path).groups("")
    key = f"{namespace}/{name}" if namespace else name
    return _BY_PLURAL[core or group, plural], key, subresource, dict(parse_qsl(query))


class ApiServer:
    def __init__(self, clock):
        self.objects = defaultdict(dict)  # by kind and key
        self.version = 100
        self.observers = []  # each is called with the kind, the old object and the new one
        self.admission = []  # each is called with a request, and may raise RefusedError
        self._clock = clock

    def send(self, request):
        try:
            for admit in self.admission:
                admit(request)
            status, body = self._handle(request)
        except RefusedError as refusal:
            return refusal.reply
        return Reply(status, msgspec.json.encode(body))

    def _handle(self, request):
        kind, key, subresource, query = parse(request.path)
        body = msgspec.json.decode(request.body) if request.body else {}
        if request.method == "POST" and not subresource:
            meta = body["metadata"] | ({"namespace": key[:-1]} if key else {})
            body |= {"apiVersion": kind.api_version, "kind": kind.name, "metadata": meta}
            if kind not in (kinds.NODE, kinds.VOLCANO_GROUP):
                body.pop("status", None)
            return 201, self.create(body)
        if request.method == "GET" and (not key or key.endswith("/")):
            return 200, self._list(kind, key, query)
        old = self.objects[kind].get(key)
        if old is None or (subresource and kind is kinds.VOLCANO_GROUP):
            raise RefusedError(404, f'{kind} "{key}" not found')
        if request.method == "POST":
            if subresource == "binding":
                self._bind(old, body, "dryRun" in query)
            else:
                self._evict(old, body)
            return 201, {"kind": "Status", "status": "Success"}
        if request.method == "PATCH":
            return 200, self._patch(kind, old, body, subresource, request.content_type)
        if request.method == "PUT":
            _require(old, {"resourceVersion": body["metadata"]["resourceVersion"]})
            return 200, self._store(kind, old, old | {"spec": body["spec"]})
        if request.method == "DELETE":
            _require(old, body.get("preconditions", {}))
            return 200, self.delete(kind, key, body.get("gracePeriodSeconds"))
        assert request.method == "GET", request
        return 200, old

    def _list(self, kind, prefix, query):
        items = [item for key, item in sorted(self.objects[kind].items()) if key.startswith(prefix)]
        for term in filter(None, query.get("fieldSelector", "").split(",")):
            field, _, value = term.partition("=")
            items = [item for item in items if dig(item, *field.split("."), default="") == value]
        return {"metadata": {"resourceVersion": str(self.version)}, "items": items}

    # What the cluster's other actors call. They always see the present.

    def create(self, manifest):
        kind, meta = kind_of(manifest), dict(manifest["metadata"])
        meta.setdefault("name", f"{meta.get('generateName')}{self.version:x}")
        meta |= {"uid": f"uid-{self.version + 1}", "creationTimestamp": self._stamp()}
        new = manifest | {"metadata": meta}
        if key_of(new) in self.objects[kind]:
            raise RefusedError(409, f'{kind} "{meta["name"]}" already exists')
        if kind is kinds.POD:
            new = {"status": {"phase": "Pending"}} | new | {"spec": self._defaults(new["spec"])}
        return self._store(kind, None, new)

    def update(self, kind, key, patch, strategic=False):
        """Patch any part of an object, if it still exists."""
        old = self.objects[kind].get(key)
        return old and self._store(kind, old, merge(old, patch, strategic))

    def delete(self, kind, key, grace=None):
        old = self.objects[kind].get(key)
        if old is None:
            return None
        if grace is None and kind is kinds.POD and objects.holds_room(old):
            grace = old["spec"].get("terminationGracePeriodSeconds", 30)
        grace = min(grace or 0, old["metadata"].get("deletionGracePeriodSeconds", 2**31))
        since = old["metadata"].get("deletionTimestamp", self._stamp())
        marks = {"deletionTimestamp": since, "deletionGracePeriodSeconds": grace}
        return self.update(kind, key, {"metadata": marks})

    def _store(self, kind, old, new):
        if new == old:
            return old
        self.version += 1
        meta = new["metadata"] | {"resourceVersion": str(self.version)}
        new = new | {"metadata": meta}
        gone = meta.get("deletionGracePeriodSeconds") == 0 and not meta.get("finalizers")
        if gone:
            del self.objects[kind][key_of(new)]
        else:
            self.objects[kind][key_of(new)] = new
        if kind is not kinds.EVENT:
            for observe in self.observers:
                observe(kind, *((new, None) if gone else (old, new)))
        return new

    def _stamp(self):
        return objects.stamp(int(self._clock()))

    def _defaults(self, spec):
        named = self.objects[kinds.PRIORITY_CLASS].get(spec.get("priorityClassName"))
        if spec.get("priorityClassName") and not named and "priority" not in spec:
            raise RefusedError(403, f"no PriorityClass with name {spec['priorityClassName']}")
        containers = [
            merge({"resources": {"requests": dig(each, "resources", "limits", default={})}}, each)
            for each in spec["containers"]
        ]
        defaults = {"priority": named["value"] if named else 0}
        return defaults | spec | {"containers": containers}

    def _patch(self, kind, old, patch, subresource, content_type):
        strategic = content_type == STRATEGIC_PATCH
        custom = kind.group.endswith(_CUSTOM)
        if strategic and custom:
            raise RefusedError(415, "the body of the request was in an unknown format")
        meta = patch.get("metadata", {})
        _require(old, {"resourceVersion": meta.get("resourceVersion")})
        # The status of a custom resource is written whatever UID the patch names.
        if meta.get("uid", uid_of(old)) != uid_of(old) and not (custom and subresource):
            raise RefusedError(422, "metadata.uid: Invalid value: field is immutable")
        if subresource:
            patch = {"status": patch.get("status", {})}
        elif kind is not kinds.VOLCANO_GROUP:
            patch = {name: part for name, part in patch.items() if name != "status"}
        new = merge(old, patch, strategic)
        before, after = (dig(each, "status", "allocation") for each in (old, new))
        if before and after and before != after:
            raise RefusedError(422, "status.allocation: Invalid value: field is immutable")
        return self._store(kind, old, new)

    def _bind(self, pod, binding, dry_run):
        meta = binding["metadata"]
        _require(pod, meta)
        if objects.is_terminating(pod):
            raise RefusedError(409, f"pod {name_of(pod)} is being deleted")
        if node_of(pod):
            raise RefusedError(409, f"pod {name_of(pod)} is already assigned to {node_of(pod)}")
        if pod["spec"].get("schedulingGates"):
            raise RefusedError(409, f"pod {name_of(pod)} has non-empty .spec.schedulingGates")
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": self._stamp()}
        patch = {
            "metadata": {"annotations": meta["annotations"]} if meta.get("annotations") else {},
            "spec": {"nodeName": binding["target"]["name"]},
            "status": {"conditions": [scheduled | {"reason": None, "message": None}]},
        }
        if not dry_run:
            self.update(kinds.POD, key_of(pod), patch, strategic=True)

    def _evict(self, pod, eviction):
        options = eviction.get("deleteOptions", {})
        if objects.phase_of(pod) == "Running" and not objects.is_terminating(pod):
            self._spend_budget(pod, options.get("dryRun"))
        _require(pod, options.get("preconditions", {}))
        if not options.get("dryRun"):
            target = {"type": "DisruptionTarget", "status": "True"}
            status = {"conditions": [target | {"reason": "EvictionByEvictionAPI"}]}
            self.update(kinds.POD, key_of(pod), {"status": status}, strategic=True)
            self.delete(kinds.POD, key_of(pod))

    def _spend_budget(self, pod, dry_run):
        budgets = [
            budget
            for key, budget in self.objects[kinds.BUDGET].items()
            if key.startswith(f"{pod['metadata']['namespace']}/")
            and objects.selects(budget["spec"]["selector"], pod)
        ]
        if len(budgets) > 1:
            raise RefusedError(500, "This pod has more than one PodDisruptionBudget")
        for budget in budgets:
            allowed = dig(budget, "status", "disruptionsAllowed")
            if not allowed:
                text = "Cannot evict pod as it would violate the pod's disruption budget."
                causes = [{"reason": "DisruptionBudget"}]
                raise RefusedError(429, text, 10.0 if allowed is None else 0.0, causes=causes)
            if not dry_run:
                spent = {name_of(pod): self._stamp()}
                status = {"disruptionsAllowed": allowed - 1, "disruptedPods": spent}
                self.update(kinds.BUDGET, key_of(budget), {"status": status})


def _require(item, preconditions):
    for field, label in (("uid", "UID"), ("resourceVersion", "ResourceVersion")):
        if (wanted := preconditions.get(field)) and wanted != item["metadata"][field]:
            raise RefusedError(409, f"Precondition failed: {label} in precondition: {wanted}")
