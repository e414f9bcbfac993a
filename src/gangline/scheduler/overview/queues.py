"""The queue tree as rows, with what each queue holds and waits for, by GPU model."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from gangline.engine import Engine, Job, barring
from gangline.model.groups import Queue
from gangline.model.nodes import Node
from gangline.model.overview import Amount, JobState, QueueRow
from gangline.model.pods import Shape
from gangline.model.policy import DEFAULT_QUEUE, ROOT
from gangline.model.quantity import CPU, MEMORY, add, base_of, pool_of, pooled
from gangline.scheduler.overview.jobs import workloads
from gangline.scheduler.overview.names import charge_of, is_gpu
from gangline.scheduler.overview.slices import Sliced, batches, release


class _Totals(Struct):
    """Amounts are in thousandths, and by pool too."""

    used: dict[str, int] = {}
    waiting: dict[str, int] = {}
    running_jobs: int = 0
    waiting_jobs: int = 0


def list_queues(engine: Engine, namespace: str = "") -> Sliced[list[QueueRow]]:
    """The order is depth first. A queue that is missing or cut off is shown under the root.

    With a namespace, the queues that it may not use and has no job in are left out.
    """
    models = Models(engine)
    own, occupied = yield from _own_totals(engine, models, namespace)
    objects, tree = dict(engine.ledger.all(Queue)), engine.queues
    names = {*objects, *own} - {ROOT, ""}
    parents = {name: tree.paths[name][1].key if name in tree.paths else ROOT for name in names}
    if DEFAULT_QUEUE in parents.values() or not names:
        parents.setdefault(DEFAULT_QUEUE, ROOT)
    children, totals = defaultdict[str, list[str]](list), defaultdict[str, _Totals](_Totals)
    for name in sorted(parents):
        children[parents[name]].append(name)
    shown = {ROOT}
    for name in (ROOT, *parents):
        path, part = [name], own.get(name, _Totals())
        while path[-1] != ROOT:
            path.append(parents[path[-1]])
        for total in map(totals.__getitem__, path):
            add(total.used, part.used)
            add(total.waiting, part.waiting)
            total.running_jobs += part.running_jobs
            total.waiting_jobs += part.waiting_jobs
        usable = name in objects and not children[name] and not barring(objects, name, namespace)
        if not namespace or usable or name in occupied:
            shown.update(path)
        yield
    rows, stack = [], [(ROOT, 0)]
    while stack:
        name, depth = stack.pop()
        stack += [(child, depth + 1) for child in reversed(children[name]) if child in shown]
        queue, total = objects.get(name) or Queue(key=name), totals[name]
        state, problem = _state(engine, queue, name in objects)
        rows.append(
            QueueRow(
                name=name,
                parent="" if name == ROOT else queue.parent or ROOT,
                depth=depth,
                leaf=not children[name],
                weight=queue.weight,
                state=state,
                problem=problem,
                running_jobs=total.running_jobs,
                waiting_jobs=total.waiting_jobs,
                amounts=list(_amounts(engine, queue, total, models)),
            )
        )
        yield
    return rows


class Models:
    """These are the GPU models that the nodes have."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._only = engine, dict[Shape, str]()
        nodes, labels = engine.ledger.all(Node).values(), engine.ledger.policy.pool_labels
        self.names = sorted({n.labels.get(labels[0], "") for n in nodes} - {""}) if labels else []

    def only_one_for(self, shape: Shape) -> str:
        """This names the model that such a pod must have, if it has no choice."""
        if (name := self._only.get(shape)) is None:
            possible = self.names
            if shape.node_selector or shape.node_affinity:
                possible = [each for each in possible if self._engine.may_use_pool([shape], each)]
            name = self._only[shape] = possible[0] if len(possible) == 1 else ""
        return name


def _own_totals(
    engine: Engine, models: Models, namespace: str
) -> Sliced[tuple[dict[str, _Totals], set[str]]]:
    """This counts each queue without those below it, and says which the namespace has jobs in."""
    own, occupied = defaultdict[str, _Totals](_Totals), set[str]()
    found = yield from workloads(engine)
    for batch in batches(found):
        for each in batch:
            own[each.queue].running_jobs += JobState.RUNNING in each.states
            if each.name.namespace == namespace:
                occupied.add(each.queue)
            if JobState.WAITING in each.states:
                own[each.queue].waiting_jobs += 1
                for jobs in batches(each.jobs):
                    for job in jobs:
                        _add_waiting(own[each.queue].waiting, job, models)
                    yield
        yield
    yield from release(found)
    for name, accounts in engine.ledger.accounts.items():
        for account in accounts.values():
            add(own[name].used, account.used)
            add(own[name].used, account.leaving, -1)
            add(own[name].used, account.nominated, -1)
    return dict(own), occupied


