"""One seed: a random cluster and jobs, a storm of faults, and a calm in which all must heal."""

from contextlib import suppress

from msgspec.structs import replace

from gangline.formats import kinds
from gangline.model.policy import Policy
from tests.faults import (
    clusters,
    devices,
    faults,
    features,
    gangs,
    jobs,
    maintenance,
    memory,
    objects,
    opportunists,
    past_use,
    queues,
    storage,
    tenants,
)
from tests.faults.actors import RUNS_FOR, owned_by
from tests.faults.api_server import RefusedError, kind_of
from tests.faults.checker import Checker
from tests.faults.features import Draft
from tests.faults.objects import key_of, labels_of, node_of
from tests.faults.patches import merge
from tests.faults.replica import Replica
from tests.faults.world import START, World
from tests.support import build
from tests.support.scene import ALL_IN_SLICES

# Each with the share of seeds that have it.
PLAIN = {
    features.Resources: 1.0,
    features.Priorities: 0.8,
    queues.Queues: 0.6,
    features.Selectors: 0.3,
    features.Budgets: 0.3,
    features.Topology: 0.3,
    features.RunTimes: 0.3,
    features.HostPorts: 0.2,
    features.Affinity: 0.25,
    devices.Shares: 0.25,
    devices.CardQuota: 0.4,
    devices.Claims: 0.25,
    storage.Volumes: 0.2,
    jobs.Jobs: 0.15,
}
FEATURES = {
    clusters.Pools: 0.5,
    clusters.Taints: 0.25,
    queues.QueueTrees: 0.6,
    clusters.ElasticGangs: 0.4,
    **PLAIN,
    clusters.ScatteredUse: 0.25,
    tenants.Tenants: 0.35,
    maintenance.Windows: 0.2,
    maintenance.BadNodes: 0.2,
    opportunists.Opportunists: 0.3,
}
_STORM_SECONDS = 60
_REST_SECONDS = 500  # longer than any back-off that so short a storm can build up
_MOST_RESTS = 30
_MOST_LATE_RECLAIMS = 3  # a queue may become able to reclaim only once its past is forgotten
_FRESH_SECONDS = 30
_REPORTS = ("/events", "/podgroups", "/queues", "/hypernodes")
_WORK = (
    *(kinds.VOLCANO_CRON_JOB, kinds.JOB_FLOW),
    *(kinds.VOLCANO_JOB, kinds.MPI_JOB, kinds.BATCH_JOB),
    *(kinds.POD, kinds.VOLCANO_GROUP, kinds.COSCHEDULING_GROUP, kinds.NATIVE_GROUP),
)


class SeedFailedError(AssertionError):
    pass


