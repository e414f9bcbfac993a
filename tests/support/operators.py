"""Jobs of four pods, made step by step as the real operators were seen to make them.

Each is a generator. It creates its owners with `made`, yields the pods of one stage, and is resumed
once they are bound, with the labels of their nodes. `NODES` has room for one and a half such jobs.
"""

from functools import partial

from gangline.formats import kinds
from tests.support import workloads as w
from tests.support.build import group, node

RACK, PAIR = "example.com/rack", "example.com/pair"
NODES = [node(f"n{i}", labels={RACK: f"r{i // 4}", PAIR: f"p{i // 2}"}) for i in range(6)]
JOBSET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
PRIORITY = f"{w.JOBSET}priority"


def labelled(pod, labels):
    pod["metadata"]["labels"] |= labels
    return pod


def keep_others_out(pod, node_label, key, *more, **where):
    """This adds the terms that the operators' webhooks add for exclusive topology."""
    own = {"key": key, "operator": "In", "values": [pod["metadata"]["labels"][key]]}
    others = [{"key": key, "operator": "Exists"}, own | {"operator": "NotIn"}, *more]
    pod["spec"]["affinity"] = {
        side: {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"labelSelector": {"matchExpressions": each}, "topologyKey": node_label, **where}
            ]
        }
        for side, each in (("podAffinity", [own]), ("podAntiAffinity", others))
    }
    return pod


def in_group(pods, name, tasks=()):
    for pod, task in zip(pods, tasks or [""] * len(pods), strict=True):
        marks = {"scheduling.k8s.io/group-name": name}
        marks |= {"volcano.sh/task-spec": task} if task else {}
        pod["metadata"].setdefault("annotations", {}).update(marks)
    return pods


def jobset(name, made, *, jobs, together=False, priority=0, **options):
    owner = made(w.jobset(name, *jobs, **options))
    stages = []
    for job in jobs:
        label = job["template"].get("metadata", {}).get("annotations", {}).get(JOBSET_EXCLUSIVE)
        label = label or owner["metadata"]["annotations"].get(JOBSET_EXCLUSIVE)
        for replica in range(job["replicas"]):
            marks = {f"{w.JOBSET}job-key": f"{name}-{job['name']}-{replica}"}
            pods = w.jobset_pods(owner, job["name"], replica)
            stages.append((label, [labelled(p, marks | {PRIORITY: str(priority)}) for p in pods]))
    if together:
        stages = [(None, [pod for _, pods in stages for pod in pods])]
    for label, (first, *rest) in stages:
        if not label:
            yield [first, *rest]
            continue
        alike = {"key": PRIORITY, "operator": "In", "values": [str(priority)]}
        keep_others_out(first, label, f"{w.JOBSET}job-key", alike, namespaceSelector={})
        (domain,) = yield [first]
        for pod in rest:
            pod["spec"]["nodeSelector"] = {label: domain[label]}
        if rest:
            yield rest


def lws(name, made, *, volcano=False, ready=False, exclusive="", subgroups="", gpus=8):
    marks = {"exclusive-topology": exclusive, "subgroup-exclusive-topology": subgroups}
    marks = {w.LWS + key: value for key, value in marks.items() if value}
    policy = "LeaderReady" if ready else "LeaderCreated"
    owner = w.leader_worker_set(name, 4, w.template(gpus), annotations=marks, startupPolicy=policy)
    if subgroups:
        owner["spec"]["leaderWorkerTemplate"]["subGroupPolicy"] = {"subGroupSize": 2}
    leader, *workers = pods = w.lws_pods(made(owner))
    for i, pod in enumerate(pods):
        labelled(pod, {f"{w.LWS}group-key": name, f"{w.LWS}template-revision-hash": "84bb"})
        if subgroups:
            labelled(pod, {f"{w.LWS}subgroup-key": f"{name}-{i // 2}"})
            keep_others_out(pod, subgroups, f"{w.LWS}subgroup-key")
    if volcano:  # the operator adds up requests, and the template has only limits
        made(group(f"{name}-0-84bb", 1 if ready else 4, minResources={}))
        in_group(pods, f"{name}-0-84bb")
    if exclusive:
        (domain,) = yield [keep_others_out(leader, exclusive, f"{w.LWS}group-key")]
        for pod in workers:
            pod["spec"]["nodeSelector"] = {exclusive: domain[exclusive]}
    elif ready:
        yield [leader]
    yield workers if exclusive or ready else pods


