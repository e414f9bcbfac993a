"""Node failures, checkpoints and the engine's upkeep, on nodes that fail when a case says."""

import pytest

from gangline.model.policy import Policy
from gangline.model.runs import Purpose, RunRules
from gangline.offline.simulation import job_table, machines, report, site
from gangline.offline.simulation.machines import Failures, Span
from gangline.offline.simulation.replay import Replay

HEADER = "name,submit,run_time,gpus,restart,checkpoint,priority,stated_time,spare_nodes,queue"
NO_HOLDS = Policy(restart_hold_seconds=0)
# A failure is noticed after 50 s, and the operator takes a minute.
AT_ONCE = 110


@pytest.fixture
def replay(monkeypatch):
    """Replays rows of a table. The first job's first node fails at a given time, for 4 hours."""

    def run(nodes, rows, policy=Policy(), fails_at=None, **conditions):  # noqa: B008
        where = site.survey(site.synthetic(nodes))
        jobs, _ = job_table.read("\n".join([HEADER, *rows]).encode(), "f", where)

        class Scripted:
            gaps = iter([fails_at, 10**9])

            def __init__(self, seed):
                self.expovariate = lambda rate: next(self.gaps)
                self.choice = lambda names: names[0]

        if fails_at:
            monkeypatch.setattr(machines, "Random", Scripted)
            conditions["failures"] = Failures(node_mtbf_seconds=1)
        played = Replay(where, policy, **conditions)
        played.run(jobs)
        return {history.job.name: history for history in played.histories.values()}

    return run


def downtime(history):
    return [again - failed for failed, again in history.outages]


@pytest.mark.parametrize("restart", ["whole", "member"])
@pytest.mark.parametrize(("checkpoint", "lost"), [("", 1000), ("300", 100)])
def test_a_failure_loses_the_work_since_the_last_checkpoint(replay, restart, checkpoint, lost):
    gang = replay(3, [f"gang,0,1h,16,{restart},{checkpoint}"], fails_at=1000)["gang"]
    assert (downtime(gang), gang.runs[0].lost, gang.delay) == ([AT_ONCE], lost, lost + AT_ONCE)
    assert "node-00000" not in gang.runs[1].nodes


@pytest.mark.parametrize(
    ("restart", "policy", "down"),
    [
        pytest.param("whole", Policy(), AT_ONCE, id="held room is kept"),
        pytest.param("whole", NO_HOLDS, 80 + 7200, id="without a hold another gang takes it"),
        pytest.param("member", NO_HOLDS, AT_ONCE, id="the other members never leave"),
    ],
)
def test_a_restart_in_a_busy_cluster(replay, restart, policy, down):
    found = replay(3, [f"gang,0,9h,16,{restart}", "next,990,2h,16"], policy, fails_at=1000)
    assert downtime(found["gang"]) == [down]


def test_a_reservation_on_a_gangs_nodes_does_not_keep_it_from_restarting_there(replay):
    """The other job has the higher priority, and has reserved the nodes before the failure."""
    rows = ["gang,0,9h,24,whole", "other,1,9h,24,,,9"]
    found = replay(4, rows, Policy(preempt=False), fails_at=5000)
    assert downtime(found["gang"]) == [AT_ONCE]


def test_a_gang_that_finds_no_node_is_given_back_and_lets_others_run(replay):
    rows = ["gang,0,9h,16,member", "short,900,10m,8,,,9"]
    policy = Policy(preempt=False, rules=RunRules(give_back_seconds=600))
    assert replay(2, rows, policy, fails_at=1000)["short"].runs[0].start == 1050 + 600 + 30
    stuck = replay(2, rows, Policy(preempt=False), fails_at=1000)
    assert stuck["short"].runs[0].start >= 1000 + 4 * 3600


def test_a_spare_is_lent_and_then_taken_back(replay):
    rows = ["gang,0,9h,16,whole,,,,1", "borrower,100,9h,8"]
    found = replay(3, rows, Policy(rules=RunRules(max_spare_nodes=1)), fails_at=1000)
    assert (downtime(found["gang"]), found["borrower"].runs[0].evicted) == ([AT_ONCE + 30], True)
    assert downtime(replay(3, rows, fails_at=1000)["gang"]) == [4 * 3600]


def test_notice_lets_a_job_that_checkpoints_save_its_work(replay):
    rows = ["low,0,2h,8,,1h", "urgent,1000,10m,8,,,9"]
    found = replay(1, rows, Policy(rules=RunRules(notice_seconds=120)))
    assert (found["low"].runs[0].kept, found["urgent"].runs[0].start) == (1120, 1150)


def test_a_time_limit_ends_a_job_which_goes_on_only_if_it_checkpoints(replay):
    rows = ["saves,0,150m,8,,25m", "does-not,0,2h,8"]
    found = replay(2, rows, Policy(rules=RunRules(max_run_seconds=3600)))
    runs = [(run.cause, run.kept) for run in found["saves"].runs]
    assert runs == [(Purpose.TIME_LIMIT, 3600), (Purpose.TIME_LIMIT, 3600), ("Finished", 1800)]
    assert "time limit" in found["does-not"].problem


def test_a_cordoned_node_takes_no_new_job(replay):
    found = replay(1, ["a,0,200,4", "b,150,10,4"], cordons=[Span("node-00000", 100, 500)])
    assert [found[name].runs[0].start for name in "ab"] == [0, 500]


def test_a_job_that_can_never_outlast_the_failures_is_given_up():
    where = site.survey(site.synthetic(2))
    jobs, _ = job_table.read(b"submit,run_time,gpus\n0,100d,16", "f", where)
    failures = Failures(node_mtbf_seconds=86400, repair_seconds=60)
    (result,) = report.compare(
        where, jobs, {"p": report.Variant(Policy())}, failures=failures
    ).results
    assert "100 times in a row" in result.unfinished[0].why
    assert result.goodput == 0


def test_a_seed_gives_every_policy_the_same_failures_at_the_stated_rate():
    where = site.survey(site.synthetic(20))
    jobs, _ = job_table.read(b"submit,run_time,gpus,checkpoint\n0,100d,16,1h", "f", where)
    outages = []
    for policy in (Policy(), NO_HOLDS):
        played = Replay(where, policy, failures=Failures(node_mtbf_seconds=10 * 86400))
        played.run(jobs)
        outages.append([span for span in played.machines.outages if span.start < 100 * 86400])
    assert outages[0] == outages[1]
    assert len(outages[0]) == pytest.approx(200, rel=0.2)
