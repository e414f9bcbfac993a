"""What the webhook refuses and edits."""

import pytest

from gangline.controllers.admission import Admission, Change
from gangline.controllers.cache import Settings
from gangline.formats import keys, kinds
from gangline.formats.hami.vendors import DEFAULT_VENDORS
from gangline.model.errors import InvalidError
from gangline.server.keys import make_keys
from tests.engine.placement.test_pools import team
from tests.support.build import group, hypernode, pod, queue
from tests.support.cards import CORES, MEMORY, node
from tests.support.jobs import cron_job, job_flow, job_templates, mpijob, task, template, vcjob
from tests.support.scene import plan

ADMISSION = Admission(Settings(make_keys), DEFAULT_VENDORS)
BAD_SHARE = template(gpus=1, resources={CORES: "500"})
ELSEWHERE = template(spec={"schedulerName": "other"}, gpus=1, resources={CORES: "500"})


def verdict(new, old=None, queues=(), namespace=None):
    either = new or old
    [kind] = (k for k in ADMISSION.kinds if k.name == either["kind"])
    try:
        ADMISSION.check(Change(kind, new, old), list(queues), namespace)
    except InvalidError as error:
        return str(error)
    return ""


def expect(got, complaint):
    assert complaint in got if complaint else got == ""


def cpu(name, guarantee=None, deserved=None, capability=None, **spec):
    def amount(cpus):
        return {"cpu": cpus} if cpus else {}

    amounts = {"deserved": amount(deserved), "capability": amount(capability)}
    return queue(name, guarantee={"resource": amount(guarantee)}, **amounts, **spec)


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (vcjob(), ""),
        (vcjob(queue="shut"), "queue shut is closed"),
        (vcjob(task(template=BAD_SHARE)), "spec.tasks[0].template.spec.containers[0].resources"),
        (vcjob(task(template=BAD_SHARE), schedulerName="other"), ""),
        (mpijob(), ""),
        (mpijob(worker={"template": BAD_SHARE}), "Worker.template.spec.containers[0]"),
        (mpijob(worker={"template": ELSEWHERE}), "Worker.template.spec.containers[0]"),
        (mpijob(workers=0, policy={"managedBy": "kueue.x-k8s.io/multikueue"}), ""),
        (group("g", -1), "spec.minMember"),
        (hypernode("spine", 2, children=["to-come"]), ""),
        (hypernode("spine", 2, children=["spine"]), "cannot include itself"),
        (hypernode("rack", 1), "needs at least one member"),
        (pod("p", resources={MEMORY: "100"}), "needs nvidia.com/gpu"),
        (pod("p", resources={MEMORY: "100"}, schedulerName="other"), ""),
        (pod("p", gpus=1, resources={MEMORY: "100"}, on="n"), "spec.nodeName"),
        (pod("p", gpus=1, on="n"), ""),
    ],
)
def test_new_objects(new, complaint):
    expect(verdict(new, queues=[queue("shut") | {"status": {"state": "Closed"}}]), complaint)


@pytest.mark.parametrize(
    ("new", "old", "complaint"),
    [
        (vcjob(), None, "namespace default may not use queue child"),
        (group("g", 1), None, "may not use queue child"),
        (group("g", 1, queue="open"), None, ""),
        (group("g", 1, queue="child"), group("g", 1, queue="open"), "may not use queue child"),
        (group("g", 2, queue="child"), group("g", 1, queue="child"), ""),
    ],
)
def test_a_namespace_uses_only_the_queues_that_take_it(new, old, complaint):
    theirs = queue("theirs", annotations={"gangline.io/namespaces": "other"})
    queues = [queue("open"), theirs, queue("child", parent="theirs")]
    meta = {"name": "default", "annotations": {"scheduling.volcano.sh/queue-name": "child"}}
    expect(verdict(new, old, queues, {"metadata": meta}), complaint)


TURNED_AWAY = vcjob(queue="typo") | {"status": {"state": {"reason": "ValidationError"}}}
DEFAULTED = vcjob(task(maxRetry=3, minAvailable=2), queue="default", maxRetry=3)


