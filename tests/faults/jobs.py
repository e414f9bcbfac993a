"""Volcano Jobs and MPIJobs, run by the scheduler's own controllers."""

from collections import Counter
from contextlib import suppress

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.actors import RUNS_FOR, Actor
from tests.faults.api_server import RefusedError
from tests.faults.features import UNKNOWN, Feature
from tests.faults.objects import dig, key_of, name_of, owner_of, uid_of
from tests.faults.patches import merge
from tests.faults.world import START
from tests.support import jobs

_MAKERS = (kinds.JOB_FLOW, kinds.VOLCANO_CRON_JOB)
_OWNERS = (*_MAKERS, kinds.VOLCANO_JOB, kinds.MPI_JOB, kinds.BATCH_JOB)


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


class Ranks(Actor):
    """Pods crash when a peer is evicted. Only what else befalls them may cost their job a retry."""

    def __init__(self, world):
        super().__init__(world)
        self._losses = Counter()  # by the job's UID
        self._accounted = set()  # the UIDs of pods

    def changed(self, kind, old, new):
        if kind is kinds.VOLCANO_JOB and new and not self._gave_up():
            status, losses = new.get("status", {}), self._losses[uid_of(new)]
            assert status.get("retryCount", 0) <= losses, "an eviction spent a retry"
            assert losses or dig(status, "state", "phase") != "Failed", "an eviction failed a job"
        if kind is not kinds.POD or not old or (new and objects.is_terminating(old)):
            return
        job = objects.labels_of(old).get("job")
        ended = not new or objects.is_terminating(new)
        failed = new and objects.phase_of(new) == "Failed" != objects.phase_of(old)
        _, request = self.world.network.landing or (None, None)
        first = (ended or failed) and uid_of(old) not in self._accounted
        self._accounted |= {uid_of(old)} if first else set()
        if job == "train" and not request and first:
            self._losses[owner_of(old)["uid"]] += 1
        elif job in ("train", "mpi") and ended and request and request.method == "POST":
            for peer in self.pods.values():
                if (
                    objects.labels_of(peer).get("job") == job
                    and objects.phase_of(peer) == "Running"
                ):
                    self._lose_peer(peer)

    def _lose_peer(self, pod):
        owner = owner_of(pod)
        if owner["apiVersion"] == kinds.VOLCANO_JOB.api_version:
            self.later(0.002, self._crash, pod)
        elif owner["apiVersion"] == "batch/v1" and not objects.is_terminating(pod):
            launcher = self.server.objects[kinds.BATCH_JOB].get(f"default/{owner['name']}")
            spared = not launcher or launcher["spec"].get("backoffLimit", 6) > 6
            assert spared or self._gave_up(), "an eviction would spend a launcher's retry"

    def _crash(self, pod):
        if objects.phase_of(pod) == "Running":
            self._accounted.add(uid_of(pod))
            ended = {"exitCode": 1, "finishedAt": objects.stamp(int(self.world.now))}
            containers = [{"state": {"terminated": ended}}]
            self.world.kubelets.set_status(pod, phase="Failed", containerStatuses=containers)

    def _gave_up(self):
        lines = (line for replica in self.world.replicas for line, _ in replica.log.lines)
        return "an eviction may spend a retry" in lines


class Jobs(Feature):
    def __init__(self):
        self._makers, self._made = (), {}

    def start(self, world):
        self._world = world
        Ranks(world)
        Housekeeper(world)
        world.controllers = ("job", "mpijob", *self._makers)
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
        if len(nodes) == 3:
            steps = [each | {"spec": train["spec"]} for each in jobs.job_templates("ab")]
            self._makers = ("jobflow",)
            train = [*steps, merge(jobs.job_flow({"a": "", "b": "a"}), label)]
        elif len(nodes) == 4:  # it runs once, as the storm ends
            cron = jobs.cron_job("1 0 1 1 *", jobTemplate={"spec": train["spec"]})
            self._makers, train = ("cronjob",), merge(cron, label)
        return dice.choice(([mpi], [train], [mpi, train]))

    def judge_write(self, kind, old, new, truth):
        if kind is kinds.VOLCANO_JOB and old is None:
            made = owner_of(new)["uid"], name_of(new)
            again = made in self._made and self._sent_at() > self._made[made]
            assert not again, f"{key_of(new)} was made twice"
            self._made[made] = self._world.now
            first = dig(truth[kind].get("default/flow-a"), "status", "state", "phase")
            assert name_of(new) != "flow-b" or first in ("Completed", None), "a step began early"

    def _sent_at(self):
        """A create that timed out may land after its retry's Job has gone. Nobody can stop it."""
        network = self._world.network
        return next(at for at, request in network.sent if request is network.landing[1])

    def options(self, pod, view):
        """Their groups also have minimums by task and of resources."""
        return UNKNOWN if owner_of(gangs.group_of(pod, view)) and self._runs(pod) else [{}]

    def has_timer(self, view):
        """The record of an eviction is closed a while after it."""
        statuses = (job.get("status") for job in view[kinds.VOLCANO_JOB].values())
        accounts = (objects.annotations_of(job) for job in view[kinds.BATCH_JOB].values())
        return any(dig(each, "controlledResources", "eviction") for each in statuses) or any(
            "exposed" in each.get("gangline.io/evictions", "") for each in accounts
        )

    def _runs(self, pod):
        return objects.labels_of(pod).get("job") in ("mpi", "train")

    def leaks(self, view):
        pods = [pod for pod in view[kinds.POD].values() if self._runs(pod)]
        leaks, names = [], {name_of(job) for job in view[kinds.VOLCANO_JOB].values()}
        for cron in view[kinds.VOLCANO_CRON_JOB].values():
            late = cron["metadata"]["creationTimestamp"] >= objects.stamp(int(START) + 60)
            assert late or dig(cron, "status", "lastScheduleTime"), "a CronJob missed its run"
        for flow in view[kinds.JOB_FLOW].values():
            done = dig(flow, "status", "completedJobs")
            step = "b" if done else "a"
            possible = f"default/{step}" in view[kinds.JOB_TEMPLATE]
            assert f"flow-{step}" in names or not possible, "a JobFlow is stuck"
        for job in view[kinds.VOLCANO_JOB].values():
            phase = dig(job, "status", "state", "phase")
            own = [pod for pod in pods if owner_of(pod)["uid"] == uid_of(job)]
            if phase in ("Completed", "Failed"):
                leaks += [key_of(pod) for pod in own if not objects.is_finished(pod)]
            elif phase != "Pending":
                assert phase == "Running", f"{key_of(job)} is stuck in phase {phase}"
                assert len(own) == job["spec"]["tasks"][0]["replicas"], f"{key_of(job)} lacks pods"
        return leaks
