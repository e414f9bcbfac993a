"""What users with rights only in their namespace do to their own objects, at any moment."""

from contextlib import suppress

from gangline.formats import kinds
from tests.faults import gangs
from tests.faults.api_server import RefusedError, kind_of
from tests.faults.features import Feature
from tests.faults.gangs import GROUP_NAME, QUEUE_NAME
from tests.faults.objects import annotations_of, key_of, labels_of, name_of, node_of
from tests.faults.patches import merge
from tests.support import build


def _own(sim, *of, where=lambda item: True):
    """One object of a job that the simulation has submitted, or None."""
    items = sim.world.all(sim.dice.choice(of))
    items = [i for i in items if labels_of(i).get("job", "").startswith("j") and where(i)]
    return sim.dice.choice(items) if items else None


def _any_queue(sim):
    return sim.dice.choice(("default", "qa", "qb", "qc"))


def _moving_to(name, group):
    annotated = {"metadata": {"annotations": {QUEUE_NAME: name}}}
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
    pinned = build.pod(
        f"pinned-{sim.world.server.version}",
        gpus=sim.dice.choice((1, 2)),
        on=name_of(sim.dice.choice(nodes)),
        group=key.partition("/")[2] if kind is kinds.VOLCANO_GROUP else None,
        queue=annotations_of(peer).get(QUEUE_NAME),
        labels={"job": labels_of(peer)["job"]},
    )
    with suppress(RefusedError):
        sim.world.create(pinned)


class Tenants(Feature):
    faults = (
        edit_a_queue_annotation,
        edit_a_bound_pods_group,
        move_a_group,
        recreate_a_group_elsewhere,
        pin_a_pod,
    )

    def dress(self, dice, draft):
        if dice.random() < 0.5:
            draft.add(group={"spec": {"priorityClassName": None}})
