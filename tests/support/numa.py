"""Numatopology objects, and pods that get CPUs of their own."""

from gangline.formats import keys, kinds
from tests.support import build

SINGLE = "single-numa-node"


def topology(name, policy=SINGLE, *, zones=2, size=8, free=None, pods=None, **spec):
    """Zone 0 has the CPUs from 0 up. `pods` gives the CPUs that each pod holds."""
    spec = {
        "policies": {"CPUManagerPolicy": "static", "TopologyManagerPolicy": policy},
        "numares": {"cpu": {"allocatable": f"0-{zones * size - 1}" if free is None else free}},
        "cpuDetail": {str(i): {"numa": i // size, "core": i} for i in range(zones * size)},
        "podAllocations": [
            {"namespace": "default", "name": pod, "containerAllocations": [{"allocations": held}]}
            for pod, cpus in (pods or {}).items()
            for held in [{"cpu": cpus}]
        ],
    } | spec
    return kinds.NUMA_TOPOLOGY.typed(metadata={"name": name}, spec=spec)


def container(name, cpus, resources=None):
    amounts = {"cpu": str(cpus), "memory": "1Gi"} | (resources or {})
    return {"name": name, "image": "i", "resources": {"requests": amounts, "limits": amounts}}


def pinned(name, *cpus, policy=None, resources=None, **options):
    """A Guaranteed pod, with a container for each number. The first also has `resources`."""
    containers = [container(f"c{i}", n, None if i else resources) for i, n in enumerate(cpus)]
    annotations = {keys.NUMA_POLICY: policy} if policy else {}
    return build.pod(name, containers=containers, annotations=annotations, **options)
