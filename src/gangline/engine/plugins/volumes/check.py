"""The volumes of a job's pods, during one decision. Each pod has its own claims."""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum, auto

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import UNLIMITED, Allocator, Filter, Obstacle
from gangline.engine.plugins.volumes.reach import in_zones, within
from gangline.engine.plugins.volumes.supply import VolumeSupply
from gangline.engine.plugins.volumes.unbound import Unbound
from gangline.engine.plugins.volumes.usage import VolumeUsage
from gangline.engine.work import Budget
from gangline.model.pods import Grant, VolumeGrant
from gangline.model.reasons import Reason, Topic
from gangline.model.selectors import describe
from gangline.model.volumes import Attachment, CSIDriver, Mount, StorageClass, Volume, VolumeClaim
from gangline.model.wording import count


class Gain(Enum):
    """The first half of a topic. The second says of what."""

    SUPPLY = auto()  # a class has more volumes or capacity
    SLOTS = auto()  # a driver may attach more on some node
    DRIVER = auto()  # some node lists a driver
    UNUSED = auto()  # a pod has let go of a claim or a disk


class VolumeNeeds:
    """This holds one pod's mounts. All of its claims exist, and are bound or wait for a pod."""

    def __init__(
        self, ledger: Ledger, supply: VolumeSupply, usage: VolumeUsage, info: PodInfo
    ) -> None:
        self._ledger, self._usage = ledger, usage
        self._fixed: list[Obstacle] = []
        self._guarded: list[Mount] = []
        self._attachments: dict[str, set[Attachment]] = {}
        self.topics: list[Topic] = []
        waiting: list[VolumeClaim] = []
        for mount in info.pod.mounts:
            claim = None if mount.inline else ledger.all(VolumeClaim)[mount.key]
            if claim is None or claim.traits.single_pod:
                self._guarded.append(mount)
                self.topics.append((Gain.UNUSED, mount.key))
            if (attachment := usage.attachment(mount)) and attachment.driver in usage.limited:
                self._attachments.setdefault(attachment.driver, set()).add(attachment)
                self.topics.append((Gain.SLOTS, attachment.driver))
            if attachment and usage.is_required(driver := attachment.driver):
                text = f"without the CSI driver {driver}"
                self._fixed.append(Obstacle(usage.lacking(driver), Reason.VOLUME_ELSEWHERE, text))
                self.topics += ((CSIDriver, driver), (Gain.DRIVER, driver))
            if claim and claim.bound:
                self._fixed += self._pins(mount, ledger.all(Volume)[claim.volume])
                self.topics += ((VolumeClaim, claim.key), (Volume, claim.volume))
            elif claim:
                waiting.append(claim)
                name = claim.traits.storage_class
                self.topics += ((VolumeClaim, claim.key), (VolumeClaim, claim.uid))
                self.topics += ((StorageClass, name), (Gain.SUPPLY, name))
        # The smallest claim picks first, as it does with kube-scheduler.
        waiting.sort(key=lambda claim: claim.size)
        self.unbound = [
            Unbound(ledger, supply, claim, _rivals(supply, claim, waiting)) for claim in waiting
        ]

    @property
    def single_pod_claims(self) -> list[str]:
        return [mount.key for mount in self._guarded if not mount.inline]

    def _pins(self, mount: Mount, volume: Volume) -> Iterator[Obstacle]:
        nodes, whose = self._ledger.nodes, f"volume {volume.key} of claim {mount.key}"
        if volume.reach is not None:
            text = f"not matching the node affinity of {whose}"
            yield Obstacle(~within(nodes, volume.reach), Reason.VOLUME_ELSEWHERE, text)
        if volume.zones and not mount.ephemeral:
            text = f"outside the zone of {whose} ({describe(volume.zones)})"
            yield Obstacle(~in_zones(nodes, volume.zones), Reason.VOLUME_ELSEWHERE, text)

    def possible(self) -> Mask:
        mask = _clear_of(self._fixed, self._ledger.nodes.present)
        for unbound in self.unbound:
            mask &= unbound.possible()
        return mask

    def obstacles(self) -> Iterator[Obstacle]:
        yield from self._fixed
        for unbound in self.unbound:
            opened, text = unbound.open()
            yield Obstacle(~opened, Reason.NO_VOLUME, text)
        for mount in self._guarded:
            yield from self._rivalry(mount)
        for driver, wanted in self._attachments.items():
            text = f"at the limit of volumes that {driver} can attach"
            yield Obstacle(self._usage.full(driver, wanted), Reason.ATTACH_LIMIT, text)

    def _rivalry(self, mount: Mount) -> Iterator[Obstacle]:
        usage, nodes = self._usage, self._ledger.nodes
        rows = (usage.writers if mount.inline and not mount.exclusive else usage.users).get(
            mount.key
        )
        if rows and mount.inline:
            mask = np.zeros(nodes.size, bool)
            mask[list(rows)] = True
            yield Obstacle(mask, Reason.VOLUME_IN_USE, f"where another pod uses {mount.key}")
        elif rows:
            pods = (info.pod for row in rows for info in self._ledger.pods_on_node[row])
            user = min(pod.name for pod in pods if any(m.key == mount.key for m in pod.mounts))
            text = f"ruled out while pod {user} uses claim {mount.key}, which is ReadWriteOncePod"
            yield Obstacle(nodes.present, Reason.VOLUME_IN_USE, text)

    def choose(self, row: int) -> tuple[VolumeGrant, ...] | None:
        grants: list[VolumeGrant] = []
        for unbound in self.unbound:
            grant = unbound.choose(row, [grant.volume for grant in grants])
            if grant is None:
                return None
            grants.append(grant)
        return tuple(grants)

    def vetoes(self, opened: Mask, budget: Budget) -> Iterator[Obstacle]:
        """Counting settles claims that differ only in size. Others of a class may still clash."""
        traits = {unbound.claim.traits for unbound in self.unbound}
        if len(traits) > len({each.storage_class for each in traits}):
            mask = np.zeros(len(opened), bool)
            for row in np.flatnonzero(opened).tolist():
                budget.spend(15 * len(self.unbound))
                mask[row] = not self.choose(row)
            claims = ", ".join(unbound.claim.key for unbound in self.unbound)
            yield Obstacle(mask, Reason.NO_VOLUME, f"with too few free volumes for claims {claims}")


