"""A simulation of workloads whose owners are seen late, restart and vanish.

Nodes stay as they are, and a workload that loses a pod starts afresh. So at rest each workload must
run whole or hold nothing, also if some of its pods are created only after others run.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from gangline.formats import kinds
from tests.faults import faults, gangs, objects
from tests.faults.actors import RUNS_FOR, Actor
from tests.faults.api_server import kind_of
from tests.faults.features import Feature, Priorities
from tests.faults.objects import (
    is_terminating,
    key_of,
    labels_of,
    name_of,
    node_of,
    phase_of,
    uid_of,
)
from tests.faults.patches import merge
from tests.faults.simulation import Simulation
from tests.support import build
from tests.support import workloads as w

_RUN, _STAGE = "example.com/run", "example.com/stage"
_SETUP, _FIRST, _LATER = "setup", "first", "later"
_PATIENCE_SECONDS = 30
_OWNERS = kinds.PYTORCH_JOB, kinds.JOBSET, kinds.LEADER_WORKER_SET


@dataclass
class Workload:
    """The `first` pods follow a setup pod's success, and the `later` ones follow their start."""

    manifest: dict
    gpus: int  # of each pod
    first: int
    later: int = 0
    setup: bool = False
    attempt: int = 0
    set_up: bool = False  # in this attempt
    vanished: bool = False  # ever

    @property
    def kind(self):
        return kind_of(self.manifest)

    def pods(self, owner, stage):
        if self.kind is kinds.JOBSET:
            return w.jobset_pods(owner, stage, attempt=self.attempt)
        if self.kind is kinds.PYTORCH_JOB:
            return w.pytorch_pods(owner)
        leader, *workers = w.lws_pods(owner)
        return workers if stage == _LATER else [leader] + workers * (not self.later)


def draw(dice, name, **spec):
    size, gpus = dice.choice((2, 2, 3, 4)), dice.choice((2, 4, 4))
    made = w.template(gpus, labels={"job": name}, **spec)
    labels, later = {"job": name}, dice.choice((0, size - 1))
    match dice.choice((*_OWNERS, kinds.JOBSET)):
        case kinds.PYTORCH_JOB:
            return Workload(w.pytorch_job(name, size - 1, made, made, labels=labels), gpus, size)
        case kinds.LEADER_WORKER_SET:
            policy = "LeaderReady" if later else "LeaderCreated"
            owner = w.leader_worker_set(name, size, made, labels=labels, startupPolicy=policy)
            return Workload(owner, gpus, size - later, later)
    later, setup = dice.randint(0, size - 1), dice.random() < 0.3
    brief = merge(made, {"metadata": {"annotations": {RUNS_FOR: "5"}}})
    jobs = [w.replicated(_SETUP, 1, made_from=brief)] * setup
    jobs.append(
        w.replicated(_FIRST, size - later, made_from=made, **{_SETUP: "Complete"} if setup else {})
    )
    jobs += [w.replicated(_LATER, later, made_from=made, first="Ready")] * bool(later)
    return Workload(w.jobset(name, *jobs, labels=labels), gpus, size - later, later, setup)


