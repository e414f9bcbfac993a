"""A pod costs the same in any size of gang. Calls are counted, through the whole core."""

import cProfile

import pytest

from benchmarks.harness.modelled import Loop
from gangline.engine.ledger import running
from gangline.engine.placement import prefilter
from gangline.formats.kinds import POD, VOLCANO_JOB
from gangline.model.policy import Policy
from gangline.scheduler.reconcile import runner
from tests.controllers.driver import Driver
from tests.faults.api_server import kind_of
from tests.faults.objects import key_of, node_of
from tests.support.build import coscheduled, gang, nodes
from tests.support.jobs import task, vcjob
from tests.support.scene import START

OWNER = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": True}


class Counting(Loop):
    def __init__(self, size):
        self._profile = cProfile.Profile()
        super().__init__(nodes(size // 8 + 1), Policy(), START)

    def _timed(self, name, work, *arguments):
        self._profile.runcall(work, *arguments)

    def calls(self, act, items):
        """The core gets a turn after each item, as it does when a client writes them in a row."""
        self._profile = cProfile.Profile()
        for item in items:
            act(item)
            self.turn()
            self.advance(self.now)
        self.settle(2)
        return sum(entry.callcount for entry in self._profile.getstats())

    def bound(self):
        return sum(bool(node_of(each)) for each in self.server.objects[POD].values())


def in_subgroups(size):
    parts = {"name": "p", "matchLabelKeys": ["part"], "subGroupSize": 4, "minSubGroups": size // 4}
    group, *pods = gang("g", size, minimum=1, gpus=1, spec={"subGroupPolicy": [parts]})
    for i, pod in enumerate(pods):
        pod["metadata"]["labels"] = {"part": str(i // 4)}
    return [group, *pods]


def replaceable(size):
    group, *pods = gang("g", size, gpus=1)
    for pod in pods:
        pod["metadata"]["ownerReferences"] = [OWNER]
    return [group, *pods]


GANGS = {
    "replaceable": replaceable,
    "gated": lambda n: gang("g", n, gpus=1, schedulingGates=[{"name": "example.com/wait"}]),
    "tasks": lambda n: gang("g", n, gpus=1, task="w", spec={"minTaskMember": {"w": n}}),
    "subgroups": in_subgroups,
    "classless": lambda n: coscheduled("g", n, n, gpus=1),
    "elastic": lambda n: gang("g", n, minimum=1, gpus=1),
}
# The other gangs' pods are deleted while they run, which leaves the gang partial.
FINISHING, GROUP_FIRST = ("tasks",), ("gated", "elastic")


def life(kind, size):
    loop, (group, *pods) = Counting(size).load(), GANGS[kind](size)
    server, keys = loop.server, [key_of(pod) for pod in pods]

    def patch(change):
        return loop.calls(lambda key: server.update(POD, key, change), keys)

    calls = {"arriving and being bound": loop.calls(server.create, [group, *pods])}
    if kind == "gated":
        assert loop.bound() == 0
        calls["ungated"] = patch({"spec": {"schedulingGates": None}})
    assert loop.bound() == size
    for phase in ("Running", "Succeeded") if kind in FINISHING else ():
        calls[phase] = patch({"status": {"phase": phase}})
    if kind in GROUP_FIRST:
        server.delete(kind_of(group), key_of(group), grace=0)
    calls["deleted"] = loop.calls(lambda key: server.delete(POD, key, grace=0), keys)
    return calls


@pytest.mark.parametrize("kind", GANGS)
def test_ten_times_the_gang_takes_about_ten_times_the_calls(kind, monkeypatch):
    monkeypatch.setattr(prefilter, "_FEW_PODS", 4)  # so that small gangs will do
    small, large = life(kind, 12), life(kind, 120)
    ratios = {phase: round(large[phase] / small[phase], 1) for phase in small}
    assert max(ratios.values()) < 11, ratios


def test_a_controller_does_not_read_a_large_job_again_for_each_pod(monkeypatch):
    def calls(size):
        driver = Driver(vcjob(task(replicas=size)))
        for _ in range(5):
            driver.now += 1
            driver.settle()
        with cProfile.Profile() as profile:
            for name in driver.pods():
                driver.now += 0.001
                driver.run(name)
            driver.now += 1
            driver.settle()
        assert driver.get(VOLCANO_JOB, "train")["status"]["running"] == size
        stats = (each for each in profile.getstats() if "gangline/controllers" in str(each.code))
        return sum(each.callcount for each in stats)

    monkeypatch.setattr(runner, "_FEW_OBJECTS", 4)
    assert calls(120) < 11 * calls(12)


def test_reading_ahead_does_not_read_a_gang_again_for_each_deleted_pod(monkeypatch):
    def calls(size):
        monkeypatch.setattr(running, "_BACKLOG", size // 4)
        loop, pods = Counting(size).load(), gang("g", size, gpus=1)
        loop.calls(loop.server.create, pods)
        keys = [key_of(pod) for pod in pods[1:]]
        return loop.calls(lambda key: loop.server.delete(POD, key, grace=0), keys)

    monkeypatch.setattr(running, "_BATCH", 1)
    assert calls(160) < 11 * calls(16)
