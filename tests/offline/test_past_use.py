"""Past use in `simulate` and `explain`."""

import pytest

from benchmarks import fairness
from gangline.model.policy import Policy
from gangline.offline.simulation import job_table, site
from gangline.offline.simulation.replay import Replay
from tests.offline.explain.test_answer import explain
from tests.support.build import gang, nodes, pod, queue
from tests.support.past_use import record

HOUR = 3600


@pytest.mark.parametrize("column", ["queue", "namespace"])
def test_a_team_that_has_used_nothing_starts_when_the_hogs_running_jobs_end(column):
    rows = [f"submit,run_time,gpus,{column},stated_time"]
    rows += [*(f"{i * 60},24h,8,hog,24h" for i in range(40)), "71h,24h,24,quiet,24h"]
    cluster = site.survey(site.synthetic(4))
    replay = Replay(cluster, Policy())
    replay.run(job_table.read("\n".join(rows).encode(), "jobs.csv", cluster)[0])
    histories = list(replay.histories.values())
    assert histories[-1].waited < 1.1 * HOUR
    assert all(len(history.runs) == 1 for history in histories)


def test_half_cluster_jobs_get_their_weight_against_smaller_ones():
    teams = [fairness.Team("small", 1, (8,), 24), fairness.Team("half", 3, fairness.HALF, 24)]
    errors, _, lost = fairness.measure(fairness.Scenario(teams), Policy(), False)
    assert max(map(abs, errors.values())) < 0.05
    assert lost < 0.02


def test_explain_names_the_queue_whose_job_starts_first():
    jobs = pod("ours", gpus=8, queue="a"), pod("theirs", gpus=8, queue="b")
    site = nodes(1), queue("a"), queue("b", weight=2), jobs
    assert explain("ours", site, record(a=3, b=4)).past_use == [
        "default/theirs goes first: queue b (weight 2) has held 4.0 GPUs on average, "
        "and queue a (weight 1) has held 3.0 GPUs on average"
    ]
    assert explain("theirs", site).past_use == []


def test_explain_names_the_namespace_whose_job_waits_ahead():
    full = nodes(1), pod("old", gpus=8, on="n0"), record(default={"x": 7, "y": 1})
    jobs = gang("ours", 1, gpus=8, namespace="x"), gang("theirs", 1, gpus=4, namespace="y")
    assert explain("ours", full, jobs).past_use == [
        "y/theirs goes first: namespace y has held 1.0 GPUs of the queue on average, "
        "and namespace x has held 7.0"
    ]
    assert explain("theirs", full, jobs).past_use == []


def test_explain_says_when_past_use_bars_a_reclaim():
    running = [pod(f"b{i}", gpus=8, queue="b", on=f"n{i}") for i in range(2)]
    site = nodes(2), queue("a"), queue("b"), running, record(a=14, b=1)
    result = explain("ours", site, pod("ours", gpus=8, queue="a"))
    assert "2 pods of queue b: that queue has used far less of late" in result.reclaim
