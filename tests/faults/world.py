"""A whole cluster on a fake clock: a modelled API server, its actors, and real schedulers.

world = World(nodes(2), gang("a", 2, gpus=8)).run(5)
assert world.bound == {"a-0": "n0", "a-1": "n1"}
"""

import heapq
import itertools
import random
from collections import Counter

from gangline.engine import Limits
from gangline.formats import kinds
from gangline.model.api import WRITE_TIMEOUT
from gangline.model.policy import Policy
from tests.faults import objects
from tests.faults.actors import Budgets, Kubelets, Workloads
from tests.faults.api_server import ApiServer, kind_of
from tests.faults.network import Network
from tests.faults.objects import key_of, name_of, node_of
from tests.faults.replica import Replica
from tests.support.build import flatten

START = 1_767_225_600.0
LEASE_SECONDS = 10.0  # for which a leader that cannot renew goes on sending
_MOST_EVENTS = 10_000  # in one run, and more for each pod


class World:
    def __init__(self, *manifests, policy=None, seed=0):
        self.now = START
        self.random = random.Random(seed)
        self.policy = policy or Policy()
        self.limits = Limits()
        self.controllers, self.gang_scheduling = (), ""
        self.server = ApiServer(lambda: self.now)
        self.server.observers.append(self._broadcast)
        self.network = Network(self)
        self.on_decision = []  # each is called with a Decision
        self.on_request = []  # each is called with a replica and its Request
        self.on_reply = []  # the same, and with the Reply
        self.kubelets, self.workloads = Kubelets(self), Workloads(self)
        Budgets(self)
        self.replicas = []  # the first holds the Lease, or is next to
        self._events = []
        self._order = itertools.count()
        self.create(*manifests)
        self.after(0, lambda: self.replicas or self.add_replica().lead())

    # Time

    def at(self, when, act):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), act))

    def after(self, seconds, act):
        self.at(self.now + seconds, act)

    def run(self, seconds, until=None):
        """Let time pass, but stop at once when `until` returns true."""
        end, events = self.now + seconds, self._events
        # Where no decision fits its turn, one search may be a few thousand tiny slices.
        most = _MOST_EVENTS * (1 if self.limits.turn else 10)
        for _ in range(most + 100 * len(self.server.objects[kinds.POD])):
            if until and until():
                return self
            if not events or events[0][0] > end:
                assert until is None, f"what was awaited did not happen in {seconds} s"
                self.now = end
                return self
            self.now, _, act = heapq.heappop(events)
            act()
        raise AssertionError("the cluster never comes to rest")

    # Schedulers

    @property
    def leader(self):
        return self.replicas[0]

    @property
    def core(self):
        return self.leader.core

    def add_replica(self):
        self.replicas.append(Replica(self))
        return self.replicas[-1]

    def crash(self):
        """Kill the leader. A standby or a new process follows when its last write has landed."""
        self.replicas.pop(0).alive = False
        self._elect(max(self.network.last_landing - self.now, 0))
        return self

    def pause(self, seconds):
        """Freeze the leader. If that outlasts its Lease, it wakes up deposed."""
        leader = self.leader
        leader.paused_until = max(leader.paused_until, self.now + seconds)
        if leader.paused_until - self.now > LEASE_SECONDS:
            leader.lease_until = self.now + LEASE_SECONDS
            self.at(leader.paused_until + 1, lambda: setattr(leader, "alive", False))
            self.replicas.pop(0)
            self._elect(LEASE_SECONDS + WRITE_TIMEOUT)
        return self

    def _elect(self, wait):
        successor = self.leader if self.replicas else self.add_replica()
        self.after(wait, successor.lead)

    def stall(self, kind, seconds):
        """The leader hears nothing of this kind for a while, and then all that it missed."""
        self.leader.watches[kind].stalled_until = self.now + seconds
        return self

    def cut(self, kind, seconds):
        """The same, but the history has expired by then, so it has to list again."""
        self.after(seconds, self.leader.watches[kind].relist)
        return self.stall(kind, seconds + 1e-3)

    def outage(self, seconds):
        """The API server is killed and started again."""
        self.network.down_until = max(self.network.down_until, self.now + seconds)
        for kind in self.leader.watches:
            self.cut(kind, seconds)
        return self

    def _broadcast(self, kind, old, new):
        for replica in self.replicas:
            if kind in replica.watches:
                replica.watches[kind].changed(old, new)

    # Objects

    def create(self, *manifests):
        for manifest in flatten(manifests):
            self.server.create(manifest)
        return self

    def delete(self, *manifests, grace=0):
        """With `grace=None`, a bound pod lasts until its kubelet has ended it."""
        for manifest in flatten(manifests):
            self.server.delete(kind_of(manifest), key_of(manifest), grace)
        return self

    def patch(self, manifest, patch):
        self.server.update(kind_of(manifest), key_of(manifest), patch)
        return self

    def get(self, kind, name, namespace="default"):
        return self.server.objects[kind].get(f"{namespace}/{name}" if kind.namespaced else name)

    def all(self, kind):
        return list(self.server.objects[kind].values())

    def pod(self, name):
        return self.get(kinds.POD, name)

    @property
    def bound(self):
        """The node of each pod that holds room and is not leaving."""
        pods = (p for p in self.all(kinds.POD) if objects.holds_room(p))
        return {name_of(pod): node_of(pod) for pod in pods if not objects.is_terminating(pod)}

    @property
    def running(self):
        """How many pods are bound, by the part of their name before the first hyphen."""
        return dict(Counter(name.partition("-")[0] for name in self.bound))

    def why(self, name):
        """What a waiting pod's status says."""
        return objects.condition_of(self.pod(name), "PodScheduled").get("message", "")

    def sent(self, method, ending=""):
        """The paths of the schedulers' requests so far."""
        requests = (request for _, request in self.network.sent if request.method == method)
        return [request.path for request in requests if request.path.endswith(ending)]
