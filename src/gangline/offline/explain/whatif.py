"""Plans the same cluster again and again, each time with some objects changed."""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from gangline.engine import NodeHealth
from gangline.formats.documents import Document
from gangline.formats.sources import Source
from gangline.model.groups import Group
from gangline.model.maintenance import NodeWindow
from gangline.model.pods import Pod
from gangline.offline import plan
from gangline.offline.explain.cluster import Cluster
from gangline.offline.loading.identity import kind_of
from gangline.offline.loading.load import value_of

# In pods put back and planned again, over all trials.
_EFFORT = 400_000
_TRIAL_EFFORT = 200
_FORESEEN_STEPS = 300


class Draft:
    """Changes to one job's pods and to other objects. The last word on each counts."""

    def __init__(self, what_if: "WhatIf", job_key: str) -> None:
        self._what_if, self._key = what_if, job_key
        # The pods that wait, by UID. One that is taken out is deleted.
        self.pods = {uid: what_if.pod_documents[uid] for uid in what_if.waiting[job_key]}
        self.objects: dict[tuple[type, str], Any] = {}

    @property
    def group(self) -> Group | None:
        group: Group | None = self.get(Group, self._key)
        return group

    def members(self) -> list[Pod]:
        pods = {uid: self._what_if.pods[uid] for uid in self._what_if.members[self._key]}
        return list(filter(None, (pods | self.read_pods()).values()))

    def get(self, model: type, key: str) -> Any:
        return self.objects.get((model, key)) or self._what_if.objects[model].get(key)

    def put(self, value: Any) -> None:
        self.objects[type(value), value.key] = value

    def add(self, document: Document) -> None:
        self.put(self._what_if.read(document))

    def read_pods(self) -> dict[str, Pod | None]:
        what_if = self._what_if
        return {
            uid: what_if.read(self.pods[uid]) if uid in self.pods else None
            for uid in what_if.waiting[self._key]
            if self.pods.get(uid) is not what_if.pod_documents[uid]
        }


