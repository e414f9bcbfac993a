"""Which claims and disks are in use on each node, and how many attachments that makes."""

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask
from gangline.model.containers import tally_in
from gangline.model.quantity import add
from gangline.model.volumes import (
    Attachment,
    CSIDriver,
    CSINode,
    Mount,
    StorageClass,
    Volume,
    VolumeAttachment,
    VolumeClaim,
)


class VolumeUsage:
    """This index tracks the volumes in use on each node, against its CSINode attach limits."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.users: dict[str, dict[int, int]] = {}  # pods, by a mount's key and by row
        self.writers: dict[str, dict[int, int]] = {}  # those whose mount is exclusive
        self.limited: dict[str, int] = {}  # how many nodes have a limit, by driver
        self._attached: dict[str, dict[str, VolumeAttachment]] = {}  # by node
        # Only a pod that needs a slot pays for counting them, and only where something changed.
        self._stale: set[int] = set()
        self._all_stale = False
        self._in_use: dict[int, frozenset[Attachment]] = {}  # by row
        self._awaited: dict[str, set[int]] = {}  # the rows that were counted without a volume
        self._has_limit = ledger.nodes.columns()
        self._slots = ledger.nodes.columns()
        self._installed = ledger.nodes.columns()

    def count(self, mount: Mount, row: int, sign: int) -> None:
        tally_in(self.users, mount.key, row, sign)
        if mount.exclusive:
            tally_in(self.writers, mount.key, row, sign)
        self._stale.add(row)

    def claim_changed(self, key: str) -> None:
        self._stale.update(self.users.get(key, ()))

    def node_changed(self, name: str) -> None:
        if name in self._ledger.nodes.rows:
            self._stale.add(self._ledger.nodes.rows[name])

    def volume_came(self, volume: Volume) -> None:
        self._stale.update(self._awaited.pop(volume.key, ()))

    def all_changed(self) -> None:
        self._all_stale = True

    def drivers_changed(self, drivers: CSINode, sign: int) -> None:
        add(self.limited, dict.fromkeys(drivers.limits, 1), sign)
        self.node_changed(drivers.key)

    def attached_changed(self, attached: VolumeAttachment, sign: int) -> None:
        here = self._attached.setdefault(attached.node, {})
        if sign > 0:
            here[attached.key] = attached
        else:
            del here[attached.key]
            if not here:
                del self._attached[attached.node]
        self.node_changed(attached.node)

    def attachment(self, mount: Mount) -> Attachment | None:
        """A claim that has no volume yet counts against the driver that would provision it."""
        ledger = self._ledger
        claim = None if mount.inline else ledger.all(VolumeClaim).get(mount.key)
        if claim is None:
            return mount.attachment
        if volume := ledger.all(Volume).get(claim.volume):
            return volume.attachment
        storage_class = ledger.all(StorageClass).get(claim.traits.storage_class)
        return Attachment(storage_class.driver, claim.key) if storage_class else None

    def is_required(self, driver: str) -> bool:
        known = self._ledger.all(CSIDriver).get(driver)
        return known is not None and known.required

    def lacking(self, driver: str) -> Mask:
        """This returns the nodes whose CSINode does not list the driver."""
        self._catch_up()
        lacking: Mask = self._installed.open(driver) == 0
        return lacking

    def _catch_up(self) -> None:
        for row in range(self._ledger.nodes.size) if self._all_stale else self._stale:
            self._recount(row)
        self._stale, self._all_stale = set(), False

    def full(self, driver: str, wanted: set[Attachment]) -> Mask:
        """The nodes with too few slots for those of these attachments that they lack."""
        self._catch_up()
        slots = self._slots[driver]
        full = (self._has_limit[driver] > 0) & (slots < len(wanted))
        for row in np.flatnonzero(full).tolist():
            if not wanted.isdisjoint(self._in_use[row]):
                full[row] = len(wanted - self._in_use[row]) > max(slots.item(row), 0)
        return full

    def _recount(self, row: int) -> None:
        ledger = self._ledger
        for column in (*self._has_limit.values(), *self._installed.values()):
            column[row] = 0
        drivers = ledger.all(CSINode).get(ledger.nodes.names[row])
        if drivers:
            for driver in drivers.drivers:
                self._installed.open(driver)[row] = 1
        if drivers is None or not drivers.limits:
            self._in_use.pop(row, None)
            return
        mounts = [mount for info in ledger.pods_on_node.get(row, ()) for mount in info.pod.mounts]
        in_use = self._in_use[row] = frozenset(filter(None, map(self.attachment, mounts)))
        # Volumes stay attached for a while after their pods have gone.
        attached = [each.volume for each in self._attached.get(drivers.key, {}).values()]
        claims, volumes = ledger.all(VolumeClaim), ledger.all(Volume)
        lingering = {volumes[name].attachment for name in attached if name in volumes}
        taken = [attachment.driver for attachment in lingering | in_use if attachment]
        for name in (*attached, *(claims[m.key].volume for m in mounts if m.key in claims)):
            if name and name not in volumes:
                self._awaited.setdefault(name, set()).add(row)
        for driver, limit in drivers.limits.items():
            self._has_limit.open(driver)[row] = 1
            self._slots.open(driver)[row] = limit - taken.count(driver)
