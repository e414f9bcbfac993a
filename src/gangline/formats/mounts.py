"""The volumes in a pod's spec, and the disk types that are built into Kubernetes."""

from collections.abc import Iterator
from functools import lru_cache

from gangline.formats.wire import Meta, Wire
from gangline.model.volumes import Attachment, Mount

# Built-in provisioners whose volumes are attached by a CSI driver.
MIGRATED = {
    "kubernetes.io/aws-ebs": "ebs.csi.aws.com",
    "kubernetes.io/gce-pd": "pd.csi.storage.gke.io",
    "kubernetes.io/azure-disk": "disk.csi.azure.com",
    "kubernetes.io/cinder": "cinder.csi.openstack.org",
    "kubernetes.io/portworx-volume": "pxd.portworx.com",
}


class _Disk(Wire, rename={"volume_id": "volumeID", "disk_uri": "diskURI"}):
    volume_id: str = ""
    disk_uri: str = ""


class _Shareable(Wire):
    read_only: bool = False
    pd_name: str = ""
    iqn: str = ""
    monitors: tuple[str, ...] = ()
    pool: str = "rbd"
    image: str = ""


class Disks(Wire):
    """The sources that a pod's volume and a PersistentVolume have in common."""

    aws_elastic_block_store: _Disk | None = None
    gce_persistent_disk: _Shareable | None = None
    azure_disk: _Disk | None = None
    cinder: _Disk | None = None
    portworx_volume: _Disk | None = None

    def attachment(self) -> Attachment | None:
        disks = (
            self.aws_elastic_block_store,
            self.gce_persistent_disk,
            self.azure_disk,
            self.cinder,
            self.portworx_volume,
        )
        for driver, disk in zip(MIGRATED.values(), disks, strict=True):
            if isinstance(disk, _Shareable):
                return Attachment(driver, disk.pd_name)
            if disk:
                return Attachment(driver, disk.volume_id or disk.disk_uri)
        return None


class _ClaimName(Wire):
    claim_name: str = ""


class _Ephemeral(Wire):
    volume_claim_template: Wire | None = None  # so that a pod from a snapshot is still valid


class PodVolume(Disks):
    name: str = ""
    persistent_volume_claim: _ClaimName | None = None
    ephemeral: _Ephemeral | None = None
    iscsi: _Shareable | None = None
    rbd: _Shareable | None = None


def read(meta: Meta, volumes: tuple[PodVolume, ...]) -> tuple[Mount, ...]:
    mounts: dict[str, Mount] = {}
    for volume in volumes:
        if volume.persistent_volume_claim:
            mount = _claim(meta.namespace, volume.persistent_volume_claim.claim_name)
            mounts.setdefault(mount.key, mount)
        elif volume.ephemeral:
            key = f"{meta.key}-{volume.name}"
            mounts[key] = Mount(key, ephemeral=True)
        # Nearly every pod has a token or a ConfigMap, and comparing is the quickest way past it.
        elif volume != PodVolume(name=volume.name):
            mounts |= {m.key: m for m in _disks(volume) if m.exclusive or m.key not in mounts}
    return tuple(mounts.values())


@lru_cache(maxsize=1024)
def _claim(namespace: str, name: str) -> Mount:
    """The pods that share a claim share this too."""
    return Mount(f"{namespace}/{name}")


def _disks(volume: PodVolume) -> Iterator[Mount]:
    if attachment := volume.attachment():
        google = volume.gce_persistent_disk
        exclusive = not google.read_only if google else bool(volume.aws_elastic_block_store)
        key = f"disk {attachment.handle} of {attachment.driver}"
        yield Mount(key, inline=True, exclusive=exclusive, attachment=attachment)
    if iscsi := volume.iscsi:
        yield Mount(f"iSCSI target {iscsi.iqn}", inline=True, exclusive=not iscsi.read_only)
    if rbd := volume.rbd:
        for monitor in rbd.monitors:
            key = f"RBD image {rbd.pool}/{rbd.image} at {monitor}"
            yield Mount(key, inline=True, exclusive=not rbd.read_only)