class WhatIf:
    """One engine serves every trial: loading a large cluster takes far longer than putting back
    what a plan has touched.
    """

    def __init__(self, cluster: Cluster, now: float, late: Callable[[], bool] = bool) -> None:
        """Takes an engine that has decided nothing yet. Once it is `late`, it is exhausted."""
        self.cluster, self.engine, self.manifests = cluster, cluster.engine, cluster.manifests
        self.now, self._late = now, late
        self.ledger = ledger = cluster.engine.ledger
        self._sources: dict[object, Source] = {source.kind: source for source in cluster.sources}
        self.objects: dict[type, dict[str, Any]] = {
            source.model: dict(ledger.all(source.model))
            for source in cluster.sources
            if source.model is not Pod
        }
        self.pod_documents: dict[str, Document] = {}  # of one job's waiting pods, by UID
        self._effort, self._resolver = _EFFORT, cluster.resolver
        self._note_pods()

    def _note_pods(self) -> None:
        ledger = self.ledger
        self.pods = {uid: info.pod for uid, info in ledger.pods.items()}
        undecided = [j for j in ledger.jobs.values() if j.waiting() or (j.group and not j.admitted)]
        self.waiting = {job.key: [info.pod.uid for info in job.waiting()] for job in undecided}
        self.members = {job.key: list(job.pods) for job in undecided}

    def serve(self, is_ours: Callable[[str], bool]) -> None:
        """Says by UID which pods are Gangline's. It comes before any trial."""
        for uid, pod in self.pods.items():
            if is_ours(uid) != pod.ours:
                self.engine.remove_pod(uid)
                self.engine.put_pod(replace(pod, ours=not pod.ours))
        self._note_pods()

    def fetch_pods(self, job_key: str) -> bool:
        """This comes before a job's drafts. It says whether its waiting pods all exist."""
        pods = [self.pods[uid] for uid in self.waiting.get(job_key, ())]
        self.pod_documents = self.manifests.of_waiting(pods)
        return job_key in self.waiting and len(self.pod_documents) == len(pods)

    @property
    def exhausted(self) -> bool:
        return self._effort <= 0 or self._late()

    def read(self, document: Document) -> Any:
        value = value_of(self._sources[kind_of(document)], document, [])
        return self._resolver.resolved(value) if isinstance(value, Pod) else value

    def trial(self, draft: Draft | None = None) -> plan.Plan:
        """The plan that the input would get with these changes."""
        self.restore(draft)
        return plan.settle(self.engine, self.now, [])

    def restore(self, draft: Draft | None = None) -> None:
        """Put the input back as it was, but for these changes."""
        changes = draft.objects if draft else {}
        undecided = [uid for members in self.members.values() for uid in members]
        self._effort -= _TRIAL_EFFORT + len(undecided) + len(changes) + len(self.pods) // 50
        self._withdraw(undecided, self.members)
        for model, initial in self.objects.items():
            wanted = initial | {key: new for (kind, key), new in changes.items() if kind is model}
            present: Mapping[str, Any] = self.ledger.all(model)
            for key in [key for key in present if key not in wanted]:
                self.engine.remove(model, key)
            for key, value in wanted.items():
                if present.get(key) is not value:
                    self.engine.put(value, key)
        for uid, pod in (self.pods | (draft.read_pods() if draft else {})).items():
            if pod and uid not in self.ledger.pods:
                self.engine.put_pod(pod)

    def foresee(self, reached: Callable[[], bool]) -> float | None:
        """When a goal is reached, if pods end as their run times and grace periods say and
        nothing else arrives. It moves the engine's clock on, so no trial may follow.
        """
        self.trial()
        ends = sorted((at, "") for at in self._reopenings() if self.now < at < math.inf)
        now, started = self.now, [e for e in self.ledger.pods.values() if not e.pod.placeholder]
        for info in (info for info in started if info.pod.terminating):
            if (gone := self.manifests.gone_by(info.pod)) > now:
                heapq.heappush(ends, (gone, info.pod.uid))
        by_key = {info.pod.key: info for info in started}
        # A hold runs out here, but in truth its successors come, and stay for who knows how long.
        held = (info for infos in self.ledger.held.values() for info in infos)
        awaited = {info.pod.node for info in held if not info.pod.spare}
        for steps_left in range(_FORESEEN_STEPS, 0, -1):
            for info in started:
                if info.placed and now < (end := self.ledger.rules.end(info)) < math.inf:
                    heapq.heappush(ends, (end, info.pod.uid))
            if not ends:
                break
            # With many to come, several share a step, which makes the answer a little late.
            now = heapq.nsmallest(math.ceil(len(ends) / steps_left), ends)[-1][0]
            while ends and ends[0][0] <= now:
                if ended := self.ledger.pods.get(heapq.heappop(ends)[1]):
                    plan.take_away(self.engine, ended)
            started = [by_key[each.pod] for each in plan.settle(self.engine, now, []).bindings]
            if reached():
                return None if awaited & set(map(self.ledger.node_of, started)) else now
        return None

    def _reopenings(self) -> list[float]:
        """Nobody knows when a node's condition will clear."""
        excluded = self.engine.upkeep(NodeHealth).exclusions.closed.values()
        windows = self.ledger.all(NodeWindow).values()
        return [w.end for w in windows] + [each.until for each in excluded if not each.condition]

    def close(self) -> None:
        """The collector cannot see a ledger's records, so it would never free a full one."""
        self._withdraw(list(self.ledger.pods), list(self.ledger.all(Group)))

    def _withdraw(self, pods: Iterable[str], groups: Iterable[str]) -> None:
        for uid in pods:
            self.engine.remove_pod(uid)
        for key in groups:
            self.engine.remove(Group, key)
        self.engine.discard_decisions(())
        self.engine.changed.clear()
