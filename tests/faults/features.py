"""What a simulated cluster can hold. A feature adds to workloads, and tells the checker its rules.

The checker thinks in slots. A slot is anything with a capacity: a node's CPUs, a queue's GPUs,
a card's memory, a device. Its first part is the feature that owns it.
"""

from dataclasses import dataclass, field

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.objects import amount, dig, labels_of, name_of, node_of
from tests.faults.patches import merge
from tests.support import build, interpod

CARD_MIB = 16384
UNKNOWN = object()  # in place of `options`, where the checker cannot tell what would fit


@dataclass
class Draft:
    """A job in the making. Features add to its patches and to the objects that it needs."""

    name: str
    size: int
    gpus: int
    arrives: float  # in seconds
    pod: dict = field(default_factory=dict)
    group: dict = field(default_factory=dict)
    needs: list = field(default_factory=list)
    own: dict = field(default_factory=dict)  # by a pod's index: more for that pod alone

    def add(self, pod=None, group=None):
        self.pod, self.group = merge(self.pod, pod or {}), merge(self.group, group or {})

    def add_to(self, index, pod):
        self.own[index] = merge(self.own.get(index), pod)


class Feature:
    replaces = None  # a feature that is left out of the seeds that have this one
    faults = ()  # what else may happen in the storm

    def start(self, world):
        """Start its actors."""

    def furnish(self, dice, nodes):
        """The cluster's other objects. It may also edit the nodes."""
        return []

    def dress(self, dice, draft):
        """Perhaps make a job use this feature."""

    def holds(self, pod, view):
        """How much of each slot a bound pod takes."""
        return {}

    def capacity(self, slot, view):
        return 1

    def forbids(self, pod, node, view):
        """Why the pod may not be bound to this node."""

    def options(self, pod, view):
        """The ways in which a pod could be given what it needs on the node that it names."""
        return [self.holds(pod, view)]

    def separates(self, pods, view):
        """Whether these pods, which are one gang, are too far apart."""
        return False

    def doubts(self, members, taken, used, view):
        """Whether a rule that the checker knows only in part may forbid this placement."""
        return False

    def judge_placement(self, placed, members, view, search):
        """Assert what only the placement as a whole shows."""

    def judge_upkeep(self, decision):
        """Assert that victims that are no preemptor's had to go. True if they are its concern."""

    def judge_write(self, kind, old, new, truth):
        """Assert that a scheduler's write, which has just landed, did no harm."""

    def judge_bind(self, pod, view, truth):
        """Assert that a pod that has just been bound has what it needs."""

    def has_timer(self, view):
        """Whether a write is still to come, although no pod moves. It must come in the end."""
        return False

    def leaks(self, view):
        """What is still held for nobody, once the cluster is at rest."""
        return []


class Resources(Feature):
    def holds(self, pod, view):
        requests = objects.requests_of(pod)
        counted = ("pods", "cpu", build.GPU)
        return {(self, node_of(pod), r): requests[r] for r in counted if r in requests}

    def capacity(self, slot, view):
        _, node, resource = slot
        return amount(dig(view[kinds.NODE].get(node), "status", "allocatable", resource))

    def forbids(self, pod, node, view):
        tolerated = {toleration["key"] for toleration in pod["spec"].get("tolerations", ())}
        if any(taint["key"] not in tolerated for taint in node["spec"].get("taints", ())):
            return "it is tainted"
        return "it is cordoned" if node["spec"].get("unschedulable") else None


class Selectors(Feature):
    def furnish(self, dice, nodes):
        for node in nodes:
            node["metadata"]["labels"]["model"] = dice.choice("ab")
        return []

    def dress(self, dice, draft):
        if dice.random() < 0.3:
            draft.add({"spec": {"nodeSelector": {"model": dice.choice("ab")}}})

    def forbids(self, pod, node, view):
        matches = pod["spec"].get("nodeSelector", {}).items() <= labels_of(node).items()
        return None if matches else "it does not match the selector"