class Operators(Actor):
    """These are the workloads' controllers, and the garbage collector."""

    def __init__(self, world):
        super().__init__(world)
        self.workloads = {}
        self._handled = set()  # the runs and stages whose pods have been ordered

    def owner(self, name):
        return self.world.get(self.workloads[name].kind, name)

    def run_of(self, name):
        owner = self.owner(name)
        return owner and f"{uid_of(owner)}-{self.workloads[name].attempt}"

    def changed(self, kind, old, new):
        item = new or old
        if kind not in (kinds.POD, *_OWNERS) or (name := labels_of(item).get("job")) is None:
            return
        if kind is not kinds.POD and new is None:
            self.workloads[name].vanished, self.workloads[name].set_up = True, False
            # Now and then the pods outlast the scheduler's patience.
            self._collect(name, self.world.random.choice((0.01, 0.5, 5, 45)))
        elif kind is kinds.POD and labels_of(item)[_RUN] == self.run_of(name):
            if phase_of(item) == "Succeeded":
                self.workloads[name].set_up = True
            elif new is None or is_terminating(new) or phase_of(new) == "Failed":
                self.restart(name)
        self.soon(0.2, self._reconcile)

    def restart(self, name):
        workload = self.workloads[name]
        workload.attempt, workload.set_up = workload.attempt + 1, False
        # Only a JobSet's pods tell their attempt, so only there may old and new ones overlap.
        overlap = self.world.random.choice((0.01, 1, 5)) if workload.kind is kinds.JOBSET else 0.01
        self._collect(name, overlap)
        self.soon(0.2, self._reconcile)

    def _collect(self, name, seconds):
        for pod in self.pods.values():
            if labels_of(pod)["job"] == name:
                self.later(seconds, lambda pod: self.world.delete(pod, grace=None), pod)

    def _reconcile(self):
        for name, workload in self.workloads.items():
            run = self.run_of(name)
            stage = _SETUP if workload.setup and not workload.set_up else _FIRST
            own = (pod for pod in self.pods.values() if labels_of(pod)[_RUN] == run)
            running = [
                p for p in own if labels_of(p)[_STAGE] == _FIRST and phase_of(p) == "Running"
            ]
            if workload.later and len(running) == workload.first:
                stage = _LATER
            if run and (run, stage) not in self._handled:
                self._handled.add((run, stage))
                pace = self.world.random.choice((0.01, 1, 15 if stage == _LATER else 3))
                for pod in workload.pods(self.owner(name), stage):
                    pod = merge(pod, {"metadata": {"labels": {_RUN: run, _STAGE: stage}}})
                    self._create(pod, self.world.random.uniform(0, pace))

    def _create(self, pod, seconds):
        def create():
            if self.run_of(labels_of(pod)["job"]) == labels_of(pod)[_RUN]:
                if key_of(pod) in self.pods:  # the last run's pod of that name has yet to go
                    return self._create(pod, 3)
                self.world.create(pod)
            return None

        self.world.after(seconds, create)


def _any_owner(sim):
    owners = [owner for kind in _OWNERS for owner in sim.world.all(kind)]
    return sim.dice.choice(owners) if owners else None


def restart_a_workload(sim):
    if owner := _any_owner(sim):
        sim.checker.tally["owners restarted"] += 1
        sim.operators.restart(name_of(owner))


def delete_an_owner(sim):
    """Its user may submit it again under the same name."""
    if owner := _any_owner(sim):
        sim.checker.tally["owners deleted"] += 1
        sim.world.delete(owner)
        manifest = sim.operators.workloads[name_of(owner)].manifest
        if sim.dice.random() < 0.6:
            sim.world.after(sim.dice.choice((0, 2, 50)), lambda: sim.create(manifest))


def delete_a_pod(sim):
    if pods := sim.world.all(kinds.POD):
        sim.world.delete(sim.dice.choice(pods), grace=sim.dice.choice((0, None)))


