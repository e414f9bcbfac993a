import json
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from gangline.cli import app
from gangline.formats import kinds
from gangline.offline.simulation import site, workload
from tests.support import cards
from tests.support.build import nodes, pod, queue


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Runs the command on rows of a table, and returns its JSON."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *arguments, cluster=None):
        header = "submit,run_time,gpus,priority,queue,stated_time,name"
        (tmp_path / "jobs.csv").write_text("\n".join([header, *rows]))
        if cluster:
            (tmp_path / "cluster.json").write_text("\n".join(map(json.dumps, cluster)))
            arguments += ("-f", "cluster.json")
        result = CliRunner().invoke(app, ["simulate", "jobs.csv", "-o", "json", *arguments])
        assert result.exit_code == 0, (result.output, result.exception)
        report = json.loads(result.stdout)
        return report | {each["policy"]: each for each in report["results"]}

    return run


def waits(result):
    return {size["gpus"]: size["longestWaitSeconds"] for size in result["sizes"]}


def test_an_evicted_job_loses_its_work_and_runs_again(simulate):
    report = simulate(["0,3600,8", "870,600,1,9"], "--nodes", "1")
    evicting, patient = report["default"], report["no-preemption"]
    assert (evicting["evictions"], evicting["lostGpuHours"]) == (1, 2.0)
    assert (waits(evicting), evicting["makespanSeconds"]) == ({"0-1": 30, "2-8": 600}, 5100)
    assert evicting["utilisation"] == round((3600 * 8 + 600) / (5100 * 8), 4)
    assert (patient["lostGpuHours"], waits(patient)) == (0, {"0-1": 2730, "2-8": 0})


def test_delay_counts_lost_work_and_waits_are_given_by_queue_and_priority(simulate):
    result = simulate(["0,3600,8", "870,600,1,9"], "--nodes", "1")["default"]
    assert result["meanDelaySeconds"] == (1500 + 30) / 2
    by_priority = {each["priority"]: each["meanWaitSeconds"] for each in result["waitsByPriority"]}
    assert by_priority == {0: 600, 9: 30}
    assert [(q["queue"], q["jobs"], q["gpuHours"]) for q in result["waitsByQueue"]] == [
        ("default", 2, 8.2)
    ]


def test_fairness_is_the_share_that_the_worst_served_queue_had(simulate):
    report = simulate(["0,3600,4,0,a", "0,3600,4,0,a", "1800,1800,4,0,b"], "--nodes", "1")
    assert report["no-preemption"]["fairness"] == 0.5
    assert report["default"]["fairness"] == round(1800 / 1830, 4)


def test_reservations_bound_the_wait_of_a_gang_that_small_jobs_would_starve(simulate):
    """Hour-long jobs of one node keep four nodes 90% busy, and a gang needs all four."""
    rows = [f"{i * 1000},3600,8,0,,4000" for i in range(40)] + ["5500,600,32"]
    report = simulate(rows, "--nodes", "4", "--policy", "default", "--policy", "no-reservations")
    on, off = report["results"]
    # The last job to pass the gang, within six hours of its arrival, starts at 27000.
    assert (waits(on)["9-63"], waits(off)["9-63"]) == (30600 - 5500, 42600 - 5500)
    assert on["utilisation"] >= off["utilisation"] - 0.03


def test_a_job_that_never_fits_is_named_and_blocks_nobody(simulate):
    result = simulate(["0,60,64,0,,,huge", "1,60,8"], "--nodes", "2")["default"]
    assert [job["name"] for job in result["unfinished"]] == ["huge"]
    assert waits(result) == {"2-8": 0}


def test_topology_keeps_a_gang_in_one_rack(simulate):
    report = simulate(["0,600,48", "1,600,32"], "--nodes", "16")
    spanned = [report[name]["sizes"][0]["racksSpanned"] for name in ("default", "no-topology")]
    assert spanned == [1, 1.5]


def test_a_dump_gives_its_nodes_queues_and_racks_but_not_its_jobs(simulate):
    racks = [node for rack in "ab" for node in nodes(1, rack, labels={"rack": rack})]
    cluster = [*racks, queue("q", capability={site.GPU: 8}), pod("old", gpus=8, on="a0")]
    report = simulate(
        ["0,60,16", "100,60,8,0,q", "100,60,8,0,q"], "--rack-label", "rack", cluster=cluster
    )
    assert (report["gpus"], report["racks"]) == (16, 2)
    assert waits(report["default"]) == {"2-8": 60, "9-63": 0}


