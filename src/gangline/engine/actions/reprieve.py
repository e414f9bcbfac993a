"""Puts back every removed pod that the gang can do without, dearest first."""

import math
from collections.abc import Callable

from gangline.engine.actions.removal import Bundle, Removal
from gangline.engine.ledger.domains import Domain
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.rebook import proven
from gangline.engine.work import MILLISECOND

_PROOFS = 256  # whole placements that are tried, for a gang that is cheap to place
_MOVING = 25 * MILLISECOND  # spent on whole placements for any other gang

Bookings = dict[PodInfo, Booking]


class Reprieve:
    """Holds a placement that is proven for the pods now removed, whenever the budget may end."""

    def __init__(
        self, gang: Gang, removal: Removal, region: Domain | None, bookings: Bookings
    ) -> None:
        self._gang, self._ledger, self._budget = gang, gang.ledger, gang.cycle.budget
        self._removal, self._region = removal, region
        self._proofs = _PROOFS
        self.bookings = bookings

    def run(self, moving: bool = True) -> Bookings:
        """With `moving`, a victim is also reprieved if the gang can go elsewhere instead."""
        simple = self._gang.simple
        if not (simple and moving):
            with self._budget.portion(math.inf):
                if not self._node_by_node():
                    self._each(self._fits_in_place)
        if moving:
            with self._budget.portion(math.inf if simple else _MOVING):
                self._each(self._fits_anywhere)
        return self.bookings

    def _node_by_node(self) -> bool:
        """This reprieves all whose own nodes have room, and then proves the placement once.

        It fails, and reprieves nobody, if some of them matter from afar: by anti-affinity or quota.
        """
        ledger, removal, bookings = self._ledger, self._removal, dict(self.bookings)
        before, found = list(removal.removed), None
        on_node: dict[int, list[PodInfo]] = {}
        for info, booking in bookings.items():
            on_node.setdefault(booking.row, []).append(info)

        def fits_on_its_nodes(bundle: Bundle) -> bool:
            rows = {info.booking.row for info in bundle if info.booking}
            pods = [info for row in sorted(rows & on_node.keys()) for info in on_node[row]]
            with ledger.trial() as trial:
                for info in pods:
                    placer, booking = self._gang.placer_of(info), bookings[info]
                    if not (placer.has_room(booking.row) and placer.book_like(info, booking)):
                        return False
                bookings.update(trial.booked())
            return True

        try:
            self._each(fits_on_its_nodes)
            found = (
                self.bookings
                if len(removal.removed) == len(before)
                else proven(self._gang, bookings)
            )
        finally:
            if found is None:
                removal.remove([info for info in before if info not in removal.removed])
        self.bookings = found or self.bookings
        return found is not None

    def _fits_in_place(self, _: Bundle) -> bool:
        found = proven(self._gang, self.bookings)
        self.bookings = found or self.bookings
        return found is not None

    def _fits_anywhere(self, bundle: Bundle) -> bool:
        if not (self._gang.could_fit(self._region) and (self._proofs > 0 or self._apart(bundle))):
            return False
        self._proofs -= 1
        found = self._gang.prove(self._region)
        self.bookings = found or self.bookings
        return found is not None

    def _apart(self, bundle: Bundle) -> bool:
        """This guesses that the placement in hand survives the bundle's return."""
        self._budget.spend(len(self.bookings) // 8)
        rows = {info.booking.row for info in bundle if info.booking}
        return rows.isdisjoint(booking.row for booking in self.bookings.values())

    def _each(self, fits: Callable[[Bundle], bool]) -> None:
        """This offers each bundle its room back, and several at once while that succeeds."""
        removal = self._removal

        def reprieve(bundle: Bundle) -> bool:
            stays = False
            removal.put_back(bundle)
            try:
                self._budget.spend(5)
                stays = not removal.candidates.tears(bundle) and fits(bundle)
            finally:
                if not stays:
                    removal.remove(bundle)
            return stays

        bundles = ([info for info in b if info in removal.removed] for b in removal.bundles)
        left = [bundle for bundle in bundles if bundle]
        # Bundles of one gang come back in the reverse of their going, so that it is never torn.
        dearest = {b[0].job: removal.cost(b) for b in sorted(left, key=len)}
        left.sort(key=lambda bundle: dearest[bundle[0].job])
        batch = 1
        while left:
            reprieved = reprieve([info for bundle in left[-batch:] for info in bundle])
            if reprieved or batch == 1:
                del left[-batch:]
            batch = batch * 2 if reprieved else 1
        # A gang that went whole may have pods enough elsewhere to live on.
        for job in dearest:
            if job.group and not job.placed and len(job.pods) > job.minimum:
                gone = [info for info in job.pods.values() if info in removal.removed]
                used = {booking.row for booking in self.bookings.values()}
                clear = [info for info in gone if removal.removed[info].row not in used]
                if clear and reprieve(clear):
                    for info in gone:
                        if info in removal.removed:
                            reprieve([info])
