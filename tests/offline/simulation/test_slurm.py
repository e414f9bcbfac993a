import pytest

from gangline.formats.documents import Document
from gangline.model.errors import InvalidError
from gangline.offline.simulation import readers, site
from tests.support.build import nodes

SITE = site.survey(site.synthetic(2))
FIELDS = {
    "JobID": "101",
    "JobName": "train",
    "User": "ada",
    "Account": "vision",
    "Submit": "2026-01-05T10:00:00",
    "Start": "2026-01-05T10:00:05",
    "Elapsed": "02:00:00",
    "Timelimit": "1-00:00:00",
    "NNodes": "2",
    "AllocTRES": "billing=64,cpu=64,gres/gpu=8,mem=500G,node=2",
}


@pytest.fixture
def read(tmp_path):
    def run(*changes, where=SITE, end=""):
        rows = [FIELDS | each for each in changes]
        lines = [rows[0], *(row.values() for row in rows)]
        (tmp_path / "f").write_text("".join("|".join(line) + end + "\n" for line in lines))
        return readers.read_jobs(str(tmp_path / "f"), where)

    return run


@pytest.mark.parametrize("end", ["", "|"], ids=["-P", "-p"])
def test_steps_and_jobs_that_never_ran_on_gpus_are_left_out(read, end):
    jobs, notes, _ = read(
        {},
        {"JobID": "101.batch"},
        {"JobID": "102", "Start": "None", "Elapsed": "00:00:00", "AllocTRES": ""},
        {"JobID": "103", "AllocTRES": "cpu=4"},
        end=end,
    )
    (job,) = jobs
    assert (job.name, job.queue, job.namespace) == ("101 train", "vision", "ada")
    assert (job.run_time, job.stated_time, job.gpus, job.pods) == (7200, 86400, 8, 2)
    assert [note.rpartition(": ")[2] for note in notes] == [
        "left out 1 job that never ran",
        "left out 1 job without GPUs",
    ]


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"AllocTRES": "gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G"}, "gpus", 2),
        ({"AllocTRES": "gres/gpu:a100=2,gres/gpu:v100=4"}, "gpus", 6),
        ({"AllocTRES": "gres/gpu=3"}, "pods", 1),
        ({"Timelimit": "UNLIMITED"}, "stated_time", 0),
        ({"Timelimit": "Partition_Limit"}, "stated_time", 0),
        ({"Timelimit": "02:00:00", "Elapsed": "02:00:20"}, "stated_time", 7220),
        ({"Elapsed": "05:30"}, "run_time", 330),
        ({"Account": "root"}, "queue", "default"),
        ({"JobName": '"a|b'}, "name", '101 "a|b'),
    ],
)
def test_fields_as_slurm_writes_them(read, changes, field, value):
    assert getattr(read(changes).jobs[0], field) == value


def test_a_job_with_a_dependency_counts_from_when_it_was_eligible(read):
    jobs = read({"Eligible": "Unknown"}, {"Eligible": "2026-01-05T10:01:00"}).jobs
    assert [job.submit for job in jobs] == [0, 60]


def test_a_real_cluster_gets_each_pods_cpus_memory_and_gpu_model(read):
    label = "nvidia.com/gpu.product"
    bodies = [
        n
        for m in ("NVIDIA-A10", "NVIDIA-A100-80GB")
        for n in nodes(1, m.lower(), labels={label: m})
    ]
    where = site.survey([Document("cluster", "", body) for body in bodies])
    (job,) = read({"AllocTRES": "cpu=6,gres/gpu:a10=4,mem=1G"}, where=where).jobs
    requests = job.pod["spec"]["containers"][0]["resources"]["requests"]
    assert requests == {site.GPU: "2", "cpu": "3000m", "memory": "524288Ki"}
    assert job.pod["spec"]["nodeSelector"] == {label: "NVIDIA-A10"}


def test_a_bad_field_is_named_as_sacct_names_it(read):
    with pytest.raises(InvalidError, match="line 2: elapsed: 'soon' is not"):
        read({"Elapsed": "soon"})
    with pytest.raises(InvalidError, match="line 2: submit: is missing"):
        read({"JobName": "two\nlines"})


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        ("JobID|JobName|Partition|State", "lacks Submit, Elapsed, AllocTRES: run sacct"),
        ("job_id,submission_time,num_gpu", "as an ITP trace it lacks duration"),
        ("name,submit,gpus", "submit, run_time, gpus: it lacks run_time"),
        ("id,when,cards", "has no header row with the columns submit, run_time, gpus"),
        ("name,cpu_milli,num_gpu", "name, cpu_milli, memory_mib, num_gpu, gpu_milli"),
    ],
)
def test_another_table_is_told_the_columns_that_it_needs(tmp_path, header, problem):
    (tmp_path / "f").write_text(header + "\n")
    with pytest.raises(InvalidError, match=problem):
        readers.read_jobs(str(tmp_path / "f"), SITE)
