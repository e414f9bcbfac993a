"""What the code that answers a question is given."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Struct

from gangline.formats.carried import Configuration
from gangline.model.api import Json, Reply
from gangline.model.errors import InvalidError
from gangline.scheduler.context import Context

T = TypeVar("T")


class Setup(Struct, frozen=True):
    """How the scheduler was started."""

    history: str  # as in --history
    configuration: Callable[[], Configuration]


class Asked(Struct, frozen=True, kw_only=True):
    """The answer is worked out in a forked process, so nothing changes meanwhile."""

    core: Context
    now: float
    tenant: str  # the only namespace that the asker may view; empty if they may view them all
    arguments: Json
    setup: Setup
    get: Callable[[str], Reply]  # reads a path from the API server
    offer: Callable[[object], None]  # this is the answer, unless a better one comes in time
    seconds_left: Callable[[], float]

    def read(self, model: type[T]) -> T:
        """For a tenant, the argument `namespace` is always their own. Raises InvalidError."""
        own = {"namespace": self.tenant} if self.tenant else {}
        try:
            return msgspec.convert(self.arguments | own, model)
        except msgspec.ValidationError as error:
            raise InvalidError("arguments", str(error)) from None
