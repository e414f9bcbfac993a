"""What every check and action of one decision shares: the time, and one budget of work."""

from msgspec import Struct


class Cycle(Struct, frozen=True):
    """The circumstances of one decision."""

    now: float
    # The decision is planning for later, so whatever is already on its way out counts as gone.
    lookahead: bool = False
