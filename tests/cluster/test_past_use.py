"""Past use outlives a leader, on a real API server."""

import json
import subprocess
import time

import pytest

from gangline import manifests
from gangline.formats.kinds import USAGE_RECORD
from gangline.sandbox.cluster import ACCOUNT
from tests.cluster.support import GANGLINE, environment
from tests.support.build import nodes, pod, queue
from tests.support.past_use import record

HALF_LIFE = 60


def configured(tmp_path):
    path = tmp_path / "conf"
    path.write_text(f"actions: allocate, backfill\npastUseHalfLife: {HALF_LIFE}s")
    return "--scheduler-conf", path


def recorded(cluster):
    found = cluster.list(USAGE_RECORD)
    return found[0]["spec"].get("queues", {}) if found else {}


def gpus(scheduler, name):
    return scheduler.metric(f'gangline_queue_past_use_gpus{{queue="{name}"}}')


def test_totals_survive_a_leaders_kill_and_decide_who_goes_first(cluster, scheduler, tmp_path):
    malformed = record(hog=-1)
    cluster.create(nodes(2), queue("hog"), queue("quiet"), queue("steady"), malformed)
    cluster.create(pod("steady", gpus=8, queue="steady"), pod("old", gpus=8, queue="hog"))
    first = scheduler(*configured(tmp_path))
    cluster.wait_bound(2)
    began = time.time()
    cluster.wait_until(lambda: recorded(cluster).get("hog", {}).get("gpus", 0) > 0)
    assert "set aside" in first.log()
    cluster.delete("pods", "old")
    ended = time.time()
    cluster.wait_until(lambda: recorded(cluster)["hog"].get("runSeconds"))
    first.kill()

    cluster.create(pod("more", gpus=8, queue="hog"), pod("new", gpus=8, queue="quiet"))
    command = [*GANGLINE, "explain", "more", "-o", "json", "--kubeconfig", cluster.kubeconfig]
    command += configured(tmp_path)
    said = subprocess.run(command, env=environment(), capture_output=True, text=True).stdout
    assert json.loads(said)["pastUse"][0].startswith("default/new goes first: queue quiet")
    second = scheduler(*configured(tmp_path))
    assert cluster.wait_bound(2).keys() == {"steady", "new"}
    cluster.wait_until(lambda: "quiet" in recorded(cluster))
    now = time.time()
    kept = [0.5 ** ((now - moment) / HALF_LIFE) for moment in (began, ended)]
    assert gpus(second, "steady") == pytest.approx(8, rel=0.1)
    assert gpus(second, "hog") == pytest.approx(8 * (kept[1] - kept[0]) / (1 - kept[0]), rel=0.35)


def test_with_the_old_rights_it_schedules_and_says_what_it_lacks(cluster, scheduler, tmp_path):
    role = next(each for each in manifests.rbac(ACCOUNT[0]) if each["kind"] == "ClusterRole")
    rules = [rule for rule in role["rules"] if rule["resources"] != [USAGE_RECORD.plural]]
    cluster.patch("clusterroles", role["metadata"]["name"], {"rules": rules})
    running = scheduler(*configured(tmp_path))
    cluster.create(nodes(1), pod("p", gpus=8))
    cluster.wait_bound(1)
    cluster.wait_until(lambda: "a restart will forget past use" in running.log())
    assert gpus(running, "default") > 0