def _rivals(
    supply: VolumeSupply, claim: VolumeClaim, claims: list[VolumeClaim]
) -> list[VolumeClaim]:
    return [
        other
        for other in claims
        if other.traits == claim.traits
        and other.size >= claim.size
        and not (other.selected_node or supply.kept_for(other))
    ]


def _clear_of(obstacles: Iterable[Obstacle], nodes: Mask) -> Mask:
    mask = nodes.copy()
    for obstacle in obstacles:
        mask &= ~obstacle.nodes
    return mask


def _left_out(pods: list[VolumeNeeds]) -> int:
    """At least how many of these pods find no volume, wherever the others go."""
    sharers = Counter(key for pod in pods for key in pod.single_pod_claims)
    least = max(sharers.values(), default=1) - 1
    users = Counter(each.claim.key for pod in pods for each in pod.unbound)
    serving: dict[str, Mask] = {}  # by class, for claims that can only have a free volume
    asked: dict[str, Counter[VolumeNeeds]] = {}
    for pod in pods:
        for each in pod.unbound:
            if users[each.claim.key] == 1 and (volumes := each.candidates()) is not None:
                name = each.claim.traits.storage_class
                serving[name] = serving.get(name, volumes) | volumes
                asked.setdefault(name, Counter())[pod] += 1
    for name, claims in asked.items():
        needed = np.cumsum(sorted(claims.values()))
        least = max(least, int(np.count_nonzero(needed > np.count_nonzero(serving[name]))))
    return least


class Volumes(Filter, Allocator):
    """This check keeps each pod on the nodes where it can have its volumes, and picks those."""

    personal = coupled = precise = True

    def __init__(self, ledger: Ledger, budget: Budget, needs: dict[PodInfo, VolumeNeeds]) -> None:
        self._budget = budget
        self._nodes, self._needs = ledger.nodes, needs
        self._room = np.zeros(ledger.nodes.size, np.int64)
        self._freedom: dict[PodInfo, int] = {}
        for info, own in needs.items():
            self._spend_on(info)
            self._room += (possible := own.possible())
            self._freedom[info] = int(np.count_nonzero(possible))
        tied = min(needs, key=lambda info: (self._freedom[info], info.pod.name), default=None)
        if tied and self._freedom[tied] < np.count_nonzero(ledger.nodes.present):
            claims = ", ".join(mount.key for mount in tied.pod.mounts if not mount.inline)
            nodes = count(self._freedom[tied], "node")
            self.rationing = (
                f"volumes limit its pods, such as {tied.pod.name} to {nodes} ({claims})"
            )
        self._limit = len(needs) - _left_out(list(needs.values())) if len(needs) > 1 else UNLIMITED
        self.wake = tuple({topic: None for own in needs.values() for topic in own.topics})

    def _spend_on(self, info: PodInfo) -> None:
        unbound = len(self._needs[info].unbound)
        self._budget.spend((len(info.pod.mounts) + 3 * unbound) * (4 + self._nodes.size // 500))

    def room(self, rows: Rows) -> Vector:
        return self._room[rows]

    def ceiling(self) -> Vector:
        return self._room

    def limit(self) -> int:
        return self._limit

    def freedom(self, info: PodInfo) -> int:
        return self._freedom[info]

    def gate(self, info: PodInfo) -> Mask:
        self._spend_on(info)
        return _clear_of(self._needs[info].obstacles(), self._nodes.present)

    def admits(self, sample: PodInfo, row: int) -> bool:
        # Where only other members' volumes are, the sample must not speak for them.
        return super().admits(sample, row) or not self._needs[sample].possible()[row]

    def choose(self, info: PodInfo, row: int) -> tuple[Grant, ...] | None:
        self._spend_on(info)
        return self._needs[info].choose(row)

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        yield from self._needs[info].obstacles()
        yield from self._needs[info].vetoes(self.gate(info), self._budget)
