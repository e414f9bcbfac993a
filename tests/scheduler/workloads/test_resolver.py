import json
import random

import pytest

from gangline.formats import kinds
from gangline.model.api import Change, Reply
from gangline.model.groups import Group
from gangline.scheduler.core import Core
from gangline.scheduler.workloads.resolver import PATIENCE_SECONDS
from tests.support import workloads as w
from tests.support.build import flatten, group, node, nodes, pod, priority_class, queue
from tests.support.fed import Fed

QUEUE = "scheduling.volcano.sh/queue-name"
MINIMUM = "scheduling.volcano.sh/group-min-member"
KUEUE = "kueue.x-k8s.io/"


class Live(Fed):
    """Bindings land at once."""

    def __init__(self, *manifests, forbidden=()):
        self.pods, self.events, self.lookups = {}, [], 0
        super().__init__(Core)
        for kind in self.core.kinds:
            listing = (
                {"forbidden": True} if kind in forbidden else {"metadata": {"resourceVersion": "0"}}
            )
            self.core.receive(kind, Change.LIST_STARTED, json.dumps(listing).encode())
            self.core.receive(kind, Change.LIST_FINISHED, b"")
        self.put(*manifests)

    def put(self, *manifests):
        manifests = list(flatten(manifests))
        self.pods |= {m["metadata"]["name"]: m for m in manifests if m["kind"] == "Pod"}
        return super().put(*manifests)

    def delete(self, *manifests):
        for manifest in flatten(manifests):
            meta = {"uid": manifest["metadata"]["name"]} | manifest["metadata"]
            kind = self._kinds[manifest["apiVersion"], manifest["kind"]]
            self.core.receive(kind, Change.DELETED, json.dumps({"metadata": meta}).encode())
            if kind is kinds.POD:
                self.pods.pop(meta["name"], None)
        return self

    def succeed(self, *manifests):
        names = [each["metadata"]["name"] for each in flatten(manifests)]
        return self.put([self.pods[name] | {"status": {"phase": "Succeeded"}} for name in names])

    def run(self, after=0.0, lookup=500):
        super().run(after)
        while call := self.core.tasks.take():
            request = call.request
            body = json.loads(request.body or "{}")
            if request.path.endswith("/events"):
                self.events.append(body)
            self.lookups += request.method == "GET"
            binding = request.path.endswith("/binding")
            status = {"GET": lookup, "POST": 201}.get(request.method, 409)
            self.core.tasks.answer(call, Reply(403 if "gangline.io" in request.path else status))
            if binding and (old := self.pods.get(body["metadata"]["name"])):
                self.put(old | {"spec": old["spec"] | {"nodeName": body["target"]["name"]}})
            super().run()
        return self

    @property
    def bound(self):
        specs = {name: each["spec"] for name, each in self.pods.items()}
        return {name: spec["nodeName"] for name, spec in specs.items() if "nodeName" in spec}

    def info(self, name):
        return self.core.pod(f"default/{name}")

    def reason(self, name):
        return self.core.engine.refusal(self.info(name)).reason.value


def names(*manifests):
    return {each["metadata"]["name"] for each in flatten(manifests)}


def pytorch(name):
    job = w.pytorch_job(name, 3)
    return job, w.pytorch_pods(job), []


def jobset(name):
    owner = w.jobset(name, w.replicated("w", 2, replicas=2))
    return owner, w.jobset_pods(owner, "w") + w.jobset_pods(owner, "w", 1), []


def staged(name, *jobs, **options):
    owner = w.jobset(name, w.replicated("first", 1), *jobs, **options)
    return owner, w.jobset_pods(owner, "first"), w.jobset_pods(owner, "rest")


def depends_on(name):
    return staged(name, w.replicated("rest", 3, first="Ready"))


def in_order(name):
    return staged(name, w.replicated("rest", 3), startupPolicy={"startupPolicyOrder": "InOrder"})


def lws(name):
    owner = w.leader_worker_set(name, 4)
    return owner, w.lws_pods(owner), []


def leader_ready(name):
    owner = w.leader_worker_set(name, 4, startupPolicy="LeaderReady")
    return owner, w.lws_pods(owner)[:1], w.lws_pods(owner)[1:]


