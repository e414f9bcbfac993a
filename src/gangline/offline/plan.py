"""Decides until nothing changes, taking binds as done and evicted pods as gone."""

from msgspec import Struct, field
from msgspec.structs import replace

from gangline.engine import Decision, Engine, PodInfo
from gangline.formats.documents import Document
from gangline.formats.hami.vendors import DEFAULT_VENDORS, Vendors
from gangline.model.api import Json
from gangline.model.policy import Policy
from gangline.model.provisioning import ProvisioningRequest
from gangline.model.reasons import Reason
from gangline.offline.loading.claims import release_claims
from gangline.offline.loading.lint import doubts
from gangline.offline.loading.load import load
from gangline.offline.windows import Window, report
from gangline.scheduler.messages import describe


class Binding(Struct):
    pod: str
    node: str
    devices: list[Json]
    job: str


class Eviction(Struct):
    pod: str
    beneficiary: str = field(name="for")
    why: str


class Move(Struct):
    """The pod is among the evictions too. Room is held for its successor."""

    pod: str
    origin: str = field(name="from")
    to: str
    beneficiary: str = field(name="for")


class Pending(Struct):
    pod: str
    reason: Reason
    message: str
    job: str


class CardFill(Struct):
    """A card that is shared, as it would be after the plan."""

    node: str
    id: str
    shares: int
    memory_mib: int = field(name="memoryMiB")
    total_memory_mib: int = field(name="totalMemoryMiB")
    cores: int
    total_cores: int = field(name="totalCores")


class Plan(Struct):
    bindings: list[Binding]
    evictions: list[Eviction]
    pending: list[Pending]
    notes: list[str]
    cards: list[CardFill]
    moves: list[Move] = []
    windows: list[Window] = []  # with the pods that each would hit, once the plan is carried out


def make(
    documents: list[Document], policy: Policy, now: float, vendors: Vendors = DEFAULT_VENDORS
) -> Plan:
    """Raises InvalidError."""
    loaded = load(documents, policy, now, vendors)
    plan = settle(loaded.engine, now, [*loaded.notes, *doubts(loaded)])
    plan.windows = [each for each in report(loaded.engine, now) if each.state != "Ended"]
    return plan


def settle(engine: Engine, now: float, notes: list[str]) -> Plan:
    placed: dict[PodInfo, None] = {}
    evictions: list[Eviction] = []
    moves: list[Move] = []
    acted = True
    while acted:  # the last round changes nothing, so each reason is true of the final state
        acted = False
        while decision := engine.decide(now):
            acted |= bool(decision.placed or decision.victims or decision.ungated)
            _lift_gates(engine, decision)
            placed.update(dict.fromkeys(decision.placed))
            moves += _moves(engine, decision)
            evictions += _evict(engine, decision)
        if acted:
            engine.reconsider()
    if engine.ledger.policy.provisioning or engine.ledger.all(ProvisioningRequest):
        engine.ask_for_nodes(now)
    node_of = engine.ledger.node_of
    bindings = [
        Binding(e.pod.key, node_of(e), engine.inventory.devices_of(e), e.job.name)
        for e in placed
        if e.placed
    ]
    pending = []
    for info in engine.ledger.pods.values():
        if info.waiting and not info.pod.placeholder and (refusal := engine.refusal(info)):
            message = describe(refusal, info.job)
            pending.append(Pending(info.pod.key, refusal.reason, message, info.job.name))
    return Plan(
        bindings, evictions, sorted(pending, key=lambda pod: pod.pod), notes, _cards(engine), moves
    )


def _lift_gates(engine: Engine, decision: Decision) -> None:
    for info in decision.ungated:
        engine.put_pod(replace(info.pod, gates=()))


def _moves(engine: Engine, decision: Decision) -> list[Move]:
    ledger = engine.ledger
    return [
        Move(info.pod.key, ledger.node_of(info), ledger.nodes.names[to.row], decision.job.name)
        for info, to in decision.moves.items()
    ]


def _evict(engine: Engine, decision: Decision) -> list[Eviction]:
    for info in decision.victims:
        take_away(engine, info)
    return [Eviction(e.pod.key, decision.job.name, why) for e, why in decision.victims.items()]


def carry_out(engine: Engine, decision: Decision, now: float) -> None:
    """Binds a decision's pods at once, and leaves its victims terminating until taken away."""
    _lift_gates(engine, decision)
    for info in decision.placed:
        assert info.booking
        pod = replace(info.pod, node=engine.ledger.node_of(info), grants=info.booking.grants)
        engine.put_pod(replace(pod, started=now, backfilled_until=decision.backfilled_until))
    for info in decision.victims:
        engine.put_pod(replace(info.pod, terminating=True))


def take_away(engine: Engine, info: PodInfo) -> None:
    engine.remove_pod(info.pod.uid)
    release_claims(engine, info.pod)


def _cards(engine: Engine) -> list[CardFill]:
    return [
        CardFill(
            node, card.id, load.slots, load.memory_mib, card.memory_mib, load.cores, card.cores
        )
        for node, card, load in engine.inventory.loads()
    ]
