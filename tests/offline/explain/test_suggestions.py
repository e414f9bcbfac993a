"""Every suggestion of `explain`, applied to the manifests as a user would, starts the job."""

import copy
import json
import random
from collections import Counter

from gangline.formats import wire
from gangline.model import quantity
from tests.offline.explain.test_answer import ONE_PER_NODE, ONE_RACK, RACKS, TAINT, explain
from tests.support import build
from tests.support.build import GPU, gang, hypernode, node, nodes, pod, queue
from tests.support.scene import START, nodes_of, plan


def random_cluster(rng):
    size = rng.choice([4, 6])
    made = [
        node(
            f"n{i}",
            gpus=rng.choice([4, 8, 8]),
            cpu=32,
            labels={"model": rng.choice("aab")},
            taints=[TAINT] * (rng.random() < 0.25),
            unschedulable=rng.random() < 0.1,
        )
        for i in range(size)
    ]
    racks = [hypernode(f"r{i}", 1, nodes=[f"n{i}", f"n{i + 1}"]) for i in range(0, size, 2)]
    made += [*racks, hypernode("spine", 2, children=["r0", "r2"])]
    made += [build.priority_class("high", 10), queue("org", capability={GPU: rng.choice([24, 99])})]
    made += [
        queue(name, parent="org", capability={GPU: rng.choice([8, 16, 99])}, dequeueStrategy=order)
        for name, order in (("qa", "traverse"), ("qb", rng.choice(["fifo", "traverse"])))
    ]
    for i in rng.sample(range(size), rng.randrange(size)):
        made.append(pod(f"run{i}", gpus=4, cpu=8, on=f"n{i}", queue=rng.choice(["qa", "qb"])))
    for name in ["j", *rng.sample("abyz", rng.randrange(3))]:
        made += random_job(rng, name)
    return made


def random_job(rng, name):
    size, gpus = rng.choice([1, 2, 4, 4, 6]), rng.choice([1, 2, 4, 8])
    spec = {"queue": rng.choice(["qa", "qb"]), "priorityClassName": rng.choice(["", "", "high"])}
    options = {"gpus": gpus, "cpu": rng.choice([1, 1, 1, 20, 20, 40])}
    if rng.random() < 0.25:
        options["nodeSelector"] = {"model": rng.choice("abc")}
    if name == "j" and rng.random() < 0.35:
        options |= {"labels": {"app": "j"}, "affinity": ONE_PER_NODE}
    if rng.random() < 0.3:
        spec |= copy.deepcopy(ONE_RACK)
    if rng.random() < 0.3:
        spec["minResources"] = {GPU: size * gpus}
    made = gang(name, size, minimum=rng.choice([size, size, size // 2 + 1]), spec=spec, **options)
    if size > 2 and rng.random() < 0.3:
        policy = {"name": "pair", "subGroupSize": 2, "matchLabelKeys": ["pair"]}
        made[0]["spec"] |= {"minMember": size, "subGroupPolicy": [policy | copy.deepcopy(ONE_RACK)]}
        for i, member in enumerate(made[1:]):
            member["metadata"]["labels"] = {"pair": str(i // 2)}
    for each in made:  # some have waited long enough for room to be held for them
        each["metadata"]["creationTimestamp"] = wire.timestamp(START - 600 * (size == 2))
    return made


def applied(manifests, changes):
    manifests = copy.deepcopy(manifests)
    named = {(each["kind"], each["metadata"]["name"]): each for each in manifests}
    spec = named["PodGroup", "j"]["spec"]
    pods = [each for (kind, name), each in named.items() if kind == "Pod" and name[0] == "j"]
    for change in changes:
        target, resource, value = change.target, change.resource, change.value
        if change.change == "Replicas":
            manifests = [each for each in manifests if each not in pods[int(value) :]]
            pods = pods[: int(value)]
            spec["minMember"] = min(spec["minMember"], int(value))
        elif change.change == "Tier":
            wish = (spec["subGroupPolicy"][0] if target else spec)["networkTopology"]
            wish |= {"mode": "soft"} if value == "soft" else {"highestTierAllowed": int(value)}
        elif change.change == "QueueQuota":
            named["Queue", target]["spec"]["capability"][resource] = value
        elif change.change == "Uncordon":
            for name in target.split(","):
                del named["Node", name]["spec"]["unschedulable"]
        elif change.change == "AddNodes":
            manifests += added_nodes(manifests, target, resource, int(value))
        else:
            for each in pods:
                edit_pod(each["spec"], change)
    if "minResources" in spec:
        asked = (each["spec"]["containers"][0]["resources"]["requests"] for each in pods)
        spec["minResources"][GPU] = sum(quantity.amount(GPU, each[GPU]) for each in asked)
    return manifests


def edit_pod(spec, change):
    if change.change == "Request":
        for amounts in spec["containers"][0]["resources"].values():
            amounts[change.resource] = change.value
    elif change.change == "Tolerate":
        spec["tolerations"] = [{"key": change.target.partition("=")[0], "operator": "Exists"}]
    elif change.change == "DropSelector":
        spec["nodeSelector"].pop(change.target, None)
    else:
        assert change.change == "DropConstraint"
        spec.pop(change.target.partition(".")[0])


def added_nodes(manifests, like, home, count):
    names = [f"{like}-new-{i}" for i in range(count)]
    for rack in (each for each in manifests if each["metadata"]["name"] == home):
        rack["spec"]["members"] += hypernode("", 1, nodes=names)["spec"]["members"]
    (model,) = (json.dumps(each) for each in manifests if each["metadata"]["name"] == like)
    return [json.loads(model.replace(f'"{like}"', f'"{name}"')) for name in names]


def starts(manifests):
    (minimum,) = (m["spec"]["minMember"] for m in manifests if m["metadata"]["name"] == "j")
    return sum(name[0] == "j" for name in nodes_of(plan(manifests))) >= minimum


def test_every_suggestion_starts_the_job():
    tried = Counter()
    rare = [
        [*nodes(4), *RACKS, *gang("j", 3, gpus=8, spec=ONE_RACK)],
        [*nodes(2), *gang("j", 3, gpus=1, labels={"app": "j"}, affinity=ONE_PER_NODE)],
    ]
    for seed, manifests in enumerate(
        [*(random_cluster(random.Random(i)) for i in range(50)), *rare]
    ):
        result = explain("j", manifests)
        assert (result.state == "Starting") == starts(manifests), seed
        for suggestion in result.suggestions:
            assert starts(applied(manifests, suggestion.changes)), (seed, suggestion.text)
            tried.update(change.change.value for change in suggestion.changes)
    assert set(tried) >= {
        *("Replicas", "Request", "Tolerate", "DropSelector", "DropConstraint"),
        *("Tier", "QueueQuota", "Uncordon", "AddNodes"),
    }


def test_a_job_that_is_held_to_a_label_gets_nodes_in_its_best_domain():
    blocks = nodes(1, "a", labels={"block": "a"}), nodes(3, "b", labels={"block": "b"})
    wish = {"networkTopology": {"mode": "hard", "highestTierName": "block"}}
    result = explain("g", blocks, gang("g", 4, gpus=8, spec=wish))
    assert "add 1 node like b0" in [each.text for each in result.suggestions]
