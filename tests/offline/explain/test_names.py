"""What [NAMESPACE/][KIND/]NAME stands for."""

import pytest

from gangline.model.errors import InvalidError
from tests.offline.explain.test_answer import explain
from tests.support.build import gang, nodes, pod


def owned(name, kind, owner, **options):
    made = pod(name, **options)
    reference = {"apiVersion": "example.com/v1", "kind": kind, "name": owner, "controller": True}
    made["metadata"]["ownerReferences"] = [reference]
    return made


CLUSTER = [
    nodes(1),
    gang("x", 2),
    pod("x"),
    pod("y", namespace="pod"),
    pod("y"),
    owned("z-0", "Sweep", "z"),
]


@pytest.mark.parametrize(
    ("name", "job", "pods"),
    [
        ("x", "default/x", 2),
        ("pg/x", "default/x", 2),
        ("Pod/x", "default/x", 1),
        ("default/pods/x", "default/x", 1),
        ("pod/x-1", "default/x", 2),
        pytest.param("pod/y", "pod/y", 1, id="a namespace goes before a kind"),
        ("sweep/z", "default/z-0", 1),
    ],
)
def test_a_name_is_found(name, job, pods):
    result = explain(name, CLUSTER)
    assert (result.job, result.pods) == (job, pods)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("jobset/x", "there is no"), ("pods/y", "any of default/y, pod/y"), ("a/b/c/x", "is not")],
)
def test_a_name_is_refused(name, problem):
    with pytest.raises(InvalidError, match=problem):
        explain(name, CLUSTER)
