"""Windows and bad nodes, and the checks that nothing is bound against them."""

import math
from collections import Counter
from datetime import datetime

from msgspec.structs import replace

from gangline.formats import kinds
from gangline.model.maintenance import BadNodes as Settings
from gangline.model.maintenance import FailureRule
from tests.faults import gangs, objects
from tests.faults.clusters import MODEL
from tests.faults.features import Feature
from tests.faults.objects import annotations_of, dig, key_of, labels_of, name_of, node_of
from tests.faults.queues import is_ready
from tests.faults.world import START
from tests.support import build

_GRACE = 30
_EXCLUDE_SECONDS = 40
_SEEN_WITHIN = 400  # a failure has been seen by then, and its exclusion has ended


def _time(text):
    return datetime.fromisoformat(text).timestamp()


def _draw_window(dice, name, now, nodes):
    start = int(now) + dice.choice((-5, 5, 20, 50, 90))
    where = dice.choice(
        (
            {"nodeNames": [name_of(dice.choice(nodes))]},
            {"nodeSelector": {"matchLabels": {"side": dice.choice("ab")}}},
            {"allNodes": True},
        )
    )
    use = dice.choice(({}, {}, {"queue": "default"}))
    lead = dice.choice(({}, {"leadTime": "10s"}))
    spec = where | use | lead | {"evict": dice.random() < 0.6}
    return build.window(name, start, start + dice.choice((10, 60, 200)), **spec)


def book_a_window(sim):
    if nodes := sim.world.all(kinds.NODE):
        sim.create(_draw_window(sim.dice, f"w{sim.world.server.version}", sim.world.now, nodes))


def malform_a_window(sim):
    if windows := sim.world.all(kinds.NODE_WINDOW):
        sim.world.patch(sim.dice.choice(windows), {"spec": {"warnBefore": "soon"}})


class Windows(Feature):
    faults = book_a_window, book_a_window, malform_a_window

    def start(self, world):
        self._world = world

    def time_limit(self, pod, view):
        """Rules for long runs replace this. It is 0 for none."""
        return 0

    def furnish(self, dice, nodes):
        for node in nodes:
            node["metadata"]["labels"]["side"] = dice.choice("ab")
        return [_draw_window(dice, "w", START, nodes)]

    def dress(self, dice, draft):
        stated = {"metadata": {"annotations": {"gangline.io/run-time": "10s"}}}
        draft.add(dice.choice(({}, stated, {"spec": {"activeDeadlineSeconds": 15}})))

    def _against(self, pod, view):
        """These windows have yet to end, cover the pod's node, and are not for its queue."""
        node = view[kinds.NODE].get(node_of(pod))
        for window in view[kinds.NODE_WINDOW].values() if node else ():
            spec = window["spec"]
            selected = "nodeSelector" in spec and objects.selects(spec["nodeSelector"], node)
            covers = selected or spec.get("allNodes") or name_of(node) in spec.get("nodeNames", ())
            own = spec.get("queue") in gangs.path_of(gangs.queue_of(pod, view), view)
            if covers and not own and self._world.now < _time(spec["end"]):
                yield spec

    def _overlaps(self, pod, spec, trusting, limit=0):
        seconds = min(pod["spec"].get("activeDeadlineSeconds", math.inf), limit or math.inf)
        if trusting and (stated := annotations_of(pod).get("gangline.io/run-time")):
            seconds = min(seconds, float(stated.removesuffix("s")))
        lead = float(spec.get("leadTime", "inf").removesuffix("s"))
        return self._world.now + min(seconds + _GRACE, lead) >= _time(spec["start"])

    def forbids(self, pod, node, view):
        for spec in self._against(pod, view):
            trusting = _evicts(spec) or "queue" not in spec
            if self._overlaps(pod, spec, trusting, self.time_limit(pod, view)):
                return "a window has booked it"
        return None

    def doubts(self, members, taken, used, view):
        """Whether a stated time is believed depends on budgets and on what protects the pod."""
        return any(
            self._overlaps(pod, spec, trusting=False)
            for pod in members
            for spec in self._against(pod, view)
        )

    def judge_upkeep(self, decision):
        if decision.purpose != "Window":
            return False
        view, pods = decision.view, decision.view[kinds.POD]
        victims = [pods[key] for key in decision.victims]
        gone = {*decision.victims, *decision.leaving}
        peers = gangs.peers_of(victims[0], view)
        due = (
            _evicts(spec) and _time(spec["start"]) <= self._world.now
            for pod in (*victims, *peers)
            if key_of(pod) in gone
            for spec in self._against(pod, view)
        )
        assert any(due), f"no window calls for evicting {decision.victims}"
        for victim in victims:
            assert not gangs.is_protected(victim, view), f"{key_of(victim)} is protected"
        left = [p for p in peers if gangs.is_member(p) and key_of(p) not in gone]
        whole = len(left) >= gangs.minimum_of(victims[0], view)
        assert whole or not any(map(objects.holds_room, left)), "a window tore a gang"
        return True


