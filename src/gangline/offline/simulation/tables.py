"""Tables of text, as programs write them and as spreadsheets save them."""

import csv
import io
import logging
import re
import string
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from bs4 import UnicodeDammit

from gangline.formats.documents import check_text, printable
from gangline.model.errors import InvalidError

logging.getLogger("bs4.dammit").disabled = True  # it warns that an empty file is undecodable

_ENCODINGS = ("utf-8", "windows-1252", "latin-1")  # without a byte order mark; the last never fails
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_LARGEST = 10**15
_NARROW = {ord(c) + 0xFEE0: c for c in string.ascii_letters + string.digits}  # from full width
_GROUPED = re.compile(r"([1-9]\d{0,2}([,. '\xa0\u202f\u2019])\d{3}(?:\2\d{3})*)([.,]\d+)?", re.A)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_DECIMAL = re.compile(r"\+?(\d{1,20}[.,]?\d{0,20}|[.,]\d{1,20})([eE][+-]?\d{1,2})?", re.ASCII)


@dataclass(frozen=True)
class Row:
    where: str
    cells: Mapping[str, str]
    titles: Mapping[str, str] | None = None  # what the file calls a column, if it was renamed

    def error(self, column: str, problem: str) -> InvalidError:
        return InvalidError(self.place(column), problem)

    def place(self, column: str) -> str:
        return f"{self.where}: {(self.titles or {}).get(column, column)}"

    def renamed(self, titles: Mapping[str, str]) -> "Row":
        """The same row, with each of these columns taken from the one that has its title."""
        return Row(
            self.where, {**self.cells, **{c: self.text(t) for c, t in titles.items()}}, titles
        )

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def decimal(self, column: str, whole: bool = False) -> Decimal | None:
        """A number that is not negative, with any marks for thousands and decimals, or None."""
        text = self.text(column)
        if _AMBIGUOUS.fullmatch(text):
            advice = "write digits only" if whole else "drop the mark, or add a 0"
            raise self.error(column, f"{text!r} can be read in two ways: {advice}")
        if grouped := _GROUPED.fullmatch(text):
            digits, mark, fraction = grouped.groups("")
            if whole or not fraction.startswith(mark):
                text = digits.replace(mark, "") + fraction
        return Decimal(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None

    def number(self, column: str, most: int = _LARGEST) -> int:
        """A whole number that is not negative."""
        value = self.decimal(column, whole=True)
        if value is None or value > most or value % 1:
            problem = f"{self.text(column)[:40]!r} is not a whole number from 0 to {most}"
            raise self.error(column, problem)
        return int(value)


def columns(data: bytes, source: str, required: Collection[str]) -> list[str] | None:
    """The header, if the file has one with these columns."""
    found = _header(_text(data, source), required)
    return found[2] if found else None


def rows(data: bytes, source: str, required: Collection[str], free_text: str = "") -> Iterator[Row]:
    """Each row that is not empty, below the header that has these columns. Raises InvalidError.

    Some programs put bars between cells and quote nothing, so their `free_text` column may hold
    both bars and quotes.
    """
    text, source = _text(data, source), printable(source)
    if not (found := _header(text, required)):
        raise InvalidError(source, f"has no header row with the columns {', '.join(required)}")
    delimiter, above, header = found
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InvalidError(source, f"has two columns named {printable(twice[0])}")
    raw = delimiter == "|" and bool(free_text) and f'"{free_text}"' not in text[:65536].lower()
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
    )
    try:
        for values in islice(reader, above + 1, None):
            where = f"{source}: line {reader.line_num}"
            if raw and free_text in header and (extra := len(values) - len(header)) > 0:
                at = header.index(free_text)
                values[at : at + extra + 1] = ["|".join(values[at : at + extra + 1])]
            values = [value.strip() for value in values]
            if any(values[len(header) :]):
                raise InvalidError(where, f"has more than the header's {len(header)} columns")
            if any(values) and _names(values) != header:
                yield Row(where, dict(zip(header, values, strict=False)))
    except csv.Error as error:
        raise InvalidError(f"{source}: line {reader.line_num}", str(error)) from None


def _text(data: bytes, source: str) -> str:
    check_text(data, source)
    text = (UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or "").rstrip("\x1a")
    # Names that look the same must be the same, or one queue would count as two.
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_NARROW)


def _header(text: str, required: Collection[str]) -> tuple[str, int, list[str]] | None:
    """The delimiter, the number of rows above the header, and its names."""
    for delimiter in _DELIMITERS:
        start = io.StringIO(text[:65536], newline="")
        reader = csv.reader(start, delimiter=delimiter, skipinitialspace=True)
        for above, values in enumerate(islice(reader, _MOST_TITLE_ROWS)):
            if set(required) <= set(names := _names(values)):
                return delimiter, above, names
    return None


def _names(values: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", value.strip().lstrip("\ufeff").lower()) for value in values]
