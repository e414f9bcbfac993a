"""Tries every placement of a job. The features say what a pod takes and where it may go."""

import itertools
from collections import Counter

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.features import UNKNOWN
from tests.faults.gangs import is_member, is_waiting, peers_of
from tests.faults.objects import key_of, labels_of, node_of


class Search:
    def __init__(self, features):
        self.features = features

    def fits(self, pod, view, gone=(), spare=1):
        """Whether the pod's job could reach its minimum, or add `spare` pods. None if unknown."""
        placements, found = self.placements(pod, view, gone, spare), False
        if placements is UNKNOWN:
            return None
        for members, taken in placements:
            if not self.doubted(members, taken, self.usage(tenants(view, gone), view), view):
                return True
            found = None
        return found

    def placements(self, pod, view, gone=(), spare=1):
        """Each way to start the job once these pods have gone: its members, and what they add."""
        peers = [p for p in peers_of(pod, view) if key_of(p) not in gone]
        members = [p for p in peers if is_member(p)]
        choices = []
        for peer in filter(is_waiting, peers):
            nameless = peer | {"metadata": peer["metadata"] | {"uid": ""}}  # it was never bound
            tried = (on(nameless, node) for node in view[kinds.NODE])
            allowed = [each for each in tried if not self.forbidden(each, view)]
            ways = [(each, [f.options(each, view) for f in self.features]) for each in allowed]
            if any(UNKNOWN in options for _, options in ways):
                return UNKNOWN
            choices.append([(p, way) for p, options in ways for way in itertools.product(*options)])
        need = max(gangs.minimum_of(pod, view) - len(members), 0) or spare
        used = self.usage(tenants(view, gone), view)
        room = {
            slot: slot[0].capacity(slot, view) - used[slot]
            for slot in {s for ways in choices for _, way in ways for part in way for s in part}
        }
        return self._extend(choices, need, members, {}, room, view)

    def _extend(self, choices, need, members, taken, room, view):
        if not need:
            yield members, taken
        if not need or need > len(choices):
            return
        for pod, way in choices[0]:
            more = {slot: taken.get(slot, 0) + n for part in way for slot, n in part.items()}
            together = [*members, pod]
            if all(n <= room[s] for s, n in more.items()) and not self.separated(together, view):
                yield from self._extend(choices[1:], need - 1, together, taken | more, room, view)
        yield from self._extend(choices[1:], need, members, taken, room, view)

    def usage(self, pods, view):
        used = Counter()
        for pod in pods:
            for feature in self.features:
                for slot, units in feature.holds(pod, view).items():
                    used[slot] += units
        return used

    def doubted(self, members, taken, used, view):
        return any(feature.doubts(members, taken, used, view) for feature in self.features)

    def separated(self, members, view):
        placed = [pod for pod in members if objects.holds_room(pod)]
        return any(feature.separates(placed, view) for feature in self.features)

    def forbidden(self, pod, view):
        node, group = view[kinds.NODE].get(node_of(pod)), gangs.group_of(pod, view)
        if node is None or group is None:
            return "its node or its group is missing"
        if any(gangs.BROKEN in labels_of(item) for item in (pod, group)):
            return "it or its group is malformed"
        return next(filter(None, (f.forbids(pod, node, view) for f in self.features)), None)


def on(pod, node):
    return pod | {"spec": pod["spec"] | {"nodeName": node}}


def tenants(view, gone=()):
    return [p for key, p in view[kinds.POD].items() if key not in gone and objects.holds_room(p)]
