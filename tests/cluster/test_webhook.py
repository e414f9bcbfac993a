"""The real API server calls the webhook, as the chart sets it up."""

import base64
import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest

from gangline.formats.keys import JOB_BUDGET, QUEUE_GATE
from gangline.model import api
from gangline.sandbox.errors import RefusedError
from gangline.sandbox.processes import free_port
from gangline.server.webhook import certificates
from tests.cluster.chart import Release
from tests.support import cards
from tests.support.build import group, hypernode, node, pod, queue
from tests.support.jobs import mpijob, task, vcjob

HOST = "gangline.sched.svc"
BAD_JOB = vcjob(minAvailable=9)


@pytest.fixture
def release(cluster):
    for kind in ("clusterroles", "clusterrolebindings"):
        cluster.delete(kind, "gangline")
    cluster.delete("runtimeclasses", "nvidia")
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    cluster.create(runtime | {"metadata": {"name": "nvidia"}})
    release = Release(cluster)
    release.values = {"webhook": {"enabled": True, "routeGpuPods": True, "port": free_port()}}
    release.values["deviceConfig"] = "nvidia: {overwriteEnv: true, runtimeClassName: nvidia}"
    release.install(**release.values)
    release.reach_webhook_on_loopback()
    return release


def attempt(cluster, manifest):
    """Why the manifest is refused, or nothing."""
    path = cluster.plane.api.kind_of(manifest).path(manifest["metadata"].get("namespace", ""))
    reply = cluster.send(api.post(f"{path}?dryRun=All", manifest))
    return "" if reply.ok else reply.message


def gpu_pod(name, cores=30, **options):
    options = {"schedulerName": "default-scheduler"} | options
    return pod(name, gpus=1, resources={cards.CORES: str(cores)}, **options)


def bundles(cluster):
    return {
        base64.b64decode(hook["clientConfig"].get("caBundle", ""))
        for kind in ("validatingwebhookconfigurations", "mutatingwebhookconfigurations")
        for hook in cluster.get(kind, "gangline")["webhooks"]
    }


def presented(port):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as plain:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with context.wrap_socket(plain) as tls:
            return ssl.DER_cert_to_PEM_cert(tls.getpeercert(True)).encode()


