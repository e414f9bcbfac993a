"""The changes that might start a job. Nothing here knows whether one does: a trial says that."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from gangline.engine import Engine, Job, subgroup_of
from gangline.formats import keys, kinds, pool_quotas, wire
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.groups import Queue, ResourceQuota
from gangline.model.nodes import Topology
from gangline.model.pods import Pod, Shape
from gangline.model.quantity import CPU, add, base_of, in_thousandths, pool_of, say, spell
from gangline.model.selectors import Taint, tolerated
from gangline.model.wording import count
from gangline.offline.explain.node_remedies import cordons, more_nodes, windows, windows_met
from gangline.offline.explain.suggestions import Case, Change, Remedy, Verb
from gangline.offline.explain.whatif import Draft, WhatIf
from gangline.offline.loading.identity import changed

_TAINT_SETS = 3
_POD_KINDS = 3
_SUBMIT_SECONDS = 300  # for its owner to submit a job again
_CONSTRAINTS = (
    ("affinity", "nodeAffinity"),
    ("affinity", "podAffinity"),
    ("affinity", "podAntiAffinity"),
    ("topologySpreadConstraints",),
)


def remedies(case: Case) -> list[Remedy]:
    """What the job's owner can change comes first."""
    owners = _replicas, _requests, _tolerations, _constraints, _tiers, _deadlines
    finders = *owners, _quotas, cordons, windows, more_nodes
    return [remedy for find in finders for remedy in find(case) if remedy.steps > 0]


# The job's pods


def _edit_specs(draft: Draft, edit: Callable[[Json], Json]) -> None:
    for uid, document in draft.pods.items():
        draft.pods[uid] = changed(document, spec=edit(document.body["spec"]))


