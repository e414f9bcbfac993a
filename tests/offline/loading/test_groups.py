import pytest

from tests.support.build import _object, nodes, pod
from tests.support.scene import plan, reasons_of


def workload(kind, annotations):
    api, size = ("batch/v1", "parallelism") if kind == "Job" else ("apps/v1", "replicas")
    spec = {size: 4, "template": {"spec": pod("", gpus=8)["spec"]}}
    return _object(api, kind, "w", annotations=annotations, spec=spec)


@pytest.mark.parametrize("kind", ["Deployment", "ReplicaSet", "StatefulSet", "Job"])
@pytest.mark.parametrize(
    ("size", "bound", "reason"),
    [(None, 3, "InsufficientResources"), (3, 3, "InsufficientResources"), (4, 0, "NeverFits")],
)
def test_a_workload_that_states_a_gang_size_is_a_gang(kind, size, bound, reason):
    annotations = size and {"scheduling.volcano.sh/group-min-member": str(size)}
    result = plan(nodes(3), workload(kind, annotations))
    assert len(result.bindings) == bound
    assert set(reasons_of(result).values()) == {reason}
