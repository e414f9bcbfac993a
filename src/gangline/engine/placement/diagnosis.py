"""Says why a gang did not fit, with numbers."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from msgspec.structs import replace

from gangline.engine.ledger.network import MOST_LABELS, NetworkTree
from gangline.engine.ledger.nodes import ALL, Vector
from gangline.engine.ledger.records import Need, PodInfo
from gangline.engine.placement import pools, search, topology
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.search import PodSet
from gangline.engine.plugins.interface import Obstacle
from gangline.model.nodes import HyperNode, Topology
from gangline.model.quantity import in_thousandths, say
from gangline.model.reasons import ClusterEvent, Reason, Refusal, Sample, Topic
from gangline.model.wording import Cause, NoFit, TooLarge, count, when_empty

# What no waiting can cure takes the blame for a node first.
_CLOSED_FOR_NOW = (Reason.NODES_EXCLUDED, Reason.NODES_BOOKED)
_CLOSED = (Reason.NODES_DRAINING, *_CLOSED_FOR_NOW)
_LASTING = (Reason.NO_MATCHING_NODE, Reason.NEVER_FITS, Reason.POLICY, *_CLOSED)
_TREE: Topic = HyperNode
_ONE_POD = NoFit(())
_NOTES = 4


def funnel(placer: Placer, info: PodInfo) -> list[tuple[Obstacle, int]]:
    """Each obstacle in turn, with how many of the remaining nodes it rules out."""
    obstacles = [obstacle for check in placer.filters for obstacle in check.why(info)]
    placer.cycle.budget.spend((20 + 4 * placer.pass_work) * len(obstacles))
    obstacles.sort(
        key=lambda o: _LASTING.index(o.reason) if o.reason in _LASTING else len(_LASTING)
    )
    left = placer.ledger.nodes.present.copy()
    steps = []
    for obstacle in obstacles:
        if ruled_out := int(np.count_nonzero(left & obstacle.nodes)):
            left &= ~obstacle.nodes
            steps.append((obstacle, ruled_out))
    if last := placer.misaligned(info, left):
        steps.append((last, int(np.count_nonzero(last.nodes))))
    return steps


def _blame(placer: Placer, info: PodInfo, cause: NoFit = _ONE_POD) -> Refusal:
    """The last obstacle in the pod's funnel gives the reason."""
    steps = funnel(placer, info)
    nodes = tuple([(ruled_out, obstacle.text) for obstacle, ruled_out in steps])
    wake = tuple(dict.fromkeys(topic for obstacle, _ in steps for topic in obstacle.wake))
    reason = steps[-1][0].reason if steps else Reason.NO_MATCHING_NODE
    # A new node could be like any of those that the same cause has closed.
    helps = not steps or not all(each.new_too for each, _ in steps if each.reason is reason)
    return Refusal(reason, replace(cause, nodes=nodes), wake, _sample(info), new_nodes_help=helps)


def _sample(info: PodInfo) -> Sample:
    return Sample(info.job.key, info.pod.name, info.pod.shape)


def _needed(gang: Gang) -> Need:
    return gang.need if gang.need.pods else Need(1)


def _has_pieces(gang: Gang) -> bool:
    return bool(gang.job.extra) and any(each.pods[-1].pod.placeholder for each in gang.pod_sets)


def unknown_tier(gang: Gang) -> Refusal | None:
    """A tier that is only preferred is no reason to wait."""
    policies = gang.job.group.subgroups if gang.job.group else ()
    for wish in (gang.topology, *(subgroup.policy.topology for subgroup in gang.subgroups)):
        if wish and wish.hard and wish.tier_name and wish.tier_name not in gang.tree.tiers:
            known = ", ".join(sorted(gang.tree.tiers)) or "none"
            text = f"no network tier is named {wish.tier_name} (known: {known})"
            named = (gang.topology, *(policy.topology for policy in policies))
            if len({each.tier_name for each in named if each and each.tier_name}) > MOST_LABELS:
                text += f", and a job may name at most {MOST_LABELS} node labels as tiers"
            return Refusal(Reason.TOPOLOGY, text, (_TREE,))
    return None


def never(gang: Gang) -> Refusal | None:
    """This says why the gang would not fit even if everything else left."""
    if (refusal := _never(gang)) or not gang.choices:
        return refusal
    for choice in gang.choices:
        with gang.confined(choice):
            if (here := _never(gang)) is None:
                return None
        if refusal is None or (here.reason in _CLOSED_FOR_NOW and refusal.reason not in _CLOSED):
            refusal = here
    return refusal


