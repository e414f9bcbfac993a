"""Seeded hard jobs, and the full clusters that they meet, as plain manifests.

    hard = job(seed)  # or job(seed, nodes=320, kind="replicas", outlook="reserve")
    manifests = [*cluster(hard.nodes), *hard.manifests]

The scheduler needs `topology_labels=TIERS` in its policy. A cluster's size fixes the cluster.
"""

import random
from dataclasses import dataclass
from functools import partial

from tests.faults.objects import stamp
from tests.support import build, cards, dra
from tests.support.interpod import HOST, apart, near, spread, term

START = 1_767_225_600.0  # the clusters' pods began in the day before this
RACK, BLOCK, MODEL = "rack", "block", "model"
TIERS = (RACK, BLOCK)
MODELS = ("a100", "h100")
# Seeds take these in turn, so 500 seeds put 25 jobs on 5,000 nodes.
SIZES = (30, 64, 128, 320) * 4 + (30, 64, 1280, 5000)
PRIORITIES = {"idle": -10, "low": 0, "normal": 10, "high": 100, "urgent": 500, "critical": 1000}
# The part of the cluster that each queue deserves, and the part of the running work that it has.
QUEUES = {"research": (0.3, 0.8), "batch": (0.05, 0.15), "prod": (0.1, 0.05), "starved": (0.55, 0)}
# How a job may get room: its queue, its priority class, and whether it may evict. This does
# not promise the result, as a job that may preempt can still ask for more than it can clear.
OUTLOOKS = {
    "preempt": ("research", "urgent", True),
    "reclaim": ("starved", "normal", True),
    "reserve": ("research", "normal", False),
    "scattered": ("research", "idle", False),
    "infeasible": ("research", "urgent", True),
}
_TAINT = {"key": "repair", "effect": "NoSchedule"}
CARD_MEMORY = 16384
_DAY = 86400


def rack_size(nodes):
    return 5 if nodes < 64 else 8 if nodes < 320 else 16


def _block_size(nodes):
    return rack_size(nodes) * (4 if nodes <= 320 else 16)


def _pool(rack):
    """How the nodes of a rack offer their GPUs."""
    return {1: "shares", 4: "claims"}.get(rack % 8, "whole")


# Clusters


