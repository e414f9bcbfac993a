import pytest

from tests.support.build import _object, container, gang, group, node, pod, queue
from tests.support.interpod import apart, term
from tests.support.scene import plan

DAEMONS = _object("apps/v1", "DaemonSet", "agent")


@pytest.mark.parametrize(
    ("manifests", "note"),
    [
        ([], "the input holds no objects"),
        (
            [pod(name, nodeselector={"a": "b"}) for name in "pq"],
            "test: Pod default/p: spec.nodeselector: unknown field, ignored (is it nodeSelector?)",
        ),
        (
            pod("p", containers=[container(tolerations=[])]),
            "test: Pod default/p: spec.containers[0].tolerations: unknown field, ignored",
        ),
        (
            gang("g", 1, spec={"minAvailable": 4}),
            "test: PodGroup default/g: spec.minAvailable: unknown field, ignored",
        ),
        (group("g", 2), "no pod in the input belongs to 1 PodGroup, such as default/g"),
        (DAEMONS, "no room is counted for the pods of 1 DaemonSet, such as default/agent"),
        (
            _object("v1", "ConfigMap", "conf", data={"volcano-scheduler.conf": ""}),
            "ConfigMap default/conf takes effect only when given as --scheduler-conf",
        ),
    ],
)
def test_what_takes_no_part_in_the_plan_is_noted(manifests, note):
    assert plan(manifests).notes == [note]


def test_sound_input_gets_no_note():
    agent = pod("agent-x", on="n", fieldOfTomorrow=1)
    owner = {"kind": "DaemonSet", "name": "agent", "controller": True}
    agent["metadata"]["ownerReferences"] = [owner]
    work = gang("g", 1, spec={"queue": "q"}, **apart(term("a", namespaces=["x"]), weight=1))
    assert plan(node("n"), DAEMONS, agent, queue("q", weight=2), work).notes == []
