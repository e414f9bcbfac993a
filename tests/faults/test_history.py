"""Through a storm of faults, the history agrees with the modelled API server."""

import pytest

from gangline.formats import kinds
from gangline.history import tables
from tests.faults import objects
from tests.faults.simulation import Simulation
from tests.support.build import GPU
from tests.support.history import Recorded


def whole_gpus(pod):
    """None for a pod with shares or claims."""
    requests = pod["spec"]["containers"][0]["resources"].get("requests", {})
    if pod["spec"].get("resourceClaims") or any(k.startswith(GPU) and k != GPU for k in requests):
        return None
    return int(requests.get(GPU, 0))


def replayed(seed, file):
    """This returns the GPU-seconds of the plain pods, as recorded and as they were."""
    simulation = Simulation(seed)
    world, truth = simulation.world, {}
    history = Recorded(world, file)

    def note(kind, old, new):
        if kind is kinds.POD and (pod := new or old)["spec"]["schedulerName"] == "gangline":
            span = truth.get(objects.uid_of(pod))
            if new and objects.holds_room(new):
                truth.setdefault(objects.uid_of(pod), [whole_gpus(pod), world.now, None])
            elif span and span[2] is None:
                span[2] = world.now

    world.server.observers.append(note)
    simulation.run()
    runs = {run.uid: run for run in history.flush().rows(tables.runs)}
    ours = {uid: run for uid, run in runs.items() if uid in truth}
    assert all(row.ended for row in (*runs.values(), *history.rows(tables.jobs))), seed
    assert all(run.started >= truth[uid][1] - 1 for uid, run in ours.items()), seed
    plain = {uid: span for uid, span in truth.items() if span[0] is not None}
    recorded = sum(
        run.gpus * (run.ended - run.started) for uid, run in ours.items() if uid in plain
    )
    return recorded, sum(gpus * (end - start) for gpus, start, end in plain.values())


def test_recorded_gpu_seconds_are_those_that_pods_held(tmp_path):
    totals = [replayed(seed, tmp_path / f"{seed}.db") for seed in range(10)]
    recorded, held = map(sum, zip(*totals, strict=True))
    assert held > 0
    assert recorded == pytest.approx(held, rel=0.01)
