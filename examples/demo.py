"""Runs examples/quickstart on the sandbox, and shows its gangs as they start and wait."""

import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gangline.formats import keys, kinds
from gangline.model import api
from gangline.sandbox import cluster
from gangline.sandbox.errors import SandboxError
from gangline.sandbox.kubelets import Behaviour

QUICKSTART = Path(__file__).parent / "quickstart"
GANGLINE = [sys.executable, "-m", "gangline"]
SECONDS = 75
STYLES = {"running": "green", "waiting": "yellow", "done": "dim"}

console = Console(highlight=False)


def gangs(plane):
    """Each group's name, queue, state, and its nodes or its reason to wait."""
    pods = plane.api.call(api.get(kinds.POD.path("default")))["items"]
    for group in plane.api.call(api.get(kinds.VOLCANO_GROUP.path("default")))["items"]:
        name, status = group["metadata"]["name"], group.get("status", {})
        own = [pod for pod in pods if pod["metadata"]["annotations"][keys.GROUP_NAME] == name]
        nodes = Counter(filter(None, (pod["spec"].get("nodeName") for pod in own)))
        if nodes:
            state = "done" if status.get("phase") == "Completed" else "running"
            detail = ", ".join(f"{node} x{count}" for node, count in sorted(nodes.items()))
        else:
            state = "waiting"
            detail = "".join(condition["message"] for condition in status.get("conditions", ()))
        yield name, group["spec"]["queue"], state, detail


def table(rows):
    view = Table("Gang", "Queue", "State", "Where, or why not", box=box.SIMPLE_HEAD)
    for name, queue, state, detail in rows:
        view.add_row(name, queue, Text(state, STYLES[state]), Text(detail))
    return view


def watch(plane):
    """Until every gang is done or can never run."""
    began, shown = time.monotonic(), set()
    with Live(console=console) as live:
        while time.monotonic() - began < SECONDS:
            plane.check()
            rows = list(gangs(plane))
            live.update(table(rows))
            for name, _, state, detail in rows:
                step = name, state, detail.partition(":")[0] if state == "waiting" else ""
                if detail and step not in shown:
                    shown.add(step)
                    line = (
                        f"{time.monotonic() - began:4.0f} s  {name:9} {state:8} {step[2] or detail}"
                    )
                    console.print(Text(line, STYLES[state]))
            if all(state == "done" or "NeverFits" in detail for _, _, state, detail in rows):
                return 0
            time.sleep(0.25)
    console.print(f"The gangs did not finish within {SECONDS} s.")
    return 1


def main():
    console.print("Starting a real Kubernetes control plane, with simulated GPU nodes...")
    try:
        with cluster.start(0, 0, Behaviour()) as sandbox:
            plane = sandbox.plane
            kubectl = [plane.kubectl, f"--kubeconfig={plane.kubeconfig}"]
            kubectl += [f"--cache-dir={plane.folder / 'kubectl'}"]
            subprocess.run([*kubectl, "create", "-f", QUICKSTART], check=True, capture_output=True)
            run = ["run", "--kubeconfig", sandbox.scheduler_kubeconfig, "--history", "off"]
            plane.processes.start("gangline", [*GANGLINE, *run, "--listen-address", "127.0.0.1:0"])
            status = watch(plane)
    except SandboxError as error:
        console.print(Text(f"The sandbox cannot run here: {error}\nThis is the plan instead.\n"))
        return subprocess.run([*GANGLINE, "plan", QUICKSTART]).returncode
    console.print(
        "\nNext: .venv/bin/gangline sandbox gives you such a cluster to use with kubectl."
    )
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
