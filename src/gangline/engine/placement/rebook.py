"""Books a gang on nodes that were chosen earlier, with every check but no search."""

from collections.abc import Iterable, Mapping

from gangline.engine.ledger.members import counted, lack
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.pools import mixes_models
from gangline.model.nodes import Topology


def rebook(gang: Gang, bookings: Mapping[PodInfo, Booking]) -> bool:
    """This books all of these pods, or none. They must make the gang whole."""
    if not all(map(gang.places, bookings)) or _mixes_models(gang, bookings):
        return False
    return gang.within_quota(lambda: _book(gang, bookings) and _is_whole(gang, bookings))


def proven(gang: Gang, bookings: Mapping[PodInfo, Booking] | None) -> dict[PodInfo, Booking] | None:
    """This returns what `rebook` would book, and books nothing."""
    with gang.ledger.trial() as trial:
        return trial.booked() if bookings and rebook(gang, bookings) else None


def _mixes_models(gang: Gang, bookings: Mapping[PodInfo, Booking]) -> bool:
    if gang.choice or gang.job.minimum < 2:  # a choice of pools is among the gang's filters
        return False
    rows: dict[Placer, list[int]] = {}
    for info, booking in bookings.items():
        rows.setdefault(gang.placer_of(info), []).append(booking.row)
    queues, settled = gang.state.queues, gang.cycle.lookahead
    return any(mixes_models(gang.job, *each, queues, settled) for each in rows.items())


def _book(gang: Gang, bookings: Mapping[PodInfo, Booking]) -> bool:
    left = list(bookings.items())
    while left:
        # Under affinity or spread, a node may open only once another pod has its place.
        later = []
        for info, booking in left:
            placer = gang.placer_of(info)
            if not placer.has_room(booking.row):
                return False
            if not placer.admits(info, booking.row):
                later.append((info, booking))
            elif not placer.book_like(info, booking):
                return False
        if len(later) == len(left):
            return False
        left = later
    return True


def _is_whole(gang: Gang, bookings: Mapping[PodInfo, Booking]) -> bool:
    begun = [each for each in gang.subgroups if any(info in bookings for info in each.members)]
    return (
        not lack(gang.job, counted(gang.job))
        and _in_one_domain(gang, gang.topology, gang.job.pods.values())
        and all(
            each.missing <= 0 and _in_one_domain(gang, each.policy.topology, each.members)
            for each in begun
        )
    )


def _in_one_domain(gang: Gang, wish: Topology | None, pods: Iterable[PodInfo]) -> bool:
    if wish is None:
        return True
    tree = gang.tree
    rows = {info.booking.row for info in pods if info.booking and info.placed}
    gang.cycle.budget.spend(5 + len(rows))
    return (limit := tree.limit(wish)) == tree.root.tier or any(
        rows <= domain.members and domain.tier <= limit for domain in tree.above(min(rows))
    )