def spelled(cpu, **sidecar):
    main = {"name": "a", "image": "a", "resources": {"limits": {"cpu": cpu}}}
    containers = [main, {"name": "b", "image": "b", **sidecar}]
    return vcjob(task(template={"spec": {"containers": containers}}))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            vcjob(),
            vcjob(task(replicas=5, minAvailable=1), minAvailable=3, priorityClassName="a"),
            "",
        ),
        (vcjob(), vcjob(minAvailable=3), "spec.minAvailable"),
        (vcjob(), vcjob(task(template=template(cpu=2))), "spec.tasks[0].template: cannot be"),
        (vcjob(), vcjob(task(), task("more")), "spec.tasks: cannot be"),
        (vcjob(), vcjob(plugins={"env": []}), "spec.plugins: cannot be"),
        (vcjob(), vcjob(minSuccess=1), "spec.minSuccess: cannot be"),
        pytest.param(DEFAULTED, vcjob(), "", id="a default that was stored is no change"),
        pytest.param(spelled("500m", resources={}), spelled("0.5"), "", id="nor is its spelling"),
        pytest.param(TURNED_AWAY, vcjob(), "", id="a job that was turned away can be corrected"),
        pytest.param(
            vcjob(minAvailable=9), vcjob(minAvailable=9), "", id="metadata stays editable"
        ),
    ],
)
def test_updates_of_a_job(old, new, complaint):
    expect(verdict(new, old), complaint)


def test_a_manifest_still_applies_over_its_stored_defaults():
    new = vcjob(task(template=template(spec={"hostNetwork": True})))
    patch = ADMISSION.defaults(ADMISSION.kinds[0], new)
    added = {each["path"].removeprefix("/spec/"): each["value"] for each in patch}
    del added["/metadata/annotations"]
    assert added["tasks"][0]["template"]["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert verdict(new, new | {"spec": new["spec"] | added}) == ""


TREE = [
    cpu("root", capability=1),
    cpu("lab", 4, 8, 16),
    cpu("team", 2, 6, 12, parent="lab"),
    cpu("broken", 5),
    queue("busy") | {"status": {"allocated": {"cpu": "1"}}},
    *(queue(f"d{i}", parent=f"d{i - 1}" if i > 1 else "root") for i in range(1, 6)),
]


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (cpu("q", 2, 2, 16, parent="lab"), ""),
        (cpu("q", 100, 100, parent="root"), ""),
        (cpu("q", 1), "spec.deserved[cpu]: is required"),
        (cpu("q", 3, 2), "3 CPUs is above its deserved"),
        (cpu("q", None, 3, 2), "3 CPUs is above its capability"),
        (queue("q", parent="nowhere"), "queue nowhere does not exist"),
        (queue("q", parent="q"), "closes a loop"),
        (queue("d1", parent="d3"), "closes a loop"),
        (queue("q", parent="d4"), ""),
        (queue("q", parent="d5"), "at most 5 deep"),
        (queue("d1", parent="lab"), "queue d5: spec.parent"),
        (queue("q", parent="busy"), "queue busy has pods"),
        (cpu("q", capability=13, parent="team"), "above team's 12 CPUs"),
        (cpu("lab", 4, 8, 10), "queue team: spec.capability[cpu]"),
        (cpu("q", None, 3, parent="lab"), "queue lab: spec.deserved[cpu]"),
        (cpu("lab", 1, 8, 16), "spec.guarantee[cpu]: 1 CPU is below its children's 2"),
        (cpu("root", capability=2), "cannot be edited"),
        (cpu("broken", 5, weight=3), ""),
    ],
)
def test_changes_to_the_queue_tree(new, complaint):
    expect(verdict(new, queues=TREE), complaint)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("root", "cannot be"), ("default", "cannot be"), ("lab", "child queues"), ("team", "")],
)
def test_deleting_a_queue(name, complaint):
    expect(verdict(None, queue(name), TREE), complaint)


@pytest.mark.parametrize(
    ("quota", "complaint"),
    [
        ({"deserved": 8}, ""),
        ({"deserved": 9}, "queue top: pool h100: deserved[nvidia.com/gpu]: 8"),
        ({"capability": 17}, "pool h100: capability[nvidia.com/gpu]: 17"),
        ({"deserved": 8, "capability": 4}, "is above its capability"),
        ({"deserved": "many"}, "gangline.io/pool-quotas"),
    ],
)
def test_an_edit_of_only_a_pools_quota_is_checked_along_the_tree(quota, complaint):
    top = team("top", h100={"deserved": 8, "capability": 16})
    old, new = (team("a", spec={"parent": "top"}, h100=each) for each in ({}, quota))
    expect(verdict(new, old, [top, old]), complaint)


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (cron_job(), ""),
        (cron_job(timeZone="Mars/Olympus"), "spec.timeZone"),
        (job_flow({"a": "", "b": "a"}), ""),
        (job_flow({"a": "b", "b": "a"}), "cycle"),
        (*job_templates("a"), ""),
        (*job_templates("a", minAvailable=9), "spec.tasks[0].minAvailable"),
    ],
)
def test_what_makes_jobs(new, complaint):
    expect(verdict(new), complaint)


