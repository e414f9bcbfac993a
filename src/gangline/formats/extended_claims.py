"""The claim that a scheduler makes for a pod whose extended resources come from DRA devices."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Raw
from msgspec.structs import replace

from gangline.formats.dra import FINALIZER
from gangline.formats.kinds import POD, RESOURCE_CLAIM
from gangline.formats.pod_wire import Container, PodObject
from gangline.formats.wire import decode, resources
from gangline.model import api
from gangline.model.api import Json, Request
from gangline.model.devices import Allocation, Ask, ClaimSpec

_ANNOTATION = "resource.kubernetes.io/extended-resource-claim"


class ExtendedClaim:
    """The claim deals a pod's devices, found under one request a resource, to its containers."""

    def __init__(self, key: str, pod: Raw | bytes, spec: ClaimSpec, found: Allocation) -> None:
        self._name = key.partition("/")[2]
        self._pod = decode(pod, PodObject)
        asks: list[Ask] = []
        self._mappings: list[Json] = []
        results, names = [], {}
        for whole in spec.asks:
            devices = (result for result in found.results if result.request == whole.name)
            parts = list(self._split(whole))
            results += [replace(r, request=a.name) for a in parts for r in islice(devices, a.count)]
            names[whole.name] = [part.name for part in parts]
            asks += parts
        config = tuple(
            replace(each, requests=tuple(part for name in each.requests for part in names[name]))
            for each in found.config
        )
        self.spec = ClaimSpec(tuple((ask,) for ask in asks))
        self.allocation = Allocation(tuple(results), found.nodes, config)

    def _split(self, whole: Ask) -> Iterator[Ask]:
        """An init container borrows from those that start after it, and adds what they lack."""
        spec, resource = self._pod.spec, whole.name
        containers = list(enumerate((*spec.init_containers, *spec.containers)))
        lasting: list[Ask] = []
        spare = whole.count or 0
        passing: list[tuple[Container, Ask, list[Ask]]] = []
        for i, container in reversed(containers):
            requests = resources(container.resources.requests, "resources.requests")
            if requests.get(resource):
                name = f"container-{i}-request-{sorted(requests).index(resource)}"
                ask = replace(whole, name=name, count=requests[resource])
                if i >= len(spec.init_containers) or container.is_sidecar:
                    lasting.insert(0, ask)
                    spare -= requests[resource]
                    self._map(container, resource, ask)
                else:
                    passing.append((container, ask, list(lasting)))
        extra = [replace(passing[-1][1], count=spare)] if spare > 0 and passing else []
        for container, ask, lenders in passing:
            missing = ask.count or 0
            for lender in (*lenders, *extra):
                if missing > 0:
                    self._map(container, resource, lender)
                    missing -= lender.count or 0
        yield from (*extra, *lasting)

    def _map(self, container: Container, resource: str, ask: Ask) -> None:
        mapping = {"containerName": container.name, "resourceName": resource}
        self._mappings.insert(0, mapping | {"requestName": ask.name})

    def create(self) -> Request:
        pod = self._pod.metadata
        owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
        metadata = {
            "name": self._name,
            "annotations": {_ANNOTATION: "true"},
            "finalizers": [FINALIZER],
            "ownerReferences": [owner | {"controller": True}],
        }
        requests = [
            {"name": ask.name, "exactly": {"deviceClassName": ask.device_class, "count": ask.count}}
            for ask in self.spec.asks
        ]
        body = {"metadata": metadata, "spec": {"devices": {"requests": requests}}}
        return api.post(RESOURCE_CLAIM.path(pod.namespace), body)

    def announce(self) -> Request:
        """Tell the kubelet which container gets which request's devices."""
        pod = self._pod.metadata
        status = {"resourceClaimName": self._name, "requestMappings": self._mappings}
        body = {"metadata": {"uid": pod.uid}, "status": {"extendedResourceClaimStatus": status}}
        return api.patch(POD.path(pod.namespace, pod.name, "status"), body)
