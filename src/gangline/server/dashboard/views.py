"""One job, one node, lists of them, and the search. The ledger may change at every `yield`."""

import msgspec
from msgspec.structs import replace

from gangline.engine import Engine
from gangline.model.api import Json
from gangline.model.cards import WHOLE
from gangline.model.groups import Queue
from gangline.model.overview import JobFilter, JobList, JobState, NodeRow
from gangline.model.quantity import CPU, MEMORY
from gangline.scheduler.core import Core
from gangline.scheduler.overview.jobs import Workload, list_jobs
from gangline.scheduler.overview.names import name_of
from gangline.scheduler.overview.nodes import list_nodes
from gangline.scheduler.overview.racks import racks_of
from gangline.scheduler.overview.slices import Sliced
from gangline.server.dashboard.overview import decisions, state_of
from gangline.server.dashboard.waiting import refusals

FOUND = 30  # of each kind of thing that a search finds
_LISTED, _PODS, _NAMESAKES = 200, 256, 10
_ANY_STATE = frozenset(JobState)


def job_detail(core: Core, namespace: str, name: str) -> Sliced[Json]:
    """The name may also be that of its group, or of one of its pods. Kinds may share a name."""
    if not (namespace and name):
        return {"jobs": [], "decisions": []}
    wanted = JobFilter(namespace=namespace, name=name, states=_ANY_STATE)
    found = yield from list_jobs(core.engine, wanted, _NAMESAKES, pods=True)
    info = core.pod(key := f"{namespace}/{name}")
    if not found.jobs and (job := info.job if info else core.ledger.jobs.get(key)):
        wanted = replace(wanted, name=name_of(job).name)
        found = yield from list_jobs(core.engine, wanted, _NAMESAKES, pods=True)
    rows = []
    for row in found.jobs:
        racks: dict[str, dict[str, None]] = {}
        for pod in row.pods:
            if pod.node and pod.state in (JobState.RUNNING, JobState.ENDING):
                racks.setdefault(pod.rack, {})[pod.node] = None
        more = {"podCount": len(row.pods), "nodesByRack": {r: list(n) for r, n in racks.items()}}
        rows.append(msgspec.to_builtins(replace(row, pods=row.pods[:_PODS])) | more)
        yield
    key = f"{namespace}/{wanted.name}"
    refused = [each for each in refusals(core) if key in (each.job, each.beneficiary)]
    return {"jobs": rows, "decisions": decisions(refused)}


def jobs(engine: Engine, queue: str, state: str) -> Sliced[JobList]:
    states = frozenset(each for each in JobState if each == state)
    return _brief((yield from list_jobs(engine, JobFilter(queue=queue, states=states), _LISTED)))


def _brief(found: JobList) -> JobList:
    return replace(found, jobs=[replace(row, nodes=row.nodes[:_PODS]) for row in found.jobs])


def node_detail(engine: Engine, name: str, now: float) -> Sliced[Json | None]:
    listed = yield from list_nodes(engine, now, [name], cards=True)
    if not listed.nodes:
        return None
    node, row = listed.nodes[0], engine.ledger.nodes.rows.get(name, -1)
    residents = engine.inventory.residents(row)
    pods = [
        {"pod": info.pod.key, "job": name_of(info.job), "queue": info.job.queue}
        | {"gpus": engine.inventory.held_by(info).gpus, "started": info.started}
        for info in sorted(residents, key=lambda info: info.pod.key)
        if not info.pod.placeholder
    ]
    windows = [each for each in listed.windows if each.name in node.windows]
    return _in_short(node) | {"node": node, "pods": pods, "windows": windows}


def _in_short(node: NodeRow) -> Json:
    """Scripts read these fields, which the row has too."""
    cards = [
        (card.id, card.model, holders)
        for card in node.cards
        for holders in [
            [(f"{h.job.namespace}/{h.pod}", h.queue, round(h.gpus * WHOLE)) for h in card.holders]
        ]
    ]
    resources = [(r, *use) for r, use in ((CPU, node.cpus), (MEMORY, node.memory)) if use[1]]
    named = {"name": node.name, "state": state_of(node), "closures": node.problems}
    return named | {"taints": node.taints, "resources": resources, "cards": cards}


def nodes(engine: Engine, now: float, pool: str | None, rack: str | None) -> Sliced[Json]:
    """The nodes with a fault come first, so that the limit hides none of them."""
    listed = yield from list_nodes(engine, now)
    racks = [row for row in listed.racks if pool in (None, row.pool)]
    rows = [row for row in listed.nodes if pool in (None, row.pool) and rack in (None, row.rack)]
    yield
    rows.sort(key=lambda row: not row.is_bad)
    return {"racks": racks, "nodes": rows[:_LISTED], "total": len(rows), "windows": listed.windows}


def search(engine: Engine, text: str, now: float) -> Sliced[Json]:
    """A job is found by its group, pods or namespace too, and a node by its rack or cards."""
    namespace, _, part = text.lower().rpartition("/")
    wanted, exact = JobFilter(namespace=namespace, text=part, states=_ANY_STATE), list[Workload]()
    others = 0

    def shown(each: Workload) -> bool:
        nonlocal others
        if each.name.name == part:
            exact.append(each)
            return len(exact) <= FOUND
        others += 1
        return others <= FOUND

    found = _brief((yield from list_jobs(engine, wanted, shown=shown)))
    if not (found.total or namespace):
        found = _brief((yield from list_jobs(engine, JobFilter(namespace=part), FOUND)))
    found.jobs.sort(key=lambda row: row.name != part)
    text, racks = text.lower(), (yield from racks_of(engine))
    hits: dict[str, list[str]] = {}  # the ids of each node's cards that match
    for name, row in sorted(engine.ledger.nodes.rows.items(), key=lambda e: (len(e[0]), e[0])):
        if text in name or text in racks.get(name, "").lower():
            hits[name] = []
        elif ids := [card.id for card in engine.inventory.on(row) if text in card.id.lower()]:
            hits[name] = ids
        yield
    listed = yield from list_nodes(engine, now, list(hits)[:FOUND])
    listed.nodes.sort(key=lambda node: (len(node.name), node.name))
    queues = {*engine.queues.paths, *engine.ledger.all(Queue), *engine.ledger.accounts}
    return {
        "jobs": found,
        "queues": sorted((q for q in queues if q and text in q.lower()), key=len)[:FOUND],
        "nodes": listed.nodes,
        "nodeCount": len(hits),
        "cards": {node.name: hits[node.name] for node in listed.nodes},
    }