def in_pod_group(make, minimum):
    """The operator's Volcano switch is on."""

    def with_group(name):
        owner, first, later = make(name)
        for each in first + later:
            each["metadata"].setdefault("annotations", {})["scheduling.k8s.io/group-name"] = name
        return [group(name, minimum, minResources={"nvidia.com/gpu": "32"}), owner], first, later

    return with_group


def ray(name):
    cluster = w.workload(kinds.RAY_CLUSTER, name, **w.ray_spec(2, hosts=2))
    return cluster, w.ray_pods(cluster), []


def spark(name):
    application = w.spark_application(name, 3)
    return application, w.spark_pods(application)[:1], w.spark_pods(application)[1:]


def annotated(kind, name, **spec):
    owner = w.workload(kind, name, annotations={MINIMUM: "4"}, template=w.template(), **spec)
    return owner, w.plain_pods(owner, 4)


def job(name):
    return *annotated(kinds.BATCH_JOB, name, parallelism=4), []


def ordered_stateful_set(name):
    owner, pods = annotated(kinds.STATEFUL_SET, name, replicas=4)
    return owner, pods[:1], pods[1:]


def kueue_group(name):
    marks = {"labels": {f"{KUEUE}pod-group-name": name}}
    marks["annotations"] = {f"{KUEUE}pod-group-total-count": "4"}
    return [], [pod(f"{name}-{i}", gpus=8, **marks) for i in range(4)], []


def kai_group(name):
    pods = [pod(f"{name}-{i}", gpus=8, annotations={"pod-group-name": name}) for i in range(4)]
    return w.workload(kinds.KAI_GROUP, name, minMember=4), pods, []


AT_ONCE = [pytorch, jobset, lws, ray, job, kueue_group, kai_group]
STAGED = [depends_on, in_order, leader_ready, spark, ordered_stateful_set]
STAGED += [in_pod_group(depends_on, 4), in_pod_group(leader_ready, 4)]


@pytest.mark.parametrize("make", AT_ONCE + STAGED)
def test_of_two_jobs_with_room_for_one_and_a_half_one_is_whole_and_the_other_holds_nothing(make):
    (a, a_first, a_later), (b, b_first, b_later) = make("a"), make("b")
    live = Live(nodes(6), a, b)
    for pair in zip(a_first, b_first, strict=True):
        live.put(pair[0]).run().put(pair[1]).run()
    assert set(live.bound) == names(a_first)
    live.put([pod(f"x{i}", gpus=8) for i in range(6)]).run(600 * (make is not spark))
    for each in a_later:
        assert names(each) <= set(live.put(each).run().bound)
    assert not names(b_first) & set(live.bound)
    assert live.info(min(names(a_first))).job.name in ("default/a", "default/a-0")

    live.delete(a, [live.pods[n] for n in set(live.pods) - names(b_first)]).run(1)
    assert set(live.put(b_later).run().bound) == names(b_first, b_later)


@pytest.mark.parametrize("make", [pytorch, jobset, lws, ray, job])
def test_pods_wait_for_an_owner_that_comes_late(make):
    owner, pods, _ = make("a")
    live = Live(nodes(3), pods).run().run(5)
    assert (live.bound, live.reason(min(names(pods)))) == ({}, "GroupMissing")
    assert not live.put(owner).run().run(PATIENCE_SECONDS).bound
    assert set(live.put(node("more")).run(1).bound) == names(pods)


@pytest.mark.parametrize(
    ("forbidden", "seconds", "lookup"),
    [([kinds.PYTORCH_JOB], 0, 500), ([], 2, 404), ([], PATIENCE_SECONDS, 500)],
    ids=["its kind cannot be read", "the server says that it is gone", "nothing is heard"],
)
def test_pods_go_alone_without_their_owner(forbidden, seconds, lookup):
    live = Live(nodes(3), pytorch("a")[1], forbidden=forbidden).run()
    assert len(live.run(seconds, lookup).bound) == 3


def test_only_the_owners_of_waiting_pods_are_asked_for_and_only_once():
    finished = w.owned(pod("step", on="n0"), w.workload(kinds.WORKFLOW, "done"))
    assert Live(nodes(1), finished, pytorch("a")[1]).run().run(2).run(2).lookups == 1


