"""Records first-release/ from a checkout of that release, which CI does not have.

python -m tests.compatibility.record CHECKOUT
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from gangline import manifests
from gangline.sandbox.control_plane import ControlPlane
from tests.cluster.support import Cluster, Scheduler, environment
from tests.compatibility import surface
from tests.compatibility.surface import FOLDER, briefly, fields
from tests.support.build import flatten

FLAGS = """
import json, typer.main, gangline.cli
from tests.compatibility.surface import flags
print(json.dumps(flags(typer.main.get_command(gangline.cli.app))))
"""


def record(checkout):
    python = ["env", f"PYTHONPATH={checkout / 'src'}", sys.executable]
    program = [*python, "-m", "gangline"]

    def printed(*command, cwd=FOLDER):
        return subprocess.check_output(command, cwd=cwd, env=environment())

    def output(line, *more):
        return json.loads(printed(*program, *line.split(), "-o", "json", *more))

    with ControlPlane() as plane:
        plane.install(manifests.crds())
        cluster = Cluster(plane)
        running = Scheduler(plane, ["--controllers=all"], plane.kubeconfig, False, program)
        running.wait_ready()
        surface.populate(cluster)
        time.sleep(5)  # for the statuses and Events
        series = surface.metrics(running.get("/metrics").body.decode())
        snapshot = printed(*program, "snapshot", "--kubeconfig", plane.kubeconfig)
        outputs = {line: output(line, "-k", plane.kubeconfig) for line in surface.LIVE}
        running.stop()
    (FOLDER / "snapshot.json").write_bytes(snapshot)
    new = {"apiVersion": "v1", "kind": "List", "items": list(flatten(surface.NEW))}
    (FOLDER / "new.json").write_text(json.dumps(new) + "\n")
    outputs |= {line: output(line) for line in surface.OFFLINE}
    recorded = {
        "flags": json.loads(printed(*python, "-c", FLAGS, cwd=FOLDER.parents[2])),
        "fields": {line: briefly(fields(value)) for line, value in outputs.items()},
        "decisions": {line: surface.decisions(outputs[line]) for line in surface.PLANS},
        "notes": {line: outputs[line]["notes"] for line in surface.PLANS},
        "metrics": {"run": sorted(series)},
    }
    for name, table in recorded.items():
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in table.items())
        (FOLDER / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
