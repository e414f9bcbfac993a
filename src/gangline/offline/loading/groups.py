"""The groups that the PodGroup controller would make for workloads that state a gang size."""

import msgspec

from gangline.controllers import cache, podgroup
from gangline.controllers.cache import ControllerCache, Settings, View
from gangline.controllers.writes import Create, Patch
from gangline.formats import keys, kinds
from gangline.formats.documents import Document
from gangline.formats.wire import Object
from gangline.model.api import Kind
from gangline.offline.loading.admission import Admission
from gangline.offline.loading.identity import Key, changed, merged
from gangline.offline.loading.jobs import no_keys

_OWNERS = {kind.name: kind for kind in podgroup.OWNER_KINDS}


def group_workloads(admission: Admission, now: float) -> None:
    """Other workloads' pods would be gangs of one, as they are with no group at all."""
    objects = admission.objects
    sized = {
        key: document
        for key, document in objects.items()
        if (key[0] is kinds.DEPLOYMENT or key[0] in podgroup.OWNER_KINDS)
        and keys.GROUP_SIZE in document.read(Object).metadata.annotations
    }
    if not sized:
        return
    for key in [key for key in objects if key[0] is kinds.POD]:
        meta = objects[key].read(Object).metadata
        if meta.controller and (kind := _OWNERS.get(meta.controller.kind)):
            name = meta.controller.name
            # A Deployment passes its annotations on to its ReplicaSets.
            parent = name.removesuffix(f"-{meta.labels.get('pod-template-hash')}")
            owner = sized.get((kinds.DEPLOYMENT, key[1], parent)) if parent != name else None
            if owner := owner or sized.get((kind, key[1], name)):
                named = {"metadata": {"name": name}}
                _group(admission, key, kind, changed(owner, **merged(owner.body, named)), now)


def _group(admission: Admission, key: Key, kind: Kind, owner: Document, now: float) -> None:
    pod, seen = admission.objects[key], ControllerCache()
    settings = Settings(no_keys, (pod.body["spec"].get("schedulerName", ""),))
    with owner.blamed():
        meta, workload = cache.decode(kind, msgspec.json.encode(owner.body), settings)
    seen.set(kind, meta.key, workload)
    with pod.blamed():
        _, lone = cache.decode(kinds.POD, msgspec.json.encode(pod.body), settings)
        writes = podgroup.reconcile(lone, View(seen, settings), now).writes
    for write in writes:
        if isinstance(write, Patch):
            admission.objects[key] = changed(pod, **merged(pod.body, write.body))
        elif isinstance(write, Create) and (
            (write.kind, key[1], write.body["metadata"]["name"]) not in admission.objects
        ):
            admission.create(Document(owner.source, owner.place, write.body))