def _never(gang: Gang) -> Refusal | None:
    need = _needed(gang)
    ceilings = {pod_set.placer: pod_set.placer.ceiling() for pod_set in gang.pod_sets}
    if refusal := _too_large(gang, need, ceilings):
        return refusal
    for limit in gang.limits():
        needed = gang.least_charge.get(limit.resource, 0)
        if limit.total is not None and needed > limit.total:
            return limit.refusal(needed)
    if text := _nearest_domain(gang, ceilings):
        text += ", even when empty" if _has_domains(gang.tree) else ""
        refusal = Refusal(Reason.TOPOLOGY, text, (_TREE,))
        closed = _with_closed(refusal, ceilings, lambda opened: not _nearest_domain(gang, opened))
        return closed if closed.reason in _CLOSED_FOR_NOW else replace(refusal, notes=closed.notes)
    return None


def _too_large(gang: Gang, need: Need, ceilings: dict[Placer, Vector]) -> Refusal | None:
    cause = _shortfall(gang, need, ceilings)
    if cause is None:
        return None
    pod_set = _scarcest(gang, ceilings)
    placer, sample = pod_set.placer, pod_set.pods[0]
    if not ceilings[placer].any():
        refusal = _blame(placer, sample)
        ever = refusal.reason is Reason.NEVER_FITS
        return _blame(placer, sample, NoFit((), ever=True)) if ever else refusal
    if placer.personal:
        for info in pod_set.pods:
            if not all(check.freedom(info) for check in placer.filters):
                return _blame(placer, info, NoFit((), named=True))
    notes = [c.rationing for c in placer.filters if c.rationing and isinstance(cause, TooLarge)]
    refusal = Refusal(Reason.NEVER_FITS, cause, (), _sample(sample), tuple(notes))
    return _with_closed(refusal, ceilings, lambda opened: not _shortfall(gang, need, opened))


def _with_closed(
    refusal: Refusal, ceilings: dict[Placer, Vector], enough: Callable[[dict[Placer, Vector]], bool]
) -> Refusal:
    """This notes the nodes that would suit the gang, but are cordoned, excluded or booked.

    A large cluster always has some of those, which are to blame only if they would suffice.
    """
    opened = {placer: placer.ceiling(uncordoned=True) for placer in ceilings}
    closed = {p: nodes for p in ceilings if (nodes := opened[p] > ceilings[p]).any()}
    obstacles = [
        replace(each, nodes=each.nodes & nodes)
        for placer, nodes in closed.items()
        for each, _ in funnel(placer, placer.sample)
        if each.reason in _CLOSED
    ]
    if not obstacles:
        return refusal
    obstacles.sort(key=lambda each: _CLOSED.index(each.reason))
    left, counts = np.any([*closed.values()], axis=0), Counter[str]()
    for each in obstacles:
        counts[each.text] += int((left & each.nodes).sum())
        left &= ~each.nodes
    blamed = [each for each in obstacles if counts[each.text]]
    notes = [f"{count(n, 'more node')} {text}" for text, n in counts.items() if n]
    refusal = refusal.noting(*notes[-_NOTES:])
    if not (blamed and enough(opened)):
        return refusal
    helps = not all(each.new_too for each in blamed if each.reason is blamed[-1].reason)
    return replace(refusal, reason=blamed[-1].reason, new_nodes_help=helps)


def _scarcest(gang: Gang, ceilings: dict[Placer, Vector]) -> PodSet:
    most = {placer: int(ceiling.sum()) for placer, ceiling in ceilings.items()}
    return min(gang.pod_sets, key=lambda pod_set: most[pod_set.placer] / len(pod_set.pods))


