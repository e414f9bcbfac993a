"""Volcano Jobs and MPIJobs, run by the scheduler's own controllers."""

from contextlib import suppress

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.actors import RUNS_FOR, Actor
from tests.faults.api_server import RefusedError
from tests.faults.features import UNKNOWN, Feature
from tests.faults.objects import dig, key_of, name_of, owner_of, uid_of
from tests.faults.patches import merge
from tests.support import jobs

_OWNERS = (kinds.VOLCANO_JOB, kinds.MPI_JOB, kinds.BATCH_JOB)


class Housekeeper(Actor):
    """The garbage collector, and the controller of the batch Jobs that launch MPI."""

    def changed(self, kind, old, new):
        if kind in _OWNERS or not (old and new):
            self.soon(0.5, self._tidy)

    def _tidy(self):
        owners = {uid_of(item) for kind in _OWNERS for item in self.world.all(kind)}
        for kind, items in list(self.server.objects.items()):
            for key, item in list(items.items()):
                uid = dig(owner_of(item), "uid", default="")
                if uid.startswith("uid-") and uid not in owners:
                    self.server.delete(kind, key)
        for job in self.world.all(kinds.BATCH_JOB):
            if not job["spec"].get("suspend"):
                owner = {"apiVersion": "batch/v1", "kind": "Job", "controller": True}
                owner |= {"name": name_of(job), "uid": uid_of(job)}
                meta = {"name": name_of(job), "namespace": "default", "ownerReferences": [owner]}
                pod = {"apiVersion": "v1", "kind": "Pod", "metadata": meta}
                with suppress(RefusedError):
                    self.server.create(merge(job["spec"]["template"], pod))


class Jobs(Feature):
    def start(self, world):
        Housekeeper(world)
        world.controllers = ("job", "mpijob")
        world.gang_scheduling = world.random.choice(("volcano", "gangline"))

    def furnish(self, dice, nodes):
        label = {"metadata": {"labels": {"job": "mpi"}}}
        worker = {"template": merge(jobs.template(gpus=dice.choice((1, 4))), label)}
        launcher = {"template": merge(jobs.template(cpu=1), label)}
        mpi = merge(jobs.mpijob("mpi", dice.randint(1, 2), launcher=launcher, worker=worker), label)

        label = {"metadata": {"labels": {"job": "train"}}}
        ends = dice.choice(({}, {RUNS_FOR: "25"}))
        template = jobs.template(ends, {"restartPolicy": "Never"}, gpus=dice.choice((1, 4)))
        policies = dice.choice(
            ([], [jobs.on(e, "RestartJob") for e in ("PodEvicted", "PodFailed")])
        )
        task = jobs.task(replicas=dice.randint(1, 3), template=merge(template, label))
        train = merge(jobs.vcjob(task, schedulerName="gangline", policies=policies), label)
        return dice.choice(([mpi], [train], [mpi, train]))

    def options(self, pod, view):
        """Their groups also have minimums by task and of resources."""
        return UNKNOWN if owner_of(gangs.group_of(pod, view)) and self._runs(pod) else [{}]

    def _runs(self, pod):
        return objects.labels_of(pod).get("job") in ("mpi", "train")

    def leaks(self, view):
        pods = [pod for pod in view[kinds.POD].values() if self._runs(pod)]
        leaks = []
        for job in view[kinds.VOLCANO_JOB].values():
            phase = dig(job, "status", "state", "phase")
            own = [pod for pod in pods if owner_of(pod)["uid"] == uid_of(job)]
            if phase in ("Completed", "Failed"):
                leaks += [key_of(pod) for pod in own if not objects.is_finished(pod)]
            elif phase != "Pending":
                assert phase == "Running", f"{key_of(job)} is stuck in phase {phase}"
                assert len(own) == job["spec"]["tasks"][0]["replicas"], f"{key_of(job)} lacks pods"
        return leaks
