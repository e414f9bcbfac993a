"""The Helm chart, and its pod run on this machine."""

import json
import subprocess
from pathlib import Path

import yaml

from gangline.sandbox import binaries
from gangline.sandbox.api import Endpoint
from gangline.sandbox.processes import free_port
from tests.cluster.support import environment

CHART = Path(__file__).parents[2] / "deploy" / "chart"


class Release:
    def __init__(self, cluster, namespace="sched"):
        self.cluster, self.namespace = cluster, namespace

    def helm(self, *arguments, values=None, fails=False):
        plane = self.cluster.plane
        command = [binaries.helm(), f"--kubeconfig={plane.kubeconfig}", f"-n={self.namespace}"]
        command += arguments if values is None else (*arguments, "gangline", CHART, "--values=-")
        env = {k: v for k, v in environment().items() if not k.startswith(("HELM_", "XDG_"))}
        env["HOME"] = str(plane.folder / "helm")
        done = subprocess.run(
            command, input=json.dumps(values), env=env, capture_output=True, text=True
        )
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else done.stdout

    def render(self, **values):
        return list(filter(None, yaml.safe_load_all(self.helm("template", values=values))))

    def install(self, **values):
        """The test cluster has the roles for users already."""
        self.helm("install", "--create-namespace", "--take-ownership", values=values)

    def reach_webhook_on_loopback(self):
        """No proxy serves cluster addresses here, but the API server follows an ExternalName."""
        alias = {"spec": {"type": "ExternalName", "externalName": "localhost"}}
        self.cluster.patch("services", "gangline", alias, self.namespace)

    def start_pod(self, scheduler, folder, webhook_port=None, **options):
        """The Deployment's arguments, files, account and probes, on loopback ports."""
        pod = self.cluster.get("deployments", "gangline", self.namespace)["spec"]["template"][
            "spec"
        ]
        [container] = pod["containers"]
        volume = self.cluster.get(
            "configmaps", pod["volumes"][0]["configMap"]["name"], self.namespace
        )
        for name, text in volume["data"].items():
            (folder / name).write_text(text)
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        local = {"metrics": free_port(), "webhook": webhook_port or ports.get("webhook")}
        swaps = {f"=:{port}": f"=127.0.0.1:{local[name]}" for name, port in ports.items()}
        swaps[container["volumeMounts"][0]["mountPath"]] = str(folder)
        swaps[container["volumeMounts"][2]["mountPath"]] = str(folder)
        [history] = container["env"]
        command, *arguments = *container["args"], f"--history={history['value']}"
        assert command == "run"
        for old, new in swaps.items():
            arguments = [argument.replace(old, new) for argument in arguments]
        account = self.cluster.plane.service_account_kubeconfig(
            self.namespace, pod["serviceAccountName"]
        )
        running = scheduler(
            *arguments,
            on=self.cluster,
            kubeconfig=account,
            leader_elect=True,
            wait=False,
            **options,
        )
        running.http = Endpoint(local["metrics"])
        running.wait_ready()
        for probe in ("livenessProbe", "readinessProbe"):
            assert container[probe]["httpGet"]["port"] == "metrics"
            assert running.get(container[probe]["httpGet"]["path"]).ok
        return running
