"""Whom each window would hit, for `plan` and `gangline window`."""

import math

from msgspec import Struct

from gangline.engine import Engine, Job, NodeHealth, PodInfo, Windows
from gangline.formats import wire
from gangline.model.maintenance import NodeWindow
from gangline.model.wording import count

_NAMED = 6
_FAR = 2**37  # later than this, a time has no date


class Hit(Struct):
    job: str
    queue: str
    pods: list[str]  # on the window's nodes
    ends: str | None  # if its run time is known
    evicted: list[str]  # with the rest of their gang, as far as their budgets allow

    @property
    def fate(self) -> str:
        return f"{count(len(self.evicted), 'pod')} to evict" if self.evicted else "left to run"


class Window(Struct):
    name: str
    state: str  # Planned, Active or Ended
    start: str
    end: str | None
    queue: str  # empty for maintenance
    reason: str
    evict: bool
    nodes: list[str]
    hits: list[Hit]
    problems: list[str]

    @property
    def use(self) -> str:
        use = f"queue {self.queue}" if self.queue else "maintenance"
        return f"{use}: {self.reason}" if self.reason else use


def report(engine: Engine, now: float) -> list[Window]:
    windows = sorted(engine.ledger.all(NodeWindow).values(), key=lambda w: (w.start, w.key))
    return [_window(engine, window, now) for window in windows]


def notes_on(engine: Engine, job: Job, now: float) -> list[str]:
    """These name the windows that would hit a job, and the bad nodes that it runs on."""
    upkeep, notes = engine.upkeep(Windows), []
    for _, window in sorted(engine.ledger.all(NodeWindow).items()):
        if infos := upkeep.hits(window, job, now):
            fate = _hit(engine, job, infos, upkeep.losses(window, infos)).fate
            notes.append(f"{count(len(infos), 'pod')} of it may run into {window}: {fate}")
    closed = engine.upkeep(NodeHealth).exclusions.closed
    nodes = sorted(closed.keys() & map(engine.ledger.node_of, job.pods.values()))
    return notes + [f"its node {n} is excluded for new work: {closed[n].message}" for n in nodes]


def _window(engine: Engine, window: NodeWindow, now: float) -> Window:
    upkeep = engine.upkeep(Windows)
    nodes = upkeep.nodes(window)
    jobs = {job: infos for job in upkeep.jobs(window) if (infos := upkeep.hits(window, job, now))}
    hits = [_hit(engine, job, infos, upkeep.losses(window, infos)) for job, infos in jobs.items()]
    problems = [f"it is malformed: {window.problem}"] if window.problem else []
    if unknown := sorted(window.names.difference(nodes)):
        more = " and others" * (len(unknown) > _NAMED)
        problems.append(f"no node is named {', '.join(unknown[:_NAMED])}{more}")
    elif not nodes:
        problems.append("it matches no node")
    if window.queue and window.queue not in engine.queues.paths:
        problems.append(f"queue {window.queue} does not exist")
    return Window(
        name=window.key,
        state="Planned" if now < window.start else "Active" if now < window.end else "Ended",
        start=wire.timestamp(window.start),
        end=wire.timestamp(window.end) if window.end < math.inf else None,
        queue=window.queue,
        reason=window.reason,
        evict=window.evict,
        nodes=nodes,
        hits=sorted(hits, key=lambda hit: hit.job),
        problems=problems,
    )


def _hit(engine: Engine, job: Job, infos: list[PodInfo], lost: list[PodInfo]) -> Hit:
    end = max(map(engine.ledger.rules.end, infos))
    evicted = sorted(info.pod.key for info in lost if not info.pod.placeholder)
    ends = wire.timestamp(end) if end < _FAR else None
    return Hit(job.name, job.queue, [info.pod.key for info in infos], ends, evicted)