def _add_waiting(total: dict[str, int], job: Job, models: Models) -> None:
    if job.group and not job.pods:
        add(total, job.group.min_resources)
    waiting = [info for info in job.pods.values() if info.waiting]
    charges = {info.pod.shape: info.charge for info in waiting}
    for shape, pods in Counter(info.pod.shape for info in waiting).items():
        add(total, charges[shape], pods)
        if model := models.only_one_for(shape):
            add(total, {pooled(r, model): n for r, n in charges[shape].items() if "/" in r}, pods)


def _state(engine: Engine, queue: Queue, exists: bool) -> tuple[str, str]:
    path = engine.queues.paths.get(queue.key)
    if path is None:
        refusal = engine.queues.refusal(queue.key)
        return "Broken" if exists else "Missing", refusal.message if refusal else ""
    if broken := next((each for each in path if each.problem), None):
        return "Broken", f"queue {broken.key}: {broken.problem}"
    return "Open" if all(each.open for each in path) else "Closed", ""


def _amounts(engine: Engine, queue: Queue, total: _Totals, models: Models) -> Iterator[Amount]:
    """Each kind of GPU comes with its pools. CPUs and memory follow if they have a quota."""
    tree, policy = engine.queues, engine.ledger.policy
    capacity, quota = tree.capacity, queue.stated
    gpus = sorted((r for r in capacity if is_gpu(policy, r)), key=lambda r: -capacity[r])
    if queue.key == ROOT:
        quota = _capacity(engine, gpus, models) or {r: capacity.get(r, 0) for r in (CPU, MEMORY)}
    stated = {*quota, *queue.capability}
    named = stated | {
        r
        for r in (*total.used, *total.waiting)
        if is_gpu(policy, base_of(r)) and "!" not in r and pool_of(r) in ("", *models.names)
    }
    named = {r for r in named if is_gpu(policy, base_of(r)) or base_of(r) in (CPU, MEMORY)}
    named |= {*map(base_of, named)}
    if not any(is_gpu(policy, r) for r in named):
        named.update(gpus[:1] or (CPU, MEMORY))
    for resource in sorted(named, key=lambda r: ("/" not in base_of(r), base_of(r), pool_of(r))):
        used, (owed, covered) = total.used.get(resource, 0), _quota(resource, quota, total.used)
        divided = resource in capacity and queue.key in tree.paths
        yield Amount(
            resource=base_of(resource),
            pool=pool_of(resource),
            used=used / 1000,
            waiting=total.waiting.get(resource, 0) / 1000,
            quota=_units(owed),
            borrowed=None if owed is None or queue.key == ROOT else max(used - covered, 0) / 1000,
            fair_share=_units(tree.shares(resource).get(queue.key, 0) if divided else None),
            guarantee=_units(queue.guarantee.get(resource)),
            capability=_units(queue.capability.get(resource)),
        )


def _capacity(engine: Engine, gpus: list[str], models: Models) -> dict[str, int]:
    """What pods hold on unusable and deleted nodes counts too, or use could exceed the whole."""
    ledger, tree = engine.ledger, engine.queues
    pools = {name: tree.in_pool(name) for r in gpus for m in models.names if (name := pooled(r, m))}
    total = {r: tree.capacity[r] for r in gpus} | pools
    for account in tree.accounts(""):
        add(total, {r: n for r, n in account.used.items() if r in pools}, -1)
    for row in (~ledger.nodes.usable).nonzero()[0].tolist():
        counted = pools if ledger.nodes.at[row] else gpus
        for info in ledger.pods_on_node.get(row, ()):
            add(total, {r: n for r, n in charge_of(info).items() if r in counted})
    return {r: n for r, n in total.items() if n > 0}


def _quota(resource: str, quota: dict[str, int], used: dict[str, int]) -> tuple[int | None, int]:
    """This returns a quota, and how much of the use it can cover."""
    if resource in quota:
        return quota[resource], quota[resource]
    base = base_of(resource)
    pools = {r: n for r, n in quota.items() if base_of(r) == base}
    if not pools or base in quota:
        return None, 0
    if resource != base:  # a queue with quota in some pools has none in the others
        return 0, 0
    return sum(pools.values()), sum([min(used.get(r, 0), n) for r, n in pools.items()])


def _units(thousandths: int | None) -> float | None:
    return None if thousandths is None else thousandths / 1000
