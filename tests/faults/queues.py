"""Queues, their limits and their stated quota, as docs/queues.md describes them.

A queue's slot is the feature, the queue's name and a pool. The pool "" is the whole cluster.
"""

import json
from functools import cache

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.clusters import pools_of
from tests.faults.features import CARD_MIB, UNKNOWN, Feature
from tests.faults.gangs import QUEUE_NAME, ROOT
from tests.faults.objects import amount, annotations_of, dig, labels_of, node_of
from tests.support import build, cards

POOL_QUOTAS = "gangline.io/pool-quotas"
_parse = cache(json.loads)


def stated(name, field, view):
    """The GPUs that a queue states in this field, by pool."""
    queue = view[kinds.QUEUE].get(name)
    if queue is None:
        return {}
    own = queue["spec"].get(field, {})
    fields = {"": own.get("resource", {}) if field == "guarantee" else own}
    for pool, quota in _parse(annotations_of(queue).get(POOL_QUOTAS, "{}")).items():
        fields[pool] = quota.get(field, {})
    return {pool: amount(each[build.GPU]) for pool, each in fields.items() if build.GPU in each}


def owed(name, view):
    """The greater of what a queue deserves and is guaranteed, by pool."""
    deserved, guaranteed = (stated(name, field, view) for field in ("deserved", "guarantee"))
    return {p: max(deserved.get(p, 0), guaranteed.get(p, 0)) for p in deserved | guaranteed}


def children_of(name, view):
    queues = view[kinds.QUEUE]
    found = [key for key, queue in queues.items() if queue["spec"].get("parent", ROOT) == name]
    return [*found, "default"] if name == ROOT and "default" not in queues else found


def _gpus_of(node):
    """A node that shares its cards offers each of them several times."""
    if shared := annotations_of(node).get(cards.REGISTER):
        return 1000 * len(_parse(shared))
    return amount(dig(node, "status", "allocatable", build.GPU))


def is_ready(node):
    return bool(node) and objects.condition_of(node, "Ready").get("status", "True") == "True"


def is_stuck(pod, view):
    """No kubelet will confirm its end, so it counts against no quota."""
    return objects.is_terminating(pod) and not is_ready(view[kinds.NODE].get(node_of(pod)))


def capacity_of(pool, view):
    """The GPUs that queues share: not those of cordoned nodes or of other schedulers' pods."""
    nodes = {
        name: _gpus_of(node)
        for name, node in view[kinds.NODE].items()
        if is_ready(node) and not node["spec"].get("unschedulable")
        if pool in ("", *pools_of(node))
    }
    foreign = (p for p in view[kinds.POD].values() if not gangs.is_ours(p) and node_of(p) in nodes)
    taken = (objects.requests_of(p).get(build.GPU, 0) for p in foreign if objects.holds_room(p))
    return sum(nodes.values()) - sum(taken)


def is_charged_by_device(pod):
    """The checker prices shares and claims too low, so it may find room where a queue has none."""
    return cards.MEMORY in objects.requests_of(pod) or "resourceClaims" in pod["spec"]


class Queues(Feature):
    def furnish(self, dice, nodes):
        def capped():
            return {"capability": {build.GPU: str(dice.choice((4, 8, 12, 64)))}}

        return [
            build.queue("team", **capped()),
            build.queue("qa", parent="team", weight=dice.randint(1, 3), **capped()),
            build.queue("qb", parent="team", reclaimable=dice.random() < 0.7),
            build.queue("qc", dequeueStrategy=dice.choice(("fifo", "traverse")), **capped()),
        ]

    def dress(self, dice, draft):
        if name := dice.choice(("", "qa", "qb", "qc")):
            submit_to(name, draft)

    def holds(self, pod, view):
        requests = objects.requests_of(pod)
        gpus = requests.get(build.GPU, 0)
        if not (gpus and gangs.is_ours(pod)):
            return {}
        if is_stuck(pod, view):
            return {}
        gpus = gpus * requests.get(cards.MEMORY, 1000 * CARD_MIB) // (1000 * CARD_MIB)
        pools = ("", *pools_of(view[kinds.NODE].get(node_of(pod))))
        path = gangs.path_of(gangs.queue_of(pod, view), view)
        return {(self, name, pool): gpus for name in path for pool in pools}

    def options(self, pod, view):
        unknown = any(map(is_charged_by_device, view[kinds.POD].values()))
        return UNKNOWN if unknown else [self.holds(pod, view)]

    def capacity(self, slot, view):
        return stated(slot[1], "capability", view).get(slot[2], 10**9)

    def forbids(self, pod, node, view):
        name = gangs.queue_of(pod, view)
        path = list(gangs.lineage(name, view))
        if name != "default" and (not path or path[-1]["spec"].get("parent")):
            return f"queue {name} is missing or cut off"
        if any(dig(queue, "status", "state", default="Open") != "Open" for queue in path):
            return f"queue {name} is closed"
        if children_of(name, view):
            return f"queue {name} is not a leaf"
        return "a queue is malformed" if any(gangs.BROKEN in labels_of(q) for q in path) else None

    def doubts(self, members, taken, used, view):
        """Idle guarantees are withheld, and work that cannot be evicted does not borrow."""
        own = {slot: units for slot, units in taken.items() if slot[0] is self}
        path = gangs.path_of(gangs.queue_of(members[-1], view), view)
        if own and any(gangs.is_protected(pod, view) for pod in members):
            quotas = [(name, quota) for name in path if (quota := owed(name, view))]
            if not all(self.within(name, quota, own, used) for name, quota in quotas):
                return True
        for slot, units in own.items():
            _, name, pool = slot
            room = capacity_of(pool, view) if name == ROOT else self.capacity(slot, view)
            withheld = self._withheld(name, pool, path, used, view)
            if withheld and used[slot] + units + withheld > room:
                return True
        return False

    def within(self, name, quota, taken, used):
        """Whether a quota covers every GPU that a job takes, and has room for them."""
        asked = {pool: taken[self, name, pool] for pool in quota if (self, name, pool) in taken}
        everything = taken.get((self, name, ""))
        covered = everything in asked.values()
        fitting = all(used[self, name, pool] + n <= quota[pool] for pool, n in asked.items())
        return covered and fitting

    def _withheld(self, name, pool, path, used, view):
        """The idle guarantees below a queue, except those that the queues in `path` may use."""
        total = 0
        for child in children_of(name, view):
            idle = stated(child, "guarantee", view).get(pool, 0) - used[self, child, pool]
            below = self._withheld(child, pool, path, used, view)
            total += below if child in path else max(idle, below)
        return total


