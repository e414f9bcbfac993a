"""Everything that goes wrong. Each fault takes the simulation, and draws on its dice."""

from contextlib import suppress

from gangline.formats import kinds
from gangline.model.api import WRITE_TIMEOUT
from tests.faults import gangs, objects
from tests.faults.api_server import RefusedError, kind_of
from tests.faults.network import NO_ANSWER, OVERLOADED, Fate, error
from tests.faults.objects import key_of
from tests.faults.patches import merge
from tests.support import build

_SPANS = (0.01, 0.3, 2, 8, 30, 200)
_MALFORMED = {
    kinds.POD: {"metadata": {"annotations": {"volcano.sh/task-priority": "high"}}},
    kinds.VOLCANO_GROUP: {"metadata": {"annotations": {"volcano.sh/sla-waiting-time": "soon"}}},
    kinds.QUEUE: {"spec": {"weight": -1}},
}


def spoil(dice, request):
    """The fate of a request that goes wrong."""
    late, answered = dice.uniform(0, WRITE_TIMEOUT), dice.choice((0.01, 1.0, WRITE_TIMEOUT))
    # A Binding that etcd did not answer is reported as a conflict.
    timed_out = dice.choice((504, 409)) if request.path.endswith("/binding") else 504
    return dice.choice(
        (
            *(Fate(None, reply=error(status)) for status in (403, 409, 500, 503)),
            Fate(None, reply=OVERLOADED),
            Fate(None, answered, NO_ANSWER),
            Fate(0.001, answered, NO_ANSWER),
            Fate(late, answered, NO_ANSWER),
            Fate(late, min(answered, 1.0), error(timed_out)),
            Fate(0.001, reply=error(500)),
            Fate(0.001, answered),
            Fate(late, late + 0.01),
        )
    )


def _span(sim):
    return sim.dice.choice(_SPANS)


def _any_watch(sim):
    used = [kind for kind in sim.world.leader.watches if sim.world.server.objects[kind]]
    return sim.dice.choice([kinds.POD] * 3 + used)


def _any(sim, *of):
    """One object of one of these kinds, or None."""
    items = sim.world.all(sim.dice.choice(of))
    return sim.dice.choice(items) if items else None


def _for_a_while(sim, item, patch, undo):
    if item:
        sim.note(f"  {item['kind']} {key_of(item)}: {patch}")
        sim.world.patch(item, patch)
        if sim.dice.random() < 0.8:
            sim.world.after(_span(sim), lambda: sim.world.patch(item, undo))


def stall_a_watch(sim):
    sim.world.stall(_any_watch(sim), _span(sim))


def cut_a_watch(sim):
    sim.world.cut(_any_watch(sim), _span(sim))


def restart_the_api_server(sim):
    sim.world.outage(_span(sim))


def crash(sim):
    sim.world.crash()
    # What a process that has just started is shown first differs each time.
    sim.world.stall(_any_watch(sim), _span(sim) / 4)


def freeze_the_leader(sim):
    sim.world.pause(_span(sim))


def start_a_standby(sim):
    if len(sim.world.replicas) < 2:
        watches = sim.world.add_replica().watches
        watches[_any_watch(sim)].stalled_until = sim.world.now + _span(sim)


def refuse_binds(sim):
    """An admission policy takes against one member of every gang."""
    end, path = sim.world.now + sim.dice.choice((5, 200)), f"-{sim.dice.randint(0, 2)}/binding"
    refused = Fate(None, reply=error(422))
    sim.world.network.rules.append(
        lambda request: refused if sim.world.now < end and path in request.path else None
    )


def delete_anything(sim):
    item = _any(sim, kinds.POD, kinds.POD, *(kind_of(each) for each in sim.manifests.values()))
    if item is None:
        return
    sim.note(f"  {item['kind']} {key_of(item)}")
    sim.world.delete(item, grace=sim.dice.choice((0, None)))
    manifest = sim.manifests.get((kind_of(item), key_of(item)))

    def create_again():
        with suppress(RefusedError):
            sim.world.create(manifest)

    if manifest and not objects.owner_of(manifest) and sim.dice.random() < 0.8:
        sim.world.after(sim.dice.choice((0, _span(sim))), create_again)


def cancel_a_job(sim):
    if pod := _any(sim, kinds.POD):
        sim.cancel(pod)


def shrink_a_node(sim):
    if (node := _any(sim, kinds.NODE)) and build.GPU in node["status"]["capacity"]:
        fewer = {"allocatable": {sim.dice.choice((build.GPU, "cpu")): sim.dice.choice("02")}}
        whole = {"allocatable": node["status"]["capacity"]}
        _for_a_while(sim, node, {"status": fewer}, {"status": whole})


def cordon_a_node(sim):
    on, off = ({"spec": {"unschedulable": value}} for value in (True, None))
    _for_a_while(sim, _any(sim, kinds.NODE), on, off)


def change_a_queue(sim):
    if queue := _any(sim, kinds.QUEUE):
        caps = {build.GPU: "2"}, queue["spec"].get("capability", {})
        smaller = [{"spec": {"capability": cap}} for cap in caps]
        closed = [{"status": {"state": state}} for state in ("Closed", "Open")]
        _for_a_while(sim, queue, *sim.dice.choice((smaller, closed)))


def resize_a_gang(sim):
    if group := _any(sim, kinds.VOLCANO_GROUP, kinds.COSCHEDULING_GROUP):
        was = group["spec"]["minMember"]
        sizes = max(was + sim.dice.choice((-1, 1)), 1), was
        _for_a_while(sim, group, *({"spec": {"minMember": size}} for size in sizes))


def malform_an_object(sim):
    if item := _any(sim, *_MALFORMED):
        patch = merge(_MALFORMED[kind_of(item)], {"metadata": {"labels": {gangs.BROKEN: ""}}})
        _for_a_while(sim, item, patch, _undoing(patch))


def _undoing(patch):
    return {name: _undoing(v) if isinstance(v, dict) else None for name, v in patch.items()}


def fail_a_pod(sim):
    pod = _any(sim, kinds.POD)
    if pod and objects.holds_room(pod):
        sim.world.kubelets.set_status(pod, phase="Failed")


def bind_for_another_scheduler(sim):
    if node := _any(sim, kinds.NODE):
        name, on = f"foreign-{sim.world.server.version}", objects.name_of(node)
        sim.world.create(build.pod(name, cpu=sim.dice.randint(1, 6), on=on, schedulerName="other"))


FAULTS = (
    *(stall_a_watch, cut_a_watch, crash) * 2,
    *(delete_anything,) * 4,
    restart_the_api_server,
    freeze_the_leader,
    start_a_standby,
    refuse_binds,
    cancel_a_job,
    shrink_a_node,
    cordon_a_node,
    change_a_queue,
    resize_a_gang,
    malform_an_object,
    fail_a_pod,
    bind_for_another_scheduler,
)