def _evicts(spec):
    return spec["evict"] and "warnBefore" not in spec


def sicken_a_node(sim):
    if nodes := sim.world.all(kinds.NODE):
        node, world = sim.dice.choice(nodes), sim.world
        sick, well = (
            {"status": {"conditions": [{"type": "Xid", "status": s}]}} for s in ("True", "False")
        )
        world.patch(node, sick)
        world.after(sim.dice.choice((0.01, 2, 30, 100)), lambda: world.patch(node, well))


def fail_the_pods_of_a_node(sim):
    running = list(filter(objects.holds_room, sim.world.all(kinds.POD)))
    node = running and node_of(sim.dice.choice(running))
    for pod in running:
        if node_of(pod) == node:
            sim.world.kubelets.set_status(pod, phase="Failed")


def lift_an_exclusion(sim):
    sim.world.delete(sim.world.all(kinds.NODE_EXCLUSION)[:1])


def _is_sick(node):
    return objects.condition_of(node, "Xid").get("status") == "True"


class BadNodes(Feature):
    faults = *(sicken_a_node, fail_the_pods_of_a_node) * 2, lift_an_exclusion

    def start(self, world):
        self._world = world
        self._failures, self._failed_at = Counter(), {}
        self._ever_sick, self._reset = set(), set()
        settings = Settings(
            conditions=("Xid=True",),
            failures=FailureRule(jobs=2, namespaces=1, within_seconds=30),
            exclude_seconds=_EXCLUDE_SECONDS,
            max_percent=50,
        )
        world.policy = replace(world.policy, bad_nodes=settings)
        world.server.observers.insert(0, self._changed)

    def _changed(self, kind, old, new):
        if kind is kinds.POD and old and new and objects.phase_of(new) == "Failed":
            self._failures[node_of(new)] += objects.phase_of(old) != "Failed"
            self._failed_at[node_of(new)] = self._world.now
        elif kind is kinds.NODE and new and _is_sick(new):
            self._ever_sick.add(name_of(new))
        elif kind in (kinds.NODE, kinds.NODE_EXCLUSION) and not (
            new or self._world.network.landing
        ):
            self._reset.add(name_of(old))

    def forbids(self, pod, node, view):
        """The cap has room for certain only if this is the one bad node, and has a peer."""
        name, nodes = name_of(node), view[kinds.NODE]
        records = view[kinds.NODE_EXCLUSION]
        spec = dig(records.get(name), "spec")
        failed = spec and not spec["condition"] and self._world.now < _time(spec["until"])
        rivals = [each for each in nodes.values() if each is not node and _is_sick(each)]
        rivals += [each for each in records if each != name] if not _is_sick(node) else []
        peers = [
            each
            for each in nodes.values()
            if labels_of(each).get(MODEL) == labels_of(node).get(MODEL)
            if is_ready(each) and not each["spec"].get("unschedulable")
        ]
        certain = len(peers) > 1 and not rivals and name not in self._reset
        return "it is a bad node" if certain and (failed or _is_sick(node)) else None

    def doubts(self, members, taken, used, view):
        """A leader acts on an exclusion before it has written it."""
        return any(
            _is_sick(view[kinds.NODE].get(name))
            or self._world.now < self._failed_at.get(name, 0) + _SEEN_WITHIN
            for name in map(node_of, members)
        )

    def judge_write(self, kind, old, new, truth):
        if kind is kinds.NODE_EXCLUSION and new:
            name, spec = name_of(new), new["spec"]
            earned = name in self._ever_sick if spec["condition"] else self._failures[name] >= 2
            assert earned, f"{name} was excluded without cause"
            assert _time(spec["until"]) <= self._world.now + _EXCLUDE_SECONDS + 1, "for too long"

    def leaks(self, view):
        return [f"the exclusion of {name}" for name in view[kinds.NODE_EXCLUSION]]
