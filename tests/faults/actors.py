"""The rest of a cluster: kubelets, and the controllers that Kubernetes itself runs."""

from contextlib import suppress

from gangline.formats import kinds
from tests.faults import objects
from tests.faults.api_server import RefusedError
from tests.faults.objects import dig, is_terminating, key_of, name_of, node_of, phase_of, uid_of
from tests.faults.patches import merge
from tests.support.build import flatten

RUNS_FOR = "example.com/runs-for"  # seconds until a pod succeeds; without it, it runs for ever


def owned_by(kind, name="owner"):
    """Metadata for a pod that a Job recreates once it is gone, or a ReplicaSet at once."""
    api_version = {"Job": "batch/v1", "ReplicaSet": "apps/v1"}[kind]
    owner = {"apiVersion": api_version, "kind": kind, "name": name, "uid": name}
    return {"metadata": {"ownerReferences": [owner | {"controller": True}]}}


def owned(manifests, name="owner"):
    meta = owned_by("Job", name)
    return [merge(each, meta) if each["kind"] == "Pod" else each for each in flatten(manifests)]


class Actor:
    def __init__(self, world):
        self.world, self.server = world, world.server
        self.pods = world.server.objects[kinds.POD]
        self._due = False
        world.server.observers.append(self.changed)

    def changed(self, kind, old, new):
        raise NotImplementedError

    def soon(self, seconds, act):
        """Act once for all the changes until then."""

        def run():
            self._due = False
            act()

        if not self._due:
            self._due = True
            self.world.after(seconds, run)

    def later(self, seconds, act, pod):
        """Act on the pod as it is by then, unless it has gone."""

        def run():
            current = self.pods.get(key_of(pod))
            if current and uid_of(current) == uid_of(pod):
                act(current)

        self.world.after(seconds, run)


class Kubelets(Actor):
    start_seconds = 1.0
    stop_seconds = 2.0
    enforces_deadlines = False  # that pods come with, whose owners would make them again for ever

    def __init__(self, world):
        super().__init__(world)
        self.rejects = lambda pod: False
        self.lingers = lambda pod: 0.0
        self.dead = set()  # the names of nodes whose pods do not stop
        self._stuck = []

    def revive(self, name):
        self.dead.discard(name)
        stuck, self._stuck = self._stuck, []
        for pod in stuck:
            self.later(self.stop_seconds, self._remove, pod)

    def changed(self, kind, old, new):
        if kind is kinds.NODE and new is None:
            self.world.after(40, self._collect_orphans)
        if kind is not kinds.POD or new is None or not node_of(new):
            return
        if not (old and node_of(old)):
            self.later(self.start_seconds, self._start, new)
        deadline = new["spec"].get("activeDeadlineSeconds")
        if old and deadline != old["spec"].get("activeDeadlineSeconds"):
            self.later(self.stop_seconds, self._exceed, new)
        if is_terminating(new) and not (old and is_terminating(old)):
            self.later(self.stop_seconds + self.lingers(new), self._remove, new)

    def _start(self, pod):
        if phase_of(pod) != "Pending" or is_terminating(pod):
            return
        if node_of(pod) not in self.server.objects[kinds.NODE]:
            self.world.after(40, self._collect_orphans)
            self.later(41, self._start, pod)
        elif self.rejects(pod) or not self._has_room(pod):
            self.set_status(pod, phase="Failed", reason="UnexpectedAdmissionError")
        else:
            self.set_status(pod, phase="Running", startTime=objects.stamp(int(self.world.now)))
            if seconds := objects.annotations_of(pod).get(RUNS_FOR):
                self.later(float(seconds), self._succeed, pod)
            if self.enforces_deadlines and "activeDeadlineSeconds" in pod["spec"]:
                self.later(pod["spec"]["activeDeadlineSeconds"], self._exceed, pod)

    def _has_room(self, pod):
        node = self.server.objects[kinds.NODE][node_of(pod)]
        room, wanted = node["status"]["allocatable"], objects.requests_of(pod)
        for other in self.pods.values():
            if node_of(other) == node_of(pod) and phase_of(other) == "Running":
                for name, units in objects.requests_of(other).items():
                    if name in wanted:
                        wanted[name] += units
        return all(units <= objects.amount(room[r]) for r, units in wanted.items() if r in room)

    def _exceed(self, pod):
        """The scheduler sets only deadlines that have passed."""
        if phase_of(pod) in ("Pending", "Running"):
            self.set_status(pod, phase="Failed", reason="DeadlineExceeded")

    def _succeed(self, pod):
        if phase_of(pod) == "Running":
            self.set_status(pod, phase="Succeeded")

    def set_status(self, pod, **status):
        if status.get("phase") in ("Succeeded", "Failed") and phase_of(pod) == "Running":
            ended = {"terminated": {"finishedAt": objects.stamp(int(self.world.now))}}
            status["containerStatuses"] = [{"name": "main", "state": ended}]
        self.server.update(kinds.POD, key_of(pod), {"status": status})

    def _remove(self, pod):
        if node_of(pod) in self.dead:
            self._stuck.append(pod)
        else:
            self.server.delete(kinds.POD, key_of(pod), grace=0)

    def _collect_orphans(self):
        for pod in list(self.pods.values()):
            if node_of(pod) and node_of(pod) not in self.server.objects[kinds.NODE]:
                self._remove(pod)


class Workloads(Actor):
    """Replaces the pods that are `owned_by` something."""

    def __init__(self, world):
        super().__init__(world)
        self.ended = set()  # the names of owners that want no more pods
        self.delays = {}  # by an owner's name: how long it takes to make a pod again
        self._templates = {}

    def changed(self, kind, old, new):
        pod = new or old
        owner = objects.owner_of(pod) if kind is kinds.POD else None
        if not owner or owner["uid"] != owner["name"]:
            return
        if old is None:
            self._templates[uid_of(pod)] = pod
        elif new and phase_of(new) == "Failed" and phase_of(old) != "Failed":
            self.later(5, lambda pod: self.server.delete(kinds.POD, key_of(pod)), pod)
        elif new is None or (owner["kind"] == "ReplicaSet" and is_terminating(new)):
            template = self._templates.pop(uid_of(pod), None)
            if template and phase_of(pod) != "Succeeded":
                delay = self.delays.get(owner["name"], 0.1)
                self.world.after(delay, lambda: self._replace(template, owner))

    def _replace(self, template, owner):
        name = name_of(template)
        if owner["kind"] == "ReplicaSet":
            name = f"{name.partition('.')[0]}.{self.server.version}"
        fresh = {"metadata": {"name": name}, "spec": {"nodeName": None}}
        if owner["name"] not in self.ended:
            with suppress(RefusedError):
                self.server.create(merge(template, fresh) | {"status": {"phase": "Pending"}})


class Budgets(Actor):
    """Keeps the status of each PodDisruptionBudget, which must state `minAvailable`."""

    def changed(self, kind, old, new):
        if kind in (kinds.POD, kinds.BUDGET) and self.server.objects[kinds.BUDGET]:
            self.soon(0.2, self._count)

    def _count(self):
        for key, budget in list(self.server.objects[kinds.BUDGET].items()):
            healthy = sum(
                phase_of(pod) == "Running" and not is_terminating(pod)
                for pod in self.pods.values()
                if objects.selects(budget["spec"]["selector"], pod)
            )
            allowed = max(healthy - dig(budget, "spec", "minAvailable", default=0), 0)
            status = {"disruptionsAllowed": allowed, "disruptedPods": None}
            self.server.update(kinds.BUDGET, key, {"status": status})