def test_a_pod_no_longer_says_that_it_waits_for_what_has_come():
    owner, gated = w.pytorch_job("a", 0), pod("gated", schedulingGates=[{"name": "x"}])
    live = Live(nodes(1), w.pytorch_pods(owner), gated).run()
    live.put(w.pytorch_job("a", 0, annotations={QUEUE: "q"}), pod("gated", queue="q")).run()
    assert {live.reason("a-master-0"), live.reason("gated")} == {"QueueMissing"}


def test_the_waiting_pods_of_a_deleted_owner_do_not_start_and_a_namesake_does_not_adopt_them():
    owner, pods, _ = pytorch("a")
    live = Live(nodes(3), owner, pods).run().delete(owner).run().run(5, lookup=404)
    live.put(owner | {"metadata": owner["metadata"] | {"uid": "new"}}, node("more")).run(1)
    assert not live.bound


def test_a_pod_group_that_is_larger_than_its_workload_keeps_its_minimum():
    live = Live(nodes(9), in_pod_group(depends_on, 5)("a")).run()
    assert (live.bound, live.reason("a-first-0-0")) == ({}, "GangIncomplete")


def test_a_pod_costs_the_same_in_any_size_of_gang(monkeypatch):
    def groups_made(size):
        owner, calls = w.jobset("a", w.replicated("w", size, made_from=w.template(gpus=0))), []
        live = Live(nodes(2), owner)
        put = live.core.engine.put
        monkeypatch.setattr(live.core.engine, "put", lambda *both: calls.append(put(*both)))
        for each in w.jobset_pods(owner, "w"):
            live.put(each).run()
        assert len(live.run(5).bound) == size
        return len(calls)

    assert groups_made(100) == groups_made(5)


def test_ranks_follow_roles_and_indexes():
    owners = [pytorch("p"), jobset("j"), lws("l")]
    live = Live(nodes(12), owners).run()
    for _, pods, _ in owners:
        assert [live.info(each["metadata"]["name"]).pod.rank for each in pods] == [0, 1, 2, 3]


def test_two_kinds_with_one_name_are_two_gangs():
    live = Live(nodes(6), pytorch("a"), jobset("a")).run()
    assert set(live.bound) in (names(pytorch("a")[1]), names(jobset("a")[1]))


def test_an_explicit_group_wins():
    owner = w.pytorch_job("a", 3)
    assert (
        len(Live(nodes(2), owner, group("g", 1), w.pytorch_pods(owner, group="g")).run().bound) == 2
    )


@pytest.mark.parametrize("kind", [kinds.BATCH_JOB, kinds.DEPLOYMENT, kinds.STATEFUL_SET])
def test_a_plain_workload_is_no_gang_and_its_pods_take_its_queue(kind):
    owner = w.workload(kind, "a", annotations={QUEUE: "q"}, replicas=3, template=w.template())
    live = Live(nodes(2), queue("q"), owner, w.plain_pods(owner, 3)).run()
    assert [live.info(name).job.queue for name in live.bound] == ["q", "q"]
    assert not live.core.ledger.all(Group)


@pytest.mark.parametrize("master_exists", [True, False])
def test_a_gang_does_not_wait_for_another_schedulers_pods(master_exists):
    owner = w.pytorch_job("a", 2, master=w.template(scheduler="default-scheduler"))
    master, *workers = w.pytorch_pods(owner)
    live = Live(nodes(2), owner, [master] * master_exists, workers[0]).run()
    assert not live.bound
    assert set(live.put(workers[1]).run().bound) == names(workers)


def test_pods_whose_scheduler_a_webhook_set_are_a_gang():
    owner = w.pytorch_job("a", 2, master=w.template(scheduler=""), worker=w.template(scheduler=""))
    master, *workers = w.pytorch_pods(owner, schedulerName="gangline")
    live = Live(nodes(3), owner, master).run()
    assert not live.bound
    assert len(live.put(workers).run().bound) == 3


