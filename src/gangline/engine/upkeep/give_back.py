"""Gives back a gang that has lost a member and found no node for it, to start whole elsewhere."""

from collections import Counter

from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.members import is_partial
from gangline.engine.ledger.records import Job, PodInfo, State
from gangline.engine.ledger.rules import RuleChanges
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.held_room import HeldRoom
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.model.containers import Timers
from gangline.model.groups import Queue
from gangline.model.holds import Hold, HoldReason
from gangline.model.pods import Phase, Pod
from gangline.model.policy import Policy
from gangline.model.runs import Purpose
from gangline.model.wording import span


class GiveBack(Upkeep):
    """A job is known by its key here, so that one that has gone is not kept alive."""

    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._lost: dict[str, None] = {}  # their time starts at the next review
        self._changes = RuleChanges()
        self._since: dict[str, float] = {}
        self._due = Timers[str]()
        self._waited: set[str] = set()  # once more, for their victims to go
        self._look_at_all, self._leading = True, False

    def pod_terminating(self, info: PodInfo) -> None:
        self.pod_ending(info, info.pod)

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        job, lost = info.job, info.placed and last.phase is not Phase.SUCCEEDED
        if lost and job.key in self._since and not is_partial(job):  # it had healed unseen
            self._forget(job.key)
        if lost:
            self._note(job)

    def pod_reprieved(self, info: PodInfo) -> None:
        """Its peers may have been evicted, or lost while it was marked to go."""
        self._note(info.job)

    def _note(self, job: Job) -> None:
        if job.grouped and self._leading and self._patience(job):
            self._lost[job.key] = None

    def _forget(self, key: str) -> None:
        self._due.cancel(key)
        self._since.pop(key, None)
        self._waited.discard(key)

    def object_changed(self, kind: type, key: str) -> None:
        self._look_at_all |= kind is Queue or kind is Policy

    def decided(self, decision: Decision, now: float) -> None:
        if decision.placed and decision.job.key in self._since and not is_partial(decision.job):
            self._forget(decision.job.key)

    def next_alarm(self) -> float:
        return self._due.earliest()

    def review(self, now: float) -> Decision | None:
        jobs = self.ledger.jobs
        if self._look_at_all:
            self._look_at_all, self._leading = False, True
            rules = self.ledger.rules
            changed = self._changes.since_last(rules, self.ledger.accounts if rules.in_use else ())
            if queues := {name for name in changed if rules(name).give_back_seconds}:
                gangs = (job for job in jobs.values() if job.started and job.group)
                self._lost |= {job.key: None for job in gangs if job.queue in queues}
        while self._lost:
            if (job := jobs.get(self._lost.popitem()[0])) and self._is_broken(job):
                self._due.set(job.key, self._since.setdefault(job.key, now) + self._patience(job))
        while self._due.earliest() <= now:
            job = jobs.get(key := self._due.pop())
            if not (job and self._is_broken(job)):
                self._forget(key)
            elif now < (due := self._since[key] + self._patience(job)):  # it has been raised
                self._due.set(key, due)
            elif decision := self._give_back(job, now):
                return decision
        return None

    def _patience(self, job: Job) -> float:
        seconds = self.ledger.rules(job.queue).give_back_seconds
        return seconds if seconds and self.ledger.rules.are_known(job.queue) else 0.0

    def _is_broken(self, job: Job) -> bool:
        return bool(job.started and job.group and self._patience(job) and is_partial(job))

    def _give_back(self, job: Job, now: float) -> Decision | None:
        patience = self._patience(job)
        self._since[job.key] = now
        self._due.set(job.key, now + patience)  # an eviction may be refused, too
        members = [info for info in job.pods.values() if info.placed and not info.pod.placeholder]
        if not (self._lacks_a_node(job) and all(e.pod.node and e.pod.replaceable for e in members)):
            return None
        if not self._budgets_allow(members):
            return None
        if job in self.ledger.nominations and not job.reservation and job.key not in self._waited:
            self._waited.add(job.key)
            return None
        hold = Hold(
            key=job.identity,
            reason=HoldReason.GIVEN_BACK,
            job=job.name,
            queue=job.queue,
            priority=job.priority,
            since=job.created,
        )
        room = self.door.upkeep(HeldRoom)
        room.drop(hold.key)
        room.keep(hold, (), now)
        for info in members:
            self.ledger.restate(info, State.RELEASING)
        why = f"its gang lost a member and found no node within {span(patience)}, so it starts anew"
        return Decision(job, victims=dict.fromkeys(members, why), purpose=Purpose.GIVE_BACK)

    def _budgets_allow(self, members: list[PodInfo]) -> bool:
        """The Eviction API asks no budget about a pod that has not started."""
        budgets, unseen = self.state.running.current_budgets(), self.state.disrupted
        covering = [budgets.of(e.pod) for e in members if e.pod.phase is Phase.RUNNING]
        wanted = Counter(budget.key for each in covering for budget in each)
        return all(
            len(each) == 1
            and wanted[budget.key] + len(unseen.get(budget.key, ())) <= budget.allowed
            for each in covering
            for budget in each
        )

    def _lacks_a_node(self, job: Job) -> bool:
        """A gang that does without its lost member, as its owner makes no other, may still work.

        But some owners wait for ever for a pod that is stuck on a dead node.
        """
        if any(not (info.pod.gates or info.pod.placeholder) for info in job.waiting()):
            return True
        stuck = (info.booking for info in job.pods.values() if info.pod.terminating)
        nodes = (self.ledger.nodes.at[booking.row] for booking in stuck if booking)
        return any(node is None or not node.ready for node in nodes)
