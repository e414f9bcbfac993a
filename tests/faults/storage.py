"""Local volumes that are bound when their first pod is placed, and their controller."""

from gangline.formats import kinds
from tests.faults.actors import Actor
from tests.faults.features import UNKNOWN, Feature
from tests.faults.objects import dig, holds_room, key_of, name_of, node_of, uid_of
from tests.support import storage


def _claim_of(pod, view):
    """Its key, and the claim if it exists."""
    for volume in pod["spec"].get("volumes", ()):
        if name := dig(volume, "persistentVolumeClaim", "claimName"):
            return f"default/{name}", view[kinds.VOLUME_CLAIM].get(f"default/{name}")
    return None, None


def _home(volume_name):
    return volume_name.partition("-")[0]


class VolumeController(Actor):
    def changed(self, kind, old, new):
        if kind in (kinds.VOLUME, kinds.VOLUME_CLAIM):
            self.soon(self.world.random.choice((0.01, 1, 5)), self._bind)

    def _bind(self):
        world = self.world
        for volume in world.all(kinds.VOLUME):
            wanted = volume["spec"].get("claimRef")
            claim = wanted and world.get(kinds.VOLUME_CLAIM, wanted["name"])
            if not claim or uid_of(claim) != wanted["uid"]:
                world.patch(volume, {"status": {"phase": "Released" if wanted else "Available"}})
            elif claim["spec"].get("volumeName", name_of(volume)) != name_of(volume):
                world.patch(volume, {"spec": {"claimRef": None}})
            else:
                bound = {"status": {"phase": "Bound"}}
                done = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
                world.patch(volume, bound)
                world.patch(
                    claim, bound | {"metadata": done, "spec": {"volumeName": name_of(volume)}}
                )


class Volumes(Feature):
    def start(self, world):
        VolumeController(world)

    def furnish(self, dice, nodes):
        names = [(f"{name_of(node)}-{i}", name_of(node)) for node in nodes for i in range(2)]
        volumes = [storage.volume(name, "local", on=node) for name, node in names]
        return [storage.storage_class("local"), *volumes]

    def dress(self, dice, draft):
        for index in range(draft.size if dice.random() < 0.4 else 0):
            draft.needs.append(storage.claim(f"{draft.name}-{index}", "local"))
            draft.add_to(index, {"spec": {"volumes": storage.mounting(f"{draft.name}-{index}")}})

    def forbids(self, pod, node, view):
        key, claim = _claim_of(pod, view)
        if key and not claim:
            return "its volume claim is missing"
        if volume := dig(claim, "spec", "volumeName"):
            near = volume in view[kinds.VOLUME] and _home(volume) == name_of(node)
            return None if near else "its volume is missing or elsewhere"
        return "its storage class is missing" if key and not view[kinds.STORAGE_CLASS] else None

    def options(self, pod, view):
        key, claim = _claim_of(pod, view)
        if not key or "volumeName" in claim["spec"]:
            return [{}]
        claims = [_claim_of(p, view)[1] for p in view[kinds.POD].values() if holds_room(p)]
        volumes = view[kinds.VOLUME]
        offered = any(dig(v, "spec", "claimRef", "uid") == uid_of(claim) for v in volumes.values())
        if offered or any(each and "volumeName" not in each["spec"] for each in claims):
            return UNKNOWN
        free = [name for name, v in volumes.items() if "claimRef" not in v["spec"]]
        return [{(self, name): 1} for name in free if _home(name) == node_of(pod)]

    def judge_write(self, kind, old, new, truth):
        if kind is kinds.VOLUME and (before := dig(old, "spec", "claimRef", "uid")):
            after = dig(new, "spec", "claimRef", "uid")
            undone = after is None and old["status"]["phase"] != "Bound"
            assert after == before or undone, f"volume {key_of(old)} was taken from its claim"

    def judge_bind(self, pod, view, truth):
        (_, seen), (_, claim) = _claim_of(pod, view), _claim_of(pod, truth)
        if claim and uid_of(claim) == uid_of(seen):
            volume = claim["spec"].get("volumeName", "")
            assert _home(volume) == node_of(pod), f"{key_of(pod)} was bound away from its volume"
