"""From submitting jobs to their last bind, against a client that only creates and binds."""

import time

import uvloop

from benchmarks.harness.burst import BOUND, WRITES, Timeline, check_first_bind
from benchmarks.harness.contenders import SCHEDULER_NAME, Contender, binding, first_fit
from benchmarks.harness.stage import BadRunError, key
from gangline.controllers.catalog import CONTROLLERS
from gangline.formats.documents import Document
from gangline.formats.kinds import POD, VOLCANO_GROUP, VOLCANO_JOB
from gangline.manifests import controller_rbac
from gangline.model import api
from gangline.offline.loading.admission import Admission
from gangline.offline.loading.jobs import expand_jobs
from gangline.sandbox import bulk
from tests.support.jobs import task, template, vcjob

SECONDS = "to all bound s"
RIGHTS = controller_rbac([CONTROLLERS["job"]])
# It has no process: its requests are worked out beforehand, and sent in place of the jobs alone.
BARE = Contender("create-and-bind", lambda stage: None)

_PODS_PER_JOB = 50
_NODES_PER_JOB = 10
_QUIET_SECONDS, _STALL_SECONDS = 3, 60


def submission(stage, contender, cap):
    nodes = [manifest for manifest in stage.manifests if manifest["kind"] == "Node"]
    work = task(replicas=_PODS_PER_JOB, template=template(gpus=1, cpu=4, memory="32Gi"))
    jobs = [
        vcjob(work, name=f"job-{i}", schedulerName=SCHEDULER_NAME)
        for i in range(len(nodes) // _NODES_PER_JOB)
    ]
    groups, pods = _children(jobs)
    stage.waiting = set(map(key, pods))
    rounds = [creations(VOLCANO_JOB, jobs)]
    if contender is BARE:
        rounds[0] += creations(VOLCANO_GROUP, groups) + creations(POD, pods)
        rounds.append([api.post(*binding(*placement)) for placement in first_fit(nodes + pods)])

    process = contender.start(stage)
    try:
        stage.settle(*filter(None, [process]))
        before = stage.revision()
        with Timeline(stage.plane.etcd) as timeline:
            began = time.monotonic()
            for requests in rounds:
                uvloop.run(bulk.send_all(stage.plane.kubeconfig, requests))
            bound = wait_until_bound(stage, timeline)
    finally:
        if process:
            process.kill()
    stage.check_room(bound)
    revisions = [int(pod["metadata"]["resourceVersion"]) for pod in bound]
    check_first_bind(stage, min(revisions))
    seconds = timeline.time_of(max(revisions)) - began
    return {SECONDS: seconds, BOUND: len(bound), WRITES: max(revisions) - before}


def _children(jobs):
    """The groups and pods that the controller makes of these jobs."""
    admission = Admission([Document("benchmark", "", job) for job in jobs], 0)
    expand_jobs(admission, 0)
    made = {VOLCANO_GROUP: [], POD: []}
    for (kind, _, _), document in admission.objects.items():
        if kind in made:
            meta = document.body["metadata"] | dict.fromkeys(("uid", "resourceVersion"))
            made[kind].append(document.body | {"metadata": meta})
    return made.values()


def creations(kind, manifests):
    return [api.post(kind.path("default"), manifest) for manifest in manifests]


def wait_until_bound(stage, timeline):
    """Pods are listed only when the writes have stopped, so as not to disturb them."""
    deadline = time.monotonic() + _STALL_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        if timeline.writes(_QUIET_SECONDS) > 1:
            deadline = time.monotonic() + _STALL_SECONDS
        elif stage.waiting <= set(map(key, bound := stage.bound_pods())):
            return bound
    raise BadRunError(f"only {len(stage.bound_pods())} of {len(stage.waiting)} pods were bound")
