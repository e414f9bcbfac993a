"""What stated quota promises, checked by brute force.

A job that fits within its queue's `deserved` or `guarantee` starts, if evicting work that other
queues hold above theirs would place it. And work within its queue's quota is never reclaimed.
"""

from collections import Counter, defaultdict

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.features import UNKNOWN
from tests.faults.gangs import ROOT, group_id, is_member, path_of, peers_of, queue_of
from tests.faults.objects import dig, key_of, labels_of
from tests.faults.queues import Queues, capacity_of, children_of, owed, stated
from tests.faults.search import Search, tenants
from tests.support.build import GPU


class Promise:
    def __init__(self, features):
        self._search = Search(features)
        self._queues = next((each for each in features if isinstance(each, Queues)), None)

    def judge_victims(self, victims, claimant, view):
        """Returns whether this is a reclaim from a queue that states a quota."""
        if not self._queues:
            return False
        usage, own = Search([self._queues]).usage, path_of(queue_of(claimant, view), view)
        left = usage(tenants(view, set(map(key_of, victims))), view)
        jobs = defaultdict(lambda: defaultdict(list))  # by queue and group
        for victim in victims:
            for name in path_of(queue_of(victim, view), view):
                if name not in own and owed(name, view):
                    jobs[name][group_id(victim)].append(victim)
        priced = all(self._queues.options(claimant, view) is not UNKNOWN for _ in jobs)
        for name, groups in jobs.items() if priced else ():
            lost = [usage(pods, view) for pods in groups.values()]
            for pool, units in stated(name, "guarantee", view).items():
                slot = self._queues, name, pool
                cut = left[slot] < units and any(each[slot] for each in lost)
                assert not cut, f"a reclaim cut into the guarantee of {name}"
            # Pods go for as long as their queue is over, so it was over before its last job went.
            over = any(self._was_over(name, each, left + each, view) for each in lost)
            assert over or is_oversold(name, view), f"{name} lost work within its quota"
        return bool(jobs)

    def _was_over(self, name, held, used, view):
        """A queue whose cap was lowered below its quota is not owed what it holds above the cap."""
        capped = any(used[s] > s[0].capacity(s, view) for s in +held if s[1] == name)
        return capped or any(self._excess(name, held, used, view) or [1])

    def _excess(self, name, held, used, view):
        """How far a queue is above each of its quotas that some pods hold part of."""
        slots = {(self._queues, name, pool): units for pool, units in owed(name, view).items()}
        return [max(used[slot] - units, 0) for slot, units in slots.items() if held[slot]]

    def judge_rest(self, view, holders=()):
        """Returns how many jobs wait although they are within their quota, with good reason."""
        waiting = {group_id(p): p for p in view[kinds.POD].values() if gangs.is_waiting(p)}
        count = 0
        for job, pod in waiting.items() if self._queues else ():
            others = [holder for holder in holders if group_id(holder) != job]
            if not _may_reclaim(pod, view) or not all(self._borrows(h, view) for h in others):
                continue
            tried = list(self._tries(pod, view))
            victims = next((each for each in tried if each is not None), None)
            assert victims is None, f"{job[1]} is within its quota, but waits for {victims}"
            count += bool(tried)
        return count

    def _borrows(self, holder, view):
        """Whether a job is sure to be beyond its share, so that its reservation is no veto."""
        name = queue_of(holder, view)
        peers = peers_of(holder, view)
        lacking = max(gangs.minimum_of(holder, view) - sum(map(is_member, peers)), 1)
        used = self._search.usage(tenants(view), view)[self._queues, name, ""]
        wanted = used + lacking * objects.requests_of(holder).get(GPU, 0)
        quota = owed(name, view)
        alone = quota.keys() == {""} and path_of(name, view) == [name, ROOT]
        return alone and stated(name, "deserved", view) and used < wanted > quota[""]

    def _tries(self, pod, view):
        """For each placement within the job's quota: victims that would clear it, or None."""
        path = path_of(queue_of(pod, view), view)
        deserving = next((name for name in path if stated(name, "deserved", view)), ROOT)
        used = self._search.usage(tenants(view), view)
        for name, field in ((deserving, "deserved"), (path[0], "guarantee")):
            if not (quota := stated(name, field, view)):
                continue
            prey = [p for p in tenants(view) if _is_prey(p, name, view)]
            placements = self._search.placements(pod, view, set(map(key_of, prey)))
            held = {key_of(p): self._search.usage([p], view) for p in prey}
            for members, taken in () if placements is UNKNOWN else placements:
                if self._queues.within(name, quota, taken, used) and not self._spans(
                    name, quota, taken
                ):
                    yield self._clear(members, taken, used, held, frozenset(), view, set())

    def _spans(self, name, quota, taken):
        """The promise is not for a gang that is partly in pools where its queue states no quota."""
        whole = taken[self._queues, name, ""]
        parts = [taken.get((self._queues, name, pool), 0) for pool in quota if pool]
        return sum(part for part in parts if part != whole) not in (0, whole)

    def _clear(self, members, taken, used, held, gone, view, seen):
        """Evicts, in every order, whatever frees a GPU that the placement lacks."""
        short = [s for s, units in taken.items() if used[s] + units > s[0].capacity(s, view)]
        if not short:
            return None if self._search.doubted(members, taken, used, view) else sorted(gone)
        lacking = [slot for slot in short if slot[0] is self._queues or slot[-1] == GPU]
        own = path_of(queue_of(members[-1], view), view)
        for key in held:
            if key in gone or not any(held[key][slot] for slot in lacking):
                continue
            victim = view[kinds.POD][key]
            lost = _lost_with(victim, gone, view)
            if lost <= held.keys() and gone | lost not in seen:
                left = used.copy()
                for each in lost:
                    left.subtract(held[each])
                if all(self._gives(each, own, held, used, left, view) for each in lost):
                    seen.add(gone | lost)
                    found = self._clear(members, taken, left, held, gone | lost, view, seen)
                    if found is not None:
                        return found
        return None

    def _gives(self, key, own, held, used, left, view):
        """Whether a pod is above its quota at each level, and every guarantee is left whole."""
        for name in path_of(queue_of(view[kinds.POD][key], view), view):
            if name in own:
                break
            for pool, units in stated(name, "guarantee", view).items():
                slot = self._queues, name, pool
                if held[key][slot] and left[slot] < units:
                    return False
            if not all(self._excess(name, held[key], used, view)):
                return False
        return True


