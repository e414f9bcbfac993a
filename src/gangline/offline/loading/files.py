"""Documents from files, directories and standard input."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gangline.formats import snapshot
from gangline.formats.carried import Configuration
from gangline.formats.documents import (
    Document,
    check_size,
    check_text,
    parse,
    parse_settings,
    printable,
)
from gangline.model.errors import InvalidError

_SUFFIXES = (".yaml", ".yml", ".json")
_CHUNK_BYTES = 2**20


class Dated(NamedTuple):
    documents: list[Document]
    time: float | None  # of the last snapshot among them
    configuration: Configuration  # likewise


def read(paths: Sequence[str]) -> list[Document]:
    """Every document under these paths, in order; `-` is standard input. Raises InvalidError."""
    return read_dated(paths).documents


def read_dated(paths: Sequence[str]) -> Dated:
    return unpack(document for path in paths for document in _read(path))


def unpack(documents: Iterable[Document]) -> Dated:
    """With each snapshot's objects in its place. Raises InvalidError."""
    unpacked, time, configuration = list[Document](), None, Configuration()
    # Documents hold no cycles, and the collector would walk a growing dump over and over.
    collecting = gc.isenabled()
    gc.disable()
    try:
        for document in documents:
            if snapshot.is_snapshot(document):
                time, objects, configuration = snapshot.read(document)
                unpacked += objects
            else:
                unpacked.append(document)
        return Dated(unpacked, time, configuration)
    finally:
        if collecting:
            gc.enable()


def settings(path: str) -> object:
    """What a configuration file holds. Raises InvalidError, to which callers add the path."""
    try:
        with open(path, "rb") as file:
            return parse_settings(_contents(file, ""))
    except OSError as error:
        raise InvalidError("", f"cannot be read: {error.strerror or error}") from None


def _read(path: str) -> Iterator[Document]:
    try:
        if path == "-":
            if sys.stdin is None:
                raise InvalidError("stdin", "is closed")
            yield from parse(_contents(sys.stdin.buffer, "stdin"), "stdin")
            return
        for name in _manifests(path) if os.path.isdir(path) else [path]:
            with open(name, "rb") as file:
                check_size(os.fstat(file.fileno()).st_size, name)
                yield from parse(_contents(file, name), name)
    except OSError as error:
        name = printable(str(error.filename or path))
        raise InvalidError(name, f"cannot be read: {error.strerror or error}") from None


def _contents(file: BinaryIO, source: str) -> bytes:
    """A pipe has no size to check beforehand, and may never end."""
    data = bytearray(file.read(_CHUNK_BYTES))
    check_text(bytes(data), source)
    while chunk := file.read(_CHUNK_BYTES):
        data += chunk
        check_size(len(data), source)
    return bytes(data)


def _manifests(directory: str) -> list[str]:
    found = []
    seen = set()
    waiting = [Path(directory)]
    while waiting:
        path = waiting.pop()
        real = os.path.realpath(path)
        if real in seen:
            continue
        if os.path.isdir(path):
            seen.add(real)
            visible = (child for child in path.iterdir() if not child.name.startswith("."))
            waiting += sorted(visible, reverse=True)
        elif path.suffix.lower() in _SUFFIXES and _is_file(path, real):
            seen.add(real)
            found.append(str(path))
    if not found:
        raise InvalidError(printable(directory), "holds no .yaml, .yml or .json file")
    return found


def _is_file(path: Path, real: str) -> bool:
    """Not a pipe, which would block, nor a link loop. A dangling link is a file gone missing."""
    return os.path.isfile(path) or not os.path.lexists(real)
