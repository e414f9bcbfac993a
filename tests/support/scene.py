"""Drives the engine from manifests, with a fake clock and no API server."""

from collections import Counter

import msgspec
from msgspec.structs import replace

from gangline.engine import Limits
from gangline.engine.engine import Engine
from gangline.engine.plugins.registry import BUILT_IN
from gangline.formats import marks, wire
from gangline.formats.documents import Document
from gangline.formats.sources import sources
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.offline import plan as planner
from tests.support.build import flatten

START = 1_767_225_600.0
PASSED = 6 * 3600  # a job that needs over a quarter of a small cluster is passed for this long
BY_AGE = Policy(order_by_size=False)
# No decision fits its turn, so each is searched for on the copy, in many slices, and confirmed.
ALL_IN_SLICES = Limits(turn=0, brief=0, per_pod=0, slice=300)


def plan(*manifests, policy=None, now=START):
    """What `gangline plan` makes of these manifests, or lists of them."""
    documents = [Document("test", "", body) for body in flatten(manifests)]
    return planner.make(documents, policy or Policy(), now)


def nodes_of(result):
    return {binding.pod.partition("/")[2]: binding.node for binding in result.bindings}


def reasons_of(result):
    return {pod.pod.partition("/")[2]: pod.reason.value for pod in result.pending}


def evicted(result):
    return sorted(eviction.pod.partition("/")[2] for eviction in result.evictions)


class Scene:
    """A cluster over time. Binds land at once. Victims linger until `reap`."""

    def __init__(self, *manifests, policy=None, limits=None, plugins=()):
        self.engine = Engine(policy, (*BUILT_IN, *plugins), limits)
        self.ledger = self.engine.ledger
        self.now = START
        self.evictions = []  # the name of each victim, and of the job that it was evicted for
        self.decisions = 0
        table = marks.keeping(self.ledger.policy.keys_read, sources({"gangline"}))
        self.sources = {(s.kind.api_version, s.kind.name): s for s in table}
        self._uids = {}
        self._made = 0
        self.apply(*manifests)

    def apply(self, *manifests):
        for manifest in flatten(manifests):
            source, meta = self._source(manifest), manifest["metadata"]
            key = source.kind, meta.get("namespace"), meta["name"]
            self._made += 1
            made = self._uids.setdefault(key, (f"uid-{self._made}", wire.timestamp(self.now)))
            meta = {"uid": made[0], "creationTimestamp": made[1]} | meta
            body = msgspec.json.encode(manifest | {"metadata": meta})
            value = source.read(wire.decode(body, source.wire))
            if isinstance(value, Pod):
                self.engine.put_pod(value)
            else:
                self.engine.put(value, value.key)
        return self

    def delete(self, *manifests):
        for manifest in flatten(manifests):
            source, meta = self._source(manifest), manifest["metadata"]
            uid, _ = self._uids.pop((source.kind, meta.get("namespace"), meta["name"]), ("", ""))
            key = "/".join(filter(None, (meta.get("namespace"), meta["name"])))
            if source.model is Pod:
                self.engine.remove_pod(uid)
            else:
                self.engine.remove(source.model, key + source.suffix)
        return self

    def delete_pods(self, *names):
        for name in names:
            meta = {"name": name, "namespace": self.info(name).pod.namespace}
            self.delete({"apiVersion": "v1", "kind": "Pod", "metadata": meta})
        return self

    def _source(self, manifest):
        return self.sources[manifest["apiVersion"], manifest["kind"]]

    def run(self, after=0.0):
        """Move the clock on, then decide until nothing is left to try."""
        self.now += after
        while self.step() or self.engine.searching:
            pass
        return self

    def step(self):
        """Makes one decision, if one is due. With limits, the clock moves on to the next slice."""
        decision = self.engine.decide(self.now)
        if decision is None:
            if self.engine.searching:
                self.now = max(self.now, self.engine.next_alarm())
            return None
        self.decisions += 1
        self.carry_out(decision)
        name = decision.job.name.partition("/")[2]
        self.evictions += [(info.pod.name, name) for info in decision.victims]
        return decision

    def carry_out(self, decision):
        planner.carry_out(self.engine, decision, self.now)

    def update(self, info, **fields):
        self.engine.put_pod(replace(info.pod, **fields))

    def reap(self):
        """Terminating pods go. Returns their names."""
        names = [e.pod.name for e in self.ledger.pods.values() if e.pod.terminating]
        self.delete_pods(*names)
        return names

    def info(self, name):
        return next(info for info in self.ledger.pods.values() if info.pod.name == name)

    @property
    def bound(self):
        pods = (info.pod for info in self.ledger.pods.values())
        return {pod.name: pod.node for pod in pods if pod.node and not pod.terminating}

    @property
    def running(self):
        """How many pods are bound, by the part of their name before the first hyphen."""
        return dict(Counter(name.partition("-")[0] for name in self.bound))

    @property
    def victims(self):
        return sorted(name for name, _ in self.evictions)

    def why(self, name):
        refusal = self.engine.refusal(self.info(name))
        return f"{refusal.reason}: {refusal.message}"
