"""What users with rights only in their namespace do to their own objects, at any moment.

As under the shipped admission policies, nobody changes the record on a bound pod. The other edits
and the pinning that those policies refuse are let through, since the scheduler must hold anyway.
"""

import json
from contextlib import suppress

from gangline.formats import kinds
from tests.faults import gangs
from tests.faults.api_server import RefusedError, kind_of
from tests.faults.features import Feature
from tests.faults.gangs import GROUP_NAME, QUEUE_NAME
from tests.faults.objects import annotations_of, key_of, labels_of, name_of, node_of
from tests.faults.patches import merge
from tests.support import build

_RECORD = "gangline.io/bound-as"
_MOVED = "example.com/moved"  # a label on a group whose queue has been changed


def _is_pinned(item):
    return name_of(item).startswith("pinned-")


def _own(sim, *of, where=lambda item: True):
    """One object of a job that the simulation has submitted, or None."""
    items = sim.world.all(sim.dice.choice(of))
    items = [i for i in items if labels_of(i).get("job", "").startswith("j")]
    items = [item for item in items if where(item) and not _is_pinned(item)]
    return sim.dice.choice(items) if items else None


def _any_queue(sim):
    known = (name for kind, name in sim.manifests if kind is kinds.QUEUE and name[0] == "q")
    return sim.dice.choice(("default", *known))


def _moving_to(name, group):
    annotated = {"metadata": {"annotations": {QUEUE_NAME: name}, "labels": {_MOVED: ""}}}
    return annotated | ({"spec": {"queue": name}} if kind_of(group) is kinds.VOLCANO_GROUP else {})


def _edit(sim, item, patch):
    sim.note(f"  {item['kind']} {key_of(item)}: {patch}")
    sim.world.patch(item, patch)


def edit_a_queue_annotation(sim):
    if pod := _own(sim, kinds.POD):
        _edit(sim, pod, {"metadata": {"annotations": {QUEUE_NAME: _any_queue(sim)}}})


def edit_a_bound_pods_group(sim):
    if pod := _own(sim, kinds.POD, where=node_of):
        was = annotations_of(pod).get(gangs.BOUND_WITH, annotations_of(pod).get(GROUP_NAME, ""))
        named = {GROUP_NAME: sim.dice.choice((None, "j0", "j1", "absent")), gangs.BOUND_WITH: was}
        _edit(sim, pod, {"metadata": {"annotations": named}})


def forge_a_record(sim):
    if pod := _own(sim, kinds.POD, where=gangs.is_waiting):
        terms = {"queue": _any_queue(sim), "group": "", "priority": 9, "evictable": False}
        _edit(sim, pod, {"metadata": {"annotations": {_RECORD: json.dumps(terms)}}})


def move_a_group(sim):
    if group := _own(sim, kinds.VOLCANO_GROUP, kinds.VOLCANO_GROUP, kinds.COSCHEDULING_GROUP):
        _edit(sim, group, _moving_to(_any_queue(sim), group))


def recreate_a_group_elsewhere(sim):
    if group := _own(sim, kinds.VOLCANO_GROUP, kinds.VOLCANO_GROUP, kinds.COSCHEDULING_GROUP):
        moved = merge(
            sim.manifests[kind_of(group), key_of(group)], _moving_to(_any_queue(sim), group)
        )
        sim.note(f"  {key_of(group)}")
        sim.world.delete(group)
        sim.world.after(sim.dice.choice((0, 2, 30, 200)), lambda: sim.create(moved))


def pin_a_pod(sim):
    """It skips the scheduler, as a member of a gang or alone."""
    peer, nodes = _own(sim, kinds.POD), sim.world.all(kinds.NODE)
    if not (peer and nodes):
        return
    kind, key = gangs.group_id(peer)
    group = sim.world.server.objects[kind].get(key)
    joins = kind is kinds.VOLCANO_GROUP and group and _MOVED not in labels_of(group)
    pinned = build.pod(
        f"pinned-{sim.world.server.version}",
        gpus=sim.dice.choice((1, 2)),
        on=name_of(sim.dice.choice(nodes)),
        group=key.partition("/")[2] if joins else None,
        queue=annotations_of(peer).get(QUEUE_NAME),
        labels={"job": labels_of(peer)["job"]},
    )
    with suppress(RefusedError):
        sim.world.create(pinned)


class Tenants(Feature):
    faults = (
        edit_a_queue_annotation,
        edit_a_bound_pods_group,
        forge_a_record,
        move_a_group,
        recreate_a_group_elsewhere,
        pin_a_pod,
    )

    def start(self, world):
        def unpin(kind, old, new):
            """A pinned pod has no record, so its queue would not survive a restart."""
            if kind is kinds.VOLCANO_GROUP and (new is None or _MOVED in labels_of(new)):
                pinned = filter(_is_pinned, world.all(kinds.POD))
                gone = [pod for pod in pinned if gangs.group_id(pod) == (kind, key_of(new or old))]
                world.after(0, lambda: world.delete(gone))

        world.server.observers.append(unpin)

    def dress(self, dice, draft):
        if dice.random() < 0.5:
            draft.add(group={"spec": {"priorityClassName": None}})
