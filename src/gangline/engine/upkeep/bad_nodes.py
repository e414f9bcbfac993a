"""Decides which nodes are bad, and which of those the cap allows to be excluded."""

import math
from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from gangline.engine.ledger.records import PodInfo
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.failures import Failure, Failures
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.model.maintenance import BadNodes, Exclusions, NodeExclusion
from gangline.model.nodes import Node
from gangline.model.pods import Phase, Pod
from gangline.model.policy import Policy
from gangline.model.reasons import ClusterEvent

_FEW_NODES = 3  # any namespace may have failures on so many


class NodeHealth(Upkeep):
    """The leader decides here, and its NodeExclusion objects follow.

    An object that it did not write is taken over: it is an earlier leader's, or an admin's. A
    deletion that it did not ask for lifts the exclusion. It tells its own by their `since`.
    """

    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self.reviews = 0
        self.due = False  # something has changed since the last review
        self._now, self._alarm = 0.0, math.inf
        self._failures, self._failed = Failures(), list[Failure]()
        self._current = Exclusions()
        # Each of these is by node.
        self._conditions: dict[str, str] = {}  # the first listed one that it has
        self._seen: dict[str, NodeExclusion] = {}
        self._written: dict[str, NodeExclusion] = {}  # since the last review
        self._deleted: dict[str, NodeExclusion] = {}
        self._ended: dict[str, float] = {}  # the `since` of the last exclusion that we ended
        self._lifted: dict[str, tuple[str, float]] = {}  # this condition is ignored until then

    @property
    def exclusions(self) -> Exclusions:
        """A standby knows only what the leader has written."""
        return self._current if self.reviews else Exclusions(dict(self._seen))

    def object_changed(self, kind: type, key: str) -> None:
        if kind is NodeExclusion:
            self._note_object(key, self.ledger.all(NodeExclusion).get(key))
        elif kind is Node and (self.ledger.policy.bad_nodes or self._seen or self._ended):
            self._note_node(key)
        elif kind is Policy:
            for name in self.ledger.all(Node):
                self._note_node(name)

    def _note_object(self, name: str, new: NodeExclusion | None) -> None:
        self.due, old = True, self._seen.pop(name, None)
        self._written.pop(name, None)
        if new:
            self._seen[name] = self._written[name] = new
            self._deleted.pop(name, None)
        elif old and name in self.ledger.all(Node) and old.since > self._ended.get(name, -1):
            self._deleted[name] = old

    def _note_node(self, name: str) -> None:
        node, settings = self.ledger.all(Node).get(name), self.ledger.policy.bad_nodes
        has = node.conditions if node else ()
        listed = [each for each in settings.conditions if each in has] if settings else []
        # Any node's coming or going may change the cap.
        self.due |= bool(listed or self._current.closed or self._current.over_cap or self._lifted)
        if listed:
            self._conditions[name] = listed[0]
        else:
            self._conditions.pop(name, None)
            self._lifted.pop(name, None)
        if name in self._deleted and self._deleted[name].condition not in ("", *has):
            del self._deleted[name]
        if node is None:
            self._ended.pop(name, None)
            self._deleted.pop(name, None)
            self._failures.forget(name)

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        settings, job = self.ledger.policy.bad_nodes, info.job
        if not (settings and settings.failures and last.ours and last.node) or info.pod.finished:
            return
        # A gang's other pods fail once it has lost one, whatever the cause of that was.
        if last.failed_for or (job.grouped and last.phase is not Phase.SUCCEEDED):
            name = job.key if job.grouped else f"{last.namespace}/{last.failed_for}"
            node = last.node if last.failed_for and info.placed else ""
            self._failed.append(Failure(name, last.namespace, node))

    def stand_by(self, now: float) -> None:
        """The leader has weighed these. Days later, they must not count as having just happened."""
        self._failed.clear()
        self._deleted = {name: old for name, old in self._deleted.items() if now < old.until}

    def next_alarm(self) -> float:
        return self._now if self.due or self._failed else self._alarm

    def review(self, now: float) -> None:
        self._now = now
        suspects = self._suspects(now) if self._failed else {}
        if not (self.due or suspects or now >= self._alarm):
            return
        self.due, self.reviews = False, self.reviews + 1
        recorded, bad = self._recorded(now), dict[str, NodeExclusion]()
        for known in (suspects, self._current.over_cap, recorded):
            bad |= {name: each for name, each in known.items() if self._stands(each, now)}
        bad |= self._by_condition(bad, now)
        self._settle(self._capped(bad, recorded), recorded, now)

    def _suspects(self, now: float) -> dict[str, NodeExclusion]:
        failed, self._failed, suspects = self._failed, [], {}
        settings = self.ledger.policy.bad_nodes
        if not (settings and settings.failures):
            return {}
        most = max(settings.cap(len(self.ledger.all(Node))), _FEW_NODES)
        for failure in failed:
            if failure.node in self._current.closed:
                failure = failure._replace(node="")
            if jobs := self._failures.add(failure, settings.failures, most, now):
                self._failures.forget(failure.node)
                minutes = settings.failures.within_seconds / 60
                text = f"{jobs} different jobs failed on it within {minutes:g} min"
                suspects[failure.node] = _new(failure.node, settings, now, text)
        return suspects

    def _recorded(self, now: float) -> dict[str, NodeExclusion]:
        """This returns the last exclusions, with what others have done to their objects."""
        recorded, settings = dict(self._current.closed), self.ledger.policy.bad_nodes
        while self._deleted:
            name, old = self._deleted.popitem()
            if now < old.until and recorded.get(name, old).since == old.since:
                recorded.pop(name, None)
                self._ended[name] = old.since
                if settings and name in self._conditions:
                    self._lifted[name] = self._conditions[name], now + settings.exclude_seconds
        while self._written:
            name, new = self._written.popitem()
            if self._ended.get(name, -1) < new.since >= recorded.get(name, new).since:
                recorded[name] = new
        return recorded

    def _stands(self, exclusion: NodeExclusion, now: float) -> bool:
        """Without the settings, as in a plan of a snapshot, any condition counts as listed."""
        node, settings = self.ledger.all(Node).get(exclusion.key), self.ledger.policy.bad_nodes
        if node is None or now >= exclusion.until:
            return False
        listed = settings is None or exclusion.condition in settings.conditions
        return not exclusion.condition or (listed and exclusion.condition in node.conditions)

    def _by_condition(
        self, bad: Mapping[str, NodeExclusion], now: float
    ) -> dict[str, NodeExclusion]:
        settings, found = self.ledger.policy.bad_nodes, {}
        self._lifted = {name: lift for name, lift in self._lifted.items() if now < lift[1]}
        for name, condition in self._conditions.items():
            if settings and name not in bad and self._lifted.get(name, ("",))[0] != condition:
                text = f"it has the condition {condition}"
                found[name] = replace(_new(name, settings, now, text), condition=condition)
        return found

    def _capped(
        self, bad: dict[str, NodeExclusion], recorded: Mapping[str, NodeExclusion]
    ) -> Exclusions:
        """Conditions go first, as tenants can cause failures. Then those that are excluded stay."""
        policy, nodes = self.ledger.policy, self.ledger.nodes
        if not (bad and (settings := policy.bad_nodes)):
            return Exclusions(bad)
        models = nodes.label(policy.pool_labels[0] if policy.pool_labels else "")[0]
        sizes = Counter(models[nodes.usable].tolist())
        left = {model: settings.cap(size) for model, size in sizes.items()}
        in_all, result = settings.cap(sizes.total()), Exclusions()
        for name in sorted(bad, key=lambda n: (n not in self._conditions, n not in recorded, n)):
            model = models.item(row := nodes.rows[name])
            if not nodes.usable[row]:  # it takes no work anyway, so it needs no part of the cap
                if name in recorded or not bad[name].condition:
                    result.closed[name] = bad[name]
            elif in_all and left[model]:
                result.closed[name] = bad[name]
                in_all, left[model] = in_all - 1, left[model] - 1
            else:
                result.over_cap[name] = bad[name]
        return result

    def _settle(self, new: Exclusions, recorded: Mapping[str, NodeExclusion], now: float) -> None:
        for name, exclusion in recorded.items():
            if new.closed.get(name) is not exclusion and name in self.ledger.all(Node):
                self._ended[name] = exclusion.since
        for name, exclusion in new.closed.items():
            if recorded.get(name) is not exclusion:
                since = max(math.floor(now), self._ended.get(name, -1) + 1)
                new.closed[name] = replace(exclusion, since=since)
        ends = [each.until for each in (*new.closed.values(), *new.over_cap.values())]
        self._alarm = min([*ends, *(until for _, until in self._lifted.values())], default=math.inf)
        old, self._current = self._current, new
        if (old.closed, old.over_cap) == (new.closed, new.over_cap):
            return
        if new.closed or new.over_cap:
            self.door.put(new, "")
        else:
            self.door.remove(Exclusions, "")
        if old.closed.keys() != new.closed.keys():
            self.door.wake(ClusterEvent.ALL)


def _new(node: str, settings: BadNodes, now: float, message: str) -> NodeExclusion:
    until = math.ceil(now + settings.exclude_seconds)
    return NodeExclusion(key=node, since=math.floor(now), until=until, message=message)
