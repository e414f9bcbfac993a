"""Warns the pods that a window will hit, and records the exclusions of bad nodes."""

from gangline.engine import NodeHealth, PodInfo, Windows
from gangline.formats import kinds, wire
from gangline.formats.bad_nodes import spec_of
from gangline.model.api import Kind, Lane
from gangline.model.maintenance import Exclusions, NodeExclusion, NodeWindow
from gangline.scheduler.context import Context
from gangline.scheduler.records import Records
from gangline.scheduler.tasks import Task, Wait

_WARN_AGAIN_SECONDS = 300.0  # a pod may overrun its stated time, or arrive within the lead time
_RETRY_SECONDS = 60.0
_SLICE_PODS, _PAUSE_SECONDS = 500, 0.01  # a window may cover every pod
_MOST_QUEUED = 5000  # Events; ours must not crowd out the others, or be dropped


class WindowWarnings:
    """A pod gets one warning for each window from each leader."""

    def __init__(self, context: Context) -> None:
        self._context, self._windows = context, context.engine.upkeep(Windows)
        self._running: set[str] = set()

    def lead(self) -> None:
        self._context.watchers.append(self._changed)
        for name in self._context.ledger.all(NodeWindow):
            self._changed(kinds.NODE_WINDOW, name)

    def _changed(self, kind: Kind, name: str) -> None:
        if kind is kinds.NODE_WINDOW and name not in self._running:
            self._running.add(name)
            self._context.tasks.start(self._follow(name), Lane.STATUS)

    def _follow(self, name: str) -> Task[None]:
        context, warned, last = self._context, set[str](), None
        try:
            while (window := context.ledger.all(NodeWindow).get(name)) is not None:
                if (now := context.tasks.now) >= window.end:
                    return
                if window != last:
                    warned, last = set(), window
                    self._check_queue(window)
                if now < (until := window.start - window.warn_seconds):
                    yield Wait(until, ((kinds.NODE_WINDOW, name),))
                    continue
                if not (yield from self._warn_all(window, warned)):
                    continue
                until = min(now + _WARN_AGAIN_SECONDS, window.start)
                yield Wait(until if now < until else window.end, ((kinds.NODE_WINDOW, name),))
        finally:
            self._running.discard(name)

    def _check_queue(self, window: NodeWindow) -> None:
        context, cached = self._context, self._context.store.cached(kinds.NODE_WINDOW, window.key)
        if cached and window.queue and window.queue not in context.engine.queues.paths:
            text = f"queue {window.queue} does not exist, so nobody may use the window's nodes"
            context.event(kinds.NODE_WINDOW, window.key, cached.uid, "QueueMissing", text, True)

    def _warn_all(self, window: NodeWindow, warned: set[str]) -> Task[bool]:
        """This stops and returns False if the window changes meanwhile."""
        tasks, left = self._context.tasks, _SLICE_PODS
        for job in self._windows.jobs(window):
            self._warn(window, self._windows.hits(window, job, tasks.now), warned)
            left -= len(job.pods) + 1
            while left <= 0:
                behind = tasks.queued(Lane.EVENT) > _MOST_QUEUED
                yield tasks.sleep(1.0 if behind else _PAUSE_SECONDS)
                if self._context.ledger.all(NodeWindow).get(window.key) != window:
                    return False
                left = 0 if behind else _SLICE_PODS
        return True

    def _warn(self, window: NodeWindow, infos: list[PodInfo], warned: set[str]) -> None:
        if fresh := [info for info in infos if info.pod.uid not in warned]:
            lost = set(self._windows.losses(window, infos))
            for info in fresh:
                warned.add(info.pod.uid)
                fate = "will be evicted" if info in lost else "is left to run"
                node = self._context.ledger.node_of(info)
                text = f"Node {node} is booked by {window}. If it runs then, the pod {fate}"
                self._context.pod_event(info, "NodeWindow", text, warning=True)


class ExclusionWriter:
    """This keeps a NodeExclusion for each excluded node, and tells of changes in its Events."""

    def __init__(self, context: Context) -> None:
        self._context, self._health = context, context.engine.upkeep(NodeHealth)
        lost = "excluded nodes cannot be listed or lifted, and a new leader may forget them"
        self._records = Records(context, kinds.NODE_EXCLUSION, lost)
        self._told = Exclusions()
        self._reviews, self._retrying = 0, False

    def lead(self) -> None:
        self._told = self._health.exclusions

    def step(self) -> None:
        """An object that is yet to be reviewed may be an admin's, and must not be deleted."""
        health = self._health
        if health.reviews == self._reviews or health.due:
            return
        old, new, self._reviews = self._told, health.exclusions, health.reviews
        self._told = new
        self._records.keep({name: spec_of(each) for name, each in new.closed.items()})
        for name, each in new.closed.items():
            if name not in old.closed:
                text = f"New work avoids the node until {wire.timestamp(each.until)}"
                self._tell(name, "NodeExcluded", text, each)
        for name, each in new.over_cap.items():
            if name not in old.over_cap:
                text = "The node is used last, as badNodes.maxPercent allows no more exclusions"
                self._tell(name, "NodeExclusionCapped", text, each)
        for name in sorted(old.closed.keys() - new.closed.keys() - new.over_cap.keys()):
            self._tell(name, "NodeExclusionEnded", "New work may use the node again", None)
        objects = self._context.store.caches[kinds.NODE_EXCLUSION].cached
        if (new.closed or objects) and not self._retrying:
            self._retrying = True
            self._context.tasks.start(self._retry(), Lane.STATUS)

    def _retry(self) -> Task[None]:
        """A write that was refused is not sent again by itself."""
        yield self._context.tasks.sleep(_RETRY_SECONDS)
        self._reviews, self._retrying = -1, False

    def _tell(self, node: str, reason: str, text: str, cause: NodeExclusion | None) -> None:
        context = self._context
        text += f": {cause.message}" if cause and cause.message else ""
        context.log.info("bad node", node=node, change=reason, detail=text)
        if cached := context.store.cached(kinds.NODE, node):
            context.event(kinds.NODE, node, cached.uid, reason, text, warning=cause is not None)
