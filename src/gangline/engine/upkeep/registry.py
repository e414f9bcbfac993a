"""The kinds of upkeep, in the order in which they are reviewed."""

from gangline.engine.upkeep.interface import Upkeep

UPKEEP: tuple[type[Upkeep], ...] = ()