def _deadlines(case: Case) -> Iterator[Remedy]:
    """A job that is certain to end before a window may use its nodes. Longest comes first."""
    grace = max((info.pod.grace_seconds for info in case.job.waiting()), default=0.0)
    left = (each.start - case.what_if.now - grace - _SUBMIT_SECONDS for each in windows_met(case))
    minutes = sorted({int(seconds // 60) for seconds in left if seconds >= 60}, reverse=True)

    def apply(draft: Draft, step: int) -> list[Change]:
        seconds = 60 * minutes[step]
        _edit_specs(draft, lambda spec: spec | {"activeDeadlineSeconds": seconds})
        text = f"set activeDeadlineSeconds to {seconds}, so that it ends before a window starts"
        return [Change(Verb.DEADLINE, text, value=str(seconds))]

    yield Remedy(apply, len(minutes))


def _shrink_group(draft: Draft, **fields: Any) -> None:
    """A group's minimum resources follow its pods down, as its controller would make them."""
    if group := draft.group:
        total: dict[str, int] = {}
        for pod in draft.members():
            add(total, pod.shape.charge)
        asked = {name: min(n, total.get(name, n)) for name, n in group.min_resources.items()}
        free = {name: total[name] // (1 if name == CPU else 1000) for name in total}
        free = {name: min(n, free.get(name, n)) for name, n in group.min_free.items()}
        draft.put(replace(group, min_resources=asked, min_free=free, **fields))


def _replicas(case: Case) -> Iterator[Remedy]:
    """Replicas share a task and a shape, so a launcher is never counted among the workers."""
    job = case.job
    if job.placed or not job.group or len(job.pods) < job.minimum:
        return
    alike: dict[tuple[str, Shape], list[Pod]] = {}
    for pod in (info.pod for survey in case.surveys for info in survey.pods):
        if not pod.placeholder:
            alike.setdefault((pod.task, pod.shape), []).append(pod)
    tasks = Counter(task for task, _ in alike)
    for pods in sorted(alike.values(), key=len, reverse=True)[:_POD_KINDS]:
        pods.sort(key=lambda pod: (pod.rank, pod.name))
        task = pods[0].task
        named = f" of {task}" if task else ""
        yield _fewer(job, pods, f" like {pods[0].name}" if tasks[task] > 1 else named)


def _fewer(job: Job, pods: list[Pod], which: str) -> Remedy:
    task, group = pods[0].task, job.group
    assert group
    parts = {info.pod.uid: subgroup_of(info) for info in job.pods.values()}
    stride = math.lcm(*(group.subgroups[part[0]].size for p in pods if (part := parts[p.uid])))
    sizes = range((len(pods) - 1) // stride * stride, 0, -stride)

    def apply(draft: Draft, step: int) -> list[Change]:
        size, now = sizes[step], draft.group
        assert now
        for pod in pods[size:]:
            del draft.pods[pod.uid]
        left = draft.members()
        whole = Counter(part[0] for part in {parts[pod.uid] for pod in left} if part)
        _shrink_group(
            draft,
            minimum=min(now.minimum, len(left)),
            task_minimums={
                name: min(n, sum(pod.task == task for pod in left)) if name == task else n
                for name, n in now.task_minimums.items()
            },
            subgroups=tuple(
                replace(policy, minimum=min(policy.minimum, whole[i]))
                for i, policy in enumerate(now.subgroups)
            ),
        )
        text = f"run {count(size, 'replica')}{which}, not {len(pods)}"
        return [Change(Verb.REPLICAS, text, task, value=str(size))]

    return Remedy(apply, len(sizes))


def _askers(spec: Json) -> list[Json]:
    return [spec, *spec.get("initContainers", ()), *spec.get("containers", ())]


def _requests(case: Case) -> Iterator[Remedy]:
    most: dict[str, int] = {}
    for asker in (asker for spec in case.specs for asker in _askers(spec)):
        for name, asked in asker.get("resources", {}).get("requests", {}).items():
            most[name] = max(most.get(name, 0), quantity.amount(name, asked))
    for name in sorted(most, key=lambda name: ("/" not in name, name)):
        units = (1000, 100) if name == CPU else (2**30, 2**26) if quantity.in_bytes(name) else (1,)
        unit = next((unit for unit in units if most[name] > 2 * unit), units[-1])
        caps = range((most[name] - 1) // unit * unit, 0, -unit)
        yield Remedy(partial(_request_less, name, most[name], caps), len(caps))


def _request_less(name: str, asked: int, caps: range, draft: Draft, step: int) -> list[Change]:
    cap = caps[step]

    def capped(asker: Json) -> Json:
        resources = dict(asker.get("resources", {}))
        for side in ("requests", "limits"):
            if quantity.amount(name, resources.get(side, {}).get(name, 0)) > cap:
                resources[side] = resources[side] | {name: spell(name, cap)}
        lists = (key for key in ("initContainers", "containers") if key in asker)
        return asker | {"resources": resources} | {k: [*map(capped, asker[k])] for k in lists}

    _edit_specs(draft, capped)
    _shrink_group(draft)
    amount = say(name, in_thousandths({name: cap})[name])
    text = f"request {amount} per container, not {spell(name, asked)}"
    return [Change(Verb.REQUEST, text, resource=name, value=spell(name, cap))]


def _tolerations(case: Case) -> Iterator[Remedy]:
    nodes = case.what_if.ledger.nodes
    sets: Counter[tuple[Taint, ...]] = Counter()
    for shape, selected in {s.pods[0].pod.shape: s.selected for s in case.surveys}.items():
        for node in (nodes.at[row] for row in np.flatnonzero(selected)):
            barring = (t for t in node.taints if t.effect != "PreferNoSchedule") if node else ()
            taints = tuple(t for t in barring if not tolerated(t, shape.tolerations))
            # Kubernetes' own taints mark nodes that are broken or draining.
            if taints and not any(t.key.startswith("node.kubernetes.io/") for t in taints):
                sets[taints] += 1
    for taints in sorted(sets, key=lambda taints: (-sets[taints], str(taints)))[:_TAINT_SETS]:
        yield Remedy(partial(_tolerate, taints))


def _tolerate(taints: tuple[Taint, ...], draft: Draft, _: int) -> list[Change]:
    more = [{"key": t.key, "value": t.value, "effect": t.effect} for t in taints]
    _edit_specs(draft, lambda spec: spec | {"tolerations": [*spec.get("tolerations", ()), *more]})
    return [Change(Verb.TOLERATE, f"tolerate the taint {taint}", str(taint)) for taint in taints]


def _constraints(case: Case) -> Iterator[Remedy]:
    specs = case.specs
    for key in sorted({key for spec in specs for key in spec.get("nodeSelector", ())}):
        change = Change(Verb.UNSELECT, f"drop {key} from the node selector", key)
        yield Remedy(partial(_drop, ("nodeSelector", key), change))
    for path in _CONSTRAINTS:
        if any(_without(path, spec) != spec for spec in specs):
            field = ".".join(path)
            yield Remedy(partial(_drop, path, Change(Verb.DROP, f"drop spec.{field}", field)))


def _drop(path: tuple[str, ...], change: Change, draft: Draft, _: int) -> list[Change]:
    _edit_specs(draft, partial(_without, path))
    return [change]


def _without(path: tuple[str, ...], value: Json) -> Json:
    if path[0] in value and path[1:]:
        return value | {path[0]: _without(path[1:], value[path[0]])}
    return {key: part for key, part in value.items() if key != path[0]}


# Its topology


def _tiers(case: Case) -> Iterator[Remedy]:
    tree = case.what_if.engine.tree
    for part, wish in case.wishes.items():
        known = not wish.tier_name or wish.tier_name in tree.tiers
        limit = tree.limit(wish) if known else 0
        higher = [tier for tier, _ in tree.root.levels if limit < tier < tree.root.tier]
        if limit < tree.root.tier:
            yield Remedy(partial(_loosen, part, [*higher, None]), len(higher) + 1)


def _loosen(part: str, tiers: list[int | None], draft: Draft, step: int) -> list[Change]:
    tier = tiers[step]
    wish, group = Topology(hard=tier is not None, tier=tier), draft.group
    if group is None:
        given = {keys.TOPOLOGY_MODE: "hard" if wish.hard else "soft"}
        given[keys.TOPOLOGY_TIER] = str(tier or 0)
        for uid, document in draft.pods.items():
            meta = document.body["metadata"]
            annotations = meta.get("annotations", {}) | given
            draft.pods[uid] = changed(document, metadata=meta | {"annotations": annotations})
    elif part:
        parts = (replace(p, topology=wish) if p.name == part else p for p in group.subgroups)
        draft.put(replace(group, subgroups=tuple(parts)))
    else:
        draft.put(replace(group, topology=wish))
    whose = f"the network topology{f' of subgroups {part}' if part else ''}"
    text = f"allow tier {tier} in {whose}" if wish.hard else f"make {whose} soft"
    return [Change(Verb.TIER, text, part, value=str(tier) if wish.hard else "soft")]


# Quota


def needed(job: Job) -> dict[str, int]:
    """What the job's waiting pods would be charged, or what its group is admitted with."""
    total: dict[str, int] = {}
    for info in job.waiting():
        add(total, info.charge)
    if job.group and not job.placed:
        for name, units in job.group.min_resources.items():
            total[name] = max(total.get(name, 0), units)
    return total


def needed_in_pools(engine: Engine, job: Job) -> dict[str, int]:
    """This adds the same amounts in each pool that has a quota, and that the job could use."""
    total = needed(job)
    shapes = {info.pod.shape for info in job.waiting()}
    for name in sorted(engine.queues.pooled):
        if base_of(name) in total and engine.may_use_pool(shapes, pool_of(name)):
            total[name] = total[base_of(name)]
    return total


class _Cap(NamedTuple):
    model: type
    key: str
    name: str
    resource: str
    total: int


def _quotas(case: Case) -> Iterator[Remedy]:
    job, ledger, queues = case.job, case.what_if.ledger, case.what_if.engine.queues
    wanted = needed_in_pools(case.what_if.engine, job)
    limits = queues.limits(job.queue) if job.queue in queues.paths else []
    rooms = {
        _Cap(Queue, limit.queue, limit.resource, limit.resource, limit.total): limit.left
        for limit in limits
        if limit.total is not None
    }
    for key, quota in ledger.all(ResourceQuota).items():
        if key.startswith(f"{job.namespace}/"):
            for name, hard in quota.hard.items():
                resource = name.removeprefix("requests.").removeprefix("count/")
                cap = _Cap(ResourceQuota, key, name, resource, hard)
                rooms[cap] = hard - quota.used.get(name, 0)
    caps = [cap for cap in rooms if cap.resource in wanted]
    caps = [cap for cap in caps if rooms[cap] < wanted[cap.resource]] or caps
    # More quota in any one pool may be enough.
    for pool in sorted({pool_of(cap.resource) for cap in caps} - {""}) or [""]:
        some = {cap: rooms[cap] for cap in caps if pool_of(cap.resource) in ("", pool)}
        yield _more_quota(case, some, wanted)


def _more_quota(case: Case, rooms: dict[_Cap, int], wanted: dict[str, int]) -> Remedy:
    job, caps = case.job, list(rooms)
    # Jobs that are ahead may take the new quota first, so the last step has room for them too.
    rivals = sum(map(len, case.what_if.waiting.values())) + len(case.what_if.waiting)
    pods = max(len(job.waiting()), 1)
    strides = {cap: wanted[cap.resource] / pods for cap in caps}
    firsts = {cap: max(strides[cap] - rooms[cap], 1) for cap in caps}

    def apply(draft: Draft, step: int) -> list[Change]:
        return [_raise(case.what_if, draft, cap, firsts[cap] + step * strides[cap]) for cap in caps]

    return Remedy(apply, 8 * rivals if caps else 0)


def _raise(what_if: WhatIf, draft: Draft, cap: _Cap, more: float) -> Change:
    unit = 1000 * 2**30 if quantity.in_bytes(base_of(cap.resource)) else 1000
    total, old = math.ceil((cap.total + more) / unit) * unit, draft.get(cap.model, cap.key)
    if cap.model is Queue:
        verb, whose = Verb.QUEUE_QUOTA, f"the capability of queue {cap.key}"
        draft.put(replace(old, capability={**old.capability, cap.name: total}))
    else:
        verb, whose = Verb.NAMESPACE_QUOTA, f"ResourceQuota {cap.key}"
        draft.put(replace(old, hard={**old.hard, cap.name: total}))
    resource = base_of(cap.resource)
    value = spell(resource, total if resource == CPU else total // 1000)
    text = f"raise {whose} to {say(cap.resource, total)}"
    for queue in what_if.manifests.named(kinds.QUEUE, cap.key) if pool_of(cap.resource) else ():
        annotations = queue.read(wire.Object).metadata.annotations
        named = pool_quotas.capping(annotations, cap.name, total)
        text += f", in its annotation{'s' * (len(named) > 1)} {' and '.join(named)}"
    return Change(verb, text, cap.key, cap.name, value)
