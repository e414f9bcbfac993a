"""Clusters whose small pods are spread out and movable, and what a move must live up to."""

import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from gangline.formats import kinds
from gangline.model.policy import ResourceScore
from gangline.model.runs import Defragmentation
from tests.faults import gangs, objects
from tests.faults.actors import RUNS_FOR, owned_by
from tests.faults.features import Feature
from tests.faults.objects import annotations_of, dig, key_of, name_of, node_of, uid_of
from tests.faults.search import Search, on, tenants
from tests.faults.simulation import _STORM_SECONDS, FEATURES, Simulation
from tests.support import build
from tests.support.moves import MOVABLE

_HOUR = 3600
_SETTLES = 60  # an undisturbed move is over within this many seconds, beyond its notice
_ECHOES = 300  # a fault may still be felt after this many


@dataclass
class Move:
    at: float
    replica: object
    job: tuple  # its group's kind and key
    victims: dict  # by UID: the name that its successors share
    evicted: set = field(default_factory=set)
    superseded: set = field(default_factory=set)
    started: bool = False
    replaced: set = field(default_factory=set)


class Moves(Feature):
    def __init__(self):
        self.search = None
        self.judged = 0
        self._moves = []
        self._upsets = []  # the spans of time in which a move may fail through no fault of its own

    def start(self, world):
        self._world, dice = world, world.random
        self._notice = dice.choice((0, 0, 10))
        world.policy = replace(
            world.policy,
            rules=replace(world.policy.rules, defragment=True, notice_seconds=self._notice),
            defragmentation=Defragmentation(pods_per_hour=dice.choice((3, 60, 60))),
            resource_scores=(ResourceScore(5, spread={build.GPU: 1}),),
        )
        world.server.observers.append(self._changed)
        world.on_decision.append(self._decided)

    def furnish(self, dice, nodes):
        nodes[:] = [build.node(f"n{i}", gpus=8, cpu=16) for i in range(dice.choice((2, 3, 3)))]
        return []

    def dress(self, dice, draft):
        late = 20 < draft.arrives < _STORM_SECONDS and dice.random() < 0.6
        if late or draft.name.startswith("late"):
            draft.size, draft.gpus = dice.choice((1, 1, 1, 1, 2)), dice.choice((7, 8, 8))
            draft.add({"metadata": {"annotations": {RUNS_FOR: "25"}}})
            return
        draft.size, draft.gpus = dice.choice((1, 2, 2, 3)), dice.choice((1, 1, 2))
        if draft.name.startswith("j"):  # or the storm's jobs would leave too few cards free
            draft.add({"metadata": {"annotations": {RUNS_FOR: "80"}}})
        if dice.random() < 0.95:
            draft.add({"metadata": {"annotations": {MOVABLE: "true"}}})
        if dice.random() < 0.9:
            draft.add(owned_by(dice.choice(("Job", "ReplicaSet")), draft.name))

    def upset(self, seconds):
        self._upsets.append((self._world.now, self._world.now + seconds))

    def _decided(self, decision):
        if decision.victims and decision.purpose != "Moved":
            self.upset(_SETTLES)
        # A pod whose move was refused may be evicted later, but that is the later decision's doing.
        again = {uid_of(decision.view[kinds.POD][key]) for key in decision.victims}
        for move in self._moves:
            move.superseded |= again if move.at < self._world.now else set()

    def judge_upkeep(self, decision):
        if decision.purpose != "Moved":
            return False
        view, pods = decision.view, decision.view[kinds.POD]
        waiting = next(p for p in map(pods.get, decision.members) if p and gangs.is_waiting(p))
        victims, gone = (
            [pods[key] for key in decision.victims],
            [*decision.victims, *decision.leaving],
        )
        for victim in victims:
            assert annotations_of(victim).get(MOVABLE) == "true", f"{key_of(victim)} is not movable"
            assert objects.owner_of(victim), f"nothing would make {key_of(victim)} again"
            left = [p for p in gangs.peers_of(victim, view) if key_of(p) not in gone]
            whole = sum(map(gangs.is_member, left)) >= gangs.minimum_of(victim, view)
            assert whole or not any(map(objects.holds_room, left)), "a moved pod's gang was torn"
        needless = decision.alone and self.search.fits(waiting, view, decision.leaving)
        assert not needless, f"{key_of(waiting)} would fit without moving {decision.victims}"
        self._judge_destinations(decision, waiting, victims, gone)
        names = {uid_of(victim): _lineage(victim) for victim in victims}
        self._moves.append(Move(self._world.now, decision.replica, gangs.group_id(waiting), names))
        return True

    def _judge_destinations(self, decision, waiting, victims, gone):
        """With every moved pod on its new node, no node is overbooked and the job fits."""
        view = decision.view
        # What a pod records of its cards and devices holds only on its old node.
        plain = (p for p in victims if not (dig(p, "spec", "resourceClaims") or _has_shares(p)))
        moved = {key_of(pod): on(pod, decision.moves[key_of(pod)]) for pod in plain}
        after = view | {
            kinds.POD: {k: p for k, p in view[kinds.POD].items() if k not in gone} | moved
        }
        used = self.search.usage(tenants(after), after)
        for pod in moved.values():
            problem = self.search.forbidden(pod, after)
            assert not problem, f"{key_of(pod)} is to move to {node_of(pod)}, but {problem}"
            for slot in self.search.usage([pod], after):
                assert used[slot] <= slot[0].capacity(slot, after), f"no room for {key_of(pod)}"
        assert self.search.fits(waiting, after) is not False, f"{key_of(waiting)} would not start"

    def _changed(self, kind, old, new):
        if kind is not kinds.POD or not new:
            return
        _, request = self._world.network.landing or (None, None)
        evicted = request and request.path.endswith("/eviction") and not objects.is_finished(new)
        bound = old and node_of(new) and not node_of(old)
        for move in self._moves:
            if self._world.now > move.at + self._notice + _SETTLES:
                continue
            if evicted and uid_of(new) in move.victims.keys() - move.superseded:
                move.evicted.add(uid_of(new))
            move.started |= bool(bound and gangs.group_id(new) == move.job)
            if bound or objects.phase_of(new) == "Succeeded":
                move.replaced.add(_lineage(new))

    def has_timer(self, view):
        """A cooldown or the rate limit may yet allow more moves."""
        return bool(self._moves) and self._world.now < self._moves[-1].at + _HOUR + 2 * _ECHOES

    def leaks(self, view):
        made = [move for move in self._moves if move.evicted]
        limit = self._world.policy.defragmentation.pods_per_hour
        for index, move in enumerate(made):
            hour = [later for later in made[index:] if later.at < move.at + _HOUR]
            own = len({uid for e in hour if e.replica is move.replica for uid in e.evicted})
            assert own <= limit, f"{own} pods were moved within an hour"
            end = move.at + self._notice + _SETTLES
            if any(start <= end and move.at <= until for start, until in self._upsets):
                continue
            self.judged += 1
            names = {move.victims[uid] for uid in move.evicted}
            assert move.started, f"{names} moved, and {move.job[1]} did not start"
            assert names <= move.replaced, f"{names - move.replaced} moved, and got no room"
            again = [later for later in hour[1:] if names & set(later.victims.values())]
            assert not again, f"{names} moved again within the cooldown"
        # A hold with no room keeps a waiting job's place in line. Any with room is a leak anyway.
        pods = filter(gangs.is_waiting, view[kinds.POD].values())
        waiting = {objects.labels_of(pod).get("job") for pod in pods}
        holds = (each["spec"] for each in view[kinds.ROOM_HOLD].values())
        jobs = (spec["job"] for spec in holds if spec["reason"] == "Move")
        return [job for job in jobs if re.split("[/-]", job)[1] not in waiting]


def _lineage(pod):
    return name_of(pod).partition(".")[0]


def _has_shares(pod):
    return any(key.startswith("hami.io/") for key in annotations_of(pod))


# With as many other features as usual, few jobs would wait only for scattered cards.
_SHARES = {Moves: 1.0} | {
    each: 1.0 if share == 1 else share / 2 for each, share in FEATURES.items()
}


class MoveSimulation(Simulation):
    """More large jobs come after the storm, when nothing excuses a move that fails."""

    options = " --moves"

    def __init__(self, seed, trace=None):
        super().__init__(seed, trace, _SHARES)
        self.moves = self.features[0]
        self.moves.search = Search(self.features)

    def _storm(self):
        self.moves.upset(_STORM_SECONDS + _ECHOES)
        self._submit("small", 0)
        super()._storm()
        for index in range(3):
            self._submit(f"small{index}", arrival := _ECHOES + 2 * _SETTLES * index)
            self._submit(f"late{index}", arrival + 10)
        self.world.run(_ECHOES + 6 * _SETTLES)

    def run(self):
        super().run()
        self.checker.tally["undisturbed moves"] += self.moves.judged
        return self
