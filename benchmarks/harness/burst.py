"""How fast a contender binds a backlog.

While it works, we only ask the API server twice a second whether a pod is left, and note when
etcd reaches each revision. Afterwards an object's revision tells when it was written.
"""

import bisect
import threading
import time

from benchmarks.harness.stage import BadRunError, cpu_seconds, etcd_revision, key, peak_mebibytes

RATE = "pods/s"
CPU = "CPU s"
MEMORY = "peak MiB"
BOUND = "bound"
START = "to first bind s"
EVENTS = "Events"
DRAIN = "Events drain s"
DRAINED_RATE = "pods/s with Events"
END = "to last bind s"
EVICTED = "evicted"
WRITES = "writes until then"
SERVERS = "servers' CPU s"

_POLL_SECONDS = 0.05
_LOOK_SECONDS = 0.5
_QUIET_SECONDS = 2
_PATIENCE_SECONDS = 900


class Timeline:
    """When etcd was first seen at each revision."""

    def __init__(self, etcd):
        self._etcd = etcd
        self._samples = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self):
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self._sample()

    def time_of(self, revision):
        return self._samples[bisect.bisect_left(self._samples, (revision,))][1]

    def writes(self, seconds=None):
        """How many there were in the last seconds, or in all."""
        since = time.monotonic() - seconds if seconds else 0
        index = bisect.bisect_left(self._samples, since, key=lambda sample: sample[1])
        return self._samples[-1][0] - self._samples[max(index - 1, 0)][0]

    def _follow(self):
        while not self._done.wait(_POLL_SECONDS):
            self._sample()

    def _sample(self):
        self._samples.append((etcd_revision(self._etcd), time.monotonic()))


def burst(stage, contender, cap=None, drain=False, first_write=lambda first_bind: first_bind):
    """CPU and memory cover the process from its start to its last bind, or with `drain` until
    its Events have drained. `first_write` gives the revision at which the rate's clock starts.
    """
    loaded, servers = stage.revision(), stage.servers_cpu_seconds()
    with Timeline(stage.plane.etcd) as timeline:
        process = contender.start(stage)
        complete = wait_for_binds(stage, contender, process, cap)
        while drain and complete and contender.idles and timeline.writes(_QUIET_SECONDS) > 1:
            time.sleep(_LOOK_SECONDS)
        cost = {CPU: cpu_seconds(process), MEMORY: peak_mebibytes(process)}
        cost[SERVERS] = stage.servers_cpu_seconds() - servers
        process.kill()
        bound, events = stage.bound_pods(), stage.written("events", loaded)
    stage.check_room(bound)
    revisions = sorted(_revision(pod) for pod in bound if key(pod) in stage.waiting)
    if len(revisions) < (len(stage.waiting) if complete else 2):
        raise process.failure(f"bound {len(revisions)} of {len(stage.waiting)} pods")
    check_first_bind(stage, revisions[0])
    first, last = timeline.time_of(first_write(revisions[0])), timeline.time_of(revisions[-1])
    if first == last:
        raise BadRunError("the burst was too short to time; raise --scale")
    figures = {RATE: len(revisions) / (last - first), BOUND: len(revisions)}
    figures[START] = first - process.began
    if complete:
        figures |= {END: last - process.began, WRITES: revisions[-1] - loaded}
    if drain and events and contender.idles:
        draining = max(timeline.time_of(max(events)) - last, 0)
        figures[DRAINED_RATE] = len(revisions) / (last + draining - first)
        figures |= {EVENTS: len(events), DRAIN: draining}
    if running := sum(m["kind"] == "Pod" for m in stage.manifests) - len(stage.waiting):
        figures[EVICTED] = running + len(revisions) - len(bound)
    return figures | cost


def wait_for_binds(stage, contender, process, cap):
    """Returns False if the contender's time ran out first."""
    ready = time.monotonic()
    while stage.has_unbound_pods():
        process.check()
        elapsed = time.monotonic() - ready
        if cap and contender.even and elapsed > cap:
            return False
        if elapsed > _PATIENCE_SECONDS:
            raise process.failure(f"left pods unbound for {_PATIENCE_SECONDS} s")
        time.sleep(_LOOK_SECONDS)
    return True


def check_first_bind(stage, revision):
    """A pod written again after its Binding would make the burst look shorter than it was."""
    earlier = stage.bound_pods(f"resourceVersionMatch=Exact&resourceVersion={revision - 1}")
    if stage.waiting.intersection(map(key, earlier)):
        raise BadRunError("the first pods changed after they were bound, which hides when that was")


def _revision(stored):
    return int(stored["metadata"]["resourceVersion"])
