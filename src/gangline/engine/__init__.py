"""The ledger and every decision. Other packages import only what is named here."""

from gangline.engine.actions.decision import Decision
from gangline.engine.actions.in_the_way import Fragmentation
from gangline.engine.engine import Engine
from gangline.engine.inventory import Accelerator, accelerators_in
from gangline.engine.ledger.homes import barring
from gangline.engine.ledger.members import counted, is_partial, lack, lack_now, subgroup_of
from gangline.engine.ledger.network import CLIQUE_LABEL
from gangline.engine.ledger.records import Booking, Job, PodInfo, State
from gangline.engine.provisioning.asks import Ask, request_key
from gangline.engine.upkeep.bad_nodes import NodeHealth
from gangline.engine.upkeep.held_room import HeldRoom
from gangline.engine.upkeep.moves import Moves
from gangline.engine.upkeep.restarts import Restarts
from gangline.engine.upkeep.windows import Windows
from gangline.engine.views import LedgerView, Survey
from gangline.engine.work import Limits

__all__ = [
    "CLIQUE_LABEL",
    "Accelerator",
    "Ask",
    "Booking",
    "Decision",
    "Engine",
    "Fragmentation",
    "HeldRoom",
    "Job",
    "LedgerView",
    "Limits",
    "Moves",
    "NodeHealth",
    "PodInfo",
    "Restarts",
    "State",
    "Survey",
    "Windows",
    "accelerators_in",
    "barring",
    "counted",
    "is_partial",
    "lack",
    "lack_now",
    "request_key",
    "subgroup_of",
]
