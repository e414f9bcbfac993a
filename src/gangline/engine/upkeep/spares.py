"""Chooses the spare nodes of jobs and queues. Lending them and taking them back are actions.

A node may become a spare while other pods still run there. It takes only borrowers from then on,
and is ready once the others have ended. Nobody is evicted to make a spare.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.pools import pools_of
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.ledger.running import worth
from gangline.engine.placement.charges import passed
from gangline.engine.placement.placer import Placer
from gangline.engine.plugins.quota import QuotaPlugin
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.held_room import HeldRoom, name_of, plain
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.engine.work import Cycle
from gangline.model.groups import Group, Queue
from gangline.model.holds import Hold, HoldReason, Place, spares_key
from gangline.model.maintenance import Exclusions, NodeWindow
from gangline.model.nodes import Node
from gangline.model.pods import Pod, Shape
from gangline.model.policy import Policy
from gangline.model.quantity import CPU, MEMORY, Resources, add, base_of

_PAUSE_SECONDS = 10.0  # between two looks at one job's or queue's spares
_LOST_SECONDS = 60.0  # after a spare was reclaimed


class Spares(Upkeep):
    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._room = door.upkeep(HeldRoom)
        self._gangs: dict[str, None] = {}  # the keys of running gangs in queues that allow spares
        self._todo: list[tuple[str, Job, int]] = []
        self._look_at_all = True
        self._stale, self._lacking = False, False
        self._looked_at, self._again_at = -math.inf, math.inf
        self._not_before: dict[str, float] = {}
        self._kept: dict[str, int] = {}  # how many spares each hold had

    def object_changed(self, kind: type, key: str) -> None:
        self._look_at_all |= kind is Queue or kind is Policy
        self._stale |= bool(self._gangs) and (
            kind in (Node, NodeWindow, Exclusions) or (kind is Group and key in self._gangs)
        )

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        self._stale |= self._lacking or info.job.key in self._gangs

    def pod_reprieved(self, info: PodInfo) -> None:
        """A gang does not count as running while its pods are marked to go."""
        if info.job.grouped and self._allows_spares(info.job):
            self._gangs[info.job.key], self._stale = None, True

    def forget(self) -> None:
        self._kept.clear()
        self._look_at_all, self._looked_at, self._todo = True, -math.inf, []

    def decided(self, decision: Decision, now: float) -> None:
        job = decision.job
        if decision.placed and job.grouped and self._allows_spares(job):
            self._gangs[job.key], self._stale = None, True
        if not self._kept or decision.waits or decision.borrowed:
            return
        taken = decision.placed or [
            *({} if job.reservation else self.ledger.nominations.get(job, {}))
        ]
        rows = {info.booking.row for info in taken if info.booking}
        for spare in [e for row in rows for e in self.ledger.pods_on_node[row] if e.pod.spare]:
            self._room.release(spare.pod.held_for, [name_of(spare)], now)
        for key, kept in self._kept.items():
            if (left := len(self._room.places.get(key, ()))) < kept:
                self._kept[key], self._not_before[key], self._stale = (
                    left,
                    now + _LOST_SECONDS,
                    True,
                )

    def _allows_spares(self, job: Job) -> bool:
        rules = self.ledger.rules(job.queue)
        return bool(rules.spare_nodes or rules.max_spare_nodes)

    def next_alarm(self) -> float:
        if self._todo or self._stale:
            return self._looked_at + _PAUSE_SECONDS * (not self._todo)
        return self._again_at

    def review(self, now: float) -> None:
        if self._look_at_all:
            self._look_at_all = False
            jobs = self.ledger.jobs.values() if self.ledger.rules.in_use else ()
            self._gangs = {
                j.key: None for j in jobs if j.grouped and j.placed and self._allows_spares(j)
            }
            self._stale = bool(self._gangs or self._room.holds)
        if not self._todo and self.next_alarm() <= now:
            self._plan(now)
        if self._todo:  # one at a time, as each takes a look at every node
            self._choose(*self._todo.pop(), now)

    def _plan(self, now: float) -> None:
        jobs = self.ledger.jobs
        self._gangs = {key: None for key in self._gangs if key in jobs and jobs[key].placed}
        self._todo = list(self._wishes())
        self._stale, self._lacking, self._looked_at = False, False, now
        wanted = {key for key, _, _ in self._todo}
        self._not_before = {key: at for key, at in self._not_before.items() if at > now}
        self._again_at = min(self._not_before.values(), default=math.inf)
        # A gang that restarts has no pods for a moment, and is about to need its spares.
        holds = (self._room.holds[key] for key in self.ledger.held)
        restarting = [hold for hold in holds if hold.reason is HoldReason.RESTART]
        needed = {spares_key(key) for h in restarting for key in (h.key, f"/{h.queue}")}
        for key, hold in list(self._room.holds.items()):
            if hold.reason is HoldReason.SPARE and key not in wanted:
                self._stale |= key in needed
                if key not in needed:
                    self._room.drop(key)
                    self._kept.pop(key, None)

    def _wishes(self) -> Iterator[tuple[str, Job, int]]:
        """A queue's spares are chosen to suit its gang on the most nodes."""
        largest: dict[str, Job] = {}
        for job in map(self.ledger.jobs.__getitem__, self._gangs):
            rules, nodes = self.ledger.rules(job.queue), len(job.members.rows)
            asked = (info.options.spare_nodes or 0 for info in job.pods.values())
            if wanted := rules.max_spare_nodes and min(max(asked), rules.max_spare_nodes):
                yield spares_key(job.identity), job, wanted
            if rules.spare_nodes and job.minimum > 1 and nodes > 1:
                other = largest.setdefault(job.queue, job)
                largest[job.queue] = job if nodes > len(other.members.rows) else other
        for queue, job in largest.items():
            yield spares_key(f"/{queue}"), job, self.ledger.rules(queue).spare_nodes

    def _choose(self, key: str, job: Job, wanted: int, now: float) -> None:
        members = [e for e in job.pods.values() if e.placed and not e.pod.placeholder]
        if not members:
            return
        ledger, held = self.ledger, self._room.places.get(key, {})
        sample, charge = _fullest_node(ledger.policy, members)
        shared = key == spares_key(f"/{job.queue}")
        name = f"queue {job.queue}" if shared else job.name
        hold = Hold(
            key=key, reason=HoldReason.SPARE, job=name, queue=job.queue, priority=job.priority
        )
        rows = self._suitable(job, sample)
        costs = self._costs((row for row in rows if ledger.nodes.names[row] in held), key)
        if sum(not ready_at for ready_at, _, _ in costs.values()) < wanted:  # else none is better
            costs = self._costs(rows, key)
        best = sorted(costs, key=lambda row: (costs[row], rows[row], ledger.nodes.names[row]))
        if now < self._not_before.get(key, 0.0):
            wanted = min(wanted, len(held))
        names = [ledger.nodes.names[row] for row in best[:wanted]]
        if unwanted := [each for each in held if each not in names]:
            self._room.release(key, unwanted, now)
        for node in reversed(names):
            if node in held and self._is_over_cap(job, sample, held[node].charge):
                self._room.release(key, [node], now)
        for node in (each for each in names if each not in held):
            if self._can_pay(job, sample, price := self._price(node, charge)):
                shape = Shape(job.namespace, {}, price)
                self._room.keep(hold, [Place(name=node, node=node, shape=shape, charge=price)], now)
        kept = self._kept[key] = len(self._room.places.get(key, ()))
        self._lacking |= kept < wanted or any(costs[row][0] for row in best[:wanted])
        if not kept:
            self._room.drop(key)
            del self._kept[key]

    def _suitable(self, job: Job, sample: PodInfo) -> dict[int, int]:
        """These nodes could take the job's pods. Each has the tier that it shares with the job."""
        ledger, group = self.ledger, job.group
        assert sample.booking
        waiting = replace(sample.pod, node="", terms=None, grants=(), claims=(), mounts=())
        placer = Placer(ledger, Cycle(self._looked_at), PodInfo(waiting, job))
        fits = placer.ceiling() > 0
        # A window may close a node to the job, or open it, with no event.
        self._again_at = min(self._again_at, max(placer.until, self._looked_at + _PAUSE_SECONDS))
        wish = (group.topology if group else None) or sample.pod.topology
        tree, own = self.state.tree.for_job(wish, ()), set(job.members.rows)
        tiers = np.full(ledger.nodes.size, -1)
        for domain in reversed(tree.root.around(own, tree.limit(wish))):
            tiers[domain.rows] = domain.tier
        pools = pools_of(ledger.nodes.at[sample.booking.row], ledger.policy)
        rows = np.flatnonzero(fits & (tiers >= 0) & ledger.nodes.usable).tolist()
        at, policy = ledger.nodes.at, ledger.policy
        return {r: tiers.item(r) for r in rows if r not in own and pools_of(at[r], policy) == pools}

    def _costs(self, rows: Iterable[int], key: str) -> dict[int, tuple[float, bool, int]]:
        return {row: cost for row in rows if (cost := self._cost(row, key)) is not None}

    def _cost(self, row: int, key: str) -> tuple[float, bool, int] | None:
        """This says when the node would be ready, or returns None if it is promised to another."""
        ledger, ready, size, kept = self.ledger, 0.0, 0, False
        for info in ledger.pods_on_node.get(row, ()):
            pod, booking = info.pod, info.booking
            if pod.held_for == key:
                kept = True
            elif pod.placeholder or info.nominated:
                return None
            elif booking and info.placed and _is_in_the_way(ledger.policy, info):
                if pod.endless:
                    return None
                ready = max(ready, ledger.rules.end(info))
                size += worth(ledger.policy, booking.charge)
        return ready, not kept, size

    def _price(self, node: str, charge: Resources) -> Resources:
        """A spare closes a whole node, so a gang that uses little of one still pays for it all."""
        queues, row = self.state.queues, self.ledger.nodes.rows[node]
        devices = (r for r in queues.capacity if self.ledger.policy.is_accelerator(r))

        def offered(resources: Iterable[str]) -> dict[str, int]:
            return {r: units for r in resources if (units := int(queues.by_node(r).item(row)))}

        whole = offered(r for r in devices if base_of(r) == r) or offered((CPU, MEMORY))
        return {**charge, **{r: max(units, charge.get(r, 0)) for r, units in whole.items()}}

    def _can_pay(self, job: Job, sample: PodInfo, charge: Resources) -> bool:
        queues = self.state.queues
        price = self._itemised(sample, charge)
        return job.queue in queues.paths and passed(queues.limits(job.queue), price) is None

    def _is_over_cap(self, job: Job, sample: PodInfo, charge: Resources) -> bool:
        """A cap may have been lowered, or a gang may have grown on its spares' quota."""
        queues, price = self.state.queues, self._itemised(sample, charge)
        return any(
            queues.placed(queue.key, resource) > cap  # a reservation may count on more
            for queue in queues.paths.get(job.queue, ())
            for resource, cap in queue.capability.items()
            if resource in price
        )

    def _itemised(self, sample: PodInfo, charge: Resources) -> Resources:
        assert sample.booking
        pools = pools_of(self.ledger.nodes.at[sample.booking.row], self.ledger.policy)
        return self.ledger.plugin(QuotaPlugin).itemised(sample, pools, charge)


def _is_in_the_way(policy: Policy, info: PodInfo) -> bool:
    """Daemons and other pods without accelerators share the gang's own nodes too."""
    pod = info.pod
    has_devices = bool(pod.claims) or any(map(policy.is_accelerator, info.charge))
    return has_devices and not (pod.terms and pod.terms.borrowed)


def _fullest_node(policy: Policy, members: list[PodInfo]) -> tuple[PodInfo, dict[str, int]]:
    """This returns a pod of the node that the job uses most, and what its pods there cost."""
    charges: dict[int, dict[str, int]] = {}
    samples: dict[int, PodInfo] = {}
    for info in members:
        assert info.booking
        add(charges.setdefault(info.booking.row, {}), plain(info.booking.charge))
        samples.setdefault(info.booking.row, info)
    row = max(charges, key=lambda row: worth(policy, charges[row]))
    return samples[row], charges[row]
