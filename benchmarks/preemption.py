"""A full cluster, and one-pod groups that each need one victim."""

from benchmarks.harness.burst import BOUND, EVICTED, burst
from benchmarks.harness.contenders import SCHEDULER_NAME, binding, client
from benchmarks.harness.realistic import SINCE
from benchmarks.harness.stage import BadRunError, is_waiting
from gangline.formats import volcano
from gangline.formats.kinds import POD
from gangline.sandbox.cluster import node
from tests.support import build

# With no grace period a victim goes at once, although no kubelet runs.
_WORKER = {"gpus": 1, "cpu": 4, "schedulerName": SCHEDULER_NAME, "terminationGracePeriodSeconds": 0}
_SCHEDULED = {"type": "Scheduled", "status": "True", "lastTransitionTime": SINCE}
_SCHEDULED |= {"reason": volcano.READY, "message": volcano.READY}


def running_job(name, on, queue, **options):
    """This is a group of one pod, with the status that its scheduler would have left."""
    group, pod = build.gang(name, 1, on=[on], spec={"queue": queue}, **options)
    return [group | {"status": {"phase": "Running", "running": 1, "conditions": [_SCHEDULED]}}, pod]


def full_cluster(nodes, action):
    """To `reclaim`, the newcomers are in a second queue. To `preempt`, they have a priority."""
    urgent = {"priorityClassName": "urgent"} if action == "preempt" else {}
    spec = urgent | {"queue": "first" if urgent else "second"}
    manifests = [
        build.priority_class("urgent", 10),
        [build.queue(name, weight=1, reclaimable=True) for name in ("first", "second")],
        map(node, range(nodes)),
        (running_job(f"low-{i}", f"node-{i // 8}", "first", **_WORKER) for i in range(8 * nodes)),
        (build.gang(f"new-{i}", 1, spec=spec, **urgent, **_WORKER) for i in range(3 * nodes)),
    ]
    return list(build.flatten(manifests))


def evicting_burst(stage, contender, cap):
    """A peer's needless evictions are only shown. Ours spoil the run."""
    figures = burst(stage, contender, cap)
    if contender.name == "gangline" and figures[EVICTED] > figures[BOUND]:
        raise BadRunError(f"{figures[EVICTED]} pods were evicted to start {figures[BOUND]}")
    return figures


def _evictions_and_bindings(stage):
    pods = [manifest for manifest in stage.manifests if manifest["kind"] == "Pod"]
    victims = (pod for pod in pods if not is_waiting(pod))
    return [
        [_eviction(victim), binding("default", pod["metadata"]["name"], victim["spec"]["nodeName"])]
        for pod, victim in zip(filter(is_waiting, pods), victims, strict=False)
    ]


def _eviction(pod):
    name = pod["metadata"]["name"]
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    return POD.path("default", name, "eviction"), body


WRITES_ONLY = client("writes-only", "posts_only", _evictions_and_bindings)
