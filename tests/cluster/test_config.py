"""`gangline run --scheduler-conf` on a real API server."""

from tests.support.build import node, pod, priority_class


def mount(folder, version, text):
    """As a kubelet updates a ConfigMap's volume."""
    (folder / version).mkdir()
    (folder / version / "conf").write_text(text)
    (folder / "..new").symlink_to(version)
    (folder / "..new").replace(folder / "..data")


def test_a_mounted_file_is_reloaded_and_a_bad_edit_is_not(cluster, scheduler, tmp_path):
    mount(tmp_path, "v1", "actions: allocate, backfill, shuffle")
    (tmp_path / "conf").symlink_to("..data/conf")
    cluster.create(node("n"), priority_class("urgent", 9), pod("low", gpus=8, on="n"))
    cluster.create(pod("high", gpus=8, priorityClassName="urgent"))
    running = scheduler("--scheduler-conf", tmp_path / "conf")
    assert "action shuffle does nothing" in running.log()

    def evicted():
        return "deletionTimestamp" in cluster.get("Pod", "low")["metadata"]

    mount(tmp_path, "v2", "actions: [")
    cluster.wait_until(lambda: "keeping the last good one" in running.log())
    assert not evicted()
    mount(tmp_path, "v3", "actions: allocate, backfill, preempt")
    cluster.wait_until(evicted)