class Simulation:
    options = ""  # of the command that replays it
    faults = faults.FAULTS

    def __init__(self, seed, trace=None, shares=FEATURES):
        self.seed, self._trace = seed, trace
        self.world = world = World(seed=seed)
        self.dice = dice = world.random
        world.policy = Policy(
            reservations=dice.choice((0, 2)),
            reserve_after_seconds=dice.choice((5, 30, 300)),
            order_by_size=seed % 3 != 2,
        )
        remembers = seed % 5 in (1, 3) and shares is FEATURES
        if remembers:
            world.policy = replace(world.policy, half_life_seconds=past_use.HALF_LIFE)
        if seed % 4 == 3:
            world.limits = ALL_IN_SLICES
        everything = dice.random() < 0.02
        drawn = [
            feature for feature, share in shares.items() if dice.random() < share or everything
        ]
        replaced = [feature.replaces for feature in drawn]
        self.features = [feature() for feature in drawn if feature not in replaced]
        self.checker = self._checker()
        self.past_use = past_use.PastUse(world, self.checker) if remembers else None
        self.manifests = {}  # by kind and key, to create them again
        self._cancelled = set()
        self._moved_at = world.now
        self._stormy = True
        world.server.observers.append(self._changed)

    def _checker(self):
        return Checker(self.world, self.features)

    def run(self):
        try:
            self._furnish()
            self._storm()
            self._calm()
        except Exception as error:
            raise SeedFailedError(
                f"seed {self.seed} at {self.world.now - START:.3f} s: {error}\n"
                f"replay it with: python -m tests.faults {self.seed}{self.options} --trace"
            ) from error
        return self

    def note(self, text):
        if self._trace:
            self._trace(f"{self.world.now - START:9.3f} {text}")

    def create(self, *manifests):
        for manifest in build.flatten(manifests):
            self.manifests[kind_of(manifest), key_of(manifest)] = manifest
            if labels_of(manifest).get("job") not in self._cancelled:
                with suppress(RefusedError):
                    self.world.create(manifest)

    def cancel(self, pod):
        """Its user deletes the whole job."""
        world, name = self.world, labels_of(pod).get("job")
        self.note(f"  {name} is cancelled")
        self._cancelled.add(name or "")
        world.workloads.ended.add(name)
        for kind, items in list(world.server.objects.items()):
            for key, item in list(items.items()):
                if labels_of(item).get("job") == name if name else item is pod:
                    world.server.delete(kind, key)

    def _changed(self, kind, old, new):
        moved = kind is kinds.POD and (not (old and new) or node_of(old) != node_of(new))
        if moved or (kind is kinds.VOLCANO_GROUP and not old):  # which is overdue minutes later
            self._moved_at = self.world.now

    # The storm

    def _furnish(self):
        dice = self.dice
        nodes = [
            build.node(f"n{i}", gpus=dice.choice((4, 8)), cpu=8)
            for i in range(dice.choice((1, 2, 2, 3, 4)))
        ]
        furniture = [feature.furnish(dice, nodes) for feature in self.features]
        for feature in self.features:
            feature.start(self.world)
        self.create(nodes, furniture)

    def _storm(self):
        world, dice = self.world, self.dice
        spoilt = dice.choice((0, 0.05, 0.15, 0.3))
        rejected, stuck = (dice.choice((0, 0.05, 0.3)) for _ in range(2))
        kinds_of_fault = dice.sample(self.faults, dice.randint(2, len(self.faults)))
        own_faults = [fault for feature in self.features for fault in feature.faults]
        kinds_of_fault += own_faults

        def chance(rate):
            return self._stormy and dice.random() < rate

        def strike(among=kinds_of_fault):
            fault = dice.choice(among)
            self.note(fault.__name__.replace("_", " "))
            fault(self)

        def interrupt(replica, request):
            """The worst moment for a fault is the middle of a sequence of writes."""
            if chance(0.01 if request.method == "PATCH" or "/events" in request.path else 0.1):
                world.after(dice.choice((0, 0.001, 0.003)), strike)

        def spoil(request):
            about_room = not any(part in request.path for part in _REPORTS)
            return faults.spoil(dice, request) if chance(spoilt * (1 + about_room)) else None

        world.network.jitter = dice.choice((0.01, 0.1, 2))
        world.network.rules.append(spoil)
        world.kubelets.start_seconds = dice.choice((1, 1, 10))
        world.kubelets.rejects = lambda pod: chance(rejected / 2)
        world.kubelets.lingers = lambda pod: dice.choice((20, 200)) if chance(stuck) else 0
        world.on_request.append(interrupt)
        for index in range(dice.randint(3, 7)):
            self._submit(f"j{index}", max(dice.uniform(-15, _STORM_SECONDS - 10), 0))
        for _ in range(dice.randint(1, 6)):
            world.after(dice.uniform(0.1, _STORM_SECONDS), strike)
        for _ in range(dice.randint(1, 4) if own_faults else 0):
            world.after(dice.uniform(0.1, _STORM_SECONDS), lambda: strike(own_faults))
        world.run(_STORM_SECONDS)
        self._stormy = False
        self.note("the storm is over")

    def _submit(self, name, seconds):
        dice = self.dice
        size, gpus = dice.choice((1, 1, 2, 2, 2, 3, 4)), dice.choice((0, 1, 2, 4, 4, 4))
        draft = Draft(name, size, gpus, seconds)
        label = {"metadata": {"labels": {"job": name}}}
        draft.add(label, label)
        if dice.random() < 0.3:
            draft.add({"metadata": {"annotations": {RUNS_FOR: dice.choice(("5", "25", "80"))}}})
        if owner := dice.choice((None, "Job", "Job", "ReplicaSet")):
            draft.add(owned_by(owner, name))
        for feature in self.features:
            feature.dress(dice, draft)
        for manifest in manifests_of(dice, draft):
            late = dice.choice((0, 0, 0, dice.random()))
            self.world.after(seconds + late, lambda manifest=manifest: self.create(manifest))

    # The calm

    def _calm(self):
        world = self.world
        for _ in range(_MOST_LATE_RECLAIMS):
            self._rest()
            self.checker.at_rest()
            if self.past_use:
                self.past_use.at_rest()
            sent, reclaims = len(world.network.sent), self.checker.tally["reclaims"]
            world.run(_REST_SECONDS)
            if not (self.past_use and self.checker.tally["reclaims"] > reclaims):
                break
        # Past use grows for as long as pods run, so its record is saved now and then.
        more = [each for each in world.network.sent[sent:] if "/usagerecords/" not in each[1].path]
        more = [e for e in more if e[1].method != "DELETE" or "/roomholds/" not in e[1].path]
        assert not more, f"it never stops writing: {more[-1]}"
        old = self._compare_with_a_fresh_process()
        self._delete_every_job(old)

    def _compare_with_a_fresh_process(self):
        """Returns the old processes, which sleep meanwhile."""
        world, before = self.world, self._verdicts()
        old = list(world.replicas)
        # The model's owners have no objects. While a new process asks for one, others may pass.
        delayed = any(
            objects.owner_of(pod) and gangs.group_id(pod)[0] is kinds.POD
            for pod in filter(gangs.is_waiting, world.all(kinds.POD))
        ) and any("QueueOrder" in _why(pod) for pod in world.all(kinds.POD))
        for replica in old:
            replica.paused_until = world.now + _FRESH_SECONDS + 1
        self.note("a fresh process takes over")
        world.replicas.insert(0, Replica(world))
        world.leader.lead()
        world.run(_FRESH_SECONDS)
        after = self._verdicts()
        differing = {key: (before.get(key), after.get(key)) for key in sorted(before | after)}
        differing = {key: pair for key, pair in differing.items() if pair[0] != pair[1]}
        assert delayed or not differing, f"a fresh process decides otherwise: {differing}"
        if self.past_use:
            self.past_use.compare(old[0].core, world.core)
        world.replicas.pop(0).alive = False
        return old

    def _delete_every_job(self, replicas):
        world = self.world
        self.note("every job is deleted")
        world.workloads.ended.update(labels_of(pod).get("job") for pod in world.all(kinds.POD))
        for kind in _WORK:
            world.delete(world.all(kind))
        world.run(_REST_SECONDS)
        if world.all(kinds.ROOM_HOLD):  # a place in line is looked at every ten minutes
            assert not world.run(_REST_SECONDS).all(kinds.ROOM_HOLD), "a hold has no end"
        for replica in replicas:
            kept = sorted(set(memory.remembered(replica.core)))
            assert not kept, f"what has gone is still remembered: {kept}"

    def _rest(self):
        """Until no group comes, and no pod comes, goes or is bound. Jobs that hold room meanwhile
        are cancelled, as the pods that they wait for never end.
        """
        world = self.world
        for _ in range(_MOST_RESTS):
            world.run(_REST_SECONDS)
            timed = any(feature.has_timer(world.server.objects) for feature in self.features)
            if world.now - self._moved_at >= _REST_SECONDS and not timed:
                waiting = filter(gangs.is_waiting, world.all(kinds.POD))
                holders = [pod for pod in waiting if "reserved on" in _why(pod)]
                self.checker.keeps_the_promise(holders)
                if not holders:
                    return
                self.cancel(holders[0])
                self._moved_at = world.now - 1
        raise AssertionError("pods keep coming and going")

    def _verdicts(self):
        return {
            key_of(pod): (
                objects.uid_of(pod),
                node_of(pod) or ("waits" if _why(pod) else ""),
                objects.is_terminating(pod),
            )
            for pod in self.world.all(kinds.POD)
        }


