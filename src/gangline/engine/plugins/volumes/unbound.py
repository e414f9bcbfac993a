"""Where a claim that waits for its first pod can be served, and with what."""

from collections.abc import Container

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask
from gangline.engine.plugins.volumes.reach import within
from gangline.engine.plugins.volumes.supply import VolumeSupply
from gangline.model.nodes import Node
from gangline.model.pods import VolumeGrant
from gangline.model.quantity import spell
from gangline.model.selectors import equal_to
from gangline.model.volumes import CSIDriver, CSINode, StorageClass, Volume, VolumeClaim


class Unbound:
    """This finds a volume, or room to provision one, for a WaitForFirstConsumer claim."""

    def __init__(
        self, ledger: Ledger, supply: VolumeSupply, claim: VolumeClaim, rivals: list[VolumeClaim]
    ) -> None:
        """`rivals` are the pod's claims, this one too, whose volumes would all serve it."""
        self.claim, self._rivals = claim, rivals
        self._ledger, self._nodes, self._supply = ledger, ledger.nodes, supply
        self._class = ledger.all(StorageClass)[claim.traits.storage_class]
        self._kept = supply.kept_for(claim)
        driver = ledger.all(CSIDriver).get(self._class.driver)
        self._metered = bool(driver and driver.reports_capacity and claim.size)

    def possible(self) -> Mask:
        """No fewer nodes than `open` gives, whatever is booked."""
        claim = self.claim
        if self._kept:
            return within(self._nodes, self._kept.reach)
        if claim.selected_node and not claim.traits.many_nodes:
            return self._only(claim.selected_node)
        stock = self._supply.stock(self._class.key)
        return (stock.layout.count(stock.serving(claim)) > 0) | self._allowed()

    def candidates(self) -> Mask | None:
        """Which of its class's free volumes would serve, or None if it need not take one."""
        if self._kept or self._class.driver or self._supply.held(self.claim):
            return None
        return self._supply.stock(self._class.key).serving(self.claim)

    def open(self) -> tuple[Mask, str]:
        """The nodes where the pod can have the claim now, and what the others are."""
        claim, grant = self.claim, self._supply.held(self.claim)
        volume = self._ledger.all(Volume).get(grant.volume) if grant else self._kept
        if volume:
            text = f"out of reach of volume {volume.key}, which claim {claim.key} is to get"
            return within(self._nodes, volume.reach), text
        if node := grant.node if grant else claim.selected_node:
            text = f"away from {node}, where claim {claim.key} is provisioned"
            if grant and claim.traits.many_nodes:
                return self._around(node), text
            return self._only(node) & (True if grant else self._provisionable()), text
        stock = self._supply.stock(self._class.key)
        wanted = sum(not self._supply.held(rival) for rival in self._rivals)
        enough = stock.layout.count(stock.serving(claim) & stock.untaken) >= wanted
        return enough | self._provisionable(), self._lack()

    def choose(self, row: int, spoken_for: Container[str]) -> VolumeGrant | None:
        """The smallest free volume that serves, or else a new one. The node must be open."""
        claim, name = self.claim, self._class.key
        if grant := self._supply.held(claim):
            return grant
        if self._kept:
            return VolumeGrant(claim.key, claim.uid, name, volume=self._kept.key)
        if not claim.selected_node:
            stock = self._supply.stock(name)
            for i in stock.layout.at(row, stock.serving(claim) & stock.untaken):
                if stock.volumes[i].key not in spoken_for:
                    return VolumeGrant(claim.key, claim.uid, name, volume=stock.volumes[i].key)
        if not self._allowed()[row]:
            return None
        pool = ""
        if self._metered:
            pools = self._supply.pools(name)
            if not (roomy := pools.layout.at(row, pools.left >= claim.size)):
                return None
            pool = pools.keys[roomy[0]]
        return VolumeGrant(claim.key, claim.uid, name, "", self._nodes.names[row], pool, claim.size)

    def _allowed(self) -> Mask:
        reach = self._class.reach if self._class.driver else ()
        return self._nodes.cached(("class reach", reach), lambda: within(self._nodes, reach))

    def _provisionable(self) -> Mask:
        if not self._metered:
            return self._allowed()
        pools = self._supply.pools(self._class.key)
        return self._allowed() & (pools.layout.count(pools.left >= self.claim.size) > 0)

    def _only(self, node: str) -> Mask:
        mask = np.zeros(self._nodes.size, bool)
        if node in self._nodes.rows:
            mask[self._nodes.rows[node]] = True
        return mask

    def _around(self, name: str) -> Mask:
        """Where a volume for many nodes should be usable, once provisioned for this one.

        Holding the others to that node until then would keep a large gang from ever starting.
        """
        node, drivers = self._ledger.all(Node).get(name), self._ledger.all(CSINode).get(name)
        keys = drivers.topology.get(self._class.driver, ()) if drivers else ()
        labels = {key: node.labels[key] for key in keys if node and key in node.labels}
        return self._allowed() & self._nodes.matching(equal_to(labels))

    def _lack(self) -> str:
        claim, storage_class = self.claim, self._class
        text = f"with no free volume of class {storage_class.key} for claim {claim.key}"
        text += f" ({spell('storage', claim.size)})"
        if not storage_class.driver:
            return text
        causes = ["outside the class's allowed topologies"] if storage_class.reach else []
        causes += ["without the capacity to provision one"] if self._metered else []
        return f"{text}, and {' or '.join(causes)}"
