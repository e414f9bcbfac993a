"""Decides until nothing changes, taking binds as done and evicted pods as gone."""

from msgspec import Struct, field

from gangline.engine.actions.attempt import Outcome
from gangline.engine.engine import Engine
from gangline.engine.inventory import devices_of
from gangline.engine.ledger.records import Entry
from gangline.engine.plugins.gpushare.plugin import CardRule
from gangline.formats.documents import Document
from gangline.formats.hami.vendors import DEFAULT_VENDORS, Vendors
from gangline.model.api import Json
from gangline.model.policy import Policy
from gangline.model.reasons import Reason
from gangline.offline.loading.claims import release_claims
from gangline.offline.loading.lint import doubts
from gangline.offline.loading.load import load
from gangline.scheduler.status.reports import describe


class Binding(Struct):
    pod: str
    node: str
    devices: list[Json]
    job: str


class Eviction(Struct):
    pod: str
    beneficiary: str = field(name="for")
    why: str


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


def make(
    documents: list[Document], policy: Policy, now: float, vendors: Vendors = DEFAULT_VENDORS
) -> Plan:
    """Raises InvalidError."""
    loaded = load(documents, policy, now, vendors)
    return settle(loaded.engine, now, [*loaded.notes, *doubts(loaded)])


def settle(engine: Engine, now: float, notes: list[str]) -> Plan:
    placed: dict[Entry, None] = {}
    evictions: list[Eviction] = []
    acted = True
    while acted:  # the last round changes nothing, so each reason is true of the final state
        acted = False
        while outcome := engine.decide(now):
            acted |= bool(outcome.placed or outcome.victims)
            placed.update(dict.fromkeys(outcome.placed))
            evictions += _evict(engine, outcome)
        if acted:
            engine.reconsider()
    node_of = engine.ledger.node_of
    bindings = [
        Binding(e.pod.key, node_of(e), devices_of(engine.ledger, e), e.job.name)
        for e in placed
        if e.placed
    ]
    pending = []
    for entry in engine.ledger.entries.values():
        if entry.waiting and (refusal := engine.refusal(entry)):
            message = describe(refusal, entry.job)
            pending.append(Pending(entry.pod.key, refusal.reason, message, entry.job.name))
    return Plan(
        bindings, evictions, sorted(pending, key=lambda pod: pod.pod), notes, _cards(engine)
    )


def _evict(engine: Engine, outcome: Outcome) -> list[Eviction]:
    for entry in outcome.victims:
        take_away(engine, entry)
    return [Eviction(e.pod.key, outcome.job.name, why) for e, why in outcome.victims.items()]


def take_away(engine: Engine, entry: Entry) -> None:
    engine.remove_pod(entry.pod.uid)
    release_claims(engine, entry.pod)


def _cards(engine: Engine) -> list[CardFill]:
    return [
        CardFill(
            node, card.id, load.slots, load.memory_mib, card.memory_mib, load.cores, card.cores
        )
        for node, card, load in engine.ledger.rule(CardRule).loads()
    ]
