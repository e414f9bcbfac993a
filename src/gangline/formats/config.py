"""Volcano's scheduler configuration, or the ConfigMaps around it, as a Policy."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from gangline.formats import defragmentation as moves
from gangline.formats import documents, runs, wire
from gangline.formats.bad_nodes import Section as BadNodesSection
from gangline.formats.config_arguments import Arguments, Settings
from gangline.formats.config_outside import metrics
from gangline.formats.config_plugins import read_plugins
from gangline.formats.documents import Document, printable
from gangline.formats.wire import Wire
from gangline.formats.workloads import config as workload_config
from gangline.model.api import Json
from gangline.model.custom import CustomPolicy
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.model.provisioning import Provisioning

MAX_BYTES = 2**20  # what a ConfigMap can hold

_MAP_KEYS = ("volcano-scheduler.conf", "volcano-controller.conf")
_KEYS = (
    "actions",
    "tiers",
    "configurations",
    "workloads",
    "networkTopologyDiscovery",
    "provisioning",
    "topologyLabels",
    "topologyByDefault",
    "poolLabels",
    "oneGpuModel",
    "elasticPodsEvict",
    "jobOrder",
    "holdTime",
    "restartHoldTime",
    "queueDefaults",
    "defragmentation",
    "pastUseHalfLife",
    "accelerators",
    "badNodes",
    "policies",
    "metrics",
)
_ALWAYS = ("enqueue", "allocate", "backfill")
_ACTIONS = (*_ALWAYS, "preempt", "reclaim", "gangpreempt", "gangreclaim", "reserve", "shuffle")
# These tune how Volcano searches, and no answer depends on them.
_SEARCH_ARGUMENTS = (
    "predicateErrorCacheEnable",
    "enableTopologyAwarePreemption",
    "topologyAwarePreemptWorkerNum",
    "minCandidateNodesPercentage",
    "minCandidateNodesAbsolute",
    "maxCandidateNodesAbsolute",
)
_MOST_TIERS = 16
_DEFAULT = Policy()

_Label = Annotated[str, Meta(pattern=r"^([a-z0-9][-a-z0-9.]*/)?[A-Za-z0-9][-A-Za-z0-9_.]*$")]
_Resource = Annotated[str, Meta(pattern=r"^[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*$")]


class _Named(Wire):
    name: str
    arguments: dict[str, Any] = {}


class _Tier(Wire, forbid_unknown_fields=True):
    plugins: tuple[_Named, ...] = ()


class _Level(Wire):
    node_label: _Label


class _Networks(Wire):
    network_topology_types: dict[str, Annotated[list[_Level], Meta(max_length=_MOST_TIERS)]] = {}


class _Discovery(Wire):
    source: str
    enabled: bool = False
    config: _Networks = _Networks()


class _Provisioning(Wire, forbid_unknown_fields=True):
    class_name: Annotated[str, Meta(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
    parameters: Annotated[
        dict[str, Annotated[str, Meta(max_length=255)]], Meta(max_length=100)
    ] = {}
    hold_time: str = "15m"
    requests_per_queue: Annotated[int, Meta(ge=1, le=1000)] = 8

    def read(self, settings: Settings) -> Provisioning:
        if self.class_name == "check-capacity.autoscaling.x-k8s.io":
            settings.warn(f"provisioning class {self.class_name} adds no nodes")
        if not (seconds := wire.duration(self.hold_time, "provisioning.holdTime")):
            raise InvalidError("provisioning.holdTime", "must be more than 0")
        return Provisioning(self.class_name, self.parameters, seconds, self.requests_per_queue)


class _Custom(Wire, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][-A-Za-z0-9_.]*\Z", max_length=63)]
    weight: Annotated[int, Meta(ge=0, le=10_000)] = 1
    ignorable: bool = False
    arguments: dict[str, Any] = {}


class _File(Wire):
    metrics: dict[str, Any] | None = None
    policies: Annotated[tuple[_Custom, ...], Meta(max_length=16)] = ()
    provisioning: _Provisioning | None = None
    bad_nodes: BadNodesSection | None = None
    actions: str = ""
    tiers: tuple[_Tier, ...] | None = None
    configurations: tuple[_Named, ...] = ()
    network_topology_discovery: tuple[_Discovery, ...] = ()
    topology_labels: Annotated[tuple[_Label, ...], Meta(max_length=_MOST_TIERS)] = ()
    topology_by_default: bool = True
    job_order: Literal["size", "age"] | None = None
    pool_labels: Annotated[tuple[_Label, ...], Meta(max_length=_MOST_TIERS)] = _DEFAULT.pool_labels
    one_gpu_model: bool = _DEFAULT.one_gpu_model
    elastic_pods_evict: bool = _DEFAULT.elastic_pods_evict
    hold_time: str = f"{_DEFAULT.hold_seconds:g}s"
    restart_hold_time: str | int = f"{_DEFAULT.restart_hold_seconds:g}s"
    past_use_half_life: str | int = f"{_DEFAULT.half_life_seconds:g}s"
    queue_defaults: dict[str, str | int | bool] = {}
    defragmentation: moves.Section | None = None
    accelerators: frozenset[_Resource] = frozenset()
    workloads: workload_config.Section = workload_config.Section()


def read(data: bytes, source: str) -> tuple[Policy, list[str]]:
    """The policy, and a warning for each thing that it does not honour. Raises InvalidError."""
    if len(data) > MAX_BYTES:
        raise InvalidError(printable(source), "is larger than the limit of 1 MiB")
    whole = Document(source, "", merged(data, source))
    file = whole.read(_File)
    settings = Settings(dict.fromkeys(filter(None, map(str.strip, file.actions.split(",")))))
    for key in whole.body:
        if key not in _KEYS:
            settings.warn(f"key {key} is not supported, and is ignored")
    _read_actions(settings, "actions" in whole.body)
    if file.tiers is not None:
        plugins = [plugin for tier in whole.body["tiers"] for plugin in tier.get("plugins", ())]
        with whole.blamed():
            read_plugins(settings, plugins)
    metrics(settings, file.metrics)
    for action in file.configurations:
        _configure_action(settings, action)
    if "shuffle" in settings.actions and not settings.policy.rules.defragment:
        settings.warn("action shuffle does nothing without the rescheduling plugin")
    defragments = file.defragmentation is not None or settings.policy.rules.defragment
    with whole.blamed():
        settings.set(provisioning=file.provisioning and file.provisioning.read(settings))
        settings.set(
            topology_labels=_topology_labels(file, settings),
            pool_labels=file.pool_labels,
            one_gpu_model=file.one_gpu_model,
            elastic_pods_evict=file.elastic_pods_evict,
            hold_seconds=_hold_seconds(file.hold_time),
            restart_hold_seconds=wire.run_time(str(file.restart_hold_time), "restartHoldTime"),
            half_life_seconds=_half_life(str(file.past_use_half_life)),
            rules=runs.default_rules({"defragment": defragments} | file.queue_defaults),
            defragmentation=(file.defragmentation or moves.Section()).read(),
            bad_nodes=file.bad_nodes and file.bad_nodes.read(),
            accelerators=file.accelerators,
            custom=_custom(file.policies),
            workloads=workload_config.read(file.workloads),
        )
    settings.set(topology_by_default=file.topology_by_default, order_by_size=_by_size(file))
    warnings = [printable(f"{source}: {warning}") for warning in settings.warnings]
    return settings.policy, warnings


def _custom(named: tuple[_Custom, ...]) -> tuple[CustomPolicy, ...]:
    if len({each.name for each in named}) < len(named):
        raise InvalidError("policies", "names a policy twice")
    return tuple(CustomPolicy(**msgspec.structs.asdict(each)) for each in named)


def _by_size(file: _File) -> bool:
    """A file that lists its own order, or says when a gang stops being passed, goes by age."""
    if file.job_order:
        return file.job_order == "size"
    reserve = (action.arguments for action in file.configurations if action.name == "reserve")
    return file.tiers is None and not any("after" in arguments for arguments in reserve)


def _hold_seconds(text: str) -> float:
    if (seconds := wire.duration(text, "holdTime")) < 0:
        raise InvalidError("holdTime", f"{text} is negative")
    return seconds


def _half_life(text: str) -> float:
    seconds = wire.run_time(text, "pastUseHalfLife")
    if seconds and not 60 <= seconds <= 3650 * 86400:
        raise InvalidError("pastUseHalfLife", "must be from 1m to 3650d, or 0 to turn past use off")
    return seconds


def merged(data: bytes, source: str) -> Json:
    """The scheduler's and the controller's files have no key in common, so both may be given."""
    body: Json = {}
    for document in documents.parse(data, source):
        for part in _unwrapped(document):
            if twice := sorted(body.keys() & part.body.keys()):
                raise part.error(twice[0], "is given twice")
            body |= part.body
    if not any(key in body for key in _KEYS):
        raise InvalidError(printable(source), f"has none of the keys {', '.join(_KEYS)}")
    return body


def _unwrapped(document: Document) -> Iterator[Document]:
    if "kind" not in document.body:
        yield document
        return
    if document.body["kind"] != "ConfigMap":
        raise document.error("kind", "expected a scheduler configuration, or its ConfigMap")
    with document.blamed():
        try:
            files = msgspec.convert(document.body.get("data", {}), dict[str, str])
        except msgspec.ValidationError:
            raise InvalidError("data", "expected file names and their text") from None
        names = [name for name in _MAP_KEYS if name in files] or list(files)
        if not names or (len(names) > 1 and names[0] not in _MAP_KEYS):
            raise InvalidError("data", f"has no key {_MAP_KEYS[0]}")
    for name in names:
        yield from documents.parse(files[name].encode(), f"{document.source}: {name}")


def _read_actions(settings: Settings, listed: bool) -> None:
    actions = settings.actions
    settings.set(
        preempt="preempt" in actions or "gangpreempt" in actions,
        reclaim="reclaim" in actions or "gangreclaim" in actions,
        reservations=Policy().reservations if "reserve" in actions else 0,
    )
    for action in actions:
        if action not in _ACTIONS:
            settings.warn(f"action {action} is not supported, and is ignored")
    if not listed:
        settings.warn("no actions are listed, so nothing is evicted")
        return
    for action in ("allocate", "backfill"):
        if action not in actions:
            settings.warn(f"action {action} is not listed, but pods are always placed")


def _configure_action(settings: Settings, action: _Named) -> None:
    if action.name not in settings.actions:
        settings.warn(f"action {action.name} is configured, but is not listed in actions")
    elif action.name in _ACTIONS:
        policy = settings.policy
        with Arguments(settings, f"action {action.name}", action.arguments) as arguments:
            arguments.ignore(*_SEARCH_ARGUMENTS)
            if action.name == "reserve":
                settings.set(
                    reserve_after_seconds=arguments.duration("after", policy.reserve_after_seconds),
                    reservations=arguments.whole("reservations", policy.reservations),
                    reclaim_within_seconds=arguments.duration(
                        "reclaimWithin", policy.reclaim_within_seconds
                    ),
                )
            elif action.name in ("gangpreempt", "gangreclaim"):
                whole_gangs = arguments.flag("allowWholeBundle", True)
                settings.set(
                    domains_tried=arguments.whole("maxDomains", policy.domains_tried, least=1),
                    evict_whole_gangs=policy.evict_whole_gangs and whole_gangs,
                )


def _topology_labels(file: _File, settings: Settings) -> tuple[str, ...]:
    found = [("topologyLabels", file.topology_labels)] if file.topology_labels else []
    for discovery in file.network_topology_discovery:
        if discovery.enabled and discovery.source != "label":
            settings.warn(f"topology source {discovery.source} is not supported, and is ignored")
        elif discovery.enabled:
            # Widest first, and the last entry stands for the node itself.
            found += [
                (f"topology type {name}", tuple(level.node_label for level in levels[-2::-1]))
                for name, levels in discovery.config.network_topology_types.items()
            ]
    if not found:
        return ()
    (first, labels), *others = found
    for name, other in others:
        if other != labels:
            settings.warn(f"{name} is ignored: there is one tree of labels, from {first}")
    if len(set(labels)) < len(labels):
        raise InvalidError(first, "names a label twice")
    return labels