def submit_to(name, draft):
    named = {"metadata": {"annotations": {QUEUE_NAME: name}}}
    draft.add(named, named | {"spec": {"queue": name}})


class QueueTrees(Queues):
    """Up to three levels, with every kind of quota, for the cluster and for its pools."""

    replaces = Queues

    def furnish(self, dice, nodes):
        gpus = [(node, int(node["status"]["allocatable"].get(build.GPU, 0))) for node in nodes]
        pools = dict.fromkeys(("", *(pool for node in nodes for pool in pools_of(node))))
        room = {p: sum(n for node, n in gpus if p in ("", *pools_of(node))) for p in pools}
        flat, team = {"qa": {}, "qb": {}, "qc": {}}, {"team": {"qa": {}, "qb": {}}}
        tree = dice.choice((flat, flat, team | {"qc": {}}, {"org": team | {"qc": {}}}))
        self._early = dice.choice(("qa", "qb", "qc"))
        kept = [p for p in room if dice.random() < (0.6 if p else 0.8)]
        return list(self._draw(dice, tree, None, {pool: room[pool] for pool in kept}))

    def _draw(self, dice, tree, parent, room):
        """Siblings mostly deserve no more than their parent has."""
        left, sparing = dict(room), dice.random() < 0.85
        for name in dice.sample(sorted(tree), len(tree)):
            quotas, fields = {pool: {} for pool in room}, _draw_fields(dice)
            for pool, quota in quotas.items():
                some = min(dice.choice((0, 2, 4, 4, 8, 8, 12)), left[pool])
                amounts = {"deserved": some, "guarantee": some // dice.choice((1, 2))}
                amounts["capability"] = max(some, 2) + dice.choice((0, 2, 4))
                quota |= {f: amounts[f] for f in fields if dice.random() < 0.8}
                if "guarantee" in quota or (sparing and "deserved" in quota):
                    left[pool] -= some
            yield _queue(dice, name, parent, quotas)
            below = {p: quotas[p].get("deserved", left[p]) for p in room}
            yield from self._draw(dice, tree[name], name, below)

    def dress(self, dice, draft):
        """One queue tends to come first and fill the cluster, so that the others must reclaim."""
        others = [name for name in ("qa", "qb", "qc") if name != self._early]
        likely = [self._early] * 2 if draft.arrives < 18 else others
        if name := dice.choice(("", *others, self._early, *likely * 3)):
            submit_to(name, draft)
        if draft.arrives < 18:
            draft.gpus = max(draft.gpus, 2)
        elif dice.random() < 0.7:
            draft.size, draft.gpus = min(draft.size, dice.randint(1, 2)), dice.choice((1, 2, 2, 4))


def _draw_fields(dice):
    shares = {"deserved": 0.7, "guarantee": 0.15, "capability": 0.3}
    return [field for field, share in shares.items() if dice.random() < share]


def _queue(dice, name, parent, quotas):
    quotas = {
        pool: {field: {build.GPU: str(units)} for field, units in quota.items()}
        for pool, quota in quotas.items()
        if quota
    }
    spec = quotas.pop("", {}) | {"weight": dice.randint(1, 3)}
    if "guarantee" in spec:
        spec["guarantee"] = {"resource": spec["guarantee"]}
    for field, value in (("reclaimable", False), ("priority", 1), ("dequeueStrategy", "fifo")):
        if dice.random() < 0.06:
            spec[field] = value
    if parent:
        spec["parent"] = parent
    return build.queue(name, annotations=quotas and {POOL_QUOTAS: json.dumps(quotas)}, **spec)
