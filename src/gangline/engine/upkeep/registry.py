"""The kinds of upkeep, in the order in which they are reviewed."""

from gangline.engine.upkeep.bad_nodes import NodeHealth
from gangline.engine.upkeep.disruptions import Disruptions
from gangline.engine.upkeep.give_back import GiveBack
from gangline.engine.upkeep.held_room import HeldRoom
from gangline.engine.upkeep.interface import Upkeep
from gangline.engine.upkeep.moves import Moves
from gangline.engine.upkeep.restarts import Restarts
from gangline.engine.upkeep.spares import Spares
from gangline.engine.upkeep.time_limits import TimeLimits
from gangline.engine.upkeep.windows import Windows

UPKEEP: tuple[type[Upkeep], ...] = (
    NodeHealth,
    Windows,
    HeldRoom,
    Restarts,
    Moves,
    GiveBack,
    TimeLimits,
    Spares,
    Disruptions,  # after HeldRoom has taken its placeholders out of the victims
)
