"""Clusters with rules for long runs, whose jobs restart and lose nodes, and the checks on them."""

import json
import math
from collections import Counter, defaultdict
from datetime import datetime

from msgspec.structs import replace

from gangline.formats import kinds
from gangline.model.runs import RunRules
from tests.faults import faults, gangs, maintenance, objects
from tests.faults.actors import RUNS_FOR, owned_by
from tests.faults.api_server import parse
from tests.faults.features import Feature, Resources
from tests.faults.objects import annotations_of, dig, key_of, labels_of, name_of, node_of, uid_of
from tests.faults.queues import Queues
from tests.faults.search import Search, tenants
from tests.faults.simulation import _STORM_SECONDS, FEATURES, Simulation
from tests.faults.world import START
from tests.support import build

_PREFIX = "gangline.io/"
_ENDS_AT, _RUN_TIME = f"{_PREFIX}ends-at", f"{_PREFIX}run-time"
_HOLD_SECONDS = 40
_QUIET = START + _STORM_SECONDS + 300  # no fault of the storm is felt after this
_LIMIT_NOTICE = 300
# A rule's annotation, its field in the configuration, and the values that it is drawn from.
_RULES = {
    "give-back-after": ("give_back_seconds", (0, 5, 20)),
    "min-run-time": ("min_run_seconds", (0, 15, 50)),
    "eviction-notice": ("notice_seconds", (0, 5, 20)),
    "default-run-time": ("default_run_seconds", (0, 0, 0, 0, 0, 30, 150)),
    "max-run-time": ("max_run_seconds", (0, 0, 0, 0, 0, 0, 0, 80)),
    "spare-nodes": ("spare_nodes", (0, 0, 1)),
    "max-spare-nodes": ("max_spare_nodes", (0, 1, 2)),
}
_EDITS = {
    "run-time": ("5s", "1h", "soon", None),
    "spare-nodes": ("2", "64", None),
    "checkpoint-interval": ("1s", "9h"),
    "last-checkpoint": ("2001-01-01T00:00:00Z", "2999-01-01T00:00:00Z"),
    "ends-at": ("2999-01-01T00:00:00Z", None),
}
_DEAD = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}


def _annotated(**values):
    return {"metadata": {"annotations": {_PREFIX + name: v for name, v in values.items()}}}


def _draw_rules(dice):
    drawn = {name: dice.choice(values) for name, (_, values) in _RULES.items()}
    some = {n: f"{v}{'s' * ('nodes' not in n)}" for n, v in drawn.items() if dice.random() < 0.3}
    return _annotated(**some)


def _time(text):
    return datetime.fromisoformat(text).timestamp()


def _terms(pod):
    return json.loads(annotations_of(pod).get(f"{_PREFIX}bound-as", "{}"))


def _running_gangs(world):
    found = defaultdict(list)
    for pod in filter(objects.holds_room, world.all(kinds.POD)):
        if gangs.group_id(pod)[0] is not kinds.POD and objects.owner_of(pod):
            found[gangs.group_id(pod)].append(pod)
    return list(found.values())


# Faults


def restart_a_job(sim):
    """All its pods go, and its owner takes its time to make them again."""
    if running := _running_gangs(sim.world):
        pods = sim.dice.choice(running)
        sim.note(f"  {list(map(key_of, pods))}")
        sim.world.workloads.delays[objects.owner_of(pods[0])["name"]] = sim.dice.choice((1, 25, 60))
        sim.world.delete(pods, grace=sim.dice.choice((0, None)))
        return pods
    return []


def lose_a_node(sim):
    """Its pods are stuck until it comes back, or until somebody deletes it."""
    world, dice = sim.world, sim.dice
    names = [node_of(pod) for pods in _running_gangs(world) for pod in pods]
    node = names and world.get(kinds.NODE, dice.choice(names))
    if not node or name_of(node) in world.kubelets.dead:
        return
    name, seconds, taints = name_of(node), dice.choice((8, 30, 150)), node["spec"].get("taints", [])
    sim.note(f"  {name} for {seconds} s")

    def mark(ready, taints):
        conditions = [{"type": "Ready", "status": ready}]
        world.patch(node, {"spec": {"taints": taints}, "status": {"conditions": conditions}})

    def end():
        mark("True", taints) if dice.random() < 0.6 else world.delete(node)
        world.kubelets.revive(name)

    def evict():
        world.delete([pod for pod in world.all(kinds.POD) if node_of(pod) == name], grace=None)

    world.kubelets.dead.add(name)
    mark("Unknown", [*taints, _DEAD])
    world.after(3, evict)
    world.after(seconds, end)