@pytest.mark.parametrize(
    ("spec", "bound"),
    [
        ({"elasticPolicy": {"minReplicas": 1, "maxReplicas": 3}}, 2),
        ({"elasticPolicy": {"minReplicas": 2}}, 0),
        ({"runPolicy": {"schedulingPolicy": {"minAvailable": 2}}}, 2),
    ],
)
def test_a_kubeflow_job_may_start_with_fewer_pods(spec, bound):
    owner = w.pytorch_job("a", 3, **spec)
    live = Live(nodes(2), owner, w.pytorch_pods(owner)).run()
    assert len(live.bound) == bound


@pytest.mark.parametrize(("autoscaled", "bound"), [(True, 3), (False, 0)])
def test_ray_needs_its_minimum_only_when_autoscaled_and_whole_replicas(autoscaled, bound):
    spec = w.ray_spec(2, hosts=2, minReplicas=1)
    cluster = w.workload(kinds.RAY_CLUSTER, "a", enableInTreeAutoscaling=autoscaled, **spec)
    assert len(Live(nodes(3), cluster, w.ray_pods(cluster)).run().bound) == bound


def after_completion(name):
    return staged(name, w.replicated("rest", 3, first="Complete"))


@pytest.mark.parametrize("make", [after_completion, in_pod_group(after_completion, 4)])
def test_stages_that_never_overlap_are_separate_gangs(make):
    owner, first, rest = make("a")
    live = Live(nodes(2), owner, first).run()
    assert set(live.succeed(first).put(rest).run().bound) == names(first)
    assert len(live.put(node("more")).run().bound) == 4


def test_pods_of_a_restart_do_not_count_with_the_old_ones():
    owner = w.jobset("a", w.replicated("w", 2))
    live = Live(nodes(3), owner, w.jobset_pods(owner, "w")).run()
    assert len(live.put(w.jobset_pods(owner, "w", attempt=1)).run().bound) == 2


@pytest.mark.parametrize("restarted", [False, True])
def test_members_that_finished_and_were_deleted_still_count(restarted):
    owner = w.jobset("a", w.replicated("w", 3))
    done, lost, running = w.jobset_pods(owner, "w")
    live = Live(nodes(3), owner, done, lost, running).run().succeed(done).delete(done, lost).run()
    if restarted:
        counted = w.jobset_job(owner, "w", status={"succeeded": 1})
        live = Live(nodes(3), owner, counted, list(live.pods.values())).run()
    lost["metadata"]["uid"] = "again"
    assert set(live.put(lost).run().bound) == names(lost, running)


def test_a_rolling_update_of_a_gang_goes_on():
    owner, old = annotated(kinds.DEPLOYMENT, "a", replicas=4)
    live = Live(nodes(5), owner, old).run().delete(old[0])
    assert len(live.put(w.plain_pods(owner, 2, "b")).run().bound) == 5


def test_a_waiting_gang_follows_an_edit_of_its_template():
    owner, pods, _ = pytorch("a")
    live = Live(nodes(3), queue("q"), owner, pods).run()
    live.put(w.pytorch_job("a", 2, worker=w.template(annotations={QUEUE: "q"}))).delete(pods[-1])
    assert [live.info(name).job.queue for name in live.run().bound] == ["q"] * 3


def test_a_suspended_workload_holds_nothing():
    owner, first, _ = depends_on("a")
    live = Live(nodes(4), owner, first).run()
    live.put(owner | {"spec": owner["spec"] | {"suspend": True}}).delete(first).run()
    assert not live.core.ledger.pods
    assert not live.core.ledger.jobs


def test_later_stages_still_start_after_the_hold_has_ended():
    last = w.replicated("last", 1, rest="Ready")
    owner, first, rest = staged("a", w.replicated("rest", 2, first="Ready"), last)
    live = Live(nodes(4), owner, first).run().run(4000)
    assert not live.core.engine.holds
    assert set(live.put(rest).run().bound) == names(first, rest)


def test_a_spark_executor_is_replaced_alone():
    application, driver, executors = spark("a")
    live = Live(nodes(4), application, driver).run().put(executors).run().delete(executors).run()
    executors[0]["metadata"]["uid"] = "again"
    assert len(live.put(executors[0]).run().bound) == 2