def cluster(nodes):
    """Nodes of 8 GPUs, about 95% of which are in use, and all that runs on them."""
    rng, size = random.Random(f"cluster {nodes}"), rack_size(nodes)
    manifests = [build.priority_class(name, value) for name, value in PRIORITIES.items()]
    devices = 8 * sum(_pool(i // size) == "claims" for i in range(nodes))
    room = {build.GPU: 8 * nodes - devices, "deviceclass/gpu": devices}
    manifests += [
        build.queue(name, deserved={resource: int(n * part) for resource, n in room.items()})
        for name, (part, _) in QUEUES.items()
    ]
    manifests.append(dra.device_class())
    for rack, first in enumerate(range(0, nodes, size)):
        names = [f"n{i}" for i in range(first, min(first + size, nodes))]
        block = first // _block_size(nodes)
        labels = {RACK: f"r{rack}", BLOCK: f"b{block}", MODEL: MODELS[rack // 2 % 2]}
        for name in names:
            taints = [_TAINT] if rng.random() < 0.03 or name == "n2" else []
            manifests += _node(name, _pool(rack), labels=labels, taints=taints)
        manifests += _RUNNING[_pool(rack)](rng, names)
    return manifests


def _node(name, pool, **options):
    if pool == "shares":
        return [cards.node(name, 8, **options)]
    if pool == "whole":
        return [build.node(name, **options)]
    facts = {"model": options["labels"][MODEL]}
    devices = [
        dra.device(f"gpu-{i}", facts | {"index": i, "numa": i // 4}, capacity={"memory": "80Gi"})
        for i in range(8)
    ]
    return [build.node(name, gpus=0, **options), dra.device_slice(name, devices)]


def _running_job(rng, name, pods):
    """One job of `pods`, each a pod builder that lacks only its name. One pod gets no group."""
    queue = rng.choices(list(QUEUES), [part for _, part in QUEUES.values()])[0]
    priority = rng.choices(["low", "normal", "high", "critical"], [10, 6, 3, 1])[0]
    began = stamp(int(START) - rng.randrange(600, _DAY))
    stated = {"gangline.io/run-time": f"{rng.randrange(6 * _DAY, 20 * _DAY)}s"}
    options = {
        "annotations": stated if rng.random() < 0.9 else {},
        "labels": {"app": name, "tier": rng.choice(["train"] * 9 + ["serve"])},
        "priorityClassName": priority,
        "priority": PRIORITIES[priority],
    }
    manifests = []
    if len(pods) > 1:
        minimum = rng.choice([len(pods), len(pods), (len(pods) + 1) // 2])
        manifests.append(build.group(name, minimum, queue=queue, priorityClassName=priority))
    options |= {"group": name} if manifests else {"queue": queue}
    manifests += build.flatten(make(f"{name}-{i}", **options) for i, make in enumerate(pods))
    for manifest in manifests:
        manifest["metadata"]["creationTimestamp"] = began
        if manifest["kind"] == "Pod":
            manifest["status"] = {"phase": "Running", "startTime": began}
    return manifests


def _in_jobs(rng, prefix, pods):
    """Cuts a list of like pods into single pods and gangs."""
    manifests, first = [], 0
    while first < len(pods):
        size = rng.choice([1, 1, 1, 2, 4, 8, 16])
        manifests += _running_job(rng, f"{prefix}-{first}", pods[first : first + size])
        first += size
    return manifests


def _running_gpus(make, rng, names):
    by_size = {}
    for name in names:
        first = 0
        for gpus in rng.choice([[8], [8], [8], [4, 4], [4, 2, 2], [4, 2, 1, 1], [2, 2, *[1] * 4]]):
            if gpus > 2 or rng.random() > 0.15:
                by_size.setdefault(gpus, []).append(partial(make, name, first, gpus))
            first += gpus
    jobs = (_in_jobs(rng, f"old-{names[0]}-{gpus}", pods) for gpus, pods in by_size.items())
    return build.flatten(jobs)


def _whole_pod(on, _first, gpus, name, **options):
    return build.pod(name, gpus=gpus, cpu=4 * gpus, memory=f"{32 * gpus}Gi", on=on, **options)


def _claiming_pod(on, first, gpus, name, **options):
    pod = build.pod(name, cpu=4 * gpus, on=on, **dra.using(name), **options)
    pod["metadata"]["uid"] = name
    devices = [f"gpu-{i}" for i in range(first, first + gpus)]
    claim = dra.claim(name, dra.ask(count=gpus))
    return [dra.allocated(claim, on, *devices, pods=[(name, name)]), pod]


def _running_shares(rng, names):
    pods = []
    for name in names:
        for card in range(8):
            for eighths in rng.choice([[8], [8], [8], [4, 4], [6, 2], [4, 3], [6]]):
                memory, cores = CARD_MEMORY * eighths // 8, 10 * eighths
                holds = f"{name}-{card},NVIDIA,{memory},{cores}:;"
                pods.append(
                    partial(cards.pod, memory=memory, cores=cores, cpu=2, on=name, holds=holds)
                )
    return _in_jobs(rng, f"old-{names[0]}", pods)


_RUNNING = {
    "whole": partial(_running_gpus, _whole_pod),
    "claims": partial(_running_gpus, _claiming_pod),
    "shares": _running_shares,
}


# Jobs


@dataclass(frozen=True)
class HardJob:
    seed: int
    nodes: int  # the size of its cluster
    kind: str
    outlook: str
    name: str  # of its PodGroup, which is the first of its manifests
    pods: int
    minimum: int
    manifests: list


class _Draft:
    """A job in the making. Each kind adds pods, and may add to the group's spec."""

    def __init__(self, rng, name, nodes, outlook):
        self.rng, self.name, self.nodes = rng, name, nodes
        self.rack = rack_size(nodes)
        self.small = outlook == "scattered"
        self.queue, self.priority, self._evicts = OUTLOOKS[outlook]
        self.spec, self.pods, self.claims = {}, [], []
        self.elastic = False

    def gpus(self):
        return 1 if self.small else self.rng.choice([1, 2, 4, 8, 8])

    def count(self, gpus, pool="whole", least=2):
        """A number of pods, from a few to what takes a good part of the pool. Most are few."""
        room = self.nodes * (6 if pool == "whole" else 1) * (0.03 if self.small else 0.4)
        most = max(least, min(400, room / gpus))
        return round(least * (most / least) ** self.rng.random() ** 0.6)

    def add(self, *rules, labels=None, **options):
        """`rules` are pieces of a pod's spec. Their affinities are merged."""
        affinity = {k: v for rule in rules for k, v in rule.get("affinity", {}).items()}
        for rule in rules:
            options |= rule
        options |= {"affinity": affinity} if affinity else {}
        options |= {} if self._evicts else {"preemptionPolicy": "Never"}
        self.pods.append(
            build.pod(
                f"{self.name}-{len(self.pods)}",
                group=self.name,
                labels={"app": self.name} | (labels or {}),
                priorityClassName=self.priority,
                priority=PRIORITIES[self.priority],
                **options,
            )
        )

    def whole(self, gpus):
        return {"gpus": gpus, "cpu": 4 * gpus, "memory": f"{32 * gpus}Gi"}

    def claim(self, gpus, style):
        """Makes a claim for the next pod, and returns the piece of its spec that uses it."""
        name = f"{self.name}-{len(self.pods)}"
        large = f"device.capacity['{dra.DRIVER}'].memory.compareTo(quantity('40Gi')) >= 0"
        known = f"{dra.attribute('model')} in {list(MODELS)}"
        numa = {"constraints": [{"matchAttribute": f"{dra.DRIVER}/numa"}]} if gpus <= 4 else {}
        if style == "alternatives":
            best = dra.ask(f"{dra.attribute('model')} == '{MODELS[1]}'", count=gpus)
            requests = [[best, dra.ask(large, count=gpus)]]
        elif style == "halves" and gpus > 1:
            requests = [dra.ask(large, count=gpus // 2), dra.ask(known, count=gpus // 2)]
        else:
            requests = [dra.ask(large, known, count=gpus)]
        self.claims.append(dra.claim(name, *requests, **numa))
        return {"cpu": 4 * gpus, **dra.using(name)}

    def claim_style(self):
        return self.rng.choice(["one", "halves", "alternatives"])

    def shares(self):
        """The containers of a pod that takes parts of cards."""
        sizes = [1024, 2048] if self.small else [2048, 4096, 6144, 8192, 12288]
        memories = self.rng.choices(sizes, k=self.rng.choice([1, 1, 2, 3]))
        containers = [
            build.container(f"c{i}", cpu=1, resources=cards.wanted(1, memory, memory // 256))
            for i, memory in enumerate(memories)
        ]
        return {"containers": containers}

    def topology(self, gpus):
        """Hard in the tightest tier that holds twice this many GPUs, or else soft."""
        tier = 1 if gpus <= 4 * self.rack else 2
        hard = gpus <= 4 * _block_size(self.nodes) and not self.small and self.rng.random() < 0.7
        self.spec["networkTopology"] = _within(tier, "hard" if hard else "soft")

    def subgroups(self, size, mode="hard"):
        policy = {"name": "part", "matchLabelKeys": ["part"], "subGroupSize": size}
        self.spec["subGroupPolicy"] = [policy | {"networkTopology": _within(1, mode)}]


def _within(tier, mode):
    return {"mode": mode, "highestTierAllowed": tier}


def _selecting(key, **labels):
    return {"labelSelector": {"matchLabels": labels}, "topologyKey": key}


def launcher(draft):
    """A launcher, and workers that must follow it into its rack."""
    gpus = draft.gpus()
    most = 3 if draft.small else draft.rack * 6 // gpus
    follow = near(_selecting(RACK, app=draft.name, role="launcher"))
    draft.add(cpu=2, labels={"role": "launcher"})
    for _ in range(draft.rng.randint(2, most)):
        draft.add(follow, draft.whole(gpus))


def replicas(draft):
    """Replicas that each want one rack. On 320 nodes or more, many are 20 of 8 whole nodes."""
    gpus, size = draft.gpus(), 2 if draft.small else draft.rack // 2
    count = max(2, draft.count(gpus) // size)
    if draft.nodes >= 320 and not draft.small and draft.rng.random() < 0.4:
        gpus, count = 8, 20
    for i in range(count * size):
        labels = {"replica": f"{draft.name}-{i // size}"}
        draft.add(near(_selecting(RACK, **labels)), draft.whole(gpus), labels=labels)


def claims(draft):
    """Subgroups that each want one rack, with a claim for each pod."""
    gpus, style = draft.gpus(), draft.claim_style()
    size = 2 if draft.small or draft.rack < 16 else draft.rng.choice([2, 4, 8])
    draft.subgroups(size)
    for i in range(size * max(1, draft.count(gpus, "claims") // size)):
        draft.add(draft.claim(gpus, style), labels={"part": str(i // size)})


def shares(draft):
    """Shares of several sizes, close in the network yet spread over nodes."""
    shapes = [draft.shares() for _ in range(draft.rng.randint(1, 3))]
    count = draft.count(1, "shares")
    draft.topology(2 * count)
    even = spread(draft.name, HOST, maxSkew=draft.rng.choice([2, 4, 8]))
    for i in range(count):
        draft.add(shapes[i % len(shapes)], even)


def mixed(draft):
    """Up to three roles, each with its own devices and its own rules."""
    rng, gpus_in_all = draft.rng, 0
    roles = rng.randint(1, 3)
    pools = rng.choices(["whole", "shares", "claims"], [4, 1, 1], k=roles)
    size = rng.choice([0, 0, 2, 4])
    if size:
        draft.subgroups(size, "soft" if draft.small else rng.choice(["hard", "hard", "soft"]))
    draft.elastic = not size and rng.random() < 0.3
    for index, pool in enumerate(pools):
        gpus, role = 1 if pool == "shares" else draft.gpus(), f"{draft.name}-role{index}"
        count = max(1, draft.count(gpus, pool) // roles // (size or 1)) * (size or 1)
        rules = _rules(draft, role, count * gpus, pool)
        shape, style = (
            draft.shares() if pool == "shares" else draft.whole(gpus),
            draft.claim_style(),
        )
        for i in range(count):
            labels = {"app": role} | ({"part": f"{index}-{i // size}"} if size else {})
            draft.add(
                draft.claim(gpus, style) if pool == "claims" else shape, *rules, labels=labels
            )
        gpus_in_all += count * gpus
    if rng.random() < 0.5:
        draft.topology(gpus_in_all)


def _rules(draft, role, gpus, pool):
    """One to three rules for a role that takes this many GPUs."""
    rng = draft.rng
    fits_a_block = gpus <= 2 * _block_size(draft.nodes)
    choices = [
        near(term(role, BLOCK), weight=0 if fits_a_block else 50),
        rng.choice(
            [
                apart(term(role, HOST)),
                apart(term(role, RACK), weight=50),
                apart(_selecting(HOST, tier="serve")),
            ]
        ),
        rng.choice(
            [
                spread(role, RACK, maxSkew=rng.choice([4, 8, 16])),
                spread(role, HOST, maxSkew=2),
                spread(role, BLOCK, whenUnsatisfiable="ScheduleAnyway"),
            ]
        ),
        {"tolerations": [{"key": _TAINT["key"], "operator": "Exists"}]},
    ]
    if pool == "whole":
        choices.append({"nodeSelector": {MODEL: rng.choice(MODELS)}})
    return rng.sample(choices, rng.randint(1, 3))


def _spoil(draft):
    """Adds pods that no eviction can make room for."""
    role, blocks = f"{draft.name}-spoiler", -(-draft.nodes // _block_size(draft.nodes))
    count, rules = draft.rng.choice(
        [
            (1, [near(term("absent", HOST))]),
            (2, [near(term(role, HOST)), apart(term(role, RACK))]),
            (blocks + 1, [apart(term(role, BLOCK))]),
            (draft.rack + 1, [near(term(role, RACK)), apart(term(role, HOST))]),
        ]
    )
    draft.elastic = False
    for _ in range(count):
        draft.add(*rules, draft.whole(1), labels={"app": role})


KINDS = {kind.__name__: kind for kind in (launcher, replicas, claims, shares, mixed)}
# These are taken in turn, not drawn, so that the few jobs on the largest cluster cover them too.
_KIND_TURNS = ("launcher", "mixed", "replicas", "claims", "mixed", "shares", "mixed")
_OUTLOOK_TURNS = (
    *("preempt", "reclaim", "reserve", "preempt", "scattered"),
    *("infeasible", "preempt", "reclaim", "reserve", "preempt"),
)


def job(seed, *, nodes=None, kind=None, outlook=None):
    """The seed chooses whatever is not given."""
    rng = random.Random(f"job {seed}")
    lap, place = divmod(seed, len(SIZES))
    turn = lap + 3 * (len(SIZES) - 1 - place)
    nodes = nodes or SIZES[place]
    kind = kind or _KIND_TURNS[turn % len(_KIND_TURNS)]
    outlook = outlook or _OUTLOOK_TURNS[turn % len(_OUTLOOK_TURNS)]
    draft = _Draft(rng, f"hard{seed}", nodes, outlook)
    KINDS[kind](draft)
    if outlook == "infeasible":
        _spoil(draft)
    pods = len(draft.pods)
    minimum = (3 * pods + 3) // 4 if draft.elastic else pods
    overdue = outlook == "reserve" or (outlook == "infeasible" and rng.random() < 0.5)
    group = build.group(
        draft.name,
        minimum,
        annotations={"volcano.sh/sla-waiting-time": "1s"} if overdue else None,
        queue=draft.queue,
        priorityClassName=draft.priority,
        **draft.spec,
    )
    manifests = [group, *draft.claims, *draft.pods]
    return HardJob(seed, nodes, kind, outlook, draft.name, pods, minimum, manifests)
