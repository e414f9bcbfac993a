"""What each of Volcano's plugins, with its switches and arguments, sets in a Policy."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gangline.formats import config_outside, keys
from gangline.formats.config_arguments import Arguments, Off, Settings
from gangline.model.api import Json
from gangline.model.policy import Policy, ResourceScore
from gangline.model.quantity import CPU, MEMORY
from gangline.model.selectors import Requirement


def _priority(settings: Settings, _: Arguments, off: Off) -> None:
    settings.set(order_by_priority="enableJobOrder" not in off)


def _drf(settings: Settings, _: Arguments, off: Off) -> None:
    settings.set(order_by_share="enableJobOrder" not in off)


def _overcommit(settings: Settings, arguments: Arguments, off: Off) -> None:
    factor = arguments.factor("overcommit-factor", 1.2)
    if "enqueue" in settings.actions and "enableJobEnqueued" not in off:
        settings.set(overcommit=factor)


def _predicates(_: Settings, arguments: Arguments, __: Off) -> None:
    filters = "NodeAffinity NodePorts TaintToleration PodAffinity NodeVolumeLimits VolumeZone"
    for name in f"{filters} PodTopologySpread VolumeBinding DynamicResourceAllocation".split():
        if not arguments.flag(f"predicate.{name}Enable", True):
            arguments.warn(f"predicate.{name}Enable", "is ignored: predicates are always on")
    arguments.ignore("predicate.CacheEnable")
    arguments.only(False, "predicate.GPUSharingEnable", "predicate.ProportionalEnable")


def _nodeorder(settings: Settings, arguments: Arguments, off: Off) -> None:
    emptiest = arguments.whole("leastrequested.weight", 1)
    fullest = arguments.whole("mostrequested.weight", 0)
    weights = {
        "node_affinity_weight": arguments.whole("nodeaffinity.weight", 2),
        "pod_affinity_weight": arguments.whole("podaffinity.weight", 2),
        "taint_weight": arguments.whole("tainttoleration.weight", 3),
        "spread_weight": arguments.whole("podtopologyspread.weight", 2),
    }
    arguments.only(0, "balancedresource.weight", "imagelocality.weight")
    if "enableNodeOrder" not in off:
        settings.set(**weights)
        settings.score(ResourceScore(emptiest, spread={CPU: 1, MEMORY: 1}))
        settings.score(ResourceScore(fullest, packed={CPU: 1, MEMORY: 1}))


def _binpack(settings: Settings, arguments: Arguments, off: Off) -> None:
    packed = {name: arguments.whole(f"binpack.{name}", 1) for name in (CPU, MEMORY)}
    for name in filter(None, map(str.strip, arguments.text("binpack.resources").split(","))):
        packed[name] = arguments.whole(f"binpack.resources.{name}", packed.get(name, 1))
    weight = arguments.whole("binpack.weight", 1)
    if "enableNodeOrder" not in off:
        settings.score(ResourceScore(weight, packed))


def _strategy_fit(settings: Settings, arguments: Arguments, off: Off) -> None:
    sides: dict[str, dict[str, int]] = {"LeastAllocated": {}, "MostAllocated": {}}
    with arguments.section("resources") as resources:
        for name in [name for name in resources.left if "*" not in name]:
            with resources.section(name) as resource:
                sides[resource.choice("type", *sides)][name] = resource.whole("weight", 1)
    spread, packed = sides.values()
    if not (spread or packed):
        spread = {CPU: 1, MEMORY: 1}
    for name in ("sra", "proportional"):
        if arguments.section(name).flag("enable", False):
            arguments.warn(name, "is not supported, and is ignored")
    weight = arguments.whole("resourceStrategyFitWeight", 10)
    if "enableNodeOrder" not in off:
        settings.score(ResourceScore(weight, packed, spread))


def _proportion(settings: Settings, arguments: Arguments, _: Off) -> None:
    settings.set(hard_shares=arguments.flag("hardLimit", False))


def _capacity(_: Settings, arguments: Arguments, __: Off) -> None:
    arguments.only(0, "ancestorReclaimLevel")
    gates = "capacity.DynamicResourceAllocationEnable", "capacity.DRAConsumableCapacityEnable"
    arguments.only(True, *gates)


def _nodegroup(settings: Settings, arguments: Arguments, off: Off) -> None:
    # No node is in an empty list of groups.
    operator = "In" if arguments.flag("strict", True) else "DoesNotExist"
    arguments.only(False, "enablePreferredOrder")
    if "enablePredicate" not in off:
        settings.set(default_nodes=(Requirement(keys.NODE_GROUP, operator),))


def _sla(settings: Settings, arguments: Arguments, off: Off) -> None:
    seconds = arguments.duration("sla-waiting-time", settings.policy.reserve_after_seconds)
    if "enableJobPipelined" not in off:
        settings.set(reservations=Policy().reservations, reserve_after_seconds=seconds)


def _topology(settings: Settings, arguments: Arguments, _: Off) -> None:
    if not arguments.whole("weight", 1):
        arguments.warn("weight", "is ignored: topology constraints are always on")
    arguments.only(False, "hypernode.binpack.normal-pod.enable")
    name = "hypernode.gradient.evict.max-hypernodes"
    settings.set(domains_tried=arguments.whole(name, settings.policy.domains_tried, least=1))


def _deviceshare(settings: Settings, arguments: Arguments, off: Off) -> None:
    arguments.ignore("deviceshare.NodeLockEnable")
    arguments.only(True, "deviceshare.VGPUEnable", "deviceshare.AscendHAMiVNPUEnable")
    unsupported = ("GPUSharing", "GPUNumber", "AscendMindClusterVNPU")
    arguments.only(False, *(f"deviceshare.{name}Enable" for name in unsupported))
    spread = arguments.choice("deviceshare.SchedulePolicy", "binpack", "spread") == "spread"
    if arguments.whole("deviceshare.ScheduleWeight", 0) and "enableNodeOrder" not in off:
        settings.set(spread_shares=spread)


def _task_topology(settings: Settings, arguments: Arguments, off: Off) -> None:
    weight = arguments.whole("task-topology.weight", 1)
    settings.set(task_topology_weight=0 if "enableNodeOrder" in off else weight)


def _numa_aware(settings: Settings, arguments: Arguments, off: Off) -> None:
    weight = arguments.whole("weight", 1)
    settings.set(numa_weight=0 if "enableNodeOrder" in off else weight)


def _rescheduling(settings: Settings, _: Arguments, off: Off) -> None:
    if "shuffle" not in settings.actions:
        settings.warn("plugin rescheduling does nothing without the shuffle action")
    elif "enabledVictim" not in off:
        settings.set(rules=replace(settings.policy.rules, defragment=True))
        settings.warn(
            "plugin rescheduling turns on defragmentation: it does not balance load, and moves "
            f"only pods marked {keys.MOVABLE}, when that starts a waiting job"
        )


class _Plugin(NamedTuple):
    read: Callable[[Settings, Arguments, Off], None] = lambda *_: None
    fixed: str = ""  # the switches that would matter, and that cannot be turned off here


_VETOES = "enablePreemptable enableReclaimable"
_QUEUES = "enableQueueOrder enableReclaimable enablePreemptive enabledAllocatable enableJobEnqueued"
_PLUGINS = {
    "priority": _Plugin(_priority, "enableTaskOrder enablePreemptable enabledSubJobOrder"),
    "gang": _Plugin(
        fixed=f"{_VETOES} enableJobOrder enableJobReady enableJobPipelined "
        "enabledSubJobReady enabledSubJobPipelined"
    ),
    "conformance": _Plugin(fixed=_VETOES),
    "overcommit": _Plugin(_overcommit),
    "drf": _Plugin(_drf),
    "proportion": _Plugin(_proportion, _QUEUES),
    "predicates": _Plugin(_predicates, "enablePredicate"),
    "nodeorder": _Plugin(_nodeorder),
    "binpack": _Plugin(_binpack),
    "capacity": _Plugin(_capacity, f"{_QUEUES} enableHierarchy"),
    "deviceshare": _Plugin(_deviceshare, "enablePredicate"),
    "network-topology-aware": _Plugin(
        _topology, "enableNodeOrder enabledHyperNodeOrder enabledHyperNodeGradient"
    ),
    "resource-strategy-fit": _Plugin(_strategy_fit),
    "nodegroup": _Plugin(_nodegroup, "enablePredicate enableNodeOrder enableHierarchy"),
    "sla": _Plugin(_sla, "enableJobOrder enableJobEnqueued"),
    "resourcequota": _Plugin(fixed="enableJobEnqueued"),
    "task-topology": _Plugin(_task_topology, "enableTaskOrder"),
    "numa-aware": _Plugin(_numa_aware, "enablePredicate"),
    "rescheduling": _Plugin(_rescheduling),
    "usage": _Plugin(config_outside.usage),
    "extender": _Plugin(config_outside.extender),
    "pdb": _Plugin(fixed=_VETOES),
    "cdp": _Plugin(fixed=_VETOES),
}
_SWITCHES = {
    *(switch for plugin in _PLUGINS.values() for switch in plugin.fixed.split()),
    *("enableJobStarving", "enableBestNode", "enableTargetJob", "enableReservedNodes"),
    *("enabledVictim", "enabledOverused", "enabledClusterOrder"),
}
_ALWAYS_ON = {
    ("gang",): "gangs always start whole",
    ("predicates",): "predicates are always on",
    ("proportion", "capacity"): "queue limits always hold",
}
_ALWAYS_SPARED = {
    ("conformance",): "system pods are never evicted",
    ("pdb",): "disruption budgets always hold",
    ("cdp",): "cooldown times always hold",
}


def read_plugins(settings: Settings, plugins: list[Json]) -> None:
    settings.set(order_by_priority=False, order_by_share=False)
    for entry in plugins:
        name = entry["name"]
        if plugin := _PLUGINS.get(name):
            with Arguments(settings, f"plugin {name}", entry.get("arguments", {})) as arguments:
                plugin.read(settings, arguments, _switched_off(settings, entry, plugin))
        else:
            settings.warn(f"plugin {name} is not supported, and is ignored")
    policy, listed = settings.policy, {entry["name"] for entry in plugins}
    expected = _ALWAYS_ON | (_ALWAYS_SPARED if policy.preempt or policy.reclaim else {})
    if policy.preempt:
        expected[("priority",)] = "preemption always goes by priority"
    for names, fact in expected.items():
        if listed.isdisjoint(names):
            settings.warn(f"plugin {' or '.join(names)} is not listed, but {fact}")


def _switched_off(settings: Settings, entry: Json, plugin: _Plugin) -> Off:
    policy, name = settings.policy, entry["name"]
    matters = {
        "enablePreemptable": policy.preempt,
        "enableReclaimable": policy.reclaim,
        "enablePreemptive": policy.reclaim,
    }
    switches = {key: value for key, value in entry.items() if key not in ("name", "arguments")}
    for switch, value in switches.items():
        about = f"plugin {name}: switch {switch}"
        if switch not in _SWITCHES:
            settings.warn(f"{about} is unknown, and is ignored")
        elif type(value) is not bool:
            settings.warn(f"{about} is not true or false, and is ignored")
        elif not value and switch in plugin.fixed.split() and matters.get(switch, True):
            settings.warn(f"{about} is ignored: it is always on")
        elif value and (name, switch) == ("drf", "enableHierarchy"):
            settings.warn(f"{about} is ignored: a queue's parent comes from its spec.parent")
    return {switch for switch, value in switches.items() if value is False}