def test_nodes_that_share_cards_count_cards_and_not_slots(simulate):
    report = simulate(["0,60,4"], cluster=[cards.node("a", 2), cards.node("b", 2)])
    assert (report["gpus"], report["default"]["utilisation"]) == (4, 1)


def test_a_file_is_compared_and_users_text_stays_text_on_the_page(simulate, tmp_path):
    (tmp_path / "<i>").write_text("actions: allocate, backfill, <script>")
    rows = ["0,3600,8,0,<b>", "870,600,1,9,<b>", "0,1,80,0,,,<img src=x>"]
    report = simulate(rows, "--nodes", "1", "--scheduler-conf", "<i>", "--html", "page.html")
    assert (report["default"]["evictions"], report["<i>"]["evictions"]) == (1, 0)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "svg" in tags
    assert tags.isdisjoint({"i", "b", "img", "script", "link"})
    assert all(text in "".join(texts) for text in ("<i>", "<b>", "<img src=x>", "<script>"))


def test_a_seed_gives_the_same_table_every_time():
    command = ["simulate", "--nodes", "9", "--jobs", "30", "--policy", "one-rack", "--seed"]
    first, again, other = (CliRunner().invoke(app, [*command, s]).stdout for s in "001")
    assert "Utilisation" in first
    assert first == again != other


def test_a_synthetic_workload_has_the_load_asked_for():
    jobs = workload.synthetic(site.survey(site.synthetic(64)), 1000, 0.9, 1)
    load = sum(job.gpus * job.run_time for job in jobs) / (512 * jobs[-1].submit)
    assert load == pytest.approx(0.9, abs=0.001)
    assert {job.gpus for job in jobs} == {2**n for n in range(9)}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("absent.csv", "absent.csv: cannot be read"),
        ("jobs.csv --seed 0", "--seed: has no effect"),
        ("--policy best", "'best' is not one of default"),
        ("--node-mtbf 1s", "--node-mtbf: must be an hour or more"),
        ("--repair-time 1h", "--repair-time: has no effect"),
        ("--checkpoint often", "--checkpoint: 'often' is not a duration"),
        ("--load nan", "--load: must be"),
        ("--html absent/page.html", "there is no folder"),
    ],
)
def test_bad_arguments_are_refused(arguments, problem):
    result = CliRunner().invoke(app, ["simulate", *arguments.split()])
    assert (result.exit_code, problem in result.output) == (2, True)


def test_a_window_keeps_out_only_the_jobs_that_would_run_into_it(simulate):
    spec = {"nodeNames": ["n0"], "start": "2026-01-05T11:00:00Z", "end": "2026-01-05T12:00:00Z"}
    window = kinds.NODE_WINDOW.typed(metadata={"name": "firmware"}, spec=spec)
    rows = ["0,30m,1,0,,40m", "0,30m,4,0,,2h"]
    report = simulate(rows, "--start", "2026-01-05T10:00:00Z", cluster=[*nodes(1, "n"), window])
    assert waits(report["default"]) == {"0-1": 0, "2-8": 7200}


def test_failures_are_reported_with_goodput_and_the_time_to_run_again(simulate):
    flags = "--nodes 6 --node-mtbf 5d --repair-time 10m --checkpoint 1h --restart member"
    result = simulate(["0,10d,16"], *flags.split(), "--policy", "default")["default"]
    (recovery,) = result["recoveries"]
    assert (recovery["gpus"], recovery["medianSeconds"]) == ("9-127", 110)
    assert 0 < result["lostGpuHours"] < 16 * recovery["failures"] < 16 * result["nodeFailures"]
    assert result["utilisation"] < result["goodput"] < 1 / 3 + 0.001


def test_the_page_shows_the_whole_run_its_input_and_what_each_policy_did_best(simulate, tmp_path):
    report = simulate(["0,2h,8", "2h,6h,8", "3h,1h,8,9"], "--nodes", "1", "--html", "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert report["wholeRunSeconds"] == report["default"]["makespanSeconds"] > 10 * 3600
    shown = "the jobs in jobs.csv", "Nothing is evicted", "Longest wait", "Mean wait, priority 9"
    assert all(text in page for text in shown)
    patient = page.partition("<figcaption>no-preemption<")[2].partition("</figure>")[0]
    assert "Last job ends after: <strong>9.0 h" in patient
