"""Judges what schedulers do to the modelled cluster. It shares no code with the engine.

A scheduler cannot know what it has not been shown, so a node that shrinks or a pod that another
scheduler binds is held against it only once seen. All that any of our schedulers bound counts
always, seen or not.
"""

import itertools
import json
from collections import Counter

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.api_server import KINDS, parse
from tests.faults.gangs import group_id, is_member, is_waiting, peers_of
from tests.faults.objects import annotations_of, dig, key_of, node_of, uid_of
from tests.faults.promise import Promise
from tests.faults.search import Search, on


class Checker:
    def __init__(self, world, features):
        self.tally = Counter()
        self._world, self._features = world, features
        self._search, self._promise = Search(features), Promise(features)
        self.bound_in = {}
        self._truth = {kind: world.server.objects[kind] for kind in KINDS}
        self._truth[gangs.BOUND_IN] = self.bound_in
        self._turns = itertools.count()
        self._placements = {}  # by pod UID and node: the decision's turn and view
        self._preemptions = {}  # by victim UID: the decision
        self._ran = set()  # the UIDs of groups that have had their minimum running
        world.on_decision.append(self._decided)
        world.on_request.append(self._requested)
        world.server.observers.append(self._changed)

    def decision_against(self, pod):
        return self._preemptions.get(uid_of(pod))

    # Decisions

    def _decided(self, decision):
        assert all(w.loaded for w in decision.replica.watches.values()), "decided before loading"
        pods = decision.view[kinds.POD]
        decision.view[gangs.BOUND_IN] = self.bound_in
        for key in [*decision.placed, *decision.victims]:
            assert key in pods, f"decided about {key}, which it has seen go"
        # A leader that thaws after its Lease has not seen its successor's binds, and sends none.
        deposed = self._world.now >= decision.replica.lease_until
        for key, node in () if deposed else self._binds_to_come():
            counted = node_of(pods[key]) == node and key not in decision.placed
            assert counted, f"the room of {key} is free, although its Binding is yet to land"
        if decision.placed:
            self._judge_placement(decision)
        if decision.victims and decision.purpose == "Preempted":
            self._judge_preemption(decision)
        elif decision.victims:
            self.tally[f"decisions of purpose {decision.purpose}"] += 1
            self._preemptions |= {uid_of(pods[key]): decision for key in decision.victims}
            judged = [feature.judge_upkeep(decision) for feature in self._features]
            assert any(judged), f"nothing calls for victims of purpose {decision.purpose}"

    def _binds_to_come(self):
        for request in self._world.network.in_the_air:
            if request.path.endswith("/binding"):
                key, binding = parse(request.path)[1], json.loads(request.body)
                pod = self._truth[kinds.POD].get(key)
                if (
                    dig(pod, "metadata", "resourceVersion")
                    == binding["metadata"]["resourceVersion"]
                ):
                    yield key, binding["target"]["name"]

    def _judge_placement(self, decision):
        view, turn = decision.view, next(self._turns)
        placed = [on(view[kinds.POD][key], node) for key, node in decision.placed.items()]
        queue = gangs.queue_of(view[kinds.POD][key_of(placed[0])], view)
        for pod in placed:
            self.bound_in[uid_of(pod), node_of(pod)] = queue
            self._placements[uid_of(pod), node_of(pod)] = turn, view
            problem = self._search.forbidden(pod, view)
            assert not problem, f"{key_of(pod)} was placed on {node_of(pod)}, but {problem}"
        kept = [p for p in peers_of(placed[0], view) if key_of(p) not in decision.leaving]
        members = placed + [p for p in kept if is_member(p) and key_of(p) not in decision.placed]
        assert len(members) >= gangs.minimum_of(placed[0], view), "a gang was placed in part"
        assert not self._search.separated(members, view), "a gang was placed too far apart"
        for feature in self._features:
            feature.judge_placement(placed, members, view, self._search)

    def _judge_preemption(self, decision):
        view, pods = decision.view, decision.view[kinds.POD]
        waiting = [pods[key] for key in decision.members if key in pods and is_waiting(pods[key])]
        gone = {*decision.leaving, *decision.victims}
        victims = [pods[key] for key in decision.victims]
        own = {e.node for e in decision.spares if e.queue == gangs.queue_of(waiting[0], view)}
        recalled = all(_has_borrowed(victim) and node_of(victim) in own for victim in victims)
        self.tally["borrowers of spares evicted"] += recalled
        for victim in victims:
            self._preemptions[uid_of(victim)] = decision
            problem = not recalled and _protection(victim, waiting, view, self._world.now)
            assert not problem, f"{key_of(victim)} was chosen as a victim, but {problem}"
            left = [p for p in peers_of(victim, view) if is_member(p) and key_of(p) not in gone]
            whole = len(left) >= gangs.minimum_of(victim, view)
            assert whole or not any(map(objects.holds_room, left)), "a victim's gang was torn"
        self.tally["opportunists evicted"] += any(map(_was_lent_room, victims))
        # Held room counts as use, so it may put a queue above its quota.
        paying = {name for queue in decision.paying for name in gangs.path_of(queue, view)[:-1]}
        held = any(paying & {*gangs.path_of(gangs.queue_of(e, view), view)} for e in victims)
        if not (recalled or held or any(_has_overrun(e, view, self._world.now) for e in victims)):
            self.tally["reclaims"] += self._promise.judge_victims(victims, waiting[0], view)
        futile = self._search.fits(waiting[0], view, gone) is False
        assert not futile, f"evicting {decision.victims} would not let {decision.members} start"
        # A member that was placed before and waits again could not be bound: others may stand in.
        tried = {uid for uid, _ in self._placements}
        failed = [key_of(pod) for pod in waiting if uid_of(pod) in tried]
        out = [*decision.leaving, *(failed if len(failed) < len(waiting) else ())]
        # Spare pods evict for several at once, which is needless only if all of them would fit.
        spare = max(decision.nominated, 1)
        needless = decision.alone and self._search.fits(waiting[0], view, out, spare)
        assert not needless, f"{decision.members} would fit without evicting {decision.victims}"

    # Writes

    def _requested(self, replica, request):
        if request.path.endswith("/eviction") and b'"All"' not in request.body:
            pods = replica.watches[kinds.POD].seen
            victim = pods.get(parse(request.path)[1])
            decision = victim and self._preemptions.get(uid_of(victim))
            if decision and decision.replica is replica and decision.purpose == "Preempted":
                names = (group_id(pod) for pod in pods.values())
                wanted = group_id(decision.view[kinds.POD][decision.members[0]]) in names
                assert wanted, f"{key_of(victim)} is being evicted for a job that has gone"

    def _changed(self, kind, old, new):
        for feature in self._features if self._world.network.landing else ():
            feature.judge_write(kind, old, new, self._truth)
        if kind is not kinds.POD:
            return
        if old is None and node_of(new) and gangs.is_ours(new):
            self.bound_in[uid_of(new), node_of(new)] = gangs.queue_of(new, self._truth)
        if new and objects.phase_of(new) == "Running":
            self._note_running(new)
        sender, request = self._world.network.landing or (None, None)
        if sender is None or old is None:
            return
        bound = new and node_of(new) and not node_of(old)
        ended = new is None or (objects.is_terminating(new) and not objects.is_terminating(old))
        if new and _deadline(new) != _deadline(old):
            purpose = getattr(self.decision_against(old), "purpose", None)
            assert purpose == "TimeLimit", f"{key_of(old)} was given a deadline by mistake"
        if bound or ended:
            leader = self._world.leader
            assert sender is leader or not leader.leading, "a deposed leader's write landed"
        if bound:
            self.tally["binds"] += 1
            self._judge_bind(new)
        elif ended and request.method == "POST":
            self.tally["evictions"] += 1
            assert uid_of(old) in self._preemptions, f"{key_of(old)} was evicted by mistake"
        elif ended and dig(objects.owner_of(old), "apiVersion") in (None, "batch/v1", "apps/v1"):
            self.tally["repairs"] += 1
            group = gangs.group_of(old, self._truth)
            assert objects.owner_of(old), f"{key_of(old)} was deleted, and nothing recreates it"
            assert not (group and uid_of(group) in self._ran), "a gang that has run was deleted"

    def _note_running(self, pod):
        if group := gangs.group_of(pod, self._truth):
            peers = filter(is_member, peers_of(pod, self._truth))
            running = sum(objects.phase_of(peer) != "Pending" for peer in peers)
            if running >= gangs.minimum_of(pod, self._truth):
                self._ran.add(uid_of(group))

    def _judge_bind(self, pod):
        """Binds land in any order, so this one may be what a later decision had no room for."""
        assert (uid_of(pod), node_of(pod)) in self._placements, f"{key_of(pod)} went astray"
        tenants = [p for p in self._truth[kinds.POD].values() if objects.holds_room(p)]
        decided = [
            (p, *self._placements.get((uid_of(p), node_of(p)), (None, None))) for p in tenants
        ]
        first, seen = self._placements[uid_of(pod), node_of(pod)]
        for feature in self._features:
            feature.judge_bind(pod, seen, self._truth)
        for later, turn, view in decided:
            if turn is None or turn < first:
                continue
            known = [p for p, t, _ in decided if (_seen(p, view) if t is None else t <= turn)]
            used = self._search.usage(known, view)
            for slot in self._search.usage([later], view):
                room = max(slot[0].capacity(slot, each) for each in (view, self._truth))
                what = f"{type(slot[0]).__name__} {slot[1:]}"
                assert used[slot] <= room, f"{key_of(later)} overbooks {what}: {used[slot]}/{room}"

    # At rest

    def keeps_the_promise(self, holders):
        """`holders` are the waiting pods for whose jobs room is reserved."""
        self.tally["jobs within quota at rest"] += self._promise.judge_rest(self._truth, holders)

    def at_rest(self):
        view = self._truth
        jobs = {group_id(pod): pod for pod in view[kinds.POD].values() if gangs.is_ours(pod)}
        for (kind, key), pod in jobs.items():
            peers, group = peers_of(pod, view), gangs.group_of(pod, view)
            waiting = [p for p in peers if is_waiting(p)]
            for peer in waiting:
                why = objects.condition_of(peer, "PodScheduled")
                assert why.get("status") == "False", f"{key_of(peer)} does not say why it waits"
                assert not peer["status"].get("nominatedNodeName"), f"{key_of(peer)} is nominated"
            if waiting and not _excused(waiting):
                assert not self._search.fits(waiting[0], view), f"{key} fits, but waits: {why}"
            members = [p for p in peers if is_member(p)]
            partial = len(members) < gangs.minimum_of(pod, view)
            if partial and kind is kinds.VOLCANO_GROUP and any(map(objects.holds_room, members)):
                said = not group or objects.condition_of(group, "Unschedulable")
                assert said, f"the partial gang {key} does not say why"
        leaks = [leak for feature in self._features for leak in feature.leaks(view)]
        for spec in (each["spec"] for each in view[kinds.ROOM_HOLD].values()):
            if spec.get("places") and spec["reason"] != "Spare":
                leaks.append(f"the held room of {spec['job']}")
        assert not leaks, f"leaked: {leaks}"


