"""The controllers store what Volcano's webhook would, so that its controller can take over."""

import pytest

from gangline.formats.kinds import NAMESPACE, QUEUE, VOLCANO_JOB, VOLUME_CLAIM
from gangline.model.api import Reply
from tests.controllers.driver import Driver
from tests.support.build import queue
from tests.support.jobs import task, template, vcjob

SYSTEM = NAMESPACE.typed(metadata={"name": "kube-system"})


def spec(driver):
    return driver.get(VOLCANO_JOB, "train")["spec"]


def test_a_job_gets_every_default_and_keeps_what_it_states():
    on_host = template(spec={"hostNetwork": True})
    nameless = {"replicas": 2, "template": on_host}
    job = vcjob(
        nameless, task("master", 3, minAvailable=1, maxRetry=-1), plugins={"mpi": ["-port=2"]}
    )
    driver = Driver(job, scheduler_names=("volcano",))
    on_host["spec"]["dnsPolicy"] = "ClusterFirstWithHostNet"
    assert spec(driver) == {
        "queue": "default",
        "schedulerName": "volcano",
        "maxRetry": 3,
        "minAvailable": 3,
        "plugins": {"mpi": ["-port=2"], "svc": [], "ssh": []},
        "tasks": [
            nameless | {"name": "default0", "minAvailable": 2, "maxRetry": 3},
            job["spec"]["tasks"][1],
        ],
    }
    assert len(driver.pods()) == 5
    driver.assert_settled()


@pytest.mark.parametrize(
    ("stated", "reason"), [({}, None), ({"minAvailable": 4}, "ValidationError")]
)
def test_only_a_minimum_that_the_user_wrote_stands_in_the_way_of_scaling_down(stated, reason):
    driver = Driver(vcjob(task(replicas=4), **stated))
    driver.edit(VOLCANO_JOB, "train", spec={"tasks": [spec(driver)["tasks"][0] | {"replicas": 2}]})
    assert driver.get(VOLCANO_JOB, "train")["status"]["state"].get("reason") == reason
    assert spec(driver)["minAvailable"] == len(driver.pods()) == (4 if reason else 2)


def test_the_standard_queues_are_kept_and_others_get_their_defaults():
    driver = Driver(SYSTEM, queue("lab", parent="root"), queue("default", reclaimable=False))
    driver.remove(QUEUE, "root")
    found = {name: each["spec"]["reclaimable"] for name, each in driver.all(QUEUE).items()}
    assert found == {"root": False, "default": False, "lab": True}
    driver.assert_settled()


def test_an_older_role_costs_only_the_defaults():
    def refuse(request):
        return Reply(403) if request.path.endswith(("/jobs/train", "/queues")) else None

    driver = Driver()
    driver.refuse = refuse
    driver.add(SYSTEM, vcjob())
    driver.run()
    assert driver.get(VOLCANO_JOB, "train")["status"]["running"] == 2
    assert [path for _, path in driver.requests if path.endswith("/jobs/train")] == [
        VOLCANO_JOB.path("default", "train")
    ]
    assert (driver.all(QUEUE), driver.events) == ({}, [])


@pytest.mark.parametrize("minimum", [2, 0])
def test_the_spec_names_the_claim_that_was_made_for_a_volume(minimum):
    volume = {"mountPath": "/out", "volumeClaim": {"accessModes": ["ReadWriteOnce"]}}
    driver = Driver(vcjob(task(minAvailable=minimum), volumes=[volume]))
    [name] = driver.all(VOLUME_CLAIM)
    assert spec(driver)["volumes"] == [volume | {"volumeClaimName": name}]
    driver.remove(VOLUME_CLAIM, name)
    assert list(driver.all(VOLUME_CLAIM)) == [name]
    assert "reason" not in driver.get(VOLCANO_JOB, "train")["status"]["state"]
    driver.assert_settled()
