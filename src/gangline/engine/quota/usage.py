"""What each queue holds, with all the queues below it. Idle queues cost nothing here."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Account
from gangline.engine.quota.hierarchy import Hierarchy
from gangline.model.groups import Queue
from gangline.model.policy import ROOT
from gangline.model.quantity import add, base_of


class Usage(Hierarchy, ABC):
    """It reads the ledger's accounts as they are, so it is right inside a trial too."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._ledger = ledger
        self._accounts: dict[str, list[Account]] = {}
        self._busy: dict[str, dict[str, Queue]] = {}
        self._indexed = -1
        self._all_claimed: dict[str, int] = {}
        self._claimed_at = -1, -1

    @property
    @abstractmethod
    def capacity(self) -> dict[str, int]:
        """The queues have this to share."""

    def _index(self) -> None:
        self._indexed, self._accounts = self._ledger.accounts_version, {}
        self._busy = self.branches(self._ledger.accounts)
        for name, accounts in self._ledger.accounts.items():
            for each in self.ancestry(name):
                self._accounts.setdefault(each, []).extend(accounts.values())

    def accounts(self, name: str) -> Collection[Account]:
        """These are the accounts of a queue and of all queues below it."""
        if not self.children.get(name, True):
            return self._ledger.accounts.get(name, {}).values()
        if self._indexed != self._ledger.accounts_version:
            self._index()
        return self._accounts.get(name, ())

    def busy_children(self, name: str) -> dict[str, Queue]:
        """These children have jobs, or have queues with jobs below them."""
        if self._indexed != self._ledger.accounts_version:
            self._index()
        return self._busy.get(name, {})

    def used(self, name: str, resource: str, settled: bool = False) -> int:
        """With `settled`, this is the use as it will be once the leaving pods have gone."""
        return sum([account.holds(resource, settled) for account in self.accounts(name)])

    def claimed(self, name: str, resource: str) -> int:
        """This counts against the queue's share: its pods, and the room cleared for more.

        A reservation does not, as its gang may wait for long and may be larger than the share.
        """
        if name == ROOT:  # each job that waits asks this, of every account in the cluster
            if self._claimed_at != (at := (self._ledger.touched.mark, self._ledger.version)):
                self._claimed_at, self._all_claimed = at, {}
            if resource not in self._all_claimed:
                self._all_claimed[resource] = self._claimed(name, resource)
            return self._all_claimed[resource]
        return self._claimed(name, resource)

    def _claimed(self, name: str, resource: str) -> int:
        return sum([account.claims(resource) for account in self.accounts(name)])

    def placed(self, name: str, resource: str) -> int:
        """This returns what evictions could free, so it leaves out leaving and nominated pods."""
        return sum(
            [a.holds(resource, True) - a.nominated.get(resource, 0) for a in self.accounts(name)]
        )

    def allocated(self, name: str) -> dict[str, int]:
        """This returns what the queue's placed pods hold, also in each pool that has a quota."""
        total: dict[str, int] = {}
        for account in self.accounts(name):
            add(total, account.used)
            add(total, account.leaving, -1)
            add(total, account.nominated, -1)
        return {r: n for r, n in total.items() if base_of(r) == r or r in self.pooled}
