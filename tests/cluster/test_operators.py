"""Two jobs compete for room for one and a half, on one API server and one scheduler."""

import pytest

from gangline.formats import kinds
from gangline.sandbox.cluster import ACCOUNT
from tests.cluster.support import Cluster, Scheduler, wait_until
from tests.support import operators
from tests.support import workloads as w

OWNERS = (
    kinds.JOBSET,
    kinds.LEADER_WORKER_SET,
    kinds.RAY_CLUSTER,
    kinds.RAY_JOB,
    kinds.PYTORCH_JOB,
)


@pytest.fixture(scope="module")
def shared(control_plane, checkpoint):
    cluster = Cluster(control_plane)
    with cluster.cleanup:
        cluster.cleanup.callback(checkpoint.restore)
        cluster.create([w.definition(kind) for kind in OWNERS], operators.NODES)
        kubeconfig = control_plane.service_account_kubeconfig(*ACCOUNT)
        scheduler = Scheduler(control_plane, (), kubeconfig, leader_elect=False)
        cluster.cleanup.callback(scheduler.stop)
        scheduler.wait_ready()
        yield cluster


class Job:
    """It stands in for the operator of one workload, and for the garbage collector."""

    def __init__(self, cluster, name, make):
        self._cluster, self._objects = cluster, []
        self._stages = make(name, self._made)
        self.first = next(self._stages)

    def _made(self, manifest):
        manifest["metadata"].pop("uid", None)
        self._objects.append(manifest)
        manifest["metadata"]["uid"] = self._cluster.create(manifest)["metadata"]["uid"]
        return manifest

    def create(self, pods):
        self._objects += self._cluster.create(pods)

    def finish(self):
        def nodes(names):
            bound = self._cluster.bound()
            assert set(names) <= set(bound)
            return [bound[name] for name in names]

        pods = operators.finish(
            self._stages, self.first, self.create, lambda names: wait_until(lambda: nodes(names))
        )
        return {pod["metadata"]["name"] for pod in pods}

    def is_refused(self):
        """Its first pod has been tried with the rest of its gang, and did not fit."""
        status = self._cluster.get("pods", self.first[0]["metadata"]["name"])["status"]
        messages = [each.get("message", "") for each in status.get("conditions", [])]
        return any(text and not text.startswith(("Group", "GangIncomplete")) for text in messages)

    def delete(self):
        while self._objects:
            made = self._objects.pop()
            self._cluster.delete(self._cluster.plane.api.kind_of(made), made["metadata"]["name"])


@pytest.mark.parametrize("title", operators.JOBS)
def test_one_job_is_whole_and_the_other_holds_nothing_until_that_ends(shared, title, request):
    number = list(operators.JOBS).index(title)
    jobs = [Job(shared, f"{name}{number}", operators.JOBS[title]) for name in "ab"]
    for job in jobs:
        request.addfinalizer(job.delete)
    for pods in zip(*(job.first for job in jobs), strict=True):
        for job, pod in zip(jobs, pods, strict=True):
            job.create([pod])

    winner, loser = jobs if min(shared.wait_bound(1)).startswith("a") else reversed(jobs)
    wait_until(loser.is_refused)
    whole = winner.finish()
    assert (len(whole), set(shared.bound())) == (4, whole)

    winner.delete()
    assert len(loser.finish()) == 4