def _seen(pod, view):
    shown = view[kinds.POD].get(key_of(pod))
    return shown and uid_of(shown) == uid_of(pod) and node_of(shown)


def _excused(waiting):
    """A first-in, first-out queue, or a starving job, makes others wait although they fit."""
    return any(objects.condition_of(p, "PodScheduled")["reason"] == "QueueOrder" for p in waiting)


def _deadline(pod):
    return pod["spec"].get("activeDeadlineSeconds")


def _has_borrowed(pod):
    return '"borrowed":true' in annotations_of(pod).get("gangline.io/bound-as", "")


def _was_lent_room(pod):
    return _has_borrowed(pod) and "gangline.io/backfilled-until" in annotations_of(pod)


def _has_overrun(victim, view, now):
    peers = peers_of(victim, view)
    until = (annotations_of(p).get("gangline.io/backfilled-until") for p in peers)
    return any(map(_was_lent_room, peers)) or any(float(moment) < now for moment in until if moment)


def _protection(victim, waiting, view, now):
    """Why these pods may not evict the victim."""
    queue, own = gangs.queue_of(victim, view), gangs.queue_of(waiting[0], view)
    if not queue or gangs.is_protected(victim, view):
        return "it is protected"
    if all(pod["spec"].get("preemptionPolicy") == "Never" for pod in waiting):
        return "the preemptor may not evict"
    if _has_overrun(victim, view, now):
        return None
    if queue == own and gangs.priority_of(victim, view) >= gangs.priority_of(waiting[0], view):
        return "its priority is not lower"
    if queue != own and dig(view[kinds.QUEUE].get(queue), "spec", "reclaimable") is False:
        return "its queue is not reclaimable"
    return None