def ray(name, made, *, volcano=False, hosts=1, submitter=False):
    spec = w.ray_spec((3 - submitter) // hosts, hosts)
    spec["headGroupSpec"]["template"] = w.template()
    cluster = w.workload(kinds.RAY_CLUSTER, f"{name}-5lrxq", **spec)
    if submitter:
        template = w.template(restartPolicy="Never")
        status = {"rayClusterName": cluster["metadata"]["name"]}
        job = made(w.workload(kinds.RAY_JOB, name, status=status, submitterPodTemplate=template))
        cluster = w.owned(cluster, job)
    pods = w.ray_pods(made(cluster))
    if volcano:
        made(group(f"ray-{name}-pg", len(pods), minResources={"nvidia.com/gpu": "32"}))
        in_group(pods, f"ray-{name}-pg", [p["metadata"]["labels"]["ray.io/group"] for p in pods])
    yield pods
    if submitter:
        batch_job = made(w.owned(w.workload(kinds.BATCH_JOB, name, template=template), job))
        later = w.plain_pods(batch_job, 1)
        yield in_group(later, f"ray-{name}-pg", ["submittergroup"]) if volcano else later


def pytorch(name, made, *, volcano=False):
    pods = w.pytorch_pods(made(w.pytorch_job(name, 3)))
    if volcano:
        made(group(name, 4, minResources={"nvidia.com/gpu": "32"}))
        in_group(pods, name, ["master", *["worker"] * 3])
    yield pods


def _jobset(*jobs, exclusive="", **options):
    annotations = {JOBSET_EXCLUSIVE: exclusive} if exclusive else {}
    return partial(jobset, jobs=jobs, annotations=annotations, **options)


def _exclusive(job):
    job["template"]["metadata"] = {"annotations": {JOBSET_EXCLUSIVE: PAIR}}
    return job


# With small pods it is the domains that run out, not the GPUs.
_small = partial(w.replicated, made_from=w.template(gpus=1))
_driver, _workers = w.replicated("driver", 1), partial(w.replicated, "workers")
_SWITCHED = {
    "LeaderWorkerSet": lws,
    "LeaderReady": partial(lws, ready=True),
    "exclusive group": partial(lws, exclusive=RACK),
    "exclusive group, LeaderReady": partial(lws, exclusive=RACK, ready=True),
    "exclusive subgroups": partial(lws, subgroups=PAIR, gpus=1),
    "exclusive subgroups, LeaderReady": partial(lws, subgroups=PAIR, gpus=1, ready=True),
    "RayCluster": ray,
    "RayCluster of several hosts": partial(ray, hosts=3),
    "RayJob": partial(ray, submitter=True),
    "PyTorchJob": pytorch,
}
JOBS = {
    "JobSet": _jobset(_driver, _workers(3), together=True),
    "dependsOn": _jobset(_driver, _workers(3, driver="Ready")),
    "InOrder": _jobset(_driver, _workers(3), startupPolicy={"startupPolicyOrder": "InOrder"}),
    "exclusive Job": _jobset(_workers(4), exclusive=RACK),
    "exclusive Jobs": _jobset(_workers(2, 2), exclusive=PAIR),
    "small exclusive Jobs": _jobset(_small("workers", 2, 2), exclusive=PAIR),
    "small exclusive Jobs, dependsOn": _jobset(
        _small("driver", 2), _small("workers", 2, driver="Ready"), exclusive=PAIR
    ),
    "only later Jobs exclusive": _jobset(
        _small("driver", 2), _exclusive(_small("workers", 1, 2, driver="Ready"))
    ),
    **_SWITCHED,
    **{f"{name}, Volcano on": partial(job, volcano=True) for name, job in _SWITCHED.items()},
}


def finish(job, pods, create, wait_bound):
    """This makes a job's other stages, given the pods of its first. It returns all its pods."""
    labels = {each["metadata"]["name"]: each["metadata"]["labels"] for each in NODES}
    everyone = []
    while True:
        everyone += pods
        nodes = wait_bound([pod["metadata"]["name"] for pod in pods])
        try:
            pods = job.send([labels[name] for name in nodes])
        except StopIteration:
            return everyone
        create(pods)
