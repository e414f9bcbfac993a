"""The placement rules, in the order in which an explanation applies them."""

from gangline.engine.dra.rule import DeviceRule
from gangline.engine.rule import Rule
from gangline.engine.rules.cards import CardRule
from gangline.engine.rules.eligibility import EligibilityRule
from gangline.engine.rules.packing import PackingRule
from gangline.engine.rules.ports import PortRule
from gangline.engine.rules.resources import ResourceRule
from gangline.engine.rules.volumes import VolumeRule

RULES: tuple[type[Rule], ...] = (
    EligibilityRule,
    VolumeRule,
    DeviceRule,  # before ResourceRule, whose allocatable it adds to
    ResourceRule,
    CardRule,
    PortRule,
    PackingRule,
)
