"""A real mpirun over a real sshd, with only the hostfile, keys and environment that we made."""

import os
import shutil
import subprocess

import pytest

from tests.cluster.hosts import Hosts
from tests.support.build import nodes
from tests.support.jobs import conditions, mpijob, template

ALLREDUCE = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, square, sum;
    char host[64];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    square = (rank + 1) * (rank + 1);
    MPI_Allreduce(&square, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("rank %d on %s has %d\n", rank, host, sum);
    return MPI_Finalize();
}
"""


@pytest.fixture
def allreduce(tmp_path):
    programs = ("mpicc", "mpirun", "/usr/sbin/sshd", "ssh", "ip", "unshare")
    lacks = [program for program in programs if not shutil.which(program)]
    if os.geteuid() != 0:
        lacks.append("root")
    elif not lacks and subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        lacks.append("the right to make namespaces")
    if lacks:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"running Open MPI across hosts needs {', '.join(lacks)}")
    (tmp_path / "allreduce.c").write_text(ALLREDUCE)
    subprocess.run(["mpicc", "allreduce.c", "-o", "allreduce"], cwd=tmp_path, check=True)
    return tmp_path / "allreduce"


def test_mpirun_waits_for_a_late_name_and_then_sums_across_two_workers(
    allreduce, cluster, controllers, tmp_path
):
    def report(pod, phase):
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": "True"}]}
        cluster.patch("pods", pod["metadata"]["name"], {"status": status}, subresource="status")

    cluster.start_controller_manager()
    running = controllers()
    command = ["mpirun", "--allow-run-as-root", "--bind-to", "none", str(allreduce)]
    job = mpijob(launcher={"template": template(cpu=1, command=command)}, slotsPerWorker=2)
    cluster.create(nodes(2, gpus=1), job)
    cluster.wait_bound(3)
    launcher, *workers = cluster.list("pods", "default")
    (waiter,), (main,) = launcher["spec"]["initContainers"], launcher["spec"]["containers"]

    with Hosts(tmp_path, cluster) as hosts:
        for worker in workers:
            hosts.start(worker, worker["spec"]["containers"][0])
            report(worker, "Running")
        hosts.publish(workers[0])
        waiting = hosts.start(launcher, waiter)
        cluster.wait_until(lambda: "waiting for pi-worker-1." in hosts.log(launcher, waiter))
        assert waiting.poll() is None
        hosts.publish(workers[1])
        assert waiting.wait(30) == 0

        report(launcher, "Running")
        code = hosts.start(launcher, main).wait(90)
        output = hosts.log(launcher, main)
    assert code == 0, output
    answers = sorted(line for line in output.splitlines() if line.startswith("rank"))
    assert answers == [f"rank {rank} on pi-worker-{rank // 2} has 30" for rank in range(4)]

    report(launcher, "Succeeded")
    cluster.wait_until(lambda: "Succeeded" in conditions(cluster.get("mpijobs", "pi")))
    launches = cluster.get("mpijobs", "pi")["status"]["replicaStatuses"]["Launcher"]
    assert launches == {"succeeded": 1}
    assert b"mpi_operator_jobs_successful_total 1.0" in running.get("/metrics").body
    assert "PRIVATE KEY" not in running.log() + repr(cluster.list("events"))