def edit_a_run_annotation(sim):
    items = sim.world.all(sim.dice.choice((kinds.POD, kinds.POD, kinds.VOLCANO_GROUP)))
    name = sim.dice.choice(list(_EDITS))
    value = sim.dice.choice(_EDITS[name])
    # The checker would have to know that such a value makes a waiting job malformed.
    items = [each for each in items if value != "soon" or each["spec"].get("nodeName")]
    if items:
        sim.note(f"  {key_of(item := sim.dice.choice(items))}: {name}={value}")
        sim.world.patch(item, _annotated(**{name: value}))


def change_the_rules(sim):
    if queues := sim.world.all(kinds.QUEUE):
        sim.world.patch(queue := sim.dice.choice(queues), patch := _draw_rules(sim.dice))
        sim.note(f"  {key_of(queue)}: {patch}")


def delete_a_room_hold(sim):
    sim.world.delete(sim.world.all(kinds.ROOM_HOLD)[:1])


class LongRuns(Feature):
    faults = (
        *(restart_a_job, lose_a_node, edit_a_run_annotation) * 2,
        change_the_rules,
        delete_a_room_hold,
    )

    def __init__(self):
        self.tally, self.features = Counter(), []
        self._bound = {}  # by pod UID: when its place was decided, and its time limit then
        self._told = defaultdict(list)  # by pod UID: when it got notice, and how much was due
        self._whole_at = {}  # by group: when it last had its minimum
        self._restarts = []  # each has a time and the pods that went
        self._evicted = set()  # the UIDs of victims
        self._expired = Counter()  # by pod name

    def start(self, world):
        self._world, dice = world, world.random
        self._defaults = {name: dice.choice(values) for name, (_, values) in _RULES.items()}
        rules = RunRules(**{_RULES[name][0]: value for name, value in self._defaults.items()})
        world.policy = replace(world.policy, rules=rules, restart_hold_seconds=_HOLD_SECONDS)
        world.kubelets.enforces_deadlines = True
        world.on_decision.append(self._decided)
        world.on_request.append(self._requested)
        world.server.observers.insert(0, self._changed)
        world.after(0, self._give_queues_rules)

    def _give_queues_rules(self):
        for queue in self._world.all(kinds.QUEUE):
            self._world.patch(queue, _draw_rules(self._world.random))

    def furnish(self, dice, nodes):
        nodes[:] = [build.node(f"n{i}", gpus=4, cpu=8) for i in range(dice.choice((2, 3, 3, 4)))]
        return []

    def dress(self, dice, draft):
        if draft.name == "long" and dice.random() < 0.8:
            draft.add(group={"spec": {"minMember": 2}})
        if draft.name == "long" or dice.random() < 0.3:
            draft.size, draft.gpus = 2, 4
            draft.add(owned_by(dice.choice(("Job", "Job", "ReplicaSet")), draft.name))
            draft.add(_annotated(**{"spare-nodes": dice.choice("012")}))
        elif dice.random() < 0.5:
            draft.size = 1
        if dice.random() < 0.2:
            draft.add(_annotated(**{"checkpoint-interval": "20s"}))

    # The rules, as docs/long-runs.md gives them

    def _rule(self, name, queue, view):
        stated = (annotations_of(each).get(_PREFIX + name) for each in gangs.lineage(queue, view))
        text = next(filter(None, stated), None)
        return float(text.removesuffix("s")) if text else self._defaults[name]

    def _is_sound(self, queue, view):
        path = list(gangs.lineage(queue, view))
        rooted = not path[-1]["spec"].get("parent") if path else queue == "default"
        return rooted and not any(gangs.BROKEN in labels_of(each) for each in path)

    def _stated(self, pod, view):
        items = (item for item in (pod, gangs.group_of(pod, view)) if item)
        text = next(filter(None, (annotations_of(each).get(_RUN_TIME) for each in items)), "0s")
        seconds = 3600 if text == "1h" else float(text.removesuffix("s"))
        return min(filter(None, (seconds, pod["spec"].get("activeDeadlineSeconds"))), default=0)

    def _limit(self, stated, queue, view):
        default, most = (self._rule(f"{n}-run-time", queue, view) for n in ("default", "max"))
        return min(filter(None, (stated or default, most))) if default or most else 0

    def time_limit(self, pod, view):
        return self._limit(self._stated(pod, view), gangs.queue_of(pod, view), view)

    def _began(self, pod):
        """A start is known to the second, and is the Binding's until the kubelet has said."""
        return _terms(pod).get("began") or int(self._bound.get(uid_of(pod), [0])[0])

    def _end(self, pod, view):
        _, stated, limit = self._bound.get(uid_of(pod), (0, 0, 0))
        present = self._limit(stated, gangs.queue_of(pod, view), view)
        return self._began(pod) + max(limit, present) if limit and present else math.inf

    def forbids(self, pod, node, view):
        most = self._rule("max-run-time", gangs.queue_of(pod, view), view)
        enforced = pod["spec"].get("activeDeadlineSeconds", math.inf)
        too_long = most and self._stated(pod, view) > most and enforced > most
        return "it states too long a run" if too_long else None

    def doubts(self, members, taken, used, view):
        """Held room is not free, and its queue pays for it."""
        for hold in (each["spec"] for each in view[kinds.ROOM_HOLD].values()):
            places = hold.get("places", ())
            if {place["node"] for place in places} & set(map(node_of, members)):
                return True
            if places and any(isinstance(slot[0], Queues) for slot in taken):
                return True
        return any(
            self.forbids(p, None, view)
            for p in gangs.peers_of(members[-1], view)
            if gangs.is_waiting(p)
        )

    # Decisions

    def _decided(self, decision):
        view, pods, now = decision.view, decision.view[kinds.POD], self._world.now
        view[gangs.BOUND_IN] = self.checker.bound_in
        self._evicted.update(uid_of(pods[key]) for key in decision.victims)
        if placed := [pods[key] for key in decision.placed]:
            queue = gangs.queue_of(placed[0], view)
            for pod in placed:
                stated = self._stated(pod, view)
                self._bound[uid_of(pod)] = now, stated, self._limit(stated, queue, view)
            self._judge_use_of_spares(decision, placed, queue)
            self._judge_use_of_held_room(decision, placed)
        if decision.purpose not in ("GivenBack", "TimeLimit"):
            for key in decision.victims:
                self._judge_minimum_run_time(pods[key], view)

    def _judge_minimum_run_time(self, victim, view):
        queue, terms = gangs.queue_of(victim, view), _terms(victim)
        lent = terms.get("borrowed") or terms.get("backfilledUntil", math.inf) <= self._world.now
        if self._is_sound(queue, view) and not lent:
            least = self._rule("min-run-time", queue, view)
            began = min(map(self._began, filter(objects.holds_room, gangs.peers_of(victim, view))))
            self.tally["victims with a minimum run time"] += bool(least)
            early = self._world.now < began + least
            assert not early, f"{key_of(victim)} is evicted within its minimum run time"

    def _judge_use_of_spares(self, decision, placed, queue):
        view, nodes = decision.view, set(decision.placed.values())
        taken = [spare for spare in decision.spares if spare.node in nodes]
        if decision.borrowed:
            self.tally["spares lent"] += bool(taken)
            alone = len(decision.members) == 1 and not gangs.is_protected(placed[0], view)
            assert alone or not taken, f"a spare was lent to {decision.members}"
        elif taken:
            self.tally["spares taken back"] += 1
            assert all(each.queue == queue for each in taken), "it took another queue's spare"
            assert gangs.group_id(placed[0])[0] is not kinds.POD, "a lone pod took a spare"
        queues = next((each for each in self.features if isinstance(each, Queues)), None)
        if not (queues and decision.spares) or (taken and not decision.borrowed):
            return
        on_nodes = [
            p | {"spec": p["spec"] | {"nodeName": decision.placed[key_of(p)]}} for p in placed
        ]
        asked = Search([queues]).usage(on_nodes, view)
        used = Search([queues]).usage(tenants(view), view) + asked
        for slot in (slot for slot in asked if not slot[2]):
            # A gang that has begun may grow on the quota of its queue's spares, which then go.
            own = len(decision.members) > 1 and not decision.borrowed
            spares = (e for e in decision.spares if not (own and e.queue == queue))
            paid = sum(e.gpus for e in spares if slot[1] in gangs.path_of(e.queue, view))
            within = used[slot] + paid <= queues.capacity(slot, view)
            assert within, f"queue {slot[1]} passes its cap, with its spares"

    def watch_restart(self, pods):
        """Nothing else goes wrong meanwhile, so only the rules may excuse the loss of its room."""
        truth = self._world.server.objects | {gangs.BOUND_IN: {}}
        peers = gangs.peers_of(pods[0], truth)
        whole = gangs.group_of(pods[0], truth) and len(pods) == gangs.minimum_of(pods[0], truth)
        service = objects.owner_of(pods[0])["kind"] == "ReplicaSet"
        lent = any({"borrowed", "backfilledUntil"} & _terms(pod).keys() for pod in pods)
        fit = all(objects.phase_of(p) == "Running" and not objects.is_terminating(p) for p in pods)
        spared = not self._evicted & set(map(uid_of, pods))
        alone = set(map(key_of, peers)) <= set(map(key_of, pods))
        if whole and fit and spared and alone and not (service or lent):
            self._restarts.append((self._world.now, pods))

    def _judge_use_of_held_room(self, decision, placed):
        view, now = decision.view, self._world.now
        for restart in list(self._restarts):
            at, lost = restart
            queue, priority = (_terms(lost[0]).get(name, 0) for name in ("queue", "priority"))
            others = [p for p in view[kinds.POD].values() if gangs.is_waiting(p)]
            if (
                now >= at + _HOLD_SECONDS
                or gangs.group_id(placed[0]) == gangs.group_id(lost[0])
                or any(
                    gangs.queue_of(p, view) != queue or gangs.priority_of(p, view) > priority
                    for p in others
                    if gangs.group_id(p) != gangs.group_id(lost[0])
                )
            ):
                self.tally["restarts in held room"] += now < at + _HOLD_SECONDS
                self._restarts.remove(restart)
                continue
            search = Search([each for each in self.features if isinstance(each, Resources)])
            on_nodes = [
                p | {"spec": p["spec"] | {"nodeName": decision.placed[key_of(p)]}} for p in placed
            ]
            present = {uid_of(pod): pod for pod in (*lost, *tenants(view), *on_nodes)}
            used = search.usage(present.values(), view)
            for slot in search.usage(on_nodes, view).keys() & search.usage(lost, view).keys():
                free = used[slot] <= slot[0].capacity(slot, view)
                assert free, (
                    f"{key_of(placed[0])} took the room of {key_of(lost[0])}, which restarts"
                )

    def judge_upkeep(self, decision):
        judge = {"GivenBack": self._judge_give_back, "TimeLimit": self._judge_time_limit}
        if decision.purpose not in judge:
            return False
        victims = [decision.view[kinds.POD][key] for key in decision.victims]
        queue = gangs.queue_of(victims[0], decision.view)
        assert self._is_sound(queue, decision.view), f"nobody knows the rules of queue {queue}"
        judge[decision.purpose](decision, victims, queue)
        return True

    def _judge_give_back(self, decision, victims, queue):
        view, name = decision.view, gangs.group_id(victims[0])
        patience = self._rule("give-back-after", queue, view)
        assert patience, f"{name[1]} is given back, although its queue gives back nothing"
        assert all(map(objects.owner_of, victims)), f"{name[1]} is given back with a bare pod"
        peers = [p for p in gangs.peers_of(victims[0], view) if key_of(p) not in decision.leaving]
        whole = sum(map(gangs.is_member, peers)) >= gangs.minimum_of(victims[0], view)
        assert not whole, f"{name[1]} is given back, although it is whole"
        # During the storm, the leader may not have seen that it was whole for a while.
        since = max(self._bound.get(uid_of(pod), [0])[0] for pod in victims)
        if self._whole_at.get(name, 0) > _QUIET:
            since = max(since, self._whole_at[name])
        assert self._world.now >= since + patience, f"{name[1]} is given back too soon"

    def _judge_time_limit(self, decision, victims, queue):
        view, now = decision.view, self._world.now
        due = [pod for pod in victims if self._end(pod, view) <= now]
        gone = {*map(key_of, due), *decision.leaving}
        left = [p for p in gangs.peers_of(victims[0], view) if key_of(p) not in gone]
        broken = sum(map(gangs.is_member, left)) < gangs.minimum_of(victims[0], view)
        early = not due or (len(due) < len(victims) and not broken)
        assert not early, f"{decision.victims} are ended before their limit"
        if all(self._bound[uid_of(p)][0] > _QUIET and not _terms(p).get("began") for p in due):
            notice = self._rule("eviction-notice", queue, view) or _LIMIT_NOTICE
            slack = 60 + 2 * notice * any(len(self._told[uid_of(pod)]) > 1 for pod in victims)
            # A Binding may wait minutes for a node's lock. The slack covers an ordinary start.
            slack += max(0, *(self._started(pod) - self._began(pod) - 30 for pod in due))
            late = now > max(self._end(pod, view) for pod in due) + slack
            assert not late, f"{decision.victims} are ended long after their limit"

    # Writes

    def _requested(self, replica, request):
        is_notice = request.method == "PATCH" and f'{_ENDS_AT}":"'.encode() in request.body
        is_eviction = request.path.endswith("/eviction") and b'"All"' not in request.body
        if not (is_notice or is_eviction):
            return
        view, now = replica.view(), self._world.now
        pod = view[kinds.POD].get(parse(request.path)[1])
        queue = pod and _terms(pod).get("queue")
        if not queue:
            return
        notice = self._rule("eviction-notice", queue, view) * self._is_sound(queue, view)
        if is_notice:
            self._told[uid_of(pod)].append((now, notice))
            return
        decision = self.checker.decision_against(pod)
        if decision is None or decision.purpose == "GivenBack" or _terms(pod).get("borrowed"):
            return
        notice = min(notice, self._rule("eviction-notice", queue, decision.view))
        if notice and self._is_sound(queue, decision.view):
            self.tally["evictions after notice"] += 1
            told = list(self._told[uid_of(pod)])
            for peer in gangs.peers_of(pod, decision.view):  # if it joined them afterwards
                told += [e for e in self._told[uid_of(peer)] if e[0] <= self._started(pod) + 2]
            served = any(at + min(notice, then) <= now + 1 for at, then in told)
            assert served, f"{key_of(pod)} is evicted before its notice has run out"

    def _started(self, pod):
        bound = objects.condition_of(pod, "PodScheduled").get("lastTransitionTime")
        return _time(dig(pod, "status", "startTime") or bound)

    def _changed(self, kind, old, new):
        if kind is not kinds.POD or not old:
            return
        truth = self._world.server.objects
        if gangs.is_member(old) and not (new and gangs.is_member(new)):
            peers = [p for p in gangs.peers_of(old, truth) if uid_of(p) != uid_of(old)]
            if 1 + sum(map(gangs.is_member, peers)) >= gangs.minimum_of(old, truth):
                self._whole_at[gangs.group_id(old)] = self._world.now
        if new and dig(new, "status", "reason") == "DeadlineExceeded" != dig(
            old, "status", "reason"
        ):
            self._expired[name := name_of(new).partition(".")[0]] += 1
            if self._expired[name] > 1 and (
                owner := objects.owner_of(new)
            ):  # its retries are spent
                self._world.workloads.ended.add(owner["name"])

    def judge_write(self, kind, old, new, truth):
        spec = new["spec"] if kind is kinds.ROOM_HOLD and new else {}
        for place in spec.get("places", ()) if spec.get("reason") == "Restart" else ():
            ends = _time(place["until"]) <= self._world.now + _HOLD_SECONDS + 1
            assert ends, f"the room of {spec['job']} is held for too long"
        grown = len(spec.get("places", ())) > len(dig(old, "spec", "places", default=()))
        if grown and self._world.now > _QUIET:
            # A pod that was placed while the record was on its way may have had the spare's quota.
            since = self._world.now - 2 * self._world.network.jitter - 0.3
            pods = [p for p in tenants(truth) if self._bound.get(uid_of(p), [0])[0] < since]
            passed = list(self._caps_passed([spec], pods, truth))
            assert not passed, passed[0]

    # At rest

    def _overdue(self, view):
        view = view | {gangs.BOUND_IN: self.checker.bound_in}
        for pod in filter(objects.holds_room, view[kinds.POD].values()):
            if self._is_sound(gangs.queue_of(pod, view), view) and self._end(pod, view) < math.inf:
                yield pod, self._end(pod, view)

    def has_timer(self, view):
        return any(self._world.now < end + 2 * _LIMIT_NOTICE for _, end in self._overdue(view))

    def leaks(self, view):
        for pod, _ in self._overdue(view):
            yield f"{key_of(pod)}, which runs past its limit"
        for pod in filter(objects.holds_room, view[kinds.POD].values()):
            if annotations_of(pod).get(_ENDS_AT, "2999") < "2999":
                yield f"the notice of {key_of(pod)}"
        running = {
            gangs.queue_of(p, view) for p in tenants(view) if gangs.group_id(p)[0] is not kinds.POD
        }
        for spec in (each["spec"] for each in view[kinds.ROOM_HOLD].values()):
            allowed = sum(
                self._rule(n, spec["queue"], view) for n in ("spare-nodes", "max-spare-nodes")
            )
            known = spec["reason"] == "Spare" and self._is_sound(spec["queue"], view)
            if known and (spec["queue"] not in running or len(spec["places"]) > allowed):
                yield f"the spares of {spec['job']}"
        specs = [each["spec"] for each in view[kinds.ROOM_HOLD].values()]
        yield from self._caps_passed(specs, tenants(view), view)
        for pods in _running_gangs(self._world):
            if self._should_be_given_back(pods[0], view):
                yield f"the broken gang of {key_of(pods[0])}"

    def _caps_passed(self, specs, pods, view):
        paid = Counter()
        for spec in (each for each in specs if each["reason"] == "Spare"):
            gpus = sum(place["charge"].get(build.GPU, 0) for place in spec["places"])
            paid.update(dict.fromkeys(gangs.path_of(spec["queue"], view), gpus))
        for queues in (each for each in self.features if isinstance(each, Queues)):
            used = Search([queues]).usage(pods, view)
            for name, gpus in paid.items():
                slot = queues, name, ""
                if gpus and used[slot] + gpus > queues.capacity(slot, view):
                    yield f"queue {name} passes its cap, with its spares"

    def _should_be_given_back(self, pod, view):
        peers, queue = gangs.peers_of(pod, view), gangs.queue_of(pod, view)
        budgets = (each["spec"]["selector"] for each in view[kinds.BUDGET].values())
        return (
            self._whole_at.get(gangs.group_id(pod), 0) > _QUIET
            and self._is_sound(queue, view)
            and self._rule("give-back-after", queue, view)
            and gangs.group_of(pod, view)
            and sum(map(gangs.is_member, peers)) < gangs.minimum_of(pod, view)
            and any(map(gangs.is_waiting, peers))
            and all(map(objects.owner_of, peers))
            and not any(objects.selects(each, pod) for each in budgets)
        )


