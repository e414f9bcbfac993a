"""What the checker knows of gangs and queues. A view holds plain objects, by kind and key."""

from gangline.formats import kinds
from tests.faults import objects
from tests.faults.objects import annotations_of, dig, is_terminating, labels_of

SCHEDULER_NAMES = ("gangline", "volcano")
BROKEN = "example.com/broken"  # a label on what the simulation has made malformed


def is_ours(pod):
    return pod["spec"].get("schedulerName") in SCHEDULER_NAMES


def is_waiting(pod):
    gone = is_terminating(pod) or objects.is_finished(pod)
    return is_ours(pod) and not (objects.node_of(pod) or gone)


def is_member(pod):
    """Whether it counts towards its gang's minimum."""
    phase = objects.phase_of(pod)
    return bool(objects.node_of(pod)) and phase != "Failed" and not is_terminating(pod)


def group_id(pod):
    """The kind and key of its group, or of the pod itself if it has none."""
    namespace = pod["metadata"]["namespace"]
    if name := annotations_of(pod).get("scheduling.k8s.io/group-name"):
        return kinds.VOLCANO_GROUP, f"{namespace}/{name}"
    if name := labels_of(pod).get("scheduling.x-k8s.io/pod-group"):
        return kinds.COSCHEDULING_GROUP, f"{namespace}/{name}"
    if name := dig(pod, "spec", "schedulingGroup", "podGroupName"):
        return kinds.NATIVE_GROUP, f"{namespace}/{name}"
    return kinds.POD, objects.key_of(pod)


def group_of(pod, view):
    kind, key = group_id(pod)
    return pod if kind is kinds.POD else view[kind].get(key)


def peers_of(pod, view):
    own = group_id(pod)
    return [other for other in view[kinds.POD].values() if group_id(other) == own]


def minimum_of(pod, view):
    spec = dig(group_of(pod, view), "spec")
    native = dig(spec, "schedulingPolicy", "gang", "minCount", default=1)
    return max(dig(spec, "minMember", default=native), 1)


def queue_of(pod, view):
    group = group_of(pod, view)
    if group is None or not is_ours(pod):
        return ""
    annotated = annotations_of(group).get("scheduling.volcano.sh/queue-name")
    return group["spec"].get("queue") or annotated or "default"


def lineage(name, view):
    """A queue and its ancestors, as far as they exist."""
    while queue := view[kinds.QUEUE].get(name):
        yield queue
        name = queue["spec"].get("parent")


def priority_of(pod, view):
    group = group_of(pod, view)
    if group_id(pod)[0] is not kinds.VOLCANO_GROUP:
        return max(peer["spec"]["priority"] for peer in peers_of(pod, view))
    named = view[kinds.PRIORITY_CLASS].get(dig(group, "spec", "priorityClassName"))
    return named["value"] if named else 0
