import pytest

from gangline.formats.documents import Document
from gangline.formats.kinds import POD, SECRET, VOLCANO_GROUP
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.offline import plan
from gangline.offline.loading.admission import Admission
from gangline.offline.loading.jobs import expand_jobs
from tests.support.build import nodes, queue
from tests.support.jobs import cron_job, job_flow, job_templates, mpijob, on, task, vcjob


def expanded(*manifests):
    admission = Admission([Document("jobs.yaml", "", each) for each in manifests], 0)
    expand_jobs(admission, 0)
    return admission


def bodies(admission, kind):
    return {key[2]: each.body for key, each in admission.objects.items() if key[0] == kind}


@pytest.mark.parametrize(
    ("job", "pods", "note"),
    [
        (mpijob(), ["pi-worker-0", "pi-worker-1", "pi-launcher-0"], ""),
        (mpijob(policy={"suspend": True}), [], "suspended"),
        (mpijob(policy={"managedBy": "someone"}), [], "managed by another"),
        (vcjob(queue="unknown", plugins={"ssh": []}), ["train-work-0", "train-work-1"], ""),
        (vcjob(task("a", 1), task("b", dependsOn={"name": ["a"]})), ["train-a-0"], "left out: b"),
        (vcjob(volumes=[{"mountPath": "/a", "volumeClaimName": "x"}]), [], "x does not exist"),
        (
            vcjob(policies=[on("PodEvicted", "RestartJob")])
            | {
                "status": {
                    "state": {"phase": "Running"},
                    "taskStatusCount": {"work": {"phase": {"Running": 2}}},
                }
            },
            [],
            "not in the input",
        ),
    ],
)
def test_a_job_expands_to_the_pods_that_it_would_start_with(job, pods, note):
    admission = expanded(job)
    assert list(bodies(admission, POD)) == pods
    assert [note in text for text in admission.notes] == [True] * bool(note)
    assert not bodies(admission, SECRET)


@pytest.mark.parametrize(
    ("job", "bound", "reasons"),
    [
        (mpijob(workers=8, launcherCreationPolicy="WaitForWorkersReady"), 9, set()),
        (mpijob(workers=9), 0, {"NeverFits"}),
        (vcjob(plugins={"ssh": ["--ssh-private-key=HUSH", "--ssh-public-key=x"]}), 2, set()),
        (vcjob(queue="small"), 0, {"QueueQuota"}),
        (vcjob(queue="unknown"), 0, {"QueueMissing"}),
    ],
)
def test_a_plan_says_whether_a_job_would_start(job, bound, reasons):
    manifests = [*nodes(1), queue("small", capability={"nvidia.com/gpu": "1"}), job]
    made = plan.make([Document("jobs.yaml", "", each) for each in manifests], Policy(), 0)
    assert (len(made.bindings), {each.reason for each in made.pending}) == (bound, reasons)
    assert "HUSH" not in repr(made)


def test_a_dump_gains_only_what_a_larger_manifest_adds():
    dump = [each.body for each in expanded(mpijob()).objects.values() if each.body["kind"] != "Job"]
    admission = expanded(*dump, mpijob(workers=3))
    assert len(bodies(admission, POD)) == 4
    assert bodies(admission, VOLCANO_GROUP)["pi"]["spec"]["minMember"] == 4


def test_an_invalid_job_is_refused_by_file_object_and_field():
    with pytest.raises(InvalidError, match=r"jobs.yaml: Job default/train: spec.minAvailable"):
        expanded(vcjob(minAvailable=9))


@pytest.mark.parametrize(
    ("manifests", "jobs", "note"),
    [
        ([cron_job("@hourly")], ["nightly-60"], "its run of 1970-01-01T01:00:00Z is planned"),
        ([cron_job(suspend=True)], [], "suspended"),
        ([job_flow({"a": "", "b": "a"}), *job_templates("ab")], ["flow-a"], "left out: b"),
        ([job_flow({"a": ""})], [], "there is no JobTemplate a"),
        ([job_flow({"a": ""}) | {"status": {"state": {}}}, *job_templates("a")], [], ""),
    ],
)
def test_a_cron_job_or_a_flow_gives_the_jobs_that_would_come_first(manifests, jobs, note):
    admission = expanded(*manifests)
    assert list(bodies(admission, POD)) == [f"{job}-work-{i}" for job in jobs for i in (0, 1)]
    assert note in "".join(admission.notes)


def test_a_bad_schedule_names_its_file():
    with pytest.raises(InvalidError, match=r"jobs.yaml: CronJob default/nightly: spec.schedule"):
        expanded(cron_job("soon"))
