"""The other schedulers, with no rate limit, no logging and no election."""

import time

import yaml

from benchmarks.harness.contenders import PATHS, SCHEDULER_NAME, Contender
from gangline.sandbox.api import Endpoint
from gangline.sandbox.control_plane import KUBE_SCHEDULER
from gangline.sandbox.processes import Process, free_port

_QPS = 20_000
_SHARE_NAMES = {
    "resourceCountName": "nvidia.com/gpu",
    "resourceMemoryName": "nvidia.com/gpumem",
    "resourceCoreName": "nvidia.com/gpucores",
}

KUBE = Contender(KUBE_SCHEDULER, lambda stage: _kube_scheduler(stage.plane), even=True)


def _kube_scheduler(plane):
    process = plane.start(KUBE_SCHEDULER)
    del plane.running[KUBE_SCHEDULER]  # the scenario ends it
    return process


def volcano_conf(*evicting, overcommit=True):
    """These are the plugins of Volcano's own benchmark.

    `overcommit` would keep jobs out of a full cluster, and `gang` and `drf` would protect every
    one-pod victim.
    """
    gang = {"name": "gang", "enablePreemptable": False}
    first = ["priority", gang | ({"enableReclaimable": False} if evicting else {}), "conformance"]
    second = ["overcommit"] * (overcommit and not evicting)
    second += [{"name": "drf", "enablePreemptable": False}]
    second += ["predicates", "proportion", "nodeorder", "binpack"]
    tiers = [
        {"plugins": [{"name": each} if isinstance(each, str) else each for each in tier]}
        for tier in (first, second)
    ]
    actions = ", ".join(("enqueue", "allocate", *evicting, "backfill"))
    return yaml.safe_dump({"actions": actions, "tiers": tiers})


def volcano(conf, *arguments):
    """It binds in one burst after its cycle, so only times from its start say how fast it is."""

    def start(stage):
        plane, folder = stage.plane, stage.plane.folder / "volcano"
        folder.mkdir(exist_ok=True)  # it reloads whenever anything in this folder changes
        (folder / "scheduler.conf").write_text(conf)
        command = [PATHS["volcano"], f"--kubeconfig={plane.kubeconfig}", "-v=0", *arguments]
        command += [f"--scheduler-name={SCHEDULER_NAME}", "--leader-elect=false"]
        command += [f"--scheduler-conf={folder}/scheduler.conf", "--cache-dumper=false"]
        command += [f"--kube-api-qps={_QPS}", f"--kube-api-burst={_QPS}"]
        return plane.processes.start("volcano", command, {})

    return Contender("volcano", start, "volcano", idles=False)


class _Extended(Process):
    """This is kube-scheduler and its extender, which count as one contender."""

    def __init__(self, scheduler, extender):
        self.parts, self.failure = (scheduler, extender), extender.failure

    def check(self):
        for part in self.parts:
            part.check()

    def kill(self):
        for part in self.parts:
            part.kill()


def _start_hami(stage):
    plane, http, loaded = stage.plane, Endpoint(free_port()), stage.revision()
    devices, config = plane.folder / "devices.yaml", plane.folder / "extended.yaml"
    devices.write_text(yaml.safe_dump({"nvidia": _SHARE_NAMES | {"defaultGPUNum": 1}}))
    command = [PATHS["hami"], f"--device-config-file={devices}", "-v=0"]
    command += [f"--http_bind=127.0.0.1:{http.port}", f"--kube-qps={_QPS}", f"--kube-burst={_QPS}"]
    command += [f"--metrics-bind-address=127.0.0.1:{free_port()}"]
    extender = plane.processes.start("hami", command, {"KUBECONFIG": str(plane.kubeconfig)})
    # Until it has greeted a node it refuses pods there, and kube-scheduler would back off.
    nodes = sum(manifest["kind"] == "Node" for manifest in stage.manifests)
    extender.wait_until(lambda: time.sleep(0.5) or len(stage.written("minions", loaded)) == nodes)
    extender.wait_until(lambda: http.answers("/healthz"))
    stage.settle(extender)
    calls = {"urlPrefix": http.url, "filterVerb": "filter", "bindVerb": "bind", "weight": 1}
    managed = [{"name": name, "ignoredByScheduler": True} for name in _SHARE_NAMES.values()]
    calls |= {"nodeCacheCapable": True, "httpTimeout": "30s", "managedResources": managed}
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": _QPS, "burst": _QPS},
        "extenders": [calls],
    }
    config.write_text(yaml.safe_dump(settings))
    command = [plane.programs / KUBE_SCHEDULER, f"--config={config}", "--secure-port=0"]
    return _Extended(plane.processes.start(KUBE_SCHEDULER, command, {}), extender)


HAMI = Contender("hami", _start_hami, "hami", even=True)
