import pytest

from gangline.model.errors import InvalidError
from gangline.model.nodes import Topology
from gangline.offline.simulation import job_table, site

SITE = site.survey(site.synthetic(2))


def read(text, encoding="utf-8"):
    return job_table.read(text.encode(encoding), "f", SITE)


def job(**cells):
    cells = {"submit": "0", "run_time": "60", "gpus": "8"} | cells
    return read(f"{';'.join(cells)}\n{';'.join(cells.values())}")[0][0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_is_read_as_a_spreadsheet_saves_it(encoding):
    text = "Jobs\r\nName;Submit;Run Time;GPUs;Cost\r\n\r\nété;70,5;1,5h;16\r\n;;;\r\n;10;90;1\r\n"
    jobs, notes = read(text, encoding)
    assert [(j.name, j.submit, j.run_time, j.pods) for j in jobs] == [
        ("job-2", 0, 90, 1),
        ("été", 60.5, 5400, 2),
    ]
    assert notes == ["f: ignored the columns cost"]


@pytest.mark.parametrize(
    "text", ["5400", "5400.0", "5 400", "5.400,0", "5.4E+03", "1h 30m", "1:30:00", "0-01:30:00"]
)
def test_spellings_of_a_run_time(text):
    assert job(run_time=text).run_time == 5400


def test_dates_count_from_the_first():
    jobs, _ = read("submit,run_time,gpus\n05.01.2026 10:01,1,1\n2026-01-05T11:00:00+01:00,1,1")
    assert [job.submit for job in jobs] == [0, 60]


@pytest.mark.parametrize(
    "dates",
    [("1/12/2026 11:00 PM", "1/13/2026 12:30:00 AM"), ("12/01/2026 23:00", "13/01/2026 0:30")],
)
def test_a_day_past_the_twelfth_says_how_dates_are_written(dates):
    jobs, _ = read("submit,run_time,gpus\n" + "".join(f"{date},1,1\n" for date in dates))
    assert [job.submit for job in jobs] == [0, 5400]


def test_dates_that_nothing_settles_are_refused():
    with pytest.raises(InvalidError, match=r"line 2: submit: .* can be read in two ways"):
        read("submit,run_time,gpus\n1/2/2026,1,1\n1/3/2026,1,1")


def test_names_that_look_alike_are_one_queue():
    assert {job(queue=name).queue for name in ("caf\xe9", "cafe\u0301", "\uff43af\xe9")} == {"café"}


def test_optional_columns():
    found = job(gpus="12", priority="-3", topology="rack", cpu="1,5", memory="4Gi")
    assert (found.pods, found.priority, found.topology) == (2, -3, Topology(tier_name="rack"))
    requests = found.pod["spec"]["containers"][0]["resources"]["requests"]
    assert requests == {site.GPU: "6", "cpu": "1.500000", "memory": "4Gi"}


@pytest.mark.parametrize(
    ("column", "text", "problem"),
    [
        ("run_time", "1.500", "can be read in two ways"),
        ("run_time", "1:30", "is not a time like"),
        ("run_time", "", "is not a time like"),
        ("run_time", "-5", "is not a time like"),
        ("run_time", "999999999h", "is past the limit"),
        ("submit", "13/13/2026", "is not a time like"),
        ("queue", "research.", "full stop"),
        ("submit", "2026-13-01", "is not a time like"),
        ("submit", "46027.41667", "day number"),
        ("gpus", "0,5", "is not a whole number"),
        ("pods", "0", "a job has from 1 to"),
        ("memory", "lots", "lots"),
    ],
)
def test_a_bad_cell_is_named(column, text, problem):
    with pytest.raises(InvalidError, match=f"f: line 2: {column}: .*{problem}"):
        job(**{column: text})


def test_an_empty_file_gets_one_complaint(caplog):
    with pytest.raises(InvalidError, match="f: has no header row"):
        read("", "utf-8-sig")
    assert not caplog.records


def test_an_itp_trace_is_read_and_its_errors_use_its_own_titles():
    header = "job_id,submission_time,duration,num_gpu\n"
    jobs, notes = read(header + "first,5,3600,16\nsecond,65,600,1")
    found = [(j.name, j.submit, j.run_time, j.gpus, j.pods) for j in jobs]
    assert (found, notes) == ([("first", 0, 3600, 16, 2), ("second", 60, 600, 1, 1)], [])
    with pytest.raises(InvalidError, match="line 2: num_gpu: 'x' is not"):
        read(header + "first,0,1,x")
    with pytest.raises(InvalidError, match=r"line 4: job_id: .* row of totals"):
        read(header + "a,0,1,1\nb,5,1,1\nTotal,5,2,2")
