"""What the dashboard shows. The ledger may change at every `await`, so none is relied on after."""

import heapq
import time
from collections import Counter
from itertools import groupby

import msgspec

from gangline.engine import Engine, Job, NodeHealth, Windows
from gangline.formats import wire
from gangline.model.api import Json
from gangline.model.groups import Queue
from gangline.model.maintenance import NodeWindow
from gangline.model.nodes import Node
from gangline.model.policy import DEFAULT_QUEUE, ROOT
from gangline.model.quantity import CPU, MEMORY
from gangline.scheduler.core import Core
from gangline.scheduler.shadow import Shadow
from gangline.server.dashboard.waiting import waiting
from gangline.server.pace import Pace

_FINDINGS_SHOWN = 200
# For nodes that are in no HyperNode and no configured tier.
_PLACE_LABELS = ("topology.kubernetes.io/rack", "topology.kubernetes.io/zone")


async def overview(core: Core, leading: bool, pace: Pace) -> bytes:
    """As JSON."""
    if core.missing():
        return msgspec.json.encode({"mode": "loading"})
    state: Json = {"mode": "scheduling" if leading else "standby", "decisions": _decisions(core)}
    if isinstance(core, Shadow):
        state |= {"mode": "shadow", "stranded": core.stranded, "found": len(core.findings)}
        state["findings"] = heapq.nlargest(_FINDINGS_SHOWN, core.findings, key=lambda f: f.gpus)
    state |= await _map(core.engine, pace)
    state["waiting"] = line = await waiting(core.engine, pace)
    state["queues"] = await _queues(core.engine, line.by_queue, pace)
    return msgspec.json.encode(state)


async def _map(engine: Engine, pace: Pace) -> Json:
    """A node is [name, state, cells], with two cells for each card: the thousandths in use, or -1
    if it is unhealthy, and the index of its first job, or -1.
    """
    ledger, holdings = engine.ledger, engine.inventory
    homes: dict[int, str] = {}
    for domain in engine.tree.root.walk():  # parents come first, so the tightest wins
        homes |= dict.fromkeys(domain.rows.tolist(), domain.name)
    racks: dict[str, list[msgspec.Raw]] = {}
    jobs: dict[Job, int] = {}
    names: list[tuple[str, str]] = []
    reserved = {e.booking.row for held in ledger.nominations.values() for e in held if e.booking}
    marked = _held(engine) | _closed(engine)
    for name, row in sorted(ledger.nodes.rows.items()):
        await pace.rest()
        node, cells = ledger.nodes.at[row], list[int]()
        for card in holdings.on(row):
            for info, _ in card.holders:
                if jobs.setdefault(info.job, len(names)) == len(names):
                    names.append((info.job.name, info.job.queue))
            first = jobs[card.holders[0][0].job] if card.holders else -1
            cells += (-1 if card.problem and not card.holders else card.used, first)
        if node and cells:
            rack = homes.get(row) or next(filter(None, map(node.labels.get, _PLACE_LABELS)), "")
            state = _state(node) or marked.get(row) or "reserved" * (row in reserved)
            racks.setdefault(rack, []).append(
                msgspec.Raw(msgspec.json.encode((name, state, cells)))
            )
    return {"racks": list(racks.items()), "jobs": names, "nodes": len(ledger.all(Node))}


def _held(engine: Engine) -> dict[int, str]:
    infos = (info for alike in engine.ledger.held.values() for info in alike)
    return {e.booking.row: "spare" if e.pod.spare else "held" for e in infos if e.booking}


def _state(node: Node) -> str:
    return "not ready" if not node.ready else "cordoned" * node.cordoned


def _closed(engine: Engine) -> dict[int, str]:
    now, nodes_of = time.time(), engine.upkeep(Windows).nodes
    active = (w for w in engine.ledger.all(NodeWindow).values() if w.start <= now < w.end)
    booked = {name: "booked" for window in active for name in nodes_of(window)}
    states = booked | dict.fromkeys(engine.upkeep(NodeHealth).exclusions.closed, "excluded")
    rows = engine.ledger.nodes.rows
    return {rows[name]: state for name, state in states.items() if name in rows}


def _closures(engine: Engine, name: str) -> list[str]:
    now, nodes_of = time.time(), engine.upkeep(Windows).nodes
    windows, bad = engine.ledger.all(NodeWindow).values(), engine.upkeep(NodeHealth).exclusions
    lines = [f"booked by {each}" for each in windows if now < each.end and name in nodes_of(each)]
    if each := bad.closed.get(name):
        lines.append(f"excluded until {wire.timestamp(each.until)}: {each.message}")
    elif each := bad.over_cap.get(name):
        lines.append(f"used last, as the cap allows no more exclusions: {each.message}")
    return lines


def node_detail(engine: Engine, name: str) -> Json | None:
    ledger = engine.ledger
    node = ledger.all(Node).get(name)
    if node is None:
        return None
    row = ledger.nodes.rows[name]
    return {
        "name": name,
        "state": _state(node) or (_held(engine) | _closed(engine)).get(row, ""),
        "closures": _closures(engine, name),
        "taints": list(map(str, node.taints)),
        "resources": [
            (resource, (total - ledger.free[resource].item(row)) / scale, total / scale)
            for resource, scale in ((CPU, 1000), (MEMORY, 1))
            if (total := node.allocatable.get(resource))
        ],
        "cards": [
            (card.id, card.model, [(e.pod.key, e.job.queue, part) for e, part in card.holders])
            for card in engine.inventory.on(row)
        ],
    }


async def _queues(engine: Engine, waits: Counter[str], pace: Pace) -> list[Json]:
    """Depth first. An amount is [resource, used, fair share, guarantee, capability]."""
    queues, rows = engine.queues, []
    capacity, deserved = queues.capacity, queues.deserved
    cards = sorted(
        filter(engine.ledger.policy.is_accelerator, capacity), key=lambda name: -capacity[name]
    )
    stack = [queues.paths[ROOT][0]]
    while stack:
        await pace.rest()
        queue = stack.pop()
        name, used = queue.key, queues.allocated(queue.key)
        stack += reversed(queues.children[name])
        implicit = name == DEFAULT_QUEUE and name not in engine.ledger.all(Queue)
        if implicit and name not in engine.ledger.accounts:
            continue
        limits = capacity | dict(queue.capability) if name == ROOT else queue.capability
        tables = used, deserved[name], queue.guarantee, limits
        shown = [r for r in cards if any(table.get(r) for table in tables)] or cards[:1]
        stated = {*used, *queue.stated, *limits}
        shown += [r for r in sorted(queues.pooled) if r in stated]
        shown += [r for r in (CPU, MEMORY) if r in queue.capability or not cards]
        amounts = [(r, *(t[r] / 1000 if r in t else None for t in tables)) for r in shown]
        row = {"name": name, "depth": len(queues.paths[name]) - 1, "open": queue.open}
        leaf = not queues.children[name]
        rows.append(row | {"leaf": leaf, "waiting": waits[name], "amounts": amounts})
    return rows


def _decisions(core: Core) -> list[Json]:
    """Newest first. An elastic job grows in many steps, which show as one."""
    runs = groupby(reversed(core.recent), key=lambda each: (each.job, each.victims))
    return [
        {"at": run[0].at, "job": job, "victims": victims, "node": run[0].node}
        | {"pods": sum(each.pods for each in run)}
        for (job, victims), steps in runs
        if (run := list(steps))
    ]
