"""The first page: every card, the queues and who waits. The ledger may change at every `yield`."""

import heapq
from collections import Counter

import msgspec

from gangline.engine import Engine
from gangline.model.api import Json
from gangline.model.cards import WHOLE
from gangline.model.overview import Gpus, JobName, NodeRow, NodeState, QueueRow
from gangline.model.policy import ROOT
from gangline.model.quantity import pooled
from gangline.scheduler.core import Core
from gangline.scheduler.overview.nodes import list_nodes
from gangline.scheduler.overview.queues import list_queues
from gangline.scheduler.overview.slices import Sliced
from gangline.scheduler.recent import Entry, Happened
from gangline.scheduler.shadow import Shadow
from gangline.server.dashboard.waiting import waiting

_FINDINGS_SHOWN, _ENTRIES_SHOWN = 200, 100
_WORDS = {NodeState.READY: "", NodeState.NOT_READY: "not ready"}


def overview(core: Core, mode: str, now: float) -> Sliced[Json]:
    if mode == "loading":
        return {"mode": mode}
    done = core.recent.entries(Happened.PLACED, Happened.EVICTED)
    state: Json = {"mode": mode, "decisions": decisions(done)}
    if isinstance(core, Shadow):
        state |= {"stranded": core.stranded, "found": len(core.findings)}
        state["findings"] = heapq.nlargest(_FINDINGS_SHOWN, core.findings, key=lambda f: f.gpus)
    state |= yield from _map(core.engine, now)
    state["waiting"] = yield from waiting(core)
    state["queues"] = yield from queues(core.engine)
    return state


def state_of(node: NodeRow) -> str:
    return _WORDS.get(node.state, node.state.lower())


def _map(engine: Engine, now: float) -> Sliced[Json]:
    """A node is [name, state, cells], with two cells for each card: the thousandths in use, or -1
    if it is idle and unusable, and the index of its first job, or -1.
    """
    listed = yield from list_nodes(engine, now, cards=True)
    racks: dict[str, list[msgspec.Raw]] = {}
    jobs: dict[tuple[JobName, str], int] = {}
    names: list[tuple[str, str]] = []
    counts = Counter[str]()
    listed.nodes.reverse()
    while listed.nodes:  # freeing them all at once would hold up the scheduler
        node, cells = listed.nodes.pop(), list[int]()
        for card in node.cards:
            held = [(each.job, each.queue) for each in card.holders]
            for job, queue in held:
                if jobs.setdefault((job, queue), len(names)) == len(names):
                    names.append((job.key, queue))
            used = -1 if card.problem and not held else round(card.used * WHOLE)
            cells += used, jobs[held[0]] if held else -1
        counts["nodes"] += node.state is not NodeState.DELETED
        counts["free"] += min(cells[::2].count(0), int(node.gpus.free))
        if node.state is NodeState.DELETED:
            counts["gone"] += round(node.gpus.used * WHOLE)
        if cells:
            encoded = msgspec.json.encode((node.name, state_of(node), cells))
            racks.setdefault(node.rack, []).append(msgspec.Raw(encoded))
        yield
    pools = [row for row in listed.racks if row.rack is None and row.gpus.total]
    gpus = {
        part: round(sum(getattr(row.gpus, part) for row in pools), 3)
        for part in Gpus.__struct_fields__
    }
    gone = counts["gone"] / WHOLE
    gpus |= {"total": gpus["total"] - gone, "used": gpus["used"] - gone, "onDeletedNodes": gone}
    return {
        "racks": list(racks.items()),
        "jobs": names,
        "nodes": counts["nodes"],
        "gpus": gpus | {"freeWhole": counts["free"]},
        "pools": pools,
    }


def queues(engine: Engine) -> Sliced[list[Json]]:
    """They are in depth-first order."""
    rows = []
    for row in (yield from list_queues(engine)):
        rows.append(_queue(row))
        yield
    return rows


def _queue(row: QueueRow) -> Json:
    """`amounts` is `usage` in short: [resource, used, fair share, guarantee, capability]."""
    amounts = [
        (
            pooled(each.resource, each.pool) if each.pool else each.resource,
            *(each.used or None, each.fair_share, each.guarantee),
            each.quota if row.name == ROOT and each.capability is None else each.capability,
        )
        for each in row.amounts
    ]
    short = {"amounts": amounts, "open": row.state == "Open", "waiting": row.waiting_jobs}
    fields: Json = msgspec.to_builtins(row)
    return fields | {"usage": fields["amounts"]} | short


def decisions(entries: list[Entry]) -> list[Json]:
    """The newest come first. `job` is the one for whose sake it happened."""
    kinds = ([each for each in entries if each.event is event] for event in Happened)
    latest = [e for some in kinds for e in heapq.nlargest(_ENTRIES_SHOWN, some, lambda e: e.at)]
    evictions = Happened.EVICTED, Happened.EVICTION_REFUSED
    return [
        {"at": each.at, "event": each.event, "pods": each.pods, "node": each.node, "why": each.why}
        | {"job": each.beneficiary or each.job, "victims": each.job * (each.event in evictions)}
        for each in sorted(latest, key=lambda each: -each.at)
    ]
