"""Past use, as docs/queues.md describes it, counted from the API server's pods."""

import json
from collections import Counter

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.gangs import ROOT, path_of, queue_of
from tests.faults.objects import annotations_of, dig, key_of
from tests.faults.queues import is_charged_by_device, owed
from tests.support.build import GPU

HALF_LIFE = 60.0  # the shortest that a configuration can have


class PastUse:
    """It counts only whole GPUs, and judges only where no queue states a quota."""

    def __init__(self, world, checker):
        self._world, self._tally, self._view = world, checker.tally, checker._truth
        self._levels, self._held = Counter(), Counter()
        self._since = self._at = world.now
        world.server.observers.append(self._changed)
        world.on_decision.append(self._decided)

    def _changed(self, kind, *_):
        if kind is kinds.POD or kind is kinds.QUEUE:
            self._advance()
            self._held = self._holdings()

    def _advance(self):
        kept = 0.5 ** ((self._world.now - self._at) / HALF_LIFE)
        for name in self._levels | self._held:
            self._levels[name] = self._levels[name] * kept + self._held[name] * (1 - kept)
        self._at = self._world.now

    def _holdings(self):
        held = Counter()
        for pod in self._view[kinds.POD].values():
            if gangs.is_ours(pod) and objects.holds_room(pod) and not is_charged_by_device(pod):
                for name in path_of(queue_of(pod, self._view), self._view):
                    held[name] += objects.requests_of(pod).get(GPU, 0) / 1000
        return held

    def _mean(self, name):
        self._advance()
        return self._levels[name] / (1 - 0.5 ** ((self._at - self._since) / HALF_LIFE) or 1)

    def _is_plain(self):
        """Whether no queue states a quota, and every pod is priced by its requests."""
        quotas = any(owed(name, self._view) for name in self._view[kinds.QUEUE])
        return not quotas and not any(map(is_charged_by_device, self._view[kinds.POD].values()))

    def _decided(self, decision):
        """A queue that has used about as much does not end another's turn."""
        view, now = decision.view | {gangs.BOUND_IN: self._view[gangs.BOUND_IN]}, self._world.now
        pods = view[kinds.POD]
        claimant = next((pods[key] for key in decision.members if key in pods), None)
        self._tally["turns"] += any(
            info.pod.key in decision.placed and info.pod.terms.turn_until
            for info in decision.replica.core.ledger.pods.values()
        )
        for victim in map(pods.get, decision.victims if claimant and self._is_plain() else ()):
            terms = json.loads(annotations_of(victim).get("gangline.io/bound-as", "{}"))
            if terms.get("turnUntil", 0) <= now or terms.get("backfilledUntil", now) < now:
                continue
            paths = (path_of(queue_of(pod, view), view) for pod in (claimant, victim))
            for own, other in _parting(*paths, view):
                theirs = (max(self._mean(other), self._held[other]) + 1) / _weight(other, view)
                fair = self._mean(own) / _weight(own, view) < theirs / 2
                assert fair, f"{key_of(victim)} was reclaimed during its queue's turn"

    def at_rest(self):
        """Long after the last change, only what runs is remembered."""
        averages = _averages(self._world.core, self._world.now)
        for name in ("default", *self._view[kinds.QUEUE]) if self._is_plain() else ():
            if ROOT in path_of(name, self._view)[1:]:
                # Each pod without a GPU counts for a little.
                extra = averages[name] - self._mean(name)
                assert -0.1 < extra < 1.1, f"the past use of {name} is off by {extra} GPUs"
                self._tally["averages"] += self._mean(name) > 1

    def compare(self, old, fresh):
        """A process that has only the record and the pods knows the same past."""
        before, after = (_averages(core, self._world.now) for core in (old, fresh))
        for name in before | after:
            assert abs(before[name] - after[name]) < 0.05, f"{name}: {before} became {after}"


def _averages(core, now):
    found = Counter()
    for name, use in core.engine.past_use.record(now).queues.items():
        found[name] = use.gpus
        found.update({f"{name}/{namespace}": n for namespace, n in use.namespaces.items()})
    return found


def _parting(own, other, view):
    """Past use has no say between queues of different priorities."""
    priorities = {dig(view[kinds.QUEUE].get(p[0]), "spec", "priority") or 0 for p in (own, other)}
    pairs = zip(own[::-1], other[::-1], strict=False)
    return [pair for pair in pairs if pair[0] != pair[1]][: len(priorities) == 1]


def _weight(name, view):
    return dig(view[kinds.QUEUE].get(name), "spec", "weight") or 1
