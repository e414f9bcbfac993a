"""Two teams on the sandbox: one borrows idle GPUs, and the other's JobSet takes them back."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

from gangline.formats import kinds
from gangline.model import api
from gangline.sandbox import cluster
from gangline.sandbox.errors import SandboxError
from gangline.sandbox.kubelets import Behaviour

EXAMPLES = Path(__file__).parent
GANGLINE = [sys.executable, "-m", "gangline"]
PATIENCE_SECONDS = 90
STARTING = "Starting a real Kubernetes control plane, with 4 simulated nodes..."


def read(name):
    return list(yaml.safe_load_all((EXAMPLES / "two-teams" / name).read_text()))


def jobset_definition():
    """The sandbox has no JobSet operator. This CRD and `jobs_of` stand in for it."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": str(kinds.JOBSET)},
        "spec": {
            "group": kinds.JOBSET.group,
            "scope": "Namespaced",
            "names": {"kind": "JobSet", "plural": "jobsets"},
            "versions": [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}],
        },
    }


def jobs_of(jobset):
    name, uid = jobset["metadata"]["name"], jobset["metadata"]["uid"]
    owner = kinds.JOBSET.typed(name=name, uid=uid, controller=True)
    for job in jobset["spec"]["replicatedJobs"]:
        spec = job["template"]["spec"]
        labels = {"jobset-name": name, "jobset-uid": uid, "replicatedjob-name": job["name"]}
        labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in labels.items()}
        spec["template"]["metadata"]["labels"] |= labels
        meta = {"name": f"{name}-{job['name']}-0", "labels": labels, "ownerReferences": [owner]}
        yield kinds.BATCH_JOB.typed(metadata=meta, spec=spec)


def listed(plane, plural, query):
    return plane.api.call(api.get(f"/api/v1/namespaces/default/{plural}?{query}"))["items"]


def wait_for(plane, count, plural, query):
    """The objects that match the query, once there are this many."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(found := listed(plane, plural, query)) < count:
        plane.check()
        if time.monotonic() > deadline:
            sys.exit(f"Only {len(found)} of {count} {plural} matched {query} in time.")
        time.sleep(0.2)
    return found


def nodes_of(plane, count, app, phase="Running"):
    query = f"labelSelector=app={app}&fieldSelector=status.phase={phase}"
    pods = wait_for(plane, count, "pods", query)
    return ", ".join(sorted(pod["spec"]["nodeName"] for pod in pods))


def story(plane):
    """Submits the example's jobs, and yields each step once the API server shows it."""
    plane.install(read("queues.yaml") + read("sweep.yaml"))
    yield "Of 32 GPUs, research deserves 24 and students 8."
    yield f"students: sweep borrows the idle GPUs, and runs on {nodes_of(plane, 4, 'sweep')}."

    [jobset] = read("llm.yaml")
    plane.install(jobs_of(plane.api.create(jobset)))
    yield "research: the JobSet llm asks for 3 whole nodes at once."
    evictions = wait_for(plane, 3, "events", "fieldSelector=reason=Evict,involvedObject.kind=Pod")
    yield f"students: {len(evictions)} pods get the Event: {evictions[0]['message']}"
    nodes = nodes_of(plane, 3, "llm", "Succeeded")
    yield f"research: llm has run as one gang on {nodes}."
    yield f"students: sweep borrows again, and runs on {nodes_of(plane, 4, 'sweep')}."


def main():
    print(STARTING, flush=True)
    try:
        with cluster.start(4, 8, Behaviour()) as sandbox:
            sandbox.plane.install([jobset_definition()])
            run = ["run", "--kubeconfig", sandbox.scheduler_kubeconfig, "--history", "off"]
            run += ["--listen-address", "127.0.0.1:0", "--dashboard-address", "off"]
            sandbox.plane.processes.start("gangline", [*GANGLINE, *run])
            for line in story(sandbox.plane):
                print(line, flush=True)
    except SandboxError as error:
        print(f"The sandbox cannot run here: {error}\nThis is a reclaim on files.\n", flush=True)
        return subprocess.run([*GANGLINE, "plan", EXAMPLES / "five-teams"]).returncode
    print("\nThe manifests are in examples/two-teams. docs/try.md says what to try next.")
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
