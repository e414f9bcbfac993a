"""What the checker knows of gangs and queues. A view holds plain objects, by kind and key."""

from gangline.formats import kinds
from tests.faults import objects
from tests.faults.objects import annotations_of, dig, is_terminating, labels_of

SCHEDULER_NAMES = ("gangline", "volcano")
BROKEN = "example.com/broken"  # a label on what the simulation has made malformed
QUEUE_NAME = "scheduling.volcano.sh/queue-name"
GROUP_NAME = "scheduling.k8s.io/group-name"
BOUND_WITH = "example.com/bound-with"  # the group that a bound pod named before its owner's edit
ROOT = "root"
BOUND_IN = "bound in"  # in a view, beside the kinds: by pod UID and node, the pod's queue then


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
    annotations = annotations_of(pod)
    if name := annotations.get(BOUND_WITH, annotations.get(GROUP_NAME)):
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
    if own[0] is kinds.POD:
        return [view[kinds.POD][own[1]]] if own[1] in view[kinds.POD] else []
    return [other for other in view[kinds.POD].values() if group_id(other) == own]


def minimum_of(pod, view):
    spec = dig(group_of(pod, view), "spec")
    native = dig(spec, "schedulingPolicy", "gang", "minCount", default=1)
    return max(dig(spec, "minMember", default=native), 1)


def queue_of(pod, view):
    """A bound pod stays in its queue, and the rest of its gang joins it there."""
    if not is_ours(pod):
        return ""
    return _bound_in(pod, view) or next(_queues_of_peers(pod, view), "") or named_queue(pod, view)


def _bound_in(pod, view):
    return view[BOUND_IN].get((objects.uid_of(pod), objects.node_of(pod)))


def _queues_of_peers(pod, view):
    peers = filter(objects.holds_room, peers_of(pod, view) if view[BOUND_IN] else ())
    return filter(None, (_bound_in(peer, view) for peer in peers))


def named_queue(pod, view):
    group = group_of(pod, view)
    if group is None:
        return ""
    annotated = annotations_of(group).get(QUEUE_NAME)
    if not annotated and group_id(pod)[0] is kinds.NATIVE_GROUP:
        named = (annotations_of(peer).get(QUEUE_NAME) for peer in peers_of(pod, view))
        annotated = min(filter(None, named), default=None)
    return group["spec"].get("queue") or annotated or "default"


def lineage(name, view):
    """A queue and its ancestors, as far as they exist."""
    while queue := view[kinds.QUEUE].get(name):
        yield queue
        name = queue["spec"].get("parent")


def path_of(name, view):
    """The names from a queue up to the root."""
    names = [objects.name_of(queue) for queue in lineage(name, view)]
    return [*(names or [name]), ROOT]


def priority_of(pod, view):
    name = dig(group_of(pod, view), "spec", "priorityClassName")
    if group_id(pod)[0] is not kinds.VOLCANO_GROUP or not name:
        return max(peer["spec"]["priority"] for peer in peers_of(pod, view))
    return dig(view[kinds.PRIORITY_CLASS].get(name), "value", default=0)


def is_protected(pod, view):
    marked = (annotations_of(item) for item in (pod, group_of(pod, view)) if item)
    return not is_ours(pod) or any(m.get("volcano.sh/preemptable") == "false" for m in marked)