class OwnerChecker:
    """It judges each decision by what that scheduler had been shown."""

    def __init__(self, world, operators):
        self.tally = Counter()
        self._world, self._operators = world, operators
        self._first_pod_at = {}  # by the UID of a workload
        self._apart = set()  # the names of workloads of which a pod rightly went alone
        self._victims = {}  # by pod name: its run, and the process that chose it
        self._spared = set()  # the runs of which a fault kept a victim from being evicted
        self._preemptors = {}  # by run: the process that last evicted for it
        world.on_decision.append(self._decided)
        world.on_reply.append(self._answered)
        world.server.observers.append(self._changed)

    def _changed(self, kind, old, new):
        if kind is kinds.POD and old is None:
            self._first_pod_at.setdefault(_owner_uid(new), self._world.now)
        elif kind is kinds.POD and new and node_of(new) and not node_of(old):
            self.tally["binds"] += 1
            free = _free(self._world.server.objects, {})[node_of(new)]
            assert free >= 0, f"{key_of(new)} overbooks {node_of(new)}"

    def _answered(self, replica, request, reply):
        if request.path.endswith("/eviction") and not reply.ok:
            self._spared.add(self._victims[request.path.split("/")[-2]][0])

    def _was_spared(self, pod):
        """Such a gang may have lost the room for its later pods."""
        run, replica = self._victims.get(name_of(pod), (None, None))
        own = labels_of(pod)[_RUN]
        return own in self._spared or (own == run and replica is not self._world.leader)

    def _decided(self, decision):
        pods = decision.view[kinds.POD]
        for key in [*decision.placed, *decision.victims]:
            assert key in pods, f"decided about {key}, which does not exist"
        if decision.placed:
            self._judge_placement(decision, pods[next(iter(decision.placed))])
            self._judge_held_room(decision)
        for member in filter(None, map(pods.get, decision.members)) if decision.victims else ():
            self._preemptors[labels_of(member)[_RUN]] = decision.replica
        for victim in map(pods.get, decision.victims):
            self.tally["evictions"] += 1
            self._victims[name_of(victim)] = labels_of(victim)[_RUN], decision.replica
            if self._is_whole_gang(victim, decision.view):
                left = [p for p in _members(victim, decision) if key_of(p) not in decision.victims]
                assert not left, f"the gang of {key_of(victim)} was torn"

    def _is_whole_gang(self, pod, view):
        return self._owner_in(view, pod) and labels_of(pod)["job"] not in self._apart

    def _owner_in(self, view, pod):
        """The pods of a LeaderWorkerSet do not tell its UID."""
        name = labels_of(pod)["job"]
        kind = self._operators.workloads[name].kind
        owner = view[kind].get(f"default/{name}")
        return owner and (kind is kinds.LEADER_WORKER_SET or uid_of(owner) == _owner_uid(pod))

    def _judge_placement(self, decision, pod):
        name = labels_of(pod)["job"]
        workload = self._operators.workloads[name]
        if not self._owner_in(decision.view, pod):
            self.tally["pods without an owner"] += 1
            self._apart.add(name)
            waited = self._world.now - self._first_pod_at[_owner_uid(pod)]
            patient = workload.vanished or waited >= _PATIENCE_SECONDS
            assert patient, f"{key_of(pod)} did not wait for its owner"
        elif uid_of(decision.view[workload.kind][f"default/{name}"]) != _owner_uid(pod):
            self._apart.add(name)  # it is taken for a pod of the owner's namesake
        if name in self._apart or labels_of(pod)[_STAGE] == _SETUP:
            return
        members = _members(pod, decision)
        stages = Counter(labels_of(member)[_STAGE] for member in members)
        assert stages[_FIRST] >= workload.first, f"{name} was placed in part"
        if workload.later and len(members) == len(decision.placed):
            self.tally["first stages"] += 1
            room = _room(decision.view, decision.placed, workload)
            assert room >= workload.later - stages[_LATER], f"{name} began, but the rest cannot fit"

    def _judge_held_room(self, decision):
        view, taker = decision.view, decision.view[kinds.POD][next(iter(decision.placed))]
        if decision.leaving:  # a preemptor may swap a later pod's room for that of its victims
            return
        running = (
            each for each in _members(taker, decision) if key_of(each) not in decision.placed
        )
        if any(map(self._was_spared, running)):  # both have begun, so one must wait
            return
        for pod in {_gang(pod): pod for pod in view[kinds.POD].values()}.values():
            workload = self._operators.workloads[labels_of(pod)["job"]]
            if not (workload.later and self._is_whole_gang(pod, view)) or _gang(pod) == _gang(
                taker
            ):
                continue
            members = _members(pod, decision)
            stages = Counter(labels_of(member)[_STAGE] for member in members)
            sound = all(
                labels_of(m)[_RUN] == self._operators.run_of(labels_of(m)["job"]) for m in members
            )
            chosen = any(name_of(member) in self._victims for member in members)
            # A new leader may have held that room for the restart of the gang's own victims.
            leader = self._preemptors.get(labels_of(pod)[_RUN], decision.replica)
            inherited = leader is not decision.replica
            if stages[_FIRST] == workload.first and sound and not (chosen or inherited):
                before, after = (_room(view, placed, workload) for placed in ({}, decision.placed))
                lacking = workload.later - stages[_LATER]
                taken = before >= lacking > after
                assert not taken, f"{key_of(taker)} took the room of {key_of(pod)}'s later pods"

    def keeps_the_promise(self, holders):
        """No queue states a quota here."""

    def at_rest(self):
        truth, pods = self._world.server.objects, defaultdict(list)
        for pod in self._world.all(kinds.POD):
            if not objects.is_finished(pod):
                pods[labels_of(pod)["job"]].append(pod)
        for name, own in pods.items():
            workload, bound = self._operators.workloads[name], sum(map(objects.holds_room, own))
            size = 1 if workload.setup and not workload.set_up else workload.first + workload.later
            for pod in filter(gangs.is_waiting, own):
                why = objects.condition_of(pod, "PodScheduled")
                assert why.get("status") == "False", f"{key_of(pod)} does not say why it waits"
            excused = name in self._apart or any(map(self._was_spared, own))
            assert bound in (0, size) or excused, f"{name} runs {bound} of {size} pods"
            waits = bound < size and _room(truth, {}, workload) >= size - bound
            assert not waits, f"{name} fits, but waits"