# With as many other features as usual, few gangs would get to run.
_SHARES = {LongRuns: 1.0} | {
    each: 1.0 if share == 1 else share / 4 if each.__module__ == maintenance.__name__ else share / 2
    for each, share in FEATURES.items()
}


class LongRunSimulation(Simulation):
    """After the storm, when nothing excuses a failure, a gang restarts and then loses a node."""

    options = " --long-runs"

    def __init__(self, seed, trace=None, shares=_SHARES):
        super().__init__(seed, trace, shares)
        self.runs = self.features[0]
        self.runs.features, self.runs.checker = self.features, self.checker
        for each in self.features:
            if isinstance(each, maintenance.Windows):
                each.time_limit = self.runs.time_limit

    def _storm(self):
        world, dice = self.world, self.dice
        super()._storm()
        world.run(_QUIET - 10 - world.now)
        for pod in world.all(kinds.POD):  # to make room
            if labels_of(pod).get("job") not in self._cancelled and dice.random() < 0.5:
                self.cancel(pod)
        self._submit("long", 11)
        self._submit("k0", 25)
        world.run(33)
        if pods := restart_a_job(self):
            self.runs.watch_restart(pods)
            options = {"queue": _terms(pods[0]).get("queue"), "annotations": {RUNS_FOR: "25"}}
            for name in (f"rival{index}" for index in range(3)):
                self.create(build.pod(name, gpus=4, labels={"job": name}, **options))
        world.run(4)
        if dice.random() < 0.3:
            faults.crash(self)
        world.run(65)
        self._submit("k1", 0)
        self._submit("k2", 12)
        world.run(10)
        lose_a_node(self)

    def run(self):
        super().run()
        self.checker.tally += self.runs.tally
        return self
