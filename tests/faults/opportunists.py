"""Jobs that run in reserved room, and are evicted for its holder."""

import json

from gangline.formats import keys, kinds
from tests.faults import objects
from tests.faults.actors import RUNS_FOR
from tests.faults.features import Feature
from tests.support.build import GPU, group, pod

_WILLING = {keys.OPPORTUNISTIC: "true"}
_NEVER_PASSED = {"volcano.sh/sla-waiting-time": "1s"}


def reserve_all_that_is_free(simulation):
    """A gang needs the free room and a short job's. Meanwhile an opportunist comes."""
    world, name = simulation.world, f"r{len(simulation.manifests)}"
    free = {
        objects.name_of(node): objects.amount(objects.dig(node, "status", "allocatable", GPU))
        for node in world.all(kinds.NODE)
    }
    for each in filter(objects.holds_room, world.all(kinds.POD)):
        if objects.node_of(each) in free:
            free[objects.node_of(each)] -= objects.requests_of(each).get(GPU, 0)
    size = int(sum(max(gpus, 0) // objects.amount("4") for gpus in free.values()))
    if not 2 <= size <= 5:  # the checker tries every placement
        return

    def member(job, index=0, **options):
        return pod(f"{name}{job}-{index}", gpus=4, labels={"job": name + job}, **options)

    gang = group(f"{name}b", size, annotations=_NEVER_PASSED)
    gang["metadata"]["labels"] = {"job": f"{name}b"}
    members = [member("b", index, group=f"{name}b") for index in range(size)]
    simulation.create(member("a", annotations={RUNS_FOR: "20"}))
    world.after(2, lambda: simulation.create(gang, members))
    world.after(8, lambda: simulation.create(member("c", annotations=_WILLING)))


class Opportunists(Feature):
    faults = (reserve_all_that_is_free,)

    def dress(self, dice, draft):
        if dice.random() < 0.5:
            draft.add({"metadata": {"annotations": _WILLING}})
        elif dice.random() < 0.5:
            draft.add(group={"metadata": {"annotations": _NEVER_PASSED}})

    def judge_bind(self, pod, view, truth):
        given = objects.annotations_of(pod)
        if json.loads(given[keys.BOUND_AS]).get("borrowed") and keys.BACKFILLED_UNTIL in given:
            assert keys.OPPORTUNISTIC in given, "a pod that never agreed to it was lent room"