def _why(pod):
    return objects.condition_of(pod, "PodScheduled").get("message", "")


def manifests_of(dice, draft):
    """A lone pod, or a gang under any PodGroup API."""
    name, size = draft.name, draft.size
    group = merge(build.group(name, dice.choice((size, size, max(size - 1, 1)))), draft.group)
    styles = "volcano", "volcano", "coscheduling", "native", "lone" if size == 1 else "volcano"
    style = dice.choice(styles)
    manifests = [] if style == "lone" else [group]
    if style == "coscheduling":
        group["apiVersion"] = kinds.COSCHEDULING_GROUP.api_version
        group["spec"] = {"minMember": group["spec"]["minMember"]}
        draft.add({"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": name}}})
    elif style == "native":
        minimum = dice.choice((group["spec"]["minMember"],) * 3 + (None,))
        mode = dice.choice(("single", "all")) if minimum == size else "single"
        native = build.native_group(name, minimum, disruptionMode={mode: {}})
        manifests = [merge(native, {"metadata": group["metadata"]})]
        draft.add({"spec": {"schedulingGroup": {"podGroupName": name}}})
    cpus = dice.choice(((1,), (2,), (1, 3)))
    for index in range(size):
        pod = build.pod(
            f"{name}-{index}",
            gpus=draft.gpus,
            cpu=cpus[index % len(cpus)],
            group=name if style == "volcano" else None,
        )
        pod = merge(merge(pod, draft.pod), draft.own.get(index, {}))
        main = merge(pod["spec"]["containers"][0], pod.pop("container", {}))
        manifests.append(merge(pod, {"spec": {"containers": [main]}}))
    return [*draft.needs, *manifests]
