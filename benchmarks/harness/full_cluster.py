"""A full cluster that takes hard jobs one at a time, and is put back as it was after each."""

import gc
from collections import Counter, defaultdict, deque

from benchmarks.harness.modelled import Loop
from gangline.formats.kinds import NODE, POD
from gangline.model.policy import Policy
from tests.faults.api_server import kind_of
from tests.faults.objects import (
    amount,
    annotations_of,
    dig,
    is_terminating,
    key_of,
    name_of,
    node_of,
    requests_of,
    uid_of,
)
from tests.support import cards, dra, hard_jobs

PATIENCE_SECONDS = 600  # of simulated time, for a job to start
# Each seed has its own time, so a job meets pods of the same ages whatever ran before it.
_SLOT_SECONDS = 720
_GRACE_SECONDS = 2
_NEAR_SECONDS = 20
_CLAIM = kind_of(dra.claim("any"))
_SHARES = (cards.MEMORY, cards.CORES)


class FullCluster:
    """It also plays the kubelets, the device plugin and the controller that deletes claims."""

    def __init__(self, nodes):
        gc.unfreeze()
        manifests = hard_jobs.cluster(nodes)
        self._loop = Loop(manifests, Policy(topology_labels=hard_jobs.TIERS), hard_jobs.START)
        self._server = self._loop.server
        self._pods, self._claims = self._server.objects[POD], self._server.objects[_CLAIM]
        self._original = {kind: dict(self._server.objects[kind]) for kind in (POD, _CLAIM)}
        self._residents = defaultdict(set)  # the keys of the pods on each node
        for key, pod in self._pods.items():
            self._residents[node_of(pod)].add(key)
        self._bound, self._starting, self._evicted, self._leaving = set(), [], [], deque()
        # The collector walks the scheduler's objects, as it does live, but not the model's.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        self._loop.load()
        self._server.observers.append(self._observe)

    def microseconds_per_unit(self, least):
        """This gives the CPU time for a unit of counted work, in each step of at least so many."""
        steps = zip(self._loop.holds["step"], self._loop.work, strict=False)
        return [1e6 * seconds / work for seconds, work in steps if work >= least]

    def take_holds(self):
        return self._loop.take_holds()

    @property
    def victims(self):
        return len(self._evicted)

    def run(self, job):
        """Submits the job. Returns "started", "reserved" or "waiting", and the seconds it took."""
        loop = self._loop
        arrival = loop.now = max(loop.now, hard_jobs.START + (job.seed + 1) * _SLOT_SECONDS)
        end = arrival + PATIENCE_SECONDS
        for manifest in job.manifests:
            self._server.create(manifest)
        while loop.now < end:
            loop.turn()
            self._act()
            if len(self._bound) >= job.minimum:
                return "started", loop.now - arrival
            quiet = loop.idle and not self._leaving
            if quiet and loop.next_alarm() > loop.now + _NEAR_SECONDS and self._has_reserved(job):
                break
            loop.advance(self._leaving[0][0] if self._leaving else end)
        return "reserved" if self._has_reserved(job) else "waiting", loop.now - arrival

    def reason(self, job):
        """What the statuses of the job's group and of its last pod say."""
        ends = (job.manifests[0], job.manifests[-1])
        items = (self._server.objects[kind_of(each)][key_of(each)] for each in ends)
        conditions = (c for item in items for c in dig(item, "status", "conditions") or ())
        return " | ".join(dict.fromkeys(c["message"] for c in conditions if c.get("message")))

    def restore(self, job):
        """Deletes the job, and makes its victims again where they were."""
        for manifest in reversed(job.manifests):
            self._remove(kind_of(manifest), key_of(manifest))
        self._loop.settle()  # evictions that were under way land
        for key in self._evicted:
            self._remove_running(key)
        for key in self._evicted:
            pod = self._original[POD][key]
            pod = pod | {"metadata": pod["metadata"] | {"uid": f"{uid_of(pod)}.{job.seed}"}}
            if claim := self._original[_CLAIM].get(key):
                users = [{"resource": "pods", "name": name_of(pod), "uid": uid_of(pod)}]
                meta = claim["metadata"] | {"uid": f"{uid_of(claim)}.{job.seed}"}
                status = claim["status"] | {"reservedFor": users}
                self._server.restore(claim | {"metadata": meta, "status": status})
            self._server.restore(pod)
        self._bound, self._starting, self._evicted, self._leaving = set(), [], [], deque()
        self._loop.settle(_GRACE_SECONDS)
        assert self._pods.keys() == self._original[POD].keys()
        assert self._claims.keys() == self._original[_CLAIM].keys()

    def _has_reserved(self, job):
        return "room is reserved on" in self.reason(job)

    def _observe(self, kind, old, new):
        if kind is not POD:
            return
        key, node = key_of(new or old), node_of(new or old)
        if new is None:
            self._residents[node].discard(key)
            self._bound.discard(key)
        elif node and not (old and node_of(old)):
            self._residents[node].add(key)
            self._check(node)
            if old:
                self._bound.add(key)
                self._starting.append((key, node))
        elif old and is_terminating(new) and not is_terminating(old) and key in self._original[POD]:
            self._evicted.append(key)
            self._leaving.append((self._loop.now + _GRACE_SECONDS, key))

    def _act(self):
        for key, node in self._starting:
            self._server.update(POD, key, {"status": {"phase": "Running"}})
            lock = annotations_of(self._server.objects[NODE][node]).get(cards.LOCK, "")
            if "/".join(lock.split(",")[1:]) == key:
                self._server.update(NODE, node, {"metadata": {"annotations": {cards.LOCK: None}}})
        self._starting.clear()
        while self._leaving and self._leaving[0][0] <= self._loop.now:
            self._remove_running(self._leaving.popleft()[1])

    def _remove_running(self, key):
        self._remove(POD, key)
        self._remove(_CLAIM, key)  # a running pod's claim has the pod's name

    def _remove(self, kind, key):
        if dig(self._server.objects[kind].get(key), "metadata", "finalizers"):
            self._server.update(kind, key, {"metadata": {"finalizers": None}})
        self._server.delete(kind, key, grace=0)

    def _check(self, name):
        """Adds up what the node's pods hold, terminating ones too, from the API objects alone."""
        node, used = self._server.objects[NODE][name], Counter()
        room = {resource: amount(n) for resource, n in node["status"]["allocatable"].items()}
        shared = cards.REGISTER in annotations_of(node)
        for pod in (self._pods[key] for key in self._residents[name]):
            used.update(
                {r: n for r, n in requests_of(pod).items() if not (shared and r in _SHARES)}
            )
            shares = annotations_of(pod).get(cards.ALLOCATED, "").replace(";", ":").split(":")
            for card, _, memory, cores in (share.split(",") for share in shares if share):
                used.update({(card, "memory"): int(memory), (card, "cores"): int(cores)})
                room |= {(card, "memory"): hard_jobs.CARD_MEMORY, (card, "cores"): 100}
            for use in pod["spec"].get("resourceClaims", ()):
                claim = self._claims[f"default/{use['resourceClaimName']}"]
                for result in claim["status"]["allocation"]["devices"]["results"]:
                    used[result["device"]] += 1
                    room[result["device"]] = int(result["pool"] == name)
        over = {what: n for what, n in used.items() if n > room.get(what, 0)}
        assert not over, f"{name} is overbooked: {over}"
