"""One small random cluster, and the pods to ask about."""

import random

from tests.support import build

NODES = 4
PROBES = 4


class Case:
    """A feature edits `nodes`, `residents` (bound pods) and `probes`, and calls `add`.

    Many cases share a control plane, so whatever has no namespace takes its name from `named`,
    and so does a topology key. Probes are never placed: they may share claims and ports.
    A manifest's `status` is written too, and a `deletionTimestamp` leaves it terminating.
    """

    def __init__(self, seed):
        self.name = f"c{seed}"
        self.random = random.Random(seed)
        self.features = []
        self.namespaces = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.named(name)}}
            for name in "ab"
        ]
        self.nodes = build.nodes(NODES, self.named("n"))
        self.residents = [
            self._pod(f"resident-{i}", on=name_of(self.random.choice(self.nodes)))
            for i in range(self.random.randint(2, 6))
        ]
        self.probes = [self._pod(f"probe-{i}") for i in range(PROBES)]
        self.others = []

    def _pod(self, name, **options):
        namespace = name_of(self.namespaces[self.chance(0.25)])
        return build.pod(name, namespace=namespace, schedulerName="default-scheduler", **options)

    @property
    def pods(self):
        return self.residents + self.probes

    @property
    def manifests(self):
        return self.namespaces + self.nodes + self.others + self.pods

    def named(self, name):
        return f"{self.name}-{name}"

    def add(self, *manifests):
        self.others += build.flatten(manifests)

    def uid(self, manifest):
        """Stands for the UID that this manifest gets, in any other manifest."""
        return f"uid-of<{id(manifest)}>"

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def some(self, items, probability=0.5):
        return [item for item in items if self.chance(probability)]


def name_of(manifest):
    return manifest["metadata"]["name"]


def key_of(pod):
    return f"{pod['metadata']['namespace']}/{name_of(pod)}"


def labels_of(manifest):
    return manifest["metadata"].setdefault("labels", {})
