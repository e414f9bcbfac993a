"""The objects in a YAML or JSON file, read as kubectl reads them."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from gangline.formats import yaml_values
from gangline.formats.yaml_values import MAX_DEPTH, STRING_MAPS, TOO_DEEP
from gangline.model.api import Json
from gangline.model.errors import InvalidError

T = TypeVar("T")

MAX_BYTES = 4 * 2**30
MAX_OBJECTS = 1_000_000

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_OPENS_WITH_BRACE = re.compile(rb"\s*\{")
_OPENS_LIKE_JSON = re.compile(rb'\s*\{\s*"')
_BYTE_OFFSET = re.compile(r" \(byte (\d+)\)")
_NOT_FINITE = re.compile(rb"-?(NaN|Infinity)\b")


class Document(Struct, frozen=True, gc=False):
    """One object and where it came from. Bodies share parts, so copy what you change."""

    source: str
    place: str
    body: Json
    stored: bool = False  # it is from a snapshot: a server has accepted it and filled it in

    @property
    def title(self) -> str:
        """`Kind namespace/name`, or as much of it as a malformed object has."""
        meta = self.body.get("metadata")
        meta = meta if isinstance(meta, dict) else {}
        key = _join("/", meta.get("namespace"), meta.get("name"))
        return printable(_join(" ", self.body.get("kind"), key)[:400])

    @property
    def where(self) -> str:
        return printable(_join(": ", self.source, self.place))

    def error(self, field: str, problem: str) -> InvalidError:
        """An error that reads `file: place: Kind namespace/name: field: problem`."""
        return _error(self.where, self.title, field, problem=problem)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the file, place and object to an InvalidError raised inside."""
        try:
            yield
        except InvalidError as error:
            raise self.error(error.field, error.problem) from None

    def read(self, wire: type[T]) -> T:
        """The body as a wire struct. Raises InvalidError, worded as by `error`."""
        try:
            return msgspec.convert(self.body, wire)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$")
            problem = problem.replace(" | null", "").replace("`", "")
            raise self.error(_name_key(self.body, path.strip(".`"), problem), problem) from None


def parse(data: bytes, source: str) -> Iterator[Document]:
    """Every object in a file, with Lists opened. Raises InvalidError, naming the source."""
    check_size(len(data), source)
    check_text(data, source)
    documents = (
        document
        for place, value in _values(data, source)
        for document in objects_in(source, place, value)
    )
    for count, document in enumerate(documents, 1):
        if count > MAX_OBJECTS:
            raise _error(source, problem=f"holds more than the limit of {MAX_OBJECTS:,} objects")
        yield document


def parse_settings(data: bytes) -> Any:
    """The one value in a configuration file, or None. Raises InvalidError."""
    values = [value for _, value in _values(data, "") if value is not None]
    if len(values) > 1:
        raise InvalidError("", "holds more than one document")
    return values[0] if values else None


def check_size(size: int, source: str) -> None:
    if size > MAX_BYTES:
        raise _error(source, problem=f"is larger than the limit of {MAX_BYTES >> 30} GiB")


def check_text(start: bytes, source: str) -> None:
    """Refuses a binary file by its first bytes."""
    if b"\0" in start[:8192] and not start.startswith(_UTF16_MARKS):
        raise _error(source, problem="is a binary file, not YAML or JSON in UTF-8 or UTF-16")