def test_bad_objects_are_refused_and_nobody_is_locked_out(cluster, release, scheduler, tmp_path):
    running = release.start_pod(scheduler, tmp_path)
    assert "spec.minAvailable" in cluster.wait_until(lambda: attempt(cluster, BAD_JOB))
    assert "out of range" in cluster.wait_until(lambda: attempt(cluster, gpu_pod("p", 500)))
    assert "queue nowhere does not exist" in attempt(cluster, group("g", 1, queue="nowhere"))
    assert "Worker.replicas" in attempt(cluster, mpijob(workers=0))

    cluster.create(queue("lab"), queue("team", parent="lab"), vcjob(queue="team"))
    cluster.patch("jobs.batch.volcano.sh", "train", {"spec": {"tasks": [task(replicas=3)]}})
    with pytest.raises(RefusedError, match=r"spec\.queue: cannot be changed"):
        cluster.patch("jobs.batch.volcano.sh", "train", {"spec": {"queue": "default"}})
    with pytest.raises(RefusedError, match="has child queues: team"):
        cluster.delete("queues", "lab")

    def routed(manifest):
        return cluster.create(manifest)["spec"]["schedulerName"] == "gangline"

    assert routed(gpu_pod("share"))
    assert not routed(pod("plain", cpu=1, schedulerName="default-scheduler"))
    [plain] = cluster.get("pods", "plain")["spec"]["containers"]
    assert plain["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "none"}]
    countless = cluster.create(cards.pod("countless", None, 2000))["spec"]
    assert countless["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert countless["runtimeClassName"] == "nvidia"
    quota = {"apiVersion": "v1", "kind": "ResourceQuota"}
    quota["metadata"] = {"name": "cards", "namespace": "default"}
    cluster.create(quota | {"spec": {"hard": {f"limits.{cards.MEMORY}": "3000"}}})
    assert "exceeding resource quota" in attempt(cluster, cards.pod("large", 2, 2000))
    assert not routed(gpu_pod("opted-out", 500, labels={"hami.io/webhook": "ignore"}))
    for namespace in ("kube-system", "sched"):
        assert not routed(gpu_pod("system", 500, namespace=namespace))
        assert not attempt(
            cluster, gpu_pod("ours", 500, namespace=namespace, schedulerName="gangline")
        )

    running.stop()
    assert not attempt(cluster, BAD_JOB | {"metadata": {"name": "late", "namespace": "default"}})
    assert not routed(gpu_pod("late"))


def test_defaults_are_written_and_an_admin_can_fail_closed(cluster, release, scheduler, tmp_path):
    strict = {"webhook": release.values["webhook"] | {"failurePolicy": "Fail"}}
    release.helm("upgrade", values=strict)
    release.reach_webhook_on_loopback()
    assert "failed calling webhook" in cluster.wait_until(lambda: attempt(cluster, vcjob()))
    assert not attempt(cluster, gpu_pod("system", namespace="kube-system"))
    release.start_pod(scheduler, tmp_path)
    cluster.wait_until(lambda: not attempt(cluster, vcjob()))

    job = vcjob(plugins={"pytorch": []}) | {"metadata": {"generateName": "job-"}}
    spec = cluster.create(job)["spec"]
    assert (spec["minAvailable"], spec["schedulerName"]) == (2, "gangline")
    assert (spec["plugins"], spec["tasks"][0]["maxRetry"]) == ({"pytorch": [], "svc": []}, 3)
    assert cluster.create(queue("lab"))["spec"]["reclaimable"] is True
    home = {"metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "lab"}}}
    cluster.patch("namespaces", "default", home)
    assert cluster.create(group("g", 1))["spec"]["queue"] == "lab"
    members = [{"type": "Node", "selector": {"regexMatch": {"pattern": "("}}}]
    assert "regexMatch.pattern" in attempt(cluster, hypernode("rack", 1, members=members))


def test_a_pod_waits_behind_the_gate_until_its_queue_has_room(
    cluster, release, scheduler, tmp_path
):
    release.start_pod(scheduler, tmp_path)
    budget = pod("p", annotations={JOB_BUDGET[0]: "0"})
    assert "must be a positive integer" in cluster.wait_until(lambda: attempt(cluster, budget))
    cluster.create(node("n"), queue("lab", capability={"cpu": "1"}))
    cluster.create(group("g", 1, queue="lab", minResources={"cpu": "1"}))

    def gates(stored):
        return [gate["name"] for gate in stored["spec"].get("schedulingGates", ())]

    def create(name, **spec):
        asks = pod(name, cpu=1, group="g", annotations={QUEUE_GATE: "true"}, **spec)
        return gates(cluster.create(asks))

    assert create("stuck", nodeSelector={"pool": "none"}) == [QUEUE_GATE]
    cluster.wait_until(lambda: not gates(cluster.get("pods", "stuck")))
    assert create("next", schedulingGates=[{"name": "other"}]) == ["other", QUEUE_GATE]
    cluster.patch("pods", "next", {"spec": {"schedulingGates": [{"name": QUEUE_GATE}]}})
    cluster.create(pod("later"))
    assert list(cluster.wait_bound(1)) == ["later"]
    assert gates(cluster.get("pods", "next")) == [QUEUE_GATE]
    cluster.delete("pods", "stuck")
    assert "next" in cluster.wait_bound(2)


def test_replicas_share_one_certificate_and_renew_it(cluster, release, scheduler, tmp_path):
    ports = release.values["webhook"]["port"], free_port()
    replicas = [release.start_pod(scheduler, tmp_path, port) for port in ports]
    cluster.wait_until(lambda: all("certificate loaded" in each.log() for each in replicas))

    def stored():
        data = cluster.get("secrets", certificates.SECRET, "sched")["data"]
        return {name: base64.b64decode(text) for name, text in data.items()}

    first = stored()
    assert {*map(presented, ports)} == bundles(cluster) == {first["tls.crt"]}
    release.helm("upgrade", values=release.values | {"replicas": 3})
    assert (stored(), bundles(cluster)) == (first, {first["tls.crt"]})
    release.reach_webhook_on_loopback()

    aged = certificates.issue(HOST, datetime.now(UTC) - timedelta(days=300), {})
    cluster.patch("secrets", certificates.SECRET, {"data": aged}, "sched")
    cluster.wait_until(lambda: stored() != aged)
    renewed = stored()
    cluster.wait_until(lambda: {*map(presented, ports)} == {renewed["tls.crt"]})
    assert bundles(cluster) == {renewed["tls.crt"] + aged["tls.crt"]}
    assert "spec.minAvailable" in attempt(cluster, BAD_JOB)
