import base64
import json
import shutil
import subprocess

import pytest

from gangline.formats.kinds import CONFIG_MAP, NETWORK_POLICY, POD, SECRET, SERVICE, VOLCANO_JOB
from tests.controllers.driver import Driver
from tests.support.jobs import task, template, vcjob


def cluster(plugins, first="master"):
    tasks = (task(name, n, template=template(name=name)) for name, n in ((first, 1), ("worker", 2)))
    return Driver(vcjob(*tasks, plugins=plugins))


def main(driver, pod):
    return driver.get(POD, f"train-{pod}")["spec"]["containers"][0]


def env(driver, pod):
    return {each["name"]: each.get("value") for each in main(driver, pod)["env"]}


def secret(driver):
    data = driver.get(SECRET, "train-ssh")["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


@pytest.mark.parametrize(
    ("plugins", "pod", "expected"),
    [
        ({"env": []}, "worker-1", {"VK_TASK_INDEX": "1", "VC_TASK_INDEX": "1"}),
        ({"mpi": []}, "master-0", {"MPI_HOST": "train-worker-0.train,train-worker-1.train"}),
        ({"pytorch": []}, "master-0", {"RANK": "0", "MASTER_PORT": "23456"}),
        (
            {"pytorch": ["--port", "99"]},
            "worker-1",
            {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "train-master-0.train"}
            | {"MASTER_PORT": "99"},
        ),
    ],
)
def test_plugins_set_the_environment(plugins, pod, expected):
    driver = cluster(plugins)
    assert expected.items() <= env(driver, pod).items()
    driver.assert_settled()


def test_svc_lists_hosts_and_follows_scaling():
    driver = Driver(vcjob(task("my-task"), plugins={"svc": []}))
    assert driver.get(NETWORK_POLICY, "train")
    assert env(driver, "my-task-0").keys() == {"VC_MY_TASK_HOSTS", "VC_MY_TASK_NUM"}
    driver.edit(VOLCANO_JOB, "train", spec={"tasks": [task("my-task", 3)]})
    hosts = [f"train-my-task-{i}.train" for i in range(3)]
    assert driver.get(CONFIG_MAP, "train-svc")["data"] == {
        "my_task.host": "\n".join(hosts),
        "VC_MY_TASK_HOSTS": ",".join(hosts),
        "VC_MY_TASK_NUM": "3",
    }


def test_svc_flags_turn_parts_off():
    driver = cluster({"svc": ["--disable-network-policy", "-inject-hosts-env=false"]})
    assert not driver.all(NETWORK_POLICY)
    assert "env" not in main(driver, "worker-0")


def test_tensorflow_describes_the_cluster():
    config = json.loads(env(cluster({"tensorflow": ["--chief=master"]}), "worker-1")["TF_CONFIG"])
    workers = ["train-worker-0.train:2222", "train-worker-1.train:2222"]
    assert config == {
        "cluster": {"worker": workers, "chief": ["train-master-0.train:2222"]},
        "task": {"type": "worker", "index": 1},
    }


def test_ray_starts_a_head_that_workers_join():
    driver = cluster({"ray": []}, first="head")
    assert "--head" in main(driver, "head-0")["command"][2]
    assert "--address=train-head-0.train:6379" in main(driver, "worker-0")["command"][2]
    ports = driver.get(SERVICE, "train-head-svc")["spec"]["ports"]
    assert [port["port"] for port in ports] == [6379, 8265, 10001]


def test_hcclrank_numbers_masters_then_workers():
    pods = cluster({"hcclrank": []}).all(POD).values()
    assert [pod["metadata"]["annotations"]["hccl/rankIndex"] for pod in pods] == ["0", "1", "2"]


def test_a_pytorch_worker_gives_up_on_a_master_that_never_answers(tmp_path):
    driver = cluster({"pytorch": ["--wait-master-enabled=true", "--wait-master-timeout=0"]})
    (waiter,) = driver.get(POD, "train-worker-0")["spec"]["initContainers"]
    (tmp_path / "date").symlink_to(shutil.which("date"))
    codes = []
    for answer in (1, 0):
        (tmp_path / "nc").write_text(f"#!/bin/sh\nexit {answer}\n")
        (tmp_path / "nc").chmod(0o755)
        codes.append(subprocess.run(waiter["command"], env={"PATH": str(tmp_path)}).returncode)
    assert codes == [1, 0]


@pytest.mark.skipif(not shutil.which("ssh"), reason="ssh is not installed")
@pytest.mark.parametrize("host", ["train-worker-7", "train-worker-7.train"])
def test_ssh_reaches_pods_that_scaling_adds_later(tmp_path, host):
    (tmp_path / "config").write_text(secret(cluster({"ssh": ["--ssh-port=2222"]}))["config"])
    command = ["ssh", "-G", "-F", tmp_path / "config", host]
    settings = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert {"hostname train-worker-7.train", "port 2222"} <= set(settings)


def test_a_supplied_key_goes_only_into_the_secret_and_a_bad_flag_is_named_by_position():
    flags = ["--ssh-private-key=HUSH", "--ssh-public-key=pub", "-----BEGIN HUSH", "--ssh-port=HUSH"]
    driver = cluster({"ssh": flags})
    assert secret(driver)["id_rsa"] == "HUSH"
    warned = [message.split()[0] for reason, message in driver.events if reason == "PluginError"]
    assert warned == ["spec.plugins.ssh[2]", "spec.plugins.ssh[3]"]
    del driver.objects[VOLCANO_JOB, "train"]
    assert "HUSH" not in repr((driver.objects, driver.events))
