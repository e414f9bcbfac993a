"""The placement rules, in the order in which an explanation applies them."""

from gangline.engine.dra.rule import DeviceRule
from gangline.engine.rule import Rule
from gangline.engine.rules.affinity import AffinityRule, AntiAffinityRule, LeadRule, PreferenceRule
from gangline.engine.rules.cards import CardRule
from gangline.engine.rules.census import Census
from gangline.engine.rules.eligibility import EligibilityRule
from gangline.engine.rules.packing import PackingRule
from gangline.engine.rules.ports import PortRule
from gangline.engine.rules.resources import ResourceRule
from gangline.engine.rules.spread import EvennessRule, SpreadRule
from gangline.engine.rules.volumes import VolumeRule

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
