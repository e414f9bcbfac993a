"""A Policy in the making, and the readers of a plugin's or an action's arguments."""

from collections.abc import Callable, Collection
from typing import Any, Self

from msgspec.structs import replace

from gangline.formats import wire
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy, ResourceScore

_LARGEST = 10_000  # keeps the sum of all scores far from overflow


class Settings:
    """A policy in the making."""

    def __init__(self, actions: Collection[str]) -> None:
        self.actions = actions
        self.policy = Policy()
        self.warnings: dict[str, None] = {}

    def set(self, **fields: Any) -> None:
        self.policy = replace(self.policy, **fields)

    def score(self, score: ResourceScore) -> None:
        if score.weight:
            self.set(resource_scores=(*(self.policy.resource_scores or ()), score))

    def warn(self, text: str) -> None:
        self.warnings[text[:400]] = None


class Arguments:
    """A plugin reads these by type. A bad value keeps its default; an unread one is warned of."""

    def __init__(self, settings: Settings, owner: str, values: Json, prefix: str = "") -> None:
        self._settings, self._owner, self._prefix = settings, owner, prefix
        self.left = dict(values)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in self.left:
            self.warn(name, "is not supported, and is ignored")

    def warn(self, name: str, text: str) -> None:
        self._settings.warn(f"{self._owner}: argument {self._prefix}{name} {text}")

    def _take(self, name: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        if name not in self.left:
            return default
        if valid(value := self.left.pop(name)):
            return value
        self.warn(name, f"is not {wanted}, so its default applies")
        return default

    def whole(self, name: str, default: int, least: int = 0) -> int:
        wanted = f"a whole number from {least} to {_LARGEST}"
        return int(
            self._take(name, default, lambda v: type(v) is int and least <= v <= _LARGEST, wanted)
        )

    def number(self, name: str, default: float, least: int, most: int) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= most

        return float(self._take(name, default, valid, f"a number from {least} to {most}"))

    def factor(self, name: str, default: float) -> float:
        return self.number(name, default, 1, _LARGEST)

    def amount(self, name: str, resource: str, default: int, unit: int) -> int:
        """This reads a quantity, or a bare number of units."""
        if type(self.left.get(name)) is int:
            return self.whole(name, default // unit) * unit
        try:
            return quantity.amount(resource, text) if (text := self.text(name)) else default
        except ValueError:
            self.warn(name, "is not a quantity, so its default applies")
            return default

    def names(self, name: str) -> list[str]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(each) is str for each in value)

        return list(self._take(name, [], valid, "a list of names"))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._take(name, default, lambda v: type(v) is bool, "true or false"))

    def text(self, name: str) -> str:
        return str(self._take(name, "", lambda v: type(v) is str, "text"))

    def choice(self, name: str, *words: str) -> str:
        """The first word is the default."""
        return str(self._take(name, words[0], lambda v: v in words, " or ".join(words)))

    def duration(self, name: str, default: float) -> float:
        text = self._take(name, None, _is_duration, "a duration such as 90s or 1h30m")
        return default if text is None else wire.duration(str(text), name)

    def section(self, name: str) -> "Arguments":
        values = self._take(name, {}, lambda v: type(v) is dict, "a mapping")
        return Arguments(self._settings, self._owner, values, f"{self._prefix}{name}.")

    def ignore(self, *names: str) -> None:
        """These change nothing that anybody could see."""
        for name in names:
            self.left.pop(name, None)

    def only(self, value: object, *names: str) -> None:
        """We behave as if these had this value."""
        self.ignore(*(name for name in names if self.left.get(name) == value))


def _is_duration(value: object) -> bool:
    try:
        return wire.duration(str(value), "") >= 0
    except InvalidError:
        return False


Off = Collection[str]  # the switches that the file turns off
