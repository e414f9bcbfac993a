import pytest

from gangline.sandbox.admission import Rejection
from gangline.sandbox.control_plane import API_SERVER, ETCD
from gangline.sandbox.pod_status import EXIT_CODE, RUN_SECONDS
from tests.support import build


def finish(cluster, name):
    cluster.patch("pods", name, {"metadata": {"annotations": {RUN_SECONDS: "0"}}})
    cluster.wait_phase(name, "Succeeded")


def test_a_bound_pod_starts_once_its_node_exists(cluster):
    cluster.start_kubelets()
    inits = [build.container("setup"), build.container("sidecar", restartPolicy="Always")]
    cluster.create(build.pod("early", on="late", initContainers=inits))
    cluster.create(build.node("n0"), build.pod("unbound"), build.pod("marker", on="n0"))
    marker = cluster.wait_phase("marker", "Running")
    assert cluster.get("pods", "early")["status"]["phase"] == "Pending"

    cluster.create(build.node("late"))
    early = cluster.wait_phase("early", "Running")

    assert early["status"]["podIP"] != marker["status"]["podIP"]
    assert cluster.kubectl("get", "pod/early", "--no-headers").split()[1:3] == ["2/2", "Running"]
    cluster.kubectl("wait", "--for=condition=Ready", "pod/early", "node/late")
    assert cluster.get("pods", "unbound")["status"]["phase"] == "Pending"


@pytest.mark.parametrize(
    ("options", "phase", "reason", "code"),
    [
        pytest.param(
            {"annotations": {RUN_SECONDS: "0.1"}}, "Succeeded", None, 0, id="after its run time"
        ),
        pytest.param(
            {"annotations": {RUN_SECONDS: "0", EXIT_CODE: "3"}},
            "Failed",
            None,
            3,
            id="with its exit code",
        ),
        pytest.param({"restartPolicy": "Never"}, "Succeeded", None, 0, id="by the default"),
        pytest.param(
            {"activeDeadlineSeconds": 1}, "Failed", "DeadlineExceeded", 143, id="at its deadline"
        ),
        pytest.param(
            {"annotations": {RUN_SECONDS: "soon"}},
            "Failed",
            "InvalidAnnotation",
            1,
            id="at once if its annotation is bad",
        ),
    ],
)
def test_a_pod_ends(cluster, options, phase, reason, code):
    cluster.start_kubelets(default_run_seconds=0.1)
    cluster.create(build.node("n0"), build.pod("a", on="n0", **options))

    status = cluster.wait_phase("a", phase)["status"]

    assert status.get("reason") == reason
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == code
    assert {"type": "Ready", "status": "False"}.items() <= next(
        condition for condition in status["conditions"] if condition["type"] == "Ready"
    ).items()


def test_a_pod_that_overbooks_is_rejected_until_room_is_freed(cluster):
    cluster.start_kubelets()
    cluster.create(build.node("n0"), build.pod("first", gpus=8, on="n0"))
    cluster.wait_phase("first", "Running")

    cluster.create(build.pod("extra", gpus=1, on="n0"))
    assert cluster.wait_phase("extra", "Failed")["status"]["reason"] == "UnexpectedAdmissionError"

    finish(cluster, "first")
    cluster.create(build.pod("second", gpus=8, on="n0"))
    cluster.wait_phase("second", "Running")

    cluster.delete("pods", "second", grace=None)
    cluster.wait_until(lambda: not cluster.get("pods", "second"))
    cluster.create(build.pod("third", gpus=8, on="n0"))
    cluster.wait_phase("third", "Running")


def test_a_terminating_pod_still_holds_its_room(cluster):
    cluster.start_kubelets(terminate_seconds=600)
    cluster.create(build.node("n0", cpu=1), build.pod("old", cpu=1, on="n0"))
    cluster.wait_phase("old", "Running")
    cluster.delete("pods", "old", grace=600)
    cluster.create(build.pod("new", cpu=1, on="n0"))

    assert cluster.wait_phase("new", "Failed")["status"]["reason"] == "OutOfcpu"


def test_pods_that_already_run_are_counted_first(cluster):
    cluster.create(build.node("n0"), [build.pod(name, gpus=8, on="n0") for name in "az"])
    cluster.patch("pods", "z", {"status": {"phase": "Running"}}, subresource="status")
    cluster.start_kubelets()

    cluster.wait_phase("a", "Failed")
    assert cluster.get("pods", "z")["status"]["phase"] == "Running"


def test_a_device_plugin_can_reject_a_pod(cluster):
    async def plugin(client, node, pod):
        if pod["metadata"]["name"] == "bad":
            return Rejection("UnexpectedAdmissionError", f"no card on {node['metadata']['name']}")
        return None

    cluster.start_kubelets(device_plugin=plugin)
    cluster.create(build.node("n0"), [build.pod(name, gpus=8, on="n0") for name in ("bad", "good")])

    assert "no card on n0" in cluster.wait_phase("bad", "Failed")["status"]["message"]
    cluster.wait_phase("good", "Running")


def test_a_job_completes_under_the_real_controller_and_scheduler(cluster):
    cluster.start_kubelets(default_run_seconds=0)
    cluster.start_controller_manager()
    cluster.start_kube_scheduler()
    cluster.create(build.node("n0"))

    cluster.kubectl("create", "job", "once", "--image=worker")

    cluster.kubectl("wait", "--for=condition=Complete", "job/once", "--timeout=60s")


def test_kubelets_and_data_outlive_a_restart(cluster):
    cluster.start_kubelets()
    cluster.create(build.node("n0"), build.pod("before", gpus=8, on="n0"))
    cluster.wait_phase("before", "Running")

    for program in (API_SERVER, ETCD):
        cluster.plane.kill(program)
    for program in (ETCD, API_SERVER):
        cluster.plane.start(program)

    cluster.create(build.pod("after", gpus=1, on="n0"))
    cluster.wait_phase("after", "Failed")
    finish(cluster, "before")
