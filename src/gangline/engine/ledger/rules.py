"""Which rules hold for a queue's jobs, and how long they let a pod run."""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gangline.engine.ledger.homes import lineage
from gangline.engine.ledger.records import PodInfo
from gangline.model.groups import Queue
from gangline.model.policy import DEFAULT_QUEUE, ROOT
from gangline.model.runs import RunRules, least_time


class Rules:
    """A queue has the rules that it states, then its ancestors', then the configuration's."""

    def __init__(self, queues: Mapping[str, Queue], defaults: RunRules) -> None:
        self._queues, self.defaults = queues, defaults
        self._known: dict[str, RunRules] = {}

    def __call__(self, name: str) -> RunRules:
        if name not in self._queues:  # pods may name any queue, so those names are not kept
            name = ""
        if (rules := self._known.get(name)) is None:
            rules = self.defaults
            for each in reversed([*lineage(self._queues, name)]):
                if (queue := self._queues.get(each)) and queue.rules:
                    rules = replace(rules, **queue.rules)
            self._known[name] = rules
        return rules

    @property
    def in_use(self) -> bool:
        return self.defaults != RunRules() or any(each.rules for each in self._queues.values())

    def are_known(self, name: str) -> bool:
        """A queue that is missing or malformed, or is below one, may allow more than it seems."""
        queues = ((each, self._queues.get(each)) for each in lineage(self._queues, name))
        return all(not q.problem if q else each in (ROOT, DEFAULT_QUEUE) for each, q in queues)

    def time_limit(self, info: PodInfo) -> float:
        """A bound pod's limit may be raised or lifted by an admin, but by nobody else.

        This returns 0 for none.
        """
        rules, terms = self(info.job.queue), info.pod.terms
        if not (terms or info.pod.node):
            return rules.time_limit(info.stated_seconds)
        if not (terms and terms.limit_seconds and (limit := rules.time_limit(terms.run_seconds))):
            return 0.0
        return max(limit, terms.limit_seconds)

    def carried_start(self, info: PodInfo) -> float:
        """A pod that carries on this one's run counts from then, unless that is yet to come.

        If a limit was set or lowered during the run, that must not bring its end forward.
        """
        terms = info.pod.terms
        fresh = self(info.job.queue).time_limit(terms.run_seconds if terms else 0.0)
        return info.began + ((self.time_limit(info) or math.inf) - fresh if fresh else 0.0)

    def end(self, info: PodInfo) -> float:
        """A placed pod will have ended by then, as far as anybody has said."""
        stated, limit = info.stated_seconds or math.inf, self.time_limit(info) or math.inf
        return min(info.started + stated, info.began + limit)

    def run_seconds(self, info: PodInfo) -> float:
        """The pod will run this long at most, as far as anybody has said. 0 is unknown."""
        return least_time(info.stated_seconds, self.time_limit(info))


class RuleChanges:
    """Most changes to a queue change no rule, and must not cost a look at every job."""

    def __init__(self) -> None:
        self._seen: dict[str, RunRules | None] = {}

    def since_last(self, rules: Rules, names: Iterable[str]) -> set[str]:
        """This returns those of the queues that are new, or whose rules have changed."""
        old = self._seen
        self._seen = {name: rules(name) if rules.are_known(name) else None for name in names}
        return {name for name, each in self._seen.items() if name not in old or old[name] != each}