def test_a_ray_job_starts_only_with_room_for_its_submitter_and_keeps_it():
    status = {"rayClusterName": "a-x7k2p"}
    top = w.workload(kinds.RAY_JOB, "a", status=status, submitterPodTemplate=w.template())
    cluster, pods, _ = ray("a-x7k2p")
    live = Live(nodes(4), top, w.owned(cluster, top), pods).run()
    assert not live.bound
    live.put(node("more")).run(1).put(pod("x", gpus=8)).run()
    submitter = w.owned(w.workload(kinds.BATCH_JOB, "a", template=w.template()), top)
    live.put(submitter, w.plain_pods(submitter, 1)).run()
    assert set(live.bound) == names(pods) | {"a-0"}


def test_a_gang_does_not_wait_for_members_that_the_podgroup_controller_grouped():
    owner, pods = annotated(kinds.DEPLOYMENT, "a", replicas=4)
    old = w.plain_pods(owner, 3, group="podgroup-rs", on="n0")
    assert len(Live(nodes(2), owner, group("podgroup-rs", 4), old, pods[3]).run().bound) == 4


def racks(*sizes):
    return [nodes(size, f"r{i}-", labels={"rack": f"r{i}"}) for i, size in enumerate(sizes)]


def rack_of(live, pods):
    return {live.bound[name].partition("-")[0] for name in names(pods)}


def test_an_exclusive_leader_goes_where_its_workers_fit_and_keeps_their_room():
    owner = w.leader_worker_set("a", 3, annotations={f"{w.LWS}exclusive-topology": "rack"})
    live = Live(racks(2, 3, 1), owner, w.lws_pods(owner)[0]).run()
    live.put([pod(f"x{i}", gpus=8) for i in range(6)]).run()
    live.put(w.lws_pods(owner, nodeSelector={"rack": "r1"})[1:]).run()
    assert rack_of(live, w.lws_pods(owner)) == {"r1"}


def test_each_exclusive_job_keeps_room_in_its_own_domain():
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
    owner = w.jobset("a", w.replicated("w", 3, replicas=2), annotations=exclusive)
    leaders = [w.jobset_pods(owner, "w", i)[0] for i in range(2)]
    live = Live(racks(2, 3, 2, 4), owner, leaders).run()
    live.put([pod(f"x{i}", gpus=8) for i in range(11)]).run()
    for i, leader in enumerate(leaders):
        (rack,) = rack_of(live, [leader])
        followers = w.jobset_pods(owner, "w", i, nodeSelector={"rack": rack})[1:]
        assert rack_of(live.put(followers).run(), followers) == {rack}


@pytest.mark.parametrize(
    ("on_owner", "on_workers", "sizes", "starts"),
    [
        ({"kai.scheduler/topology-required-placement": "rack"}, {}, (4, 4), False),
        ({"kai.scheduler/topology-preferred-placement": "rack"}, {}, (4, 4), True),
        ({}, {f"{KUEUE}podset-required-topology": "rack"}, (3, 3), False),
        ({}, {f"{KUEUE}podset-required-topology": "rack"}, (1, 4), True),
        *(
            (
                {},
                {
                    f"{KUEUE}podset-slice-required-topology": "rack",
                    f"{KUEUE}podset-slice-size": "2",
                },
                *case,
            )
            for case in (((3, 1, 1), False), ((2, 2, 1), True))
        ),
    ],
)
def test_topology_annotations_name_any_node_label(on_owner, on_workers, sizes, starts):
    owner = w.pytorch_job("a", 4, worker=w.template(annotations=on_workers), annotations=on_owner)
    assert len(Live(racks(*sizes), owner, w.pytorch_pods(owner)).run().bound) == 5 * starts


