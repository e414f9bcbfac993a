"""Kubernetes' own objects that rank and limit work: priority classes, budgets and quotas."""

import math
from typing import Any, Literal

from gangline.formats import wire
from gangline.formats.wire import LabelSelector, Meta, Object, Wire
from gangline.model.errors import InvalidError
from gangline.model.groups import CLASS_SCOPE, DisruptionBudget, PriorityClass, ResourceQuota
from gangline.model.quantity import LARGEST, Quantity, parse
from gangline.model.selectors import Requirement


class PriorityClassObject(Object):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


def read_priority_class(source: PriorityClassObject) -> PriorityClass:
    may_evict = source.preemption_policy != "Never"
    return PriorityClass(source.metadata.name, source.value, source.global_default, may_evict)


class _BudgetMeta(Meta):
    generation: int = 0


class _BudgetSpec(Wire):
    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None


class _BudgetStatus(Wire):
    disruptions_allowed: int | None = None
    observed_generation: int = 0
    disrupted_pods: dict[str, Any] = {}


class BudgetObject(Wire):
    metadata: _BudgetMeta
    spec: _BudgetSpec = _BudgetSpec()
    status: _BudgetStatus = _BudgetStatus()


def read_budget(source: BudgetObject) -> DisruptionBudget:
    meta, selector, status = source.metadata, source.spec.selector, source.status
    current = status.observed_generation >= meta.generation
    return DisruptionBudget(
        meta.key,
        None if selector is None else selector.read("spec.selector"),
        (status.disruptions_allowed or 0) if current else 0,
        frozenset(f"{meta.namespace}/{name}" for name in status.disrupted_pods),
    )


def closed_budget(meta: Meta, _: InvalidError) -> DisruptionBudget:
    """A budget that cannot be read protects its whole namespace."""
    return DisruptionBudget(meta.key, (), 0)


class _Scope(Wire):
    scope_name: str = ""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = "Exists"
    values: tuple[str, ...] = ()


class _ScopeSelector(Wire):
    match_expressions: tuple[_Scope, ...] = ()


class _QuotaSpec(Wire):
    hard: dict[str, Quantity] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector | None = None


class _QuotaStatus(Wire):
    used: dict[str, Quantity] = {}


class QuotaObject(Object):
    spec: _QuotaSpec = _QuotaSpec()
    status: _QuotaStatus = _QuotaStatus()


def read_quota(source: QuotaObject) -> ResourceQuota:
    spec = source.spec
    scopes = [_Scope(name) for name in spec.scopes]
    scopes += spec.scope_selector.match_expressions if spec.scope_selector else ()
    classes = [
        Requirement(CLASS_SCOPE, scope.operator, scope.values)
        for scope in scopes
        if scope.scope_name == CLASS_SCOPE
    ]
    return ResourceQuota(
        source.metadata.key,
        charge(spec.hard, "spec.hard"),
        charge(source.status.used, "status.used"),
        bool(spec.scopes or spec.scope_selector),
        tuple(classes) or None,
    )


def charge(amounts: dict[str, Quantity], field: str) -> dict[str, int]:
    """A resource list as queues count it, fractions of a card included. Raises InvalidError."""
    wire.resources(amounts, field)
    return {name: min(math.ceil(parse(q) * 1000), LARGEST * 1000) for name, q in amounts.items()}