class Priorities(Feature):
    def furnish(self, dice, nodes):
        return [build.priority_class(f"p{value}", value) for value in (1, 2)]

    def dress(self, dice, draft):
        # Later jobs tend to be more urgent, or few would have to evict.
        if value := min(int(dice.uniform(0, 1.2) + draft.arrives / 25), 2):
            named = {"priorityClassName": f"p{value}"}
            draft.add({"spec": named | {"priority": value}}, {"spec": named})
        if dice.random() < 0.1:
            draft.add({"metadata": {"annotations": {"volcano.sh/preemptable": "false"}}})
        if dice.random() < 0.1:
            draft.add({"spec": {"preemptionPolicy": "Never"}})


class Budgets(Feature):
    def dress(self, dice, draft):
        if dice.random() < 0.3:
            least = dice.randint(0, draft.size)
            draft.needs.append(build.budget(draft.name, {"job": draft.name}, minAvailable=least))


class Topology(Feature):
    def furnish(self, dice, nodes):
        names = [name_of(node) for node in nodes]
        racks = [build.hypernode(f"rack{i}", 1, nodes=names[2 * i : 2 * i + 2]) for i in (0, 1)]
        return [*racks, build.hypernode("spine", 2, children=["rack0", "rack1"])]

    def dress(self, dice, draft):
        if dice.random() < 0.5:
            wish = {"mode": dice.choice(("hard", "hard", "soft")), "highestTierAllowed": 1}
            draft.add(group={"spec": {"networkTopology": wish}})

    def separates(self, pods, view):
        if dig(gangs.group_of(pods[0], view), "spec", "networkTopology", "mode") != "hard":
            return False
        racks = (h["spec"] for h in view[kinds.HYPERNODE].values() if h["spec"]["tier"] == 1)
        members = ({m["selector"]["exactMatch"]["name"] for m in r["members"]} for r in racks)
        used = set(map(node_of, pods))
        return not any(used <= names & view[kinds.NODE].keys() for names in members)


class RunTimes(Feature):
    """Stated run times, which let a job backfill reserved room. Some jobs overrun them."""

    def dress(self, dice, draft):
        if dice.random() < 0.7:
            seconds = dice.choice((10, 30, 90))
            draft.add({"metadata": {"annotations": {"gangline.io/run-time": f"{seconds}s"}}})


class HostPorts(Feature):
    def dress(self, dice, draft):
        if dice.random() < 0.2:
            draft.add({"container": {"ports": [{"containerPort": 80, "hostPort": 80}]}})

    def holds(self, pod, view):
        return {(self, node_of(pod)): 1} if pod["spec"]["containers"][0].get("ports") else {}


class Affinity(Feature):
    """A job's pods keep off each other's nodes, share a zone, or spread over the zones."""

    def furnish(self, dice, nodes):
        for node in nodes:
            node["metadata"]["labels"][interpod.ZONE] = dice.choice("ab")
        return []

    def dress(self, dice, draft):
        name = draft.name
        apart, near = (
            interpod.apart(interpod.term(name, interpod.HOST)),
            interpod.near(interpod.term(name)),
        )
        spec = dice.choice(({}, {}, apart, near, interpod.spread(name)))
        draft.add({"metadata": interpod.app(name), "spec": spec})

    def holds(self, pod, view):
        apart = dig(pod, "spec", "affinity", "podAntiAffinity")
        return {(self, labels_of(pod)["app"], node_of(pod)): 1} if apart else {}

    def options(self, pod, view):
        near = dig(pod, "spec", "affinity", "podAffinity")
        coupled = near or "topologySpreadConstraints" in pod["spec"]
        return UNKNOWN if coupled else [self.holds(pod, view)]

    def forbids(self, pod, node, view):
        if not dig(pod, "spec", "affinity", "podAffinity"):
            return None
        nodes, app = view[kinds.NODE], labels_of(pod)["app"]
        peers = [p for p in view[kinds.POD].values() if labels_of(p).get("app") == app]
        peers = [p for p in peers if objects.holds_room(p) and node_of(p) in nodes]
        zones = {labels_of(nodes[node_of(peer)])[interpod.ZONE] for peer in peers}
        anchored = not all(map(objects.is_terminating, peers))
        return (
            "its peers are elsewhere"
            if anchored and labels_of(node)[interpod.ZONE] not in zones
            else None
        )