def printable(text: str) -> str:
    """Text with control characters spelled out, so that a file cannot drive the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _join(separator: str, *parts: object) -> str:
    return separator.join(part for part in parts if part and isinstance(part, str))


def _error(*where: str, problem: str) -> InvalidError:
    return InvalidError(printable(_join(": ", *where)), printable(problem))


def _name_key(body: Json, path: str, problem: str) -> str:
    """msgspec writes any key of a map as `[...]`. The culprit is the first of the type it got."""
    if not path.endswith("[...]") or path.count("[...]") > 1:
        return path
    path = path.removesuffix("[...]")
    mapping: Any = body
    for step in re.findall(r"\w+", path):
        mapping = mapping[int(step) if isinstance(mapping, list) else step]
    got = problem.rpartition(" ")[2]
    got = {"array": "list", "object": "dict"}.get(got, got)
    key = next((key for key, value in mapping.items() if type(value).__name__ == got), "...")
    return f"{path}[{key}]"


def _values(data: bytes, source: str) -> Iterator[tuple[str, Any]]:
    try:
        text = _utf8(data)
        yield from _json(text) if _OPENS_WITH_BRACE.match(text) else _yaml(text)
    except InvalidError as error:
        raise _error(source, error.field, problem=error.problem) from None


def _utf8(data: bytes) -> bytes:
    try:
        text = data.decode(json.detect_encoding(data))  # YAML marks its encodings as JSON does
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise InvalidError(f"line {line}", f"not {error.encoding.upper()} text") from None
    # Files joined by `cat` keep a byte order mark each.
    return text.replace("\n\ufeff", "\n").encode()


def _yaml(text: bytes) -> Iterator[tuple[str, Any]]:
    return ((f"line {line}", value) for line, value in yaml_values.load(text) if value is not None)


def _json(text: bytes) -> list[tuple[str, Any]]:
    try:
        # Despite its name, this takes values that span lines or share one.
        values = msgspec.json.Decoder(float_hook=_float).decode_lines(text)
    except RecursionError:
        raise InvalidError("", TOO_DEEP) from None
    except msgspec.DecodeError as error:
        return _flow_yaml(text, str(error))
    for value in values:
        if type(value) in (dict, list):
            _drop_nulls(value, 1, "")
    if len(values) == 1:
        return [("", values[0])]
    return [(f"object {i}", value) for i, value in enumerate(values, 1)]


def _float(text: str) -> int | float:
    if abs(value := float(text)) == float("inf"):
        raise ValueError(f"{text[:80]} is not a finite number")
    return yaml_values.number(value)


def _flow_yaml(text: bytes, complaint: str) -> list[tuple[str, Any]]:
    """What opens with a brace and is not JSON may be YAML. If neither, blame the likelier one."""
    found = _BYTE_OFFSET.search(complaint)
    offset = int(found[1]) if found else len(text)
    line = text.count(b"\n", 0, offset) + 1
    place = f"line {line}" if found or "truncated" in complaint else ""
    if _NOT_FINITE.match(text, offset):
        raise InvalidError(place, "NaN and Infinity are not finite numbers")
    if found:
        try:
            return list(_yaml(text))
        except InvalidError:
            if not _OPENS_LIKE_JSON.match(text) or b"\n---" in text:
                raise
    complaint = _BYTE_OFFSET.sub("", complaint).removeprefix("JSON is malformed: ")
    raise InvalidError(place, f"not valid JSON: {complaint}")


def _drop_nulls(value: Any, depth: int, name: object) -> None:
    if depth > MAX_DEPTH:
        raise InvalidError("", TOO_DEEP)
    nulls = []
    for key, child in value.items() if type(value) is dict else enumerate(value):
        if child is None:
            nulls.append(key)
        elif type(child) is dict or type(child) is list:
            _drop_nulls(child, depth + 1, key)
    if not nulls:
        return
    if type(value) is list:
        value[:] = [child for child in value if child is not None]
    elif name in STRING_MAPS:
        value.update(dict.fromkeys(nulls, ""))
    else:
        for key in nulls:
            del value[key]


def objects_in(source: str, place: str, value: Any) -> Iterator[Document]:
    if not isinstance(value, dict):
        got = "a list" if isinstance(value, list) else repr(value)[:80]
        raise _error(source, place, problem=f"expected an object with fields, got {got}")
    document = Document(source, place, value)
    kind = value.get("kind")
    # A custom kind may end in List too, but it has a name and no items.
    if not (isinstance(kind, str) and kind.endswith("List")) or (
        "items" not in value and document.title != kind
    ):
        yield document
        return
    items = value.get("items", [])
    if not isinstance(items, list):
        raise document.error("items", "Expected array")
    implied = {"apiVersion": value.get("apiVersion", ""), "kind": kind.removesuffix("List")}
    for i, item in enumerate(items):
        if implied["kind"] and isinstance(item, dict):
            item = implied | item
        yield from objects_in(source, _join(", ", place, f"items[{i}]"), item)
