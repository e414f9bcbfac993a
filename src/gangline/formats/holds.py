"""The RoomHold, in which the scheduler records held room for its standby and for `explain`."""

import math
from datetime import UTC, datetime
from hashlib import sha256

import msgspec

from gangline.formats import wire
from gangline.formats.wire import Object, Wire
from gangline.model.api import Json
from gangline.model.cards import Container, Share, Stage
from gangline.model.devices import Allocation, ClaimSpec, Result
from gangline.model.holds import Hold, HoldReason, Place, RoomHold
from gangline.model.pods import ClaimGrant, Grant, Held, Port, Shape, held_in

MOST_PLACES = 2000  # an object must stay well below a megabyte


class _Share(Wire):
    container: int
    stage: str
    card: str
    memory: int
    cores: int
    profile: str = ""
    span: tuple[int, int] | None = None


class _Device(Wire):
    id: tuple[str, str, str]
    consumed: dict[str, str] | None = None  # in billionths, which may not fit 64 bits


class _Place(Wire):
    name: str
    node: str
    until: datetime | None = None
    requests: dict[str, int] = {}
    charge: dict[str, int] = {}
    ports: tuple[Port, ...] = ()
    shares: tuple[_Share, ...] = ()
    devices: tuple[_Device, ...] = ()
    evictable: bool = True
    maker: str = ""


class _Spec(Wire):
    identity: str
    reason: HoldReason
    job: str
    queue: str
    until: datetime | None = None
    priority: int = 0
    since: int = 0
    began: int = 0
    places: tuple[_Place, ...] = ()
    backfilled_until: int = 0
    turn_until: int = 0


class HoldObject(Object, kw_only=True):
    spec: _Spec


def name_for(identity: str) -> str:
    return f"hold-{sha256(identity.encode()).hexdigest()[:20]}"


def read(source: HoldObject) -> RoomHold:
    spec = source.spec
    hold = Hold(
        key=spec.identity,
        reason=spec.reason,
        job=spec.job,
        queue=spec.queue,
        priority=spec.priority,
        since=spec.since,
        began=spec.began,
        backfilled_until=spec.backfilled_until,
        turn_until=spec.turn_until,
    )
    places = tuple(_read_place(each, spec.identity) for each in spec.places)
    return RoomHold(source.metadata.name, hold, places, wire.seconds(spec.until) or math.inf)


def _read_place(place: _Place, identity: str) -> Place:
    grants: list[Grant] = []
    if place.shares:
        grants.append(Held(tuple(map(_read_share, place.shares))))
    if place.devices:
        results = tuple(map(_read_device, place.devices))
        grants.append(ClaimGrant(f"{identity}/{place.name}", "", ClaimSpec(), Allocation(results)))
    namespace = identity.partition("/")[0]
    return Place(
        name=place.name,
        node=place.node,
        shape=Shape(namespace, place.requests, place.charge, ports=place.ports),
        charge=place.charge,
        grants=tuple(grants),
        evictable=place.evictable,
        maker=place.maker,
        until=wire.seconds(place.until) or math.inf,
    )


def _read_share(share: _Share) -> Share:
    container = Container(share.container, "", Stage[share.stage])
    return Share(container, share.card, share.memory, share.cores, share.profile, share.span)


def _read_device(device: _Device) -> Result:
    amounts = device.consumed
    consumed = None if amounts is None else tuple((r, int(n)) for r, n in sorted(amounts.items()))
    return Result("", device.id, consumed=consumed)


def observed(source: HoldObject) -> Json:
    spec: Json = msgspec.to_builtins(source.spec)
    return spec


def spec_of(record: RoomHold) -> Json:
    hold = record.hold
    spec = _Spec(
        hold.key,
        hold.reason,
        hold.job,
        hold.queue,
        _time(record.until),
        hold.priority,
        int(hold.since),
        int(hold.began),
        tuple(map(_write_place, record.places[:MOST_PLACES])),
        hold.backfilled_until,
        hold.turn_until,
    )
    written: Json = msgspec.to_builtins(spec)
    return written


def _write_place(place: Place) -> _Place:
    held = held_in(place.grants)
    shares = tuple(
        _Share(
            s.container.index,
            s.container.stage.name,
            s.card,
            s.memory_mib,
            s.cores,
            s.profile,
            s.span,
        )
        for s in (held.shares if held else ())
    )
    claims = (grant for grant in place.grants if isinstance(grant, ClaimGrant))
    devices = tuple(
        _Device(
            each.device, None if each.consumed is None else {r: str(n) for r, n in each.consumed}
        )
        for grant in claims
        for each in grant.allocation.results
        if not each.admin
    )
    return _Place(
        place.name,
        place.node,
        _time(place.until),
        dict(place.shape.requests),
        dict(place.charge),
        place.shape.ports,
        shares,
        devices,
        place.evictable,
        place.maker,
    )


def _time(seconds: float) -> datetime | None:
    return datetime.fromtimestamp(math.ceil(seconds), UTC) if seconds < math.inf else None
