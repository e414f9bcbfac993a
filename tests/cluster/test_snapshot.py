"""`gangline snapshot` and `gangline explain` on a real API server."""

import json
import subprocess

from gangline import manifests
from gangline.formats.sources import sources
from tests.cluster.support import GANGLINE, environment
from tests.offline.test_snapshot import SECRET, one_of_everything, run


def gangline(*arguments):
    command = [*GANGLINE, *map(str, arguments)]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


def test_a_snapshot_gives_the_decisions_of_a_dump(cluster, tmp_path):
    cluster.create(one_of_everything(), manifests.shadow_rbac("watching"))
    reader = cluster.plane.service_account_kubeconfig("watching", "gangline-shadow")
    taken = gangline("snapshot", "--kubeconfig", reader)
    assert (taken.returncode, taken.stderr.count("\n")) == (0, 1)
    assert taken.stderr.startswith("warning: the scheduler's configuration was not read")
    served = {str(kind) for kind in cluster.plane.api.discover()}
    listed = ",".join(served & {str(source.kind) for source in sources(())})
    dump = cluster.kubectl("get", listed, "--all-namespaces", "-o", "json")
    assert SECRET in dump
    assert SECRET not in taken.stdout
    (tmp_path / "snapshot").write_text(taken.stdout)
    (tmp_path / "dump").write_text(dump)
    now = json.loads(taken.stdout)["time"]
    ours = run("plan", str(tmp_path / "snapshot"))
    full = run("plan", str(tmp_path / "dump"), "--now", now)
    # No controller has made this pod's claim here. A plan of a dump stands in for it.
    for plan in (ours, full):
        for part in ("bindings", "pending"):
            plan[part] = [each for each in plan[part] if each["pod"] != "default/scratch"]
    assert "configuration was not read" in ours["notes"].pop(0)
    assert ours == full
    assert len(ours["bindings"]) >= 5

    live = json.loads(
        gangline("explain", "default/big", "--kubeconfig", reader, "-o", "json").stdout
    )
    assert live["state"] == "Waiting"
    assert live["suggestions"][0]["text"] == "run 2 replicas, not 3"


def test_a_kind_that_may_not_be_listed_is_named(cluster):
    cluster.create(manifests.shadow_rbac("watching")[:2])
    nobody = cluster.plane.service_account_kubeconfig("watching", "gangline-shadow")
    refused = gangline("snapshot", "--kubeconfig", nobody)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr.startswith("error: cannot list ")
    assert refused.stderr.count("\n") == 1
