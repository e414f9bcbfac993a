import pytest

from benchmarks.harness import baselines
from gangline.offline.simulation.workload import TimedJob


@pytest.mark.parametrize(
    ("policy", "waits"),
    [
        (baselines.fifo, [0, 99, 108, 107]),
        (baselines.greedy, [0, 501, 0, 0]),
        (baselines.easy, [0, 99, 108, 0]),
    ],
)
def test_who_passes_a_job_that_needs_the_whole_node(policy, waits):
    rows = (4, 100), (8, 10), (1, 500), (1, 50)
    jobs = [
        TimedJob(name="", submit=at, run_time=time, stated_time=time, gpus=gpus, pods=1, pod={})
        for at, (gpus, time) in enumerate(rows)
    ]
    assert baselines.waits(policy, jobs, 1) == waits
