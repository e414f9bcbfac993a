import pytest

from gangline.sandbox import admission
from tests.support.build import container, node, pod

SIDECAR = container("sidecar", cpu=2, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "cpus"),
    [
        pytest.param({"initContainers": [container(cpu=3)]}, 3, id="a larger init container"),
        pytest.param({"initContainers": [SIDECAR]}, 3, id="a sidecar adds up"),
        pytest.param({"initContainers": [SIDECAR, container(cpu=3)]}, 5, id="init after sidecar"),
        pytest.param({"initContainers": [container(cpu=4), SIDECAR]}, 4, id="init before sidecar"),
        pytest.param({"overhead": {"cpu": "1"}}, 2, id="overhead adds up"),
    ],
)
def test_a_pod_needs_its_peak(spec, cpus):
    assert admission.requests(pod("a", cpu=1, **spec)) == {"cpu": cpus * 1000, "pods": 1}


def test_pod_level_requests_replace_the_containers():
    shared = pod("a", cpu=1, gpus=1)
    shared["spec"]["resources"] = {"requests": {"cpu": "4"}}
    assert admission.requests(shared) == {"cpu": 4000, "nvidia.com/gpu": 1, "pods": 1}


@pytest.mark.parametrize(
    ("room", "wanted", "reason"),
    [
        pytest.param({"cpu": 2}, {"cpu": 1}, None, id="an exact fit passes"),
        pytest.param({"cpu": 2}, {"cpu": "1001m"}, "OutOfcpu", id="a millicore over fails"),
        pytest.param({"pods": 1}, {}, "OutOfpods", id="slots count"),
        pytest.param({}, {"resources": {"a.io/b": "1"}}, None, id="an unknown device is ignored"),
        pytest.param(
            {"resources": {"a.io/b": "0"}},
            {"resources": {"a.io/b": "1"}},
            "UnexpectedAdmissionError",
            id="a device listed at zero is checked",
        ),
    ],
)
def test_admission_beside_a_one_cpu_pod(room, wanted, reason):
    admitted = [admission.requests(pod("old", cpu=1))]
    found = admission.rejection(node("n", **room), admitted, admission.requests(pod("a", **wanted)))
    assert (found and found.reason) == reason