@pytest.mark.parametrize(
    ("label", "value", "home"),
    [
        (f"{KUEUE}queue-name", "q", ("q", 0)),
        (f"{KUEUE}queue-name", "unknown", ("default", 0)),
        (f"{KUEUE}queue-name", "private", ("default", 0)),
        ("kai.scheduler/queue", "q", ("q", 0)),
        ("volcano.sh/queue-name", "q", ("q", 0)),
        ("priorityClassName", "high", ("default", 9)),
        ("priorityClassName", "unknown", ("default", 0)),
        ("ray.io/priority-class-name", "high", ("default", 9)),
    ],
)
def test_the_top_owner_gives_its_name_queue_and_priority(label, value, home):
    top = w.workload(kinds.RAY_JOB, "top", {label: value})
    cluster, pods, _ = ray("top-x7k2p")
    private = queue("private", annotations={"gangline.io/namespaces": "other"})
    live = Live(nodes(5), w.owned(cluster, top), pods, top, pod("lone", labels={label: value}))
    live.put(queue("q"), private, priority_class("high", 9)).run()
    jobs = [live.info(name).job for name in ("top-x7k2p-head", "lone")]
    assert [(job.name, job.queue, job.priority) for job in jobs] == [
        ("default/top", *home),
        ("default/lone", *home),
    ]
    assert len(live.bound) == 6


@pytest.mark.parametrize(("kind", "bound"), [(kinds.BATCH_JOB, 0), (kinds.DEPLOYMENT, 2)])
def test_a_plain_workload_with_a_topology_stays_in_one_domain(kind, bound):
    marks = {"kai.scheduler/topology-required-placement": "rack"}
    owner = w.workload(kind, "a", None, marks, replicas=3, parallelism=3, template=w.template())
    assert len(Live(racks(2, 2), owner, w.plain_pods(owner, 3)).run().bound) == bound


def test_an_event_on_the_owner_says_why_it_waits():
    live = Live(nodes(3), pytorch("a")).run().run(3).run(3)
    (event,) = [each for each in live.events if each["involvedObject"]["kind"] == "PyTorchJob"]
    assert (event["involvedObject"]["name"], event["reason"]) == ("a", "Unschedulable")


def test_the_pods_of_a_malformed_owner_wait_and_name_the_field():
    owner, pods, _ = pytorch("a")
    owner["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = -1
    live = Live(nodes(4), owner, pods).run()
    message = live.core.engine.refusal(live.info("a-master-0")).message
    assert message.startswith("PyTorchJob default/a: spec.pytorchReplicaSpecs")


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_left_whatever_the_order_of_arrivals_and_deletions(seed):
    rng = random.Random(seed)
    made = list(flatten(make(f"w{i}") for i, make in enumerate(rng.sample(AT_ONCE + STAGED, 3))))
    live, there = Live(nodes(8)), {}
    for serial in range(60):
        i = rng.randrange(len(made))
        if i in there:
            live.delete(there.pop(i))
        else:
            there[i] = made[i] | {"metadata": {"uid": str(serial)} | made[i]["metadata"]}
            live.put(there[i])
        live.run(rng.choice((0, 0, 20)))
    resolver, ledger = live.delete(there.values()).run(200).core.store.resolver, live.core.ledger
    assert (ledger.pods, ledger.jobs) == ({}, {})
    kept = {name for name, part in vars(resolver).items() if isinstance(part, dict) and part}
    assert not kept


@pytest.mark.parametrize(("label", "warnings"), [("cloud/blok", 1), ("kubernetes.io/hostname", 0)])
def test_a_job_that_prefers_a_label_which_no_node_has_starts_with_a_warning(label, warnings):
    prefers = w.template(annotations={f"{KUEUE}podset-preferred-topology": label})
    job = w.jobset("a", w.replicated("node", 2, made_from=prefers))
    live = Live(nodes(2), job, w.jobset_pods(job, "node")).run(1).run(5)
    said = [event for event in live.events if event["reason"] == "UnknownTier"]
    assert (len(live.bound), len(said)) == (2, warnings)
    assert all(label in json.dumps(event) for event in said)


@pytest.mark.parametrize("claims", [0, 1])
def test_a_workload_is_told_that_no_devices_are_held_for_its_later_pods(claims):
    later = w.template(resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}] * claims)
    job = w.jobset("a", w.replicated("x", 1), w.replicated("y", 1, made_from=later, x="Ready"))
    live = Live(nodes(2), job, w.jobset_pods(job, "x")).run(1).run(5)
    assert [event["reason"] for event in live.events].count("DevicesNotHeld") == claims
