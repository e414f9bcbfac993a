"""A whole sandbox: a control plane, Gangline's definitions and rights, and simulated nodes."""

import asyncio
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gangline import manifests
from gangline.formats.kinds import NODE
from gangline.model import api
from gangline.model.api import Json
from gangline.sandbox import binaries, bulk, device_plugin, devices, kubelets
from gangline.sandbox.control_plane import CONTROLLER_MANAGER, DRA_GATES, ControlPlane, offered
from gangline.sandbox.errors import SandboxError

ACCOUNT = ("gangline-system", "gangline")

_NODES_PER_RACK = 4
_RACKS_PER_ZONE = 4
_SIGNATURE = b"# Written by gangline sandbox, which may replace or remove it.\n"


@dataclass(frozen=True)
class Sandbox:
    plane: ControlPlane
    scheduler_kubeconfig: Path
    kubelets: Future[None]

    def wait(self) -> None:
        """Blocks for as long as every part is alive."""
        while not self.kubelets.done():
            self.plane.check()
            time.sleep(0.5)


@contextmanager
def start(
    nodes: int,
    gpus: int,
    behaviour: kubelets.Behaviour,
    programs: Path | None = None,
    dra: bool = False,
) -> Iterator[Sandbox]:
    programs = binaries.locate(programs)
    with ControlPlane(programs, gates=offered(programs, DRA_GATES)) as plane:
        # Definitions first: the garbage collector is slow to notice later ones.
        roles = *manifests.rbac(ACCOUNT[0]), *manifests.user_roles()
        plane.install([*manifests.crds(), *map(_for_helm_too, roles)])
        plane.start(CONTROLLER_MANAGER)
        shared = behaviour.device_plugin is not None
        objects = dra_nodes(nodes, gpus) if dra else (node(i, gpus, shared) for i in range(nodes))
        creations = (api.post(plane.api.kind_of(each).path(), each) for each in objects)
        asyncio.run(bulk.send_all(plane.kubeconfig, creations))
        with kubelets.in_thread(plane.kubeconfig, behaviour) as served:
            yield Sandbox(plane, plane.service_account_kubeconfig(*ACCOUNT), served)


def _for_helm_too(manifest: Json) -> Json:
    """`helm install gangline` takes over only the objects that are marked as that release's."""
    meta = manifest["metadata"]
    labels = meta.get("labels", {}) | {"app.kubernetes.io/managed-by": "Helm"}
    release = {
        "meta.helm.sh/release-name": "gangline",
        "meta.helm.sh/release-namespace": ACCOUNT[0],
    }
    return manifest | {"metadata": meta | {"labels": labels, "annotations": release}}


def node(index: int, gpus: int = 8, shared: bool = False) -> Json:
    name, rack = f"node-{index}", index // _NODES_PER_RACK
    labels = {
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": "linux",
        "topology.kubernetes.io/zone": f"zone-{rack // _RACKS_PER_ZONE}",
        "sandbox.gangline.io/rack": f"rack-{rack}",
    }
    room = {"cpu": "96", "memory": "1Ti", "ephemeral-storage": "4Ti", "pods": "110"}
    metadata = {"name": name, "labels": labels}
    if gpus:
        room[device_plugin.GPU] = str(gpus * device_plugin.SLOTS if shared else gpus)
        if shared:
            metadata["annotations"] = device_plugin.registration(name, gpus)
    ready = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
    status = {"capacity": room, "allocatable": room, "conditions": [ready]}
    return NODE.typed(metadata=metadata, status=status)


def dra_nodes(count: int, gpus: int = 8) -> Iterator[Json]:
    """Nodes whose GPUs come from a DRA driver, with its class and slices."""
    yield devices.device_class()
    for index in range(count):
        yield (bare := node(index, gpus=0))
        yield from devices.slices(bare["metadata"]["name"], gpus)


def check_replaceable(path: Path) -> None:
    """Raise unless the path is free, or holds a kubeconfig that a sandbox left behind."""
    if not os.path.lexists(path):
        return
    with suppress(OSError):
        if path.is_file() and not path.is_symlink() and path.read_bytes().startswith(_SIGNATURE):
            return
    raise SandboxError(f"{path} exists, and no sandbox wrote it; name another file")


@contextmanager
def exported(kubeconfig: Path, path: Path) -> Iterator[Path]:
    """A private copy of a kubeconfig, removed afterwards unless someone has changed it."""
    content = _SIGNATURE + kubeconfig.read_bytes()
    check_replaceable(path)
    try:
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
    except OSError as error:
        raise SandboxError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield path
    finally:
        with suppress(OSError):
            if path.read_bytes() == content:
                path.unlink()