def _owner_uid(pod):
    return labels_of(pod)[_RUN].rpartition("-")[0]


def _gang(pod):
    """This is what the pod's own labels and references tell of its gang."""
    labels = labels_of(pod)
    if f"{w.LWS}name" in labels:
        return labels["job"]
    return _owner_uid(pod), labels.get(f"{w.JOBSET}restart-attempt"), labels[_STAGE] == _SETUP


def _members(pod, decision):
    return [
        other
        for key, other in decision.view[kinds.POD].items()
        if _gang(other) == _gang(pod)
        and (key in decision.placed or (gangs.is_member(other) and key not in decision.leaving))
    ]


def _free(view, placed):
    nodes = view[kinds.NODE].items()
    free = {name: objects.amount(node["status"]["allocatable"][build.GPU]) for name, node in nodes}
    for key, pod in view[kinds.POD].items():
        if key in placed or objects.holds_room(pod):
            free[placed.get(key) or node_of(pod)] -= objects.requests_of(pod)[build.GPU]
    return free


def _room(view, placed, workload):
    """How many more of the workload's pods would fit."""
    return sum(max(units, 0) // (1000 * workload.gpus) for units in _free(view, placed).values())


class Owners(Feature):
    faults = restart_a_workload, delete_an_owner


class OwnerSimulation(Simulation):
    options = " --owners"
    faults = (
        *(faults.stall_a_watch, faults.cut_a_watch, faults.crash) * 2,
        *(faults.restart_the_api_server, faults.freeze_the_leader, faults.start_a_standby),
        *(faults.cancel_a_job, faults.fail_a_pod, delete_a_pod),
    )

    def __init__(self, seed, trace=None):
        super().__init__(seed, trace, {Owners: 1.0, Priorities: 1.0})

    def _checker(self):
        self.operators = Operators(self.world)
        return OwnerChecker(self.world, self.operators)

    def _submit(self, name, seconds):
        dice, world = self.dice, self.world
        urgent = {"priorityClassName": dice.choice(("p1", "p2"))} if dice.random() < 0.3 else {}
        workload = self.operators.workloads[name] = draw(dice, name, **urgent)
        lag = dice.choice((0, 0, 0.5, 10, 40))

        def submit():
            if lag:
                self.checker.tally["owners seen late"] += 1
                world.stall(workload.kind, lag)
            self.create(workload.manifest)

        world.after(seconds, submit)

    def _delete_every_job(self, replicas):
        for kind in _OWNERS:
            self.world.delete(self.world.all(kind))
        super()._delete_every_job(replicas)
        for replica in replicas:
            held = vars(replica.core.store.resolver).items()
            kept = [name for name, value in held if isinstance(value, dict) and value]
            assert not kept, f"the resolver still has {kept}"
