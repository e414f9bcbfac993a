"""Removes the queue allocation gate from pods."""

from gangline.engine import PodInfo
from gangline.formats import kinds
from gangline.model import api
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, backoff


def lift(context: Context, info: PodInfo) -> Task[None]:
    """The engine decides this only once, so the task lasts as long as the gate."""
    pod, pauses, told = info.pod, backoff(0.5, 60.0), False
    # Ours is the pod's last gate, and nobody can add one.
    body = {"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": None}}
    while context.exists(info) and info.pod.gates and not info.pod.terminating:
        reply = yield api.patch(kinds.POD.path(pod.namespace, pod.name), body)
        if reply.ok:
            context.store.observe(kinds.POD, reply.body)
            return
        if not (reply.transient or reply.status == 404 or told):
            told = True
            context.pod_event(info, "FailedToLiftGate", reply.message, warning=True)
        yield context.tasks.sleep(next(pauses))