def _lost_with(victim, gone, view):
    """A gang keeps its minimum or goes whole."""
    peers = [p for p in peers_of(victim, view) if is_member(p) and key_of(p) not in gone]
    spare = len(peers) > gangs.minimum_of(victim, view)
    if spare and not objects.owner_of(gangs.group_of(victim, view)):
        return {key_of(victim)}
    return {key_of(peer) for peer in peers if objects.holds_room(peer)}


def _is_sound(pod, view):
    """Whether its group, its priority class and its queues exist and are well formed."""
    group, queues = gangs.group_of(pod, view), list(gangs.lineage(queue_of(pod, view), view))
    named = dig(group, "spec", "priorityClassName")
    rooted = queues and not queues[-1]["spec"].get("parent")
    return (
        group
        and (not named or named in view[kinds.PRIORITY_CLASS])
        and (rooted or queue_of(pod, view) == "default")
        and not any(gangs.BROKEN in labels_of(item) for item in (pod, group, *queues))
    )


def _may_reclaim(pod, view):
    """It may wait its turn in a FIFO queue, or behind a job that waits for its queue's own pods."""
    name = queue_of(pod, view)
    in_line = dig(view[kinds.QUEUE].get(name), "spec", "dequeueStrategy") == "fifo" or any(
        queue_of(other, view) == name for other in tenants(view)
    )
    in_line = in_line and objects.condition_of(pod, "PodScheduled").get("reason") == "QueueOrder"
    return _is_sound(pod, view) and pod["spec"].get("preemptionPolicy") != "Never" and not in_line


def _is_prey(pod, claimant, view):
    """Whether the pod is outside the claiming queue, and no veto protects it."""
    if gangs.is_protected(pod, view) or not _is_sound(pod, view) or objects.is_terminating(pod):
        return False
    name, budgets = queue_of(pod, view), view[kinds.BUDGET].values()
    return (
        claimant not in path_of(name, view)
        and all(queue["spec"].get("reclaimable", True) for queue in gangs.lineage(name, view))
        and not any(objects.selects(budget["spec"]["selector"], pod) for budget in budgets)
    )


def _deserved(name, view):
    """A queue that states only pools counts with their sum."""
    deserved = stated(name, "deserved", view)
    return deserved and {"": sum(deserved.values())} | deserved


def _owed_below(name, view):
    total = Counter()
    for child in children_of(name, view):
        own, below = owed(child, view), _owed_below(child, view)
        if deserved := _deserved(child, view):
            own[""] = max(own.get("", 0), deserved[""])
        total.update(
            own | {p: max(n, own.get(p, 0)) for p, n in below.items() if p not in deserved}
        )
    return total


def is_oversold(name, view):
    """Whether more is owed than there is, at this level or above, so that quotas are cut."""
    for parent in path_of(name, view)[1:]:
        for pool, units in _owed_below(parent, view).items():
            limits = _deserved(parent, view).get(pool), stated(parent, "capability", view).get(pool)
            room = min(n for n in (capacity_of(pool, view), *limits) if n is not None)
            if units > room:
                return True
    return False
