"""CSV as spreadsheets save it: the header may not be first, and numbers follow the locale."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sgg.formats.base import Source
from sgg.io.text import open_text
from sgg.structures.errors import DataError

_TITLE_LINES = 50  # the maximum above the header
_DELIMITERS = "\t;|,"  # the comma is last, being the likeliest to occur inside a heading
_LONGEST = 60  # characters in a heading or a number, which also bounds the time of the patterns
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is about 1, or over 1000
_FORMULA = re.compile(r"'*\s*[-+=@]")  # what a spreadsheet runs, behind any escaping apostrophes
_GROUPS = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")


def heading_key(heading: str) -> str:
    """Return a column's name without case, spaces, punctuation or a unit in brackets."""
    return re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", heading[:_LONGEST].casefold())


@dataclass(frozen=True)
class CsvHeader:
    """A CSV file's header row."""

    line: int
    delimiter: str
    headings: list[str]

    @property
    def keys(self) -> list[str]:
        return list(map(heading_key, self.headings))


def find_header(source: Source, accepts: Callable[[set[str]], bool]) -> CsvHeader | None:
    """Return the first line whose cells, as `heading_key` gives them, are accepted."""
    if source.head.startswith(("{", "[{")) or not source.head:
        return None
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    with open_text(source.path, source.options.encoding) as stream:
        lines = islice(iter(lambda: stream.readline(2**14), ""), _TITLE_LINES + 1)
        for number, line in enumerate(lines, start=1):
            if accepts(set(map(heading_key, re.split(f"[{_DELIMITERS}]", line)))):
                try:
                    delimiter = sniffer.sniff(re.sub(r"[\"']", "", line), _DELIMITERS).delimiter
                    return CsvHeader(number, delimiter, next(_reader([line], delimiter)))
                except csv.Error:
                    continue
    return None


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def rows_below(
    header: CsvHeader, columns: Mapping[str, int], source: Source
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield "line N" and the stripped cells, by name, of each row that has any.

    `columns` gives the position of each name. A malformed row is reported to `source`.
    """
    keys, next_line = header.keys, header.line + 1
    with open_text(source.path, source.options.encoding) as stream:
        reader = _reader(islice(stream, header.line, None), header.delimiter)
        try:
            for row in reader:
                cells, place = [cell.strip() for cell in row], f"line {next_line}"
                next_line = header.line + reader.line_num + 1
                if not any(cells) or _repeats(cells, keys):
                    continue
                if any(cells[len(keys) :]):
                    message = (
                        f"has {len(cells)} cells under {len(keys)} headings. "
                        f"Put quotes around a cell that holds {header.delimiter!r}."
                    )
                    source.fault("malformed", place, message)
                elif any("\n" in c and c.count(header.delimiter) >= len(keys) - 1 for c in cells):
                    source.fault("malformed", place, "swallows the rows below. Close its quote.")
                else:
                    cells += [""] * len(keys)
                    yield place, {name: cells[position] for name, position in columns.items()}
        except csv.Error as error:
            raise DataError(
                f"{source.path}: line {next_line}: {error}. Look for an unclosed quote."
            ) from error


def _repeats(cells: list[str], keys: list[str]) -> bool:
    """Return whether a row repeats the header, as in sheets that were pasted together."""
    return all(heading_key(cell) == key for cell, key in zip(cells, keys, strict=False))


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the mark that the file's plain numbers use, if they agree on one."""
    marks = {max(".,", key=cell.rfind) for cell in cells if _shows_mark(cell)}
    if not marks and delimiter == ",":
        return "."  # a comma that separates the cells is not the decimal mark
    return marks.pop() if len(marks) == 1 else None


def _shows_mark(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[\d.,\s]{0,60}[.,]\d+", cell)) and not _EITHER.fullmatch(cell)


def parse_number(cell: str, decimal: str | None, column: str = "the cell") -> float:
    """Return a cell's number, or raise ValueError with its column, the cause and a hint."""
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    text = _GROUPS.sub("", cell)
    if _EITHER.fullmatch(cell):
        if decimal is None:
            raise ValueError(
                f"{column} is {cell}, whose mark may separate thousands or decimals. "
                "Give --decimal , or --decimal . to settle it."
            )
        text = text.replace("," if decimal == "." else ".", "")
    elif re.fullmatch(r"[+-]?\d{1,3}(\.\d{3})+,\d+|[+-]?\d{1,3}(,\d{3})+\.\d+", text):
        text = text.replace(min(".,", key=text.rfind), "")
    if text[_LONGEST:] or not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
        shown = repr(cell[:_LONGEST]) if cell else "empty"
        raise ValueError(f"{column} is {shown}. Give a number.")
    return float(text.replace(",", "."))


def csv_cell(value: Any) -> Any:
    """Return a value in a form that no spreadsheet runs as a formula, or misreads."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float):  # 1.234 could be read as over a thousand
        return re.sub(r"(?<=\.\d{3})$", "0", repr(value)).removesuffix(".0")
    return value


def unescaped_cell(text: str) -> str:
    """Return a cell's text without the apostrophe that `csv_cell` puts before a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
