"""YAML to plain JSON values, by kubectl's rules.

Values are built straight from the parser's events. PyYAML's own composer keeps a node per value,
overflows the C stack on deep nesting, and reads dates and `12:30` as kubectl does not.
"""

import base64
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import yaml
from yaml import (
    AliasEvent,
    DocumentStartEvent,
    MappingEndEvent,
    MappingStartEvent,
    ScalarEvent,
    SequenceEndEvent,
)

from gangline.model.api import Json
from gangline.model.errors import InvalidError

MAX_DEPTH = 100
MAX_ALIASED_CHARACTERS = 256 * 2**20
TOO_DEEP = f"nested more than the limit of {MAX_DEPTH} levels deep"

# In a map of strings the API server reads null as "". Anywhere else it means "not set".
STRING_MAPS = frozenset(("labels", "annotations", "matchLabels", "nodeSelector"))

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {
    spelling: value
    for value, words in (
        (True, ("yes", "on", "true")),
        (False, ("no", "off", "false")),
        (None, ("", "~", "null")),
    )
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_NOT_FINITE = re.compile(r"\.(nan|NaN|NAN)|[-+]?\.(inf|Inf|INF)")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,21}")
_INTEGER = re.compile(
    r"[-+]?(0|[1-9][0-9]{0,19}|0[xX][0-9a-fA-F]{1,16}|0o[0-7]{1,21}|0b[01]{1,64})"
)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_HINTS = {
    rb" *\t": "the line is indented with a tab, and YAML takes only spaces",
    rb" *```": "the line is a Markdown fence",
    rb".*\{\{": "is this an unrendered template?",
}


def load(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each document's first line and value. Aliases share their anchor's value."""
    try:
        yield from _Builder(data).documents()
    except yaml.MarkedYAMLError as error:
        problem = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            problem += f" ({error.context} on line {error.context_mark.line + 1})"
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        text = b"".join(data.split(b"\n", line)[line - 1 : line])
        problem += next((f"; {hint}" for sign, hint in _HINTS.items() if re.match(sign, text)), "")
        raise InvalidError(f"line {line}", problem) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise InvalidError(f"line {line}", f"not UTF-8 text: {error.reason}") from None


def number(value: float) -> int | float:
    """kubectl sends 1e3 and 2.0 as integers, so they are valid where an integer is wanted."""
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


# The cache also lets a dump's millions of repeated keys and values share one string each.
@lru_cache(maxsize=8192)
def _plain(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "0123456789+-.":
        return text
    digits = text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(value := float(digits)):
        return number(value)
    if _NOT_FINITE.fullmatch(text):
        raise ValueError(f"{text} is not a finite number")
    return text


def _tagged(tag: str, text: str) -> Any:
    name = tag.removeprefix("tag:yaml.org,2002:")
    if name == "binary":
        return base64.b64decode(text).decode(errors="replace")
    return _plain(text) if name in ("int", "float", "bool", "null") else text


def _error(event: Any, problem: str) -> InvalidError:
    return InvalidError(f"line {event.start_mark.line + 1}", problem)


class _Builder:
    """The builder turns the parser's events into plain values, within limits of depth and size."""

    def __init__(self, data: bytes) -> None:
        self._next: Any = _LOADER(data).get_event
        # Name -> value, its length in characters with aliases written out, and its height.
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._aliased = 0
        self._deepest = 0
        self._end: Any = None

    def documents(self) -> Iterator[tuple[int, Any]]:
        while event := self._next():
            if type(event) is DocumentStartEvent:
                self._anchors.clear()
                first = self._next()
                yield first.start_mark.line + 1, self._value(first, 0, "")

    def _value(self, event: Any, depth: int, key: str) -> Any:
        if event.anchor is not None:
            if type(event) is AliasEvent:
                return self._alias(event, depth)
            return self._anchored(event, depth, key)
        if type(event) is ScalarEvent:
            try:
                if event.tag:
                    return _tagged(event.tag, event.value)
                return _plain(event.value) if event.implicit[0] else event.value
            except ValueError as error:
                raise _error(event, f"{key}: {error}" if key else str(error)) from None
        if depth >= self._deepest:
            self._reach(event, depth + 1)
        if type(event) is MappingStartEvent:
            return self._mapping(depth + 1, key in STRING_MAPS)
        return self._sequence(depth + 1)

    def _reach(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _error(event, TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _sequence(self, depth: int) -> list[Any]:
        items = []
        while type(event := self._next()) is not SequenceEndEvent:
            if (item := self._value(event, depth, "")) is not None:
                items.append(item)
        self._end = event
        return items

    def _mapping(self, depth: int, of_strings: bool) -> Json:
        mapping: Json = {}
        while type(event := self._next()) is not MappingEndEvent:
            key = self._value(event, depth, "")
            if type(key) is not str:
                key = _spell_key(event, key)
            value = self._value(self._next(), depth, key)
            if key == "<<" and type(event) is ScalarEvent and event.implicit[0]:
                _merge(event, mapping, value)
            elif value is not None:
                mapping[key] = value
            elif of_strings:
                mapping[key] = ""
            else:
                mapping.pop(key, None)
        self._end = event
        return mapping

    def _anchored(self, event: Any, depth: int, key: str) -> Any:
        name, event.anchor = event.anchor, None
        aliased, deepest = self._aliased, self._deepest
        self._deepest, self._end = depth, event
        value = self._value(event, depth, key)
        written = self._end.end_mark.index - event.start_mark.index
        self._anchors[name] = (value, written + self._aliased - aliased, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _error(event, f"no complete anchor &{event.anchor} comes before this alias")
        value, length, height = self._anchors[event.anchor]
        self._reach(event, depth + height)
        self._aliased += length
        if self._aliased > MAX_ALIASED_CHARACTERS:
            limit = MAX_ALIASED_CHARACTERS >> 20
            raise _error(event, f"aliases expand to more than the limit of {limit} MiB")
        return value


def _spell_key(event: Any, key: object) -> str:
    if not isinstance(key, int | float):
        raise _error(event, "a key must be a string or a number (is this an unrendered template?)")
    return str(key).lower()


def _merge(event: Any, mapping: Json, merged: Any) -> None:
    # Unlike the YAML standard, kubectl lets a merge override the keys written above it.
    for other in reversed(merged) if isinstance(merged, list) else (merged,):
        if not isinstance(other, dict):
            raise _error(event, "<< takes a mapping or a list of mappings")
        mapping.update(other)
