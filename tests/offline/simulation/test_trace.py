import pytest

from gangline.model.policy import Policy
from gangline.offline.simulation import site, trace
from gangline.offline.simulation.replay import Replay

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time\n"


@pytest.fixture
def cluster(tmp_path):
    nodes = tmp_path / "nodes.csv"
    nodes.write_text("sn,cpu_milli,memory_mib,gpu,model\na,8000,4096,1,A10\nb,8000,4096,1,A100\n")
    return site.survey(trace.read_cluster([str(nodes)])[0])


def test_a_traces_pods_share_the_cards_of_their_model_and_wait_their_turn(cluster):
    data = (
        HEADER + "".join(f"p{i},1000,10,1,500,A10,{100 + i},{160 + i}\n" for i in range(3))
    ).encode()
    assert trace.lists_pods(data, "pods.csv")
    jobs, notes = trace.read_jobs(data, "pods.csv")
    replay = Replay(cluster, Policy(), lambda job: None)
    replay.run(jobs, lambda: None)
    assert (cluster.gpus, notes) == (2, [])
    assert [history.runs[0].start for history in replay.histories.values()] == [0, 1, 60]


def test_times_that_a_file_lacks_are_made_up_openly():
    data = b"name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1,1,0,0\nb,1,1,2,1000\n"
    jobs, notes = trace.read_jobs(data, "pods.csv")
    assert [(job.submit, job.run_time, job.gpus) for job in jobs] == [(0, 3600, 0), (1, 3600, 2)]
    assert len(notes) == 2
