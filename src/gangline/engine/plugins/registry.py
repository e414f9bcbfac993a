"""The built-in plugins, in the order in which an explanation applies them."""

from gangline.engine.plugins.bad_nodes import BadNodesPlugin
from gangline.engine.plugins.binpack import BinpackPlugin
from gangline.engine.plugins.custom import CustomPlugin
from gangline.engine.plugins.dra.plugin import DraPlugin
from gangline.engine.plugins.extender import ExtenderPlugin
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.engine.plugins.interface import Plugin
from gangline.engine.plugins.interpod.affinity import (
    AffinityPlugin,
    AntiAffinityPlugin,
    LeadPlugin,
    PreferencePlugin,
)
from gangline.engine.plugins.interpod.index import AffinityIndex
from gangline.engine.plugins.interpod.spread import EvennessPlugin, SpreadPlugin
from gangline.engine.plugins.node_affinity import NodeAffinityPlugin
from gangline.engine.plugins.node_load import LoadScorePlugin, OverloadPlugin
from gangline.engine.plugins.node_ports import NodePortsPlugin
from gangline.engine.plugins.node_resources import NodeResourcesPlugin
from gangline.engine.plugins.numa import NumaPlugin
from gangline.engine.plugins.quota import QuotaPlugin
from gangline.engine.plugins.run_time import RunTimePlugin
from gangline.engine.plugins.spare_nodes import SpareNodesPlugin
from gangline.engine.plugins.task_topology import TaskTopologyPlugin
from gangline.engine.plugins.volumes.plugin import VolumesPlugin
from gangline.engine.plugins.windows import WindowsPlugin

BUILT_IN: tuple[type[Plugin], ...] = (
    NodeAffinityPlugin,
    CustomPlugin,
    ExtenderPlugin,
    BadNodesPlugin,
    WindowsPlugin,
    RunTimePlugin,
    SpareNodesPlugin,
    VolumesPlugin,
    DraPlugin,  # before NodeResourcesPlugin, whose allocatable it adds to
    NodeResourcesPlugin,
    GpuSharePlugin,
    NumaPlugin,
    NodePortsPlugin,
    OverloadPlugin,
    AffinityIndex,
    AffinityPlugin,
    AntiAffinityPlugin,
    SpreadPlugin,
    BinpackPlugin,
    LoadScorePlugin,
    PreferencePlugin,
    EvennessPlugin,
    TaskTopologyPlugin,
    LeadPlugin,
    QuotaPlugin,  # last, as it itemises what the others charge
)
