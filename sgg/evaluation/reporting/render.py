"""Tables, and their rendering as text, Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tabulate import tabulate

from sgg.formats.spreadsheet import csv_cell


@dataclass(frozen=True)
class FormattedCell:
    """A cell with its own display `text`. CSV gets the `value`."""

    text: str
    value: str | float
    in_percent: bool = False


Cell = str | int | float | FormattedCell  # a float is a fraction, which is displayed in percent

_GREEK_NAMES = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
    sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"""
_GREEK = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK_NAMES.split(), strict=True))
_LATEX = str.maketrans(
    {
        **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[*"},  # or `\\` before them takes them
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "–": "--",
    }
)
_LATEX_ROWS = 40  # a float cannot run over a page
# Shrinks only what is too wide, and only in a document that has loaded graphicx.
_FITTED = (
    r"\providecommand{\resizebox}[3]{#3}"
    "\n"
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
)


@dataclass(frozen=True)
class Table:
    """A table of results, with the protocol and the rules that its caption names."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    protocol: str
    rules: str
    in_percent: str = ""  # what the fractions are, in a table that also has counts

    @property
    def caption(self) -> str:
        words = f"{self.in_percent} in percent".lstrip()
        unit = f", {words}" if any(map(self.is_percent, range(len(self.header)))) else ""
        return f"{_shown(self.title)} ({self.protocol}, {self.rules} rules{unit})"

    def shown(self) -> list[list[str]]:
        return [[_shown(cell) for cell in row] for row in self.rows]

    def is_numeric(self, column: int) -> bool:
        return column in self._numeric_columns

    def is_percent(self, column: int) -> bool:
        return any(_in_percent(row[column]) for row in self.rows)

    @cached_property
    def _numeric_columns(self) -> set[int]:
        return {n for row in self.rows for n, cell in enumerate(row) if not isinstance(cell, str)}


def _in_percent(cell: Cell) -> bool:
    return cell.in_percent if isinstance(cell, FormattedCell) else isinstance(cell, float)


def _shown(cell: Cell) -> str:
    if isinstance(cell, FormattedCell):
        return cell.text
    if isinstance(cell, str):
        return "".join(c if c.isprintable() else " " for c in cell)
    return f"{cell:,}" if isinstance(cell, int) else f"{100 * cell:.2f}"


def _laid_out(table: Table, style: str, escape: Callable[[str], str] = str) -> str:
    rows = [[escape(cell) for cell in row] for row in table.shown()]
    sides = ["right" if table.is_numeric(n) else "left" for n in range(len(table.header))]
    header = [escape(_shown(name)) for name in table.header]
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides if rows else None)


def as_text(table: Table) -> str:
    return f"{table.caption}\n{_laid_out(table, 'simple')}"


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _shown(text))


def latex_text(text: str) -> str:
    escaped = "-{}".join(part.translate(_LATEX) for part in re.split("-(?=-)", _shown(text)))
    return re.sub(r"^-(?=\d)", "$-$", escaped)


def as_markdown(table: Table) -> str:
    return f"**{markdown_text(table.caption)}**\n\n{_laid_out(table, 'pipe', markdown_text)}"


def as_latex(table: Table) -> str:
    floats, whole_caption = [], table.caption
    for start in range(0, max(len(table.rows), 1), _LATEX_ROWS):
        part = replace(table, rows=table.rows[start : start + _LATEX_ROWS])
        caption = latex_text(whole_caption + ", continued" * bool(start))
        body = _laid_out(part, "latex_raw", latex_text)
        floats.append(
            f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\\smallskip\n"
            f"{_FITTED}\n{body}}}\n\\end{{table}}"
        )
    return "\n\n".join(floats)


def as_csv(*tables: Table) -> str:
    """Return CSV with fractions at full precision. Several tables share the first one's header."""

    def escaped(cell: Cell) -> Cell:
        cell = cell.value if isinstance(cell, FormattedCell) else cell
        return csv_cell(cell) if isinstance(cell, str) else cell

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(escaped, tables[0].header), "protocol", "rules"])
    for table in tables:
        writer.writerows([*map(escaped, row), table.protocol, table.rules] for row in table.rows)
    return text.getvalue().removesuffix("\n")


STYLES: dict[str, Callable[[Table], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
}
