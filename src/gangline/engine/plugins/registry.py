"""The placement rules, in the order in which an explanation applies them."""

from gangline.engine.plugins.binpack import PackingRule
from gangline.engine.plugins.dra.plugin import DeviceRule
from gangline.engine.plugins.gpushare.plugin import CardRule
from gangline.engine.plugins.interface import Rule
from gangline.engine.plugins.interpod.affinity import (
    AffinityRule,
    AntiAffinityRule,
    LeadRule,
    PreferenceRule,
)
from gangline.engine.plugins.interpod.index import Census
from gangline.engine.plugins.interpod.spread import EvennessRule, SpreadRule
from gangline.engine.plugins.node_affinity import EligibilityRule
from gangline.engine.plugins.node_ports import PortRule
from gangline.engine.plugins.node_resources import ResourceRule
from gangline.engine.plugins.volumes.plugin import VolumeRule

RULES: tuple[type[Rule], ...] = (
    EligibilityRule,
    VolumeRule,
    DeviceRule,  # before ResourceRule, whose allocatable it adds to
    ResourceRule,
    CardRule,
    PortRule,
    Census,
    AffinityRule,
    AntiAffinityRule,
    SpreadRule,
    PackingRule,
    PreferenceRule,
    EvennessRule,
    LeadRule,
)