LEAST, MOST = keys.JOB_BUDGET
GATE = {"name": keys.QUEUE_GATE}


def placed(name, path, weights):
    given = dict(zip(keys.DRF_HIERARCHY, (path, weights), strict=True))
    return queue(name, annotations={key: text for key, text in given.items() if text})


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        *((pod("p", annotations={LEAST: good}), "") for good in ("2", "1%", "99%")),
        *(
            (pod("p", annotations={MOST: bad}), f"[{MOST}]: {bad!r} must be a positive integer")
            for bad in ("0", "-1", "0%", "100%", "half", "")
        ),
        (pod("p", annotations={LEAST: "2", MOST: "50%"}), "cannot have both"),
        (pod("p", annotations={LEAST: "-1"}, schedulerName="other"), ""),
        (placed("q", "root/sci/dev", "1/2/0.5"), ""),
        (placed("q", "root/en", "1/2"), ""),
        (placed("q", "a", ""), "must have the same length"),
        (placed("q", "", "1"), "must have the same length"),
        (placed("q", "root/a/b", "1/2/3/4"), "must have the same length"),
        *((placed("q", "root/a", f"1/{w}"), "not a number above 0") for w in ("-1", "a", "nan")),
        (placed("q", "root/eng", "1/2"), "queue prod is below it"),
    ],
)
def test_annotations_that_are_only_checked(new, complaint):
    expect(verdict(new, queues=[placed("prod", "root/eng/prod", "1/2/3")]), complaint)


def test_a_stored_hierarchy_is_checked_only_when_it_changes():
    old = placed("q", "root/a", "1")
    assert not verdict(old | {"spec": {"weight": 2}}, old, [old])
    assert "same length" in verdict(placed("q", "root/b", "1"), old, [old])


def test_a_hierarchy_starts_at_the_root():
    patch = ADMISSION.defaults(kinds.QUEUE, placed("q", "a/b", "2/3"))
    assert [op["value"] for op in patch if "annotations" in op["path"]] == ["root/a/b", "1/2/3"]


def test_the_webhook_and_plan_name_what_is_ignored():
    marked = template() | {"metadata": {"annotations": {LEAST: "1"}}}
    for kind, new, key in [
        (kinds.POD, pod("p", annotations={MOST: "1"}), MOST),
        (kinds.VOLCANO_GROUP, group("g", 1, annotations={LEAST: "1"}), LEAST),
        (kinds.VOLCANO_JOB, vcjob(task(template=marked)), LEAST),
        (kinds.QUEUE, placed("q", "root/a", "1/2"), keys.DRF_HIERARCHY[1]),
    ]:
        for said in (ADMISSION.check(Change(kind, new), []), plan(new).notes):
            assert f"annotation {key} is ignored" in " ".join(said)


@pytest.mark.parametrize(
    ("options", "gates"),
    [
        ({}, [[GATE]]),
        ({"schedulingGates": [{"name": "other"}]}, [[{"name": "other"}, GATE]]),
        ({"schedulingGates": [GATE]}, []),
        ({"on": "n"}, []),
        ({"schedulerName": "other"}, []),
        ({"annotations": {keys.QUEUE_GATE: "false"}}, []),
    ],
)
def test_a_pod_that_asks_gets_the_queue_allocation_gate(options, gates):
    new = pod("p", **{"annotations": {keys.QUEUE_GATE: "true"}} | options)
    assert [op["value"] for op in ADMISSION.defaults(kinds.POD, new)] == gates


@pytest.mark.parametrize(
    "job",
    [
        vcjob(task(template=template(resources={MEMORY: "100"}))),
        mpijob(worker={"template": template(resources={CORES: "30"})}),
    ],
)
def test_a_template_may_leave_the_count_of_cards_to_the_webhook(job):
    [kind] = (k for k in ADMISSION.kinds if k.name == job["kind"])
    [warning] = ADMISSION.check(Change(kind, job, None), [])
    assert "template.spec.containers[0].resources.limits has no nvidia.com/gpu" in warning
    result = plan(node("n", 2), job)
    assert not result.pending
    assert sum(len(binding.devices) for binding in result.bindings) == 2
    assert sum("only the webhook" in note for note in result.notes) == 1