def _shortfall(gang: Gang, need: Need, ceilings: dict[Placer, Vector]) -> Cause | None:
    """This returns what nodes with these ceilings lack for the gang, if anything is proven."""
    most = {placer: int(ceiling.sum()) for placer, ceiling in ceilings.items()}
    if not search.enough(gang.pod_sets, need, most):
        return TooLarge(need.pods, most[_scarcest(gang, ceilings).placer], _has_pieces(gang))
    if len(ceilings) == 1:
        return None
    useful = np.any(list(ceilings.values()), axis=0)
    asks = [pod_set.pods[0].pod.shape.requests for pod_set in gang.pod_sets]
    pods = [len(pod_set.pods) for pod_set in gang.pod_sets]
    names = {name for ask in asks for name in ask if name in gang.ledger.allocatable}
    for name in sorted(names, key=lambda name: ("/" not in name, name)):
        gang.cycle.budget.spend(20 + len(gang.pods) // 4)
        sizes = np.sort(np.repeat([ask.get(name, 0) for ask in asks], pods))[: need.pods]
        held = gang.ledger.allocatable[name][useful]
        # Counted in pieces of one pod's size, what a node has left over is of no use.
        for piece in {1, *sizes.tolist()} - {0}:
            gang.cycle.budget.spend(10 + (len(sizes) + len(held)) // 100)
            if (sizes // piece).sum(dtype=float) > (held // piece).sum(dtype=float):
                wanted, has = int(sizes.sum(dtype=float)), int(held.sum(dtype=float))
                words = (say(name, in_thousandths({name: n})[name]) for n in (has, wanted))
                text = "its nodes have {}, and its pods need {}".format(*words)
                pieces = "" if has < wanted else " in pieces that do not fit them"
                return when_empty(need.pods, text + pieces, _has_pieces(gang))
    return None


def not_now(gang: Gang) -> Refusal:
    """This says why a gang that has just failed to fit does not fit at present."""
    if not gang.choices:
        return _beyond_quota(gang) or _short_of_room(gang)
    refusals, allowed = [], []
    for choice in gang.choices:
        with gang.confined(choice):
            if not _never(gang):
                gang.over_quota = gang.quota_failures.get(choice)
                if refusal := _beyond_quota(gang):
                    refusals.append(refusal)
                else:
                    allowed.append(choice)
    if not allowed:
        return refusals[0]
    with gang.confined(pools.merged(allowed)):
        refusal = _short_of_room(gang)
    # Quota may come free in a pool that has room.
    rationed = refusals or any(each.spans_pools for each in allowed)
    return refusal.awaiting(ClusterEvent.QUOTA) if rationed else refusal


def _beyond_quota(gang: Gang) -> Refusal | None:
    filters = gang.choice.filters.values() if gang.choice else ()
    in_pools = next((each.over_quota for each in filters if each.over_quota), None)
    return gang.over_quota or gang.beyond_capability() or in_pools


def _short_of_room(gang: Gang) -> Refusal:
    need = _needed(gang)
    wake: list[Topic] = [ClusterEvent.ROOM]
    checks = (check for pod_set in gang.pod_sets for check in pod_set.placer.checks)
    if any(check.coupled and not check.precise for check in checks):
        wake.append(ClusterEvent.PODS)
    bounded = not search.could_fit(gang.pod_sets, need, ALL)
    with gang.ledger.trial() as trial:
        pod_sets = sorted(
            gang.pod_sets, key=lambda pod_set: pod_set.placer.most() / len(pod_set.pods)
        )
        pod_sets = search.leaders_first(gang.ledger, pod_sets, ALL)
        if not search.fill(pod_sets, need, ALL):
            cut_short = gang.effort.cut_short and not bounded
            cause = NoFit(
                (), need.pods, len(trial.before()), cut_short=cut_short, pieces=_has_pieces(gang)
            )
            refusal = _blame(*_next_pod(pod_sets, need), cause)
            reason = Reason.NOT_FOUND if cut_short else refusal.reason
            return replace(refusal, reason=reason, wake=(*wake, *refusal.wake))
    rooms = {pod_set.placer: pod_set.placer.room().copy() for pod_set in gang.pod_sets}
    text = _nearest_domain(gang, rooms) or "no arrangement of its pods in the domains was found"
    return Refusal(Reason.TOPOLOGY, text, (*wake, _TREE))


def _next_pod(pod_sets: list[PodSet], need: Need) -> tuple[Placer, PodInfo]:
    left = [pod_set for pod_set in pod_sets if pod_set.unplaced()]
    short = (
        pod_set
        for pod_set in left
        if len(pod_set.pods) - len(pod_set.unplaced()) < need.tasks.get(pod_set.task, 0)
    )
    pod_set = next(short, left[0])
    return pod_set.placer, pod_set.unplaced()[0]


def _nearest_domain(gang: Gang, rooms: dict[Placer, Vector]) -> str:
    """How near the best domain comes, for the job or its first subgroup that none can hold."""
    if gang.topology is None and not gang.subgroups:
        return ""
    tree = gang.tree
    text = _short_of(tree, gang.topology, gang.pod_sets, _needed(gang).pods, gang.anchors, rooms)
    if text:
        return f"the gang {text}"
    texts = []
    for subgroup in gang.subgroups:
        anchors = {info.booking.row for info in subgroup.members if info.booking}
        if subgroup.pod_sets and (pods := max(subgroup.missing, 1)):
            text = _short_of(
                tree, subgroup.policy.topology, subgroup.pod_sets, pods, anchors, rooms
            )
            if not text:
                return _too_few_domains(gang, rooms)
            texts.append(f"subgroup {subgroup.name} {text}")
    return texts[0] if texts else ""


def _too_few_domains(gang: Gang, rooms: dict[Placer, Vector]) -> str:
    """For alike subgroups: each fits alone, but the job's best domain holds too few of them."""
    tree, subgroups = (
        gang.tree,
        [subgroup for subgroup in gang.subgroups if subgroup.pod_sets],
    )
    policy = subgroups[0].policy
    alike = len(rooms) == 1 and all(
        p.policy is policy and p.missing == policy.size for p in subgroups
    )
    if not alike or sum(len(subgroup.members) for subgroup in subgroups) < len(gang.pods):
        return ""
    needed = max(policy.minimum - (len(gang.subgroups) - len(subgroups)), 1)
    if all(len(subgroup.members) == policy.size for subgroup in subgroups):
        needed = max(needed, -(-gang.need.pods // policy.size))
    (room,) = rooms.values()
    limit, best = tree.limit(policy.topology), 0
    for domain in tree.root.around(gang.anchors, tree.limit(gang.topology)):
        stack, held = [domain], 0
        for inner in stack:
            gang.cycle.budget.spend(4)
            if inner.tier <= limit:
                held += int(room[inner.rows].sum()) // policy.size
            else:
                stack += inner.children
        best = max(best, held)
    if best >= needed:
        return ""
    where = _tier_words(tree, limit)
    return (
        f"the gang needs {needed} subgroups of {policy.size} pods, each in one {where}; {best} fit"
    )


def _short_of(
    tree: NetworkTree,
    wish: Topology | None,
    pod_sets: list[PodSet],
    pods: int,
    anchors: Iterable[int],
    rooms: dict[Placer, Vector],
) -> str:
    limit = tree.limit(wish)
    if limit == tree.root.tier:
        return ""
    counts = topology.pods_by_placer(pod_sets)
    rows = set(anchors)
    pod_sets[0].placer.cycle.budget.spend(
        sum([20 * len(counts) + len(level.domains) for _, level in tree.root.levels])
    )
    best = [
        (-fit, tier, domain.name)
        for tier, level in tree.root.levels
        if tier <= limit
        for domain, fit in zip(
            level.domains,
            topology.holding(level, [(rooms[p], n) for p, n in counts.items()])[0].tolist(),
            strict=True,
        )
        if not rows or rows <= domain.members
    ]
    if best and -min(best)[0] >= pods:
        return ""
    whole_nodes = all(placer.ceiling().max(initial=0) <= 1 for placer in counts)
    asked = count(pods, "node") if whole_nodes else f"room for {count(pods, 'pod')}"
    text = f"needs {asked} in one {_tier_words(tree, limit)}"
    if not _has_domains(tree):
        text = f"needs {asked} in one network domain; no HyperNode or topology label covers a node"
    elif best:
        fit, _, name = min(best)
        text += f"; {'its own' if rows else 'the best'}, {name}, has {-fit}"
    else:
        text += "; none holds its placed pods" if rows else "; there is none"
    if tree.problems:
        name, problem = min(tree.problems.items())
        text += f" (HyperNode {name} is set aside: {problem})"
    return text


def _has_domains(tree: NetworkTree) -> bool:
    return any(tier < tree.root.tier for tier, _ in tree.root.levels)


def _tier_words(tree: NetworkTree, tier: int) -> str:
    names = sorted(name for name, number in tree.tiers.items() if number == tier)
    return names[0].rpartition("/")[2] if names else f"domain of tier {tier} or lower"
