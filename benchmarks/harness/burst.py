"""How fast a contender binds a backlog.

While it works, nothing else talks to the API server. We only note when etcd reaches each
revision; afterwards a pod's or an Event's resourceVersion tells when it was written.
"""

import bisect
import threading
import time

from benchmarks.harness.stage import BadRunError, cpu_seconds, etcd_revision, key, peak_mebibytes
from gangline.formats.kinds import EVENT

RATE = "pods/s"
CPU = "CPU s"
MEMORY = "peak MiB"
BOUND = "bound"
START = "to first bind s"
EVENTS = "Events"
DRAIN = "Events drain s"

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 3
_STALL_SECONDS = 60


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


def burst(stage, contender, first_write=lambda first_bind: first_bind):
    """CPU and memory cover the process from its start until its Events have drained.

    `first_write` gives the revision at which the clock starts.
    """
    with Timeline(stage.plane.etcd) as timeline:
        began = time.monotonic()
        process = contender.start(stage.plane, stage.manifests)
        complete = _wait_for_end(stage, contender, process, timeline)
        cost = {CPU: cpu_seconds(process), MEMORY: peak_mebibytes(process)}
        process.kill()
        bound = stage.bound_pods()
        events = [_revision(event) for event in stage.list(EVENT) if _is_about_a_pod(event)]
    stage.check_room(bound)
    revisions = sorted(_revision(pod) for pod in bound if key(pod) in stage.waiting)
    if len(revisions) < (len(stage.waiting) if complete else 2):
        raise process.failure(f"bound {len(revisions)} of {len(stage.waiting)} pods")
    check_first_bind(stage, revisions[0])
    first, last = timeline.time_of(first_write(revisions[0])), timeline.time_of(revisions[-1])
    if first == last:
        raise BadRunError("the burst was too short to time; raise --scale")
    drain = {DRAIN: max(timeline.time_of(max(events)) - last, 0)} if events and complete else {}
    speed = {RATE: len(revisions) / (last - first), BOUND: len(revisions), START: first - began}
    return speed | cost | {EVENTS: len(events)} | drain


def _wait_for_end(stage, contender, process, timeline):
    """Returns False if the contender's time ran out first."""
    ready = time.monotonic()
    while True:
        time.sleep(0.5)
        process.check()
        elapsed = time.monotonic() - ready
        if contender.stop_after_seconds and elapsed > contender.stop_after_seconds:
            return False
        if elapsed > _STALL_SECONDS and _is_quiet(timeline, _STALL_SECONDS):
            return True
        # Pods are listed only when the burst looks over, so as not to disturb it.
        looks_over = timeline.writes() >= len(stage.waiting) and _is_quiet(timeline, _QUIET_SECONDS)
        if looks_over and stage.waiting <= set(map(key, stage.bound_pods())):
            return True


def _is_quiet(timeline, seconds):
    # The API server renews a Lease of its own every ten seconds.
    return timeline.writes(seconds) <= 1 + seconds // 5


def check_first_bind(stage, revision):
    """A pod written again after its Binding would make the burst look shorter than it was."""
    earlier = stage.bound_pods(f"resourceVersionMatch=Exact&resourceVersion={revision - 1}")
    if stage.waiting.intersection(map(key, earlier)):
        raise BadRunError("the first pods changed after they were bound, which hides when that was")


def _revision(stored):
    return int(stored["metadata"]["resourceVersion"])


def _is_about_a_pod(event):
    return event["involvedObject"].get("kind") == "Pod"
